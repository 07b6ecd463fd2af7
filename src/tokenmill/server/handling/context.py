"""The state of one HTTP request: the model that it holds, and what its log line will say.

A route calls `acquire_model`. `ContextMiddleware` releases the model when the response has ended,
however it ends, and then logs the request.
"""

import asyncio
import re
import time
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field

from starlette.datastructures import Headers, MutableHeaders
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from tokenmill import budget
from tokenmill.errors import RequestError
from tokenmill.library import Client, Model, Usage
from tokenmill.library.pool import ModelInstance
from tokenmill.server.catalog import Catalog, CatalogEntry
from tokenmill.server.errors import CLIENT_LEFT
from tokenmill.server.logs import new_request_id, request_id
from tokenmill.server.middleware.keys import caller_of
from tokenmill.server.settings import ServerSettings
from tokenmill.server.slots import DEFAULT_SLOT_COUNT, Slot
from tokenmill.server.traffic import Outcome
from tokenmill.server.workers import run_in_thread

ID_HEADER = "X-Request-Id"
_PLAIN_ID = re.compile(r"[\w.:-]{1,64}", re.ASCII)
"""An id of the client's or of a proxy's is kept if it can be logged as it is."""

# The capabilities that a route looks for in a model, best first, by a word in its path. Any other
# route looks for "completion".
_TASKS = {
    "embed": ["embedding"],
    "rerank": ["rerank"],
    "/audio/": ["transcription"],
    "infill": ["infill"],
    # Exactly the models with a chat template have "tools". But a request may bring its own.
    **{word: ["tools", "completion"] for word in ("/chat", "/messages", "/responses")},
}


@dataclass(slots=True)
class RequestContext:
    started: float = field(default_factory=time.perf_counter)
    instance: ModelInstance | None = None
    """The model that `acquire_model` took. A request takes at most one."""
    load_seconds: float = 0.0
    """How long it waited for that model."""
    usages: list[Usage] = field(default_factory=list)
    status: int = 500
    aborted: int | None = None
    """The status to log if the response broke off, perhaps after a 200 had been sent."""

    def abort(self, status: int) -> None:
        """Only the first cause counts, since a client that leaves can also fail its answer."""
        self.aborted = self.aborted or status


current_request: ContextVar[RequestContext] = ContextVar("current_request")
"""Also set on the threads that `run_in_thread` uses for the request."""


class ContextMiddleware:
    """Gives each request its id and its context. At the end it releases the model, and reports."""

    def __init__(self, app: ASGIApp, catalog: Catalog) -> None:
        self._app, self._catalog = app, catalog

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        current_request.set(context := RequestContext())
        given = Headers(scope=scope).get(ID_HEADER, "")
        request_id.set(id := given if _PLAIN_ID.fullmatch(given) else new_request_id())
        # A GET is a probe or a dashboard. It neither keeps a model loaded nor fills the log.
        is_work = scope["method"] in ("POST", "DELETE")

        # This runs for every token, so it returns the awaitable instead of being a coroutine.
        def record_status(message: Message) -> Awaitable[None]:
            if "status" in message:
                context.status = message["status"]
                MutableHeaders(scope=message)[ID_HEADER] = id
            return send(message)

        try:
            await self._app(scope, receive, record_status)
        finally:
            if instance := context.instance:
                self._catalog.pool.release(instance, used=is_work)
            outcome = Outcome(
                scope["method"],
                scope["path"],
                context.aborted or context.status,
                time.perf_counter() - context.started,
                instance.entry.name if instance else "",
                caller_of(scope).label,
                context.usages,
            )
            self._catalog.traffic.report(outcome, is_work=is_work)


def settings_of(request: Request) -> ServerSettings:
    settings: ServerSettings = request.app.state.settings
    return settings


def catalog_of(request: Request) -> Catalog:
    catalog: Catalog = request.app.state.catalog
    return catalog


async def fresh_catalog(request: Request) -> Catalog:
    """The catalog, with the models that are on disk now."""
    await run_in_thread((catalog := catalog_of(request)).rescan)
    return catalog


def require_operator(request: Request, action: str = "change the server") -> None:
    """Guards every route that changes the server for others, or reveals their requests."""
    if not caller_of(request.scope).operator:
        raise HTTPException(403, f"only an operator's key may {action}: see --operator-key")


async def entry_for(request: Request, name: str | None) -> CatalogEntry:
    """The model of that name, or else one that can do what the request's route asks."""
    path = request.scope["path"].removeprefix(settings_of(request).api_prefix)
    tasks = next((tasks for word, tasks in _TASKS.items() if word in path), ["completion"])
    return await catalog_of(request).entry_for(tasks, name)


async def acquire_model(
    request: Request, name: str | None, *, keep_alive: float | None = None
) -> Model:
    """Load a model if necessary, hold it until the response ends, and bind it to the caller's key.

    `keep_alive` is how many seconds it then stays loaded while idle. Only an operator may set it.
    """
    catalog, caller, context = catalog_of(request), caller_of(request.scope), current_request.get()
    started = time.perf_counter()
    entry = await entry_for(request, name)
    if entry.instance is None:
        if request.method == "GET" and not name and catalog.has_several:
            # A dashboard must not load the first model, which could evict the one in use.
            raise RequestError("this server has several models: name one in ?model=")
        if not _may_load(request):
            raise RequestError(f"{entry.name} is not loaded: POST its name to /models/load")
    catalog.pool.reload_if_dead(entry)
    instance = context.instance = catalog.pool.acquire(entry)
    if keep_alive is not None and caller.operator:
        instance.keep_alive = keep_alive
    if instance.model is None:
        await asyncio.wrap_future(instance.ready)
    assert instance.model is not None
    context.load_seconds = time.perf_counter() - started
    return instance.model.for_client(Client(caller.tenant, caller.id))


def _may_load(request: Request) -> bool:
    """`?autoload=` overrides the server's setting, but only an operator may turn it on."""
    allowed, given = catalog_of(request).autoload, request.query_params.get("autoload")
    if given is None:
        return allowed
    if (wanted := given.lower() in ("true", "1")) and not allowed:
        require_operator(request)
    return wanted


def slots_of(scope: Scope) -> list[Slot]:
    """The caller's slots in the model that the request has acquired."""
    instance, tenant = current_request.get().instance, caller_of(scope).tenant
    assert instance and instance.model and isinstance(instance.entry, CatalogEntry)
    if tenant not in (slots := instance.entry.slots):
        slots[tenant] = [Slot(id) for id in range(instance.model.parallel or DEFAULT_SLOT_COUNT)]
    return slots[tenant]


@contextmanager
def while_connected(receive: Receive, cancel: Callable[[], None] = lambda: None) -> Iterator[None]:
    """Watch for the client to disconnect. `cancel` is called when it does, and on leaving."""

    async def watch() -> None:
        await disconnected(receive)
        current_request.get().abort(CLIENT_LEFT)
        cancel()
        budget.abandon_request()

    watcher = asyncio.create_task(watch())
    try:
        yield
    finally:
        watcher.cancel()
        cancel()


async def disconnected(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass


def stop_if_client_left() -> None:
    """A check for slow work on a thread, which cannot be cancelled. It needs `while_connected`."""
    context = current_request.get(None)
    if context is not None and context.aborted == CLIENT_LEFT:
        raise ClientDisconnect
