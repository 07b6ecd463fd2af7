"""Carries an answer's deltas from the engine's thread to their reader, who blocks or awaits.

A thread that wakes takes a core from the kernels. So a reader is woken only when there is something
that it wants: one that waits for the whole answer sleeps until the end.
"""

import threading
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from functools import partial
from typing import TYPE_CHECKING, Self

from tokenmill import budget, forks
from tokenmill.engine import Cancel, Delta, Prefix, Request, Wake, footprint
from tokenmill.errors import EngineError, RequestError, TokenmillError
from tokenmill.library.base import ModelBase
from tokenmill.library.generation.planning import Plan
from tokenmill.library.generation.results import Answer, DeltaParser, make_answer, merge

if TYPE_CHECKING:
    import asyncio


_MAX_UNREAD_DELTAS = 1024
"""With `context_shift` an answer can be endless, so it pauses at this many unread deltas."""
MAX_ENDLESS_BYTES = 128 << 20
"""The most that such an answer may grow to with no `max_tokens`, unless it is streamed."""
_RESERVE_STEP = 16 << 10  # bytes that are reserved at a time
_JOINED_TOKENS = 256  # A delta stops growing at this size, since appending copies its text.


class DeltaQueue:
    """The deltas that the engine has sent and the reader has not taken, counted in the budget."""

    def __init__(self, request: Request, memory: budget.Reservation) -> None:
        self._endless = request.context_shift
        self._unlimited = self._endless and request.max_tokens is None
        self._caught_up: Future[None] | None = None
        self._lock = threading.Lock()
        self._deltas: deque[Delta] = deque()
        self._error: TokenmillError | None = None
        self._ended = False
        self._wake: Callable[[], object] | None = None
        self._wants_whole = self._released = False

        self._logprob_bytes = footprint.of_logprobs(request.logprobs)
        scored = footprint.of_logprobs(request.prompt_logprobs) * len(request.prompt) * request.n
        self.memory = memory
        memory.resize(scored)
        # Bytes that count until the request ends (the engine keeps every token), and bytes that
        # count until the reader takes them.
        self._lasting, self._unread = scored, 0
        # Each choice's latest delta, which `_join` appends to while the whole answer is awaited.
        self._open: dict[int, Delta] = {}
        forks.notify_in_child(self)

    def put(self, item: Delta | TokenmillError) -> Future[None] | Wake | None:
        """The engine calls this with each delta, or with the error that ends the request.

        It raises if the budget cannot hold the delta, which ends the request. If it returns a
        future, the engine pauses the request until that is done.
        """
        with self._lock:
            refusal = None
            if isinstance(item, Delta):
                try:
                    self._add(item)
                except TokenmillError as error:
                    refusal = item = error
                    self._deltas.clear()
                    self._open.clear()
                    self.memory.release()
            if not isinstance(item, Delta):
                self._error, self._ended = item, True
            wake = self._wake
            if not self._ended:
                if wake is None:
                    if self._endless and len(self._deltas) >= _MAX_UNREAD_DELTAS:
                        self._caught_up = self._caught_up or Future()
                    return self._caught_up
                if self._wants_whole:
                    return None
                self._wake = None
                return Wake(wake)
            self._wake = None
        if wake:
            wake()
        if refusal:
            raise refusal
        return None

    def must_wait(self, wake: Callable[[], object], *, whole: bool) -> bool:
        """Whether there is nothing to take yet. If so, `wake` is called once there is.

        With `whole`, the reader wants nothing before the end of the answer.
        """
        with self._lock:
            if self._ended or (self._deltas and not whole):
                return False
            self._wake, self._wants_whole = wake, whole
            caught_up, self._caught_up = self._caught_up, None
        if caught_up:
            caught_up.set_result(None)
        return True

    def take(self) -> list[Delta]:
        """All the waiting deltas, or none after the end. An error is raised once they are taken."""
        with self._lock:
            deltas, self._unread = [*self._deltas], 0
            self._deltas.clear()
            self._open.clear()
            if not deltas and (error := self._error):
                self._error = None
                raise error
        return deltas

    def release(self) -> None:
        """Release the memory once the reader is gone. It skips `_lock`, for finalizers' sake."""
        self._released = True
        self.memory.release()

    def forked(self) -> None:
        self._lock, self._caught_up = threading.Lock(), None
        if not self._ended:
            self._error, self._ended = EngineError(forks.MESSAGE), True

    def _add(self, delta: Delta) -> None:
        tokens = len(delta.token_ids)
        self._lasting += footprint.TOKEN * tokens
        self._unread += self._logprob_bytes * tokens + footprint.CHARACTER * len(delta.text)
        if not (self._wants_whole and self._join(delta)):
            self._deltas.append(delta)
            self._unread += footprint.DELTA
        self._ended = delta.usage is not None
        if (size := self._lasting + self._unread) > self.memory.size and not self._released:
            if self._unlimited and self._wants_whole and size > MAX_ENDLESS_BYTES:
                raise RequestError(
                    f"the answer has grown past {MAX_ENDLESS_BYTES >> 20} MiB with no end: "
                    "give max_tokens, or stream it"
                )
            # Text is small, so it may overdraw the budget: later requests must not end an answer
            # that is under way. Logprobs are large, and may not.
            self.memory.resize(size + min(size, _RESERVE_STEP), overdraw=not self._logprob_bytes)

    def _join(self, delta: Delta) -> bool:
        """Append a delta to its choice's latest one if possible, and tell whether it was."""
        if delta.finish_reason or delta.progress:
            return False
        last = self._open.get(delta.index)
        if last is None or len(last.token_ids) >= _JOINED_TOKENS:
            self._open[delta.index] = delta
            return False
        last.token_ids += delta.token_ids
        last.text += delta.text
        if last.logprobs is not None:
            last.logprobs += delta.logprobs or []
        return True


