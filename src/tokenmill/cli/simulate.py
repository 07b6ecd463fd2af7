"""`bench --simulate`: records a model's steps task by task, and plays them out on more cores."""

import random
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, cast

import numpy as np

from tokenmill.devices.cpu.device import CpuDevice
from tokenmill.devices.cpu.program import Program, TimedLaunch
from tokenmill.devices.cpu.simulation import Machine, largest_first, simulate
from tokenmill.runtime.batch import Batch, Entry, Want, pages_for
from tokenmill.runtime.decoder import DecoderRunner
from tokenmill.runtime.runner import GraphRunner
from tokenmill.runtime.work import Work

_WANT = Want(rows=1, top_k=40)
# Windows counts a thread's time in ticks that are far longer than a step.
_thread_time = time.perf_counter if sys.platform == "win32" else time.thread_time


class Recording:
    """The launches of a prompt, and of one step of decoding, as planned for a machine's cores.

    Making one overwrites the cache, so the model must not have served any request yet.
    """

    def __init__(
        self, runner: DecoderRunner, machine: Machine, prompt: int, depth: int, rounds: int
    ) -> None:
        self._runner, self._machine, self._rounds = runner, machine, rounds
        self._launcher = cast(CpuDevice, runner.device).launcher
        chunks = np.array_split(range(prompt), -(-prompt // runner.max_rows))
        with self._planned_for(machine.cores):
            self.prefill = [
                launch
                for chunk in chunks
                for launch in self._step(int(chunk[0]), len(chunk), chunk is chunks[-1])
            ]
            self._fill_cache(depth)
            self.decode = self._step(depth, 1, wants=True)

    def report(self, prefill_python: float, decode_python: float) -> dict[str, Any]:
        """The arguments are Python's seconds for the whole prompt, and for one step of decoding."""
        return {
            "cores": self._machine.cores,
            "bandwidth_gb_s": self._machine.bandwidth / 1e9,
            "hand_over_us": 1e6 * self._machine.hand_over,
            "claim_us": 1e6 * self._machine.claim,
            "prefill": self._figures(self.prefill, prefill_python),
            "decode": self._figures(self.decode, decode_python),
        }

    def _figures(self, launches: list[TimedLaunch], python: float) -> dict[str, Any]:
        seconds, limit, bound_by, losses = simulate(launches, self._machine, python)
        causes = defaultdict[str, float](float)
        for (_, cause), lost in losses.items():
            causes[cause] += lost
        return {
            "ms": 1e3 * seconds,
            "of_limit": limit / seconds,
            "python_us": 1e6 * python,
            "bound_by": bound_by,
            "causes": {cause: lost / seconds for cause, lost in largest_first(causes).items()},
            "losses": [
                {"op": op, "cause": cause, "share": lost / seconds}
                for (op, cause), lost in losses.items()
            ],
        }

    @contextmanager
    def _planned_for(self, threads: int) -> Iterator[None]:
        """Lower the graph again, since the number of threads decides how ops are cut into tasks."""
        runner, launcher = self._runner, self._launcher
        usual, usual_threads = runner.graphs[0], launcher.threads
        try:
            launcher.threads = threads
            runner.graphs[0] = GraphRunner(usual.graph, runner.devices, usual.limits)
            yield
        finally:
            runner.graphs[0], launcher.threads = usual, usual_threads

    def _step(self, start: int, rows: int, wants: bool) -> list[TimedLaunch]:
        """Each task gets its best time, since page faults and other processes only add to it."""
        runner, tokens = self._runner, random.choices(range(self._runner.vocab_size), k=rows)
        pages = range(pages_for(start + rows))
        entry = Entry(
            tokens,
            start,
            [page % runner.pages for page in pages],
            _WANT if wants else Want(),
            [page % runner.window_pages for page in pages] if runner.window else (),
        )
        runs: list[list[TimedLaunch]] = []
        with self._launcher.instrumented(lambda program: runs[-1].extend(program.record())):
            for _ in range(self._rounds + 1):
                runs.append([])  # A step has two programs if the host looks up n-grams in between.
                runner.run(Batch([entry]))
        launches = [
            same[0]._replace(seconds=np.min([launch.seconds for launch in same], axis=0))
            for same in zip(*runs, strict=True)
        ]
        work = Work(runner)
        return _with_cache_reads(launches, work.bytes(start + rows) - work.bytes(0))

    def _fill_cache(self, depth: int) -> None:
        """Memory that was never written would be read from one shared page of zeros."""
        runner, pages = self._runner, pages_for(depth + 1)
        copies, window_copies = (
            [(0, page) for page in range(1, min(pages, count))]
            for count in (runner.pages, runner.window_pages)
        )
        runner.run(Batch([], copies, window_copies))


def python_seconds(runner: DecoderRunner, request: Callable[[], object]) -> list[float]:
    """For each of a request's steps, the engine's CPU time since the kernels last ran.

    The request is made twice, so that the first step's time covers the end of a request too.
    """
    launcher, ended = cast(CpuDevice, runner.device).launcher, 0.0
    gaps: list[float] = []

    def run(program: Program) -> None:
        nonlocal ended
        gaps.append(_thread_time() - ended)
        program.run(launcher.threads)
        ended = _thread_time()

    with launcher.instrumented(run):
        request()
        gaps.clear()
        request()
    return gaps


def _with_cache_reads(launches: list[TimedLaunch], size: int) -> list[TimedLaunch]:
    """Divide the bytes that a step reads from the cache among attention's launches, by time."""
    times = [launch.seconds.sum() * (launch.label == "attention") for launch in launches]
    rate = size / (sum(times) or 1)
    return [
        launch._replace(bytes=launch.bytes + round(seconds * rate))
        for launch, seconds in zip(launches, times, strict=True)
    ]
