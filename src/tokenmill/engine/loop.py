"""The engine's thread: it takes requests in, runs steps, and hands deltas out."""

import atexit
import logging
import threading
from collections import deque
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from dataclasses import dataclass
from time import perf_counter

from tokenmill.backends.batch import Runner
from tokenmill.engine.answer import Answer, Sink
from tokenmill.engine.cache import Cache
from tokenmill.engine.draft_model import DraftModel
from tokenmill.engine.pacing import Pace, load_of
from tokenmill.engine.request import Delta, Request
from tokenmill.engine.scheduler import Scheduler
from tokenmill.engine.sequence import Sequence
from tokenmill.engine.speculation import Speculator
from tokenmill.errors import ContextLengthError, EngineError, ModelError, RequestError
from tokenmill.text import TextStream, Tokenizer

_log = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class Ticket:
    cancel: Callable[[], None]
    """Ends the request as "cancelled", unless it has ended. For any thread, at any time."""


@dataclass(frozen=True, slots=True)
class Stats:
    """The state of an engine, and its totals since it started."""

    running: int
    waiting: int
    pages_in_use: int
    """Held by requests. Pages that are only cached do not count."""
    window_pages_in_use: int
    states_in_use: int
    steps: int
    computed_tokens: int
    preemptions: int
    runner_seconds: float
    step_seconds: float
    """The runner's time, and all that the engine and its sinks spend around it."""


