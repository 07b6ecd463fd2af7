"""The table of families, by transformers' `model_type`."""

from dataclasses import replace

from tokenmill.models.config import Config
from tokenmill.models.family import FULL, LINEAR, SLIDING, Family


def _ends_period(config: Config, layer: int, key: str, default: int) -> bool:
    return (layer + 1) % config.size(key, default) == 0


def _any_window(config: Config, layer: int) -> str:
    return SLIDING if "sliding_window" in config else FULL


def _chosen_window(config: Config, layer: int) -> str:
    return _any_window(config, layer) if config.get("use_sliding_window") else FULL


def _qwen_layer(config: Config, layer: int) -> str:
    first = config.size("max_window_layers", 28, least=0)
    return _chosen_window(config, layer) if layer >= first else FULL


def _qwen_has_experts(config: Config, layer: int) -> bool:
    dense = layer in config.items("mlp_only_layers")
    return _ends_period(config, layer, "decoder_sparse_step", 1) and not dense


def _smollm3_rotates(config: Config, layer: int) -> bool:
    if "no_rope_layers" in config:  # Despite the name, a 1 stands for RoPE.
        return bool(config.items("no_rope_layers", layer + 1)[layer])
    return not _ends_period(config, layer, "no_rope_layer_interval", 4)


def _gpt2_scale(config: Config, layer: int) -> float:
    size = config.size("hidden_size") / config.size("num_attention_heads")
    scale: float = size**-0.5 if config.get("scale_attn_weights", True) else 1.0
    return scale / (layer + 1) if config.get("scale_attn_by_inverse_layer_idx") else scale


def _gemma_layer(config: Config, layer: int) -> str:
    return FULL if _ends_period(config, layer, "sliding_window_pattern", 6) else SLIDING


def _qwen3_5_layer(config: Config, layer: int) -> str:
    return FULL if _ends_period(config, layer, "full_attention_interval", 4) else LINEAR


def _always(config: Config, layer: int) -> bool:
    return True


# The config of Qwen2-Audio leaves these out.
_QWEN2_SIZES = {"hidden_size": 4096, "num_hidden_layers": 32, "num_attention_heads": 32}
_QWEN = {"max_position_embeddings": 32768, "sliding_window": 4096}
_GEMMA = {
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "hidden_activation": "gelu_pytorch_tanh",
    "max_position_embeddings": 131072,
    "tie_word_embeddings": True,
}
_EXPERT_COUNT = {"num_local_experts": "num_experts"}
_PLAIN_MLP = {r"mlp\.c_fc": "mlp.up_proj", r"mlp\.c_proj": "mlp.down_proj"}

_MISTRAL = Family(
    {"max_position_embeddings": 131072, "num_key_value_heads": 8, "sliding_window": 4096},
    layer_type=_any_window,
)
_GEMMA4 = Family(
    {
        **_GEMMA,
        "vocab_size": 262144,
        "num_hidden_layers": 30,
        "sliding_window": 512,
        "global_head_dim": 512,
        "hidden_size_per_layer_input": 256,
        "rope_parameters": {
            SLIDING: {"rope_theta": 1e4},
            FULL: {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6},
        },
    },
    keys={"top_k_experts": "num_experts_per_tok"},
    names={r"(?<=\d)\.experts\.": ".mlp.experts."},
    layer_type=_gemma_layer,
    attention_scale=lambda config, layer: 1.0,
    head_norms="qkv",
    output_norms=True,
    scaled_embeddings=True,
    ends_in_full_attention=True,
    layer_gains=True,
)
_QWEN3_5 = Family(
    {
        "max_position_embeddings": 32768,
        "head_dim": 256,
        "partial_rotary_factor": 0.25,
        "mrope_section": [11, 11, 10],
    },
    layer_type=_qwen3_5_layer,
    norm="rms plus one",
    head_norms="qk",
    attention_gate=True,
)

