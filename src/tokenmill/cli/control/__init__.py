"""The control socket, through which commands use a server that the same user is running.

`tokenmill serve` listens on a Unix socket (on Windows, a named pipe) beside its HTTP address, and
writes that socket's address and a secret into a record that only its user can read. So a command
needs no API key, and tries no port.

- `records.py`: the records' folder and format.
- `channel.py`: the handshake and the messages.
- `client.py`: finds the servers, and calls them.
- `service.py`: the server's side.
- `signature.py`, `remote_chat.py` and `hosted_chat.py`: `tokenmill run` on a server's model.
"""

from tokenmill.cli.control.client import RunningServer, ServedModel, find_servers

__all__ = ["RunningServer", "ServedModel", "find_servers"]
