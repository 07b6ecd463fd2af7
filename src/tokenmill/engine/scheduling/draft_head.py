"""Drafts tokens with the model's own head: a multi-token layer, or a Gemma 4 assistant.

A head starts from the hidden state that the model's last step left, and uses the sequence's own
pages. So it never has to catch up, even after a hit in the prefix cache or a preemption.
"""

from time import perf_counter

from tokenmill.engine.cache import CacheManager
from tokenmill.engine.scheduling.draft_cost import DraftCost
from tokenmill.engine.scheduling.drafter import Drafter
from tokenmill.engine.scheduling.sequence import Sequence, SequenceHook
from tokenmill.engine.scheduling.step_time import StepTimeModel, load_of
from tokenmill.runtime.batch import Batch, Entry, HeadRunner

_RECENT_TOKENS, _MAX_RARE_SHARE = 48, 1 / 6
"""If more of the latest tokens lie outside the reduced vocabulary, as they do in most languages but
English, drafts score the whole one."""


class HiddenRowsHook(SequenceHook):
    """Has the runner leave a sequence's latest hidden states with it."""

    def prepare(self, sequence: Sequence, entry: Entry, batch: Batch) -> Entry:
        return entry._replace(hidden_rows=sequence.hidden_rows)

    def on_fork(self, sequence: Sequence, others: list[Sequence]) -> None:
        kept = sequence.hidden_rows
        for other in others:
            other.hidden_rows.start, other.hidden_rows.rows = kept.start, kept.rows


class HeadDrafter(Drafter):
    def __init__(self, head: HeadRunner, cache: CacheManager, cost: DraftCost) -> None:
        super().__init__(cost)
        self._head, self._cache = head, cache
        self._step_times = {reduced: StepTimeModel(row=0.0001) for reduced in (False, True)}
        self._borrowed: dict[Sequence, int] = {}  # state slots, while drafts are made

    def _can_draft(self, sequence: Sequence) -> bool:
        moving = sequence.layout and sequence.layout.moves_at(sequence.computed)
        return not moving and sequence.hidden_rows.before(sequence.cache_position) is not None

    def _pass_seconds(self, sequences: list[Sequence]) -> float:
        depth = sum(sequence.cache_position for sequence in sequences)
        return self._step_times[self._is_reduced(sequences)].seconds(len(sequences), depth)

    def _guess(self, sequences: list[Sequence], length: int) -> dict[Sequence, list[int]]:
        lengths: dict[Sequence, int] = {}
        for sequence in sequences[: self._head.max_rows]:
            most = min(length, sequence.max_length - len(sequence.tokens) - 1)
            end = self._cache.reserve_pages(sequence, sequence.computed + most)
            lengths[sequence] = end - sequence.computed
        if not (self._head.has_state and self._cache.states):
            return self._draft(lengths)
        # The sequence's own state has to stay as it is, so a draft goes on in a borrowed slot.
        pool = self._cache.states.pool
        try:
            for sequence in lengths:
                if lengths[sequence] > 1 and pool.available:
                    self._borrowed[sequence] = pool.allocate()
                else:
                    lengths[sequence] = 1
            return self._draft(lengths)
        finally:
            while self._borrowed:
                pool.release(self._borrowed.popitem()[1])

    def _draft(self, lengths: dict[Sequence, int]) -> dict[Sequence, list[int]]:
        starts = ((s, s.hidden_rows.before(s.cache_position)) for s in lengths)
        hidden = {sequence: row for sequence, row in starts if row is not None}
        reduced = self._is_reduced([*lengths])
        drafts: dict[Sequence, list[int]] = {sequence: [] for sequence in hidden}
        while hidden:
            started = perf_counter()
            entries = [self._entry(sequence, drafts[sequence]) for sequence in hidden]
            scores, rows = self._head.draft(entries, [*hidden.values()], reduced=reduced)
            for sequence, own, row in zip([*hidden], scores, rows, strict=True):
                # With the same random draw, similar distributions tend to give the same token.
                draft, hidden[sequence] = drafts[sequence], row
                draft.append(sequence.sampler.choose(own, sequence.generated + len(draft)))
                if len(draft) >= lengths[sequence]:
                    del hidden[sequence]
            self._step_times[reduced].observe(*load_of(entries), perf_counter() - started)
        return drafts

    def _entry(self, sequence: Sequence, draft: list[int]) -> Entry:
        """The row from which the token after `draft` is guessed."""
        token = draft[-1] if draft else sequence.tokens[-1]
        start = sequence.computed + (len(draft) if self._head.has_cache else 0)
        entry = self._cache.entry(sequence, [token], sequence.computed, sequence.sampler.want)
        entry = entry._replace(start=start, saves=())
        if (slot := self._borrowed.get(sequence)) is not None:
            entry = entry._replace(state=slot if draft else entry.state, saves=[(1, slot)])
        for hook in sequence.hooks:  # Media and moved keys change positions.
            entry = hook.prepare(sequence, entry, Batch())
        return entry

    def _is_reduced(self, sequences: list[Sequence]) -> bool:
        if not (common := self._head.common_tokens):
            return False
        recent = [token for s in sequences for token in s.tokens[-_RECENT_TOKENS:]]
        return sum(map(common.__contains__, recent)) >= (1 - _MAX_RARE_SHARE) * len(recent)
