"""Nemotron-H, as in Nemotron Nano 2 and Nemotron 3. Each layer has just one part: Mamba-2,
attention without positions, an MLP, or a mixture of experts."""

from collections.abc import Callable
from functools import partial
from typing import Any

from tokenmill.graph import Ops, Rows
from tokenmill.models.config import FULL, LINEAR, Config
from tokenmill.models.family import Family
from tokenmill.models.layers.attention import SelfAttention, TokenMixer
from tokenmill.models.layers.decoder import Decoder, LmHead
from tokenmill.models.layers.loader import Loader
from tokenmill.models.layers.mamba import Mamba2, current_layer_types
from tokenmill.models.layers.mlp import (
    FeedForward,
    Mlp,
    plain_mlp,
    sigmoid_routing,
    stacked_projection,
)
from tokenmill.models.layers.norms import rms_norm


class NemotronH(Decoder):
    def __init__(self, loader: Loader) -> None:
        super().__init__(loader)
        self.blocks = [
            (
                rms_norm(loader, f"model.layers.{layer}.norm"),
                _MIXERS[loader.layer_type(layer, list(_MIXERS))](loader, layer),
            )
            for layer in range(loader.layers)
        ]
        self.norm = rms_norm(loader, "model.norm")
        self.head = LmHead(loader, self.embeddings)

    def forward(self, ops: Ops) -> Rows:
        x = self.embed(ops)
        for norm, mixer in ops.layers(self.blocks):
            x = ops.add(x, mixer(ops, norm(ops, x)))
        return self.head(ops, self.norm(ops, x))


class NemotronMoe:
    """Experts without gates, and one that all tokens share.

    In the larger models the routed ones work in a latent space that is narrower than the model.
    """

    def __init__(self, loader: Loader, layer: int) -> None:
        config, weights, at = loader.config, loader.weights, f"model.layers.{layer}.mlp"
        count, inner = config.size("num_experts", most=1024), config.size("moe_intermediate_size")
        latent = config.size("moe_latent_size", loader.width)
        self.router = weights.linear(f"{at}.gate", count, loader.width, exact=True)
        self.routing = sigmoid_routing(loader, count, f"{at}.gate.e_score_correction_bias")
        up = stacked_projection(loader, f"{at}.experts", "up_proj", count, inner, latent)
        down = stacked_projection(loader, f"{at}.experts", "down_proj", count, latent, inner)
        self.expert = Mlp(weights.use(up), weights.use(down), loader.activation)
        self.to_latent = self.from_latent = None
        if "moe_latent_size" in config:
            self.to_latent = weights.linear(f"{at}.fc1_latent_proj", latent, loader.width)
            self.from_latent = weights.linear(f"{at}.fc2_latent_proj", loader.width, latent)
        inner = config.size("moe_shared_expert_intermediate_size")
        self.shared = plain_mlp(loader, layer, inner, "mlp.shared_experts")

    def __call__(self, ops: Ops, x: Rows) -> Rows:
        scores = ops.linear(x, self.router)
        y = ops.linear(x, self.to_latent) if self.to_latent else x
        y = ops.experts(y, scores, self.routing, lambda rows: self.expert(ops, rows))
        y = ops.linear(y, self.from_latent) if self.from_latent else y
        return ops.add(y, self.shared(ops, x))


_MIXERS: dict[str, Callable[[Loader, int], TokenMixer | FeedForward]] = {
    LINEAR: Mamba2,
    FULL: partial(SelfAttention, rope=False),
    "mlp": plain_mlp,
    "moe": NemotronMoe,
}
_LETTERS = {"M": LINEAR, "*": FULL, "-": "mlp", "E": "moe"}


def _layers(config: Config) -> dict[str, Any]:
    """Older configs have a letter for each layer, and no list."""
    pattern = str(config.get("hybrid_override_pattern", "ME*-"))
    types = current_layer_types(config) or [_LETTERS.get(letter, letter) for letter in pattern]
    return {"layer_types": types, "num_hidden_layers": len(types)}


NEMOTRON_H: Family[Decoder] = Family(
    NemotronH,
    {
        "max_position_embeddings": 4096,
        "rms_norm_eps": 1e-5,
        "head_dim": 128,
        "num_key_value_heads": 8,
        "mlp_hidden_act": "relu2",
        "mamba_num_heads": 128,
        "mamba_head_dim": 64,
        "n_groups": 8,
        "ssm_state_size": 128,
        "conv_kernel": 4,
        "num_experts_per_tok": 2,
        "topk_group": 1,
    },
    keys={
        "layers_block_type": "layer_types",
        "layer_norm_epsilon": "rms_norm_eps",
        "n_routed_experts": "num_experts",
        "mamba_n_groups": "n_groups",
        "mamba_d_conv": "conv_kernel",
        "mamba_dt_limit": "time_step_limit",
    },
    names={
        r"^backbone\.": "model.",
        r"^model\.embeddings\.": "model.embed_tokens.",
        r"^model\.norm_f\.": "model.norm.",
        r"\.mixer\.(?=[qkvo]_proj)": ".self_attn.",
        r"\.mixer\.(?=up_|down_|gate\.|experts|shared_|fc\d)": ".mlp.",
        r"\.mixer\.": ".mamba.",
    },
    derive=_layers,
    requires={"mamba_hidden_act": "silu"},
    activation_key="mlp_hidden_act",
)
