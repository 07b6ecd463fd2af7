"""Each family's GGUF file against its folder. `make agree` checks the files against llama.cpp."""

from functools import cache

import gguf
import numpy as np
import pytest
import torch

from benchmarks import to_gguf
from tests import tiny
from tests.devices.networks import outputs, start
from tests.models import families
from tokenmill import models
from tokenmill.checkpoints import open_checkpoint
from tokenmill.errors import ModelError

TOKENS = np.random.default_rng(0).integers(384, size=48).tolist()  # more than the window
LONGROPE = {
    "original_max_position_embeddings": 64,
    "rope_parameters": {
        "rope_type": "longrope",
        "partial_rotary_factor": 0.75,
        "short_factor": [1.0] * 6,
        "long_factor": [1.0, 2.0, 4.0] * 2,
    },
}


@pytest.fixture(scope="module")
def folder_of(tmp_path_factory):
    return cache(lambda family: families.write_folder(tmp_path_factory.mktemp(family), family))


@pytest.fixture
def write(folder_of, tmp_path):
    def write(family, *args, **options):
        return tiny.write_gguf(folder_of(family), tmp_path / "m.gguf", *args, **options)

    return write


def logits(path):
    checkpoint = open_checkpoint(path)
    network = models.build(checkpoint.config, checkpoint.tensors)
    return outputs(start(network, weights="f32", device="reference"), TOKENS)


def assert_same_logits(file, folder):
    expected = logits(folder)
    np.testing.assert_allclose(logits(file), expected, atol=1e-4 * np.abs(expected).max(), rtol=0)


def weights(path):
    return {name: t.floats().tolist() for name, t in open_checkpoint(path).tensors.items()}


@pytest.mark.parametrize("family", families.WITH_GGUF)
def test_a_file_gives_the_logits_of_its_folder(folder_of, write, family):
    assert_same_logits(write(family), folder_of(family))


def test_phi_gets_its_rope_factors_from_tensors(tmp_path):
    folder = families.write_folder(tmp_path / "m", "phi3", **LONGROPE)
    assert_same_logits(tiny.write_gguf(folder, tmp_path / "m.gguf"), folder)


@pytest.mark.parametrize(
    ("family", "format"), [("qwen3_5_moe", "Q4_0"), ("gemma4_moe", "Q8_0"), ("qwen4_exp", "Q4_0")]
)
def test_quantized_experts_give_the_logits_of_their_values(tmp_path, family, format):
    model, kind = families.model(family), gguf.GGMLQuantizationType[format]
    for values in model.state_dict().values():
        if values.ndim > 1 and values.shape[-1] % 32 == 0:  # Rounding again then changes nothing.
            values.copy_(torch.tensor(gguf.dequantize(gguf.quantize(values.numpy(), kind), kind)))
    folder = families.save(model, tmp_path / "m")
    file = tiny.write_gguf(folder, tmp_path / "m.gguf", format)
    experts = open_checkpoint(file).tensors["model.layers.1.mlp.experts.up_proj.weight"]
    assert (experts.format, experts.shape) == (format, (6, 32, 64))
    assert_same_logits(file, folder)


@pytest.mark.parametrize(("start", "stop"), [(0, 0), (5, 6), (31, 33), (32, 64), (20, 192)])
def test_a_range_of_rows_may_cut_through_fused_experts(folder_of, write, start, stop):
    fused = to_gguf.convert(folder_of("gemma4_moe"))[1]["blk.0.ffn_gate_up_exps.weight"]
    up = open_checkpoint(write("gemma4_moe")).tensors["model.layers.0.mlp.experts.up_proj.weight"]
    np.testing.assert_array_equal(up.floats(start, stop), fused[:, 32:].reshape(-1, 64)[start:stop])


@pytest.mark.parametrize("family", ["llama", "qwen2", "qwen3_5"])
def test_fused_q_k_and_v_are_parted(folder_of, write, family):
    expected = weights(write(family, "Q8_0"))
    arrays, changes = to_gguf.convert(folder_of(family))[1], {}
    for name in (name for name in arrays if ".attn_q." in name):
        parts = [name.replace("_q.", f"_{part}.") for part in "qkv"]
        changes |= dict.fromkeys(parts)
        changes[name.replace("_q.", "_qkv.")] = np.concatenate([arrays[part] for part in parts])
    assert changes and weights(write(family, "Q8_0", tensors=changes)) == expected


def test_unused_parts_are_left_out_and_logged_at_every_start(write, caplog):
    plain = open_checkpoint(write("qwen3_5"))
    metadata = {
        "qwen35.block_count": 5,
        "qwen35.nextn_predict_layers": 1,
        "qwen35.attention.recurrent_layers": [True, True, True, False, False],
        "qwen35.vision.block_count": 1,
    }
    extra = ["blk.4.attn_norm.weight", "blk.4.nextn.enorm.weight", "v.post_ln.weight"]
    path = write("qwen3_5", metadata=metadata, tensors=dict.fromkeys(extra, np.ones(64)))
    opened = [open_checkpoint(path) for _ in range(2)][-1]
    assert (opened.config, opened.tensors.keys()) == (plain.config, plain.tensors.keys())
    assert caplog.text.count("multi-token layers or its image or audio encoder") == 2


