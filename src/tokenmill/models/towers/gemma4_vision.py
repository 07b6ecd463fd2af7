"""Gemma 4's vision towers, which keep a picture's aspect and give a token for 3 by 3 patches.

Most sizes have a transformer of Gemma's own blocks. The "unified" model only embeds the pixels.
"""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from PIL import Image

from tokenmill.errors import ModelError
from tokenmill.graph import Linear, Ops, Rotary, Rows
from tokenmill.graph.bidirectional import Bidirectional
from tokenmill.graph.ops import Kind
from tokenmill.graph.tensor import Floats, Tensor
from tokenmill.media import Markup, grids
from tokenmill.media.pictures import Picture
from tokenmill.models import layouts
from tokenmill.models.config import FULL, Config
from tokenmill.models.family import Family
from tokenmill.models.layers.attention import attention_shape
from tokenmill.models.layers.loader import Loader
from tokenmill.models.layers.norms import Norm, rms_norm
from tokenmill.models.towers.base import (
    Layout,
    Scaling,
    Tower,
    TowerRun,
    average_pool,
    axial_rope,
    colours,
    resampling,
)
from tokenmill.runtime.encoder import Input

_FEWEST_TOKENS, _MOST_TOKENS = 70, 1120
"""The smallest and the largest `max_soft_tokens` that the models were trained with."""


