"""The engine's thread. It receives tasks, and repeats one step: schedule, run, advance.

The scheduler makes a batch, the runner computes it, and each sequence's task samples from its rows
and commits them.
"""

import logging
import threading
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Collection, Iterable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import ExitStack
from time import perf_counter
from typing import Any, Protocol, TypeVar

from tokenmill import forks
from tokenmill.engine.delta import Wake
from tokenmill.engine.features.media import MediaEncoder
from tokenmill.engine.request import Client
from tokenmill.engine.scheduling.scheduler import Scheduler
from tokenmill.engine.scheduling.sequence import Sequence
from tokenmill.engine.scheduling.step_time import StepTimeModel, load_of, media_seconds
from tokenmill.engine.stats import Stats
from tokenmill.errors import DeviceError, EngineError, TokenmillError
from tokenmill.runtime.batch import Batch, Entry, Runner, Scores

_log = logging.getLogger(__name__)
_MAX_WORKERS = 1024  # Threads start on demand. With few, slow grammars would hold up quick ones.
_PAUSE_WAIT = 0.001
"""The seconds that a step waits for a new pause to end, so that a quick mask costs no step."""
_POLL = 0.05
"""The seconds between checks for cancellations while every sequence is paused."""
_T = TypeVar("_T")


def now() -> float:
    return perf_counter()


class EngineTask(ABC):
    """A checked request of any kind. All its methods run on the engine's thread."""

    def __init__(self, callback: Callable[[Any], object], client: Client) -> None:
        self._callback, self.client = callback, client
        self.started_at: float | None = None
        """The start of the first step or media encoding that worked on it."""

    @abstractmethod
    def start(self) -> None:
        """Queue its work."""

    @abstractmethod
    def cancel(self) -> None:
        """End early and tell the caller, unless it has already ended."""

    @abstractmethod
    def abort(self) -> None:
        """Release all that it holds, without telling the caller. A step may be half committed."""

    def fail(self, error: BaseException) -> None:
        """Abort, and send the caller the error."""
        if not isinstance(error, TokenmillError):
            _log.error("a request failed", exc_info=error)
            error = EngineError(f"the request failed: {error!r}")
        try:
            self.abort()
        finally:  # Whatever state the cache is in, the caller must not wait for ever.
            self.send([error])

    def send(self, items: Iterable[object]) -> Future[Any] | None:
        """Pass items to the callback, and return any future that it wants the task to wait for."""
        reply = None
        try:
            for item in items:
                reply = self._callback(item)
                if type(reply) is Wake:
                    self.wake_later(reply)
        except TokenmillError:  # The callback refuses more, and has told its reader why.
            self.abort()
        except BaseException:  # Even SystemExit: the other requests need this thread.
            _log.exception("a request was dropped, because its callback raised")
            self.abort()
        return reply if isinstance(reply, Future) else None

    def wake_later(self, wake: Wake) -> None:
        wake.call()


class SequenceTask(EngineTask):
    """A task whose work is sequences in the scheduler."""

    @abstractmethod
    def advance(self, sequence: Sequence, entry: Entry, rows: list[Scores]) -> None:
        """Take what a step computed for one of its sequences, and commit that to the scheduler."""


class EncoderQueue(Protocol):
    """Tasks for an encoder, whose steps alternate with the decoder's."""

    @property
    def tasks(self) -> Collection[EngineTask]: ...

    def step(self) -> None: ...


