"""Posts requests to the ASGI application within this process, with no socket."""

import asyncio
import logging
from collections import deque
from collections.abc import Callable, Iterable
from typing import NamedTuple, TypeVar

from starlette.types import ASGIApp, Message

log = logging.getLogger(__name__)

_Job = TypeVar("_Job")


class HttpReply(NamedTuple):
    status: int
    body: bytes


async def post(app: ASGIApp, path: str, body: bytes) -> HttpReply:
    arriving: asyncio.Queue[Message] = asyncio.Queue()
    arriving.put_nowait({"type": "http.request", "body": body})
    sent: list[Message] = []

    async def send(message: Message) -> None:
        sent.append(message)

    scope = {"type": "http", "method": "POST", "path": path, "query_string": b""}
    try:
        await app(scope | {"headers": [(b"host", b"localhost")]}, arriving.get, send)
    except Exception:  # A bug, for which the application has sent a 500.
        log.exception("a request failed")
    return HttpReply(sent[0]["status"], b"".join(message["body"] for message in sent[1:]))


async def post_all(
    app: ASGIApp,
    jobs: Iterable[_Job],
    request_of: Callable[[_Job], tuple[str, bytes]],
    on_reply: Callable[[_Job, HttpReply], None],
    parallel: int,
) -> None:
    """Start the jobs in order, up to `parallel` at once. `request_of` gives a path and a body.

    A 503 may only mean that the other requests hold the memory. So that job is tried again with
    fewer beside it, and the reply is final only if the job ran alone.
    """
    waiting, limit = deque(jobs), parallel
    running: dict[asyncio.Task[HttpReply], tuple[_Job, bool]] = {}
    while waiting or running:
        while waiting and len(running) < limit:
            job = waiting.popleft()
            running[asyncio.create_task(post(app, *request_of(job)))] = job, limit == 1
        done, _ = await asyncio.wait(running, return_when=asyncio.FIRST_COMPLETED)
        for task in done:
            (job, alone), reply = running.pop(task), task.result()
            if reply.status == 503 and not alone:
                waiting.appendleft(job)
                limit = max(len(running), 1)
            else:
                on_reply(job, reply)
                limit = min(limit + 1, parallel)
