"""Measures what this machine can do at best: read memory, and multiply from registers."""

import time
from statistics import median

import numpy as np

from tokenmill.devices.cpu import memory
from tokenmill.devices.cpu.ir import I8, I32, Integer, Pointer, Variable, vector
from tokenmill.devices.cpu.isa import Isa
from tokenmill.devices.cpu.jit import Kernel
from tokenmill.devices.cpu.program import Program, Tasks
from tokenmill.graph.formats import FORMATS
from tokenmill.runtime import host

_TASK_BYTES = 2**20
_CHAINS = 10
_STEPS = 10_000


def bandwidth(isa: Isa, threads: int) -> float:
    """Bytes per second that the cores sustain, at the best of several numbers of streams."""
    tasks = min(2**30, host.usable_memory() // 8) // _TASK_BYTES
    data = memory.allocate(tasks * _TASK_BYTES, huge=True)
    data[:] = 1
    seconds = []
    for streams in (1, 2, 4, 8):
        program = Program(isa)
        program.add("read", Tasks(np.array([tasks])), _read, streams, data=data)
        seconds.append(_seconds(program, threads))
    return data.size / min(seconds)


def products(isa: Isa, threads: int, format: str) -> float:
    """Multiply-adds per second in a format's instructions, with no loads, unpacking or scales."""
    if format in FORMATS and FORMATS[format].float_codes:
        format = "F32"
    tasks, program = 500 * threads, Program(isa)
    program.add("multiply", Tasks(np.array([tasks])), _multiply, format, steps=_STEPS)
    per_step = _CHAINS * isa.lanes * (4 if format in FORMATS else 2 if format == "I16" else 1)
    return tasks * _STEPS * per_step / _seconds(program, threads)


def _seconds(program: Program, threads: int) -> float:
    program.link()
    times = []
    for _ in range(5):
        started = time.perf_counter()
        program.run(threads)
        times.append(time.perf_counter() - started)
    return median(times)


def _read(k: Kernel, streams: int, *, data: Pointer) -> None:
    total, length = Variable(k.value(0, vector(I32, 16))), _TASK_BYTES // streams
    for task in k.tasks():
        for offset in k.range(0, length, 64):
            for stream in range(streams):
                line = data + task * _TASK_BYTES + offset + stream * length
                k.prefetch(line + 2048)
                total.value += k.load(total.type, line)
    k.store(k.scratch, total.value)


def _multiply(k: Kernel, format: str, *, steps: Integer) -> None:
    isa = k.isa
    lanes = k.ints if format == "I16" else k.floats
    x = Variable(k.value(1, vector(I8, 4 * isa.lanes) if format in FORMATS else lanes))
    multiply_add = isa.dot_of_pairs if format == "I16" else isa.fma
    if format in FORMATS:
        peak = FORMATS[format].peak
        weights = isa.operands(isa.pin(x.value), peak)
        totals = [Variable(isa.dot(None, weights, x.value, peak)) for _ in range(_CHAINS)]
    else:
        totals = [Variable(x.value) for _ in range(_CHAINS)]
    for _ in k.tasks():
        for _ in k.range(0, steps):
            for total in totals:
                x.value = isa.pin(x.value)  # a new value to LLVM, so that no product is shared
                if format in FORMATS:
                    total.value = isa.pin(isa.dot(total.value, weights, x.value, peak))
                else:
                    total.value = isa.pin(multiply_add(x.value, x.value, total.value))
    for index, total in enumerate(totals):
        k.store(k.scratch + 64 * index, total.value)
