"""What one step computes, and what comes back: the contract between the engine and a runner."""

from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

from tokenmill.graph.ops import MAX_TOP_K as MAX_TOP_K
from tokenmill.graph.ops import Kind as Kind
from tokenmill.graph.tensor import Bytes, Floats

PAGE_TOKENS = 32
KINDS: tuple[Kind, ...] = "page", "window_page", "state"


class Want(NamedTuple):
    """What an entry wants back, for each of its last `rows` tokens."""

    rows: int = 0
    top_k: int = 1
    """How many of the best tokens to find, from 1 to MAX_TOP_K."""
    temperature: float = 0.0
    """If above 0, `Scores.mass` is computed at this temperature."""
    hidden: bool = False
    """Hidden states, which `Runner.hidden` fetches, and no scores."""


class Adapting(NamedTuple):
    """An adapter that is in force for an entry."""

    adapter: int
    """Its index among the runner's."""
    scale: float
    start: int = 0
    """The first position that it applies to."""


class Cross(NamedTuple):
    """The pages with an encoder's output, which any number of entries may read."""

    pages: Sequence[int]
    rows: int


class HiddenRows:
    """The hidden states of a sequence's latest rows, from which a draft head goes on."""

    def __init__(self) -> None:
        self.start = 0
        """The position of the first, as `Entry.start`."""
        self.rows: Floats | tuple[()] = ()

    def before(self, position: int) -> Floats | None:
        """The one that precedes a position, if it is here."""
        index = position - 1 - self.start
        return self.rows[index] if 0 <= index < len(self.rows) else None


class Entry(NamedTuple):
    """Consecutive tokens of one sequence."""

    tokens: Sequence[int]
    start: int
    """The position of the first token. The pages already hold every position before it."""
    pages: Sequence[int]
    """Position p lives in pages[p // PAGE_TOKENS]. They cover the new tokens too.

    With the same `PageList` in each step, a step's time in Python does not depend on its length.
    """
    want: Want = Want()
    window_pages: Sequence[int] = ()
    """As `pages`, for the layers with a window. Those before `first_seen` are never used."""
    state: int = 0
    """The slot with the recurrent state after `start` tokens. At a start of 0 none is read."""
    saves: Sequence[tuple[int, int]] = ()
    """(count, slot), by strictly rising count: the state after so many `tokens` goes there.

    Nothing else is written. It may be this entry's `state`, but no slot that another one names.
    """
    adapters: Sequence[Adapting] = ()
    """By strictly rising index."""
    positions: Sequence[Sequence[int]] = ()
    """What RoPE and position tables take as the positions, if not the places in the pages.

    A list for each axis, or a single list for all axes. They lie within the context too.
    """
    embeddings: Sequence[tuple[int, Floats]] = ()
    """(offset, rows): these stand in for the embeddings of `tokens[offset:]`, in rising order."""
    cross: Cross | None = None
    """Every entry has one, if the model attends to an encoder's output."""
    types: Sequence[int] = ()
    """Only an encoder's tokens have types. All 0 if not given."""
    hidden_rows: HiddenRows | None = None
    """A runner with a draft head reads the state before `start` here, and leaves the new ones."""


