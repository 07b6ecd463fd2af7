"""Reads a draft head that lies apart from its model: an `mtp-` file, or a Gemma 4 assistant."""

import marshal
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from tokenmill import storage
from tokenmill.checkpoints.contents import VERSION
from tokenmill.checkpoints.files import Stamp, TensorInfo, read_json, reading
from tokenmill.checkpoints.locate import ModelFiles

ASSISTANT = "assistant"
"""In its model's checkpoint, the key of an assistant's config, and its tensors' first name."""
ASSISTANT_TYPES = ("gemma4_assistant", "gemma4_unified_assistant")


class HeadContents(NamedTuple):
    """What a head adds to its model's checkpoint."""

    config: dict[str, Any]
    infos: dict[str, TensorInfo]
    stamps: dict[Path, Stamp]
    """Of the files with its weights."""


def read_head(
    source: ModelFiles, model_config: Mapping[str, Any], architecture: str | None
) -> HeadContents | None:
    """None if the files hold a whole model. `architecture` is GGUF's name for the head's model."""
    stamps = {path: Stamp.of(path) for path in source.weights}

    def parse() -> bytes:
        from tokenmill.checkpoints.gguf.heads import parse_head

        if source.is_gguf:
            config, infos = parse_head(source.weights, model_config, architecture)
        else:
            config, infos = _parse_assistant(source.weights)
        if config:
            config = {ASSISTANT: config}
            infos = {f"{ASSISTANT}.{name}": info for name, info in infos.items()}
        return marshal.dumps((config, {name: tuple(info) for name, info in infos.items()}))

    key = [*stamps.values(), *map(Stamp.of, source.settings)], repr(model_config), architecture
    path = storage.cache_path("checkpoints", VERSION, "head", *key)
    config, plain = marshal.loads(storage.read_or_build(path, parse))
    infos = {name: TensorInfo(*info) for name, info in plain.items()}
    return HeadContents(config, infos, stamps) if infos else None


def _parse_assistant(weights: list[Path]) -> tuple[dict[str, Any], dict[str, TensorInfo]]:
    from tokenmill.checkpoints.safetensors import read_tensor_infos

    path = weights[0].with_name("config.json")
    if (config := read_json(path)).get("model_type") not in ASSISTANT_TYPES:
        return {}, {}
    infos = {name: info for file in weights for name, info in read_tensor_infos(file).items()}
    with reading(path):
        return {"model_type": "gemma4_text", **config["text_config"]}, infos
