"""Activations times packed weights, which become 16-bit floats only in registers.

The weights are the first operand of each product, so that every tile of tokens takes the same
instruction. The columns are summed in segments that the matrix's shape fixes, and the segments in
order: by one program if there are many tokens, and else by one each, to keep the card busy.
"""

import triton
import triton.language as tl

from tokenmill.devices.cuda.kernels.records import (
    BLOCK_EXPERT,
    BLOCK_FIRST,
    BLOCK_ROWS,
    BLOCKS,
    ROWS,
    at,
    product,
)
from tokenmill.devices.cuda.kernels.unpack import CHUNK, ROW_SCALES, weights


@triton.jit
def embed(
    rows: tl.tensor,
    packed: tl.tuple,
    out: tl.tensor,
    INPUTS: tl.constexpr,
    CODING: tl.constexpr,
    FIELD: tl.constexpr,
    TOKENS: tl.constexpr,
) -> None:
    """The row of a table that a field of each row names. A program takes one chunk."""
    row, chunk = tl.program_id(0) * TOKENS + tl.arange(0, TOKENS), tl.program_id(1)
    live = row < tl.load(rows + ROWS)
    index = tl.load(at(rows, row, FIELD), live, 0).to(tl.int64)
    values = weights(packed, index, chunk, INPUTS, CODING, tl.float32)
    if packed[ROW_SCALES] is not None:
        values *= tl.load(packed[ROW_SCALES] + index)[:, None]
    column = chunk * CHUNK + tl.arange(0, CHUNK)[None, :]
    tl.store(
        out + row.to(tl.int64)[:, None] * INPUTS + column, values, live[:, None] & (column < INPUTS)
    )


@triton.jit
def matmul(
    rows: tl.tensor,
    x: tl.tensor,
    packed: tl.tuple,
    bias: tl.tensor,
    residual: tl.tensor,
    out: tl.tensor,
    partials: tl.tensor,
    X_STRIDE: tl.constexpr,
    RESIDUAL_STRIDE: tl.constexpr,
    WIDTH: tl.constexpr,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    CODING: tl.constexpr,
    SEGMENTS: tl.constexpr,
    HAS_EXPERTS: tl.constexpr,
    TOKENS: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """The grid is (tokens, outputs, segments). With `partials`, `finish` must follow.

    `OUTPUTS` are whole strips, of which the first `WIDTH` are real.
    """
    block = tl.program_id(0)
    output = tl.program_id(1) * TILE + tl.arange(0, TILE)
    if HAS_EXPERTS:
        exists = block < tl.load(rows + BLOCKS)
        first = tl.load(at(rows, block, BLOCK_FIRST), exists, 0)
        end = first + tl.load(at(rows, block, BLOCK_ROWS), exists, 0)
        stacked = tl.load(at(rows, block, BLOCK_EXPERT), exists, 0).to(tl.int64) * OUTPUTS + output
    else:
        first, end, stacked = block * TOKENS, tl.load(rows + ROWS), output.to(tl.int64)
    if first < end:
        row = (first + tl.arange(0, TOKENS)).to(tl.int64)
        inputs, live = x + row[:, None] * X_STRIDE, (row < end)[:, None]
        if partials is None and SEGMENTS > 1:
            total = tl.zeros((TILE, TOKENS), tl.float32)
            for segment in range(SEGMENTS):
                total += _segment(inputs, live, packed, stacked, segment, INPUTS, CODING, SEGMENTS)
        else:
            own = tl.program_id(2)
            total = _segment(inputs, live, packed, stacked, own, INPUTS, CODING, SEGMENTS)
        if partials is None:
            _store(
                total,
                row,
                end,
                output,
                stacked,
                bias,
                residual,
                out,
                RESIDUAL_STRIDE,
                WIDTH,
                OUTPUTS,
            )
        else:
            place = (row[None, :] * SEGMENTS + tl.program_id(2)) * OUTPUTS + output[:, None]
            tl.store(partials + place, total, row[None, :] < end)


@triton.jit
def finish(
    rows: tl.tensor,
    bias: tl.tensor,
    residual: tl.tensor,
    out: tl.tensor,
    partials: tl.tensor,
    RESIDUAL_STRIDE: tl.constexpr,
    WIDTH: tl.constexpr,
    OUTPUTS: tl.constexpr,
    SEGMENTS: tl.constexpr,
    TOKENS: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    row, end = tl.program_id(0) * TOKENS + tl.arange(0, TOKENS), tl.load(rows + ROWS)
    output = tl.program_id(1) * TILE + tl.arange(0, TILE)
    total = tl.zeros((TILE, TOKENS), tl.float32)
    for segment in tl.static_range(SEGMENTS):
        place = (row[None, :] * SEGMENTS + segment) * OUTPUTS + output[:, None]
        total += tl.load(partials + place, row[None, :] < end, 0.0)
    _store(total, row, end, output, output, bias, residual, out, RESIDUAL_STRIDE, WIDTH, OUTPUTS)


@triton.jit
def _segment(
    inputs: tl.tensor,
    live: tl.tensor,
    packed: tl.tuple,
    output: tl.tensor,
    segment: tl.tensor,
    INPUTS: tl.constexpr,
    CODING: tl.constexpr,
    SEGMENTS: tl.constexpr,
) -> tl.tensor:
    chunks: tl.constexpr = (INPUTS + CHUNK - 1) // CHUNK
    total = tl.zeros((output.shape[0], inputs.shape[0]), tl.float32)
    for chunk in range(segment * chunks // SEGMENTS, (segment + 1) * chunks // SEGMENTS):
        column = chunk * CHUNK + tl.arange(0, CHUNK)[None, :]
        x = tl.load(
            inputs + column, live if chunks * CHUNK == INPUTS else live & (column < INPUTS), 0.0
        )
        w = weights(packed, output, chunk, INPUTS, CODING, x.dtype)
        total = product(w, tl.trans(x), total)
    if packed[ROW_SCALES] is not None:
        total *= tl.load(packed[ROW_SCALES] + output)[:, None]
    return total


@triton.jit
def _store(
    total: tl.tensor,
    row: tl.tensor,
    end: tl.tensor,
    output: tl.tensor,
    stacked: tl.tensor,
    bias: tl.tensor,
    residual: tl.tensor,
    out: tl.tensor,
    RESIDUAL_STRIDE: tl.constexpr,
    WIDTH: tl.constexpr,
    OUTPUTS: tl.constexpr,
) -> None:
    live = (row[None, :] < end) & (output[:, None] < WIDTH)
    if bias is not None:
        total += tl.load(bias + stacked)[:, None]
    if residual is not None:
        total += tl.load(residual + row[None, :] * RESIDUAL_STRIDE + output[:, None], live, 0.0)
    tl.store(out + row[None, :] * OUTPUTS + output[:, None], total, live)
