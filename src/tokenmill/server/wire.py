"""What all dialects share: reading a body, the error envelope, and sending an answer."""

import asyncio
import json
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, Protocol, TypeVar

from pydantic import BaseModel, ValidationError
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.types import Receive, Scope, Send

from tokenmill.errors import ContextLengthError, EngineError, RequestError, TokenmillError
from tokenmill.library import Answer, AsyncStream, Delta

MAX_BODY_BYTES = 8 << 20

_ERROR_TYPES = {401: "authentication", 404: "not_found", 500: "server", 503: "unavailable"}

Body = TypeVar("Body", bound=BaseModel)


async def read_body(request: Request) -> bytes:
    body = bytearray()
    async for chunk in request.stream():
        body += chunk
        if len(body) > MAX_BODY_BYTES:
            raise HTTPException(413, f"the body is over the limit of {MAX_BODY_BYTES >> 20} MiB")
    return bytes(body)


def parse(body: bytes, schema: type[Body]) -> Body:
    try:
        return schema.model_validate_json(body.removeprefix(b"\xef\xbb\xbf"))
    except ValidationError as error:
        first = error.errors(include_url=False, include_input=False)[0]
        where = ".".join(map(str, first["loc"])) or "the body"
        raise RequestError(f"{where}: {first['msg']}") from None


def envelope(error: Exception) -> dict[str, Any]:
    if isinstance(error, HTTPException):
        status, message = error.status_code, error.detail
    elif isinstance(error, TokenmillError):
        status, message = 503 if isinstance(error, EngineError) else 400, str(error)
    else:
        status, message = 500, "the server failed on this request: see its log"
    kind = _ERROR_TYPES.get(status, "invalid_request")
    fields = {"code": status, "message": message, "type": f"{kind}_error"}
    if isinstance(error, ContextLengthError):
        fields["type"] = "exceed_context_size_error"
        fields.update(n_prompt_tokens=error.prompt_tokens, n_ctx=error.context)
    return {"error": fields}


def error_response(error: Exception) -> Response:
    content = envelope(error)
    headers = error.headers if isinstance(error, HTTPException) else None
    return JSONResponse(content, content["error"]["code"], headers)


def event(content: Mapping[str, Any]) -> bytes:
    return f"data: {json.dumps(content, ensure_ascii=False, separators=(',', ':'))}\n\n".encode()


async def whole_response(
    request: Request, stream: AsyncStream, render: Callable[[Answer], Mapping[str, Any]]
) -> Response:
    with _while_connected(stream, request.receive):
        return JSONResponse(render(await stream.answer()))


class Events(Protocol):
    """How a dialect writes a stream."""

    def opening(self) -> bytes: ...
    def delta(self, delta: Delta) -> bytes: ...
    def error(self, error: TokenmillError) -> bytes: ...


class EventResponse(Response):
    """Server-sent events, with nothing between a delta and the socket but one `send`."""

    media_type = "text/event-stream"

    def __init__(self, stream: AsyncStream, events: Events) -> None:
        self._stream = stream
        self._events = events
        self.status_code = 200
        # The second keeps nginx from holding tokens back.
        self.init_headers({"Cache-Control": "no-cache", "X-Accel-Buffering": "no"})

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        events, body = self._events, "http.response.body"
        with _while_connected(self._stream, receive):
            await send({"type": "http.response.start", "status": 200, "headers": self.raw_headers})
            await send({"type": body, "body": events.opening(), "more_body": True})
            try:
                async for delta in self._stream:
                    more = delta.finish_reason is None
                    await send({"type": body, "body": events.delta(delta), "more_body": more})
            except TokenmillError as error:
                await send({"type": body, "body": events.error(error)})


@contextmanager
def _while_connected(stream: AsyncStream, receive: Receive) -> Iterator[None]:
    """Cancel the request as soon as its client leaves, however far it has come."""

    async def watch() -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        stream.close()

    watcher = asyncio.create_task(watch())
    try:
        with stream:
            yield
    finally:
        watcher.cancel()
