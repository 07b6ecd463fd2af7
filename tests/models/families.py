"""A tiny random checkpoint of each family, written by transformers."""

import copy
from pathlib import Path

from tests import tiny

WINDOW = {"sliding_window": 40}  # more than a page, and no multiple of one
SLIDING, FULL, LINEAR = "sliding_attention", "full_attention", "linear_attention"
COMMON = {
    "vocab_size": 384,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
    "initializer_range": 0.1,  # large enough that every block shapes the logits
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
_WIDE_HEADS = {"head_dim": 32}  # so that the heads together are wider than the model
_GEMMA4 = {**WINDOW, **_WIDE_HEADS, "global_head_dim": 64, "final_logit_softcapping": 3.0}
MINISTRAL3_ROPE = {
    "rope_type": "yarn",
    "rope_theta": 1e4,
    "factor": 8.0,
    "original_max_position_embeddings": 64,
    "mscale": 1.0,
    "mscale_all_dim": 1.0,
    "llama_4_scaling_beta": 0.5,
}
_QWEN3_5 = {
    **_WIDE_HEADS,
    "num_hidden_layers": 4,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 32,
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 1e5,
        "partial_rotary_factor": 0.25,
        "mrope_section": [2, 1, 1],
        "mrope_interleaved": True,
    },
}
_EXPERTS = {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
_LATENT = {
    "num_key_value_heads": 4,
    "q_lora_rank": 96,
    "kv_lora_rank": 32,
    "qk_nope_head_dim": 32,
    "qk_rope_head_dim": 16,
    "v_head_dim": 64,
    "n_routed_experts": 12,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 32,
}
_SHARED_EXPERT = {**_EXPERTS, "shared_expert_intermediate_size": 64, "intermediate_size": None}
_TWO_MIXERS = {"num_hidden_layers": 2, "layer_types": [LINEAR, FULL]}
_NGRAMS = {"ple_layer_ids": [1], "heads_per_ngram": 1, "ngram_vocab_size_base": 1000}
_NGRAMS |= {"split_ngram_parts": 4}
_QWEN4 = {
    **_QWEN3_5,
    **_TWO_MIXERS,
    "output_gate_type": "sigmoid",
    "hc_lowrank": 32,
    "indexer_n_heads": 16,  # With few, blocks tie at a score of 0, and torch picks any of them.
    "indexer_kv_heads": 1,
    "indexer_head_dim": 16,
    "indexer_budget": 24,
    "indexer_compress_ratio": 4,
}
# What makes Qwen4's other two types of the family qwen4_exp.
QWEN4_MOE = {"model_type": "qwen4_moe_text"}
QWEN4_DENSE = dict.fromkeys(_SHARED_EXPERT | _NGRAMS)
QWEN4_DENSE |= {"model_type": "qwen4_text", "intermediate_size": 96}
_LFM = {"layer_types": ["conv", FULL]}

# Each has a model_type, and what it adds to COMMON. A key that is None there is left out.
FAMILIES = {
    "llama": ("llama", {}),
    "qwen2": ("qwen2", {"tie_word_embeddings": True}),
    "qwen3": ("qwen3", _WIDE_HEADS),
    "mistral": ("mistral", WINDOW),
    "ministral3": ("ministral3", {**_WIDE_HEADS, "rope_parameters": MINISTRAL3_ROPE}),
    "muse_glimmer": ("muse_glimmer_text", {**WINDOW, **_WIDE_HEADS, "output_multiplier": 4.0}),
    "phi3": ("phi3", WINDOW),
    "granite": (
        "granite",
        {
            "embedding_multiplier": 3.0,
            "residual_multiplier": 0.6,
            "attention_multiplier": 0.4,
            "logits_scaling": 2.0,
        },
    ),
    "smollm3": ("smollm3", {"num_hidden_layers": 4}),
    "gpt2": ("gpt2", {"n_inner": 96, "intermediate_size": None, "num_key_value_heads": None}),
    "starcoder2": ("starcoder2", WINDOW),
    "gemma3": (
        "gemma3_text",
        {
            **WINDOW,
            **_WIDE_HEADS,
            "num_hidden_layers": 7,
            "query_pre_attn_scalar": 32,
            "rope_scaling": {"rope_type": "linear", "factor": 8.0},
        },
    ),
    "gemma4": (  # as E2B and E4B
        "gemma4_text",
        {
            **_GEMMA4,
            "num_hidden_layers": 6,
            "layer_types": [SLIDING, FULL, SLIDING, FULL, SLIDING, FULL],
            "num_kv_shared_layers": 2,
            "use_double_wide_mlp": True,
            "vocab_size_per_layer_input": 384,
            "hidden_size_per_layer_input": 32,
        },
    ),
    "gemma4_moe": (  # as 26B-A4B
        "gemma4_text",
        {
            **_GEMMA4,
            "layer_types": [SLIDING, FULL],
            "hidden_size_per_layer_input": 0,
            "attention_k_eq_v": True,
            "num_global_key_value_heads": 1,
            "enable_moe_block": True,
            "num_experts": 6,
            "top_k_experts": 2,
            "moe_intermediate_size": 32,
        },
    ),
    "inkling2": (
        "inkling2_text",
        {
            "intermediate_size": None,
            "unpadded_vocab_size": 384,
            "num_hidden_layers": 3,
            "layer_types": ["hybrid_sliding", "hybrid", "hybrid_sliding"],
            "n_layers_per_attn_res_block": 2,
            **dict.fromkeys(("head_dim", "swa_head_dim"), 32),
            "swa_num_attention_heads": 4,
            "swa_num_key_value_heads": 2,
            "sliding_window_size": 40,
            "d_rel": 8,
            "rel_extent": 50,
            "log_scaling_n_floor": 30,
            "qk_l2_clip_threshold": 4.0,
            "rel_l2_clip_threshold": 2.0,
            "n_routed_experts": 6,
            "num_experts_per_tok": 2,
            "moe_intermediate_size": 32,
            "mlp_gate_softcap": 1.0,
            "mlp_up_softcap": 2.0,
            "final_logit_softcapping": 3.0,
        },
    ),
    "mixtral": ("mixtral", {"num_local_experts": 4}),
    "qwen3_moe": ("qwen3_moe", {**_WIDE_HEADS, **_EXPERTS, "norm_topk_prob": True}),
    "gpt_oss": (
        "gpt_oss",
        {
            **WINDOW,
            **_WIDE_HEADS,
            "num_local_experts": 6,
            "num_experts_per_tok": 3,
            "rope_parameters": {
                "rope_type": "yarn",
                "factor": 4.0,
                "original_max_position_embeddings": 128,
                "beta_fast": 32.0,
                "beta_slow": 1.0,
                "truncate": False,
            },
        },
    ),
    "deepseek_v3": (
        "deepseek_v3",
        {
            **_LATENT,
            "first_k_dense_replace": 1,
            "n_group": 4,
            "topk_group": 2,
            "rope_parameters": {
                "rope_type": "yarn",
                "factor": 4.0,
                "original_max_position_embeddings": 128,
                "mscale": 1.0,
                "mscale_all_dim": 1.0,
            },
        },
    ),
    "glm4_moe_lite": ("glm4_moe_lite", _LATENT),
    "qwen3_5": ("qwen3_5_text", _QWEN3_5),
    "qwen3_5_moe": ("qwen3_5_moe_text", _QWEN3_5 | _SHARED_EXPERT),
    "qwen3_next": (
        "qwen3_next",
        {**_QWEN3_5, **_TWO_MIXERS, **_SHARED_EXPERT, "rope_parameters": None},
    ),
    "qwen4_exp": ("qwen4_exp_text", _QWEN4 | _SHARED_EXPERT | _NGRAMS),
    "nemotron_h": (  # as Nemotron 3 Nano
        "nemotron_h",
        {
            **_WIDE_HEADS,
            "num_hidden_layers": None,
            "hybrid_override_pattern": "ME*M",
            "mamba_num_heads": 4,
            "mamba_head_dim": 32,
            "n_groups": 2,
            "ssm_state_size": 16,
            "n_routed_experts": 6,
            "moe_intermediate_size": 32,
            "moe_shared_expert_intermediate_size": 64,
            "routed_scaling_factor": 2.5,
        },
    ),
    "granite4": (  # as H-Tiny
        "granitemoehybrid",
        {
            "layer_types": ["mamba", "attention"],
            "position_embedding_type": "nope",
            "mamba_n_heads": 4,
            "mamba_n_groups": 2,
            "mamba_d_state": 16,
            "num_local_experts": 6,
            "intermediate_size": 32,
            "shared_intermediate_size": 64,
            "embedding_multiplier": 3.0,
            "residual_multiplier": 0.6,
            "attention_multiplier": 0.4,
            "logits_scaling": 2.0,
        },
    ),
    "lfm2": ("lfm2", {**_LFM, "intermediate_size": 130, "block_multiple_of": 32}),
    "lfm2_moe": ("lfm2_moe", {**_LFM, **_EXPERTS, "num_dense_layers": 1}),
    "lfm3": (
        "lfm3",
        {**WINDOW, **_WIDE_HEADS, "num_hidden_layers": 3, "layer_types": ["conv", SLIDING, FULL]},
    ),
}

WITHOUT_GGUF = {"inkling2", "lfm3"}
"""llama.cpp has no architecture for these."""
WITH_GGUF = [family for family in FAMILIES if family not in WITHOUT_GGUF]

_TOWER = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2}
_SIGLIP = {**_TOWER, "num_hidden_layers": 1, "image_size": 28, "patch_size": 14}
_QWEN_TOWER = {"hidden_size": 32, "intermediate_size": 32, "num_heads": 2, "depth": 1}
_INKLING_TOWER = _TOWER | {"num_hidden_layers": 1, "text_hidden_size": 64}
_INKLING_TOWER |= {"projection_hidden_dim": 32, "posemb_grid_size": 2}
_UNIFIED = {"model_type": "gemma4_unified_text", "hidden_size_per_layer_input": None}
_DEEPSTACK = {**_QWEN_TOWER, "out_hidden_size": 64, "deepstack_visual_indexes": [0]}
_MROPE = {
    "rope_parameters": {"rope_theta": 1e5, "mrope_section": [6, 5, 5], "mrope_interleaved": True}
}
_WHISPER = {"d_model": 32, "encoder_ffn_dim": 32, "encoder_attention_heads": 2, "encoder_layers": 1}

