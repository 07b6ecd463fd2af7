"""Write a GGUF file of random weights in a real model's shape, for timing only.

Usage: python random_gguf.py qwen3.5-0.8b Q4_0 OUT.gguf
"""

import math
import sys
from collections.abc import Iterator
from pathlib import Path

import gguf
import numpy as np
import to_gguf
from huggingface_hub import snapshot_download
from to_gguf import Json, Type

Shape = tuple[int, ...]

_TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
# A slice is a few layers of a large model. Its matrices have their real sizes, so it overflows the
# CPU's caches as the whole model does. A small vocabulary keeps the head from outweighing them.
_QWEN3_SLICE = {
    "vocab_size": 49152,
    "num_attention_heads": 32,
    "head_dim": 128,
    "max_position_embeddings": 40960,
    "rms_norm_eps": 1e-6,
    "rope_theta": 1e6,
    "tie_word_embeddings": False,
}
CONFIGS = {
    "dense-8b": {  # Qwen3-8B, with 6 of its 36 layers
        **_QWEN3_SLICE,
        "model_type": "qwen3",
        "hidden_size": 4096,
        "intermediate_size": 12288,
        "num_hidden_layers": 6,
        "num_key_value_heads": 8,
    },
    "moe-30b": {  # Qwen3-30B-A3B, with 4 of its 48 layers
        **_QWEN3_SLICE,
        "model_type": "qwen3_moe",
        "hidden_size": 2048,
        "intermediate_size": 768,
        "num_hidden_layers": 4,
        "num_key_value_heads": 4,
        "num_experts": 128,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 768,
    },
    "qwen3.5-0.8b": {
        "model_type": "qwen3_5_text",
        "vocab_size": 248320,
        "hidden_size": 1024,
        "intermediate_size": 3584,
        "num_hidden_layers": 24,
        "layer_types": (["linear_attention"] * 3 + ["full_attention"]) * 6,
        "num_attention_heads": 8,
        "num_key_value_heads": 2,
        "head_dim": 256,
        "linear_conv_kernel_dim": 4,
        "linear_num_key_heads": 16,
        "linear_num_value_heads": 16,
        "linear_key_head_dim": 128,
        "linear_value_head_dim": 128,
        "max_position_embeddings": 262144,
        "rms_norm_eps": 1e-6,
        "rope_parameters": {
            "rope_theta": 1e7,
            "partial_rotary_factor": 0.25,
            "mrope_section": [11, 11, 10],
        },
        "tie_word_embeddings": True,
    },
    "gemma3-1b": {
        "model_type": "gemma3_text",
        "vocab_size": 262144,
        "hidden_size": 1152,
        "intermediate_size": 6912,
        "num_hidden_layers": 26,
        "num_attention_heads": 4,
        "num_key_value_heads": 1,
        "head_dim": 256,
        "sliding_window": 512,
        "max_position_embeddings": 32768,
        "rms_norm_eps": 1e-6,
        "rope_theta": 1e6,
        "tie_word_embeddings": True,
    },
    "moe-3gb": {  # Qwen3-30B-A3B, with 7 of its 48 layers
        "model_type": "qwen3_moe",
        "vocab_size": 151936,
        "hidden_size": 2048,
        "intermediate_size": 6144,
        "num_hidden_layers": 7,
        "num_attention_heads": 32,
        "num_key_value_heads": 4,
        "head_dim": 128,
        "num_experts": 128,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 768,
        "max_position_embeddings": 40960,
        "rms_norm_eps": 1e-6,
        "rope_theta": 1e6,
        "tie_word_embeddings": False,
    },
}
# Where a block keeps its half-precision scale, and the spread of the random codes that it scales.
_BLOCKS = {
    Type.Q4_0: (0, 4.6),
    Type.Q8_0: (0, 74.0),
    Type.Q2_K: (80, 16.5),
    Type.Q4_K: (0, 320.0),
    Type.Q5_K: (0, 660.0),
    Type.Q6_K: (208, 18.5 * 74.0),
    Type.IQ2_XS: (0, 55.0),
    Type.IQ2_S: (0, 55.0),
    Type.IQ3_XXS: (0, 150.0),
    Type.IQ3_S: (0, 140.0),
}
_MINIMUMS = (Type.Q2_K, Type.Q4_K, Type.Q5_K)  # lie behind the scale
# Real quantizing to these takes hours. So their blocks are random too, in the types that
# llama-quantize gives a dense model of under 8 layers and grouped queries, with an imatrix.
_MIXES = {
    "IQ2_XS": {"token_embd": "Q2_K", "output": "Q5_K", "attn_v": "Q4_K"},
    "IQ3_XXS": {"token_embd": "IQ3_S", "output": "Q5_K", "attn_v": "Q4_K", "attn_output": "IQ3_S"}
    | dict.fromkeys(("attn_q", "attn_k"), "IQ2_S"),
}
# Each layer adds little to the token's embedding. So tokens stay unlike each other, and spread
# over the experts, where attention's averages would send them all to the same few.
_RESIDUAL_WRITERS = ("attn_output", "ssm_out", "ffn_down", "post_ffw_norm")
_RESIDUAL_GAIN = 0.2


