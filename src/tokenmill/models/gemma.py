"""Gemma 3 and 4, which normalize both the input and the output of each attention and MLP."""

from dataclasses import replace
from typing import Any

from tokenmill.errors import ModelError
from tokenmill.graph import Attention, Ops, Rows
from tokenmill.models import layouts
from tokenmill.models.config import FULL, SLIDING, Config
from tokenmill.models.family import Family
from tokenmill.models.layers.attention import (
    SelfAttention,
    TokenMixer,
    attention_shape,
    input_projections,
    output_projection,
)
from tokenmill.models.layers.decoder import Decoder, LmHead
from tokenmill.models.layers.loader import Loader
from tokenmill.models.layers.mlp import Moe, gated_mlp, intermediate_size
from tokenmill.models.layers.norms import LoadNorm, Norm, rms_norm, scaled, zero_centered_rms_norm


class Gemma3(Decoder):
    def __init__(self, loader: Loader) -> None:
        super().__init__(loader)
        norm, scale = zero_centered_rms_norm, loader.config.number("query_pre_attn_scalar", 256)
        self.blocks = [
            GemmaBlock(loader, i, norm, SelfAttention(loader, i, scale**-0.5, qk_norm=norm))
            for i in range(loader.layers)
        ]
        self.norm = norm(loader, "model.norm")
        self.head = LmHead(loader, self.embeddings)

    def forward(self, ops: Ops) -> Rows:
        x = self.embed(ops)
        for block in ops.layers(self.blocks):
            x = block.attend(ops, x)
            x = block.feed_forward(ops, x)
        return self.head(ops, self.norm(ops, x))


class GemmaBlock:
    def __init__(
        self, loader: Loader, layer: int, norm: LoadNorm, attention: TokenMixer, inner: int = 0
    ) -> None:
        at = f"model.layers.{layer}"
        self.attention, self.mlp = attention, gated_mlp(loader, layer, inner)
        self.attention_norm = norm(loader, f"{at}.input_layernorm")
        self.post_attention_norm = norm(loader, f"{at}.post_attention_layernorm")
        self.mlp_norm = norm(loader, f"{at}.pre_feedforward_layernorm")
        self.post_mlp_norm = norm(loader, f"{at}.post_feedforward_layernorm")

    def attend(self, ops: Ops, x: Rows) -> Rows:
        y = self.attention(ops, self.attention_norm(ops, x))
        return ops.add(x, self.post_attention_norm(ops, y))

    def feed_forward(self, ops: Ops, x: Rows) -> Rows:
        return ops.add(x, self.post_mlp_norm(ops, self.mlp(ops, self.mlp_norm(ops, x))))


class Gemma4(Decoder):
    """Adds per-layer embeddings, shared KV caches, and experts beside the MLP."""

    def __init__(self, loader: Loader) -> None:
        super().__init__(loader)
        size = loader.config.size("hidden_size_per_layer_input", 0, least=0)
        self.per_layer = PerLayerEmbeddings(loader, size, self.vocab_size) if size else None
        caches: dict[str, Attention] = {}
        self.attentions = [Gemma4Attention(loader, i, caches) for i in range(loader.layers)]
        self.blocks = [Gemma4Block(loader, i, own, size) for i, own in enumerate(self.attentions)]
        self.norm = rms_norm(loader, "model.norm")
        self.head = LmHead(loader, self.embeddings)

    def forward(self, ops: Ops) -> Rows:
        x = self.embed(ops)
        per_layer = self.per_layer(ops, x) if self.per_layer else None
        for block in ops.layers(self.blocks):
            x = block.attend(ops, x)
            x = block.feed_forward(ops, x)
            if block.per_layer_input and per_layer is not None:
                x = block.per_layer_input(ops, x, per_layer)
            x = scaled(ops, x, block.scale)
        return self.head(ops, self.norm(ops, x))


class Gemma4Attention:
    """The last `num_kv_shared_layers` layers compute no keys and values of their own."""

    def __init__(self, loader: Loader, layer: int, caches: dict[str, Attention]) -> None:
        """`caches` has the latest KV cache of each layer type, which a sharing layer reads."""
        config, at, last = loader.config, f"model.layers.{layer}.self_attn", loader.layers - 1
        last_cached = last - config.size("num_kv_shared_layers", 0, least=0, most=last)
        self.shares_cache = layer > last_cached
        # The last layer has full attention, whatever `layer_types` says.
        kind = FULL if layer == last else loader.layer_type(layer)
        keys_are_values = kind == FULL and config.get("attention_k_eq_v")
        if kind == FULL and "per_layer_config" not in config:
            kv_heads = config.get("num_global_key_value_heads") if keys_are_values else None
            own = {"head_dim": config.get("global_head_dim"), "num_key_value_heads": kv_heads}
            config = config.updated(own)

        if not self.shares_cache:
            caches[kind] = attention_shape(config, layer, kind, scale=1.0)
            loader.caches.append(caches[kind])
        elif kind not in caches:
            raise ModelError(f"num_kv_shared_layers leaves layer {layer} no {kind} cache to read")
        # A shape names its cache, so a sharing layer takes the earlier layer's shape.
        self.shape, size = caches[kind], caches[kind].head_size
        self.rope = loader.rope(kind, size)
        parts = "q" if self.shares_cache else "qk" if keys_are_values else "qkv"
        self.qkv = input_projections(loader, at, self.shape, parts)
        self.q_norm = rms_norm(loader, f"{at}.q_norm", size)
        if self.shares_cache:
            loader.weights.skip(f"{at}.k_", f"{at}.v_")
        else:
            self.k_norm = rms_norm(loader, f"{at}.k_norm", size)
            self.v_norm = Norm(loader.eps, head_size=size)
        self.out = output_projection(loader, at, self.shape)

    def __call__(self, ops: Ops, x: Rows) -> Rows:
        q, *kv = ops.linears(x, *self.qkv)
        if not self.shares_cache:  # With `attention_k_eq_v`, one projection gives both k and v.
            ops.cache(self.k_norm(ops, kv[0]), self.v_norm(ops, kv[-1]), self.shape, self.rope)
        return ops.linear(ops.attend(self.q_norm(ops, q), self.shape, self.rope), self.out)


