"""Finds the servers that this user is running, and calls them."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from multiprocessing import AuthenticationError
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

from tokenmill import storage
from tokenmill.cli.control import channel, records
from tokenmill.errors import EngineError, TokenmillError

# Before Python 3.12, a reply that is no challenge fails an assertion.
_UNREACHABLE = (OSError, EOFError, ValueError, AuthenticationError, AssertionError)


class ServerGoneError(EngineError):
    """The server ended, or closed the connection, before it had answered."""


class ServedModel(NamedTuple):
    name: str
    aliases: list[str]
    status: str
    """One of unloaded, loading and loaded."""
    path: str | None = None
    """Its folder, or its first GGUF file, if it is loading or loaded."""
    memory_bytes: int = 0
    """Only a loaded model has this and the fields below."""
    device: str = ""
    ctx_size: int = 0
    requests: int = 0
    """How many requests are using it now."""
    expires: float | None = None
    """The Unix time at which it is unloaded if it stays idle, or None for never."""


class RunningServer:
    def __init__(self, record: records.Record) -> None:
        self._record = record
        self.url, self.pid, self.release = record.url, record.pid, record.release

    def models(self) -> list[ServedModel]:
        """Every model that it offers, loaded or not."""
        return [ServedModel(**fields) for fields in self.call("models")]

    def unload(self, name: str) -> bool:
        """Wait until the model's open requests have ended and it is closed.

        Returns False if it was not loaded.
        """
        return bool(self.call("unload", name=name))

    def rescan(self) -> None:
        """Have it look for models that were added, replaced or removed."""
        self.call("rescan")

    def call(self, command: str, **arguments: Any) -> Any:
        """Run a command of `service.py`, and return its result."""
        with self.connected() as connection:
            channel.send(connection, command=command, arguments=arguments)
            reply = channel.receive(connection)
        if "error" in reply:
            raise TokenmillError(reply["error"])
        return reply["result"]

    @contextmanager
    def connected(self) -> Iterator[Connection]:
        gone = ServerGoneError(f"the server at {self.url} has stopped")
        try:
            connection = channel.connect(self._record)
        except _UNREACHABLE:
            raise gone from None
        with connection:
            try:
                yield connection
            except (EOFError, ConnectionError):
                raise gone from None


def find_servers() -> list[RunningServer]:
    """This user's running servers. It also removes the records of those that were killed."""
    servers = []
    for path, record in records.read_all():
        try:
            channel.connect(record).close()
        except (FileNotFoundError, ConnectionRefusedError):
            # A record that is still locked belongs to another machine or container.
            if not storage.is_held(path):
                with suppress(OSError):
                    path.unlink()
        except _UNREACHABLE:
            pass
        else:
            servers.append(RunningServer(record))
    return servers
