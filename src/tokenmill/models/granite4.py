"""Granite 4: Granite's forward pass, in which most blocks may have Mamba-2 in place of attention,
and experts may join each block's MLP."""

from functools import partial
from typing import Any

from tokenmill.graph import Ops, Rows
from tokenmill.models.config import FULL, LINEAR, Config
from tokenmill.models.family import Family
from tokenmill.models.layers.attention import SelfAttention, TokenMixer
from tokenmill.models.layers.decoder import Decoder
from tokenmill.models.layers.loader import Loader
from tokenmill.models.layers.mamba import Mamba2, current_layer_types
from tokenmill.models.layers.mlp import FeedForward, GatedMlp, Moe, gated_mlp
from tokenmill.models.llama import Granite


class GraniteMoe(Moe):
    """The routed experts, and the MLP that all tokens share."""

    def __init__(self, loader: Loader, layer: int) -> None:
        super().__init__(loader, layer)
        self.shared = _shared_mlp(loader, layer)

    def __call__(self, ops: Ops, x: Rows) -> Rows:
        return ops.add(super().__call__(ops, x), self.shared(ops, x))


def _mixer(loader: Loader, layer: int) -> TokenMixer:
    if loader.layer_type(layer, (FULL, LINEAR)) == LINEAR:
        return Mamba2(loader, layer, loader.activation)
    positions = loader.config.choice("position_embedding_type", ("rope", "nope"), "nope")
    scale = loader.config.number("attention_multiplier", 1)
    return SelfAttention(loader, layer, scale, rope=positions == "rope")


def _mlp(loader: Loader, layer: int) -> FeedForward:
    if not loader.config.size("num_experts", least=0):
        return _shared_mlp(loader, layer)
    # Granite 3's mixtures have the same GGUF architecture, and no shared MLP.
    shares = loader.config.size("shared_intermediate_size", least=0)
    return GraniteMoe(loader, layer) if shares else Moe(loader, layer)


def _shared_mlp(loader: Loader, layer: int) -> GatedMlp:
    return gated_mlp(loader, layer, loader.config.size("shared_intermediate_size"))


def _derived(config: Config) -> dict[str, Any]:
    values: dict[str, Any] = {"layer_types": current_layer_types(config) or None}
    if config.get("mamba_head_dim", "auto") == "auto":
        inner = config.size("mamba_expand", 2) * config.size("hidden_size")
        values["mamba_head_dim"] = inner // config.size("mamba_num_heads")
    return values


GRANITE4: Family[Decoder] = Family(
    partial(Granite, attention=_mixer, mlp=_mlp),
    {
        "num_experts": 8,
        "num_experts_per_tok": 2,
        "shared_intermediate_size": 1024,
        "mamba_num_heads": 128,
        "n_groups": 1,
        "ssm_state_size": 256,
        "conv_kernel": 4,
    },
    keys={
        "num_local_experts": "num_experts",
        "mamba_n_heads": "mamba_num_heads",
        "mamba_d_head": "mamba_head_dim",
        "mamba_n_groups": "n_groups",
        "mamba_d_state": "ssm_state_size",
        "mamba_d_conv": "conv_kernel",
    },
    names={
        r"block_sparse_moe\.input_linear\.weight": "mlp.experts.gate_up_proj",
        r"block_sparse_moe\.output_linear\.weight": "mlp.experts.down_proj",
        r"block_sparse_moe\.router(\.layer)?": "mlp.gate",
        r"block_sparse_moe|shared_mlp": "mlp",
        r"input_linear": "gate_up_proj",
        r"output_linear": "down_proj",
    },
    derive=_derived,
    layer_type=lambda config, layer: LINEAR,
)
