"""What is asked of the engine, and what it answers. Each record checks its own fields."""

import sys
from collections.abc import Sequence
from dataclasses import dataclass, field
from numbers import Integral, Real
from typing import Any, Literal

from tokenmill.errors import RequestError

FinishReason = Literal["stop", "length", "cancelled"]


@dataclass(frozen=True, slots=True)
class Sampling:
    """How each token is chosen.

    As in llama.cpp, the filters run in the order top_k, top_p, min_p on the model's own
    distribution, and the temperature applies last, to the tokens that are left.
    """

    temperature: float = 0.8
    """0 always takes the best token."""
    top_k: int = 40
    """Keep this many of the best tokens. 0 keeps all."""
    top_p: float = 0.95
    """Keep the fewest best tokens that hold this share of the probability. 1 keeps all."""
    min_p: float = 0.05
    """Keep the tokens that are at least this likely, relative to the best. 0 keeps all."""
    seed: int | None = None
    """The same seed and request give the same answer. None draws a new one each time."""

    def __post_init__(self) -> None:
        _number(self, "temperature", sys.float_info.max, "a finite number of at least 0")
        _number(self, "top_p", 1, "a number from 0 to 1")
        _number(self, "min_p", 1, "a number from 0 to 1")
        _count(self, "top_k")
        if self.seed is not None:
            if not _is_integer(self.seed):
                raise RequestError(f"seed must be an integer, not {self.seed!r:.40}")
            object.__setattr__(self, "seed", int(self.seed))


@dataclass(frozen=True, slots=True)
class Request:
    prompt: Sequence[int]
    sampling: Sampling = field(default_factory=Sampling)
    max_tokens: int | None = None
    """None runs until the context is full. 0 only reads the prompt into the cache."""
    stop: Sequence[str] = ()
    ignore_eos: bool = False
    """If set, an end token is kept like any other, and the answer goes on."""
    starts_text: bool = False
    """The answer opens a text (a chat turn) and does not continue the prompt's."""

    def __post_init__(self) -> None:
        if len(self.prompt) == 0:
            raise RequestError("the prompt is empty")
        if not all(map(_is_integer, self.prompt)):
            raise RequestError("the prompt's token ids must be integers")
        # Copies, since the caller's lists may change while another thread reads them.
        object.__setattr__(self, "prompt", tuple(map(int, self.prompt)))
        if self.max_tokens is not None:
            _count(self, "max_tokens")
        stop = (self.stop,) if isinstance(self.stop, str) else self.stop
        if not isinstance(stop, Sequence) or not all(isinstance(s, str) and s for s in stop):
            raise RequestError("stop must be a list of strings, none of them empty")
        object.__setattr__(self, "stop", tuple(stop))
        if not isinstance(self.ignore_eos, bool):
            raise RequestError(f"ignore_eos must be true or false, not {self.ignore_eos!r:.40}")


@dataclass(frozen=True, slots=True)
class Usage:
    prompt_tokens: int
    completion_tokens: int
    """All that were sampled: an end token and those of a stop string too."""
    cached_tokens: int = 0
    """The prompt's tokens that were found in the cache."""
    drafted_tokens: int = 0
    accepted_tokens: int = 0
    """The drafted tokens that turned out right."""

    @property
    def total_tokens(self) -> int:
        return self.prompt_tokens + self.completion_tokens


@dataclass(slots=True)
class Delta:
    """The next piece of an answer. The last one, and no other, has a finish reason and usage."""

    index: int
    """Which of the request's choices this continues."""
    token_ids: list[int]
    text: str
    finish_reason: FinishReason | None = None
    usage: Usage | None = None


def _is_integer(value: object) -> bool:
    return type(value) is int or (isinstance(value, Integral) and not isinstance(value, bool))


def _count(record: object, name: str) -> None:
    value = getattr(record, name)
    if not _is_integer(value) or value < 0:
        raise RequestError(f"{name} must be an integer of at least 0, not {value!r:.40}")
    object.__setattr__(record, name, int(value))


def _number(record: object, name: str, most: float, wanted: str) -> None:
    value: Any = getattr(record, name)
    if isinstance(value, bool) or not isinstance(value, Real) or not 0 <= value <= most:  # type: ignore[operator]
        raise RequestError(f"{name} must be {wanted}, not {value!r:.40}")
    object.__setattr__(record, name, float(value))
