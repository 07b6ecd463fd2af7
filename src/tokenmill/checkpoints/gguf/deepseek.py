"""The config of GGUF's `deepseek2`, under which DeepSeek-V3 and GLM-4.7-Flash are both stored."""

from tokenmill.checkpoints.gguf import configs
from tokenmill.checkpoints.gguf.configs import Config
from tokenmill.checkpoints.gguf.keys import ArchitectureKeys
from tokenmill.errors import ModelError

_SIGMOID = 2


def config(keys: ArchitectureKeys) -> Config:
    return configs.common_sizes(keys) | _attention(keys) | _mlps(keys)


def _attention(keys: ArchitectureKeys) -> Config:
    rank, rotary = keys.count("attention.kv_lora_rank"), keys.count("rope.dimension_count")
    # Newer files describe the cache with the usual keys, and the heads with keys of their own.
    split = "_mla" if "attention.key_length_mla" in keys else ""
    if split:
        keys.require("attention.key_length", rank + rotary)
        keys.require("attention.value_length", rank)
    keys.require("attention.head_count_kv", 1 if split else keys.count("attention.head_count"))
    rope = configs.rope_parameters(keys, rotary)
    if weight := keys.value("rope.scaling.yarn_log_multiplier", float, 0.0):
        # It is a tenth of mscale_all_dim. mscale is not stored, but published models have the
        # two equal, so that the rotary part has no gain beyond that of the whole head.
        rope |= {"mscale_all_dim": 10 * weight, "attention_factor": 1.0}
    return {
        "rms_norm_eps": keys.value("attention.layer_norm_rms_epsilon", float),
        "rope_parameters": rope,
        "q_lora_rank": keys.value("attention.q_lora_rank", int, 0) or None,
        "kv_lora_rank": rank,
        "qk_rope_head_dim": rotary,
        "qk_nope_head_dim": keys.count(f"attention.key_length{split}") - rotary,
        "v_head_dim": keys.count(f"attention.value_length{split}"),
    }


def _mlps(keys: ArchitectureKeys) -> Config:
    """The tensors say which layers are dense and how they route: the converter knows that only
    from config keys that transformers no longer writes."""
    keys.value("leading_dense_block_count", int, 0)
    sparse = [f"blk.{i}.ffn_gate_inp.weight" in keys.infos for i in range(keys.layers)]
    if any(sparse) and f"blk.{sparse.index(True)}.exp_probs_b.bias" not in keys.infos:
        raise ModelError(
            f"{keys.path}: deepseek2 without a routing bias, as in DeepSeek-V2, is not supported"
        )
    keys.require("expert_gating_func", _SIGMOID)
    experts = keys.value("expert_count", int, 0)
    # Early files of DeepSeek-V3 and R1 do not store their groups.
    groups, kept = (8, 4) if (keys.layers, experts) == (61, 256) else (1, 1)
    dense = sparse.count(False)
    layers: Config = {"first_k_dense_replace": dense}
    if any(sparse[:dense]):
        kinds = ["sparse" if flag else "dense" for flag in sparse]
        layers = {"model_type": "glm4_moe_lite", "mlp_layer_types": kinds}
    return layers | {
        "intermediate_size": keys.count("feed_forward_length"),
        "moe_intermediate_size": keys.count("expert_feed_forward_length"),
        "n_routed_experts": experts,
        "n_shared_experts": keys.value("expert_shared_count", int, 0),
        "num_experts_per_tok": keys.value("expert_used_count", int, 0),
        "n_group": keys.value("expert_group_count", int, 0) or groups,
        "topk_group": keys.value("expert_group_used_count", int, 0) or kept,
        "norm_topk_prob": keys.value("expert_weights_norm", bool, False),
        "routed_scaling_factor": keys.value("expert_weights_scale", float, 0.0) or 1.0,
    }
