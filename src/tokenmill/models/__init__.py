"""Architectures, each written once against the ops."""

import logging
import re
from collections.abc import Mapping
from typing import Any

from tokenmill.backends.ops import Network
from tokenmill.backends.tensor import Tensor
from tokenmill.errors import ModelError
from tokenmill.models.config import Config
from tokenmill.models.decoder import Decoder
from tokenmill.models.families import TEXT_FAMILIES, WRAPPERS
from tokenmill.models.source import Source

__all__ = ["FAMILIES", "build"]

log = logging.getLogger(__name__)

FAMILIES = sorted([*TEXT_FAMILIES, *WRAPPERS])
"""Every `model_type` that is accepted."""

_HARMLESS_VALUES = {
    "attn_logit_softcapping": (0,),
    "use_bidirectional_attention": (False, "vision"),
    "is_causal": (True,),
    "add_cross_attention": (False,),
}
"""Options that change the arithmetic and are not implemented."""

_OWNERS = {
    "embedding_multiplier": "granite",
    "residual_multiplier": "granite",
    "logits_scaling": "granite",
    "norm_topk_prob": "qwen3_moe",
    "partial_rotary_factor": "phi3|qwen3_5|gemma4",
    "final_logit_softcapping": "gemma",
}
"""Options of the shared blocks that transformers reads only in some families. 1 is neutral."""


def build(config: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> Network:
    """The network that a config describes, over tensors under transformers' names."""
    given = _text_config(config)
    name = str(given.get("model_type"))
    if name not in TEXT_FAMILIES:
        raise _unsupported(f"the architecture {name!r}")
    for key, harmless in _HARMLESS_VALUES.items():
        if given.get(key) not in (None, *harmless):
            raise _unsupported(f"{name} with {key} set to {given[key]!r}")
    for key, owners in _OWNERS.items():
        if given.get(key) not in (None, 1) and not re.match(owners, name):
            raise _unsupported(f"{name} with {key} set to {given[key]!r}")
    for values in config, given:
        quantization = Config(values).section("quantization_config")
        if quantization and (name, quantization.get("quant_method")) != ("gpt_oss", "mxfp4"):
            raise ModelError(
                "checkpoints with a quantization_config (GPTQ, AWQ, FP8, bitsandbytes) are not "
                "supported: use the unquantized model, or a GGUF file"
            )
    family = TEXT_FAMILIES[name]
    source = Source(family, family.config(given), tensors)
    network = Decoder(source)
    if parts := sorted(set(map(_part_of, source.weights.unused))):
        log.warning("Loading as a text model, without these parts: %s.", ", ".join(parts))
    return network


def _unsupported(what: str) -> ModelError:
    return ModelError(f"{what} is not supported; known families: {', '.join(FAMILIES)}")


def _text_config(config: Mapping[str, Any]) -> Mapping[str, Any]:
    if (usual := WRAPPERS.get(str(config.get("model_type")))) is None:
        return config
    text = {"model_type": usual, **Config(config).section("text_config")}
    # Either level may be the one that ties the head, while the other repeats a default.
    if config.get("tie_word_embeddings"):
        text["tie_word_embeddings"] = True
    return text


def _part_of(name: str) -> str:
    """The top module that a tensor belongs to, unless that is the model's own layers."""
    if name.startswith("model.layers."):
        return re.sub(r"\.\d+\.", ".*.", name)
    return ".".join(name.split(".")[: 2 if name.startswith("model.") else 1])
