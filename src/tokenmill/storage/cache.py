"""The cache folder: where files that can be rebuilt live, and how they are named and checked."""

import hashlib
import logging
import os
import re
import shutil
import zlib
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import cache
from itertools import chain
from pathlib import Path

from tokenmill.storage.writing import replace

log = logging.getLogger(__name__)

KINDS = {
    "chats": "the last chat in the terminal",
    "prompts": "what was computed of long prompts",
    "weights": "packed weights",
    "kernels": "compiled code",
    "triton": "compiled code for GPUs",
    "tiles": "the fastest tiles of each GPU",
    "devices": "the verdicts of `tokenmill devices`",
    "checkpoints": "settings and tokenizer tables",
    "hashes": "hashes of model files",
    "listings": "lists of a repository's files",
    "hub": "downloaded models",
}
"""The cache's subfolders, each with a description for users."""
VERSIONED = ("weights", "kernels")
"""The kinds whose names end in the version of the code that made them."""

_OUR_NAMES = re.compile(r"[0-9a-f]{32}(\..+)?")
_OTHERS_NAMES = {"hub": re.compile(r"models--.+|\.locks"), "triton": re.compile(r"[\w-]{43,64}")}


def cache_root() -> Path:
    if moved := os.environ.get("TOKENMILL_CACHE"):
        return Path(moved).expanduser()
    import platformdirs

    return platformdirs.user_cache_path("tokenmill")


def cache_folder(kind: str) -> Path:
    assert kind in KINDS, f"add {kind} to storage.KINDS, so that users can see and clear it"
    return cache_root() / kind


def is_ours(kind: str, name: str) -> bool:
    """Whether tokenmill made this entry of a cache subfolder, and so may remove it.

    TOKENMILL_CACHE may name a folder where the user has their own `checkpoints` or `prompts`.
    """
    return bool(_OTHERS_NAMES.get(kind, _OUR_NAMES).fullmatch(name))


def cache_path(kind: str, version: object, *key: object) -> Path:
    """The path of a cache entry. `version` and `key` must cover all that its content depends on."""
    suffix = f".{_digest(version)[:8]}" if kind in VERSIONED else ""
    return cache_folder(kind) / f"{_digest((version, *key))}{suffix}"


def entries(kind: str) -> list[Path]:
    """Our entries in a subfolder. Remove these and not the folder, which may be a link or mount."""
    return [path for path in cache_folder(kind).glob("*") if is_ours(kind, path.name)]


def sizes(paths: list[Path]) -> list[int]:
    """The size of each file among `paths`, including the files inside folders."""
    found = []
    for path in chain(paths, *(entry.rglob("*") for entry in paths if _is_folder(entry))):
        with suppress(OSError):  # A running model may have removed it.
            if not path.is_symlink() and path.is_file():
                found.append(path.stat().st_size)
    return found


def remove(path: Path) -> None:
    if _is_folder(path):
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def mark_used(path: Path) -> None:
    """Delay an entry's eviction, by updating its modification time."""
    with suppress(OSError):
        os.utime(path)


def write_whole(path: Path, chunks: Iterable[bytes | memoryview]) -> bool:
    """Write a cache file atomically. On a full or read-only disk, warn and return False."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        replace(path, chunks)
    except OSError as error:
        _warn_once(cache_root(), error.strerror)
        return False
    return True


def read_or_build(path: Path, build: Callable[[], bytes]) -> bytes:
    """Return the cached content if its checksum matches. Otherwise call `build` and cache that."""
    if (content := read(path)) is None:
        content = build()
        write_whole(path, [_entry_checksum(path, content), content])
    return content


def read(path: Path) -> bytes | None:
    """The content that `read_or_build` has cached, or None if it is missing or damaged."""
    with suppress(OSError):
        stored = path.read_bytes()
        if stored[:4] == _entry_checksum(path, stored[4:]):
            mark_used(path)
            return stored[4:]
    return None


def _entry_checksum(path: Path, content: bytes) -> bytes:
    """It covers the name too, so that a renamed entry is rejected."""
    return checksum(path.name.encode() + content)


def checksum(content: bytes | memoryview) -> bytes:
    return zlib.crc32(content, 1).to_bytes(4, "little")


def _digest(key: object) -> str:
    return hashlib.sha256(repr(key).encode()).hexdigest()[:32]


def _is_folder(path: Path) -> bool:
    return path.is_dir() and not path.is_symlink()


@cache
def _warn_once(root: Path, reason: str) -> None:
    log.warning(
        "Cannot write to %s (%s), so the next start is slower. TOKENMILL_CACHE moves it.",
        root,
        reason,
    )
