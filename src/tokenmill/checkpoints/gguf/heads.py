"""Reads a GGUF file that holds only a draft head: multi-token layers, or a Gemma 4 assistant."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tokenmill.checkpoints.files import TensorInfo, reading
from tokenmill.checkpoints.gguf import nvfp4, tensors
from tokenmill.checkpoints.gguf.architectures import ARCHITECTURES
from tokenmill.checkpoints.gguf.header import Metadata
from tokenmill.checkpoints.gguf.model import read_shards
from tokenmill.errors import ModelError

_ASSISTANT = "gemma4-assistant"
_PROJECTIONS = {f"nextn.{name}": name for name in ("pre_projection", "post_projection")}

_Parsed = tuple[dict[str, Any], dict[str, TensorInfo]]


def parse_head(shards: list[Path], config: Mapping[str, Any], architecture: str | None) -> _Parsed:
    """The head's own config if it is an assistant, and its tensors. Both empty for a whole model.

    `config` and `architecture` are those of the model that it is to draft for.
    """
    path, (metadata, infos) = shards[0], read_shards(shards)
    with reading(path):
        if (name := metadata.value("general.architecture", str)) == _ASSISTANT:
            return _assistant(path, metadata, infos)
        extra = metadata.value(f"{name}.nextn_predict_layers", int, 0)
        if not extra or any(tensor.startswith("blk.0.") for tensor in infos):
            return {}, {}
        layer = metadata.count(f"{name}.block_count") - extra
        if (name, layer) != (architecture, config.get("num_hidden_layers")):
            raise ModelError(f"{path} is the head of a GGUF model of {layer} {name} layers")
        own = ARCHITECTURES[name]
        infos = tensors.unfused(nvfp4.with_scales(path.parent, infos, own), own)
        if found := tensors.multi_token_layer(path, own, config, infos, layer):
            return {}, found
        raise ModelError(f"{path} has a multi-token layer of a kind that is not supported")


def _assistant(path: Path, metadata: Metadata, infos: dict[str, TensorInfo]) -> _Parsed:
    """Its head sizes, window and RoPE are those of the model, whose cache it reads."""
    sliding = metadata.values_of(f"{_ASSISTANT}.attention.sliding_window_pattern", bool)
    config = {
        "hidden_size": metadata.count(f"{_ASSISTANT}.embedding_length"),
        "intermediate_size": infos["blk.0.ffn_up.weight"].shape[0],
        "num_hidden_layers": metadata.count(f"{_ASSISTANT}.block_count"),
        "num_attention_heads": metadata.count(f"{_ASSISTANT}.attention.head_count"),
        "rms_norm_eps": metadata.value(f"{_ASSISTANT}.attention.layer_norm_rms_epsilon", float),
        "layer_types": ["sliding_attention" if flag else "full_attention" for flag in sliding],
    }
    gemma = ARCHITECTURES["gemma4"]
    gemma = gemma._replace(names={**gemma.names, **_PROJECTIONS})
    used = (item for item in infos.items() if not item[0].startswith(("rope_freqs", "masked_embd")))
    return config, dict(tensors.to_transformers(path, gemma, config, *item) for item in used)