class EngineLoop:
    def __init__(
        self,
        runner: Runner,
        scheduler: Scheduler,
        step_time: StepTimeModel,
        media: MediaEncoder,
        encoder_queue: EncoderQueue | None,
        totals: Stats,
        closers: Iterable[Callable[[], None]],
    ) -> None:
        """The `closers` are called as the thread ends."""
        self.runner, self.scheduler, self._step_time = runner, scheduler, step_time
        self.totals = totals
        self.stepped_at = 0.0
        """When the runner finished its latest step."""
        self.workers = ThreadPoolExecutor(_MAX_WORKERS, "tokenmill-grammar")
        self._media, self._encoder_queue, self._closers = media, encoder_queue, list(closers)
        self._tasks: dict[Sequence, SequenceTask] = {}
        self._with_hooks: set[Sequence] = set()
        self._paused: dict[Sequence, tuple[Future[Any], Callable[[], None]]] = {}
        self._just_paused: list[Future[Any]] = []
        self.wakes: list[Wake] = []
        """For the readers of the latest step's deltas."""

        # The only attributes that other threads change. They hold `wake`, except to cancel.
        self.wake = threading.Condition()
        self.arrivals: deque[EngineTask] = deque()
        self.cancels: deque[EngineTask] = deque()
        self._calls: deque[tuple[Callable[[], Any], Future[Any]]] = deque()
        self.closed = False
        self._close_reason = "the model was closed"
        forks.notify_in_child(self)

        # A daemon, or an engine left open would keep the interpreter from exiting.
        self.thread = threading.Thread(target=self._run, name="tokenmill-engine", daemon=True)
        self.thread.start()

    # For any thread.

    @property
    def encoder_tasks(self) -> Collection[EngineTask]:
        return self._encoder_queue.tasks if self._encoder_queue else ()

    def post(self, task: EngineTask) -> None:
        self._post(self.arrivals, task)

    def call(self, function: Callable[[], _T]) -> _T:
        """Run a function on the engine's thread between two steps, and wait for its result."""
        if threading.current_thread() is self.thread:
            raise EngineError("the cache cannot be reached from within a step")
        done: Future[_T] = Future()
        self._post(self._calls, (function, done))
        return done.result()

    def close(self) -> None:
        with self.wake:
            self.closed = True
            self.wake.notify()
        if threading.current_thread() is not self.thread:
            self.thread.join()

    def check_open(self) -> None:
        if self.closed:
            raise EngineError(self._close_reason)

    def forked(self) -> None:
        """Close the engine in a forked child: the thread is gone, and may have held the lock."""
        self.wake, self.closed, self._close_reason = threading.Condition(), True, forks.MESSAGE

    def _post(self, queue: deque[_T], item: _T) -> None:
        with self.wake:
            self.check_open()
            queue.append(item)
            self.wake.notify()

    def _notify(self, _: object) -> None:
        with self.wake:
            self.wake.notify()

    # For tasks, on the engine's thread.

    def register(self, sequence: Sequence, task: SequenceTask) -> None:
        """Route a sequence's results to a task, which adds it to the scheduler when it is due."""
        self._tasks[sequence], sequence.client = task, task.client
        if sequence.hooks:
            self._with_hooks.add(sequence)

    def remove(self, sequence: Sequence, *, failed: bool) -> None:
        del self._tasks[sequence]
        self._with_hooks.discard(sequence)
        self._paused.pop(sequence, None)
        self.scheduler.remove(sequence, failed=failed)

    def pause(self, sequence: Sequence, until: Future[Any], then: Callable[[], None]) -> None:
        """Pause a sequence, and call `then` on the engine's thread once `until` is done."""
        self.scheduler.pause(sequence)
        self._paused[sequence] = until, then
        until.add_done_callback(self._notify)
        self._just_paused.append(until)

    def wake_readers(self) -> None:
        while self.wakes:
            self.wakes.pop().call()

    # The thread itself.

    def _run(self) -> None:
        with ExitStack() as closers:
            for close in self._closers:
                closers.callback(close)
            closers.callback(self.workers.shutdown, wait=False)
            closers.callback(self.wake_readers)
            closers.callback(lambda: self._fail(self._all_tasks(), self._close_reason))
            closers.callback(self._receive)
            try:
                self._serve()
            except BaseException as error:
                self._close_reason = f"the model has failed, and must be loaded again: {error!r}"
                self.close()
                raise

    def _serve(self) -> None:
        """Run until the engine is closed, its device fails, or cleaning up after a step fails."""
        scheduler, encoder = self.scheduler, self._encoder_queue
        while not self.closed:
            try:
                pending = self.arrivals or self.cancels or self._paused or self._calls
                if pending or not scheduler.decoding or (encoder and encoder.tasks):
                    scheduler.scheduled = []
                    self._receive()
                    self.wake_readers()
                    if encoder and encoder.tasks and not self.closed:
                        encoder.step()
                    if not scheduler.busy or self.closed:
                        continue
                self._step()
            except DeviceError as error:
                # The caches are gone with it. Closing first lets a retry find the model dead.
                _log.error("%s", error)
                self._close_reason = f"{error}. The model must be loaded again"
                self.close()
                self._fail(self._all_tasks(), self._close_reason, DeviceError)
            except BaseException as error:  # A Rust library's panic is not an Exception.
                _log.exception("a step failed")
                # The batch may have had to copy a page for a prompt at a bidirectional span.
                spoilt = scheduler.scheduled + [s for s in scheduler.blocked if s.bidirectional]
                scheduled = [self._tasks[s] for s in spoilt if s in self._tasks]
                self._fail(scheduled or self._all_tasks(), f"a step failed: {error!r}")

    def _receive(self) -> None:
        """Wait for work, and handle new tasks, cancellations, calls and pauses that have ended."""
        self.wake_readers()
        if self._just_paused:
            wait(self._just_paused, _PAUSE_WAIT)
            self._just_paused = []
        with self.wake:
            while not self._has_work():
                self.wake.wait(_POLL if self._paused else None)
            # Counted under the lock, so that no cancellation is seen before its request.
            arrivals, cancels, calls = len(self.arrivals), len(self.cancels), len(self._calls)
        for _ in range(arrivals):
            try:
                self.arrivals[0].start()
            except Exception as error:
                self.arrivals[0].fail(error)
            finally:  # It counts as waiting until the scheduler has it.
                self.arrivals.popleft()
        for _ in range(cancels):
            self.cancels.popleft().cancel()
        for _ in range(calls):
            function, done = self._calls.popleft()
            try:
                done.set_result(function())
            except Exception as error:
                done.set_exception(error)
        for sequence in [sequence for sequence, (work, _) in self._paused.items() if work.done()]:
            if sequence in self._paused:  # Another choice may just have failed its request.
                self._paused.pop(sequence)[1]()

    def _has_work(self) -> bool:
        if self.scheduler.busy or self.arrivals or self.cancels or self._calls or self.closed:
            return True
        return bool(self.encoder_tasks) or any(work.done() for work, _ in self._paused.values())

    def _step(self) -> None:
        scheduler, totals = self.scheduler, self.totals
        started = perf_counter()
        batch = scheduler.schedule()
        if entries := batch.entries:
            if self._with_hooks:
                batch.entries = self._prepare(batch)
            if self.wakes:
                batch.meanwhile = self.wake_readers
            scheduled = perf_counter()
            outputs = self.runner.run(batch)
            stepped = perf_counter()
            self.wake_readers()  # if the runner has not

            rows, depth = load_of(batch.entries)
            self._step_time.observe(rows, depth, stepped - scheduled)
            totals.steps += 1
            totals.entries += len(entries)
            totals.computed_tokens += rows
            totals.runner_seconds += stepped - scheduled
            totals.step_seconds += stepped - started
            if scheduler.decoding:
                totals.token_gap.observe(stepped - self.stepped_at, len(scheduler.decoding))
            self.stepped_at = stepped

            for sequence, entry, scores in zip(scheduler.scheduled, entries, outputs, strict=True):
                # Another choice may just have failed its request.
                if task := self._tasks.get(sequence):
                    if task.started_at is None:
                        task.started_at = started
                    task.advance(sequence, entry, scores)
            totals.step_seconds += perf_counter() - stepped
        elif batch.copies or batch.window_copies:  # for a prompt that starts within a picture
            self.runner.run(batch)
        # A cancellation may make the work needless.
        if (scheduler.blocked or self._media.busy) and not self.cancels:
            self._encode_media(perf_counter() - started)

    def _prepare(self, batch: Batch) -> list[Entry]:
        """The batch's entries as the sequences' hooks want the runner to see them."""
        entries = []
        for sequence, entry in zip(self.scheduler.scheduled, batch.entries, strict=True):
            for hook in sequence.hooks:
                entry = hook.prepare(sequence, entry, batch)
            entries.append(entry)
        return entries

    def _encode_media(self, step_seconds: float) -> None:
        """Work for a while on the media that kept prompts out of the step."""
        self.wake_readers()
        started = perf_counter()
        end = started + media_seconds(step_seconds, decoding=bool(self.scheduler.decoding))
        served = self._media.work(self.scheduler.blocked, lambda: perf_counter() < end)
        for sequence, result in served:
            if task := self._tasks.get(sequence):
                if task.started_at is None:
                    task.started_at = started
                if isinstance(result, Exception):
                    task.fail(result)
                elif result is not None:
                    self.totals.computed_tokens += len(result.tokens)
                    task.advance(sequence, result, [])

    def _all_tasks(self) -> list[EngineTask]:
        return [*self._tasks.values(), *self.encoder_tasks]

    def _fail(
        self, tasks: Iterable[EngineTask], message: str, kind: type[EngineError] = EngineError
    ) -> None:
        with ExitStack() as each:  # Every task is told, even if one raises.
            for task in reversed(dict.fromkeys(tasks)):
                each.callback(task.fail, kind(message))
