"""The index of the paged cache: who holds each page, and which prefix it continues.

The back end stores the keys and values. A page is indexed under the page before it and its own
tokens, so its key chains the whole prefix, and with no hash in the chain nothing can collide.
"""

from bisect import bisect_left
from collections import OrderedDict
from typing import NamedTuple

from tokenmill.backends.batch import PAGE_TOKENS

_ROOT = -1  # the parent of every first page
_Tokens = tuple[int, ...]


class PageTable:
    """One sequence's place in a cache."""

    def __init__(self, tokens: list[int]) -> None:
        self.tokens = tokens
        """The tokens that are known. A draft is not among them until it is accepted."""
        self.computed = 0
        """How many of them the pages hold."""
        self.pages: list[int] = []
        self.sealed = 0
        """The leading pages that are full and indexed. Only those are ever shared."""


class Match(NamedTuple):
    """How far the cache can take a table."""

    length: int
    """The tokens that would then be computed."""
    pages: list[int]
    """Full pages to share, which follow the table's sealed ones."""
    parent: int
    """The last full page of the prefix."""
    source: int | None
    """A page to copy, for the tokens after that."""


class PageCache:
    def __init__(self, pages: int) -> None:
        self._size = pages
        self._holders: dict[int, int] = {}
        self._keys: dict[int, tuple[int, _Tokens]] = {}
        # Sorted, and no child starts with another: the closest match is a bisection away.
        self._children: dict[int, list[tuple[_Tokens, int]]] = {}
        # Indexed pages that nobody holds, in order of eviction. Whoever holds a page holds its
        # parent too and lets go of the parent last, so the first of these is always a leaf.
        self._idle: OrderedDict[int, None] = OrderedDict()
        self._free: list[int] = []
        self._touched = 0

    @property
    def in_use(self) -> int:
        return len(self._holders)

    def find(self, table: PageTable) -> Match:
        """The longest cached prefix, short of the last token, whose logits are needed."""
        start, end = table.sealed * PAGE_TOKENS, len(table.tokens) - 1
        parent = table.pages[table.sealed - 1] if table.sealed else _ROOT
        pages: list[int] = []
        while True:
            tokens = tuple(table.tokens[start : min(start + PAGE_TOKENS, end)])
            common, page = self._closest(parent, tokens)
            if common < PAGE_TOKENS:
                break
            pages.append(page)
            parent, start = page, start + PAGE_TOKENS
        if start + common <= table.computed:
            return Match(table.computed, pages, parent, None)
        return Match(start + common, pages, parent, page if common else None)

    def adopt(
        self, table: PageTable, match: Match, copies: list[tuple[int, int]], spare: int = 0
    ) -> bool:
        """Skip to the end of a match, and take pages for all of the known tokens.

        If that would leave fewer than `spare` pages, changes nothing and returns False.
        The next batch must run `copies`, or else the table must be discarded.
        """
        shared = sum(page in self._holders for page in match.pages)
        needed = _pages_for(len(table.tokens)) - len(table.pages) - shared
        if needed + spare > self._size - self.in_use:
            return False
        if match.length > table.computed:
            self._truncate(table, table.sealed)
            for page in match.pages:
                self._hold(page)
            table.pages += match.pages
            table.sealed, table.computed = len(table.pages), match.length
        if match.source is not None and match.source in self._idle:
            self._idle.move_to_end(match.source)
        self.grow(table, len(table.tokens))
        # In a full cache the source itself may be evicted here. It is still intact, since
        # copies run first, and if it became the target there is nothing left to do.
        if match.source is not None and match.source != table.pages[table.sealed]:
            copies.append((match.source, table.pages[table.sealed]))
        return True

    def grow(self, table: PageTable, length: int) -> bool:
        """Take pages for `length` tokens, evicting if need be, or take none and return False."""
        needed = _pages_for(length) - len(table.pages)
        if needed > self._size - self.in_use:
            return False
        for _ in range(needed):
            # A freed page comes before a fresh one, whose memory is not yet resident.
            if not self._free and self._touched < self._size:
                self._free.append(self._touched)
                self._touched += 1
            elif not self._free:
                self._forget(next(iter(self._idle)))
            table.pages.append(self._free.pop())
            self._hold(table.pages[-1])
        return True

    def publish(self, table: PageTable) -> None:
        """Index the table's computed tokens, those of a last, partial page too."""
        for number in range(table.sealed, _pages_for(table.computed)):
            start = number * PAGE_TOKENS
            tokens = tuple(table.tokens[start : min(start + PAGE_TOKENS, table.computed)])
            own = table.pages[number]
            indexed = self._index(own, table.pages[number - 1] if number else _ROOT, tokens)
            if len(tokens) == PAGE_TOKENS:
                table.sealed += 1
                if indexed != own:  # Equal prefixes have equal bits, so one page serves both.
                    self._hold(indexed)
                    self._drop(own)
                    table.pages[number] = indexed

    def release(self, table: PageTable) -> None:
        """Let go of the table's pages. What they hold can be found until it is evicted."""
        self.publish(table)
        self._truncate(table, 0)
        table.sealed = table.computed = 0

    def discard(self, table: PageTable) -> None:
        """Forget the table's unfinished pages, which a failed step may have left half written."""
        for page in table.pages[table.sealed :]:
            self._forget(page)
        self._truncate(table, table.sealed)
        table.computed = table.sealed * PAGE_TOKENS

    def _closest(self, parent: int, tokens: _Tokens) -> tuple[int, int]:
        """How many of `tokens` the best child of `parent` starts with, and that child."""
        children = self._children.get(parent, [])
        at = bisect_left(children, (tokens,))
        near = children[max(at - 1, 0) : at + 1]
        return max(((_common(tokens, held), page) for held, page in near), default=(0, _ROOT))

    def _index(self, page: int, parent: int, tokens: _Tokens) -> int:
        """Index a page, unless another already has its tokens. Returns the one that has them."""
        self._forget(page)
        common, other = self._closest(parent, tokens)
        if common == len(tokens):
            return other
        children = self._children.setdefault(parent, [])
        at = bisect_left(children, (tokens,))
        children.insert(at, (tokens, page))
        self._keys[page] = parent, tokens
        if at and tokens[: len(children[at - 1][0])] == children[at - 1][0]:
            self._forget(children[at - 1][1])  # a partial page, which this one continues
        return page

    def _forget(self, page: int) -> None:
        if page not in self._keys:
            return
        parent, tokens = self._keys.pop(page)
        children = self._children[parent]
        del children[bisect_left(children, (tokens,))]
        if not children:
            del self._children[parent]
        if page in self._idle:
            del self._idle[page]
            self._free.append(page)

    def _truncate(self, table: PageTable, pages: int) -> None:
        while len(table.pages) > pages:
            self._drop(table.pages.pop())

    def _hold(self, page: int) -> None:
        self._idle.pop(page, None)
        self._holders[page] = self._holders.get(page, 0) + 1

    def _drop(self, page: int) -> None:
        self._holders[page] -= 1
        if not self._holders[page]:
            del self._holders[page]
            if page in self._keys:
                self._idle[page] = None
            else:
                self._free.append(page)


def _pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_TOKENS)


def _common(ours: _Tokens, theirs: _Tokens) -> int:
    if ours == theirs:
        return len(ours)
    shorter = min(len(ours), len(theirs))
    return next((i for i in range(shorter) if ours[i] != theirs[i]), shorter)
