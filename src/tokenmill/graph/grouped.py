"""The formats of quantized safetensors: FP8, and the integers of AWQ, GPTQ and MLX.

Their files keep codes, scales and offsets in separate tensors. Here each group of a row is one
block, as in GGUF: its scale, its offset if it has one, and then its codes from the lowest bits up.
"""

from itertools import product
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

BITS = (2, 3, 4, 5, 6, 8)
GROUPS = (32, 64, 128)
Encoding = Literal["zero", "bias", "fp8"]
ScaleType = Literal["f16", "bf16", "f32"]
_SCALE_TYPES: tuple[ScaleType, ...] = ("f16", "bf16", "f32")


class Grouped(NamedTuple):
    kind: Encoding
    """A weight is scale * (code - zero), or scale * code + bias, or scale times an E4M3 float.

    A zero point is a byte, and a bias has the scale's type.
    """
    bits: int
    group: int
    scale_type: ScaleType

    @property
    def name(self) -> str:
        codes = "F8" if self.kind == "fp8" else f"U{self.bits}_{self.kind}"
        return f"{codes}_G{self.group}_{self.scale_type}".upper()

    @property
    def field_bytes(self) -> tuple[int, int, int]:
        """Of the scale, the offset and the codes."""
        scale = 4 if self.scale_type == "f32" else 2
        return scale, {"zero": 1, "bias": scale, "fp8": 0}[self.kind], self.group * self.bits // 8

    def split(self, blocks: NDArray[np.uint8]) -> list[NDArray[np.uint8]]:
        """The bytes of each block's scale and offset, and its codes as a byte each."""
        scale, offset, codes = np.hsplit(blocks, np.cumsum(self.field_bytes[:2]))
        return [scale, offset, unpack_bits(codes, self.bits)]

    def factors(
        self, scale: NDArray[np.uint8], offset: NDArray[np.uint8] | None
    ) -> list[NDArray[Any]]:
        """As floats: what multiplies each block's codes, and for integers what is added then."""
        scales = widen(scale, self.scale_type)
        if self.kind == "fp8" or offset is None:
            return [scales]
        return [scales, widen(offset, self.scale_type) if self.kind == "bias" else -scales * offset]

    def dequantize(self, rows: NDArray[np.uint8]) -> NDArray[np.float32]:
        scale, offset, codes = self.split(rows.reshape(-1, sum(self.field_bytes)))
        scales, *added = self.factors(scale, offset)
        weights = scales * codes + added[0] if added else scales * e4m3_values()[codes]
        return np.reshape(weights, (len(rows), -1))


def widen(stored: NDArray[np.uint8], type: str) -> NDArray[np.float32]:
    stored = np.ascontiguousarray(stored)
    if type == "bf16":
        return (stored.view(np.uint16).astype(np.uint32) << 16).view(np.float32)
    return stored.view(np.float32 if type == "f32" else np.float16).astype(np.float32)


def e4m3_values() -> NDArray[np.float32]:
    """By code. Each moves into a half, whose exponent's bias is 8 more. NaN's codes give ±480."""
    codes = np.arange(256, dtype=np.uint16)
    return ((codes & 127) << 7 | (codes & 128) << 8).view(np.float16).astype(np.float32) * 256


def unpack_bits(packed: NDArray[np.uint8], bits: int) -> NDArray[np.uint8]:
    """Each row is a string of fields from the lowest bits up, in runs of eight. Gives bytes."""
    if bits == 8:
        return packed
    runs = packed.reshape(len(packed), -1, bits)
    fields = np.empty((*runs.shape[:2], 8), np.uint8)
    for index in range(8):
        byte, shift = divmod(index * bits, 8)
        field = runs[..., byte] >> shift
        if shift + bits > 8:
            field |= runs[..., byte + 1] << 8 - shift
        fields[..., index] = field & (1 << bits) - 1
    return fields.reshape(len(packed), -1)


def pack_bits(fields: NDArray[np.uint8], bits: int) -> NDArray[np.uint8]:
    """The inverse of `unpack_bits`."""
    if bits == 8:
        return fields
    runs = fields.reshape(len(fields), -1, 8)
    packed = np.zeros((*runs.shape[:2], bits), np.uint8)
    for index in range(8):
        byte, shift = divmod(index * bits, 8)
        packed[..., byte] |= runs[..., index] << shift
        if shift + bits > 8:
            packed[..., byte + 1] |= runs[..., index] >> 8 - shift
    return packed.reshape(len(fields), -1)


GROUPED = {
    format.name: format
    for format in (
        *(Grouped("fp8", 8, group, "f32") for group in GROUPS),
        *(Grouped("zero", *rest) for rest in product(BITS, GROUPS, _SCALE_TYPES)),
        *(Grouped("bias", *rest) for rest in product(BITS, GROUPS, _SCALE_TYPES)),
    )
}
