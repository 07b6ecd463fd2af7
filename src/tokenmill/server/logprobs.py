"""A token's logprob as OpenAI writes it."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

from tokenmill.library import Logprob


def spelling(raw: bytes) -> str:
    """A token's text. Parts of characters are spelled out, or they would all look alike."""
    try:
        return raw.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in raw)


def entries(tokens: Iterable[Logprob]) -> list[Callable[[], dict[str, Any]]]:
    """Each is made as the reply is serialized."""
    return [partial(_with_alternatives, token) for token in tokens]


def _with_alternatives(token: Logprob) -> dict[str, Any]:
    return {**_entry(token), "top_logprobs": [*map(_entry, token.top)]}


def _entry(token: Logprob) -> dict[str, Any]:
    return {
        "id": token.id,
        "token": spelling(token.bytes),
        "bytes": list(token.bytes),
        "logprob": token.logprob,
    }
