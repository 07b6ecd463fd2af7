"""The chat in the terminal."""

import signal

from prompt_toolkit import PromptSession
from prompt_toolkit.key_binding import KeyBindings

from tokenmill.cli.terminal import AnswerPrinter, print_error, print_note
from tokenmill.errors import RequestError
from tokenmill.library import Chat, Model, Options

_HELP = "Ctrl-C stops an answer, Alt-Enter adds a line, /clear starts over, Ctrl-D or /exit leaves."


def converse(model: Model, system: str | None, options: Options) -> None:
    chat = model.chat(system=system, **options)
    keys = KeyBindings()
    keys.add("escape", "enter")(lambda event: event.current_buffer.newline(copy_margin=False))
    # The history stays in memory: what people tell a local model is not written to disk.
    session: PromptSession[str] = PromptSession([("bold", "> ")], key_bindings=keys)
    print_note(f"{model.name}\n{_HELP}\n")
    while True:
        try:
            text = session.prompt()
        except KeyboardInterrupt:
            continue
        except EOFError:
            return
        match text.strip():
            case "":
                pass
            case "/exit":
                return
            case "/clear":
                chat = model.chat(system=system, **options)
            case _:
                _turn(chat, text)


def _turn(chat: Chat, text: str) -> None:
    previous = signal.signal(signal.SIGINT, lambda *_: chat.stop())
    printer = AnswerPrinter()
    try:
        answer = chat.send(text, on_token=lambda token: printer.show(token.reasoning, token.text))
    except RequestError as error:
        print_error(error)
        print_note("The message was not sent. /clear starts over.\n")
    else:
        printer.show("", "\n")
        print_note("[out of tokens]\n" if answer.finish_reason == "length" else "")
    finally:
        signal.signal(signal.SIGINT, previous)
