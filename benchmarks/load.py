"""Under load: fairness beside a long prompt, ten times the prompt, and ten times the users."""

import argparse
import json
import random
import statistics
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from pathlib import Path

import prepare
import results
import servers
from huggingface_hub import hf_hub_download
from workloads import complete, essay, noise, open_url, together


def seconds_of(work: Callable[..., object], *arguments: object) -> float:
    started = time.perf_counter()
    work(*arguments)
    return time.perf_counter() - started


def follow(url: str, prompt: str, flowing: threading.Event, done: threading.Event) -> list[float]:
    """When each chunk of an endless answer came, until the first one after `done`."""
    body = json.dumps({"prompt": prompt, "stream": True, "ignore_eos": True, "seed": 0})
    times = []
    with open_url(f"{url}/v1/completions", body.encode(), timeout=3600) as reply:
        for line in reply:
            if line.startswith(b"data:"):
                times.append(time.perf_counter())
                if len(times) > 8:
                    flowing.set()
                if done.is_set():
                    return times
    raise RuntimeError("the stream ended before the long prompt was read")


def fairness(url: str, rng: random.Random, length: int) -> dict[str, float]:
    flowing, done = threading.Event(), threading.Event()
    with ThreadPoolExecutor(2) as pool:
        try:
            stream = pool.submit(follow, url, essay(rng), flowing, done)
            stream.add_done_callback(lambda _: flowing.set())
            flowing.wait()
            long = pool.submit(seconds_of, complete, url, noise(rng, length), 1)
            time.sleep(0.2)  # The short request must arrive second.
            short_seconds = seconds_of(complete, url, noise(rng, 32), 1)
            overtook = not long.done()
            long_seconds = long.result()
        finally:
            done.set()
    gaps = [later - earlier for earlier, later in pairwise(stream.result())]
    return {
        "longest_token_gap_seconds": max(gaps),
        "long_prompt_seconds": long_seconds,
        "short_prompt_seconds": short_seconds,
        "short_overtook_long": overtook,
    }


def multiply_adds(config: dict, tokens: int) -> float:
    """What one layer needs for a prompt: its matrices, and attention, which grows as the square."""
    width = config["hidden_size"]
    kv_width = width * config["num_key_value_heads"] // config["num_attention_heads"]
    matrices = width * (2 * width + 2 * kv_width + 3 * config["intermediate_size"])
    return tokens * matrices + width * tokens * (tokens + 1)


def scaling(url: str, rng: random.Random, length: int, config: dict) -> dict[str, float]:
    tenth = length // 10
    short, long = (seconds_of(complete, url, noise(rng, n), 1) for n in (tenth, 10 * tenth))
    few, many = (seconds_of(together(url, [essay(rng) for _ in range(n)], 64)) for n in (8, 80))
    arithmetic = multiply_adds(config, 10 * tenth) / multiply_adds(config, tenth)
    return {
        "tenfold_prompt_time_ratio": long / short,
        "tenfold_prompt_arithmetic_ratio": arithmetic,
        "8_users_tokens_per_second": 8 * 64 / few,
        "80_users_tokens_per_second": 80 * 64 / many,
        "tenfold_users_time_ratio": many / few,
    }


def measure(model: str, rounds: int, length: int) -> dict[str, float]:
    config = json.loads(
        Path(hf_hub_download(prepare.repository(model), "config.json")).read_bytes()
    )
    rng = random.Random()
    with servers.tokenmill(prepare.gguf(model)) as server:
        url = server.url
        complete(url, "Warm up.", 8)
        seen = [
            fairness(url, rng, length) | scaling(url, rng, length, config) for _ in range(rounds)
        ]
    # A promise to every stream is judged by the worst round.
    summary = {"longest_token_gap_seconds": max, "short_overtook_long": min}
    return {name: summary.get(name, statistics.median)([s[name] for s in seen]) for name in seen[0]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--models", nargs="+", default=["360M:Q4_0"], help=prepare.MODEL_HELP)
    add("--rounds", type=int, default=1)
    add("--prompt", type=int, default=4096, help="the long prompt's tokens")
    results.add_json_flag(parser, "load")
    args = parser.parse_args()

    figures = {model: measure(model, args.rounds, args.prompt) for model in args.models}
    results.save(args.json, {"prompt_tokens": args.prompt, "models": figures})
    results.print_columns(figures)


if __name__ == "__main__":
    main()
