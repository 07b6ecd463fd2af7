"""Paged attention, in the same two kernels for prompts, single tokens and encoders.

Positions are dealt to lanes in stretches: stretch s belongs to lane s % LANE_COUNT. A program takes
one lane for one block of queries, and `merge` adds up the lanes in order. That depends on absolute
positions alone, and lets many programs share one head.
"""

import triton
import triton.language as tl

from tokenmill.devices.cuda.kernels.pages import rotated
from tokenmill.devices.cuda.kernels.records import (
    BLOCK_FIRST,
    BLOCK_ROWS,
    BLOCKS,
    ENTRY,
    LANES,
    POSITION,
    ROWS,
    at,
    narrowed,
    product,
)

BLOCK, STRETCH, MERGED = tl.constexpr(16), tl.constexpr(256), tl.constexpr(16)
_LOG2_E = tl.constexpr(1.4426950408889634)
_NOTHING = tl.constexpr(-1e30)
"""The peak of no scores. It is finite, so that it can be taken from itself."""


@triton.jit
def attend(
    rows: tl.tensor,
    entries: tl.tensor,
    tables: tl.tensor,
    q: tl.tensor,
    angles: tl.tensor,
    cache: tl.tensor,
    scales: tl.tensor,
    latents: tl.tensor,
    latent_scales: tl.tensor,
    bias: tl.tensor,
    mixture: tl.tensor,
    chosen: tl.tensor,
    partials: tl.tensor,
    statistics: tl.tensor,
    Q_STRIDE: tl.constexpr,
    TABLE: tl.constexpr,
    KEY_COUNT: tl.constexpr,
    PAGE: tl.constexpr,
    PAGE_STRIDE: tl.constexpr,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    TILE: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    VALUE_TILE: tl.constexpr,
    PAIRS: tl.constexpr,
    SCALE: tl.constexpr,
    WINDOW: tl.constexpr,
    REACH: tl.constexpr,
    PROFILES: tl.constexpr,
    MIXTURE_STRIDE: tl.constexpr,
    CHOSEN_STRIDE: tl.constexpr,
    CHOSEN_TOKENS: tl.constexpr,
    LANE_COUNT: tl.constexpr,
    TOGETHER: tl.constexpr,
    KEYS: tl.constexpr,
    DTYPE: tl.constexpr,
) -> None:
    """The grid is (blocks, so many heads of a group `TOGETHER`, lanes).

    `KEY_COUNT` is the field with the number of an entry's keys, or None if attention is causal.
    With `latents`, which all heads share, a block is a single row.
    `chosen` is None, or says for each row whether it sees each run of `CHOSEN_TOKENS` positions.
    """
    block, lane = tl.program_id(0), tl.program_id(2)
    tokens: tl.constexpr = BLOCK if latents is None else 1
    if (block < tl.load(rows + (BLOCKS if latents is None else ROWS))) & (
        lane < tl.load(rows + LANES)
    ):
        group: tl.constexpr = HEADS // KV_HEADS
        parts: tl.constexpr = (group + TOGETHER - 1) // TOGETHER
        if latents is None:
            first = tl.load(at(rows, block, BLOCK_FIRST))
            count = tl.load(at(rows, block, BLOCK_ROWS))
        else:
            first, count = block, 1
        entry, start = tl.load(at(rows, first, ENTRY)), tl.load(at(rows, first, POSITION))
        table, kv_head = tables + tl.load(at(entries, entry, TABLE)), tl.program_id(1) // parts
        low = tl.maximum(start - WINDOW + 1, 0) if WINDOW > 0 else start * 0
        high = start + count if KEY_COUNT is None else tl.load(at(entries, entry, KEY_COUNT))

        index, element = tl.arange(0, tokens * TOGETHER)[:, None], tl.arange(0, TILE)[None, :]
        member = tl.program_id(1) % parts * TOGETHER + index % TOGETHER
        row, head = (first + index // TOGETHER).to(tl.int64), kv_head * group + member
        live, own = (row < first + count) & (member < group), start + index // TOGETHER
        heads = q + row * Q_STRIDE + head * (SIZE if latents is None else SIZE + VALUE_SIZE)
        column = tl.arange(0, VALUE_TILE)[None, :]
        if latents is not None:
            absorbed = tl.load(heads + SIZE + column, live & (column < VALUE_SIZE), 0.0)
            latent_queries = narrowed(absorbed, DTYPE)
        queries = narrowed(
            rotated(heads, angles, row, element, live & (element < SIZE), PAIRS), DTYPE
        )

        peak = tl.full((tokens * TOGETHER, 1), _NOTHING, tl.float32)
        mass = tl.zeros((tokens * TOGETHER, 1), tl.float32)
        total = tl.zeros((tokens * TOGETHER, VALUE_TILE), tl.float32)
        steps: tl.constexpr = STRETCH // KEYS
        first_step = _steps_before(low // KEYS, lane, steps, LANE_COUNT)
        for step in range(first_step, _steps_before(tl.cdiv(high, KEYS), lane, steps, LANE_COUNT)):
            position = (step // steps * LANE_COUNT + lane) * STRETCH + step * KEYS % STRETCH.value
            position += tl.arange(0, KEYS)
            # What lies outside is never read, since a stale page may hold NaN.
            stored = (position >= low) & (position < high)
            page = tl.load(table + position // PAGE, stored, 0).to(tl.int64)[:, None]
            slot = (kv_head * PAGE + position % PAGE)[:, None]
            keys = _cached(cache, scales, page, slot, element, stored, PAGE_STRIDE, SIZE, DTYPE)
            scores = tl.zeros((tokens * TOGETHER, KEYS), tl.float32)
            if latents is not None:
                values = _cached(
                    latents,
                    latent_scales,
                    page,
                    slot,
                    column,
                    stored,
                    PAGE_STRIDE,
                    VALUE_SIZE,
                    DTYPE,
                )
                scores = product(latent_queries, tl.trans(values), scores)
            scores = product(queries, tl.trans(keys), scores) * (SCALE * _LOG2_E)

            seen, distance = live & stored[None, :], position[None, :] - own
            if KEY_COUNT is None:
                seen &= distance <= 0
            if WINDOW > 0:
                seen &= distance > -WINDOW
            if chosen is not None:
                flags = chosen + row * CHOSEN_STRIDE + position[None, :] // CHOSEN_TOKENS
                seen &= tl.load(flags, seen, 0) > 0
            if bias is not None:
                bucket = tl.minimum(tl.maximum(distance, -REACH), REACH) + REACH
                if mixture is None:
                    scores += tl.load(bias + head * (2 * REACH + 1) + bucket, seen, 0.0) * _LOG2_E
                else:  # The table has a row for each profile, and is 0 beyond its reach.
                    weights = mixture + row * MIXTURE_STRIDE + head * PROFILES
                    near = seen & (bucket > 0)
                    for profile in range(PROFILES):
                        added = tl.load(bias + profile * (2 * REACH + 1) + bucket, near, 0.0)
                        scores += added * (tl.load(weights + profile, live, 0.0) * _LOG2_E)
            scores = tl.where(seen, scores, _NOTHING)
            higher = tl.maximum(peak, tl.max(scores, 1, keep_dims=True))
            odds, fade = tl.where(seen, tl.exp2(scores - higher), 0.0), tl.exp2(peak - higher)
            peak, mass = higher, mass * fade + tl.sum(odds, 1, keep_dims=True)
            if latents is None:
                slot += KV_HEADS * PAGE
                values = _cached(
                    cache, scales, page, slot, element, stored, PAGE_STRIDE, SIZE, DTYPE
                )
            total = product(odds.to(DTYPE), values, total * fade)

        place = (row * HEADS + head) * LANE_COUNT + lane
        tl.store(statistics + 2 * place, peak, live)
        tl.store(statistics + 2 * place + 1, mass, live)
        found = live & (peak > _NOTHING) & (column < VALUE_SIZE)
        tl.store(partials + place * VALUE_SIZE + column, total, found)


@triton.jit
def merge(
    rows: tl.tensor,
    partials: tl.tensor,
    statistics: tl.tensor,
    sinks: tl.tensor,
    out: tl.tensor,
    SINKS_STRIDE: tl.constexpr,
    HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    TILE: tl.constexpr,
    LANE_COUNT: tl.constexpr,
) -> None:
    """A program takes `MERGED` heads, of one row or several."""
    first, count = tl.program_id(0) * MERGED, tl.load(rows + ROWS) * HEADS
    if first < count:
        index = (first + tl.arange(0, MERGED)).to(tl.int64)[:, None]
        element, live, lanes = tl.arange(0, TILE)[None, :], index < count, tl.load(rows + LANES)
        peak, mass = tl.full((MERGED, 1), _NOTHING, tl.float32), tl.zeros((MERGED, 1), tl.float32)
        if sinks is not None:
            sink = tl.load(sinks + index // HEADS * SINKS_STRIDE + index % HEADS, live, 0.0)
            peak, mass = sink * _LOG2_E, mass + 1
        total = tl.zeros((MERGED, TILE), tl.float32)
        for lane in range(lanes):
            place = index * LANE_COUNT + lane
            own = tl.load(statistics + 2 * place, live, _NOTHING)
            used, higher = own > _NOTHING, tl.maximum(peak, own)
            fade, weight = tl.exp2(peak - higher), tl.exp2(own - higher)
            part = tl.load(partials + place * SIZE + element, used & (element < SIZE), 0.0)
            peak, total = higher, total * fade + part * weight
            mass = mass * fade + tl.load(statistics + 2 * place + 1, used, 0.0) * weight
        y = narrowed(total / tl.where(live, mass, 1.0), out.dtype.element_ty)
        tl.store(out + index * SIZE + element, y, live & (element < SIZE))


@triton.jit
def _steps_before(
    step: tl.tensor, lane: tl.tensor, STEPS: tl.constexpr, LANE_COUNT: tl.constexpr
) -> tl.tensor:
    """How many of the steps before this one are a lane's, which has `STEPS` in each round."""
    begun = step % (STEPS * LANE_COUNT) - lane * STEPS
    return step // (STEPS * LANE_COUNT) * STEPS + tl.minimum(tl.maximum(begun, 0), STEPS)


@triton.jit
def _cached(
    cache: tl.tensor,
    scales: tl.tensor,
    page: tl.tensor,
    slot: tl.tensor,
    element: tl.tensor,
    stored: tl.tensor,
    PAGE_STRIDE: tl.constexpr,
    SIZE: tl.constexpr,
    DTYPE: tl.constexpr,
) -> tl.tensor:
    x = tl.load(
        cache + page * PAGE_STRIDE + slot * SIZE + element, stored[:, None] & (element < SIZE), 0
    )
    if scales is not None:
        scale = tl.load(scales + page * (PAGE_STRIDE // 4) + slot, stored[:, None], 0.0)
        x = narrowed(x.to(tl.float32) * scale, DTYPE)
    return x
