"""How a weight format lies on the card: as parts, each of which has fields of one size."""

from enum import IntEnum
from itertools import product
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from tokenmill.devices.cuda.kernels import unpack
from tokenmill.graph.formats import FORMATS, Format, Parts
from tokenmill.graph.grouped import GROUPED, e4m3_values
from tokenmill.graph.tensor import Tensor

STRIP, CHUNK = int(unpack.STRIP), int(unpack.CHUNK)
_FP8_GAIN = 256
"""Moves from FP8's values to their scales, which would be too small for halves."""
_DIGITS = 4
"""Ternary codes that share an index. Their 81 combinations fit in 7 bits."""


class Slot(IntEnum):
    """A part's place among a kernel's arguments. The first three are the planes of the codes."""

    LOW, MIDDLE, HIGH, SIGNS, SCALES, MINIMUMS, SUBSCALES, SUBMINIMUMS, ROW_SCALES, TABLE = range(
        10
    )


class Part(NamedTuple):
    """For each output, the columns are cut into `spans`, with so many items in `each`."""

    dtype: torch.dtype
    spans: int
    each: int

    @property
    def row_bytes(self) -> int:
        return self.dtype.itemsize * self.spans * self.each


class Constants(NamedTuple):
    """What a kernel is specialised to. Floats have only their bits."""

    bits: int
    """Of a code."""
    entry: int = 1
    """Weights that a code stands for."""
    group: int = 0
    offset: int = 0
    block: int = 0
    """Weights that share a scale, where those of a `group` share a subscale."""
    scale_bits: int = 16
    subscale_bits: int = 0
    subscale_step: int = 1
    subscale_offset: int = 0


