"""Byte-pair encoding of one word, straight from a vocabulary's flat tables."""

from bisect import bisect_left
from heapq import heapify, heappop, heappush

from tokenmill.text.spelling import Spelling
from tokenmill.text.vocabulary import ID_BITS, Vocabulary, spelled_bytes

_ID_MASK = (1 << ID_BITS) - 1
_MERGED_AWAY = -1


class Bpe(Spelling):
    def __init__(self, vocabulary: Vocabulary) -> None:
        super().__init__(vocabulary)
        self._pairs = memoryview(vocabulary.merge_pairs).cast("Q")
        self._results = memoryview(vocabulary.merge_results).cast("Q")
        self._whole_words = memoryview(vocabulary.whole_words).cast("I")

    def _spell(self, word: str) -> list[int]:
        return self._whole(word) or self._merge(self._characters(word))

    def _whole(self, word: str) -> list[int]:
        if not self._whole_words:
            return []
        wanted = spelled_bytes(word, self._vocabulary.byte_level)
        at = bisect_left(self._whole_words, wanted, key=self.token_bytes)
        return [id for id in self._whole_words[at : at + 1] if self.token_bytes(id) == wanted]

    def _characters(self, word: str) -> list[int]:
        tokens = []
        for character in word:
            if (token := self._vocabulary.characters.get(character)) is not None:
                tokens.append(token)
            else:
                self._append_unknown(tokens, character)
        return tokens

    def _merge(self, tokens: list[int]) -> list[int]:
        """Apply merges by rank, then from the left. A heap keeps a huge word at n log n."""
        pairs, results, end = self._pairs, self._results, len(tokens)
        following, preceding = list(range(1, end + 1)), list(range(-1, end - 1))
        position_bits = end.bit_length()
        found: dict[int, int] = {}

        def offer(left: int) -> int:
            """Rank, position and merged id of the pair at `left` as one number; -1 if none."""
            if following[left] == end:
                return -1
            pair = tokens[left] << ID_BITS | tokens[following[left]]
            if (result := found.get(pair)) is None:
                at = bisect_left(pairs, pair)
                result = found[pair] = results[at] if at < len(pairs) and pairs[at] == pair else -1
            if result < 0:
                return -1
            return (result >> ID_BITS << position_bits | left) << ID_BITS | result & _ID_MASK

        offers = [offer(left) for left in range(end)]  # an entry of the heap is stale unless here
        heap = [entry for entry in offers if entry >= 0]
        heapify(heap)
        while heap:
            entry = heappop(heap)
            left = entry >> ID_BITS & (1 << position_bits) - 1
            if offers[left] != entry:
                continue
            right = following[left]
            tokens[left], tokens[right], offers[right] = entry & _ID_MASK, _MERGED_AWAY, -1
            following[left] = following[right]
            if following[left] < end:
                preceding[following[left]] = left
            for changed in (preceding[left], left):
                if changed >= 0:
                    offers[changed] = entry = offer(changed)
                    if entry >= 0:
                        heappush(heap, entry)
        return [token for token in tokens if token != _MERGED_AWAY]
