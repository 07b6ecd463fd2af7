"""Long work in short slices, between which the engine can run steps for other requests.

A picture takes a tower, and some decoders, seconds to minutes, and cannot be read in chunks, since
each of its rows attends to all the others. So its graph runs node by node, and a large node in
parts. The kernels and their tasks are the same, and so are the bits.
"""

from collections.abc import Generator
from typing import TypeAlias, TypeVar

from tokenmill.graph import ops
from tokenmill.graph.graph import Node, Routed, RowSet
from tokenmill.runtime.step import Step

Result = TypeVar("Result")
Slices: TypeAlias = Generator[bool, None, Result]
"""Yields True after each slice of work, and False while it waits for another thread."""

SLICE_PRODUCTS = 1 << 29
"""The multiply-adds in a slice, for each thread: about a hundredth of a second on a CPU."""
_ELEMENT_PRODUCTS = 32
"""An element-wise op waits for memory, so each element counts as this many multiply-adds."""
_COPIED_FLOATS = 1 << 21


def products(node: Node, step: Step) -> int:
    """About how many multiply-adds a node takes in this step."""
    x = (node.outputs or node.inputs)[0]
    match node.op:
        case ops.MatMul():
            each = sum(matrix.shape[-2] * matrix.shape[-1] for matrix in node.matrices)
        case ops.AttendAll():
            each = 2 * x.width * _count(node.inputs[1].rows, step)
        case ops.Attend():
            each = 2 * x.width * step.position_limit
        case _:
            each = x.width * _ELEMENT_PRODUCTS
    return each * _count(x.rows, step)


def row_ranges(count: int, width: int) -> list[slice]:
    """Cuts so many rows into ranges that are short enough to copy in one slice."""
    size = max(_COPIED_FLOATS // width, 1)
    return [slice(first, min(first + size, count)) for first in range(0, count, size)]


def _count(rows: RowSet, step: Step) -> int:
    return step.count(rows.parent) * rows.top_k if isinstance(rows, Routed) else step.count(rows)
