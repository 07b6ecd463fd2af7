"""The socket, and uvicorn on it."""

import asyncio
import logging
import os
import socket
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from types import FrameType
from typing import Any

import uvicorn

from tokenmill.errors import TokenmillError
from tokenmill.library import Model
from tokenmill.server.app import create_app

log = logging.getLogger(__name__)


def bind(host: str, port: int) -> socket.socket:
    """Claim an address before a slow load. Connections are refused until `serve` listens."""
    with _naming_address(host, port):
        # The protocol must be named: only then does asyncio turn Nagle's delay off.
        family, kind, protocol, _, address = socket.getaddrinfo(
            host, port, type=socket.SOCK_STREAM, proto=socket.IPPROTO_TCP
        )[0]
        sock = socket.socket(family, kind, protocol)
        try:
            if os.name == "posix":  # On Windows it would let two servers share a port.
                sock.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            sock.bind(address)
        except OSError:
            sock.close()
            raise
        return sock


def serve(
    models: Sequence[Model],
    sock: socket.socket,
    api_keys: Sequence[str] = (),
    *,
    allow_request_templates: bool = False,
) -> None:
    """Answer until SIGINT or SIGTERM, which close the models."""
    server = Server(models, api_keys, allow_request_templates=allow_request_templates)
    host, port = sock.getsockname()[:2]
    with _naming_address(host, port):
        sock.listen(server.config.backlog)
    log.info("Listening on http://%s:%d", f"[{host}]" if ":" in host else host, port)
    server.run([sock])


class Server(uvicorn.Server):
    """Uvicorn, but asleep when idle: its own main loop polls for a signal ten times a second."""

    def __init__(
        self,
        models: Sequence[Model],
        api_keys: Sequence[str] = (),
        **settings: Any,
    ) -> None:
        config = uvicorn.Config(
            create_app(models, api_keys, **settings),
            lifespan="off",
            ws="none",
            log_config=None,
            access_log=False,
            proxy_headers=False,
            # Longer than clients keep a connection, so that none is closed under a request.
            timeout_keep_alive=75,
            timeout_graceful_shutdown=5,
        )
        super().__init__(config)
        self._models = models
        self._wake: Callable[[], object] | None = None

    async def main_loop(self) -> None:
        loop, exiting = asyncio.get_running_loop(), asyncio.Event()
        self._wake = lambda: loop.call_soon_threadsafe(exiting.set)
        if not self.should_exit:
            await exiting.wait()
        # An answer could run for minutes. This ends each with an error that its client can read.
        for model in self._models:
            await asyncio.to_thread(model.close)

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        super().handle_exit(sig, frame)
        self.stop()

    def stop(self) -> None:
        self.should_exit = True
        if self._wake is not None:
            self._wake()


@contextmanager
def _naming_address(host: str, port: int) -> Iterator[None]:
    try:
        yield
    except (OSError, UnicodeError) as error:
        reason = getattr(error, "strerror", error)
        raise TokenmillError(f"cannot listen on {host} port {port}: {reason}") from None
