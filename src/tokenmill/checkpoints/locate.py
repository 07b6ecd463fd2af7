"""Resolves a model's name (a path or a hub id) to its files on disk."""

import os
import re
from collections.abc import Collection
from pathlib import Path
from typing import NamedTuple

from tokenmill.checkpoints import hub, naming
from tokenmill.checkpoints.files import reading
from tokenmill.errors import ModelError

HUB_ID = re.compile(r"(\w[\w.-]*/\w[\w.-]*)(?::(\w[\w./-]*))?", re.ASCII)
_HAS_ASSISTANT = re.compile(r"google/gemma-4-[\w.-]+-it", re.ASCII | re.IGNORECASE)
"""Asking about any other repository would take the network at each start."""


class ModelFiles(NamedTuple):
    name: str
    is_gguf: bool
    weights: list[Path]
    settings: list[Path]
    repo: str | None = None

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
            published = _HAS_ASSISTANT.fullmatch(self.repo)
            found = hub.fetch(f"{self.repo}-assistant", None, ()) if published else None
        else:
            found = beside if (beside := Path(f"{folder}-assistant")).is_dir() else None
        return _local(found) if found else None


def locate(model: str | os.PathLike[str], families: Collection[str]) -> ModelFiles:
    name = os.fspath(model)
    local = os.path.expanduser(name)
    if os.path.exists(local):
        return _local(Path(os.path.abspath(local)))
    if not isinstance(model, str) or (name.lower().endswith(".gguf") and ":" not in name):
        raise ModelError(f"{name} does not exist")
    if not (hub_id := HUB_ID.fullmatch(name)):
        raise ModelError(f"{name!r} is not a file, a folder, or a hub id like owner/name[:QUANT]")
    path = hub.fetch(hub_id[1], hub_id[2], families)
    return _local(path)._replace(name=name.partition("/")[2], repo=hub_id[1])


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
