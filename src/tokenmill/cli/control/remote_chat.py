"""The model and the chat that `tokenmill run` uses when a running server holds the weights.

The chat's state stays here, and goes to the server with each call. So the server may unload the
model between two turns, or restart, and no chat is lost. `hosted_chat.py` is the other side.
"""

import os
import sys
from argparse import Namespace
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NamedTuple

from tokenmill.cli.control import channel
from tokenmill.cli.control.client import ServerGoneError, find_servers
from tokenmill.cli.control.signature import ONLY_FOR_SPEED, signature
from tokenmill.cli.loading import load_options
from tokenmill.cli.terminal import print_note
from tokenmill.errors import EngineError
from tokenmill.library import Answer
from tokenmill.library.chats.chat import ChatState
from tokenmill.version import __version__

STOP = None
"""Sent in place of a call, it ends the answer in progress."""


class ChatCall(NamedTuple):
    state: ChatState | None
    """With None, `method` is one of `Model`'s that returns a chat. Otherwise it is `Chat`'s."""
    method: str
    arguments: tuple[Any, ...]
    keywords: dict[str, Any]


def find_model(name: str, args: Namespace) -> "RemoteModel | None":
    """The chat model of that name in a server of this user's, if it gives the same answers."""
    # A server could not honour such a flag as --threads.
    needs_own = args.given.keys() & ONLY_FOR_SPEED or args.embed or args.document
    if needs_own or args.prompt_cache or not (args.use_server and find_servers()):
        return None
    if (wanted := signature(name, load_options(args))) is None:
        return None
    model = RemoteModel(wanted)
    if not model.connect():
        return None
    if args.verbose:
        print_note(f"[The server at {model.url} runs {model.name}.]")
    return model


class RemoteModel:
    """It fits `ChatModel`, in `cli/chat/backend.py`."""

    url: str
    name: str
    ctx_size: int
    chat_template: str | None

    def __init__(self, signature: str) -> None:
        self._signature, self._closing = signature, ExitStack()
        self._connection: Connection | None = None
        self._answering = self._stopped = False

    def connect(self) -> bool:
        """Find a server that has the model, and wait until it is loaded there."""
        self.close()
        for server in find_servers():
            if server.release != __version__:
                continue
            with suppress(ServerGoneError), ExitStack() as unless_used:
                connection = unless_used.enter_context(server.connected())
                channel.send(connection, command="chat", signature=self._signature)
                while (reply := channel.receive(connection)).get("loading"):
                    if sys.stderr.isatty():
                        print_note(f"The server at {server.url} is loading {reply['loading']}...")
                if facts := reply.get("result"):
                    vars(self).update(facts, url=server.url)
                    self._connection, self._closing = connection, unless_used.pop_all()
                    return True
        return False

    def chat(self, *args: Any, **settings: Any) -> "RemoteChat":
        return RemoteChat(self, self.call(ChatCall(None, "chat", args, settings))[1])

    def resume(self, path: Path, *args: Any, **changes: Any) -> "RemoteChat":
        return RemoteChat(self, self.call(ChatCall(None, "resume", (_real(path),), changes))[1])

    def close(self) -> None:
        self._connection = None
        self._closing.close()

    def call(self, call: ChatCall, **callbacks: Callable[..., object] | None) -> tuple[Any, Any]:
        """Returns the call's result and the chat's new state, or raises the call's error."""
        self._stopped = False
        # An idle connection has something to read only if the server has closed it.
        if not (self._connection and not _is_readable(self._connection)) and not self.connect():
            raise self._gone()
        assert self._connection
        try:
            kind, values = self._exchange(self._connection, call, callbacks)
        except BaseException as error:
            self.close()  # The server takes that as a stop.
            if isinstance(error, EOFError | ConnectionError):
                raise self._gone() from None
            raise
        finally:
            self._answering = False
        if kind == "error":
            if isinstance(values[0], EngineError):  # The next call looks for a server again.
                self.close()
            raise values[0]
        return values[0], values[1]

    def stop(self) -> None:
        """A signal handler calls this. A second call gives up on a server that does not react."""
        if self._stopped:
            raise KeyboardInterrupt
        self._stopped = True
        if self._answering and self._connection:
            self._connection.send(STOP)

    def _exchange(
        self, connection: Connection, call: ChatCall, callbacks: dict[str, Any]
    ) -> tuple[str, Sequence[Any]]:
        connection.send(call)
        self._answering = True  # Before, a stop would have landed in the middle of the call.
        if self._stopped:
            connection.send(STOP)
        while True:
            kind, *values = connection.recv()
            if kind in ("result", "error"):
                return kind, values
            if (callback := callbacks.get(kind)) and callback(*values) is False:
                callbacks.clear()
                connection.send(STOP)

    def _gone(self) -> ServerGoneError:
        return ServerGoneError(
            f"the server at {self.url} has stopped, or no longer has {self.name}. Try again when "
            "it is back. In a chat, /model with a model's name goes on without it"
        )


class RemoteChat:
    """It fits `Conversation`, in `cli/chat/backend.py`."""

    def __init__(self, model: RemoteModel, state: ChatState) -> None:
        self._model, self._state = model, state
        self.stop = model.stop

    @property
    def messages(self) -> list[dict[str, Any]]:
        return self._state.messages

    @property
    def settings(self) -> dict[str, Any]:
        return dict(self._state.settings)

    @property
    def reverse_prompts(self) -> Sequence[str]:
        return self._state.reverse_prompts

    def send(self, text: str, *args: Any, **options: Any) -> Answer:
        for kind in options.keys() & {"images", "audio"}:
            options[kind] = [*map(_portable, options[kind])]
        answer: Answer = self._call("send", text, **options)
        return answer

    def regenerate(self, *args: Any, **options: Any) -> Answer:
        answer: Answer = self._call("regenerate", **options)
        return answer

    def undo(self) -> list[dict[str, Any]]:
        return list(self._call("undo"))

    def configure(self, *args: Any, **changes: Any) -> None:
        self._call("configure", **changes)

    def save(self, path: Path, *, cache: bool = True) -> None:
        self._call("save", _real(path), cache=cache)

    def _call(self, method: str, /, *arguments: Any, **keywords: Any) -> Any:
        callbacks = {name: keywords.pop(name, None) for name in ("on_token", "on_progress")}
        call = ChatCall(self._state, method, arguments, keywords)
        result, self._state = self._model.call(call, **callbacks)
        return result


def _is_readable(connection: Connection) -> bool:
    try:
        return connection.poll()
    except OSError:  # Windows tells of a closed pipe in this way.
        return True


def _real(path: Path) -> Path:
    """The server has another working directory."""
    return Path(os.path.realpath(path))


def _portable(medium: object) -> object:
    """A pipe, as in `--image <(curl ...)`, is open only in this process."""
    if not isinstance(medium, Path):
        return medium
    return medium.read_bytes() if medium.is_fifo() else _real(medium)