class _Gemma4Tower(Tower[Picture]):
    """The image processor. An input row has a patch's pixels, and then its position embedding."""

    markup = Markup("image", "<|image|>")
    edges = "<|image>", "<image|>"
    positions: Floats
    """(2, places, width): for a patch's column, and for its row."""

    def __init__(self, config: Config, settings: Config, loader: Loader, pooled: bool) -> None:
        super().__init__(loader.weights)
        vision, text = loader.config, Config(config.section("text_config"))
        patch, pool = vision.size("patch_size", 16, 64), vision.size("pooling_kernel_size", 3, 4)
        for key, own in ("patch_size", patch), ("pooling_kernel_size", pool):
            if settings.get(key, own) != own:
                raise ModelError(f"the processor's {key} must be the tower's")
        self.patch, self.pool = (patch, pool) if pooled else (patch * pool, 1)
        self.tokens = settings.size("max_soft_tokens", 280, most=_MOST_TOKENS)
        self.context, self.pixel_width = self.tokens * self.pool**2, 3 * self.patch**2
        self.input_width = self.pixel_width + loader.width
        self.output_width = text.size("hidden_size", 2304)
        # The per-layer embeddings of a picture's tokens are those of padding.
        self.filler = text.size("pad_token_id", 0, least=0)
        self.resampling = resampling(settings, Image.Resampling.BICUBIC)
        settings = Config({"do_normalize": False} | settings.values)
        self.colours = colours(settings, [0] * 3, [1] * 3)
        self.final_norm = Norm(loader.eps)
        self.projection = loader.weights.linear("projection", self.output_width, loader.width)

    def attend_both_ways(self, config: Config, default: str | None, *layers: Kind) -> None:
        """Here a null means causal attention, and not the default."""
        if config.section("text_config").get("use_bidirectional_attention", default) == "vision":
            self.bidirectional = Bidirectional(self.tokens, layers)

    def places(self, key: str, vision: Config, default: int) -> int:
        """The length of the position table, which must cover a picture of a single row."""
        return vision.size(key, default, least=self.tokens * self.pool)

    def split_inputs(self, ops: Ops) -> tuple[Rows, Rows]:
        x = ops.inputs(self.input_width)
        return ops.columns(x, 0, self.pixel_width), ops.columns(x, self.pixel_width, x.width)

    def project(self, ops: Ops, x: Rows) -> Rows:
        return ops.linear(self.final_norm(ops, x), self.projection)

    def lay_out(self, content: Picture, small: bool) -> Layout:
        unit = self.patch * self.pool
        tokens = min(self.tokens, _FEWEST_TOKENS) if small else self.tokens
        size = grids.size_filling(content.size, unit, tokens)
        segment = TowerRun(math.prod(size) // unit**2, self._input)
        return Layout([segment], Scaling([size], self.resampling))

    def _input(self, image: Image.Image) -> Input:
        patches = grids.patches(np.asarray(image), self.patch, self.colours)
        height, width, _ = patches.shape
        channels_last = patches.reshape(height, width, 3, -1).swapaxes(2, 3).reshape(patches.shape)
        learned = self.positions[0, None, :width] + self.positions[1, :height, None]
        values = grids.in_blocks(np.concatenate([channels_last, learned], axis=2), self.pool)
        places = np.indices((height, width))[::-1].transpose(1, 2, 0)
        return Input(values=values, positions=grids.in_blocks(places, self.pool).T.tolist())


class Gemma4Vision(_Gemma4Tower):
    def __init__(self, config: Config, settings: Config, tensors: Mapping[str, Tensor]) -> None:
        loader = _FAMILY.loader(config.section("vision_config"), _vision_only(tensors))
        super().__init__(config, settings, loader, pooled=True)
        vision, weights, width = loader.config, loader.weights, loader.width
        self.attend_both_ways(config, None, "window_page")
        self.embedding = weights.linear("model.input_proj", width, self.pixel_width, exact=True)
        places = self.places("position_embedding_size", vision, 10240)
        table = weights.take("model.position_embedding_table", 2, places, width)
        used = self.tokens * self.pool
        self.positions = np.stack([table.floats(start, start + used) for start in (0, places)])
        rotary = axial_rope(vision, vision.size("head_dim", most=1024), theta=100)
        self.blocks = [_FAMILY.network(loader, i, rotary) for i in range(loader.layers)]
        self.standard = None
        if vision.get("standardize"):
            mean = layouts.derived(weights.take("model.std_bias", width), np.negative)
            self.standard = mean, weights.take("model.std_scale", width)

    def forward(self, ops: Ops) -> Rows:
        pixels, positions = self.split_inputs(ops)
        pixels = ops.multiply(ops.add(pixels, -0.5), 2)
        x = ops.add(ops.linear(pixels, self.embedding), positions)
        for block in ops.layers(self.blocks):
            x = block(ops, x)
        x = ops.multiply(average_pool(ops, x, self.pool**2), x.width**0.5)
        if self.standard:
            x = ops.multiply(ops.add(x, self.standard[0]), self.standard[1])
        return self.project(ops, x)


class Gemma4UnifiedVision(_Gemma4Tower):
    def __init__(self, config: Config, settings: Config, tensors: Mapping[str, Tensor]) -> None:
        loader = _UNIFIED.loader(config.section("vision_config"), _vision_only(tensors))
        super().__init__(config, settings, loader, pooled=False)
        weights, width = loader.weights, loader.width
        self.attend_both_ways(config, "vision", "page", "window_page")

        def layer_norm(name: str, size: int) -> Norm:
            gain, bias = (weights.take(f"model.{name}.{end}", size) for end in ("weight", "bias"))
            return Norm(1e-5, gain, centered=True, bias=bias)

        self.pixel_norm = layer_norm("patch_ln1", self.pixel_width)
        self.embedding = weights.linear("model.patch_dense", width, self.pixel_width, exact=True)
        self.patch_norm, self.norm = layer_norm("patch_ln2", width), layer_norm("pos_norm", width)
        places = self.places("mm_posemb_size", loader.config, _MOST_TOKENS)
        table = weights.take("model.pos_embedding", places, 2, width)
        self.positions = table.floats(0, 2 * self.tokens).reshape(-1, 2, width).swapaxes(0, 1)

    def forward(self, ops: Ops) -> Rows:
        pixels, positions = self.split_inputs(ops)
        x = self.patch_norm(ops, ops.linear(self.pixel_norm(ops, pixels), self.embedding))
        return self.project(ops, self.norm(ops, ops.add(x, positions)))


class Gemma4VisionBlock:
    def __init__(self, loader: Loader, layer: int, rotary: Rotary) -> None:
        at, width = f"model.layers.{layer}", loader.width
        self.shape = attention_shape(loader.config, layer, FULL, scale=1.0)._replace(layer=0)
        size, inner = self.shape.head_size, loader.config.size("intermediate_size")
        queries, keys = self.shape.heads * size, self.shape.kv_heads * size
        self.rotary = rotary
        # Each half of a head is stored as a RoPE of its own, but `Rotary` pairs across the halves.
        order = np.arange(size).reshape(2, 2, -1).swapaxes(0, 1).ravel().tolist()

        def head_norm(name: str) -> Norm:
            gain = loader.weights.take(f"{at}.self_attn.{name}.weight", size)
            return Norm(loader.eps, layouts.derived(gain, lambda gain: gain[:, order]), size)

        self.q = _clipped(loader, f"{at}.self_attn.q_proj", queries, width, order)
        self.k = _clipped(loader, f"{at}.self_attn.k_proj", keys, width, order)
        self.v = _clipped(loader, f"{at}.self_attn.v_proj", keys, width)
        self.out = _clipped(loader, f"{at}.self_attn.o_proj", width, queries)
        self.q_norm, self.k_norm = head_norm("q_norm"), head_norm("k_norm")
        self.v_norm = Norm(loader.eps, head_size=size)
        self.gate = _clipped(loader, f"{at}.mlp.gate_proj", inner, width)
        self.up = _clipped(loader, f"{at}.mlp.up_proj", inner, width)
        self.down = _clipped(loader, f"{at}.mlp.down_proj", width, inner)
        self.activation = loader.activation
        self.attention_norm = rms_norm(loader, f"{at}.input_layernorm")
        self.post_attention_norm = rms_norm(loader, f"{at}.post_attention_layernorm")
        self.mlp_norm = rms_norm(loader, f"{at}.pre_feedforward_layernorm")
        self.post_mlp_norm = rms_norm(loader, f"{at}.post_feedforward_layernorm")

    def __call__(self, ops: Ops, x: Rows) -> Rows:
        x = ops.add(x, self.post_attention_norm(ops, self.attend(ops, self.attention_norm(ops, x))))
        return ops.add(x, self.post_mlp_norm(ops, self.mlp(ops, self.mlp_norm(ops, x))))

    def attend(self, ops: Ops, x: Rows) -> Rows:
        q, k, v = self.q(ops, x), self.k(ops, x), self.v(ops, x)
        q, k, v = self.q_norm(ops, q), self.k_norm(ops, k), self.v_norm(ops, v)
        return self.out(ops, ops.attend_all(q, k, v, self.shape, self.rotary))

    def mlp(self, ops: Ops, x: Rows) -> Rows:
        gate, up = self.gate(ops, x), self.up(ops, x)
        return self.down(ops, ops.multiply(ops.activate(gate, self.activation), up))


class ClippedLinear(NamedTuple):
    """The small models were trained with limits on each linear layer's inputs and outputs."""

    linear: Linear
    limits: tuple[float, ...] = ()
    """The least and the largest input, and then those of the output."""

    def __call__(self, ops: Ops, x: Rows) -> Rows:
        if not self.limits:
            return ops.linear(x, self.linear)
        return ops.clamp(ops.linear(ops.clamp(x, *self.limits[:2]), self.linear), *self.limits[2:])


def _clipped(
    loader: Loader, name: str, outputs: int, inputs: int, order: Sequence[int] = ()
) -> ClippedLinear:
    """`order` is that in which to take the outputs of each head."""
    stored = loader.weights.stored(name, outputs, inputs)
    linear = loader.weights.use(layouts.reordered(stored, order) if order else stored)
    if not loader.config.get("use_clipped_linears"):
        return ClippedLinear(linear)
    ends = "input_min", "input_max", "output_min", "output_max"
    limits = tuple(loader.weights.take(f"{name}.{end}", 1).floats().item() for end in ends)
    if not (limits[0] <= limits[1] and limits[2] <= limits[3]):
        raise ModelError(f"{name} has the impossible limits {limits}")
    return ClippedLinear(linear, limits)


def _vision_only(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {name: tensor for name, tensor in tensors.items() if "vision" in name}


_PROJECTION = {r"^.*\.embedding_projection": "projection"}
_FAMILY = Family(
    Gemma4VisionBlock,
    {
        "hidden_size": 768,
        "intermediate_size": 3072,
        "num_hidden_layers": 16,
        "num_attention_heads": 12,
        "num_key_value_heads": 12,
        "head_dim": 64,
        "hidden_activation": "gelu_pytorch_tanh",
    },
    names={
        **_PROJECTION,
        r"^.*vision_tower\.(encoder\.|patch_embedder\.)?": "model.",
        r"\.linear\.weight": ".weight",
    },
    activation_key="hidden_activation",
)
_UNIFIED = Family(
    Gemma4UnifiedVision,
    {"hidden_size": 3840, "num_hidden_layers": 1},  # It has none, but a `Loader` needs a number.
    keys={"mm_embed_dim": "hidden_size"},
    names={**_PROJECTION, r"^.*(vision_embedder|embed_vision)\.": "model."},
)
