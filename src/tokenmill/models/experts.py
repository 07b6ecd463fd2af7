"""Mixtures of experts, from each of the forms in which checkpoints hold them."""

from functools import partial

from tokenmill.backends.ops import Linear, Ops, Routing, Rows
from tokenmill.backends.tensor import Tensor
from tokenmill.errors import ModelError
from tokenmill.models import layouts
from tokenmill.models.mlp import Mlp, dense
from tokenmill.models.source import Norm, Source


class Experts:
    """A router and its experts."""

    def __init__(self, source: Source, at: str, router: str, gains: str | None = None) -> None:
        config, weights = source.config, source.weights
        count = config.size("num_experts", most=1024)
        inner = config.size("moe_intermediate_size", config.get("intermediate_size"))
        self.router = weights.linear(f"{at}.{router}", count, source.width, exact=True)
        self.routing = Routing(
            config.size("num_experts_per_tok", most=count),
            among_chosen=bool(config.get("norm_topk_prob", True)),
            gains=weights.take(f"{at}.{gains}", count) if gains else None,
        )
        *inputs, down = map(weights.use, _layers(source, f"{at}.mlp.experts", count, inner))
        self.expert = Mlp(source, inputs, down)

    def __call__(self, ops: Ops[Rows], x: Rows, scores: Rows) -> Rows:
        return ops.experts(x, scores, self.routing, partial(self.expert, ops))


class Mixture:
    """Experts in the place of the MLP, perhaps with a gated one that every token uses."""

    def __init__(self, source: Source, at: str) -> None:
        self.experts = Experts(source, at, "mlp.gate")
        self.gates = [self.experts.router]
        self.shared = None
        if source.family.shared_expert:
            name = f"{at}.mlp.shared_expert"
            self.gates.append(source.weights.linear(f"{name}_gate", 1, source.width, exact=True))
            self.shared = dense(source, name, source.config.size("shared_expert_intermediate_size"))

    def __call__(self, ops: Ops[Rows], x: Rows, residual: Rows | None = None) -> Rows:
        scores, *gate = ops.linears(x, *self.gates)
        y = self.experts(ops, x, scores)
        if self.shared:
            y = ops.add(y, ops.multiply(self.shared(ops, x), ops.activate(gate[0], "sigmoid")))
        return y if residual is None else ops.add(y, residual)


class SideMixture:
    """Gemma 4's experts, which run beside the MLP and have norms of their own."""

    def __init__(self, source: Source, at: str) -> None:
        self.experts = Experts(source, at, "router.proj", "router.per_expert_scale")
        gain = source.weights.take(f"{at}.router.scale", source.width)
        factor = source.width**-0.5
        self.router_norm = Norm(source.eps, layouts.derived(gain, lambda values: values * factor))
        self.norm = source.norm(f"{at}.pre_feedforward_layernorm_2")
        self.mlp_out_norm = source.norm(f"{at}.post_feedforward_layernorm_1")
        self.out_norm = source.norm(f"{at}.post_feedforward_layernorm_2")

    def __call__(self, ops: Ops[Rows], x: Rows, from_mlp: Rows) -> Rows:
        scores = ops.linear(self.router_norm(ops, x), self.experts.router)
        x = self.out_norm(ops, self.experts(ops, self.norm(ops, x), scores))
        return ops.add(self.mlp_out_norm(ops, from_mlp), x)


def _layers(source: Source, at: str, count: int, inner: int) -> list[Linear]:
    """Gate, up and down, each with a leading axis of experts."""
    weights, width = source.weights, source.width
    shapes = {"gate_proj": (inner, width), "up_proj": (inner, width), "down_proj": (width, inner)}
    if f"{at}.gate_proj.weight" in weights:
        return [weights.stored(f"{at}.{part}", count, *shape) for part, shape in shapes.items()]
    if f"{at}.0.gate_proj.weight" in weights:
        each = {
            part: [weights.take(f"{at}.{i}.{part}.weight", *shape) for i in range(count)]
            for part, shape in shapes.items()
        }
        return [Linear(layouts.stacked(f"{at}.{part}", parts)) for part, parts in each.items()]

    def whole(part: str, *shape: int) -> Linear:
        name = f"{at}.{part}"
        return Linear(_weight(source, name, *shape), weights.optional(f"{name}_bias", *shape[:-1]))

    run = 1 if source.family.transposed == "experts" else inner
    gate_up = layouts.split(whole("gate_up_proj", count, 2 * inner, width), run, run)
    return [*gate_up, whole("down_proj", count, width, inner)]


def _weight(source: Source, name: str, *shape: int) -> Tensor:
    weights, (count, outputs, inputs) = source.weights, shape
    if f"{name}_blocks" in weights:
        if inputs % 32:
            raise ModelError(f"{name} cannot be MXFP4: its {inputs} inputs are not whole blocks")
        groups = count, outputs, inputs // 32
        blocks = weights.take(f"{name}_blocks", *groups, 16, raw=True)
        return layouts.mxfp4(blocks, weights.take(f"{name}_scales", *groups, raw=True))
    if source.family.transposed == "experts":
        return layouts.transposed(weights.take(name, count, inputs, outputs))
    return weights.take(name, *shape)
