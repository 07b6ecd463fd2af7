"""An answer on its way from the engine's thread to a reader, who blocks or awaits.

A thread that wakes takes a core from the kernels. So a reader is woken only when there is
something that it wants: one who waits for the whole answer sleeps until its end.
"""

import threading
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future as ThreadFuture
from functools import partial
from typing import TYPE_CHECKING, Self

from tokenmill import engine
from tokenmill.errors import EngineError, TokenmillError
from tokenmill.library.planning import Plan
from tokenmill.library.results import Answer, Delta, make_answer, merge
from tokenmill.library.translation import Translator

if TYPE_CHECKING:
    from asyncio import AbstractEventLoop, Future

    from tokenmill.library.model import Model


_MOST_UNREAD = 1024
"""Deltas, at which an answer that no context limits waits for its reader."""


class _Inbox:
    """What the engine has sent and the one reader has not taken yet."""

    def __init__(self, *, endless: bool) -> None:
        self._endless = endless
        self._caught_up: ThreadFuture[None] | None = None
        self._lock = threading.Lock()
        self._deltas: deque[engine.Delta] = deque()
        self._error: TokenmillError | None = None
        self._ended = False
        self._wake: Callable[[], object] | None = None
        self._wants_whole = False

    def put(self, item: engine.Delta | TokenmillError) -> ThreadFuture[None] | None:
        with self._lock:
            if isinstance(item, engine.Delta):
                self._deltas.append(item)
                self._ended = item.usage is not None
            else:
                self._error, self._ended = item, True
            wake = self._wake
            if wake is None:
                if self._endless and len(self._deltas) >= _MOST_UNREAD:
                    self._caught_up = self._caught_up or ThreadFuture()
                return self._caught_up
            if self._wants_whole and not self._ended:
                return None
            self._wake = None
        wake()
        return None

    def must_wait(self, wake: Callable[[], object], *, whole: bool) -> bool:
        """If there is nothing to take yet, `wake` will be called once there is."""
        with self._lock:
            if self._ended or (self._deltas and not whole):
                return False
            self._wake, self._wants_whole = wake, whole
            caught_up, self._caught_up = self._caught_up, None
        if caught_up:
            caught_up.set_result(None)
        return True

    def take(self) -> list[engine.Delta]:
        """All that is waiting: nothing at the end. An error comes after the deltas before it."""
        if len(self._deltas) == 1:
            return [self._deltas.popleft()]
        if not self._deltas:
            error, self._error = self._error, None
            if error is not None:
                raise error
        return [self._deltas.popleft() for _ in range(len(self._deltas))]


class _Submitted:
    def __init__(self, model: "Model", plan: Plan) -> None:
        self.prompt_ids, self.options = plan.prompt_ids, plan.options
        self.model = model  # A model that nobody refers to closes itself.
        self._schema, self._request = plan.schema, plan.request
        self._translate = Translator(plan.new_parser, model._tokenizer)
        self._inbox = _Inbox(endless=plan.request.context_shift)
        self._ready: deque[Delta] = deque()
        # The engine holds the inbox alone, so a stream that its reader drops is collected.
        ticket = model.engine.submit(plan.request, self._inbox.put)
        self._cancel = weakref.finalize(self, ticket.cancel)

    def prefix(self) -> engine.Prefix:
        """What the prompt's cache is known by."""
        return self.model.engine.prefix(self._request)

    def close(self) -> None:
        """Cancel the request, from any thread. Its reader gets a last delta, "cancelled"."""
        self._cancel()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _collect(self) -> None:
        """Make one delta for each choice of all that is waiting, so a slow reader catches up."""
        for raw in self._inbox.take():
            self._ready.append(self._translate(raw))
        if len(self._ready) > 1:
            by_choice: dict[int, list[Delta]] = {}
            for delta in self._ready:  # Progress stays apart, and first.
                by_choice.setdefault(-1 if delta.progress else delta.index, []).append(delta)
            deltas = sorted(map(merge, by_choice.values()), key=lambda d: d.usage is not None)
            self._ready = deque(deltas)

    def _take_delta(self) -> Delta:
        self._schema = None  # The rest of a text cannot be parsed alone.
        return self._ready.popleft()

    def _take_answer(self) -> Answer:
        self._collect()
        deltas, self._ready = [delta for delta in self._ready if not delta.progress], deque()
        if not deltas or deltas[-1].usage is None:
            self._inbox.take()  # It raises the error that ended the request, if one did.
            raise EngineError("this stream has already been read to its end")
        return make_answer(deltas, self._schema)


class Stream(_Submitted):
    """The deltas of one answer. Closing or dropping the stream cancels its request."""

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Delta:
        if not self._ready:
            self._wait(whole=False)
            self._collect()
        if not self._ready:
            raise StopIteration
        return self._take_delta()

    def answer(self) -> Answer:
        """Wait for the end, and return all that has not been read."""
        self._wait(whole=True)
        return self._take_answer()

    def _unparsed(self) -> Iterator[engine.Delta]:
        """For a reader who translates the deltas itself."""
        self._wait(whole=False)
        while deltas := self._inbox.take():
            yield from deltas
            self._wait(whole=False)

    def _wait(self, *, whole: bool) -> None:
        asleep = threading.Lock()
        asleep.acquire()
        try:
            if self._inbox.must_wait(asleep.release, whole=whole):
                asleep.acquire()
        except BaseException:  # Ctrl-C. Its traceback could keep this stream alive for long.
            self.close()
            raise


class AsyncStream(_Submitted):
    """A `Stream` for asyncio. Cancelling the task that awaits it cancels the request too."""

    _loop: "AbstractEventLoop | None" = None

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Delta:
        if not self._ready:
            await self._wait(whole=False)
            self._collect()
        if not self._ready:
            raise StopAsyncIteration
        return self._take_delta()

    async def answer(self) -> Answer:
        """Wait for the end, and return all that has not been read."""
        await self._wait(whole=True)
        return self._take_answer()

    async def aclose(self) -> None:
        self.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        self.close()

    async def _wait(self, *, whole: bool) -> None:
        # This runs for each token, after the kernels have emptied the CPU's caches: keep it short.
        if self._loop is None or not self._loop.is_running():
            import asyncio  # Slow to import, and a caller that awaits has it already.

            self._loop = asyncio.get_running_loop()
        woken = self._loop.create_future()
        try:
            if self._inbox.must_wait(partial(_wake, self._loop, woken), whole=whole):
                await woken
        except BaseException:
            self.close()
            raise


def _wake(loop: "AbstractEventLoop", woken: "Future[None]") -> None:
    try:  # noqa: SIM105, since `suppress` costs three calls
        loop.call_soon_threadsafe(_resolve, woken)
    except RuntimeError:  # The loop has closed, so nobody is waiting.
        pass


def _resolve(woken: "Future[None]") -> None:
    if not woken.cancelled():
        woken.set_result(None)
