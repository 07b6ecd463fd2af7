"""Sorts a step's tokens by the experts that they choose, and adds up what those make of them."""

import triton
import triton.language as tl

from tokenmill.devices.cuda.kernels.records import (
    BLOCK_EXPERT,
    BLOCK_FIRST,
    BLOCK_ROWS,
    BLOCKS,
    ROWS,
    SOURCE,
    at,
)

TOKENS, COLUMNS = tl.constexpr(8), tl.constexpr(256)
BLOCK = tl.constexpr(32)
"""The most rows of one expert that a matmul takes at a time."""
_CHOICES = tl.constexpr(512)


@triton.jit
def choose(
    rows: tl.tensor,
    scores: tl.tensor,
    gains: tl.tensor,
    bias: tl.tensor,
    chosen: tl.tensor,
    weights: tl.tensor,
    STRIDE: tl.constexpr,
    EXPERTS: tl.constexpr,
    BINS: tl.constexpr,
    TOP_K: tl.constexpr,
    AMONG_CHOSEN: tl.constexpr,
    SIGMOID: tl.constexpr,
    EPS: tl.constexpr,
    GROUPS: tl.constexpr,
    TOP_GROUPS: tl.constexpr,
) -> None:
    """Each token's experts, best first, and their weights. They are distinct even for NaN."""
    row = tl.program_id(0) * TOKENS + tl.arange(0, TOKENS)[:, None]
    expert, live = tl.arange(0, BINS)[None, :], row < tl.load(rows + ROWS)
    score = tl.load(scores + row * STRIDE + expert, live & (expert < EXPERTS), 0.0).to(tl.float32)
    merit = score
    if bias is not None:
        merit += tl.load(bias + expert, expert < EXPERTS, 0.0)
    merit = tl.where(expert < EXPERTS, tl.where(merit > -1e38, merit, -1e38), float("-inf"))
    if TOP_GROUPS < GROUPS:
        group, strength = expert // (EXPERTS // GROUPS), tl.full(merit.shape, 0, tl.float32)
        for each in range(GROUPS):
            own = tl.where(group == each, merit, float("-inf"))
            best_two = tl.where(_ranks(own, expert, 2, BINS) >= 0, own, 0.0)
            strength = tl.where(group == each, tl.sum(best_two, 1, keep_dims=True), strength)
        strength = tl.where(expert < EXPERTS, strength, float("-inf"))
        merit = tl.where(_ranks(strength, group, TOP_GROUPS, BINS) >= 0, merit, float("-inf"))
    order = _ranks(merit, expert, TOP_K, BINS)
    odds = score if SIGMOID else tl.exp(merit - tl.max(merit, 1, keep_dims=True))
    if AMONG_CHOSEN:
        odds = tl.where(order >= 0, odds, 0.0)
    if AMONG_CHOSEN or not SIGMOID:
        odds /= tl.sum(odds, 1, keep_dims=True) + (EPS if SIGMOID else 0.0)
    odds *= tl.load(gains + expert, expert < EXPERTS, 0.0)
    tl.store(chosen + row * TOP_K + order, expert, live & (order >= 0))
    tl.store(weights + row * TOP_K + order, odds, live & (order >= 0))


@triton.jit
def _ranks(values: tl.tensor, ids: tl.tensor, COUNT: tl.constexpr, BINS: tl.constexpr) -> tl.tensor:
    """In each row, the rank of the `COUNT` ids with the highest values, and -1 for the others."""
    ranks = tl.full(values.shape, -1, tl.int32)
    for rank in range(COUNT):
        top = tl.max(values, 1, keep_dims=True)
        best = ids == tl.min(tl.where(values == top, ids, BINS), 1, keep_dims=True)
        ranks, values = tl.where(best, rank, ranks), tl.where(best, float("-inf"), values)
    return ranks


@triton.jit
def sort(
    rows: tl.tensor,
    chosen: tl.tensor,
    routed: tl.tensor,
    places: tl.tensor,
    BINS: tl.constexpr,
    TOP_K: tl.constexpr,
) -> None:
    """A counting sort, with a program for each expert. The last bin is no expert's."""
    own, expert, total = tl.program_id(0), tl.arange(0, BINS), tl.load(rows + ROWS) * TOP_K
    counts = tl.zeros((BINS,), tl.int32)
    for first in range(0, total, _CHOICES):
        choice = first + tl.arange(0, _CHOICES)
        counts += tl.histogram(tl.load(chosen + choice, choice < total, BINS - 1), BINS)
    blocks = tl.where(expert < BINS - 1, (counts + (BLOCK - 1)) // BLOCK, 0)
    if own == 0:
        tl.store(routed + ROWS, total)
        tl.store(routed + BLOCKS, tl.sum(blocks))

    start = tl.sum(tl.where(expert < own, counts, 0))
    count = tl.sum(tl.where(expert == own, counts, 0))
    first_block = tl.sum(tl.where(expert < own, blocks, 0))
    for done in range(0, count, BLOCK):
        block = first_block + done // BLOCK
        tl.store(at(routed, block, BLOCK_FIRST), start + done)
        tl.store(at(routed, block, BLOCK_ROWS), tl.minimum(count - done, BLOCK))
        tl.store(at(routed, block, BLOCK_EXPERT), own)
    for first in range(0, tl.where(count > 0, total, 0), _CHOICES):
        choice = first + tl.arange(0, _CHOICES)
        is_own = tl.load(chosen + choice, choice < total, -1) == own
        place = start + tl.cumsum(is_own.to(tl.int32), 0) - 1
        tl.store(places + choice, place, is_own)
        tl.store(at(routed, place, SOURCE), choice // TOP_K, is_own)
        start += tl.sum(is_own.to(tl.int32))


@triton.jit
def combine(
    rows: tl.tensor,
    places: tl.tensor,
    weights: tl.tensor,
    y: tl.tensor,
    out: tl.tensor,
    STRIDE: tl.constexpr,
    WIDTH: tl.constexpr,
    TOP_K: tl.constexpr,
) -> None:
    row = tl.program_id(0) * TOKENS + tl.arange(0, TOKENS)[:, None]
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    live, total = row < tl.load(rows + ROWS), tl.zeros((TOKENS, COLUMNS), tl.float32)
    for choice in range(TOP_K):
        place = tl.load(places + row * TOP_K + choice, live, 0)
        values = tl.load(y + place * STRIDE + column, live & (column < WIDTH), 0.0)
        total += values * tl.load(weights + row * TOP_K + choice, live, 0.0)
    tl.store(out + row * WIDTH + column, total, live & (column < WIDTH))
