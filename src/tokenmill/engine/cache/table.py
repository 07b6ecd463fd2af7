"""One sequence's place in a cache."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

Tokens = tuple[int, ...]


class Swapped(NamedTuple):
    """A copy of a private table's pages."""

    layout: str
    keys: Tokens
    """Of every token that was computed, those that were shifted out too."""
    pages: Sequence[bytes | memoryview]


def keys_of(tokens: Sequence[int], salts: Mapping[int, int], start: int, end: int) -> Tokens:
    """What the cache knows tokens by."""
    if not salts:
        return tuple(tokens[start:end])
    return tuple(token + salts.get(at, 0) for at, token in enumerate(tokens[start:end], start))


class PageTable:
    def __init__(self, tokens: list[int], salts: Mapping[int, int] | None = None) -> None:
        self.salts = salts or {}
        self.tokens = tokens
        """The tokens that are known. A draft is not among them until it is accepted."""
        self.computed = 0
        """How many of them the cache holds."""
        self.pages: list[int] = []
        """Empty unless the table is seated in a cache."""
        self.sealed = 0
        """The leading pages that are full and indexed. Only those are ever shared."""
        self.marks: dict[int, int] = {}
        """The lengths at which a later prompt may leave this one, and what each is worth."""

        self.window_pages: list[int] = []
        self.passed = 0
        """The leading window pages that are out of sight, and no longer held."""

        self.state = 0
        """The slot that the table alone writes."""
        self.snapshot: int | None = None
        """If set, the state after `computed` tokens is in this slot, and not in `state`."""
        self.saved = 0
        """The length at the latest snapshot."""
        self.saves: dict[int, int] = {}
        """For the rows under way: the slot that gets the state at each length, in rising order."""

    def mark(self, length: int, worth: int) -> None:
        self.marks[length] = max(worth, self.marks.get(length, worth))
