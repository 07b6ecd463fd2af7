"""The tables of encoders, and of encoders with a decoder, by transformers' `model_type`."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from tokenmill.backends.tensor import Tensor
from tokenmill.models.config import Config
from tokenmill.models.family import Family


class Pair(NamedTuple):
    """Each half sees the whole checkpoint, and gives the usual names to its own tensors."""

    encoder: Family
    decoder: Family


def with_shared_table(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """A tied table is saved under just one of its names. It comes first, so a half's own wins."""
    ends = "shared.weight", "embed_tokens.weight", "lm_head.weight"
    tables = [tensors[name] for end in ends for name in tensors if name.endswith(end)]
    others = {name: tensor for name, tensor in tensors.items() if not name.endswith(ends[0])}
    return {"shared.weight": tables[0], **others} if tables else others


def never(config: Config, layer: int) -> bool:
    return False


def _after_padding(config: Config) -> Mapping[str, Any]:
    """Positions count on from the id of the padding token."""
    offset = config.size("pad_token_id", 1, least=0) + 1
    return {
        "position_offset": offset,
        "max_position_embeddings": config.size("max_position_embeddings") - offset,
    }


def _bart_config(config: Config) -> Mapping[str, Any]:
    gain = config.size("hidden_size") ** 0.5 if config.get("scale_embedding") else 1
    return {"embedding_multiplier": gain}


def _t5_config(config: Config) -> Mapping[str, Any]:
    kinds = [f"{gate}{name}" for gate in ("", "gated-") for name in ("relu", "gelu", "silu")]
    kind = config.choice("feed_forward_proj", kinds)
    return {
        "hidden_act": "gelu_new" if kind == "gated-gelu" else kind.removeprefix("gated-"),
        "ungated": not kind.startswith("gated-"),
    }


def _t5_decoder_config(config: Config) -> Mapping[str, Any]:
    scales = config.get("scale_decoder_outputs", config.get("tie_word_embeddings"))
    return {
        **_t5_config(config),
        "num_hidden_layers": config.get("num_decoder_layers", config.get("num_hidden_layers")),
        "logits_scaling": config.size("hidden_size") ** 0.5 if scales else 1,
    }


_EMBEDDINGS = {
    r"^(bert|roberta|mpnet|distilbert|nomic_bert)\.": "",
    r"\.gamma$": ".weight",
    r"\.beta$": ".bias",
    r"^embeddings\.word_embeddings": "model.embed_tokens",
    r"^embeddings\.position_embeddings": "model.embed_positions",
    r"^embeddings\.token_type_embeddings": "model.embed_types",
    r"^(embeddings\.LayerNorm|emb_ln)": "model.embed_norm",
    r"^(encoder\.layers?|transformer\.layer|layers)\.": "model.layers.",
    r"^(pooler\.dense|classifier\.dense|pre_classifier)": "pooler",
    r"^classifier\.out_proj": "classifier",
}
_BERT = Family(
    {
        "max_position_embeddings": 512,
        "type_vocab_size": 2,
        "hidden_act": "gelu",
        "rms_norm_eps": 1e-12,
    },
    keys={"layer_norm_eps": "rms_norm_eps"},
    names={
        **_EMBEDDINGS,
        r"attention\.self\.([qkv])(uery|ey|alue)": r"self_attn.\1_proj",
        r"attention\.attn\.([qkvo])": r"self_attn.\1_proj",
        r"attention\.output\.dense": "self_attn.o_proj",
        r"attention\.(output\.)?LayerNorm": "input_layernorm",
        r"intermediate\.dense": "mlp.up_proj",
        r"output\.dense": "mlp.down_proj",
        r"output\.LayerNorm": "post_attention_layernorm",
        r"^encoder\.relative_attention_bias": "model.relative_bias",
    },
    requires={"position_embedding_type": "absolute", "is_decoder": False},
    rotates=never,
    norm="layer",
    norms_after=True,
    learned_positions=True,
    mlp="plain",
)
_ROBERTA = replace(_BERT, derive=_after_padding)

