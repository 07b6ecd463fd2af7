"""Limits on the size of a request's headers and on the time that they may take to arrive.

Uvicorn has neither: it buffers headers of any size before an API key is checked, and its keep-alive
timer stops at a request's first byte. So `Connection` stands between the socket and uvicorn's
protocol, and finds where headers end with a parser of its own. Uvicorn takes such a class as its
`http` setting, but does not document the keywords with which it calls it.
"""

import asyncio
import re
from contextlib import suppress
from typing import Any, cast

import httptools
import uvicorn
from starlette.types import ASGIApp, Receive, Scope, Send
from uvicorn.protocols.http.auto import AutoHTTPProtocol

MAX_HEAD_BYTES = 64 << 10
_TOO_LARGE = (
    b"HTTP/1.1 400 Bad Request\r\ncontent-type: text/plain\r\nconnection: close\r\n\r\n"
    b"the headers are over the limit of %d KiB" % (MAX_HEAD_BYTES >> 10)
)
_UPGRADE = re.compile(rb"\r\nupgrade:[^\r]*(?=\r\n)", re.IGNORECASE)


def reporting_to_connection(app: ASGIApp) -> ASGIApp:
    """Wraps `app`, so that each request's `Connection` learns when it has been answered."""

    async def wrapped(scope: Scope, receive: Receive, send: Send) -> None:
        try:
            await app(scope, receive, send)
        finally:
            scope["state"]["connection"].on_response_complete()

    return wrapped


class _DropWritesWhenClosing:
    """Wraps a transport: uvicorn may write after a client has left, and winloop would raise."""

    def __init__(self, transport: asyncio.Transport) -> None:
        self._transport = transport

    def __getattr__(self, name: str) -> Any:
        return getattr(self._transport, name)

    def write(self, data: bytes) -> None:
        if not self._transport.is_closing():
            self._transport.write(data)


class Connection(asyncio.Protocol):
    """For uvicorn's `http` setting. The app must be wrapped by `reporting_to_connection`."""

    _transport: asyncio.Transport

    def __init__(self, config: uvicorn.Config, app_state: dict[str, Any], **others: Any) -> None:
        protocol: Any = AutoHTTPProtocol
        self._uvicorn: asyncio.Protocol = protocol(
            config=config, app_state=app_state | {"connection": self}, **others
        )
        self._parser = httptools.HttpRequestParser(self)
        self._timeout = config.timeout_keep_alive
        self._timer: asyncio.TimerHandle | None = None
        self._unanswered = 0
        self._head_bytes: int | None = 0
        """The size so far of the request line and headers, or None while a body arrives."""

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        self._transport = transport
        self._uvicorn.connection_made(cast(asyncio.Transport, _DropWritesWhenClosing(transport)))
        self._reset_timer()

    def connection_lost(self, exc: Exception | None) -> None:
        # If told of an error, uvicorn would leave its keep-alive timer running.
        self._uvicorn.connection_lost(None)
        self._reset_timer()
        del self._uvicorn, self._parser  # Both refer back to this object.

    def data_received(self, data: bytes) -> None:
        if self._head_bytes is not None:
            self._head_bytes += len(data)
            # Remove any Upgrade header. Java's client offers HTTP/2 with each request, and
            # httptools then drops the body.
            head, end, body = data.partition(b"\r\n\r\n")
            data = _UPGRADE.sub(b"", head + end) + body
        # uvicorn sends the error reply.
        with suppress(httptools.HttpParserError, httptools.HttpParserUpgrade):
            self._parser.feed_data(data)
        self._uvicorn.data_received(data)
        if (self._head_bytes or 0) > MAX_HEAD_BYTES and not self._transport.is_closing():
            self._transport.write(_TOO_LARGE)
            self._transport.close()

    def pause_writing(self) -> None:
        self._uvicorn.pause_writing()

    def resume_writing(self) -> None:
        self._uvicorn.resume_writing()

    # The parser calls these three.
    def on_message_begin(self) -> None:
        self._reset_timer()

    def on_headers_complete(self) -> None:
        self._head_bytes = None
        self._unanswered += 1
        self._reset_timer()

    def on_message_complete(self) -> None:
        self._head_bytes = 0

    def on_response_complete(self) -> None:
        self._unanswered -= 1
        self._reset_timer()

    def _reset_timer(self) -> None:
        """While no request awaits its answer, a timer runs that closes the connection."""
        if self._timer is not None:
            self._timer.cancel()
        if not self._unanswered and not self._transport.is_closing():
            loop = asyncio.get_running_loop()
            self._timer = loop.call_later(self._timeout, self._transport.close)
