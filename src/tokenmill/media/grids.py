"""Image preprocessing for vision towers: target sizes, and splitting an image into patches."""

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

Size = tuple[int, int]
"""Width and height."""

_MAX_EDGE = 4096


class Colours(NamedTuple):
    """Pixel normalization: (byte * scale - mean) / deviation, for each channel."""

    scale: float
    mean: tuple[float, ...]
    deviation: tuple[float, ...]


def tiled_sizes(size: Size, longest: int, tile: int) -> tuple[Size, Size]:
    """The sizes of SmolVLM's two resizes: to the `longest` edge, and then up to whole tiles."""

    def fit(size: Size, long: int) -> tuple[int, bool]:
        """The short edge, rounded as the model's processor does, and whether the image is tall."""
        aspect, tall = size[0] / size[1], size[1] > size[0]
        return int(long * aspect if tall else long / aspect), tall

    def arranged(long: int, short: int, tall: bool) -> Size:
        return (max(short, 1), long) if tall else (long, max(short, 1))

    short, tall = fit(size, longest)
    first = arranged(longest, short + short % 2, tall)
    if max(first) > _MAX_EDGE:
        first = arranged(_MAX_EDGE, *fit(first, _MAX_EDGE))
    long = math.ceil(max(first) / tile) * tile
    short, tall = fit(first, long)
    return first, arranged(long, math.ceil(max(short, 1) / tile) * tile, tall)


def size_within(size: Size, unit: int, least: int, most: int) -> Size:
    """Qwen's smart_resize: edges in whole units, a similar aspect, `least` to `most` pixels."""
    area = size[0] * size[1]
    width, height = (round(edge / unit) for edge in size)
    if width * height * unit**2 > most:
        shrink = math.sqrt(area / most)
        width, height = (max(math.floor(edge / shrink / unit), 1) for edge in size)
    elif width * height * unit**2 < least:
        grow = math.sqrt(least / area)
        width, height = (math.ceil(edge * grow / unit) for edge in size)
    return width * unit, height * unit


def size_filling(size: Size, unit: int, count: int) -> Size:
    """Gemma 4's resize: edges in whole units, a similar aspect, and nearly `count` squares."""
    factor = math.sqrt(count * unit**2 / (size[0] * size[1]))
    width, height = (math.floor(factor * edge / unit) for edge in size)
    if not (width and height):  # too slim, so it becomes a single row or column
        length = min(max(size) // min(size), count)
        width, height = (length, 1) if width else (1, length)
    return width * unit, height * unit


def patches(pixels: NDArray[np.uint8], patch: int, colours: Colours) -> NDArray[np.float32]:
    """From (height, width, 3) to (rows, columns, 3 * patch * patch), channel by channel."""
    height, width = pixels.shape[0] // patch, pixels.shape[1] // patch
    cut = pixels.reshape(height, patch, width, patch, 3).transpose(0, 2, 4, 1, 3)
    values = cut.astype(np.float32, order="C").reshape(height, width, 3, -1)
    values *= np.float32(colours.scale)
    values -= np.array(colours.mean, np.float32)[:, None]
    values /= np.array(colours.deviation, np.float32)[:, None]
    return values.reshape(height, width, -1)


def in_blocks(grid: NDArray[Any], side: int) -> NDArray[Any]:
    """Flatten (rows, columns, depth), so that each `side` by `side` square is contiguous."""
    height, width, depth = grid.shape
    blocks = grid.reshape(height // side, side, width // side, side, depth)
    return blocks.transpose(0, 2, 1, 3, 4).reshape(-1, depth)
