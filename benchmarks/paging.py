"""A mixture of experts under a limit on memory, beside llama.cpp under the same limit. Linux only.

Each server runs in a control group of its own, which counts the page cache, and starts with the
model's files out of memory. That group is made in `--cgroup`, where you must be allowed to.
llama.cpp runs without repacking, which would copy the weights into memory that cannot be paged.
"""

import argparse
import os
import random
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from statistics import median

import prepare
import psutil
import results
import servers
import workloads

from tokenmill import storage

CONTEXT = "2560"
WORK = {"prefill-512": workloads.prefill(512), "decode": workloads.decode}


@contextmanager
def limited(parent: Path, size: int) -> Iterator[list[str]]:
    """Yields the start of a command line that runs its rest within `size` bytes."""
    group = parent / f"tokenmill-paging-{os.getpid()}"
    group.mkdir()
    try:
        limits = (group / name for name in ("memory.max", "memory.limit_in_bytes"))
        next(path for path in limits if path.exists()).write_text(str(size))
        yield ["sh", "-c", 'echo $$ > "$0" && exec "$@"', str(group / "cgroup.procs")]
    finally:
        group.rmdir()


def drop_from_memory(paths: list[Path]) -> None:
    """Pages that another process has read would not count towards the limit."""
    for path in paths:
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def start(engine: str, model: Path, prefix: list[str]) -> servers.Server:
    drop_from_memory([model, *storage.entries("weights")])
    if engine == "tokenmill":
        flags = ["--ctx-size", CONTEXT, "--no-disk-cache", "--no-speculate"]
        return servers.tokenmill(model, flags, prefix)
    return servers.peer(model, ["--slots", "1", "--context", CONTEXT, "--no-repack"], prefix)


def measure(server: servers.Server, seed: int) -> dict[str, float]:
    rng, process, figures = random.Random(seed), psutil.Process(server.process.pid), {}
    workloads.complete(server.url, workloads.noise(rng, 64), 8)  # fills the memory
    for name, work in WORK.items():
        timed = work(server.url, rng)
        read, started = process.io_counters().read_bytes, time.perf_counter()
        tokens = timed()
        figures[f"{name}, tokens/s"] = tokens / (time.perf_counter() - started)
        figures[f"{name}, MB read a token"] = (
            (process.io_counters().read_bytes - read) / tokens / 1e6
        )
    return figures


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cgroup", type=Path, required=True, help="with the memory controller")
    parser.add_argument("--model", default="moe-30b:Q4_K_M", help=prepare.MODEL_HELP)
    parser.add_argument("--share", type=float, default=0.5, help="the limit, over the file's size")
    parser.add_argument("--rounds", type=int, default=3)
    results.add_json_flag(parser, "paging")
    args = parser.parse_args()

    model = prepare.gguf(args.model)
    limit = int(args.share * model.stat().st_size)
    rounds: dict[str, list[dict[str, float]]] = {"tokenmill": [], "llama.cpp": []}
    for seed in range(args.rounds):
        for engine, own in rounds.items():
            with limited(args.cgroup, limit) as prefix, start(engine, model, prefix) as server:
                own.append(measure(server, seed))
    figures = {
        engine: {name: median(each[name] for each in own) for name in own[0]}
        for engine, own in rounds.items()
    }
    results.print_columns(figures)
    results.save(args.json, {"model": args.model, "limit": limit, "rounds": rounds})


if __name__ == "__main__":
    main()
