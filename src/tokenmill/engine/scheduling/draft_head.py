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
from tokenmill.graph.tensor import Floats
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

    def _can_draft(self, sequence: Sequence) -> bool:
        moving = sequence.layout and sequence.layout.moves_at(sequence.computed)
        return not moving and sequence.hidden_rows.before(sequence.cache_position) is not None

    def _pass_seconds(self, sequences: list[Sequence]) -> float:
        depth = sum(sequence.cache_position for sequence in sequences)
        return self._step_times[self._is_reduced(sequences)].seconds(len(sequences), depth)

    def _guess(self, sequences: list[Sequence], length: int) -> dict[Sequence, list[int]]:
        hidden: dict[Sequence, Floats] = {}
        lengths: dict[Sequence, int] = {}
        for sequence in sequences[: self._head.max_rows]:
            most = min(length, sequence.max_length - len(sequence.tokens) - 1)
            end = self._cache.reserve_pages(sequence, sequence.computed + most)
            if (row := sequence.hidden_rows.before(sequence.cache_position)) is not None:
                hidden[sequence], lengths[sequence] = row, end - sequence.computed
        reduced = self._is_reduced(sequences)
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
        entry = Entry([token], start, sequence.pages, sequence.sampler.want, sequence.window_pages)
        for hook in sequence.hooks:  # Media and moved keys change positions.
            entry = hook.prepare(sequence, entry, Batch())
        return entry

    def _is_reduced(self, sequences: list[Sequence]) -> bool:
        if not (common := self._head.common_tokens):
            return False
        recent = [token for s in sequences for token in s.tokens[-_RECENT_TOKENS:]]
        return sum(map(common.__contains__, recent)) >= (1 - _MAX_RARE_SHARE) * len(recent)
