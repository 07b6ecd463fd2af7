"""Vision models at their published sizes, from transformers' shapes and no weights."""

import numpy as np
import pytest
import torch
import transformers

from tokenmill import models
from tokenmill.graph.tensor import Tensor
from tokenmill.graph.trace import check_context, trace_decoder, trace_encoder
from tokenmill.media.pictures import Picture
from tokenmill.models.config import Config
from tokenmill.models.towers import TOWERS


def sizes(width, inner, layers, heads, kv_heads=None, **others):
    keys = "hidden_size intermediate_size num_hidden_layers num_attention_heads num_key_value_heads"
    return (
        dict(zip(keys.split(), (width, inner, layers, heads, kv_heads or heads), strict=True))
        | others
    )


_LARGE_GEMMA4 = {"hidden_size_per_layer_input": 0, "attention_k_eq_v": True, "sliding_window": 1024}
_LARGE_GEMMA4 |= {"use_bidirectional_attention": "vision"}
_QWEN = {"size": {"shortest_edge": 1 << 16, "longest_edge": 1 << 24}}

# The model's type, its text and vision configs, its processor, and a 12 MP photograph's tokens.
MODELS = {
    "gemma-3-4b": (
        "gemma3",
        sizes(2560, 10240, 34, 8, 4, sliding_window=1024),
        sizes(1152, 4304, 27, 16, image_size=896, patch_size=14, vision_use_head=False),
        {"size": {"height": 896, "width": 896}},
        256,
    ),
    "gemma-4-E2B": (
        "gemma4",
        sizes(1536, 6144, 35, 8, 1, num_kv_shared_layers=20, use_double_wide_mlp=True),
        {"use_clipped_linears": True},
        {},
        266,
    ),
    "gemma-4-12B": (
        "gemma4_unified",
        sizes(3840, 15360, 48, 16, 8, num_global_key_value_heads=1, **_LARGE_GEMMA4),
        {},
        {},
        266,
    ),
    "gemma-4-31B": (
        "gemma4",
        sizes(5376, 21504, 60, 32, 16, num_global_key_value_heads=4, **_LARGE_GEMMA4),
        sizes(1152, 4304, 27, 16, head_dim=72, standardize=True),
        {},
        266,
    ),
    "Qwen3-VL-8B": (
        "qwen3_vl",
        sizes(4096, 12288, 36, 32, 8),
        {"out_hidden_size": 4096},
        _QWEN,
        4015,
    ),
    "Qwen3-VL-30B-A3B": (
        "qwen3_vl_moe",
        sizes(2048, 6144, 48, 32, 4, head_dim=128, num_experts=128, moe_intermediate_size=768),
        {"out_hidden_size": 2048},
        _QWEN,
        4015,
    ),
    "transformers' Qwen4": ("qwen4", {"hidden_size": 4096}, {"out_hidden_size": 4096}, _QWEN, 4015),
}


def zeros(name, shape):
    def read(start, stop):
        return np.zeros((stop - start, 2 * shape[-1]), np.uint8)

    return Tensor(name, "BF16", shape, read)


@pytest.mark.parametrize("name", MODELS)
def test_a_published_size_loads_by_shapes_alone(name, caplog):
    model_type, text, vision, settings, tokens = MODELS[name]
    config = transformers.AutoConfig.for_model(model_type, text_config=text, vision_config=vision)
    with torch.device("meta"):
        shapes = transformers.AutoModelForImageTextToText.from_config(config).state_dict()
    tensors = {key: zeros(key, tuple(values.shape) or (1,)) for key, values in shapes.items()}

    caplog.clear()
    decoder = trace_decoder(models.build(config.to_dict(), tensors))
    tower = TOWERS[model_type](Config(config.to_dict()), Config(settings), tensors)
    check_context(graph := trace_encoder(tower), tower.context)
    assert not caplog.messages
    assert sum(x.width for x in graph.outputs.values()) == decoder.inputs["floats"].width
    [run] = tower.lay_out(Picture(b"", (4000, 3000), None), small=False).pieces
    assert run.length == tokens
    assert bool(tower.bidirectional) == ("gemma" in name and "E2B" not in name)
