"""A request's decoded images and audio, which count against the memory budget while it lives.

The request's spans refer to these objects, and they refer to the `Reader` that has the reservation.
So the memory is released when the request is collected.
"""

import math
from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

from tokenmill.budget import return_freed_memory
from tokenmill.errors import OverloadedError
from tokenmill.media.sounds import Samples

if TYPE_CHECKING:
    from PIL.Image import Image

    from tokenmill.media.pictures import Picture
    from tokenmill.media.reading import Reader
    from tokenmill.models.towers import Scaling

_LARGE_BYTES = 32 << 20


class DecodedAudio(NamedTuple):
    samples: Samples
    reader: "Reader"

    def get(self) -> Samples:
        return self.samples


class LazyImage:
    """An image that is decoded on first use. Only its resized copy is kept."""

    def __init__(
        self, picture: "Picture", scaling: "Scaling", reader: "Reader", forget: Callable[[], None]
    ) -> None:
        """`forget` makes the next request decode this image up front, where it can wait."""
        self._picture, self._scaling, self._reader, self._forget = picture, scaling, reader, forget
        self._image: Image | None = None

    def get(self) -> "Image":
        """The image, for its tower. It raises instead of waiting for memory."""
        try:
            return self.decode(wait=False)
        except OverloadedError:
            self._forget()
            raise

    def decode(self, *, wait: bool = True) -> "Image":
        from tokenmill.media.pictures import PIXEL_BYTES

        if self._image is None:
            sizes, resampling = self._scaling
            # Each further resize holds its input, its result and an intermediate copy.
            later = 3 * PIXEL_BYTES * max(map(math.prod, sizes)) if len(sizes) > 1 else 0
            self._reader.hold(
                needed := max(self._picture.resizing_bytes(sizes[0]), later), wait=wait
            )
            try:
                image = self._picture.resized(sizes[0], resampling)
                for size in sizes[1:]:
                    image = image.resize(size, resampling)
                self._image = image
                needed -= PIXEL_BYTES * math.prod(image.size)
            finally:
                if needed > _LARGE_BYTES:
                    return_freed_memory()
                self._reader.hold(-needed)
        return self._image
