"""Tokenizes and checks a caller's input, without spending long on one that is far too large."""

from collections.abc import Iterator, Mapping, Sequence
from functools import cache, partial
from numbers import Integral
from typing import Any

import numpy as np

from tokenmill.errors import ContextLengthError, RequestError
from tokenmill.text import Tokenizer

_CHARACTERS_PER_TOKEN = 16  # Few texts have more. For one that does, a longer part is tokenized.
_LONGEST_WORD = 128  # in tokens. Cutting a text changes only this many tokens before the cut.
_PIECE = 4096  # characters that `refuse_oversize` tokenizes at a time


class InputLengthError(ContextLengthError):
    """An encoder's input is too long. Unlike a prompt, it need not leave room for an answer."""

    def __init__(self, what: str, tokens: int, context: int) -> None:
        RequestError.__init__(
            self, f"{what} is too long: at least {tokens} tokens > {context} maximum"
        )
        self.prompt_tokens, self.context = tokens, context


def as_list(given: object, wanted: str) -> Sequence[Any]:
    given = given.tolist() if isinstance(given, np.ndarray) else given
    if not isinstance(given, Sequence) or isinstance(given, str | bytes | bytearray):
        raise RequestError(f"{wanted}, not {type(given).__name__}")
    return given


def tokenize_up_to(
    tokenizer: Tokenizer, text: str, most: int, *, parse_special: bool = False, tail: bool = False
) -> list[int]:
    """Tokenize all of `text`, or stop once there are more than `most` tokens.

    The tokens come from the text's start, or with `tail` from its end.
    """
    size = _CHARACTERS_PER_TOKEN * (most + _LONGEST_WORD)
    while True:
        part = text[-size:] if tail else text[:size]
        tokens = tokenizer.encode(part, add_special=False, parse_special=parse_special)
        if len(text) <= size or len(tokens) > most + _LONGEST_WORD:
            return tokens
        size *= 4


def checked_ids(tokens: Sequence[Any], vocab_size: int, what: str) -> list[int]:
    for token in tokens:
        if type(token) is not int and (type(token) is bool or not isinstance(token, Integral)):
            raise RequestError(f"{what} holds {token!r:.40}, which is not a token id")
        if not 0 <= int(token) < vocab_size:
            raise RequestError(
                f"{what} has the token id {token}, outside the vocabulary (0 to {vocab_size - 1}). "
                "Ids from another tokenizer, such as tiktoken, mean nothing here: send text"
            )
    return list(map(int, tokens))


def source_ids(
    tokenizer: Tokenizer, prompt: object, parse_special: bool, vocab_size: int, context: int
) -> list[int]:
    """The input of T5's or BART's encoder. Only text gets the model's special tokens around it."""
    if isinstance(prompt, str):
        tokens = tokenize_up_to(tokenizer, prompt, context, parse_special=parse_special)
        given: Sequence[Any] = tokenizer.framed(tokens) if prompt else []
    elif parse_special:
        raise RequestError("parse_special applies only to a prompt that is text")
    else:
        given = as_list(prompt, "a prompt is text, token ids or token strings")
    if not given:
        raise RequestError("the prompt is empty")
    if len(given) > context:
        raise InputLengthError("the prompt", len(given), context)
    if all(isinstance(token, str) for token in given):
        given = [_token_id(tokenizer, spelling) for spelling in given]
    return checked_ids(given, vocab_size, "the prompt")


def _token_id(tokenizer: Tokenizer, spelling: str) -> int:
    if (token := tokenizer.token_id(spelling)) is None:
        raise RequestError(
            f"{spelling!r:.40} is not a token of this model. A list of strings is read as the "
            "tokens of one input: give a text as a string"
        )
    return token


def refuse_oversize(tokenizer: Tokenizer, context: int, prompt: object) -> None:
    """Refuse a prompt that is far too long for the context, having tokenized only its start.

    A prompt that is only somewhat too long passes here. It is refused later with its exact token
    count, which agents use to decide how much to compact.
    """
    most, texts = 2 * context + (1 << 16), [*texts_in(prompt)]
    if sum(map(len, texts)) <= 4 * most:  # It may fit, and would then be tokenized twice.
        return
    # Long runs of one character are the slowest to tokenize. Their pieces are all equal, so a cache
    # helps.
    count, tokenize = 0, cache(partial(tokenizer.encode, add_special=False, parse_special=True))
    for text in texts:
        for start in range(0, len(text), _PIECE):
            count += len(tokenize(text[start : start + _PIECE]))
            if count > most:
                raise ContextLengthError(count, context, counted_all=False)


def texts_in(prompt: object) -> Iterator[str]:
    """The strings in a text, a list of texts and ids, or messages. Malformed parts are skipped."""
    for each in prompt if isinstance(prompt, list | tuple) else [prompt]:
        if type(each) is int:
            continue
        content = each.get("content") if isinstance(each, Mapping) else each
        for part in content if isinstance(content, list | tuple) else [content]:
            if isinstance(text := part.get("text") if isinstance(part, Mapping) else part, str):
                yield text
