"""The inner loops of causal attention: some queries against one segment of the cache.

A partial is a query's weighted sum of values, then its largest score, then its sum of weights.
Scores are in units of log2.

With a cache of integers, the queries and the softmax's weights are rounded to 16 bits, each row
under a scale of its own, and both products are exact sums of integers.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from typing import NamedTuple

from tokenmill.devices.cpu.ir import F32, I16, I32, I64, PTR, Type, Value, Variable, vector
from tokenmill.devices.cpu.jit import Kernel
from tokenmill.devices.cpu.kernels.arithmetic import (
    ROUNDER,
    exp2,
    fold,
    lane_numbers,
    quantize_by_norm,
)
from tokenmill.devices.cpu.kernels.pages import LARGEST_VALUE, Heads
from tokenmill.devices.cpu.kernels.records import BLOCK_TOKENS, SEGMENT
from tokenmill.runtime.batch import PAGE_TOKENS

PAGES = SEGMENT // PAGE_TOKENS
_MOST_TILE_ROWS = 12
_PAGE_FLOATS = vector(F32, PAGE_TOKENS)
_LARGEST_WEIGHT, _LARGEST_TOTAL = 2**15 - 2, 2**31 // LARGEST_VALUE - SEGMENT
"""Of one integer weight, and of a row's together, whose sum of products must fit in 32 bits."""

Range = tuple[Value, Value]


class Scratch:
    """Offsets in a thread's scratch memory, which starts with a tile's scores."""

    FACTORS = _MOST_TILE_ROWS * 4 * SEGMENT
    PAGE_ADDRESSES = FACTORS + 16 * _MOST_TILE_ROWS
    QUERIES = PAGE_ADDRESSES + 2 * 8 * PAGES + 64


def scratch_bytes(heads: Heads) -> int:
    return Scratch.QUERIES + BLOCK_TOKENS * heads.queries * _query_bytes(heads)


def partial_bytes(heads: Heads) -> int:
    return 4 * heads.padded + 64


def _query_bytes(heads: Heads) -> int:
    """Integers are followed by their scale."""
    return 2 * heads.padded_key + 4 if heads.integers else 4 * heads.size


def put_query(k: Kernel, heads: Heads, row: Value, query: Value) -> None:
    at = k.scratch + Scratch.QUERIES + row * _query_bytes(heads)
    if heads.integers:
        query, scale = quantize_by_norm(k, query)
        k.store(at + 2 * heads.padded_key, scale)
        if heads.size % 2:
            k.store(at + 2 * heads.size, k.value(0, I16))
    k.store(at, query)


def merge_weights(
    k: Kernel, heads: Heads, partial: Value, peak: Value, weight: Value
) -> tuple[Value, Value]:
    """Take a segment's peak and weight into a partial. Returns the factors for the two sums."""
    peak_at, weight_at = partial + 4 * heads.padded, partial + 4 * (heads.padded + 1)
    joint = k.max(k.load(F32, peak_at), peak)
    old, new = exp2(k, k.load(F32, peak_at) - joint), exp2(k, peak - joint)
    k.store(peak_at, joint)
    k.store(weight_at, k.isa.fma(k.load(F32, weight_at), old, weight * new))
    return old, new


def tile_sizes(k: Kernel, heads: Heads, first: Value, count: Value) -> Iterator[tuple[Value, int]]:
    """Cover some queries with tiles, the largest first. One token's heads fit exactly."""
    done = Variable(first)
    most = _MOST_TILE_ROWS * k.isa.registers // 32
    for size in sorted({most, heads.queries % most or most, math.gcd(heads.queries, most)})[::-1]:
        for row in k.range(done.value, first + count - (size - 1), size):
            yield row, size
            done.value = row + size


