"""Tokenizes a long text a chunk at a time, since the library takes hundreds of bytes for each byte.

Threads also take turns at their long texts, the shortest first. If hundreds ran at once, they would
take the GIL and the cores from a server's event loop and its engine.
"""

import bisect
import itertools
import re
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from tokenmill import budget, forks
from tokenmill.errors import RequestError
from tokenmill.text.backend import Backend

# In characters.
_TAKES_TURNS = 4096
_CHUNK = 1 << 14
_LONGEST_CHUNK = 1 << 19  # A byte-level tokenizer's regex panics on a match of some millions.
_CONTEXT = 256  # how far a token may depend on the text on either side of it
# The measured peak memory for each byte of text: in the list of ids, and in the library.
_IDS_BYTES, _LIBRARY_BYTES = 16, 256

_BEFORE_SPACE = re.compile(r"(?<=\S) ")
# Byte-level tokenizers also end a word at punctuation and digits, in a language without spaces too.
_WORD_END = re.compile(r"(?<=\S) |(?<=\w)\W|(?<=[^\W\d])\d")

BeforeChunk = Callable[[str, Backend], None]


def encode_chunks(
    text: str, backend: Backend, byte_level: bool, before_chunk: BeforeChunk
) -> list[int]:
    """The same ids as `backend.encode(text)`.

    Each chunk starts with the end of the one before, whose ids are then dropped. So the library
    does not take a cut for the start of a text, where it may add a space.
    """
    tokens: list[int] = []
    start = repeated = 0
    while True:
        end, overlap = _find_cut(text, start, backend, byte_level)
        before_chunk(chunk := text[start:end], backend)
        tokens += backend.encode(chunk)[repeated:]
        if end == len(text):
            return tokens
        start, repeated = end - _CONTEXT, overlap


def encode_stream(
    read: Callable[[int], str], backend: Backend, byte_level: bool
) -> Iterator[list[int]]:
    """As `encode_chunks`, for a text of which `read(n)` gives the next n characters."""
    text, repeated = "", 0
    while True:
        text += read(max(_LONGEST_CHUNK + _CONTEXT - len(text), 0))
        end, overlap = _find_cut(text, 0, backend, byte_level)
        if end + _CONTEXT > len(text) and (more := read(len(text))):
            text += more  # It has no place to cut yet.
            continue
        yield backend.encode(text[:end])[repeated:]
        if end == len(text):
            return
        text, repeated = text[end - _CONTEXT :], overlap


def _find_cut(text: str, start: int, backend: Backend, byte_level: bool) -> tuple[int, int]:
    """Where the chunk at `start` ends, and the number of tokens in its last `_CONTEXT` characters.

    It ends after a word, where the text that follows does not change the tokens so far.
    """
    pattern, longest = (_WORD_END, _LONGEST_CHUNK) if byte_level else (_BEFORE_SPACE, len(text))
    at, step = start + _CONTEXT + _CHUNK, _CONTEXT
    while found := pattern.search(text, at, start + longest):
        cut = found.start()
        before = backend.encode(text[cut - _CONTEXT : cut])
        if backend.encode(text[cut - _CONTEXT : cut + _CONTEXT])[: len(before)] == before:
            return cut, len(before)
        at, step = cut + step, 2 * step  # so that a text with no such place takes few tries
    if len(text) - start > longest:
        raise RequestError(
            f"the text has over {_LONGEST_CHUNK:,} characters in a row "
            "that the tokenizer cannot split into words"
        )
    return len(text), 0


@contextmanager
def throttled(texts: list[str], kind: str) -> Iterator[BeforeChunk]:
    """Yield a function to call before each chunk, which waits its turn and reserves its memory."""
    length = sum(map(len, texts))
    if length <= _TAKES_TURNS:
        yield lambda chunk, backend: None
        return
    throughout = _IDS_BYTES * sum(map(_utf8_length, texts))
    # For WordPiece and Unigram, every byte may be a word.
    cost = _LIBRARY_BYTES * (1 if kind == "BPE" else 2)
    with budget.reserve(0, "tokenizing the text") as held, _long_texts.join(length) as wait:

        def before_chunk(chunk: str, backend: Backend) -> None:
            wait()
            if length > _CHUNK:
                held.resize(throughout + cost * _utf8_length(chunk))
            if len(chunk) > 2 * _CHUNK:  # Normalizing can make a text many times as long.
                slices = (chunk[at : at + _CHUNK] for at in range(0, len(chunk), _CHUNK))
                size = sum(map(_utf8_length, map(backend.normalize, slices)))
                held.resize(max(held.size, throughout + cost * size))

        yield before_chunk


def _utf8_length(text: str) -> int:
    return len(text) if text.isascii() else len(text.encode(errors="replace"))


class ShortestFirst:
    def __init__(self) -> None:
        self._arrivals = itertools.count()
        self.forked()
        forks.notify_in_child(self)

    def forked(self) -> None:
        self._changed = threading.Condition()
        self._queue: list[tuple[int, int]] = []

    @contextmanager
    def join(self, length: int) -> Iterator[Callable[[], None]]:
        """Join the queue, and yield a function that blocks until this text is the shortest in it.

        Call it before each chunk, so that a shorter text can overtake a long one.
        """
        place = length, next(self._arrivals)

        def wait() -> None:
            with self._changed:
                self._changed.wait_for(lambda: self._queue[0] == place)

        with self._changed:
            bisect.insort(self._queue, place)
        try:
            yield wait
        finally:
            with self._changed:
                self._queue.remove(place)
                self._changed.notify_all()


_long_texts = ShortestFirst()
