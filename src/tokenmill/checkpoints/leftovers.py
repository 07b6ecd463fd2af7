"""What a killed download or removal leaves in a repository's folder in the hub's cache."""

import re
import time
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from tokenmill import storage
from tokenmill.checkpoints import hub

if TYPE_CHECKING:
    from huggingface_hub import CachedRepoInfo

BLOB = re.compile(r"[0-9a-f]{40,64}")
UNFINISHED_REF = re.compile(r".+\.[0-9a-f]{8}\.tmp")
_UNFINISHED_BLOB = re.compile(r"[0-9a-f]{40,64}\.[0-9a-f]{8}\.incomplete")
"""The hub's client gives each attempt a name of its own, so none of these is ever resumed."""
_IDLE_SECONDS = 60
"""On a network disk, a lock may not show a writer that runs on another machine."""
_IDLE_SECONDS_WITHOUT_LOCKS = 3600


def unused_blobs(repo: "CachedRepoInfo") -> tuple[Path, ...]:
    """Unfinished files, and whole ones that no snapshot links to, unless a download has them."""
    linked = {file.blob_path for revision in repo.revisions for file in revision.files}
    return tuple(
        path
        for path in repo.repo_path.glob("blobs/*")
        if path not in linked
        and (BLOB.fullmatch(path.name) or _UNFINISHED_BLOB.fullmatch(path.name))
        and not _is_being_downloaded(path)
    )


def remove_abandoned() -> None:
    """Remove the unfinished files of every repository, if their writers are surely gone."""
    for cache in hub.caches():
        for path in cache.glob("models--*/blobs/*.incomplete"):
            if _UNFINISHED_BLOB.fullmatch(path.name) and not _is_being_downloaded(path):
                _remove_if_idle(path)
        for path in cache.glob("models--*/refs/**/*.tmp"):
            if UNFINISHED_REF.fullmatch(path.name):  # An empty one hides its repository from scans.
                _remove_if_idle(path)


def _is_being_downloaded(blob: Path) -> bool:
    """The hub's client holds a lock for each blob, until a snapshot links to it."""
    repo, etag = blob.parents[1], blob.name.partition(".")[0]
    lock = repo.parent / ".locks" / repo.name / f"{etag}.lock"
    held = lock.exists() and storage.is_held(lock)
    return _idle_seconds(blob) < _IDLE_SECONDS_WITHOUT_LOCKS if held is None else held


def _remove_if_idle(path: Path) -> None:
    if _idle_seconds(path) > _IDLE_SECONDS:
        with suppress(OSError):
            path.unlink()


def _idle_seconds(path: Path) -> float:
    with suppress(OSError):  # Its download may just have ended.
        return time.time() - path.stat().st_mtime
    return 0
