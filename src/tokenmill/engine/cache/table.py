"""A sequence's page table, and the keys under which its tokens are cached."""

import sys
from collections.abc import Mapping, Sequence
from hashlib import blake2b
from typing import NamedTuple

from tokenmill.budget import Reservation
from tokenmill.engine.cache.layouts import KeyLayout
from tokenmill.runtime.page_list import PageList

Tokens = tuple[int, ...]


class CachePiece(NamedTuple):
    """One page, window page or recurrent state of a cached prefix, copied out of the cache."""

    kind: str
    """A `Kind`. A session is saved as a "swapped" header, followed by its "swapped_page"s."""
    end: int
    """The length of the prefix up to its end. Only a prefix's last page may be partial."""
    data: bytes | memoryview


class SwappedPages(NamedTuple):
    """A copy in host memory of a private table's pages."""

    layout: str
    """The `repr` of the table's KeyLayout."""
    keys: Tokens
    """The cache key of every computed token, including those that a context shift dropped."""
    pages: Sequence[bytes | memoryview]
    memory: Reservation | None = None


def salt_of(*parts: object) -> int:
    """A hash to add to a token's id, so that it and all later tokens are cached separately.

    Its low 32 bits are zero, which leaves room for the id.
    """
    return int.from_bytes(blake2b(repr(parts).encode(), digest_size=24).digest()) << 32


def scope_of(tenant: str, cache_salt: str = "") -> int:
    """The first token's salt for a tenant and a `cache_salt`, or 0 with neither.

    It is the sum of a salt for each, so a tenant can be added to a prefix afterwards.
    """
    names = {"tenant": tenant, "cache_salt": cache_salt}
    return sum(salt_of(kind, name) for kind, name in names.items() if name)


def keys_of(tokens: Sequence[int], salts: Mapping[int, int], start: int, end: int) -> Tokens:
    """The cache keys of `tokens[start:end]`: each token's id plus its salt."""
    if not salts:
        return tuple(tokens[start:end])
    return tuple(token + salts.get(at, 0) for at, token in enumerate(tokens[start:end], start))


class PageTable:
    """The tokens of one sequence, and the pages and slots that hold their keys and values."""

    def __init__(self, tokens: list[int], salts: Mapping[int, int] | None = None) -> None:
        self.tokens = tokens
        """The tokens that are known. A draft is not among them until it is accepted."""
        self.salts = salts or {}
        """By token index, a hash of what else its keys depend on: the tenant, adapters, media."""
        self.scope = 0
        """See `scope_of`. Nothing that is cached is shared between scopes."""
        self.computed = 0
        """How many of `tokens` have their keys and values in the cache."""
        self.pages = PageList()
        """Empty before `CacheManager.adopt` and after `release`."""
        self.sealed = 0
        """How many leading pages are full and indexed. Only those are shared between tables."""
        self.marks: dict[int, int] = {}
        """The lengths at which a later prompt may branch off, with grades. See `marks.py`."""
        self.media_end = 0
        """The end of the prompt's last image or sound, or 0."""
        self.bidirectional: Sequence[range] = ()
        """The pictures whose tokens attend to each other. Work may resume within one, from the
        cache, but never stop there."""
        self.encoder_table: PageTable | None = None
        """For cross-attention: the encoder's output. It is adopted and released with this table."""

        self.layout: KeyLayout | None = None
        """Set if a context shift or self-extend will move this table's keys."""
        self.private_from = sys.maxsize
        """The length at which keys first move, after which the pages cannot be shared."""
        self.private = False
        """Its pages are outside the index. It is swapped out on preemption, and not recomputed."""
        self.swapped: SwappedPages | None = None
        """What a private table has computed, while it has no pages."""
        self.fallback: SwappedPages | None = None
        """For a Session: a copy of the cache from before keys moved during the answer."""
        self.fallback_at = 0
        """The length at which `fallback` is copied."""

        self.window_pages = PageList()
        self.window_start = 0
        """How many leading `window_pages` have left the sliding window and been released."""

        self.state = 0
        """The slot that this table's recurrent state is written to. It is never shared."""
        self.snapshot: int | None = None
        """If set, the state after `computed` tokens is in this shared slot, and not in `state`."""
        self.last_snapshot = 0
        """The length at the latest snapshot."""
        self.saves: dict[int, int] = {}
        """For the current step: by rising length, the slot that gets the state at that length."""

    @property
    def cache_position(self) -> int:
        """Where in the pages the next token goes: `computed`, less what shifts have dropped."""
        return self.computed - (self.layout.dropped(self.computed) if self.layout else 0)

    @property
    def positions_needed(self) -> int:
        """How many positions the pages must have to compute all known tokens."""
        return min(len(self.tokens), self.layout.capacity) if self.layout else len(self.tokens)

    def bidirectional_end(self, start: int) -> int:
        """The end of the bidirectional span that has the token of this index, or else 0."""
        return next((span.stop for span in self.bidirectional if start in span), 0)

    def keys(self, start: int, end: int) -> Tokens:
        return keys_of(self.tokens, self.salts, start, end)

    def swap(self, swapped: SwappedPages | None) -> None:
        """Have the next `adopt` continue from this copy, or with None from the index."""
        self.swapped, self.private = swapped, swapped is not None

    def mark(self, length: int, grade: int) -> None:
        self.marks[length] = max(grade, self.marks.get(length, grade))
