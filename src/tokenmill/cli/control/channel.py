"""One connection to the control socket: a handshake, then messages of JSON."""

import json
from contextlib import ExitStack
from multiprocessing.connection import Client, Connection, answer_challenge, deliver_challenge
from typing import Any

from tokenmill.cli.control.records import Record

HANDSHAKE_SECONDS = 3.0
"""A server that was suspended, as by Ctrl-Z, accepts connections but never answers."""


def connect(record: Record) -> Connection:
    """Raises AuthenticationError unless the other side is the server that wrote the record."""
    with ExitStack() as on_failure:
        connection: Connection = on_failure.enter_context(Client(record.socket))
        if not connection.poll(HANDSHAKE_SECONDS):
            raise TimeoutError
        answer_challenge(connection, _key_of("client", record))
        deliver_challenge(connection, _key_of("server", record))
        on_failure.pop_all()
    return connection


def admit(connection: Connection, record: Record) -> None:
    """The server's half of the handshake."""
    deliver_challenge(connection, _key_of("client", record))
    answer_challenge(connection, _key_of("server", record))


def _key_of(side: str, record: Record) -> bytes:
    """With one key for both, a program could pass as the server by relaying a client's proof."""
    return f"{side} {record.secret}".encode()


def send(connection: Connection, **message: Any) -> None:
    connection.send_bytes(json.dumps(message).encode())


def receive(connection: Connection) -> dict[str, Any]:
    message: dict[str, Any] = json.loads(connection.recv_bytes())
    return message
