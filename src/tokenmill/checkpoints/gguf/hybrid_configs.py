"""The configs of GGUF's hybrids, in which Mamba-2 or a convolution stands in for most attention.

Their files list the key-value heads of each layer, with 0 for a layer that does not attend.
"""

from tokenmill.checkpoints.gguf import configs
from tokenmill.checkpoints.gguf.configs import Config
from tokenmill.checkpoints.gguf.keys import ArchitectureKeys

_KV_HEADS = "attention.head_count_kv"
_NEMOTRON_LAYERS = {"ssm_in": "mamba", "attn_output": "attention", "ffn_gate_inp": "moe"}


def granite4(keys: ArchitectureKeys) -> Config:
    """Also for Granite 3's mixtures of experts, which have no Mamba layers and no shared MLP."""
    has_rope = keys.value("rope.scaling.finetuned", bool, True)  # Granite's switch for RoPE
    config = _decoder(keys, "mamba")
    config |= configs.granite_multipliers(keys, config["head_dim"])
    if "ssm.inner_size" in keys:
        config |= _mamba(keys)
    experts = keys.value("expert_count", int, 0)
    keys.require("expert_gating_func", 1)  # softmax
    shared = 0 if experts else config["intermediate_size"]
    return config | {
        "position_embedding_type": "rope" if has_rope else "nope",
        "num_local_experts": experts,
        "num_experts_per_tok": keys.value("expert_used_count", int, 0),
        "shared_intermediate_size": keys.value("expert_shared_feed_forward_length", int, shared),
    }


def granite(keys: ArchitectureKeys) -> Config:
    """A Granite 4 with neither Mamba layers nor experts is stored under Granite 3's name."""
    if "ssm.inner_size" not in keys:
        return configs.granite(keys)
    keys.require("rope.scaling.finetuned", True)
    keys.require("expert_count", 0)
    config = granite4(keys)
    return config | {"intermediate_size": config["shared_intermediate_size"]}


def nemotron_h(keys: ArchitectureKeys) -> Config:
    # The converter writes these for every model, though its attention has no RoPE.
    keys.value("rope.freq_base", float, 0.0)
    keys.value("rope.dimension_count", int, 0)
    _one_of(keys, "feed_forward_length")  # It may be that of the experts, so a tensor tells.
    rms_eps = keys.value("attention.layer_norm_rms_epsilon", float, 0.0)
    types = [_nemotron_layer_type(keys, layer) for layer in range(keys.layers)]
    config = _sizes(keys) | _mamba(keys)
    config |= {
        "layers_block_type": types,
        "layer_norm_epsilon": keys.value("attention.layer_norm_epsilon", float, rms_eps),
    }
    if "mlp" in types:
        up = keys.infos[f"blk.{types.index('mlp')}.ffn_up.weight"]
        config["intermediate_size"] = up.shape[0]
    if "expert_count" not in keys:
        return config
    keys.require("expert_gating_func", 2)  # sigmoid
    keys.value("expert_shared_count", int, 0)  # The shared experts are one MLP.
    return config | {
        "n_routed_experts": keys.count("expert_count"),
        "num_experts_per_tok": _one_of(keys, "expert_used_count"),
        "moe_intermediate_size": _one_of(keys, "expert_feed_forward_length"),
        "moe_shared_expert_intermediate_size": keys.count("expert_shared_feed_forward_length"),
        "moe_latent_size": keys.value("moe_latent_size", int, 0) or None,
        "norm_topk_prob": keys.value("expert_weights_norm", bool, False),
        "routed_scaling_factor": keys.value("expert_weights_scale", float, 0.0) or 1.0,
        "n_group": keys.count("expert_group_count", 1),
        "topk_group": keys.count("expert_group_used_count", 1),
    }


def lfm2(keys: ArchitectureKeys) -> Config:
    return _decoder(keys, "conv") | {
        "conv_L_cache": keys.count("shortconv.l_cache"),
        "block_auto_adjust_ff_dim": False,  # The converter has done that.
    }


def lfm2_moe(keys: ArchitectureKeys) -> Config:
    keys.require("expert_gating_func", 2)  # sigmoid
    return lfm2(keys) | {
        "num_dense_layers": keys.value("leading_dense_block_count", int, 0),
        "num_experts": keys.count("expert_count"),
        "num_experts_per_tok": keys.count("expert_used_count"),
        "moe_intermediate_size": keys.count("expert_feed_forward_length"),
        "use_expert_bias": any(name.endswith(".exp_probs_b.bias") for name in keys.infos),
    }


def _sizes(keys: ArchitectureKeys) -> Config:
    config = configs.common_sizes(keys)
    heads = config["num_attention_heads"]
    size = keys.count("attention.key_length", config["hidden_size"] // heads)
    keys.require("attention.value_length", size)
    return config | {"head_dim": size, "num_key_value_heads": _one_of(keys, _KV_HEADS) or heads}


def _decoder(keys: ArchitectureKeys, other_layers: str) -> Config:
    config, heads = _sizes(keys), keys.per_layer(_KV_HEADS, int, 1)
    return config | {
        "layer_types": ["full_attention" if count else other_layers for count in heads],
        "intermediate_size": _one_of(keys, "feed_forward_length"),
        "rms_norm_eps": keys.value("attention.layer_norm_rms_epsilon", float),
        "rope_parameters": configs.rope_parameters(keys, config["head_dim"]),
    }


def _one_of(keys: ArchitectureKeys, key: str) -> int:
    """The size that a part has in all the layers that have it, or 0 if none does."""
    if len(sizes := set(keys.per_layer(key, int, 0)) - {0}) > 1:
        raise keys.unsupported(key)
    return max(sizes, default=0)


def _nemotron_layer_type(keys: ArchitectureKeys, layer: int) -> str:
    """By its tensors, since the keys do not tell an MLP from experts."""
    known = _NEMOTRON_LAYERS.items()
    return next((kind for part, kind in known if f"blk.{layer}.{part}.weight" in keys.infos), "mlp")


def _mamba(keys: ArchitectureKeys) -> Config:
    heads = keys.count("ssm.time_step_rank")
    return {
        "mamba_num_heads": heads,
        "mamba_head_dim": keys.count("ssm.inner_size") // heads,
        "n_groups": keys.count("ssm.group_count"),
        "ssm_state_size": keys.count("ssm.state_size"),
        "conv_kernel": keys.count("ssm.conv_kernel"),
    }