# Multimodal models by model_type. Each has a family, what it changes in that, and a tower.
WRAPPERS = {
    "gemma3": ("gemma3", {}, _SIGLIP),
    "gemma4": ("gemma4", {}, {**_TOWER, "num_hidden_layers": 1}),
    "gemma4_unified": ("gemma4", _UNIFIED, {"mm_embed_dim": 32}),
    "idefics3": ("llama", {}, _SIGLIP),
    "inkling2": ("inkling2", {}, _INKLING_TOWER),
    "smolvlm": ("llama", {}, _SIGLIP),
    "mistral3": ("mistral", {}, {**_SIGLIP, "model_type": "pixtral"}),
    "muse_glimmer": ("muse_glimmer", {}, {**_TOWER, "num_hidden_layers": 1}),
    "qwen2_audio": ("qwen2", {}, _WHISPER),
    "qwen3_vl": ("qwen3", {"model_type": "qwen3_vl_text", **_MROPE}, _DEEPSTACK),
    "qwen3_vl_moe": (
        "qwen3_moe",
        {"model_type": "qwen3_vl_moe_text", "moe_intermediate_size": 96, **_MROPE},
        _DEEPSTACK,
    ),
    "qwen3_5": ("qwen3_5", {}, {**_QWEN_TOWER, "out_hidden_size": 64}),
    "qwen3_5_moe": ("qwen3_5_moe", {}, {**_QWEN_TOWER, "out_hidden_size": 64}),
    "qwen4": ("qwen4_exp", QWEN4_DENSE, {**_QWEN_TOWER, "out_hidden_size": 64}),
    "qwen4_moe": ("qwen4_exp", QWEN4_MOE, {**_QWEN_TOWER, "out_hidden_size": 64}),
    "qwen4_exp": ("qwen4_exp", {}, {**_QWEN_TOWER, "out_hidden_size": 64}),
}


