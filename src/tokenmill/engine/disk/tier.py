"""Keeps long prompts on disk. It has its own threads, so the engine never waits for the disk.

A file is named by a hash chain over the model's layout and the prefix up to the file's end. It
holds a page, a window page, or a recurrent state together with the partial page before it.
"""

import logging
import threading
import time
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import chain, groupby, takewhile

from tokenmill import forks, storage
from tokenmill.engine.cache import CachePiece
from tokenmill.engine.cache.prefix import Prefix
from tokenmill.engine.disk import records
from tokenmill.engine.disk.folder import CacheFolder, FileName
from tokenmill.engine.engine import Engine
from tokenmill.errors import ModelError
from tokenmill.runtime.batch import PAGE_TOKENS, Runner, first_seen, pages_for

log = logging.getLogger(__name__)

DEFAULT_LIMIT = 8 << 30
LONG = 512
"""Prefixes of fewer tokens stay in memory."""
_MOST_QUEUED = 64  # If the disk falls further behind, the oldest prompts are not written.
_READERS = 8
_PATIENCE, _POLL = 2.0, 0.02
"""Writing takes a core from the steps, so it waits this many seconds for an idle engine."""


def attach(engine: Engine, runner: Runner | None, limit: bool | int) -> None:
    """`limit` is the cap in bytes, True for the default, or False for no cache on disk."""
    if not isinstance(limit, int) or limit < 0:
        raise ModelError(f"disk_cache must be True, False or a number of bytes, not {limit!r:.40}")
    if limit and runner:
        folder = CacheFolder(
            storage.cache_folder("prompts"), DEFAULT_LIMIT if limit is True else limit
        )
        engine.tier = DiskCache(engine, folder, runner.window, bool(runner.states))


class _Names:
    """The file names for one prefix."""

    def __init__(self, layout: str, prefix: Prefix) -> None:
        self._prefix, self._keys = prefix, [records.root(layout)]
        self.length = len(prefix.tokens)
        self.pages: list[FileName] = []
        """The names of its full pages."""
        for end in range(PAGE_TOKENS, self.length + 1, PAGE_TOKENS):
            self.pages.append(self.at(end, "page"))
            self._keys.append(self.pages[-1].key)

    def at(self, end: int, kind: str) -> FileName:
        number = pages_for(end) - 1
        tail = self._prefix.key(number * PAGE_TOKENS, end)
        return FileName(records.digest(self._keys[number], tail), end, kind)


