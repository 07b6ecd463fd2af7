"""A request's time in the server: the model that it holds, and its line in the log.

A route calls `borrow`. The model is given back when the response has ended, however it ends.
"""

import asyncio
import logging
import time
from collections.abc import Awaitable
from dataclasses import dataclass, field
from urllib.parse import quote

from starlette.requests import Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from tokenmill.errors import RequestError
from tokenmill.library import Model, Usage
from tokenmill.server.catalog import Catalog, Stay
from tokenmill.server.settings import Settings

log = logging.getLogger("tokenmill.requests")

CLIENT_LEFT = 499  # nginx's status, and only for the log
_KEY = "tokenmill.visit"


@dataclass(slots=True)
class _Visit:
    stays: list[Stay] = field(default_factory=list)
    usages: list[Usage] = field(default_factory=list)
    status: int = 500
    cut_short: int | None = None
    """The status that tells how it ended, when another has been sent."""


def settings_of(request: Request) -> Settings:
    settings: Settings = request.app.state.settings
    return settings


def catalog_of(request: Request) -> Catalog:
    catalog: Catalog = request.app.state.catalog
    return catalog


async def borrow(request: Request, name: str | None, *, keep_alive: float | None = None) -> Model:
    """The model of that name, loaded if need be. It stays until the response has ended.

    `keep_alive` is the seconds that it then stays idle, from now on.
    """
    catalog = catalog_of(request)
    entry = catalog.entry(name)
    if entry.stay is None and request.method == "GET" and not name and catalog.several:
        # A dashboard must not load the first model, which could evict the one in use.
        raise RequestError("this server has several models: name one in ?model=")
    if entry.stay is None and not _may_load(request):
        raise RequestError(f"{entry.offer.name} is not loaded: POST its name to /models/load")
    stay = catalog.lend(entry)
    request.scope[_KEY].stays.append(stay)
    if keep_alive is not None:
        stay.keep_alive = keep_alive
    if stay.arrival is not None:
        await asyncio.shield(stay.arrival)
    assert stay.model is not None
    return stay.model


def _may_load(request: Request) -> bool:
    wanted = request.query_params.get("autoload")
    return catalog_of(request).autoload if wanted is None else wanted.lower() in ("true", "1")


def note_usage(scope: Scope, *usages: Usage) -> None:
    """For the log."""
    scope[_KEY].usages += usages


def note_cut_short(scope: Scope, status: int) -> None:
    """For the log."""
    scope[_KEY].cut_short = status


class Visits:
    def __init__(self, app: ASGIApp, catalog: Catalog) -> None:
        self._app, self._catalog = app, catalog

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        visit = scope[_KEY] = _Visit()
        # A probe or a dashboard neither keeps a model warm nor fills the log.
        started, work = time.perf_counter(), scope["method"] == "POST"

        def noting(message: Message) -> Awaitable[None]:  # no coroutine: it runs for each token
            if "status" in message:
                visit.status = message["status"]
            return send(message)

        try:
            await self._app(scope, receive, noting)
        finally:
            for stay in visit.stays:
                self._catalog.give_back(stay, used=work)
            level = logging.INFO if work or visit.status >= 400 else logging.DEBUG
            if log.isEnabledFor(level):
                log.log(level, "%s", _line(scope, visit, time.perf_counter() - started))


def _line(scope: Scope, visit: _Visit, seconds: float) -> str:
    # Only the path is the client's. Quoted, it can neither end the line nor command a terminal.
    words = [
        time.strftime("%H:%M:%S"),
        scope["method"],
        quote(scope["path"][:100], errors="replace"),
    ]
    words += [f"{visit.cut_short or visit.status} {seconds:.2f}s"]
    words += [stay.entry.offer.name for stay in visit.stays[:1]]
    if visit.usages:
        prompt, cached, output = (
            sum(getattr(usage, f"{kind}_tokens") for usage in visit.usages)
            for kind in ("prompt", "cached", "completion")
        )
        words.append(f"prompt={prompt} cached={cached} output={output}")
    return " ".join(words)
