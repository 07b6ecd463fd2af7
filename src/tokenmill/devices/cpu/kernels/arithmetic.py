"""Vector arithmetic that several kernels share, each with one fixed order of operations."""

import math
from collections.abc import Callable, Sequence
from functools import reduce

from tokenmill.devices.cpu.ir import F32, I8, I16, I32, Value
from tokenmill.devices.cpu.jit import Kernel

LOG2_E = 1.4426950408889634
ROUNDER = 1.5 * 2**23
"""Adding this to a float leaves the nearest integer in its lowest bits."""
_EXP2 = (1.326472e-3, 9.671513e-3, 5.550734e-2, 0.2402224, 0.6931470, 1.0)
"""2 ** x for |x| <= 0.5, to 2e-7."""
_ROUGH_EXP2 = (5.500893e-2, 0.2422110, 0.6932829, 1.0)
"""To 1e-4."""
_NORM = 32700
"""2 ** 15, less a margin for rounding."""


def exp2(k: Kernel, x: Value, rough: bool = False) -> Value:
    """2 ** x for x < 128. Exactly 1 at 0, and exactly 0 from -127 down and for NaN."""
    x = k.max(x, -127.0)
    biased = x + (ROUNDER + 127)
    fraction = x - (biased - (ROUNDER + 127))
    power = polynomial(k, fraction, _ROUGH_EXP2 if rough else _EXP2)
    return power * (biased.view(I32) << 23).view(F32)


def polynomial(k: Kernel, x: Value, coefficients: Sequence[float]) -> Value:
    """The highest power comes first."""
    result = k.value(coefficients[0], x.type)
    for coefficient in coefficients[1:]:
        result = k.isa.fma(result, x, k.value(coefficient, x.type))
    return result


def fold(x: Value, combine: Callable[[Value, Value], Value]) -> Value:
    """Combine the lanes, a power of two of them, as a tree."""
    while (lanes := len(x)) > 1:
        x = combine(x.pick(range(lanes // 2)), x.pick(range(lanes // 2, lanes)))
    return x[0]


def lane_numbers(k: Kernel, like: Value) -> Value:
    return k.value(list(range(len(like))), like.view(I32).type)


def transposed(rows: list[Value]) -> list[Value]:
    """Of a square: as many vectors as each has lanes."""
    half = len(rows) // 2
    zipped = [lane + 2 * half * other for lane in range(2 * half) for other in range(2)]
    for _ in range(half.bit_length()):
        pairs = zip(rows[:half], rows[half:], strict=True)
        rows = [a.pick(zipped[i : i + 2 * half], b) for a, b in pairs for i in (0, 2 * half)]
    return rows


def hadamard(k: Kernel, x: Value) -> Value:
    """The orthonormal transform across the lanes, by butterflies."""
    lanes = range(len(x))
    for bit in (1 << stage for stage in range(len(x).bit_length() - 1)):
        signs = k.value([-1 if lane & bit else 1 for lane in lanes], x.view(I32).type).to(F32)
        x = k.isa.fma(x, signs, x.pick(lane ^ bit for lane in lanes))
    return x * math.sqrt(1 / len(x))


def magnitude(x: Value) -> Value:
    """The bits of |x|, which as integers have the same order, with NaN above all."""
    return x.view(I32) & 0x7FFFFFFF


def nearest(x: Value) -> Value:
    """The nearest integers, for |x| < 2 ** 22."""
    return (x + ROUNDER).view(I32) - x.k.value(ROUNDER, F32).view(I32)


def quantize(k: Kernel, *parts: Value, largest: int = 127) -> tuple[list[Value], Value]:
    """The parts as integers from -largest to largest, in 32-bit lanes, and their one scale."""
    peak = k.intrinsic("vector.reduce.smax", reduce(k.max, map(magnitude, parts))).view(F32)
    peak = k.max(k.value(1e-30, F32), peak)  # in this order, a NaN reaches the scale
    inverse = k.value(largest, F32) / peak
    return [nearest(part * inverse) for part in parts], peak / largest


def quantize_by_norm(k: Kernel, x: Value, largest: int = 0) -> tuple[Value, Value]:
    """x as 16-bit integers, and their scale. The integers' norm is under 2 ** 15, so that the dot
    product of two such vectors fits in 32 bits, however long they are. With `largest`, no integer
    exceeds that either."""
    lanes = 1 << (len(x) - 1).bit_length()
    squares = (x * x).pick([min(i, len(x)) for i in range(lanes)], k.value(0, x.type))
    norm = k.max(k.value(1e-15, F32), k.intrinsic("sqrt", fold(squares, Value.__add__)))
    if largest:
        peak = k.intrinsic("vector.reduce.smax", magnitude(x)).view(F32)
        norm = k.max(peak * (_NORM / largest), norm)
    return nearest(x * (k.value(_NORM, F32) / norm)).to(I16), norm / _NORM


def to_bytes(k: Kernel, integers: Value) -> Value:
    """Clamping changes nothing here, but lets LLVM use the packing instructions."""
    return k.min(k.max(integers, -128), 127).to(I8)
