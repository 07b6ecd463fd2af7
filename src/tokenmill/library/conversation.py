"""A conversation of many turns. It keeps messages; the prefix cache remembers their tokens."""

import copy
import json
import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Unpack

from tokenmill import engine
from tokenmill.errors import RequestError
from tokenmill.library.options import Options
from tokenmill.library.planning import Plan
from tokenmill.library.results import Answer, Delta, make_answer, merge
from tokenmill.library.streams import Stream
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
    """The whole characters that it adds to the answer's text."""
    last: bool
    reasoning: str = ""
    """And those that it adds to the reasoning."""

    def __str__(self) -> str:
        return self.text


class Chat:
    """Made by `Model.chat`. It answers one message at a time."""

    def __init__(self, model: "Model", system: str | None, options: Options) -> None:
        self._model = model
        self._options = options
        self._messages: list[dict[str, Any]] = (
            [] if system is None else [{"role": "system", "content": system}]
        )
        self._answering = threading.Lock()
        self._stream: Stream | None = None
        self._stopped = False

    @property
    def messages(self) -> list[dict[str, Any]]:
        """A copy of what has been said."""
        return copy.deepcopy(self._messages)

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
        return self._answer([{"role": "user", "content": text}], on_token, options)

    def send_results(
        self,
        results: Sequence[object],
        *,
        on_token: Callable[[Token], object] | None = None,
        **options: Unpack[Options],
    ) -> Answer:
        """Go on with a result for each call of the last answer, in order: text, or JSON values."""
        calls = self._messages[-1].get("tool_calls") if self._messages else None
        if not calls:
            raise RequestError("the last answer called no tool")
        if not isinstance(results, list | tuple) or len(results) != len(calls):
            raise RequestError(f"results must be a list of {len(calls)}, one for each call")
        messages = [
            {"role": "tool", "tool_call_id": call["id"], "content": _as_text(result)}
            for call, result in zip(calls, results, strict=True)
        ]
        return self._answer(messages, on_token, options)

    def stop(self) -> None:
        """End the answer in progress, from any thread. The chat keeps what was said of it."""
        self._stopped = True
        if stream := self._stream:
            stream.close()

    def _plan(self, messages: list[dict[str, Any]], options: Options) -> Plan:
        plan = self._model._plan(messages, False, self._options | options)
        if plan.request.n > 1:
            raise RequestError("n must be 1 in a chat, which can go on from only one answer")
        return plan

    def _answer(
        self,
        news: list[dict[str, Any]],
        on_token: Callable[[Token], object] | None,
        options: Options,
    ) -> Answer:
        if not self._answering.acquire(blocking=False):
            raise RequestError("this chat is still answering another message")
        try:
            self._stopped = False
            asked = [*self._messages, *news]
            plan = self._plan(asked, options)
            with Stream(self._model, plan) as self._stream:
                stream = self._stream
                if self._stopped:  # stop() came while there was no stream to close.
                    stream.close()
                answer = self._follow(stream, plan, on_token) if on_token else stream.answer()
            message = answer.message
            if answer.finish_reason != "tool_calls":  # Calls that were cut off get no results.
                message.pop("tool_calls", None)
            self._messages = [*asked, message]
            return answer
        finally:
            self._stream = None
            self._answering.release()

    def _follow(self, stream: Stream, plan: Plan, on_token: Callable[[Token], object]) -> Answer:
        preserved = plan.request.preserved_tokens
        decoder = TextStream(self._model._tokenizer, starts_text=True, preserved=preserved)
        pieces = _by_token(stream._unparsed(), decoder)
        kept: list[Delta] = []
        for step, delta in enumerate(map(stream._translate, pieces)):
            last = delta.finish_reason is not None
            id = delta.token_ids[0] if delta.token_ids else None
            if on_token(Token(step, id, delta.text, last, delta.reasoning)) is False and not last:
                stream.close()
                *_, end = pieces  # It has the usage.
                assert end.usage is not None
                kept.append(Delta(0, [], "", "cancelled", stream._translate.usage(end.usage)))
                break
            kept.append(delta)
        return make_answer([merge(kept)], plan.schema)


def _by_token(deltas: Iterator[engine.Delta], decoder: TextStream) -> Iterator[engine.Delta]:
    """Split deltas, which hold any number of tokens, into single ones with the same in all."""
    unclaimed, prompt = "", None
    for delta in deltas:
        unclaimed += delta.text
        prompt = delta.prompt_logprobs or prompt
        ids, logprobs = delta.token_ids, delta.logprobs
        count = max(len(ids) - (delta.finish_reason is not None), 0)
        for at, token in enumerate(ids[:count]):
            text = unclaimed[: len(decoder.push(token)[1])]
            unclaimed = unclaimed[len(text) :]
            own = logprobs and logprobs[at : at + 1]
            yield engine.Delta(0, [token], text, logprobs=own, prompt_logprobs=prompt)
        if delta.finish_reason is not None:
            rest: dict[str, Any] = {"logprobs": logprobs and logprobs[count:], "text": unclaimed}
            yield replace(delta, token_ids=ids[count:], prompt_logprobs=prompt, **rest)


def _as_text(result: object) -> str:
    try:
        return result if isinstance(result, str) else json.dumps(result, ensure_ascii=False)
    except (TypeError, ValueError) as error:
        raise RequestError(f"a result must be text or JSON values: {error}") from None
