"""The ASGI application: its routes, its API keys, and one envelope for every error."""

import hashlib
import hmac
from collections.abc import Iterable, Sequence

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
from tokenmill.server import openai
from tokenmill.server.catalog import Catalog
from tokenmill.server.wire import error_response

_NO_KEY_NEEDED = frozenset({"/health", "/v1/health", "/models", "/v1/models"})


def create_app(models: Iterable[Model], api_keys: Sequence[str] = ()) -> Starlette:
    app = Starlette(
        routes=[Route("/health", _health), Route("/v1/health", _health), *openai.ROUTES],
        middleware=[Middleware(_RequireKey, api_keys)] if api_keys else [],
        exception_handlers={
            HTTPException: _refuse,
            TokenmillError: _refuse,
            ClientDisconnect: _nobody_listens,
            Exception: _refuse,  # Starlette raises this one again, for the log.
        },
    )
    app.state.catalog = Catalog(models)
    return app


async def _health(request: Request) -> Response:
    return JSONResponse({"status": "ok"})


async def _refuse(request: Request, error: Exception) -> Response:
    return error_response(error)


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
            app = error_response(HTTPException(401, message, {"WWW-Authenticate": "Bearer"}))
        await app(scope, receive, send)

    def _admits(self, headers: Headers) -> bool:
        scheme, _, key = headers.get("authorization", "").partition(" ")
        if scheme.lower() != "bearer":
            key = headers.get("x-api-key", "")
        offered = hashlib.sha256(key.encode("latin-1").strip()).digest()
        return any(hmac.compare_digest(offered, digest) for digest in self._digests)