def shapes(config: Json) -> Iterator[tuple[str, Shape]]:
    hidden = config["hidden_size"]
    yield "token_embd.weight", (config["vocab_size"], hidden)
    yield "output_norm.weight", (hidden,)
    if not config["tie_word_embeddings"]:
        yield "output.weight", (config["vocab_size"], hidden)
    for layer in range(config["num_hidden_layers"]):
        for name, shape in _layer(config, layer).items():
            whole = name if name in ("ssm_a", "ssm_dt.bias") else f"{name}.weight"
            yield f"blk.{layer}.{whole}", shape


def _layer(config: Json, layer: int) -> dict[str, Shape]:
    hidden, family = config["hidden_size"], to_gguf.architecture(config)
    norms = {
        "qwen35": ["post_attention_norm"],
        "gemma3": ["post_attention_norm", "ffn_norm", "post_ffw_norm"],
        "qwen3": ["ffn_norm"],
        "qwen3moe": ["ffn_norm"],
    }
    found: dict[str, Shape] = dict.fromkeys(["attn_norm", *norms[family]], (hidden,))
    if family == "qwen35" and config["layer_types"][layer] == "linear_attention":
        heads, size = config["linear_num_value_heads"], config["linear_value_head_dim"]
        channels = 2 * config["linear_num_key_heads"] * config["linear_key_head_dim"] + heads * size
        found |= {
            "attn_qkv": (channels, hidden),
            "attn_gate": (heads * size, hidden),
            "ssm_alpha": (heads, hidden),
            "ssm_beta": (heads, hidden),
            "ssm_conv1d": (channels, config["linear_conv_kernel_dim"]),
            "ssm_a": (heads,),
            "ssm_dt.bias": (heads,),
            "ssm_norm": (size,),
            "ssm_out": (hidden, heads * size),
        }
    else:
        size = config["head_dim"]
        queries, keys = config["num_attention_heads"] * size, config["num_key_value_heads"] * size
        found |= {
            "attn_q": (queries * (2 if family == "qwen35" else 1), hidden),
            "attn_k": (keys, hidden),
            "attn_v": (keys, hidden),
            "attn_q_norm": (size,),
            "attn_k_norm": (size,),
            "attn_output": (hidden, queries),
        }
    if experts := config.get("num_experts"):
        width = config["moe_intermediate_size"]
        found |= dict.fromkeys(("ffn_gate_exps", "ffn_up_exps"), (experts, width, hidden))
        return found | {
            "ffn_gate_inp": (experts, hidden),
            "ffn_down_exps": (experts, hidden, width),
        }
    width = config["intermediate_size"]
    found |= dict.fromkeys(("ffn_gate", "ffn_up"), (width, hidden))
    return found | {"ffn_down": (hidden, width)}


def stored_type(config: Json, name: str, shape: Shape, format: str) -> Type:
    """As llama-quantize has it: the head keeps more bits."""
    if to_gguf.stays_f32(name, shape):
        return Type.F32
    head = "token_embd.weight" if config["tie_word_embeddings"] else "output.weight"
    if name == head and format == "Q4_0":
        return Type.Q8_0 if shape[-1] % 256 else Type.Q6_K
    return Type[_MIXES.get(format, {}).get(name.split(".")[-2], format)]


