"""Resolves an adapter's name (a path or a hub id), reads it, and validates its values."""

import os
from collections.abc import Callable, Collection
from pathlib import Path

import numpy as np

from tokenmill.checkpoints import hub, model_names, naming
from tokenmill.checkpoints.adapters import peft
from tokenmill.checkpoints.adapters.adapter import LoraAdapter
from tokenmill.checkpoints.adapters.gguf import read_gguf
from tokenmill.checkpoints.checkpoint import Checkpoint
from tokenmill.checkpoints.files import reading
from tokenmill.errors import ModelError

_LARGEST = float(np.finfo(np.float16).max)


def open_adapter(name: str | os.PathLike[str], checkpoint: Checkpoint) -> LoraAdapter:
    """Open a PEFT folder, a GGUF file, a hub id or URL, or `repo:FILE`, for use with a model."""
    local = os.path.expanduser(name)
    if os.path.exists(local):
        adapter = _read(Path(os.path.abspath(local)), checkpoint)
    elif isinstance(name, str) and (on_hub := _hub_name(name)):
        repo, file = on_hub.at_revision, on_hub.tag

        def gather(files: Collection[str], get: Callable[[str], Path]) -> Path:
            first, *_ = map(get, _choose(repo, files, file))
            return first

        path = hub.fetch(repo, file, (), gather)
        adapter = _read(path, checkpoint)._replace(name=on_hub.without_owner)
    else:
        raise ModelError(f"the adapter {os.fspath(name)} does not exist")
    _check_numbers(adapter, checkpoint.tokenizer.vocab_size)
    return adapter


def _hub_name(text: str) -> model_names.ModelName | None:
    name = model_names.parse(text)
    is_file = name and name.repo.lower().endswith((".gguf", ".safetensors"))
    return name if name and name.owner and not is_file else None


def _choose(where: str, files: Collection[str], file: str | None) -> list[str]:
    if peft.CONFIG in files and not file:
        return [name for name in (peft.CONFIG, peft.WEIGHTS) if name in files]
    if not any(name.lower().endswith(".gguf") for name in files):
        raise ModelError(f"{where} is not an adapter: it has no {peft.CONFIG} and no GGUF file")
    return naming.choose_gguf(where, files, file)


def _read(path: Path, checkpoint: Checkpoint) -> LoraAdapter:
    if path.is_dir():
        with reading(path):
            path /= _choose(str(path), os.listdir(path), None)[0]
    if not path.is_file():  # reading a pipe or a device could block for ever
        raise ModelError(f"{path} is not a regular file")
    if path.name in (peft.CONFIG, peft.WEIGHTS):
        return peft.read_peft(path.parent)
    return read_gguf(path, checkpoint.config.get("text_config") or checkpoint.config)


def _check_numbers(adapter: LoraAdapter, vocab_size: int) -> None:
    if not all(type(token) is int and 0 <= token < vocab_size for token in adapter.invocation):
        raise ModelError(
            f"{adapter.path} does not fit the model: its invocation tokens "
            f"{list(adapter.invocation)} are not all in the vocabulary of {vocab_size}"
        )
    for module, (a, b, gain) in adapter.layers.items():
        if not all(np.abs(values).max() <= _LARGEST for values in (a.floats(), b.floats(), gain)):
            raise ModelError(
                f"{adapter.path} is damaged: {module} has numbers that are NaN or too large"
            )
