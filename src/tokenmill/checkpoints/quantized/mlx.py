"""MLX's affine quantization, and the changes that mlx-lm makes to a model's names and values."""

import logging
import re
from collections.abc import Mapping

import numpy as np

from tokenmill.checkpoints.quantized.reader import Reader, Scales, items
from tokenmill.graph.grouped import BITS, GROUPS
from tokenmill.graph.tensor import FLOAT_FORMATS, Tensor

log = logging.getLogger(__name__)

_QWEN3_5 = ("qwen3_5", "qwen3_5_moe", "qwen3_5_text", "qwen3_5_moe_text")
_FAMILIES = (
    *("llama", "mistral", "phi3", "granite", "smollm3", "starcoder2"),
    *("qwen2", "qwen3", "qwen3_moe", *_QWEN3_5),
    *("gemma3", "gemma3_text", "gemma4", "gemma4_text"),
)
"""mlx-lm rewrites each family in its own way, and some changes would give wrong text unnoticed."""
_TOWERS = ("vision_tower", "audio_tower", "multi_modal_projector", "embed_vision", "embed_audio")
_EXPERTS = re.compile(r"\.(switch_mlp|experts\.switch_glu)\.")
_SHIFTED_NORMS = tuple(f"{name}.weight" for name in ("layernorm", "model.norm", "q_norm", "k_norm"))


class Mlx(Reader):
    def check(self) -> None:
        self.choice(self.config, "model_type", *_FAMILIES)
        layers = [own for own in self.settings.values() if isinstance(own, dict)]
        for settings in self.settings, *layers:
            self.choice(settings, "mode", "affine")
            self.choice(settings, "bits", *BITS)
            self.choice(settings, "group_size", *GROUPS)
        for tower in "vision_config", "audio_config":
            self.config.pop(tower, None)

    def join(self, name: str) -> Tensor | None:
        layer = name.removesuffix(".weight")
        if layer == name or not self.find(f"{layer}.scales"):
            return None
        own = self.settings.get(layer)
        own = {**self.settings, **own} if isinstance(own, dict) else self.settings
        codes, bits, group = self.take(name, ("U32",)), int(own["bits"]), int(own["group_size"])
        *rows, words = codes.shape
        groups, rest = divmod(words * 32, bits * group)
        if rest:
            raise ValueError(f"{name} does not hold whole groups of {group} codes of {bits} bits")
        scales = self.take(f"{layer}.scales", FLOAT_FORMATS, *rows, groups)
        biases = self.take(f"{layer}.biases", (scales.format,), *scales.shape)
        shape, grid = (*rows, groups * group), Scales(items(scales), scales.format, group)
        return self.matrix(name, shape, "bias", bits, codes.read, grid, items(biases))

    def tensors(self, stored: Mapping[str, Tensor]) -> dict[str, Tensor]:
        tensors = super().tensors({n: t for n, t in stored.items() if not n.startswith(_TOWERS)})
        if any(name.startswith(_TOWERS) for name in stored):
            log.warning("%s: not using its towers, which are in MLX's own layout.", self._model)
        if self.config.get("model_type") in _QWEN3_5:
            tensors = {name: _undo_qwen3_5(name, tensor) for name, tensor in tensors.items()}
        return {_EXPERTS.sub(".experts.", name): tensor for name, tensor in tensors.items()}


def _undo_qwen3_5(name: str, tensor: Tensor) -> Tensor:
    """mlx-lm adds the 1 to the norms' weights, and moves the convolution's taps forward."""
    if name.endswith(_SHIFTED_NORMS):
        return Tensor(name, "F32", tensor.shape, lambda *r: (tensor.floats(*r) - 1).view(np.uint8))
    if name.endswith("conv1d.weight"):
        channels, taps, one = tensor.shape
        return Tensor(
            name,
            tensor.format,
            (channels, one, taps),
            lambda start, stop: tensor.read(start * taps, stop * taps).reshape(stop - start, -1),
        )
    return tensor
