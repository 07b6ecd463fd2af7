"""The GGUF architectures: each one's config, its tensors' names, and what the converter changed."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

from tokenmill.checkpoints.gguf import configs, deepseek, hybrid_configs
from tokenmill.checkpoints.gguf.keys import ArchitectureKeys


class Architecture(NamedTuple):
    model_type: str
    config: Callable[[ArchitectureKeys], configs.Config]
    names: Mapping[str, str]
    """transformers' name for each GGUF tensor, with {} for the layer.

    A name that is listed without its last part stands for a weight and its bias.
    """
    interleaved_qk: bool = False
    """Whether Q and K were reordered for a RoPE that rotates adjacent pairs."""
    shifted_norms: bool = False
    """Whether the converter has already added 1 to the norms' weights, as the model would."""
    plain_norms: tuple[str, ...] = ("ssm_norm",)
    """The exceptions to that."""
    gated_queries: bool = False
    """Whether the Q projection also outputs a gate, and so has twice the rows."""


def _layers(names: Mapping[str, str], prefix: str = "model.layers") -> dict[str, str]:
    return {f"blk.{{}}.{theirs}": f"{prefix}.{{}}.{ours}" for theirs, ours in names.items()}


def _gated(suffix: str, module: str) -> dict[str, str]:
    parts = ("gate", "up", "down")
    return _layers({f"ffn_{part}{suffix}": f"{module}.{part}_proj" for part in parts})


_ATTENTION = {"token_embd": "model.embed_tokens", "output_norm": "model.norm", "output": "lm_head"}
_ATTENTION |= _layers({"attn_norm": "input_layernorm", "attn_output": "self_attn.o_proj"})
_ATTENTION |= _layers({f"attn_{part}": f"self_attn.{part}_proj" for part in "qkv"})
_QK_NORMS = _layers({f"attn_{part}_norm": f"self_attn.{part}_norm" for part in "qk"})
_FFN_NORM = _layers({"ffn_norm": "post_attention_layernorm"})
_POST_NORM = _layers({"post_attention_norm": "post_attention_layernorm"})
_MLP = _gated("", "mlp")
_EXPERTS = _gated("_exps", "mlp.experts") | _layers({"ffn_gate_inp": "mlp.gate"})

_LLAMA = _ATTENTION | _FFN_NORM | _MLP
_PHI3 = _LLAMA | _layers({"attn_qkv": "self_attn.qkv_proj", "ffn_up": "mlp.gate_up_proj"})
_STARCODER2 = _ATTENTION | _FFN_NORM | _layers({"ffn_up": "mlp.c_fc", "ffn_down": "mlp.c_proj"})
_GPT2 = {
    "token_embd": "transformer.wte",
    "position_embd": "transformer.wpe",
    "output_norm": "transformer.ln_f",
    "output": "lm_head",
} | _layers(
    {
        "attn_norm": "ln_1",
        "attn_qkv": "attn.c_attn",
        "attn_output": "attn.c_proj",
        "ffn_norm": "ln_2",
        "ffn_up": "mlp.c_fc",
        "ffn_down": "mlp.c_proj",
    },
    "transformer.h",
)
_GPT_OSS = _ATTENTION | _POST_NORM | _EXPERTS
_GPT_OSS |= _layers({"ffn_gate_inp": "mlp.router", "attn_sinks.weight": "self_attn.sinks"})

_GEMMA3 = _ATTENTION | _QK_NORMS | _POST_NORM | _MLP
_GEMMA3 |= _layers(
    {"ffn_norm": "pre_feedforward_layernorm", "post_ffw_norm": "post_feedforward_layernorm"}
)
_GEMMA4 = _GEMMA3 | _EXPERTS
_GEMMA4 |= {
    "per_layer_token_embd": "model.embed_tokens_per_layer",
    "per_layer_model_proj": "model.per_layer_model_projection",
    "per_layer_proj_norm": "model.per_layer_projection_norm",
} | _layers(
    {
        "inp_gate": "per_layer_input_gate",
        "proj": "per_layer_projection",
        "post_norm": "post_per_layer_input_norm",
        "layer_output_scale.weight": "layer_scalar",
        "ffn_gate_inp": "router.proj",
        "ffn_gate_inp.scale": "router.scale",
        "ffn_down_exps.scale": "router.per_expert_scale",
        "pre_ffw_norm_2": "pre_feedforward_layernorm_2",
        "post_ffw_norm_1": "post_feedforward_layernorm_1",
        "post_ffw_norm_2": "post_feedforward_layernorm_2",
    }
)

