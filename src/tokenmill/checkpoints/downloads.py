"""The models in the hub's caches: their names, and the files that each takes on disk.

Other programs share those caches, and users put files of their own in them. So a model is given
only files that are known to have been downloaded for it.
"""

import os
import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING

from tokenmill import storage
from tokenmill.checkpoints import hub, leftovers, model_names, naming
from tokenmill.checkpoints.files import reading
from tokenmill.checkpoints.model_names import ModelName
from tokenmill.errors import ModelError

if TYPE_CHECKING:
    from huggingface_hub import CachedFileInfo, CachedRepoInfo, CachedRevisionInfo, HFCacheInfo


@dataclass(frozen=True)
class Download:
    hub_name: ModelName
    aliases: tuple[str, ...]
    """Other full names for the same files: by their commit, or with a file's name as the tag."""
    path: Path
    """The model's folder, or its first GGUF file."""
    files: frozenset["CachedFileInfo"]
    """With its projector and draft head, which other quantizations may share."""
    complete: bool
    supported: bool
    unused: tuple[Path, ...] = ()
    """What killed downloads or removals left in its repository. All its models share these."""
    packed: tuple[Path, ...] = ()
    """Its packed weights in our cache, one file for each format that it was loaded in."""

    @property
    def name(self) -> str:
        """Such as `owner/repo` or `owner/repo:Q4_K_M`. `load` takes it."""
        return str(self.hub_name)

    @property
    def is_off_branch(self) -> bool:
        """Whether no cached branch or git tag points to its commit, which is then its revision."""
        return bool(re.fullmatch("[0-9a-f]{40}", self.hub_name.revision or ""))

    @property
    def bytes(self) -> int:
        return _size(self.files) + sum(storage.sizes([*self.unused]))

    @property
    def packed_bytes(self) -> int:
        return sum(storage.sizes(list(self.packed)))

    @property
    def modified(self) -> float:
        """When its last file was downloaded, in seconds since 1970."""
        times = [file.blob_last_modified for file in self.files]
        with suppress(OSError):
            times = times or [path.stat().st_mtime for path in self.unused]
        return max(times, default=0)


def total_bytes(models: Collection[Download]) -> int:
    """What they take on disk together. Some may share files."""
    others = {path for model in models for path in (*model.packed, *model.unused)}
    return _size(file for model in models for file in model.files) + sum(storage.sizes([*others]))


def _size(files: Iterable["CachedFileInfo"]) -> int:
    return sum({file.blob_path: file.size_on_disk for file in files}.values())


def scan(families: Collection[str]) -> list[Download]:
    """Every model in the caches, by name. With `families`, others count as not supported."""
    found: list[Download] = []
    for cache in scan_caches():
        for repo in cache.repos:
            if repo.repo_type == "model" and "/" in repo.repo_id:
                for revision in repo.revisions:
                    found += _in_snapshot(repo, revision, families)
    packed = storage.packed_by_source()

    def with_packed(model: Download) -> Download:
        sources = {os.path.realpath(file.file_path) for file in model.files}
        return replace(model, packed=tuple(p for each in sources for p in packed.get(each, ())))

    return sorted(map(with_packed, _merged(found)), key=lambda model: model.name.lower())


def scan_caches() -> Iterator["HFCacheInfo"]:
    from huggingface_hub import scan_cache_dir

    for cache in dict.fromkeys(cache.resolve() for cache in hub.caches() if cache.is_dir()):
        with reading(cache):
            info = scan_cache_dir(cache)
        yield info


def unreadable() -> list[str]:
    """Why the hub's client could not scan some repositories, which `scan` then leaves out."""
    problems = (str(warning) for cache in scan_caches() for warning in cache.warnings)
    return [problem for problem in problems if "models--" in problem]


def find(name: str, models: Iterable[Download], *, strict: bool = False) -> Download | None:
    """The one supported model that a name stands for. `strict` is that of `matching`."""
    by_name = {
        each: model for model in models if model.supported for each in (model.name, *model.aliases)
    }
    found = {
        by_name[each].name: by_name[each]
        for each in model_names.matching(name, by_name, strict=strict)
    }
    if len(found) > 1:
        raise ModelError(f"{name} could be any of {', '.join(found)}: name one of them")
    return next(iter(found.values()), None)


