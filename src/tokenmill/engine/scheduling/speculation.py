"""Speculative decoding: chooses the drafts whose expected tokens are worth their rows' time.

Drafts come from lookup, in the sequence itself and in earlier answers, and from a draft head or a
draft model if there is one. A draft only adds rows to a step. The sampler chooses every token as it
would have, and the rows after a wrong guess are discarded, so nothing here can change an answer.
"""

from tokenmill.engine.scheduling.draft_cost import DraftCost
from tokenmill.engine.scheduling.drafter import Drafter
from tokenmill.engine.scheduling.earlier_answers import AnswerLookup, EarlierAnswers
from tokenmill.engine.scheduling.prompt_lookup import Guess, PromptLookup
from tokenmill.engine.scheduling.sequence import Sequence
from tokenmill.engine.scheduling.step_time import DECODE_STEP_SECONDS, StepTimeModel

_MAX_DRAFT = 24
# Handling a drafted token costs a little, even where its row is predicted to be free.
_MIN_CHANCE = 0.06
_MAX_SLOWDOWN = 1.5  # of a step that already takes about as long as one should


class Speculator:
    def __init__(self, step_time: StepTimeModel, cost: DraftCost, drafter: Drafter | None) -> None:
        self._step_time, self._cost, self._drafter = step_time, cost, drafter
        self._lookups: dict[Sequence, PromptLookup] = {}
        self._answer_lookups: dict[Sequence, AnswerLookup] = {}
        self._answers = EarlierAnswers()
        self._proposed = -1, 0, 0  # for which step, and its sequences and depth without drafts

    def propose(self, sequences: list[Sequence], spare_rows: int) -> dict[int, list[int]]:
        """Drafts of up to `spare_rows` tokens in all, keyed by the index in `sequences`."""
        if not sequences:
            return {}
        (step, count, depth), (rows, seconds) = self._proposed, self._step_time.latest
        if step == self._step_time.steps and rows >= count:  # No step with a prompt came between.
            self._cost.observe(count, depth, rows - count, seconds)
        depth = sum([sequence.cache_position for sequence in sequences])
        self._proposed = self._step_time.steps + 1, len(sequences), depth
        if self._cost.needs_plain_step or not spare_rows:
            return {}

        guesses: dict[Sequence, Guess] = {}
        for sequence in sequences:
            drafts = sequence.speculates and sequence.max_length - len(sequence.tokens) > 1
            if drafts and (guess := self._look_up(sequence)):
                guesses[sequence] = guess
        if self._drafter:
            self._drafter.improve(guesses, sequences, spare_rows)
        return self._choose(guesses, sequences, depth, spare_rows) if guesses else {}

    def remember(self, sequence: Sequence) -> None:
        """Keep an answer that has ended, for later ones to draft from."""
        if sequence.speculates:
            self._answers.add(sequence)

    def forget(self, sequence: Sequence, *, failed: bool) -> None:
        self._lookups.pop(sequence, None)
        self._answer_lookups.pop(sequence, None)
        if self._drafter:
            self._drafter.forget(sequence, failed=failed)

    def _look_up(self, sequence: Sequence) -> Guess:
        """From the sequence itself or from an earlier answer, whichever promises more tokens."""
        if sequence not in self._lookups:
            shifted = sequence.computed - sequence.cache_position
            self._lookups[sequence] = PromptLookup(sequence.tokens, shifted, sequence.prompt_index)
            if sequence.scope in self._answers.by_scope and not sequence.skips_cache:
                self._answer_lookups[sequence] = AnswerLookup(self._answers, sequence)
        guess = self._lookups[sequence].guess(_MAX_DRAFT, _MIN_CHANCE)
        earlier = self._answer_lookups.get(sequence)
        if earlier and (other := earlier.guess(_MAX_DRAFT, _MIN_CHANCE)):
            return max(guess, other, key=lambda each: sum(chance for _, chance in each))
        return guess

    def _choose(
        self, guesses: dict[Sequence, Guess], sequences: list[Sequence], depth: int, spare_rows: int
    ) -> dict[int, list[int]]:
        """Take as many of the likeliest tokens as give the step the most tokens a second."""
        offers, rows = [], len(sequences)
        for number, sequence in enumerate(sequences):
            usable = guesses.get(sequence, [])[: sequence.max_length - len(sequence.tokens) - 1]
            offers += [(-chance, number, i, token) for i, (token, chance) in enumerate(usable)]
        offers.sort()
        expected, plain = float(rows), self._cost.seconds(rows, depth)
        longest = max(DECODE_STEP_SECONDS, _MAX_SLOWDOWN * plain)
        taken, best = 0, expected / plain
        for count, (minus_chance, *_) in enumerate(offers[:spare_rows], 1):
            expected, seconds = expected - minus_chance, self._cost.seconds(rows, depth, count)
            if seconds > longest:
                break
            if expected / seconds > best:
                taken, best = count, expected / seconds
        drafts: dict[int, list[int]] = {}
        for _, number, _, token in offers[:taken]:
            drafts.setdefault(number, []).append(token)
        return drafts
