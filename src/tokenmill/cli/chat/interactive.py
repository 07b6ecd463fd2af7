"""The chat in the terminal: reads lines, and carries out its commands."""

import os
import re
import shlex
from pathlib import Path
from typing import TYPE_CHECKING, Any

from prompt_toolkit import PromptSession
from prompt_toolkit.key_binding import KeyBindings

from tokenmill.cli.chat import display
from tokenmill.cli.chat.session import ChatSession
from tokenmill.cli.flags import naming
from tokenmill.cli.run_flags import read_parameter
from tokenmill.cli.terminal import print_error, print_note
from tokenmill.errors import ContextLengthError, RequestError, TokenmillError

if TYPE_CHECKING:
    from tokenmill.library import Answer

_COMMAND = re.compile(r"/[\w?-]*(?:[.,:;!]|=\S*)?(?=\s|$)")
"""A slash and one word. A path such as /usr/bin/x, or a C comment, is not a command."""
_WORD = re.compile(r"""'[^']*'|"[^"]*"|\S+""")
_ALONE = ("/undo", "/retry", "/stats", "/clear", "/help", "/?", "/exit", "/quit", "/bye")
_USAGE = {
    "/image": "/image FILE",
    "/audio": "/audio FILE",
    "/save": "/save FILE",
    "/set": "/set NAME VALUE, or /set and one of think, nothink, verbose and quiet",
    **{name: f"{name} alone" for name in _ALONE},
}
_GREETING = """\
Ctrl-C stops an answer, and Enter alone continues it. Alt-Enter adds a line.
/help lists the commands. Ctrl-D or /exit leaves.
"""
_HELP = """\
/undo                       take back your last message and its answer
/retry                      answer your last message again
/system [TEXT]              show or change the system prompt ("" removes it)
/model [MODEL]              show the model, or go on with another
/set [NAME VALUE]           show or change temperature, top_p, seed, max_tokens...
/set NAME default           take such a change back
/set think, /set nothink    turn reasoning on or off
/stats                      show the last answer's tokens and speeds
/set verbose, /set quiet    show them after each answer, or not
/image FILE, /audio FILE    add a file to the next message
/save FILE                  save the chat, for --resume FILE
/clear                      start a new chat
/exit                       leave
//word                      send /word as text
"""
_LONGER_TURN = "For a longer turn, start again with a larger --ctx-size, or with --context-shift."


