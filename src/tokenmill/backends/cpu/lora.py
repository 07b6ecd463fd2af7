"""Adapters as the kernels read them: their packed matrices, and which rows of a step use which."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from tokenmill.backends import lora
from tokenmill.backends.batch import Entry
from tokenmill.backends.cpu import memory
from tokenmill.backends.cpu.isa import Isa
from tokenmill.backends.cpu.kernels.lora import DOWN, RANKS, UP, USE
from tokenmill.backends.cpu.panels import FLOAT_BYTES, round_up
from tokenmill.backends.ops import Matrices
from tokenmill.backends.tensor import Floats, Tensor


class Packed(NamedTuple):
    """The adapters of the layers that one matmul computes."""

    downs: np.ndarray
    ups: np.ndarray
    tasks: int
    """The most that one use takes."""
    width: int
    """Floats in a row of results."""


class AdapterWeights:
    """They stay floats over weights of any format: 16 bits, or 32 where those are asked for."""

    def __init__(self, network: Matrices, exact: bool, strip: int) -> None:
        self.count, self.format = lora.count(network), "F32" if exact else "F16"
        self._strip, self._type = strip, np.float32 if exact else np.float16
        self.bytes = 0
        for _, a, b, _ in lora.updates(network):
            (rank, inputs), ranks = a.shape, round_up(a.shape[0], RANKS)
            numbers = ranks * round_up(inputs, 32) + rank * round_up(b.shape[0], strip)
            self.bytes += numbers * FLOAT_BYTES[self.format] + 4 * ranks + 3 * 64
        self._free = memory.allocate(self.bytes, huge=True) if self.count else np.empty(0, np.uint8)
        self._packed: dict[tuple[Tensor, ...], Packed] = {}

    def place(self, matrices: Sequence[Tensor], isa: Isa) -> Packed:
        key = tuple(matrices)
        if key not in self._packed:
            self._packed[key] = self._pack(key, isa.lanes)
        return self._packed[key]

    def _pack(self, matrices: Sequence[Tensor], lanes: int) -> Packed:
        edges = np.cumsum([0, *(-(-matrix.shape[0] // self._strip) for matrix in matrices)])
        downs = np.zeros((self.count, len(DOWN.fields)), np.int64)
        ups = np.zeros((edges[-1], self.count, len(UP.fields)), np.int64)
        width = 0
        for adapter in range(self.count):
            own = [
                (i, u) for i, m in enumerate(matrices) for u in m.updates if u.adapter == adapter
            ]
            if not own:
                continue
            a = _padded(np.vstack([update.a.floats() for _, update in own]), RANKS, 32)
            gains = np.zeros(len(a), np.float32)
            tiles = a.reshape(len(a) // RANKS, RANKS, -1, lanes).swapaxes(1, 2)
            weights, done = self._keep(tiles.astype(self._type)), 0
            for index, update in own:
                b, rank = _padded(update.b.floats(), self._strip, 1), update.b.shape[1]
                strips = b.reshape(-1, self._strip, rank).swapaxes(1, 2).astype(self._type)
                records = ups[edges[index] : edges[index + 1], adapter]
                records[:] = self._keep(strips), rank, 4 * (width + done)
                records[:, 0] += np.arange(len(strips)) * strips[0].nbytes
                gains[done : done + rank] = update.gain
                done += rank
            downs[adapter] = weights, self._keep(gains), len(tiles), 4 * width
            width += len(a)
        return Packed(downs, ups, int(downs[:, DOWN.fields.index("tasks")].max()), width)

    def _keep(self, values: np.ndarray) -> int:
        """The address of a copy. The rest of the block keeps all of it alive."""
        kept, self._free = self._free[: values.nbytes], self._free[round_up(values.nbytes, 64) :]
        kept[:] = values.ravel().view(np.uint8)
        return int(kept.ctypes.data)


class Uses:
    """The adapters of a list of rows: row by row for the way up, and by adapter for the way down,
    so that a thread reads each A once."""

    def __init__(self, capacity: int, adapters: int) -> None:
        self.count = np.zeros(1, np.int64)
        self.records = USE.array(capacity * adapters).reshape(-1, len(USE.fields))
        self.lists = np.zeros((capacity, 1 + adapters), np.int64)
        self._scales = self.records.view(np.float32)[:, USE.offset("scale") // 4]

    def write(self, runs: Iterable[tuple[Entry, int]]) -> None:
        """The rows are so many of the last tokens of each entry."""
        lists, row, uses = self.lists, 0, list[tuple[int, int, float]]()
        lists[:, 0] = 0
        for entry, count in runs:
            row, end = row + count, entry.start + len(entry.tokens)
            for adapter, scale, start in entry.adapters:
                for r in range(row - min(count, end - start), row):
                    lists[r, 0] = taken = lists.item(r, 0) + 1
                    lists[r, taken] = adapter
                    uses.append((adapter, r, scale))
        self.count[0] = len(uses)
        if uses:
            adapters, rows, scales = zip(*sorted(uses), strict=True)
            self.records[: len(uses), 0], self.records[: len(uses), 1] = rows, adapters
            self._scales[: len(uses)] = scales


def _padded(values: Floats, rows: int, columns: int) -> Floats:
    return np.pad(values, [(0, -len(values) % rows), (0, -values.shape[1] % columns)])
