"""A model's packed matrices: one block of memory, packed once and then mapped from the disk."""

import math
import mmap
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import suppress
from itertools import product
from weakref import WeakValueDictionary

import numpy as np

from tokenmill import storage
from tokenmill.backends.cpu import memory, numa, panels
from tokenmill.backends.cpu.formats import FORMATS
from tokenmill.backends.cpu.lora import AdapterWeights
from tokenmill.backends.ops import Matrices
from tokenmill.backends.options import Options
from tokenmill.backends.tensor import Bytes, Tensor

_PIECE = 2**20
"""Weights that are packed at a time, which bounds the memory that loading needs."""
_shared: WeakValueDictionary[Hashable, Bytes] = WeakValueDictionary()
"""The blocks in use, so that the replicas of a network have one between them."""


class Weights:
    def __init__(self, network: Matrices, options: Options, strip: int) -> None:
        self._options, self._strip = options, strip
        self._offsets: dict[tuple[Tensor, ...], int] = {}
        self._size = 0
        self.formats = options.formats(network, FORMATS)
        self.adapters = AdapterWeights(network, self.formats, strip)
        self.bytes = sum(map(self.size_of, self.formats)) + self.adapters.bytes

    def size_of(self, matrix: Tensor) -> int:
        *stack, rows, columns = matrix.shape
        row_bytes = panels.row_bytes(self.formats[matrix], columns)
        return math.prod(stack) * panels.round_up(rows, self._strip) * row_bytes

    def place(self, matrices: Sequence[Tensor]) -> Callable[[], int]:
        """Lay matrices of one format end to end, expert by expert. `load` fixes the address."""
        key = tuple(matrices)
        if key not in self._offsets:
            self._offsets[key] = self._size
            self._size += panels.round_up(sum(map(self.size_of, key)), 64)
        return lambda: self._address + self._offsets[key]

    def load(self) -> None:
        seats = numa.seats(self._options)
        formats = tuple(self.formats.values())
        key = (*self._offsets, formats, self._strip, *seats)
        if (block := _shared.get(key)) is None:
            block = self._packed()
            if seats:
                block = numa.placed(
                    block, numa.readers([*self._offsets.values()], len(block), seats)
                )
            _shared[key] = block
        self.block, self._address = block, int(block.ctypes.data)

    def _packed(self) -> Bytes:
        fingerprint = self._options.fingerprint
        mapped = self._from_disk(fingerprint()) if fingerprint else None
        if mapped is None:
            mapped, done = memory.allocate(self._size, huge=True), 0
            for piece in self._pack():
                mapped[done : done + len(piece)] = piece
                done += len(piece)
        return mapped

    def _from_disk(self, fingerprint: str) -> Bytes | None:
        layout = [[(m.name, m.shape, self.formats[m]) for m in key] for key in self._offsets]
        key = panels.VERSION, fingerprint, self._strip, layout
        path = storage.cache_path("weights", *key)

        def mapped() -> Bytes | None:
            with suppress(OSError), path.open("rb") as file:
                if path.stat().st_size == self._size:
                    mapping = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
                    memory.prefer_huge_pages(mapping)
                    return np.frombuffer(mapping, np.uint8)
            return None

        if (found := mapped()) is None:
            storage.write_whole(path, (piece.data for piece in self._pack()))
        return mapped() if found is None else found

    def _pack(self) -> Iterator[Bytes]:
        done = 0
        for key in self._offsets:
            matrices = [m.converted(self.formats[m]) for m in key]
            for expert, matrix in product(range(math.prod(key[0].shape[:-2])), matrices):
                rows, columns = matrix.shape[-2:]
                step = panels.round_up(max(_PIECE // columns, 1), self._strip)
                for start in range(expert * rows, end := (expert + 1) * rows, step):
                    stored = matrix.read(start, min(start + step, end))
                    piece = panels.pack(stored, matrix.format, columns, self._strip)
                    done += len(piece)
                    yield piece
                if self._options.progress:
                    self._options.progress(panels.round_up(done, 64), self._size)
            yield np.zeros(-done % 64, np.uint8)
            done = panels.round_up(done, 64)
