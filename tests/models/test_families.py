"""Each family, and each option that changes its arithmetic, against transformers."""

import numpy as np
import pytest
import transformers

from tests.models import families
from tests.models.families import FULL, LINEAR, SLIDING, WINDOW, transformers_logits
from tests.models.running import TOKENS, assert_close, build, logits
from tokenmill import models
from tokenmill.checkpoints import open_checkpoint

ODD_SIZES = {"hidden_size": 52, "intermediate_size": 75, "head_dim": 10, "vocab_size": 389}
ODD_LATENT = {"kv_lora_rank": 41, "qk_nope_head_dim": 7, "qk_rope_head_dim": 6, "v_head_dim": 9}
CHOSEN_WINDOW = {**WINDOW, "use_sliding_window": True}
VARIANTS = [
    ("llama", {"tie_word_embeddings": True, "attention_bias": True, "mlp_bias": True}),
    ("llama", {"num_key_value_heads": 1, "hidden_act": "gelu", **WINDOW}),  # It has no window.
    ("llama", ODD_SIZES),
    ("qwen2", WINDOW),  # which is not in use
    ("qwen2", {**CHOSEN_WINDOW, "max_window_layers": 1}),
    ("qwen3", {**CHOSEN_WINDOW, "layer_types": [SLIDING, FULL], "attention_bias": True}),
    ("mistral", {"layer_types": [FULL, SLIDING], "head_dim": 32}),
    ("phi3", {"partial_rotary_factor": 0.75, "sliding_window": 262144}),  # as Phi-4-mini
    ("granite", {"attention_bias": True, "mlp_bias": True}),
    ("smollm3", {**CHOSEN_WINDOW, "no_rope_layer_interval": 2}),
    ("smollm3", {"no_rope_layers": [0, 1, 1, 1]}),
    ("gpt2", {"scale_attn_by_inverse_layer_idx": True, "n_inner": None}),
    ("gpt2", {"scale_attn_weights": False, "tie_word_embeddings": False}),
    ("starcoder2", {"use_bias": False, "norm_epsilon": 0.01}),
    ("gemma3", {"sliding_window_pattern": 2, "num_hidden_layers": 2, "query_pre_attn_scalar": 9}),
    ("gemma3", {"final_logit_softcapping": 2.0, "rope_local_base_freq": 50.0, "rope_theta": 900.0}),
    ("gemma4", {"attention_k_eq_v": True, "use_bidirectional_attention": "vision"}),
    ("gemma4_moe", {"layer_types": None, "attention_k_eq_v": False, "global_head_dim": 512}),
    ("mixtral", {**WINDOW, **ODD_SIZES}),
    ("qwen3_moe", {**CHOSEN_WINDOW, "norm_topk_prob": None, "mlp_only_layers": [1]}),
    ("qwen3_moe", {"decoder_sparse_step": 2}),
    ("deepseek_v3", {**ODD_LATENT, "attention_bias": True, "norm_topk_prob": False}),
    ("deepseek_v3", {"rope_interleave": False, "n_shared_experts": 2, "first_k_dense_replace": 0}),
    ("glm4_moe_lite", {"mlp_layer_types": ["sparse", "dense"], "n_group": 2}),
    ("gpt_oss", {"swiglu_limit": 2.0, "swiglu_alpha": 1.2, "rope_parameters": None}),
    ("qwen3_5", {"layer_types": [FULL, LINEAR], "num_hidden_layers": 2, "rms_norm_eps": 0.01}),
    ("qwen3_5", {"full_attention_interval": 2, "rope_parameters": None, "head_dim": 256}),
    (
        "qwen3_5",
        {"linear_key_head_dim": 16, "linear_num_value_heads": 6, "linear_conv_kernel_dim": 3},
    ),
    ("qwen3_next", {"mlp_only_layers": [0], "intermediate_size": 96, "norm_topk_prob": False}),
    ("nemotron_h", {"hybrid_override_pattern": "M-*", "mamba_head_dim": 40, "mlp_bias": True}),
    ("nemotron_h", {"moe_latent_size": 32, "n_group": 3, "topk_group": 2, "norm_topk_prob": False}),
    ("granite4", {"num_local_experts": 0, "layer_types": None, "time_step_limit": [0.1, 1.0]}),
    ("granite4", {"position_embedding_type": "rope", "layer_types": [FULL, FULL]}),
    ("lfm2", {"full_attn_idxs": [0], "layer_types": None, "conv_bias": True, "block_ff_dim": 144}),
    ("lfm2_moe", {"use_expert_bias": False, "norm_topk_prob": False, "routed_scaling_factor": 2.0}),
    (
        "lfm3",
        {
            "use_sandwich_norm": False,
            "use_attention_gate": False,
            "layer_types": None,
            "num_hidden_layers": 5,
        },
    ),
]
LARGE_VARIANTS = [
    ("ministral3", {"rope_parameters": None, "num_key_value_heads": 1, **WINDOW}),
    ("muse_glimmer", {"layer_rope_theta": [0, 1e4], "post_norm_eps": 0.1, "attention_bias": True}),
    ("muse_glimmer", {**ODD_SIZES, "num_hidden_layers": 5, "qk_scale_factor": 2.0}),
    (
        "inkling2",
        {**ODD_SIZES, "swa_head_dim": 12, "swa_num_attention_heads": 3, "d_rel": 3}
        | {"swa_num_key_value_heads": 1, "sconv_kernel_size": 3, "num_hidden_layers": 4}
        | {"layer_types": ["hybrid", "hybrid_sliding", "hybrid", "hybrid"]}
        | {"n_layers_per_attn_res_block": 1},
    ),
]
"""These run in `make test-large`, to keep `make test` short."""


