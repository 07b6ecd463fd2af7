"""A weight as a checkpoint stores it. Nothing is read until a device asks for rows."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tokenmill.graph.grouped import GROUPED

Bytes = NDArray[np.uint8]
Floats = NDArray[np.float32]
Integers = NDArray[np.int64]
FLOAT_FORMATS = ("F32", "F16", "BF16")
_LOW_BIT = {
    "Q1_0": (128, 1, (-1, 1)),
    "Q2_0": (64, 2, (-1, 0, 1, 2)),
    "Q2_0_G128": (128, 2, (-1, 0, 1, 2)),
}
"""The types that the `gguf` package cannot dequantize: a block's weights, their bits and values."""


class Update(NamedTuple):
    """What one adapter adds to a linear layer's output: gain * b @ a @ x."""

    adapter: int
    a: "Tensor"
    """(rank, inputs), with its columns in the `order` of the layer's weight."""
    b: "Tensor"
    """(outputs, rank)"""
    gain: float


@dataclass(frozen=True, eq=False)
class Tensor:
    name: str
    format: str
    """GGUF's name for the element type, also for safetensors: F32, F16, BF16, Q4_0, Q6_K..."""
    shape: tuple[int, ...]
    """A matrix is (outputs, inputs), and experts add a first axis. A vector counts as one row."""
    read: Callable[[int, int], Bytes] = field(repr=False)
    """Rows [start, stop) as stored, shaped (rows, bytes per row)."""
    updates: tuple[Update, ...] = field(default=(), repr=False)
    """By rising adapter. They apply to its use as a linear layer, and not as a table."""
    fetch: Callable[[Integers], Callable[[], Bytes]] | None = field(default=None, repr=False)
    """If its file is mapped: starts to read scattered rows, and returns a call that gives them."""
    order: Integers | None = field(default=None, repr=False)
    """If its columns are stored out of order: for each stored column, the input that it takes."""

    @property
    def rows(self) -> int:
        return math.prod(self.shape[:-1])

    def floats(self, start: int = 0, stop: int | None = None) -> Floats:
        """Rows [start, stop) as float32, shaped (rows, columns). Column i is that of input i."""
        values = dequantize(self.read(start, self.rows if stop is None else stop), self.format)
        return values if self.order is None else values.take(np.argsort(self.order), axis=1)

    def request(self, rows: Integers) -> Callable[[], Floats]:
        """Ask for scattered rows. The call that is returned waits for them."""
        if not self.fetch:
            return lambda: np.vstack([self.floats(row, row + 1) for row in rows.tolist()])
        wait = self.fetch(rows)
        return lambda: dequantize(wait(), self.format)

    def as_stored(self) -> "Tensor":
        """Without its `order`, as a device holds it. The graph gathers the inputs to match."""
        return replace(self, order=None)

    def converted(self, format: str) -> "Tensor":
        """The same matrix in F32, F16, Q8_0 or Q4_0. Zeros pad its rows to whole blocks.

        It is for a device, so its columns are `as_stored`.
        """
        if self.order is not None:
            return self.as_stored().converted(format)
        if format == self.format:
            return self
        columns = self.shape[-1] + -self.shape[-1] % 32

        def read(start: int, stop: int) -> Bytes:
            import gguf

            rows = np.pad(self.floats(start, stop), [(0, 0), (0, columns - self.shape[-1])])
            return gguf.quantize(rows, gguf.GGMLQuantizationType[format]).view(np.uint8)

        return Tensor(self.name, format, (*self.shape[:-1], columns), read)


def dequantize(rows: Bytes, format: str) -> Floats:
    if format == "BF16":
        return (rows.view(np.uint16).astype(np.uint32) << 16).view(np.float32)
    if format in ("F32", "F16"):
        return rows.view(np.float32 if format == "F32" else np.float16).astype(np.float32)
    if format == "NVFP4_SCALED":
        return dequantize(rows[:, :-4], "NVFP4") * rows[:, -4:].copy().view(np.float32)
    if format in GROUPED:
        return GROUPED[format].dequantize(rows)
    if format in _LOW_BIT:
        return _dequantize_low_bit(rows, *_LOW_BIT[format])
    import gguf

    return gguf.dequantize(rows, gguf.GGMLQuantizationType[format]).astype(np.float32, copy=False)


def _dequantize_low_bit(rows: Bytes, block: int, bits: int, values: tuple[int, ...]) -> Floats:
    """A block is a half, which is its scale, and then its codes from the lowest bits up."""
    blocks = rows.reshape(len(rows), -1, 2 + block * bits // 8)
    codes = blocks[..., 2:, None] >> np.arange(0, 8, bits, dtype=np.uint8) & (1 << bits) - 1
    scales = blocks[..., :2].copy().view(np.float16)[..., None]
    weights: Floats = np.array(values, np.float32)[codes] * scales
    return weights.reshape(len(rows), -1)
