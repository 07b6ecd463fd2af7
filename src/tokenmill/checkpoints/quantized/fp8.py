"""FP8 weights in E4M3, with a scale for each block, for each output, or for the whole matrix."""

import math
from collections.abc import Sequence

import numpy as np

from tokenmill.checkpoints.quantized.reader import Reader, Scales, whole
from tokenmill.graph.grouped import widen
from tokenmill.graph.tensor import FLOAT_FORMATS, Floats, Tensor

_EXPONENTS = ("F8_E8M0", "U8")  # scales that are powers of two


class Fp8(Reader):
    def check(self) -> None:
        self.choice(self.settings, "fmt", "e4m3")
        self.choice(self.settings, "quant_algo", "fp8", "fp8_per_channel_per_token")
        block = self.settings.get("weight_block_size")
        self._blocks = [block_of(block)] if block else []

    def join(self, name: str) -> Tensor | None:
        return fp8_matrix(self, name, self._blocks)


def block_of(size: Sequence[int]) -> tuple[int, int]:
    if len(size) != 2 or any(type(n) is not int or n < 1 for n in size):
        raise ValueError(f"a block of weights cannot have the size {size!r:.40}")
    return size[0], size[1]


def fp8_matrix(reader: Reader, name: str, blocks: Sequence[tuple[int, int]]) -> Tensor | None:
    """Joins the tensor with its scales, if it is FP8. `blocks` are the sizes in the config."""
    if not (codes := reader.find(name)) or codes.format != "F8_E4M3":
        return None
    reader.take(name, ("F8_E4M3",))
    # Despite its name, the "inverse" multiplies the weights too.
    suffix = "_scale_inv" if reader.find(f"{name}_scale_inv") else "_scale"
    stored = reader.take(name + suffix, FLOAT_FORMATS + _EXPONENTS)
    return reader.matrix(name, codes.shape, "fp8", 8, codes.read, scale_grid(codes, stored, blocks))


def scale_grid(codes: Tensor, scales: Tensor, blocks: Sequence[tuple[int, int]]) -> Scales:
    """Scales as float32. Their number tells whether each is for a block, a row or a matrix."""
    *experts, rows, columns = codes.shape
    for height, width in (*blocks, (1, columns), (rows, columns)):
        grid = math.prod(experts), -(-rows // height), -(-columns // width)
        if math.prod(scales.shape) == math.prod(grid) and grid[2] in (1, scales.shape[-1]):
            break
    else:
        raise ValueError(
            f"{scales.name} has the shape {scales.shape}, for weights of {codes.shape}"
        )

    def read(start: int, stop: int) -> Floats:
        expert, row = np.divmod(np.arange(start, stop), rows)
        own = whole(scales).reshape(grid)[expert, row // height]
        if scales.format in _EXPONENTS:
            return np.asarray(np.ldexp(np.float32(1), own.astype(np.int32) - 127))
        return widen(own.view(np.uint8), scales.format.lower())

    return Scales(read, "F32", width)
