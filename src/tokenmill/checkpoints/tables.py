"""N-gram tables, which take tens of GB. They stay in their files, and are never read whole."""

import hashlib
import mmap
import os
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from functools import cache, cached_property, partial
from weakref import finalize

import numpy as np

from tokenmill import storage
from tokenmill.checkpoints.files import Stamp, TensorInfo, reading
from tokenmill.errors import ModelError
from tokenmill.graph.tensor import Bytes, Integers, Tensor

_TABLE = re.compile(r"\.ngram_embedding\.(shard_\d+\.)?weight$")
_PIECE = 2**20


def find_tables(infos: Mapping[str, TensorInfo]) -> dict[str, TensorInfo]:
    return {name: info for name, info in infos.items() if _TABLE.search(name)}


def mapped_tables(
    tensors: Mapping[str, Tensor], tables: Mapping[str, TensorInfo], stamps: Mapping[str, Stamp]
) -> dict[str, Tensor]:
    """The tables among `tensors`, each able to fetch scattered rows from its mapped file."""
    file_at = cache(_MappedFile)
    return {
        name: replace(tensors[name], fetch=partial(file_at(stamps[info.file]).fetch, info))
        for name, info in tables.items()
    }


class _MappedFile:
    """It is mapped at its first use, and may be renamed or deleted after that."""

    def __init__(self, stamp: Stamp) -> None:
        self._stamp = stamp

    @cached_property
    def _opened(self) -> tuple[int, mmap.mmap]:
        with reading(self._stamp.path):
            descriptor = os.open(self._stamp.path, os.O_RDONLY)
            finalize(self, os.close, descriptor)
            mapping = mmap.mmap(descriptor, 0, access=mmap.ACCESS_READ)
        if hasattr(mmap, "MADV_RANDOM"):  # Otherwise each row would bring its neighbours along.
            mapping.madvise(mmap.MADV_RANDOM)
        return descriptor, mapping

    def fetch(self, info: TensorInfo, rows: Integers) -> Callable[[], Bytes]:
        descriptor, mapping = self._opened
        status, stamp = os.fstat(descriptor), self._stamp
        if (status.st_size, status.st_mtime_ns) != (stamp.size, stamp.modified_ns):
            raise ModelError(f"{stamp.path} changed while the model was running: load it again")
        if hasattr(mmap, "MADV_WILLNEED"):
            for start in (info.offset + rows * info.row_bytes).tolist():
                before = start % mmap.PAGESIZE
                mapping.madvise(mmap.MADV_WILLNEED, start - before, before + info.row_bytes)
        table = np.frombuffer(mapping, np.uint8, info.end - info.offset, info.offset)
        return lambda: table.reshape(-1, info.row_bytes)[rows]


def hash_around(stamp: Stamp, tables: Iterable[TensorInfo]) -> bytes:
    """Identifies a file by all its bytes but these tables'. Its path, size, time and sampled blocks
    stand in for those, so a file with another table never gets this one's cached prompts."""
    gaps = sorted((table.offset, table.end) for table in tables)

    def compute() -> bytes:
        digest = hashlib.sha256(repr(stamp._replace(changed_ns=0)).encode())
        with reading(stamp.path), open(stamp.path, "rb") as file:
            for start, end in [*gaps, (stamp.size, stamp.size)]:
                while piece := file.read(min(start - file.tell(), _PIECE)):
                    digest.update(piece)
                file.seek(end)
        stamp.check()
        return digest.digest()

    return storage.read_or_build(storage.cache_path("hashes", "sha256", stamp, gaps), compute)
