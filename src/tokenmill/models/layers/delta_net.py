"""Gated DeltaNet: a layer that keeps a recurrent state where attention keeps every key."""

from dataclasses import replace

import numpy as np

from tokenmill.errors import ModelError
from tokenmill.graph import Activation, Convolution, DeltaRule, Linear, Ops, Rows
from tokenmill.models import layouts
from tokenmill.models.layers.loader import Loader
from tokenmill.models.layers.norms import rms_norm


class DeltaNet:
    def __init__(self, loader: Loader, layer: int, gate: Activation = "silu") -> None:
        config, weights, width = loader.config, loader.weights, loader.width
        at = f"model.layers.{layer}.linear_attn"
        self.rule = rule = DeltaRule(
            layer,
            key_heads=config.size("linear_num_key_heads", 16, most=1024),
            value_heads=config.size("linear_num_value_heads", 32, most=1024),
            key_size=config.size("linear_key_head_dim", 128, most=1024),
            value_size=config.size("linear_value_head_dim", 128, most=1024),
            tiled=bool(config.get("tiled_value_heads")),
        )
        heads, values = rule.value_heads, rule.value_heads * rule.value_size
        if heads % rule.key_heads:
            raise ModelError(f"{heads} value heads cannot share {rule.key_heads} key heads")
        channels = 2 * rule.key_heads * rule.key_size + values
        taps = config.size("linear_conv_kernel_dim", 4, least=2, most=16)
        self.convolution = Convolution(layer, channels, taps)
        loader.caches += [self.convolution, rule]

        self.inputs = *self._values_and_gate(loader, at), *self._step_and_beta(loader, at)
        filters = weights.take(f"{at}.conv1d.weight", channels, 1, taps)
        self.filters = replace(filters, shape=(channels, taps))
        self.activation, self.gate = loader.activation, gate
        self.step_bias = weights.take(f"{at}.dt_bias", heads)
        self.rates = layouts.derived(weights.take(f"{at}.A_log", heads), lambda log: -np.exp(log))
        self.norm = rms_norm(loader, f"{at}.norm", rule.value_size)
        self.out = weights.linear(f"{at}.out_proj", width, values)

    def __call__(self, ops: Ops, x: Rows) -> Rows:
        size, keys = self.rule.key_size, self.rule.key_heads * self.rule.key_size
        x, gate, step, beta = ops.linears(x, *self.inputs)
        x = ops.activate(ops.convolve(x, self.filters, self.convolution), self.activation)

        def l2_normalized(start: int, length: float) -> Rows:
            heads = ops.normalize(ops.columns(x, start, start + keys), 1e-6 / size, size)
            return ops.multiply(heads, length * size**-0.5)

        step = ops.activate(ops.add(step, self.step_bias), "softplus")
        x = ops.delta_rule(
            l2_normalized(0, size**-0.5),
            l2_normalized(keys, 1),
            ops.columns(x, 2 * keys, self.convolution.channels),
            ops.activate(ops.multiply(step, self.rates), "exp"),
            ops.activate(beta, "sigmoid"),
            self.rule,
        )
        return ops.linear(ops.multiply(self.norm(ops, x), ops.activate(gate, self.gate)), self.out)

    # Qwen3-Next fuses these projections, with the outputs of each key head together.

    def _values_and_gate(self, loader: Loader, at: str) -> list[Linear]:
        """The layer for q, k and v, and the one for the output's gate."""
        weights, width, rule = loader.weights, loader.width, self.rule
        channels, values = self.convolution.channels, rule.value_heads * rule.value_size
        if f"{at}.in_proj_qkvz.weight" not in weights:
            qkv = weights.linear(f"{at}.in_proj_qkv", channels, width)
            return [qkv, weights.linear(f"{at}.in_proj_z", values, width)]
        fused = Linear(weights.take(f"{at}.in_proj_qkvz.weight", channels + values, width))
        own = values // rule.key_heads
        *parts, gate = layouts.split(fused, rule.key_size, rule.key_size, own, own)
        qkv = Linear(layouts.joined([part.weight for part in parts]))
        return [weights.use(qkv), weights.use(gate)]

    def _step_and_beta(self, loader: Loader, at: str) -> list[Linear]:
        weights, width, heads = loader.weights, loader.width, self.rule.value_heads
        if f"{at}.in_proj_ba.weight" in weights:
            own = heads // self.rule.key_heads
            b, a = layouts.split(weights.stored(f"{at}.in_proj_ba", 2 * heads, width), own, own)
        else:
            a, b = (weights.stored(f"{at}.in_proj_{part}", heads, width) for part in "ab")
        return [weights.use(a, exact=True), weights.use(b, exact=True)]