class Engine:
    """Serves any number of requests on one thread. Closing it closes its runners."""

    def __init__(
        self,
        runner: Runner,
        tokenizer: Tokenizer,
        end_tokens: Iterable[int],
        *,
        speculate: bool = True,
        draft: Runner | None = None,
    ) -> None:
        if draft and not speculate:
            raise ModelError("a draft model is of no use with speculation turned off")
        if draft and draft.vocab_size != runner.vocab_size:
            raise ModelError(
                f"the draft model has a vocabulary of {draft.vocab_size} tokens, "
                f"but the model has {runner.vocab_size}"
            )
        self._runner, self._draft = runner, draft
        self._tokenizer, self._end_tokens = tokenizer, frozenset(end_tokens)
        cache, self._pace = Cache(runner, self._end_tokens), Pace()
        self._context = cache.context
        model = DraftModel(draft, self._end_tokens, self._pace) if draft else None
        speculator = Speculator(self._pace, model) if speculate else None
        self._scheduler = Scheduler(cache, runner.max_rows, self._pace, speculator)
        self._answers: dict[Sequence, Answer] = {}
        self._steps = self._computed_tokens = 0
        self._runner_seconds = self._step_seconds = 0.0

        # Other threads write only to these.
        self._wake = threading.Condition()
        self._arrivals: deque[Answer] = deque()
        self._cancels: deque[Sequence] = deque()
        self._closed = False

        # A daemon, or an engine left open would keep the interpreter from exiting. It is stopped
        # at exit all the same, so that no kernel is running when its memory goes.
        self._thread = threading.Thread(target=self._run, name="tokenmill-engine", daemon=True)
        self._thread.start()
        atexit.register(self.close)

    def submit(self, request: Request, sink: Sink) -> Ticket:
        """Queue a request. `sink` gets its deltas, or an error in place of the last one.

        The sink runs on the engine's thread, so it should only hand over. If it raises, its
        request is dropped.
        """
        prompt, vocab_size = request.prompt, self._runner.vocab_size
        if len(prompt) >= self._context:
            raise ContextLengthError(len(prompt), self._context)
        for token in (min(prompt), max(prompt)):
            if not 0 <= token < vocab_size:
                raise RequestError(
                    f"token id {token} is outside the vocabulary (0 to {vocab_size - 1})"
                )
        sequence = Sequence(request, vocab_size, self._context)
        text = TextStream(self._tokenizer, request.stop, starts_text=request.starts_text)
        end_tokens = frozenset() if request.ignore_eos else self._end_tokens
        with self._wake:
            if self._closed:
                raise EngineError("the model is closed")
            self._arrivals.append(Answer(sequence, text, end_tokens, sink))
            self._wake.notify()
        # No lock, so that a finalizer may cancel. While the request lives, the thread is awake.
        return Ticket(lambda: self._cancels.append(sequence))

    def stats(self) -> Stats:
        scheduler, cache = self._scheduler, self._scheduler.cache
        return Stats(
            running=len(scheduler.streams) + len(scheduler.reading),
            waiting=len(self._arrivals) + len(scheduler.waiting),
            pages_in_use=len(cache.pool.holders),
            window_pages_in_use=len(cache.windows.pool.holders) if cache.windows else 0,
            states_in_use=len(cache.states.pool.holders) if cache.states else 0,
            steps=self._steps,
            computed_tokens=self._computed_tokens,
            preemptions=scheduler.preemptions,
            runner_seconds=self._runner_seconds,
            step_seconds=self._step_seconds,
        )

    def close(self) -> None:
        """End every request with an EngineError, once the present step is over."""
        with self._wake:
            self._closed = True
            self._wake.notify()
        if threading.current_thread() is not self._thread:
            self._thread.join()
            atexit.unregister(self.close)

    def _run(self) -> None:
        with ExitStack() as runners:
            for runner in filter(None, (self._runner, self._draft)):
                runners.callback(runner.close)
            while not self._closed:
                if self._arrivals or self._cancels or not self._answers:
                    self._receive()
                    if not self._answers or self._closed:
                        continue
                try:
                    self._step()
                except Exception as error:
                    _log.exception("a step failed")
                    planned = [s for s in self._scheduler.planned if s in self._answers]
                    self._fail(planned or list(self._answers), f"a step failed: {error!r}")
            self._receive()
            self._fail(list(self._answers), "the model was closed")

    def _receive(self) -> None:
        with self._wake:
            while not (self._answers or self._arrivals or self._closed):
                self._wake.wait()
            # Counted under the lock, so that no cancellation is seen before its request.
            arrivals, cancels = len(self._arrivals), len(self._cancels)
        for _ in range(arrivals):
            answer = self._arrivals[0]
            self._answers[answer.sequence] = answer
            self._scheduler.add(answer.sequence)
            self._arrivals.popleft()
        for _ in range(cancels):
            if cancelled := self._answers.get(self._cancels.popleft()):
                self._deliver(cancelled, cancelled.finish("cancelled", Delta(0, [], "")))

    def _step(self) -> None:
        scheduler = self._scheduler
        started = perf_counter()
        batch = scheduler.plan()
        planned = perf_counter()
        outputs = self._runner.run(batch)
        seconds = perf_counter() - planned

        rows, depth = load_of(batch.entries)
        self._pace.learn(rows, depth, seconds)
        self._steps += 1
        self._computed_tokens += rows
        self._runner_seconds += seconds
        self._step_seconds += planned - started + seconds

        for sequence, entry, scores in zip(scheduler.planned, batch.entries, outputs, strict=True):
            answer = self._answers[sequence]
            delta = answer.extend(entry, scores)
            scheduler.commit(sequence, entry)
            if delta.token_ids or delta.text or delta.finish_reason:
                self._deliver(answer, delta)
        self._step_seconds += perf_counter() - planned - seconds

    def _fail(self, sequences: list[Sequence], message: str) -> None:
        for sequence in sequences:
            self._deliver(self._answers[sequence], EngineError(message))

    def _deliver(self, answer: Answer, news: Delta | EngineError) -> None:
        # The pages go first, so that whoever hears of the end finds them free.
        if isinstance(news, EngineError) or news.finish_reason:
            self._remove(answer.sequence, failed=isinstance(news, EngineError))
        try:
            answer.sink(news)
        except BaseException:  # Even SystemExit: the other requests need this thread.
            _log.exception("a request was dropped, because its sink raised")
            if answer.sequence in self._answers:
                self._remove(answer.sequence, failed=False)

    def _remove(self, sequence: Sequence, *, failed: bool) -> None:
        del self._answers[sequence]
        self._scheduler.remove(sequence, failed=failed)
