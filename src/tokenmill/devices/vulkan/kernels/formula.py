"""One pass over rows: evaluates a `Term`, and may round the result to bytes for a matmul."""

from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple, cast

from tokenmill.devices.vulkan import ir
from tokenmill.devices.vulkan.ir import Array, Value, Variable, exp, maximum, minimum, select
from tokenmill.devices.vulkan.kernels.rows import RowCount
from tokenmill.devices.vulkan.packing import CHUNK
from tokenmill.devices.vulkan.spirv import Op
from tokenmill.graph.ops import Term

Encoding = Literal["floats", "bytes", "mixed bytes"]
"""How a matmul reads a row, which zeros pad to whole chunks. Bytes are followed by a scale for each
chunk. `graph/mixing.py` explains the mixing."""

_PART = 512
_MOVES = "pick", "repeat", "tile", "stretch", "gather"
"""The operations that read their operand at another row or column."""


def _sigmoid(x: Value) -> Value:
    return 1.0 / (1.0 + exp(minimum(0.0 - x, 80.0)))


def _gelu(x: Value) -> Value:
    """By Abramowitz and Stegun's formula 7.1.26 for erfc, which errs by less than 1.5e-7."""
    t, series = 1.0 / (1.0 + ir.absolute(x) * (0.3275911 * 0.5**0.5)), ir.value(0.0)
    for coefficient in 1.061405429, -1.453152027, 1.421413741, -0.284496736, 0.254829592:
        series = (series + coefficient) * t
    tail = 0.5 * series * exp(-0.5 * x * x)
    return x * select(x < 0, tail, 1.0 - tail)


_FUNCTIONS: dict[str, Callable[..., Value]] = {
    "add": Value.__add__,
    "multiply": Value.__mul__,
    "clamp": lambda x, low, high: ir.clamp(x, max(low, -3e38), min(high, 3e38)),
    "silu": lambda x: x * _sigmoid(x),
    "gelu": _gelu,
    "gelu_tanh": lambda x: x * _sigmoid(1.5957691216057308 * (x + 0.044715 * x * x * x)),
    "relu": lambda x: maximum(x, 0.0),
    "relu2": lambda x: x * maximum(x, 0.0),
    "sigmoid": _sigmoid,
    "tanh": lambda x: 2.0 * _sigmoid(2.0 * x) - 1.0,
    "softplus": lambda x: maximum(x, 0.0) + ir.log(1.0 + exp(0.0 - ir.absolute(x))),
    "exp": lambda x: exp(minimum(x, 88.0)),
    "signed_sqrt": lambda x: ir.sign(x) * ir.sqrt(maximum(ir.absolute(x), 1e-6)),
}


class Tiling(NamedTuple):
    """A workgroup takes `span` columns of a row, which are those of one norm if there is any."""

    span: int
    parts: int


