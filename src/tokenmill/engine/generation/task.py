"""Takes one `Request` from its submission to its last delta.

1. `start` queues the first choice, once the disk cache has had a chance to restore its prompt.
2. `advance` gets the scores of each step. The choice turns them into a delta, and the scheduler
   commits the rows.
3. When the prompt is computed, the other choices start. They sample their first tokens from the
   prompt's last row, and find its pages in the prefix cache.
4. `_deliver` sends each delta, and pauses a choice that has to wait: for a grammar's mask, for its
   negative prompt, or for a slow reader.
5. `_finish` releases the sequences of a choice that has ended.
"""

from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from typing import Any

from tokenmill.budget import Reservation
from tokenmill.engine.cache.prefix import CacheTier, Prefix
from tokenmill.engine.delta import Delta, DeltaCallback, Progress, Timings, Usage, Wake
from tokenmill.engine.generation.choice import ChoiceState
from tokenmill.engine.generation.reporting import DeltaReporter
from tokenmill.engine.loop import EngineLoop, SequenceTask, now
from tokenmill.engine.request import Client, Request
from tokenmill.engine.scheduling.sequence import Sequence
from tokenmill.errors import TokenmillError
from tokenmill.runtime.batch import Entry, Scores


class GenerationTask(SequenceTask):
    def __init__(
        self,
        request: Request,
        choices: list[ChoiceState],
        callback: DeltaCallback,
        client: Client,
        memory: Reservation,
        loop: EngineLoop,
        tier: CacheTier | None,
    ) -> None:
        """This runs on the caller's thread. `memory` is released when the request ends."""
        super().__init__(callback, client)
        self._request, self._memory = request, memory
        self._loop, self._scheduler = loop, loop.scheduler
        self._choices, self._first = choices, choices[0]
        self._reporter = DeltaReporter(request, choices, memory)
        self._live: dict[Sequence, ChoiceState] = {}  # of the choices that have not ended
        self._submitted_at = now()
        self._prefilled_at: float | None = None
        self._negative_queued = False  # of the first choice
        self._tier, sequence = tier if request.cache_prompt else None, self._first.sequence
        self._fetching: Future[Any] | None = None
        if self._tier and not sequence.private:
            self._fetching = self._tier.fetch(Prefix(request.prompt, sequence.salts))

    def start(self) -> None:
        for choice in self._choices:
            for sequence in choice.sequences:
                self._live[sequence] = choice
                self._loop.register(sequence, self)
        queue = partial(self._scheduler.add, self._first.sequence)
        if self._fetching:
            self._loop.pause(self._first.sequence, self._fetching, queue)
        else:
            queue()

    def advance(self, sequence: Sequence, entry: Entry, rows: list[Scores]) -> None:
        choice = self._live[sequence]
        if sequence is not choice.sequence:
            self._advance_negative(choice, entry, rows)
            return
        try:
            delta, computed = choice.advance(entry, rows)
        except Exception as error:
            self.fail(error)
            return
        self._scheduler.commit(sequence, entry, computed)
        if self._prefilled_at is None:
            self._advance_prompt(entry, rows, delta)
            self._loop.wake_readers()  # A first token must not wait while drafts are prepared.
        else:
            self._deliver(choice, delta)

    def cancel(self) -> None:
        for choice in self._choices:
            if choice.sequence in self._live:
                self._deliver(choice, choice.finish("cancelled", Delta(choice.index, [], "")))

    def abort(self) -> None:
        while self._live:
            self._loop.remove(self._live.popitem()[0], failed=True)
        self._memory.release()

    def wake_later(self, wake: Wake) -> None:
        self._loop.wakes.append(wake)

    def _advance_prompt(self, entry: Entry, rows: list[Scores], delta: Delta) -> None:
        """Handle a chunk of the first choice's prompt. After the last, start the other choices."""
        first, end = self._first, entry.start + len(entry.tokens)
        sequence, others = first.sequence, []
        if first.guidance and not self._negative_queued:  # only now, since it takes no slot
            self._negative_queued = True
            self._scheduler.add(first.guidance.negative)
        if end == sequence.prompt_length:
            self._record_prefill()
            self._store(sequence)
            others = self._choices[1:]
        for hook in sequence.hooks if others else ():
            hook.on_fork(sequence, [other.sequence for other in others])
        if self._request.return_progress:
            total, cached = self._reporter.prompt_usage()
            done = total - sequence.prompt_length + end if end < sequence.prompt_length else total
            seconds = self._loop.stepped_at - (self.started_at or 0.0)
            self.send([Delta(0, [], "", progress=Progress(total, cached, done, seconds))])
        if sequence in self._live:
            self._deliver(first, delta)
        for other in others:
            if other.guidance and other.sequence in self._live:
                self._scheduler.resume(other.guidance.negative)
            self._resume(other, partial(other.start_from, entry, rows[-1:]))

    def _advance_negative(self, choice: ChoiceState, entry: Entry, rows: list[Scores]) -> None:
        """Handle a step of guidance's negative sequence. Once it has its logits, it pauses."""
        assert choice.guidance
        negative = choice.guidance.negative
        self._scheduler.commit(negative, entry, entry.start + len(entry.tokens))
        if rows:
            choice.guidance.logits = rows[-1].logits()
            self._scheduler.pause(negative)
            if choice.awaits_guidance:
                self._resume(choice, choice.resume_after_guidance)

    def _resume(self, choice: ChoiceState, next_delta: Callable[[], Delta]) -> None:
        """Have a choice that is paused, or not yet queued, make its next delta, and schedule it."""
        if choice.sequence not in self._live:  # Another choice may just have failed the request.
            return
        try:
            delta = next_delta()
        except Exception as error:
            self.fail(error)
            return
        self._scheduler.resume(choice.sequence)
        self._deliver(choice, delta)

    def _deliver(self, choice: ChoiceState, delta: Delta) -> None:
        """Finish or pause the choice if it needs that, and then send its delta."""
        if delta.finish_reason:  # First, so that whoever hears of the end finds the pages free.
            self._finish(choice)
        elif choice.work:
            work = self._loop.workers.submit(choice.work)
            next_delta = partial(choice.resume_after_work, work.result)
            self._loop.pause(choice.sequence, work, partial(self._resume, choice, next_delta))
        elif choice.guidance:
            if choice.guidance.copy_new_tokens(choice.sequence):
                self._scheduler.resume(choice.guidance.negative)
            if choice.awaits_guidance:
                self._scheduler.pause(choice.sequence)
        if delta.token_ids or delta.text or delta.finish_reason:
            try:
                deltas = self._reporter.report(delta)
            except TokenmillError as error:
                self.fail(error)
                return
            if delta.finish_reason and deltas and deltas[-1].usage:
                self._memory.release()
                deltas[-1].timings = self._record_end(deltas[-1].usage)
            if (caught_up := self.send(deltas)) and not (choice.work or choice.awaits_guidance):
                self._wait_for_reader(choice.sequence, caught_up)

    def _wait_for_reader(self, sequence: Sequence, caught_up: Future[Any]) -> None:
        """A reader may never catch up, so the sequence gives up its slot and pages meanwhile."""
        if sequence in self._live:
            self._loop.pause(sequence, caught_up, partial(self._scheduler.resume, sequence))
            self._scheduler.evict(sequence)

    def _finish(self, choice: ChoiceState) -> None:
        if choice is self._first:
            self._store(choice.sequence)
            if session := self._request.session:
                private = [sequence for sequence in choice.sequences if sequence.private]
                session.save(private, self._scheduler.cache.copy_out)
        for sequence in choice.sequences:
            del self._live[sequence]
            self._loop.remove(sequence, failed=False)
            sequence.swapped = sequence.fallback = None  # This frees their memory.

    def _store(self, sequence: Sequence) -> None:
        """Offer what a sequence has computed to the disk cache."""
        if self._tier and sequence.computed and not sequence.private:
            self._tier.store(Prefix(sequence.tokens[: sequence.computed], sequence.salts))

    def _record_prefill(self) -> None:
        totals, (total, cached) = self._loop.totals, self._reporter.prompt_usage()
        self._prefilled_at = self._loop.stepped_at
        totals.prompt_tokens += total - cached
        totals.cached_tokens += cached
        totals.prompt_seconds += self._prefilled_at - (self.started_at or 0.0)
        totals.first_token.observe(self._prefilled_at - self._submitted_at)
        totals.cached_share.observe(cached / total)

    def _record_end(self, usage: Usage) -> Timings:
        ended, totals = now(), self._loop.totals
        started = ended if self.started_at is None else self.started_at
        prefilled = ended if self._prefilled_at is None else self._prefilled_at
        totals.generated_tokens += usage.completion_tokens
        totals.generation_seconds += ended - prefilled
        totals.drafted_tokens += usage.drafted_tokens
        totals.accepted_tokens += usage.accepted_tokens
        longest = max(choice.emitted for choice in self._choices)
        totals.longest_sequence = max(totals.longest_sequence, longest)
        queued = max(started - self._submitted_at, 0.0)
        return Timings(queued, prefilled - started, ended - prefilled)
