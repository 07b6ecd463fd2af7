"""The engine's thread: it takes requests in, runs steps, and hands deltas out."""

import atexit
import logging
import threading
from collections import deque
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import ExitStack
from dataclasses import dataclass
from time import perf_counter

from tokenmill.backends.batch import Entry, Runner, Scores
from tokenmill.engine.answer import Answer
from tokenmill.engine.cache import Cache
from tokenmill.engine.draft_model import DraftModel
from tokenmill.engine.grammar import Compiler
from tokenmill.engine.job import Job, Sink, make_answer
from tokenmill.engine.pacing import Pace, load_of
from tokenmill.engine.request import Delta, Request
from tokenmill.engine.resized import Resized
from tokenmill.engine.scheduler import Scheduler
from tokenmill.engine.sequence import Sequence
from tokenmill.engine.speculation import Speculator
from tokenmill.engine.stats import Stats
from tokenmill.errors import (
    ContextLengthError,
    EngineError,
    ModelError,
    RequestError,
    TokenmillError,
)
from tokenmill.text import StopMatcher, Tokenizer

_log = logging.getLogger(__name__)
_MOST_WORKERS = 1024  # They start as needed. With few, slow grammars would hold up quick ones.
_GRACE = 0.001  # seconds that a step waits for a mask, so that its stream need not miss the step
_POLL = 0.05  # seconds between looks for a cancellation, while every choice is paused


