"""Sparse attention's indexer: caches a key for each block, scores them, and picks the best.

The result is a mask for attention, with a 32-bit word for each page of each row's sequence.
"""

from typing import NamedTuple

from tokenmill.devices.cpu.ir import F32, I32, I64, Integer, Pointer, Value, Variable, vector
from tokenmill.devices.cpu.jit import Kernel
from tokenmill.devices.cpu.kernels.arithmetic import fold, lane_numbers
from tokenmill.devices.cpu.kernels.pages import page_id
from tokenmill.devices.cpu.kernels.records import HEADER, ROW, SEGMENT
from tokenmill.devices.cpu.kernels.rotation import Pairs, angles_of, rotated
from tokenmill.runtime.batch import PAGE_TOKENS
from tokenmill.runtime.index_page import IndexPage

PARTS = 16
"""A row's blocks are scored in so many tasks, so that a single row keeps the threads busy."""
_LANES = 16


class _Sequence(NamedTuple):
    """One sequence's part of the cache."""

    k: Kernel
    page: IndexPage
    table: Value
    cache: Value
    page_bytes: Value

    def key_at(self, place: Value) -> Value:
        return self._slot(place, self.page.size)

    def angles_at(self, place: Value) -> Value:
        return self._slot(place, self.page.turned) + self.page.angles_at

    def _slot(self, place: Value, floats: int) -> Value:
        start = self.cache + page_id(self.k, self.table, place // PAGE_TOKENS) * self.page_bytes
        return start + place % PAGE_TOKENS // self.page.stride * (4 * floats)


def store(
    k: Kernel,
    index: IndexPage,
    pairs: Pairs,
    only_angles: bool,
    *,
    rows: Pointer,
    positions: Pointer,
    tables: Pointer,
    angles: Pointer,
    keys: Pointer,
    keys_stride: Integer,
    cache: Pointer,
    page_bytes: Integer,
) -> None:
    """A task is one row. One launch stores the angles, and the next the keys that turn by them."""
    for row in k.tasks():
        place = ROW.read(k, rows, row, "position")
        own = _Sequence(k, index, tables + ROW.read(k, rows, row, "table") * 4, cache, page_bytes)
        with k.when((place % index.stride).equals(0 if only_angles else index.stride - 1)):
            if not only_angles:
                first = k.max(place - (index.block - 1), 0)
                turn = k.load(vector(F32, index.turned), own.angles_at(first))
                key = k.load(vector(F32, index.size), keys + row * keys_stride)
                k.store(own.key_at(place), rotated(key, turn))
            elif (found := angles_of(k, pairs, angles, rows, positions, row)) is not None:
                k.store(own.angles_at(place), found)


def score(
    k: Kernel,
    index: IndexPage,
    pairs: Pairs,
    *,
    header: Pointer,
    rows: Pointer,
    positions: Pointer,
    tables: Pointer,
    angles: Pointer,
    q: Pointer,
    q_stride: Integer,
    cache: Pointer,
    page_bytes: Integer,
    scores: Pointer,
    scores_stride: Integer,
) -> None:
    """A task is one part of one row's blocks. Neighbouring tasks read the same keys."""
    count, head_bytes = HEADER.read(k, header, 0, "rows"), 4 * index.size
    lanes = min(index.size & -index.size, _LANES)
    piece = vector(F32, lanes)
    for task in k.tasks():
        part, row = task // count, task % count
        blocks = (ROW.read(k, rows, row, "position") + 1) // index.block
        own = _Sequence(k, index, tables + ROW.read(k, rows, row, "table") * 4, cache, page_bytes)
        with k.when(blocks > index.budget):
            turn = angles_of(k, pairs, angles, rows, positions, row)
            for at in k.range(0, index.heads * head_bytes, head_bytes):
                query = k.load(vector(F32, index.size), q + row * q_stride + at)
                k.store(k.scratch + at, rotated(query, turn))
            for block in k.range(part * blocks // PARTS, (part + 1) * blocks // PARTS):
                key = own.key_at((block + 1) * index.block - 1)
                ahead = own.key_at(k.min(block + 9, blocks) * index.block - 1)
                dots = [Variable(k.value(0, piece)) for _ in range(index.heads)]
                for at in k.range(0, head_bytes, 4 * lanes):
                    k.prefetch(ahead + at)
                    for head, dot in enumerate(dots):
                        query = k.load(piece, k.scratch + at + head * head_bytes)
                        dot.value = k.isa.fma(query, k.load(piece, key + at), dot.value)
                total = k.value(0, F32)
                for dot in dots:
                    total += k.max(fold(dot.value, Value.__add__), 0.0)  # which makes a NaN 0
                k.store(scores + row * scores_stride + block * 4, total)


def select(
    k: Kernel,
    index: IndexPage,
    *,
    rows: Pointer,
    scores: Pointer,
    scores_stride: Integer,
    mask: Pointer,
    mask_stride: Integer,
) -> None:
    """A task is one row. No score is negative, so their bits have the same order as they do."""
    for row in k.tasks():
        place = ROW.read(k, rows, row, "position")
        blocks, own = (place + 1) // index.block, scores + row * scores_stride
        words, sparse = mask + row * mask_stride, blocks > index.budget
        for page in k.range(0, (place // SEGMENT + 1) * (SEGMENT // PAGE_TOKENS)):
            k.store(words + page * 4, k.select(sparse, k.value(0, I32), -1))
        with k.when(sparse):
            # The lowest score within the budget, found bit by bit.
            lowest = Variable(k.value(0, I32))
            for bit in k.range(0, 31):
                trial = lowest.value | (k.value(1 << 30) >> bit).to(I32)
                enough = _count_above(k, own, blocks, trial - 1) >= index.budget
                lowest.value = k.select(enough, trial, lowest.value)
            ties = Variable(k.value(index.budget) - _count_above(k, own, blocks, lowest.value))
            for block in k.range(0, blocks):
                bits = k.load(I32, own + block * 4)
                takes_tie = bits.equals(lowest.value) & (ties.value > 0)
                with k.when((bits > lowest.value) | takes_tie):
                    ties.value -= k.select(takes_tie, k.value(1), 0)
                    _reveal(k, words, block * index.block, (block + 1) * index.block)
            _reveal(k, words, blocks * index.block, place + 1)


def _count_above(k: Kernel, scores: Value, count: Value, bits: Value) -> Value:
    found = Variable(k.value(0, vector(I32, _LANES)))
    for first in k.range(0, count, _LANES):
        some = k.load(vector(I32, _LANES), scores + first * 4)
        above = (some > bits) & (lane_numbers(k, some) < (count - first).to(I32))
        found.value += k.select(above, k.value(1, some.type), 0)
    return k.intrinsic("vector.reduce.add", found.value).to(I64)


def _reveal(k: Kernel, words: Value, start: Value, stop: Value) -> None:
    for place in k.range(start, stop):
        word = words + place // PAGE_TOKENS * 4
        k.store(word, k.load(I32, word) | (k.value(1) << place % PAGE_TOKENS).to(I32))
