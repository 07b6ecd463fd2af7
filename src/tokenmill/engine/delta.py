"""What comes out of the engine: the deltas of a request, and their parts."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from tokenmill.errors import TokenmillError

FinishReason = Literal["stop", "length", "cancelled", "tool_calls"]


@dataclass(frozen=True, slots=True)
class Timings:
    """Seconds that a request spent in each part of its life."""

    queue: float
    prompt: float
    """Up to the first token, including the encoding of any media."""
    generation: float


@dataclass(frozen=True, slots=True)
class Progress:
    """How much of a prompt has been prefilled."""

    total: int
    cached: int
    processed: int
    """Including the cached tokens."""
    seconds: float


@dataclass(frozen=True, slots=True)
class Usage:
    prompt_tokens: int
    """Counted once, however many choices there are. With an encoder, the length of its output."""
    completion_tokens: int
    """Over all choices, even those that `best_of` discards. End tokens and stop strings count."""
    cached_tokens: int = 0
    """The prompt's tokens that were found in the cache."""
    drafted_tokens: int = 0
    accepted_tokens: int = 0
    """The drafted tokens that were accepted."""
    reasoning_tokens: int = 0
    """The completion tokens that went into reasoning, its tags included."""

    @property
    def total_tokens(self) -> int:
        return self.prompt_tokens + self.completion_tokens


@dataclass(frozen=True, slots=True)
class Logprob:
    """A token, and its log-probability under the model, before any sampler or grammar."""

    id: int
    bytes: bytes
    """Possibly only part of a character. For a special token, its spelling."""
    logprob: float | None
    """Always finite. None for the first token of a prompt, and for no other."""
    top: tuple["Logprob", ...] = ()
    """The likeliest tokens in its place, best first."""


@dataclass(frozen=True, slots=True)
class ToolCallDelta:
    """A streamed piece of a tool call. Only the first piece has the id and the name."""

    index: int
    """How many calls of this choice came before."""
    arguments: str
    id: str | None = None
    name: str | None = None


@dataclass(slots=True)
class Delta:
    """The next piece of one choice. Its reasoning comes before its text, and that before its calls.

    Each choice's last delta has a finish reason. The last of them all, and no other, has usage.
    The engine leaves all output in `text`. The stream that reads the delta then moves reasoning and
    tool calls to their own fields.
    """

    index: int
    """Which of the request's choices this continues."""
    token_ids: list[int]
    text: str
    finish_reason: FinishReason | None = None
    usage: Usage | None = None
    logprobs: list[Logprob] | None = None
    """If they were asked for, one for each of `token_ids`."""
    prompt_logprobs: list[Logprob] | None = None
    """If they were asked for, all of them, in the first delta of each choice."""
    stopped_by: str | None = None
    """The stop string that ended the choice, if one did."""
    end_logprob: Logprob | None = None
    """With logprobs, that of the end token which ended the choice. It is not in `token_ids`."""
    reasoning: str = ""
    tool_calls: list[ToolCallDelta] = field(default_factory=list)
    end_token: int | None = None
    """The end token that ended the choice, if one did."""
    timings: Timings | None = None
    """Only the delta that has `usage` has this."""
    progress: Progress | None = None
    """With `return_progress`. Such a delta has nothing else, and is not a choice's first."""


class Wake(NamedTuple):
    """A callback's way to wake its reader: the engine calls it when the next step has started.

    Woken at once, the reader would take the GIL while all the cores wait for that step.
    """

    call: Callable[[], object]


DeltaCallback = Callable[[Delta | TokenmillError], object]
"""Receives a request's deltas. See `Engine.submit`."""
