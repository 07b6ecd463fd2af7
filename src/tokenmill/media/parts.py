"""The media of a prompt, as the caller gave them. Nothing here is decoded or fetched yet."""

import os
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import ArrayLike, NDArray

from tokenmill.errors import RequestError

if TYPE_CHECKING:
    from PIL.Image import Image

MARKER = "<__media__>"
"""In a text prompt, the placeholder for the next item of `media`."""
MAX_PARTS = 512

Kind = Literal["image", "audio"]


@dataclass(frozen=True, eq=False, init=False)
class Embedded:
    """Precomputed embeddings, a row for each token, which replace the model's token embeddings."""

    rows: NDArray[np.float32]
    grid: tuple[int, int] | None
    """Their height and width as an image, for a model with multi-axis positions (M-RoPE)."""

    def __init__(self, rows: ArrayLike, grid: tuple[int, int] | None = None) -> None:
        values = finite(rows, "embeddings")
        if values.ndim != 2 or not values.size:
            raise RequestError(f"embeddings have the shape (tokens, width), not {values.shape}")
        if grid is not None and not _tiles(grid, len(values)):
            raise RequestError(f"a grid of {grid!r:.40} does not hold {len(values)} rows")
        values.flags.writeable = False  # the prefix cache identifies them by their hash
        object.__setattr__(self, "rows", values)
        object.__setattr__(self, "grid", grid and tuple(grid))


Medium: TypeAlias = (
    "bytes | str | os.PathLike[str] | Image | NDArray[Any] | tuple[ArrayLike, int] | Embedded"
)
"""A file's bytes, a path, pixels, samples with their rate, or embeddings.

A string is a URL or base64 and never a path, so nothing that came as JSON can name a file.
"""


class Part(NamedTuple):
    source: object
    where: str
    """Its place in the request, for error messages."""
    kind: Kind | None = None
    """None in a raw prompt: the kind is then the model's, and no markup goes around it."""
    small: bool = False
    """OpenAI's `detail: low`: the image is scaled to at most 512 by 512 pixels."""


class Markup(NamedTuple):
    """The text that stands for an image or a sound in a model's prompts."""

    kind: Kind
    placeholder: str
    """The control token that the chat template writes for one image or sound."""
    before: str = ""
    after: str = ""
    """The text that the chat template writes before and after the placeholder."""
    gap: str = ""
    """White space that the model's processor adds on both sides. It is tokenized together with the
    text beside it."""


def finite(values: object, what: str) -> NDArray[np.float32]:
    """A copy as float32. Raise unless all values are finite numbers."""
    try:
        with np.errstate(over="ignore"):
            floats = np.asarray(values).astype(np.float32, order="C", casting="same_kind")
    except (TypeError, ValueError, RuntimeError):
        raise RequestError(f"{what} must be an array of numbers") from None
    if not np.isfinite(floats).all():
        raise RequestError(f"{what} must be finite numbers")
    return floats


def _tiles(grid: object, count: int) -> bool:
    match grid:
        case [int(height), int(width)]:
            return height > 0 and height * width == count
    return False
