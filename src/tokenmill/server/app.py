"""The ASGI application: its middleware, its routes, and the format of its errors."""

import asyncio
import re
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
from starlette.types import ASGIApp, Receive, Scope, Send

from tokenmill.errors import EngineError, TokenmillError
from tokenmill.library import Model
from tokenmill.server import errors, page
from tokenmill.server.apis import anthropic, health, llama, ollama, openai, responses, retrieval
from tokenmill.server.apis import models as model_routes
from tokenmill.server.apis.llama import tokens
from tokenmill.server.apis.responses.store import ResponseStore
from tokenmill.server.catalog import Catalog, ModelSpec
from tokenmill.server.handling.context import ID_HEADER, ContextMiddleware
from tokenmill.server.handling.replies import event, json_response, named_event
from tokenmill.server.handling.routes import Operation
from tokenmill.server.logs import request_id
from tokenmill.server.middleware.access import ApiKeyMiddleware, OriginMiddleware
from tokenmill.server.middleware.admission import AdmissionControl, AdmissionMiddleware
from tokenmill.server.middleware.keys import ApiKeys
from tokenmill.server.settings import ServerSettings
from tokenmill.server.workers import run_in_thread

_ROUTE_MODULES = (
    health,
    openai,
    responses,
    anthropic,
    llama,
    tokens,
    retrieval,
    ollama,
    model_routes,
)
_OPEN_PATHS = frozenset({"", *(route.path for route in health.ROUTES), *page.PATHS})
# Each dialect's error format, by the start of the path. An error may come before routing.
_ENVELOPES: dict[str, errors.Envelope] = {
    "/messages": anthropic.envelope,
    "/responses": responses.envelope,
    "/api/": ollama.envelope,
}


def create_app(
    models: Iterable[Model | ModelSpec] | Catalog,
    api_keys: Sequence[str] | ApiKeys = (),
    **settings: Any,
) -> Starlette:
    """Build the application. The keywords are the fields of `ServerSettings`."""
    chosen, keys = ServerSettings(**settings), ApiKeys.of(api_keys)
    catalog = models if isinstance(models, Catalog) else Catalog(models)
    if (chosen.allow_pull or chosen.allow_delete) and not catalog.offers_downloads:
        raise TokenmillError(
            "--allow-pull and --allow-delete need a server of all downloads: "
            "name no MODEL, --models-dir or --models-preset"
        )
    admission = AdmissionControl(chosen.max_requests)
    refuse = partial(error_response, prefix=chosen.api_prefix)
    routes: list[Route] = [route for module in _ROUTE_MODULES for route in module.ROUTES]
    routes.append(_openapi_route(chosen.api_prefix, has_keys=keys.required))
    routes += page.ROUTES if chosen.page else []
    app = Starlette(
        routes=[Mount(chosen.api_prefix, routes=routes)] if chosen.api_prefix else routes,
        middleware=[
            Middleware(ContextMiddleware, catalog),
            *guards(keys, chosen, refuse),
            Middleware(AdmissionMiddleware, admission, refuse),
            Middleware(_AfterStartMiddleware, catalog, chosen.api_prefix, refuse),
        ],
        exception_handlers={
            HTTPException: _handle_error,
            TokenmillError: _handle_error,
            ClientDisconnect: _client_left,
            Exception: _handle_error,  # Starlette raises this one again, for the log.
        },
    )
    app.state.catalog, app.state.settings, app.state.admission = catalog, chosen, admission
    app.state.responses = ResponseStore(chosen.response_store << 20)
    return app


