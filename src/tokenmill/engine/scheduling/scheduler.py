"""The scheduler: builds each step's batch, and moves sequences between its four queues.

A sequence has tokens that are known and tokens that are computed, and a step closes part of the
gap. Its life:

    add()           admitted                one token behind
    ----> waiting -----------> prefilling -------------------> decoding ----> remove()
             ^                   |    ^                          |  |
             |                   |    +-- several tokens behind -+  |
             +---- preempted ----+----------------------------------+

- `waiting`: it has no pages. `admission.py` decides when it may start.
- `prefilling`: it computes its known tokens in chunks. Admission gave it pages for its prompt.
- `decoding`: it computes one token in every step. If a grammar forces several tokens at once, it
  goes back to prefill them.
- `paused`: `pause` takes it here from any queue, to wait for something other than a step, such as
  the disk or a grammar's mask. `resume` queues it again, or `add` if it has not started.

A sequence is preempted if the cache runs out of pages, or if another client is owed its slot. It
loses its pages, and later prefills whatever the prefix cache no longer has of its tokens.

A batch has an entry for each scheduled sequence, and a row for each token that it computes.
Decoding sequences come first. Prefill gets as many more rows as `step_time.py` predicts to fit in
the step's time, in the order that `fairness.py` gives.

The scheduler itself reads no clock and touches no tensor, but `schedule` runs the draft head or
model, if any. Optional features attach to a sequence as a `SequenceHook`.
"""

from itertools import chain, islice

from tokenmill.engine.cache import CacheManager, PrefixMatch
from tokenmill.engine.request import Client
from tokenmill.engine.scheduling.admission import AdmissionPolicy
from tokenmill.engine.scheduling.fairness import SHORT_PROMPT, FairQueue, SlotShares
from tokenmill.engine.scheduling.sequence import Sequence
from tokenmill.engine.scheduling.speculation import Speculator
from tokenmill.engine.scheduling.step_time import StepTimeModel, depth_of
from tokenmill.runtime.batch import PAGE_TOKENS, Batch, Entry

_MIN_CHUNK = SHORT_PROMPT // 4
"""A short prompt that is first in a step may take this many rows, however slow the steps are."""
_MIN_SHARED = 8
"""If a chunk in the batch begins with this many of a prompt's next tokens, that prompt and those
after it wait a step, so that it can take them from the cache."""
_LOOKAHEAD = 32
"""How many waiting prompts are searched for a prefix that they share with a chunk."""


