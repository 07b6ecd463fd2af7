"""Copies between a token's whole row and the rows of its heads, which are sorted by head."""

import triton
import triton.language as tl

from tokenmill.devices.cuda.kernels.experts import BLOCK
from tokenmill.devices.cuda.kernels.records import (
    BLOCK_EXPERT,
    BLOCK_FIRST,
    BLOCK_ROWS,
    BLOCKS,
    ROWS,
    at,
)

COLUMNS = tl.constexpr(64)


@triton.jit
def copy(
    rows: tl.tensor,
    head_rows: tl.tensor,
    whole: tl.tensor,
    apart: tl.tensor,
    WHOLE_STRIDE: tl.constexpr,
    HEAD_STRIDE: tl.constexpr,
    APART_STRIDE: tl.constexpr,
    HEADS: tl.constexpr,
    WIDTH: tl.constexpr,
    JOINS: tl.constexpr,
) -> None:
    """The grid is (blocks of tokens, heads, columns). To split rows is also to list the heads'
    rows and blocks for a matmul, as `experts.sort` does for experts."""
    first, head, count = tl.program_id(0) * BLOCK, tl.program_id(1), tl.load(rows + ROWS)
    token = (first + tl.arange(0, BLOCK)).to(tl.int64)[:, None]
    column = tl.program_id(2) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    live = (token < count) & (column < WIDTH)
    in_token = whole + token * WHOLE_STRIDE + head * HEAD_STRIDE + column
    in_head = apart + (head * count + token) * APART_STRIDE + column
    if JOINS:
        tl.store(in_token, tl.load(in_head, live), live)
    else:
        tl.store(in_head, tl.load(in_token, live), live)
        blocks = tl.cdiv(count, BLOCK)
        block, exists = head * blocks + tl.program_id(0), first < count
        tl.store(head_rows + ROWS, HEADS * count)
        tl.store(head_rows + BLOCKS, HEADS * blocks)
        tl.store(at(head_rows, block, BLOCK_FIRST), head * count + first, exists)
        tl.store(at(head_rows, block, BLOCK_ROWS), tl.minimum(count - first, BLOCK), exists)
        tl.store(at(head_rows, block, BLOCK_EXPERT), head, exists)
