"""What every tower has: a network, and a way to lay its input out in a prompt."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np
from PIL import Image

from tokenmill.errors import ModelError
from tokenmill.graph import Ops, Rotary, Rows, Unfolding
from tokenmill.graph.bidirectional import Bidirectional
from tokenmill.graph.tensor import Tensor
from tokenmill.media import Markup
from tokenmill.media.grids import Colours, Size
from tokenmill.models.config import Config
from tokenmill.models.weights import Weights
from tokenmill.runtime.encoder import Input

Content = TypeVar("Content")

SMALL_EDGE = 512


class TowerRun(NamedTuple):
    """Consecutive rows of the prompt, which one run of the tower gives."""

    length: int
    input: Callable[[Any], Input]
    """From the samples of a sound, or from the image that the layout's `scaling` gives."""
    grid: tuple[int, int] | None = None
    """Their height and width, if the decoder's positions follow those."""


class Scaling(NamedTuple):
    """A picture is resized to each of `sizes` in turn, once for all of its segments."""

    sizes: Sequence[Size]
    resampling: Image.Resampling


class Layout(NamedTuple):
    pieces: Sequence[str | TowerRun]
    """The text between the segments may spell control tokens."""
    scaling: Scaling | None = None


class Tower(ABC, Generic[Content]):
    vocab_size, type_count = 0, 1
    vocab_matrices: Sequence[Tensor] = ()
    input_width: int
    output_width: int
    context: int
    markup: Markup
    tokens_per_second = 0.0
    """For audio."""
    has_grid = False
    """Whether its decoder's positions follow the height and width of a picture."""
    edges: tuple[str, ...] = ()
    """The control tokens that open and close a picture, if the chat template writes none."""
    filler: int | None = None
    """The token that stands in the prompt for each of its rows, if not the placeholder."""
    bidirectional: Bidirectional | None = None
    deepstack_layers = 0
    """It has a further output for so many of the decoder's first layers."""

    def __init__(self, weights: Weights) -> None:
        self.matrices: Sequence[Tensor] = weights.matrices
        self.exact_matrices: Sequence[Tensor] = weights.exact

    @abstractmethod
    def forward(self, ops: Ops) -> Rows | Sequence[Rows]: ...

    @abstractmethod
    def lay_out(self, content: Content, small: bool) -> Layout:
        """`small` asks to see a picture at no more than SMALL_EDGE squared."""


def average_pool(ops: Ops, x: Rows, count: int) -> Rows:
    """The mean of each `count` consecutive rows."""
    beside = ops.unfold(x, Unfolding(count, count))
    parts = [ops.columns(beside, i * x.width, (i + 1) * x.width) for i in range(count)]
    return ops.multiply(reduce(ops.add, parts), 1 / count)


def axial_rope(vision: Config, head: int, theta: float) -> Rotary:
    """RoPE over two axes: half of the pairs turn with the first, and half with the second."""
    if head % 4:
        raise ModelError(f"RoPE over two axes cannot turn a head of {head} elements")
    settings = Config(vision.section("rope_parameters"))
    settings.choice("rope_type", ("axial", "default"), "axial")
    half = settings.number("rope_theta", theta) ** -(np.arange(head // 4) / (head // 4))
    return Rotary(np.tile(half, 2).astype(np.float32), axes=(0,) * len(half) + (1,) * len(half))


def colours(settings: Config, mean: Sequence[float], deviation: Sequence[float]) -> Colours:
    """As an image processor's settings have them, with the family's defaults."""
    scale = settings.number("rescale_factor", 1 / 255) if settings.get("do_rescale", True) else 1
    if not settings.get("do_normalize", True):
        return Colours(scale, (0,), (1,))
    mean, deviation = settings.get("image_mean", mean), settings.get("image_std", deviation)
    for values in mean, deviation:
        match values:
            case [float() | int(), float() | int(), float() | int()]:
                continue
        raise ModelError(f"image_mean and image_std must be three numbers, not {values!r:.60}")
    if not min(deviation) > 0:
        raise ModelError("image_std must be above 0")
    return Colours(scale, tuple(mean), tuple(deviation))


def resampling(settings: Config, usual: Image.Resampling) -> Image.Resampling:
    if not settings.get("do_resize", True):
        raise ModelError("an image processor with do_resize set to false is not supported")
    return Image.Resampling(settings.size("resample", usual.value, least=0, most=5))
