"""Pieces of a cache as bytes in a file. One that is damaged or out of place is refused.

A record is a header and the piece's data. The header has a tag, which its reader must know
beforehand, and a checksum of all else in the record.
"""

import hashlib
import os
import struct
import zlib
from collections.abc import Iterator
from typing import BinaryIO

from tokenmill.engine.cache import Piece
from tokenmill.version import __version__

VERSION = 1
_FIELDS = struct.Struct("<16s16sQQ")  # tag, kind, end, size
_CHECKSUM = struct.Struct("<I")


def digest(*parts: bytes) -> bytes:
    return hashlib.blake2b(b"".join(parts), digest_size=16).digest()


def root(layout: str) -> bytes:
    """Names all that the bytes of a cache depend on, but for its prefix."""
    return digest(repr((VERSION, __version__, layout)).encode())


def pack(piece: Piece, tag: bytes) -> Iterator[bytes | memoryview]:
    data = memoryview(piece.data).cast("B")
    fields = _FIELDS.pack(tag, piece.kind.encode(), piece.end, len(data))
    yield fields + _CHECKSUM.pack(zlib.crc32(data, zlib.crc32(fields)))
    yield data


def unpack(file: BinaryIO, tag: bytes) -> Piece | None:
    """The next record's piece. None at the end of the file, and for a bad record."""
    fields, checksum = file.read(_FIELDS.size), file.read(_CHECKSUM.size)
    if len(checksum) < _CHECKSUM.size:
        return None
    found, kind, end, size = _FIELDS.unpack(fields)
    if found != tag or size > os.fstat(file.fileno()).st_size:
        return None
    data = file.read(size)
    if len(data) < size or checksum != _CHECKSUM.pack(zlib.crc32(data, zlib.crc32(fields))):
        return None
    return Piece(kind.rstrip(b"\0").decode(errors="replace"), end, data)


def size_of(piece: Piece) -> int:
    return _FIELDS.size + _CHECKSUM.size + memoryview(piece.data).nbytes
