"""Recent responses, kept in memory for `previous_response_id`. Each API key sees only its own."""

import threading
from collections import Counter, OrderedDict, defaultdict
from dataclasses import dataclass

from tokenmill.errors import RequestError

STORE = "tokenmill.responses"
"""In an ASGI scope, the key of a store that stands in for the server's. Only a cluster sets it."""
_KEYS_AT_THEIR_LIMIT = 4
"""All keys together may hold as much as this many."""
_BYTES_PER_RESPONSE = 512  # for the objects around its JSON


class UnknownResponseError(RequestError):
    def __init__(self, id: str) -> None:
        super().__init__(
            f"previous_response_id: the response {id!r:.60}, or one before it, is not stored. It "
            "may have been deleted, dropped for newer ones, lost in a restart, or made with "
            "another key or with store off: send the whole history as input"
        )


@dataclass(frozen=True, slots=True)
class StoredResponse:
    """Each holds only its own turn, so a conversation takes no more room than its length."""

    id: str
    previous_id: str | None
    items: bytes
    """Its request's input and then its output, as a JSON list."""
    reply: bytes
    """The response object, as JSON."""
    route: object = None
    """In a cluster, what leads the next request to the replica that made this response."""

    @property
    def size(self) -> int:
        return len(self.items) + len(self.reply) + _BYTES_PER_RESPONSE


class ResponseStore:
    """A key's least recently used responses make room for its new ones. It is thread-safe."""

    def __init__(self, bytes_per_key: int) -> None:
        self.bytes_per_key = bytes_per_key
        self._lock = threading.Lock()
        self._by_key = defaultdict[str, OrderedDict[str, StoredResponse]](OrderedDict)
        self._sizes = Counter[str]()

    def add(self, key: str, response: StoredResponse) -> bool:
        """Store a response, unless it is larger than a key's limit, and tell whether it was."""
        if response.size > self.bytes_per_key:
            return False
        with self._lock:
            self._by_key[key][response.id] = response
            self._sizes[key] += response.size
            while self._sizes[key] > self.bytes_per_key:
                self._remove(key, next(iter(self._by_key[key])))
            while self._sizes.total() > _KEYS_AT_THEIR_LIMIT * self.bytes_per_key:
                [(fullest, _)] = self._sizes.most_common(1)
                self._remove(fullest, next(iter(self._by_key[fullest])))
            return response.id in self._by_key[key]

    def get(self, key: str, id: str) -> StoredResponse | None:
        with self._lock:
            return self._by_key[key].get(id)

    def delete(self, key: str, id: str) -> None:
        with self._lock:
            if id in self._by_key[key]:
                self._remove(key, id)

    def conversation(self, key: str, last_id: str | None) -> list[StoredResponse]:
        """A response and all that came before it, oldest first. They count as used."""
        found: list[StoredResponse] = []
        with self._lock:
            own, id = self._by_key[key], last_id
            while id is not None:
                if id not in own:
                    raise UnknownResponseError(last_id or "")
                found.append(own[id])
                id = own[id].previous_id
            for response in found:  # The first is dropped last, since the others need it.
                own.move_to_end(response.id)
        return found[::-1]

    def _remove(self, key: str, id: str) -> None:
        self._sizes[key] -= self._by_key[key].pop(id).size