def guards(
    keys: ApiKeys, settings: ServerSettings, refuse: errors.ErrorResponder
) -> list[Middleware]:
    """The middleware that normalizes the path, checks the origin and identifies the caller."""
    origins, chain = settings.allow_origins, [Middleware(_MergeSlashesMiddleware)]
    if isinstance(origins, str):  # It would be read as many origins of one letter.
        raise TokenmillError("allow_origins must be a list")
    # If keys are required and no origins are named, any web page may call with a key.
    if "*" not in origins and (origins or not keys.required):
        chain.append(Middleware(OriginMiddleware, origins, keys.required, refuse))
    chain.append(
        Middleware(
            CORSMiddleware,
            allow_origin_regex=".*",  # `OriginMiddleware` has refused the others.
            allow_methods=["*"],
            allow_headers=["*"],
            allow_credentials=True,
            allow_private_network=True,
            expose_headers=["Retry-After", ID_HEADER],
        )
    )
    if keys.required:
        open_paths = {settings.api_prefix + path for path in _OPEN_PATHS}
        chain.append(Middleware(ApiKeyMiddleware, keys, open_paths, refuse))
    return chain


class _MergeSlashesMiddleware:
    """Merges repeated slashes, since clients append routes to a base URL that may end in one."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if "//" in scope.get("path", ""):
            # In /v1/models/NAME, the name may be a path with slashes of its own.
            route, models, name = scope["path"].partition("/models/")
            scope["path"] = re.sub("/+", "/", route + models) + name
        await self._app(scope, receive, send)


class _AfterStartMiddleware:
    """Holds requests until the models that load at the start are there. Probes are not held."""

    def __init__(
        self, app: ASGIApp, catalog: Catalog, prefix: str, refuse: errors.ErrorResponder
    ) -> None:
        self._app, self._started, self._refuse = app, catalog.started, refuse
        self._not_held = {prefix + path for path in (*_OPEN_PATHS, "/api/version")}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        app = self._app
        if scope["type"] == "http" and scope["path"] not in self._not_held:
            if not self._started.done():
                await asyncio.wrap_future(self._started)
            if not self._started.result():
                app = self._refuse(scope, EngineError("the server is shutting down"))
        await app(scope, receive, send)


def _openapi_route(prefix: str, *, has_keys: bool) -> Operation:
    def needs_key(path: str) -> bool:
        return has_keys and path not in _OPEN_PATHS

    @cache
    def build() -> bytes:
        from tokenmill.server.apis.openapi import describe

        routes = {module: module.ROUTES for module in _ROUTE_MODULES}
        routes[health] = [*health.ROUTES, route]
        return bytes(json_response(describe(routes, _envelope_of, needs_key, prefix)).body)

    async def endpoint(request: Request) -> Response:
        return Response(await run_in_thread(build), media_type="application/json")

    route = Operation("/openapi.json", endpoint)
    return route


async def _handle_error(request: Request, error: Exception) -> Response:
    response = error_response(request.scope, error, request.app.state.settings.api_prefix)
    # The reply to a bug is sent from outside `ContextMiddleware`, which adds this to the others.
    response.headers[ID_HEADER] = request_id.get() or ""
    return response


def error_response(scope: Scope, error: Exception, prefix: str = "") -> Response:
    """The response for an error, in the format of the request's dialect."""
    envelope, status = _envelope_of(scope["path"].removeprefix(prefix)), errors.explain(error)[0]
    headers = {"Retry-After": "1"} if status == 503 else {}
    if isinstance(error, HTTPException):
        headers |= error.headers or {}
    return JSONResponse(envelope(error), status, headers)


def error_event(scope: Scope, error: Exception, prefix: str = "") -> bytes:
    """The event that ends a failed stream in its dialect, for use without its `ApiReply`."""
    envelope = _envelope_of(scope["path"].removeprefix(prefix))
    if envelope is ollama.envelope:
        return ollama.line(envelope(error))
    if envelope is errors.envelope:
        return event(envelope(error))
    fields = envelope(error)["error"]
    # The Responses API puts these fields beside the event's type, but its SDK raises only if they
    # are nested under "error". So both are sent.
    flat = {"code": "server_error", "message": fields["message"]}
    return named_event("error", error=fields, **flat if envelope is responses.envelope else {})


def _envelope_of(path: str) -> errors.Envelope:
    path = path.removeprefix("/v1")
    fitting = (envelope for start, envelope in _ENVELOPES.items() if path.startswith(start))
    return next(fitting, errors.envelope)


async def _client_left(request: Request, error: Exception) -> Response:
    return Response(status_code=errors.CLIENT_LEFT)
