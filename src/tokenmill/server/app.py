"""The ASGI application: its routes, what stands before them, and an envelope for every error."""

from collections.abc import Iterable, Sequence
from functools import cache, partial
from typing import Any

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Mount, Route
from starlette.types import Scope

from tokenmill.errors import TokenmillError
from tokenmill.library import Model
from tokenmill.server import (
    anthropic,
    failures,
    health,
    native,
    ollama,
    openai,
    page,
    responses,
    retrieval,
    tokens,
)
from tokenmill.server.access import RefuseForeignPages, RequireKey
from tokenmill.server.admission import Admission, Door
from tokenmill.server.catalog import Catalog, Offer
from tokenmill.server.openai import models as listing
from tokenmill.server.replies import event, json_response, named_event
from tokenmill.server.routes import Operation
from tokenmill.server.settings import Settings
from tokenmill.server.visits import CLIENT_LEFT, Visits
from tokenmill.server.workers import off_loop

_TABLES = (health, openai, responses, anthropic, native, tokens, retrieval, ollama, listing)
_OPEN_PATHS = frozenset({"", *(route.path for route in health.ROUTES), *page.PATHS})
# By the start of the path, since an error may come before any route is chosen.
_ENVELOPES: dict[str, failures.Envelope] = {
    "/messages": anthropic.envelope,
    "/responses": responses.envelope,
    "/api/": ollama.envelope,
}


def create_app(
    models: Iterable[Model | Offer] | Catalog, api_keys: Sequence[str] = (), **settings: Any
) -> Starlette:
    """The keywords are the fields of `Settings`."""
    chosen = Settings(**settings)
    catalog = models if isinstance(models, Catalog) else Catalog(models)
    door, refuse = Door(chosen.max_requests), partial(error_response, prefix=chosen.api_prefix)
    routes: list[Route] = [route for table in _TABLES for route in table.ROUTES]
    routes.append(_description(chosen.api_prefix, keyed=bool(api_keys)))
    routes += page.ROUTES if chosen.page else []
    app = Starlette(
        routes=[Mount(chosen.api_prefix, routes=routes)] if chosen.api_prefix else routes,
        middleware=[
            Middleware(Visits, catalog),
            *guards(api_keys, chosen, refuse),
            Middleware(Admission, door, refuse),
        ],
        exception_handlers={
            HTTPException: _refuse,
            TokenmillError: _refuse,
            ClientDisconnect: _nobody_listens,
            Exception: _refuse,  # Starlette raises this one again, for the log.
        },
    )
    app.state.catalog, app.state.settings, app.state.door = catalog, chosen, door
    return app


def guards(keys: Sequence[str], settings: Settings, refuse: failures.Refuse) -> list[Middleware]:
    origins, chain = settings.allow_origins, []
    # A string would be read as many keys of one letter, and an empty key would admit anybody.
    if isinstance(keys, str) or isinstance(origins, str) or not all(keys):
        raise TokenmillError("api_keys and allow_origins must be lists, and no key may be empty")
    # A page that has a key is welcome from anywhere, unless origins are named.
    if "*" not in origins and (origins or not keys):
        chain.append(Middleware(RefuseForeignPages, origins, bool(keys), refuse))
    chain.append(
        Middleware(
            CORSMiddleware,
            allow_origin_regex=".*",  # all that the first guard let through
            allow_methods=["*"],
            allow_headers=["*"],
            allow_credentials=True,
            allow_private_network=True,
            expose_headers=["Retry-After"],
        )
    )
    if keys:
        open_paths = {settings.api_prefix + path for path in _OPEN_PATHS}
        chain.append(Middleware(RequireKey, keys, open_paths, refuse))
    return chain


def _description(prefix: str, *, keyed: bool) -> Operation:
    @cache
    def build() -> bytes:
        from tokenmill.server.openapi import describe

        tables = {table: table.ROUTES for table in _TABLES} | {health: [*health.ROUTES, route]}
        described = describe(tables, _envelope_of, lambda p: keyed and p not in _OPEN_PATHS, prefix)
        return bytes(json_response(described).body)

    async def endpoint(request: Request) -> Response:
        return Response(await off_loop(build), media_type="application/json")

    route = Operation("/openapi.json", endpoint)
    return route


async def _refuse(request: Request, error: Exception) -> Response:
    return error_response(request.scope, error, request.app.state.settings.api_prefix)


def error_response(scope: Scope, error: Exception, prefix: str = "") -> Response:
    envelope, status = _envelope_of(scope["path"].removeprefix(prefix)), failures.explain(error)[0]
    headers = {"Retry-After": "1"} if status == 503 else {}
    if isinstance(error, HTTPException):
        headers |= error.headers or {}
    return JSONResponse(envelope(error), status, headers)


def error_event(scope: Scope, error: Exception, prefix: str = "") -> bytes:
    """Ends a stream whose own `Reply` is out of reach."""
    envelope = _envelope_of(scope["path"].removeprefix(prefix))
    if envelope is ollama.envelope:
        return ollama.line(envelope(error))
    if envelope is failures.envelope:
        return event(envelope(error))
    fields = envelope(error)["error"]
    # Responses' event has the fields beside its type, and its clients raise on the nested ones.
    flat = {"code": "server_error", "message": fields["message"]}
    return named_event("error", error=fields, **flat if envelope is responses.envelope else {})


def _envelope_of(path: str) -> failures.Envelope:
    path = path.removeprefix("/v1")
    fitting = (envelope for start, envelope in _ENVELOPES.items() if path.startswith(start))
    return next(fitting, failures.envelope)


async def _nobody_listens(request: Request, error: Exception) -> Response:
    return Response(status_code=CLIENT_LEFT)