@dataclass(frozen=True, slots=True)
class Ticket:
    cancel: Callable[[], None]
    """Ends the request as "cancelled", unless it has ended. For any thread, at any time."""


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
            if min(draft.vocab_size, runner.vocab_size) < tokenizer.vocab_size:
                raise ModelError(
                    f"the draft model has a vocabulary of {draft.vocab_size} tokens, "
                    f"but the model has {runner.vocab_size}"
                )
            draft = Resized(draft, runner.vocab_size)
        self._runner, self._draft = runner, draft
        self._tokenizer, self._end_tokens = tokenizer, frozenset(end_tokens)
        cache, self._pace = Cache(runner, self._end_tokens), Pace()
        self._context = cache.context
        model = DraftModel(draft, self._end_tokens, self._pace) if draft else None
        speculator = Speculator(self._pace, model) if speculate else None
        self._scheduler = Scheduler(cache, runner.max_rows, self._pace, speculator)
        self._grammars = Compiler(tokenizer, runner.vocab_size, self._end_tokens)
        self._workers = ThreadPoolExecutor(_MOST_WORKERS, "tokenmill-grammar")
        self._answers: dict[Sequence, tuple[Job, Answer]] = {}
        self._paused: dict[Sequence, Future[list[int]]] = {}
        self._just_paused: list[Future[list[int]]] = []
        self._steps = self._computed_tokens = 0
        self._runner_seconds = self._step_seconds = 0.0

        # Other threads write only to these.
        self._wake = threading.Condition()
        self._arrivals: deque[Job] = deque()
        self._cancels: deque[Job] = deque()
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
        vocab_size, ends = self._runner.vocab_size, self._end_tokens
        if len(request.prompt) >= self._context:
            raise ContextLengthError(len(request.prompt), self._context)
        _check_tokens(request, vocab_size)
        for unused in request.unused_grammars:
            self._grammars.matcher(unused, request.preserved_tokens)
        grammar, answers = request.grammar, []
        stops = StopMatcher(request.stop) if request.stop else None
        first = self._grammars.matcher(grammar, request.preserved_tokens) if grammar else None
        for index in range(request.best_of or request.n):
            matcher = first.copy() if first and index else first
            answers.append(
                make_answer(
                    index, request, matcher, stops, self._tokenizer, vocab_size, self._context, ends
                )
            )
        job = Job(request, answers, sink)
        with self._wake:
            if self._closed:
                raise EngineError("the model is closed")
            self._arrivals.append(job)
            self._wake.notify()
        # No lock, so that a finalizer may cancel. While the request lives, the thread is awake.
        return Ticket(lambda: self._cancels.append(job))

    def stats(self) -> Stats:
        scheduler, cache = self._scheduler, self._scheduler.cache
        return Stats(
            running=len(scheduler.streams) + len(scheduler.reading) + len(scheduler.paused),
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
            runners.callback(self._workers.shutdown, wait=False)
            while not self._closed:
                if self._arrivals or self._cancels or self._paused or not self._answers:
                    self._receive()
                    if not self._can_step() or self._closed:
                        continue
                try:
                    self._step()
                except Exception as error:
                    _log.exception("a step failed")
                    planned = [s for s in self._scheduler.planned if s in self._answers]
                    self._fail_all(planned or list(self._answers), f"a step failed: {error!r}")
            self._receive()
            self._fail_all(list(self._answers), "the model was closed")

    def _can_step(self) -> bool:
        scheduler = self._scheduler
        return bool(scheduler.streams or scheduler.reading or scheduler.waiting)

    def _receive(self) -> None:
        """Take in new requests, cancellations and the tokens of paused choices."""
        if self._just_paused:
            wait(self._just_paused, _GRACE)
            self._just_paused = []
        with self._wake:
            while not (self._can_step() or self._arrivals or self._closed):
                if self._paused and (self._cancels or any(w.done() for w in self._paused.values())):
                    break
                self._wake.wait(_POLL if self._paused else None)
            # Counted under the lock, so that no cancellation is seen before its request.
            arrivals, cancels = len(self._arrivals), len(self._cancels)
        for _ in range(arrivals):
            job = self._arrivals[0]
            self._answers.update((answer.sequence, (job, answer)) for answer in job.answers)
            self._scheduler.add(job.answers[0].sequence)
            self._arrivals.popleft()
        for _ in range(cancels):
            job = self._cancels.popleft()
            for answer in job.answers:
                if answer.sequence in self._answers:
                    last = answer.finish("cancelled", Delta(answer.index, [], ""))
                    self._deliver(job, answer, last)
        for sequence in [sequence for sequence, work in self._paused.items() if work.done()]:
            if sequence in self._answers:  # Another choice of its request may just have failed.
                self._resume(*self._answers[sequence])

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
            if sequence in self._answers:  # Another choice of its request may just have failed.
                self._advance(*self._answers[sequence], entry, scores)
        self._step_seconds += perf_counter() - planned - seconds

    def _advance(self, job: Job, answer: Answer, entry: Entry, rows: list[Scores]) -> None:
        sequence = answer.sequence
        try:
            delta, computed = answer.extend(entry, rows)
            followers = []
            if job.followers and computed == sequence.prompt_length:
                followers = [(other, other.extend(entry, rows[-1:])[0]) for other in job.followers]
                job.followers = []
        except Exception as error:
            self._fail(job, error)
            return
        self._scheduler.commit(sequence, entry, computed)
        self._deliver(job, answer, delta)
        for other, delta in followers:
            if other.sequence in self._answers:
                self._scheduler.resume(other.sequence)
                self._deliver(job, other, delta)

    def _resume(self, job: Job, answer: Answer) -> None:
        try:
            delta = answer.resume(self._paused.pop(answer.sequence).result)
        except Exception as error:
            self._fail(job, error)
            return
        self._scheduler.resume(answer.sequence)
        self._deliver(job, answer, delta)

    def _deliver(self, job: Job, answer: Answer, delta: Delta) -> None:
        """Pass on what a choice has made, and then end or pause it if it calls for that."""
        if delta.finish_reason:  # The pages go first: whoever hears of the end finds them free.
            self._remove(answer.sequence, failed=False)
        elif answer.work:
            self._scheduler.pause(answer.sequence)
            work = self._paused[answer.sequence] = self._workers.submit(answer.work)
            work.add_done_callback(self._notify)
            self._just_paused.append(work)
        if delta.token_ids or delta.text or delta.finish_reason:
            self._tell(job, job.report(delta))

    def _notify(self, _: object) -> None:
        with self._wake:
            self._wake.notify()

    def _tell(self, job: Job, news: Iterable[Delta | TokenmillError]) -> None:
        try:
            for item in news:
                job.sink(item)
        except BaseException:  # Even SystemExit: the other requests need this thread.
            _log.exception("a request was dropped, because its sink raised")
            self._drop(job)

    def _fail_all(self, sequences: list[Sequence], message: str) -> None:
        for job in dict.fromkeys(self._answers[sequence][0] for sequence in sequences):
            self._fail(job, EngineError(message))

    def _fail(self, job: Job, error: Exception) -> None:
        if not isinstance(error, TokenmillError):
            _log.error("a request failed", exc_info=error)
            error = EngineError(f"the request failed: {error!r}")
        self._drop(job)
        self._tell(job, [error])

    def _drop(self, job: Job) -> None:
        """Remove all choices as failed, since some may have rows that are not committed."""
        for answer in job.answers:
            if answer.sequence in self._answers:
                self._remove(answer.sequence, failed=True)

    def _remove(self, sequence: Sequence, *, failed: bool) -> None:
        del self._answers[sequence]
        self._paused.pop(sequence, None)
        self._scheduler.remove(sequence, failed=failed)


def _check_tokens(request: Request, vocab_size: int) -> None:
    budget = request.reasoning_budget
    for name, tokens in {
        "": request.prompt,
        "logit_bias: ": request.sampling.logit_bias,
        "preserved_tokens: ": request.preserved_tokens,
        "reasoning_budget: ": [*budget.open, *budget.lead, *budget.close] if budget else (),
    }.items():
        for token in (min(tokens, default=0), max(tokens, default=0)):
            if not 0 <= token < vocab_size:
                raise RequestError(
                    f"{name}token id {token} is outside the vocabulary (0 to {vocab_size - 1})"
                )