class DiskCache:
    def __init__(self, engine: Engine, folder: CacheFolder, window: int, has_states: bool) -> None:
        self._engine, self._folder = engine, folder
        self._window, self._has_states = window, has_states
        self._readers = ThreadPoolExecutor(_READERS, "tokenmill-disk")
        self._queue: deque[tuple[Prefix, float]] = deque(maxlen=_MOST_QUEUED)
        self._changed = threading.Condition()
        self._writing = self._closed = self._warned = False
        self._writer = threading.Thread(target=self._run, name="tokenmill-disk", daemon=True)
        self._writer.start()
        forks.notify_in_child(self)

    def forked(self) -> None:
        self._changed, self._readers = threading.Condition(), ThreadPoolExecutor(_READERS)
        self._queue.clear()
        self._writing = False

    def fetch(self, prefix: Prefix) -> Future[None] | None:
        length = len(prefix.tokens)
        if length < LONG or length - self._engine.cached_length(prefix) <= PAGE_TOKENS:
            return None
        try:
            return self._readers.submit(self._restore, prefix)
        except RuntimeError:  # We are closing, or the interpreter is.
            return None

    def store(self, prefix: Prefix) -> None:
        if len(prefix.tokens) >= LONG:
            with self._changed:
                deadline = time.monotonic() + _PATIENCE
                # With full pages alone, the files of an answer include those of its prompt.
                only_pages = not (self._window or self._has_states)
                if only_pages and self._queue and prefix.extends(self._queue[-1][0]):
                    _, deadline = self._queue.pop()
                self._queue.append((prefix, deadline))
                self._changed.notify_all()

    def flush(self) -> None:
        """Wait until all that was stored is on disk."""
        with self._changed:
            self._changed.wait_for(lambda: not (self._queue or self._writing))

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._changed.notify_all()
        self._readers.shutdown(wait=False)
        if threading.current_thread() is not self._writer:  # A finalizer may run on any thread.
            self._writer.join()

    def _restore(self, prefix: Prefix) -> None:
        names, held = _Names(self._engine.layout, prefix), self._engine.cached_length(prefix)
        if files := self._furthest(names, held):
            pieces = takewhile(bool, self._folder.read_all(files))
            try:
                self._engine.restore(prefix, chain.from_iterable(pieces))
            except ValueError as error:
                log.warning("A prompt in %s is read anew: %s", self._folder.path, error)
            self._folder.touch(files, time.time_ns())

    def _furthest(self, names: _Names, held: int) -> list[FileName]:
        """The files that extend a prefix furthest, given that `held` tokens of it are in memory."""
        first, size = held // PAGE_TOKENS, self._folder.size
        whole = first + sum(1 for _ in takewhile(size, names.pages[first:]))
        ends: Iterable[int] = range(whole * PAGE_TOKENS, held, -PAGE_TOKENS)
        if self._has_states:  # The last token is always computed again, for its logits.
            within = range(held + 1, min((whole + 1) * PAGE_TOKENS, names.length))
            ends = sorted(filter(within.__contains__, self._folder.ends("state")), reverse=True)
        for end in ends:
            pages = names.pages[: end // PAGE_TOKENS]
            seen = first_seen(min(end, names.length - 1), self._window) if self._window else end
            rest = [page._replace(kind="window_page") for page in pages[seen:]]
            rest += [names.at(end, "state")] if self._has_states else []
            if all(map(size, rest)):
                return sorted(pages[first:] + rest, key=lambda name: name.end)
        return []

    def _run(self) -> None:
        while True:
            with self._changed:
                self._writing = False
                self._changed.notify_all()
                self._changed.wait_for(lambda: self._queue or self._closed)
                if not self._queue:
                    return
                self._wait_for_idle_engine(self._queue[0][1])
                (prefix, _), self._writing = self._queue.popleft(), True
            try:
                self._write(prefix)
            except OSError as error:
                if not self._warned:
                    log.warning("Cannot keep prompts in %s: %s", self._folder.path, error.strerror)
                self._warned = True
            except Exception:
                log.exception("a prompt was not kept on disk")

    def _wait_for_idle_engine(self, deadline: float) -> None:
        while self._engine.busy and not self._closed and time.monotonic() < deadline:
            self._changed.wait(_POLL)

    def _write(self, prefix: Prefix) -> None:
        names, now = _Names(self._engine.layout, prefix), time.time_ns()
        there = self._furthest(names, 0)
        self._folder.touch(there, now)
        start = there[-1].end // PAGE_TOKENS if there else 0
        if start == len(names.pages) and not self._has_states:
            return
        room = self._folder.kept - sum(map(self._folder.size, there))
        for pieces in _files(self._engine.export(prefix, start * PAGE_TOKENS)):
            name = names.at(pieces[-1].end, pieces[-1].kind)
            if (room := room - sum(map(records.size_of, pieces))) < 0:
                return  # More would evict the start of this same prompt.
            if not self._folder.size(name):
                self._folder.write(name, pieces)
            self._folder.touch([name], now)


def _files(pieces: Iterable[CachePiece]) -> Iterator[list[CachePiece]]:
    """Group exported pieces by the file that they go in."""
    for _, group in groupby(pieces, lambda piece: pages_for(piece.end)):
        own = list(group)
        pages = [piece for piece in own if piece.kind != "state"]
        yield from ([page] for page in pages if page.end % PAGE_TOKENS == 0)
        for state in (piece for piece in own if piece.kind == "state"):
            lead = [page._replace(end=state.end) for page in pages if state.end % PAGE_TOKENS]
            yield [*lead, state]
