"""An answer on its way from the engine's thread to a reader, who blocks or awaits.

A thread that wakes takes a core from the kernels. So a reader is woken only when there is
something that it wants: one who waits for the whole answer sleeps until its end.
"""

import threading
import weakref
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING, Self

from tokenmill.engine import Delta, FinishReason, Request, Usage
from tokenmill.errors import EngineError, TokenmillError

if TYPE_CHECKING:
    from tokenmill.library.model import Model


@dataclass(frozen=True, slots=True)
class Answer:
    text: str
    token_ids: list[int]
    finish_reason: FinishReason
    usage: Usage


class _Inbox:
    """What the engine has sent and the one reader has not taken yet."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._deltas: deque[Delta] = deque()
        self._error: TokenmillError | None = None
        self._ended = False
        self._wake: Callable[[], object] | None = None
        self._wants_whole = False

    def put(self, item: Delta | TokenmillError) -> None:
        with self._lock:
            if isinstance(item, Delta):
                self._deltas.append(item)
                self._ended = item.finish_reason is not None
            else:
                self._error, self._ended = item, True
            wake = self._wake
            if wake is None or (self._wants_whole and not self._ended):
                return
            self._wake = None
        wake()

    def must_wait(self, wake: Callable[[], object], *, whole: bool) -> bool:
        """If there is nothing to take yet, `wake` will be called once there is."""
        with self._lock:
            if self._ended or (self._deltas and not whole):
                return False
            self._wake, self._wants_whole = wake, whole
            return True

    def take(self) -> Delta | None:
        """All that is waiting as one delta, so that a slow reader catches up. None at the end."""
        if not self._deltas:
            error, self._error = self._error, None
            if error is not None:
                raise error
            return None
        if len(self._deltas) == 1:
            return self._deltas.popleft()
        deltas = [self._deltas.popleft() for _ in range(len(self._deltas))]
        ids = [token for delta in deltas for token in delta.token_ids]
        last = deltas[-1]
        text = "".join(delta.text for delta in deltas)
        return Delta(last.index, ids, text, last.finish_reason, last.usage)

    def take_answer(self) -> Answer:
        rest = self.take()
        if rest is None or rest.finish_reason is None or rest.usage is None:
            raise self._error or EngineError("this stream has already been read to its end")
        return Answer(rest.text, rest.token_ids, rest.finish_reason, rest.usage)


class _Submitted:
    def __init__(self, model: "Model", request: Request) -> None:
        self._model = model  # A model that nobody refers to closes itself.
        self._inbox = _Inbox()
        # The engine holds the inbox alone, so a stream that its reader drops is collected.
        self._cancel = weakref.finalize(self, model.engine.submit(request, self._inbox.put).cancel)

    def close(self) -> None:
        """Cancel the request, from any thread. Its reader gets a last delta, "cancelled"."""
        self._cancel()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class Stream(_Submitted):
    """The deltas of one answer. Closing or dropping the stream cancels its request."""

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Delta:
        self._wait(whole=False)
        if (delta := self._inbox.take()) is None:
            raise StopIteration
        return delta

    def answer(self) -> Answer:
        """Wait for the end, and return all that has not been read."""
        self._wait(whole=True)
        return self._inbox.take_answer()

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

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Delta:
        await self._wait(whole=False)
        if (delta := self._inbox.take()) is None:
            raise StopAsyncIteration
        return delta

    async def answer(self) -> Answer:
        """Wait for the end, and return all that has not been read."""
        await self._wait(whole=True)
        return self._inbox.take_answer()

    async def aclose(self) -> None:
        self.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        self.close()

    async def _wait(self, *, whole: bool) -> None:
        import asyncio  # Slow to import, and a caller that awaits has it already.

        loop = asyncio.get_running_loop()
        woken = loop.create_future()

        def resolve() -> None:
            if not woken.cancelled():
                woken.set_result(None)

        def wake() -> None:
            with suppress(RuntimeError):  # The loop has closed, so nobody is waiting.
                loop.call_soon_threadsafe(resolve)

        try:
            if self._inbox.must_wait(wake, whole=whole):
                await woken
        except BaseException:
            self.close()
            raise
