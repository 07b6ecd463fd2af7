"""Chooses the drafts of a step: those whose expected tokens are worth their rows' time.

A draft only adds rows. The sampler chooses every token as it would have, and the rows after a
wrong guess are thrown away, so nothing here can change an answer.
"""

from tokenmill.backends.batch import Runner
from tokenmill.engine.draft_model import DraftModel
from tokenmill.engine.lookup import Lookup
from tokenmill.engine.pacing import STREAM_GAP, Pace
from tokenmill.engine.sequence import Sequence

_LONGEST_DRAFT = 24
# Handling a draft costs a little even where the forecast has its row for free.
_LEAST_CHANCE = 0.06


class Speculator:
    def __init__(self, pace: Pace, draft: Runner | None = None) -> None:
        self._pace = pace
        self._lookups: dict[Sequence, Lookup] = {}
        self._model = DraftModel(draft, pace) if draft else None

    def propose(self, streams: list[Sequence], spare_rows: int) -> dict[int, list[int]]:
        """Drafts, by the stream's place in the list."""
        rows, depth = len(streams), sum([stream.computed for stream in streams])
        seconds = self._pace.seconds(rows, depth)
        # No row is cheaper than the first, so a guess that cannot pay for that one is useless.
        cheapest = self._pace.seconds(rows + 1, depth + depth // rows) - seconds
        least = max(cheapest * rows / seconds, _LEAST_CHANCE)
        guesses = {}
        for number, stream in enumerate(streams):
            most = min(stream.limit - len(stream.tokens) - 1, spare_rows, _LONGEST_DRAFT)
            if most > 0:
                if stream not in self._lookups:
                    self._lookups[stream] = Lookup(stream.tokens)
                guesses[number] = self._lookups[stream].guess(most, least)
        if self._model:
            self._model.improve(guesses, streams)

        # Take the likeliest tokens for as long as each raises the step's tokens per second.
        offers = [(chance, n) for n, (_, chances) in guesses.items() for chance in chances]
        offers.sort(reverse=True)
        drafts: dict[int, list[int]] = {}
        expected, longest = float(rows), max(STREAM_GAP, 1.5 * seconds)
        for chance, number in offers[:spare_rows]:
            rows, depth = rows + 1, depth + streams[number].computed
            longer = self._pace.seconds(rows, depth)
            if (expected + chance) * seconds <= expected * longer or longer > longest:
                break
            expected, seconds = expected + chance, longer
            draft = drafts.setdefault(number, [])
            draft.append(guesses[number][0][len(draft)])
        return drafts

    def forget(self, sequence: Sequence, *, failed: bool) -> None:
        self._lookups.pop(sequence, None)
        if self._model:
            self._model.forget(sequence, failed=failed)
