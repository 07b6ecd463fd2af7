"""A model's matrices on a card, packed as `coding` lays them out."""

import math
from collections.abc import Hashable, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import product
from typing import Any
from weakref import WeakValueDictionary

import numpy as np
import torch

from tokenmill.devices.cuda import card
from tokenmill.devices.cuda.coding import STRIP, Coding, Slot
from tokenmill.devices.cuda.program import send
from tokenmill.graph import Matrices
from tokenmill.graph.tensor import FLOAT_FORMATS, Tensor
from tokenmill.runtime import host
from tokenmill.runtime.options import RunnerOptions

_PIECE = 2**22
"""Weights that a thread packs at a time, which bounds the host's memory."""


class _Store:
    """The packed matrices that a model's replicas on one card share."""

    def __init__(self, device: torch.device) -> None:
        self.packed: dict[tuple[Tensor, ...], tuple[torch.Tensor | None, ...]] = {}
        self.memory = card.free_bytes(device)


_stores: WeakValueDictionary[Hashable, _Store] = WeakValueDictionary()


class CardWeights:
    def __init__(self, network: Matrices, options: RunnerOptions, device: torch.device) -> None:
        self.device, self._progress, self._done = device, options.progress, 0
        self._threads = options.threads or min(host.usable_cores(), 8)
        self.formats = options.formats(network)
        self.formats |= {
            m: "F32" for m in network.exact_matrices if self.formats[m] in FLOAT_FORMATS
        }
        self.bytes = sum(map(self.size_of, self.formats))
        self._store = _stores.setdefault((device, *self.formats.items()), _Store(device))
        self.memory = self._store.memory
        """What was free on the card before the first replica came."""

    def coding(self, matrix: Tensor) -> Coding:
        return Coding(self.formats[matrix])

    def size_of(self, matrix: Tensor) -> int:
        *stack, rows, columns = matrix.shape
        parts = self.coding(matrix).parts(columns).values()
        return math.prod(stack) * padded(rows) * sum(part.row_bytes for part in parts)

    def place(self, matrices: Sequence[Tensor]) -> dict[str, Any]:
        """Lay matrices of one coding end to end, expert by expert. Returns a kernel's arguments."""
        key, coding = tuple(matrices), self.coding(matrices[0])
        if key not in self._store.packed:
            parts = self._packed(key, coding)
            if (table := coding.table()) is not None:
                parts[Slot.TABLE] = torch.from_numpy(table).to(self.device)
            self._store.packed[key] = tuple(map(parts.get, Slot))
        return {
            "packed": self._store.packed[key],
            "INPUTS": key[0].shape[-1],
            "CODING": coding.constants,
        }

    def _packed(self, matrices: Sequence[Tensor], coding: Coding) -> dict[Slot, torch.Tensor]:
        *stack, _, columns = matrices[0].shape
        strips = math.prod(stack) * sum(padded(m.shape[-2]) for m in matrices) // STRIP
        parts = {
            slot: torch.empty(strips, spans, STRIP, count, dtype=dtype, device=self.device)
            for slot, (dtype, spans, count) in coding.parts(columns).items()
        }
        step, pieces = padded(_PIECE // columns + 1), []
        for expert, matrix in product(range(math.prod(stack)), matrices):
            first, end = expert * matrix.shape[-2], (expert + 1) * matrix.shape[-2]
            pieces += [(matrix, start, min(start + step, end)) for start in range(first, end, step)]

        def pack(piece: tuple[Tensor, int, int]) -> list[np.ndarray]:
            matrix, start, stop = piece
            values = coding.pack(matrix, start, stop)
            return [
                _tiled(values[slot], part.shape[1], part.shape[3]) for slot, part in parts.items()
            ]

        done, threads = 0, self._threads
        with ThreadPoolExecutor(threads) as pool:
            for first in range(0, len(pieces), threads):
                for tiles in pool.map(pack, pieces[first : first + threads]):
                    for part, values in zip(parts.values(), tiles, strict=True):
                        send(part[done:], values)
                    done += len(tiles[0])
        self._done += sum(map(self.size_of, matrices))
        if self._progress:
            self._progress(min(self._done, self.bytes), self.bytes)
        return parts


def padded(outputs: int) -> int:
    return outputs + -outputs % STRIP


def _tiled(rows: np.ndarray, spans: int, each: int) -> np.ndarray:
    whole = np.pad(rows, [(0, -len(rows) % STRIP), (0, spans * each - rows.shape[1])])
    return np.ascontiguousarray(whole.reshape(-1, STRIP, spans, each).swapaxes(1, 2))
