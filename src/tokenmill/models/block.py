"""One layer: a mixer across tokens and then an MLP, each added to the residual stream."""

from collections.abc import Callable

from tokenmill.backends.ops import Ops, Rows
from tokenmill.models.attention import CrossAttention, SelfAttention, WholeAttention
from tokenmill.models.delta_net import DeltaNet
from tokenmill.models.experts import Mixture, SideMixture
from tokenmill.models.layer_inputs import LayerInput
from tokenmill.models.mlp import Mlp, dense
from tokenmill.models.source import Norm, Source, scaled

Mixer = SelfAttention | WholeAttention | DeltaNet


class Block:
    def __init__(self, source: Source, layer: int, mixer: Mixer, input_size: int = 0) -> None:
        family, config, at = source.family, source.config, f"model.layers.{layer}"
        self.mixer_norm = source.norm(f"{at}.input_layernorm")
        self.mixer = mixer
        self.mlp_norm = source.norm(f"{at}.post_attention_layernorm")
        self.norms_after = family.norms_after
        self.cross = CrossAttention(source, layer) if family.crosses else None
        if self.cross:
            self.cross_norm = source.norm(f"{at}.cross_layernorm")
        self.mixer_out_norm = self.mlp_out_norm = None
        if family.output_norms:  # Gemma gives that name to another norm.
            self.mixer_out_norm = self.mlp_norm
            self.mlp_norm = source.norm(f"{at}.pre_feedforward_layernorm")
            self.mlp_out_norm = source.norm(f"{at}.post_feedforward_layernorm")

        self.mlp: Mlp | Mixture
        if family.has_experts(config, layer):
            self.mlp = Mixture(source, at)
        else:
            doubled = config.get("use_double_wide_mlp") and not mixer.caches
            inner = config.size("intermediate_size", 4 * source.width)
            self.mlp = dense(source, f"{at}.mlp", 2 * inner if doubled else inner)
        self.side = SideMixture(source, at) if config.get("enable_moe_block") else None
        self.input = LayerInput(source, layer, input_size) if input_size else None

        self.share = config.number("residual_multiplier", 1)
        self.adds_plainly = self.share == 1 and not family.output_norms and not self.side
        self.gain = 1.0
        if family.layer_gains:
            self.gain = source.weights.take(f"{at}.layer_scalar", 1).floats().item()

    def mix(self, ops: Ops[Rows], x: Rows, keep: Callable[[Rows], Rows]) -> Rows:
        y = self.mixer(ops, self._before(ops, self.mixer_norm, x), keep)
        if self.adds_plainly:
            return self._after(ops, self.mixer_norm, ops.linear(y, self.mixer.out, keep(x)))
        return self._add(ops, keep(x), ops.linear(y, self.mixer.out), self.mixer_out_norm)

    def feed(self, ops: Ops[Rows], x: Rows, inputs: Rows | None = None) -> Rows:
        if self.cross:
            x = self.cross(ops, self._before(ops, self.cross_norm, x), residual=x)
            x = self._after(ops, self.cross_norm, x)
        if self.adds_plainly:
            x = self.mlp(ops, self._before(ops, self.mlp_norm, x), residual=x)
            x = self._after(ops, self.mlp_norm, x)
        else:
            y = self.mlp(ops, self.mlp_norm(ops, x))
            x = self._add(ops, x, self.side(ops, x, y) if self.side else y, self.mlp_out_norm)
        if self.input and inputs is not None:
            x = self.input(ops, x, inputs)
        return scaled(ops, x, self.gain)

    def _before(self, ops: Ops[Rows], norm: Norm, x: Rows) -> Rows:
        return x if self.norms_after else norm(ops, x)

    def _after(self, ops: Ops[Rows], norm: Norm, x: Rows) -> Rows:
        return norm(ops, x) if self.norms_after else x

    def _add(self, ops: Ops[Rows], x: Rows, y: Rows, norm: Norm | None) -> Rows:
        return ops.add(x, scaled(ops, norm(ops, y) if norm else y, self.share))