class Gemma4Block(GemmaBlock):
    def __init__(self, loader: Loader, layer: int, attention: Gemma4Attention, size: int) -> None:
        """`size` is that of the per-layer embeddings, or 0."""
        config, weights, at = loader.config, loader.weights, f"model.layers.{layer}"
        factor = 2 if config.get("use_double_wide_mlp") and attention.shares_cache else 1
        super().__init__(loader, layer, rms_norm, attention, factor * intermediate_size(loader))
        self.moe = None
        if config.get("enable_moe_block"):
            self.moe = Moe(loader, layer, "router.proj", "router.per_expert_scale")
            gain, scale = weights.take(f"{at}.router.scale", loader.width), loader.width**-0.5
            self.router_norm = Norm(loader.eps, layouts.derived(gain, lambda gain: gain * scale))
            self.moe_norm = rms_norm(loader, f"{at}.pre_feedforward_layernorm_2")
            self.post_dense_norm = rms_norm(loader, f"{at}.post_feedforward_layernorm_1")
            self.post_moe_norm = rms_norm(loader, f"{at}.post_feedforward_layernorm_2")
        self.per_layer_input = PerLayerInput(loader, layer, size) if size else None
        self.scale = weights.take(f"{at}.layer_scalar", 1).floats().item()

    def feed_forward(self, ops: Ops, x: Rows) -> Rows:
        y = self.mlp(ops, self.mlp_norm(ops, x))
        if self.moe:
            scores = ops.linear(self.router_norm(ops, x), self.moe.router)
            routed = self.post_moe_norm(ops, self.moe.experts(ops, self.moe_norm(ops, x), scores))
            y = ops.add(self.post_dense_norm(ops, y), routed)
        return ops.add(x, self.post_mlp_norm(ops, y))


class PerLayerEmbeddings:
    """For each token, a short vector for every layer, side by side in one row."""

    def __init__(self, loader: Loader, size: int, vocab_size: int) -> None:
        weights, total = loader.weights, loader.layers * size
        self.size, self.width = size, loader.width
        # Token ids are checked against the vocabulary alone, so the table must cover it.
        self.table = weights.vocab_table("model.embed_tokens_per_layer", vocab_size, total)
        self.projection = weights.linear("model.per_layer_model_projection", total, loader.width)
        self.norm = rms_norm(loader, "model.per_layer_projection_norm", size)

    def __call__(self, ops: Ops, embedded: Rows) -> Rows:
        x = self.norm(ops, ops.multiply(ops.linear(embedded, self.projection), self.width**-0.5))
        x = ops.add(x, ops.multiply(ops.embed(self.table), self.size**0.5))
        return ops.multiply(x, 0.5**0.5)


class PerLayerInput:
    """Adds one layer's part of the per-layer embeddings to the residual stream, which gates it."""

    def __init__(self, loader: Loader, layer: int, size: int) -> None:
        at = f"model.layers.{layer}"
        self.columns = layer * size, (layer + 1) * size
        self.gate = loader.weights.linear(f"{at}.per_layer_input_gate", size, loader.width)
        self.activation = loader.activation
        self.out = loader.weights.linear(f"{at}.per_layer_projection", loader.width, size)
        self.norm = rms_norm(loader, f"{at}.post_per_layer_input_norm")

    def __call__(self, ops: Ops, x: Rows, inputs: Rows) -> Rows:
        y = ops.activate(ops.linear(x, self.gate), self.activation)
        y = ops.linear(ops.multiply(y, ops.columns(inputs, *self.columns)), self.out)
        return ops.add(x, self.norm(ops, y))


def _layer_type(config: Config, layer: int) -> str:
    return FULL if config.every_nth(layer, "sliding_window_pattern", 6) else SLIDING


def _embedding_scale(config: Config) -> dict[str, Any]:
    return {"embedding_multiplier": config.size("hidden_size") ** 0.5}


_SHARED_DEFAULTS = {
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "hidden_activation": "gelu_pytorch_tanh",
    "max_position_embeddings": 131072,
    "tie_word_embeddings": True,
}
_GEMMA3 = Family[Decoder](
    Gemma3,
    {
        **_SHARED_DEFAULTS,
        "vocab_size": 262208,
        "num_hidden_layers": 26,
        "sliding_window": 4096,
        "rope_theta": 1e6,
        "rope_local_base_freq": 1e4,
    },
    derive=_embedding_scale,
    layer_type=_layer_type,
    activation_key="hidden_activation",
)
_GEMMA4 = replace(
    _GEMMA3,
    network=Gemma4,
    defaults={
        **_SHARED_DEFAULTS,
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
)

FAMILIES = {
    "gemma3_text": _GEMMA3,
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
}
