"""Turns work away when there is too much of it, or when the server is about to stop."""

import asyncio
from contextlib import suppress

from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from tokenmill.server.bodies import MAX_BODY_VALUES, most_values
from tokenmill.server.failures import Refuse

MAX_HELD_BYTES = 2 << 30
"""Of the bodies of all the requests inside. Each is limited too, but a thousand are admitted."""
SMALL_BODY_BYTES = 1 << 20
"""Such a body always has room, or a few stalled uploads would shut everybody out."""
_BYTES_PER_VALUE = 64


class Door:
    """Counts the requests that are inside, and the bytes that their bodies hold."""

    def __init__(self, most: int) -> None:
        self.most, self.inside, self.held, self.shut = most, 0, 0, False
        self.empty = asyncio.Event()

    async def drain(self, seconds: float) -> None:
        """Admit no more, and wait for those inside."""
        self.shut = True
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                while self.inside:
                    self.empty.clear()
                    await self.empty.wait()


class Admission:
    """Only a POST is work: a probe or a dashboard is never turned away."""

    def __init__(self, app: ASGIApp, door: Door, refuse: Refuse) -> None:
        self._app, self._door, self._refuse = app, door, refuse

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        door, work = self._door, scope.get("method") == "POST"
        if work and (door.shut or door.inside >= door.most):
            why = "is shutting down" if door.shut else f"has {door.most} requests already"
            error = HTTPException(503, f"the server {why}: try again soon")
            return await self._refuse(scope, error)(scope, receive, send)
        body = _Body(door, receive)  # A cluster's ingress keeps that of any method.
        door.inside += work
        try:
            await self._app(scope, body.receive, send)
        finally:
            door.inside -= work
            door.held -= body.weight
            if not door.inside:
                door.empty.set()


class _Body:
    """Is charged to the door as it arrives, with what it will take once it is parsed."""

    def __init__(self, door: Door, receive: Receive) -> None:
        self._door, self._receive = door, receive
        self.weight = self._bytes = self._values = 0

    async def receive(self) -> Message:
        message = await self._receive()
        if chunk := message.get("body"):
            self._bytes += len(chunk)
            # A body with more than that is never parsed.
            self._values = min(self._values + most_values(chunk), MAX_BODY_VALUES)
            weight = self._bytes + _BYTES_PER_VALUE * self._values
            held = self._door.held - self.weight + weight
            if held > MAX_HELD_BYTES and weight > SMALL_BODY_BYTES:
                raise HTTPException(503, "the server is full of large requests: try again soon")
            self._door.held, self.weight = held, weight
        return message
