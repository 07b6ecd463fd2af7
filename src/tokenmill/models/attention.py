"""Attention: over a layer's cache, over a whole input, or across to an encoder's output."""

from collections.abc import Callable, Sequence

from tokenmill.backends.ops import Attention, Bias, Cache, Linear, Ops, Rotary, Rows
from tokenmill.errors import ModelError
from tokenmill.models.config import Config
from tokenmill.models.family import FULL, SLIDING
from tokenmill.models.source import Norm, Source


class SelfAttention:
    """Causal, over the layer's own cache or an earlier layer's."""

    def __init__(
        self, source: Source, layer: int, kind: str, shared: Attention | None, bias: Bias | None
    ) -> None:
        family, weights = source.family, source.weights
        self.bias = bias
        at = f"model.layers.{layer}.self_attn"
        self.layer = shared or _cache(source, layer, kind)
        self.caches: Sequence[Cache] = [] if shared else [self.layer]
        heads, size = self.layer.heads, self.layer.head_size
        self.rope = source.rope(kind, size) if family.rotates(source.config, layer) else None

        parts = "q" if shared else "qk" if _values_are_keys(source.config, kind) else "qkv"
        self.inputs = _projections(source, at, self.layer, parts)
        self.norms = {
            part: Norm(source.eps, size=size)
            if part == "v"
            else source.norm(f"{at}.{part}_norm", size)
            for part in family.head_norms
            if part == "q" or not shared
        }
        if shared:
            weights.skip(f"{at}.k_", f"{at}.v_")
        self.sinks = weights.take(f"{at}.sinks", heads) if family.sinks else None
        self.out = _output(source, at, self.layer)

    def __call__(self, ops: Ops[Rows], x: Rows, keep: Callable[[Rows], Rows]) -> Rows:
        """The input of `out`, for the rows that `keep` picks."""
        rotary = self.rope.rotary(ops.context) if self.rope else None
        rows = dict(zip(self.inputs, ops.linears(x, *self.inputs.values()), strict=True))
        del x

        def normalized(part: str, x: Rows) -> Rows:
            return self.norms[part](ops, x) if part in self.norms else x

        if self.caches:
            rows.setdefault("v", rows["k"])
            k, v = normalized("k", rows.pop("k")), normalized("v", rows.pop("v"))
            ops.cache(k, v, self.layer, rotary)
            del k, v
        y = ops.attend(
            normalized("q", keep(rows.pop("q"))),
            self.layer,
            rotary,
            self.sinks,
            self.bias,
        )
        if "gate" in rows:
            return ops.multiply(y, ops.activate(keep(rows["gate"]), "sigmoid"))
        return y


class WholeAttention:
    """Each row sees every row of its input, so nothing is cached."""

    caches: Sequence[Cache] = ()

    def __init__(
        self, source: Source, layer: int, rotary: Rotary | None, bias: Bias | None
    ) -> None:
        at = f"model.layers.{layer}.self_attn"
        self.layer = _cache(source, layer, FULL)._replace(layer=0)
        self.rotary, self.bias = rotary, bias
        if rotary and (turned := 2 * len(rotary.frequencies)) > self.layer.head_size:
            raise ModelError(
                f"RoPE cannot turn {turned} of a head's {self.layer.head_size} elements"
            )
        self.q, self.k, self.v = _projections(source, at, self.layer, "qkv").values()
        self.out = _output(source, at, self.layer)

    def __call__(self, ops: Ops[Rows], x: Rows, keep: Callable[[Rows], Rows]) -> Rows:
        if keep is every_row:
            q, k, v = ops.linears(x, self.q, self.k, self.v)
        else:
            q, (k, v) = ops.linear(keep(x), self.q), ops.linears(x, self.k, self.v)
        del x
        return ops.attend_all(q, k, v, self.layer, self.rotary, self.bias)


class CrossAttention:
    def __init__(self, source: Source, layer: int) -> None:
        at = f"model.layers.{layer}.cross_attn"
        self.layer = _cache(source, layer, FULL)
        self.q, self.k, self.v = _projections(source, at, self.layer, "qkv").values()
        self.out = _output(source, at, self.layer)

    def project(self, ops: Ops[Rows], encoded: Rows) -> None:
        k, v = ops.linears(encoded, self.k, self.v)
        ops.cache(k, v, self.layer, None)

    def __call__(self, ops: Ops[Rows], x: Rows, residual: Rows) -> Rows:
        return ops.linear(ops.attend_across(ops.linear(x, self.q), self.layer), self.out, residual)


def every_row(x: Rows) -> Rows:
    return x


def _output(source: Source, at: str, layer: Attention) -> Linear:
    return source.weights.linear(f"{at}.o_proj", source.width, layer.heads * layer.head_size)


def _values_are_keys(config: Config, kind: str) -> bool:
    return kind == FULL and bool(config.get("attention_k_eq_v"))


def _cache(source: Source, layer: int, kind: str) -> Attention:
    config = _layer_config(source.config, layer, kind)
    heads = config.size("num_attention_heads", most=1024)
    kv_heads = config.size("num_key_value_heads", heads)
    size = config.size("head_dim", source.width // heads, most=1024)
    if heads % kv_heads:
        raise ModelError(f"{heads} attention heads cannot share {kv_heads} key-value heads")
    scale = source.family.attention_scale(config, layer) or size**-0.5
    window = config.size("sliding_window") if kind == SLIDING else 0
    return Attention(layer, heads, kv_heads, size, scale, window)


def _layer_config(config: Config, layer: int, kind: str) -> Config:
    """Gemma 4's layers differ in their heads. A config says so by layer, or else by type."""
    own = {}
    if "per_layer_config" in config:
        layers = Config(config.section("per_layer_config"))
        for key in layers.values:
            if str(key).lstrip("0") == str(layer).lstrip("0"):
                own = layers.section(key)
    elif kind == FULL:
        own["head_dim"] = config.get("global_head_dim")
        if _values_are_keys(config, kind):
            own["num_key_value_heads"] = config.get("num_global_key_value_heads")
    if unknown := own.keys() - {"head_dim", "num_key_value_heads"}:
        raise ModelError(f"the config's per_layer_config may not set {min(unknown)}")
    return Config(config.values | Config(own).values)


def _projections(source: Source, at: str, layer: Attention, parts: str) -> dict[str, Linear]:
    weights, width, size = source.weights, source.width, layer.head_size
    outputs = {part: size * (layer.heads if part == "q" else layer.kv_heads) for part in parts}
    if f"{at}.qkv_proj.weight" in weights:
        fused = weights.parts(f"{at}.qkv_proj", width, *outputs.values())
        return dict(zip(parts, fused, strict=True))
    found = {}
    for part, count in outputs.items():
        name = f"{at}.{part}_proj"
        if part == "q" and source.family.attention_gate:
            found["q"], found["gate"] = weights.parts(name, width, size, size, repeats=layer.heads)
        else:
            found[part] = weights.linear(name, count, width)
    return found
