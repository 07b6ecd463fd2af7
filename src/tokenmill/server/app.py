"""The ASGI application: its routes, its API keys, and an envelope for every error."""

import hashlib
import hmac
from collections.abc import Iterable, Sequence
from typing import Any

from starlette.applications import Starlette
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route
from starlette.types import ASGIApp, Receive, Scope, Send

from tokenmill.errors import TokenmillError
from tokenmill.library import Model
from tokenmill.server import anthropic, failures, openai, responses, tokens
from tokenmill.server.catalog import Catalog, Offer
from tokenmill.server.settings import Settings
from tokenmill.server.visits import Visits

_NO_KEY_NEEDED = frozenset({"/health", "/v1/health", "/models", "/v1/models"})
# By the start of the path, since an error may come before any route is chosen.
_ENVELOPES: dict[str, failures.Envelope] = {
    "/messages": anthropic.envelope,
    "/responses": responses.envelope,
}


def create_app(
    models: Iterable[Model | Offer] | Catalog, api_keys: Sequence[str] = (), **settings: Any
) -> Starlette:
    """The keywords are the fields of `Settings`."""
    chosen = Settings(**settings)
    catalog = models if isinstance(models, Catalog) else Catalog(models)
    health = [Route("/health", _health), Route("/v1/health", _health)]
    app = Starlette(
        routes=[*health, *openai.ROUTES, *responses.ROUTES, *anthropic.ROUTES, *tokens.ROUTES],
        middleware=[
            Middleware(Visits, catalog, chosen.max_requests, _error_response),
            *([Middleware(_RequireKey, api_keys)] if api_keys else []),
        ],
        exception_handlers={
            HTTPException: _refuse,
            TokenmillError: _refuse,
            ClientDisconnect: _nobody_listens,
            Exception: _refuse,  # Starlette raises this one again, for the log.
        },
    )
    app.state.catalog = catalog
    app.state.settings = chosen
    app.state.allow_request_templates = chosen.allow_request_templates
    return app


async def _health(request: Request) -> Response:
    return JSONResponse({"status": "ok"})


async def _refuse(request: Request, error: Exception) -> Response:
    return _error_response(request.scope, error)


def _error_response(scope: Scope, error: Exception) -> Response:
    path = scope["path"].removeprefix("/v1")
    fitting = (envelope for start, envelope in _ENVELOPES.items() if path.startswith(start))
    content = next(fitting, failures.envelope)(error)
    headers = error.headers if isinstance(error, HTTPException) else None
    return JSONResponse(content, failures.explain(error)[0], headers)


async def _nobody_listens(request: Request, error: Exception) -> Response:
    return Response(status_code=400)


class _RequireKey:
    def __init__(self, app: ASGIApp, keys: Sequence[str]) -> None:
        self._app = app
        # Digests are all of one length, so a comparison's time tells nothing of a key's.
        self._digests = [hashlib.sha256(key.encode()).digest() for key in keys]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        app = self._app
        guarded = scope["type"] == "http" and scope["path"] not in _NO_KEY_NEEDED
        if guarded and not self._admits(Headers(scope=scope)):
            message = "a valid API key is needed: send it as `Authorization: Bearer KEY`"
            error = HTTPException(401, message, {"WWW-Authenticate": "Bearer"})
            app = _error_response(scope, error)
        await app(scope, receive, send)

    def _admits(self, headers: Headers) -> bool:
        scheme, _, key = headers.get("authorization", "").partition(" ")
        if scheme.lower() != "bearer":
            key = headers.get("x-api-key", "")
        offered = hashlib.sha256(key.encode("latin-1").strip()).digest()
        return any(hmac.compare_digest(offered, digest) for digest in self._digests)
