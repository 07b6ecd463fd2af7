"""A model's packed matrices: one block of memory, packed once and then mapped from the disk."""

import logging
import math
import mmap
import os
from collections.abc import Hashable, Iterator, Sequence
from contextlib import suppress
from itertools import product
from pathlib import Path
from weakref import WeakValueDictionary

import numpy as np

from tokenmill import storage
from tokenmill.devices.cpu import memory, numa, panels
from tokenmill.devices.cpu.checksum import DIGEST_BYTES, Checksum
from tokenmill.devices.cpu.isa import Isa
from tokenmill.devices.cpu.kernels.prepare import InputFormat
from tokenmill.devices.cpu.lora import AdapterWeights
from tokenmill.graph import mixing
from tokenmill.graph.graph import Node
from tokenmill.graph.ops import MatMul
from tokenmill.graph.tensor import Bytes, Tensor
from tokenmill.runtime.device import Shard
from tokenmill.runtime.options import RunnerOptions

log = logging.getLogger(__name__)

_PIECE = 2**20
"""Weights that are packed at a time, which bounds the memory that loading needs."""
_shared: WeakValueDictionary[Hashable, Bytes] = WeakValueDictionary()
"""The blocks in use, so that the replicas of a network have one between them."""


class PackedWeights:
    def __init__(self, shard: Shard, options: RunnerOptions, isa: Isa) -> None:
        self._options, self._isa, self._strip = options, isa, isa.strip
        self.is_encoder = shard.is_encoder
        self.formats = options.formats(shard)
        self.adapters = AdapterWeights(self.formats, shard.adapters, isa)
        self.bytes = sum(map(self.size_of, self.formats)) + self.adapters.bytes
        self._mixed = {
            matrix: mixing.mixed_weight(matrix)
            for matrix, format in self.formats.items()
            if shard.is_encoder and mixing.mixes(matrix, format)
        }
        """What an encoder's matmul uses in place of a matrix that is quantized on loading."""
        self.formats |= {mixed: self.formats[matrix] for matrix, mixed in self._mixed.items()}
        self._offsets: dict[tuple[Tensor, ...], int] = {}
        """Where each group of matrices starts. A group lies end to end, expert by expert."""
        self._size = 0

    def size_of(self, matrix: Tensor) -> int:
        *stack, rows, columns = matrix.shape
        row_bytes = panels.row_bytes(self.formats[matrix], columns)
        return math.prod(stack) * panels.round_up(rows, self._strip) * row_bytes

    def input_format(self, matrix: Tensor) -> InputFormat:
        """How a matmul with it takes its activations. The number of rows is left at 0."""
        return InputFormat.of(self.formats[matrix], self._isa, 0, matrix in self._mixed)

    def load(self, nodes: Sequence[Node]) -> None:
        for node in nodes:
            key = self._for_matmul(node.matrices) if isinstance(node.op, MatMul) else node.matrices
            if key and key not in self._offsets:
                self._offsets[key] = self._size
                self._size += panels.round_up(sum(map(self.size_of, key)), 64)
        cores = numa.thread_cores(self._options)
        groups = tuple(node.matrices for node in nodes if node.matrices)
        identity = groups, tuple(self.formats.values()), self._strip, *cores
        if (block := _shared.get(identity)) is None:
            block = self._packed()
            if cores:
                readers = numa.readers([*self._offsets.values()], len(block), cores)
                block = numa.placed(block, readers)
            _shared[identity] = block
        self.block = block

    def table(self, table: Tensor) -> Bytes:
        return self.block[self._offsets[(table,)] :]

    def matrix(self, matrices: tuple[Tensor, ...]) -> Bytes:
        """The weights of one matmul."""
        return self.block[self._offsets[self._for_matmul(matrices)] :]

    def _for_matmul(self, matrices: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        return tuple(self._mixed.get(matrix, matrix) for matrix in matrices)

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
        """The cache's copy, which is written first if it is missing or damaged."""
        layout = [[(m.name, m.shape, self.formats[m]) for m in key] for key in self._offsets]
        path = storage.cache_path("weights", panels.VERSION, fingerprint, self._strip, layout)
        if (block := self._map(path)) is None:
            storage.evict(incoming=self._size)
            storage.write_whole(path, self._file_content(path))
            block = self._map(path)
        if block is not None:
            storage.mark_used(path)
            storage.record_sources(path, self._options.sources)
        return block

    def _file_content(self, path: Path) -> Iterator[bytes | memoryview]:
        """The block, and then its checksum."""
        checksum = Checksum(path.name, self._options)
        for piece in self._pack():
            checksum.update(piece)
            yield piece.data
        yield checksum.digest()

    def _map(self, path: Path) -> Bytes | None:
        """None unless the file is there and sound."""
        with suppress(OSError):
            with path.open("rb") as file:
                if os.fstat(file.fileno()).st_size == self._size + DIGEST_BYTES:
                    storage.hold(file)
                    mapping = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
                    memory.prefer_huge_pages(mapping)
                    block = np.frombuffer(mapping, np.uint8, self._size)
                    checksum = Checksum(path.name, self._options)
                    checksum.update(block)
                    if checksum.digest() == mapping[self._size :]:
                        return block
                    del block, mapping  # Windows cannot remove a file that is mapped.
            log.warning("The packed weights in %s are damaged, and are packed again.", path)
            path.unlink()
        return None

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
