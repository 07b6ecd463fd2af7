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


@dataclass(slots=True)
class Batch:
    entries: list[Entry] = field(default_factory=list)
    copies: list[tuple[int, int]] = field(default_factory=list)
    """(source, target) pages, copied whole and in order before anything is computed."""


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
    max_rows: int
    """The most tokens in one batch."""
    summary: str
    """One line for the log: where and how the model runs."""

    def run(self, batch: Batch) -> list[list[Scores]]:
        """For each entry, the scores of its wanted rows. An invalid batch is a ValueError."""
        ...

    def close(self) -> None: ...


def check(batch: Batch, runner: Runner) -> None:
    """Refuse whatever would take generated code, which checks nothing, out of its buffers."""
    rows = 0
    for tokens, start, pages, want in batch.entries:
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
    if rows > runner.max_rows:
        raise ValueError(f"{rows} rows are more than the {runner.max_rows} that a batch holds")
    if any(not 0 <= page < runner.pages for copy in batch.copies for page in copy):
        raise ValueError("a copied page is outside the cache")
