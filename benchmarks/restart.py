"""The prompt cache on disk: how much sooner a known prompt is answered after a restart, and what
writing it costs. Times leave out the loading of the model. Fails if the logits from disk differ.

The cost of writing is far below a shared machine's drift from one run to the next. So one process
reads each prompt with the cache and without, in alternating order, and the median pair counts.
The pages are written after the first token. How long that takes is given too, as a share of the
prefill: it is the most that the requests which follow can lose.
"""

import argparse
import multiprocessing
import os
import random
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from statistics import median
from typing import NamedTuple

import prepare
import results

import tokenmill
from tokenmill import storage

RESTARTS = 3


class Run(NamedTuple):
    first_token: float
    all_written: float
    logprobs: list


def timed(model: tokenmill.Model, prompt: list[int]) -> Run:
    started = time.perf_counter()
    answer = model.generate(prompt, max_tokens=1, temperature=0, logprobs=20, ignore_eos=True)
    first_token = time.perf_counter() - started
    if model.engine.tier:
        model.engine.tier.flush()
    return Run(first_token, time.perf_counter() - started, answer.logprobs)


def after_loading(path: Path, prompt: list[int], disk_cache: bool = True) -> Run:
    with tokenmill.load(path, disk_cache=disk_cache) as model:
        model.generate([1, 2, 3], max_tokens=1)  # maps the weights in
        return timed(model, prompt)


def in_new_process(path: Path, prompt: list[int]) -> Run:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(after_loading, path, prompt).result()


def forget(folder: Path) -> None:
    """Take the files out of the system's memory, as a reboot would."""
    for path in folder.iterdir():
        with path.open("rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def measure(path: Path, prompt: list[int], seconds: float) -> dict[str, float]:
    folder, pairs = storage.cache_folder("prompts"), []
    after_loading(path, prompt[:64], False)  # packs and compiles
    deadline = time.monotonic() + seconds
    while len(pairs) < 2 or time.monotonic() < deadline:
        for file in folder.glob("*"):
            file.unlink()
        order = (False, True) if len(pairs) % 2 else (True, False)
        runs = {on: after_loading(path, prompt, on) for on in order}
        pairs.append((runs[False], runs[True]))

    restarts, reboots = [in_new_process(path, prompt) for _ in range(RESTARTS)], []
    for _ in range(RESTARTS):
        forget(folder)
        reboots.append(in_new_process(path, prompt))
    if any(run.logprobs != pairs[0][0].logprobs for run in restarts + reboots):
        raise SystemExit("the logits from disk differ")

    cold = median(off.first_token for off, _ in pairs)
    restarted, rebooted = (median(run.first_token for run in runs) for runs in (restarts, reboots))
    slower = [100 * (on.first_token / off.first_token - 1) for off, on in pairs]
    return {
        "cold_first_token_seconds": cold,
        "after_restart_seconds": restarted,
        "after_reboot_seconds": rebooted,
        "times_sooner_after_restart": cold / restarted,
        "times_sooner_after_reboot": cold / rebooted,
        "pairs": len(pairs),
        "prefill_slower_percent": median(slower),
        "prefill_slower_percent_least": min(slower),
        "prefill_slower_percent_most": max(slower),
        "writing_percent_of_prefill": median(
            100 * (on.all_written / on.first_token - 1) for _, on in pairs
        ),
        "written_mb": sum(file.stat().st_size for file in folder.iterdir()) / 1e6,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--models", nargs="+", default=["360M:Q4_0"], help=prepare.MODEL_HELP)
    add("--tokens", type=int, default=4096)
    add("--seconds", type=float, default=60, help="for each model's pairs")
    results.add_json_flag(parser, "restart")
    args = parser.parse_args()

    prompt = random.Random(0).choices(range(100, 30_000), k=args.tokens)
    paths = {name: prepare.gguf(name) for name in args.models}
    prepare.BUILD.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=prepare.BUILD) as cache:  # /tmp may be no disk
        os.environ["TOKENMILL_CACHE"] = cache
        figures = {name: measure(path, prompt, args.seconds) for name, path in paths.items()}
    results.save(args.json, {"tokens": args.tokens, "models": figures})
    results.print_columns(figures)


if __name__ == "__main__":
    main()
