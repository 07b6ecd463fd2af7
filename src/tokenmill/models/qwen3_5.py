"""Qwen3.5 and Qwen3-Next: most layers are Gated DeltaNets, and every fourth is gated attention."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from tokenmill.graph import Linear, Ops, Rows
from tokenmill.models.config import FULL, LINEAR, SLIDING, Config
from tokenmill.models.family import Family
from tokenmill.models.layers.attention import SelfAttention, TokenMixer, input_projections
from tokenmill.models.layers.delta_net import DeltaNet
from tokenmill.models.layers.loader import Loader
from tokenmill.models.layers.mlp import LoadMlp, Moe, gated_mlp
from tokenmill.models.layers.norms import zero_centered_rms_norm
from tokenmill.models.llama import Llama, moe_or_mlp


class Qwen35(Llama):
    """Llama's forward pass, in which most blocks have a DeltaNet in place of attention."""

    def __init__(self, loader: Loader, mlp: LoadMlp = gated_mlp) -> None:
        super().__init__(loader, _mixer, mlp, zero_centered_rms_norm)


def _mixer(loader: Loader, layer: int) -> TokenMixer:
    if loader.layer_type(layer, (FULL, SLIDING, LINEAR)) == LINEAR:
        return DeltaNet(loader, layer)
    return GatedAttention(loader, layer, qk_norm=zero_centered_rms_norm)


class GatedAttention(SelfAttention):
    """`q_proj` follows each head's query with a gate for that head's output."""

    def projections(self, loader: Loader, at: str) -> Sequence[Linear]:
        size, heads = self.shape.head_size, self.shape.heads
        q, gate = loader.weights.parts(f"{at}.q_proj", loader.width, size, size, repeats=heads)
        return q, gate, *input_projections(loader, at, self.shape, "kv")

    def __call__(self, ops: Ops, x: Rows) -> Rows:
        q, gate, k, v = ops.linears(x, *self.qkv)
        ops.cache(self.k_norm(ops, k), v, self.shape, self.rope)
        y = self.attend(ops, x, self.q_norm(ops, q))
        return ops.linear(ops.multiply(y, ops.activate(gate, "sigmoid")), self.out)

    def attend(self, ops: Ops, x: Rows, q: Rows) -> Rows:
        return ops.attend(q, self.shape, self.rope)


class SharedExpertMoe(Moe):
    """With one more expert, which every token uses through a gate of its own."""

    def __init__(self, loader: Loader, layer: int) -> None:
        super().__init__(loader, layer)
        name = f"model.layers.{layer}.mlp.shared_expert_gate"
        self.shared_gate = loader.weights.linear(name, 1, loader.width, exact=True)
        inner = loader.config.size("shared_expert_intermediate_size")
        self.shared = gated_mlp(loader, layer, inner, "mlp.shared_expert")

    def __call__(self, ops: Ops, x: Rows) -> Rows:
        scores, gate = ops.linears(x, self.router, self.shared_gate)
        y = self.experts(ops, x, scores)
        return ops.add(y, ops.multiply(self.shared(ops, x), ops.activate(gate, "sigmoid")))


def layer_type(config: Config, layer: int) -> str:
    return FULL if config.every_nth(layer, "full_attention_interval", 4) else LINEAR


_DENSE = Family(
    Qwen35,
    {
        "max_position_embeddings": 32768,
        "head_dim": 256,
        "partial_rotary_factor": 0.25,
        "mrope_section": [11, 11, 10],
    },
    layer_type=layer_type,
)

FAMILIES = {
    "qwen3_5_text": _DENSE,
    "qwen3_5_moe_text": replace(
        _DENSE,
        network=partial(Qwen35, mlp=SharedExpertMoe),
        defaults={**_DENSE.defaults, "num_experts_per_tok": 8},
    ),
    "qwen3_next": Family(
        partial(Qwen35, mlp=partial(moe_or_mlp, moe=SharedExpertMoe)),
        {
            "max_position_embeddings": 32768,
            "head_dim": 256,
            "partial_rotary_factor": 0.25,
            "num_experts_per_tok": 10,
        },
        layer_type=layer_type,
    ),
}
