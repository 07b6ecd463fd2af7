"""The pass between two matmuls: a formula, fused with quantizing its result.

A matmul's input is laid out as [chunk of 256 columns][row][group of 32], so that its tiles read
one stream, whatever their size.
"""

from typing import NamedTuple

from tokenmill.devices.cpu.ir import F32, I8, I16, I32, Integer, Pointer, Value, vector
from tokenmill.devices.cpu.isa import Isa
from tokenmill.devices.cpu.jit import Kernel
from tokenmill.devices.cpu.kernels.arithmetic import ROUNDER, hadamard, quantize, to_bytes
from tokenmill.devices.cpu.kernels.formula import GROUP, Span, within
from tokenmill.devices.cpu.panels import CHUNK
from tokenmill.graph.formats import FORMATS
from tokenmill.graph.ops import Term

_TASK_COLUMNS = 16 * CHUNK
"""Fewer take less time than handing them to another thread does."""


class InputFormat(NamedTuple):
    """The form in which a matmul takes its activations.

    A group is 32 floats, or else 32 bytes, their scale, and for each `summed` of them their
    sum times the scale times `factor`. The sums undo the weights' offset, or apply their minimum.

    If `primed`, a matmul's integer sums start from the bits of ROUNDER, and so are floats with no
    conversion. The group then ends in -ROUNDER * scale, and sums that undo an offset are integers
    to start from.

    For weights with subscales, a whole chunk has `one_scale`. Its 256 bytes are followed by that,
    and by the plain sums as 16-bit integers.
    """

    rows: int
    summed: int = 0
    factor: int = 0
    primed: bool = False
    mixed: bool = False
    """Each group goes through `mixing.mixed` first."""
    one_scale: bool = False

    @classmethod
    def of(cls, format: str, isa: Isa, rows: int, mixed: bool = False) -> "InputFormat":
        if format not in FORMATS or FORMATS[format].float_codes:
            return cls(rows)
        weights = FORMATS[format]
        if weights.subscale_bits:
            return cls(rows, weights.group, mixed=mixed, one_scale=True)
        factor = 1 if weights.minimum else -isa.offset(weights)
        return cls(rows, min(weights.group, 32), factor, isa.accumulates, mixed)

    @property
    def starts(self) -> bool:
        """The sums are integers to start from."""
        return self.primed and self.factor < 0

    @property
    def group_bytes(self) -> int:
        if not self.summed:
            return 128
        sums = 32 // self.summed if self.factor else 0
        return 32 if self.one_scale else 36 + 4 * sums + 4 * self.primed

    def sum_at(self, column: int) -> int:
        """Where in a group the sum is that includes a column."""
        return 36 + 4 * (column // self.summed)

    @property
    def row_bytes(self) -> int:
        """Within one chunk."""
        return 8 * self.group_bytes + (4 + 2 * CHUNK // self.summed if self.one_scale else 0)

    @property
    def chunk_bytes(self) -> int:
        return (self.rows + 1) * self.row_bytes  # odd, or a row's chunks share their cache sets

    def size(self, width: int) -> int:
        return -(-width // CHUNK) * self.chunk_bytes

    def at(self, base: Value, row: Value, group: Value) -> Value:
        in_chunk = row * self.row_bytes + group % 8 * self.group_bytes
        return base + group // 8 * self.chunk_bytes + in_chunk

    def floats(self, k: Kernel, base: Value, row: Value, group: Value, column: int) -> Value:
        """One vector of a group's values."""
        at = self.at(base, row, group)
        if not self.summed:
            return k.load(k.floats, at + 4 * column)
        scale = self.at(base, row, group & -8) + CHUNK if self.one_scale else at + 32
        return k.load(vector(I8, k.isa.lanes), at + column).to(F32) * k.load(F32, scale)


def tasks_per_row(width: int, span: int) -> int:
    return 1 if span else -(-width // _TASK_COLUMNS)


def evaluate(
    k: Kernel,
    term: Term,
    width: int,
    span: int,
    form: InputFormat | None,
    *,
    rows: Pointer,
    operands: Pointer,
    out: Pointer,
    out_stride: Integer,
) -> None:
    """Writes rows of floats if there is no `form`. A task is a row, or without norms part of one.

    A span's last group may run into the next span, which is written later.
    """
    per_row, size = tasks_per_row(width, span), span or CHUNK
    for task in k.tasks():
        row, first = task // per_row, task % per_row * _TASK_COLUMNS
        end = k.min(first + (width if span else _TASK_COLUMNS), width)
        target = k.scratch + first * -4 if form else out + row * out_stride
        for start in k.range(first, end, size):
            read = Span(k, rows, operands, row, start, size).reader(term)
            for offset in k.range(0, k.min(end - start, size), 32):
                k.store(target + (start + offset) * 4, read(offset))
        if form:  # in a loop of its own, as the CPU overlaps short chains of steps better
            for column in k.range(first, end, CHUNK if form.one_scale else 32):
                groups = [
                    within(k, k.load(GROUP, target + (column + at) * 4), column + at, width)
                    for at in range(0, CHUNK if form.one_scale else 32, 32)
                ]
                later = form.at(out, row + 2, column // 32)  # too far away for the CPU to foresee
                for line in range(0, form.row_bytes if form.one_scale else form.group_bytes, 64):
                    k.prefetch(later + line)
                if form.mixed:
                    groups = [hadamard(k, group) for group in groups]
                if form.one_scale:
                    _write_chunk(k, form, form.at(out, row, column // 32), groups)
                else:
                    _write_group(k, form, form.at(out, row, column // 32), *groups)


def _write_group(k: Kernel, form: InputFormat, target: Value, values: Value) -> None:
    if not form.summed:
        k.store(target, values)
        return
    [integers], scale = quantize(k, values)
    if form.primed:  # ROUNDER has two significant bits, and its product with this must be exact
        scale = (scale.view(I32) & -4).view(F32)
        k.store(target + (form.group_bytes - 4), scale * -ROUNDER)
    k.store(target, to_bytes(k, integers))
    k.store(target + 32, scale)
    for first in range(0, 32, form.summed) if form.factor else ():
        summed = integers.pick(range(first, first + form.summed))
        total = k.intrinsic("vector.reduce.add", summed) * form.factor
        word = total + k.value(ROUNDER, F32).view(I32) if form.starts else total.to(F32) * scale
        k.store(target + form.sum_at(first), word)


def _write_chunk(k: Kernel, form: InputFormat, target: Value, groups: list[Value]) -> None:
    integers, scale = quantize(k, *groups)
    k.store(target + CHUNK, scale)
    for index, group in enumerate(integers):
        k.store(target + 32 * index, to_bytes(k, group))
        for first in range(0, 32, form.summed):
            total = k.intrinsic("vector.reduce.add", group.pick(range(first, first + form.summed)))
            k.store(target + (CHUNK + 4 + 2 * ((32 * index + first) // form.summed)), total.to(I16))
