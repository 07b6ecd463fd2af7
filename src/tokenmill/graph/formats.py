"""The quantized formats that run at their stored size: for each, a table entry and one function.

The function takes stored blocks apart into integers and scales. From the entry alone, `panels`
then lays them out, and the kernels read them. A weight is

    gain * scale * (subscale - subscale_offset) * (table[code] - offset)  +  minimum * subminimum

without the parts that its format does not have. IQ1, IQ2 and IQ3 store no code for each weight,
but an index into a `Codebook` for every four or eight.
"""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tokenmill.graph.grouped import GROUPED, Grouped
from tokenmill.graph.tensor import Bytes

Integers = NDArray[np.integer[Any]]


class Parts(NamedTuple):
    """Each has a row for each block. Scales are left as their bytes."""

    codes: NDArray[Any]
    """A byte for each weight, or the indices into a codebook."""
    scale: Bytes
    minimum: Bytes | None = None
    subscales: Bytes | None = None
    """The subscales, and behind them the subminimums."""
    signs: Bytes | None = None
    """A 0 or 1 for each weight of a codebook, or for each index."""


class Codebook(NamedTuple):
    """An entry holds the levels of a few weights. A weight's code is its sign above its level."""

    name: str
    """The type that has this grid in the `gguf` package."""
    width: int
    """Weights in an entry."""
    index_bits: int
    shared_sign: bool = False
    """The weights of an entry have one sign between them."""

    def levels(self) -> Bytes:
        """(entries, width). A level is the rank of a value among those of the grid."""
        return _levels(self.name)


@cache
def _levels(name: str) -> Bytes:
    import gguf

    kind = getattr(gguf.quants, name)
    kind.init_grid()
    return np.asarray(np.searchsorted(kind.grid_map, kind.grid), np.uint8).reshape(kind.grid_shape)


@dataclass(frozen=True)
class Format:
    name: str
    unpack: Callable[[Bytes], Parts] = field(repr=False)
    block_bytes: int
    bits: int
    """Per code. A code of 8 bits is signed."""
    offset: int = 0
    minimum: bool = False
    group: int = 32
    """Weights that share a scale."""
    subscale_bits: int = 0
    subscale_offset: int = 0
    table: tuple[int, ...] = ()
    scale_type: Literal["f16", "bf16", "f32", "e8m0", "e4m3"] = "f16"
    """Those of one byte count half, since FP4's table holds twice its values."""
    gain: float = 1.0
    odd_subscales: bool = False
    """A stored subscale s stands for 2 * s + 1."""
    codebook: Codebook | None = None
    ternary: bool = False
    """The codes are below 3, so that five fit in a byte."""
    least_block: int = 32
    """Weights in a stored block, if that has several groups and no subscales."""
    row_scale: bool = False
    """Each row ends in a float32 that multiplies all its weights."""
    zero_point: bool = False
    """The minimum is stored as a byte z, which stands for -z * scale."""
    float_codes: bool = False
    """The codes are E4M3 floats, which multiply activations that are not rounded."""

    @property
    def block(self) -> int:
        """Weights in `block_bytes`."""
        return 256 if self.subscale_bits else max(self.group, self.least_block)

    @property
    def input_block(self) -> int:
        """Activations that share a scale when they are rounded to 8 bits; or 0 if they are not."""
        return 0 if self.float_codes else 256 if self.subscale_bits else 32

    @property
    def scale_bytes(self) -> int:
        return {"f32": 4, "f16": 2, "bf16": 2}.get(self.scale_type, 1)

    @property
    def minimum_bytes(self) -> int:
        return 1 if self.zero_point else self.scale_bytes

    @property
    def peak(self) -> int | None:
        """The largest integer, or None if the integers are signed."""
        if self.bits == 8 or min(self.table, default=0) < 0:
            return None
        return max(self.table, default=(1 << self.bits) - 1)


def _fields(packed: Bytes, bits: int, run: int) -> Bytes:
    """GGUF's usual order: each run of bytes gives its lowest fields, then its next ones."""
    shifts = np.arange(0, 8, bits, dtype=np.uint8)[:, None]
    fields = (packed.reshape(len(packed), -1, 1, run) >> shifts) & np.uint8((1 << bits) - 1)
    return fields.reshape(len(packed), -1)


