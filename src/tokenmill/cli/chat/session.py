"""A chat with its model and its files. Whatever changes the chat is saved here."""

import signal
from argparse import Namespace
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import TYPE_CHECKING, Any

from tokenmill.cli import run_flags as flags
from tokenmill.cli.chat import display, last
from tokenmill.cli.chat.backend import ChatModel, Conversation, OpenModel
from tokenmill.cli.chat.files import ChatFiles, has_turns, resumed_file
from tokenmill.cli.loading import request_defaults
from tokenmill.cli.terminal import AnswerPrinter, print_note
from tokenmill.errors import RequestError

if TYPE_CHECKING:
    from tokenmill.library import Answer, Token

_CONSTRAINTS = ("json_schema", "grammar", "regex", "choices")
"""An answer can be held to only one of these."""


class ChatSession:
    def __init__(
        self, model: ChatModel, text: str | None, args: Namespace, open_model: OpenModel
    ) -> None:
        """`text` is the one prompt to answer, or None in the terminal chat."""
        self.model, self._open_model = model, open_model
        self._args = self._first_args = args
        self.markdown = args.markdown is not False and not args.raw
        self.verbose, self.interrupted = bool(args.verbose), False
        ongoing = not args.raw and (text is None or args.last_chat is not None)
        self._remembers = (ongoing and args.disk_cache) if args.remember is None else args.remember
        self._source = last.describe_model(args) if self._remembers else {}
        self._is_last_chat = args.last_chat is not None
        self.files = ChatFiles(None if args.raw else resumed_file(args), args.save)
        self.chat = _open_chat(model, text, args)
        settings = self.chat.settings
        if ongoing and settings.get("truncate") is None and not settings.get("context_shift"):
            self.chat.configure(truncate=True)
        self._left_out: tuple[int, ...] = ()

    def send(self, text: str, media: Mapping[str, Any]) -> "Answer":
        """Print the answer to a message. An empty message continues the last answer."""
        continued = [] if text or any(media.values()) else self.chat.messages[-1:]
        before = "".join(m["content"] for m in continued if m["role"] != "user")
        return self._answer(partial(self.chat.send, text, **media), before)

    def regenerate(self) -> "Answer":
        return self._answer(self.chat.regenerate, "")

    def undo(self) -> list[dict[str, Any]]:
        with self._saving():
            return self.chat.undo()

    def configure(self, changes: Mapping[str, Any]) -> None:
        with self._saving():
            self.chat.configure(**changes)

    def clear(self) -> None:
        """Start a new chat. The old one stays the last chat until the new one has a turn."""
        self.chat = self.model.chat(**self.chat.settings)
        self.files.start_new_chat()
        self._is_last_chat, self._left_out = False, ()

    def switch_model(self, name: str) -> None:
        """Go on with another model. If it does not load or cannot chat, the old one comes back."""
        args = self._first_args
        if last.full_name(name) != last.full_name(args.model):
            own: dict[str, Any] = dict.fromkeys(last.OWN_FLAGS) | {"lora": []}
            args = Namespace(**vars(args) | own | {"model": name})
        self.model.close()  # first, since two models may not fit in memory
        try:
            self._load(args)
        except BaseException:
            self._load(self._args)
            raise
        self._save()

    def close(self) -> None:
        self.model.close()

    def _load(self, args: Namespace) -> None:
        source, model = last.describe_model(args), self._open_model(args.model, args)
        try:
            self.chat = model.chat(messages=self.chat.messages, **self.chat.settings)
        except BaseException:
            model.close()
            raise
        self.model, self._args, self._source = model, args, source

    def _answer(self, ask: Callable[..., "Answer"], before: str) -> "Answer":
        """Ctrl-C or a closed pipe ends the answer early, and the chat keeps what was generated."""
        broken: list[BrokenPipeError] = []
        self.interrupted = False

        def on_token(token: "Token") -> bool:
            try:
                printer.show(token.reasoning, token.text)
            except BrokenPipeError as error:
                broken.append(error)
            return not broken

        def on_interrupt(*_: object) -> None:
            self.interrupted = True
            self.chat.stop()

        with self._saving(), AnswerPrinter(self.markdown, before) as printer:
            previous = signal.signal(signal.SIGINT, on_interrupt)
            try:
                answer = ask(on_token=on_token, on_progress=printer.prompt_progress())
            finally:
                signal.signal(signal.SIGINT, previous)
            if broken:
                raise broken[0]
            # A reverse prompt is shown, since it opens the user's turn.
            if answer.stopped_by and answer.stopped_by in self.chat.reverse_prompts:
                printer.show("", answer.stopped_by)
        if answer.left_out and answer.left_out != self._left_out:
            print_note(display.left_out(answer, self.model.ctx_size))
        self._left_out = answer.left_out
        if self.verbose:
            print_note(display.speeds(answer, self.model.ctx_size))
        return answer

    @contextmanager
    def _saving(self) -> Iterator[None]:
        """Save the chat if it has changed, even after an error."""
        before = self.chat.messages, self.chat.settings
        try:
            yield
        finally:
            if (self.chat.messages, self.chat.settings) != before:
                self._save()

    def _save(self) -> None:
        if self._remembers and (self._is_last_chat or has_turns(self.chat)):
            try:
                last.write(self._source, self.chat)
                self._is_last_chat = True
            except OSError as error:
                self._remembers = False
                print_note(f"This chat is not kept for --continue: {last.path()}: {error.strerror}")
        self.files.autosave(self.chat, cache=False)  # The KV cache is too large to save each time.


def _open_chat(model: ChatModel, text: str | None, args: Namespace) -> Conversation:
    settings = flags.given(args, [*flags.ANSWER, *flags.CHAT, "system", "escape", "parse_special"])
    settings |= request_defaults(args)  # so that they are saved with the chat
    if args.raw:  # The text becomes a raw chat's system prompt, which an empty message continues.
        return model.chat(**{"n_keep": 0, **settings, "format": "raw", "system": text})
    if earlier := args.last_chat:
        return model.chat(messages=earlier.messages, **earlier.settings | _overrides(settings))
    if resumed := resumed_file(args):
        chat = model.resume(resumed, **_overrides(settings))
        if not args.resume:
            print_note(f"Going on with the {len(chat.messages)} messages in {resumed}.")
        return chat
    if model.chat_template is None and not settings.keys() & flags.FORMAT:
        raise RequestError(
            f"{model.name} has no chat template: use --raw to continue a text, or --format to chat"
        )
    return model.chat(**settings)


def _overrides(given: dict[str, Any]) -> dict[str, Any]:
    """The changes to a saved chat: these flags, and None for the settings that would beat them."""
    displaced = ["truncate"] if given.get("context_shift") else []
    if given.keys() & _CONSTRAINTS:
        displaced += _CONSTRAINTS
    return dict.fromkeys(displaced) | given