ENCODERS = {
    "bert": _BERT,
    "roberta": _ROBERTA,
    "xlm-roberta": _ROBERTA,
    "camembert": _ROBERTA,
    "mpnet": replace(
        _ROBERTA,
        defaults={
            **_BERT.defaults,
            "type_vocab_size": 0,
            "relative_attention_num_buckets": 32,
            "relative_attention_max_distance": 128,
        },
        relative_bias=True,
    ),
    "distilbert": replace(
        _BERT,
        defaults={**_BERT.defaults, "type_vocab_size": 0, "pooler_act": "relu"},
        keys={
            "dim": "hidden_size",
            "hidden_dim": "intermediate_size",
            "n_heads": "num_attention_heads",
            "n_layers": "num_hidden_layers",
            "activation": "hidden_act",
        },
        names={
            **_EMBEDDINGS,
            r"attention\.([qkvo])(ut)?_lin": r"self_attn.\1_proj",
            r"sa_layer_norm": "input_layernorm",
            r"ffn\.lin1": "mlp.up_proj",
            r"ffn\.lin2": "mlp.down_proj",
            r"output_layer_norm": "post_attention_layernorm",
        },
    ),
    "nomic_bert": Family(
        {
            "max_position_embeddings": 2048,
            "type_vocab_size": 2,
            "rms_norm_eps": 1e-12,
            "rope_theta": 1000,
        },
        keys={
            "n_embd": "hidden_size",
            "n_inner": "intermediate_size",
            "n_head": "num_attention_heads",
            "n_layer": "num_hidden_layers",
            "max_trained_positions": "max_position_embeddings",
            "layer_norm_eps": "rms_norm_eps",
            "layer_norm_epsilon": "rms_norm_eps",
            "rotary_emb_base": "rope_theta",
        },
        names={
            **_EMBEDDINGS,
            r"\.attn\.Wqkv": ".self_attn.qkv_proj",
            r"\.attn\.out_proj": ".self_attn.o_proj",
            r"norm1|post_attention_layernorm": "input_layernorm",
            r"norm2|post_mlp_layernorm": "post_attention_layernorm",
            r"fc11": "up_proj",
            r"fc12": "gate_proj",
            r"fc2": "down_proj",
        },
        requires={
            "moe_every_n_layers": 0,
            "activation_function": "swiglu",
            "prenorm": False,
            "causal": False,
            "rotary_emb_fraction": 1,
            "rotary_emb_interleaved": False,
        },
        norm="layer",
        norms_after=True,
    ),
}


def bart_half(half: str) -> Family:
    """`half` is "encoder" or "decoder"."""
    return Family(
        {
            "max_position_embeddings": 1024,
            "position_offset": 2,
            "hidden_act": "gelu",
            "rms_norm_eps": 1e-5,
            "tie_word_embeddings": True,
        },
        keys={
            "d_model": "hidden_size",
            "activation_function": "hidden_act",
            f"{half}_layers": "num_hidden_layers",
            f"{half}_attention_heads": "num_attention_heads",
            f"{half}_ffn_dim": "intermediate_size",
        },
        names={
            r"^shared": "model.embed_tokens",
            rf"^(model\.)?{half}\.": "model.",
            r"^model\.layernorm_embedding": "model.embed_norm",
            r"^model\.layer_norm": "model.norm",
            r"self_attn_layer_norm": "input_layernorm",
            r"encoder_attn_layer_norm": "cross_layernorm",
            r"final_layer_norm": "post_attention_layernorm",
            r"encoder_attn": "cross_attn",
            r"\.out_proj": ".o_proj",
            r"\.fc1": ".mlp.up_proj",
            r"\.fc2": ".mlp.down_proj",
        },
        derive=_bart_config,
        rotates=never,
        norm="layer",
        norms_after=True,
        learned_positions=True,
        mlp="plain",
        crosses=half == "decoder",
    )


def _t5_half(half: str, **defaults: Any) -> Family:
    decodes = half == "decoder"
    return Family(
        {
            "max_position_embeddings": 512,
            "head_dim": 64,
            "feed_forward_proj": "relu",
            "relative_attention_num_buckets": 32,
            "relative_attention_max_distance": 128,
            "tie_word_embeddings": True,
            **defaults,
        },
        keys={
            "d_model": "hidden_size",
            "d_kv": "head_dim",
            "d_ff": "intermediate_size",
            "num_layers": "num_hidden_layers",
            "num_heads": "num_attention_heads",
            "n_positions": "max_position_embeddings",
            "layer_norm_epsilon": "rms_norm_eps",
        },
        names={
            rf"^(shared|{half}\.embed_tokens)": "model.embed_tokens",
            rf"^{half}\.final_layer_norm": "model.norm",
            rf"^{half}\.block\.0\.layer\.0\.\w+\.relative_attention_bias": "model.relative_bias",
            rf"^{half}\.block": "model.layers",
            r"layer\.0\.layer_norm": "input_layernorm",
            r"layer\.1\.layer_norm": "cross_layernorm" if decodes else "post_attention_layernorm",
            r"layer\.2\.layer_norm": "post_attention_layernorm",
            r"layer\.0\.SelfAttention\.([qkvo])\.": r"self_attn.\1_proj.",
            r"layer\.1\.EncDecAttention\.([qkvo])\.": r"cross_attn.\1_proj.",
            r"layer\.\d\.DenseReluDense\.wi_0": "mlp.gate_proj",
            r"layer\.\d\.DenseReluDense\.wi(_1)?": "mlp.up_proj",
            r"layer\.\d\.DenseReluDense\.wo": "mlp.down_proj",
        },
        derive=_t5_decoder_config if decodes else _t5_config,
        rotates=never,
        attention_scale=lambda config, layer: 1.0,
        relative_bias=True,
        crosses=decodes,
    )


_MT5 = {"feed_forward_proj": "gated-gelu", "scale_decoder_outputs": False}

PAIRS = {
    "t5": Pair(_t5_half("encoder"), _t5_half("decoder")),
    "mt5": Pair(_t5_half("encoder", **_MT5), _t5_half("decoder", **_MT5)),
    "bart": Pair(bart_half("encoder"), bart_half("decoder")),
}
