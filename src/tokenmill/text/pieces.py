"""WordPiece and Unigram: they spell a word by looking its pieces up, where BPE merges them."""

import math

from tokenmill.text.spelling import Spelling
from tokenmill.text.vocabulary import Vocabulary

_UNKNOWN_PENALTY = 10.0  # below the rarest piece, as in SentencePiece


class WordPiece(Spelling):
    def _spell(self, word: str) -> list[int]:
        """The longest piece that fits, over and over. A word with a gap is unknown as a whole."""
        vocabulary = self._vocabulary
        pieces, longest = vocabulary.pieces, vocabulary.longest_piece
        unknown = [] if vocabulary.unknown is None else [vocabulary.unknown]
        if len(word) > vocabulary.longest_word:
            return unknown
        tokens, word, start = [], " " + word, 0
        while start < len(word):
            for end in range(min(start + longest, len(word)), start, -1):
                if (token := pieces.get(word[start:end])) is not None:
                    break
            else:
                return unknown
            tokens.append(token)
            start = end
        return tokens


class Unigram(Spelling):
    def __init__(self, vocabulary: Vocabulary) -> None:
        super().__init__(vocabulary)
        self._scores = memoryview(vocabulary.scores).cast("d")

    def _spell(self, word: str) -> list[int]:
        """The pieces whose scores have the highest sum."""
        vocabulary, scores = self._vocabulary, self._scores
        pieces, longest = vocabulary.pieces, vocabulary.longest_piece
        unknown = vocabulary.lowest_score - _UNKNOWN_PENALTY
        best, starts = [0.0] + [-math.inf] * len(word), [0] * (len(word) + 1)
        for start in range(len(word)):
            for end in range(start + 1, min(start + longest, len(word)) + 1):
                if (token := pieces.get(word[start:end])) is not None:
                    score = best[start] + scores[token]
                elif end == start + 1:
                    score = best[start] + unknown
                else:
                    continue
                if score > best[end]:
                    best[end], starts[end] = score, start

        cuts = [len(word)]
        while cuts[-1]:
            cuts.append(starts[cuts[-1]])
        tokens: list[int] = []
        for start, end in zip(cuts[:0:-1], cuts[-2::-1], strict=True):
            if (token := pieces.get(word[start:end])) is None:
                self._append_unknown(tokens, word[start])
            else:
                tokens.append(token)
        return tokens
