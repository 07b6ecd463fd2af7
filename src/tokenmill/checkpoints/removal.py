"""Removes downloaded models from the hub's caches, with their packed weights."""

import os
import re
import time
from collections.abc import Collection
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from tokenmill import storage
from tokenmill.checkpoints import downloads, hub
from tokenmill.checkpoints.downloads import Download
from tokenmill.errors import ModelError

_CLIENTS_FOLDERS = {"blobs", "refs", "snapshots", "trees", ".no_exist"}
_BLOB = re.compile(r"[0-9a-f]{40,64}")
_UNFINISHED = re.compile(r"[0-9a-f]{40,64}\.[0-9a-f]{8}\.incomplete")
"""The hub's client gives each attempt a name of its own, so none of these is ever resumed."""
_ABANDONED_SECONDS = 3600


def check_removable(models: Collection[Download]) -> list[Download]:
    """Raise if another model would go with these. Returns all the other models."""
    names = {model.name for model in models}
    others = [each for each in downloads.scan(()) if each.name not in names]
    for model in models:
        if twins := [each.name for each in others if each.path == model.path]:
            raise ModelError(
                f"{model.name} has the same files as {' and '.join(twins)}: "
                "to remove them, name all of these"
            )
    return others


def remove(models: Collection[Download]) -> int:
    """Remove their files, except those that another model uses. Returns the bytes freed."""
    others = check_removable(models)
    packed = {path for each in models for path in each.packed}
    packed -= {path for each in others for path in each.packed}
    files = {file.file_path for each in models for file in each.files}
    files -= {file.file_path for each in others for file in each.files}
    freed = sum(storage.sizes([*packed]))
    remove_abandoned()
    try:
        for path in packed:
            storage.remove_with_note(path)
        freed += _remove_files(files)
        _remove_emptied({folder for path in files for folder in path.parents})
    except OSError as error:
        raise ModelError(f"cannot remove {error.filename}: {error.strerror}") from None
    return freed


def remove_abandoned() -> None:
    """Remove what killed downloads have left."""
    for cache in hub.caches():
        for path in cache.glob("models--*/blobs/*.incomplete"):
            with suppress(OSError):
                idle = time.time() - path.stat().st_mtime
                if _UNFINISHED.fullmatch(path.name) and idle > _ABANDONED_SECONDS:
                    path.unlink()


def _remove_files(paths: Collection[Path]) -> int:
    freed = 0
    for cache in downloads.scan_caches():
        files = (file for repo in cache.repos for each in repo.revisions for file in each.files)
        plan = cache.delete_files(*(file for file in files if file.file_path in paths))
        plan.execute()
        freed += plan.expected_freed_size
    return freed


def _remove_emptied(folders: Collection[Path]) -> None:
    """Remove those of these folders that are empty snapshots, and a repository with its last."""
    for cache in downloads.scan_caches():
        for repo in cache.repos:
            touched = (each for each in repo.revisions if each.snapshot_path in folders)
            commits = [each.commit_hash for each in touched if _is_empty(each.snapshot_path)]
            if commits and _holds_only_downloads(repo.repo_path):
                # Alone, since a fork has the same commits.
                replace(cache, repos=frozenset([repo])).delete_revisions(*commits).execute()


def _is_empty(folder: Path) -> bool:
    return all(path.is_dir() and not path.is_symlink() for path in folder.rglob("*"))


def _holds_only_downloads(repo: Path) -> bool:
    """False if it has a file of the user's, or a download that may be in progress."""
    blobs = (path.name for path in repo.glob("blobs/*"))
    return set(os.listdir(repo)) <= _CLIENTS_FOLDERS and all(map(_BLOB.fullmatch, blobs))