class Move(NamedTuple):
    """Keys and values that go from one place to another, which may be the same one.

    They go one by one from the first, so within one sequence they may move towards its start.
    """

    source_pages: Sequence[int]
    source: int
    """The first one's place, as `Entry.start`. Only the pages of moved tokens are used."""
    target_pages: Sequence[int]
    target: int
    turns: Sequence[int]
    """For each token, what is added to its position for RoPE. At 0 its bits stay the same."""

    def places(self) -> list[tuple[int, int]]:
        """Each token's source and target, as page * PAGE_TOKENS + slot."""

        def place(pages: Sequence[int], position: int) -> int:
            return pages[position // PAGE_TOKENS] * PAGE_TOKENS + position % PAGE_TOKENS

        return [
            (place(self.source_pages, self.source + i), place(self.target_pages, self.target + i))
            for i in range(len(self.turns))
        ]


@dataclass(slots=True)
class Batch:
    entries: list[Entry] = field(default_factory=list)
    copies: list[tuple[int, int]] = field(default_factory=list)
    """(source, target) pages, copied whole and in order before anything is computed."""
    window_copies: list[tuple[int, int]] = field(default_factory=list)
    moves: Sequence[Move] = ()
    """Made in order, after the copies and before the entries."""
    projections: Sequence[tuple[Floats, Sequence[int]]] = ()
    """(an encoder's output, the pages that take its keys and values), also before the entries.

    Their rows do not count towards `max_rows`.
    """
    meanwhile: Callable[[], None] | None = None
    """Python to run behind the kernels, once they have started. It may be called several times."""


class Scores(NamedTuple):
    """The model's opinion of the token that follows one row."""

    ids: list[int]
    """The best tokens, best first; of equals, the lowest id first. Never empty."""
    top: list[float]
    """Their logits."""
    mass: float
    """The sum of exp((logit - top[0]) / temperature) over the vocabulary, or 0 if not wanted."""
    logits: Callable[[], Floats]
    """Fetches a copy of the whole row. Valid until the next step."""


class HeadRunner(Protocol):
    """A model's draft head, which runs in the model's own pages."""

    has_cache: bool
    """If so, each drafted token takes the next position. If not, all stay at the first one's."""
    has_state: bool
    """If so, it reads an entry's `state` and makes its `saves`, in its own part of those slots."""
    max_rows: int

    @property
    def common_tokens(self) -> Collection[int]:
        """The reduced vocabulary. Empty if there is none."""

    def draft(
        self, entries: Sequence[Entry], hidden: Sequence[Floats], *, reduced: bool
    ) -> tuple[list[Scores], Floats]:
        """Each entry has one token that the model has not computed, and the hidden state before it.

        Returns the scores of the token after each, and the hidden states to go on with.
        """
        ...


class Runner(Protocol):
    """A model that is ready to run, with the storage of its cache. One thread at a time uses it."""

    vocab_size: int
    context: int
    """Positions are below this."""
    pages: int
    """Page ids are below this. Memory is touched as pages are first used."""
    window: int
    """The longest window of any layer, or 0 if none has one."""
    window_pages: int
    """The layers with a window have pages of their own, with ids below this."""
    states: int
    """Slots for recurrent state, or 0 if no layer has any."""
    max_rows: int
    """The most tokens in one batch."""
    min_chunk: int = 0
    """Fewer rows of a prompt would hardly shorten a step, since it waits for weights from disk."""
    bidirectional_rows: int
    """The most tokens that `prefill_bidirectional` takes, or 0 if the model is only causal."""
    summary: str
    """One line for the log: where and how the model runs."""
    memory_bytes: int
    """The caches when they are full, and the weights unless an earlier replica counts them."""
    adapters: int
    """How many there are."""
    embedding_width: int
    """Of the rows in `Entry.embeddings`, or 0 if the model takes none."""
    hidden_width: int
    """0 if the model offers no hidden states."""
    cross_context: int
    """The most rows of an encoder's output, or 0 if the model attends to none."""
    cross_width: int
    movable: bool
    """Attention knows positions through RoPE alone, so keys can be moved and turned."""
    layout: str
    """Runners of one model with equal layouts compute equal bits, and can read each other's."""

    @property
    def head(self) -> HeadRunner | None: ...

    def run(self, batch: Batch) -> list[list[Scores]]:
        """For each entry, the scores of its wanted rows. An invalid batch is a ValueError."""
        ...

    def prefill_bidirectional(self, entry: Entry) -> Iterator[bool]:
        """Cache tokens that attend to each other, in `Slices`. Nothing comes back.

        Between two slices, batches may run that leave the entry's pages alone.
        """
        ...

    def hidden(self, entry: int) -> Floats:
        """A copy of the hidden states that the last batch's entry of this index wanted."""
        ...

    def slot_bytes(self, kind: Kind) -> int:
        """The length of what `read` returns, or 0 if the model has no such slots."""
        ...

    def read(self, kind: Kind, slot: int, tokens: int = PAGE_TOKENS) -> Bytes:
        """A copy of a slot. Past a page's first `tokens` it has zeros, and nothing of others'.

        Any thread may call this and `write`, for a slot that no running batch changes. With a
        draft head, they may only be called between batches.
        """
        ...

    def write(self, kind: Kind, slot: int, data: Bytes | bytes) -> None:
        """Put back what was read under the same layout. A wrong length is a ValueError."""
        ...

    def close(self) -> None: ...


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_TOKENS)


def first_seen(position: int, window: int) -> int:
    """The index of the first window page that a token at `position` reads."""
    return max(position - window + 1, 0) // PAGE_TOKENS
