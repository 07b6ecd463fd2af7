"""A weight as a checkpoint stores it. Nothing is read until a back end asks for rows."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

Bytes = NDArray[np.uint8]
Floats = NDArray[np.float32]


@dataclass(frozen=True, eq=False)
class Tensor:
    name: str
    format: str
    """GGUF's name for the element type, also for safetensors: F32, F16, BF16, Q4_0, Q6_K..."""
    shape: tuple[int, ...]
    """A matrix is (outputs, inputs). A vector counts as one row."""
    read: Callable[[int, int], Bytes]
    """Rows [start, stop) as stored, shaped (rows, bytes per row)."""

    @property
    def rows(self) -> int:
        return int(np.prod(self.shape[:-1]))

    def floats(self, start: int = 0, stop: int | None = None) -> Floats:
        """Rows [start, stop) as float32, shaped (rows, columns)."""
        return dequantize(self.read(start, self.rows if stop is None else stop), self.format)


def dequantize(rows: Bytes, format: str) -> Floats:
    if format == "BF16":
        return (rows.view(np.uint16).astype(np.uint32) << 16).view(np.float32)
    if format in ("F32", "F16"):
        return rows.view(np.float32 if format == "F32" else np.float16).astype(np.float32)
    import gguf

    return gguf.dequantize(rows, gguf.GGMLQuantizationType[format]).astype(np.float32, copy=False)
