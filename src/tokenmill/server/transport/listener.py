"""Binds the socket, runs uvicorn on it, and shuts down gracefully on a signal."""

import asyncio
import errno
import logging
import os
import signal
import socket
import ssl
import sys
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from types import FrameType
from typing import Any

import uvicorn

from tokenmill.errors import TokenmillError
from tokenmill.library import Model
from tokenmill.server.app import create_app
from tokenmill.server.catalog import Catalog, ModelSpec
from tokenmill.server.middleware.access import is_loopback
from tokenmill.server.middleware.admission import AdmissionControl
from tokenmill.server.middleware.keys import ApiKeys
from tokenmill.server.settings import ServerSettings
from tokenmill.server.transport.connection import Connection, reporting_to_connection

log = logging.getLogger(__name__)

UNREAD_SECONDS = 120
IDLE_SECONDS = 75
"""How long an idle connection stays open. Clients drop theirs sooner, so no request races it."""
_EVENT_LOOP = "winloop:new_event_loop" if sys.platform == "win32" else "auto"
"""On Windows, asyncio's own loop stops listening if a client resets before it is accepted."""


def bind(host: str, port: int) -> socket.socket:
    """Bind the address now, before a slow load. Connections are refused until `serve` listens.

    A host that ends in .sock is the path of a Unix socket, and its port is ignored.
    """
    with _naming_address(host, port):
        if is_unix_socket(host):
            return _bind_unix(host)
        # asyncio turns Nagle's algorithm off only if the socket names its protocol.
        family, kind, protocol, _, address = socket.getaddrinfo(
            host, port, type=socket.SOCK_STREAM, proto=socket.IPPROTO_TCP
        )[0]
        sock = socket.socket(family, kind, protocol)
        try:
            if os.name == "posix":  # On Windows it would let two servers share a port.
                sock.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            if hasattr(socket, "TCP_USER_TIMEOUT"):  # Linux, where connections inherit it
                # Otherwise a client that never reads would keep a closing connection open for ever.
                sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, UNREAD_SECONDS * 1000)
            sock.bind(address)
        except OSError:
            sock.close()
            raise
        return sock


def is_unix_socket(host: str) -> bool:
    return host.endswith(".sock")


class _UnixSocket(socket.socket):
    """Removes its file when it is closed."""

    path: Path | None = None

    def close(self) -> None:
        path, self.path = self.path, None
        if path is not None:
            with suppress(OSError):
                path.unlink()
        super().close()


def _bind_unix(host: str) -> socket.socket:
    if not hasattr(socket, "AF_UNIX"):
        raise OSError(errno.EAFNOSUPPORT, "this system has no Unix sockets")
    path = Path(host).expanduser()
    if path.is_socket():  # A server that was killed leaves its file, on which nobody listens.
        with socket.socket(socket.AF_UNIX) as probe:
            probe.setblocking(False)
            if probe.connect_ex(str(path)) == errno.ECONNREFUSED:
                path.unlink()
    sock = _UnixSocket(socket.AF_UNIX)
    try:
        sock.bind(str(path))
    except OSError:
        sock.close()
        raise
    sock.path = path.absolute()
    return sock


def serve(
    models: Iterable[Model | ModelSpec] | Catalog,
    sock: socket.socket,
    api_keys: Sequence[str] | ApiKeys = (),
    **settings: Any,
) -> None:
    """Serve until SIGINT or SIGTERM, then close the models. The keywords are `ServerSettings`.

    A catalog that has not started does so while connections are accepted. Its error is raised here.
    """
    server = Server(models, api_keys, **settings)
    host, port = address_of(sock)
    with _naming_address(host, port):
        sock.listen(server.config.backlog)
    _allow_open_files()
    announce(host, port, api_keys, server.settings)
    server.run([sock])
    if server.start_error:
        raise server.start_error


def address_of(sock: socket.socket) -> tuple[str, int]:
    address = sock.getsockname()
    return (address, 0) if isinstance(address, str) else address[:2]


def url_of(host: str, port: int, settings: ServerSettings) -> str:
    if is_unix_socket(host):
        return f"unix://{host}"
    scheme, name = "https" if settings.certificate else "http", f"[{host}]" if ":" in host else host
    return f"{scheme}://{name}:{port}{settings.api_prefix}"


def check_certificate(certificate: Path | None, private_key: Path | None) -> None:
    if certificate is None:
        return
    try:
        ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(certificate, private_key, "")
    except OSError as error:
        raise TokenmillError(
            f"cannot use the certificate {certificate} and its key ({error.strerror}): "
            "both must be in PEM, belong together, and have no password"
        ) from None