class Coding(NamedTuple):
    name: str

    @property
    def inputs(self) -> torch.dtype:
        """The type of the activations that it is multiplied with."""
        return torch.float32 if self.name == "F32" else torch.float16

    @property
    def constants(self) -> tuple[int, ...]:
        if self.name not in FORMATS:
            return tuple(Constants(8 * self.inputs.itemsize))
        return tuple(_constants(FORMATS[self.name]))

    def parts(self, columns: int) -> dict[Slot, Part]:
        if self.name not in FORMATS:
            return {Slot.LOW: Part(self.inputs, -(-columns // CHUNK), CHUNK)}
        format, parts = FORMATS[self.name], {}
        for slot, (every, bits) in _fields(format).items():
            span = max(CHUNK, 32 // bits * every)
            parts[slot] = Part(torch.uint32, -(-columns // span), span // every * bits // 32)
        return parts | ({Slot.ROW_SCALES: Part(torch.float32, 1, 1)} if format.row_scale else {})

    def table(self) -> NDArray[np.float16] | None:
        """The value or the values of each code, unless it is just the code less an offset."""
        if (format := FORMATS.get(self.name)) is None:
            return None
        values = (np.array(format.table) - format.offset) * format.gain
        if format.float_codes:
            values = e4m3_values() / _FP8_GAIN
        elif format.ternary:
            values = np.array(list(product(range(3), repeat=_DIGITS))) - format.offset
        elif book := format.codebook:
            by_sign = values.reshape(2, -1)[: 1 + book.shared_sign]
            values = by_sign[:, book.levels()]
        return np.ascontiguousarray(values, np.float16) if values.size else None

    def pack(self, matrix: Tensor, start: int, stop: int) -> dict[Slot, NDArray[Any]]:
        """Some rows of each part."""
        if self.name not in FORMATS:
            floats = matrix.as_stored().floats(start, stop)
            return {Slot.LOW: floats if self.name == "F32" else halves(floats)}
        format, rows = FORMATS[self.name], matrix.converted(self.name).read(start, stop)
        blocks, row_scales = np.hsplit(rows, [rows.shape[1] - 4 * format.row_scale])
        values = _values(format, format.unpack(blocks.reshape(-1, format.block_bytes)))
        packed = {
            slot: _words(values[slot].reshape(len(rows), -1), bits)
            for slot, (_, bits) in _fields(format).items()
        }
        return packed | {Slot.ROW_SCALES: row_scales.copy().view(np.float32)}


def halves(values: np.ndarray) -> np.ndarray:
    return np.asarray(np.clip(values, -65504, 65504), np.float16)


def _constants(format: Format) -> Constants:
    bits, entry = (7, _DIGITS) if format.ternary else (format.bits, 1)
    if book := format.codebook:
        bits, entry = book.index_bits + book.shared_sign, book.width
    return Constants(
        bits,
        entry,
        format.group,
        format.offset + 128 * (format.bits == 8),
        format.block if format.subscale_bits else format.group,
        8 if format.scale_type == "e4m3" else 16,
        format.subscale_bits + -format.subscale_bits % 4,
        1 + format.odd_subscales,
        format.subscale_offset - format.odd_subscales,
    )


def _planes(bits: int) -> list[int]:
    return [width for width in (8, 4, 2, 1) if bits & width]


def _fields(format: Format) -> dict[Slot, tuple[int, int]]:
    """For each part, the columns that share a field, and the field's bits."""
    own = _constants(format)
    fields = {Slot(index): (own.entry, bits) for index, bits in enumerate(_planes(own.bits))}
    if format.codebook and not format.codebook.shared_sign:
        fields[Slot.SIGNS] = 1, 1
    for kind in range(1 + format.minimum):
        fields[Slot(Slot.SCALES + kind)] = own.block, own.scale_bits
        if own.subscale_bits:
            fields[Slot(Slot.SUBSCALES + kind)] = own.group, own.subscale_bits
    return fields


def _values(format: Format, parts: Parts) -> dict[Slot, NDArray[Any]]:
    """The unsigned number in each field of each part."""
    if layout := GROUPED.get(format.name):  # The card keeps their scales and minimums as halves.
        factors, *minimums = layout.factors(parts.scale, parts.minimum)
        parts = parts._replace(
            scale=halves(factors * (_FP8_GAIN if format.float_codes else 1)),
            minimum=halves(minimums[0]) if minimums else None,
        )
    codes, scale = parts.codes, parts.scale
    if format.bits == 8 and not format.float_codes:
        codes = codes ^ np.uint8(128)
    elif format.ternary:
        codes = codes.reshape(-1, _DIGITS) @ 3 ** np.arange(_DIGITS, dtype=np.uint8)[::-1]
    elif format.codebook and format.codebook.shared_sign and parts.signs is not None:
        codes = codes | parts.signs.astype(np.uint16) << np.uint16(format.codebook.index_bits)
    if format.scale_type == "e8m0":
        scale = halves(np.ldexp(0.5, scale.astype(np.int32) - 127))

    values, planes = {Slot.SCALES: scale}, _planes(_constants(format).bits)
    for index, bits in enumerate(planes):
        values[Slot(index)] = (codes >> sum(planes[:index]) & (1 << bits) - 1).astype(np.uint8)
    if parts.signs is not None:
        values[Slot.SIGNS] = parts.signs
    if parts.minimum is not None:
        values[Slot.MINIMUMS] = parts.minimum
    if parts.subscales is not None:
        for kind, own in enumerate(np.hsplit(parts.subscales, 1 + format.minimum)):
            values[Slot(Slot.SUBSCALES + kind)] = own
    return values


def _words(fields: NDArray[Any], bits: int) -> NDArray[np.uint32]:
    """Each row's fields from the lowest bits up. Those of 8 bits or more come as their bytes."""
    packed, per_byte = np.ascontiguousarray(fields).view(np.uint8), max(8 // bits, 1)
    packed = np.pad(packed, [(0, 0), (0, -packed.shape[1] % (4 * per_byte))])
    packed = np.bitwise_or.reduce([packed[:, i::per_byte] << i * bits for i in range(per_byte)])
    return np.ascontiguousarray(packed).view(np.uint32)