_HYBRID = _ATTENTION | _QK_NORMS | _POST_NORM
_HYBRID |= _layers(
    {
        "attn_qkv": "linear_attn.in_proj_qkv",
        "attn_gate": "linear_attn.in_proj_z",
        "ssm_alpha": "linear_attn.in_proj_a",
        "ssm_beta": "linear_attn.in_proj_b",
        "ssm_conv1d": "linear_attn.conv1d",
        "ssm_dt.bias": "linear_attn.dt_bias",
        "ssm_a": "linear_attn.A_log",
        "ssm_norm": "linear_attn.norm",
        "ssm_out": "linear_attn.out_proj",
    }
)
_SHARED_EXPERT = _gated("_shexp", "mlp.shared_expert")
_SHARED_EXPERT |= _layers({"ffn_gate_inp_shexp": "mlp.shared_expert_gate"})
_QWEN3_5 = Architecture(
    "qwen3_5_text", configs.qwen3_5, _HYBRID | _MLP, shifted_norms=True, gated_queries=True
)
_HYBRID_MOE = _HYBRID | _EXPERTS | _SHARED_EXPERT
_QWEN3_NEXT = _HYBRID_MOE | _layers({"ssm_ba": "linear_attn.in_proj_ba"})
_QWEN3_NEXT |= _layers({"ssm_in": "linear_attn.in_proj_qkvz"})  # as older files have it
_MIXER = {"norm": "hc_norm", "down": "input_mix_weight_down", "up": "input_mix_weight_up"}
_QWEN4 = _HYBRID_MOE | {"per_layer_token_embd": "model.ngram_embedding"}
_QWEN4 |= {f"output_hc_{p}": f"model.hyper_connection_mixer.{ours}" for p, ours in _MIXER.items()}
_QWEN4 |= _layers(
    {
        **{
            f"hc_{theirs}_{part}": f"{layer}_hyper_connection.{ours}"
            for theirs, layer in (("attn", "attn"), ("ffn", "mlp"))
            for part, ours in (_MIXER | {"inject": "block_inject_weight"}).items()
        },
        **{f"indexer.{part}_proj": f"self_attn.indexer.{part}_proj" for part in "qk"},
        **{f"indexer.{part}_norm": f"self_attn.indexer.{part}_layernorm" for part in "qk"},
        **{f"ple_{part}": f"ple.{part}_proj" for part in ("key", "value")},
        **{f"ple_norm_{part}": f"ple.norm_{part}" for part in ("key", "query", "conv")},
        "ple_conv1d": "ple.conv1d",
    }
)

_DEEPSEEK2 = _LLAMA | _EXPERTS | _gated("_shexp", "mlp.shared_experts")
_DEEPSEEK2 |= _layers(
    {
        **{f"attn_{p}": f"self_attn.{p}_proj" for p in ("q_a", "q_b", "k_b", "v_b", "kv_b")},
        **{f"attn_{part}_a_norm": f"self_attn.{part}_a_layernorm" for part in ("q", "kv")},
        "attn_kv_a_mqa": "self_attn.kv_a_proj_with_mqa",
        "exp_probs_b.bias": "mlp.gate.e_score_correction_bias",
    }
)

_MAMBA = {
    "ssm_in": "in_proj",
    "ssm_conv1d": "conv1d",
    "ssm_dt.bias": "dt_bias",
    "ssm_a": "A_log",
    "ssm_d": "D",
    "ssm_norm": "norm",
    "ssm_out": "out_proj",
}
_GRANITE4 = Architecture(
    "granitemoehybrid",
    hybrid_configs.granite4,
    _LLAMA
    | _EXPERTS
    | _gated("_shexp", "shared_mlp")
    | _layers({theirs: f"mamba.{ours}" for theirs, ours in _MAMBA.items()}),
    interleaved_qk=True,
)
_NEMOTRON_MIXERS = _MAMBA | {
    **{f"attn_{part}": f"{part[0]}_proj" for part in ("q", "k", "v", "output")},
    **{f"ffn_{part}": f"{part}_proj" for part in ("up", "down")},
    **{f"ffn_{part}_exps": f"experts.{part}_proj" for part in ("up", "down")},
    **{f"ffn_{part}_shexp": f"shared_experts.{part}_proj" for part in ("up", "down")},
    "ffn_gate_inp": "gate",
    "exp_probs_b.bias": "gate.e_score_correction_bias",
    "ffn_latent_down": "fc1_latent_proj",
    "ffn_latent_up": "fc2_latent_proj",
}
_NEMOTRON_H = Architecture(
    "nemotron_h",
    hybrid_configs.nemotron_h,
    {"token_embd": "model.embeddings", "output_norm": "model.norm_f", "output": "lm_head"}
    | _layers({"attn_norm": "norm"})
    | _layers({theirs: f"mixer.{ours}" for theirs, ours in _NEMOTRON_MIXERS.items()}),
    interleaved_qk=True,
)
_LFM2 = _LLAMA | _QK_NORMS | _EXPERTS | {"token_embd_norm": "model.embedding_norm"}
_LFM2 |= _layers(
    {
        **{f"shortconv.{part}": f"conv.{part}" for part in ("in_proj", "conv", "out_proj")},
        "attn_output": "self_attn.out_proj",
        "ffn_gate": "feed_forward.w1",
        "ffn_down": "feed_forward.w2",
        "ffn_up": "feed_forward.w3",
        "exp_probs_b.bias": "feed_forward.expert_bias",
    }
)

