"""The tower of Qwen3-VL and later Qwens: a ViT over the whole image, with RoPE over two axes.

Qwen3-VL adds DeepStack: some blocks' outputs go to the decoder's first layers too.
"""

import math
from collections.abc import Mapping

import numpy as np
from PIL import Image

from tokenmill.errors import ModelError
from tokenmill.graph import Linear, Ops, Rows, Unfolding
from tokenmill.graph.tensor import Floats, Tensor
from tokenmill.media import Markup, grids
from tokenmill.media.pictures import MAX_ASPECT, Picture
from tokenmill.models import layouts
from tokenmill.models.config import Config
from tokenmill.models.family import Family
from tokenmill.models.layers.encoder import PreNormEncoder
from tokenmill.models.layers.loader import Loader
from tokenmill.models.layers.mlp import Mlp
from tokenmill.models.layers.norms import Norm, layer_norm
from tokenmill.models.qwen3_vl import deepstack_blocks
from tokenmill.models.towers.base import (
    SMALL_EDGE,
    Layout,
    Scaling,
    Tower,
    TowerRun,
    axial_rope,
    colours,
    resampling,
)
from tokenmill.runtime.encoder import Input

MAX_TOKENS = 4096
"""The processor allows four times as many, for which attention takes sixteen times as long."""

_FAMILY = Family(
    PreNormEncoder,
    {
        "hidden_size": 1152,
        "intermediate_size": 4304,
        "num_hidden_layers": 27,
        "num_attention_heads": 16,
        "hidden_act": "gelu_pytorch_tanh",
        "patch_size": 16,
        "temporal_patch_size": 2,
        "spatial_merge_size": 2,
        "out_hidden_size": 3584,
        "num_position_embeddings": 2304,
    },
    keys={"depth": "num_hidden_layers", "num_heads": "num_attention_heads"},
    names={
        r"^.*visual\.": "model.",
        r"^model\.blocks": "model.layers",
        r"\.merger\.norm": ".norm",
        r"norm1": "input_layernorm",
        r"norm2": "post_attention_layernorm",
        r"attn\.qkv": "self_attn.qkv_proj",
        r"attn\.proj": "self_attn.o_proj",
        r"mlp\.linear_fc1": "mlp.up_proj",
        r"mlp\.linear_fc2": "mlp.down_proj",
    },
)
_CLIP = (0.48145466, 0.4578275, 0.40821073), (0.26862954, 0.26130258, 0.27577711)


