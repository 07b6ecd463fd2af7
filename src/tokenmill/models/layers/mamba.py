"""Mamba-2: a state-space layer, which keeps a state of fixed size where attention keeps keys."""

import math

import numpy as np

from tokenmill.errors import ModelError
from tokenmill.graph import Activation, Ops, Rows, StateSpace
from tokenmill.models import layouts
from tokenmill.models.config import FULL, LINEAR, Config
from tokenmill.models.layers.convolution import conv1d
from tokenmill.models.layers.loader import Loader
from tokenmill.models.layers.norms import Norm


class Mamba2:
    def __init__(self, loader: Loader, layer: int, activation: Activation = "silu") -> None:
        config, weights, at = loader.config, loader.weights, f"model.layers.{layer}.mamba"
        heads, groups = (config.size(key, most=1024) for key in ("mamba_num_heads", "n_groups"))
        size, state = (config.size(key, most=1024) for key in ("mamba_head_dim", "ssm_state_size"))
        if heads % groups:
            raise ModelError(f"{heads} Mamba heads do not form {groups} equal groups")
        inner, shared = heads * size, groups * state
        channels = inner + 2 * shared
        self.state = StateSpace(layer, heads, groups, size, state)
        self.input_widths, self.convolved_widths = (inner, channels, heads), (inner, shared, shared)

        self.input = weights.linear(f"{at}.in_proj", sum(self.input_widths), loader.width)
        self.convolution = conv1d(loader, layer, f"{at}.conv1d", channels, "conv_kernel")
        self.activation = activation
        self.step_bias, self.step_limit = weights.take(f"{at}.dt_bias", heads), _step_limit(config)
        self.rates = layouts.derived(weights.take(f"{at}.A_log", heads), lambda log: -np.exp(log))
        skips = weights.take(f"{at}.D", heads)
        self.skip = layouts.derived(skips, lambda each: np.repeat(each, size), (inner,))
        self.norm = Norm(loader.eps, weights.take(f"{at}.norm.weight", inner), inner // groups)
        self.out = weights.linear(f"{at}.out_proj", loader.width, inner)
        loader.caches.append(self.state)

    def __call__(self, ops: Ops, x: Rows) -> Rows:
        gate, x, step = ops.split(ops.linear(x, self.input), *self.input_widths)
        x = ops.activate(self.convolution(ops, x), self.activation)
        x, b, c = ops.split(x, *self.convolved_widths)
        step = ops.clamp(ops.activate(ops.add(step, self.step_bias), "softplus"), *self.step_limit)
        decay = ops.activate(ops.multiply(step, self.rates), "exp")
        y = ops.add(
            ops.selective_scan(x, b, c, step, decay, self.state), ops.multiply(x, self.skip)
        )
        return ops.linear(self.norm(ops, ops.multiply(y, ops.activate(gate, "silu"))), self.out)


def current_layer_types(config: Config) -> list[object]:
    """The config's `layer_types`. Published hybrids spell two of them in an older way."""
    older = {"mamba": LINEAR, "attention": FULL}
    return [older.get(str(kind), kind) for kind in config.items("layer_types")]


def _step_limit(config: Config) -> tuple[float, float]:
    given = config.get("time_step_limit", [0, math.inf])
    ends = list(given) if isinstance(given, list | tuple) else []
    if ends[1:] == [{"__float__": "Infinity"}]:  # as transformers writes it, since JSON has none
        ends[1] = math.inf
    if (
        len(ends) != 2
        or {*map(type, ends)} - {int, float}
        or not 0 <= ends[0] <= min(ends[1], 1e37)
    ):
        raise ModelError(f"the config's time_step_limit must be a range from 0 up, not {given!r}")
    return float(ends[0]), float(min(ends[1], 1e37))
