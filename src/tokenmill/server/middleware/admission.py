"""Admission control: receives a request's whole body, and admits it or answers 503.

A request counts towards `--max-requests` only once its body has arrived, so slow uploads cannot
keep others out. If there are too many uploads, the slowest are evicted. Under load, each API key
gets a fair share.
"""

import asyncio
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial

from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from tokenmill import budget
from tokenmill.errors import TokenmillError
from tokenmill.runtime.host import usable_memory
from tokenmill.server.errors import CLIENT_LEFT, ErrorResponder
from tokenmill.server.middleware.keys import Caller, caller_of
from tokenmill.server.middleware.uploads import ReceivedBody, receive_body
from tokenmill.server.workers import thread_quota

# The share of the memory budget that bodies may take together while they arrive.
_UPLOADS_SHARE = 1 / 4
_ONE_BODY_SHARE = 3 / 8
"""The most that one body is charged. So the largest legal body is served, but one at a time."""
THREADS_PER_KEY = 256


@dataclass(eq=False, slots=True)
class _Upload:
    key: str
    reservation: budget.Reservation
    timeout: asyncio.Timeout
    began: float = field(default_factory=time.monotonic)


@dataclass(slots=True)
class _KeyUsage:
    """What the admitted requests of one API key hold."""

    requests: int = 0
    footprint: int = 0
    """The memory that is charged for their bodies."""
    memory: budget.KeyTotal = field(default_factory=budget.KeyTotal)
    threads: asyncio.Semaphore = field(default_factory=lambda: asyncio.Semaphore(THREADS_PER_KEY))


class AdmissionControl:
    """Counts the admitted requests, the uploads and their memory, in total and for each key."""

    def __init__(self, max_requests: int) -> None:
        self.max_requests, self.active, self.draining = max_requests, 0, False
        self._by_key: dict[str, _KeyUsage] = {}
        self._uploads: set[_Upload] = set()
        self._uploaded_bytes = 0
        self._request_ended = asyncio.Event()
        if budget.shared.limit is None:
            budget.shared.set_limit(budget.limit_for(usable_memory()))

    @property
    def uploads(self) -> int:
        return len(self._uploads)

    async def drain(self, seconds: float) -> None:
        """Admit no more requests, and wait up to `seconds` for the open ones to end."""
        self.draining = True
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                while self.active or self._uploads:
                    self._request_ended.clear()
                    await self._request_ended.wait()

    async def receive(self, scope: Scope, receive: Receive) -> ReceivedBody:
        """Receive the body. It answers 503 if the server is full or the upload is evicted."""
        if self.draining:
            raise _busy("is shutting down")
        key = caller_of(scope).id
        self._check_capacity(key)  # so that the client does not send its body in vain
        if len(self._uploads) >= self.max_requests:
            self._evict_one(lambda upload: 1)
        try:
            async with asyncio.timeout(None) as timeout:
                self._uploads.add(upload := _Upload(key, budget.reserve(0, "the body"), timeout))
                try:
                    return await receive_body(scope, receive, partial(self._note_growth, upload))
                finally:
                    self._forget(upload)
        except TimeoutError:
            raise _busy("has too many uploads at once") from None

    @contextmanager
    def admit(self, caller: Caller, footprint: int) -> Iterator[None]:
        """Count a request as active, and reserve `footprint` bytes for its body until it ends."""
        key, limit = caller.id, _limit()
        self._check_capacity(key)
        usage = self._by_key.get(key) or _KeyUsage()
        footprint = min(footprint, int(_ONE_BODY_SHARE * limit))
        # A large body is admitted only if it leaves as much memory free as it takes, so that small
        # requests always find room. With several keys, this applies to each key's bodies together.
        spare = footprint + (usage.footprint if caller.tenant else 0)
        if footprint > budget.SMALL_BYTES and budget.shared.used + footprint + spare > limit:
            raise _busy("is full of large requests")
        with (
            budget.one_request(usage.memory if caller.tenant else None),
            budget.reserve(footprint, "the body"),
            thread_quota(usage.threads),
        ):
            self._by_key[key] = usage
            self.active += 1
            usage.requests += 1
            usage.footprint += footprint
            try:
                yield
            finally:
                self.active -= 1
                usage.requests -= 1
                usage.footprint -= footprint
                if not usage.requests:
                    del self._by_key[key]
                self._request_ended.set()

    def _check_capacity(self, key: str) -> None:
        """Raise if the server is full. A key below its fair share may go on to twice the limit."""
        usage = self._by_key.get(key)
        below_share = usage is None or usage.requests < self.max_requests / len(self._by_key)
        if self.active >= self.max_requests * (2 if below_share else 1):
            raise _busy(f"has {self.max_requests} requests already")

    def _note_growth(self, upload: _Upload, size: int) -> None:
        if upload in self._uploads:
            more = size - upload.reservation.size
            upload.reservation.resize(size)
            self._uploaded_bytes += more
        # A lone upload is bounded by the limit on a body's size.
        while self._uploaded_bytes > _UPLOADS_SHARE * _limit() and len(self._uploads) > 1:
            self._evict_one(lambda upload: upload.reservation.size)
        if upload not in self._uploads:
            raise TimeoutError

    def _evict_one(self, cost: Callable[[_Upload], int]) -> None:
        """Of the costliest key's uploads, evict the one with the largest cost times age."""
        by_key: Counter[str] = Counter()
        for upload in self._uploads:
            by_key[upload.key] += cost(upload)
        now = time.monotonic()
        evicted = max(self._uploads, key=lambda u: (by_key[u.key], cost(u) * (now - u.began)))
        self._forget(evicted)
        evicted.timeout.reschedule(0)

    def _forget(self, upload: _Upload) -> None:
        self._uploads.discard(upload)
        self._uploaded_bytes -= upload.reservation.size
        upload.reservation.release()
        self._request_ended.set()