def _downloaded_files(
    repo: "CachedRepoInfo", revision: "CachedRevisionInfo"
) -> dict[str, "CachedFileInfo"]:
    """A snapshot's files by name, without those that the user has put there."""
    files = _by_name(revision)
    blobs = repo.repo_path / "blobs"
    if any(file.blob_path != file.file_path for file in files.values()):
        return {name: file for name, file in files.items() if file.blob_path.parent == blobs}
    # Without symbolic links, as on Windows, a download looks like any other file.
    usual = (*naming.SETTINGS_FILES, naming.INDEX, *naming.weight_files(files))
    published = _published(repo, revision) or usual
    return {name: file for name, file in files.items() if name in published}


def _by_name(revision: "CachedRevisionInfo") -> dict[str, "CachedFileInfo"]:
    folder = revision.snapshot_path
    return {file.file_path.relative_to(folder).as_posix(): file for file in revision.files}


def _published(repo: "CachedRepoInfo", revision: "CachedRevisionInfo") -> set[str]:
    """The names of the commit's files on the hub. Empty if no listing is cached."""
    cache, folder = repo.repo_path.parent, revision.snapshot_path
    with suppress(ModelError, OSError, ValueError):
        return hub.Snapshot(repo.repo_id, cache, revision.commit_hash, folder).published()
    return set()


def _in_snapshot(
    repo: "CachedRepoInfo", revision: "CachedRevisionInfo", families: Collection[str]
) -> Iterator[Download]:
    files, present = _downloaded_files(repo, revision), _by_name(revision).keys()
    published, folder = _published(repo, revision) | files.keys(), revision.snapshot_path
    commit, (owner, name) = revision.commit_hash, repo.repo_id.split("/", 1)
    whole_refs = (ref for ref in revision.refs if not leftovers.UNFINISHED_REF.fullmatch(ref))
    refs = sorted(ref for ref in whole_refs if not commit.startswith(ref)) or [commit]
    unused = leftovers.unused_blobs(repo)

    def at_each_ref(
        tags: Sequence[str | None], path: Path, own: Iterable[str], complete: bool, supported: bool
    ) -> Iterator[Download]:
        its_files = frozenset(files[each] for each in own if each in files)
        for ref in refs:
            # Only one of the snapshot's names has its commit too, which would else be ambiguous.
            revisions = [None if ref == "main" else ref, *[commit] * (ref == refs[0])]
            first, *others = (ModelName(owner, name, at, tag) for at in revisions for tag in tags)
            aliases = tuple(map(str, others))
            yield Download(first, aliases, path, its_files, complete, supported, unused)

    ggufs = {each for each in files if each.lower().endswith(".gguf")}
    # Settings alone are no model, since other programs fetch just a tokenizer.
    if naming.weight_files(files) or (unused and naming.weight_files(published)):
        complete = supported = False
        with suppress(ModelError):
            hub.check_config(name, folder, families)
            supported = naming.has_safetensors(name, published | present)
            whole = naming.WEIGHTS in present
            weights = [] if whole else naming.indexed_shards(folder / naming.INDEX)
            complete = present >= {*weights, *naming.settings_files(published)}
        yield from at_each_ref([None], folder, files.keys() - ggufs, complete, supported)
    models = naming.gguf_models(published)
    begun = [first for first in models if ggufs.intersection(naming.gguf_shards(first))]
    # A pull fetches the projector and the head first, and may have been interrupted there.
    default = naming.default_gguf(published)
    for first in begun or ([default] if default else []):
        shards, companions = naming.gguf_shards(first), naming.companions(first, published)
        own = ggufs & {*shards, *companions}
        if own or (unused and not files):
            supported = first not in files or _is_supported_gguf(files[first].blob_path)
            tags, complete = naming.gguf_tags(first, published), ggufs >= set(shards)
            # As in `load`, the name without a tag means the default.
            bare = [None] if first == default and not naming.weight_files(published) else []
            yield from at_each_ref([*tags, *bare], folder / first, own, complete, supported)


@lru_cache(1024)
def _is_supported_gguf(path: Path) -> bool:
    """From its first keys. A server asks this at each scan, and a blob never changes."""
    with suppress(ModelError, OSError), path.open("rb") as file:
        return hub.check_gguf_start(str(path), file.read(hub.HEADER_START))
    return False


def _merged(models: list[Download]) -> Iterable[Download]:
    """A model that is in both caches counts once, with the files of both."""
    merged: dict[str, Download] = {}
    for model in sorted(models, key=lambda each: not each.complete):
        first = merged.get(model.name, model)
        merged[model.name] = replace(
            first, files=first.files | model.files, unused=(*{*first.unused, *model.unused},)
        )
    return merged.values()
