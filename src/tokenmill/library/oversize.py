"""Refuses a prompt that is far too long for the context, having tokenized only its start."""

from collections.abc import Iterator, Mapping
from functools import cache, partial
from typing import TYPE_CHECKING

from tokenmill.errors import ContextLengthError

if TYPE_CHECKING:
    from tokenmill.library.model import Model

_PIECE = 4096  # characters


def refuse_oversize(model: "Model", prompt: object) -> None:
    """One that is merely too long passes, since agents compact by the count in its refusal."""
    most, texts = 2 * model.ctx_size + (1 << 16), [*_texts(prompt)]
    # A prompt that fits is not tokenized twice, and an encoder's is read only as far as it fits.
    if sum(map(len, texts)) <= 4 * most or model.networks.encoder:
        return
    # Long runs of one character are the slowest to spell, and their pieces are all alike.
    count, tokenize = 0, cache(partial(model.tokenize, parse_special=True))
    for text in texts:
        for start in range(0, len(text), _PIECE):
            count += len(tokenize(text[start : start + _PIECE]))
            if count > most:
                raise ContextLengthError(count, model.ctx_size, counted_all=False)


def _texts(prompt: object) -> Iterator[str]:
    """Of a text, a list of texts and ids, or messages. What is malformed is refused later."""
    for each in prompt if isinstance(prompt, list | tuple) else [prompt]:
        if type(each) is int:
            continue
        content = each.get("content") if isinstance(each, Mapping) else each
        for part in content if isinstance(content, list | tuple) else [content]:
            if isinstance(text := part.get("text") if isinstance(part, Mapping) else part, str):
                yield text
