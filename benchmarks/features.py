"""What features cost over HTTP: grammars, several choices, and drafts that are never accepted.

Each figure is a ratio between two requests that take turns, the median of the rounds.
"""

import argparse
import random
import statistics
import time
from typing import Any

import prepare
import results
import servers
from workloads import TOPICS, complete, noise, post

TOKENS = 96
# Long strings leave the model nearly every token, so forced text does not flatter the grammar.
LOOSE = {"type": "array", "items": {"type": "string", "minLength": 150}, "minItems": 9}
_FIELDS = {
    "full_name": {"type": "string", "maxLength": 24},
    "year_of_birth": {"type": "integer", "minimum": 1000, "maximum": 2100},
    "is_still_alive": {"type": "boolean"},
}
_PERSON = {
    "type": "object",
    "properties": _FIELDS,
    "required": [*_FIELDS],
    "additionalProperties": False,
}
KEYED = {"type": "array", "items": _PERSON, "minItems": 9}


def timed(url: str, **body: Any) -> tuple[float, int]:
    """The seconds that a completion takes, and its tokens."""
    body = {"temperature": 0.8, "top_k": 40, "top_p": 0.95, "ignore_eos": True} | body
    started = time.perf_counter()
    tokens = post(url, "/v1/completions", **body)["usage"]["completion_tokens"]
    return time.perf_counter() - started, tokens


def speed(url: str, prompt: str, seed: int, **body: Any) -> float:
    """Tokens per second, with the prompt cached and any grammar compiled."""
    timed(url, prompt=prompt, max_tokens=1, **body)
    seconds, tokens = timed(url, prompt=prompt, max_tokens=TOKENS, seed=seed, **body)
    assert tokens == TOKENS, tokens
    return tokens / seconds


def grammars(url: str, rng: random.Random) -> dict[str, float]:
    """On a server without drafts, which would gain on repeated keys and hide the cost."""
    prompt, seed = f"The history of {rng.choice(TOPICS)}, as a JSON list:\n", rng.randrange(10**6)
    free = speed(url, prompt, seed)
    return {
        "free_tokens_per_second": free,
        "loose_schema_speed_ratio": speed(url, prompt, seed, json_schema=LOOSE) / free,
        "forced_keys_speed_ratio": speed(url, prompt, seed, json_schema=KEYED) / free,
    }


def choices(url: str, rng: random.Random) -> dict[str, float]:
    seconds = {}
    for n in (1, 8):
        seconds[n], tokens = timed(url, prompt=noise(rng, 1024), max_tokens=32, n=n, seed=0)
        assert tokens == 32 * n, tokens
    return {"one_choice_seconds": seconds[1], "eight_choices_time_ratio": seconds[8] / seconds[1]}


def drafts(url: str, plain_url: str, rng: random.Random) -> dict[str, float]:
    """So hot an answer follows no pattern, while its prompt gives lookup many false leads."""
    prompt, seed = " ".join(rng.sample(TOPICS, 12) * 2), rng.randrange(10**6)
    hot = {"temperature": 50, "top_p": 1, "min_p": 0}
    on, off = (speed(server, prompt, seed, **hot) for server in (url, plain_url))
    return {"useless_drafts_speed_ratio": on / off}


def measure(model: str, rounds: int) -> dict[str, float]:
    path, rng = prepare.gguf(model), random.Random()  # new prompts, which no disk cache has
    no_drafts = [*servers.TOKENMILL, "serve", path, "--no-speculate", "--port"]
    with servers.tokenmill(path) as ours, servers.Server(lambda port: [*no_drafts, port]) as plain:
        for server in ours, plain:
            complete(server.url, noise(rng, 256), 8)
        seen = [
            grammars(plain.url, rng) | choices(ours.url, rng) | drafts(ours.url, plain.url, rng)
            for _ in range(rounds)
        ]
    return {name: statistics.median(figures[name] for figures in seen) for name in seen[0]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", default=["360M:Q4_0"], help=prepare.MODEL_HELP)
    parser.add_argument("--rounds", type=int, default=5)
    results.add_json_flag(parser, "features")
    args = parser.parse_args()

    figures = {model: measure(model, args.rounds) for model in args.models}
    results.save(args.json, {"models": figures})
    results.print_columns(figures)


if __name__ == "__main__":
    main()
