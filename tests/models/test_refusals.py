"""What cannot run as declared is refused, with its cause."""

import json

import numpy as np
import pytest

import tokenmill
from tests.devices.networks import floats
from tests.models.running import build
from tokenmill.errors import ModelError

KNOWN = "is not supported; known families: .*gemma3, .*llama, .*qwen3_5"
CASES = [
    ("llama", {"model_type": "mamba"}, f"'mamba' {KNOWN}"),
    ("llama", {"model_type": "mistral3", "text_config": {"model_type": "x"}}, f"'x' {KNOWN}"),
    ("llama", {"model_type": "gemma3", "text_config": 3}, "text_config must be an object"),
    ("llama", {"hidden_act": "xielu"}, "hidden_act 'xielu' is not supported; known: silu"),
    ("llama", {"is_causal": False}, f"is_causal set to False {KNOWN}"),
    ("llama", {"quantization_config": {"bits": 4}}, "quantization_config"),
    ("llama", {"quantization_config": {"quant_method": "mxfp4"}}, "quantization_config"),
    ("gpt_oss", {"quantization_config": {"quant_method": "fp8"}}, "quantization_config"),
    ("llama", {"rope_scaling": {"rope_type": "spiral"}}, "'spiral' is not supported"),
    ("llama", {"rope_scaling": {"rope_type": "linear"}}, "factor must be a positive number"),
    ("llama", {"rope_scaling": "linear"}, "rope_scaling must be an object"),
    ("llama", {"rope_divisors": [1.0]}, "list of 8 numbers"),
    ("llama", {"rope_parameters": {"partial_rotary_factor": 3}}, "cannot turn 48"),
    ("llama", {"partial_rotary_factor": 0.5}, "llama with partial_rotary_factor set to 0.5"),
    ("llama", {"final_logit_softcapping": 1}, "llama with final_logit_softcapping set to 1"),
    ("llama", {"residual_multiplier": 0.5}, "llama with residual_multiplier"),
    ("llama", {"num_kv_shared_layers": 1}, "llama with num_kv_shared_layers set to 1"),
    ("llama", {"layer_types": ["linear_attention"] * 2}, "'linear_attention' is not supported"),
    ("mixtral", {"norm_topk_prob": False}, "mixtral with norm_topk_prob"),
    ("llama", {"rms_norm_eps": 1e300}, "rms_norm_eps must be"),
    ("llama", {"rms_norm_eps": 10**400}, "rms_norm_eps must be"),
    ("llama", {"hidden_size": 65}, r"has the shape \(384, 64\)"),
    ("llama", {"vocab_size": 10**12}, "vocab_size must be"),
    ("llama", {"num_hidden_layers": 3}, "lacks the tensor model.layers.2"),
    ("llama", {"num_key_value_heads": 3}, "cannot share"),
    ("llama", {"rms_norm_eps": "small"}, "rms_norm_eps"),
    ("mistral", {"sliding_window": -1}, "sliding_window must be"),
    ("ministral3", {"rope_parameters": {"llama_4_scaling_beta": "x"}}, "llama_4_scaling_beta must"),
    ("qwen3", {"layer_types": ["chunked_attention"] * 2}, "'chunked_attention' is not supported"),
    ("qwen3", {"layer_types": ["full_attention"]}, "layer_types must be a list of at least 2"),
    ("smollm3", {"no_rope_layers": 1}, "no_rope_layers must be a list"),
    ("gpt2", {"add_cross_attention": True}, f"add_cross_attention set to True {KNOWN}"),
    ("gpt2", {"n_positions": 513}, r"wpe.weight has the shape \(512, 64\)"),
    ("gemma3", {"attn_logit_softcapping": 50.0}, f"attn_logit_softcapping set to 50.0 {KNOWN}"),
    ("gemma3", {"use_bidirectional_attention": True}, "use_bidirectional_attention set to True"),
    ("gemma3", {"hidden_activation": "mish"}, "hidden_activation 'mish'"),
    ("gemma4", {"use_bidirectional_attention": "all"}, "use_bidirectional_attention set to 'all'"),
    ("gemma4", {"num_kv_shared_layers": 5}, "leaves layer 1 no full_attention cache"),
    ("gemma4", {"num_kv_shared_layers": 6}, "num_kv_shared_layers must be from 0 to 5"),
    ("gemma4", {"per_layer_config": {"00": {"sliding_window": 8}}}, "may not set sliding_window"),
    ("deepseek_v3", {"scoring_func": "softmax"}, "scoring_func set to 'softmax'"),
    ("deepseek_v3", {"topk_group": 5}, "topk_group must be from 1 to 4"),
    ("glm4_moe_lite", {"mlp_layer_types": ["dense", "x"]}, "mlp_layer_types 'x' is not supported"),
    ("inkling2", {"scoring_func": "relu"}, "scoring_func set to 'relu' is not supported"),
    ("inkling2", {"unpadded_vocab_size": 385}, r"has the shape \(384, 64\)"),
    ("inkling2", {"model_type": "inkling2_loop"}, f"'inkling2_loop' {KNOWN}"),
    ("mixtral", {"num_experts_per_tok": 5}, "num_experts_per_tok must be from 1 to 4"),
    ("mixtral", {"num_local_experts": 5}, r"gate.weight has the shape \(4, 64\)"),
    ("qwen3_5", {"linear_num_key_heads": 3}, "4 value heads cannot share 3 key heads"),
    ("qwen3_5", {"linear_conv_kernel_dim": 5}, "conv1d.weight has the shape"),
    ("qwen4_exp", {"indexer_kv_heads": 2}, "indexer_kv_heads set to 2 is not supported"),
    ("qwen4_exp", {"indexer_budget": 25}, "must divide its indexer_budget"),
    ("qwen4_exp", {"indexer_head_dim": 4}, "RoPE turns 8 elements"),
    ("qwen4_exp", {"output_gate_type": "relu"}, "output_gate_type 'relu' is not supported"),
    ("qwen4_exp", {"ple_layer_ids": [3]}, "ple_layer_ids must be from 1 to 2"),
    ("qwen4_exp", {"ple_layer_ids": []}, r"layers\.0\.ple\..* is not supported"),
    ("qwen4_exp", {"layer_multipliers": [1, 2, -3]}, "layer_multipliers must be 3 integers"),
    ("nemotron_h", {"n_groups": 3}, "4 Mamba heads do not form 3 equal groups"),
    ("nemotron_h", {"layers_block_type": None, "hybrid_override_pattern": "X"}, "'X' is not"),
    ("nemotron_h", {"mamba_hidden_act": "gelu"}, "mamba_hidden_act set to 'gelu'"),
    ("granite4", {"time_step_limit": [1, 0]}, "time_step_limit must be a range"),
    ("granite4", {"position_embedding_type": "alibi"}, "position_embedding_type 'alibi'"),
    ("lfm2", {"architectures": ["Lfm2BidirectionalModel"]}, "attends in both directions"),
]


