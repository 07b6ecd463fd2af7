"""Sparse attention's indexer: caches a key for each block, scores them, and picks the best.

A program takes one row. `runtime/index_page.py` describes the cache.
"""

import triton
import triton.language as tl

from tokenmill.devices.cuda.kernels.pages import rotated
from tokenmill.devices.cuda.kernels.records import ENTRY, POSITION, ROWS, at

SCORED, COUNTED = tl.constexpr(16), tl.constexpr(1024)
"""The blocks that are taken at a time."""


@triton.jit
def store_block(
    rows: tl.tensor,
    entries: tl.tensor,
    tables: tl.tensor,
    k: tl.tensor,
    angles: tl.tensor,
    cache: tl.tensor,
    K_STRIDE: tl.constexpr,
    TABLE: tl.constexpr,
    PAGE: tl.constexpr,
    PAGE_STRIDE: tl.constexpr,
    SIZE: tl.constexpr,
    TILE: tl.constexpr,
    PAIRS: tl.constexpr,
    BLOCK: tl.constexpr,
    STRIDE: tl.constexpr,
    ONLY_ANGLES: tl.constexpr,
) -> None:
    """One launch stores the angles, and the next the keys that turn by them."""
    row, element = tl.program_id(0), tl.arange(0, TILE)
    if row < tl.load(rows + ROWS):
        place = tl.load(at(rows, row, POSITION))
        table = tables + tl.load(at(entries, tl.load(at(rows, row, ENTRY)), TABLE))
        if place % STRIDE == (0 if ONLY_ANGLES else STRIDE - 1):
            first = place if ONLY_ANGLES else tl.maximum(place - (BLOCK - 1), 0)
            turn = _slot(cache, table, first, 2 * PAIRS, PAGE, PAGE_STRIDE, STRIDE)
            turn += PAGE // STRIDE * SIZE
            if ONLY_ANGLES:
                inside = element < 2 * PAIRS
                own = tl.load(angles + row * (2 * PAIRS) + element, inside)
                tl.store(turn + element, own, inside)
            else:
                key = rotated(k + row * K_STRIDE, turn, 0, element, element < SIZE, PAIRS)
                target = _slot(cache, table, place, SIZE, PAGE, PAGE_STRIDE, STRIDE)
                tl.store(target + element, key, element < SIZE)


@triton.jit
def choose_blocks(
    rows: tl.tensor,
    entries: tl.tensor,
    tables: tl.tensor,
    q: tl.tensor,
    angles: tl.tensor,
    cache: tl.tensor,
    chosen: tl.tensor,
    Q_STRIDE: tl.constexpr,
    CHOSEN_STRIDE: tl.constexpr,
    TABLE: tl.constexpr,
    PAGE: tl.constexpr,
    PAGE_STRIDE: tl.constexpr,
    HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    TILE: tl.constexpr,
    PAIRS: tl.constexpr,
    BLOCK: tl.constexpr,
    STRIDE: tl.constexpr,
    BUDGET: tl.constexpr,
) -> None:
    """Writes 1 for each block that the row sees, its own unfinished one included, and else 0.

    Meanwhile `chosen` holds the scores' bits, which have the scores' order as none is negative.
    """
    row, element = tl.program_id(0), tl.arange(0, TILE)[None, :]
    if row < tl.load(rows + ROWS):
        blocks = (tl.load(at(rows, row, POSITION)) + 1) // BLOCK
        table = tables + tl.load(at(entries, tl.load(at(rows, row, ENTRY)), TABLE))
        own, scored = chosen + row.to(tl.int64) * CHOSEN_STRIDE, blocks * (blocks > BUDGET)
        for first in range(0, scored, SCORED):
            block = first + tl.arange(0, SCORED)
            last = (tl.minimum(block, blocks - 1) + 1) * BLOCK - 1
            slots = _slot(cache, table, last, SIZE, PAGE, PAGE_STRIDE, STRIDE)
            keys = tl.load(slots[:, None] + element, element < SIZE, 0.0)
            total = tl.zeros((SCORED,), tl.float32)
            for head in range(HEADS):
                at_head = q + row * Q_STRIDE + head * SIZE
                dots = tl.sum(
                    keys * rotated(at_head, angles, row, element, element < SIZE, PAIRS), 1
                )
                total += tl.where(dots > 0, dots, 0.0)
            tl.store(own + block, total.to(tl.int32, bitcast=True), block < blocks)
        tl.debug_barrier()

        lowest = tl.zeros((), tl.int32)  # The lowest score within the budget, found bit by bit.
        for bit in range(31 * (blocks > BUDGET)):
            trial = lowest | (1 << (30 - bit))
            lowest = tl.where(_count_above(own, scored, trial - 1) >= BUDGET, trial, lowest)
        ties = BUDGET - _count_above(own, scored, lowest)
        tl.debug_barrier()
        for first in range(0, blocks + 1, COUNTED):
            some = first + tl.arange(0, COUNTED)
            bits = tl.load(own + some, some < scored, -1)
            tied = (bits == lowest).to(tl.int32)
            seen = (bits > lowest) | ((tied > 0) & (tl.cumsum(tied, 0) <= ties)) | (some >= scored)
            ties -= tl.sum(tied, 0)
            tl.store(own + some, seen.to(tl.int32), some <= blocks)


@triton.jit
def _slot(
    cache: tl.tensor,
    table: tl.tensor,
    place: tl.tensor,
    FLOATS: tl.constexpr,
    PAGE: tl.constexpr,
    PAGE_STRIDE: tl.constexpr,
    STRIDE: tl.constexpr,
) -> tl.tensor:
    page = tl.load(table + place // PAGE).to(tl.int64)
    return cache + page * PAGE_STRIDE + place % PAGE // STRIDE * FLOATS


@triton.jit
def _count_above(scores: tl.tensor, count: tl.tensor, bits: tl.tensor) -> tl.tensor:
    found = tl.zeros((COUNTED,), tl.int32)
    for first in range(0, count, COUNTED):
        block = first + tl.arange(0, COUNTED)
        found += (tl.load(scores + block, block < count, -1) > bits).to(tl.int32)
    return tl.sum(found, 0)
