"""The pass between two matmuls: a norm or an activation, fused with quantizing its result.

The output is laid out as [chunk of 256 columns][row][group of 32], so that the tiles of a matmul
read one stream, whatever their size.
"""

from collections.abc import Callable
from typing import NamedTuple

from tokenmill.backends.cpu.formats import FORMATS
from tokenmill.backends.cpu.ir import F32, I32, Integer, Operand, Pointer, Value, Variable, vector
from tokenmill.backends.cpu.isa import Isa
from tokenmill.backends.cpu.jit import Kernel
from tokenmill.backends.cpu.kernels.arithmetic import (
    LOG2_E,
    exp2,
    fold,
    lane_numbers,
    quantize,
    to_bytes,
)
from tokenmill.backends.cpu.panels import CHUNK
from tokenmill.backends.cpu.step import MAX_ROWS

GROUP = vector(F32, 32)


class Input(NamedTuple):
    """The form in which a matmul takes its activations.

    A group is 32 floats, or else 32 bytes, their scale, and for each `summed` of them their
    sum times the scale times `factor`. The sums undo the weights' offset, or apply their minimum.
    """

    summed: int = 0
    factor: int = 0

    @classmethod
    def of(cls, format: str, isa: Isa) -> "Input":
        if format not in FORMATS:
            return cls()
        weights = FORMATS[format]
        offset = weights.offset + (isa.signed_bias if weights.peak is None else 0)
        return cls(weights.group, 1 if weights.minimum else -offset)

    @property
    def group_bytes(self) -> int:
        if not self.summed:
            return 128
        return 36 + (128 // self.summed if self.factor else 0)

    @property
    def row_bytes(self) -> int:
        """Within one chunk."""
        return 8 * self.group_bytes

    @property
    def chunk_bytes(self) -> int:
        return (MAX_ROWS + 1) * self.row_bytes  # odd, or a row's chunks share their cache sets

    def at(self, base: Value, row: Value, group: Value) -> Value:
        in_chunk = row * self.row_bytes + group % 8 * self.group_bytes
        return base + group // 8 * self.chunk_bytes + in_chunk


def plain(
    k: Kernel, form: Input, width: int, *, out: Pointer, x: Pointer, x_stride: Integer
) -> None:
    """A task is one chunk of one row."""
    for task in k.tasks():
        row, groups = _split(k, task, width)
        _write(k, form, width, out, row, groups, _reader(k, x + row * x_stride))


def swiglu(
    k: Kernel,
    form: Input,
    width: int,
    *,
    out: Pointer,
    x: Pointer,
    x_stride: Integer,
    up: Pointer,
    up_stride: Integer,
) -> None:
    """A task is one chunk of one row."""
    for task in k.tasks():
        row, groups = _split(k, task, width)
        gates, ups = _reader(k, x + row * x_stride), _reader(k, up + row * up_stride)

        def gated(group: Value, gates: Reader = gates, ups: Reader = ups) -> Value:
            gate = gates(group)
            return gate * ups(group) / (exp2(k, k.min(gate * -LOG2_E, 126.0)) + 1.0)

        _write(k, form, width, out, row, groups, gated)


def rms_norm(
    k: Kernel,
    form: Input,
    width: int,
    eps: float,
    *,
    out: Pointer,
    x: Pointer,
    x_stride: Integer,
    weight: Pointer,
) -> None:
    """A task is one row."""
    groups = (0, -(-width // 32))
    for row in k.tasks():
        inputs, squares = _reader(k, x + row * x_stride), Variable(k.value(0, GROUP))
        for group in k.range(*groups):
            values = _within(k, inputs(group), group, width)
            squares.value = k.isa.fma(values, values, squares.value)
        mean = fold(squares.value, Value.__add__) / width
        scale = k.value(1, F32) / k.intrinsic("sqrt", mean + eps)

        def normed(group: Value, inputs: Reader = inputs, scale: Value = scale) -> Value:
            return inputs(group) * scale * _reader(k, weight)(group)

        _write(k, form, width, out, row, groups, normed)


Reader = Callable[[Value], Value]
"""Gives a row's 32 values in a group."""


def _reader(k: Kernel, row: Value) -> Reader:
    return lambda group: k.load(GROUP, row + group * 128)


def _split(k: Kernel, task: Value, width: int) -> tuple[Value, tuple[Value, Value]]:
    chunks = -(-width // CHUNK)
    first = task % chunks * 8
    return task // chunks, (first, k.min(first + 8, -(-width // 32)))


def _within(k: Kernel, values: Value, group: Value, width: int) -> Value:
    """Zero what lies past the row's end, which is whatever an earlier op left there."""
    if width % 32 == 0:
        return values
    return k.select(lane_numbers(k, values) + (group * 32).to(I32) < width, values, 0.0)


def _write(
    k: Kernel,
    form: Input,
    width: int,
    out: Value,
    row: Value,
    groups: tuple[Operand, Operand],
    read: Reader,
) -> None:
    for group in k.range(*groups):
        values, target = _within(k, read(group), group, width), form.at(out, row, group)
        if not form.summed:
            k.store(target, values)
            continue
        integers, scale = quantize(k, values)
        k.store(target, to_bytes(k, integers))
        k.store(target + 32, scale)
        for index, first in enumerate(range(0, 32, form.summed) if form.factor else ()):
            part = integers.pick(range(first, first + form.summed))
            total = k.intrinsic("vector.reduce.add", part) * form.factor
            k.store(target + (36 + 4 * index), total.to(F32) * scale)
