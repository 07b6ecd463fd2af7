"""From an image file or an array to upright RGB pixels."""

import hashlib
import io
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, UnidentifiedImageError

from tokenmill.errors import RequestError
from tokenmill.media.parts import finite

MAX_PIXELS = 1 << 26
MAX_ASPECT = 200
# Pillow knows dozens more, and for one of them it starts another program.
_FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP")
_TURN = Image.Transpose
_UPRIGHT = {
    2: _TURN.FLIP_LEFT_RIGHT,
    3: _TURN.ROTATE_180,
    4: _TURN.FLIP_TOP_BOTTOM,
    5: _TURN.TRANSPOSE,
    6: _TURN.ROTATE_270,
    7: _TURN.TRANSVERSE,
    8: _TURN.ROTATE_90,
}
"""By EXIF orientation. From 5 on, width and height trade places."""


class Picture(NamedTuple):
    """Its size is known before it is decoded, so a prompt that is too long costs no decoding."""

    key: bytes
    size: tuple[int, int]
    """Width and height."""
    decode: Callable[[], Image.Image]


def from_file(data: bytes) -> Picture:
    def open() -> Image.Image:
        return Image.open(io.BytesIO(data), formats=_FORMATS)

    def decode() -> Image.Image:
        with _decoding():
            return _flattened(open(), orientation)

    with _decoding():
        header = open()
        _check_size(*header.size)
        orientation = _orientation(header)
    size = (header.height, header.width) if orientation >= 5 else header.size
    return Picture(hashlib.sha256(data).digest(), size, decode)


def from_image(image: Image.Image) -> Picture:
    _check_size(*image.size)
    with _decoding():
        image.load()
        flat = _flattened(image, _orientation(image))
    own = flat.copy() if flat is image else flat  # the caller may go on drawing
    key = hashlib.sha256(repr(own.size).encode() + own.tobytes()).digest()
    return Picture(key, own.size, lambda: own)


def from_pixels(pixels: NDArray[Any]) -> Picture:
    """Shaped (height, width), or with 3 or 4 channels last. From 0 to 255, or floats to 1."""
    if pixels.ndim < 2 or pixels.shape[2:] not in ((), (3,), (4,)):
        raise RequestError(
            f"pixels have the shape (height, width) or (height, width, 3 or 4), not {pixels.shape}"
        )
    _check_size(pixels.shape[1], pixels.shape[0])
    if pixels.dtype != np.uint8:
        values = finite(pixels, "pixels") * (1 if pixels.dtype.kind in "iu" else 255)
        if values.min() < 0 or values.max() > 255:
            raise RequestError("pixels are integers from 0 to 255, or floats from 0 to 1")
        pixels = values.round().astype(np.uint8)
    return from_image(Image.fromarray(pixels))


def _check_size(width: int, height: int) -> None:
    if not 0 < width * height <= MAX_PIXELS:
        raise RequestError(f"an image may have 1 to {MAX_PIXELS} pixels, not {width} by {height}")
    if max(width, height) > MAX_ASPECT * min(width, height):
        raise RequestError(
            f"an image may be {MAX_ASPECT} times as long as it is wide, not {width} by {height}"
        )


def _orientation(image: Image.Image) -> int:
    try:
        # A PNG's own method decodes the pixels, to look for EXIF data behind them.
        found = Image.Image.getexif(image).get(ExifTags.Base.Orientation)
    except Exception:  # a viewer shows a picture whose EXIF data is damaged
        return 1
    return found if isinstance(found, int) and found in _UPRIGHT else 1


def _flattened(image: Image.Image, orientation: int) -> Image.Image:
    """Upright, in RGB, and over white where it is transparent."""
    image.load()
    if image.mode.startswith("I;16"):  # which Pillow would clip to white
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    if image.mode != "RGB":
        image = image.convert("RGB")
    return image.transpose(_UPRIGHT[orientation]) if orientation in _UPRIGHT else image


@contextmanager
def _decoding() -> Iterator[None]:
    try:
        yield
    except RequestError:
        raise
    except UnidentifiedImageError:
        raise RequestError("this is not a PNG, JPEG, WebP, GIF or BMP image") from None
    except (Image.DecompressionBombError, Image.DecompressionBombWarning):
        raise RequestError(f"an image may have 1 to {MAX_PIXELS} pixels") from None
    except Exception as error:  # Pillow's decoders raise errors of many kinds
        raise RequestError(f"the image is damaged: {error}") from None
