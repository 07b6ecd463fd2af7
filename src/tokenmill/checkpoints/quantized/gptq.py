"""GPTQ and AWQ: integers with a scale and a zero point for each group, stored input by input."""

import numpy as np

from tokenmill.checkpoints.quantized.reader import Reader, Rows, Scales, whole
from tokenmill.graph.grouped import unpack_bits
from tokenmill.graph.tensor import FLOAT_FORMATS, Bytes, Tensor

_AWQ_PLACES = np.array([0, 4, 1, 5, 2, 6, 3, 7], np.uint32)
"""Where in a word each of eight outputs lies."""


class Gptq(Reader):
    """A word holds consecutive inputs of one output, or the zero points of consecutive outputs."""

    def check(self) -> None:
        settings = self.settings
        self._bits = self.choice(settings, "bits", 4, 2, 3, 8)
        layout = "checkpoint_format" if settings.get("checkpoint_format") else "format"
        self._zeros_are_one_less = self.choice(settings, layout, "gptq", "gptq_v2") == "gptq"
        self.choice(settings, "pack_dtype", "int32")
        self.choice(settings, "is_marlin_format", False)
        for key in "adapter", "rotation":
            if settings.get(key):
                raise self.unsupported(f"and its {key} setting")
        # An empty entry only leaves some layers unquantized.
        if any((settings.get("dynamic") or {}).values()):
            raise self.unsupported("and settings that differ by layer (dynamic)")
        # With this, a group's inputs are scattered over the row.
        if settings.get("group_size") != -1 and not settings.get("static_groups"):
            self.choice(settings, "desc_act", False)

    def join(self, name: str) -> Tensor | None:
        if (layer := name.removesuffix(".qweight")) == name:
            return None
        codes, bits = self.take(name, ("I32",)), self._bits
        words, outputs = codes.shape
        inputs = words * 32 // bits
        scales, zeros = _groups(self, layer, outputs, inputs, bits)
        order = self.find(f"{layer}.g_idx") and self.take(f"{layer}.g_idx", ("I32",), inputs)

        def read_codes(start: int, stop: int) -> Bytes:
            if order and (order.read(0, 1).view("i4") != np.arange(inputs) // scales.group).any():
                raise self.unsupported(f"and desc_act, which reorders the inputs of {layer}")
            return np.ascontiguousarray(whole(codes)[:, start:stop].T).view(np.uint8)

        def read_zeros(start: int, stop: int) -> Bytes:
            stored = unpack_bits(whole(zeros).view(np.uint8), bits)[:, start:stop].T
            return stored + np.uint8(self._zeros_are_one_less) & np.uint8((1 << bits) - 1)

        shape = outputs, inputs
        return self.matrix(f"{layer}.weight", shape, "zero", bits, read_codes, scales, read_zeros)


class Awq(Reader):
    """A word holds eight outputs of one input, or their zero points."""

    def check(self) -> None:
        self.choice(self.settings, "bits", 4)
        self.choice(self.settings, "zero_point", True)
        for key in "version", "format":
            self.choice(self.settings, key, "gemm")
        if self.settings.get("backend") == "llm-awq":
            raise self.unsupported("and the backend llm-awq")

    def join(self, name: str) -> Tensor | None:
        if name.endswith(".act.scales"):
            raise self.unsupported(f"and scaled activations ({name})")
        if (layer := name.removesuffix(".qweight")) == name:
            return None
        codes = self.take(name, ("I32",))
        inputs, words = codes.shape
        shape = 8 * words, inputs
        scales, zeros = _groups(self, layer, *shape, 4)

        def read_codes(start: int, stop: int) -> Bytes:
            own = _awq_outputs(codes)(start, stop)
            return np.asarray(own[:, ::2] | own[:, 1::2] << 4)

        read_zeros = _awq_outputs(zeros)
        return self.matrix(f"{layer}.weight", shape, "zero", 4, read_codes, scales, read_zeros)


def _groups(
    reader: Reader, layer: str, outputs: int, inputs: int, bits: int
) -> tuple[Scales, Tensor]:
    """A layer's scales, and its zero points as they are stored."""
    group = reader.settings.get("group_size", 128)
    if type(group) is not int or not (group > 0 or group == -1):
        raise ValueError(f"group_size cannot be {group!r:.40}")
    group = inputs if group == -1 else group
    groups = -(-inputs // group)
    scales = reader.take(f"{layer}.scales", FLOAT_FORMATS, groups, outputs)
    zeros = reader.take(f"{layer}.qzeros", ("I32",), groups, outputs * bits // 32)
    if outputs % 8 or outputs * bits % 32:
        raise ValueError(f"the zero points of {layer} do not fill whole words")
    return Scales(lambda start, stop: whole(scales)[:, start:stop].T, scales.format, group), zeros


def _awq_outputs(tensor: Tensor) -> Rows:
    """A row for each output, with a byte for each field."""

    def read(start: int, stop: int) -> Bytes:
        words = np.ascontiguousarray(whole(tensor)[:, start // 8 : -(-stop // 8)].T)
        fields = (words[:, None] >> 4 * _AWQ_PLACES[:, None]).astype(np.uint8) & 15
        return np.reshape(fields, (-1, words.shape[1]))[start % 8 :][: stop - start]

    return read
