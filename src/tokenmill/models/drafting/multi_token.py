"""Multi-token prediction, as in DeepSeek-V3: one more block of the model, one token further on.

Its tensors have DeepSeek's names here, as those of the layer after the model's last. If a
checkpoint has several such layers, the first drafts every token.
"""

import re
from typing import cast

from tokenmill.graph import Ops, Rows
from tokenmill.models.drafting.base import DraftNetwork
from tokenmill.models.layers.attention import SelfAttention
from tokenmill.models.layers.block import Block
from tokenmill.models.layers.decoder import Decoder
from tokenmill.models.layers.loader import Loader
from tokenmill.models.layers.mlp import LoadMlp
from tokenmill.models.layers.norms import LoadNorm, rms_norm
from tokenmill.models.layouts import input_halves
from tokenmill.models.llama import Llama
from tokenmill.models.nemotron_h import NemotronH, NemotronMoe

QWEN_NAMES = {
    "layers.0.": "",
    "fc.": "eh_proj.",
    "pre_fc_norm_embedding.": "enorm.",
    "pre_fc_norm_hidden.": "hnorm.",
    "norm.": "shared_head.norm.",
}
_NEMOTRON_NAMES = {
    "layers.0.norm.": "input_layernorm.",
    "layers.1.norm.": "post_attention_layernorm.",
    "layers.1.final_layernorm.": "shared_head.norm.",
    "layers.0.": "",
    "layers.1.": "",
}


class MultiTokenHead(DraftNetwork):
    has_cache = True

    def __init__(self, loader: Loader, model: Decoder, norm: LoadNorm, block: Block) -> None:
        at, weights, self.width = f"model.layers.{loader.layers}", loader.weights, loader.width
        self.embeddings, self.lm_head, self.block = model.embeddings, model.head, block
        self.token_norm, self.hidden_norm = norm(loader, f"{at}.enorm"), norm(loader, f"{at}.hnorm")
        both = weights.stored(f"{at}.eh_proj", self.width, 2 * self.width)
        self.token_projection, self.hidden_projection = map(weights.use, input_halves(both))
        own_norm = f"{at}.shared_head.norm"
        self.norm = norm(loader, own_norm if f"{own_norm}.weight" in weights else "model.norm")

    def forward(self, ops: Ops) -> tuple[Rows, Rows]:
        token = self.token_norm(ops, ops.embed(self.embeddings))
        hidden = self.hidden_norm(ops, ops.inputs(self.width))
        x = ops.linear(token, self.token_projection)
        x = ops.add(x, ops.linear(hidden, self.hidden_projection))
        x = ops.add(x, self.block.attention(ops, self.block.attention_norm(ops, x)))
        x = ops.add(x, self.block.mlp(ops, self.block.mlp_norm(ops, x)))
        x = self.norm(ops, x)
        return x, x


def like_llama(loader: Loader, model: Llama) -> MultiTokenHead:
    """For a model with Llama's forward pass, whatever its attention, MLP and norms."""
    rename(loader, QWEN_NAMES)
    return MultiTokenHead(loader, model, model.load_norm, model.load_block(loader.layers))


def nemotron(loader: Loader, model: NemotronH) -> MultiTokenHead:
    """Attention and then experts. Nemotron's checkpoints count those as two layers."""
    rename(loader, _NEMOTRON_NAMES)
    attention = SelfAttention(loader, loader.layers, rope=False)
    block = Block(loader, loader.layers, rms_norm, attention, cast(LoadMlp, NemotronMoe))
    return MultiTokenHead(loader, model, rms_norm, block)


def rename(loader: Loader, names: dict[str, str]) -> None:
    """Offer tensors under `mtp.` as the next layer's. `names` maps how each name goes on."""
    tensors = loader.weights.tensors
    for name, tensor in list(tensors.items()):
        if found := re.fullmatch(r"(?:model\.)?mtp\.(.*)", name):
            for theirs, ours in names.items():
                if found[1].startswith(theirs):
                    rest = found[1].removeprefix(theirs)
                    tensors.setdefault(f"model.layers.{loader.layers}.{ours}{rest}", tensor)
                    break
