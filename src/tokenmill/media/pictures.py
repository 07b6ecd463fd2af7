"""Decodes an image file or array to upright RGB pixels, at the size that a vision tower takes."""

import hashlib
import io
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, TiffImagePlugin, UnidentifiedImageError

from tokenmill.errors import RequestError
from tokenmill.media.grids import Size
from tokenmill.media.parts import finite

MAX_PIXELS = 1 << 26
MAX_ASPECT = 200
PIXEL_BYTES = 4
"""The bytes that Pillow uses for one RGB pixel."""

# An allow-list: Pillow knows dozens of other formats, and for EPS it starts another program.
_FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF", "AVIF")
_DECODER_BYTES = {"WEBP": 12, "AVIF": 14, "HEIF": 14, "TIFF": 8, "BMP": 2}
"""The peak bytes for each pixel that a format's decoder needs, besides the image itself."""
_STRIP_PIXELS = 1 << 18
_STRIP_BYTES = 32 * _STRIP_PIXELS
_TAG, _TURN = ExifTags.Base, Image.Transpose
_UPRIGHT = {
    2: _TURN.FLIP_LEFT_RIGHT,
    3: _TURN.ROTATE_180,
    4: _TURN.FLIP_TOP_BOTTOM,
    5: _TURN.TRANSPOSE,
    6: _TURN.ROTATE_270,
    7: _TURN.TRANSVERSE,
    8: _TURN.ROTATE_90,
}
"""The transform that makes each EXIF orientation upright. From 5 on, width and height swap."""
_BACKWARDS = {3, 4, 7, 8}
"""The orientations whose top is stored last."""
_TRANSPOSED = {1: 5, 2: 8, 3: 7, 4: 6, 5: 1, 6: 4, 7: 3, 8: 2}
"""For each orientation, the one that gives the upright image with its rows and columns swapped."""