def _joined(low: Bytes, high: Bytes, bits: int) -> Bytes:
    """`high` above the `bits` of `low`."""
    return low | high << np.uint8(bits)


def _q8(b: Bytes) -> Parts:
    return Parts(b[:, 2:], b[:, :2])


def _q4_0(b: Bytes) -> Parts:
    return Parts(_fields(b[:, -16:], 4, 16), b[:, :-16])


def _q4_1(b: Bytes) -> Parts:
    return Parts(_fields(b[:, 4:], 4, 16), b[:, :2], b[:, 2:4])


def _q5_0(b: Bytes) -> Parts:
    return Parts(_joined(_fields(b[:, 6:], 4, 16), _fields(b[:, 2:6], 1, 1), 4), b[:, :2])


def _q5_1(b: Bytes) -> Parts:
    codes = _joined(_fields(b[:, 8:], 4, 16), _fields(b[:, 4:8], 1, 1), 4)
    return Parts(codes, b[:, :2], b[:, 2:4])


def _q2_k(b: Bytes) -> Parts:
    subscales = _fields(b[:, :16], 4, 16)
    return Parts(_fields(b[:, 16:80], 2, 32), b[:, 80:82], _negated(b[:, 82:]), subscales)


def _q3_k(b: Bytes) -> Parts:
    codes = _joined(_fields(b[:, 32:96], 2, 32), _fields(b[:, :32], 1, 32), 2)
    subscales = _joined(_fields(b[:, 96:104], 4, 8), _fields(b[:, 104:108], 2, 4), 4)
    return Parts(codes, b[:, 108:], None, subscales)


def _q4_k(b: Bytes) -> Parts:
    scales, minimums, shared = b[:, 4:8], b[:, 8:12], b[:, 12:16]
    last_scales, last_minimums = shared & 15 | scales >> 6 << 4, shared >> 4 | minimums >> 6 << 4
    subscales = np.hstack([scales & 63, last_scales, minimums & 63, last_minimums])
    return Parts(_fields(b[:, -128:], 4, 32), b[:, :2], _negated(b[:, 2:4]), subscales)


def _q5_k(b: Bytes) -> Parts:
    low = _q4_k(b)
    return low._replace(codes=_joined(low.codes, _fields(b[:, 16:48], 1, 32), 4))


def _q6_k(b: Bytes) -> Parts:
    codes = _joined(_fields(b[:, :128], 4, 64), _fields(b[:, 128:192], 2, 32), 4)
    return Parts(codes, b[:, 208:], None, b[:, 192:208] ^ np.uint8(128))


def _iq4_xs(b: Bytes) -> Parts:
    subscales = _joined(_fields(b[:, 4:8], 4, 1), _fields(b[:, 2:4], 2, 1), 4)
    return Parts(_fields(b[:, 8:], 4, 16), b[:, :2], None, subscales)


def _iq1_s(b: Bytes) -> Parts:
    high = _words(b[:, 34:], "<u2")
    indices = _indices(b[:, 2:34], _cut(high, 3, 4))
    signs = np.repeat(high >> 15, 4, 1).astype(np.uint8)
    return Parts(indices, b[:, :2], None, _cut(high >> 12, 3, 1), signs)


def _iq1_m(b: Bytes) -> Parts:
    """Each word of its subscales is topped by four bits of its scale."""
    high = _fields(b[:, 32:48], 4, 1)
    scale = b[:, 49::4] >> np.uint8(4) | b[:, 51::4] & np.uint8(0xF0)
    subscales = _cut(_words(b[:, 48:], "<u2"), 3, 4)
    return Parts(_indices(b[:, :32], high & 7), scale, None, subscales, high >> np.uint8(3))


def _iq2_xxs(b: Bytes) -> Parts:
    groups = b[:, 2:].reshape(len(b), 8, 2, 4)
    indices, rest = (groups[:, :, half].reshape(len(b), -1) for half in range(2))
    signs = _with_parity(_cut(_words(rest, "<u4"), 7, 4))
    return Parts(indices, b[:, :2], None, rest[:, 3::4] >> np.uint8(4), signs)


def _iq2_xs(b: Bytes) -> Parts:
    indices, signs = _indices(b[:, 2:66:2], b[:, 3:66:2] & 1), _with_parity(b[:, 3:66:2] >> 1)
    return Parts(indices, b[:, :2], None, _fields(b[:, 66:], 4, 1), signs)


