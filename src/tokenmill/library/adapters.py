"""Opens a model's LoRA adapters, and sets the scales that apply to requests with no `lora`."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from tokenmill import models
from tokenmill.checkpoints import Checkpoint
from tokenmill.engine import scales_by_index
from tokenmill.errors import ModelError, RequestError
from tokenmill.options.generation import parse_scales

Name = str | os.PathLike[str]
Lora = Name | Sequence[Name] | Mapping[Any, float]
"""One adapter, several, or several with their scales."""


@dataclass(frozen=True, slots=True)
class Adapter:
    """A loaded adapter, as `Model.adapters` lists it."""

    id: int
    name: str
    path: str
    scale: float
    invocation: tuple[int, ...]
    """An activated LoRA applies only from the last occurrence of these tokens in the prompt."""
    task_name: str
    prompt_prefix: str
    fingerprint: str


def assemble(
    checkpoint: Checkpoint,
    lora: Lora | None,
    pooling: str | None,
    context: int | None = None,
    *,
    drafts: bool = False,
) -> tuple[models.Networks, tuple[Adapter, ...]]:
    """Build a model's networks with its adapters attached. One that does not fit is refused."""
    if not lora:
        return models.assemble(checkpoint, pooling=pooling, context=context, drafts=drafts), ()
    from tokenmill.checkpoints.adapters import attached, check_fit

    opened, shown = _open(lora, checkpoint)
    tensors = attached(checkpoint, opened)
    networks = models.assemble(checkpoint, tensors, pooling=pooling, context=context, drafts=drafts)
    check_fit(checkpoint, opened, networks.decoder)
    return networks, shown


def _open(lora: Lora, checkpoint: Checkpoint) -> tuple[list[Any], tuple[Adapter, ...]]:
    """The adapters' weights, and their public records."""
    from tokenmill.checkpoints.adapters import open_adapter

    names = [lora] if isinstance(lora, str | os.PathLike) else lora
    if not isinstance(names, Sequence | Mapping):
        raise ModelError(f"lora is a path, a list of them or a map to scales, not {lora!r:.40}")
    opened = [open_adapter(name, checkpoint) for name in names]
    shown = [
        Adapter(id, a.name, a.path, 1.0, a.invocation, a.task_name, a.prompt_prefix, a.fingerprint)
        for id, a in enumerate(opened)
    ]
    if not isinstance(names, Mapping):
        return opened, tuple(shown)
    try:
        return opened, rescaled(shown, dict(enumerate(names.values())))
    except RequestError as error:
        raise ModelError(str(error)) from None


def rescaled(adapters: Sequence[Adapter], scales: Mapping[Any, float]) -> tuple[Adapter, ...]:
    """The adapters with these scales, by index or name. Those that are left out get 0."""
    by_id = scales_by_index(adapters, parse_scales("lora", scales))
    return tuple(replace(adapter, scale=by_id.get(adapter.id, 0.0)) for adapter in adapters)
