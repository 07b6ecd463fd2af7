"""Runs a decoder's draft head, on the decoder's devices and in its cache.

A multi-token layer's row for the token at position p takes the decoder's hidden state at p - 1. So
its keys depend on no later token, and can lie in the same pages as the decoder's. The first row of
a sequence has zeros for that state, as in llama.cpp. So has the first row after a cached prefix,
whose hidden states are gone. At worst that costs a wrong guess.

While nothing is drafted, those keys are computed for up to a page of tokens at once. That reads the
head's weights once for all of them.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from tokenmill.graph.draft_head import HEAD_INPUT, DraftHead
from tokenmill.graph.tensor import Floats
from tokenmill.runtime.batch import PAGE_TOKENS, Batch, Entry, Scores
from tokenmill.runtime.runner import GraphRunner
from tokenmill.runtime.scores import read_scores
from tokenmill.runtime.step import Step

_KEPT_ROWS = 32  # more than any draft has


class _Deferred(NamedTuple):
    """Consecutive tokens in one page, whose keys the head has yet to compute."""

    page: int
    start: int
    tokens: list[int]
    hidden: list[Floats]
    """The state before each."""

    def goes_on_with(self, entry: Entry) -> bool:
        return entry.start == self.start + len(self.tokens) and _page_of(entry) == self.page


class DraftHeadRunner:
    """`HeadRunner` documents its attributes and `draft`."""

    def __init__(
        self, head: DraftHead, graphs: Mapping[str, GraphRunner], check: Callable[[Batch], None]
    ) -> None:
        """`graphs` are named as by `trace_with_head`. `check` refuses an invalid batch."""
        self.has_cache, self.has_state = head.has_cache, head.has_state
        self.max_rows = graphs["full"].limits.rows
        self._graphs, self._check = dict(graphs), check
        self._vocab_size = graphs["full"].graph.outputs["logits"].width
        self._common = list(head.common_tokens)
        self.common_tokens = frozenset(self._common)
        self._deferred: list[_Deferred] = []

    def follow(self, step: Step) -> None:
        """After the decoder's step: cache the head's keys, and leave each entry its last states."""
        decoder = self._graphs["decoder"]
        counts, starts, _ = step.runs(decoder.graph.outputs[HEAD_INPUT].rows)
        hidden = decoder.read(HEAD_INPUT, 0, sum(counts))
        if self.has_cache:
            self._cache_keys(step.entries, hidden)
        end = 0
        for entry, count, start in zip(step.entries, counts, starts, strict=True):
            end += count
            if entry.hidden_rows and count:
                kept = min(max(entry.want.rows, 1), _KEPT_ROWS)
                entry.hidden_rows.start = start + count - kept
                entry.hidden_rows.rows = hidden[end - kept : end].copy()

    def draft(
        self, entries: Sequence[Entry], hidden: Sequence[Floats], *, reduced: bool
    ) -> tuple[list[Scores], Floats]:
        self.flush()
        if not self.has_cache:  # The decoder has no keys for the token yet: attend to those before.
            entries = [
                e._replace(start=e.start - 1, positions=e.positions or [[e.start]]) for e in entries
            ]
        self._check(Batch(list(entries)))
        if len(entries) > self.max_rows or any(len(e.tokens) != 1 for e in entries):
            raise ValueError(f"a head drafts from one token each of up to {self.max_rows} entries")
        graph, step = self._graphs["reduced" if reduced else "full"], Step(entries)
        step.given = [(0, np.stack(hidden))]
        graph.run(step)
        scores = [self._expanded(row) if reduced else row for [row] in read_scores(graph, step)]
        return scores, graph.read(HEAD_INPUT, 0, len(entries))

    def flush(self) -> None:
        """Compute the deferred keys. Call it before anything else uses the head's cache."""
        deferred, self._deferred = self._deferred, []
        if deferred:
            # Writing keys needs no page but the one that they go to.
            entries = [
                Entry(own.tokens, own.start, [own.page] * (own.start // PAGE_TOKENS + 1))
                for own in deferred
            ]
            self._run_keys(entries, np.stack([row for own in deferred for row in own.hidden]))

    def close(self) -> None:
        self._graphs.clear()
        self._deferred = []

    def _cache_keys(self, entries: Sequence[Entry], hidden: Floats) -> None:
        before, first = np.empty_like(hidden), 0
        before[1:] = hidden[:-1]
        for entry in entries:
            kept = entry.hidden_rows.before(entry.start) if entry.hidden_rows else None
            before[first] = 0 if kept is None else kept
            first += len(entry.tokens)
        # A recurrent state has to be saved in the step's own slots, and so cannot wait.
        if self.has_state or first > len(entries) or any(entry.positions for entry in entries):
            self.flush()
            self._run_keys(entries, before)
        else:
            self._defer(entries, before)

    def _defer(self, entries: Sequence[Entry], before: Floats) -> None:
        """Each entry has one token."""
        deferred = self._deferred
        if not (
            len(deferred) == len(entries)
            and (len(deferred[0].tokens) + 1) * len(entries) <= self._graphs["keys"].limits.rows
            and all(map(_Deferred.goes_on_with, deferred, entries))
        ):
            self.flush()
            self._deferred = [_Deferred(_page_of(e), e.start, [], []) for e in entries]
        for own, entry, row in zip(self._deferred, entries, before, strict=True):
            own.tokens.append(entry.tokens[0])
            own.hidden.append(row)

    def _run_keys(self, entries: Sequence[Entry], before: Floats) -> None:
        step = Step(entries)
        step.given = [(0, before)]
        self._graphs["keys"].run(step)

    def _expanded(self, scores: Scores) -> Scores:
        """Scores over the common tokens as scores over all, of which the rest are impossible."""

        def row() -> Floats:
            logits = np.full(self._vocab_size, -np.inf, np.float32)
            logits[self._common] = scores.logits()
            return logits

        return Scores([self._common[index] for index in scores.ids], scores.top, scores.mass, row)


def _page_of(entry: Entry) -> int:
    return entry.pages[entry.start // PAGE_TOKENS]
