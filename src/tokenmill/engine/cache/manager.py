"""The cache's interface: find a prefix, adopt its pages, extend and commit each step, release.

Only ids are managed here. The runner stores the keys, values and states. Every model has
full-attention pages, even if no layer writes to them, since they are the nodes of the prefix tree.
"""

from collections.abc import Iterable
from typing import NamedTuple, Protocol

import numpy as np

from tokenmill.engine.cache import marks
from tokenmill.engine.cache.index import PrefixTree, parent_of
from tokenmill.engine.cache.pool import NEEDED, IdPool
from tokenmill.engine.cache.states import StateCache
from tokenmill.engine.cache.table import PageTable, SwappedPages, Tokens
from tokenmill.engine.cache.windows import WindowCache
from tokenmill.runtime.batch import PAGE_TOKENS, Batch, Entry, Kind, Runner, Want, pages_for


class PrefixMatch(NamedTuple):
    """The longest prefix of a table that the cache can supply."""

    length: int
    """How many tokens can be skipped."""
    known: int
    """How many are in full-attention pages: more than `length` if a window or state is missing."""
    path: list[int]
    """Those pages, in order. The last one may match only in part."""

    @property
    def parent(self) -> int:
        """The last full page within `length`."""
        return parent_of(self.path, self.length // PAGE_TOKENS)


class LayerCache(Protocol):
    """The cache of sliding-window or recurrent layers. `path` is always a `PrefixMatch.path`."""

    def latest(self, table: PageTable, path: list[int], length: int) -> int:
        """The greatest length, up to `length`, at which these layers can resume.

        If none exceeds `table.computed`, any value up to that may be returned.
        """

    def fits(self, table: PageTable, path: list[int], length: int, spare: int) -> bool:
        """Whether there is room to resume at `length`, with `spare` pages left over."""

    def resume(self, table: PageTable, path: list[int], length: int, batch: Batch) -> None:
        """Start a table at `length`, or skip a running one ahead to there."""

    def reach(self, table: PageTable) -> int:
        """The length up to which `reserve` has room."""

    def reserve(self, table: PageTable, end: int) -> None:
        """Allocate what computing up to `end` needs."""

    def commit(self, table: PageTable) -> None:
        """Update after `table.computed` has grown."""

    def release(self, table: PageTable, *, failed: bool) -> None:
        """Give up all that the table holds."""

    def forget(self, page: int) -> None:
        """Drop what depends on a page that has left the index."""


class CacheManager:
    def __init__(self, runner: Runner, end_tokens: frozenset[int]) -> None:
        self._runner, self._window, self._end_tokens = runner, runner.window, end_tokens
        self.index = PrefixTree()
        # A table that references a page also references its parent, and releases the parent last.
        # So the page that is evicted is always a leaf of the tree.
        self.pool = IdPool(runner.pages, self.forget)
        self.windows = WindowCache(runner.window, runner.window_pages) if runner.window else None
        self.states = StateCache(runner.states) if runner.states else None
        self.layer_caches: list[LayerCache] = [c for c in (self.windows, self.states) if c]

        self.context = min(runner.context, runner.pages * PAGE_TOKENS)
        """The longest sequence that fits alone."""
        if self.windows and runner.window_pages < self.windows.span:
            self.context = min(self.context, runner.window_pages * PAGE_TOKENS)
        self.draft_rows = self.states.draft_rows if self.states else runner.max_rows
        """The most tokens that a step should draft."""
        self.max_sequences = self.states.admissible if self.states else runner.max_rows
        """The most sequences that can run at once."""

    def find(self, table: PageTable, most: int | None = None) -> PrefixMatch:
        """The longest cached prefix, of at `most` so many tokens.

        By default that is all but the last token, which must be computed for its logits.
        """
        if table.private:
            length = len(table.swapped.keys) if table.swapped else table.computed
            return PrefixMatch(length, length, [])
        path, end = table.pages[: table.sealed], len(table.tokens) - 1 if most is None else most
        common = PAGE_TOKENS
        while common == PAGE_TOKENS:
            start = len(path) * PAGE_TOKENS
            tokens = table.keys(start, min(start + PAGE_TOKENS, end))
            common, page = self.index.closest(parent_of(path, len(path)), tokens)
            if common:
                path.append(page)
        length = known = start + common
        while self.layer_caches and length > table.computed:
            # Back off until every kind of layer can resume at the same length.
            before = length
            length = min(layers.latest(table, path, before) for layers in self.layer_caches)
            if length == before:
                break
        return PrefixMatch(max(length, table.computed), known, path)

    def key_after(self, table: PageTable, match: PrefixMatch, count: int) -> tuple[int, ...]:
        """A value that is equal for tables that agree up to `count` tokens past their matches."""
        if table.private:
            return ()
        start = match.length
        return match.parent, *table.keys(start - start % PAGE_TOKENS, start + count)

    def has_encoder_output(self, table: PageTable) -> bool:
        encoded = table.encoder_table
        return encoded is not None and bool(encoded.pages or self._find_whole(encoded).length)

    def fits(self, table: PageTable, match: PrefixMatch, spare: int = 0) -> bool:
        """Whether `adopt` has room, with `spare` pages left over."""
        needed = pages_for(table.positions_needed) - len(table.pages)
        if table.private:
            return needed <= 0 or needed + spare <= self.pool.available
        if (encoded := table.encoder_table) and not encoded.pages:
            return self.fits(encoded, self._find_whole(encoded), spare + needed)
        length, _, path = match
        shared = path[table.sealed : length // PAGE_TOKENS]
        needed -= sum(page in self.pool.ref_counts for page in shared)
        if needed + spare > self.pool.available:
            return False
        return all(layers.fits(table, path, length, spare) for layers in self.layer_caches)

    def must_wait(self, table: PageTable, batch: Batch) -> bool:
        """Whether `adopt` has to wait for the next step.

        Swapping in writes at once, and could overwrite an evicted page that the batch still copies.
        """
        return bool(table.swapped and batch.copies)

    def adopt(self, table: PageTable, match: PrefixMatch, batch: Batch, spare: int = 0) -> bool:
        """Share a match's pages with a table, and allocate pages for the rest of its known tokens.

        If fewer than `spare` pages would be left, this changes nothing and returns False. It may
        add copies to the batch, so the batch must then run, or else the table be released as
        failed.
        """
        if not self.fits(table, match, spare):
            return False
        if table.private:
            self._swap_in(table)
            return True
        if (encoded := table.encoder_table) and not encoded.pages:
            self.adopt(encoded, self._find_whole(encoded), batch)
            match = self.find(table, match.length)  # Allocating may have evicted some of it.
        length, known, path = match
        whole = length // PAGE_TOKENS
        shared = path[table.sealed : whole]
        if table.pages and length == table.computed:
            return True
        if self.layer_caches and not table.pages:
            marks.mark_messages(table, self._end_tokens)
            marks.mark_history(table, self._window)
            marks.mark_branches(table, self.index, path, known)
        for layers in self.layer_caches:
            layers.resume(table, path, length, batch)
        self._truncate(table, table.sealed)
        for page in shared:
            self.pool.acquire(page)
        table.pages += shared
        table.sealed, table.computed = whole, length
        if length % PAGE_TOKENS:
            self.pool.mark_cached(path[whole])
        self._grow(table, table.positions_needed)
        # A partly matching page is copied. `_grow` may just have evicted it, but its contents are
        # intact, since copies run first in a step. If it became the target, no copy is needed.
        if length % PAGE_TOKENS and path[whole] != table.pages[whole]:
            batch.copies.append((path[whole], table.pages[whole]))
        return True

    def mark_shared_prefixes(self, table: PageTable, end: int, others: Iterable[PageTable]) -> None:
        """Before extending a table to `end`, mark where the `others` diverge from it.

        Only sliding-window and recurrent layers need marks.
        """
        for other in others if self.layer_caches else ():
            if other.scope == table.scope:  # Or else cache hits would leak another's prompt.
                marks.mark_divergence(table, end, other.tokens)

    def extend(self, table: PageTable, end: int) -> int:
        """Allocate room to compute up to `end`, or as far as possible, and return how far that is.

        Rows past the known tokens are for drafts.
        """
        return self._reserve(table, end, self.layer_caches)

    def reserve_pages(self, table: PageTable, end: int) -> int:
        """As `extend`, for rows that have no recurrent state: those of a draft head."""
        return self._reserve(table, end, [self.windows] if self.windows else [])

    def _reserve(self, table: PageTable, end: int, layer_caches: list[LayerCache]) -> int:
        dropped = table.computed - table.cache_position
        end = min(end, (len(table.pages) + self.pool.available) * PAGE_TOKENS + dropped)
        if table.layout:
            end = min(end, table.layout.next_move(table.computed))
        for span in table.bidirectional:
            if table.computed < span.start < end:
                end = span.start
        for layers in layer_caches:
            end = min(end, layers.reach(table))
        if end > table.computed:
            self._grow(table, end - dropped)
            for layers in layer_caches:
                layers.reserve(table, end)
        return end

    def entry(self, table: PageTable, tokens: list[int], start: int, want: Want) -> Entry:
        """A batch entry for rows that `extend` made room for. They must all run before `commit`."""
        if not self.layer_caches:
            return Entry(tokens, start, table.pages, want)
        state = table.saves.get(start, table.state if table.snapshot is None else table.snapshot)
        saves = [
            (n - start, slot) for n, slot in table.saves.items() if 0 < n - start <= len(tokens)
        ]
        return Entry(tokens, start, table.pages, want, table.window_pages, state, saves)

    def commit(self, table: PageTable, computed: int) -> None:
        """Record that the rows up to `computed` are valid. Any later ones were rejected drafts."""
        table.computed = computed
        if computed // PAGE_TOKENS > table.sealed:
            self.publish(table)
        for layers in self.layer_caches:
            layers.commit(table)
        if table.encoder_table and not table.encoder_table.computed:
            self.commit(table.encoder_table, len(table.encoder_table.tokens))

    def publish(self, table: PageTable) -> None:
        """Add the table's computed tokens to the index, including a partial last page."""
        if table.private:
            return
        for number in range(table.sealed, pages_for(table.computed)):
            start = number * PAGE_TOKENS
            tokens = table.keys(start, min(start + PAGE_TOKENS, table.computed))
            own = table.pages[number]
            indexed = self.add(own, parent_of(table.pages, number), tokens)
            if len(tokens) == PAGE_TOKENS:
                table.sealed += 1
                if indexed != own:  # Equal prefixes have equal bits, so share the page.
                    self.pool.acquire(indexed)
                    self.pool.release(own)
                    table.pages[number] = indexed
            if self.windows and table.pages[number] == indexed:
                self.windows.pair(table, number)

    def release(self, table: PageTable, *, failed: bool = False) -> None:
        """Give up a table's pages. What it computed stays cached until it is evicted.

        If its step `failed`, the pages that may be half written are removed from the index. If it
        has a `swapped` copy, it will continue from that as a private table.
        """
        if not table.pages:
            return
        if failed:
            for page in table.pages[table.sealed :]:
                self.forget(page)
        else:
            self.publish(table)
            table.mark(table.computed, NEEDED)
        for layers in self.layer_caches:
            layers.release(table, failed=failed)
        self._truncate(table, 0)
        table.sealed = table.computed = 0
        table.private = table.swapped is not None
        table.marks.clear()
        if table.encoder_table:
            self.release(table.encoder_table, failed=failed)

    def bytes_of(self, table: PageTable) -> int:
        """An upper bound on the size of `copy_out`."""
        return len(table.pages) * self._runner.slot_bytes("page")

    def copy_out(self, table: PageTable) -> SwappedPages:
        """Copy what a table with a layout has computed, so it can continue as a private one."""
        if table.swapped:
            return table.swapped
        assert table.layout
        places = table.computed - table.layout.dropped(table.computed - 1)
        pages = [
            self._runner.read("page", page, min(places - number * PAGE_TOKENS, PAGE_TOKENS)).data
            for number, page in enumerate(table.pages[: pages_for(places)])
        ]
        return SwappedPages(repr(table.layout), table.keys(0, table.computed), pages)

    def write(self, kind: Kind, slot: int, data: bytes | memoryview) -> None:
        self._runner.write(kind, slot, np.frombuffer(data, np.uint8))

    def add(self, page: int, parent: int, tokens: Tokens) -> int:
        """Index a page, unless another already has its tokens. Return the one that has them."""
        self.forget(page)
        common, other = self.index.closest(parent, tokens)
        if common == len(tokens):
            return other
        self.pool.mark_cached(page)
        if (continued := self.index.add(page, parent, tokens)) is not None:
            self.forget(continued)
        return page

    def forget(self, page: int) -> None:
        """Remove a page from the index, if it is there."""
        if page in self.index.keys:
            self.index.remove(page)
            self.pool.mark_uncached(page)
            for layers in self.layer_caches:
                layers.forget(page)

    def _find_whole(self, encoded: PageTable) -> PrefixMatch:
        """An encoder's output is computed at once, so it matches in full or not at all."""
        match = self.find(encoded, len(encoded.tokens))
        return match if match.length == len(encoded.tokens) else PrefixMatch(0, 0, [])

    def _swap_in(self, table: PageTable) -> None:
        """Give a private table its pages, and write its swapped copy back. See `must_wait`."""
        self._grow(table, table.positions_needed)
        if swapped := table.swapped:
            table.computed, table.swapped = len(swapped.keys), None
            for page, data in zip(table.pages, swapped.pages, strict=False):
                self.write("page", page, data)

    def _grow(self, table: PageTable, length: int) -> None:
        while len(table.pages) * PAGE_TOKENS < length:
            table.pages.append(self.pool.allocate())

    def _truncate(self, table: PageTable, pages: int) -> None:
        while len(table.pages) > pages:
            self.pool.release(table.pages.pop())
