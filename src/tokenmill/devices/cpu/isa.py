"""The instruction sets: for each, its vector shape and the few steps that it does its own way."""

import ctypes
import os
import sys
from collections.abc import Mapping, Sequence
from functools import cache, cached_property

import llvmlite.binding as llvm

from tokenmill.devices.cpu.ir import F16, F32, I1, I8, I16, I32, I64, VOID, Code, Value, vector
from tokenmill.errors import ModelError
from tokenmill.graph.formats import Format


class Isa:
    """What the sets share. An integer product takes four bytes of a weight row in each lane.

    `peak` is the largest of a format's unsigned weights, or None if they are signed bytes.
    """

    name: str
    features: tuple[str, ...] = ()
    """What the CPU must have, in LLVM's names. An intrinsic that it lacks aborts the process."""
    proven = True
    """False until the set has passed the tests on a CPU or an emulator: it is then opt-in."""
    lanes: int
    registers = 16
    panels = 2
    """Vectors of output rows in a matmul tile."""
    tokens = 4
    """Tokens in a matmul tile."""
    matrix_tokens = 0
    """Tokens in a tile of the matrix unit, if there is one."""
    signed_bias = 0
    """What `operands` adds to signed weights."""
    register_class = "v"
    accumulates = False
    """`dot` adds to a total at no cost, so its totals may as well start from any number."""
    has_pairs = False
    """`dot_of_pairs` is one instruction, and so faster than multiplying floats."""

    def __repr__(self) -> str:
        return self.name

    @property
    def strip(self) -> int:
        """Output rows that are packed, and computed, together."""
        return self.lanes * self.panels

    @cached_property
    def streams(self) -> int:
        """How many memory pages to prefetch from side by side. Intel's CPUs fetch ahead only within
        a page, and so read faster from several. AMD's are fastest with a single stream."""
        return 1 if llvm.get_host_cpu_name().startswith("znver") else 4

    def target(self) -> tuple[str, str]:
        """LLVM's triple and features. Naming no CPU keeps the code to just these features."""
        return llvm.get_process_triple(), ",".join(f"+{name}" for name in self.features)

    def enable(self) -> bool:
        """Ask the system for the right to use the set."""
        return True

    def pin(self, x: Value) -> Value:
        """An empty asm fixes the order of a tile; left free, LLVM hoists products and spills."""
        return x.k.asm("", f"={self.register_class},0", x.type, x)

    def fma(self, a: Value, b: Value, c: Value) -> Value:
        return a.k.intrinsic("fma", *a.k.alike(a, b, c))

    def from_half(self, bits: Value) -> Value:
        return bits.view(F16).to(F32)

    def to_half(self, x: Value) -> Value:
        return x.to(F16).view(I16)

    def lookup(self, table: Sequence[int], codes: Value) -> Value:
        """table[code] for each byte, from a table of 16."""
        raise NotImplementedError

    def lookup_words(self, table: Sequence[int], indices: Value) -> Value:
        """table[index] for each 16-bit lane, from a long table whose length is a power of two.

        Lane by lane, since gather instructions are no faster, and on some CPUs far slower.
        """
        k = indices.k
        start, found = k.constant(list(table), I16), k.value(0, indices.type)
        fours = (indices & len(table) - 1).view(I64)  # fewer moves to scalar registers
        for lane in range(len(indices)):
            index = fours[lane // 4] >> 16 * (lane % 4) & 0xFFFF
            found = found.with_lane(lane, k.load(I16, start + index * 2))
        return found

    def offset(self, format: Format) -> int:
        """How much larger the integers that `dot` multiplies are than the weights' own."""
        return format.offset + (self.signed_bias if format.peak is None else 0)

    def operands(self, weights: Value, peak: int | None) -> list[Value]:
        """Whatever `dot` needs of a vector of weights, worked out once for all tokens."""
        return [weights]

    def dot(self, total: Value | None, weights: list[Value], x: Value, peak: int | None) -> Value:
        raise NotImplementedError

    def dot_of_pairs(self, a: Value, b: Value, total: Value) -> Value:
        """Adds to each 32-bit lane the two products of its signed halves."""
        return total + _half(a, 0) * _half(b, 0) + _half(a, 1) * _half(b, 1)

    def span(self, peak: int | None) -> int:
        """How many `dot`s a total can take before it may overflow."""
        return 8

    def exact(self, total: Value) -> Value:
        """A total of `dot` as 32-bit lanes."""
        return total

    def multiplier(self, pair: Value, half: int) -> Value:
        """One signed half of each 32-bit lane, in the form that `add_scaled` takes."""
        return _half(pair, half)

    def add_scaled(self, total: Value, dots: Value, multiplier: Value) -> Value:
        """Adds a total of `dot`, times a small integer, to a total of the multiplier's type."""
        return total + self.exact(dots) * multiplier


def _half(pair: Value, half: int) -> Value:
    return (pair if half else pair << 16).shift_signed(16)


class Plain(Isa):
    """Only what LLVM can do with 128-bit vectors on any CPU, without calling a library."""

    name, lanes = "plain", 4

    def pin(self, x: Value) -> Value:
        return x

    def fma(self, a: Value, b: Value, c: Value) -> Value:
        return a * b + c

    def from_half(self, bits: Value) -> Value:
        wide = bits.to(I32, signed=False)
        size = ((wide & 0x7FFF) << 13).view(F32) * 2.0**112
        return (size.view(I32) | ((wide & 0x8000) << 16)).view(F32)

    def to_half(self, x: Value) -> Value:
        bits = x.view(I32) & 0x7FFFFFFF
        normal = (bits + (0xFFF - (112 << 23)) + ((bits >> 13) & 1)) >> 13
        tiny = (bits.view(F32) + 0.5).view(I32) - 0x3F000000  # the addition does the rounding
        sign = (x.view(I32) >> 16) & 0x8000
        return (x.k.select(bits < 113 << 23, tiny, normal) | sign).to(I16)

    def lookup(self, table: Sequence[int], codes: Value) -> Value:
        found = codes.k.value(0, codes.type)
        for code, entry in enumerate(table):
            found = codes.k.select(codes.equals(code), entry, found)
        return found

    def dot(self, total: Value | None, weights: list[Value], x: Value, peak: int | None) -> Value:
        def halves(pairs: Value, bits: int) -> tuple[Value, Value]:
            return (pairs << bits).shift_signed(bits), pairs.shift_signed(bits)

        (w0, w1), (x0, x1) = halves(weights[0].view(I16), 8), halves(x.view(I16), 8)
        low, high = halves((w0 * x0 + w1 * x1).view(I32), 16)
        return low + high if total is None else total + low + high


class Avx2(Isa):
    """`pmaddubsw` adds two products in 16 bits, and saturates if both bytes use their range."""

    name, lanes, has_pairs = "avx2", 8, True
    features: tuple[str, ...] = ("avx2", "fma", "f16c")

    def lookup(self, table: Sequence[int], codes: Value) -> Value:
        entries = codes.k.value(list(table) * (len(codes) // 16), codes.type)
        name = "avx2.pshuf.b" if len(codes) == 32 else "avx512.pshuf.b.512"
        return codes.k.call(f"llvm.x86.{name}", codes.type, entries, codes)

    def operands(self, weights: Value, peak: int | None) -> list[Value]:
        if peak is None:
            return [weights.k.intrinsic("abs", weights, weights.k.value(0, I1)), weights]
        return [weights]

    def dot(self, total: Value | None, weights: list[Value], x: Value, peak: int | None) -> Value:
        if peak is None:  # the weights' signs move to the activations
            x = x.k.call("llvm.x86.avx2.psign.b", x.type, x, weights[1])
        pairs = x.k.call("llvm.x86.avx2.pmadd.ub.sw", vector(I16, 16), weights[0], x)
        term = self.exact(pairs) if peak is None else pairs
        return term if total is None else total + term

    def dot_of_pairs(self, a: Value, b: Value, total: Value) -> Value:
        return total + a.k.call("llvm.x86.avx2.pmadd.wd", total.type, a.view(I16), b.view(I16))

    def span(self, peak: int | None) -> int:
        return 8 if peak is None else max(n for n in (1, 2, 4, 8) if n * 2 * peak * 127 < 2**15)

    def exact(self, total: Value) -> Value:
        if total.type.element == I32:
            return total
        ones = total.k.value(1, total.type)
        return total.k.call("llvm.x86.avx2.pmadd.wd", vector(I32, 8), total, ones)

    def multiplier(self, pair: Value, half: int) -> Value:
        """In both halves, so that the step which widens 16-bit totals scales them too."""
        return pair.view(I16).pick(lane & -2 | half for lane in range(2 * self.lanes)).view(I32)

    def add_scaled(self, total: Value, dots: Value, multiplier: Value) -> Value:
        if dots.type.element == I32:
            return total + dots * _half(multiplier, 1)
        return self.dot_of_pairs(dots, multiplier, total)


class AvxVnni(Avx2):
    """`vpdpbusd` adds four unsigned-by-signed products in 32 bits."""

    name, signed_bias, accumulates = "avxvnni", 128, True
    features = (*Avx2.features, "avxvnni")

    def operands(self, weights: Value, peak: int | None) -> list[Value]:
        return [weights ^ -128 if peak is None else weights]

    def dot(self, total: Value | None, weights: list[Value], x: Value, peak: int | None) -> Value:
        ints = vector(I32, self.lanes)
        total = x.k.value(0, ints) if total is None else total
        name = f"llvm.x86.avx512.vpdpbusd.{32 * self.lanes}"
        return x.k.call(name, ints, total, weights[0].view(I32), x.view(I32))

    def dot_of_pairs(self, a: Value, b: Value, total: Value) -> Value:
        return a.k.call(f"llvm.x86.avx512.vpdpwssd.{32 * self.lanes}", total.type, total, a, b)

    def span(self, peak: int | None) -> int:
        return 8

    def multiplier(self, pair: Value, half: int) -> Value:
        """A float: converting and multiplying floats is faster here than multiplying integers."""
        return _half(pair, half).to(F32)

    def add_scaled(self, total: Value, dots: Value, multiplier: Value) -> Value:
        return self.fma(dots.to(F32), multiplier, total)


class Avx512(AvxVnni):
    name, lanes, registers, panels, tokens = "avx512", 16, 32, 3, 8
    features = (*Avx2.features, "avx512f", "avx512bw", "avx512dq", "avx512vl", "avx512vnni")

    def lookup_words(self, table: Sequence[int], indices: Value) -> Value:
        """One permutation looks among 64 entries, and each higher bit chooses between two such."""
        k = indices.k
        start = k.constant(list(table), I16)

        def among(first: int, count: int) -> Value:
            if count == 64:
                low, high = (k.load(indices.type, start + 2 * at) for at in (first, first + 32))
                return k.call("llvm.x86.avx512.vpermi2var.hi.512", low.type, low, indices, high)
            half = count // 2
            is_low = (indices & half).equals(0)
            return k.select(is_low, among(first, half), among(first + half, half))

        return among(0, len(table))


class Amx(Avx512):
    """A panel is already laid out as `tdpbsud` wants its second matrix."""

    name, proven, panels, matrix_tokens = "amx", False, 2, 16
    features = (*Avx512.features, "amx-tile", "amx-int8")

    def enable(self) -> bool:
        arch_prctl, request_permission, tile_data = 158, 0x1023, 18
        if sys.platform == "linux":
            return not ctypes.CDLL(None).syscall(arch_prctl, request_permission, tile_data)
        return True

    def configure(self, scratch: Value, steps: int) -> None:
        """Shape the tiles: 0 and 1 for sums, 2 for activations, 3 and 4 for weights."""
        shapes = [(16, 64)] * 2 + [(16, 4 * steps)] + [(steps, 64)] * 2
        config = [1] + [0] * 63
        for tile, (rows, width) in enumerate(shapes):
            config[16 + 2 * tile], config[48 + tile] = width, rows
        scratch.k.store(scratch, scratch.k.value(config, vector(I8, 64)))
        self.tile_op(scratch.k, "ldtilecfg", scratch)

    def multiply(self, x: Value, x_stride: int, weights: Value, sums: Value) -> None:
        """sums[token][strip] = the products of 16 tokens with weights[step][strip]."""
        k = x.k
        strip_stride = k.value(4 * self.strip)
        self.tile_op(k, "tileloadd64", 2, x, k.value(x_stride))
        for panel in range(2):
            self.tile_op(k, "tileloadd64", 3 + panel, weights + 64 * panel, strip_stride)
            self.tile_op(k, "tilezero", panel)
            self.tile_op(k, "tdpbsud", panel, 2, 3 + panel)
        for panel in range(2):
            self.tile_op(k, "tilestored64", panel, sums + 64 * panel, strip_stride)

    def tile_op(self, k: Code, name: str, *arguments: Value | int) -> None:
        k.call(f"llvm.x86.{name}", VOID, *(k.value(argument, I8) for argument in arguments))


class Neon(Isa):
    """`sdot` adds four signed products in 32 bits."""

    name, lanes, registers, panels, register_class = "neon", 4, 32, 4, "w"
    features = ("neon", "dotprod")

    def lookup(self, table: Sequence[int], codes: Value) -> Value:
        entries = codes.k.value(list(table), codes.type)
        return codes.k.call("llvm.aarch64.neon.tbl1.v16i8", codes.type, entries, codes)

    def dot(self, total: Value | None, weights: list[Value], x: Value, peak: int | None) -> Value:
        total = x.k.value(0, vector(I32, 4)) if total is None else total
        return x.k.call("llvm.aarch64.neon.sdot.v4i32.v16i8", total.type, total, weights[0], x)


SETS = {isa.name: isa for isa in (Amx(), Avx512(), AvxVnni(), Avx2(), Neon(), Plain())}
"""Best first."""


@cache
def _host_features() -> Mapping[str, bool]:
    """LLVM knows the features of x86. It does not report Arm's dot product."""
    if llvm.get_process_triple().startswith("x86"):
        return dict(llvm.get_host_cpu_features())
    has_dot_product = False
    if llvm.get_process_triple().startswith(("aarch64", "arm64")):
        if sys.platform == "linux":
            has_dot_product = ctypes.CDLL(None).getauxval(16) >> 20 & 1  # AT_HWCAP, ASIMDDP
        elif sys.platform == "win32":
            has_dot_product = ctypes.windll.kernel32.IsProcessorFeaturePresent(43)  # ARM_V82_DP
        else:
            has_dot_product = sys.platform == "darwin"
    return dict.fromkeys(Neon.features, bool(has_dot_product))


def available() -> list[Isa]:
    """The sets that this CPU has, best first."""
    return [isa for isa in SETS.values() if all(map(_host_features().get, isa.features))]


def choose() -> Isa:
    """The set that TOKENMILL_ISA names, or else the best proven one."""
    sets = available()
    name = os.environ.get("TOKENMILL_ISA", "").strip().lower()
    if name in ("", "auto"):
        return next(isa for isa in sets if isa.proven and isa.enable())
    if SETS.get(name) not in sets or not SETS[name].enable():
        names = ", ".join(isa.name for isa in sets)
        raise ModelError(f"TOKENMILL_ISA={name!r} cannot run here; this CPU has: {names}")
    return SETS[name]
