"""How code outside the engine identifies a cached prefix, and where one may be stored."""

from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field, replace
from typing import Any, Protocol, Self

from tokenmill.engine.cache.session import Session
from tokenmill.engine.cache.table import PageTable, keys_of, scope_of


@dataclass(frozen=True, slots=True, eq=False)
class Prefix:
    """Tokens, with salts for all else that their keys and values depend on. See `Engine.prefix`."""

    tokens: Sequence[int]
    salts: Mapping[int, int] = field(default_factory=dict)
    session: Session | None = None

    def key(self, start: int, end: int) -> bytes:
        """The cache keys of `tokens[start:end]` as bytes. They are not hashed."""
        return repr(keys_of(self.tokens, self.salts, start, end)).encode()

    def extends(self, other: "Prefix") -> bool:
        return self.salts == other.salts and self.tokens[: len(other.tokens)] == other.tokens

    def of_tenant(self, tenant: str) -> Self:
        """This prefix as it is keyed in a tenant's cache."""
        if not tenant:
            return self
        return replace(self, salts={**self.salts, 0: self.salts.get(0, 0) + scope_of(tenant)})

    def table(self) -> PageTable:
        return PageTable(list(self.tokens), self.salts)


class CacheTier(Protocol):
    """Storage for prefixes behind the cache in memory, such as the disk."""

    def fetch(self, prefix: Prefix) -> Future[Any] | None:
        """Start restoring a prompt, if that is worthwhile. Its request waits for the future."""

    def store(self, prefix: Prefix) -> None:
        """Note that a prefix is cached and can be exported. This runs on the engine's thread."""

    def close(self) -> None:
        """Finish pending work. `Engine.export` still works during this call."""
