"""What BPE, WordPiece and Unigram share: each token's bytes, and a cache of spelled words."""

from abc import ABC, abstractmethod

from tokenmill.text.vocabulary import Vocabulary

_CACHED_WORDS = 16384
_CACHED_LENGTH = 64


def remember(cache: dict[str, list[int]], word: str, tokens: list[int]) -> None:
    if len(cache) >= _CACHED_WORDS:
        cache.clear()
    if len(word) <= _CACHED_LENGTH:
        cache[word] = tokens


class Spelling(ABC):
    """A way to turn one word into tokens."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        self._bytes = vocabulary.token_bytes
        self._starts = memoryview(vocabulary.token_starts).cast("I")
        self._cache: dict[str, list[int]] = {}
        self.size = len(self._starts) - 1

    def token_bytes(self, token: int) -> bytes:
        if 0 <= token < self.size:
            return self._bytes[self._starts[token] : self._starts[token + 1]]
        return b""

    def encode(self, word: str) -> list[int]:
        """The list may be shared: do not change it."""
        tokens = self._cache.get(word)
        if tokens is None:
            tokens = self._spell(word)
            remember(self._cache, word, tokens)
        return tokens

    @abstractmethod
    def _spell(self, word: str) -> list[int]: ...

    def _append_unknown(self, tokens: list[int], character: str) -> None:
        """For a character that no token spells."""
        vocabulary = self._vocabulary
        unknown = vocabulary.unknown
        if all(byte in vocabulary.byte_tokens for byte in character.encode()):
            tokens += [vocabulary.byte_tokens[byte] for byte in character.encode()]
        elif unknown is not None and not (vocabulary.fuse_unknown and tokens[-1:] == [unknown]):
            tokens.append(unknown)