class Picture(NamedTuple):
    """An image that is decoded on demand.

    Its size comes from the header, so a prompt that is too long is refused without decoding.
    """

    key: bytes
    size: Size
    """Its size after the EXIF orientation is applied."""
    open: Callable[[], Image.Image]
    """Opens the image as it is stored, without the orientation applied."""
    orientation: int = 1
    decoding_bytes: int = 0

    def decode(self) -> Image.Image:
        return self.resized(self.size, Image.Resampling.NEAREST)

    def resized(self, size: Size, resampling: Image.Resampling) -> Image.Image:
        """The image at `size`: upright, in RGB, and over white where it is transparent.

        Pillow resizes along one axis and then the other. So the first pass can run on a strip at a
        time with the same result, and rotating or converting needs no copy of the whole image.
        """
        if self._height_goes_first(size):
            turned = self._replace(size=self.size[::-1], orientation=_TRANSPOSED[self.orientation])
            return turned._resized_in_strips(size[::-1], resampling).transpose(_TURN.TRANSPOSE)
        return self._resized_in_strips(size, resampling)

    def resizing_bytes(self, size: Size) -> int:
        """The most memory that `resized` takes."""
        narrowed, result = size[0] * self.size[1], math.prod(size)
        if self._height_goes_first(size):
            narrowed, result = self.size[0] * size[1], 2 * result
        return PIXEL_BYTES * narrowed + max(
            self.decoding_bytes + _STRIP_BYTES, PIXEL_BYTES * result
        )

    def _height_goes_first(self, size: Size) -> bool:
        """As Pillow 13 chooses. Each pass rounds to bytes, so the order shows in the result."""
        return self.size[1] - size[1] > max(2 * (self.size[0] - size[0]), 0)

    def _resized_in_strips(self, size: Size, resampling: Image.Resampling) -> Image.Image:
        width, height = self.size
        step = max(_STRIP_PIXELS // max(width, size[0]), 1)
        with _decoding():
            stored = self.open()
            stored.load()
            if stored.size != (self.size[::-1] if self.orientation >= 5 else self.size):
                raise ValueError("its size is not the one in its header")
            levels = _levels(stored)
            narrowed = Image.new("RGB", (size[0], height))
            for top in range(0, height, step):
                strip = _strip(stored, self.orientation, top, min(top + step, height))
                strip = _flattened(strip, levels).resize((size[0], strip.height), resampling)
                narrowed.paste(strip, (0, top))
        del stored
        return narrowed if size[1] == height else narrowed.resize(size, resampling)


def from_file(data: bytes) -> Picture:
    def open() -> Image.Image:
        formats = (*_FORMATS, _heif()) if data[4:8] == b"ftyp" else _FORMATS
        return Image.open(io.BytesIO(data), formats=formats)

    with _decoding():
        header = open()
        _check_size(*header.size)
        orientation, needed = _orientation(header), _decoding_bytes(header)
        size = (header.height, header.width) if orientation >= 5 else header.size
        if isinstance(header, TiffImagePlugin.TiffImageFile):
            _check_tiff(header)
    return Picture(hashlib.sha256(data).digest(), size, open, orientation, needed)


def from_image(image: Image.Image) -> Picture:
    _check_size(*image.size)
    with _decoding():
        image.load()
        orientation = _orientation(image)
    size = (image.height, image.width) if orientation >= 5 else image.size
    # a copy, since the caller may change theirs
    own = Picture(b"", size, lambda: image, orientation).decode()
    key = hashlib.sha256(repr(own.size).encode() + own.tobytes()).digest()
    return Picture(key, own.size, lambda: own)


def from_pixels(pixels: NDArray[Any]) -> Picture:
    """From an array of (height, width) or (height, width, 3 or 4): 0 to 255, or floats 0 to 1."""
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


@cache
def _heif() -> str:
    """Adds HEIC to Pillow, and gives the format's name."""
    import pillow_heif

    Image.init()  # so that Pillow's own AVIF plugin is in place first
    pillow_heif.register_heif_opener()
    return "HEIF"


def _check_size(width: int, height: int) -> None:
    if not 0 < width * height <= MAX_PIXELS:
        raise RequestError(f"an image may have 1 to {MAX_PIXELS} pixels, not {width} by {height}")
    if max(width, height) > MAX_ASPECT * min(width, height):
        raise RequestError(
            f"an image may be {MAX_ASPECT} times as long as it is wide, not {width} by {height}"
        )


def _check_tiff(header: TiffImagePlugin.TiffImageFile) -> None:
    tile = header.tag_v2.get(_TAG.TileWidth, 0) * header.tag_v2.get(_TAG.TileLength, 0)
    if tile > max(math.prod(edge + 15 for edge in header.size), 1 << 20):
        raise ValueError("its tiles are far larger than itself")
    if header.is_animated:
        header.seek(1)
        if not header.tag_v2.get(_TAG.NewSubfileType, 0) & 1:  # which marks a thumbnail
            raise RequestError("this TIFF has several pages: send each as an image of its own")


def _decoding_bytes(header: Image.Image) -> int:
    each = 1 if header.mode in ("1", "L", "P") else PIXEL_BYTES
    each += _DECODER_BYTES.get(header.format or "", 0)
    if header.info.get("progressive"):  # Such a JPEG's coefficients are all held, in 16 bits.
        each += 2 * len(header.getbands())
    return each * header.width * header.height


def _orientation(image: Image.Image) -> int:
    if image.format in ("TIFF", "HEIF"):  # Their plugins turn them, and report the upright size.
        return 1
    try:
        # A PNG's own method decodes the pixels, to look for EXIF data behind them.
        found = Image.Image.getexif(image).get(_TAG.Orientation)
    except Exception:  # ignore damaged EXIF data, as image viewers do
        return 1
    return found if isinstance(found, int) and found in _UPRIGHT else 1


def _strip(stored: Image.Image, orientation: int, top: int, bottom: int) -> Image.Image:
    """Rows `top` to `bottom` of the upright image."""
    width, height = stored.size
    if orientation in _BACKWARDS:
        rows = width if orientation >= 5 else height
        top, bottom = rows - bottom, rows - top
    strip = stored.crop((top, 0, bottom, height) if orientation >= 5 else (0, top, width, bottom))
    return strip.transpose(_UPRIGHT[orientation]) if orientation in _UPRIGHT else strip


def _levels(image: Image.Image) -> tuple[float, float] | None:
    """The values of black and white in a grey image of over 8 bits, which Pillow would clip."""
    if image.mode.startswith("I;16"):
        tags = image.tag_v2 if isinstance(image, TiffImagePlugin.TiffImageFile) else {}
        top = float(1 << tags.get(_TAG.BitsPerSample, [16])[0])
        return (top - 1, -1) if tags.get(_TAG.PhotometricInterpretation) == 0 else (0, top)
    if image.mode not in ("I", "F"):
        return None
    # Modes I and F have no fixed range. Use a common one that fits, or else the image's own.
    low, high = np.array(image.getextrema(), float)
    if not np.isfinite([low, high]).all():
        raise ValueError("it has pixels that are no numbers")
    usual = [1, 256] if image.mode == "F" else [256, 1 << 16]
    return next(
        ((0, top) for top in usual if low >= 0 and high <= top), (low, high + (low == high))
    )


def _flattened(image: Image.Image, levels: tuple[float, float] | None) -> Image.Image:
    """Convert to 8-bit RGB, over white where it is transparent. `levels` are from `_levels`."""
    if levels:
        (black, white), values = levels, np.asarray(image)
        grey = np.nan_to_num((values - np.float64(black)) * (256 / (white - black))).clip(0, 255)
        if (clear := image.info.get("transparency")) is not None:
            grey[values == clear] = 255
        image = Image.fromarray(grey.astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")


@contextmanager
def _decoding() -> Iterator[None]:
    try:
        yield
    except RequestError:
        raise
    except UnidentifiedImageError:
        raise RequestError(
            "this is not a PNG, JPEG, WebP, GIF, BMP, TIFF, AVIF or HEIC image, or it is damaged"
        ) from None
    except (Image.DecompressionBombError, Image.DecompressionBombWarning):
        raise RequestError(f"an image may have 1 to {MAX_PIXELS} pixels") from None
    except Exception as error:  # Pillow's decoders raise errors of many kinds
        raise RequestError(f"the image is damaged: {error}") from None
