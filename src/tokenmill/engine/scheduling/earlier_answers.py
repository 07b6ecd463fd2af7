"""Lookup in earlier answers: guesses that a sequence goes on as one did after the same words.

Answers are kept by scope, as the prefix cache is. The count of accepted tokens and the speed of an
answer would otherwise tell one API key what the model wrote for another.
"""

from collections import deque
from collections.abc import Iterator

from tokenmill.engine.scheduling.prompt_lookup import Guess
from tokenmill.engine.scheduling.sequence import Sequence

_NGRAM = 4
_LONG = 16  # Matches of this length and more are of one kind.
_PRIORS = {3: 0.35, 4: 0.7, 5: 0.9}
"""By the bits in a match's length: the initial probability that its next token is right."""
_MAX_ANSWER = 4096  # The rest of an answer is not kept, so that indexing holds up no step.
_MAX_TOKENS = 1 << 16  # of all scopes together, which is about 15 MB

_Place = tuple[list[int], int]
"""An answer, and an index in it."""


class EarlierAnswers:
    """The latest answers, each with the end of its prompt."""

    def __init__(self) -> None:
        self._answers: deque[tuple[int, list[int]]] = deque()  # each with its scope, oldest first
        self._size = 0
        self.by_scope: dict[int, dict[tuple[int, ...], _Place]] = {}
        """The place after each n-gram's latest occurrence."""

    def add(self, sequence: Sequence) -> None:
        start = max(sequence.prompt_length - _LONG, 0)
        answer = sequence.tokens[start : start + _MAX_ANSWER]
        if sequence.generated < _NGRAM or len(answer) <= _NGRAM:
            return
        places = self.by_scope.setdefault(sequence.scope, {})
        for index, ngram in enumerate(_ngrams(answer), _NGRAM):
            places[ngram] = answer, index
        self._answers.append((sequence.scope, answer))
        self._size += len(answer)
        while self._size > _MAX_TOKENS:
            self._remove(*self._answers.popleft())

    def _remove(self, scope: int, answer: list[int]) -> None:
        self._size -= len(answer)
        places = self.by_scope[scope]
        for ngram in _ngrams(answer):
            if ngram in places and places[ngram][0] is answer:
                del places[ngram]
        if not places:  # It was the scope's latest answer.
            del self.by_scope[scope]


class AnswerLookup:
    """Follows one earlier answer for as long as a sequence agrees with it."""

    def __init__(self, answers: EarlierAnswers, sequence: Sequence) -> None:
        self._answers, self._scope, self._tokens = answers, sequence.scope, sequence.tokens
        self._source: list[int] = []  # the answer that it follows
        self._next = self._length = 0  # where the match ends in the source, and its length
        self._seen = len(self._tokens)
        self._chances, self._trials = dict(_PRIORS), dict.fromkeys(_PRIORS, 4)

    def guess(self, most: int, min_chance: float) -> Guess:
        """As `PromptLookup.guess`."""
        for token in self._tokens[self._seen :]:
            self._follow(token)
        self._seen = len(self._tokens)
        if self._length < _LONG or self._next >= len(self._source):
            self._find()
        draft: Guess = []
        chance = 1.0
        for length, token in enumerate(self._source[self._next : self._next + most], self._length):
            chance *= self._chances[_kind(length)]
            if chance < min_chance:
                break
            draft.append((token, chance))
        return draft

    def _follow(self, token: int) -> None:
        if self._next < len(self._source):
            kind, right = _kind(self._length), token == self._source[self._next]
            self._trials[kind] = trials = min(self._trials[kind] + 1, 48)
            self._chances[kind] += (right - self._chances[kind]) / trials
            if right:
                self._next, self._length = self._next + 1, self._length + 1
                return
        self._source, self._length = [], 0

    def _find(self) -> None:
        """Switch to the latest answer with the sequence's last n-gram, if it matches better."""
        tokens, places = self._tokens, self._answers.by_scope.get(self._scope, {})
        if place := places.get(tuple(tokens[-_NGRAM:])):
            (answer, index), length = place, _NGRAM
            most = min(index, len(tokens), _LONG)
            while length < most and answer[index - length - 1] == tokens[-length - 1]:
                length += 1
            if length > self._length or self._next >= len(self._source):
                self._source, self._next, self._length = answer, index, length


def _kind(length: int) -> int:
    return min(length, _LONG).bit_length()


def _ngrams(answer: list[int]) -> Iterator[tuple[int, ...]]:
    """Each one that another token follows."""
    return zip(*(answer[first:-1] for first in range(_NGRAM)), strict=False)