def given(family, **overrides):
    """Only what a config has to say, where transformers would write every default too."""
    model_type, own = FAMILIES[family]
    values = {"model_type": model_type} | COMMON | own | overrides
    return copy.deepcopy({key: value for key, value in values.items() if value is not None})


def config(family, **overrides):
    import transformers

    return transformers.AutoConfig.for_model(**given(family, **overrides))


def randomize(model):
    """Vectors start as ones or zeros, which would hide their being ignored."""
    import torch

    with torch.no_grad():
        for name, values in model.state_dict().items():
            if name.endswith(("sinks", "dt_bias")):
                values.normal_(std=1.5)
            elif name.endswith("_input.query"):
                values.normal_(std=2)
            elif name.endswith(("norm.scale", "static_weight", "position_bias.proj")):
                values.add_(torch.randn_like(values) / 2)
            elif name.endswith("A_log"):
                values.uniform_(-5, 1)  # from heads that remember a whole prompt to quick ones
            elif name.endswith("gate_up_proj_bias"):
                values.normal_(std=4)  # reaches gpt-oss's limit
            elif name.endswith("bias"):
                values.normal_(std=0.1)
            elif "q_norm" in name and model.config.model_type.startswith("gemma4"):
                values.uniform_(0.1, 0.4)  # Nothing else scales its attention down.
            elif "post_operator_norm" in name or "post_ffn_norm" in name:
                # Gains near 1 would drown LFM3's embeddings, which nothing scales up.
                values.uniform_(0.2, 0.6).mul_(model.config.initializer_range)
            elif values.ndim == 1 and values.is_floating_point():
                values.add_(torch.rand_like(values) - 0.5)
            elif "conv1d" in name or ".conv.conv." in name:
                values.normal_(std=0.5)
            elif name.endswith("down_proj") and model.config.model_type == "gpt_oss":
                values.normal_(std=0.01)  # Its inputs are large.
    return model


