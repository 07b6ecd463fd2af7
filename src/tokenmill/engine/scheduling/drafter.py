"""What a draft model and a draft head share: drafts are as long as their measured gain says.

The gain follows from the share of guesses that were right, the time that guessing takes, and the
time that their rows add to a step. While there is none, a single token is guessed now and then. It
is compared with the token that the step samples, so it needs no row of its own.
"""

from abc import ABC, abstractmethod
from time import perf_counter

from tokenmill.engine.scheduling.draft_cost import DraftCost
from tokenmill.engine.scheduling.prompt_lookup import Guess
from tokenmill.engine.scheduling.sequence import Sequence

MAX_DRAFT = 8
_PROBE_SHARE = 0.01  # While drafts do not pay, this share of time tests whether they would now.
_HORIZON = 256  # An answer is expected to last this many more tokens, or to double if longer.


class Drafter(ABC):
    def __init__(self, cost: DraftCost) -> None:
        self._cost = cost
        self._unchecked: dict[Sequence, tuple[int, list[int]]] = {}  # each draft, and its start
        self._chance, self._trials = 0.7, 4  # the acceptance rate, as a running mean
        self._credit = 0.0  # the seconds that may be spent on probes

    def improve(
        self, guesses: dict[Sequence, Guess], sequences: list[Sequence], spare: int
    ) -> None:
        """Replace lookup's `guesses` where this drafter is more likely to be right.

        The step has `spare` rows for drafts.
        """
        for sequence in list(self._unchecked):
            if not self._undecided(sequence):
                self._check(sequence)
        weak = [
            sequence
            for sequence in sequences
            if sequence.speculates
            and (sequence not in guesses or guesses[sequence][0][1] < self._chance)
            and len(sequence.tokens) < sequence.max_length - 1
            and self._can_draft(sequence)
        ]
        if not weak:
            return
        rows, depth = len(sequences), sum(sequence.cache_position for sequence in sequences)
        length, saving = self._best_length(weak, rows, depth, spare)
        if length:
            chosen = [
                s for s in weak if self._catch_up_seconds(s) <= saving * _expected_remaining(s)
            ]
        else:
            self._credit += _PROBE_SHARE * self._cost.seconds(rows, depth)
            probe = min(weak, key=self._catch_up_seconds)
            if self._catch_up_seconds(probe) + self._pass_seconds([probe]) > self._credit:
                return
            chosen, length = [probe], 1
        started = perf_counter()
        for sequence, draft in self._guess(chosen, length).items():
            self._unchecked[sequence] = len(sequence.tokens), draft
            guesses[sequence] = [(token, self._chance**n) for n, token in enumerate(draft, 1)]
        if not saving:
            self._credit -= perf_counter() - started

    def forget(self, sequence: Sequence, *, failed: bool) -> None:
        if failed or self._undecided(sequence):
            self._unchecked.pop(sequence, None)
        self._check(sequence)

    @abstractmethod
    def _guess(self, sequences: list[Sequence], length: int) -> dict[Sequence, list[int]]:
        """Drafts of 1 to `length` tokens, for some or all of the sequences."""

    @abstractmethod
    def _pass_seconds(self, sequences: list[Sequence]) -> float:
        """How long it takes to guess one more token for each."""

    def _can_draft(self, sequence: Sequence) -> bool:
        return True

    def _catch_up_seconds(self, sequence: Sequence) -> float:
        """How long it would take to compute the tokens of a sequence that the drafter lacks."""
        return 0.0

    def _best_length(
        self, drafting: list[Sequence], rows: int, depth: int, spare: int
    ) -> tuple[int, float]:
        """The draft length that gives most tokens a second, and the seconds saved per token."""
        count, guessing = len(drafting), self._pass_seconds(drafting)
        plain = best = self._cost.seconds(rows, depth) / rows
        best_length, expected = 0, float(rows)
        for length in range(1, min(-(-spare // count), MAX_DRAFT) + 1):
            gain = count * self._chance**length
            if gain * plain < guessing:  # not even if the rows were free
                break
            expected += gain
            seconds = length * guessing + self._cost.seconds(rows, depth, count * length)
            if seconds / expected < best:
                best_length, best = length, seconds / expected
        return best_length, plain - best

    def _undecided(self, sequence: Sequence) -> bool:
        """Whether the token at the start of the latest draft has yet to be sampled."""
        return sequence in self._unchecked and self._unchecked[sequence][0] == len(sequence.tokens)

    def _check(self, sequence: Sequence) -> int:
        """Update the acceptance rate from the latest draft. Returns how many tokens were right."""
        start, draft = self._unchecked.pop(sequence, (0, []))
        right = 0
        for guess, token in zip(draft, sequence.tokens[start : start + len(draft)], strict=False):
            self._trials = min(self._trials + 1, 64)
            self._chance += ((guess == token) - self._chance) / self._trials
            if guess != token:
                break
            right += 1
        return right


def _expected_remaining(sequence: Sequence) -> int:
    return min(sequence.max_length - len(sequence.tokens), max(_HORIZON, sequence.generated))
