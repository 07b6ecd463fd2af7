"""The cluster's entry point. It checks the caller, and relays each request to a replica."""

import asyncio
import logging
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any
from uuid import uuid4

from prometheus_client import Metric, generate_latest
from prometheus_client.parser import text_string_to_metric_families
from ray.exceptions import RayError
from ray.serve.exceptions import RayServeException
from ray.serve.handle import DeploymentHandle
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from tokenmill import budget
from tokenmill.cluster.affinity import RoutedRequest, prefix_hashes
from tokenmill.cluster.local import confine_actor
from tokenmill.cluster.replica import ForwardedRequest
from tokenmill.cluster.responses import ADDED, lend
from tokenmill.errors import TokenmillError
from tokenmill.server import ApiKeys, ServerSettings
from tokenmill.server.apis import responses
from tokenmill.server.apis.responses.store import STORE, ResponseStore
from tokenmill.server.app import error_event, error_response, guards
from tokenmill.server.handling.context import disconnected
from tokenmill.server.middleware.admission import AdmissionControl, AdmissionMiddleware, whole_body
from tokenmill.server.middleware.keys import CALLER, caller_of
from tokenmill.server.workers import run_in_thread

log = logging.getLogger(__name__)

_PROBE_SECONDS = 5
# Relaying a message takes about a millisecond whatever its size. So the replicas batch a stream's
# tokens, more of them as more streams are open, to stay within this rate.
_MESSAGES_PER_SECOND = 500
_SMALL_BODY = 1 << 14  # Hashing it costs less than waking a thread.
_BROADCAST_ROUTES = {("GET", "/metrics"), ("POST", "/models/load"), ("POST", "/models/unload")}
_PERSISTENT_ROUTE = ("POST", "/lora-adapters")
_SCOPE = ("type", "http_version", "method", "scheme", "path", "query_string")
# The ingress has checked the key and decoded the body, so replicas get only these headers.
_HEADERS = frozenset({b"accept", b"content-type", b"host", b"if-none-match", b"x-request-id"})


class Ingress:
    def __init__(
        self, replicas: DeploymentHandle[Any], keys: ApiKeys, settings: Mapping[str, Any]
    ) -> None:
        confine_actor()
        keys.check_files()
        self._relay = _Relay(replicas, ServerSettings(**settings))
        self._keys = keys

    def __serve_build_asgi_app__(self) -> ASGIApp:
        relay = self._relay
        admission = Middleware(AdmissionMiddleware, relay.admission, relay.refuse)
        own = (
            Route(relay.settings.api_prefix + route.path, route.endpoint, methods=route.methods)
            for route in responses.STORE_ROUTES
        )

        async def refuse(request: Request, error: Exception) -> Response:
            return relay.refuse(request.scope, error)

        app = Starlette(
            routes=[*own, Route("/{path:path}", relay)],
            middleware=[*guards(self._keys, relay.settings, relay.refuse), admission],
            exception_handlers={HTTPException: refuse, TokenmillError: refuse},
        )
        app.state.responses = relay.responses
        return app


