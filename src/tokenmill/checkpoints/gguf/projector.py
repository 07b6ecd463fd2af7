"""Reads a GGUF projector (an mmproj file), with transformers' config and tensor names."""

import math
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from tokenmill.checkpoints.files import Stamp, reading, tensor_at, verified_hash
from tokenmill.checkpoints.gguf.header import Metadata, read_header
from tokenmill.errors import ModelError
from tokenmill.graph.tensor import Bytes, Floats, Tensor

Json = dict[str, Any]
Tensors = dict[str, Tensor]

QWEN_PIXELS = (1 << 16, 1 << 24)
"""The default min_pixels and max_pixels of Qwen's image processor. Most files omit them."""
GEMMA4_TOKENS = 280
"""The `max_soft_tokens` of Gemma 4's image processor, which no file has."""
GEMMA4_CAUSAL_WIDTHS = (1536, 2560)
"""E2B and E4B read a picture causally. No key says so, and llama.cpp knows them by their width."""


class Projector(NamedTuple):
    config: Mapping[str, Any]
    settings: Mapping[str, Any]
    """The settings of its image processor."""
    tensors: Mapping[str, Tensor]
    fingerprint: Callable[[], str]


def open_projector(path: Path) -> Projector:
    stamp = Stamp.of(path)
    metadata, infos = read_header(path)
    with reading(path):
        if metadata.get("general.architecture") != "clip":
            raise ModelError(f"{path} is not a projector (an mmproj file)")
        # A file that also has an audio tower names a type for each, and we take only its vision.
        kind = metadata.value("clip.vision.projector_type", str, "")
        kind = metadata.value("clip.projector_type", str, kind)
        if kind not in _PROJECTOR_TYPES:
            raise ModelError(
                f"{path}: the projector type {kind!r} is not supported "
                f"(supported: {', '.join(_PROJECTOR_TYPES)})"
            )
        tensors = {name: tensor_at(name, info, stamp) for name, info in infos.items()}
        return Projector(
            *_PROJECTOR_TYPES[kind](metadata, tensors), lambda: verified_hash(path, stamp).hex()
        )


def _idefics3(metadata: Metadata, tensors: Tensors) -> tuple[Json, Json, Tensors]:
    vision, settings, tensors = _siglip(metadata, tensors)
    tile = vision["image_size"]
    settings["size"] = {"longest_edge": metadata.count("clip.vision.preproc_image_size", 4 * tile)}
    config = {
        "model_type": "idefics3",
        "scale_factor": metadata.count("clip.vision.projector.scale_factor"),
        "text_config": _text(metadata),
        "vision_config": vision,
    }
    names = {r"^mm\.model\.fc": "model.connector.modality_projection.proj"}
    return config, settings, _renamed(tensors, names)


