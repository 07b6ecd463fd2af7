"""Feed-forward layers: plain, gated, or a mixture of gated experts."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from tokenmill.errors import ModelError
from tokenmill.graph import Activation, Linear, Ops, Routing, Rows
from tokenmill.graph.tensor import Tensor
from tokenmill.models import layouts
from tokenmill.models.layers.loader import Loader


class Mlp(NamedTuple):
    up: Linear
    down: Linear
    activation: Activation

    def __call__(self, ops: Ops, x: Rows) -> Rows:
        x = ops.activate(ops.linear(x, self.up), self.activation)
        return ops.linear(x, self.down)


class GatedMlp(NamedTuple):
    gate: Linear
    up: Linear
    down: Linear
    activation: Activation

    def __call__(self, ops: Ops, x: Rows) -> Rows:
        gate, up = ops.linears(x, self.gate, self.up)
        return ops.linear(ops.multiply(ops.activate(gate, self.activation), up), self.down)


class Moe:
    """A mixture of experts: a router picks each token's best few."""

    transposed = False
    """Whether fused experts are stored as (inputs, outputs), with gate and up interleaved."""

    def __init__(
        self, loader: Loader, layer: int, router: str = "mlp.gate", gains: str | None = None
    ) -> None:
        config, weights, at = loader.config, loader.weights, f"model.layers.{layer}"
        count = config.size("num_experts", most=1024)
        inner = config.size("moe_intermediate_size", config.get("intermediate_size"))
        self.router = weights.linear(f"{at}.{router}", count, loader.width, exact=True)
        self.routing = Routing(
            config.size("num_experts_per_tok", most=count),
            among_chosen=bool(config.get("norm_topk_prob", True)),
            gains=weights.take(f"{at}.{gains}", count) if gains else None,
        )
        stored = _stacked_experts(loader, f"{at}.mlp.experts", count, inner, self.transposed)
        gate, up, down = map(weights.use, stored)
        self.mlp = GatedMlp(gate, up, down, loader.activation)

    def __call__(self, ops: Ops, x: Rows) -> Rows:
        return self.experts(ops, x, ops.linear(x, self.router))

    def experts(self, ops: Ops, x: Rows, scores: Rows) -> Rows:
        return ops.experts(x, scores, self.routing, partial(self.expert, ops))

    def expert(self, ops: Ops, x: Rows) -> Rows:
        return self.mlp(ops, x)


def sigmoid_routing(loader: Loader, experts: int, bias: str | None) -> Routing:
    """Routing as in DeepSeek-V3. `bias` names the tensor that steers the choice of experts."""
    config = loader.config
    groups = config.size("n_group", 1, most=experts)
    return Routing(
        config.size("num_experts_per_tok", most=experts),
        among_chosen=bool(config.get("norm_topk_prob", True)),
        scale=config.number("routed_scaling_factor", 1),
        sigmoid=True,
        bias=loader.weights.take(bias, experts) if bias else None,
        groups=groups,
        top_groups=config.size("topk_group", groups, most=groups),
    )


FeedForward = Mlp | GatedMlp | Moe
LoadMlp = Callable[[Loader, int], FeedForward]


def intermediate_size(loader: Loader) -> int:
    return loader.config.size("intermediate_size", 4 * loader.width)


def plain_mlp(loader: Loader, layer: int, inner: int = 0, name: str = "mlp") -> Mlp:
    at, inner = f"model.layers.{layer}.{name}", inner or intermediate_size(loader)
    up = loader.weights.linear(f"{at}.up_proj", inner, loader.width)
    return Mlp(up, loader.weights.linear(f"{at}.down_proj", loader.width, inner), loader.activation)


def gated_mlp(loader: Loader, layer: int, inner: int = 0, name: str = "mlp") -> GatedMlp:
    weights, width = loader.weights, loader.width
    at, inner = f"model.layers.{layer}.{name}", inner or intermediate_size(loader)
    if f"{at}.gate_up_proj.weight" in weights:
        gate, up = weights.parts(f"{at}.gate_up_proj", width, inner, inner)
    else:
        gate, up = (weights.linear(f"{at}.{part}_proj", inner, width) for part in ("gate", "up"))
    return GatedMlp(gate, up, weights.linear(f"{at}.down_proj", width, inner), loader.activation)


def stacked_projection(loader: Loader, at: str, part: str, count: int, *shape: int) -> Linear:
    """One projection of all experts, whether it is saved as one tensor or as one for each."""
    weights = loader.weights
    if f"{at}.{part}.weight" in weights:
        return weights.stored(f"{at}.{part}", count, *shape)
    if f"{at}.{part}" in weights:
        return Linear(weights.take(f"{at}.{part}", count, *shape))
    each = [weights.take(f"{at}.{i}.{part}.weight", *shape) for i in range(count)]
    return Linear(layouts.stacked(f"{at}.{part}", each))


def _stacked_experts(
    loader: Loader, at: str, count: int, inner: int, transposed: bool
) -> list[Linear]:
    """Gate, up and down with a leading axis of experts, from any of the forms they are saved in."""
    weights, width = loader.weights, loader.width
    shapes = {"gate_proj": (inner, width), "up_proj": (inner, width), "down_proj": (width, inner)}
    if f"{at}.gate_proj.weight" in weights or f"{at}.0.gate_proj.weight" in weights:
        return [stacked_projection(loader, at, part, count, *of) for part, of in shapes.items()]

    def weight(name: str, outputs: int, inputs: int) -> Tensor:
        if f"{name}_blocks" in weights:
            if inputs % 32:
                raise ModelError(
                    f"{name} cannot be MXFP4: its {inputs} inputs are not whole blocks"
                )
            groups = count, outputs, inputs // 32
            blocks = weights.take(f"{name}_blocks", *groups, 16, raw=True)
            return layouts.mxfp4(blocks, weights.take(f"{name}_scales", *groups, raw=True))
        if transposed:
            return layouts.transposed(weights.take(name, count, inputs, outputs))
        return weights.take(name, count, outputs, inputs)

    def fused(name: str, outputs: int, inputs: int) -> Linear:
        return Linear(
            weight(name, outputs, inputs), weights.optional(f"{name}_bias", count, outputs)
        )

    run = 1 if transposed else inner
    gate_up = layouts.split(fused(f"{at}.gate_up_proj", 2 * inner, width), run, run)
    return [*gate_up, fused(f"{at}.down_proj", width, inner)]
