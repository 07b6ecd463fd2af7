"""Gemma 3's vision tower: SigLIP over the picture made square, and then average pooling."""

import math
from collections.abc import Mapping
from dataclasses import replace
from functools import partial

from PIL import Image

from tokenmill.errors import ModelError
from tokenmill.graph import Linear, Ops, Rows
from tokenmill.graph.bidirectional import Bidirectional
from tokenmill.graph.tensor import Tensor
from tokenmill.media import Markup
from tokenmill.media.pictures import Picture
from tokenmill.models import layouts
from tokenmill.models.config import Config
from tokenmill.models.layers.norms import zero_centered_rms_norm
from tokenmill.models.towers.base import (
    Layout,
    Scaling,
    Tower,
    TowerRun,
    average_pool,
    colours,
    resampling,
)
from tokenmill.models.towers.siglip import SIGLIP

_FAMILY = replace(SIGLIP, names={**SIGLIP.names, r"^.*multi_modal_projector\.mm_": "projector."})


class Gemma3Vision(Tower[Picture]):
    markup = Markup("image", "<start_of_image>", gap="\n\n")
    edges = "<start_of_image>", "<end_of_image>"
    filler = 0  # <image_soft_token> lies outside the vocabulary of some GGUF files.

    def __init__(self, config: Config, settings: Config, tensors: Mapping[str, Tensor]) -> None:
        own = {name: t for name, t in tensors.items() if "language_model" not in name}
        loader = _FAMILY.loader(config.section("vision_config"), own)
        super().__init__(weights := loader.weights)
        self.siglip = siglip = _FAMILY.network(loader)
        self.context, self.input_width = siglip.side**2, siglip.input_width
        self.output_width = Config(config.section("text_config")).size("hidden_size", 2304)
        self.tokens = config.size("mm_tokens_per_image", 256, most=self.context)
        self.pool = siglip.side // math.isqrt(self.tokens)
        if self.tokens * self.pool**2 != self.context:
            raise ModelError(f"{self.context} patches cannot be pooled into {self.tokens} tokens")
        self.bidirectional = Bidirectional(self.tokens, ("page", "window_page"))

        size = Config(settings.section("size"))
        if any(size.get(edge, siglip.edge) != siglip.edge for edge in ("height", "width")):
            raise ModelError("the processor's size must be the tower's image_size")
        self.resampling = resampling(settings, Image.Resampling.BILINEAR)
        self.colours = colours(settings, [0.5] * 3, [0.5] * 3)

        self.norm = zero_centered_rms_norm(loader, "projector.soft_emb_norm")
        stored = weights.take("projector.input_projection_weight", loader.width, self.output_width)
        self.projection = weights.use(Linear(layouts.transposed(stored)))

    def forward(self, ops: Ops) -> Rows:
        x = average_pool(ops, self.siglip(ops), self.pool**2)
        return ops.linear(self.norm(ops, x), self.projection)

    def lay_out(self, content: Picture, small: bool) -> Layout:
        patches = partial(self.siglip.input, colours=self.colours, merge=self.pool)
        square = self.siglip.edge, self.siglip.edge
        return Layout([TowerRun(self.tokens, patches)], Scaling([square], self.resampling))
