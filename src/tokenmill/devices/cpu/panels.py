"""The layout of a packed matrix, with one output row in each vector lane.

A matrix is a list of strips of `Isa.strip` rows, and a strip is a list of chunks of 256 columns
(the last may be shorter), so a kernel reads one stream. Within a chunk:

- floats: each column, for all the rows of the strip;
- quantized: the scales, the minimums and the subscales, each for all the rows; then the codes, 32
  columns at a time. A *step* is four columns, as four bytes in each lane. Codes are cut into planes
  of 8, 4, 2 or 1 bits, and a plane of w bits holds 8 / w steps in each byte, the first in its
  lowest bits. The even subscales form one string of bits and the odd ones another, which run
  through the two halves of a lane, so that one shift gives a pair of them;
- with a codebook: behind the subscales, and in two strings like them, what each index has above its
  low byte, topped by its sign if it has only one. Then for each 32 columns the low bytes, also in
  two strings, and a plane of signs;
- FP8: behind the scales, each column for all the rows;
- ternary: behind the scales, five steps in each byte, as a fraction of 256 with these digits.

If rows have scales of their own, these follow the strip's last chunk.

A packed matrix is as large as the stored one, apart from whole strips and from `block_bytes`.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from tokenmill.graph.formats import FORMATS, Codebook, Format, Parts
from tokenmill.graph.tensor import Bytes

VERSION = 3
CHUNK = 256
FLOAT_BYTES = {"F32": 4, "F16": 2, "BF16": 2}


def round_up(size: int, multiple: int) -> int:
    return size + -size % multiple


def row_bytes(format: str, columns: int) -> int:
    columns = round_up(columns, 32)
    if format in FLOAT_BYTES:
        return columns * FLOAT_BYTES[format]
    layout = FORMATS[format]
    return columns // layout.block * block_bytes(layout) + row_scale_bytes(format)


def row_scale_bytes(format: str) -> int:
    return 4 if format in FORMATS and FORMATS[format].row_scale else 0


def block_bytes(format: Format) -> int:
    """As stored, but for up to 8% more with a codebook, where no sign is left to be worked out."""
    if not (book := format.codebook):
        return format.block_bytes
    signs = CHUNK // book.width if book.shared_sign else CHUNK
    subscales = CHUNK // format.group * format.subscale_bits
    return 2 + (CHUNK // book.width * book.index_bits + signs + subscales) // 8


def high_bits(book: Codebook) -> int:
    """Of an index, with its sign if it has only one, above the low byte."""
    return book.index_bits + book.shared_sign - 8


def strip_group_bytes(format: str, strip: int) -> int:
    """What 32 columns of a strip take, with their share of the scales."""
    return (row_bytes(format, CHUNK) - row_scale_bytes(format)) * strip // 8


def planes(bits: int) -> list[tuple[int, int]]:
    """(width, lowest bit) of each plane of a code."""
    widths = [width for width in (8, 4, 2, 1) if bits & width]
    return [(width, sum(widths[:i])) for i, width in enumerate(widths)]


def pack(rows: Bytes, format: str, columns: int, strip: int) -> Bytes:
    """Stored rows as strips. Zeros fill the last strip, and the last 32 columns."""
    missing = row_bytes(format, columns) - rows.shape[1] if format in FLOAT_BYTES else 0
    rows = np.pad(rows, [(0, -len(rows) % strip), (0, missing)])
    if format in FLOAT_BYTES:
        return _across(rows, strip, FLOAT_BYTES[format]).ravel()
    layout = FORMATS[format]
    edge = columns // CHUNK * (CHUNK // layout.block) * layout.block_bytes
    whole, rest, row_scales = np.hsplit(rows, [edge, rows.shape[1] - row_scale_bytes(format)])
    pieces = [(whole, CHUNK), (rest, columns % CHUNK)]
    strips = [_chunks(piece, layout, size, strip) for piece, size in pieces if piece.size]
    strips.append(row_scales.reshape(len(rows) // strip, -1))
    return np.hstack(strips).ravel()


def _chunks(rows: Bytes, format: Format, chunk: int, strip: int) -> Bytes:
    """Chunks of one length, as a row of bytes for each strip."""
    parts = format.unpack(rows.reshape(-1, format.block_bytes))
    fields = [(parts.scale, format.scale_bytes)]
    if parts.minimum is not None:
        fields.append((parts.minimum, format.minimum_bytes))
    if parts.subscales is not None:
        fields += _two_strings(parts.subscales, format.subscale_bits)
    if format.codebook:
        fields += _codebook_words(parts, format.codebook)
    else:
        codes = _fractions(parts.codes) if format.ternary else _planes(parts.codes, format.bits)
        fields.append((codes, 1 if format.float_codes else 4))
    chunks = rows.shape[1] // (chunk // format.block * format.block_bytes)
    laid = [_across(field.reshape(len(rows), -1), strip, size) for field, size in fields]
    strips = len(rows) // strip
    return np.dstack([field.reshape(strips, chunks, -1) for field in laid]).reshape(strips, -1)


def _two_strings(values: Bytes, bits: int) -> list[tuple[Bytes, int]]:
    """Words with 16 bits of each string, then a byte of each if one is left; and their sizes."""
    count = len(values)
    fields = np.unpackbits(values.reshape(count, -1, 2, 1).swapaxes(1, 2), -1, bits, "little")
    strings = np.packbits(fields.reshape(count, 2, -1), -1, "little")
    whole, left = np.split(strings, [strings.shape[-1] & -2], -1)
    words = whole.reshape(count, 2, -1, 2).swapaxes(1, 2)
    return [(words, 4), (left, 2)] if left.size else [(words, 4)]


def _codebook_words(parts: Parts, book: Codebook) -> list[tuple[Bytes, int]]:
    assert parts.signs is not None
    indices = parts.codes.astype(np.uint16)
    low = indices.astype(np.uint8).reshape(-1, 2, 2).swapaxes(1, 2).reshape(-1, 32 // book.width)
    if book.shared_sign:
        indices |= parts.signs.astype(np.uint16) << np.uint16(book.index_bits)
    groups = low if book.shared_sign else np.hstack([low, _planes(parts.signs, 1)])
    if not high_bits(book):
        return [(groups, 4)]
    return [*_two_strings((indices >> 8).astype(np.uint8), high_bits(book)), (groups, 4)]


def _fractions(codes: Bytes) -> Bytes:
    """Rounding up keeps all five digits. The last word of a chunk has a digit to spare."""
    steps = np.pad(codes, [(0, 0), (0, 4)]).reshape(len(codes), -1, 5, 4)
    numbers = sum(steps[:, :, digit] * np.uint16(3 ** (4 - digit)) for digit in range(5))
    return np.asarray((numbers * 256 + 242) // 243, np.uint8)


def _planes(codes: Bytes, bits: int) -> Bytes:
    if bits == 8:
        return codes
    steps = np.ascontiguousarray(codes).view(np.uint32).reshape(-1, 8)
    packed: list[NDArray[Any]] = []
    for width, low in planes(bits):
        plane, per_byte = steps >> low & 0x01010101 * ((1 << width) - 1), 8 // width
        packed.append(
            np.bitwise_or.reduce([plane[:, i::per_byte] << i * width for i in range(per_byte)])
        )
    return np.hstack(packed).view(np.uint8)


def _across(rows: Bytes, strip: int, size: int) -> Bytes:
    """Turn [row][item] into [strip][item][row], for items of `size` bytes."""
    items = np.ascontiguousarray(rows).view(f"u{size}").reshape(len(rows) // strip, strip, -1)
    return np.ascontiguousarray(items.swapaxes(1, 2)).view(np.uint8)
