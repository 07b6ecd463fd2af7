"""Converts each GGUF architecture's metadata to a config.json, adding what llama.cpp hard-codes."""

import math
from typing import Any

from tokenmill.checkpoints.gguf.keys import ArchitectureKeys
from tokenmill.errors import ModelError

Config = dict[str, Any]

_FULL, _SLIDING, _LINEAR = "full_attention", "sliding_attention", "linear_attention"


def llama(keys: ArchitectureKeys) -> Config:
    """Mistral and Mixtral are stored as Llama."""
    config = _decoder(keys) | _biases(keys)
    if "rope_freqs.weight" in keys.infos:
        config["rope_divisors"] = keys.take_vector("rope_freqs.weight", config["head_dim"] // 2)
    if keys.value("expert_count", int, 0):
        experts = _experts(keys, "num_local_experts")
        return config | _window(keys) | experts | {"model_type": "mixtral"}
    window = _window(keys, 4096 if _is_first_mistral(config) else 0)
    return config | window | {"model_type": "mistral"} if window["sliding_window"] else config


def _is_first_mistral(config: Config) -> bool:
    """Mistral 7B v0.1 and its fine-tunes have a window, which the converter does not store.

    Later versions have none, and a higher RoPE base.
    """
    sizes = [config.get(key) for key in ("num_hidden_layers", "hidden_size", "intermediate_size")]
    plain_rope = config["rope_parameters"] == {"rope_theta": 1e4, "rope_type": "default"}
    return sizes == [32, 4096, 14336] and plain_rope


def mistral3(keys: ArchitectureKeys) -> Config:
    """Mistral Small 3 is a plain Mistral. Ministral 3 also scales its queries by position."""
    config = llama(keys)
    rope = config["rope_parameters"]
    if rope["rope_type"] == "yarn":
        divisor = keys.value("rope.scaling.yarn_log_multiplier", float, 0.0)  # mscale_all_dim
        if keys.value("rope.scaling.yarn_attn_factor", float, 1.0) <= 1:
            rope["attention_factor"] /= 1 + 0.1 * divisor * math.log(max(rope["factor"], 1))
    if not (beta := keys.value("attention.temperature_scale", float, 0.0)):
        return config
    period = keys.count("rope.scaling.original_context_length", config["max_position_embeddings"])
    rope |= {"llama_4_scaling_beta": beta, "original_max_position_embeddings": period}
    return config | {"model_type": "ministral3"}


def muse_glimmer(keys: ArchitectureKeys) -> Config:
    config = _decoder(keys) | _windowed_layers(keys, 4)
    theta = config["rope_parameters"]["rope_theta"]
    keys.require("rope.freq_base_swa", theta)
    # The model's Q and K norms have no weights. The converter adds some, to hold one factor.
    factors = {
        q * k
        for at in (f"blk.{layer}" for layer in range(keys.layers))
        for q in set(keys.take_vector(f"{at}.attn_q_norm.weight", config["head_dim"]))
        for k in set(keys.take_vector(f"{at}.attn_k_norm.weight", config["head_dim"]))
    }
    if len(factors) != 1:
        raise ModelError(f"{keys.path}: Muse-Glimmer with learned Q and K norms is not supported")
    return config | {
        "layer_rope_theta": [theta * (kind == _SLIDING) for kind in config["layer_types"]],
        "qk_scale_factor": factors.pop(),
        "output_multiplier": keys.value("logit_scale", float),
        "final_logit_softcapping": keys.value("final_logit_softcapping", float),
    }


def qwen2(keys: ArchitectureKeys) -> Config:
    return _decoder(keys)


def qwen3(keys: ArchitectureKeys) -> Config:
    return _decoder(keys) | {"attention_bias": _biases(keys)["attention_bias"]}


def qwen3_moe(keys: ArchitectureKeys) -> Config:
    sizes = {"moe_intermediate_size": _expert_size(keys), "norm_topk_prob": True}
    return qwen3(keys) | _experts(keys) | sizes


def qwen3_vl(keys: ArchitectureKeys) -> Config:
    return (qwen3_moe(keys) if "expert_count" in keys else qwen3(keys)) | {
        "mrope_section": keys.values("rope.dimension_sections", int, [24, 20, 20])[:3],
        "deepstack_layers": keys.value("n_deepstack_layers", int, 0),
    }


def qwen3_5(keys: ArchitectureKeys) -> Config:
    if "attention.recurrent_layers" in keys:
        recurrent = keys.per_layer("attention.recurrent_layers", bool)
        keys.value("full_attention_interval", int, 0)  # marks it as read; the list takes precedence
    else:
        recurrent = _all_but_every(keys.count("full_attention_interval", 4), keys.layers)
    value_heads = keys.count("ssm.time_step_rank")
    return _decoder(keys, partial_rope=True) | {
        "layer_types": [_LINEAR if flag else _FULL for flag in recurrent],
        "linear_conv_kernel_dim": keys.count("ssm.conv_kernel"),
        "linear_num_key_heads": keys.count("ssm.group_count"),
        "linear_num_value_heads": value_heads,
        "linear_key_head_dim": keys.count("ssm.state_size"),
        "linear_value_head_dim": keys.count("ssm.inner_size") // value_heads,
        "tiled_value_heads": True,
        "mrope_section": keys.values("rope.dimension_sections", int, [11, 11, 10])[:3],
    }


def qwen3_5_moe(keys: ArchitectureKeys) -> Config:
    keys.value("expert_shared_feed_forward_length", int, 0)  # optional, so use the tensor's shape
    shared = keys.infos["blk.0.ffn_up_shexp.weight"].shape[0]
    sizes = {"moe_intermediate_size": _expert_size(keys), "shared_expert_intermediate_size": shared}
    return qwen3_5(keys) | _experts(keys) | sizes


def qwen3_next(keys: ArchitectureKeys) -> Config:
    """The converter leaves its value heads in their order, and positions have one axis."""
    return qwen3_5_moe(keys) | {"tiled_value_heads": False, "mrope_section": None}


def qwen4(keys: ArchitectureKeys) -> Config:
    # Under transformers 5.27 the converter stores only zeros here, for the 4 of published models.
    ratios = set(keys.per_layer("attention.compress_ratios", int, 0)) - {0} or {4}
    if len(ratios) > 1:
        raise keys.unsupported("attention.compress_ratios")
    config = qwen3_5_moe(keys) | {
        "output_gate_type": "sigmoid",
        "hc_count": keys.count("hyper_connection.count"),
        "hc_lowrank": keys.count("hyper_connection.low_rank"),
        "indexer_n_heads": keys.count("attention.indexer.head_count"),
        "indexer_head_dim": keys.count("attention.indexer.key_length"),
        "indexer_budget": keys.count("attention.indexer.top_k"),
        "indexer_compress_ratio": ratios.pop(),
    }
    if not (layers := keys.values("ple.layers", int, [])):
        return config
    if len(layers) > 1:  # The file has the hash of only one.
        raise keys.unsupported("ple.layers")
    keys.value("ple.image_token_id", int, 0)  # An image's rows have that token in the prompt.
    sizes = keys.values("ple.head_vocab_sizes", int, [])
    return config | {
        "ple_layer_ids": [layers[0] + 1],
        "ple_embed_dim": len(sizes) * keys.count("embedding_length_per_layer_input"),
        "ple_conv_kernel_size": keys.count("ple.conv_kernel"),
        "ngram_size": keys.count("ple.ngram_size"),
        "heads_per_ngram": keys.count("ple.heads_per_ngram"),
        "eos_token_id": keys.value("ple.eos_token_id", int),
        "layer_multipliers": keys.values("ple.layer_multipliers", int, []),
        "ngram_heads_vocab_sizes": sizes,
        "ngram_heads_offsets": keys.values("ple.head_offsets", int, []),
    }


def phi3(keys: ArchitectureKeys) -> Config:
    config = _decoder(keys, partial_rope=True) | _window(keys)
    original = config["rope_parameters"].get("original_max_position_embeddings")
    return config | ({"original_max_position_embeddings": original} if original else {})


def granite(keys: ArchitectureKeys) -> Config:
    keys.require("rope.scaling.finetuned", True)  # Granite's switch for RoPE as a whole
    config = _decoder(keys) | _biases(keys)
    return config | granite_multipliers(keys, config["head_dim"])


def granite_multipliers(keys: ArchitectureKeys, head_size: int) -> Config:
    return {
        "attention_multiplier": keys.value("attention.scale", float, 0.0) or head_size**-0.5,
        "embedding_multiplier": keys.value("embedding_scale", float, 0.0) or 1.0,
        "residual_multiplier": keys.value("residual_scale", float, 0.0) or 1.0,
        "logits_scaling": keys.value("logit_scale", float),
    }


def smollm3(keys: ArchitectureKeys) -> Config:
    with_rope = [int(flag) for flag in _all_but_every(4, keys.layers)]
    return _decoder(keys) | _biases(keys) | {"no_rope_layers": with_rope}


def gpt2(keys: ArchitectureKeys) -> Config:
    heads = keys.count("attention.head_count")
    keys.require("attention.head_count_kv", heads)
    return _embeddings(keys) | {
        "n_embd": keys.count("embedding_length"),
        "n_inner": keys.count("feed_forward_length"),
        "n_layer": keys.layers,
        "n_head": heads,
        "n_positions": keys.count("context_length"),
        "layer_norm_epsilon": keys.value("attention.layer_norm_epsilon", float),
        "activation_function": "gelu_new",
        "linear_layout": True,
    }


def starcoder2(keys: ArchitectureKeys) -> Config:
    # every StarCoder2 has this window, but no converter stores it
    config = _sizes(keys) | _window(keys, 4096)
    return config | {
        "rope_parameters": rope_parameters(keys, config["head_dim"]),
        "norm_epsilon": keys.value("attention.layer_norm_epsilon", float),
        "hidden_act": "gelu_pytorch_tanh",
        "use_bias": "blk.0.attn_q.bias" in keys.infos,
    }


def gemma3(keys: ArchitectureKeys) -> Config:
    config = _sizes(keys)
    config |= _gemma(keys, config["head_dim"])
    # Only the 27B model scales its queries so, and llama.cpp knows it by its depth.
    by_width = config["hidden_size"] // config["num_attention_heads"]
    return config | {"query_pre_attn_scalar": by_width if keys.layers == 62 else config["head_dim"]}


def gemma4(keys: ArchitectureKeys) -> Config:
    full_size = keys.count("attention.key_length")
    size = keys.count("attention.key_length_swa")
    keys.require("attention.value_length", full_size)
    keys.require("attention.value_length_swa", size)
    keys.require("rope.dimension_count_swa", size)
    config = common_sizes(keys) | _gemma(keys, full_size)
    # "Proportional" RoPE leaves some pairs unrotated, which GGUF stores as huge divisors.
    divisors = keys.take_vector("rope_freqs.weight", full_size // 2)
    config["rope_parameters"][_FULL]["rope_divisors"] = divisors

    types = config["layer_types"]
    shared = keys.value("attention.shared_kv_layers", int, 0)
    own = range(keys.layers - shared)
    if not 0 <= shared < keys.layers:
        raise keys.unsupported("attention.shared_kv_layers")
    k_is_v = any(f"blk.{layer}.attn_v.weight" not in keys.infos for layer in own)

    # transformers has one count of cache heads for each type of layer, and two widths of MLP.
    counts = keys.per_layer("attention.head_count_kv", int, config["num_attention_heads"])
    by_type = dict(zip(types, counts, strict=True))
    kv_heads = by_type.get(_SLIDING, counts[0])
    full_kv_heads = by_type.get(_FULL, kv_heads) if k_is_v else kv_heads
    if counts != [kv_heads if kind == _SLIDING else full_kv_heads for kind in types]:
        raise keys.unsupported("attention.head_count_kv")
    widths = keys.per_layer("feed_forward_length", int)
    doubled = widths[-1] != widths[0]
    if widths != [widths[0]] * len(own) + [widths[0] * (2 if doubled else 1)] * shared:
        raise keys.unsupported("feed_forward_length")

    config |= {
        "head_dim": size,
        "global_head_dim": full_size,
        "num_key_value_heads": kv_heads,
        "num_global_key_value_heads": full_kv_heads if k_is_v else None,
        "attention_k_eq_v": k_is_v,
        "num_kv_shared_layers": shared,
        "intermediate_size": widths[0],
        "use_double_wide_mlp": doubled,
        "hidden_size_per_layer_input": keys.value("embedding_length_per_layer_input", int),
        "vocab_size_per_layer_input": config["vocab_size"],
    }
    if "blk.0.ffn_gate_inp.weight" not in keys.infos:
        keys.value("expert_feed_forward_length", int, 0)
        return config
    experts = _experts(keys, chosen="top_k_experts")
    return (
        config | experts | {"enable_moe_block": True, "moe_intermediate_size": _expert_size(keys)}
    )


def gpt_oss(keys: ArchitectureKeys) -> Config:
    config = _decoder(keys) | _experts(keys, "num_local_experts") | _windowed_layers(keys, 2)
    keys.require("rope.freq_base_swa", config["rope_parameters"]["rope_theta"])
    if config["rope_parameters"]["rope_type"] == "yarn":
        config["rope_parameters"]["truncate"] = False  # as trained; GGUF has no key for it
    return config | {
        "intermediate_size": _expert_size(keys),
        "attention_bias": True,
        "swiglu_limit": 7.0,
    }


def bert(keys: ArchitectureKeys) -> Config:
    """RoBERTa and XLM-R are stored as BERT, without the positions that they never use."""
    keys.require("attention.causal", False)
    types = keys.infos.get("token_types.weight")
    return _sizes(keys) | {
        "type_vocab_size": math.prod(types.shape[:-1]) if types else 0,
        "layer_norm_eps": keys.value("attention.layer_norm_epsilon", float),
    }


def nomic_bert(keys: ArchitectureKeys) -> Config:
    config = bert(keys)
    return config | {"rope_parameters": rope_parameters(keys, config["head_dim"])}


def _embeddings(keys: ArchitectureKeys) -> Config:
    return {
        "vocab_size": keys.infos["token_embd.weight"].shape[0],
        "tie_word_embeddings": "output.weight" not in keys.infos,
    }


def common_sizes(keys: ArchitectureKeys) -> Config:
    return _embeddings(keys) | {
        "hidden_size": keys.count("embedding_length"),
        "num_hidden_layers": keys.layers,
        "num_attention_heads": keys.count("attention.head_count"),
        "max_position_embeddings": keys.count("context_length"),
    }


def _sizes(keys: ArchitectureKeys) -> Config:
    """The sizes of a model whose layers are all alike."""
    config = common_sizes(keys)
    heads = config["num_attention_heads"]
    config["num_key_value_heads"] = keys.count("attention.head_count_kv", heads)
    config["head_dim"] = keys.count("attention.key_length", config["hidden_size"] // heads)
    keys.require("attention.value_length", config["head_dim"])
    if "feed_forward_length" in keys or "expert_count" not in keys:
        config["intermediate_size"] = keys.count("feed_forward_length")
    return config


def _decoder(keys: ArchitectureKeys, partial_rope: bool = False) -> Config:
    config = _sizes(keys)
    return config | {
        "hidden_act": "silu",
        "rms_norm_eps": keys.value("attention.layer_norm_rms_epsilon", float),
        "rope_parameters": rope_parameters(keys, config["head_dim"], partial_rope),
    }


def _gemma(keys: ArchitectureKeys, full_head_size: int) -> Config:
    local = {"rope_type": "default", "rope_theta": keys.value("rope.freq_base_swa", float, 1e4)}
    return _windowed_layers(keys, 6) | {
        "hidden_activation": "gelu_pytorch_tanh",
        "rms_norm_eps": keys.value("attention.layer_norm_rms_epsilon", float),
        "rope_parameters": {_FULL: rope_parameters(keys, full_head_size), _SLIDING: local},
        "final_logit_softcapping": keys.value("final_logit_softcapping", float, 0.0) or None,
    }


def _biases(keys: ArchitectureKeys) -> Config:
    return {
        "attention_bias": "blk.0.attn_q.bias" in keys.infos,
        "mlp_bias": "blk.0.ffn_up.bias" in keys.infos,
    }


def _experts(
    keys: ArchitectureKeys, total: str = "num_experts", chosen: str = "num_experts_per_tok"
) -> Config:
    keys.require("expert_gating_func", 1)  # softmax
    return {total: keys.count("expert_count"), chosen: keys.count("expert_used_count")}


def _expert_size(keys: ArchitectureKeys) -> int:
    stored = keys.infos["blk.0.ffn_down_exps.weight"].shape[-1]
    return keys.count("expert_feed_forward_length", stored)


def _window(keys: ArchitectureKeys, usual: int = 0) -> Config:
    return {"sliding_window": keys.value("attention.sliding_window", int, usual) or None}


def _windowed_layers(keys: ArchitectureKeys, usual_period: int) -> Config:
    key, config = "attention.sliding_window_pattern", _window(keys)
    if keys.is_list(key):
        sliding = keys.per_layer(key, bool)
    else:
        sliding = _all_but_every(keys.count(key, usual_period), keys.layers)
    types = [_SLIDING if flag and config["sliding_window"] else _FULL for flag in sliding]
    return config | {"layer_types": types}


def _all_but_every(period: int, layers: int) -> list[bool]:
    return [(layer + 1) % period != 0 for layer in range(layers)]


def rope_parameters(keys: ArchitectureKeys, head_size: int, partial: bool = False) -> Config:
    rope: Config = {"rope_theta": keys.value("rope.freq_base", float, 10000.0)}
    rotated = keys.count("rope.dimension_count", head_size)
    if rotated > head_size or (rotated < head_size and not partial):
        raise keys.unsupported("rope.dimension_count")
    if partial:
        # Readers multiply it back and round down, which must not lose a dimension.
        factor = rotated / head_size
        exact = int(head_size * factor) == rotated
        rope["partial_rotary_factor"] = factor if exact else math.nextafter(factor, 1)
    return rope | _rope_scaling(keys, rotated)


def _rope_scaling(keys: ArchitectureKeys, rotated: int) -> Config:
    kind = keys.value("rope.scaling.type", str, "linear")
    older = keys.value("rope.scale_linear", float, 1.0)
    factor = keys.value("rope.scaling.factor", float, older) or 1.0
    gain = keys.value("rope.scaling.attn_factor", float, 1.0)
    original = keys.value("rope.scaling.original_context_length", int, 0)
    original = original or keys.count("context_length")
    if "rope_factors_long.weight" in keys.infos and kind in ("linear", "longrope") and factor == 1:
        return {
            "rope_type": "longrope",
            "long_factor": keys.take_vector("rope_factors_long.weight", rotated // 2),
            "short_factor": keys.take_vector("rope_factors_short.weight", rotated // 2),
            "attention_factor": gain,
            "original_max_position_embeddings": original,
        }
    if kind == "yarn":
        keys.require("rope.scaling.yarn_ext_factor", 1.0)
        # The converter stores two keys of a config under this name. attention_factor replaces the
        # usual gain, so it is above 1. attn_factor, such as DeepSeek's 0.88, is meant to multiply
        # it, and transformers ignores that key. llama.cpp ignores both.
        stated = keys.value("rope.scaling.yarn_attn_factor", float, 1.0)
        gain *= stated if stated > 1 else 1 + 0.1 * math.log(max(factor, 1))
        return {
            "rope_type": kind,
            "factor": factor,
            "original_max_position_embeddings": original,
            "attention_factor": gain,
            "beta_fast": keys.value("rope.scaling.yarn_beta_fast", float, 32.0),
            "beta_slow": keys.value("rope.scaling.yarn_beta_slow", float, 1.0),
        }
    if kind not in ("none", "linear"):
        raise keys.unsupported("rope.scaling.type")
    keys.require("rope.scaling.attn_factor", 1.0)
    if kind == "none" or factor == 1:
        return {"rope_type": "default"}
    return {"rope_type": kind, "factor": factor}
