"""Text to token ids and back. Safe across threads.

A user's text never becomes a control token: the library's model lacks them, and the library matches
their spellings only in a call that asks for it.
"""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import cached_property, lru_cache, partial

from tokenmill.errors import ModelError, RequestError
from tokenmill.text.added import AddedTokens
from tokenmill.text.backend import Backend, Json, PackedModel
from tokenmill.text.chunks import BeforeChunk, encode_chunks, encode_stream, throttled
from tokenmill.text.vocabulary import Vocabulary, is_bracketed, spelled_bytes, steps


def require_unicode(text: str) -> None:
    """Refuse a lone surrogate, which JSON and Python strings can hold but UTF-8 cannot."""
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise RequestError(
            f"text is not valid Unicode: it has the lone surrogate U+{ord(text[error.start]):04X}"
        ) from None


class Tokenizer:
    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        self.token_starts = memoryview(vocabulary.token_starts).cast("I")
        """Where each token starts among the bytes of all tokens, and where the last one ends."""
        self.vocab_size = len(self.token_starts) - 1
        self.dummy_space = vocabulary.dummy_space
        self.named = vocabulary.named
        self.prefix, self.suffix = vocabulary.prefix, vocabulary.suffix
        self.between, self.typed = vocabulary.between, vocabulary.typed
        for id in *self.prefix, *self.between, *self.suffix:
            if type(id) is not int or not 0 <= id < self.vocab_size:
                raise ModelError(f"the tokenizer's special token {id!r:.20} is not among its ids")
        special = {token["content"]: token for token in vocabulary.added if token["special"]}
        self.special = AddedTokens(special)
        self.bracketed: Mapping[str, Json] = {
            token["content"]: token for token in vocabulary.added if is_bracketed(token)
        }
        """The added tokens that look like markup but are not marked as special, like <think>."""
        self._model = PackedModel(vocabulary.model)
        self._backend = lru_cache(maxsize=8)(partial(_backend, vocabulary, self._model))
        self._marks_start = any(map(_only_at_start, steps(vocabulary.pre_tokenizer)))

    def warm_up(self) -> None:
        """Build the library's whole model now, so that no later text stalls every thread for it."""
        with self._model.lock:
            self._model.build_whole()

    def encode(self, text: str, *, add_special: bool, parse_special: bool) -> list[int]:
        """`add_special` adds the BOS, if the model has one and the text does not start with it.

        `parse_special` turns the spelling of a control token into that token.
        """
        require_unicode(text)
        tokens = self._encode([text], parse_special, frozenset())
        return self.framed(tokens) if add_special else tokens

    def encode_stream(self, read: Callable[[int], str]) -> Iterator[list[int]]:
        """The ids of a plain text, a part at a time. `read` is the method of a file."""
        backend = self._backend(False, frozenset(), self._marks_start)
        return encode_stream(read, backend, self._vocabulary.byte_level)

    def framed(self, tokens: list[int]) -> list[int]:
        """`tokens` with the model's special tokens around them, such as BOS and EOS."""
        return self._with_prefix(tokens) + self.suffix

    def encode_chat(
        self, parts: Iterable[str | int], plain: frozenset[str] = frozenset()
    ) -> list[int]:
        """Encode a rendered chat, given as control tokens and the plain text between them.

        Where the text spells one of the `bracketed` tokens that `plain` lists, it stays text.
        """
        tokens = self._encode(list(parts), False, plain)
        return self._with_prefix(tokens) if self._vocabulary.prefix_in_chat else tokens

    def token_bytes(self, token: int) -> bytes:
        """A token's decoded bytes. Empty for a control token, or an id beyond the vocabulary."""
        if not 0 <= token < self.vocab_size:
            return b""
        starts = self.token_starts
        return self._vocabulary.token_bytes[starts[token] : starts[token + 1]]

    def first_difference(self, other: "Tokenizer") -> int | None:
        """The first id that stands for other bytes in another vocabulary, if there is one."""
        ids = range(max(self.vocab_size, other.vocab_size))
        return next((id for id in ids if self.token_bytes(id) != other.token_bytes(id)), None)

    def spelling(self, token: int) -> bytes:
        """As `token_bytes`, but a control token gives its name, such as b"<|im_end|>"."""
        return self.token_bytes(token) or self._spellings.get(token, b"")

    @cached_property
    def _spellings(self) -> dict[int, bytes]:
        return {token["id"]: text.encode() for text, token in self.special.by_spelling.items()}

    def token_id(self, spelling: str) -> int | None:
        """The token that the vocabulary lists as `spelling`, like "▁the", "Ġthe" or "</s>"."""
        require_unicode(spelling)
        vocabulary = self._vocabulary
        if spelling in self._added_ids:
            return self._added_ids[spelling]
        if vocabulary.kind == "WordPiece":
            spelling = spelling[2:] if spelling.startswith("##") else f" {spelling}"
        if byte := re.fullmatch("<0x([0-9A-F]{2})>", spelling):
            return vocabulary.byte_tokens.get(int(byte[1], 16))
        return self._by_bytes.get(spelled_bytes(spelling, vocabulary.byte_level))

    @cached_property
    def _added_ids(self) -> dict[str, int]:
        added = (*self._vocabulary.added, *self.special.by_spelling.values())
        return {token["content"]: token["id"] for token in added}

    @cached_property
    def _by_bytes(self) -> dict[bytes, int]:
        ids = set(range(self.vocab_size)) - set(self._vocabulary.byte_tokens.values())
        return {spelled: id for id in ids if (spelled := self.token_bytes(id))}

    def decode(self, tokens: Iterable[int]) -> str:
        """Decode a whole text, dropping SentencePiece's dummy space. Bad bytes become U+FFFD."""
        text = b"".join(map(self.token_bytes, tokens)).decode(errors="replace")
        return text.removeprefix(" ") if self.dummy_space else text

    def _with_prefix(self, tokens: list[int]) -> list[int]:
        prefix = self._vocabulary.prefix
        return tokens if tokens[: len(prefix)] == prefix else prefix + tokens

    def _encode(self, parts: list[str | int], special: bool, plain: frozenset[str]) -> list[int]:
        texts = [part for part in parts if isinstance(part, str)]
        tokens: list[int] = []
        with throttled(texts, self._vocabulary.kind) as before_chunk:
            for part in parts:
                if isinstance(part, int):
                    tokens.append(part)
                elif part:
                    backend = self._backend(special, plain, self._marks_start and not tokens)
                    tokens += self._encode_text(part, backend, before_chunk)
        return tokens

    def _encode_text(self, text: str, backend: Backend, before_chunk: BeforeChunk) -> list[int]:
        return encode_chunks(text, backend, self._vocabulary.byte_level, before_chunk)


def _backend(
    vocabulary: Vocabulary, model: PackedModel, special: bool, plain: frozenset[str], at_start: bool
) -> Backend:
    """A backend that matches the control tokens if `special`, and other added ones but `plain`."""
    added = [
        {**token, "normalized": False} if token["special"] else token
        for token in vocabulary.added
        if (special if token["special"] else token["content"] not in plain)
    ]
    splitters = [
        {**step, "prepend_scheme": "never"} if _only_at_start(step) and not at_start else step
        for step in steps(vocabulary.pre_tokenizer)
    ]
    pre_tokenizer = {"type": "Sequence", "pretokenizers": splitters}
    return Backend(model, vocabulary.normalizer, pre_tokenizer, added)


def _only_at_start(step: Json) -> bool:
    """Whether a pre-tokenizer adds a dummy space at a prompt's start, but not after a token."""
    return step.get("prepend_scheme") == "first"
