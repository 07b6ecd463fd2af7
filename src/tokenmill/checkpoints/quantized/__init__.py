"""Quantized safetensors. A method's `Reader` joins each layer's codes, scales and offsets into one
matrix, which keeps their values and is read only on demand."""

from collections.abc import Mapping
from typing import Any

from tokenmill.checkpoints.quantized.compressed import CompressedTensors
from tokenmill.checkpoints.quantized.fp8 import Fp8
from tokenmill.checkpoints.quantized.gptq import Awq, Gptq
from tokenmill.checkpoints.quantized.mlx import Mlx
from tokenmill.checkpoints.quantized.reader import Reader, UnsupportedError

__all__ = ["Reader", "reader_for"]

_READERS: dict[str, type[Reader]] = {
    "fp8": Fp8,
    "fbgemm_fp8": Fp8,
    "modelopt": Fp8,
    "compressed-tensors": CompressedTensors,
    "awq": Awq,
    "gptq": Gptq,
    "mlx": Mlx,
}


def reader_for(config: Mapping[str, Any], model: str) -> Reader | None:
    """None if the tensors need none. Refuses what it can from the config. Call it in `reading`."""
    if isinstance(settings := config.get("quantization"), dict):
        method = "mlx"
    else:
        nested = config.get("text_config")
        nested = nested.get("quantization_config") if isinstance(nested, dict) else None
        if not (settings := config.get("quantization_config") or nested):
            return None
        method = str(settings.get("quant_method", "an unnamed method")).lower()
    if (method, config.get("model_type")) == ("mxfp4", "gpt_oss"):
        return None  # The model joins these itself.
    if method not in _READERS:
        raise UnsupportedError(model, method)
    return _READERS[method](config, settings, model, method)
