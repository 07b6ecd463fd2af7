"""A cluster of two: how many follow-up turns find their prefix, and what relaying a token costs.

The costs are the CPU time of its one proxy and one ingress. Linux only.
"""

import argparse
import json
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from statistics import mean

import psutil
import results
import servers
from workloads import open_url

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PARTS = {"proxy": "ProxyActor", "ingress": ":Ingress"}


def stream(url: str, seed: int, tokens: int) -> int:
    """The number of events that came."""
    body = {"prompt": f"{seed}.", "max_tokens": tokens, "ignore_eos": True, "stream": True}
    request = urllib.request.Request(f"{url}/v1/completions", json.dumps(body).encode())
    with open_url(request, timeout=600) as reply:
        return sum(line.startswith(b"data:") for line in reply)


def converse(url: str, number: int, turns: int) -> list[bool]:
    """For each turn but the first, whether the whole prompt before it was found in a cache."""
    messages, usages = [{"role": "user", "content": f"{number} is my number. What is yours?"}], []
    for _ in range(turns):
        body = json.dumps({"messages": messages, "max_tokens": 4 + number % 9}).encode()
        request = urllib.request.Request(f"{url}/v1/chat/completions", body)
        with open_url(request, timeout=600) as reply:
            answer = json.load(reply)
        messages += [answer["choices"][0]["message"], {"role": "user", "content": "Go on."}]
        usages.append(answer["usage"])
    return [
        new["prompt_tokens_details"]["cached_tokens"] >= old["prompt_tokens"]
        for old, new in pairwise(usages)
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--streams", type=int, default=32)
    parser.add_argument("--tokens", type=int, default=128)
    parser.add_argument("--chats", type=int, default=20, help="all at once")
    parser.add_argument("--turns", type=int, default=5)
    results.add_json_flag(parser, "cluster")
    args = parser.parse_args()
    command = [*servers.TOKENMILL, "cluster", MODEL, "--no-speculate", "--no-disk-cache", "--port"]
    with servers.Server(lambda port: [*command, port]) as server:
        children = psutil.Process(server.process.pid).children(recursive=True)
        parts = {
            part: next(child for child in children if title in " ".join(child.cmdline()))
            for part, title in PARTS.items()
        }
        stream(server.url, 0, 4)
        before = {part: sum(process.cpu_times()[:2]) for part, process in parts.items()}
        started = time.perf_counter()
        with ThreadPoolExecutor(args.streams) as pool:
            counts = pool.map(
                lambda seed: stream(server.url, seed, args.tokens), range(args.streams)
            )
            events = sum(counts)
        figures = {"events_per_second": events / (time.perf_counter() - started)}
        for part, process in parts.items():
            spent = sum(process.cpu_times()[:2]) - before[part]
            figures[f"{part}_ms_per_event"] = 1000 * spent / events
        with ThreadPoolExecutor(args.chats) as pool:
            chats = pool.map(lambda n: converse(server.url, n, args.turns), range(args.chats))
            figures["share_of_prefixes_found"] = mean(hit for hits in chats for hit in hits)
        server.process.terminate()
        server.process.wait()
    results.print_columns({MODEL: figures})
    results.save(args.json, figures)


if __name__ == "__main__":
    main()
