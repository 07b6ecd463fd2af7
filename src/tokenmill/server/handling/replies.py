"""Sends an answer, whole or as a stream of events, and cancels it if the client leaves."""

import asyncio
import json
import math
import operator
import secrets
from abc import abstractmethod
from collections.abc import AsyncIterator, Callable, Mapping
from json.encoder import encode_basestring
from typing import Any, Generic, Protocol, TypeVar

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from tokenmill import budget
from tokenmill.errors import TokenmillError
from tokenmill.library import Delta, Embeddings, Pending, Prefix, Ranking, Transcript, Usage
from tokenmill.server.errors import envelope, explain
from tokenmill.server.handling.context import current_request, slots_of, while_connected
from tokenmill.server.slots import SlotTask, occupy
from tokenmill.server.workers import run_in_thread
from tokenmill.version import __version__

PING_SECONDS = 10.0
"""A stream is never silent for more than twice this long. Clients and proxies give up at 60."""
STALL_SECONDS = 60.0
"""A client that reads nothing for this long loses its answer, which would pile up in memory."""

# A callable in the content is replaced by its result. Long lists are made of callables, because the
# C encoder lets other threads take the GIL only while it calls Python code.
_dumps = json.JSONEncoder(
    ensure_ascii=False, allow_nan=False, separators=(",", ":"), default=operator.call
).encode
_BODY = "http.response.body"
_PIECE_BYTES = 1 << 18
_Result = TypeVar("_Result", bound=Embeddings | Ranking | Transcript)


def build_info() -> str:
    return f"tokenmill-{__version__}"


def new_id(prefix: str) -> str:
    return prefix + secrets.token_hex(16)


def to_json(content: Any) -> bytes:
    return _dumps(content).encode()


def json_response(content: Any) -> Response:
    text = _dumps(content)
    kind = _LargeResponse if len(text) > _PIECE_BYTES else Response
    return kind(text, media_type="application/json")


