"""Reads a chunk of a packed matrix, or of a matmul's input. `packing.py` describes the layout."""

from functools import reduce
from typing import NamedTuple

from tokenmill.devices.vulkan import ir, packing
from tokenmill.devices.vulkan.ir import Array, Value, select
from tokenmill.devices.vulkan.kernels.rows import RowCount
from tokenmill.devices.vulkan.packing import CHUNK, STRIP, Plane
from tokenmill.graph.formats import FORMATS, Format

EACH_BYTE = 0x01010101
EMBEDDED_COLUMNS = 32 * CHUNK
"""What a workgroup of `embed` covers, at the least."""


class Group(NamedTuple):
    """Columns with one scale. Each is `scale` times its item, plus `minimum`."""

    items: list[Value]
    """Floats, or integers that hold four signed bytes each."""
    scale: Value | None = None
    minimum: Value | None = None
    """For a matmul's input, it is instead the sum of its columns."""

    def floats(self) -> list[Value]:
        items = self.items
        if items[0].kind == "int":
            items = [x for word in items for x in ir.unpack_bytes(word)]
        items = items if self.scale is None else [x * self.scale for x in items]
        return items if self.minimum is None else [x + self.minimum for x in items]


class Packed(NamedTuple):
    """Matrices over one input, end to end. With experts, each of them has so many `outputs`."""

    format: str
    columns: int
    outputs: int
    planes: tuple[Array, ...]
    table: Array | None

    @property
    def chunks(self) -> int:
        return -(-self.columns // CHUNK)

    @property
    def group(self) -> int:
        return min(FORMATS[self.format].group, CHUNK) if self.format in FORMATS else CHUNK

    def read(self, output: Value, chunk: Value) -> list[Group]:
        fields: dict[str, list[Value]] = {}
        for plane, array in zip(packing.planes(self.format), self.planes, strict=True):
            cell = output // STRIP * plane.cells(self.columns) + chunk // plane.chunks
            words = array.load((cell * STRIP + output % STRIP) * plane.words, plane.words)
            own = _fields(plane, words, chunk)
            if plane.field in fields:
                own = [a | b for a, b in zip(fields[plane.field], own, strict=True)]
            fields[plane.field] = own
        if self.format not in FORMATS:
            return [Group([_widened(code, self.format.lower()) for code in fields["codes"]])]
        format, count = FORMATS[self.format], CHUNK // self.group
        items = _items(format, fields, self.table)
        size = len(items) // count
        return [
            Group(items[i * size : (i + 1) * size], *_factors(format, fields, i))
            for i in range(count)
        ]

    def read_input(self, x: Array, row: Value, chunk: Value) -> list[Group]:
        """A chunk of a row that `formula` has encoded, in this matrix's groups."""
        if x.kind == "float":
            return [Group(x.load((row, chunk * CHUNK), CHUNK))]
        words, size = x.load((row, chunk * 8), 8), self.group // 4
        scale, groups = x[row, 8 * self.chunks + chunk].bits_as("float"), []
        has_minimum = FORMATS[self.format].minimum
        for quads in (words[first : first + size] for first in range(0, 8, size)):
            total = reduce(Value.__add__, (ir.dot4(quad, EACH_BYTE) for quad in quads))
            groups.append(Group(quads, scale, total.to("float") * scale if has_minimum else None))
        return groups


def _fields(plane: Plane, words: list[Value], chunk: Value) -> list[Value]:
    """The chunk's fields, or its quads of them, with the plane's bits in their place."""
    bits, mask = plane.bits, (1 << plane.bits) - 1
    if plane.by_quads:
        shifts, mask = range(0, 8, bits), mask * EACH_BYTE
    else:
        shifts = range(0, min(max(CHUNK // plane.every, 1) * bits, 32), bits)
    if plane.chunks > 1:
        words = [words[0] >> chunk % plane.chunks * CHUNK // plane.every * bits]
    return [(word >> shift & mask) << plane.low for word in words for shift in shifts]


def _items(format: Format, fields: dict[str, list[Value]], table: Array | None) -> list[Value]:
    codes = fields["codes"]
    if format.float_codes:
        return [_widened(code, "e4m3") for code in codes]
    if table is None:
        if format.offset <= 0:
            return codes
        # With the top bit as a bias, no byte borrows from its neighbour.
        return [(quad + (128 - format.offset) * EACH_BYTE) ^ 128 * EACH_BYTE for quad in codes]
    quads = [word for code in codes for word in table.load((code, 0), table.stride)]
    if packing.entry_width(format) == 2:
        quads = [low | high << 16 for low, high in zip(quads[::2], quads[1::2], strict=True)]
    if "signs" in fields:  # No level is 0, so negating a byte carries nothing out of it.
        return [(quad ^ s * 255) + s for quad, s in zip(quads, fields["signs"], strict=True)]
    return quads


def _factors(format: Format, fields: dict[str, list[Value]], group: int) -> list[Value]:
    """The scale of one of the chunk's groups, and its minimum if it has one."""
    own = {name: values[min(group, len(values) - 1)] for name, values in fields.items()}
    halved = format.scale_type in ("e8m0", "e4m3")
    factors = [_widened(own["scale"], format.scale_type) * (format.gain / (1 + halved))]
    if format.zero_point:
        factors.append((0 - own["minimum"]).to("float") * factors[0])
    elif format.minimum:
        factors.append(_widened(own["minimum"], format.scale_type))
    if bits := format.subscale_bits:
        step, odd = own["subscales"] & (1 << bits) - 1, format.odd_subscales
        steps = step * (1 + odd) + (odd - format.subscale_offset), own["subscales"] >> bits
        factors = [factor * n.to("float") for factor, n in zip(factors, steps, strict=False)]
    if format.row_scale:
        factors[0] *= own["row_scale"].bits_as("float")
    if format.offset < 0:  # Unsigned bytes are stored as signed ones.
        factors[1] -= factors[0] * format.offset
    return factors


def _widened(bits: Value, type: str) -> Value:
    if type == "f16":
        return ir.unpack_halves(bits)[0]
    if type == "e4m3":
        size = bits & 127
        normal = ((size << 20) + (120 << 23)).bits_as("float")
        magnitude = select(size < 8, size.to("float") * 2**-9, normal)
        return select(bits > 127, 0.0 - magnitude, magnitude)
    return (bits << {"f32": 0, "bf16": 16, "e8m0": 23}[type]).bits_as("float")


def embed(count: RowCount, ids: Array, table: Packed, out: Array) -> None:
    thread, row, part, _ = ir.workgroup(32)
    chunk = part * 32 + thread
    ir.exit_if((row >= count.get()) | (thread >= 32) | (chunk >= table.chunks))
    floats = [x for group in table.read(ids[row], chunk) for x in group.floats()]
    for first in range(0, CHUNK, 4):
        out.store((row, chunk * CHUNK + first), floats[first : first + 4])
