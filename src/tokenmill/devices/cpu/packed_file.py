"""The packed weights' copy in the cache folder: the block, and then a checksum for each piece."""

import logging
import mmap
import os
import zlib
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from tokenmill import storage
from tokenmill.devices.cpu import memory
from tokenmill.devices.cpu.checksum import Checksums
from tokenmill.devices.cpu.pieces import WEIGHTS, Pieces
from tokenmill.errors import ModelError
from tokenmill.graph.tensor import Bytes
from tokenmill.runtime.options import RunnerOptions

log = logging.getLogger(__name__)

VERSION = 1, WEIGHTS


class NoCopyError(Exception):
    """The file cannot be written, for the reason that the message gives."""


class PackedFile:
    """Maps the file, after writing it if it is missing or damaged.

    Only the pieces `checked_now` are verified. Pass any other to `verify` before it is used.
    """

    def __init__(
        self, path: Path, pieces: Pieces, checked_now: NDArray[np.int64], options: RunnerOptions
    ) -> None:
        self.path, self.pieces, self._checksums = path, pieces, Checksums(options)
        self._size = pieces.size + 8 * len(pieces.spans)
        if not self._map(checked_now):
            if (free := storage.make_room(self._size)) < self._size:
                raise NoCopyError(
                    f"the packed weights take {self._size / 1e6:,.1f} MB, but the disk of "
                    f"{storage.cache_root()} has room for {free / 1e6:,.1f} MB"
                )
            storage.record_sources(path, options.sources)  # Without it, `rm` would miss the file.
            storage.write_whole(path, self._content(options))
            if not self._map(checked_now):
                raise NoCopyError(f"the packed weights cannot be kept in {storage.cache_root()}")
        storage.mark_used(path)
        storage.record_sources(path, options.sources)

    def verify(self, numbers: NDArray[np.int64]) -> None:
        """Reads these pieces into memory. A damaged one is packed again, in its place."""
        if not len(damaged := self._damaged(numbers)):
            return
        log.warning("Some packed weights in %s are damaged, and are packed again.", self.path)
        with suppress(OSError), self.path.open("r+b") as file:
            for number in damaged.tolist():
                offset, piece = int(self.pieces.spans[number, 0]), self.pieces.pack(number)
                file.seek(offset)
                file.write(piece.data)
                file.seek(self.pieces.size + 8 * number)
                file.write(self._checksum(offset, piece))
        if len(self._damaged(damaged)):
            raise ModelError(
                f"the packed weights in {self.path} are damaged and cannot be repaired: "
                "delete that file, and load the model again"
            )

    def _content(self, options: RunnerOptions) -> Iterator[bytes | memoryview]:
        done, checksums = 0, bytearray()
        for offset, piece in self.pieces.pack_all(options.progress):
            yield bytes(offset - done)
            yield piece.data
            done = offset + len(piece)
            checksums += self._checksum(offset, piece)
        yield bytes(self.pieces.size - done) + checksums

    def _map(self, checked: NDArray[np.int64]) -> bool:
        """Whether the file is there, with these pieces sound. A damaged file is removed."""
        with suppress(OSError):
            with self.path.open("rb") as file:
                if os.fstat(file.fileno()).st_size == self._size:
                    storage.hold(file)
                    mapping = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
                    if len(checked) == len(self.pieces.spans):  # else they would read too much
                        memory.prefer_huge_pages(mapping)
                    self.block: Bytes = np.frombuffer(mapping, np.uint8, self.pieces.size)
                    self._stored = np.frombuffer(mapping, np.uint64, offset=self.pieces.size)
                    if not len(self._damaged(checked)):
                        return True
                    del self.block, self._stored, mapping  # Windows cannot remove a mapped file.
            log.warning("The packed weights in %s are damaged, and are packed again.", self.path)
            self.path.unlink()
        return False

    def _damaged(self, numbers: NDArray[np.int64]) -> NDArray[np.int64]:
        spans = self.pieces.spans[numbers]
        found = self._checksums.of(self.block, spans) ^ self._salts(spans[:, 0])
        damaged: NDArray[np.int64] = numbers[found != self._stored[numbers]]
        return damaged

    def _checksum(self, offset: int, piece: Bytes) -> bytes:
        found = self._checksums.of(piece, np.array([[0, len(piece)]]))
        return (found ^ self._salts(np.array([offset]))).tobytes()

    def _salts(self, offsets: NDArray[np.int64]) -> NDArray[np.uint64]:
        """With these in the checksums, no piece passes for another, nor for another file's."""
        return offsets.astype(np.uint64) ^ np.uint64(zlib.crc32(self.path.name.encode()) << 32)
