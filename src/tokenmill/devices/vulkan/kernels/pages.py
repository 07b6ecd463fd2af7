"""Finds tokens in the cache's pages, and stores keys and values there. See `cache.PagePart`."""

from collections.abc import Callable
from typing import NamedTuple

from tokenmill.devices.vulkan import ir
from tokenmill.devices.vulkan.cache import PagePart
from tokenmill.devices.vulkan.ir import Array, Value, Variable, select
from tokenmill.devices.vulkan.kernels.rows import RowCount
from tokenmill.runtime.batch import PAGE_TOKENS


class Pages(NamedTuple):
    table: Array
    """`StepLists.pages`"""
    places: Array
    """`StepLists.places`"""
    layer: Array
    """Its address is the layer's offset in a page."""

    def of(self, token: Value) -> Array:
        """The layer's words in the page of a token, which counts from the table's start."""
        return Array(self.table[token // PAGE_TOKENS] + self.layer.address, kind="int")

    def read(self, part: PagePart, head: Value, token: Value, quad: Value) -> list[Value]:
        page, vector = self.of(token), head * PAGE_TOKENS + token % PAGE_TOKENS
        index = (vector * part.quads + quad) * part.quad_words
        words = page.after(part.start).load(index, part.quad_words)
        if part.type == "q8":
            scale = page.after(part.scales)[vector].bits_as("float")
            return [x * scale for x in ir.unpack_bytes(words[0])]
        if part.type == "f16":
            return [x for word in words for x in ir.unpack_halves(word)]
        return [word.bits_as("float") for word in words]


def rotated(head: Callable[[Value], Value], i: Value, angles: Array | None, row: ir.Int) -> Value:
    """Element i of a head, after RoPE by a row of cosines and sines."""
    if not angles:
        return head(i)
    pairs = angles.stride // 2
    pair, is_first = i % pairs, i < pairs
    cos, sin = angles[row, pair], angles[row, pair + pairs]
    x, other = head(i), head(pair + select(is_first, pairs, 0))
    return select(i < 2 * pairs, x * cos + other * select(is_first, 0.0 - sin, sin), x)


def store(
    count: RowCount,
    pages: Pages,
    parts: tuple[PagePart, PagePart],
    k: Array,
    v: Array,
    angles: Array | None,
) -> None:
    """The grid is (rows, heads)."""
    _, row, head, _ = ir.workgroup(32)
    ir.exit_if(row >= count.get())
    start, place = pages.places.load((row, 0), 2)
    page, vector = pages.of(start + place), head * PAGE_TOKENS + (start + place) % PAGE_TOKENS
    for part, x, own_angles in (parts[0], k, angles), (parts[1], v, None):
        own = x.after(4 * (row * x.stride + head * part.size))
        _store_head(part, own, own_angles, row, page, vector)


def _store_head(
    part: PagePart, x: Array, angles: Array | None, row: Value, page: Array, vector: Value
) -> None:
    def element(i: Value) -> Value:
        inside = rotated(x.__getitem__, ir.minimum(i, part.size - 1), angles, row)
        return select(i < part.size, inside, 0.0)

    if part.type == "q8":
        largest = Variable(1e-30)
        for i in ir.spread(part.size):
            largest.set(ir.maximum(largest.get(), ir.absolute(element(i))))
        peak = ir.reduce(largest.get(), ir.maximum)
        with ir.when(ir.current().thread.equals(0)):
            page.after(part.scales)[vector] = (peak / 127.0).bits_as("int")
    words, each = part.quads * part.quad_words, 4 // part.quad_words
    for i in ir.spread(words):
        items = [element(i * each + j) for j in range(each)]
        if part.type == "q8":
            word = ir.pack_bytes([item * (127.0 / peak) for item in items])
        else:
            word = ir.pack_halves(*items) if part.type == "f16" else items[0].bits_as("int")
        page.after(part.start)[vector * words + i] = word
