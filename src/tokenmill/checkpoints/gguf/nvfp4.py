"""Joins NVFP4 weights with their scales, which a GGUF file keeps in tensors of their own."""

import math
import re
from collections.abc import Mapping
from pathlib import Path

from tokenmill.checkpoints.files import Stamp, TensorInfo, tensor_at
from tokenmill.checkpoints.gguf.architectures import Architecture
from tokenmill.graph.tensor import FLOAT_FORMATS


def with_scales(
    folder: Path, infos: Mapping[str, TensorInfo], architecture: Architecture
) -> dict[str, TensorInfo]:
    """An `input_scale` is dropped: it is for 4-bit activations, and ours have at least 8."""
    joined = dict(infos)
    for name, weight in infos.items():
        if weight.format != "NVFP4" or not name.endswith(".weight"):
            continue
        stem = name.removesuffix(".weight")
        joined.pop(f"{stem}.input_scale", None)
        # Gemma 4 has a scale for each expert in any type, and its router applies that.
        is_parameter = re.sub(r"\d+", "{}", f"{stem}.scale", count=1) in architecture.names
        if not is_parameter and (scale := joined.pop(f"{stem}.scale", None)):
            experts = math.prod(weight.shape[:-2])
            if scale.format not in FLOAT_FORMATS or scale.shape not in ((1,), (experts,)):
                raise ValueError(f"tensor {stem}.scale is not one float for each matrix")
            [values] = tensor_at(name, scale, Stamp.of(folder / scale.file)).floats().tolist()
            if not all(map(math.isfinite, values)):
                raise ValueError(f"tensor {stem}.scale is not finite")
            joined[name] = weight._replace(scales=tuple(values))
    return joined
