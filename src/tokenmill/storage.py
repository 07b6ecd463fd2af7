"""Where rebuildable files live on disk, and how they are written so that none is half there."""

import hashlib
import logging
import os
import zlib
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path

log = logging.getLogger(__name__)


def cache_root() -> Path:
    if moved := os.environ.get("TOKENMILL_CACHE"):
        return Path(moved).expanduser()
    import platformdirs

    return platformdirs.user_cache_path("tokenmill")


def cache_path(kind: str, *key: object) -> Path:
    """The file for `key`, which must name everything that the content depends on.

    That includes a format version: a file of another version then has another name.
    """
    return cache_root() / kind / hashlib.sha256(repr(key).encode()).hexdigest()[:32]


def write_whole(path: Path, chunks: Iterable[bytes | memoryview]) -> bool:
    """Write all of a cache file or none of it. A full or read-only disk only costs speed."""
    partial = path.with_suffix(f".{os.urandom(4).hex()}.partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with partial.open("wb") as file:
            file.writelines(chunks)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        log.warning("Cannot write to %s (%s): the next start is slower.", path.parent, error)
        return False
    finally:
        with suppress(OSError):
            partial.unlink()
    return True


def remembered(path: Path, build: Callable[[], bytes]) -> bytes:
    """What `build` returns, from the disk if it was built before and is undamaged."""
    with suppress(OSError):
        stored = path.read_bytes()
        if stored[:4] == _checksum(stored[4:]):
            return stored[4:]
    content = build()
    write_whole(path, [_checksum(content), content])
    return content


def _checksum(content: bytes) -> bytes:
    return zlib.crc32(content, 1).to_bytes(4, "little")
