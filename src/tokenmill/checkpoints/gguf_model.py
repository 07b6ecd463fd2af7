"""Reads a GGUF model, whole or split, and restates it in transformers' terms."""

import math
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from tokenmill.checkpoints.contents import Contents, recommended_sampling
from tokenmill.checkpoints.files import Place, Stamp, reading, tensor_at
from tokenmill.checkpoints.gguf_header import Metadata, read_header
from tokenmill.checkpoints.gguf_tokenizer import end_tokens, read_vocabulary
from tokenmill.errors import ModelError


class Architecture(NamedTuple):
    model_type: str
    names: Mapping[str, str]
    """transformers' name for each GGUF tensor, less `.weight`, with {} for the layer."""
    paired: tuple[str, ...] = ()
    """The tensors whose outputs were reordered for a RoPE that rotates adjacent pairs."""


_LLAMA_NAMES = {
    "token_embd": "model.embed_tokens",
    "output_norm": "model.norm",
    "output": "lm_head",
    "blk.{}.attn_norm": "model.layers.{}.input_layernorm",
    "blk.{}.attn_q": "model.layers.{}.self_attn.q_proj",
    "blk.{}.attn_k": "model.layers.{}.self_attn.k_proj",
    "blk.{}.attn_v": "model.layers.{}.self_attn.v_proj",
    "blk.{}.attn_output": "model.layers.{}.self_attn.o_proj",
    "blk.{}.ffn_norm": "model.layers.{}.post_attention_layernorm",
    "blk.{}.ffn_gate": "model.layers.{}.mlp.gate_proj",
    "blk.{}.ffn_up": "model.layers.{}.mlp.up_proj",
    "blk.{}.ffn_down": "model.layers.{}.mlp.down_proj",
}
ARCHITECTURES = {
    "llama": Architecture("llama", _LLAMA_NAMES, paired=("blk.{}.attn_q", "blk.{}.attn_k")),
}
_SAMPLING = {"temperature": "temp", "top_k": "top_k", "top_p": "top_p", "min_p": "min_p"}


