"""Cuts a model's packed weights into pieces, each of which is packed and checksummed alone."""

import math
from bisect import bisect_right
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tokenmill.devices.cpu import panels
from tokenmill.graph.tensor import Bytes, Tensor

WEIGHTS = 2**20
"""About as many are in a piece, which bounds the memory that packing needs."""


class _PieceGroup(NamedTuple):
    """The matrices of one matmul or table. They lie end to end, expert by expert."""

    numbers: NDArray[np.int64]
    """Of its pieces, with a row for each expert. Other matrices have one row."""
    parts: list[tuple[Tensor, int, int]]
    """What each piece of an expert holds: a matrix, and a range of its rows."""


class Pieces:
    def __init__(self, groups: Mapping[int, Sequence[Tensor]], size: int, strip: int) -> None:
        """`groups` are by their offset in a block of `size` bytes, in the formats that they run."""
        self.size, self._strip = size, strip
        self._groups: dict[int, _PieceGroup] = {}
        spans, count = [np.empty((0, 2), np.int64)], 0
        for offset, matrices in groups.items():
            parts = [part for matrix in matrices for part in self._parts(matrix)]
            experts = math.prod(matrices[0].shape[:-2])
            sizes = np.tile([self._packed_bytes(*part) for part in parts], experts)
            spans.append(np.stack([offset + sizes.cumsum() - sizes, sizes], 1))
            numbers = np.arange(count, count := count + len(sizes)).reshape(experts, -1)
            self._groups[offset] = _PieceGroup(numbers, parts)
        self._offsets = list(groups)
        self.spans = np.concatenate(spans)
        """Each piece's offset and size."""

    def numbers(self, offset: int) -> NDArray[np.int64]:
        """The pieces of the group at `offset`, with a row for each expert."""
        return self._groups[offset].numbers

    def pack(self, number: int) -> Bytes:
        """Reads a piece's rows from the checkpoint."""
        group = self._groups[self._offsets[bisect_right(self._offsets, self.spans[number, 0]) - 1]]
        expert, part = divmod(number - int(group.numbers[0, 0]), len(group.parts))
        matrix, start, stop = group.parts[part]
        rows, columns = matrix.shape[-2:]
        stored = matrix.read(expert * rows + start, expert * rows + stop)
        return panels.pack(stored, matrix.format, columns, self._strip)

    def pack_all(self, progress: Callable[[int, int], None] | None) -> Iterator[tuple[int, Bytes]]:
        """Each piece with its offset, in order. Alignment leaves gaps between groups."""
        for number, (offset, size) in enumerate(self.spans):
            yield int(offset), self.pack(number)
            if progress:
                progress(panels.round_up(int(offset + size), 64), self.size)

    def _parts(self, matrix: Tensor) -> list[tuple[Tensor, int, int]]:
        rows, columns = matrix.shape[-2:]
        step = panels.round_up(max(WEIGHTS // columns, 1), self._strip)
        return [(matrix, start, min(start + step, rows)) for start in range(0, rows, step)]

    def _packed_bytes(self, matrix: Tensor, start: int, stop: int) -> int:
        rows = panels.round_up(stop - start, self._strip)
        return rows * panels.row_bytes(matrix.format, matrix.shape[-1])
