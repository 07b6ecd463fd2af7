"""Maps a GGUF file's tensors to transformers' names and layout, without reading their data."""

import math
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from tokenmill.checkpoints.files import TensorInfo
from tokenmill.checkpoints.gguf.architectures import Architecture
from tokenmill.errors import ModelError
from tokenmill.graph.tensor import FLOAT_FORMATS

_BLOCK = re.compile(r"blk\.(\d+)\.")
_MEDIA = ("v.", "a.", "mm.", "model.vision_tower.")
# Vectors that Mamba-2's files store as matrices.
_VECTORS = (".ssm_a", ".ssm_d", ".ssm_norm.weight")
# Matrices that may have one row, and then lose that axis.
_ONE_ROW = (".ffn_gate_inp_shexp.weight", "token_types.weight", "cls.output.weight")
MULTI_TOKEN = "multi-token layers"
_NEXTN = {
    **{name: name for name in ("eh_proj", "enorm", "hnorm", "embed_tokens")},
    **{f"shared_head_{part}": f"shared_head.{part}" for part in ("head", "norm")},
    **{f"hc_head_{p}": f"hyper_connection_mixer.input_mix_weight_{p}" for p in ("down", "up")},
    "hc_head_norm": "hyper_connection_mixer.hc_norm",
}
"""The parts of a multi-token layer that are not those of its block."""


def unfused(infos: Mapping[str, TensorInfo], architecture: Architecture) -> dict[str, TensorInfo]:
    """Split the tensors that the converter may fuse: Q, K and V, and the experts' gate and up."""

    def parts(name: str, info: TensorInfo) -> Iterator[tuple[str, TensorInfo]]:
        block, _, kind = name.rpartition(".")[0].rpartition(".")
        output = infos.get(f"{block}.attn_output.weight")
        if kind == "ffn_gate_up_exps" and name.endswith(".weight"):
            for part, half in zip(("gate", "up"), _halves(name, info), strict=True):
                yield name.replace("gate_up", part), half
        elif kind == "attn_qkv" and output and architecture.model_type not in ("gpt2", "phi3"):
            queries = output.shape[-1] * (2 if architecture.gated_queries else 1)
            for part, rows in zip("qkv", _thirds(name, info, queries), strict=True):
                yield name.replace("qkv", part), rows
        else:
            yield name, info

    found = [part for item in infos.items() for part in parts(*item)]
    if len(parted := dict(found)) < len(found):
        raise ValueError("it holds a tensor both fused and apart")
    return parted


def _halves(name: str, info: TensorInfo) -> tuple[TensorInfo, TensorInfo]:
    if len(info.shape) != 3 or info.shape[1] % 2:
        raise ValueError(f"tensor {name} has the shape {info.shape}")
    experts, both, inputs = info.shape
    first = info._replace(shape=(experts, both // 2, inputs), stride=both * info.row_bytes)
    return first, first._replace(offset=first.offset + first.stride // 2)


def _thirds(name: str, info: TensorInfo, queries: int) -> Iterator[TensorInfo]:
    keys, odd = divmod(info.shape[0] - queries, 2)
    if keys < 1 or odd:
        raise ValueError(f"tensor {name} has the shape {info.shape}")
    size = _output_bytes(name, info)
    for start, count in ((0, queries), (queries, keys), (queries + keys, keys)):
        yield info._replace(
            offset=info.offset + start * size,
            shape=(count, *info.shape[1:]),
            row_bytes=size if len(info.shape) == 2 else count * size,
        )


def _output_bytes(name: str, info: TensorInfo) -> int:
    """The bytes of one output: a row of a weight, or an element of a bias."""
    if len(info.shape) == 2:
        return info.row_bytes
    if len(info.shape) > 2 or info.format not in FLOAT_FORMATS:
        raise ValueError(f"tensor {name} is neither a matrix nor a vector of floats")
    return info.row_bytes // info.shape[0]


def unused(infos: Mapping[str, TensorInfo], layers: range) -> dict[str, list[str]]:
    """The tensors that a text model does not use, by part. `layers` are the multi-token layers."""
    if beyond := [name for name in infos if _layer(name) >= layers.stop]:
        raise ValueError(f"it claims {layers.stop} layers, but has the tensor {beyond[0]}")
    parts = {
        MULTI_TOKEN: [name for name in infos if _layer(name) in layers],
        "image or audio encoder": [name for name in infos if name.startswith(_MEDIA)],
    }
    return {part: names for part, names in parts.items() if names}


def multi_token_layer(
    path: Path,
    architecture: Architecture,
    config: Mapping[str, Any],
    infos: Mapping[str, TensorInfo],
    layer: int,
) -> dict[str, TensorInfo]:
    """Its tensors under transformers' names. Empty if it is missing, or any is unknown."""
    if f"blk.{layer}.nextn.eh_proj.weight" not in infos:
        return {}
    names = {f"blk.{{}}.nextn.{part}": f"model.layers.{{}}.{to}" for part, to in _NEXTN.items()}
    # Its block has two norms, even in Nemotron, whose other layers have one.
    names["blk.{}.post_attention_norm"] = "model.layers.{}.post_attention_layernorm"
    first_norm = {"blk.{}.attn_norm": "model.layers.{}.input_layernorm"}
    architecture = architecture._replace(names={**names, **architecture.names, **first_norm})
    own = (item for item in infos.items() if _layer(item[0]) == layer)
    try:
        return dict(to_transformers(path, architecture, config, *item) for item in own)
    except ModelError:
        return {}


def _layer(name: str) -> int:
    return int(block[1]) if (block := _BLOCK.match(name)) else -1


def to_transformers(
    path: Path, architecture: Architecture, config: Mapping[str, Any], name: str, info: TensorInfo
) -> tuple[str, TensorInfo]:
    """A tensor's name in transformers, and its info with the conversion that reading must apply."""
    pattern = _BLOCK.sub("blk.{}.", name, 1)
    stem, _, kind = pattern.rpartition(".")
    if pattern in architecture.names:
        ours = architecture.names[pattern]
    elif stem in architecture.names and kind in ("weight", "bias"):
        ours = f"{architecture.names[stem]}.{kind}"
    else:
        raise ModelError(f"{path}: the tensor {name!r} is not supported")

    is_norm = "norm" in stem
    if pattern.endswith(_VECTORS):
        info = info._replace(shape=(math.prod(info.shape),), row_bytes=info.end - info.offset)
    if architecture.interleaved_qk and stem.endswith((".attn_q", ".attn_k")):
        head = config["head_dim"]
        if head % 2 or info.shape[0] % head or not _output_bytes(name, info):
            raise ValueError(f"tensor {name} does not divide into heads of {head}")
        info = info._replace(interleaved_head=head)
    elif architecture.shifted_norms and is_norm and not stem.endswith(architecture.plain_norms):
        info = info._replace(undo="plus one")
    elif pattern.endswith(".ssm_a"):
        info = info._replace(undo="minus exp")
    elif pattern.endswith(("_conv1d.weight", ".shortconv.conv.weight")):
        info = info._replace(shape=(*info.shape[:-1], 1, info.shape[-1]))
    elif pattern.endswith(_ONE_ROW) and len(info.shape) == 1:
        info = info._replace(shape=(1, *info.shape))
    return ours.format(_layer(name)), info