def _iq2_s(b: Bytes) -> Parts:
    indices = _indices(b[:, 2:34], _fields(b[:, 66:74], 2, 1))
    return Parts(indices, b[:, :2], None, _fields(b[:, 74:], 4, 1), _bits(b[:, 34:66]))


def _iq3_xxs(b: Bytes) -> Parts:
    signs = _with_parity(_cut(_words(b[:, 66:], "<u4"), 7, 4))
    return Parts(b[:, 2:66], b[:, :2], None, b[:, 69::4] >> np.uint8(4), signs)


def _iq3_s(b: Bytes) -> Parts:
    indices = _indices(b[:, 2:66], _bits(b[:, 66:74]))
    return Parts(indices, b[:, :2], None, _fields(b[:, 106:], 4, 1), _bits(b[:, 74:106]))


def _tq1_0(b: Bytes) -> Parts:
    """A byte is a fraction of 256, and its codes are that fraction's digits in base 3."""
    powers = 3 ** np.arange(5, dtype=np.uint8)[:, None]
    runs = [b[:, None, :32] * powers, b[:, None, 32:48] * powers, b[:, None, 48:52] * powers[:4]]
    fractions = np.hstack([run.reshape(len(b), -1) for run in runs])
    return Parts((fractions.astype(np.uint16) * 3 >> 8).astype(np.uint8), b[:, 52:])


def _tq2_0(b: Bytes) -> Parts:
    return Parts(_fields(b[:, :64], 2, 32), b[:, 64:])


def _q1_0(b: Bytes) -> Parts:
    return Parts(_bits(b[:, 2:]), b[:, :2])


def _q2_0(b: Bytes) -> Parts:
    return Parts(_fields(b[:, 2:], 2, 1), b[:, :2])


def _nvfp4(b: Bytes) -> Parts:
    scales = np.where(b[:, :4] == 0x7F, 0, b[:, :4] & 0x7F)  # llama.cpp reads NaN as 0
    return Parts(_fields(b[:, 4:], 4, 8), scales)


def _bits(packed: Integers) -> Bytes:
    return np.unpackbits(packed.view(np.uint8), 1, bitorder="little")


def _words(packed: Bytes, type: str) -> Integers:
    return np.ascontiguousarray(packed).view(type)


def _cut(words: Integers, bits: int, count: int) -> Bytes:
    """The lowest `count` fields of each word."""
    fields = [(words >> bits * i).astype(np.uint8) & (1 << bits) - 1 for i in range(count)]
    return np.stack(fields, -1).reshape(len(words), -1)


def _indices(low: Bytes, high: Integers) -> NDArray[np.uint16]:
    return low | high.astype(np.uint16) << np.uint16(8)


def _with_parity(sevens: Integers) -> Bytes:
    """Seven signs of eight are stored. The last makes the number of minus signs even."""
    parity = sevens
    for shift in 4, 2, 1:
        parity = parity ^ parity >> shift
    return _bits(sevens | parity << 7)


def _negated(half: Bytes) -> Bytes:
    return half ^ np.array([0, 128], np.uint8)


def _coded(
    name: str,
    unpack: Callable[[Bytes], Parts],
    block_bytes: int,
    codebook: Codebook,
    values: tuple[int, ...],
    gain: float,
    group: int,
    subscale_bits: int = 4,
) -> Format:
    """A format with a codebook. Its `values` by code are shifted so that none is negative."""
    offset = -min(values)
    return Format(
        name,
        unpack,
        block_bytes,
        bits=(len(values) - 1).bit_length(),
        offset=offset,
        group=group,
        subscale_bits=subscale_bits,
        table=tuple(offset + value for value in values),
        gain=gain,
        odd_subscales=True,
        codebook=codebook,
    )


def _signed(*sizes: int) -> tuple[int, ...]:
    return (*sizes, *(-size for size in sizes))