def parse_gguf(shards: list[Path]) -> Contents:
    path = shards[0]
    metadata, places = _read_shards(shards)
    with reading(path):
        if (kind := metadata.value("general.type", str, "model")) != "model":
            raise ModelError(f"{path} is not a model: its type is {kind!r}")
        if (name := metadata.value("general.architecture", str)) not in ARCHITECTURES:
            raise ModelError(
                f"{path}: the architecture {name!r} is not supported "
                f"(supported: {', '.join(ARCHITECTURES)})"
            )
        config = _config(path, metadata, name, places)
        if divisors := places.pop("rope_freqs.weight", None):
            if divisors.shape != (config["head_dim"] // 2,):
                raise ValueError(f"rope_freqs.weight has the shape {divisors.shape}")
            tensor = tensor_at("rope_freqs", divisors, Stamp.of(path.with_name(divisors.file)))
            config["rope_divisors"] = tensor.floats()[0].tolist()
        return Contents(
            config=config,
            places=dict(
                _renamed(path, ARCHITECTURES[name], config["head_dim"], *item)
                for item in places.items()
            ),
            vocabulary=read_vocabulary(metadata),
            chat_template=metadata.value("tokenizer.chat_template", str, "") or None,
            end_tokens=end_tokens(metadata),
            sampling=recommended_sampling(
                {ours: metadata.get(f"general.sampling.{key}") for ours, key in _SAMPLING.items()}
            ),
        )


def _read_shards(shards: list[Path]) -> tuple[Metadata, dict[str, Place]]:
    headers = [read_header(path) for path in shards]
    places: dict[str, Place] = {}
    for index, (path, (metadata, found)) in enumerate(zip(shards, headers, strict=True)):
        with reading(path):
            number = metadata.value("split.no", int, 0) + 1
            count = metadata.value("split.count", int, 0) or 1
        if (number, count) != (index + 1, len(shards)):
            raise ModelError(
                f"{path} is shard {number} of {count}, "
                f"so its name must end in -{number:05}-of-{count:05}.gguf"
            )
        places |= found
    metadata, stored = headers[0][0], sum(len(found) for _, found in headers)
    if len(places) != stored or (metadata.get("split.tensors.count") or stored) != stored:
        raise ModelError(f"the shards of {shards[0]} do not belong to one model")
    return metadata, places


def _config(path: Path, metadata: Metadata, name: str, places: dict[str, Place]) -> dict[str, Any]:
    if metadata.get(f"{name}.expert_count"):
        raise ModelError(f"{path}: a mixture of experts is not supported")
    hidden = metadata.count(f"{name}.embedding_length")
    heads = metadata.count(f"{name}.attention.head_count")
    head_dim = metadata.count(f"{name}.attention.key_length", hidden // heads)
    for key in ("attention.value_length", "rope.dimension_count"):
        if metadata.count(f"{name}.{key}", head_dim) != head_dim:
            raise ModelError(f"{path}: a {key} other than the head size is not supported")
    return {
        "model_type": ARCHITECTURES[name].model_type,
        "vocab_size": places["token_embd.weight"].shape[0],
        "hidden_size": hidden,
        "intermediate_size": metadata.count(f"{name}.feed_forward_length"),
        "num_hidden_layers": metadata.count(f"{name}.block_count"),
        "num_attention_heads": heads,
        "num_key_value_heads": metadata.count(f"{name}.attention.head_count_kv", heads),
        "head_dim": head_dim,
        "hidden_act": "silu",
        "max_position_embeddings": metadata.count(f"{name}.context_length"),
        "rms_norm_eps": metadata.value(f"{name}.attention.layer_norm_rms_epsilon", float),
        "rope_theta": metadata.value(f"{name}.rope.freq_base", float, 10000.0),
        "rope_scaling": _rope_scaling(path, metadata, name),
        "tie_word_embeddings": "output.weight" not in places,
        "attention_bias": "blk.0.attn_q.bias" in places,
        "mlp_bias": "blk.0.ffn_up.bias" in places,
    }


def _rope_scaling(path: Path, metadata: Metadata, name: str) -> dict[str, Any] | None:
    prefix = f"{name}.rope.scaling"
    kind = metadata.value(f"{prefix}.type", str, "linear")
    older = metadata.value(f"{name}.rope.scale_linear", float, 1.0)
    factor = metadata.value(f"{prefix}.factor", float, older) or 1.0
    gain = metadata.value(f"{prefix}.attn_factor", float, 1.0)
    if kind not in ("none", "linear", "yarn"):
        raise ModelError(f"{path}: the RoPE scaling {kind!r} is not supported")
    if kind != "yarn":
        if gain != 1:
            raise ModelError(f"{path}: {prefix}.attn_factor is supported only with YaRN")
        return None if kind == "none" or factor == 1 else {"rope_type": kind, "factor": factor}
    for key in ("yarn_log_multiplier", "yarn_ext_factor"):
        if f"{prefix}.{key}" in metadata:
            raise ModelError(f"{path}: {prefix}.{key} is not supported")
    context = metadata.count(f"{name}.context_length")
    return {
        "rope_type": kind,
        "factor": factor,
        "original_max_position_embeddings": metadata.count(
            f"{prefix}.original_context_length", context
        ),
        "attention_factor": metadata.value(
            f"{prefix}.yarn_attn_factor", float, gain * (1 + 0.1 * math.log(max(factor, 1)))
        ),
        "beta_fast": metadata.value(f"{prefix}.yarn_beta_fast", float, 32.0),
        "beta_slow": metadata.value(f"{prefix}.yarn_beta_slow", float, 1.0),
    }


def _renamed(
    path: Path, architecture: Architecture, head_dim: int, name: str, place: Place
) -> tuple[str, Place]:
    stem, _, kind = name.rpartition(".")
    pattern = re.sub(r"\d+", "{}", stem)
    if pattern not in architecture.names or kind not in ("weight", "bias"):
        raise ModelError(f"{path}: the tensor {name!r} is not supported")
    if pattern in architecture.paired:
        outputs = place.shape[0]
        in_blocks = len(place.shape) == 1 and place.format not in ("F32", "F16", "BF16")
        if head_dim % 2 or outputs % head_dim or len(place.shape) > 2 or in_blocks:
            raise ValueError(f"tensor {name} does not divide into heads of {head_dim}")
        place = place._replace(paired_head=head_dim)
    layers = re.findall(r"\d+", stem)
    return f"{architecture.names[pattern].format(*layers)}.{kind}", place
