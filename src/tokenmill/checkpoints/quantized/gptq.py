"""GPTQ and AWQ: integers with a scale and a zero point for each group, stored input by input."""

import numpy as np

from tokenmill.checkpoints.quantized.reader import Reader, Rows, Scales, column_order, whole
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
        # Activation order scatters a group's inputs over the row, unless groups are fixed first.
        fixed = settings.get("group_size") == -1 or settings.get("static_groups")
        self._scattered = not fixed and self.choice(settings, "desc_act", False, True)
        if self._scattered:
            self.refuse_experts("desc_act")

    def join(self, name: str) -> Tensor | None:
        if (layer := name.removesuffix(".qweight")) == name:
            return None
        codes, bits = self.take(name, ("I32",)), self._bits
        words, outputs = codes.shape
        inputs = words * 32 // bits
        scales, zeros = _groups(self, layer, outputs, inputs, bits)
        g_idx = order = None
        if self._scattered or self.find(f"{layer}.g_idx"):
            g_idx = self.take(f"{layer}.g_idx", ("I32",), inputs)
            # One that should be sorted is checked with the codes: a mixture has thousands to read.
            order = column_order(g_idx, scales.group) if self._scattered else None

        def read_codes(start: int, stop: int) -> Bytes:
            if g_idx and not self._scattered and column_order(g_idx, scales.group) is not None:
                raise self.unsupported(f"and settings that do not match the order in {g_idx.name}")
            return np.ascontiguousarray(whole(codes)[:, start:stop].T).view(np.uint8)

        def read_zeros(start: int, stop: int) -> Bytes:
            stored = unpack_bits(whole(zeros).view(np.uint8), bits)[:, start:stop].T
            return stored + np.uint8(self._zeros_are_one_less) & np.uint8((1 << bits) - 1)

        name, shape = f"{layer}.weight", (outputs, inputs)
        return self.matrix(name, shape, "zero", bits, read_codes, scales, read_zeros, order)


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
