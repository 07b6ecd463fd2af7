"""A conversation of many turns. It keeps the messages, and the engine caches their tokens."""

import copy
import json
import operator
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple, Self, Unpack

from tokenmill import forks
from tokenmill.engine import Prefix, Session, common_prefix_length
from tokenmill.errors import EngineError, RequestError
from tokenmill.library import saved
from tokenmill.library.base import ModelBase
from tokenmill.library.chats import history
from tokenmill.library.chats.callbacks import Token, TurnReader
from tokenmill.library.chats.history import Messages
from tokenmill.library.chats.planning import UNTIL_FULL, ChatPlanner
from tokenmill.library.chats.records import from_record, to_record
from tokenmill.library.chats.settings import split_settings, unescape
from tokenmill.library.generation.results import Answer
from tokenmill.library.generation.streams import Stream
from tokenmill.library.threads import on_own_thread, on_this_loop
from tokenmill.options import ChatSettings, Message, Options


class TurnOptions(Options, total=False):
    on_token: Callable[[Token], object] | None
    """Called with each token. Returning False ends the answer before it, unless it is the last."""
    on_progress: Callable[[int, int], object] | None
    """Gets how many of the prompt's tokens have been read, and their total."""
    images: Sequence[Any] | None
    audio: Sequence[Any] | None


class ChatState(NamedTuple):
    """A chat without its model and its cache, so that another process can take a turn of it."""

    messages: Messages
    settings: ChatSettings
    started: float
    prefix: Prefix
    reverse_prompts: Sequence[str]


