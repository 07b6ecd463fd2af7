"""Latent attention: what its inner loops add to `attention_tile`, and the copying of its heads.

A page holds a short rotary key and a latent where it otherwise has a key and a value, each under a
scale of its own. The latent also counts towards the score, which needs it laid out as a key. So a
task transposes a segment's latents into its scratch memory, once for all its queries.
"""

from tokenmill.devices.cpu.ir import F32, I16, I32, I64, Integer, Pointer, Value, vector
from tokenmill.devices.cpu.jit import Kernel
from tokenmill.devices.cpu.kernels import attention_tile
from tokenmill.devices.cpu.kernels.arithmetic import quantize_by_norm, transposed
from tokenmill.devices.cpu.kernels.attention_tile import PAGES, Range, Scratch, Tile
from tokenmill.devices.cpu.kernels.pages import Heads
from tokenmill.devices.cpu.kernels.records import BLOCK_TOKENS
from tokenmill.devices.cpu.panels import round_up
from tokenmill.runtime.batch import PAGE_TOKENS

_MOST_QUERIES = 24
"""Heads in a task: enough to pay for transposing, and few enough to stay in the L2 cache."""
_STEP_BYTES = 4 * PAGE_TOKENS
"""A step is one float, or one pair of 16-bit integers, for each position of a transposed page."""


def in_groups(heads: Heads, scratch: int) -> Heads:
    """Deals the heads into equal groups that fit so much scratch memory. All read the same page."""
    sizes = [size for size in range(_MOST_QUERIES, 0, -1) if heads.queries % size == 0]
    ways = [heads._replace(queries=size, groups=heads.queries // size) for size in sizes]
    return next((way for way in ways if scratch_bytes(way) <= scratch), ways[-1])


def scratch_bytes(heads: Heads) -> int:
    """After what plain attention needs come the latent queries, and then the transposed pages."""
    return _pages_at(heads) + PAGES * _page_bytes(heads)


def _steps(heads: Heads) -> int:
    return -(-heads.latent // heads.per_lane)


def _query_bytes(heads: Heads) -> int:
    """A word for each step, and one for the integers' scale."""
    return 4 * (_steps(heads) + 1)


def _page_bytes(heads: Heads) -> int:
    return round_up(_steps(heads), 16) * _STEP_BYTES


def _pages_at(heads: Heads) -> int:
    queries = BLOCK_TOKENS * heads.queries * _query_bytes(heads)
    return round_up(attention_tile.scratch_bytes(heads) + queries, 64)


def _query_at(k: Kernel, heads: Heads, row: Value) -> Value:
    return k.scratch + attention_tile.scratch_bytes(heads) + row * _query_bytes(heads)


def put_query(k: Kernel, heads: Heads, row: Value, query: Value) -> None:
    """The part of a query that is multiplied with the latents."""
    at = _query_at(k, heads, row)
    if heads.integers:
        query, scale = quantize_by_norm(k, query)
        k.store(at + 2 * heads.latent, k.value(0, I16))  # completes the last pair
        k.store(at + 4 * _steps(heads), scale)
    k.store(at, query)


def transpose(k: Kernel, heads: Heads, positions: Value) -> None:
    """The latents of the listed segment, as far as its first so many positions."""
    lanes, row_bytes = k.isa.lanes, heads.padded * heads.lane_bytes

    def latents(index: Value) -> Value:
        page = k.load(k.scratch.type, k.scratch + Scratch.PAGE_ADDRESSES + index * 8)
        return page + heads.values_at

    def along_elements(at: Value) -> list[Value]:
        """So many steps of one position. Integers are stored for two positions at once."""
        if not heads.integers:
            return [heads.load(k, at)]
        low, high = (heads.load(k, at + i * lanes * heads.lane_bytes).view(I16) for i in range(2))
        return [low.pick(range(half, 4 * lanes, 2), high).view(I32) for half in range(2)]

    for first in k.range(0, k.min(positions, PAGES * PAGE_TOKENS), lanes):
        index, slot = first // PAGE_TOKENS, first % PAGE_TOKENS
        start = slot // heads.per_lane * row_bytes
        source, following = latents(index) + start, latents(index + 1) + start
        target = k.scratch + _pages_at(heads) + index * _page_bytes(heads) + slot * 4
        for step in k.range(0, _steps(heads), lanes):
            for line in range(0, lanes * lanes * heads.lane_bytes, 64):
                k.prefetch(following + step * (lanes * heads.lane_bytes) + line)
            at = source + step * (heads.per_lane * heads.lane_bytes)
            stored = (at + row * row_bytes for row in range(lanes // heads.per_lane))
            square = [position for row in stored for position in along_elements(row)]
            for i, values in enumerate(transposed(square)):
                k.store(target + (step + i) * _STEP_BYTES, values)


class LatentTile(Tile):
    def score(self, pages: Range) -> None:
        """To the scores of the rotary keys, adds the latent queries times the latents."""
        super().score(pages)
        k, heads, lanes = self.k, self.heads, self.k.isa.lanes
        widened = self._replace(heads=heads._replace(type="q16" if heads.integers else "f32"))
        width, steps = self.width(PAGE_TOKENS // lanes), _steps(heads)
        first = _query_at(k, heads, self.first)
        queries = [row * _query_bytes(heads) for row in range(self.size)]
        for index in k.range(*pages):
            page = k.scratch + _pages_at(heads) + index * _page_bytes(heads)
            scales = self.page(index) + heads.scales_at + 4 * PAGE_TOKENS
            for slot in k.range(0, PAGE_TOKENS, width * lanes):
                sums = self.zeros(width)
                for step in k.range(0, steps):
                    scalars = [first + step * 4 + query for query in queries]
                    widened.products(sums, page + step * _STEP_BYTES + slot * 4, scalars)
                for row, totals in enumerate(sums):
                    for i, total in enumerate(totals):
                        score, place = total.value, slot + i * lanes
                        if heads.integers:
                            scale = k.load(F32, first + (queries[row] + 4 * steps))
                            score = score.to(F32) * (k.load(k.floats, scales + place * 4) * scale)
                        at = self.scores(row, index * PAGE_TOKENS + place)
                        k.store(at, k.load(k.floats, at) + score)


def copy_heads(
    k: Kernel,
    heads: int,
    width: int,
    joins: bool,
    *,
    tokens: Pointer,
    whole: Pointer,
    whole_stride: Integer,
    head_stride: Integer,
    apart: Pointer,
    apart_stride: Integer,
) -> None:
    """Between a token's `whole` row and its heads' rows, which lie `apart`. A task is one token."""
    body, rest = width - width % 16, width % 16
    for token in k.tasks():
        for head in k.range(0, heads):
            source = whole + token * whole_stride + head * head_stride
            target = apart + (head * k.load(I64, tokens) + token) * apart_stride
            if joins:
                source, target = target, source
            for at in k.range(0, 4 * body, 64):
                k.store(target + at, k.load(vector(F32, 16), source + at))
            if rest:
                k.store(target + 4 * body, k.load(vector(F32, rest), source + 4 * body))
