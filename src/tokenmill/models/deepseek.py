"""DeepSeek-V3 and GLM-4.7-Flash: Llama's forward pass, with latent attention and many experts."""

from functools import partial

from tokenmill.graph import Ops, Rows
from tokenmill.models.config import Config
from tokenmill.models.family import Family
from tokenmill.models.layers.latent_attention import LatentAttention
from tokenmill.models.layers.loader import Loader
from tokenmill.models.layers.mlp import FeedForward, Moe, gated_mlp, sigmoid_routing
from tokenmill.models.llama import Llama


class DeepseekMoe(Moe):
    """Sigmoid routing, beside shared experts that every token uses."""

    def __init__(self, loader: Loader, layer: int) -> None:
        super().__init__(loader, layer)
        config, bias = loader.config, f"model.layers.{layer}.mlp.gate.e_score_correction_bias"
        self.routing = sigmoid_routing(loader, config.size("num_experts"), bias)
        inner = config.size("moe_intermediate_size") * config.size("n_shared_experts", least=0)
        self.shared = gated_mlp(loader, layer, inner, "mlp.shared_experts") if inner else None

    def __call__(self, ops: Ops, x: Rows) -> Rows:
        y = super().__call__(ops, x)
        return ops.add(y, self.shared(ops, x)) if self.shared else y


def _deepseek_mlp(loader: Loader, layer: int) -> FeedForward:
    dense = layer < loader.config.size("first_k_dense_replace", least=0)
    return gated_mlp(loader, layer) if dense else DeepseekMoe(loader, layer)


def _glm_mlp(loader: Loader, layer: int) -> FeedForward:
    key, kind = "mlp_layer_types", "sparse" if layer else "dense"
    if key in loader.config and layer < loader.layers:  # A multi-token layer is not listed.
        listed = loader.config.items(key, layer + 1)[layer]
        kind = Config({key: listed}).choice(key, ("dense", "sparse"))
    return gated_mlp(loader, layer) if kind == "dense" else DeepseekMoe(loader, layer)


_SHARED = {
    "kv_lora_rank": 512,
    "qk_rope_head_dim": 64,
    "n_shared_experts": 1,
    "norm_topk_prob": True,
    "rope_interleave": True,
}
_family = partial(
    Family,
    keys={"n_routed_experts": "num_experts"},
    requires={"scoring_func": "sigmoid", "topk_method": "noaux_tc", "moe_layer_freq": 1},
)

FAMILIES = {
    "deepseek_v3": _family(
        partial(Llama, attention=LatentAttention, mlp=_deepseek_mlp),
        {
            **_SHARED,
            "max_position_embeddings": 4096,
            "q_lora_rank": 1536,
            "qk_nope_head_dim": 128,
            "v_head_dim": 128,
            "first_k_dense_replace": 3,
            "num_experts_per_tok": 8,
            "n_group": 8,
            "topk_group": 4,
            "routed_scaling_factor": 2.5,
        },
    ),
    "glm4_moe_lite": _family(
        partial(Llama, attention=LatentAttention, mlp=_glm_mlp),
        {
            **_SHARED,
            "max_position_embeddings": 202752,
            "rms_norm_eps": 1e-5,
            "q_lora_rank": 768,
            "qk_nope_head_dim": 192,
            "v_head_dim": 256,
            "num_experts_per_tok": 4,
            "topk_group": 1,
            "routed_scaling_factor": 1.8,
        },
    ),
}
