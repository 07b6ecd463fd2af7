"""Stored responses in a cluster. The ingress keeps them, so that any replica can go on from one.

A request takes its conversation along to the replica, whose reply brings the new response back.
"""

import json
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace

from starlette.exceptions import HTTPException

from tokenmill.cluster.affinity import PrefixHash, continued
from tokenmill.server.apis.responses.store import (
    ResponseStore,
    StoredResponse,
    UnknownResponseError,
)
from tokenmill.server.middleware.uploads import check_value_count

ADDED = "tokenmill.added"
"""In a message from a replica, the key of the response that it has made."""


@dataclass(slots=True)
class LentConversation:
    """What a replica uses in place of a store, for one request."""

    bytes_per_key: int
    earlier: Sequence[StoredResponse] = ()
    added: list[StoredResponse] = field(default_factory=list)

    @property
    def size(self) -> int:
        return sum(response.size for response in self.earlier)

    def conversation(self, key: str, last_id: str | None) -> Sequence[StoredResponse]:
        if last_id and not (self.earlier and self.earlier[-1].id == last_id):
            raise UnknownResponseError(last_id)
        return self.earlier if last_id else ()

    def add(self, key: str, response: StoredResponse) -> bool:
        if fits := response.size <= self.bytes_per_key:
            self.added.append(response)
        return fits


def lend(
    store: ResponseStore, key: str, body: bytes, hashes: list[PrefixHash]
) -> tuple[LentConversation, list[PrefixHash]]:
    """The conversation that a request names, and the hashes that lead to the replica that had it.

    The replica refuses a bad body or an unknown id, as a single server would.
    """
    earlier: Sequence[StoredResponse] = ()
    with suppress(HTTPException, ValueError, RecursionError):
        check_value_count(body)
        match json.loads(body):
            case {"previous_response_id": str(id)}:
                earlier = store.conversation(key, id)
    if earlier and isinstance(last := earlier[-1].route, PrefixHash):
        hashes = continued(last, hashes)
    without_replies = [replace(response, reply=b"") for response in earlier]
    return LentConversation(store.bytes_per_key, without_replies), hashes
