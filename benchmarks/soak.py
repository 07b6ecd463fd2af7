"""A soak: many clients of every dialect, on a cache that is too small for them.

They use grammars and adapters, and one request in five hangs up early. It fails on any error but a
503 with Retry-After, on memory that grows, on a page that stays in use, and on a finished answer
that differs from the same request's on a server with nothing else to do.
"""

import argparse
import http.client
import json
import random
import re
import statistics
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import closing
from pathlib import Path
from typing import Any, NamedTuple

import results
import servers
from adapters import write_adapter
from startup import memory
from workloads import NOUNS, TOPICS, open_url

HANGING_UP = 0.2
MOST_GROWTH_MB = 16
CONTEXT = 384
CITY = {"type": "object", "properties": {"city": {"type": "string"}, "people": {"type": "integer"}}}
WORDS = 'root ::= ([a-z]+ " "){3,12} "."'
# Long answers outgrow the pages that they were admitted with, which is what pre-empts.
OPTIONS = [{"json_schema": CITY}, {"grammar": WORDS}, {}, *[{"ignore_eos": True}] * 2]


class Dialect(NamedTuple):
    body: Callable[[str, str, int], dict[str, Any]]
    """Of a system prompt, a question and a token limit."""
    text: Callable[[dict[str, Any]], str | None]
    """What one event adds to the answer."""
    ends: Callable[[dict[str, Any]], object]


def turns(system: str, question: str) -> list[dict[str, str]]:
    return [{"role": "system", "content": system}, {"role": "user", "content": question}]


DIALECTS = {
    "/v1/chat/completions": Dialect(
        lambda s, q, n: {"messages": turns(s, q), "max_tokens": n},
        lambda event: event["choices"][0]["delta"].get("content"),
        lambda event: event["choices"][0]["finish_reason"],
    ),
    "/v1/completions": Dialect(
        lambda s, q, n: {"prompt": f"{s}\n{q}", "max_tokens": n},
        lambda event: event["choices"][0]["text"],
        lambda event: event["choices"][0]["finish_reason"],
    ),
    "/v1/responses": Dialect(
        lambda s, q, n: {"instructions": s, "input": q, "max_output_tokens": n},
        lambda event: event.get("delta"),
        lambda event: event["type"] in ("response.completed", "response.incomplete"),
    ),
    "/v1/messages": Dialect(
        lambda s, q, n: {"system": s, "messages": turns(s, q)[1:], "max_tokens": n},
        lambda event: event.get("delta", {}).get("text"),
        lambda event: event["type"] == "message_stop",
    ),
    "/completion": Dialect(
        lambda s, q, n: {"prompt": f"{s}\n{q}", "n_predict": n},
        lambda event: event["content"],
        lambda event: event["stop"],
    ),
    "/api/chat": Dialect(
        lambda s, q, n: {"messages": turns(s, q), "options": {"num_predict": n, "seed": n}},
        lambda event: event["message"]["content"],
        lambda event: event["done"],
    ),
}


def make_requests(count: int) -> list[tuple[str, str]]:
    """Routes and bodies. Their system prompts are few, so they share prefixes."""
    rng, requests = random.Random(0), []
    systems = [" ".join(rng.choices(TOPICS + NOUNS, k=rng.randrange(20, 120))) for _ in range(8)]
    for seed in range(count):
        route = rng.choice([*DIALECTS])
        question = f"Write a story of {', '.join(rng.choices(TOPICS, k=rng.randrange(1, 40)))}."
        body = DIALECTS[route].body(rng.choice(systems), question, rng.randrange(48, 256))
        if route == "/api/chat":
            body |= rng.choice([{"format": CITY}, {}])
        else:
            lora = [{"id": id, "scale": 0.5} for id in rng.sample(range(2), rng.randrange(3))]
            body |= {"seed": seed, "lora": lora, **rng.choice(OPTIONS)}
        requests.append((route, json.dumps(body | {"model": "soak", "stream": True})))
    return requests


class Busy(Exception):
    pass