def _gemma3(metadata: Metadata, tensors: Tensors) -> tuple[Json, Json, Tensors]:
    vision, settings, tensors = _siglip(metadata, tensors)
    pooled = vision["patch_size"] * metadata.count("clip.vision.projector.scale_factor", 4)
    config = {
        "model_type": "gemma3",
        "mm_tokens_per_image": (vision["image_size"] // pooled) ** 2,
        "text_config": _text(metadata),
        "vision_config": vision,
    }
    gain = tensors["mm.soft_emb_norm.weight"]
    tensors[gain.name] = _computed(gain, gain.shape, lambda: gain.floats() - 1)
    names = {r"projection\.weight": "projection_weight", r"^mm\.": "multi_modal_projector.mm_"}
    return config, settings, _renamed(tensors, names)


def _siglip(metadata: Metadata, tensors: Tensors) -> tuple[Json, Json, Tensors]:
    vision, settings = _vision(metadata)
    vision["image_size"] = metadata.count("clip.vision.image_size")
    # Early converters gave the two layers of the MLP each other's name, and its width wrongly.
    up, down = "ffn_up", "ffn_down"
    if tensors["v.blk.0.ffn_up.weight"].shape[-1] != vision["hidden_size"]:
        up, down = down, up
    vision["intermediate_size"] = tensors[f"v.blk.0.{up}.weight"].shape[0]
    names = {
        r"^v\.(patch|position)_embd": r"v.embeddings.\1_embedding",
        r"^v\.post_ln": "v.post_layernorm",
        r"^v\.blk": "v.encoder.layers",
        r"^v\.": "model.vision_model.",
        r"\.ln([12])": r".layer_norm\1",
        r"attn_(q|k|v|out)": r"self_attn.\1_proj",
        up: "mlp.fc1",
        down: "mlp.fc2",
    }
    return vision, settings, _renamed(tensors, names)


def _gemma4v(metadata: Metadata, tensors: Tensors) -> tuple[Json, Json, Tensors]:
    vision, settings = _vision(metadata, gelu=True)
    head = tensors["v.blk.0.attn_q_norm.weight"].shape[-1]
    vision |= {
        "intermediate_size": metadata.count("clip.vision.feed_forward_length"),
        "head_dim": head,
        "num_key_value_heads": tensors["v.blk.0.attn_k.weight"].rows // head,
        "pooling_kernel_size": metadata.count("clip.vision.projector.scale_factor", 3),
        "position_embedding_size": tensors["v.position_embd.weight"].rows // 2,
        "use_clipped_linears": "v.blk.0.attn_q.input_min" in tensors,
        "standardize": "v.std_bias" in tensors,
    }
    kernel = tensors["v.patch_embd.weight"]
    tensors[kernel.name] = _channels_last(kernel, (kernel.shape[0], 3 * vision["patch_size"] ** 2))
    text = _text(metadata)
    if text["hidden_size"] not in GEMMA4_CAUSAL_WIDTHS:
        text["use_bidirectional_attention"] = "vision"
    names = {
        r"^mm\.input_projection": "embed_vision.embedding_projection",
        r"^v\.patch_embd": "v.input_proj",
        r"^v\.position_embd\.weight": "v.position_embedding_table",
        r"^v\.blk": "v.layers",
        r"^v\.": "vision_tower.",
        r"\.ln1": ".input_layernorm",
        r"\.ln2": ".pre_feedforward_layernorm",
        r"attn_post_norm": "post_attention_layernorm",
        r"ffn_post_norm": "post_feedforward_layernorm",
        r"attn_([qk]_norm)": r"self_attn.\1",
        r"attn_([qkvo])(ut)?\.": r"self_attn.\1_proj.",
        r"ffn_(gate|up|down)": r"mlp.\1_proj",
    }
    config = {"model_type": "gemma4", "text_config": text, "vision_config": vision}
    return config, settings | {"max_soft_tokens": GEMMA4_TOKENS}, _renamed(tensors, names)


def _gemma4uv(metadata: Metadata, tensors: Tensors) -> tuple[Json, Json, Tensors]:
    table = tensors["v.position_embd.weight"]
    axes, places, width = table.shape
    vision = {
        "mm_embed_dim": width,
        "mm_posemb_size": places,
        "patch_size": metadata.count("clip.vision.patch_size"),
        "pooling_kernel_size": metadata.count("clip.vision.projector.scale_factor", 3),
        "rms_norm_eps": metadata.value("clip.vision.attention.layer_norm_epsilon", float),
    }
    tensors[table.name] = _computed(
        table, (places, axes, width), lambda: table.floats().reshape(table.shape).swapaxes(0, 1)
    )
    for name in "v.patch_embd.weight", "v.patch_norm.1.weight", "v.patch_norm.1.bias":
        tensors[name] = _channels_last(tensors[name], tensors[name].shape)
    names = {
        r"^mm\.input_projection": "embed_vision.embedding_projection",
        r"^v\.patch_embd": "v.patch_dense",
        r"^v\.position_embd\.weight": "v.pos_embedding",
        r"^v\.patch_norm\.3": "v.pos_norm",
        r"^v\.patch_norm\.": "v.patch_ln",
        r"^v\.": "vision_embedder.",
    }
    config = {
        "model_type": "gemma4_unified",
        "text_config": _text(metadata),
        "vision_config": vision,
    }
    return config, _colours(metadata) | {"max_soft_tokens": GEMMA4_TOKENS}, _renamed(tensors, names)


def _qwen3vl(metadata: Metadata, tensors: Tensors) -> tuple[Json, Json, Tensors]:
    vision, settings = _vision(metadata)
    vision |= {
        "intermediate_size": metadata.count("clip.vision.feed_forward_length"),
        "spatial_merge_size": metadata.count("clip.vision.spatial_merge_size", 2),
        "out_hidden_size": metadata.count("clip.vision.projection_dim"),
        "num_position_embeddings": tensors["v.position_embd.weight"].rows,
    }
    settings["min_pixels"] = metadata.count("clip.vision.image_min_pixels", QWEN_PIXELS[0])
    settings["max_pixels"] = metadata.count("clip.vision.image_max_pixels", QWEN_PIXELS[1])
    frames = [tensors.pop(f"v.patch_embd.weight{end}") for end in ("", ".1")]
    if frames[0].shape != frames[1].shape:
        raise ValueError("the two frames of its patch embedding differ in shape")
    width, channels, *patch = frames[0].shape

    def both() -> Floats:
        return np.stack([frame.floats().reshape(width * channels, -1) for frame in frames], 1)

    tensors[frames[0].name] = _computed(frames[0], (width, channels, 2, *patch), both)
    # The file numbers DeepStack's mergers by their blocks, and transformers from 0.
    blocks = sorted(
        {int(name.split(".")[2]) for name in tensors if name.startswith("v.deepstack.")}
    )
    vision["deepstack_visual_indexes"] = blocks
    names = {
        **{
            rf"deepstack\.{block}\.": f"deepstack_merger_list.{i}."
            for i, block in enumerate(blocks)
        },
        r"\.fc([12])": r".linear_fc\1",
        r"^mm\.0": "v.merger.linear_fc1",
        r"^mm\.2": "v.merger.linear_fc2",
        r"^v\.post_ln": "v.merger.norm",
        r"^v\.patch_embd": "v.patch_embed.proj",
        r"^v\.position_embd": "v.pos_embed",
        r"^v\.blk": "v.blocks",
        r"^v\.": "model.visual.",
        r"\.ln([12])": r".norm\1",
        r"attn_qkv": "attn.qkv",
        r"attn_out": "attn.proj",
        r"ffn_up": "mlp.linear_fc1",
        r"ffn_down": "mlp.linear_fc2",
    }
    return {"model_type": "qwen3_vl", "vision_config": vision}, settings, _renamed(tensors, names)


def _qwen2a(metadata: Metadata, tensors: Tensors) -> tuple[Json, Json, Tensors]:
    audio = {
        "d_model": metadata.count("clip.audio.embedding_length"),
        "encoder_ffn_dim": metadata.count("clip.audio.feed_forward_length"),
        "encoder_layers": metadata.count("clip.audio.block_count"),
        "encoder_attention_heads": metadata.count("clip.audio.attention.head_count"),
        "num_mel_bins": metadata.count("clip.audio.num_mel_bins"),
        "max_source_positions": tensors["a.position_embd.weight"].rows,
    }
    text = {"hidden_size": tensors["mm.a.fc.weight"].rows}
    for name in "a.conv1d.1.bias", "a.conv1d.2.bias":
        tensors[name] = _as_vector(tensors[name])
    names = {
        r"^mm\.a\.fc": "multi_modal_projector.linear",
        r"^a\.conv1d\.": "a.conv",
        r"^a\.position_embd": "a.embed_positions",
        r"^a\.post_ln": "a.layer_norm",
        r"^a\.blk": "a.layers",
        r"^a\.": "audio_tower.",
        r"attn_(q|k|v|out)": r"self_attn.\1_proj",
        r"\.ln1": ".self_attn_layer_norm",
        r"\.ln2": ".final_layer_norm",
        r"ffn_up": "fc1",
        r"ffn_down": "fc2",
    }
    config = {"model_type": "qwen2_audio", "audio_config": audio, "text_config": text}
    return config, {}, _renamed(tensors, names)


_PROJECTOR_TYPES = {
    "idefics3": _idefics3,
    "gemma3": _gemma3,
    "gemma4v": _gemma4v,
    "gemma4uv": _gemma4uv,
    "qwen3vl_merger": _qwen3vl,
    "qwen2a": _qwen2a,
}


def _vision(metadata: Metadata, gelu: bool = False) -> tuple[Json, Json]:
    """`gelu` is for a type whose files need not name that activation."""
    if not metadata.get("clip.use_gelu", gelu) or metadata.get("clip.use_silu"):
        raise ValueError("its activation is not GELU")
    config = {
        "hidden_size": metadata.count("clip.vision.embedding_length"),
        "num_hidden_layers": metadata.count("clip.vision.block_count"),
        "num_attention_heads": metadata.count("clip.vision.attention.head_count"),
        "patch_size": metadata.count("clip.vision.patch_size"),
        "rms_norm_eps": metadata.value("clip.vision.attention.layer_norm_epsilon", float),
    }
    return config, _colours(metadata)


def _colours(metadata: Metadata) -> Json:
    keys = "image_mean", "image_std"
    return {"do_normalize": True} | {k: metadata.values_of(f"clip.vision.{k}", float) for k in keys}


def _text(metadata: Metadata) -> Json:
    return {"hidden_size": metadata.count("clip.vision.projection_dim")}


def _computed(source: Tensor, shape: tuple[int, ...], values: Callable[[], Floats]) -> Tensor:
    """A small tensor, all of whose `values` are computed whenever any are read."""

    def read(start: int, stop: int) -> Bytes:
        return np.ascontiguousarray(values().reshape(-1, shape[-1])[start:stop]).view(np.uint8)

    return Tensor(source.name, "F32", shape, read)


def _channels_last(tensor: Tensor, shape: tuple[int, ...]) -> Tensor:
    """Gemma 4 takes a patch pixel by pixel, which the converter changes to channel by channel."""
    if math.prod(shape) != math.prod(tensor.shape) or shape[-1] % 3:
        raise ValueError(f"tensor {tensor.name} has the shape {tensor.shape}")
    planes = -1, 3, shape[-1] // 3
    return _computed(tensor, shape, lambda: tensor.floats().reshape(planes).swapaxes(1, 2))


def _as_vector(column: Tensor) -> Tensor:
    def read(start: int, stop: int) -> Bytes:
        return column.read(0, column.rows).reshape(1, -1)[start:stop]

    return Tensor(column.name, column.format, (column.rows * column.shape[-1],), read)


def _renamed(tensors: Tensors, names: Mapping[str, str]) -> Tensors:
    for pattern, usual in names.items():
        tensors = {re.sub(pattern, usual, name): tensor for name, tensor in tensors.items()}
    return tensors
