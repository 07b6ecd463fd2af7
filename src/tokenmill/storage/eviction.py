"""Limits the cache folder's size, by removing abandoned, stale and long unused entries.

An entry's modification time is the time of its last use. The prompt cache enforces its own size
limit, and downloaded models stay until the user clears them.
"""

import hashlib
import logging
import math
import os
import shutil
import time
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from tokenmill.errors import ModelError
from tokenmill.storage import cache, writing

log = logging.getLogger(__name__)

DAY = 86400
_UNUSED_SECONDS = 30 * DAY
_STALE_SECONDS = DAY
"""How long a stale entry stays. Two versions may share the cache, or a disk may be unplugged."""
_CAPPED = ("weights", "kernels", "triton", "tiles", "checkpoints", "hashes")
_SOURCES = ".sources"
_LAST_EVICTION = ".tokenmill-evicted"


class _Entry(NamedTuple):
    last_used: float
    size: int
    path: Path


def evict_if_due() -> None:
    """Called at each model load. It scans the whole cache at most once a day."""
    _cap()  # Raises on every load if TOKENMILL_CACHE_SIZE is invalid.
    remove_partial_weights()
    with suppress(OSError):
        if 0 <= time.time() - (cache.cache_root() / _LAST_EVICTION).stat().st_mtime < DAY:
            return
    evict()


def remove_partial_weights() -> None:
    """Remove what killed processes had packed."""
    writing.remove_abandoned(_partial_files("weights"))


def make_room(size: int) -> float:
    """Make room for packed weights of `size` bytes, and return how many bytes there is room for.

    If the disk would be too full even without the other models' weights, those are left alone.
    """
    idle = [path for path in cache.entries("weights") if not writing.is_held(path)]
    if (most := _free_bytes() + sum(cache.sizes(idle))) < size:
        return most
    evict(incoming=size)
    return _free_bytes()


def evict(incoming: int = 0) -> None:
    """Remove expired entries, then the oldest packed weights until `incoming` more bytes fit."""
    with suppress(OSError):
        (cache.cache_root() / _LAST_EVICTION).touch()
    for kind in cache.KINDS:
        writing.remove_abandoned(_partial_files(kind))
    _remove_expired("prompts")
    kept = {kind: _remove_expired(kind) for kind in _CAPPED}
    excess = sum(entry.size for found in kept.values() for entry in found) + incoming - _cap()
    excess = max(excess, incoming - _free_bytes())
    # Only packed weights are large enough to make room. The other kinds expire with age.
    for entry in sorted(kept["weights"]):
        if excess > 0 and _remove(entry):
            excess -= entry.size


def record_sources(path: Path, sources: Sequence[Path]) -> None:
    """Record the files that an entry is made from. It is stale once one of them changes or goes."""
    note = _note_of(path)
    with suppress(OSError):
        content = _describe([source.absolute() for source in sources])
        if sources and not (note.exists() and note.read_bytes() == content):
            note.parent.mkdir(parents=True, exist_ok=True)
            writing.replace(note, [content], durable=False)


def packed_by_source() -> dict[str, list[Path]]:
    """The packed weights in the cache, by the real path of the first file that they are made of."""
    found: dict[str, list[Path]] = {}
    for path in cache.entries("weights"):
        with suppress(OSError, IndexError):  # It has no note, or is a note itself.
            source = os.fsdecode(_note_of(path).read_bytes().split(b"\0")[1])
            found.setdefault(os.path.realpath(source), []).append(path)
    return found


def remove_with_note(path: Path) -> None:
    cache.remove(path)
    _note_of(path).unlink(missing_ok=True)


def _cap() -> float:
    """The cache's size limit in bytes: TOKENMILL_CACHE_SIZE, or a quarter of the disk."""
    if given := os.environ.get("TOKENMILL_CACHE_SIZE", "").strip():
        with suppress(ValueError):
            if float(given) >= 0:
                return float(given) * 2**30
        raise ModelError(f"TOKENMILL_CACHE_SIZE must be a number of GiB, not {given!r:.40}")
    with suppress(OSError):
        return shutil.disk_usage(cache.cache_folder("weights")).total / 4
    return math.inf


def _free_bytes() -> float:
    """On the disk of the packed weights, whose folder may not exist yet."""
    folder = cache.cache_folder("weights").absolute()
    for place in (folder, *folder.parents):
        with suppress(OSError):
            usage = shutil.disk_usage(place)
            return usage.free if usage.total else math.inf  # Some network disks report no size.
    return math.inf


def _partial_files(kind: str) -> Iterable[Path]:
    paths = cache.cache_folder(kind).glob("*.partial")
    return (path for path in paths if cache.is_ours(kind, path.name))


def _remove_expired(kind: str) -> list[_Entry]:
    """Remove the expired entries of one kind, and return those that remain."""
    found = []
    for path in cache.entries(kind):
        with suppress(OSError):  # Another process may have removed it.
            if path.suffix == _SOURCES and not path.with_suffix("").exists():
                path.unlink()
            elif path.suffix not in (_SOURCES, ".partial"):
                found.append(_Entry(path.stat().st_mtime, sum(cache.sizes([path])), path))
    if not found:
        return []
    current = max(found).path.suffix  # the version that was used last

    def expired(entry: _Entry) -> bool:
        unused = time.time() - entry.last_used
        if unused > _UNUSED_SECONDS:
            return True
        outdated = kind in cache.VERSIONED and entry.path.suffix != current
        return unused > _STALE_SECONDS and (outdated or _sources_changed(entry.path))

    return [entry for entry in found if not (expired(entry) and _remove(entry))]


def _remove(entry: _Entry) -> bool:
    """Remove an entry. Return False if a running model uses it, or the removal fails."""
    if writing.is_held(entry.path):
        return False
    with suppress(OSError):
        remove_with_note(entry.path)
        log.debug("Evicted %s from the cache.", entry.path)
        return True
    return False


def _note_of(path: Path) -> Path:
    return path.with_name(path.name + _SOURCES)


def _describe(sources: Sequence[Path]) -> bytes:
    """A hash of the files' sizes and modification times, then their paths, separated by NULs."""
    stamps = [(status.st_size, status.st_mtime_ns) for status in map(os.stat, sources)]
    digest = hashlib.sha256(repr(stamps).encode()).hexdigest().encode()
    return b"\0".join([digest, *map(os.fsencode, sources)])


def _sources_changed(path: Path) -> bool:
    try:
        noted = _note_of(path).read_bytes()
    except OSError:
        return False
    with suppress(OSError):
        return _describe([Path(os.fsdecode(name)) for name in noted.split(b"\0")[1:]]) != noted
    return True
