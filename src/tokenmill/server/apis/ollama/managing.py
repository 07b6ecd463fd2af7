"""Ollama's /api/pull and /api/delete. Each needs the server's consent, and an operator's key."""

import asyncio
import hashlib
import logging
import threading
from contextlib import AbstractContextManager
from typing import Any

from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from tokenmill.checkpoints import hub
from tokenmill.errors import RequestError
from tokenmill.library import downloads
from tokenmill.library.pulling import PlannedPull
from tokenmill.runtime.host import usable_memory
from tokenmill.server.apis.ollama.reply import envelope, line
from tokenmill.server.apis.ollama.request import NamedModel
from tokenmill.server.errors import explain
from tokenmill.server.handling.bodies import read_json
from tokenmill.server.handling.context import (
    catalog_of,
    current_request,
    fresh_catalog,
    require_operator,
    settings_of,
    while_connected,
)
from tokenmill.server.handling.replies import json_response
from tokenmill.server.handling.routes import Operation
from tokenmill.server.workers import run_in_thread

log = logging.getLogger(__name__)

_REPORT_SECONDS = 0.25
_VERIFYING = {"status": "verifying sha256 digest"}


class _Pull(NamedModel):
    stream: bool | None = None


async def _pull(request: Request) -> Response:
    _require(request, settings_of(request).allow_pull, "pull")
    body = await read_json(request, _Pull)
    memory = catalog_of(request).pool.memory or usable_memory()
    with _hub_access(request):
        plan = await run_in_thread(PlannedPull, _name_in(body), memory)
    plan.check()
    return _PullReply(request, plan, streamed=body.stream is not False)


class _PullReply(Response):
    """Downloads for as long as the client stays. Its stream has one bar, for all the files."""

    media_type = "application/x-ndjson"

    def __init__(self, request: Request, plan: PlannedPull, streamed: bool) -> None:
        self._request, self._plan, self._streamed = request, plan, streamed
        self._completed, self._ended = 0, threading.Event()
        self.status_code = 200
        self.init_headers({"Cache-Control": "no-cache", "X-Accel-Buffering": "no"})

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with while_connected(receive, self._ended.set), _hub_access(self._request):
            if self._streamed:
                await self._stream(send)
            else:
                await run_in_thread(self._download)
                await json_response({"status": "success"})(scope, receive, send)

    async def _stream(self, send: Send) -> None:
        async def write(content: dict[str, Any], *, last: bool = False) -> None:
            await send({"type": "http.response.body", "body": line(content), "more_body": not last})

        plan, digest = self._plan, hashlib.sha256(self._plan.name.encode()).hexdigest()
        bar = {
            "status": f"pulling {digest[:12]}",
            "digest": f"sha256:{digest}",
            "total": plan.bytes,
        }
        await send({"type": "http.response.start", "status": 200, "headers": self.raw_headers})
        await write({"status": "pulling manifest"})
        await write({"status": plan.summary})
        work = asyncio.ensure_future(run_in_thread(self._download))
        try:
            while not work.done():
                await asyncio.wait([work], timeout=_REPORT_SECONDS)
                await write(bar | {"completed": self._completed} if plan.bytes else _VERIFYING)
            work.result()
        except Exception as error:
            current_request.get().abort(status := explain(error)[0])
            log.warning("%s was not pulled: %s", plan.name, error, exc_info=status == 500)
            await write(envelope(error), last=True)
        else:
            await write({"status": "success"}, last=True)
        finally:
            work.cancel()

    def _download(self) -> None:
        def on_progress(completed: int, total: int) -> None:
            if self._ended.is_set():
                raise ConnectionAbortedError("the client has left")
            self._completed = completed

        self._plan.download(on_progress)
        self._plan.verify()
        catalog_of(self._request).rescan()
        log.info("%s was pulled", self._plan.name)


async def _delete(request: Request) -> Response:
    _require(request, settings_of(request).allow_delete, "delete")
    name = _name_in(await read_json(request, NamedModel))
    try:
        (model,) = await run_in_thread(downloads.to_remove, [name])
    except downloads.NotDownloadedError as error:
        raise HTTPException(404, str(error)) from None
    catalog = await fresh_catalog(request)
    for entry in catalog:
        if entry.name == model.name and (instance := entry.instance):
            await run_in_thread(catalog.pool.unload_and_wait, instance)
    await run_in_thread(downloads.remove, [model])
    await fresh_catalog(request)
    log.info("%s was deleted", model.name)
    return Response()


def _require(request: Request, allowed: bool, verb: str) -> None:
    if not allowed:
        raise HTTPException(501, f"a client cannot {verb} models here: see --allow-{verb}")
    require_operator(request, f"{verb} models")


def _name_in(body: NamedModel) -> str:
    if not (name := body.model or body.name):
        raise RequestError("model: a name is required")
    return name


def _hub_access(request: Request) -> AbstractContextManager[None]:
    settings = settings_of(request)
    return hub.access(offline=settings.offline, token=settings.hf_token)


ROUTES = [
    Operation("/api/pull", _pull, _Pull),
    Operation("/api/delete", _delete, NamedModel, methods=["DELETE"]),
]
