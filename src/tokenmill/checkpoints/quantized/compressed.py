"""compressed-tensors, which llm-compressor writes: FP8, 8-bit integers, or packed integers."""

import numpy as np

from tokenmill.checkpoints.quantized.fp8 import block_of, fp8_matrix
from tokenmill.checkpoints.quantized.reader import Reader, Rows, Scales, column_order, items, whole
from tokenmill.graph.grouped import BITS, unpack_bits
from tokenmill.graph.tensor import FLOAT_FORMATS, Bytes, Integers, Tensor

_FORMATS = ("float-quantized", "int-quantized", "naive-quantized", "pack-quantized")
_BY_GROUP = ("group", "dynamic", True)
"""The spellings of the `actorder` that scatters a group's inputs over the row."""


class CompressedTensors(Reader):
    """Its integers are signed. Adding half their range to the codes and to the zero points makes
    both unsigned, and packed ones are stored that way."""

    def check(self) -> None:
        settings = self.settings
        self.choice(settings, "format", *_FORMATS, "mixed-precision")
        self.choice(settings, "quantization_status", "compressed", "frozen")
        self.choice(settings.get("sparsity_config") or {}, "format", "dense")
        if settings.get("transform_config"):
            raise self.unsupported("and rotations (transform_config)")
        self._blocks: list[tuple[int, int]] = []
        self._bits: set[int] = set()
        for scheme in (settings.get("config_groups") or {}).values():
            self.choice(scheme, "format", *_FORMATS)
            if not (weights := scheme.get("weights")):
                continue
            if self.choice(weights, "actorder", False, "weight", "static", *_BY_GROUP) in _BY_GROUP:
                self.refuse_experts("actorder: group")
            if self.choice(weights, "type", "int", "float") == "float":
                self.choice(weights, "num_bits", 8)
                self.choice(weights, "symmetric", True)
            else:
                self._bits.add(self.choice(weights, "num_bits", *BITS[::-1]))
            strategy = self.choice(weights, "strategy", "tensor", "channel", "group", "block")
            if strategy == "block":
                self._blocks.append(block_of(weights["block_structure"]))
            elif strategy == "group":
                self._blocks.append(block_of([1, weights["group_size"]]))

    def join(self, name: str) -> Tensor | None:
        if name.endswith("weight_packed"):
            return self._packed(name.removesuffix("_packed"))
        if name.endswith("weight") and (codes := self.find(name)) and codes.format == "I8":
            return self._bytes(name, self.take(name, ("I8",)))
        return fp8_matrix(self, name, self._blocks)

    def _packed(self, name: str) -> Tensor:
        codes = self.take(f"{name}_packed", ("I32",))
        shape = self.take(f"{name}_shape", ("I64", "I32"), 2)
        rows, words = codes.shape
        if len(self._bits) == 1:
            [bits] = self._bits
        else:  # This takes a read for each layer, of which a mixture has thousands.
            bits = words * 32 // int(whole(shape)[0, 1])
        if bits not in self._bits or words % bits:
            raise self.unsupported(f"and rows of {words} words in {name}")
        columns = words // bits * 32
        scales = self._scales(name, rows, columns)
        zeros = _symmetric(scales, bits)
        if self.find(f"{name}_zero_point"):  # A word holds those of consecutive rows.
            size = -(-rows * bits // 32), -(-columns // scales.group)
            zeros = _packed_zeros(self.take(f"{name}_zero_point", ("I32",), *size), bits)
        order = self._order(name, columns, scales)
        return self.matrix(name, (rows, columns), "zero", bits, codes.read, scales, zeros, order)

    def _bytes(self, name: str, codes: Tensor) -> Tensor:
        rows, columns = codes.shape
        scales = self._scales(name, rows, columns)
        zeros = _symmetric(scales, 8)
        if self.find(f"{name}_zero_point"):
            size = rows, -(-columns // scales.group)
            zeros = _unsigned(self.take(f"{name}_zero_point", ("I8",), *size))
        order = self._order(name, columns, scales)
        return self.matrix(name, codes.shape, "zero", 8, _unsigned(codes), scales, zeros, order)

    def _order(self, name: str, columns: int, scales: Scales) -> Integers | None:
        if not self.find(f"{name}_g_idx"):
            return None
        return column_order(self.take(f"{name}_g_idx", ("I32",), columns), scales.group)

    def _scales(self, name: str, rows: int, columns: int) -> Scales:
        stored = self.take(f"{name}_scale", FLOAT_FORMATS)
        if stored.shape in ((1,), (1, 1)):
            return Scales(lambda a, b: whole(stored).repeat(b - a, 0), stored.format, columns)
        for height, group in (1, columns), *self._blocks:
            if height == 1 and stored.shape == (rows, -(-columns // group)):
                return Scales(items(stored), stored.format, group)
        raise self.unsupported(f"and scales of the shape {stored.shape} for {name}")


def _symmetric(scales: Scales, bits: int) -> Rows:
    return lambda start, stop: np.full(scales.read(start, stop).shape, 1 << bits - 1, np.uint8)


def _packed_zeros(tensor: Tensor, bits: int) -> Rows:
    def read(start: int, stop: int) -> Bytes:
        words = np.pad(whole(tensor), [(0, -tensor.rows % bits), (0, 0)])
        return unpack_bits(words.T.copy().view(np.uint8), bits)[:, start:stop].T

    return read


def _unsigned(tensor: Tensor) -> Rows:
    return lambda start, stop: tensor.read(start, stop) ^ np.uint8(128)