_CLASSIFIER = {"cls.output": "classifier"}
_ENCODER = _CLASSIFIER | {
    "token_embd": "embeddings.word_embeddings",
    "position_embd": "embeddings.position_embeddings",
    "token_types": "embeddings.token_type_embeddings",
    "token_embd_norm": "embeddings.LayerNorm",
    "cls": "pooler.dense",
}
_BERT = _ENCODER | _layers(
    {
        "attn_q": "attention.self.query",
        "attn_k": "attention.self.key",
        "attn_v": "attention.self.value",
        "attn_output": "attention.output.dense",
        "attn_output_norm": "attention.output.LayerNorm",
        "ffn_up": "intermediate.dense",
        "ffn_down": "output.dense",
        "layer_output_norm": "output.LayerNorm",
    },
    "encoder.layer",
)
_NOMIC_BERT = _ENCODER | _layers(
    {
        **{f"attn_{part}": f"self_attn.{part}_proj" for part in "qkv"},
        **{f"ffn_{part}": f"mlp.{part}_proj" for part in ("gate", "up", "down")},
        "attn_output": "self_attn.o_proj",
        "attn_output_norm": "post_attention_layernorm",
        "layer_output_norm": "post_mlp_layernorm",
    },
    "layers",
)

ARCHITECTURES = {
    "llama": Architecture("llama", configs.llama, _LLAMA | _EXPERTS, interleaved_qk=True),
    "mistral3": Architecture("llama", configs.mistral3, _LLAMA, interleaved_qk=True),
    "muse-glimmer": Architecture(
        "muse_glimmer_text",
        configs.muse_glimmer,
        _GEMMA3 | _layers({"attn_gate": "self_attn.gate_proj"}),
        interleaved_qk=True,
        shifted_norms=True,
        plain_norms=("output_norm",),
    ),
    "qwen2": Architecture("qwen2", configs.qwen2, _LLAMA),
    "qwen3": Architecture("qwen3", configs.qwen3, _LLAMA | _QK_NORMS | _CLASSIFIER),
    "qwen3moe": Architecture("qwen3_moe", configs.qwen3_moe, _LLAMA | _QK_NORMS | _EXPERTS),
    "qwen3vl": Architecture("qwen3_vl_text", configs.qwen3_vl, _LLAMA | _QK_NORMS | _CLASSIFIER),
    "qwen3vlmoe": Architecture(
        "qwen3_vl_moe_text", configs.qwen3_vl, _LLAMA | _QK_NORMS | _EXPERTS
    ),
    "qwen35": _QWEN3_5,
    "qwen35moe": _QWEN3_5._replace(
        model_type="qwen3_5_moe_text",
        config=configs.qwen3_5_moe,
        names=_HYBRID_MOE,
    ),
    "deepseek2": Architecture("deepseek_v3", deepseek.config, _DEEPSEEK2),
    "qwen3next": _QWEN3_5._replace(
        model_type="qwen3_next", config=configs.qwen3_next, names=_QWEN3_NEXT
    ),
    "qwen4exp": _QWEN3_5._replace(model_type="qwen4_exp_text", config=configs.qwen4, names=_QWEN4),
    "phi3": Architecture("phi3", configs.phi3, _PHI3),
    "granite": Architecture("granite", hybrid_configs.granite, _LLAMA, interleaved_qk=True),
    "granitemoe": _GRANITE4,
    "granitehybrid": _GRANITE4,
    "nemotron_h": _NEMOTRON_H,
    "nemotron_h_moe": _NEMOTRON_H,
    "lfm2": Architecture("lfm2", hybrid_configs.lfm2, _LFM2),
    "lfm2moe": Architecture("lfm2_moe", hybrid_configs.lfm2_moe, _LFM2),
    "smollm3": Architecture("smollm3", configs.smollm3, _LLAMA, interleaved_qk=True),
    "gpt2": Architecture("gpt2", configs.gpt2, _GPT2),
    "starcoder2": Architecture("starcoder2", configs.starcoder2, _STARCODER2),
    "gemma3": Architecture("gemma3_text", configs.gemma3, _GEMMA3, shifted_norms=True),
    "gemma4": Architecture("gemma4_text", configs.gemma4, _GEMMA4),
    "gpt-oss": Architecture("gpt_oss", configs.gpt_oss, _GPT_OSS),
    "bert": Architecture("bert", configs.bert, _BERT),
    "nomic-bert": Architecture("nomic_bert", configs.nomic_bert, _NOMIC_BERT),
}
