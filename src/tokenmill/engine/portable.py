"""The records in which a cache's contents leave an engine, and come back to one."""

from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

from tokenmill.engine.cache.table import PageTable, Swapped, keys_of


class Session:
    """Carries a conversation's shifted or self-extended cache from one request to the next.

    That cache is in no index. It is held here as bytes, and is freed with the session.
    """

    def __init__(self) -> None:
        self.held: list[Swapped] = []


@dataclass(frozen=True, slots=True, eq=False)
class Prefix:
    """Tokens, and all else that their keys and values depend on. See `Engine.prefix`."""

    tokens: Sequence[int]
    salts: Mapping[int, int] = field(default_factory=dict)
    session: Session | None = None

    def key(self, start: int, end: int) -> bytes:
        """What sets these tokens apart, after equal ones before them. It is no secret hash."""
        return repr(keys_of(self.tokens, self.salts, start, end)).encode()

    def table(self) -> PageTable:
        return PageTable(list(self.tokens), self.salts)


class Piece(NamedTuple):
    kind: str
    """A `Kind` of slot. A session's cache is a "swapped", and after it each "swapped_page"."""
    end: int
    """How many tokens of the prefix it reaches to. Only the last page may be partial."""
    data: bytes | memoryview


class Tier(Protocol):
    """Where prefixes are kept beyond the engine's memory."""

    def fetch(self, prefix: Prefix) -> Future[Any] | None:
        """Start to restore a prompt, if that is of use. Its request waits for the future."""

    def store(self, prefix: Prefix) -> None:
        """Take note of a prefix that is now cached. This runs on the engine's thread."""

    def close(self) -> None:
        """The engine still exports while this runs."""
