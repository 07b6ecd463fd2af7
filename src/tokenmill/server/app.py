"""The ASGI application: its routes, what stands before them, and an envelope for every error."""

from collections.abc import Iterable, Sequence
from functools import partial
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
from tokenmill.server.replies import event, named_event
from tokenmill.server.settings import Settings
from tokenmill.server.visits import Visits, catalog_of

_HEALTH = ("/health", "/v1/health")
_DIALECTS = (openai, responses, anthropic, native, tokens, retrieval, ollama, listing)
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
    routes = [Route(path, _health) for path in _HEALTH]
    routes += [route for dialect in _DIALECTS for route in dialect.ROUTES]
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
        open_paths = {settings.api_prefix + path for path in ("", *_HEALTH, *page.PATHS)}
        chain.append(Middleware(RequireKey, keys, open_paths, refuse))
    return chain


async def _health(request: Request) -> Response:
    if request.app.state.door.shut:
        raise HTTPException(503, "the server is shutting down")
    if not catalog_of(request).healthy:
        raise HTTPException(503, "a model has stopped: see the log, and restart the server")
    return JSONResponse({"status": "ok"})


async def _refuse(request: Request, error: Exception) -> Response:
    return error_response(request.scope, error, request.app.state.settings.api_prefix)


def error_response(scope: Scope, error: Exception, prefix: str = "") -> Response:
    content = _envelope_for(scope, prefix)(error)
    headers = error.headers if isinstance(error, HTTPException) else None
    return JSONResponse(content, failures.explain(error)[0], headers)


def error_event(scope: Scope, error: Exception, prefix: str = "") -> bytes:
    """Ends a stream whose own `Reply` is out of reach."""
    envelope = _envelope_for(scope, prefix)
    if envelope is ollama.envelope:
        return ollama.line(envelope(error))
    if envelope is failures.envelope:
        return event(envelope(error))
    fields = envelope(error)["error"]
    # Responses' event has the fields beside its type, and its clients raise on the nested ones.
    flat = {"code": "server_error", "message": fields["message"]}
    return named_event("error", error=fields, **flat if envelope is responses.envelope else {})


def _envelope_for(scope: Scope, prefix: str) -> failures.Envelope:
    path = scope["path"].removeprefix(prefix).removeprefix("/v1")
    fitting = (envelope for start, envelope in _ENVELOPES.items() if path.startswith(start))
    return next(fitting, failures.envelope)


async def _nobody_listens(request: Request, error: Exception) -> Response:
    return Response(status_code=499)  # nginx's, and only for the log
