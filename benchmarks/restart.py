"""The prompt cache on disk: how much sooner a known prompt is answered after a restart, and what
writing it costs. Each figure comes from a new process, and leaves out the loading of the model.
"""

import argparse
import multiprocessing
import os
import random
import statistics
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import prepare
import results

import tokenmill
from tokenmill import storage


def serve_once(model: Path, prompt: list[int], disk_cache: bool) -> tuple[float, float, list]:
    """Seconds to the first token, seconds until all is on disk, and the token's logprobs."""
    with tokenmill.load(model, disk_cache=disk_cache) as loaded:
        loaded.generate([1, 2, 3], max_tokens=1)  # maps the weights in
        started = time.perf_counter()
        answer = loaded.generate(prompt, max_tokens=1, temperature=0, logprobs=20, ignore_eos=True)
        first_token = time.perf_counter() - started
        if disk_cache:
            loaded.engine.tier.flush()
        return first_token, time.perf_counter() - started, answer.logprobs


def in_new_process(*arguments: object) -> tuple[float, float, list]:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(serve_once, *arguments).result()


def forget(folder: Path) -> None:
    """Take the files out of the system's memory, as a reboot would."""
    for path in folder.iterdir():
        with path.open("rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def one_round(model: Path, prompt: list[int]) -> dict[str, float]:
    folder = storage.cache_folder("prompts")
    for path in folder.glob("*"):
        path.unlink()
    cold, _, expected = in_new_process(model, prompt, False)
    writing, written, _ = in_new_process(model, prompt, True)
    restarted, _, found = in_new_process(model, prompt, True)
    forget(folder)
    rebooted, _, found_again = in_new_process(model, prompt, True)
    if not expected == found == found_again:
        raise SystemExit("the logits from disk differ")
    return {
        "cold_first_token_seconds": cold,
        "cold_with_cache_on_seconds": writing,
        "after_restart_seconds": restarted,
        "after_reboot_seconds": rebooted,
        "times_sooner_after_restart": cold / restarted,
        "times_sooner_after_reboot": cold / rebooted,
        # As if the prompt had waited for all of it. The difference of two runs is mostly noise.
        "writing_percent_of_prefill": 100 * (written - writing) / writing,
        "written_mb": sum(path.stat().st_size for path in folder.iterdir()) / 1e6,
    }


def measure(model: Path, length: int, rounds: int) -> dict[str, float]:
    prompt = random.Random(0).choices(range(100, 30_000), k=length)
    prepare.BUILD.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=prepare.BUILD) as cache:  # /tmp may be no disk
        os.environ["TOKENMILL_CACHE"] = cache
        each = [one_round(model, prompt) for _ in range(rounds)]
    return {name: statistics.median(figures[name] for figures in each) for name in each[0]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--models", nargs="+", default=["360M:Q4_0"], help=prepare.MODEL_HELP)
    add("--tokens", type=int, default=4096)
    add("--rounds", type=int, default=2)
    results.add_json_flag(parser, "restart")
    args = parser.parse_args()

    figures = {name: measure(prepare.gguf(name), args.tokens, args.rounds) for name in args.models}
    results.save(args.json, {"tokens": args.tokens, "models": figures})
    results.print_columns(figures)


if __name__ == "__main__":
    main()