def tiling(term: Term, width: int) -> Tiling:
    span = next((t.constants[3] for t in term.walk() if t.operation == "normalize"), _PART)
    return Tiling(min(span, width), -(-width // span))


def fits(term: Term, encodes: bool, width: int) -> bool:
    """Whether `evaluate` can compute the term. It may have one norm, but not under a `_MOVES`."""
    norms = [each for each in term.walk() if each.operation == "normalize"]
    moved = (inner for t in term.walk() if t.operation in _MOVES for inner in t.walk())
    arrays = sum(t.operation in ("input", "vector", "substitute", *_MOVES) for t in term.walk())
    span, parts = tiling(term, width)
    return (
        len(norms) <= 1
        and all(each.operation != "normalize" for each in moved)
        and arrays <= ir.MOST_ARRAYS - 2
        and not (encodes and parts > 1 and span % CHUNK)
    )


def encoded_stride(encoding: Encoding, width: int) -> int:
    chunks = -(-width // CHUNK)
    return chunks * CHUNK if encoding == "floats" else 9 * chunks + -chunks % 4


def evaluate(
    count: RowCount, term: Term, out: Array, width: int, encoding: Encoding | None
) -> None:
    """A term's constants hold the arrays that it reads: see `VulkanExecutable._placed`."""
    span, parts = tiling(term, width)
    _, row, part, _ = ir.workgroup(256 if span > 1024 else 128 if span > 256 else 32)
    ir.exit_if(row >= count.get())
    first = part * span
    scaling: list[Value] = []
    for norm in (each for each in term.walk() if each.operation == "normalize"):
        scaling = _statistics(norm, row, first)
    if encoding in (None, "floats"):
        padding = -width % CHUNK if encoding else 0
        for i in ir.spread(span + padding * (parts == 1)):
            with ir.when(first + i < width + padding):
                out[row, first + i] = _padded(term, row, first + i, width, scaling)
        return
    chunks = -(-width // CHUNK)
    for i in ir.spread(minimum(span + -span % CHUNK, chunks * CHUNK - first) // 4):
        column = first + 4 * i
        quad = [_padded(term, row, column + j, width, scaling) for j in range(4)]
        quad = _mixed(quad, i) if encoding == "mixed bytes" else quad
        a, b, c, d = map(ir.absolute, quad)
        peak = maximum(ir.across(8, maximum(maximum(a, b), maximum(c, d)), maximum), 1e-30)
        gain = 127.0 / peak
        out[row, column // 4] = ir.pack_bytes([x * gain for x in quad])
        with ir.when((i % 8).equals(0)):
            out[row, 8 * chunks + column // CHUNK] = (peak / 127.0).bits_as("int")


def _padded(term: Term, row: Value, column: Value, width: int, scaling: Sequence[Value]) -> Value:
    return select(column < width, _at(term, row, minimum(column, width - 1), scaling), 0.0)


def _at(term: Term, row: Value, column: Value, scaling: Sequence[Value] = ()) -> Value:
    """One element of the term. `scaling` is the mean and the gain of its norm."""
    operation, terms, constants = term
    first: Any = constants[0] if constants else None
    match operation:
        case "input":
            return cast(Array, first)[row, column]
        case "number":
            return ir.value(float(first))
        case "vector":
            return cast(Array, first)[column % first.stride]
        case "pick":
            row = first[row] if isinstance(first, Array) else row // first
        case "repeat":
            column = ir.value(0)
        case "tile":
            column = column % first
        case "stretch":
            column = column // first
        case "gather":
            column = first[column]
    x, *others = (_at(each, row, column, scaling) for each in terms)
    if operation == "substitute":
        return select(first[row] > 0, others[0], x)
    if operation == "normalize":
        return (x - scaling[0]) * scaling[1]
    return x if operation in _MOVES else _FUNCTIONS[operation](x, *others, *constants)


def _statistics(norm: Term, row: Value, first: Value) -> list[Value]:
    eps, centered, floor, size = norm.constants

    def mean_of(function: Callable[[Value], Value]) -> Value:
        total = Variable(0.0)
        for i in ir.spread(size):
            total.add(function(_at(norm.terms[0], row, first + i)))
        return ir.reduce(total.get()) / int(size)

    mean = mean_of(lambda x: x) if centered else ir.value(0.0)
    square = maximum(mean_of(lambda x: (x - mean) * (x - mean)), floor)
    return [mean, 1.0 / ir.sqrt(square + eps)]


def _mixed(quad: Sequence[Value], index: Value) -> list[Value]:
    """The Hadamard transform of a chunk, whose quads are in eight neighbouring threads."""
    a, b, c, d = quad
    quad = [(a + b) + (c + d), (a - b) + (c - d), (a + b) - (c + d), (a - b) - (c - d)]
    for bit in 1, 2, 4:
        sign = select((index & bit) > 0, -1.0, 1.0)
        quad = [ir.shuffle(x, bit, Op.GroupShuffleXor) + sign * x for x in quad]
    return [x * CHUNK**-0.5 for x in quad]
