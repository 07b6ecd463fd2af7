"""The cache of sliding-window layers.

Window pages have no index of their own: each is attached to the indexed full-attention page with
the same tokens. A table references only those inside its window. Earlier ones stay attached until
they are evicted.
"""

from tokenmill.engine.cache.pool import SPARE, IdPool
from tokenmill.engine.cache.table import PageTable
from tokenmill.runtime.batch import PAGE_TOKENS, Batch, first_seen, pages_for


class WindowCache:
    def __init__(self, window: int, pages: int) -> None:
        self.pool = IdPool(pages, lambda window_page: self.forget(self._pages[window_page]))
        self.span = pages_for(window - 1) + 1
        """The most pages that one token attends to."""
        self._window = window
        self.by_page: dict[int, int] = {}  # the window page of each full-attention page
        self._pages: dict[int, int] = {}  # the inverse

    def latest(self, table: PageTable, path: list[int], length: int) -> int:
        number = pages_for(length) - 1
        while length > table.computed and number >= first_seen(length, self._window):
            if path[number] not in self.by_page:
                length = number * PAGE_TOKENS
            number -= 1
        return length

    def fits(self, table: PageTable, path: list[int], length: int, spare: int) -> bool:
        least_end = table.bidirectional_end(length) or length + 1
        if table.pages and length == table.computed:
            return self.reach(table) >= least_end
        first, counts = first_seen(length, self._window), self.pool.ref_counts
        shared = {self.by_page[page] for page in path[first : length // PAGE_TOKENS]}
        own = set(table.window_pages[table.window_start :]) - shared
        needed = min(pages_for(len(table.tokens)) - first, self.span)
        needed = max(needed, pages_for(least_end) - first)
        needed -= sum(page in counts for page in shared) + sum(counts[page] == 1 for page in own)
        return needed + spare <= self.pool.available

    def resume(self, table: PageTable, path: list[int], length: int, batch: Batch) -> None:
        whole, first = length // PAGE_TOKENS, first_seen(length, self._window)
        self._release_pages(table)
        for number, page in enumerate(path[:whole]):
            if page in self.by_page:
                self.pool.mark_cached(self.by_page[page], self._grade(table, number))
        shared = [self.by_page[page] for page in path[first:whole]]
        for window_page in shared:
            self.pool.acquire(window_page)
        source = self.by_page[path[whole]] if length % PAGE_TOKENS else None
        if source is not None:
            self.pool.mark_cached(source, self.pool.grades[source])
        target = self.pool.allocate()
        if source is not None and source != target:  # Even if just evicted, it is intact.
            batch.window_copies.append((source, target))
        table.window_pages[:], table.window_start = [*[0] * first, *shared, target], first

    def reach(self, table: PageTable) -> int:
        return (len(table.window_pages) + self.pool.available) * PAGE_TOKENS

    def reserve(self, table: PageTable, end: int) -> None:
        while len(table.window_pages) * PAGE_TOKENS < end:
            table.window_pages.append(self.pool.allocate())

    def pair(self, table: PageTable, number: int) -> None:
        """Attach the table's window page to a newly indexed page, or share the one it has."""
        page, own = table.pages[number], table.window_pages[number]
        if page in self.by_page:
            table.window_pages[number] = self.by_page[page]
            self.pool.acquire(self.by_page[page])
            self.pool.release(own)
        else:
            self.attach(page, own)

    def attach(self, page: int, window_page: int) -> None:
        self.by_page[page], self._pages[window_page] = window_page, page
        self.pool.mark_cached(window_page, SPARE)

    def commit(self, table: PageTable) -> None:
        while table.window_start < first_seen(table.computed, self._window):
            window_page = table.window_pages[table.window_start]
            # Another table may have given it a higher grade.
            grade = max(self.pool.grades[window_page], self._grade(table, table.window_start))
            self.pool.mark_cached(window_page, grade)
            self.pool.release(window_page)
            table.window_start += 1

    def release(self, table: PageTable, *, failed: bool) -> None:
        for window_page in table.window_pages[table.window_start :]:
            if window_page in self._pages:
                self.pool.mark_cached(window_page)
        self._release_pages(table)

    def forget(self, page: int) -> None:
        if page in self.by_page:
            window_page = self.by_page.pop(page)
            del self._pages[window_page]
            self.pool.mark_uncached(window_page)

    def _release_pages(self, table: PageTable) -> None:
        # Last first, so that they are evicted in that order: a sequence's start is useful alone.
        for window_page in reversed(table.window_pages[table.window_start :]):
            self.pool.release(window_page)
        table.window_pages[:], table.window_start = [], 0

    def _grade(self, table: PageTable, number: int) -> int:
        """The highest grade of the marks that need this page, at the mark or its page's start."""
        served = (
            grade
            for mark, grade in table.marks.items()
            if first_seen(mark - mark % PAGE_TOKENS, self._window) <= number < pages_for(mark)
        )
        return max(served, default=SPARE)
