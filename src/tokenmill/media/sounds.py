"""From an audio file or an array to one channel at the rate that Whisper's encoder takes."""

import hashlib
import io
import re
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from numbers import Integral
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tokenmill.errors import RequestError
from tokenmill.media.parts import finite

Samples = NDArray[np.float32]

RATE = 16000
MAX_SECONDS = 4 * 3600
MAX_VALUES = MAX_SECONDS * 48000 * 2
"""Of all channels together, which is what the time to decode grows with."""
MIN_RATE, MAX_RATE = 1000, 768000
_BLOCK = 1 << 18
_LOUDEST = 1 << 31
"""Some programs write integers' values as floats. Far beyond that, a spectrum overflows."""
_MAGIC = re.compile(rb"(RIFF|RIFX|RF64)....WAVE|fLaC|OggS|ID3|\xff[\xe2\xe3\xf2\xf3\xfa\xfb]", re.S)


class TooLong(RequestError):
    def __init__(self, seconds: float, most: float) -> None:
        super().__init__(f"the audio may last {most:g} seconds, not {seconds:.0f}")
        self.seconds = seconds


class Sound(NamedTuple):
    key: bytes
    read: Callable[[float], Samples]

    def decode(self, most_seconds: float = MAX_SECONDS) -> Samples:
        return self.read(min(most_seconds, MAX_SECONDS))


def is_audio(data: bytes) -> bool:
    return bool(_MAGIC.match(data))


def from_file(data: bytes) -> Sound:
    if not is_audio(data):
        raise RequestError("this is not WAV, MP3, FLAC or Ogg audio")
    return Sound(hashlib.sha256(data).digest(), partial(_decode, data))


def from_samples(samples: object, rate: object) -> Sound:
    """Shaped (frames,) or (frames, channels). Floats from -1 to 1, or 16-bit integers."""
    values = finite(samples, "samples")
    if (given := np.asarray(samples).dtype) == np.int16:
        values /= 1 << 15
    elif given.kind != "f":
        raise RequestError(f"samples are floats or 16-bit integers, not {given}")
    frames = values[:, None] if values.ndim == 1 else values
    if frames.ndim != 2 or not 1 <= frames.shape[1] <= 8:
        raise RequestError(f"samples have the shape (frames, 1 to 8 channels), not {values.shape}")
    if not isinstance(rate, Integral):
        raise RequestError(f"a sample rate is an integer, not {rate!r:.40}")
    hashed = hashlib.sha256(repr((int(rate), frames.shape)).encode())
    hashed.update(values.data)

    def decode(most: float) -> Samples:
        _check(len(frames), frames.shape[1], int(rate), most)
        blocks = (frames[at : at + _BLOCK] for at in range(0, len(frames), _BLOCK))
        return _joined(blocks, int(rate))

    return Sound(hashed.digest(), decode)


def _decode(data: bytes, most: float) -> Samples:
    import soundfile

    class Stream(soundfile.SoundFile):  # type: ignore[misc]
        def seekable(self) -> bool:
            """Or it seeks after each read, which upsets MP3, and FLAC of an unknown length."""
            return False

    def blocks() -> Iterator[Samples]:
        count, size = 0, _BLOCK // file.channels
        while len(block := file.read(size, "float32", always_2d=True)):
            _check(count := count + len(block), file.channels, file.samplerate, most)
            yield block

    try:
        with Stream(io.BytesIO(data)) as file:
            # A file that was written as a stream may not know its length.
            declared = file.frames if file.frames < 1 << 62 else 0
            _check(declared, file.channels, file.samplerate, most)
            return _joined(blocks(), file.samplerate)
    except soundfile.LibsndfileError as error:
        raise RequestError(f"the audio is damaged: {error.error_string}") from None


def _check(frames: int, channels: int, rate: int, most: float) -> None:
    if not MIN_RATE <= rate <= MAX_RATE:
        raise RequestError(f"a sample rate must be from {MIN_RATE} to {MAX_RATE}, not {rate}")
    if frames > most * rate:
        raise TooLong(frames / rate, most)
    if frames * channels > MAX_VALUES:
        raise RequestError(f"the audio may have {MAX_VALUES} samples in all of its channels")


def _joined(blocks: Iterable[Samples], rate: int) -> Samples:
    import soxr

    resampler = soxr.ResampleStream(rate, RATE, 1)
    joined = bytearray()
    for block in blocks:
        if not np.abs(block).max() <= _LOUDEST:
            raise RequestError("the audio is damaged: it has samples that are huge or no numbers")
        mono = sum(block.T[1:], block[:, 0]) / np.float32(block.shape[1])
        joined += (mono if rate == RATE else resampler.resample_chunk(mono)).data
    if rate != RATE:
        joined += resampler.resample_chunk(np.zeros(0, np.float32), last=True).data
    if not joined:
        raise RequestError("the audio is empty")
    return np.frombuffer(joined, np.float32)
