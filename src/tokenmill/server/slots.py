"""llama.cpp's slots, as a view: a slot remembers its last request, and holds and limits nothing.

All of this runs on the event loop.
"""

import itertools
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakKeyDictionary

from tokenmill.library import Model
from tokenmill.library.prefixes import Prefix, extended

USUAL_COUNT = 4
_numbers = itertools.count()


@dataclass(slots=True)
class Task:
    """A request, or a restored file. Of several prompts or choices, the first."""

    prompt: Prefix
    options: Mapping[str, Any]
    output: list[int] = field(default_factory=list)
    id: int = field(default_factory=_numbers.__next__)


@dataclass(slots=True)
class Slot:
    id: int
    requests: int = 0
    task: Task | None = None

    @property
    def held(self) -> Prefix:
        return extended(self.task.prompt, self.task.output) if self.task else Prefix([])


_slots: WeakKeyDictionary[Model, list[Slot]] = WeakKeyDictionary()


def slots_of(model: Model) -> list[Slot]:
    if model not in _slots:
        _slots[model] = [Slot(id) for id in range(model.parallel or USUAL_COUNT)]
    return _slots[model]


@contextmanager
def occupy(model: Model, wanted: int | None, task: Task) -> Iterator[int]:
    """The slot that is asked for, or else the least busy one that has been left alone longest."""
    slots = slots_of(model)
    if wanted is None or wanted < 0:
        slot = min(slots, key=lambda slot: (slot.requests, slot.task.id if slot.task else -1))
    else:
        slot = slots[wanted % len(slots)]
    slot.task = task
    slot.requests += 1
    try:
        yield slot.id
    finally:
        slot.requests -= 1
