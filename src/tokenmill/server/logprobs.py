"""A token's logprob as OpenAI writes it."""

from collections.abc import Iterable
from typing import Any

from tokenmill.library import Logprob


def spelling(raw: bytes) -> str:
    """A token's text. Parts of characters are spelled out, or they would all look alike."""
    try:
        return raw.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in raw)


def entries(tokens: Iterable[Logprob]) -> list[dict[str, Any]]:
    return [{**_entry(token), "top_logprobs": [*map(_entry, token.top)]} for token in tokens]


def _entry(token: Logprob) -> dict[str, Any]:
    return {
        "id": token.id,
        "token": spelling(token.bytes),
        "bytes": list(token.bytes),
        "logprob": token.logprob,
    }
