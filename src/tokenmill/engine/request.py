"""What goes into the engine: requests and their parts. A bad field is a RequestError."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from tokenmill import budget
from tokenmill.engine.cache.session import Session
from tokenmill.engine.grammar import Grammar
from tokenmill.errors import RequestError
from tokenmill.graph.tensor import Floats
from tokenmill.options import ContextOptions, GuidanceOptions, OutputOptions, Sampling
from tokenmill.options.declaration import Option, OptionRecord, is_integer, refuse, with_fields_of
from tokenmill.options.generation import MAX_CHOICES, parse_scales
from tokenmill.runtime.encoder import Input
from tokenmill.runtime.slices import Slices
from tokenmill.text import StopMatcher, Stops

Scales = Mapping[Any, float]
"""A scale for each adapter that is on, keyed by the adapter's index or name."""


@dataclass(frozen=True, slots=True, eq=False)
class Client:
    """On whose behalf requests run, such as one HTTP request.

    It decides whose cache they may use, and how the engine is shared: API keys get equal shares, a
    key's clients split its share, and all requests of one instance split that client's.
    """

    tenant: str = ""
    """Only clients of the same tenant share cached prompts. It may be stored: use no secret."""
    key: str = ""
    """Identifies the API key or the user."""
    memory: budget.Account = field(
        default_factory=lambda: budget.Account(budget.shared), init=False, repr=False
    )
    """What its prompts and unread answers use of the memory budget."""

    def __reduce__(self) -> tuple[Any, ...]:
        return Client, (self.tenant, self.key)


@dataclass(frozen=True, slots=True, eq=False)
class MediaSpan:
    """Embeddings, as of an image or a sound, that replace placeholder tokens in a prompt."""

    start: int
    length: int
    key: bytes
    """A hash of everything that the embeddings depend on."""
    rows: Callable[[], Floats | Slices[Floats]]
    """Computes the embeddings, on the engine's thread, and only if the cache lacks some."""
    positions: Sequence[Sequence[int]] | None = None
    """For each row, its RoPE position on each of three axes, relative to the span's start."""
    extent: int | None = None
    """How far the span advances the position of what follows, if by less than its length."""
    bidirectional: bool = False
    """Its tokens attend to each other, so they are computed together. Text must follow it."""

    def __post_init__(self) -> None:
        _check_integer(self, "start")
        _check_integer(self, "length", 1)
        if self.extent is not None:
            _check_integer(self, "extent", 1, self.length)
        if self.positions is not None:
            given = np.asarray(self.positions)
            shaped = given.dtype.kind in "iu" and given.shape == (self.length, 3)
            if not shaped or given.min() < 0 or given.max() >= self.length:
                wanted = "three integers below the span's length for each of its rows"
                refuse("positions", wanted, self.positions)
            object.__setattr__(self, "positions", given.tolist())

    @property
    def end(self) -> int:
        return self.start + self.length


@dataclass(frozen=True, slots=True, eq=False)
class EncoderSource:
    """The input to the encoder of an encoder-decoder model."""

    length: int
    """The number of rows in the encoder's output."""
    key: bytes
    """Identifies the input in the cache."""
    input: Callable[[], Input]
    """Called on the engine's thread, and only if the cache lacks the encoder's output."""

    def __post_init__(self) -> None:
        _check_integer(self, "length", 1)

    @classmethod
    def of(cls, tokens: Sequence[int]) -> Self:
        ids = tuple(tokens)
        return cls(len(ids), repr(ids).encode(), lambda: Input(ids))


@dataclass(frozen=True, slots=True)
class ReasoningBudget:
    """After `tokens` tokens of reasoning, the tokens `close` are forced to end it."""

    tokens: int
    open: Sequence[int]
    close: Sequence[int]
    opened: bool = False
    """The prompt ends inside the reasoning."""
    lead: Sequence[int] = ()
    """Forced before `close`, since a bare tag in mid-sentence derails some models."""
    early_call: str = ""
    """The start of a tool call that ends the reasoning, with no `close` before it."""

    def __post_init__(self) -> None:
        if not is_integer(self.tokens) or self.tokens < 0:
            refuse("reasoning_budget", "an integer of at least 0", self.tokens)
        _check_token_ids(self, "open", "close", "lead")
        if not self.close or not (self.open or self.opened):
            raise RequestError("a reasoning budget needs the tokens that open and close reasoning")