@pytest.mark.parametrize(
    ("family", "config", "message"), CASES, ids=[json.dumps(case[1])[:40] for case in CASES]
)
def test_a_config_that_cannot_run_is_refused_by_name(folder_of, family, config, message):
    with pytest.raises(ModelError, match=message):
        build(folder_of(family), config)


@pytest.mark.parametrize(
    ("family", "name", "shape", "format", "message"),
    [
        ("gemma4", "model.embed_tokens_per_layer", (100, 192), "F32", r"needs \(384, 192\)"),
        ("qwen3_moe", "model.layers.0.mlp.experts.3.up_proj", (32, 64), "F16", "different types"),
        ("gpt2", "transformer.h.0.attn.c_proj", (64, 64), "Q8_0", "cannot be transposed"),
    ],
)
def test_a_tensor_that_does_not_fit_is_refused(folder_of, family, name, shape, format, message):
    with pytest.raises(ModelError, match=message):
        build(folder_of(family), tensors={f"{name}.weight": floats(np.ones(shape), format)})


@pytest.mark.parametrize("device", ["cpu", "reference"])
def test_learned_positions_bound_the_context(folder_of, device):
    with pytest.raises(ModelError, match=r"513 tokens is too long: .* only 512 positions"):
        tokenmill.load(folder_of("gpt2"), ctx_size=513, device=device)
