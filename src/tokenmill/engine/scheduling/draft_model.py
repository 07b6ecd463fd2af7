"""Drafts tokens with a smaller model, for as long as that saves time.

The draft model has its own cache. It catches up with a sequence only when it is about to draft for
it, so it costs nothing while it is not used.
"""

from collections.abc import Iterable
from dataclasses import replace
from time import perf_counter

import numpy as np

from tokenmill.engine.cache import CacheManager, PageTable
from tokenmill.engine.scheduling.draft_cost import DraftCost
from tokenmill.engine.scheduling.drafter import MAX_DRAFT, Drafter
from tokenmill.engine.scheduling.sequence import Sequence
from tokenmill.engine.scheduling.step_time import (
    DECODE_STEP_SECONDS,
    StepTimeModel,
    depth_of,
    load_of,
)
from tokenmill.graph.tensor import Floats
from tokenmill.runtime.batch import Batch, Entry, Runner, Scores, Want


class DraftModel(Drafter):
    def __init__(
        self, runner: Runner, end_tokens: frozenset[int], cost: DraftCost, vocab_size: int
    ) -> None:
        """`cost` and `vocab_size` are the main model's."""
        super().__init__(cost)
        self._vocab_size = vocab_size
        self._runner, self._step_time = runner, StepTimeModel(row=0.0001)
        self._cache = CacheManager(runner, end_tokens)
        self._tables: dict[Sequence, PageTable] = {}
        self._found: dict[Sequence, int] = {}  # the cached tokens when each was first seen
        self._has_run = False

    def forget(self, sequence: Sequence, *, failed: bool) -> None:
        failed = failed or self._undecided(sequence)
        super().forget(sequence, failed=failed)
        if table := self._tables.pop(sequence, None):
            del self._found[sequence]
            self._cache.release(table, failed=failed)

    def _can_draft(self, sequence: Sequence) -> bool:
        return len(sequence.tokens) < self._cache.context - MAX_DRAFT

    def _pass_seconds(self, sequences: list[Sequence]) -> float:
        return self._step_time.seconds(len(sequences), sum(s.computed for s in sequences))

    def _catch_up_seconds(self, sequence: Sequence) -> float:
        if sequence not in self._tables:
            self._tables[sequence] = PageTable(
                sequence.tokens, {0: sequence.scope} if sequence.scope else {}
            )
            self._found[sequence] = self._cache.find(self._tables[sequence]).length
        start = self._tables[sequence].computed or self._found[sequence]
        return self._extra_seconds(start, len(sequence.tokens) - start)

    def _extra_seconds(self, start: int, rows: int) -> float:
        return self._step_time.seconds(rows, depth_of(start, rows)) - self._step_time.seconds(
            1, start
        )

    def _guess(self, sequences: list[Sequence], length: int) -> dict[Sequence, list[int]]:
        """Catch up for a limited time, and draft for the sequences that are then up to date."""
        cache, batch = self._cache, Batch()
        entries, ends = self._catch_up(sequences, length, batch)
        drafts: dict[Sequence, list[int]] = {s: [] for s, e in entries.items() if e.want.rows}
        while entries:
            batch.entries = list(entries.values())
            started = perf_counter()
            outputs = self._run(batch)
            # The first step may read the weights from disk, which would make drafts look slow.
            if self._has_run:
                self._step_time.observe(*load_of(batch.entries), perf_counter() - started)
            self._has_run = True
            ran, entries, batch = entries, {}, Batch()
            for (sequence, entry), scores in zip(ran.items(), outputs, strict=True):
                table, end = self._tables[sequence], entry.start + len(entry.tokens)
                if not scores:
                    cache.commit(table, end)
                    continue
                # With the same random draw, similar distributions tend to give the same token.
                draft = drafts[sequence]
                draft.append(sequence.sampler.choose(scores[0], sequence.generated + len(draft)))
                if end < ends[sequence]:
                    entries[sequence] = cache.entry(table, draft[-1:], end, entry.want)
        return drafts

    def _run(self, batch: Batch) -> list[list[Scores]]:
        """Run a batch in the main model's vocabulary, which may be padded to another size.

        An id that only one of the models has becomes 0. At worst that costs a wrong guess.
        """
        size = self._runner.vocab_size
        if size == self._vocab_size:
            return self._runner.run(batch)
        entries = [entry._replace(tokens=_clamped(entry.tokens, size)) for entry in batch.entries]
        outputs = self._runner.run(replace(batch, entries=entries))
        return [[_resized(scores, self._vocab_size) for scores in rows] for rows in outputs]

    def _catch_up(
        self, sequences: list[Sequence], length: int, batch: Batch
    ) -> tuple[dict[Sequence, Entry], dict[Sequence, int]]:
        """Each sequence's first entry, if it has room, and the length that its draft may reach."""
        cache, entries, ends = self._cache, {}, {}
        rows, seconds = self._runner.max_rows, DECODE_STEP_SECONDS / 2
        for sequence in sequences:
            table = self._tables[sequence]
            if not rows or not (table.pages or cache.adopt(table, cache.find(table), batch)):
                continue
            start, known = table.computed, len(table.tokens)
            end = start + min(max(self._step_time.rows_within(seconds, start), 2), rows)
            ends[sequence] = end = cache.extend(table, end if end < known else known + length - 1)
            if tokens := table.tokens[start:end]:
                want = sequence.sampler.want if end >= known else Want()
                entries[sequence] = cache.entry(table, tokens, start, want)
                rows -= len(tokens)
                seconds -= self._extra_seconds(start, len(tokens))
        return entries, ends

    def _check(self, sequence: Sequence) -> int:
        """Also commits the draft's correct rows."""
        start, draft = self._unchecked.get(sequence, (0, []))
        right = super()._check(sequence)
        if draft:
            # The last guess was never computed. The sequence's last token is left uncomputed too,
            # since its logits will be needed.
            computed = min(start + min(right, len(draft) - 1), len(sequence.tokens) - 1)
            self._cache.commit(self._tables[sequence], computed)
        return right


def _clamped(ids: Iterable[int], vocab_size: int) -> list[int]:
    return [token if token < vocab_size else 0 for token in ids]


def _resized(scores: Scores, vocab_size: int) -> Scores:
    def row() -> Floats:
        logits = scores.logits()[:vocab_size]
        return np.pad(logits, (0, vocab_size - len(logits)), constant_values=-np.inf)

    return Scores(_clamped(scores.ids, vocab_size), scores.top, scores.mass, row)
