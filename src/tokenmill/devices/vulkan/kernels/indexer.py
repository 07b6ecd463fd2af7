"""Sparse attention's indexer: caches a key for each block, scores them, and picks the best.

A workgroup takes one row. `runtime/index_page.py` describes the cache.
"""

from collections.abc import Callable

from tokenmill.devices.vulkan import ir
from tokenmill.devices.vulkan.ir import Array, Shared, Value, Variable, loop, select, spread
from tokenmill.devices.vulkan.kernels.pages import Pages, rotated
from tokenmill.devices.vulkan.kernels.rows import RowCount
from tokenmill.runtime.batch import PAGE_TOKENS
from tokenmill.runtime.index_page import IndexPage


def _slot(pages: Pages, index: IndexPage, token: Value, angles: bool = False) -> Array:
    """The key or the angles in a token's slot."""
    first, size = (index.angles_at, index.turned) if angles else (0, index.size)
    slot = pages.of(token).after(token % PAGE_TOKENS // index.stride * (4 * size) + first)
    return Array(slot.address, size)


def _start(count: RowCount, pages: Pages) -> tuple[Value, Value, Value]:
    _, row, _, _ = ir.workgroup(64)
    ir.exit_if(row >= count.get())
    start, place = pages.places.load((row, 0), 2)
    return row, start, place


def store_angles(count: RowCount, pages: Pages, index: IndexPage, angles: Array) -> None:
    row, start, place = _start(count, pages)
    ir.exit_if(place % index.stride > 0)
    for i in spread(index.turned):
        _slot(pages, index, start + place, angles=True)[i] = angles[row, i]


def store_keys(count: RowCount, pages: Pages, index: IndexPage, k: Array) -> None:
    row, start, place = _start(count, pages)
    ir.exit_if(place % index.stride < index.stride - 1)
    angles = _slot(pages, index, start + ir.maximum(place + 1 - index.block, 0), angles=True)
    for i in spread(index.size):
        _slot(pages, index, start + place)[i] = rotated(lambda j: k[row, j], i, angles, 0)


def choose_blocks(
    count: RowCount, pages: Pages, index: IndexPage, q: Array, angles: Array, chosen: Array
) -> None:
    """Writes 1 for each block that the row sees, its own unfinished one included, and else 0.

    Meanwhile `chosen` holds the scores' bits, which have the scores' order as none is negative.
    Each thread reads back only what it wrote itself.
    """
    row, start, place = _start(count, pages)
    blocks, size = (place + 1) // index.block, index.size
    scored, queries = select(blocks > index.budget, blocks, 0), Shared(index.heads, size, "float")
    for i in spread(index.heads * size):
        head = q.after(4 * (row * q.stride + i // size * size))
        queries[i] = rotated(head.__getitem__, i % size, angles, row)
    ir.barrier()
    for block in spread(scored):
        key, score = _slot(pages, index, start + (block + 1) * index.block - 1), Variable(0.0)
        for number in loop(0, index.heads):
            dot = Variable(0.0)
            for i in loop(0, size):
                dot.set(ir.fma(queries[number, i], key[i], dot.get()))
            score.add(select(dot.get() > 0, dot.get(), 0.0))
        chosen[row, block] = score.get().bits_as("int")

    def highest(holds: Callable[[Value, Value, Value], Value]) -> Value:
        """The highest limit for which a condition holds of `budget` blocks, found bit by bit."""
        limit = Variable(0)
        for bit in loop(0, select(scored > 0, 31, 0)):
            trial, found = limit.get() | ir.value(1 << 30) >> bit, Variable(0)
            for block in spread(scored):
                found.add(select(holds(chosen[row, block], blocks - block, trial), 1, 0))
            limit.set(select(ir.reduce(found.get()) >= index.budget, trial, limit.get()))
        return limit.get()

    def is_chosen(score: Value, age: Value, least_age: Value) -> Value:
        """Of the blocks that tie at the lowest score, the oldest are."""
        return (score > lowest) | score.equals(lowest) & (age >= least_age)

    lowest = highest(lambda score, _, trial: score >= trial)
    least_age = highest(is_chosen)
    for block in spread(blocks + 1):
        seen = (block >= scored) | is_chosen(chosen[row, block], blocks - block, least_age)
        chosen[row, block] = select(seen, 1, 0)
