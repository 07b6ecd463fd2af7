"""How a page holds one layer's keys and values, and the kernel that puts them there.

For each key-value head: the keys as [element][position], so that positions lie along lanes; the
values as [position][element]; and, in q8, a scale for each key and then for each value.
"""

from typing import NamedTuple

from tokenmill.backends.batch import PAGE_TOKENS
from tokenmill.backends.cpu.ir import F32, I8, I32, I64, Integer, Pointer, Value, vector
from tokenmill.backends.cpu.jit import Kernel
from tokenmill.backends.cpu.kernels import unpack
from tokenmill.backends.cpu.kernels.arithmetic import quantize, to_bytes
from tokenmill.backends.cpu.panels import round_up
from tokenmill.backends.cpu.step import ROW


class Heads(NamedTuple):
    """What the attention kernels are specialised to."""

    queries: int
    """Query heads for each key-value head."""
    groups: int
    """Key-value heads."""
    size: int
    type: str
    window: int = 0

    @property
    def element(self) -> int:
        return {"f32": 4, "f16": 2, "q8": 1}[self.type]

    @property
    def padded(self) -> int:
        """A value's length in whole vectors."""
        return round_up(self.size, 16)

    @property
    def values_at(self) -> int:
        return PAGE_TOKENS * self.padded * self.element

    @property
    def scales_at(self) -> int:
        return 2 * self.values_at

    @property
    def head_bytes(self) -> int:
        return self.scales_at + (8 * PAGE_TOKENS if self.type == "q8" else 0)

    def earliest(self, k: Kernel, position: Value) -> Value:
        """The first position that a token sees."""
        return k.max(position - (self.window - 1), 0) if self.window else k.value(0)

    def load(self, k: Kernel, address: Value) -> Value:
        if self.type == "q8":
            return k.load(vector(I8, k.isa.lanes), address).to(I32).to(F32)
        return unpack.floats(k, self.type.upper(), address, k.isa.lanes)


def page_id(k: Kernel, tables: Value, index: Value) -> Value:
    return k.load(I32, tables + index * 4).to(I64)


def rotated(k: Kernel, head: Value, size: int, pairs: int, angles: Value, position: Value) -> Value:
    """A head after RoPE. `angles` has `pairs` cosines and as many sines for each position."""
    x = k.load(vector(F32, size), head)
    if not pairs:
        return x
    a, b = x.pick(range(pairs)), x.pick(range(pairs, 2 * pairs))
    cos, sin = (k.load(a.type, angles + (position * 2 + i) * (4 * pairs)) for i in range(2))
    turned = (a * cos - b * sin).pick([i % (2 * pairs) for i in range(size)], b * cos + a * sin)
    return turned.pick([i if i < 2 * pairs else size + i for i in range(size)], x)


def store(
    k: Kernel,
    heads: Heads,
    pairs: int,
    *,
    rows: Pointer,
    tables: Pointer,
    angles: Pointer,
    keys: Pointer,
    keys_stride: Integer,
    values: Pointer,
    values_stride: Integer,
    cache: Pointer,
    page_bytes: Integer,
) -> None:
    """A task is one row."""
    for row in k.tasks():
        position = ROW.read(k, rows, row, "position")
        index, slot = (
            ROW.read(k, rows, row, "table") + position // PAGE_TOKENS,
            position % PAGE_TOKENS,
        )
        page = cache + page_id(k, tables, index) * page_bytes
        for head in k.range(0, heads.groups):
            at, source = page + head * heads.head_bytes, head * (4 * heads.size)
            scale_at = at + heads.scales_at + slot * 4
            key = rotated(k, keys + row * keys_stride + source, heads.size, pairs, angles, position)
            key = _encoded(k, heads, key, scale_at)
            for element in range(heads.size):
                k.store(
                    at + slot * heads.element + element * PAGE_TOKENS * heads.element, key[element]
                )
            value = k.load(vector(F32, heads.size), values + row * values_stride + source)
            value = _encoded(k, heads, value, scale_at + 4 * PAGE_TOKENS)
            k.store(at + heads.values_at + slot * (heads.padded * heads.element), value)


def _encoded(k: Kernel, heads: Heads, x: Value, scale_at: Value) -> Value:
    if heads.type == "f16":  # an infinity would turn a masked position's weight of 0 into NaN
        return k.isa.to_half(k.min(k.max(x, -65504.0), 65504.0))
    if heads.type == "q8":
        integers, scale = quantize(k, x)
        k.store(scale_at, scale)
        return to_bytes(k, integers)
    return x
