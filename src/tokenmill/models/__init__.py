"""Architectures, each written once against the ops."""

from collections.abc import Mapping
from typing import Any

from tokenmill.backends.ops import Network
from tokenmill.backends.tensor import Tensor
from tokenmill.errors import ModelError
from tokenmill.models.config import Config
from tokenmill.models.decoder import Decoder

FAMILIES = {"llama": Decoder}


def build(config: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> Network:
    """The network that a config describes, over tensors under transformers' names."""
    family = str(config.get("model_type"))
    if family not in FAMILIES:
        raise ModelError(
            f"the architecture {family!r} is not supported; known families: {', '.join(FAMILIES)}"
        )
    if config.get("quantization_config"):
        raise ModelError(
            "checkpoints with a quantization_config (GPTQ, AWQ, FP8, bitsandbytes) are not "
            "supported: use the unquantized model, or a GGUF file"
        )
    return FAMILIES[family](Config(config), tensors)
