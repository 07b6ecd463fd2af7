"""The server's side of the control socket. Each connection has a thread, and runs one command."""

import logging
import math
import os
import secrets
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from multiprocessing import AuthenticationError
from multiprocessing.connection import Client, Connection, Listener
from typing import Any

from tokenmill.cli.control import channel, hosted_chat, records
from tokenmill.cli.control.client import ServedModel
from tokenmill.errors import RequestError
from tokenmill.server.catalog import Catalog, CatalogEntry
from tokenmill.server.errors import explain
from tokenmill.version import __version__

log = logging.getLogger(__name__)


@contextmanager
def listening(catalog: Catalog, url: str) -> Iterator[None]:
    """Answer this user's commands during the block."""
    with ExitStack() as stack:
        try:
            # Its default address is in a new temporary folder that only this user can enter.
            listener = stack.enter_context(Listener(backlog=64))
            address, secret = str(listener.address), secrets.token_hex(32)
            record = records.Record(address, secret, url, os.getpid(), __version__)
            stack.enter_context(_accepting(listener, record, catalog))
            stack.enter_context(records.published(record))
        except OSError as error:
            log.warning("`tokenmill run`, `ps` and `stop` will not find this server: %s", error)
        yield


@contextmanager
def _accepting(listener: Listener, record: records.Record, catalog: Catalog) -> Iterator[None]:
    closing = threading.Event()

    def accept() -> None:
        while not closing.is_set():
            try:
                connection = listener.accept()
            except OSError:  # The process may be out of file handles for a moment.
                closing.wait(1)
            else:
                _start_thread(_answer, connection, record, catalog)

    thread = _start_thread(accept)
    try:
        yield
    finally:
        closing.set()
        with suppress(OSError):
            Client(record.socket).close()  # Closing the listener would not wake `accept`.
            thread.join()


def _start_thread(work: Callable[..., None], *arguments: object) -> threading.Thread:
    thread = threading.Thread(target=work, args=arguments, name="tokenmill-control", daemon=True)
    thread.start()
    return thread


def _answer(connection: Connection, record: records.Record, catalog: Catalog) -> None:
    with connection, suppress(OSError, EOFError, AuthenticationError):
        channel.admit(connection, record)
        message = channel.receive(connection)
        if message["command"] == "chat":
            return hosted_chat.host(connection, catalog, message["signature"])
        try:
            reply = {"result": _COMMANDS[message["command"]](catalog, **message["arguments"])}
        except Exception as error:
            status, reason = explain(error)
            if status == 500:
                log.exception("A command on the control socket failed")
            reply = {"error": reason}
        channel.send(connection, **reply)


def _models(catalog: Catalog) -> list[dict[str, Any]]:
    catalog.rescan()
    return [_described(entry)._asdict() for entry in catalog]


def _described(entry: CatalogEntry) -> ServedModel:
    described = ServedModel(entry.name, [*entry.spec.aliases], entry.status)
    if not (instance := entry.instance):
        return described
    if not (model := instance.model):
        return described._replace(path=str(info.path) if (info := entry.read_info()) else None)
    return described._replace(
        path=str(model.info.path),
        memory_bytes=model.memory_bytes + model.cpu_bytes,
        device=model.device + "+cpu" * bool(model.cpu_bytes),
        ctx_size=model.ctx_size,
        requests=instance.users,
        expires=instance.expires if instance.expires < math.inf else None,
    )


def _unload(catalog: Catalog, name: str) -> bool:
    entry = catalog.named(name)
    if (instance := entry.instance) is None:
        return False
    if entry.pinned:
        raise RequestError(f"{entry.name} was handed to the server loaded, so it has to stay")
    catalog.pool.unload_and_wait(instance)
    return True


_COMMANDS: dict[str, Callable[..., Any]] = {
    "models": _models,
    "rescan": Catalog.rescan,
    "unload": _unload,
}
