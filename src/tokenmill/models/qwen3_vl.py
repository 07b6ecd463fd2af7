"""Qwen3-VL's decoder: Qwen3 with positions on three axes, and DeepStack.

For each token of a picture the tower gives an embedding, and beside it features from some of its
own blocks. Those are added to the residual stream, one after each of the first layers.
"""

from collections.abc import Sequence
from functools import partial

from tokenmill.graph import Ops, Rows
from tokenmill.models import layouts
from tokenmill.models.config import Config
from tokenmill.models.family import Family
from tokenmill.models.layers.attention import SelfAttention
from tokenmill.models.layers.decoder import Decoder
from tokenmill.models.layers.loader import Loader
from tokenmill.models.layers.mlp import FeedForward, LoadMlp, gated_mlp
from tokenmill.models.layers.norms import rms_norm
from tokenmill.models.llama import Llama, moe_or_mlp


class Qwen3Vl(Llama):
    def __init__(self, loader: Loader, mlp: LoadMlp = gated_mlp) -> None:
        super().__init__(loader, partial(SelfAttention, qk_norm=rms_norm), mlp)
        self.width = loader.width
        self.deepstack_layers = loader.config.size("deepstack_layers", 0, most=64, least=0)

    def forward(self, ops: Ops) -> Rows:
        given = ops.inputs(self.width * (1 + self.deepstack_layers))
        starts = range(0, given.width, self.width)
        embedded, *features = (ops.columns(given, at, at + self.width) for at in starts)
        x = ops.substitute(ops.embed(self.embeddings), embedded)
        for block in ops.layers(self.blocks):
            x = ops.add(x, block.attention(ops, block.attention_norm(ops, x)))
            x = ops.add(x, block.mlp(ops, block.mlp_norm(ops, x)))
            if features:
                x = ops.substitute(x, ops.add(x, features.pop(0)))
        return self.head(ops, self.norm(ops, x))


def deepstack_blocks(config: Config) -> Sequence[int]:
    """The tower's blocks whose outputs the decoder takes, by the config of the whole model."""
    if config.get("model_type") not in ("qwen3_vl", "qwen3_vl_moe"):
        return ()
    key = "deepstack_visual_indexes"
    vision = Config({key: [8, 16, 24]}).updated(config.section("vision_config"))
    return [Config({key: block}).size(key, least=0) for block in vision.items(key)]


def _moe_mlp(loader: Loader, layer: int) -> FeedForward:
    """The published experts are (inputs, outputs), but transformers saves them transposed."""
    tensors, at = loader.weights.tensors, f"model.layers.{layer}.mlp.experts"
    names, inner = (
        (f"{at}.gate_up_proj", f"{at}.down_proj"),
        loader.config.size("moe_intermediate_size"),
    )
    shapes = [tensors[name].shape[1:] for name in names if name in tensors]
    if shapes == [(loader.width, 2 * inner), (inner, loader.width)]:
        tensors |= {name: layouts.transposed(tensors[name]) for name in names}
    return moe_or_mlp(loader, layer)


_DEFAULTS = {"max_position_embeddings": 128000, "rope_theta": 5e5, "mrope_section": [24, 20, 20]}

FAMILIES: dict[str, Family[Decoder]] = {
    "qwen3_vl_text": Family(Qwen3Vl, {**_DEFAULTS, "head_dim": 128}),
    "qwen3_vl_moe_text": Family(
        partial(Qwen3Vl, mlp=_moe_mlp),
        {
            **_DEFAULTS,
            "num_experts_per_tok": 4,
            "moe_intermediate_size": 1408,
            "tie_word_embeddings": True,
        },
        keys={"num_local_experts": "num_experts"},
    ),
}
