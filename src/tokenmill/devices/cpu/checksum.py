"""Checksums of packed weights that run at the speed of memory, on the model's threads.

They find damage, not forgery, and are the same for every instruction set and number of threads.
"""

import numpy as np
from numpy.typing import NDArray

from tokenmill.devices.cpu import isa
from tokenmill.devices.cpu.ir import I8, I32, I64, Pointer, Variable, vector
from tokenmill.devices.cpu.jit import Kernel
from tokenmill.devices.cpu.pool import pool_for
from tokenmill.devices.cpu.program import Program, Tasks
from tokenmill.graph.tensor import Bytes
from tokenmill.runtime.options import RunnerOptions

_STREAMS = 4
"""Parts of a span that are read side by side, to keep more loads in flight."""
_LINE = 64
_SPANS_PER_TURN = 256
"""Other models share the threads, and get them back this often."""
_MULTIPLIER, _WIDE_MULTIPLIER = 0x2545F491, 0x2545F4914F6CDD1D  # odd, so that no bit is lost


class Checksums:
    def __init__(self, options: RunnerOptions) -> None:
        self._pool, self._threads = pool_for(options)
        self._isa = isa.choose()

    def of(self, data: Bytes, spans: NDArray[np.int64]) -> NDArray[np.uint64]:
        """A checksum for each row of `spans`, which is a start in `data` and a size."""
        sums = np.empty(len(spans), np.uint64)
        for first in range(0, len(spans), _SPANS_PER_TURN):
            turn = np.ascontiguousarray(spans[first : first + _SPANS_PER_TURN], np.int64)
            program, tasks = Program(self._isa, self._pool), Tasks(np.array([len(turn)]))
            program.add("checksum", tasks, fold, data=data, spans=turn, sums=sums[first:])
            program.link()
            program.run(self._threads if len(turn) > 1 else 1)
        return sums


def fold(k: Kernel, *, data: Pointer, spans: Pointer, sums: Pointer) -> None:
    """A task is one span. Each step is a bijection, so a change to one word always shows."""
    words, stride = vector(I32, _LINE // 4), _STREAMS * _LINE
    for span in k.tasks():
        start, size = data + k.load(I64, spans + span * 16), k.load(I64, spans + span * 16 + 8)
        length = size // stride * _LINE
        states = [Variable(k.value(1, words)) for _ in range(_STREAMS)]
        for offset in k.range(0, length, _LINE):
            for stream, state in enumerate(states):
                line = start + offset + length * stream
                k.prefetch(line + 2048)
                mixed = (state.value + k.load(words, line)) * _MULTIPLIER
                state.value = mixed ^ (mixed >> 15)
        for stream, state in enumerate(states):
            k.store(k.scratch + stream * _LINE, state.value)

        total = Variable(size)
        left_over = start + length * _STREAMS, size % stride, I8
        for first, count, type in (k.scratch, stride, I32), left_over:
            for offset in k.range(0, count, type.width // 8):
                word = k.load(type, first + offset).to(I64, signed=False)
                mixed = (total.value + word) * _WIDE_MULTIPLIER
                total.value = mixed ^ (mixed >> 29)
        k.store(sums + span * 8, total.value)
