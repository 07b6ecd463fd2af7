"""Element-wise formulas as code, 32 columns at a time."""

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from tokenmill.devices.cpu.ir import F32, I32, I64, PTR, Value, Variable, vector
from tokenmill.devices.cpu.jit import Kernel
from tokenmill.devices.cpu.kernels.arithmetic import LOG2_E, exp2, fold, lane_numbers, polynomial
from tokenmill.devices.cpu.kernels.records import ROW
from tokenmill.graph.ops import Term

GROUP = vector(F32, 32)
SPANNED = "normalize", "tile", "stretch"
_AHEAD = 4096

Reader = Callable[[Value], Value]
"""Gives the 32 values from some column of a span on."""


def span_of(term: Term) -> int:
    """The columns that its norms are taken over or that it repeats in, or 0 if it does neither."""
    return max((t.constants[-1] for t in term.walk() if t.operation in SPANNED), default=0)


def operand_row(k: Kernel, operands: Value, index: int, row: Value) -> Value:
    """`operands` holds an address and a stride for each."""
    return k.load(PTR, operands + 16 * index) + row * k.load(I64, operands + (16 * index + 8))


def within(k: Kernel, values: Value, column: Value, width: int) -> Value:
    """Zero what lies past the row's end, which is whatever an earlier op left there."""
    if width % 32 == 0:
        return values
    return k.select(lane_numbers(k, values) + column.to(I32) < width, values, 0.0)


class Span(NamedTuple):
    """`size` columns of one row."""

    k: Kernel
    rows: Value
    operands: Value
    row: Value
    start: Value
    size: int

    def reader(self, term: Term) -> Reader:
        """What is the same for the whole span, such as a norm's scale, is worked out at once."""
        k, (operation, terms, constants) = self.k, term
        if operation == "input":
            at = operand_row(k, self.operands, constants[0], self.row) + self.start * 4
            return lambda column: _stream(k, at + column * 4)
        if operation == "number":
            return lambda column: k.value(constants[0], GROUP)
        if operation == "repeat":
            one = k.load(F32, operand_row(k, self.operands, terms[0].constants[0], self.row))
            return lambda column: k.value(one, GROUP)
        if operation == "tile":
            return self._replace(start=k.value(0)).reader(terms[0])
        if operation == "stretch":
            own = operand_row(k, self.operands, terms[0].constants[0], self.row)
            filling = k.load(F32, own + self.start // self.size * 4)
            return lambda column: k.value(filling, GROUP)
        if operation == "gather":
            x, order = (operand_row(k, self.operands, t.constants[0], self.row) for t in terms)
            return lambda column: _gather(k, x, order + (self.start + column) * 4)
        if operation == "pick":
            return self._replace(row=ROW.read(k, self.rows, self.row, "source")).reader(terms[0])
        if operation == "normalize":
            return self._normalized(self.reader(terms[0]), *constants[:3])
        readers, function = list(map(self.reader, terms)), partial(_FUNCTIONS[operation], k)
        return lambda column: function(*(read(column) for read in readers), *constants)

    def _normalized(self, read: Reader, eps: float, centered: bool, floor: float) -> Reader:
        k = self.k
        if centered:
            mean = self._mean(read, Value.__add__)
            return self._normalized(lambda column: read(column) - mean, eps, False, floor)
        square = self._mean(read, lambda x, total: k.isa.fma(x, x, total))
        square = k.max(square, floor) if floor else square
        scale = k.value(1, F32) / k.intrinsic("sqrt", square + eps)
        return lambda column: read(column) * scale

    def _mean(self, read: Reader, add: Callable[[Value, Value], Value]) -> Value:
        total = Variable(self.k.value(0, GROUP))
        for column in self.k.range(0, self.size, 32):
            total.value = add(within(self.k, read(column), column, self.size), total.value)
        return fold(total.value, Value.__add__) / self.size


def _stream(k: Kernel, address: Value) -> Value:
    """Loads a group. A prompt's rows have left the caches, so it also fetches those to come."""
    for line in 0, 64:
        k.prefetch(address + (_AHEAD + line))
    return k.load(GROUP, address)


def _gather(k: Kernel, row: Value, columns: Value) -> Value:
    """Loads a group from the row's columns that are listed at the address `columns`."""
    group = k.value(0, GROUP)
    for lane in range(32):
        column = k.load(I32, columns + 4 * lane).to(I64)
        group = group.with_lane(lane, k.load(F32, row + column * 4))
    return group


def _exp(k: Kernel, x: Value, factor: float = 1.0) -> Value:
    return exp2(k, k.min(x * (factor * LOG2_E), 126.0))


def _sigmoid(k: Kernel, x: Value, factor: float = 1.0) -> Value:
    return k.value(1, GROUP) / (_exp(k, x, -factor) + 1.0)


def _gelu(k: Kernel, x: Value) -> Value:
    """With Abramowitz and Stegun's 7.1.26 for the tail of the normal distribution, to 1e-7."""
    t = k.value(1, GROUP) / (k.intrinsic("fabs", x) * (0.3275911 / math.sqrt(2)) + 1.0)
    series = polynomial(k, t, (1.061405429, -1.453152027, 1.421413741, -0.284496736, 0.254829592))
    tail = series * t * _exp(k, x * x, -0.5) * 0.5
    return x * k.select(x < 0, tail, k.value(1, GROUP) - tail)


def _gelu_tanh(k: Kernel, x: Value) -> Value:
    return x / (_exp(k, x * (x * x * 0.044715 + 1.0), -math.sqrt(8 / math.pi)) + 1.0)


def _softplus(k: Kernel, x: Value) -> Value:
    """log(1 + t) is 2 atanh(t / (2 + t)), whose series falls fast for t up to 1."""
    t = _exp(k, k.intrinsic("fabs", x), -1.0)
    s = t / (t + 2.0)
    return k.max(x, 0.0) + s * polynomial(k, s * s, [2 / n for n in range(13, 0, -2)])


def _signed_sqrt(k: Kernel, x: Value) -> Value:
    root = k.intrinsic("sqrt", k.max(k.intrinsic("fabs", x), 1e-6))
    return k.select(x > 0, root, k.select(x < 0, root * -1.0, x))


_FUNCTIONS: dict[str, Callable[..., Value]] = {
    "add": lambda k, x, y: x + y,
    "multiply": lambda k, x, y: x * y,
    "clamp": lambda k, x, low, high: k.min(k.max(x, low), high),
    "choose": lambda k, condition, yes, no: k.select(condition > 0, yes, no),
    "relu": lambda k, x: k.select(x < 0, 0.0, x),
    "relu2": lambda k, x: k.select(x < 0, 0.0, x * x),
    "silu": lambda k, x: x / (_exp(k, x, -1.0) + 1.0),
    "gelu": _gelu,
    "gelu_tanh": _gelu_tanh,
    "sigmoid": _sigmoid,
    "tanh": lambda k, x: _sigmoid(k, x, 2.0) * 2.0 - 1.0,
    "softplus": _softplus,
    "exp": _exp,
    "signed_sqrt": _signed_sqrt,
}
