"""Llama, and the families that differ from it only in their choice of layers."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from tokenmill.graph import Ops, Rows
from tokenmill.graph.tensor import Floats, Integers
from tokenmill.models.config import FULL, SLIDING, Config
from tokenmill.models.family import Family
from tokenmill.models.layers.attention import SelfAttention, TokenMixer
from tokenmill.models.layers.block import Block
from tokenmill.models.layers.decoder import Decoder, LmHead
from tokenmill.models.layers.loader import Loader
from tokenmill.models.layers.mlp import FeedForward, LoadMlp, Moe, gated_mlp, plain_mlp
from tokenmill.models.layers.norms import LoadNorm, layer_norm, rms_norm, scaled


class Llama(Decoder):
    def __init__(
        self,
        loader: Loader,
        attention: Callable[[Loader, int], TokenMixer] = SelfAttention,
        mlp: LoadMlp = gated_mlp,
        norm: LoadNorm = rms_norm,
    ) -> None:
        super().__init__(loader)

        def load_block(layer: int) -> Block:
            return Block(loader, layer, norm, attention(loader, layer), mlp)

        self.load_block, self.load_norm = load_block, norm  # for a multi-token head
        self.blocks = [load_block(i) for i in range(loader.layers)]
        self.norm = norm(loader, "model.norm")
        self.head = LmHead(loader, self.embeddings)

    def forward(self, ops: Ops) -> Rows:
        x = self.embed(ops)
        for block in ops.layers(self.blocks):
            x = ops.add(x, block.attention(ops, block.attention_norm(ops, x)))
            x = ops.add(x, block.mlp(ops, block.mlp_norm(ops, x)))
        return self.head(ops, self.norm(ops, x))


class Granite(Llama):
    """Scales what each layer adds to the residual stream."""

    def __init__(
        self,
        loader: Loader,
        attention: Callable[[Loader, int], TokenMixer] | None = None,
        mlp: LoadMlp = gated_mlp,
    ) -> None:
        scale = loader.config.number("attention_multiplier", 1)
        super().__init__(loader, attention or partial(SelfAttention, scale=scale), mlp)
        self.multiplier = loader.config.number("residual_multiplier", 1)

    def forward(self, ops: Ops) -> Rows:
        x = self.embed(ops)
        for block in ops.layers(self.blocks):
            y = block.attention(ops, block.attention_norm(ops, x))
            x = ops.add(x, scaled(ops, y, self.multiplier))
            y = block.mlp(ops, block.mlp_norm(ops, x))
            x = ops.add(x, scaled(ops, y, self.multiplier))
        return self.head(ops, self.norm(ops, x))


class GptOssMoe(Moe):
    """Experts with a clamped SwiGLU."""

    transposed = True

    def __init__(self, loader: Loader, layer: int) -> None:
        super().__init__(loader, layer)
        self.limit = loader.config.number("swiglu_limit", 7)
        self.alpha = loader.config.number("swiglu_alpha", 1.702)

    def expert(self, ops: Ops, x: Rows) -> Rows:
        gate, up = ops.linears(x, self.mlp.gate, self.mlp.up)
        # g * sigmoid(alpha * g) is silu(alpha * g) / alpha, which reads g once.
        gate = ops.multiply(ops.clamp(gate, -math.inf, self.limit), self.alpha)
        up = ops.add(ops.clamp(up, -self.limit, self.limit), 1.0)
        x = ops.multiply(ops.multiply(ops.activate(gate, "silu"), 1 / self.alpha), up)
        return ops.linear(x, self.mlp.down)


@dataclass(frozen=True)
class AttentionTemperature:
    """Llama 4's factor for queries, which grows after each `period` positions."""

    beta: float
    period: int

    def __call__(self, positions: Integers) -> Floats:
        return np.asarray(1 + self.beta * np.log(1 + positions // self.period), np.float32)


class Ministral3Attention(SelfAttention):
    def __init__(self, loader: Loader, layer: int) -> None:
        super().__init__(loader, layer)
        settings = loader.rope(loader.layer_type(layer), self.shape.head_size).settings
        key, period = "llama_4_scaling_beta", settings.size("original_max_position_embeddings")
        beta = settings.number(key) if settings.get(key) else 0.0
        self.temperature = AttentionTemperature(beta, period)

    def __call__(self, ops: Ops, x: Rows) -> Rows:
        q, k, v = ops.linears(x, *self.qkv)
        ops.cache(k, v, self.shape, self.rope)
        q = ops.multiply(q, ops.by_position(self.temperature))
        return ops.linear(ops.attend(q, self.shape, self.rope), self.out)


def _attention_with_sinks(loader: Loader, layer: int) -> SelfAttention:
    attention, name = SelfAttention(loader, layer), f"model.layers.{layer}.self_attn.sinks"
    attention.sinks = loader.weights.take(name, attention.shape.heads)
    return attention


def _ministral3_rope(config: Config) -> dict[str, Any]:
    """The published models' RoPE, if the config has none of its own."""
    if "rope_parameters" in config or "rope_scaling" in config:
        return {}
    yarn = {"rope_type": "yarn", "factor": 16, "original_max_position_embeddings": 16384}
    rest = {"rope_theta": 1e6, "attention_factor": 1, "llama_4_scaling_beta": 0.1}
    return {"rope_parameters": yarn | rest}


def _smollm3_attention(loader: Loader, layer: int) -> SelfAttention:
    return SelfAttention(loader, layer, rope=_smollm3_has_rope(loader.config, layer))


def _smollm3_has_rope(config: Config, layer: int) -> bool:
    if "no_rope_layers" in config:  # Despite the name, a 1 stands for RoPE.
        return bool(config.items("no_rope_layers", layer + 1)[layer])
    return not config.every_nth(layer, "no_rope_layer_interval", 4)


def moe_or_mlp(loader: Loader, layer: int, moe: LoadMlp = Moe) -> FeedForward:
    """A config of Qwen's mixtures may leave some layers dense."""
    dense = layer in loader.config.items("mlp_only_layers")
    sparse = loader.config.every_nth(layer, "decoder_sparse_step", 1) and not dense
    return moe(loader, layer) if sparse else gated_mlp(loader, layer)


def _window_if_sized(config: Config, layer: int) -> str:
    return SLIDING if "sliding_window" in config else FULL


def _window_if_enabled(config: Config, layer: int) -> str:
    return _window_if_sized(config, layer) if config.get("use_sliding_window") else FULL


def _qwen_layer_type(config: Config, layer: int) -> str:
    first = config.size("max_window_layers", 28, least=0)
    return _window_if_enabled(config, layer) if layer >= first else FULL


_QK_NORM = partial(SelfAttention, qk_norm=rms_norm)
# The config of Qwen2-Audio leaves these out.
_QWEN2_SIZES = {"hidden_size": 4096, "num_hidden_layers": 32, "num_attention_heads": 32}
_QWEN = {"max_position_embeddings": 32768, "sliding_window": 4096}
_EXPERT_COUNT = {"num_local_experts": "num_experts"}
_MISTRAL = Family(
    Llama,
    {"max_position_embeddings": 131072, "num_key_value_heads": 8, "sliding_window": 4096},
    layer_type=_window_if_sized,
)

FAMILIES: dict[str, Family[Decoder]] = {
    "llama": Family(Llama),
    "qwen2": Family(Llama, {**_QWEN2_SIZES, **_QWEN}, layer_type=_qwen_layer_type),
    "qwen3": Family(
        partial(Llama, attention=_QK_NORM), {**_QWEN, "head_dim": 128}, layer_type=_qwen_layer_type
    ),
    "mistral": _MISTRAL,
    "ministral": _MISTRAL,
    "ministral3": Family(
        partial(Llama, attention=Ministral3Attention),
        {
            "max_position_embeddings": 262144,
            "num_key_value_heads": 8,
            "head_dim": 128,
            "rms_norm_eps": 1e-5,
        },
        derive=_ministral3_rope,
        layer_type=_window_if_sized,
    ),
    "phi3": Family(
        Llama,
        {
            "max_position_embeddings": 4096,
            "original_max_position_embeddings": 4096,
            "rms_norm_eps": 1e-5,
        },
        layer_type=_window_if_sized,
    ),
    "granite": Family(Granite),
    "smollm3": Family(
        partial(Llama, attention=_smollm3_attention),
        {"max_position_embeddings": 32768, "rope_theta": 2e6, "tie_word_embeddings": True},
        layer_type=lambda config, layer: (
            FULL if _smollm3_has_rope(config, layer) else _window_if_enabled(config, layer)
        ),
    ),
    "starcoder2": Family(
        partial(Llama, mlp=plain_mlp, norm=layer_norm),
        {
            "max_position_embeddings": 4096,
            "hidden_act": "gelu_pytorch_tanh",
            "rms_norm_eps": 1e-5,
            "tie_word_embeddings": True,
        },
        keys={"norm_epsilon": "rms_norm_eps"},
        names={r"mlp\.c_fc": "mlp.up_proj", r"mlp\.c_proj": "mlp.down_proj"},
        layer_type=_window_if_sized,
    ),
    "mixtral": Family(
        partial(Llama, mlp=Moe),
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
        layer_type=_window_if_sized,
    ),
    "qwen3_moe": Family(
        partial(Llama, attention=_QK_NORM, mlp=moe_or_mlp),
        {**_QWEN, "num_experts_per_tok": 8, "norm_topk_prob": False},
        keys=_EXPERT_COUNT,
        layer_type=_window_if_enabled,
    ),
    "gpt_oss": Family(
        partial(Llama, attention=_attention_with_sinks, mlp=GptOssMoe),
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
    ),
}
