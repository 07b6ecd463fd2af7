"""One replica: the whole server without a socket. The ingress calls it through Ray."""

import asyncio
import logging
from collections.abc import AsyncIterator, Callable, Mapping
from dataclasses import dataclass
from typing import Any

from ray import serve
from starlette.types import Message

from tokenmill.cluster.affinity import RoutedRequest
from tokenmill.cluster.local import confine_actor
from tokenmill.cluster.responses import ADDED
from tokenmill.errors import EngineError
from tokenmill.server import Catalog, create_app
from tokenmill.server.apis.responses.store import STORE

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class ForwardedRequest:
    """An HTTP request as the ingress sends it to a replica."""

    scope: dict[str, Any]
    body: bytes


class ServerReplica:
    async def __init__(  # type: ignore[misc]  # Serve awaits it, on the loop that will answer
        self, open_catalog: Callable[[], Catalog], settings: Mapping[str, Any]
    ) -> None:
        confine_actor()
        self._name = serve.get_replica_context().replica_id.unique_id
        self._catalog = open_catalog()
        self._app = create_app(self._catalog, **settings)
        self._applied: dict[str, ForwardedRequest] = {}
        self._applying = asyncio.Lock()
        self._running: set[asyncio.Task[None]] = set()
        log.info("A replica is ready")

    async def answer(
        self,
        call: ForwardedRequest,
        *,
        changes: Mapping[str, ForwardedRequest],
        gap: float,
        routed: RoutedRequest,
    ) -> AsyncIterator[list[Message]]:
        """Yield the response's ASGI messages, in groups that are at least `gap` seconds apart.

        Any of the `changes` that this replica has missed are applied first. Only the router reads
        `routed`.
        """
        await self.apply_changes(changes)
        async for messages in self._run(call, gap):
            # A response is stored before its last message is sent, so this misses none.
            if (lent := call.scope.get(STORE)) and lent.added:
                messages[-1] = {**messages[-1], ADDED: lent.added.pop()}
            yield messages

    async def apply_changes(
        self, changes: Mapping[str, ForwardedRequest]
    ) -> dict[str, ForwardedRequest]:
        """Replay the requests that this replica has not yet seen, and return all that it has."""
        async with self._applying:
            for key, change in changes.items():
                if self._applied.get(key) != change:
                    await self.answer_whole(change)
                    self._applied.pop(key, None)
                    self._applied[key] = change
            return dict(self._applied)

    async def answer_whole(self, call: ForwardedRequest) -> tuple[str, list[Message]]:
        """This replica's name, and all of the response's messages."""
        reply = [message async for messages in self._run(call) for message in messages]
        return self._name, reply

    async def _run(self, call: ForwardedRequest, gap: float = 0) -> AsyncIterator[list[Message]]:
        sent: asyncio.Queue[Message | None] = asyncio.Queue()
        arriving: asyncio.Queue[Message] = asyncio.Queue()
        arriving.put_nowait({"type": "http.request", "body": call.body})

        async def respond() -> None:
            try:
                await self._app(dict(call.scope), arriving.get, sent.put)
            except Exception:  # The client has been sent a 500 already.
                log.exception("a request failed")
            finally:
                sent.put_nowait(None)

        self._running.add(task := asyncio.create_task(respond()))
        task.add_done_callback(self._running.discard)
        try:
            while True:
                waiting = [await sent.get(), *(sent.get_nowait() for _ in range(sent.qsize()))]
                if messages := _joined([message for message in waiting if message is not None]):
                    yield messages
                if waiting[-1] is None:
                    return
                # Do not sleep after the headers and opening events, or the first token would wait.
                if messages[-1].get("more_body") and "status" not in messages[0]:
                    await asyncio.sleep(gap)
        finally:
            # Ray cancels this generator when the client leaves. Pass that on as a disconnect.
            arriving.put_nowait({"type": "http.disconnect"})

    async def check_health(self) -> None:
        if not self._catalog.check_health():
            raise EngineError("no model is left that works")

    async def __del__(self) -> None:
        if hasattr(self, "_catalog"):
            await self._catalog.close()


def _joined(messages: list[Message]) -> list[Message]:
    """Join the body's messages into one, which follows the headers' message if there is one."""
    heads = [message for message in messages if "status" in message]
    if not (rest := messages[len(heads) :]):
        return heads
    return [*heads, {**rest[-1], "body": b"".join(message.get("body", b"") for message in rest)}]