def announce(
    host: str, port: int, api_keys: Sequence[str] | ApiKeys, settings: ServerSettings
) -> None:
    """Log the address, and warn if the server is open to other machines without a key."""
    keys = ApiKeys.of(api_keys)
    if keys.required and not any(caller.operator for caller in keys.callers.values()):
        log.info("Changing the server and reading /metrics need an --operator-key, and none is set")
    if not (keys.required or is_loopback(host) or is_unix_socket(host)):
        log.warning(
            "Anyone who can reach %s can use this server. Set --api-key, or listen on 127.0.0.1.",
            "this machine" if host in ("0.0.0.0", "::") else host,
        )
    log.info("Listening on %s", url_of(host, port, settings))


class Server(uvicorn.Server):
    """Uvicorn's server, changed to drain requests on SIGTERM and to sleep while idle.

    It overrides two methods that uvicorn does not document. The default `main_loop` polls for a
    signal ten times a second, and no setting turns that off. The default `handle_exit` only sets a
    flag, which would not wake a loop that sleeps.
    """

    def __init__(
        self,
        models: Iterable[Model | ModelSpec] | Catalog,
        api_keys: Sequence[str] | ApiKeys = (),
        **settings: Any,
    ) -> None:
        self.app = app = create_app(models, api_keys, **settings)
        self.settings: ServerSettings = app.state.settings
        self._catalog: Catalog = app.state.catalog
        self._admission: AdmissionControl = app.state.admission
        self._draining = False
        self.start_error: Exception | None = None
        self._wake: Callable[[], object] | None = None
        check_certificate(self.settings.certificate, self.settings.private_key)
        config = uvicorn.Config(
            reporting_to_connection(app),
            lifespan="off",
            loop=_EVENT_LOOP,
            http=Connection,
            ws="none",
            log_config=None,
            access_log=False,
            proxy_headers=False,
            timeout_keep_alive=IDLE_SECONDS,
            timeout_graceful_shutdown=5,
            ssl_certfile=self.settings.certificate,
            ssl_keyfile=self.settings.private_key,
        )
        super().__init__(config)

    async def main_loop(self) -> None:
        loop, woken = asyncio.get_running_loop(), asyncio.Event()
        self._wake = lambda: loop.call_soon_threadsafe(woken.set)
        if not self._catalog.started.done():
            threading.Thread(target=self._start_catalog, name="tokenmill-start").start()
        if not (self.should_exit or self._draining):
            await woken.wait()
        woken.clear()
        if not self.should_exit:
            # Keep listening while draining, so that a load balancer sees /health fail.
            drain = loop.create_task(self._admission.drain(self.settings.drain_seconds))
            drain.add_done_callback(lambda _: woken.set())
            await woken.wait()
            drain.cancel()
        self.should_exit, self._wake = True, None
        await self._catalog.close()

    def _start_catalog(self) -> None:
        try:
            self._catalog.start()
        except Exception as error:
            if not self.should_exit:  # Otherwise the shutdown is what made it fail.
                self.start_error = error
                self.stop()

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        """The first SIGTERM lets open requests finish. Any other signal ends them."""
        if sig == signal.SIGTERM and not self._draining:
            self._draining = True
        else:
            super().handle_exit(sig, frame)
        if self._wake is not None:
            self._wake()

    def stop(self) -> None:
        self.should_exit = True
        if wake := self._wake:
            wake()


def _allow_open_files() -> None:
    """Raise the limit on open files.

    At the usual 1,024, or 256 on macOS, connections would be dropped before any got a 503.
    """
    if sys.platform != "win32":
        import resource

        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        with suppress(ValueError, OSError):  # The system has a lower limit of its own.
            resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, 1 << 16)), hard))


@contextmanager
def _naming_address(host: str, port: int) -> Iterator[None]:
    """Turn a socket error into one that names the address and the flag to change."""
    try:
        yield
    except (OSError, UnicodeError) as error:
        reason = getattr(error, "strerror", error)
        if is_unix_socket(host):
            advice = "--host takes a short path that is free, in a folder that you may write"
            raise TokenmillError(f"cannot listen on {host}: {reason or error} ({advice})") from None
        taken = getattr(error, "errno", None) in (errno.EADDRINUSE, errno.EACCES)
        advice = "choose another --port" if taken else "--host takes an address of this machine"
        raise TokenmillError(f"cannot listen on {host} port {port}: {reason} ({advice})") from None