@dataclass(frozen=True, slots=True)
@with_fields_of(OutputOptions, ContextOptions, GuidanceOptions)
class Request(OptionRecord):
    """Everything that the engine needs to generate one or more choices for a prompt.

    Beside the fields below, it has one for each option of the three groups above, such as
    `max_tokens`, `stop`, `n`, `context_shift` and `cfg_scale`.
    """

    prompt: Sequence[int]
    sampling: Sampling = field(default_factory=Sampling)
    starts_text: bool = False
    """The answer starts a new text (a chat turn), so a dummy leading space is dropped."""
    grammar: Grammar | None = None
    preserved_tokens: Collection[int] = ()
    """Special tokens that appear in the text. An end token still ends it without appearing."""
    reasoning_budget: ReasoningBudget | None = None
    confine_stops: Callable[[StopMatcher], Stops] | None = None
    """Wraps each choice's stop matcher, if stop strings apply to only a part of the text."""
    unused_grammars: Sequence[Grammar] = ()
    """They constrain nothing, but are compiled so that an invalid one is refused."""
    adjust: Callable[[Sequence[int], Floats], None] | None = None
    """A logits processor: given the answer so far, it changes a row in place before sampling."""

    lora: Scales = field(default_factory=dict, hash=False)
    spans: Sequence[MediaSpan] = ()
    """In the prompt's order."""
    source: EncoderSource | None = None
    """For an encoder-decoder model. The prompt is then what its decoder starts with."""
    session: Session | None = None
    """With one, and with `context_shift`, the prompt may be longer than the context."""
    negative_prompt: Sequence[int] | None = None
    """The whole prompt of guidance's second sequence. By default, the prompt's last token."""

    if TYPE_CHECKING:

        def __init__(self, prompt: Sequence[int], sampling: Sampling = ..., **fields: Any): ...

    def __post_init__(self) -> None:
        if len(self.prompt) == 0:
            raise RequestError("the prompt is empty")
        _check_token_ids(self, "prompt", "preserved_tokens")
        if self.negative_prompt is not None:
            _check_token_ids(self, "negative_prompt")
        OptionRecord.__post_init__(self)
        if self.best_of is not None:
            _check_integer(self, "best_of", self.n, MAX_CHOICES)
        if self.grp_attn_w % self.grp_attn_n:
            refuse("grp_attn_w", "a multiple of grp_attn_n", self.grp_attn_w)
        object.__setattr__(self, "lora", parse_scales("lora", self.lora))
        self._check_spans()

    @property
    def choices(self) -> int:
        """How many choices are generated, including those that `best_of` discards."""
        return int(self.best_of or self.n)

    def _check_spans(self) -> None:
        object.__setattr__(self, "spans", tuple(self.spans))
        end = 0
        for span in self.spans:
            if span.start < end or span.end > len(self.prompt):
                raise RequestError("spans must lie within the prompt, in order and apart")
            if span.bidirectional and span.end == len(self.prompt):
                raise RequestError("a prompt cannot end with a bidirectional span")
            end = span.end
        if self.spans and self.prompt_logprobs is not None:
            raise RequestError("prompt_logprobs cannot be used with media")
        if self.source and self.prompt_logprobs is not None:
            raise RequestError("prompt_logprobs cannot be used with a model that has an encoder")


@dataclass(frozen=True, slots=True)
class RowsRequest:
    """Asks for a model's output rows for any number of inputs, to embed, rerank or score."""

    inputs: Sequence[Input]
    """A decoder uses only their tokens."""
    reduce: Callable[[int, Floats], Any]
    """Turns an input's index and rows into its result. It runs on the engine's thread."""
    last_only: bool = False
    """Only a decoder's last row is needed, so the cache can supply the rest."""
    lora: Scales = field(default_factory=dict, hash=False)
    cache_salt: str = ""
    logits_from: int | None = None
    """If set, the rows are a decoder's logits from this position on, and not its hidden states."""


def _check_integer(record: object, name: str, least: int = 0, most: int | None = None) -> None:
    """Raise RequestError, or else leave the field as a plain `int`."""
    option = Option("", 0, least=least, most=most, name=name, types=(int,))
    object.__setattr__(record, name, option.check(getattr(record, name)))


def _check_token_ids(record: object, *names: str) -> None:
    """The ids are copied, since the caller's list may change while the engine reads it."""
    for name in names:
        value = getattr(record, name)
        if not isinstance(value, Iterable) or not all(map(is_integer, ids := tuple(value))):
            raise RequestError(f"{name}: token ids must be integers")
        object.__setattr__(record, name, tuple(map(int, ids)))
