"""What is asked of the engine, and what it answers. Each record checks its own fields."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Literal

from tokenmill.backends.batch import MAX_TOP_K
from tokenmill.engine import checks
from tokenmill.engine.sampling import Sampling
from tokenmill.errors import RequestError
from tokenmill.text import StopMatcher, Stops

if TYPE_CHECKING:
    from tokenmill.engine.grammar import Grammar

FinishReason = Literal["stop", "length", "cancelled"]
MAX_CHOICES = 128
MAX_STOPS = 1024
MAX_STOP_CHARACTERS = 1 << 16
MAX_TOP_LOGPROBS = MAX_TOP_K


@dataclass(frozen=True, slots=True)
class ReasoningBudget:
    """After `tokens` tokens of reasoning, the answer is made to go on with `close`."""

    tokens: int
    open: Sequence[int]
    close: Sequence[int]
    opened: bool = False
    """The prompt ends inside the reasoning."""
    lead: Sequence[int] = ()
    """Forced before `close`, since a bare tag in mid-sentence derails some models."""

    def __post_init__(self) -> None:
        if not checks.is_integer(self.tokens) or self.tokens < 0:
            checks.refuse("reasoning_budget", "an integer of at least 0", self.tokens)
        checks.token_ids(self, "open")
        checks.token_ids(self, "close")
        checks.token_ids(self, "lead")
        if not self.close or not (self.open or self.opened):
            raise RequestError("a reasoning budget needs the tokens that open and close reasoning")


@dataclass(frozen=True, slots=True)
class Request:
    prompt: Sequence[int]
    sampling: Sampling = field(default_factory=Sampling)
    max_tokens: int | None = None
    """For each choice. None runs until the context is full. 0 only reads the prompt."""
    stop: Sequence[str] = ()
    ignore_eos: bool = False
    """If set, an end token is kept like any other, and the answer goes on."""
    starts_text: bool = False
    """The answer opens a text (a chat turn) and does not continue the prompt's."""
    n: int = 1
    """How many choices to answer with."""
    best_of: int | None = None
    """Write this many, and at the end give the `n` with the highest mean logprob, best first."""
    logprobs: int | None = None
    """If set, each token comes with its logprob and this many of the likeliest in its place."""
    prompt_logprobs: int | None = None
    """The same for the prompt's tokens."""
    grammar: "Grammar | None" = None
    preserved_tokens: Collection[int] = ()
    """Special tokens whose spelling reaches the text. An end token still ends it unseen."""
    reasoning_budget: ReasoningBudget | None = None
    confine_stops: Callable[[StopMatcher], Stops] | None = None
    """Wraps each choice's matcher, if stop strings count in only a part of the text."""
    unused_grammars: Sequence["Grammar"] = ()
    """They bind nothing, but a bad one is refused like `grammar`."""

    def __post_init__(self) -> None:
        if len(self.prompt) == 0:
            raise RequestError("the prompt is empty")
        checks.token_ids(self, "prompt")
        checks.token_ids(self, "preserved_tokens")
        checks.strings(self, "stop")
        if len(self.stop) > MAX_STOPS or sum(map(len, self.stop)) > MAX_STOP_CHARACTERS:
            raise RequestError(
                f"stop takes up to {MAX_STOPS} strings, of {MAX_STOP_CHARACTERS} characters in all"
            )
        checks.flag(self, "ignore_eos")
        checks.integer(self, "n", 1, MAX_CHOICES)
        if self.best_of is not None:
            checks.integer(self, "best_of", self.n, MAX_CHOICES)
        if self.max_tokens is not None:
            checks.integer(self, "max_tokens")
        for name in "logprobs", "prompt_logprobs":
            if getattr(self, name) is not None:
                checks.integer(self, name, 0, MAX_TOP_LOGPROBS)


@dataclass(frozen=True, slots=True)
class Usage:
    prompt_tokens: int
    """Counted once, however many choices there are."""
    completion_tokens: int
    """Of every choice, those that `best_of` left out too, with end tokens and stop strings."""
    cached_tokens: int = 0
    """The prompt's tokens that were found in the cache."""
    drafted_tokens: int = 0
    accepted_tokens: int = 0
    """The drafted tokens that turned out right."""

    @property
    def total_tokens(self) -> int:
        return self.prompt_tokens + self.completion_tokens


@dataclass(frozen=True, slots=True)
class Logprob:
    """A token, and how likely the model itself found it, before any sampler or grammar."""

    id: int
    bytes: bytes
    """Raw, so maybe part of a character. A special token has its spelling."""
    logprob: float | None
    """Always finite. None for the first token of a prompt, and for no other."""
    top: tuple["Logprob", ...] = ()
    """The likeliest tokens in its place, best first."""


@dataclass(slots=True)
class Delta:
    """The next piece of one choice.

    Each choice's last delta has a finish reason. The last of them all, and no other, has usage.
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
    stop: str | None = None
    """The stop string that ended the choice, if one did."""
    end_logprob: Logprob | None = None
    """With logprobs, that of the end token which ended the choice. It is not in `token_ids`."""