class _Prefetcher:
    """Keeps memory busy while a tile reads a segment's keys, or its values.

    Each tile that reads a segment fetches its share of the next one. This class takes a little of
    each page in turn, for CPUs that are faster with several streams.
    """

    def __init__(self, tile: "Tile", pages: Range, values: bool) -> None:
        k, (first, count) = tile.k, tile.readers
        self._k, self._tile, self._pages, self._values = k, tile, pages, values
        start, end = (
            (tile.heads.values_at, tile.heads.scales_at) if values else (0, tile.heads.values_at)
        )
        self._part_start, self._part_bytes = k.value(start), end - start
        self._share = k.value(256 * tile.size) // count  # in 256ths
        self._page = Variable(pages[0])
        self._offset = Variable((tile.first - first) * self._part_bytes // count)

    def enter(self, index: Value) -> None:
        """Call at the start of each page."""

    def fetch(self, size: int, step_offset: Value, step_bytes: int, first_pass: Value) -> None:
        """Call before reading `size` of the `step_bytes` that start at `step_offset` in the page's
        keys or values. Later passes over the segment read the rest of those."""
        k, (start, stop), page = self._k, self._pages, self._page.value
        advance = self._fetch_share(page, self._offset.value, size, locality=2)
        self._offset.value += k.select(page + 1 < stop, 0, advance)
        self._page.value = k.select(page + 1 < stop, page + 1, start)

    def _fetch_share(self, page: Value, offset: Value, size: int, locality: int) -> Value:
        """Fetches the tile's share of `size` bytes in the next segment, and returns how many."""
        address = self._tile.page(page + PAGES) + self._part_start + offset
        for line in range(0, size, 64):
            self._k.prefetch(address + ((self._share * line) >> 8), locality)
        return (self._share * size) >> 8


class _InOrderPrefetcher(_Prefetcher):
    """For CPUs that are faster with a single stream. Whoever reads a page for the first time
    fetches the one after it. Later passes and later tiles go on to the next segment."""

    def __init__(self, tile: "Tile", pages: Range, values: bool) -> None:
        super().__init__(tile, pages, values)
        self._is_first_tile = tile.first.equals(tile.readers[0])
        # A first tile gets to the next segment only in later passes, and needs its keys first.
        self._part_start = tile.k.select(self._is_first_tile, 0, self._part_start)
        self._offset.value *= PAGES  # It runs through all the pages, end to end.

    def enter(self, index: Value) -> None:
        k, tile, heads, (start, stop) = self._k, self._tile, self._tile.heads, self._pages
        if self._values:
            following, after_last = (
                tile.page(index + 1) + heads.values_at,
                tile.page(k.value(PAGES)),
            )
        else:
            following, after_last = tile.page(index + 1), tile.page(start) + heads.values_at
            for line in range(heads.scales_at, heads.head_bytes, 64):
                k.prefetch(following + line)
        self._read_next = k.select(index + 1 < stop, following, after_last)

    def fetch(self, size: int, step_offset: Value, step_bytes: int, first_pass: Value) -> None:
        k, first_read = self._k, self._is_first_tile & first_pass
        with k.when(first_read):
            for line in range(0, step_bytes, 64):
                k.prefetch(self._read_next + step_offset + line)
        with k.when(first_read ^ 1):
            page, offset = (
                self._offset.value // self._part_bytes,
                self._offset.value % self._part_bytes,
            )
            self._offset.value += self._fetch_share(page, offset, size, locality=3)


class Mask(NamedTuple):
    """The positions of a segment that each token of a block may see: a word for each page."""

    words: Value
    stride: Value

    @classmethod
    def of(cls, k: Kernel, mask: Value, first: Value, segment: Value) -> "Mask":
        stride = k.load(I64, mask + 8)
        return cls(k.load(PTR, mask) + first * stride + segment * (4 * PAGES), stride)

    def word(self, token: Value, page: Value) -> Value:
        return page.k.load(I32, self.words + token * self.stride + page * 4)

    def pages_seen(self, first: Value, last: Value) -> Value:
        """For each page, a word that is 0 if none of these tokens sees any of it."""
        k, words = first.k, vector(I32, PAGES)
        seen = Variable(k.value(0, words))
        for token in k.range(first, last + 1):
            seen.value |= k.load(words, self.words + token * self.stride)
        return seen.value


class Tile(NamedTuple):
    """Some queries against one segment."""

    k: Kernel
    heads: Heads
    first: Value
    size: int
    seen: Value
    """Plus a token's index in the block: the positions that it sees from the segment's start."""
    partial: Value
    bias: Callable[[Value, Value], Value] | None
    """From a query's index in the block and its distance to a page: the bias of the page's keys."""
    readers: tuple[Value, Value]
    """The first of all the queries that read the segment together, and their number."""
    mask: Mask | None = None
    end: Value | None = None
    """If attention is bidirectional: the positions that every query sees from the segment's start,
    but for those before its window."""
    pages_seen: Value | None = None

    def run(self) -> None:
        """Leaving out what a mask hides changes no bit, since its weights would be exactly 0."""
        if self.mask is None:
            return self.compute()
        tokens = ((self.first + row) // self.heads.queries for row in (0, self.size - 1))
        seen = self.mask.pages_seen(*tokens)
        with self.k.when(self.k.intrinsic("vector.reduce.or", seen).equals(0) ^ 1):
            self._replace(pages_seen=seen).compute()

    def each_page(self, pages: Range) -> Iterator[Value]:
        for index in self.k.range(*pages):
            seen = self.pages_seen
            with nullcontext() if seen is None else self.k.when(seen[index].equals(0) ^ 1):
                yield index

    def compute(self) -> None:
        visible = self.visible(self.k.value(self.size - 1))
        hidden = self.hidden(self.k.value(0))
        pages = hidden // PAGE_TOKENS, (visible + (PAGE_TOKENS - 1)) // PAGE_TOKENS
        self.score(pages)
        for row in self.k.range(0, self.size):
            self.adjust(row, pages)
            self.softmax(row, pages)
        self.mix(pages, hidden, visible)

    def visible(self, row: Value) -> Value:
        if self.end is not None:
            return self.k.min(self.end, SEGMENT)
        return self.k.min(self.seen + (self.first + row) // self.heads.queries, SEGMENT)

    def hidden(self, row: Value) -> Value:
        """Positions at the segment's start that lie before a row's window."""
        last = self.seen + (self.first + row) // self.heads.queries - 1
        return self.k.min(self.heads.earliest(self.k, last), SEGMENT)

    def page(self, index: Value) -> Value:
        return self.k.load(self.partial.type, self.k.scratch + Scratch.PAGE_ADDRESSES + index * 8)

    def scores(self, row: Value | int, position: Value) -> Value:
        return self.k.scratch + position * 4 + row * (4 * SEGMENT)

    def width(self, vectors: int) -> int:
        """How many of some vectors to take at once: all sums have to stay in registers."""
        room = (self.k.isa.registers - 4) // self.size
        return max(n for n in range(1, min(room, 8) + 1) if vectors % n == 0)

    def products(self, sums: list[list[Variable]], cached: Value, scalars: list[Value]) -> None:
        """sums[row][i] += the row's scalar times the i-th vector at `cached`."""
        k, step = self.k, self.k.isa.lanes * self.heads.lane_bytes
        multiply_add = k.isa.dot_of_pairs if self.heads.integers else k.isa.fma

        def add(total: Variable, vector: Value, scalar: Value) -> None:
            total.value = k.isa.pin(multiply_add(vector, scalar, total.value))

        def cached_vector(i: int) -> Value:
            return self.heads.load(k, cached + i * step)

        def broadcast(row: int) -> Value:
            return k.value(k.load(self.sum_type.element, scalars[row]), self.sum_type)

        # Whichever side is shorter is held in registers, while the other passes by.
        if len(sums) < len(sums[0]):
            held = [broadcast(row) for row in range(self.size)]
            for i, column in enumerate(zip(*sums, strict=True)):
                vector = cached_vector(i)
                for total, scalar in zip(column, held, strict=True):
                    add(total, vector, scalar)
        else:
            held = [cached_vector(i) for i in range(len(sums[0]))]
            for row, totals in enumerate(sums):
                scalar = broadcast(row)
                for total, vector in zip(totals, held, strict=True):
                    add(total, vector, scalar)

    @property
    def sum_type(self) -> Type:
        return self.k.ints if self.heads.integers else self.k.floats

    def zeros(self, width: int) -> list[list[Variable]]:
        zero = self.k.value(0, self.sum_type)
        return [[Variable(zero) for _ in range(width)] for _ in range(self.size)]

    def prefetcher(self, pages: Range, values: bool) -> _Prefetcher:
        return (_InOrderPrefetcher if self.k.isa.streams == 1 else _Prefetcher)(self, pages, values)

    def score(self, pages: Range) -> None:
        """Queries times keys."""
        k, heads, lanes = self.k, self.heads, self.k.isa.lanes
        steps = -(-heads.size // heads.per_lane)
        width, unroll = self.width(PAGE_TOKENS // lanes), math.gcd(steps, 4)
        ahead, step_bytes = self.prefetcher(pages, values=False), PAGE_TOKENS * heads.lane_bytes
        first = k.scratch + Scratch.QUERIES + self.first * _query_bytes(heads)
        queries = [first + row * _query_bytes(heads) for row in range(self.size)]
        for index in self.each_page(pages):
            page = self.page(index)
            ahead.enter(index)
            for slot in k.range(0, PAGE_TOKENS, width * lanes):
                sums = self.zeros(width)
                for start in k.range(0, steps, unroll):
                    size = unroll * width * lanes * heads.lane_bytes
                    ahead.fetch(size, start * step_bytes, unroll * step_bytes, slot.equals(0))
                    for step in (start + i for i in range(unroll)):
                        keys = page + (step * PAGE_TOKENS + slot) * heads.lane_bytes
                        at = [first + step * 4 + r * _query_bytes(heads) for r in range(self.size)]
                        self.products(sums, keys, at)
                for row, totals in enumerate(sums):
                    for i, total in enumerate(totals):
                        score, place = total.value, slot + i * lanes
                        if heads.integers:
                            scale = k.load(k.floats, page + heads.scales_at + place * 4)
                            scale *= k.load(F32, queries[row] + 2 * heads.padded_key)
                            score = score.to(F32) * scale
                        k.store(self.scores(row, index * PAGE_TOKENS + place), score)

    def adjust(self, row: Value, pages: Range) -> None:
        """Adds the bias, and masks what a row does not see: by select, since a page may hold
        anything there."""
        k, heads, hidden, visible = self.k, self.heads, self.hidden(row), self.visible(row)
        if self.bias:
            query = self.first + row
            place = self.seen + query // heads.queries - 1
            for index in self.each_page(pages):
                at, distance = self.scores(row, index * PAGE_TOKENS), index * PAGE_TOKENS - place
                added = self.bias(query, distance)
                k.store(at, k.load(_PAGE_FLOATS, at) + added)
        if self.mask:
            for index in self.each_page(pages):
                at = self.scores(row, index * PAGE_TOKENS)
                scores = k.load(_PAGE_FLOATS, at)
                word = self.mask.word((self.first + row) // heads.queries, index)
                bits = (word >> lane_numbers(k, scores)) & 1
                k.store(at, k.select(bits > 0, scores, -math.inf))
        edges = [(visible // PAGE_TOKENS, pages[1])]
        if heads.window:
            edges.append((pages[0], (hidden + (PAGE_TOKENS - 1)) // PAGE_TOKENS))
        for edge in edges:
            for index in k.range(*edge):
                at = self.scores(row, index * PAGE_TOKENS)
                scores = k.load(_PAGE_FLOATS, at)
                positions = lane_numbers(k, scores) + (index * PAGE_TOKENS).to(I32)
                sees = (positions < visible.to(I32)) & (positions >= hidden.to(I32))
                k.store(at, k.select(sees, scores, -math.inf))

    def softmax(self, row: Value, pages: Range) -> None:
        """Scores into weights, which take in the values' scales if those have any."""
        k, heads = self.k, self.heads
        peaks = Variable(k.value(-math.inf, _PAGE_FLOATS))
        for index in self.each_page(pages):
            scores = k.load(_PAGE_FLOATS, self.scores(row, index * PAGE_TOKENS))
            peaks.value = k.max(scores, peaks.value)
        peak = fold(peaks.value, k.max)
        weights, largest, total = (Variable(k.value(0, _PAGE_FLOATS)) for _ in range(3))
        for index in self.each_page(pages):
            at = self.scores(row, index * PAGE_TOKENS)
            weight = exp2(k, k.load(_PAGE_FLOATS, at) - peak, rough=heads.integers)
            weights.value += weight
            if heads.integers:
                scales = k.load(_PAGE_FLOATS, self.page(index) + heads.scales_at + 4 * PAGE_TOKENS)
                weight = k.select(weight > 0, weight * scales, 0.0)
                largest.value, total.value = k.max(weight, largest.value), total.value + weight
            k.store(at, weight)
        partial = self.partial + row * partial_bytes(heads)
        factors = [*merge_weights(k, heads, partial, peak, fold(weights.value, Value.__add__))]
        if heads.integers:
            factors.append(self.round_weights(row, pages, largest.value, total.value))
        for i, factor in enumerate(factors):
            k.store(k.scratch + Scratch.FACTORS + row * 16 + 4 * i, factor)

    def round_weights(self, row: Value, pages: Range, largest: Value, total: Value) -> Value:
        """Replaces a row's weights with 16-bit integers, and returns their scale."""
        k = self.k
        scale = k.max(fold(largest, k.max) * (1 / _LARGEST_WEIGHT), 1e-36)
        scale = k.max(scale, fold(total, Value.__add__) * (1 / _LARGEST_TOTAL))  # keeps a NaN
        inverse, rounder = k.value(1, F32) / scale, k.value(ROUNDER, _PAGE_FLOATS)
        for index in self.each_page(pages):
            weights = k.load(_PAGE_FLOATS, self.scores(row, index * PAGE_TOKENS))
            integers = k.isa.fma(weights, inverse, rounder).view(I32).to(I16)
            k.store(self.scores(row, index * (PAGE_TOKENS // 2)), integers)
        return scale

    def mix(self, pages: Range, hidden: Value, visible: Value) -> None:
        """Weights times values, merged into the partials."""
        k, heads, lanes = self.k, self.heads, self.k.isa.lanes
        width = self.width(heads.padded // lanes)
        ahead, step_bytes = self.prefetcher(pages, values=True), heads.padded * heads.lane_bytes
        for element in k.range(0, heads.padded, width * lanes):
            sums = self.zeros(width)
            for index in self.each_page(pages):
                values = self.page(index) + heads.values_at + element * heads.lane_bytes
                base = index * PAGE_TOKENS
                ahead.enter(index)
                weights = self.scores(0, base // heads.per_lane)
                start, stop = k.max(hidden - base, 0), k.min(visible - base, PAGE_TOKENS)
                stop += heads.per_lane - 1
                for step in k.range(start // heads.per_lane, stop // heads.per_lane):
                    size = width * lanes * heads.lane_bytes
                    ahead.fetch(size, step * step_bytes, step_bytes, element.equals(0))
                    at = [weights + step * 4 + row * 4 * SEGMENT for row in range(self.size)]
                    self.products(sums, values + step * step_bytes, at)
            for row, totals in enumerate(sums):
                factors = k.scratch + (Scratch.FACTORS + 16 * row)
                old, new, scale = (k.load(F32, factors + i) for i in (0, 4, 8))
                for i, total in enumerate(totals):
                    own = self.partial + row * partial_bytes(heads) + (element + i * lanes) * 4
                    # Not times `scale * new`: that would round otherwise than `merge` does.
                    mixed = total.value.to(F32) * scale if heads.integers else total.value
                    k.store(own, k.isa.fma(k.load(k.floats, own), old, mixed * new))
