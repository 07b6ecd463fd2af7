"""Race tokenmill against llama.cpp's server, on the same GGUF file, cores and requests.

A figure is tokens per second of wall time at the client, the median of the rounds. The servers
take turns. No one setting of the peer wins every workload, so the first round tries them all,
later rounds repeat the best, and the ratio is to the best of those.
"""

import argparse
import math
import random
import statistics
import sys
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from http.client import HTTPException
from pathlib import Path
from typing import Any

import prepare
import results
import servers
from workloads import WORKLOADS, complete

_SLOTS = {
    "1-slot": ["--slots", "1"],
    "8-slots": ["--slots", "8"],
    "8-unified": ["--slots", "8", "--unified-cache"],
}
_FLASH = {"flash": [], "no-flash": ["--no-flash"]}
SETTINGS = {f"{s}/{f}": _SLOTS[s] + _FLASH[f] for s in _SLOTS for f in _FLASH}
NGRAM_SETTINGS = {f"{name}/ngram": [*flags, "--ngram"] for name, flags in SETTINGS.items()}

# A short turn is never abandoned: little would be saved, and one hiccup could decide it.
_LEAST_PATIENCE_SECONDS = 10


def warmed(start: Callable[[], servers.Server], stack: ExitStack) -> servers.Server:
    server = stack.enter_context(start())
    complete(server.url, "Warm up.", 8)
    return server


def take_turn(
    server: servers.Server, workload: str, seed: int, limit: float = math.inf
) -> tuple[float, float] | None:
    """Tokens per second, and seconds. None if the server was killed for taking over `limit`."""
    timed = WORKLOADS[workload](server.url, random.Random(seed))
    timer = threading.Timer(min(limit, 86400), server.process.kill)
    timer.start()
    started = time.perf_counter()
    try:
        tokens = timed()
    except (OSError, HTTPException):
        if time.perf_counter() - started < 0.99 * limit:
            print(server.log()[-2000:], file=sys.stderr)
            raise
        return None
    finally:
        seconds = time.perf_counter() - started
        timer.cancel()
    return (tokens / seconds, seconds) if seconds < 0.99 * limit else None


def race(model: Path, ours: servers.Server, workload: str, args: argparse.Namespace) -> dict:
    settings = (NGRAM_SETTINGS if workload == "edit" else {}) | SETTINGS
    chosen = [name for name in settings if name.removesuffix("/ngram") in args.settings]
    if not workload.startswith("eight"):  # A lone request has no use for more slots.
        chosen = [name for name in chosen if name.startswith("1-slot")] or chosen
    rates: dict[str, list[float]] = {name: [] for name in ("tokenmill", *chosen)}

    def record(name: str, server: servers.Server, seed: int, limit: float = math.inf) -> float:
        rate, seconds = take_turn(server, workload, seed, limit) or (None, math.inf)
        rates[name] += [rate] if rate else []
        print(f"  {workload} {name}: {f'{rate:.1f}' if rate else 'too slow'}", file=sys.stderr)
        return seconds

    with ExitStack() as stack:
        seed, fastest = random.getrandbits(32), math.inf
        record("tokenmill", ours, seed)
        kept: dict[str, servers.Server] = {}
        for name in chosen:
            kept[name] = warmed(partial(servers.peer, model, settings[name]), stack)
            limit = max(args.patience * fastest, _LEAST_PATIENCE_SECONDS)
            fastest = min(fastest, record(name, kept[name], seed, limit))
            # Losers stop at once, since each holds a whole cache in memory.
            for rank, other in enumerate(sorted(kept, key=rates.__getitem__, reverse=True)):
                if rank >= args.keep or not rates[other]:
                    kept.pop(other).stop()
        for _ in range(args.rounds - 1):
            seed = random.getrandbits(32)
            for name, server in {"tokenmill": ours, **kept}.items():
                record(name, server, seed)

    medians = {name: statistics.median(rates[name]) for name in ("tokenmill", *kept)}
    best = max(kept, key=medians.__getitem__)
    return {
        "tokenmill": medians["tokenmill"],
        "peer": medians[best],
        "ratio": medians["tokenmill"] / medians[best],
        "peer_setting": best,
        "rounds": rates,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--models", nargs="+", default=["360M:Q4_0", "360M:Q8_0"], help=prepare.MODEL_HELP)
    add("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    add("--settings", nargs="+", choices=SETTINGS, default=list(SETTINGS), help="the peer's")
    add("--rounds", type=int, default=3)
    add("--keep", type=int, default=2, help="how many settings go on after the first round")
    patience = "in the first round, abandon a setting at this many times the best one's time"
    add("--patience", type=float, default=1.5, help=f"{patience} (inf: never)")
    results.add_json_flag(parser, "race")
    args = parser.parse_args()
    if min(args.rounds, args.keep, args.patience) < 1:
        parser.error("--rounds, --keep and --patience must be at least 1")

    files = {model: prepare.gguf(model) for model in args.models}
    rows: list[dict[str, Any]] = []
    version = prepare.peer_version()
    for model, file in files.items():
        with ExitStack() as stack:
            ours = warmed(partial(servers.tokenmill, file), stack)
            for workload in args.workloads:
                row = race(file, ours, workload, args)
                rows.append({"model": model, "workload": workload, **row})
                results.save(args.json, {"peer": version, "rows": rows})

    print(f"\nTokens per second on {results.cpu_name()}, beside {version}\n")
    print("| model | workload | tokenmill | llama.cpp | ratio | llama.cpp's best setting |")
    print("|---|---|--:|--:|--:|---|")
    line = "| {model} | {workload} | {tokenmill:.1f} | {peer:.1f} | {ratio:.2f}x | {peer_setting} |"
    for row in rows:
        print(line.format(**row))


if __name__ == "__main__":
    main()
