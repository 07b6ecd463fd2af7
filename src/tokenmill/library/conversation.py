"""A conversation of many turns. It keeps messages; the prefix cache remembers their tokens."""

import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Unpack

from tokenmill.engine import Delta
from tokenmill.errors import RequestError
from tokenmill.library.options import Options
from tokenmill.library.streams import Answer, Stream
from tokenmill.text import TextStream

if TYPE_CHECKING:
    from tokenmill.library.model import Model


@dataclass(frozen=True, slots=True)
class Token:
    """One token of an answer, as `on_token` gets it. It prints as its text."""

    step: int
    """How many tokens of this answer came before it."""
    id: int | None
    """None if the answer ends with nothing more to show, as on an end token."""
    text: str
    """The whole characters that it completes."""
    last: bool

    def __str__(self) -> str:
        return self.text


class Chat:
    """Made by `Model.chat`. It answers one message at a time."""

    def __init__(self, model: "Model", system: str | None, options: Options) -> None:
        self._model = model
        self._options = options
        self._messages = [] if system is None else [{"role": "system", "content": system}]
        self._answering = threading.Lock()
        self._stream: Stream | None = None
        self._stopped = False

    @property
    def messages(self) -> list[dict[str, str]]:
        """A copy of what has been said."""
        return [dict(message) for message in self._messages]

    def send(
        self,
        text: str,
        *,
        on_token: Callable[[Token], object] | None = None,
        **options: Unpack[Options],
    ) -> Answer:
        """Answer a message. If this raises, the chat is as it was before.

        `on_token` runs on the caller's thread. By returning False it ends the answer before
        the token that it was given, unless that is the last.
        """
        if not isinstance(text, str) or not text:
            raise RequestError("a message must be text, and not empty")
        if not self._answering.acquire(blocking=False):
            raise RequestError("this chat is still answering another message")
        try:
            self._stopped = False
            asked = [*self._messages, {"role": "user", "content": text}]
            with self._model.stream(asked, **(self._options | options)) as self._stream:
                if self._stopped:  # stop() came while there was no stream to close.
                    self._stream.close()
                answer = self._follow(self._stream, on_token) if on_token else self._stream.answer()
            self._messages = [*asked, {"role": "assistant", "content": answer.text}]
            return answer
        finally:
            self._stream = None
            self._answering.release()

    def stop(self) -> None:
        """End the answer in progress, from any thread. The chat keeps what was said of it."""
        self._stopped = True
        if stream := self._stream:
            stream.close()

    def _follow(self, stream: Stream, on_token: Callable[[Token], object]) -> Answer:
        kept: list[Token] = []
        listening = True
        for token, delta in _tokens(stream, TextStream(self._model._tokenizer, starts_text=True)):
            if listening and on_token(token) is False and not token.last:
                listening = False
                stream.close()  # Read on, since the last delta has the usage.
            if listening:
                kept.append(token)
            reason, usage = delta.finish_reason, delta.usage
        assert reason is not None and usage is not None
        ids = [token.id for token in kept if token.id is not None]
        return Answer("".join(map(str, kept)), ids, reason if listening else "cancelled", usage)


def _tokens(stream: Stream, decoder: TextStream) -> Iterator[tuple[Token, Delta]]:
    """Split deltas, which hold any number of tokens, into tokens with the same text in all."""
    step, unclaimed = 0, ""
    for delta in stream:
        unclaimed += delta.text
        ids: list[int] = delta.token_ids
        ends = delta.finish_reason is not None
        for token in ids[:-1] if ends else ids:
            text = unclaimed[: len(decoder.push(token)[1])]
            unclaimed = unclaimed[len(text) :]
            yield Token(step, token, text, last=False), delta
            step += 1
        if ends:
            yield Token(step, ids[-1] if ids else None, unclaimed, last=True), delta