class _LargeResponse(Response):
    """A response that counts against the memory budget until its client has read it.

    It is sent in pieces. As one message, it would sit in the connection's buffer, uncounted.
    """

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        size = len(self.body)
        # Charge at most half of the budget, so that an idle server can send any reply.
        with budget.reserve(min(size, (budget.shared.limit or 0) // 2), "the reply"):
            await send({"type": "http.response.start", "status": 200, "headers": self.raw_headers})
            for end in range(_PIECE_BYTES, size + _PIECE_BYTES, _PIECE_BYTES):
                piece = self.body[end - _PIECE_BYTES : end]
                try:
                    async with asyncio.timeout(STALL_SECONDS):
                        await send({"type": _BODY, "body": piece, "more_body": end < size})
                except TimeoutError:  # The server closes an unfinished response.
                    return current_request.get().abort(408)


def read_arguments(text: str) -> Any:
    """Parse a tool call's JSON. A number such as 1e999 stays text, as infinity is not JSON."""
    return json.loads(text, parse_float=lambda t: t if math.isinf(float(t)) else float(t))


def event(content: Mapping[str, Any]) -> bytes:
    return f"data: {_dumps(content)}\n\n".encode()


def named_event(name: str, /, **content: Any) -> bytes:
    return f"event: {name}\n".encode() + event({"type": name, **content})


PLACEHOLDER = "?"
"""Marks where an `EventTemplate`'s text goes. No string from a client may come after it."""


class EventTemplate:
    """An event that is serialized once, so that each token only has its text filled in."""

    __slots__ = ("_after", "_before")

    def __init__(self, serialized: bytes) -> None:
        self._before, _, self._after = serialized.rpartition(b'"?"')

    def fill(self, text: str) -> bytes:
        return self._before + encode_basestring(text).encode() + self._after


class DeltaSource(Protocol):
    """The library's `AsyncStream`, or several of them."""

    @property
    def options(self) -> Mapping[str, Any]: ...

    def prefix(self) -> Prefix: ...
    def __aiter__(self) -> AsyncIterator[Delta]: ...
    async def answer(self) -> Any: ...
    def close(self) -> None: ...


AnySource = TypeVar("AnySource", bound=DeltaSource)


class ApiReply(Response, Generic[AnySource]):
    """The response that streams an answer, or sends it whole.

    A dialect's subclass starts the generation in its constructor, and formats `whole` and `delta`.
    """

    media_type = "text/event-stream"

    def __init__(self, source: AnySource, streamed: bool | None, slot: int | None = None) -> None:
        self.source = source
        self.slot = slot
        """The slot id that the client asked for, and once the reply starts, the one that it got."""
        self.streamed = bool(streamed)
        self._silent = True
        self.status_code = 200
        # X-Accel-Buffering keeps nginx from holding tokens back.
        self.init_headers({"Cache-Control": "no-cache", "X-Accel-Buffering": "no"})

    @abstractmethod
    def whole(self, answer: Any, /) -> Any:
        """The JSON body of a reply that is not streamed."""

    def opening(self) -> bytes:
        """The events that start a stream."""
        return b""

    @abstractmethod
    def delta(self, delta: Delta) -> bytes:
        """The events for one delta. The delta that has `usage` is the last."""

    def ping(self) -> bytes:
        """What keeps a silent stream open."""
        return b":\n\n"

    def error(self, error: Exception) -> bytes:
        """The event that ends a stream which has failed."""
        return event(envelope(error))

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        source = self.source
        task = SlotTask(source.prefix(), source.options)
        with (
            while_connected(receive, source.close),
            occupy(slots_of(scope), self.slot, task) as slot,
        ):
            self.slot = slot
            if self.streamed:
                try:
                    async with asyncio.timeout(None) as deadline:
                        await self._stream(send, task.output, deadline)
                except TimeoutError:  # The server closes an unfinished response.
                    current_request.get().abort(408)
            else:
                answer = await self.source.answer()
                answers = answer if isinstance(answer, list) else [answer]
                task.output += answers[0].token_ids
                current_request.get().usages += (each.usage for each in answers)
                response = await run_in_thread(self._render, answer)
                await response(scope, receive, send)

    def _render(self, answer: Any) -> Response:
        return json_response(self.whole(answer))

    async def _stream(self, send: Send, output: list[int], deadline: asyncio.Timeout) -> None:
        await send({"type": "http.response.start", "status": 200, "headers": self.raw_headers})
        await send({"type": _BODY, "body": self.opening(), "more_body": True})
        # Pings have a task of their own, so that no token pays for a timer.
        pings = asyncio.create_task(self._ping_when_silent(send, deadline))
        try:
            async for delta in self.source:
                if delta.prompt_logprobs:  # They come at once, and may be megabytes to format.
                    events = await run_in_thread(self.delta, delta)
                else:
                    events = self.delta(delta)
                if delta.index == 0:
                    output += delta.token_ids
                if delta.usage is not None:
                    current_request.get().usages.append(delta.usage)
                if events:
                    self._silent = False
                    await send({"type": _BODY, "body": events, "more_body": delta.usage is None})
        except Exception as error:
            current_request.get().abort(explain(error)[0])
            await send({"type": _BODY, "body": self.error(error)})
            if not isinstance(error, TokenmillError):
                raise  # for the log
        finally:
            pings.cancel()

    async def _ping_when_silent(self, send: Send, deadline: asyncio.Timeout) -> None:
        while True:
            await asyncio.sleep(PING_SECONDS)
            if self._silent:
                # A send blocks while the client is not reading, so the ping also detects a stall.
                deadline.reschedule(asyncio.get_running_loop().time() + STALL_SECONDS)
                await send({"type": _BODY, "body": self.ping(), "more_body": True})
                deadline.reschedule(None)
            self._silent = True


class PendingReply(Response, Generic[_Result]):
    """The response for work that has one result and no stream, such as an embedding."""

    def __init__(self, pending: Pending[_Result], render: Callable[[_Result], Response]) -> None:
        self._pending, self._render = pending, render

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with while_connected(receive, self._pending.close):
            result = await self._pending
            output = result.completion_tokens if isinstance(result, Transcript) else 0
            current_request.get().usages.append(Usage(result.prompt_tokens, output))
            response = await run_in_thread(self._render, result)
        await response(scope, receive, send)
