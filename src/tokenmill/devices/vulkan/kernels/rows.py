"""How a kernel finds its rows, and the kernels that only rearrange them.

A `Routed` row set has consecutive rows for each token: its experts, best first, or its heads.
"""

from typing import NamedTuple

from tokenmill.devices.vulkan.ir import Array, Value, exit_if, maximum, select, workgroup

COLUMNS = 128
"""What a workgroup of `element` covers."""


class RowCount(NamedTuple):
    tokens: Array
    times: int = 1

    def get(self) -> Value:
        return self.tokens[0] * self.times


def element(count: RowCount, width: int) -> tuple[Value, Value]:
    """Starts a kernel with a thread for each row and column. The grid is (rows, `COLUMNS`)."""
    thread, row, part, _ = workgroup(COLUMNS)
    column = part * COLUMNS + thread
    exit_if((row >= count.get()) | (column >= width))
    return row, column


def copy_heads(
    count: RowCount, whole: Array, heads: Array, width: int, step: int, joins: bool
) -> None:
    """Between a row for each head, and a row for each token in which heads are `step` apart."""
    row, column = element(count, width)
    place = row // count.times, row % count.times * step + column
    if joins:
        whole[place] = heads[row, column]
    else:
        heads[row, column] = whole[place]


def unfold(count: RowCount, windows: Array, x: Array, out: Array, width: int) -> None:
    row, column = element(count, width * windows.stride)
    source = windows[row, column // width]
    out[row, column] = select(source < 0, 0.0, x[maximum(source, 0), column % width])
