"""Removes downloaded models from the hub's caches, with their packed weights."""

import os
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from tokenmill import storage
from tokenmill.checkpoints import downloads, leftovers
from tokenmill.checkpoints.downloads import Download
from tokenmill.errors import ModelError

if TYPE_CHECKING:
    from huggingface_hub import CachedFileInfo

_CLIENTS_FOLDERS = {"blobs", "refs", "snapshots", "trees", ".no_exist"}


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
    others, names = check_removable(models), {each.name for each in models}
    # The caller may have waited for a load to end, which has written packed weights since.
    models = [each for each in downloads.scan(()) if each.name in names]
    packed = {path for each in models for path in each.packed}
    packed -= {path for each in others for path in each.packed}
    files = {file.file_path for each in models for file in each.files}
    files -= {file.file_path for each in others for file in each.files}
    unused = {path for each in models for path in each.unused}
    freed = sum(storage.sizes([*packed, *unused]))
    leftovers.remove_abandoned()
    storage.remove_partial_weights()
    try:
        for path in packed:
            storage.remove_with_note(path)
        for path in unused:
            path.unlink(missing_ok=True)
        freed += _remove_files(files)
        paths = {*files, *(each.path for each in models)}
        _remove_emptied({folder for path in paths for folder in path.parents})
    except OSError as error:
        raise ModelError(f"cannot remove {error.filename}: {error.strerror}") from None
    return freed


def _remove_files(paths: Collection[Path]) -> int:
    """A blob at a time, and config.json last, so that what a kill leaves is still a model."""
    freed = 0
    for cache in downloads.scan_caches():
        files = (file for repo in cache.repos for each in repo.revisions for file in each.files)
        by_blob: dict[Path, list[CachedFileInfo]] = {}
        for file in sorted(files, key=lambda f: (f.file_name == "config.json", -f.size_on_disk)):
            if file.file_path in paths:
                by_blob.setdefault(file.blob_path, []).append(file)
        for links in by_blob.values():
            plan = cache.delete_files(*links)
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
                plan = replace(cache, repos=frozenset([repo])).delete_revisions(*commits)
                for ref in plan.refs:  # One that outlived its snapshot would hide the repository.
                    ref.unlink(missing_ok=True)
                replace(plan, refs=frozenset()).execute()


def _is_empty(folder: Path) -> bool:
    return all(path.is_dir() and not path.is_symlink() for path in folder.rglob("*"))


def _holds_only_downloads(repo: Path) -> bool:
    """False if it has a file of the user's, or a download that may be in progress."""
    blobs = (path.name for path in repo.glob("blobs/*"))
    return set(os.listdir(repo)) <= _CLIENTS_FOLDERS and all(map(leftovers.BLOB.fullmatch, blobs))
