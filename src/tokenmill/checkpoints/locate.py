"""Resolves a model's name (a path, a hub id or a short name) to its files on disk."""

import os
import re
from collections.abc import Collection
from pathlib import Path
from typing import NamedTuple

from tokenmill.checkpoints import downloads, hub, model_names, naming
from tokenmill.checkpoints.files import reading
from tokenmill.checkpoints.model_names import ModelName
from tokenmill.errors import ModelError

_HAS_ASSISTANT = re.compile(r"google/gemma-4-[\w.-]+-it", re.ASCII | re.IGNORECASE)
"""Asking about any other repository would take the network at each start."""


class ModelFiles(NamedTuple):
    name: str
    is_gguf: bool
    weights: list[Path]
    settings: list[Path]
    repo: str | None = None
    """The hub's `owner/name`, or `owner/name@revision`."""

    def projector(self) -> Path | None:
        """The mmproj file that goes with a GGUF model."""
        model = self.weights[0]
        if self.repo:
            return hub.fetch_projector(self.repo, model.name)
        with reading(model.parent):
            name = naming.choose_projector(model.name, os.listdir(model.parent))
        return model.with_name(name) if name else None

    def head(self, model_type: str) -> "ModelFiles | None":
        """The `mtp-` file of a GGUF model, or the folder of Gemma 4's assistant."""
        model, folder = self.weights[0], self.weights[0].parent
        if self.is_gguf and self.repo:
            found = hub.fetch_head(self.repo, model.name)
        elif self.is_gguf:
            with reading(folder):
                nested = (path.relative_to(folder) for path in folder.glob("[Mm][Tt][Pp]/*"))
                files = [*os.listdir(folder), *(path.as_posix() for path in nested)]
            name = naming.choose_head(model.name, files)
            found = folder / name if name else None
        elif not model_type.startswith("gemma4"):
            found = None
        elif self.repo:
            published = _HAS_ASSISTANT.fullmatch(self.repo.partition("@")[0])
            found = hub.fetch(f"{published[0]}-assistant", None, ()) if published else None
        else:
            found = beside if (beside := Path(f"{folder}-assistant")).is_dir() else None
        return _local(found) if found else None


def locate(model: str | os.PathLike[str], families: Collection[str]) -> ModelFiles:
    name = os.fspath(model)
    local = os.path.expanduser(name)
    if os.path.exists(local):
        return _local(Path(os.path.abspath(local)))
    if not isinstance(model, str):
        raise ModelError(f"{name} does not exist")
    full = hub_name(name, families)
    path = hub.fetch(full.at_revision, full.tag, families)
    return _local(path)._replace(name=full.without_owner, repo=full.at_revision)


def hub_name(name: str, families: Collection[str]) -> ModelName:
    """The full name for a hub id, a hub URL, or the short name of a downloaded model."""
    parsed = model_names.parse(name)
    if name.lower().endswith(".gguf") and not (parsed and parsed.tag):
        raise ModelError(f"{name} does not exist")
    if not parsed:
        raise ModelError(f"{name!r} is not a file, a folder, or a hub id like owner/name[:QUANT]")
    if parsed.is_short and (found := downloads.find(name, downloads.scan(families))):
        return found.hub_name
    if not parsed.owner:
        raise ModelError(
            f"{name!r} is not a file, a folder or a downloaded model. Name one on the hub as "
            f"owner/name[:QUANT]: `tokenmill search {parsed.repo}` finds some"
        )
    owner, repo = hub.as_cached(parsed.id).split("/")
    return parsed._replace(owner=owner, repo=repo)


def _local(path: Path) -> ModelFiles:
    if not os.path.isdir(path):
        if path.suffix == ".safetensors":
            raise ModelError(f"{path} holds only weights: name its folder instead")
        if not path.is_file():  # reading a pipe or a device could block for ever
            raise ModelError(f"{path} is not a regular file")
        shards = [path.with_name(name) for name in naming.gguf_shards(path.name)]
        return ModelFiles(naming.gguf_stem(path.name), True, shards, [])
    with reading(path):
        files = set(os.listdir(path))
    if not naming.has_safetensors(str(path), files):
        return _local(path / naming.choose_gguf(str(path), files, None)[0])
    whole = naming.WEIGHTS in files
    weights = [naming.WEIGHTS] if whole else naming.indexed_shards(path / naming.INDEX)
    present = [name for name in naming.SETTINGS_FILES if os.path.lexists(path / name)]
    settings = [path / name for name in naming.settings_files(present)]
    nested = [file.relative_to(path).as_posix() for file in path.glob("[0-9]*_*/*")]
    settings += [path / name for name in naming.module_files(nested)]
    return ModelFiles(path.name, False, [path / name for name in weights], settings)