def ask(url: str, route: str, body: str, lines: int | None = None) -> str | None:
    """The answer, or None after hanging up, which it does once it has read so many `lines`."""
    with closing(http.client.HTTPConnection(url.removeprefix("http://"), timeout=600)) as link:
        link.request("POST", route, body, {"Content-Type": "application/json"})
        if lines == 0:
            return None
        with link.getresponse() as reply:
            if reply.status == 503 and reply.getheader("Retry-After"):
                raise Busy
            assert reply.status == 200, f"{route}: {reply.status} {reply.read()!r}"
            text, ended = "", False
            for count, line in enumerate(reply):
                if count == lines:
                    return None
                if (data := line.removeprefix(b"data: ")).startswith(b"{"):
                    event = json.loads(data)
                    assert not event.get("error"), f"{route}: {data!r}"
                    text += DIALECTS[route].text(event) or ""
                    ended = ended or DIALECTS[route].ends(event)
    assert ended, f"{route}: the stream broke off"
    return text


def client(url: str, alone: dict[tuple[str, str], str | None], seed: int, end: float) -> Counter:
    rng, outcomes = random.Random(seed), Counter[str]()
    while time.monotonic() < end:
        request = rng.choice([*alone])
        lines = rng.choice([0, rng.randrange(1, 12)]) if rng.random() < HANGING_UP else None
        try:
            text = ask(url, *request, lines)
            outcomes["hung_up" if text is None else "finished"] += 1
            assert text in (None, alone[request]), f"{request}: {text!r} != {alone[request]!r}"
        except Busy:
            outcomes["told_to_retry"] += 1
            time.sleep(1)
        except (AssertionError, OSError, http.client.HTTPException) as error:
            outcomes["faults"] += 1
            print(repr(error), file=sys.stderr)
    return outcomes


def metric(server: servers.Server, name: str) -> float:
    with open_url(f"{server.url}/metrics") as reply:
        return float(re.search(rf"^tokenmill:{name} (.*)", reply.read().decode(), re.M)[1])


def soak(start: Callable[[], servers.Server], args: argparse.Namespace) -> dict[str, float]:
    with start() as server:
        alone = {request: ask(server.url, *request) for request in make_requests(args.requests)}
    with start() as server, ThreadPoolExecutor(args.clients) as pool:
        seconds, resident = 60 * args.minutes, []
        end = time.monotonic() + seconds
        clients = [pool.submit(client, server.url, alone, i, end) for i in range(args.clients)]
        while wait(clients, seconds / 100).not_done:
            resident.append(memory(server, "VmRSS"))
        time.sleep(2)  # The last to hang up may not have been noticed yet.
        quarter = len(resident) // 4  # In the first, pages are touched for the first time.
        return {
            **dict.fromkeys(("finished", "hung_up", "told_to_retry", "faults"), 0),
            **sum((each.result() for each in clients), Counter()),
            "preemptions": metric(server, "preemptions_total"),
            "pages_left_in_use": metric(server, "cache_pages_in_use"),
            "second_quarter_mb": statistics.median(resident[quarter : 2 * quarter]),
            "last_quarter_mb": statistics.median(resident[-quarter:]),
            "tracebacks_in_the_log": server.log().count("Traceback"),
        }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--minutes", type=float, default=20)
    parser.add_argument("--clients", type=int, default=32)
    parser.add_argument("--requests", type=int, default=120, help="how many different ones")
    small = "GiB. The default leaves the default model a cache of about three contexts"
    parser.add_argument("--memory", default="0.24", help=small)
    results.add_json_flag(parser, "soak")
    args = parser.parse_args()

    with tempfile.TemporaryDirectory() as folder:
        command = [*servers.TOKENMILL, "serve", args.model, "--ctx-size", str(CONTEXT)]
        command += ["--memory", args.memory]
        for seed in range(2):
            command += ["--lora", write_adapter(args.model, Path(folder, str(seed)), seed)]
        figures = soak(lambda: servers.Server(lambda port: [*command, "--port", port]), args)
    results.save(args.json, figures)
    results.print_columns({args.model: figures})
    if figures["last_quarter_mb"] > figures["second_quarter_mb"] + MOST_GROWTH_MB:
        sys.exit("The server's memory grew.")
    if not figures["preemptions"]:
        sys.exit("The cache was never too small.")
    if any(figures[name] for name in ("faults", "pages_left_in_use", "tracebacks_in_the_log")):
        sys.exit("The soak found faults.")


if __name__ == "__main__":
    main()