class _Relay:
    def __init__(self, replicas: DeploymentHandle[Any], settings: ServerSettings) -> None:
        self.settings, self.refuse = settings, partial(error_response, prefix=settings.api_prefix)
        self.admission = AdmissionControl(settings.max_requests)
        self.responses = ResponseStore(settings.response_store << 20)
        self._replicas, self._streams = replicas, replicas.options(stream=True)
        self._changes: dict[str, ForwardedRequest] = {}
        """The last POST to /lora-adapters for each model, for replicas that start later."""
        self._changes_recovered = False
        """Whether the changes from before a restart of the ingress were fetched from a replica."""

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        reply = _ClientReply(send)
        try:
            body = await whole_body(receive)
            headers = [header for header in scope["headers"] if header[0] in _HEADERS]
            checked = {"headers": headers, CALLER: caller_of(scope)}
            call = ForwardedRequest({name: scope[name] for name in _SCOPE} | checked, body)
            await _while_connected(receive, self._forward(call, reply))
        except (RayError, RayServeException, TimeoutError) as cause:
            log.warning("No replica answered a request: %s", type(cause).__name__)
            lost = HTTPException(503, "the replica stopped: try again")
            if reply.status is None:
                await self.refuse(scope, lost)(scope, receive, send)
            elif reply.open:
                last = error_event(scope, lost, self.settings.api_prefix)
                await send({"type": "http.response.body", "body": last})

    async def _forward(self, call: ForwardedRequest, reply: "_ClientReply") -> None:
        route = call.scope["method"], call.scope["path"].removeprefix(self.settings.api_prefix)
        # A health probe times out, while other requests wait for a replica to come back.
        async with asyncio.timeout(_PROBE_SECONDS if route[1].endswith("/health") else None):
            if route in _BROADCAST_ROUTES:
                replies = await self._broadcast("answer_whole", call)
                return await reply.send(_merge(replies, metrics=route[1] == "/metrics"))
            if not self._changes_recovered:
                earlier = max(await self._broadcast("apply_changes", {}), key=len)
                self._changes, self._changes_recovered = earlier | self._changes, True
            prefix = partial(prefix_hashes, call.body, caller_of(call.scope).tenant)
            hashes = prefix() if len(call.body) < _SMALL_BODY else await run_in_thread(prefix)
            key, memory = caller_of(call.scope).id, budget.reserve(0, "the stored history")
            if route[1].startswith(responses.ROOTS):
                lending = self.responses, key, call.body, hashes
                call.scope[STORE], hashes = await run_in_thread(lend, *lending)
                memory.resize(call.scope[STORE].size)  # Ray copies it.
            changes, gap = dict(self._changes), self.admission.active / _MESSAGES_PER_SECOND
            routed = RoutedRequest(hashes)
            answer: Any = self._streams.answer.remote(call, changes=changes, gap=gap, routed=routed)
            try:
                async for messages in answer:
                    if route == _PERSISTENT_ROUTE and messages[0].get("status") == 200:
                        await self._record_change(call)
                    if added := messages[-1].pop(ADDED, None):
                        self.responses.add(key, replace(added, route=hashes and hashes[-1]))
                    await reply.send(messages)
            finally:
                routed.finished = True
                memory.release()
                if reply.status is None or reply.open:
                    answer.cancel()

    async def _broadcast(self, method: str, argument: object) -> list[Any]:
        """Call a method on every replica. Return the results, or raise if all of them failed."""
        asked = self._replicas.broadcast(method, argument)
        ends = await asked.results_async(return_exceptions=True)
        if not (results := [end for end in ends if not isinstance(end, BaseException)]):
            raise ends[0]
        return results

    async def _record_change(self, call: ForwardedRequest) -> None:
        """Remember a successful change of adapter scales, and apply it on every replica."""
        model = Request(call.scope).query_params.get("model", "")
        # Keep the latest change last, as two names may mean one model.
        self._changes.pop(model, None)
        # The unique id keeps a repeat of an earlier change from being skipped as applied.
        self._changes[model] = ForwardedRequest(
            call.scope | {"tokenmill.change": uuid4()}, call.body
        )
        # The replicas also remember the changes, in case the ingress dies.
        await self._broadcast("apply_changes", dict(self._changes))


class _ClientReply:
    """Sends messages to the client, and tracks whether the response has begun and is still open."""

    def __init__(self, send: Send) -> None:
        self._send = send
        self.status: int | None = None
        self.open = False

    async def send(self, messages: Sequence[Message]) -> None:
        for message in messages:
            self.status = message.get("status", self.status)
            self.open = "status" in message or message.get("more_body", False)
            await self._send(message)


async def _while_connected(receive: Receive, work: Any) -> None:
    """Await `work`, and cancel it if the client disconnects."""
    working, watching = asyncio.create_task(work), asyncio.create_task(disconnected(receive))
    try:
        await asyncio.wait([working, watching], return_when=asyncio.FIRST_COMPLETED)
    finally:
        watching.cancel()
        working.cancel()
    with suppress(asyncio.CancelledError):
        await working


def _merge(replies: Sequence[tuple[str, list[Message]]], *, metrics: bool) -> list[Message]:
    """Merge pairs of a replica's name and its reply. The request succeeds if any replica did."""
    start, *rest = min((messages for _, messages in replies), key=lambda m: m[0]["status"])
    if not metrics or start["status"] != 200:
        return [start, *rest]
    body = generate_latest(_LabelledMetrics(replies))
    headers = [header for header in start["headers"] if header[0] != b"content-length"]
    return [{**start, "headers": headers}, {"type": "http.response.body", "body": body}]


class _LabelledMetrics:
    """All replicas' metrics, each labelled with its replica.

    A sum would fall when one replica restarts, which Prometheus would take for a reset.
    """

    def __init__(self, replies: Sequence[tuple[str, list[Message]]]) -> None:
        self._replies = replies

    def collect(self) -> Iterator[Metric]:
        families: dict[str, Metric] = {}
        for replica, (start, *rest) in self._replies:
            text = b"".join(message["body"] for message in rest).decode()
            for family in text_string_to_metric_families(text if start["status"] == 200 else ""):
                for sample in family.samples:
                    sample.labels["replica"] = replica
                if (first := families.setdefault(family.name, family)) is not family:
                    first.samples += family.samples
        return iter(families.values())