class AdmissionMiddleware:
    """Applies `AdmissionControl` to each request that has a body.

    The others are probes and dashboards. They are never refused, and their bodies are ignored.
    """

    def __init__(self, app: ASGIApp, control: AdmissionControl, refuse: ErrorResponder) -> None:
        self._app, self._control, self._refuse = app, control, refuse

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        app, replay = self._app, _Replay(receive)
        with ExitStack() as stack:
            try:
                if _has_body(scope):
                    replay.body, footprint = await self._control.receive(scope, receive)
                    stack.enter_context(self._control.admit(caller_of(scope), footprint))
            except (HTTPException, TokenmillError) as error:
                app, replay.body = self._refuse(scope, error), b""
            except ClientDisconnect:
                app = Response(status_code=CLIENT_LEFT)
            await app(scope, replay, send)


def _has_body(scope: Scope) -> bool:
    method = scope.get("method")
    return method == "POST" or (method == "DELETE" and scope["path"].endswith("/api/delete"))


async def whole_body(receive: Receive) -> bytes:
    """A request's body, which `AdmissionMiddleware` passes on in one message."""
    body: bytes = (await receive())["body"]
    return body


class _Replay:
    """The `receive` that routes see: the whole body in one message, then only the disconnect."""

    def __init__(self, receive: Receive) -> None:
        self._receive, self._left = receive, False
        self.body: bytes | None = b""

    async def __call__(self) -> Message:
        body, self.body = self.body, None
        if body is not None:
            return {"type": "http.request", "body": body}
        while not self._left:
            self._left = (await self._receive())["type"] == "http.disconnect"
        return {"type": "http.disconnect"}


def _limit() -> int:
    assert budget.shared.limit is not None
    return budget.shared.limit


def _busy(why: str) -> HTTPException:
    return HTTPException(503, f"the server {why}: try again soon")