class _StreamBase:
    """What `Stream` and `AsyncStream` share. Making one submits its request."""

    def __init__(self, model: ModelBase, plan: Plan) -> None:
        self.prompt_ids, self.options, self.left_out = plan.prompt_ids, plan.options, plan.left_out
        self.model = model  # Keep the model alive: it closes when it is garbage collected.
        self._schema, self._request = plan.schema, plan.request
        self._parse = DeltaParser(plan.new_parser, model._tokenizer)
        self._queue = DeltaQueue(plan.request, model._reserve(0, "its logprobs and unread tokens"))
        self._ready: deque[Delta] = deque()
        # The engine refers only to the queue, so a dropped stream is collected, which cancels it.
        with self._queue.memory.released_on_error():
            cancel = model.engine.submit(plan.request, self._queue.put)
        self._cancel = weakref.finalize(self, _abandon, cancel, self._queue)

    def prefix(self) -> Prefix:
        """The key of the prompt in the KV cache."""
        return self.model.engine.prefix(self._request)

    def close(self) -> None:
        """Cancel the request, from any thread. Its reader gets a last delta, "cancelled"."""
        self._cancel()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _collect(self) -> None:
        """Merge all that is waiting into one delta for each choice, so a slow reader catches up."""
        self._ready.extend(map(self._parse, self._queue.take()))
        if len(self._ready) > 1:
            by_choice: dict[int, list[Delta]] = {}
            for delta in self._ready:  # Progress is not merged with text, and comes first.
                by_choice.setdefault(-1 if delta.progress else delta.index, []).append(delta)
            deltas = sorted(map(merge, by_choice.values()), key=lambda d: d.usage is not None)
            self._ready = deque(deltas)

    def _take_delta(self) -> Delta:
        # `answer` would have only the rest of the JSON, which cannot be parsed.
        self._schema = None
        return self._ready.popleft()

    def _take_answer(self) -> Answer:
        self._collect()
        deltas, self._ready = [delta for delta in self._ready if not delta.progress], deque()
        if not deltas or deltas[-1].usage is None:
            self._queue.take()  # It raises the error that ended the request, if one did.
            raise EngineError("this stream has already been read to its end")
        return make_answer(deltas, self._schema, self.left_out)


class Stream(_StreamBase):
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

    def _unparsed(self) -> Iterator[Delta]:
        """The engine's raw deltas, for a reader that calls `_parse` itself."""
        self._wait(whole=False)
        while deltas := self._queue.take():
            yield from deltas
            self._wait(whole=False)

    def _wait(self, *, whole: bool) -> None:
        asleep = threading.Lock()
        asleep.acquire()
        try:
            if self._queue.must_wait(asleep.release, whole=whole):
                asleep.acquire()
        except BaseException:  # Ctrl-C, whose traceback could keep the request running.
            self.close()
            raise


class AsyncStream(_StreamBase):
    """A `Stream` for asyncio. Cancelling the task that awaits it cancels the request too."""

    _loop: "asyncio.AbstractEventLoop | None" = None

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
        # This runs for each token, after the kernels have flushed the CPU's caches. Keep it short.
        if self._loop is None or not self._loop.is_running():
            import asyncio  # Slow to import, and a caller that awaits has it already.

            self._loop = asyncio.get_running_loop()
        woken = self._loop.create_future()
        try:
            if self._queue.must_wait(partial(_wake, self._loop, woken), whole=whole):
                await woken
        except BaseException:
            self.close()
            raise


def _abandon(cancel: Cancel, queue: DeltaQueue) -> None:
    cancel()
    queue.release()


def _wake(loop: "asyncio.AbstractEventLoop", woken: "asyncio.Future[None]") -> None:
    try:  # noqa: SIM105, since `suppress` costs three calls
        loop.call_soon_threadsafe(_resolve, woken)
    except RuntimeError:  # The loop has closed, so nobody is waiting.
        pass


def _resolve(woken: "asyncio.Future[None]") -> None:
    if not woken.cancelled():
        woken.set_result(None)