def values(
    rng: np.random.Generator, config: Json, name: str, shape: Shape, kind: Type
) -> np.ndarray:
    is_gemma = config["model_type"] == "gemma3_text"
    writers = (*_RESIDUAL_WRITERS, "post_attention_norm") if is_gemma else _RESIDUAL_WRITERS
    gain = _RESIDUAL_GAIN if any(part in name for part in writers) else 1.0
    if name == "output_norm.weight":
        # With all signs alike, a tied head would always predict the token that it was given.
        tied_to_large = config["tie_word_embeddings"] and not is_gemma
        gain = 2 / math.sqrt(shape[0]) if tied_to_large else 2
        return rng.choice([-gain, gain], shape).astype(np.float32)
    if len(shape) == 1:
        low, high = (-0.2, -0.01) if name.endswith("ssm_a") else (0.8 * gain, 1.2 * gain)
        return rng.uniform(low, high, shape).astype(np.float32)
    # Embeddings enter the model at a size of about 1. Gemma scales its own up to that.
    spread = 1.0 if name == "token_embd.weight" and not is_gemma else gain / math.sqrt(shape[-1])
    if kind == Type.F32:
        return rng.normal(0, spread, shape).astype(np.float32)
    (block, size), (at, codes) = gguf.GGML_QUANT_SIZES[kind], _BLOCKS[kind]
    count = math.prod(shape) // block
    words = rng.bit_generator.random_raw(-(-count * size // 8))
    blocks = words.view(np.uint16)[: count * size // 2].reshape(count, -1)
    blocks[:, at // 2] &= 0x8000  # The sign stays random, since the codes' mean is not zero.
    blocks[:, at // 2] |= np.float16(spread / codes).view(np.uint16)
    if kind in _MINIMUMS:
        blocks[:, at // 2 + 1] = 0
    return blocks.view(np.uint8).reshape(*shape[:-1], -1)


def tokenizer_metadata(size: int) -> Json:
    """Made-up words pad the vocabulary, so that servers have text to send for every token."""
    folder = Path(snapshot_download(_TOKENIZER, allow_patterns=["*.json"]))
    metadata = to_gguf.tokenizer_metadata(folder, 0)
    padding = range(len(metadata["tokenizer.ggml.tokens"]), size)
    metadata["tokenizer.ggml.tokens"] += [f"Ġw{index}" for index in padding]
    metadata["tokenizer.ggml.token_type"] += [int(gguf.TokenType.NORMAL)] * len(padding)
    return metadata


def mute_all_but_words(head: np.ndarray, metadata: Json) -> None:
    """Zeroes the logits of tokens that could spoil an answer, so that top-k never draws them.

    A control token may end it early. A token outside ASCII may be part of a character, and
    llama.cpp's server answers invalid UTF-8 with an error.
    """
    is_control = np.equal(metadata["tokenizer.ggml.token_type"], gguf.TokenType.CONTROL)
    is_ascii = np.array([t.lstrip("Ġ").isascii() for t in metadata["tokenizer.ggml.tokens"]])
    head[is_control | ~is_ascii] = 0


def write(config: Json, format: str, path: Path) -> None:
    metadata = to_gguf.model_metadata(config) | tokenizer_metadata(config["vocab_size"])
    writer = to_gguf.open_writer(path, metadata)
    tensors = [(*item, stored_type(config, *item, format)) for item in shapes(config)]
    for name, shape, kind in tensors:
        in_bytes = gguf.quant_shape_to_byte_shape(shape, kind)
        writer.add_tensor_info(name, in_bytes, np.dtype(np.uint8), math.prod(in_bytes), kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    rng = np.random.default_rng(0)
    for name, shape, kind in tensors:
        data = values(rng, config, name, shape, kind)
        if name == "output.weight":
            mute_all_but_words(data, metadata)
        writer.write_tensor_data(data)
    writer.close()


if __name__ == "__main__":
    model, format, out = sys.argv[1:]
    if format not in (formats := ("Q4_0", "Q8_0", *_MIXES)):
        sys.exit(f"random weights come as {', '.join(formats)}, not {format}")
    partial = Path(out).with_suffix(".partial")  # An interrupted run must not look whole.
    partial.parent.mkdir(parents=True, exist_ok=True)
    write(CONFIGS[model], format, partial)
    partial.replace(out)