def assert_matches_transformers(folder, family, overrides):
    want = transformers_logits(folder, TOKENS)
    for device in ("reference", "cpu"):
        assert_close(logits(build(folder), device=device), want)
    # Published configs are as terse as this one, and have its older keys.
    terse = models.build(families.given(family, **overrides), open_checkpoint(folder).tensors)
    assert_close(logits(terse), want)


@pytest.mark.parametrize("family", families.FAMILIES)
def test_a_family_matches_transformers(folder_of, family):
    assert_matches_transformers(folder_of(family), family, {})


@pytest.mark.parametrize(
    ("family", "overrides"),
    [*VARIANTS, *(pytest.param(*each, marks=pytest.mark.large) for each in LARGE_VARIANTS)],
    ids=[f"{name} {next(iter(own))}" for name, own in VARIANTS + LARGE_VARIANTS],
)
def test_an_option_matches_transformers(tmp_path, family, overrides):
    folder = families.write_folder(tmp_path, family, **overrides)
    assert_matches_transformers(folder, family, overrides)


@pytest.mark.parametrize("model_type", models.DECODERS)
def test_defaults_are_those_of_transformers(model_type):
    family = models.DECODERS[model_type]
    # Qwen's configs show the size of their window only when it is in use.
    config = transformers.AutoConfig.for_model(model_type, use_sliding_window=True)
    theirs = {family.keys.get(key, key): value for key, value in config.to_dict().items()}
    if "mrope_section" in family.defaults:  # Its default is in the model, not in the config.
        rope = transformers.models.qwen3_5.modeling_qwen3_5.Qwen3_5TextRotaryEmbedding(config)
        if model_type.startswith("qwen3_vl"):
            rope = transformers.models.qwen3_vl.modeling_qwen3_vl.Qwen3VLTextRotaryEmbedding(config)
        theirs["mrope_section"] = rope.mrope_section
    usual = {"max_position_embeddings": 2048, "rms_norm_eps": 1e-6, "tie_word_embeddings": False}
    for key, value in (usual | family.defaults).items():
        if not key.startswith(("rope_", "global_", "partial_")):  # The terse configs cover these.
            assert theirs.get(key, 0) == value, key


@pytest.mark.parametrize(("weights", "error"), [("f16", 0.003), ("q8", 0.04), ("q4", 0.4)])
def test_fewer_bits_stay_near_on_odd_sizes(isa, tmp_path, weights, error):
    folder = families.write_folder(tmp_path, "llama", **ODD_SIZES)
    want, got = (
        transformers_logits(folder, TOKENS),
        logits(build(folder), weights=weights, device="cpu"),
    )
    assert 0 < np.std(got - want) < error * np.std(want)


@pytest.mark.parametrize("family", ["gpt2", "gemma4", "gemma4_moe", "gpt_oss", "qwen3_5_moe"])
def test_eight_bits_stay_near(folder_of, family):
    network = build(folder_of(family))
    want, got = logits(network), logits(network, weights="q8", device="cpu")
    # The median, since a little noise sends a few tokens to other experts.
    assert 0 < np.median(abs(got - want)) < 0.15 * np.std(want)


@pytest.mark.parametrize("family", families.FAMILIES)
def test_every_tensor_is_used_and_each_matrix_has_its_own_name(folder_of, family, caplog):
    names = [matrix.name for matrix in build(folder_of(family)).matrices]
    assert len(set(names)) == len(names)
    assert not caplog.messages
