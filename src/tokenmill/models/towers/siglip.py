"""SigLIP's vision transformer, on which the towers of SmolVLM and Gemma 3 are built."""

import numpy as np
from PIL import Image

from tokenmill.errors import ModelError
from tokenmill.graph import Linear, Ops, Rows
from tokenmill.media import grids
from tokenmill.models import layouts
from tokenmill.models.family import Family
from tokenmill.models.layers.encoder import PreNormEncoder
from tokenmill.models.layers.loader import Loader
from tokenmill.models.layers.norms import layer_norm
from tokenmill.models.layers.positions import add_positions
from tokenmill.runtime.encoder import Input


class Siglip:
    """Reads a square image, and gives a row for each patch."""

    def __init__(self, loader: Loader) -> None:
        weights, width = loader.weights, loader.width
        self.edge = loader.config.size("image_size", most=4096)
        self.patch = loader.config.size("patch_size", most=self.edge)
        if self.edge % self.patch:
            raise ModelError("image_size must be a multiple of patch_size")
        self.side = self.edge // self.patch
        self.input_width = 3 * self.patch**2

        at = "model.patch_embedding"
        kernel = weights.take(f"{at}.weight", width, 3, self.patch, self.patch)
        flat = layouts.derived(kernel, np.ravel, (width, self.input_width))
        self.embedding = weights.use(Linear(flat, weights.take(f"{at}.bias", width)), exact=True)
        self.positions = weights.table("model.position_embedding", self.side**2, width, exact=True)
        self.blocks = PreNormEncoder(loader)
        self.norm = layer_norm(loader, "model.norm")

    def __call__(self, ops: Ops) -> Rows:
        x = ops.linear(ops.inputs(self.input_width), self.embedding)
        return self.norm(ops, self.blocks(ops, add_positions(ops, x, self.positions)))

    def input(self, image: Image.Image, colours: grids.Colours, merge: int) -> Input:
        """The patches of each `merge` by `merge` square follow each other."""
        patches = grids.patches(np.asarray(image), self.patch, colours)
        places = np.arange(self.side**2).reshape(self.side, self.side, 1)
        positions = grids.in_blocks(places, merge).T.tolist()
        return Input(values=grids.in_blocks(patches, merge), positions=positions)


SIGLIP = Family(
    Siglip,
    {
        "hidden_size": 768,
        "intermediate_size": 3072,
        "num_hidden_layers": 12,
        "num_attention_heads": 12,
        "image_size": 224,
        "patch_size": 16,
        "hidden_act": "gelu_pytorch_tanh",
    },
    keys={"layer_norm_eps": "rms_norm_eps"},
    names={
        r"^(model\.)?(vision_tower\.|vision_model\.)+(encoder\.|embeddings\.)?": "model.",
        r"post_layernorm": "norm",
        r"layer_norm1": "input_layernorm",
        r"layer_norm2": "post_attention_layernorm",
        r"out_proj": "o_proj",
        r"mlp\.fc1": "mlp.up_proj",
        r"mlp\.fc2": "mlp.down_proj",
    },
)
