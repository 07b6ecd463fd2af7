"""SmolVLM's vision tower: SigLIP over each square tile of an image, and then over all of it."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial

from PIL import Image

from tokenmill.errors import ModelError
from tokenmill.graph import Ops, Rows, Unfolding
from tokenmill.graph.tensor import Tensor
from tokenmill.media import Markup, grids
from tokenmill.media.pictures import Picture
from tokenmill.models.config import Config
from tokenmill.models.towers.base import Layout, Scaling, Tower, TowerRun, colours, resampling
from tokenmill.models.towers.siglip import SIGLIP
from tokenmill.runtime.encoder import Input

_SIZES = {"hidden_size": 1152, "num_attention_heads": 16, "patch_size": 32}
_FAMILY = replace(SIGLIP, defaults={**SIGLIP.defaults, **_SIZES})
_PARTS = "model.vision_model.", "model.connector."
_EDGE = "<fake_token_around_image>"


class SmolVlm(Tower[Picture]):
    markup = Markup("image", "<image>")

    def __init__(self, config: Config, settings: Config, tensors: Mapping[str, Tensor]) -> None:
        own = {name: t for name, t in tensors.items() if name.startswith(_PARTS)}
        loader = _FAMILY.loader(config.section("vision_config"), own)
        weights, width = loader.weights, loader.width
        super().__init__(weights)
        self.siglip = siglip = _FAMILY.network(loader)
        self.tile, self.merge = siglip.edge, config.size("scale_factor", 2)
        if siglip.side % self.merge:
            raise ModelError("image_size must be a multiple of patch_size times scale_factor")
        self.context, self.input_width = siglip.side**2, siglip.input_width
        self.output_width = Config(config.section("text_config")).size("hidden_size")

        if Config(settings.section("max_image_size")).get("longest_edge", self.tile) != self.tile:
            raise ModelError("the processor's max_image_size must be the tower's image_size")
        self.longest = Config(settings.section("size")).size("longest_edge", 4 * self.tile, 8192)
        self.splits = bool(settings.get("do_image_splitting", True))
        self.resampling = resampling(settings, Image.Resampling.LANCZOS)
        self.colours = colours(settings, [0.5] * 3, [0.5] * 3)

        at = "model.connector.modality_projection.proj"
        self.projection = weights.linear(at, self.output_width, width * self.merge**2)

    def forward(self, ops: Ops) -> Rows:
        x = ops.unfold(self.siglip(ops), Unfolding(self.merge**2, self.merge**2))
        return ops.linear(x, self.projection)

    def lay_out(self, content: Picture, small: bool) -> Layout:
        tile = self.tile
        first, tiled = grids.tiled_sizes(content.size, tile if small else self.longest, tile)
        if not self.splits:
            tiled = tile, tile

        def view(box: tuple[int, int, int, int], scaled: Image.Image) -> Input:
            image = scaled.crop(box).resize((tile, tile), self.resampling)
            return self.siglip.input(image, self.colours, self.merge)

        def segment(box: tuple[int, int, int, int]) -> TowerRun:
            return TowerRun(self.context // self.merge**2, partial(view, box))

        pieces: list[str | TowerRun] = []
        text = ""
        if max(tiled) > tile:
            for row, top in enumerate(range(0, tiled[1], tile), 1):
                for column, left in enumerate(range(0, tiled[0], tile), 1):
                    pieces.append(f"{text}{_EDGE}<row_{row}_col_{column}>")
                    pieces.append(segment((left, top, left + tile, top + tile)))
                    text = ""
                text = "\n"
            text += "\n"
        pieces += [f"{text}{_EDGE}<global-img>", segment((0, 0, *tiled)), _EDGE]
        return Layout(pieces, Scaling([first, tiled], self.resampling))
