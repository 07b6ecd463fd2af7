"""Inkling-2: a mixture of experts with attention residuals, short convolutions and no RoPE.

Its layers come in groups. Each group sums its outputs in a residual stream of its own, and each
attention and MLP reads a mixture of its group's stream and those of all earlier groups.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from tokenmill.graph import Linear, Ops, Rows
from tokenmill.graph.tensor import Floats, Integers, Tensor
from tokenmill.models import layouts
from tokenmill.models.config import FULL, SLIDING, Config
from tokenmill.models.family import Family
from tokenmill.models.layers.attention import attention_shape
from tokenmill.models.layers.convolution import CausalConvolution
from tokenmill.models.layers.decoder import Decoder, LmHead
from tokenmill.models.layers.loader import Loader
from tokenmill.models.layers.mlp import sigmoid_routing
from tokenmill.models.layers.norms import Norm, rms_norm, softcap

_LAYER_TYPES = {"hybrid": FULL, "hybrid_sliding": SLIDING}
_STREAM_NORM = Norm(1e-6)


class Inkling2(Decoder):
    def __init__(self, loader: Loader) -> None:
        tensors, vocab_size = loader.weights.tensors, loader.config.size("vocab_size")
        for name in {"model.embed_tokens.weight", "lm_head.weight"} & tensors.keys():
            if (table := tensors[name]).rows > vocab_size:  # The last rows are padding.
                tensors[name] = replace(table, shape=(vocab_size, table.shape[-1]))
        super().__init__(loader)
        self.embedding_norm = rms_norm(loader, "model.embed_norm")
        self.blocks = [Inkling2Block(loader, i) for i in range(loader.layers)]
        self.final_input = AttentionResidual(loader, "model.attn_res.output_query")
        self.norm = rms_norm(loader, "model.norm")
        self.head = LmHead(loader, self.embeddings)

    def forward(self, ops: Ops) -> Rows:
        x = ops.substitute(self.embedding_norm(ops, ops.embed(self.embeddings)))
        earlier: list[Rows] = []  # the embeddings, and the stream of each finished group
        for block in ops.layers(self.blocks):
            streams = [*earlier, _STREAM_NORM(ops, x)]
            y = block.attend(ops, block.attention_input(ops, streams) if earlier else [x])
            earlier, x = (streams, y) if block.starts_group else (earlier, ops.add(x, y))
            [y] = block.mlp_input(ops, [*earlier, _STREAM_NORM(ops, x)])
            x = ops.add(x, block.feed_forward(ops, y))
        [x] = self.final_input(ops, [*earlier, _STREAM_NORM(ops, x)])
        return self.head(ops, self.norm(ops, x))


class Inkling2Block:
    def __init__(self, loader: Loader, layer: int) -> None:
        at, width = f"model.layers.{layer}", loader.width
        self.starts_group = layer % loader.config.size("n_layers_per_attn_res_block") == 0
        kind = _LAYER_TYPES[loader.layer_type(layer, list(_LAYER_TYPES))]
        # In a global layer, queries, keys and values each have an input of their own.
        norms = ["attn_norm"] if kind == SLIDING else [f"{part}_input_norm" for part in "qkv"]
        if layer:
            name = f"model.attn_res.attn_queries.{layer - 1}"
            self.attention_input = AttentionResidual(loader, name, len(norms))
        self.attention_norms = [rms_norm(loader, f"{at}.{name}") for name in norms]
        self.attention = Inkling2Attention(loader, layer, kind)
        self.attention_filter = _static_convolution(loader, layer, f"{at}.attn_sconv", width)
        self.mlp_input = AttentionResidual(loader, f"model.attn_res.mlp_queries.{layer}")
        self.mlp_norm = rms_norm(loader, f"{at}.mlp_norm")
        self.mlp = Inkling2Moe(loader, f"{at}.mlp")
        self.mlp_filter = _static_convolution(loader, layer, f"{at}.mlp_sconv", width)

    def attend(self, ops: Ops, inputs: Sequence[Rows]) -> Rows:
        """There is one input, or one each for queries, keys and values."""
        inputs = [norm(ops, inputs[i % len(inputs)]) for i, norm in enumerate(self.attention_norms)]
        return self.attention_filter(ops, self.attention(ops, *inputs * (3 // len(inputs))))

    def feed_forward(self, ops: Ops, x: Rows) -> Rows:
        return self.mlp_filter(ops, self.mlp(ops, self.mlp_norm(ops, x)))


class AttentionResidual:
    """Attention over depth: for each learned query, the streams weighted by a softmax."""

    def __init__(self, loader: Loader, name: str, count: int = 1) -> None:
        width = loader.width
        stored = loader.weights.take(name, *([count] if count > 1 else []), width)
        queries = layouts.derived(stored, lambda values: values * width**-0.5, (count, width))
        self.queries = loader.weights.use(Linear(queries), exact=True)

    def __call__(self, ops: Ops, streams: Sequence[Rows]) -> list[Rows]:
        """The softmax takes in one stream at a time. `total` is the logsumexp so far."""
        total = ops.linear(streams[0], self.queries)
        mixtures = [streams[0]] * total.width
        for stream in streams[1:]:
            lead = ops.add(ops.linear(stream, self.queries), ops.multiply(total, -1.0))
            shares = ops.activate(lead, "sigmoid")
            total = ops.add(total, ops.activate(lead, "softplus"))
            for i, mixture in enumerate(mixtures):
                change = ops.add(stream, ops.multiply(mixture, -1.0))
                mixtures[i] = ops.add(mixture, ops.multiply(change, ops.columns(shares, i, i + 1)))
        return mixtures


class Inkling2Attention:
    """Each query brings its own sink, and its own mixture of learned biases by distance."""

    def __init__(self, loader: Loader, layer: int, kind: str) -> None:
        config, weights, at = loader.config, loader.weights, f"model.layers.{layer}.attn"
        if kind == SLIDING:
            sizes = "num_attention_heads", "num_key_value_heads", "head_dim"
            config = config.updated({key: config.size(f"swa_{key}") for key in sizes})
        self.shape = shape = attention_shape(config, layer, kind, None)
        loader.caches.append(shape)
        heads, size, profiles = shape.heads, shape.head_size, config.size("d_rel", most=256)
        linear = partial(_projection, loader, at)
        self.q, self.gate = linear("wq_du", heads * size), linear("gate_attn", heads * size)
        self.mixture = linear("wr_du", heads * profiles)
        self.sinks = linear("attn_sink_proj", heads, exact=True)
        self.k, self.v = (linear(name, shape.kv_heads * size) for name in ("wk_dv", "wv_dv"))
        self.out = weights.linear(f"{at}.wo_ud", loader.width, heads * size)
        self.k_filter, self.v_filter = (
            KeyValueConvolution(loader, layer, f"{at}.{part}_sconv", shape.kv_heads, size, kind)
            for part in "kv"
        )
        self.v_norm = Norm(loader.eps, head_size=size)
        self.q_gain = _flat(weights.take(f"{at}.q_l2_clip.scale", heads, size))
        self.mixture_gain = _flat(weights.take(f"{at}.rel_l2_clip.scale", heads, profiles))
        self.qk_limit = config.number("qk_l2_clip_threshold")
        self.mixture_limit = config.number("rel_l2_clip_threshold")
        extent = shape.window or config.size("rel_extent")
        self.profiles = weights.take(f"{at}.rel_logits_proj.proj", profiles, extent)
        self.growth = None
        if kind == FULL and config.get("log_scaling_alpha"):
            alpha = config.number("log_scaling_alpha")
            self.growth = LogScaling(alpha, config.size("log_scaling_n_floor"))

    def __call__(self, ops: Ops, x: Rows, for_keys: Rows, for_values: Rows) -> Rows:
        size = self.shape.head_size
        q, gate, mixture, sinks = ops.linears(x, self.q, self.gate, self.mixture, self.sinks)
        k, v = ops.linear(for_keys, self.k), ops.linear(for_values, self.v)
        k = ops.clip_norm(self.k_filter(ops, k, for_keys), self.qk_limit, size)
        ops.cache(k, self.v_norm(ops, self.v_filter(ops, v, for_values)), self.shape, None)
        q = ops.clip_norm(ops.multiply(q, self.q_gain), self.qk_limit, size)
        mixture = ops.multiply(mixture, self.mixture_gain)
        mixture = ops.clip_norm(mixture, self.mixture_limit, self.profiles.rows)
        if self.growth:
            q, mixture = (ops.multiply(y, ops.by_position(self.growth)) for y in (q, mixture))
        y = ops.attend_relative(q, self.shape, self.profiles, mixture, sinks)
        return ops.linear(ops.multiply(y, ops.activate(gate, "sigmoid")), self.out)


@dataclass(frozen=True)
class LogScaling:
    """Sharpens attention once a sequence is longer than `floor`."""

    alpha: float
    floor: int

    def __call__(self, positions: Integers) -> Floats:
        scale = 1 + self.alpha * np.log(np.maximum((positions + 1) / self.floor, 1))
        return np.asarray(scale, np.float32)


class KeyValueConvolution:
    """In a global layer, each token adds to the taps, by one number for each head and tap."""

    def __init__(
        self, loader: Loader, layer: int, at: str, heads: int, size: int, kind: str
    ) -> None:
        self.delays: list[CausalConvolution] = []
        if kind == SLIDING:
            self.static = _static_convolution(loader, layer, at, heads * size)
            return
        weights, count, channels = loader.weights, _taps(loader), heads * size
        self.scale = (2 * count + 1) ** -0.5
        stored = weights.take(f"{at}.static_w", count, channels)  # newest first
        taps = layouts.derived(stored, lambda w: _plus_input(w[::-1].T), (channels, count))
        self.static = CausalConvolution(loader, layer, taps)
        delay = layouts.derived(taps, lambda w: np.tile([1, 0], (channels, 1)), (channels, 2))
        parts = (f"{at}.{lag}" for lag in range(1, count))
        self.delays = [CausalConvolution(loader, layer, delay, part=part) for part in parts]
        fused = Linear(weights.take(f"{at}.weight_proj", heads * count, loader.width))
        self.dynamic = [weights.use(tap, exact=True) for tap in layouts.split(fused, *[1] * count)]

    def __call__(self, ops: Ops, x: Rows, layer_input: Rows) -> Rows:
        y = self.static(ops, x)
        if not self.delays:
            return y
        newest, *older = ops.linears(layer_input, *self.dynamic)
        y = ops.add(y, ops.multiply_heads(x, newest))
        for delay, tap in zip(self.delays, older, strict=True):
            x = delay(ops, x)
            y = ops.add(y, ops.multiply_heads(x, tap))
        return ops.multiply(y, self.scale)


class Inkling2Moe:
    """Experts with a soft-capped SwiGLU."""

    def __init__(self, loader: Loader, at: str) -> None:
        config, weights, width = loader.config, loader.weights, loader.width
        count, inner = config.size("num_experts", most=1024), config.size("moe_intermediate_size")
        # The router's bias only steers the choice of experts.
        self.router = weights.linear(f"{at}.gate", count, width, exact=True)._replace(bias=None)
        self.routing = sigmoid_routing(loader, count, f"{at}.gate.bias")
        interleaved = Linear(weights.take(f"{at}.experts.w13_weight", count, 2 * inner, width))
        self.gate, self.up = map(weights.use, layouts.split(interleaved, 1, 1))
        self.down = weights.use(
            Linear(weights.take(f"{at}.experts.w2_weight", count, width, inner))
        )
        self.gate_cap, self.up_cap = map(config.number, ("mlp_gate_softcap", "mlp_up_softcap"))

    def __call__(self, ops: Ops, x: Rows) -> Rows:
        return ops.experts(x, ops.linear(x, self.router), self.routing, partial(self.expert, ops))

    def expert(self, ops: Ops, x: Rows) -> Rows:
        gate, up = ops.linears(x, self.gate, self.up)
        gate = ops.multiply(softcap(ops, gate, self.gate_cap), ops.activate(gate, "sigmoid"))
        return ops.linear(ops.multiply(gate, softcap(ops, up, self.up_cap)), self.down)


def _static_convolution(loader: Loader, layer: int, at: str, channels: int) -> CausalConvolution:
    """(x + convolution(x)) / sqrt(taps + 1), as one filter."""
    count = _taps(loader)
    stored, scale = loader.weights.take(f"{at}.weight", channels, 1, count), (count + 1) ** -0.5
    taps = layouts.derived(stored, lambda w: _plus_input(w) * scale, (channels, count))
    return CausalConvolution(loader, layer, taps)


def _taps(loader: Loader) -> int:
    return loader.config.size("conv_kernel_size", least=2, most=16)


def _plus_input(taps: Floats) -> Floats:
    return np.asarray(taps + np.eye(taps.shape[1])[-1], np.float32)


def _projection(loader: Loader, at: str, name: str, outputs: int, exact: bool = False) -> Linear:
    return loader.weights.linear(f"{at}.{name}", outputs, loader.width, exact=exact)


def _flat(by_head: Tensor) -> Tensor:
    return layouts.derived(by_head, np.ravel, (by_head.rows * by_head.shape[-1],))


def _usual_layer_type(config: Config, layer: int) -> str:
    if "local_layer_ids" in config:
        return "hybrid_sliding" if layer in config.items("local_layer_ids") else "hybrid"
    return "hybrid_sliding" if (layer + 1) % 6 else "hybrid"


def _unpadded(config: Config) -> dict[str, Any]:
    return {"vocab_size": config.size("unpadded_vocab_size")}


INKLING2: Family[Decoder] = Family(
    Inkling2,
    {
        "unpadded_vocab_size": 200058,
        "max_position_embeddings": 1048576,
        **dict.fromkeys(("num_attention_heads", "swa_num_attention_heads"), 48),
        **dict.fromkeys(("num_key_value_heads", "swa_num_key_value_heads"), 8),
        **dict.fromkeys(("head_dim", "swa_head_dim"), 128),
        **dict.fromkeys(("sliding_window", "rel_extent"), 1024),
        "d_rel": 16,
        "log_scaling_n_floor": 128000,
        "log_scaling_alpha": 0.1,
        "qk_l2_clip_threshold": 22.627416997969522,
        "rel_l2_clip_threshold": 8.0,
        "conv_kernel_size": 4,
        "n_layers_per_attn_res_block": 6,
        "num_experts_per_tok": 8,
        "routed_scaling_factor": 8.0,
        "mlp_gate_softcap": 4.0,
        "mlp_up_softcap": 25.0,
        "final_logit_softcapping": 30.0,
    },
    keys={
        "model_max_length": "max_position_embeddings",
        "sliding_window_size": "sliding_window",
        "sconv_kernel_size": "conv_kernel_size",
        "intermediate_size": "moe_intermediate_size",
        "n_routed_experts": "num_experts",
        "num_local_experts": "num_experts",
        "route_scale": "routed_scaling_factor",
    },
    names={
        r"^model\.llm\.unembed\.": "lm_head.",
        r"^model\.llm\.": "model.",
        r"^model\.embed\.": "model.embed_tokens.",
        r"^model\.visual\.": "model.vision_tower.",
    },
    derive=_unpadded,
    requires={"scoring_func": "sigmoid", "n_shared_experts": 0},
    layer_type=_usual_layer_type,
)
