"""LFM2, its mixture of experts and LFM3. Most blocks have a gated short convolution in place of
attention."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from tokenmill.errors import ModelError
from tokenmill.graph import Linear, Ops, Rows
from tokenmill.models.config import FULL, SLIDING, Config
from tokenmill.models.family import Family
from tokenmill.models.layers.attention import SelfAttention, TokenMixer
from tokenmill.models.layers.convolution import conv1d
from tokenmill.models.layers.decoder import Decoder
from tokenmill.models.layers.loader import Loader
from tokenmill.models.layers.mlp import FeedForward, Moe, gated_mlp, sigmoid_routing
from tokenmill.models.layers.norms import rms_norm
from tokenmill.models.llama import Llama

CONV = "conv"


class Lfm3(Llama):
    """Also normalizes what each layer adds to the residual stream. LFM2 has Llama's own pass."""

    def __init__(self, loader: Loader) -> None:
        super().__init__(loader, _lfm3_mixer)
        self.post_norms = [
            [rms_norm(loader, f"model.layers.{i}.post_{part}_norm") for part in ("operator", "ffn")]
            for i in range(loader.layers)
        ]

    def forward(self, ops: Ops) -> Rows:
        x, blocks = self.embed(ops), zip(self.blocks, self.post_norms, strict=True)
        for block, (after_attention, after_mlp) in ops.layers(blocks):
            x = ops.add(x, after_attention(ops, block.attention(ops, block.attention_norm(ops, x))))
            x = ops.add(x, after_mlp(ops, block.mlp(ops, block.mlp_norm(ops, x))))
        return self.head(ops, self.norm(ops, x))


class ShortConvolution:
    """A convolution over a few tokens, between two gates."""

    def __init__(self, loader: Loader, layer: int) -> None:
        at, width = f"model.layers.{layer}.conv", loader.width
        self.input = loader.weights.linear(f"{at}.in_proj", 3 * width, width)
        self.convolution = conv1d(loader, layer, f"{at}.conv", width, "conv_L_cache")
        self.out = loader.weights.linear(f"{at}.out_proj", width, width)

    def __call__(self, ops: Ops, x: Rows) -> Rows:
        b, c, x = ops.split(ops.linear(x, self.input), x.width, x.width, x.width)
        return ops.linear(ops.multiply(c, self.convolution(ops, ops.multiply(b, x))), self.out)


class HeadGatedAttention(SelfAttention):
    """`g_proj` gives one gate for each head's output."""

    def projections(self, loader: Loader, at: str) -> Sequence[Linear]:
        gate = loader.weights.linear(f"{at}.g_proj", self.shape.heads, loader.width, exact=True)
        return *super().projections(loader, at), gate

    def __call__(self, ops: Ops, x: Rows) -> Rows:
        q, k, v, gate = ops.linears(x, *self.qkv)
        ops.cache(self.k_norm(ops, k), v, self.shape, self.rope)
        y = ops.attend(self.q_norm(ops, q), self.shape, self.rope)
        return ops.linear(ops.multiply_heads(y, ops.activate(gate, "sigmoid")), self.out)


def _lfm2_mixer(loader: Loader, layer: int) -> TokenMixer:
    if loader.layer_type(layer, (FULL, CONV)) == CONV:
        return ShortConvolution(loader, layer)
    return SelfAttention(loader, layer, qk_norm=rms_norm)


def _lfm3_mixer(loader: Loader, layer: int) -> TokenMixer:
    if loader.layer_type(layer, (FULL, SLIDING, CONV)) == CONV:
        return ShortConvolution(loader, layer)
    attention = HeadGatedAttention if loader.config.get("use_attention_gate") else SelfAttention
    return attention(loader, layer, qk_norm=rms_norm)


def _lfm3(loader: Loader) -> Llama:
    return Lfm3(loader) if loader.config.get("use_sandwich_norm") else Llama(loader, _lfm3_mixer)


def _lfm2_moe_mlp(loader: Loader, layer: int) -> FeedForward:
    config = loader.config
    if layer < config.size("num_dense_layers", least=0):
        return gated_mlp(loader, layer)
    moe = Moe(loader, layer)
    bias = f"model.layers.{layer}.mlp.expert_bias" if config.get("use_expert_bias") else None
    moe.routing = sigmoid_routing(loader, config.size("num_experts"), bias)._replace(eps=1e-6)
    return moe


def _lfm2_sizes(config: Config) -> dict[str, Any]:
    """The config states the MLP's width before it was cut to two thirds and rounded up."""
    # Only the class's name tells these encoders from the decoders of the same model_type.
    if encoders := [name for name in config.items("architectures") if "Bidirectional" in str(name)]:
        raise ModelError(f"{encoders[0]} is not supported: it attends in both directions")
    if not config.get("block_auto_adjust_ff_dim"):
        return {}
    width = int(
        2 * config.size("intermediate_size") // 3 * config.number("block_ffn_dim_multiplier")
    )
    return {"intermediate_size": width + -width % config.size("block_multiple_of")}


def _lfm2_layer_type(config: Config, layer: int) -> str:
    attends = "full_attn_idxs" not in config or layer in config.items("full_attn_idxs")
    return FULL if attends else CONV


_DEFAULTS = {
    "max_position_embeddings": 128000,
    "rms_norm_eps": 1e-5,
    "rope_theta": 1e6,
    "tie_word_embeddings": True,
    "num_key_value_heads": 8,
    "conv_L_cache": 3,
}
_LFM2: Family[Decoder] = Family(
    partial(Llama, attention=_lfm2_mixer),
    {
        **_DEFAULTS,
        "block_auto_adjust_ff_dim": True,
        "block_ffn_dim_multiplier": 1,
        "block_multiple_of": 256,
    },
    keys={
        "norm_eps": "rms_norm_eps",
        "tie_embedding": "tie_word_embeddings",
        "block_ff_dim": "intermediate_size",
    },
    names={
        r"embedding_norm": "norm",
        r"\.operator_norm": ".input_layernorm",
        r"\.ffn_norm": ".post_attention_layernorm",
        r"\.([qk])_layernorm": r".\1_norm",
        r"self_attn\.out_proj": "self_attn.o_proj",
        r"self_attn\.gate_proj": "self_attn.g_proj",
        r"feed_forward": "mlp",
        r"\.w1\.": ".gate_proj.",
        r"\.w3\.": ".up_proj.",
        r"\.w2\.": ".down_proj.",
    },
    derive=_lfm2_sizes,
    requires={"hidden_act": "silu"},
    layer_type=_lfm2_layer_type,
)

FAMILIES = {
    "lfm2": _LFM2,
    "lfm2_moe": replace(
        _LFM2,
        network=partial(Llama, attention=_lfm2_mixer, mlp=_lfm2_moe_mlp),
        defaults={
            **_DEFAULTS,
            "num_dense_layers": 2,
            "num_experts_per_tok": 4,
            "use_expert_bias": True,
        },
    ),
    "lfm3": replace(
        _LFM2,
        network=_lfm3,
        defaults={
            **_DEFAULTS,
            "num_key_value_heads": 4,
            "head_dim": 128,
            "conv_L_cache": 7,
            "sliding_window": 256,
            "use_sandwich_norm": True,
            "use_attention_gate": True,
            "rope_parameters": {
                SLIDING: {"rope_theta": 1e4},
                FULL: {"rope_type": "proportional", "partial_rotary_factor": 0.5},
            },
        },
        layer_type=lambda config, layer: (SLIDING if layer else CONV, CONV, FULL, CONV)[layer % 4],
    ),
}
