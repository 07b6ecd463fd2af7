"""What a model is and can do, as far as its files tell without loading it."""

import math
import os
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Unpack

from tokenmill import devices, models
from tokenmill.chat import ChatFormat, template_source
from tokenmill.checkpoints import Checkpoint, open_checkpoint
from tokenmill.errors import ModelError
from tokenmill.graph.tensor import Tensor
from tokenmill.library.adapters import assemble
from tokenmill.options import LoadOptions
from tokenmill.options.loading import resolve_load_options

Projector = str | os.PathLike[str] | bool | None

BITS_PER_WEIGHT = {"q4": 4.5, "q8": 8.5, "f16": 16, "f32": 32}


@dataclass(frozen=True)
class Info:
    name: str
    architecture: str
    parameters: int
    quantization: str
    """The files' quantization, as in their names: Q4_K_M, BF16 and so on."""
    format: str
    """Either "gguf" or "safetensors"."""
    bytes: int
    """The size of the weights on disk."""
    weight_bytes: int
    """An estimate of their size in memory."""
    path: Path
    width: int
    vocab_size: int
    trained_context: int
    chat_template: str | None
    capabilities: frozenset[str]
    """Some of: completion, tools, thinking, infill, embedding, rerank, vision, audio and
    transcription.
    """
    pageable_bytes: int = 0
    """The part of `weight_bytes` that may stay on disk if memory is short: a mixture's experts.

    For a GPU it is all of them, since the CPU takes what does not fit.
    """


def describe(model: str | os.PathLike[str], **options: Unpack[LoadOptions]) -> Info:
    """The `info` that `load` would give a model. A model on the hub is downloaded first."""
    given = resolve_load_options(options)
    checkpoint = open_checkpoint(model, families=models.FAMILIES)
    networks, _ = assemble(checkpoint, given["lora"], given["pooling"])
    info = describe_checkpoint(
        checkpoint, given["weights"], given["mmproj"], given["chat_template"], networks
    )
    on_gpu = devices.takes_gpu(devices.device_for(given))
    return replace(info, pageable_bytes=info.weight_bytes) if on_gpu else info


def describe_checkpoint(
    checkpoint: Checkpoint,
    weights: str = "auto",
    mmproj: Projector = None,
    chat_template: str | None = None,
    networks: models.Networks = models.Networks(None),  # noqa: B008
) -> Info:
    chat_template = chat_template and template_source(chat_template, checkpoint.tokenizer)
    facts, template = checkpoint.facts, chat_template or checkpoint.chat_template
    weights = weights_for(checkpoint, networks, weights)
    tables = checkpoint.tables.values()  # They are never loaded.
    parameters = facts.parameters - sum(math.prod(table.shape) for table in tables)
    stored = facts.bytes - sum(table.end - table.offset for table in tables)
    packed = int(parameters * BITS_PER_WEIGHT.get(weights, BITS_PER_WEIGHT["q8"]) / 8)
    if weights == "auto":
        packed = stored if checkpoint.is_gguf else min(packed, stored)
    matrices = networks.decoder.matrices if networks.decoder else ()
    in_experts = sum(math.prod(matrix.shape) for matrix in matrices if _is_experts(matrix))
    return Info(
        name=checkpoint.name,
        architecture=facts.architecture,
        parameters=facts.parameters,
        quantization=facts.quantization,
        format=facts.format,
        bytes=facts.bytes,
        weight_bytes=packed,
        path=facts.path,
        width=facts.width,
        vocab_size=facts.vocab_size,
        trained_context=facts.trained_context,
        chat_template=template,
        capabilities=frozenset(capabilities_of(checkpoint, networks, mmproj, template)),
        pageable_bytes=min(packed * in_experts // max(parameters, 1), packed),
    )


def _is_experts(matrix: Tensor) -> bool:
    """Latent attention's matrices are stacked too, but by head."""
    return len(matrix.shape) == 3 and ".self_attn." not in matrix.name


def weights_for(checkpoint: Checkpoint, networks: models.Networks, asked: str) -> str:
    """The weight format to use. `auto` is f16 for a model that 8 bits would change too much."""
    return (
        "f16" if asked == "auto" and networks.quantizes_badly and not checkpoint.is_gguf else asked
    )


def capabilities_of(
    checkpoint: Checkpoint, networks: models.Networks, mmproj: Projector, template: str | None
) -> Iterator[str]:
    if networks.readout and (networks.readout.dedicated or not networks.generates):
        yield "rerank" if networks.ranks else "embedding"
    if networks.encoder and not networks.encoder.vocab_size:
        yield "transcription"
    elif networks.generates:
        yield "completion"
        if template is not None:
            # If the template has no place for tools, the system prompt describes them.
            yield "tools"
            if ChatFormat(template, checkpoint.tokenizer).capabilities.thinks:
                yield "thinking"
        if can_infill(checkpoint):
            yield "infill"
        if mmproj is not False:
            yield from _modalities(checkpoint, mmproj)


def can_infill(checkpoint: Checkpoint) -> bool:
    return all(marker in checkpoint.fim for marker in ("pre", "suf", "mid"))


def _modalities(checkpoint: Checkpoint, mmproj: Projector) -> list[str]:
    """Which of "vision" and "audio" the model has a supported tower for."""
    config = checkpoint.config
    if path := mmproj if isinstance(mmproj, str | os.PathLike) else checkpoint.projector:
        from tokenmill.checkpoints.gguf.projector import open_projector

        try:
            config = open_projector(Path(path).expanduser()).config
        except ModelError:  # `load` reports what is wrong with it.
            return []
    if not (kinds := [kind for kind in ("vision", "audio") if f"{kind}_config" in config]):
        return []
    from tokenmill.models.towers import TOWERS

    return kinds if config.get("model_type") in TOWERS else []
