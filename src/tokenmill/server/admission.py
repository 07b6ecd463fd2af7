"""Turns work away when there is too much of it, or when the server is about to stop."""

import asyncio
from contextlib import suppress

from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Receive, Scope, Send

from tokenmill.server.failures import Refuse


class Door:
    """Counts the requests that are inside."""

    def __init__(self, most: int) -> None:
        self.most, self.inside, self.shut = most, 0, False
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
        door.inside += 1
        try:
            await self._app(scope, receive, send)
        finally:
            door.inside -= 1
            if not door.inside:
                door.empty.set()
