"""The chat of `tokenmill run`: one answer, or a conversation in the terminal.

It uses a model only through the protocols of `backend.py`.
"""

from argparse import Namespace

from tokenmill.cli.chat.session import ChatSession
from tokenmill.cli.terminal import print_note


def talk(session: ChatSession, text: str | None, args: Namespace) -> None:
    """Answer `text`, or with None open the terminal chat."""
    media = {"images": args.image, "audio": args.audio}
    if text is None:
        from tokenmill.cli.chat.interactive import Terminal  # A pipe never imports prompt_toolkit.

        Terminal(session, media).converse()
    else:
        answer = session.send("" if args.raw else text, media)
        if session.interrupted:
            raise KeyboardInterrupt
        context = session.model.ctx_size
        if answer.finish_reason == "length" and answer.usage.total_tokens == context:
            print_note(
                f"The answer was cut off: the context of {context} tokens is full. "
                "Raise --ctx-size, or use --context-shift."
            )
    session.files.autosave(session.chat, cache=True)