class Chat:
    """Made by `Model.chat` and `Model.resume`. It answers one message at a time."""

    UNTIL_FULL = UNTIL_FULL

    def __init__(self, model: ModelBase, settings: ChatSettings) -> None:
        self._model, self._settings = model, settings
        self._style, self._options = split_settings(settings)
        self._started = time.time()
        self._planner = ChatPlanner(model, self._style, self._started)
        self.reverse_prompts = self._style.reverse_prompts
        system = self._style.system
        messages: Messages = [] if system is None else [{"role": "system", "content": system}]
        # The messages and the tokens of their cache. They are replaced together and never changed
        # in place, so any thread may read or save them.
        self._state = messages, Prefix((), session=Session())
        self._starting, self._answering = threading.Lock(), threading.Lock()
        self._reader: TurnReader | None = None
        self._thread: int | None = None
        self.closed = False
        forks.notify_in_child(self)
        # A missing template or a bad option is refused now, not after the first message is typed.
        asked = [*messages, {"role": "user", "content": "Hi"}]
        model.engine.check(self._planner.plan(asked, self._options, self._state[1]).request)

    @classmethod
    def from_messages(
        cls, model: ModelBase, given: Sequence[Message], settings: ChatSettings
    ) -> Self:
        messages = history.adopt(given, model)
        later = history.after_system(messages)
        if later is not messages and settings.get("system") is None:
            system = messages[0]["content"]
            # Its backslashes are text, whereas `escape` reads those of the setting.
            escaped = system.replace("\\", "\\\\") if settings.get("escape") else system
            settings = settings | {"system": escaped}
        chat = cls(model, settings)
        chat._state = [*chat.messages, *later], chat.prefix
        return chat

    @classmethod
    def resume(cls, model: ModelBase, path: saved.FilePath, changes: ChatSettings) -> Self:
        session = Session()
        found = saved.read(path, model, session)
        messages, settings, started = from_record(found.chat, path)
        chat = cls(model, settings | changes)
        chat._started, chat._planner = started, ChatPlanner(model, chat._style, started)
        later = messages if settings.get("system") is None else history.after_system(messages)
        chat._state = [*chat.messages, *later], found.prefix or Prefix((), session=session)
        return chat

    @classmethod
    def from_state(cls, model: ModelBase, state: ChatState, session: Session) -> Self:
        """The model must have the files and the options of the one that the state came from."""
        chat = cls(model, state.settings)
        chat._started, chat._planner = state.started, ChatPlanner(model, chat._style, state.started)
        chat._state = state.messages, replace(state.prefix, session=session)
        return chat

    def state(self) -> ChatState:
        messages, prefix = self._state[0], replace(self._state[1], session=None)
        return ChatState(messages, self._settings, self._started, prefix, self.reverse_prompts)

    @property
    def messages(self) -> Messages:
        """A copy of the conversation so far."""
        return copy.deepcopy(self._state[0])

    @property
    def settings(self) -> ChatSettings:
        """The keywords of `Model.chat` that this chat was given, as `configure` has left them."""
        return self._settings.copy()

    @property
    def prefix(self) -> Prefix:
        """Its `tokens` are all that the model has read and written, even those shifted out."""
        return self._state[1]

    def send(self, text: str, **options: Unpack[TurnOptions]) -> Answer:
        """Answer a message, or go on with the last answer if it is empty.

        If this raises, the chat is as it was before. Callbacks run on the caller's thread.
        """
        return self._turn(partial(self._with_message, text), options)()

    def send_results(self, results: Sequence[object], **options: Unpack[TurnOptions]) -> Answer:
        """Go on with a result for each call of the last answer, in order: text, or JSON values."""
        return self._turn(partial(self._with_results, results), options)()

    def run_tools(self, **options: Unpack[TurnOptions]) -> Answer:
        """Run the Python functions that the last answer called, and go on with their results."""
        return self._turn(partial(self._with_calls_run, options.get("tools"), None), options)()

    def regenerate(self, **options: Unpack[TurnOptions]) -> Answer:
        """Replace the last answer with a new one, or answer a last message that has none."""
        return self._turn(self._without_answer, options)()

    def edit(self, text: str, index: int | None = None, **options: Unpack[TurnOptions]) -> Answer:
        """Replace the user's message at `index` in `messages`, drop all after it, and answer it.

        By default it is the user's last message. Its media stay, unless others are given.
        """
        return self._turn(partial(self._with_edit, text, index), options)()

    def undo(self) -> Messages:
        """Remove the user's last message and all that followed it, and return those messages."""
        with self._between_turns():
            messages = self._state[0]
            cut = history.find_user_message(messages)
            self._state = messages[:cut], self._prefix_of(messages[:cut])
            return copy.deepcopy(messages[cut:])

    async def asend(self, text: str, **options: Unpack[TurnOptions]) -> Answer:
        """`send`, for asyncio. Cancelling the task is as `stop`.

        A callback that is a coroutine function runs on the loop, and any other on a thread.
        """
        return await self._await(partial(self._with_message, text), options)

    async def asend_results(
        self, results: Sequence[object], **options: Unpack[TurnOptions]
    ) -> Answer:
        return await self._await(partial(self._with_results, results), options)

    async def arun_tools(self, **options: Unpack[TurnOptions]) -> Answer:
        """A coroutine function runs on the loop, and any other on a thread."""
        ask = partial(self._with_calls_run, options.get("tools"), on_this_loop(operator.call))
        return await self._await(ask, options)

    async def aregenerate(self, **options: Unpack[TurnOptions]) -> Answer:
        return await self._await(self._without_answer, options)

    async def aedit(
        self, text: str, index: int | None = None, **options: Unpack[TurnOptions]
    ) -> Answer:
        return await self._await(partial(self._with_edit, text, index), options)

    def stop(self) -> None:
        """End the answer in progress, from any thread. The chat keeps the part that was written."""
        if reader := self._reader:
            reader.stop()

    def save(self, path: saved.FilePath, *, cache: bool = True) -> None:
        """Write the finished turns, the settings and the cache, for `Model.resume`."""
        messages, prefix = self._state
        record = to_record(messages, self._settings, self._started)
        saved.write(path, self._model, prefix, record, cache=cache)

    def afresh(self) -> "Chat":
        """A new chat with the same model and settings."""
        return Chat(self._model, self._settings)

    def configure(self, **changes: Unpack[ChatSettings]) -> None:
        """Change settings for the turns to come. If this raises, the chat is as it was."""
        changed = Chat(self._model, self._settings | changes)
        planner = ChatPlanner(self._model, changed._style, self._started)
        with self._between_turns():
            messages, prefix = self._state
            later = messages if self._style.system is None else history.after_system(messages)
            self._state = [*changed.messages, *later], prefix
            self._settings, self._options = changed._settings, changed._options
            self._style, self._planner = changed._style, planner
            self.reverse_prompts = changed.reverse_prompts

    def close(self) -> None:
        """Stop any answer, and refuse further messages. An unclosed chat is freed when dropped."""
        self.closed = True
        self.stop()

    def forked(self) -> None:
        self._starting, self._answering, self._reader = threading.Lock(), threading.Lock(), None

    @contextmanager
    def _between_turns(self) -> Iterator[None]:
        with self._starting:
            if self._reader:
                raise RequestError("this chat is still answering a message")
            yield

    def _prefix_of(self, kept: Messages) -> Prefix:
        """The tokens of the messages that an undo keeps, so that no others reach a saved file."""
        before, length = self._state[1], 0
        if before.tokens:
            asked = [*kept, {"role": "user", "content": "?"}]
            prompt = self._planner.plan(asked, self._options, before).request.prompt
            length = common_prefix_length(prompt, before.tokens)
        salts = {at: salt for at, salt in before.salts.items() if at < length}
        return Prefix(before.tokens[:length], salts, Session())

    def _user_message(self, text: str, media: Messages) -> dict[str, Any]:
        if not isinstance(text, str):
            raise RequestError(f"a message must be text, not {type(text).__name__}")
        text = unescape(text) if self._style.escape else text
        content = [*media, {"type": "text", "text": text}] if media else text
        return self._model.media.inline_media({"role": "user", "content": content})

    def _with_edit(self, text: str, index: int | None, media: Messages) -> Messages:
        messages = self._state[0]
        at = history.find_user_message(messages, index)
        message = self._user_message(text, media or history.media_of(messages[at]))
        if not message["content"]:
            raise RequestError("the message is empty: undo removes a message")
        return [*messages[:at], message]

    def _without_answer(self, media: Messages) -> Messages:
        if media:
            raise RequestError("images and audio go with a message: use edit to change them")
        return history.without_last_answer(self._state[0])

    def _with_message(self, text: str, media: Messages) -> Messages:
        messages, message = self._state[0], self._user_message(text, media)
        if message["content"]:
            return [*messages, message]
        last = messages[-1] if messages else {}
        if "tool_calls" in last:
            raise RequestError(
                "the last answer called a tool: go on with run_tools or send_results"
            )
        if last.get("role") != "assistant" and not (last and self._style.format == "raw"):
            raise RequestError("the message is empty, and there is no answer to continue")
        return messages

    def _open_calls(self, media: Messages) -> Messages:
        messages = self._state[0]
        if not (calls := messages[-1].get("tool_calls") if messages else None):
            raise RequestError("the last answer called no tool, or was cut off")
        if media:
            raise RequestError("images and audio go with a message, not with results")
        return list(calls)

    def _with_calls_run(
        self, tools: Any, awaiting: Callable[..., Any] | None, media: Messages
    ) -> Messages:
        from tokenmill.library.chats.calling import run_calls  # pydantic is slow to import.

        if tools is None:
            tools = {**self._model.defaults, **self._options}.get("tools", ())
        return self._with_results(run_calls(self._open_calls(media), tools, awaiting), media)

    def _with_results(self, results: Sequence[object], media: Messages) -> Messages:
        messages, calls = self._state[0], self._open_calls(media)
        if not isinstance(results, list | tuple) or len(results) != len(calls):
            raise RequestError(f"results must be a list of {len(calls)}, one for each call")
        return messages + [
            {"role": "tool", "tool_call_id": call["id"], "content": _as_text(result)}
            for call, result in zip(calls, results, strict=True)
        ]

    async def _await(self, ask: Callable[[Messages], Messages], options: TurnOptions) -> Answer:
        options["on_token"] = on_this_loop(options.get("on_token"))
        options["on_progress"] = on_this_loop(options.get("on_progress"))
        answer = self._turn(ask, options)
        reader = self._reader
        assert reader
        try:
            return await on_own_thread(answer)
        except BaseException:
            reader.stop()
            raise

    def _turn(self, ask: Callable[[Messages], Messages], given: Any) -> Callable[[], Answer]:
        """Claim the chat for a turn, so that `stop` applies to it from here on.

        The caller must call the returned function, which runs the turn and releases the chat.
        """
        reader = TurnReader(given.pop("on_token", None), given.pop("on_progress", None))
        media = [
            *_parts("image", "images", given.pop("images", None)),
            *_parts("audio", "audio", given.pop("audio", None)),
        ]
        with self._starting:
            # A stopped turn is waited for, unless its own callback calls, which would deadlock.
            busy = self._reader
            if busy and (not busy.stopped or self._thread == threading.get_ident()):
                raise RequestError("this chat is still answering another message")
            self._reader = reader

        def answer() -> Answer:
            try:
                with self._answering:
                    self._thread = threading.get_ident()
                    try:
                        if self.closed:  # checked before `ask`, which may run tools
                            raise EngineError("the chat is closed")
                        return self._answer(ask(media), self._options | given, reader)
                    finally:
                        self._thread = None
            finally:
                with self._starting:
                    if self._reader is reader:
                        self._reader = None

        return answer

    def _answer(self, asked: Messages, options: Options, reader: TurnReader) -> Answer:
        model = self._model
        if reader.on_progress:
            options = options | {"return_progress": True}
        plan = self._planner.plan(asked, options, self._state[1])
        answer = reader.read(Stream(model, plan), plan, model._tokenizer)

        message = answer.message
        if answer.finish_reason != "tool_calls":  # Calls that were cut off get no results.
            message.pop("tool_calls", None)
        if answer.stopped_by in self._planner.reverse_prompts:
            message["content"] += answer.stopped_by
        if self._planner.plain_format and answer.end_token is not None:
            message["end_token"] = model.token_bytes(answer.end_token).decode(errors="replace")
        if asked[-1]["role"] == "assistant":
            *asked, start = asked
            for key in start.keys() & {"content", "reasoning_content"}:
                message[key] = start[key] + message.get(key, "")
        prefix = model.engine.prefix(plan.request, answer.token_ids)
        self._state = [*asked, message], prefix
        return answer


def _parts(kind: str, name: str, items: object) -> Messages:
    if not isinstance(items, list | None):
        raise RequestError(f"{name} must be a list, not {type(items).__name__}")
    return [{"type": kind, kind: item} for item in items or ()]


def _as_text(result: object) -> str:
    try:
        return result if isinstance(result, str) else json.dumps(result, ensure_ascii=False)
    except (TypeError, ValueError) as error:
        raise RequestError(f"a result must be text or JSON values: {error}") from None
