"""The feed-forward network, which is also what each expert is."""

import math
from collections.abc import Sequence

from tokenmill.backends.ops import Linear, Ops, Rows
from tokenmill.models.source import Source


class Mlp:
    def __init__(self, source: Source, inputs: Sequence[Linear], down: Linear) -> None:
        """`inputs` are the gate and up, or up alone."""
        self.inputs, self.down = inputs, down
        self.kind, self.activation = source.family.mlp, source.activation
        if self.kind == "clamped":
            self.limit = source.config.number("swiglu_limit", 7)
            self.slope = source.config.number("swiglu_alpha", 1.702)

    def __call__(self, ops: Ops[Rows], x: Rows, residual: Rows | None = None) -> Rows:
        x = self._hidden(ops, *ops.linears(x, *self.inputs))
        return ops.linear(x, self.down, residual)

    def _hidden(self, ops: Ops[Rows], gate: Rows, up: Rows | None = None) -> Rows:
        if up is None:
            return ops.activate(gate, self.activation)
        if self.kind == "gated":
            return ops.multiply(ops.activate(gate, self.activation), up)
        # g * sigmoid(slope * g) is silu(slope * g) / slope, which reads g once.
        gate = ops.multiply(ops.clamp(gate, -math.inf, self.limit), self.slope)
        up = ops.add(ops.clamp(up, -self.limit, self.limit), 1.0)
        return ops.multiply(ops.multiply(ops.activate(gate, "silu"), 1 / self.slope), up)


def dense(source: Source, at: str, inner: int) -> Mlp:
    weights, width = source.weights, source.width
    if f"{at}.gate_up_proj.weight" in weights:
        inputs = weights.parts(f"{at}.gate_up_proj", width, inner, inner)
    else:
        plain = source.family.mlp == "plain" or source.config.get("ungated")
        parts = ["up"] if plain else ["gate", "up"]
        inputs = [weights.linear(f"{at}.{part}_proj", inner, width) for part in parts]
    return Mlp(source, inputs, weights.linear(f"{at}.down_proj", width, inner))
