"""A model's adapters, and the scales that they have in a request that names none."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from tokenmill.checkpoints import Checkpoint
from tokenmill.engine import Request
from tokenmill.errors import ModelError, RequestError

Name = str | os.PathLike[str]
Lora = Name | Sequence[Name] | Mapping[Any, float]
"""One adapter, several, or several with their scales."""


@dataclass(frozen=True, slots=True)
class Adapter:
    id: int
    name: str
    path: str
    scale: float
    invocation: tuple[int, ...]
    """An activated adapter applies from the last occurrence of these tokens."""
    task_name: str
    prompt_prefix: str
    fingerprint: str


def open_adapters(lora: Lora, checkpoint: Checkpoint) -> tuple[list[Any], tuple[Adapter, ...]]:
    """Their weights, and what a `Model` shows of them."""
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
    by_id = {_id(adapters, key): scale for key, scale in Request([0], lora=scales).lora.items()}
    return tuple(replace(adapter, scale=by_id.get(adapter.id, 0.0)) for adapter in adapters)


def _id(adapters: Sequence[Adapter], key: object) -> int:
    found = [a.id for a in adapters if key == a.name or (type(key) is int and key == a.id)]
    if len(found) != 1:
        known = ", ".join(f"{a.id} ({a.name})" for a in adapters) or "none"
        raise RequestError(f"lora: {key!r:.40} does not name one adapter. The model has {known}")
    return found[0]