class Scheduler:
    def __init__(
        self,
        cache: CacheManager,
        max_rows: int,
        step_time: StepTimeModel,
        speculator: Speculator | None,
        parallel: int | None,
    ) -> None:
        """A step has up to `max_rows` rows, one for each token. `parallel` limits the slots."""
        self.cache = cache
        self.waiting = FairQueue()
        self.prefilling: list[Sequence] = []
        self.decoding: list[Sequence] = []  # in the order in which they last joined
        self.paused: list[Sequence] = []
        self.scheduled: list[Sequence] = []
        """The sequence of each entry in the latest batch."""
        self.blocked: list[Sequence] = []
        """The prompts that the latest batch skipped, because a hook was not ready, or because
        they are at a bidirectional span, which is computed between steps."""
        self.preemptions = 0
        self._max_rows, self._step_time, self._speculator = max_rows, step_time, speculator
        self._admission = AdmissionPolicy(
            cache,
            self.waiting,
            self.decoding,
            self._running,
            self._preempt,
            slots=min(parallel or max_rows, cache.max_sequences),
            # Decoding must leave some rows of every step for prefill.
            max_running=max_rows - min(_MIN_CHUNK, max_rows // 4),
        )

    @property
    def busy(self) -> bool:
        """Whether there is anything to schedule."""
        return bool(self.decoding or self.prefilling or self.waiting.by_client)

    # A sequence's life, in order.

    def add(self, sequence: Sequence) -> None:
        """Queue a new sequence."""
        self._dequeue(sequence)
        self._wait(sequence, len(sequence.tokens) - self._find(sequence).length)

    def schedule(self) -> Batch:
        """The next batch: a token for each decoding sequence, then prefills or else drafts."""
        batch, self.scheduled = Batch([], [], []), []
        admitted, preemptor = self._admission.admit()
        self._schedule_decodes(batch)
        if self.prefilling or self.waiting.by_client:
            self._schedule_prefills(batch, admitted, preemptor)
            # If nothing can run, other sequences (perhaps paused) hold the pages or slots needed.
            while not (self.scheduled or self.blocked):
                if running := self._running():
                    self._preempt(SlotShares(running).victim(running))
                self._schedule_prefills(batch, *self._admission.admit())
        if self._speculator and len(self.scheduled) == len(self.decoding):
            self._schedule_drafts(batch, self._speculator)
        return batch

    def commit(self, sequence: Sequence, entry: Entry, computed: int) -> None:
        """Record that an entry has run. Any new tokens must already be in `sequence.tokens`.

        The entry's rows past `computed` were rejected drafts, and will be overwritten.
        """
        self.cache.commit(sequence, computed)
        behind = len(sequence.tokens) - computed
        if self.prefilling and sequence in self.prefilling:
            self.cache.publish(sequence)  # Other prompts can share the chunk from now on.
            if entry.want.rows and sequence.generated and behind:  # The prefill gave a token.
                self.resume(sequence)
        elif behind > 1:  # Tokens were forced.
            self.resume(sequence)
        for hook in sequence.hooks:
            hook.on_commit(sequence)

    def pause(self, sequence: Sequence) -> None:
        """Schedule nothing for a sequence until it is resumed. It keeps any pages that it has."""
        self._dequeue(sequence)
        self.paused.append(sequence)

    def resume(self, sequence: Sequence) -> None:
        """Queue a sequence: to wait if it has no pages, to decode if one behind, else to prefill.

        A request's further choices start here too: they find their prompt in the cache.
        """
        self._dequeue(sequence)
        behind = len(sequence.tokens) - sequence.computed
        if not sequence.pages:
            self._wait(sequence, 1)  # ranked as if all but its last token were cached
        elif behind == 1:
            self.decoding.append(sequence)
        else:
            self.waiting.assign_rank(sequence, behind)
            self.prefilling.append(sequence)
        self._admission.retry()  # Decoding needs fewer window pages and states than a chunk did.

    def evict(self, sequence: Sequence) -> None:
        """Take away a sequence's slot and pages, and queue it again. If paused, it stays so."""
        paused, behind = sequence in self.paused, len(sequence.tokens) - sequence.computed
        sequence.computed_before = max(sequence.computed_before, sequence.computed)
        for hook in sequence.hooks:
            hook.on_evict(sequence)
        self._release(sequence, failed=False)
        if paused:
            self.paused.append(sequence)
        else:
            self._wait(sequence, behind)

    def remove(self, sequence: Sequence, *, failed: bool = False) -> None:
        """Take a sequence out of whichever queue it is in, and release its pages.

        They stay in the prefix cache. If its step `failed`, only the full pages do.
        """
        if self._speculator and not failed:
            self._speculator.remember(sequence)
        self._release(sequence, failed=failed)

    def _release(self, sequence: Sequence, *, failed: bool) -> None:
        self._dequeue(sequence)
        for hook in sequence.hooks:
            hook.on_release(sequence)
        self.cache.release(sequence, failed=failed)
        if self._speculator:
            self._speculator.forget(sequence, failed=failed)
        self._admission.retry()

    # The parts of `schedule`.

    def _schedule_decodes(self, batch: Batch) -> None:
        cache = self.cache
        for sequence in self.decoding.copy():  # Preemption may remove later ones.
            token, start, want = [sequence.tokens[-1]], sequence.computed, sequence.want
            if start < len(sequence.pages) * PAGE_TOKENS and not cache.layer_caches:
                # The usual case: the token fits in the last page, so nothing is allocated.
                batch.entries.append(Entry(token, start, sequence.pages, want))
            elif self._extend_or_preempt(sequence):
                batch.entries.append(cache.entry(sequence, token, start, want))
            else:
                continue
            self.scheduled.append(sequence)

    def _extend_or_preempt(self, sequence: Sequence) -> bool:
        """Preempt until there is room for one more token. False if `sequence` was preempted."""
        while sequence.pages:
            if self.cache.extend(sequence, len(sequence.tokens)) != sequence.computed:
                return True
            running = self._running()
            not_yet_scheduled = running[len(self.scheduled) :]
            self._preempt(SlotShares(running).victim(not_yet_scheduled))
        return False

    def _schedule_prefills(
        self, batch: Batch, admitted: list[Sequence], preemptor: Sequence | None
    ) -> None:
        """Add prompts in their fair order, until one does not fit whole in the time that is left.

        The `preemptor` goes first, so that the sequences it displaced cannot take their pages back.
        """
        prompts = self.prefilling + admitted
        prompts = self.waiting.prefill_order(prompts) if prompts else prompts
        rows, depth = len(self.decoding), sum(s.cache_position for s in self.decoding)
        out_of_pages: set[Client] = set()
        in_batch: set[tuple[int, ...]] = set()  # how each chunk in the batch begins
        self.blocked = []
        for sequence in [preemptor, *prompts] if preemptor else prompts:
            if sequence.client in out_of_pages and not sequence.pages:
                continue  # A client's prompts start in order.
            match = self._find(sequence)
            position = min(match.length, sequence.positions_needed)
            max_chunk = self._max_chunk(sequence, match, position, rows, depth)
            beginning = self.cache.key_after(sequence, match, _MIN_SHARED)
            duplicate = sequence.reusable - match.length > _MIN_SHARED and beginning in in_batch
            if not max_chunk or duplicate or self.cache.must_wait(sequence, batch):
                break
            start, end = match.length, match.length + max_chunk
            if not all(hook.is_ready(sequence, start, end) for hook in sequence.hooks):
                self.blocked.append(sequence)
                continue
            # A new sequence leaves a page for each decoding one, or it would soon be preempted.
            spare = 0 if sequence.pages or sequence is preemptor else len(self.decoding)
            if not self._allocate(sequence, match, batch, spare):
                out_of_pages.add(sequence.client)
                continue
            if span_end := sequence.bidirectional_end(sequence.computed):
                self.cache.extend(sequence, span_end)
                self.blocked.append(sequence)
                continue
            behind = len(sequence.tokens) - sequence.computed
            chunks = -(-behind // max_chunk)  # of equal size: a tiny last one would cost a step
            size = self._schedule_chunk(sequence, -(-behind // chunks), batch)
            if size < behind:
                break
            self.waiting.prefill_finished(sequence)
            rows, depth = rows + size, depth + depth_of(position, size)
            in_batch.add(beginning)

    def _max_chunk(
        self, sequence: Sequence, match: PrefixMatch, position: int, rows: int, depth: int
    ) -> int:
        """The most rows of a prompt that may join a step which has `rows` and `depth` so far.

        A step's depth is the sum of its rows' positions, on which attention's time depends.
        """
        first = rows == len(self.decoding)
        size = self._step_time.prefill_rows(rows, depth, position, first=first)
        length = sequence.prefill_length if sequence.pages else len(sequence.tokens) - match.length
        if first and length <= SHORT_PROMPT:
            size = max(size, _MIN_CHUNK)
        return min(size, self._max_rows - rows)

    def _allocate(self, sequence: Sequence, match: PrefixMatch, batch: Batch, spare: int) -> bool:
        """Give a prompt its pages and skip what is cached, unless fewer than `spare` would be left.

        This is repeated before every chunk, since other prompts may have cached more of it.
        """
        was_waiting, before = not sequence.pages, max(sequence.computed, sequence.computed_before)
        if not self.cache.adopt(sequence, match, batch, spare):
            return False
        if was_waiting:
            self._dequeue(sequence)
            self.waiting.prefill_started(sequence, self.prefilling)
            self.prefilling.append(sequence)
            sequence.prefill_length = len(sequence.tokens) - sequence.computed
            for hook in sequence.hooks:
                hook.on_admit(sequence, batch)
        sequence.cached += max(min(sequence.computed, sequence.prompt_length) - before, 0)
        return True

    def _schedule_chunk(self, sequence: Sequence, size: int, batch: Batch) -> int:
        """Add up to `size` rows of a prompt to the batch, and return how many."""
        cache, start = self.cache, sequence.computed
        others = chain(self.prefilling, islice(self.waiting, _LOOKAHEAD))
        cache.mark_shared_prefixes(sequence, start + size, others)
        end = cache.extend(sequence, start + size)
        want = sequence.want_for_chunk(start, end)
        batch.entries.append(cache.entry(sequence, sequence.tokens[start:end], start, want))
        self.scheduled.append(sequence)
        self.waiting.clock += end - start
        return end - start

    def _schedule_drafts(self, batch: Batch, speculator: Speculator) -> None:
        """Lengthen the entries of decoding sequences by the tokens that are guessed to follow."""
        rows = min(self._max_rows - len(self.decoding), self.cache.draft_rows)
        for index, draft in speculator.propose(self.decoding, rows).items():
            sequence = self.decoding[index]
            end = self.cache.extend(sequence, len(sequence.tokens) + len(draft))
            tokens = [sequence.tokens[-1], *draft][: end - sequence.computed]
            want = sequence.want._replace(rows=len(tokens))
            batch.entries[index] = self.cache.entry(sequence, tokens, sequence.computed, want)
            sequence.drafted += len(tokens) - 1

    # The queues.

    def _running(self) -> list[Sequence]:
        """The sequences that hold pages. Among one client's, the last is preempted first."""
        return [*self.decoding, *self.prefilling, *(s for s in self.paused if s.pages)]

    def _preempt(self, sequence: Sequence) -> None:
        self.evict(sequence)
        self.preemptions += 1

    def _wait(self, sequence: Sequence, prefill_length: int) -> None:
        self.waiting.add(sequence, prefill_length)
        self._admission.on_queued(sequence)

    def _dequeue(self, sequence: Sequence) -> None:
        self._admission.on_dequeued(sequence)
        self.waiting.discard(sequence)
        for queue in self.paused, self.prefilling, self.decoding, self.blocked:
            if sequence in queue:
                queue.remove(sequence)

    def _find(self, sequence: Sequence) -> PrefixMatch:
        return self.cache.find(sequence, sequence.reusable)
