"""Layers with a recurrent state. A program takes a part of one entry's state, token by token."""

import triton
import triton.language as tl

from tokenmill.devices.cuda.kernels.records import ENTRIES, FIRST, SAVE, STATE, TOKENS, at

CHANNELS, VALUES = tl.constexpr(256), tl.constexpr(32)


@triton.jit
def convolve(
    rows: tl.tensor,
    x: tl.tensor,
    weights: tl.tensor,
    states: tl.tensor,
    out: tl.tensor,
    X_STRIDE: tl.constexpr,
    SLOT_STRIDE: tl.constexpr,
    WIDTH: tl.constexpr,
    TAPS: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """`weights` and a state are [tap][channel], oldest first."""
    entry = tl.program_id(0)
    if entry < tl.load(rows + ENTRIES):
        tap = tl.arange(0, TILE)[:, None]
        channel = tl.program_id(1) * CHANNELS + tl.arange(0, CHANNELS)[None, :]
        inside, place = channel < WIDTH, tap * WIDTH + channel
        filters = tl.load(weights + place, inside & (tap < TAPS), 0.0)
        kept = inside & (tap < TAPS - 1)
        state = _state(rows, entry, states + place, kept, SLOT_STRIDE)
        first = tl.load(at(rows, entry, FIRST))
        for row in range(first, first + tl.load(at(rows, entry, TOKENS))):
            newest = tl.load(x + row * X_STRIDE + channel, inside, 0.0).to(tl.float32)
            window = tl.where(tap == TAPS - 1, newest, state)
            tl.store(
                out + row * WIDTH + channel, tl.sum(window * filters, 0, keep_dims=True), inside
            )
            for later in tl.static_range(1, TAPS):
                moved = tl.sum(tl.where(tap == later, window, 0.0), 0, keep_dims=True)
                state = tl.where(tap == later - 1, moved, state)
            _save(rows, row, states + place, state, kept, SLOT_STRIDE)


@triton.jit
def delta_rule(
    rows: tl.tensor,
    inputs: tl.tuple,
    states: tl.tensor,
    out: tl.tensor,
    STRIDES: tl.constexpr,
    SLOT_STRIDE: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    HEADS: tl.constexpr,
    KEY_SIZE: tl.constexpr,
    SIZE: tl.constexpr,
    TILED: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """The grid is (entries, value heads, parts of a head's values)."""
    entry, head = tl.program_id(0), tl.program_id(1)
    if entry < tl.load(rows + ENTRIES):
        q, k, v, decay, beta = inputs
        key = tl.arange(0, TILE)[:, None]
        value = tl.program_id(2) * VALUES + tl.arange(0, VALUES)[None, :]
        keys = (head % KEY_HEADS if TILED else head // (HEADS // KEY_HEADS)) * KEY_SIZE + key
        values, place = head * SIZE + value, (head * KEY_SIZE + key) * SIZE + value
        inside = (key < KEY_SIZE) & (value < SIZE)
        state = _state(rows, entry, states + place, inside, SLOT_STRIDE)
        first = tl.load(at(rows, entry, FIRST))
        for row in range(first, first + tl.load(at(rows, entry, TOKENS))):
            state *= tl.load(decay + row * STRIDES[3] + head)
            written = tl.load(k + row * STRIDES[1] + keys, key < KEY_SIZE, 0.0)
            change = tl.load(v + row * STRIDES[2] + values, value < SIZE, 0.0)
            change -= tl.sum(written * state, 0, keep_dims=True)
            state += written * (change * tl.load(beta + row * STRIDES[4] + head))
            read = tl.load(q + row * STRIDES[0] + keys, key < KEY_SIZE, 0.0)
            y = tl.sum(read * state, 0, keep_dims=True)
            tl.store(out + row * (HEADS * SIZE) + values, y, value < SIZE)
            _save(rows, row, states + place, state, inside, SLOT_STRIDE)


@triton.jit
def selective_scan(
    rows: tl.tensor,
    inputs: tl.tuple,
    states: tl.tensor,
    out: tl.tensor,
    STRIDES: tl.constexpr,
    SLOT_STRIDE: tl.constexpr,
    HEADS: tl.constexpr,
    GROUPS: tl.constexpr,
    SIZE: tl.constexpr,
    STATE_SIZE: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """The grid is (entries, heads, parts of a head's columns)."""
    entry, head = tl.program_id(0), tl.program_id(1)
    if entry < tl.load(rows + ENTRIES):
        x, b, c, step, decay = inputs
        n = tl.arange(0, TILE)[:, None]
        column = tl.program_id(2) * VALUES + tl.arange(0, VALUES)[None, :]
        shared, own = head // (HEADS // GROUPS) * STATE_SIZE + n, head * SIZE + column
        place, inside = (head * STATE_SIZE + n) * SIZE + column, (n < STATE_SIZE) & (column < SIZE)
        state = _state(rows, entry, states + place, inside, SLOT_STRIDE)
        first = tl.load(at(rows, entry, FIRST))
        for row in range(first, first + tl.load(at(rows, entry, TOKENS))):
            written = tl.load(x + row * STRIDES[0] + own, column < SIZE, 0.0)
            written *= tl.load(step + row * STRIDES[3] + head)
            state *= tl.load(decay + row * STRIDES[4] + head)
            state += tl.load(b + row * STRIDES[1] + shared, n < STATE_SIZE, 0.0) * written
            read = tl.load(c + row * STRIDES[2] + shared, n < STATE_SIZE, 0.0)
            y = tl.sum(read * state, 0, keep_dims=True)
            tl.store(out + row * (HEADS * SIZE) + own, y, column < SIZE)
            _save(rows, row, states + place, state, inside, SLOT_STRIDE)


@triton.jit
def _state(
    rows: tl.tensor, entry: tl.tensor, states: tl.tensor, mask: tl.tensor, STRIDE: tl.constexpr
) -> tl.tensor:
    slot = tl.load(at(rows, entry, STATE)).to(tl.int64)
    state = tl.where(slot >= 0, tl.load(states + tl.maximum(slot, 0) * STRIDE, mask, 0.0), 0.0)
    tl.debug_barrier()  # every thread has its part, before any saves to the same slot
    return state


@triton.jit
def _save(
    rows: tl.tensor,
    row: tl.tensor,
    states: tl.tensor,
    state: tl.tensor,
    mask: tl.tensor,
    STRIDE: tl.constexpr,
) -> None:
    slot = tl.load(at(rows, row, SAVE)).to(tl.int64)
    if slot >= 0:
        tl.store(states + slot * STRIDE, state, mask)
