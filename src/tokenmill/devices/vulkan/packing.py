"""How a weight format lies on the card, at its stored size. `kernels/unpack.py` reads it back.

A format's entry in `graph/formats.py` gives its fields: codes, scales and so on. A field is cut
into planes of 1, 2, 4... bits, so that none straddles a word. A plane lies as [strip of outputs]
[cell][output][word], where a cell has the fields of a chunk of columns, or of several chunks if
they take less than a word. So the threads of a subgroup read one run of memory.
"""

from functools import cache, reduce
from itertools import product
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tokenmill.graph.formats import FORMATS, Format
from tokenmill.graph.tensor import Tensor

STRIP, CHUNK = 4, 32
_WHOLE_ROW = 2**24


class Plane(NamedTuple):
    field: str
    every: int
    """The columns that share a field."""
    low: int
    bits: int
    """It has so many of the field's bits, from `low` up."""
    by_quads: bool
    """A word's bytes are interleaved, so that a shift and a mask give four columns' bytes."""

    @property
    def words(self) -> int:
        """In a cell."""
        return max(self.bits // self.every, 1)

    @property
    def chunks(self) -> int:
        """In a cell."""
        return self.words * self.every // self.bits

    def cells(self, columns: int) -> int:
        return -(-columns // (CHUNK * self.chunks))


def multiplies_floats(name: str) -> bool:
    """Any other format is multiplied as bytes, with activations that are rounded to 8 bits."""
    return name not in FORMATS or FORMATS[name].float_codes


def entry_width(format: Format) -> int:
    """The weights that one index into the `table` stands for, or 0 if the codes are the values."""
    if format.codebook:
        return format.codebook.width
    return min(8 // format.bits, 4) if format.table or format.ternary else 0


def table(name: str) -> NDArray[np.int32] | None:
    """For each index, its weights as signed bytes, in one or two words."""
    if name not in FORMATS or not (width := entry_width(format := FORMATS[name])):
        return None
    values = np.array(format.table or range(3)) - format.offset
    if book := format.codebook:
        entries = values.reshape(2, -1)[: 1 + book.shared_sign, book.levels()].reshape(-1, width)
    else:
        entries = np.array(list(product(values, repeat=width)))
    return np.pad(entries, [(0, 0), (0, -width % 4)]).astype(np.int8, order="C").view(np.int32)


@cache
def planes(name: str) -> tuple[Plane, ...]:
    found = []
    for field, (every, bits) in _fields(name).items():
        by_quads = every == 1 and not multiplies_floats(name)
        for width in filter(bits.__and__, (32, 16, 8, 4, 2, 1)):
            found.append(Plane(field, every, bits & -2 * width, width, by_quads))
    return tuple(found)


def row_bytes(name: str, columns: int) -> int:
    return sum(4 * plane.words * plane.cells(columns) for plane in planes(name))


def pack(matrix: Tensor, name: str, start: int, stop: int) -> list[NDArray[np.uint8]]:
    """Some rows of each plane. Zeros fill the last strip."""
    fields, packed = _values(name, matrix.converted(name).read(start, stop)), []
    for plane in planes(name):
        cells, bits = plane.cells(matrix.shape[-1]), plane.bits
        own = fields[plane.field].reshape(stop - start, -1)
        if bits < _fields(name)[plane.field][1]:
            own = own >> plane.low & (1 << bits) - 1
        own = np.ascontiguousarray(own, f"u{max(bits // 8, 1)}")
        missing = cells * plane.words * 32 // bits - own.shape[1]
        own = np.pad(own, [(0, -len(own) % STRIP), (0, missing)])
        if bits < 8:
            units, step = own.view(np.uint32) if plane.by_quads else own, 8 // bits
            own = reduce(np.bitwise_or, (units[:, i::step] << i * bits for i in range(step)))
        strips = own.view(f"V{4 * plane.words}").reshape(-1, STRIP, cells).swapaxes(1, 2)
        packed.append(np.ascontiguousarray(strips).view(np.uint8))
    return packed


def _fields(name: str) -> dict[str, tuple[int, int]]:
    """For each field, the columns that share it, and its bits."""
    if name not in FORMATS:
        return {"codes": (1, 32 if name == "F32" else 16)}
    format = FORMATS[name]
    book, width = format.codebook, entry_width(format) or 1
    bits = book.index_bits + book.shared_sign if book else width * format.bits - format.ternary
    block = format.block if format.subscale_bits else format.group
    fields = {
        "codes": (width, bits),
        "signs": (1, int(bool(book and not book.shared_sign))),
        "scale": (block, 8 * format.scale_bytes),
        "minimum": (block, 8 * format.minimum_bytes * format.minimum),
        "subscales": (format.group, format.subscale_bits * (1 + format.minimum)),
        "row_scale": (_WHOLE_ROW, 32 * format.row_scale),
    }
    return fields


def _values(name: str, rows: NDArray[np.uint8]) -> dict[str, NDArray[Any]]:
    """The unsigned numbers in each field."""
    if name not in FORMATS:
        return {"codes": _numbers(rows, 4 if name == "F32" else 2)}
    format = FORMATS[name]
    blocks, row_scales = np.hsplit(rows, [rows.shape[1] - 4 * format.row_scale])
    codes, scale, minimum, subscales, signs = format.unpack(blocks.reshape(-1, format.block_bytes))
    values = {"scale": _numbers(scale, format.scale_bytes), "row_scale": _numbers(row_scales, 4)}
    if signs is not None:
        values["signs"] = signs
        if format.codebook and format.codebook.shared_sign:
            codes = codes | signs.astype(np.uint16) << format.codebook.index_bits
    elif width := entry_width(format):
        base = len(format.table) or 3
        codes = sum(codes[:, i::width] * base ** (width - 1 - i) for i in range(width))  # type: ignore[assignment]
    if minimum is not None:
        values["minimum"] = _numbers(minimum, format.minimum_bytes)
    if subscales is not None:
        own, *low = np.hsplit(subscales.astype(np.uint16), 1 + format.minimum)
        values["subscales"] = own | low[0] << format.subscale_bits if low else own
    return values | {"codes": codes}


def _numbers(data: NDArray[np.uint8], size: int) -> NDArray[Any]:
    return np.ascontiguousarray(data).view(f"<u{size}")