class QwenVision(Tower[Picture]):
    markup = Markup("image", "<|image_pad|>", "<|vision_start|>", "<|vision_end|>")
    has_grid = True

    def __init__(self, config: Config, settings: Config, tensors: Mapping[str, Tensor]) -> None:
        own = {name: tensor for name, tensor in tensors.items() if "visual." in name}
        loader = _FAMILY.loader(config.section("vision_config"), own)
        vision, weights, width = loader.config, loader.weights, loader.width
        super().__init__(weights)
        self.patch = vision.size("patch_size", most=64)
        self.merge = vision.size("spatial_merge_size", most=4)
        self.pixel_width = 3 * self.patch**2
        self.input_width = self.pixel_width + width
        self.output_width = vision.size("out_hidden_size")

        size, self.unit = Config(settings.section("size")), self.patch * self.merge
        most = settings.size("max_pixels", size.get("longest_edge", 28 * 28 * 1280), most=2**40)
        self.most = min(most, MAX_TOKENS * self.unit**2)
        self.least = settings.size("min_pixels", size.get("shortest_edge", 56 * 56), self.most)
        # Rounding up to whole units adds at most a row and a column.
        tokens = self.most / self.unit**2
        self.context = math.ceil(tokens + 2 * math.sqrt(MAX_ASPECT * tokens) + 1) * self.merge**2
        self.resampling = resampling(settings, Image.Resampling.BICUBIC)
        self.colours = colours(settings, *_CLIP)

        # A still picture is every frame of a patch, so the frames' weights add up.
        at, frames = "model.patch_embed.proj", vision.size("temporal_patch_size")
        kernel = layouts.derived(
            weights.take(f"{at}.weight", width, 3, frames, self.patch, self.patch),
            lambda values: values.reshape(3 * width, frames, -1).sum(1),
            (width, self.pixel_width),
        )
        self.embedding = weights.use(Linear(kernel, weights.take(f"{at}.bias", width)), exact=True)
        side = math.isqrt(vision.size("num_position_embeddings"))
        table = weights.take("model.pos_embed.weight", side * side, width)
        self.positions = table.floats().reshape(side, side, width)
        head = width // vision.size("num_attention_heads")
        self.encoder = _FAMILY.network(loader, axial_rope(vision, head, theta=10000))
        self.norm = layer_norm(loader, "model.norm")
        merged = width * self.merge**2
        self.merger = _merger(loader, "model.merger", merged)
        self.deepstack: dict[int, tuple[Norm, Mlp]] = {}
        for index, block in enumerate(deepstack_blocks(config)):
            if block >= loader.layers or block in self.deepstack:
                raise ModelError("deepstack_visual_indexes must name different blocks of the tower")
            at = f"model.deepstack_merger_list.{index}"
            gain, bias = (weights.take(f"{at}.norm.{end}", merged) for end in ("weight", "bias"))
            norm = Norm(loader.eps, gain, centered=True, bias=bias)
            self.deepstack[block] = norm, _merger(loader, at, merged)
        self.deepstack_layers = len(self.deepstack)

    def forward(self, ops: Ops) -> list[Rows]:
        x = ops.inputs(self.input_width)
        positions = ops.columns(x, self.pixel_width, self.input_width)
        x = ops.add(ops.linear(ops.columns(x, 0, self.pixel_width), self.embedding), positions)
        squares, features = Unfolding(self.merge**2, self.merge**2), []
        for index, block in enumerate(ops.layers(self.encoder.blocks)):
            x = self.encoder.apply(ops, block, x)
            if index in self.deepstack:
                norm, merger = self.deepstack[index]
                features.append(merger(ops, norm(ops, ops.unfold(x, squares))))
        return [self.merger(ops, ops.unfold(self.norm(ops, x), squares)), *features]

    def lay_out(self, content: Picture, small: bool) -> Layout:
        most = min(self.most, SMALL_EDGE**2) if small else self.most
        size = grids.size_within(content.size, self.unit, min(self.least, most), most)
        height, width = size[1] // self.unit, size[0] // self.unit
        segment = TowerRun(height * width, self._input, (height, width))
        return Layout([segment], Scaling([size], self.resampling))

    def _input(self, image: Image.Image) -> Input:
        pixels = np.asarray(image)
        height, width = image.height // self.patch, image.width // self.patch
        down = _interpolated(self.positions, height)
        values = np.empty((height * width, self.input_width), np.float32)
        # One row of blocks at a time: each copy of a large picture's floats takes over 100 MB.
        for top in range(0, height, self.merge):
            bottom = top + self.merge
            strip = pixels[top * self.patch : bottom * self.patch]
            learned = _interpolated(down[top:bottom].swapaxes(0, 1), width).swapaxes(0, 1)
            both = np.concatenate([grids.patches(strip, self.patch, self.colours), learned], axis=2)
            values[top * width : bottom * width] = grids.in_blocks(both, self.merge)
        places = np.indices((height, width)).transpose(1, 2, 0)
        return Input(values=values, positions=grids.in_blocks(places, self.merge).T.tolist())


def _merger(loader: Loader, at: str, merged: int) -> Mlp:
    """From a square of patches, side by side, to one token of the decoder."""
    up = loader.weights.linear(f"{at}.linear_fc1", merged, merged)
    down = loader.weights.linear(f"{at}.linear_fc2", loader.config.size("out_hidden_size"), merged)
    return Mlp(up, down, "gelu")


def _interpolated(table: Floats, count: int) -> Floats:
    """Interpolated along its first axis, with both ends kept in place."""
    at = np.linspace(0, len(table) - 1, count)
    below = at.astype(int)
    share = (at - below).astype(np.float32)[:, None, None]
    above = np.minimum(below + 1, len(table) - 1)
    mixed: Floats = table[below] * (1 - share) + table[above] * share
    return mixed
