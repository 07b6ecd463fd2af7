"""A program: a table of kernels and their arguments, which the pool runs from end to end."""

import time
from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple, TypeAlias

import numpy as np

from tokenmill.devices.cpu import jit
from tokenmill.devices.cpu.isa import Isa
from tokenmill.devices.cpu.kernels import task_range, timing, walk
from tokenmill.devices.cpu.panels import round_up
from tokenmill.devices.cpu.pool import POOL, Pool

Argument: TypeAlias = "int | np.ndarray | list[Argument]"
"""A number. An array or a list is passed as its address, and the program keeps it alive."""


class Tasks(NamedTuple):
    """A launch has ceil(units[0] / per_task) * across tasks. The units are read as it starts."""

    units: np.ndarray
    across: int = 1
    per_task: int = 1
    weight_bytes: int = 0
    """What one task reads of the weights. Only a recording uses this."""

    def count_now(self) -> int:
        return -(-int(self.units[0]) // self.per_task) * self.across


class TimedLaunch(NamedTuple):
    """One op of a recorded run."""

    label: str
    seconds: np.ndarray
    """Of each task."""
    bytes: int = 0
    """What the tasks read from memory, in all."""


class Program:
    def __init__(self, isa: Isa, pool: Pool = POOL) -> None:
        self.isa, self.pool = isa, pool
        self._labels: list[str] = []
        self._tasks: list[Tasks] = []
        self._ops: list[list[int]] = []
        self._arrays: list[np.ndarray] = []

    def add(
        self,
        label: str,
        tasks: Tasks,
        kernel: jit.Source,
        *constants: Hashable,
        **arguments: Argument,
    ) -> None:
        names = jit.argument_types(kernel)
        if names.keys() != arguments.keys():
            raise TypeError(f"{kernel.__name__} takes {list(names)}, and not {list(arguments)}")
        code = jit.load(kernel, self.isa, *constants)
        words = [code, tasks.units, tasks.per_task, tasks.across, 0, *(arguments[n] for n in names)]
        self._ops.append(list(map(self._word, words)))
        self._labels.append(label)
        self._tasks.append(tasks)

    def keep_alive(self, array: np.ndarray) -> None:
        self._arrays.append(array)

    def link(self) -> None:
        self._table = np.zeros((len(self._ops) + 1, walk.OP_WORDS), np.int64)
        for row, op in zip(self._table, self._ops, strict=False):
            row[: len(op)] = op
        self._address = self._table.ctypes.data

    def run(self, threads: int, meanwhile: Callable[[], None] | None = None) -> None:
        self.pool.run(self._address, threads, meanwhile)

    def parts(self, count: int, threads: int) -> Iterator["Program"]:
        """Programs that do the same work if each is run before the next is asked for.

        Each launch is cut into `count` of them, or into fewer if a thread would lack a task.
        """
        for label, tasks, op in zip(self._labels, self._tasks, self._table, strict=False):
            total = tasks.count_now()
            size = round_up(max(-(-total // count), 1), threads)
            for offset in range(0, total, size):
                part = Program(self.isa, self.pool)
                part.add(
                    label,
                    Tasks(np.array([min(size, total - offset)], np.int64)),
                    task_range.run_tasks,
                    code=int(op[walk.CODE]),
                    arguments=op[walk.ARGUMENTS :],
                    offset=offset,
                )
                part.link()
                yield part

    def profile(self, threads: int) -> Counter[str]:
        """Run once, and count the clock ticks under each label."""
        clock = self._table[:, walk.CLOCK]
        clock[:] = 1
        self.run(threads)
        ticks: Counter[str] = Counter()
        for label, spent in zip(self._labels, np.diff(clock).tolist(), strict=True):
            ticks[label] += spent
        clock[:] = 0
        return ticks

    def record(self) -> list[TimedLaunch]:
        """Run once on the calling thread alone, and time every task."""
        launches = []
        for label, tasks, op in zip(self._labels, self._tasks, self._table, strict=False):
            count = tasks.count_now()
            clock = _time_tasks(self.isa, self.pool, op, count)
            seconds = np.diff(clock) * _tick_seconds(self.isa, self.pool)
            launches.append(TimedLaunch(label, seconds, count * tasks.weight_bytes))
        return launches

    def _word(self, argument: Argument) -> int:
        if isinstance(argument, list):
            argument = np.array(list(map(self._word, argument)), np.int64)
        if isinstance(argument, np.ndarray):
            self.keep_alive(argument)
            return int(argument.ctypes.data)
        return argument


def _time_tasks(isa: Isa, pool: Pool, op: np.ndarray, count: int) -> np.ndarray:
    """Run the first tasks of a table's row. Returns the clock before each, and at the end."""
    clock, timer = np.zeros(count + 1, np.int64), Program(isa, pool)
    timer.add(
        "time tasks",
        Tasks(np.ones(1, np.int64)),
        timing.time_tasks,
        code=int(op[walk.CODE]),
        arguments=op[walk.ARGUMENTS :],
        count=count,
        clock=clock,
    )
    timer.link()
    timer.run(threads=1)
    return clock


@cache
def _tick_seconds(isa: Isa, pool: Pool) -> float:
    """The length of a tick of the clock that kernels read."""

    def reading() -> tuple[float, float, int]:
        before = time.perf_counter()
        [ticks] = _time_tasks(isa, pool, np.zeros(walk.OP_WORDS, np.int64), 0)
        return time.perf_counter() - before, before, int(ticks)

    _, start, first = min(reading() for _ in range(8))  # The quickest is the most exact.
    time.sleep(0.05)
    _, end, last = min(reading() for _ in range(8))
    return (end - start) / max(last - first, 1)


@dataclass
class Launcher:
    """Makes a model's programs, and runs them on its threads."""

    isa: Isa
    pool: Pool
    threads: int
    _instrument: Callable[[Program], None] | None = None

    def program(self) -> Program:
        return Program(self.isa, self.pool)

    def run(self, program: Program, meanwhile: Callable[[], None] | None = None) -> None:
        if self._instrument:
            self._instrument(program)
        else:
            program.run(self.threads, meanwhile)

    @contextmanager
    def instrumented(self, run: Callable[[Program], None]) -> Iterator[None]:
        """Within this, `run` runs each program, and may measure it."""
        self._instrument = run
        try:
            yield
        finally:
            self._instrument = None