TEXT_FAMILIES = {
    "llama": Family(),
    "qwen2": Family({**_QWEN2_SIZES, **_QWEN}, layer_type=_qwen_layer),
    "qwen3": Family({**_QWEN, "head_dim": 128}, layer_type=_qwen_layer, head_norms="qk"),
    "mistral": _MISTRAL,
    "ministral": _MISTRAL,
    "phi3": Family(
        {
            "max_position_embeddings": 4096,
            "original_max_position_embeddings": 4096,
            "rms_norm_eps": 1e-5,
        },
        layer_type=_any_window,
    ),
    "granite": Family(
        attention_scale=lambda config, layer: config.number("attention_multiplier", 1)
    ),
    "smollm3": Family(
        {"max_position_embeddings": 32768, "rope_theta": 2e6, "tie_word_embeddings": True},
        layer_type=lambda config, layer: (
            FULL if _smollm3_rotates(config, layer) else _chosen_window(config, layer)
        ),
        rotates=_smollm3_rotates,
    ),
    "gpt2": Family(
        {
            "max_position_embeddings": 1024,
            "hidden_act": "gelu_new",
            "rms_norm_eps": 1e-5,
            "tie_word_embeddings": True,
        },
        keys={
            "n_embd": "hidden_size",
            "n_inner": "intermediate_size",
            "n_head": "num_attention_heads",
            "n_layer": "num_hidden_layers",
            "n_positions": "max_position_embeddings",
            "activation_function": "hidden_act",
            "layer_norm_epsilon": "rms_norm_eps",
        },
        names={
            r"^transformer\.": "",
            r"^wte": "model.embed_tokens",
            r"^wpe": "model.embed_positions",
            r"^ln_f": "model.norm",
            r"^h\.": "model.layers.",
            r"ln_1": "input_layernorm",
            r"ln_2": "post_attention_layernorm",
            r"attn\.c_attn": "self_attn.qkv_proj",
            r"attn\.c_proj": "self_attn.o_proj",
            **_PLAIN_MLP,
        },
        rotates=lambda config, layer: False,
        attention_scale=_gpt2_scale,
        norm="layer",
        learned_positions=True,
        mlp="plain",
        transposed="layers",
    ),
    "starcoder2": Family(
        {
            "max_position_embeddings": 4096,
            "hidden_act": "gelu_pytorch_tanh",
            "rms_norm_eps": 1e-5,
            "tie_word_embeddings": True,
        },
        keys={"norm_epsilon": "rms_norm_eps"},
        names=_PLAIN_MLP,
        layer_type=_any_window,
        norm="layer",
        mlp="plain",
    ),
    "gemma3_text": Family(
        {
            **_GEMMA,
            "vocab_size": 262208,
            "num_hidden_layers": 26,
            "sliding_window": 4096,
            "rope_theta": 1e6,
            "rope_local_base_freq": 1e4,
        },
        layer_type=_gemma_layer,
        attention_scale=lambda config, layer: config.number("query_pre_attn_scalar", 256) ** -0.5,
        norm="rms plus one",
        head_norms="qk",
        output_norms=True,
        scaled_embeddings=True,
    ),
    "gemma4_text": _GEMMA4,
    "gemma4_unified_text": replace(
        _GEMMA4,
        defaults={
            **_GEMMA4.defaults,
            "max_position_embeddings": 262144,
            "sliding_window": 1024,
            "hidden_size_per_layer_input": 0,
        },
    ),
    "mixtral": Family(
        {
            "max_position_embeddings": 131072,
            "rms_norm_eps": 1e-5,
            "rope_theta": 1e6,
            "num_experts_per_tok": 2,
        },
        keys=_EXPERT_COUNT,
        names={
            r"block_sparse_moe": "mlp",
            r"\.w1\.": ".gate_proj.",
            r"\.w3\.": ".up_proj.",
            r"\.w2\.": ".down_proj.",
        },
        layer_type=_any_window,
        has_experts=_always,
    ),
    "qwen3_moe": Family(
        {**_QWEN, "num_experts_per_tok": 8, "norm_topk_prob": False},
        keys=_EXPERT_COUNT,
        layer_type=_chosen_window,
        has_experts=_qwen_has_experts,
        head_norms="qk",
    ),
    "gpt_oss": Family(
        {
            "max_position_embeddings": 131072,
            "head_dim": 64,
            "sliding_window": 128,
            "rms_norm_eps": 1e-5,
            "num_experts_per_tok": 4,
            "rope_theta": 1.5e5,
            "rope_parameters": {
                "rope_type": "yarn",
                "factor": 32,
                "original_max_position_embeddings": 4096,
                "truncate": False,
            },
        },
        keys=_EXPERT_COUNT,
        names={r"mlp\.router": "mlp.gate"},
        layer_type=lambda config, layer: FULL if layer % 2 else SLIDING,
        has_experts=_always,
        sinks=True,
        mlp="clamped",
        transposed="experts",
    ),
    "qwen3_5_text": _QWEN3_5,
    "qwen3_5_moe_text": replace(
        _QWEN3_5,
        defaults={**_QWEN3_5.defaults, "num_experts_per_tok": 8},
        has_experts=_always,
        shared_expert=True,
    ),
}

WRAPPERS = {
    "gemma3": "gemma3_text",
    "gemma4": "gemma4_text",
    "gemma4_unified": "gemma4_unified_text",
    "idefics3": "llama",
    "smolvlm": "llama",
    "qwen2_audio": "qwen2",
    "mistral3": "mistral",
    "qwen3_5": "qwen3_5_text",
    "qwen3_5_moe": "qwen3_5_moe_text",
}
"""Multimodal models, and the family of their `text_config` if it names none."""
