"""What one step computes, and what comes back: the contract between the engine and a back end."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

from tokenmill.backends.tensor import Floats

PAGE_TOKENS = 32
MAX_TOP_K = 128


class Want(NamedTuple):
    """What an entry wants back, for each of its last `rows` tokens."""

    rows: int = 0
    top_k: int = 1
    """How many of the best tokens to find, from 1 to MAX_TOP_K."""
    temperature: float = 0.0
    """If above 0, `Scores.mass` is computed at this temperature."""


class Entry(NamedTuple):
    """Consecutive tokens of one sequence."""

    tokens: Sequence[int]
    start: int
    """The position of the first token. The pages already hold every position before it."""
    pages: Sequence[int]
    """Position p lives in pages[p // PAGE_TOKENS]. They cover the new tokens too."""
    want: Want = Want()
    window_pages: Sequence[int] = ()
    """As `pages`, for the layers with a window. Those before `first_seen` are never used."""
    state: int = 0
    """The slot with the recurrent state after `start` tokens. At a start of 0 none is read."""
    saves: Sequence[tuple[int, int]] = ()
    """(count, slot), by strictly rising count: the state after so many `tokens` goes there.

    Nothing else is written. It may be this entry's `state`, but no slot that another one names.
    """


@dataclass(slots=True)
class Batch:
    entries: list[Entry] = field(default_factory=list)
    copies: list[tuple[int, int]] = field(default_factory=list)
    """(source, target) pages, copied whole and in order before anything is computed."""
    window_copies: list[tuple[int, int]] = field(default_factory=list)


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
    summary: str
    """One line for the log: where and how the model runs."""

    def run(self, batch: Batch) -> list[list[Scores]]:
        """For each entry, the scores of its wanted rows. An invalid batch is a ValueError."""
        ...

    def close(self) -> None: ...


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_TOKENS)


def first_seen(position: int, window: int) -> int:
    """The index of the first window page that a token at `position` reads."""
    return max(position - window + 1, 0) // PAGE_TOKENS


def check(batch: Batch, runner: Runner) -> None:
    """Refuse whatever would take generated code, which checks nothing, out of its buffers."""
    rows = 0
    for entry in batch.entries:
        tokens, start, pages, want = entry[:4]
        rows += len(tokens)
        end = start + len(tokens)
        if not tokens or min(tokens) < 0 or max(tokens) >= runner.vocab_size:
            raise ValueError("an entry has no tokens, or one outside the vocabulary")
        if start < 0 or end > runner.context:
            raise ValueError(f"positions {start} to {end} are outside the context")
        if len(pages) * PAGE_TOKENS < end or min(pages) < 0 or max(pages) >= runner.pages:
            raise ValueError("an entry's pages are too few, or outside the cache")
        if not (0 <= want.rows <= len(tokens) and 1 <= want.top_k <= MAX_TOP_K):
            raise ValueError(f"{want} is out of range")
        if runner.window:
            _check_window(entry, runner)
        if runner.states:
            _check_states(entry, runner)
    if rows > runner.max_rows:
        raise ValueError(f"{rows} rows are more than the {runner.max_rows} that a batch holds")
    for copies, count in (batch.copies, runner.pages), (batch.window_copies, runner.window_pages):
        if copies and any(not 0 <= page < count for copy in copies for page in copy):
            raise ValueError("a copied page is outside the cache")


def _check_window(entry: Entry, runner: Runner) -> None:
    count = pages_for(entry.start + len(entry.tokens))
    used = entry.window_pages[first_seen(entry.start, runner.window) : count]
    if len(entry.window_pages) < count or min(used) < 0 or max(used) >= runner.window_pages:
        raise ValueError("an entry's window pages are too few, or outside the cache")


def _check_states(entry: Entry, runner: Runner) -> None:
    if not all(0 <= slot < runner.states for _, slot in [(0, entry.state), *entry.saves]):
        raise ValueError("an entry's state is outside the cache")
    counts = [0, *(count for count, _ in entry.saves), len(entry.tokens) + 1]
    if counts != sorted(set(counts)):
        raise ValueError("an entry saves a state twice, out of order, or that it does not reach")
