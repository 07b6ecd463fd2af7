"""Reads one chunk of a packed strip back into vectors: the inverse of `panels`."""

from functools import reduce
from operator import or_

from tokenmill.devices.cpu.ir import F32, I8, I16, I32, Operand, Value, vector
from tokenmill.devices.cpu.jit import Kernel
from tokenmill.devices.cpu.kernels import expand
from tokenmill.devices.cpu.panels import (
    CHUNK,
    FLOAT_BYTES,
    planes,
    row_scale_bytes,
    strip_group_bytes,
)
from tokenmill.graph.formats import Format


def floats(k: Kernel, format: str, address: Value, lanes: int) -> Value:
    if format == "F32":
        return k.load(vector(F32, lanes), address)
    bits = k.load(vector(I16, lanes), address)
    if format == "F16":
        return k.isa.from_half(bits)
    return (bits.to(I32, signed=False) << 16).view(F32)


def float_column(k: Kernel, format: str, chunk: Value, column: Value, panel: int) -> Value:
    first = column * k.isa.strip + panel * k.isa.lanes
    return floats(k, format, chunk + first * FLOAT_BYTES[format], k.isa.lanes)


class Chunk:
    """Up to eight groups of 32 columns. Its scales are unpacked at once, into `scratch`.

    So are its weights, behind the scales, if they are indices into a codebook or ternary digits.
    """

    SCRATCH = 4 * 34
    """Bytes for each row of the strip."""

    def __init__(
        self,
        k: Kernel,
        format: Format,
        address: Value,
        groups: Value,
        scratch: Value,
        ahead: expand.Ahead = lambda reading, size: [],
    ) -> None:
        self.k, self.format, self.address, self.scratch = k, format, address, scratch
        self._unpack_scales(groups)
        self.is_expanded = bool(format.codebook or format.ternary)
        if self.is_expanded:
            self.codes = scratch + self.SCRATCH * k.isa.strip
            expand.expand(k, format, address, self.codes, ahead)
        else:
            header = strip_group_bytes(format.name, k.isa.strip) - self.code_bytes
            self.codes = address + groups * header

    @property
    def bits(self) -> int:
        return 8 if self.is_expanded else self.format.bits

    @property
    def code_bytes(self) -> int:
        """Of one group."""
        return 4 * self.bits * self.k.isa.strip

    def factor(self, group: Value, step: int, panel: Operand, minimum: bool = False) -> Value:
        """The scales, or the minimums, that apply to a step."""
        index = self._index(group, step) + minimum * (CHUNK // self.format.group)
        return self.k.load(self.k.floats, self._unpacked_at(index, panel))

    def integers(self, group: Value, step: int, panel: Operand) -> Value:
        """A step's weights as bytes, before the offset and the scales."""
        k, lanes, pieces = self.k, self.k.isa.lanes, []
        start = self.codes + group * self.code_bytes + panel * (4 * lanes)
        for width, low in planes(self.bits):
            word, shift = divmod(step * width, 8)
            plane = k.load(vector(I16, 2 * lanes), start + (low + word) * 4 * k.isa.strip)
            if width < 8:
                moved = plane >> shift - low if shift >= low else plane << low - shift
                plane = moved & (0x0101 * ((1 << width) - 1) << low)
            pieces.append(plane)
        codes: Value = reduce(or_, pieces).view(I8)
        is_final = self.is_expanded or not self.format.table
        return codes if is_final else expand.values_of(k, self.format, codes)

    def floats(self, column: Value, panel: Operand) -> Value:
        """A column's E4M3 codes, before the scales. They are moved into halves, whose exponent's
        bias is 8 more, so they come out 256 times too small, and `factor` makes up for that."""
        isa = self.k.isa
        start = self.codes + column * isa.strip + panel * isa.lanes
        codes = self.k.load(vector(I8, isa.lanes), start)
        return isa.from_half(codes.to(I16) << 7 & ~0x4000)

    def _index(self, group: Value, step: int) -> Value:
        """Which of the chunk's scales, or subscales, applies to a step."""
        if (size := self.format.group) > 32:
            return group // (size // 32)
        return group * (32 // size) + 4 * step // size

    def _unpack_scales(self, groups: Value) -> None:
        count, most = self._index(groups, 0), CHUNK // self.format.group
        for index in self.k.range(0, count):
            for panel in range(self.k.isa.panels):
                self.k.store(self._unpacked_at(index, panel), scale := self._scale(index, panel))
                if self.format.zero_point:
                    minimum = self._zero_points(count, index, panel) * scale * -1.0
                elif self.format.minimum:
                    minimum = self._scale(count + index, panel)
                else:
                    continue
                self.k.store(self._unpacked_at(index + most, panel), minimum)

    def _zero_points(self, count: Value, index: Value, panel: int) -> Value:
        isa = self.k.isa
        start = self.address + (count * self.format.scale_bytes + index) * isa.strip
        stored = self.k.load(vector(I8, isa.lanes), start + panel * isa.lanes)
        return stored.to(I32, signed=False).to(F32)

    def _unpacked_at(self, index: Value | int, panel: Operand) -> Value:
        isa = self.k.isa
        return self.scratch + index * (4 * isa.strip) + panel * (4 * isa.lanes)

    def _scale(self, index: Value | int, panel: int) -> Value:
        isa, size = self.k.isa, self.format.scale_bytes
        start = self.address + (index * isa.panels + panel) * (size * isa.lanes)
        if self.format.scale_type in ("bf16", "f32"):
            scale = floats(self.k, self.format.scale_type.upper(), start, isa.lanes)
            return scale * 256.0 if self.format.float_codes else scale
        bits = self.k.load(vector(I16 if size == 2 else I8, isa.lanes), start)
        if size == 2:
            scale = isa.from_half(bits)
            return scale if self.format.gain == 1 else scale * self.format.gain
        if self.format.scale_type == "e4m3":  # moved into a half, whose exponent's bias is 8 more
            return isa.from_half(bits.to(I16, signed=False) << 7) * (2**8 * 0.5)
        return (bits.to(I32, signed=False) << 23).view(F32) * 0.5


class SuperBlock(Chunk):
    """A chunk of a format with subscales: it has one scale, and at most one minimum."""

    _PAIRS, _MULTIPLIERS = 2, 18
    """Where in the scratch memory those start, behind the scale and the minimum."""

    def scale(self, panel: Operand, minimum: bool = False) -> Value:
        return self.k.load(self.k.floats, self._unpacked_at(minimum, panel))

    def pair(self, index: Value | int, panel: Operand, minimum: bool = False) -> Value:
        """Two neighbouring subscales, or subminimums, as the halves of each lane."""
        at = self._unpacked_at(index + (self._PAIRS + minimum * self.pairs), panel)
        return self.k.load(self.k.ints, at)

    @property
    def pairs(self) -> int:
        return 128 // self.format.group

    def multiplier(self, group: Value, step: int, panel: int) -> Value:
        """A step's subscales, as `Isa.add_scaled` takes them."""
        at = self._unpacked_at(self._index(group, step) + self._MULTIPLIERS, panel)
        return self.k.load(self.multiplier_type, at)

    def factor(self, group: Value, step: int, panel: Operand, minimum: bool = False) -> Value:
        index = self._index(group, step)
        pair = self.pair(index // 2, panel, minimum)
        subscale = self.k.select((index % 2).equals(0), pair << 16, pair).shift_signed(16)
        return subscale.to(F32) * self.scale(panel, minimum)

    def _unpack_scales(self, groups: Value) -> None:
        k, kinds = self.k, 1 + self.format.minimum
        self.multiplier_type = k.isa.multiplier(k.value(0, k.ints), 0).type
        for panel in range(k.isa.panels):
            for kind in range(kinds):
                k.store(self._unpacked_at(kind, panel), self._scale(kind, panel))
            for index in range(kinds * self.pairs):
                pair = self._read_pair(index, panel)
                k.store(self._unpacked_at(self._PAIRS + index, panel), pair)
                for half in range(2) if index < self.pairs else ():
                    at = self._unpacked_at(self._MULTIPLIERS + 2 * index + half, panel)
                    k.store(at, k.isa.multiplier(pair, half))

    def _read_pair(self, index: int, panel: int) -> Value:
        bits = self.format.subscale_bits
        word, shift = divmod(index * bits, 16)
        field = self._word(word, panel) >> shift
        if shift + bits > 16:
            field |= self._word(word + 1, panel) << 16 - shift
        field &= (1 << bits) - 1
        if self.format.odd_subscales:
            field = field << 1 | 1
        return (field - self.format.subscale_offset).view(I32)

    def _word(self, word: int, panel: int) -> Value:
        k, lanes, kinds = self.k, self.k.isa.lanes, 1 + self.format.minimum
        start = self.address + (2 * kinds + 4 * word) * k.isa.strip
        if 16 * (word + 1) <= kinds * self.pairs * self.format.subscale_bits:
            return k.load(vector(I16, 2 * lanes), start + panel * 4 * lanes)
        return k.load(vector(I8, 2 * lanes), start + panel * 2 * lanes).to(I16, signed=False)


def chunk_type(format: Format) -> type[Chunk]:
    return SuperBlock if format.subscale_bits else Chunk


def strip_at(k: Kernel, format: str, matrix: Value, strip: Value, groups: Value) -> Value:
    """Where a strip of a packed matrix starts."""
    group_bytes = strip_group_bytes(format, k.isa.strip)
    return matrix + strip * (groups * group_bytes + row_scale_bytes(format) * k.isa.strip)


def row_scales(k: Kernel, format: str, strip: Value, groups: Value) -> Value | None:
    """Where a strip has a float for each of its rows, if its format has those."""
    if not row_scale_bytes(format):
        return None
    return strip + groups * strip_group_bytes(format, k.isa.strip)
