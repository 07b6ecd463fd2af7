"""Where rebuildable files live on disk, and how files are written so that none is half there."""

import glob
import hashlib
import logging
import os
import re
import time
import zlib
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import cache, partial
from pathlib import Path

log = logging.getLogger(__name__)

KINDS = {
    "prompts": "what was computed of long prompts",
    "weights": "packed weights",
    "kernels": "compiled code",
    "triton": "compiled code for GPUs",
    "checkpoints": "settings and tokenizer tables",
    "hashes": "hashes of model files",
    "listings": "lists of a repository's files",
    "hub": "downloaded models",
}
"""The folders of the cache."""

_OUR_NAMES = re.compile(r"[0-9a-f]{32}(\..+)?")
_OTHERS_NAMES = {"hub": re.compile(r"models--.+|\.locks"), "triton": re.compile(r"[\w-]{43,64}")}
_ABANDONED = 600  # seconds without a write, after which a partial file's writer must be dead


def cache_root() -> Path:
    if moved := os.environ.get("TOKENMILL_CACHE"):
        return Path(moved).expanduser()
    import platformdirs

    return platformdirs.user_cache_path("tokenmill")


def cache_folder(kind: str) -> Path:
    assert kind in KINDS, f"add {kind} to storage.KINDS, so that users can see and clear it"
    return cache_root() / kind


def is_ours(kind: str, name: str) -> bool:
    """Whether an entry of a kind's folder may be removed.

    The root may be a folder in which its user has `checkpoints` or `prompts` of their own.
    """
    return bool(_OTHERS_NAMES.get(kind, _OUR_NAMES).fullmatch(name))


def cache_path(kind: str, *key: object) -> Path:
    """The file for `key`, which must name everything that the content depends on.

    That includes a format version: a file of another version then has another name.
    """
    return cache_folder(kind) / hashlib.sha256(repr(key).encode()).hexdigest()[:32]


def replace(
    path: Path, chunks: Iterable[bytes | memoryview], *, private: bool = False, durable: bool = True
) -> int:
    """Put a whole new file at `path` and return its size, or leave the old one and raise.

    Only its owner can read a `private` file. One that is not `durable` may be damaged by a loss
    of power, and its folder is not searched for what killed writers left.
    """
    if durable:
        _sweep(path)
    unfinished = path.with_name(f"{path.name}.{os.urandom(4).hex()}.partial")
    try:
        with open(unfinished, "xb", opener=partial(os.open, mode=0o600 if private else 0o666)) as f:
            f.writelines(chunks)
            size = f.tell()
            if durable:
                f.flush()
                os.fsync(f.fileno())
        unfinished.replace(path)
    except BaseException:
        with suppress(OSError):
            unfinished.unlink()
        raise
    return size


def write_whole(path: Path, chunks: Iterable[bytes | memoryview]) -> bool:
    """Write all of a cache file or none of it. A full or read-only disk only costs speed."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        replace(path, chunks)
    except OSError as error:
        _warn_once(cache_root(), error.strerror)
        return False
    return True


def remembered(path: Path, build: Callable[[], bytes]) -> bytes:
    """What `build` returns, from the disk if it was built before and is undamaged."""
    with suppress(OSError):
        stored = path.read_bytes()
        if stored[:4] == checksum(stored[4:]):
            return stored[4:]
    content = build()
    write_whole(path, [checksum(content), content])
    return content


def checksum(content: bytes | memoryview) -> bytes:
    return zlib.crc32(content, 1).to_bytes(4, "little")


@cache
def _warn_once(root: Path, reason: str) -> None:
    log.warning(
        "Cannot write to %s (%s), so the next start is slower. TOKENMILL_CACHE moves it.",
        root,
        reason,
    )


def _sweep(path: Path) -> None:
    for left in path.parent.glob(f"{glob.escape(path.name)}.{'[0-9a-f]' * 8}.partial"):
        with suppress(OSError):
            if left.stat().st_mtime < time.time() - _ABANDONED:
                left.unlink()