def save(model, path, **options):
    import transformers

    model.save_pretrained(path, **options)
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=tiny.byte_level_tokenizer(model.config.get_text_config().vocab_size),
        bos_token="<|im_start|>",
        eos_token="<|im_end|>",
        chat_template=tiny.CHATML,
    ).save_pretrained(path)
    return Path(path)


def model(family, **overrides):
    import torch
    import transformers

    if family == "muse_glimmer":  # transformers has its head only in the multimodal model
        made = wrapper(family, **overrides)
        del made.model.vision_tower, made.model.vision_adapter, made.model.vision_projection
        return made
    torch.manual_seed(0)
    return randomize(transformers.AutoModelForCausalLM.from_config(config(family, **overrides)))


def wrapper(model_type, /, **overrides):
    """A multimodal model. `overrides` are for its text config."""
    import torch
    import transformers

    family, changes, tower = WRAPPERS[model_type]
    hears = model_type == "qwen2_audio"
    parts = {"text_config": given(family, **changes | overrides), "pad_token_id": 0}
    parts["audio_config" if hears else "vision_config"] = dict(tower)
    if model_type == "muse_glimmer":
        parts |= {"out_hidden_size": 128, "projector_hidden_size": 32}
    kind = transformers.AutoModelForSeq2SeqLM if hears else transformers.AutoModelForImageTextToText
    torch.manual_seed(0)
    return randomize(
        kind.from_config(transformers.AutoConfig.for_model(model_type, **parts))
    ).eval()


def write_folder(path, family, **overrides):
    return save(model(family, **overrides), path)


def transformers_logits(folder, tokens):
    import torch
    import transformers

    wrapped = transformers.AutoConfig.from_pretrained(folder).model_type == "muse_glimmer"
    kind = (
        transformers.AutoModelForImageTextToText if wrapped else transformers.AutoModelForCausalLM
    )
    model = kind.from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager", experts_implementation="eager"
    )
    with torch.no_grad():
        return model(torch.tensor([tokens]), use_cache=False).logits[0].numpy()