_IQ1_BOOK = Codebook("IQ1_S", 8, 11, shared_sign=True)
# In eighths: the levels are -1, 0 and 1, and the sign is that of an eighth which is added to them.
_IQ1 = (-7, 1, 9, 0, -9, -1, 7, 0)
_IQ2 = _signed(8, 25, 43, 0)
_IQ3_XXS = _signed(2, 6, 10, 14, 18, 22, 26, 31)
_IQ3_S = _signed(1, 3, 5, 7, 9, 11, 13, 15)
_IQ4 = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
_FP4 = tuple(12 + sign * size for sign in (1, -1) for size in (0, 1, 2, 3, 4, 6, 8, 12))
_NVFP4 = Format(
    "NVFP4", _nvfp4, 36, bits=4, offset=12, group=16, table=_FP4, scale_type="e4m3", least_block=64
)


def _grouped(layout: Grouped) -> Format:
    """Unsigned codes of 8 bits become signed ones, and the offset makes up for that."""
    is_float = layout.kind == "fp8"
    shift = 128 if layout.bits == 8 and not is_float else 0

    def unpack(b: Bytes) -> Parts:
        scale, offset, codes = layout.split(b)
        return Parts(codes ^ np.uint8(shift), scale, None if is_float else offset)

    return Format(
        layout.name,
        unpack,
        sum(layout.field_bytes),
        layout.bits,
        offset=-shift,
        minimum=not is_float,
        group=layout.group,
        scale_type=layout.scale_type,
        zero_point=layout.kind == "zero",
        float_codes=is_float,
    )


GGUF_FORMATS = {
    format.name: format
    for format in (
        Format("Q8_0", _q8, 34, bits=8),
        Format("Q4_0", _q4_0, 18, bits=4, offset=8),
        Format("Q4_1", _q4_1, 20, bits=4, minimum=True),
        Format("Q5_0", _q5_0, 22, bits=5, offset=16),
        Format("Q5_1", _q5_1, 24, bits=5, minimum=True),
        Format("Q2_K", _q2_k, 84, bits=2, minimum=True, group=16, subscale_bits=4),
        Format("Q3_K", _q3_k, 110, bits=3, offset=4, group=16, subscale_bits=6, subscale_offset=32),
        Format("Q4_K", _q4_k, 144, bits=4, minimum=True, subscale_bits=6),
        Format("Q5_K", _q5_k, 176, bits=5, minimum=True, subscale_bits=6),
        Format("Q6_K", _q6_k, 210, 6, offset=32, group=16, subscale_bits=8, subscale_offset=128),
        Format("IQ4_NL", _q4_0, 18, bits=4, table=_IQ4),
        Format("IQ4_XS", _iq4_xs, 136, bits=4, table=_IQ4, subscale_bits=6, subscale_offset=32),
        Format("MXFP4", _q4_0, 17, bits=4, offset=12, table=_FP4, scale_type="e8m0"),
        _NVFP4,
        replace(_NVFP4, name="NVFP4_SCALED", row_scale=True),
        _coded("IQ1_S", _iq1_s, 50, _IQ1_BOOK, _IQ1, gain=1 / 8, group=32),
        _coded("IQ1_M", _iq1_m, 56, _IQ1_BOOK, _IQ1, gain=1 / 8, group=16, subscale_bits=3),
        _coded("IQ2_XXS", _iq2_xxs, 66, Codebook("IQ2_XXS", 8, 8), _IQ2, gain=1 / 8, group=32),
        _coded("IQ2_XS", _iq2_xs, 74, Codebook("IQ2_XS", 8, 9), _IQ2, gain=1 / 8, group=16),
        _coded("IQ2_S", _iq2_s, 82, Codebook("IQ2_S", 8, 10), _IQ2, gain=1 / 8, group=16),
        _coded("IQ3_XXS", _iq3_xxs, 98, Codebook("IQ3_XXS", 4, 8), _IQ3_XXS, gain=1 / 2, group=32),
        _coded("IQ3_S", _iq3_s, 110, Codebook("IQ3_S", 4, 9), _IQ3_S, gain=1, group=32),
        Format("TQ1_0", _tq1_0, 54, bits=2, offset=1, group=256, ternary=True),
        Format("TQ2_0", _tq2_0, 66, bits=2, offset=1, group=256),
        Format("Q1_0", _q1_0, 18, bits=1, offset=1, group=128, table=(0, 2)),
        Format("Q2_0", _q2_0, 18, bits=2, offset=1, group=64),
        Format("Q2_0_G128", _q2_0, 34, bits=2, offset=1, group=128),
    )
}
FORMATS = GGUF_FORMATS | {name: _grouped(layout) for name, layout in GROUPED.items()}
