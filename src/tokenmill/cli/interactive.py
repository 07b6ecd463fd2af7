"""The chat in the terminal."""

import os
import shlex
import signal
from pathlib import Path
from typing import Any

from prompt_toolkit import PromptSession
from prompt_toolkit.key_binding import KeyBindings

from tokenmill.cli.terminal import AnswerPrinter, print_error, print_note
from tokenmill.errors import ContextLengthError, RequestError, TokenmillError
from tokenmill.library import Chat

_HELP = """\
Ctrl-C stops an answer, and Enter alone continues it. Alt-Enter adds a line.
/image FILE, /audio FILE, /save FILE, /clear, /help. Ctrl-D or /exit leaves."""
_FULL = """\
The message was not sent. Shorten it, or start over with /clear.
To go past the context, /save the chat and --resume it with --context-shift.
"""


class Terminal:
    def __init__(
        self, chat: Chat, title: str, media: dict[str, Any], markdown: bool, save: Path | None
    ) -> None:
        """`media` has the images and the audio for the first message. Each turn goes to `save`."""
        self._chat, self._title, self._media, self._markdown = chat, title, media, markdown
        self._save = save

    def converse(self) -> Chat:
        """Returns the chat that was open at the end."""
        keys = KeyBindings()
        keys.add("escape", "enter")(lambda event: event.current_buffer.newline(copy_margin=False))
        # The history stays in memory: what people tell a local model is not written to disk.
        session: PromptSession[str] = PromptSession([("bold", "> ")], key_bindings=keys)
        print_note(f"{self._title}\n{_HELP}\n")
        while True:
            try:
                if (line := session.prompt()).strip() in ("/exit", "/quit", "/bye"):
                    return self._chat
                self._obey(line)
            except KeyboardInterrupt:
                continue
            except EOFError:
                return self._chat
            except TokenmillError as error:
                print_error(error)
                full = isinstance(error, ContextLengthError)
                print_note(_FULL if full else "")

    def _obey(self, line: str) -> None:
        match line.strip().split(maxsplit=1):
            case ["/clear"]:
                self._chat, self._media = self._chat.afresh(), {}
            case ["/help" | "/?"]:
                print_note(f"{_HELP}\n")
            case ["/save", name]:
                self._chat.save(path := _path(name))
                print_note(f"Saved. Go on with --resume {shlex.quote(str(path))}\n")
            case ["/image" | "/audio" as command, name]:
                if not os.path.isfile(path := _path(name)):
                    raise RequestError(f"there is no file {name}")
                kind = "images" if command == "/image" else "audio"
                self._media[kind] = [*self._media.get(kind, ()), path]
                print_note("It goes with your next message.\n")
            case ["/save" | "/image" | "/audio" as command]:
                raise RequestError(f"{command} needs a file's name")
            case words:
                self._turn(line if words else "")

    def _turn(self, text: str) -> None:
        media, self._media = self._media, {}  # One that is refused must not spoil every message.
        previous = signal.signal(signal.SIGINT, lambda *_: self._chat.stop())
        try:
            with AnswerPrinter(self._markdown) as printer:
                answer = printer.send(self._chat, text, media)
        finally:
            signal.signal(signal.SIGINT, previous)
        if answer.finish_reason == "length":
            print_note("[Out of tokens. Enter continues.]")
        print_note("")
        if (
            self._save
        ):  # A terminal may be closed at any time. The cache is too large for each turn.
            self._chat.save(self._save, cache=False)


def _path(name: str) -> Path:
    """A file that is dropped on a terminal comes in quotes."""
    return Path(os.path.expanduser(name.strip("'\"")))