@pytest.mark.parametrize(("base", "window"), [(1e4, 4096), (1e6, None)])
def test_only_the_first_mistral_7b_gets_the_window_that_no_file_stores(write, base, window):
    sizes = {"block_count": 32, "embedding_length": 4096, "feed_forward_length": 14336}
    metadata = {f"llama.{key}": value for key, value in (sizes | {"rope.freq_base": base}).items()}
    norms = {f"blk.{layer}.attn_norm.weight": np.ones(64) for layer in range(32)}
    config = open_checkpoint(write("llama", metadata=metadata, tensors=norms)).config
    assert config.get("sliding_window") == window


@pytest.mark.parametrize(
    ("family", "metadata"),
    [
        ("gpt_oss", {"general.architecture": "gptoss"}),
        ("llama", {"general.architecture": "mistral3", "tokenizer.ggml.add_padding_token": False}),
        ("gemma3", {"gemma3.rope.freq_base": None}),
    ],
)
def test_ollamas_own_forms_are_refused_by_name(write, family, metadata):
    with pytest.raises(ModelError, match="is Ollama's own variant of"):
        open_checkpoint(write(family, metadata=metadata))


def test_gemma_4_with_ollamas_names_and_ends_gives_the_same_logits(folder_of, write):
    arrays, changes = to_gguf.convert(folder_of("gemma4_moe"))[1], {}
    for name in (name for name in arrays if name.endswith("ffn_down_exps.scale")):
        own = name.replace("ffn_down_exps.scale", "ffn_gate_inp.per_expert_scale")
        changes |= {name: None, own: arrays[name]}
    ends = {"tokenizer.ggml.eos_token_ids": [2, 9]}
    file = write("gemma4_moe", metadata=ends, tensors=changes)
    assert changes and {2, 9} <= open_checkpoint(file).end_tokens
    assert_same_logits(file, folder_of("gemma4_moe"))


def test_only_the_deepest_gemma_3_scales_queries_by_its_width(write):
    def scalar(layers):
        path = write("gemma3", metadata={"gemma3.block_count": layers})
        return open_checkpoint(path).config["query_pre_attn_scalar"]

    assert (scalar(48), scalar(62)) == (32, 16)


@pytest.mark.parametrize(
    ("family", "key", "value"),
    [
        ("gemma3", "gemma3.attn_logit_softcapping", 50.0),
        ("gemma4", "gemma4.attention.head_count_kv", [2, 2, 1, 2, 2, 2]),
        ("gemma4", "gemma4.feed_forward_length", [96, 96, 96, 96, 96, 192]),
        ("gemma4", "gemma4.attention.shared_kv_layers", 6),
        ("gemma4", "gemma4.rope.dimension_count_swa", 16),
        ("granite", "granite.rope.scaling.finetuned", False),
        ("granite", "granite.expert_count", 8),
        ("gpt2", "gpt2.attention.head_count_kv", 2),
        ("gpt_oss", "gpt-oss.rope.scaling.yarn_log_multiplier", 0.1),
        ("gpt_oss", "gpt-oss.rope.freq_base_swa", 100.0),
        ("qwen3_moe", "qwen3moe.expert_gating_func", 2),
        ("qwen3_moe", "qwen3moe.expert_weights_scale", 2.5),
        ("qwen3_5", "qwen35.rope.dimension_count", 64),
        ("nemotron_h", "nemotron_h_moe.expert_used_count", [0, 2, 0, 3]),  # as in Puzzle
        ("granite4", "granitehybrid.attention.head_count_kv", [1, 2]),
        ("lfm2", "lfm2.attention.causal", False),
        ("qwen4_exp", "qwen4exp.attention.compress_ratios", [2, 4]),
        ("qwen4_exp", "qwen4exp.ple.layers", [0, 1]),
    ],
)
def test_a_key_that_is_not_honoured_is_refused_by_name(write, family, key, value):
    with pytest.raises(ModelError, match=f"{key} = .* is not supported"):
        open_checkpoint(write(family, metadata={key: value}))


@pytest.mark.parametrize(
    ("family", "name", "array", "cause"),
    [
        ("gemma4", "rope_freqs.weight", None, "lacks 'rope_freqs.weight'"),
        ("gemma4", "rope_freqs.weight", np.ones(5), r"shape \(5,\)"),
        ("gemma4_moe", "blk.0.ffn_gate_up_exps.weight", np.ones((6, 3, 64)), "has the shape"),
        ("qwen2", "blk.0.attn_qkv.weight", np.ones((128, 64)), "both fused and apart"),
        ("qwen2", "blk.0.attn_qkv.weight", np.ones((64, 64)), "has the shape"),
        ("qwen3_moe", "blk.0.ffn_down_exps.scale", np.ones(6), "scale' is not supported"),
        ("qwen3_5", "blk.0.ssm_a", np.ones(4), "must be negative"),
    ],
)
def test_an_impossible_tensor_is_named(write, family, name, array, cause):
    with pytest.raises(ModelError, match=cause):
        weights(write(family, tensors={name: array}))
