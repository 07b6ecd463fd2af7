"""Turns work away when there is too much of it, or when the server is about to stop."""

import asyncio
from contextlib import suppress

from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from tokenmill.server.bodies import most_values
from tokenmill.server.failures import Refuse

MAX_HELD_BYTES = 2 << 30
"""Of the bodies of all the requests inside. Each is limited too, but a thousand are admitted."""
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
        door = self._door
        if scope.get("method") != "POST":
            return await self._app(scope, receive, send)
        if door.shut or door.inside >= door.most:
            why = "is shutting down" if door.shut else f"has {door.most} requests already"
            error = HTTPException(503, f"the server {why}: try again soon")
            return await self._refuse(scope, error)(scope, receive, send)
        held = 0

        async def weighing() -> Message:
            nonlocal held
            message = await receive()
            if chunk := message.get("body"):
                weight = len(chunk) + _BYTES_PER_VALUE * most_values(chunk)
                # A body that is too much on its own is left to the limits on one, which say so.
                if door.held + weight > MAX_HELD_BYTES and door.held > held:
                    raise HTTPException(503, "the server is full of large requests: try again soon")
                held += weight
                door.held += weight
            return message

        door.inside += 1
        try:
            await self._app(scope, weighing, send)
        finally:
            door.inside -= 1
            door.held -= held
            if not door.inside:
                door.empty.set()
