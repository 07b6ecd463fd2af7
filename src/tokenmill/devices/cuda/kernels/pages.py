"""RoPE, and putting keys and values in their pages.

A page holds [keys, values][head][position][element], and for 8 bits a scale for each head.
Latents lie apart from their keys, which are shorter.
"""

import triton
import triton.language as tl

from tokenmill.devices.cuda.kernels.records import AXES, ENTRY, POSITION, ROWS, at, narrowed

TOKENS = tl.constexpr(16)


@triton.jit
def turn(
    rows: tl.tensor,
    frequencies: tl.tensor,
    axes: tl.tensor,
    angles: tl.tensor,
    GAIN: tl.constexpr,
    PAIRS: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """`Rotary.table` for each row. It runs once in a step, so it can afford 64 bits."""
    row, pair = (
        tl.program_id(0) * TOKENS + tl.arange(0, TOKENS)[:, None],
        tl.arange(0, TILE)[None, :],
    )
    live = (row < tl.load(rows + ROWS)) & (pair < PAIRS)
    position = tl.load(at(rows, row, AXES) + tl.load(axes + pair, pair < PAIRS, 0), live, 0)
    angle = (position.to(tl.float32) * tl.load(frequencies + pair, pair < PAIRS, 0.0)).to(
        tl.float64
    )
    tl.store(angles + row * (2 * PAIRS) + pair, tl.cos(angle).to(tl.float32) * GAIN, live)
    tl.store(angles + row * (2 * PAIRS) + PAIRS + pair, tl.sin(angle).to(tl.float32) * GAIN, live)


@triton.jit
def rotated(
    heads: tl.tensor,
    angles: tl.tensor,
    row: tl.tensor,
    element: tl.tensor,
    live: tl.tensor,
    PAIRS: tl.constexpr,
) -> tl.tensor:
    """The heads that start at a column of addresses."""
    x = tl.load(heads + element, live, 0.0).to(tl.float32)
    if PAIRS > 0:
        turns, cosines = live & (element < 2 * PAIRS), angles + row * (2 * PAIRS) + element % PAIRS
        other = tl.load(heads + (element + PAIRS) % (2 * PAIRS), turns, 0.0).to(tl.float32)
        other = tl.where(element < PAIRS, -other, other)
        x = x * tl.load(cosines, turns, 1.0) + other * tl.load(cosines + PAIRS, turns, 0.0)
    return x


@triton.jit
def store(
    rows: tl.tensor,
    entries: tl.tensor,
    tables: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    angles: tl.tensor,
    cache: tl.tensor,
    scales: tl.tensor,
    latents: tl.tensor,
    latent_scales: tl.tensor,
    K_STRIDE: tl.constexpr,
    V_STRIDE: tl.constexpr,
    TABLE: tl.constexpr,
    PAGE: tl.constexpr,
    PAGE_STRIDE: tl.constexpr,
    KV_HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    TILE: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    VALUE_TILE: tl.constexpr,
    PAIRS: tl.constexpr,
) -> None:
    row = (tl.program_id(0) * TOKENS + tl.arange(0, TOKENS)).to(tl.int64)[:, None]
    head, element, live = tl.program_id(1), tl.arange(0, TILE)[None, :], row < tl.load(rows + ROWS)
    position = tl.load(at(rows, row, POSITION), live, 0)
    table = tl.load(at(entries, tl.load(at(rows, row, ENTRY), live, 0), TABLE), live, 0)
    page = tl.load(tables + table + position // PAGE, live, 0).to(tl.int64)
    slot = head * PAGE + position % PAGE
    x = rotated(
        k + row * K_STRIDE + head * SIZE, angles, row, element, live & (element < SIZE), PAIRS
    )
    _put(x, cache, scales, page, slot, element, live, PAGE_STRIDE, SIZE)
    element = tl.arange(0, VALUE_TILE)[None, :]
    y = tl.load(v + row * V_STRIDE + head * SIZE + element, live & (element < VALUE_SIZE), 0.0)
    if latents is None:
        _put(y, cache, scales, page, slot + KV_HEADS * PAGE, element, live, PAGE_STRIDE, SIZE)
    else:
        _put(y, latents, latent_scales, page, slot, element, live, PAGE_STRIDE, VALUE_SIZE)


@triton.jit
def _put(
    x: tl.tensor,
    cache: tl.tensor,
    scales: tl.tensor,
    page: tl.tensor,
    slot: tl.tensor,
    element: tl.tensor,
    live: tl.tensor,
    PAGE_STRIDE: tl.constexpr,
    SIZE: tl.constexpr,
) -> None:
    if scales is not None:
        peak = tl.maximum(tl.max(tl.abs(x), 1, keep_dims=True), 1e-30)
        tl.store(scales + page * (PAGE_STRIDE // 4) + slot, peak / 127, live)
        x = tl.floor(x * (127 / peak) + 0.5)
    target = cache + page * PAGE_STRIDE + slot * SIZE + element
    tl.store(target, narrowed(x, cache.dtype.element_ty), live & (element < SIZE))