class Terminal:
    def __init__(self, session: ChatSession, media: dict[str, Any]) -> None:
        """`media` has the images and the audio for the first message."""
        self._session, self._media = session, media
        self._speeds = "There is no answer yet."
        self._failed = ""  # the last message, if an error kept it out of the chat

    def converse(self) -> None:
        keys = KeyBindings()
        keys.add("escape", "enter")(lambda event: event.current_buffer.newline(copy_margin=False))
        lines: PromptSession[str] = PromptSession([("bold", "> ")], key_bindings=keys)
        print_note(f"{self._session.model.name}\n{_GREETING}")
        display.show_end(self._session.chat.messages, self._session.markdown)
        while True:
            try:
                self._handle(lines.prompt())
            except KeyboardInterrupt:
                continue
            except EOFError:
                return
            except TokenmillError as error:
                print_error(error)
                print_note(self._context_advice() if isinstance(error, ContextLengthError) else "")

    def _context_advice(self) -> str:
        settings = self._session.chat.settings
        # If old turns make way by themselves, taking one back would lose it and gain nothing.
        drops_turns = settings.get("truncate") or settings.get("context_shift")
        room = "" if drops_turns else ", or make room with /undo or /clear"
        return f"Shorten the message{room}.\n{_LONGER_TURN}\n"

    def _handle(self, line: str) -> None:
        text, note = line.strip(), ""
        if command := _COMMAND.match(text):
            note = self._run_command(command[0], text[command.end() :].strip())
        elif re.match(r"//\w", text) and _COMMAND.match(text[1:]):
            self._send(text[1:])
        else:
            self._send(line if text else "")
        print_note(note)

    def _run_command(self, typed: str, argument: str) -> str:
        """Returns what to tell the user."""
        session = self._session
        match command := typed.lower(), bool(argument):
            case "/exit" | "/quit" | "/bye", False:
                raise EOFError
            case "/help" | "/?" | "/", False:
                return _HELP
            case "/undo", False:
                return f"Took back: {display.excerpt(session.undo()[0])}\n"
            case "/retry", False:
                return self._retry()
            case "/stats", False:
                return f"{self._speeds}\n"
            case "/system", False:
                return f"{session.chat.settings.get('system') or 'No system prompt is set.'}\n"
            case "/system", True:
                return self._set(f"system {argument}")
            case "/model", _:
                if argument:
                    session.switch_model(_unescaped(argument))
                return f"{session.model.name}, with a context of {session.model.ctx_size} tokens\n"
            case "/set", False:
                settings = session.chat.settings.items()
                lines = [
                    f"{name} {value!r:.200}\n" for name, value in settings if value is not None
                ]
                return "".join(lines) or "Nothing is set, so the model's defaults apply.\n"
            case "/set", True:
                return self._set(argument)
            case "/clear", False:
                session.clear()
                self._media = {}
                return "This is a new chat.\n"
            case "/save", True:
                session.files.save_as(session.chat, path := _path(argument))
                return f"Saved. Go on with --resume {shlex.quote(str(path))}\n"
            case "/image" | "/audio", True:
                if not os.path.isfile(path := _path(argument)):
                    raise RequestError(f"there is no file {argument}")
                kind = "images" if command == "/image" else "audio"
                self._media[kind] = [*self._media.get(kind, ()), path]
                return "It goes with your next message.\n"
            case _ if command in _USAGE:
                raise RequestError(f"type {_USAGE[command]}")
        raise RequestError(
            f"unknown command {typed}: /help lists them, and /{typed} sends it as text"
        )

    def _set(self, argument: str) -> str:
        if argument.lower() in ("verbose", "quiet"):
            self._session.verbose = argument.lower() == "verbose"
            return f"Set {argument.lower()}.\n"
        self._session.configure(changes := _changes(argument))
        ((name, value),) = changes.items()
        return f"{'Unset' if value is None else 'Set'} {name}.\n"

    def _send(self, text: str) -> None:
        # Clear them first, so that a bad file fails only this message.
        media, self._media, self._failed = self._media, {}, text
        try:
            self._report(self._session.send(text, media))
        except RequestError:
            if any(media.values()):
                print_note("The files of this message were taken off: add them again to retry.")
            raise
        self._failed = ""

    def _retry(self) -> str:
        if self._failed:
            self._send(self._failed)
            return ""
        chat = self._session.chat
        before = chat.messages
        self._report(self._session.regenerate())
        fixed = chat.settings.get("seed") is not None or chat.settings.get("temperature") == 0
        if fixed and chat.messages == before:
            return "[A seed, or a temperature of 0, gives the same answer. /set changes them.]\n"
        return ""

    def _report(self, answer: "Answer") -> None:
        self._speeds = display.speeds(answer, self._session.model.ctx_size)
        if answer.finish_reason == "length":
            print_note("[Out of tokens. Enter continues.]")


def _changes(argument: str) -> dict[str, Any]:
    """Parse `/set` into the setting that it changes. Ollama's word `parameter` may come first."""
    name, *rest = re.sub(r"(?i)^parameter\s+", "", argument).split(maxsplit=1)
    match name.lower(), rest:
        case "think" | "nothink" as switch, []:
            return {"enable_thinking": switch == "think"}
        case "system", [text]:
            if text.startswith('"""') and text.count('"""') == 1:
                raise RequestError('the """ is not closed: add lines with Alt-Enter, then close it')
            return {"system": _unquoted(text) or None}
        case "num_ctx" | "ctx_size" | "ctx-size", _:
            raise RequestError(
                "the context is set when a model loads: leave, and go on with "
                "`tokenmill run --continue --ctx-size N`"
            )
        case "stop", [text] if text.lower() != "default":
            return {"stop": [*map(_unquoted, _WORD.findall(text))]}
        case _, [text]:
            with naming(name):
                return read_parameter(name, None if text.lower() == "default" else _unquoted(text))
    raise RequestError(f"type {_USAGE['/set']}")


def _unquoted(text: str) -> str:
    quoted = re.fullmatch(r"""("{3}|["'])((?:(?!\1).)*)\1""", text, re.DOTALL)
    return quoted[2] if quoted else text


def _unescaped(name: str) -> str:
    """A file that is dropped on a terminal comes in quotes, or with backslashes before spaces."""
    return re.sub(r"\\([ ()])", r"\1", _unquoted(name))


def _path(name: str) -> Path:
    return Path(os.path.expanduser(_unescaped(name)))
