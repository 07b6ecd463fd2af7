"""Ollama's replies: one JSON object, or a line of JSON for each piece."""

import time
from abc import abstractmethod
from collections.abc import Iterable, Mapping
from contextlib import suppress
from datetime import UTC, datetime
from typing import Any

from tokenmill.errors import ContextLengthError
from tokenmill.library import Answer, AsyncStream, Delta, Logprob, Model, Prompt, ToolCall
from tokenmill.server import errors
from tokenmill.server.apis.common import logprobs
from tokenmill.server.apis.common.messages import left_out_field
from tokenmill.server.apis.ollama.request import GenerateBody, OllamaChatBody
from tokenmill.server.handling.context import current_request
from tokenmill.server.handling.replies import (
    PLACEHOLDER,
    ApiReply,
    EventTemplate,
    event,
    read_arguments,
)


def envelope(error: Exception) -> dict[str, Any]:
    message = errors.explain(error)[1]
    if type(error) is ContextLengthError:  # Ollama leaves old turns out unasked.
        message += ". With truncate: true, /api/chat leaves out old turns, but no text is ever cut"
    return {"error": message}


def date(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, UTC).isoformat().replace("+00:00", "Z")


def durations() -> dict[str, int]:
    """The times of the current request so far, in nanoseconds."""
    context = current_request.get()
    total = time.perf_counter() - context.started
    return {
        "total_duration": round(total * 1e9),
        "load_duration": round(context.load_seconds * 1e9),
    }


class _OllamaReply(ApiReply[AsyncStream]):
    media_type = "application/x-ndjson"

    def __init__(
        self,
        body: OllamaChatBody | GenerateBody,
        model: Model,
        prompt: Prompt,
        options: dict[str, Any],
    ) -> None:
        super().__init__(model.astream(prompt, **options), body.stream is not False)
        self._name = body.model or model.name
        self._head = {"model": self._name, "created_at": date(time.time())}
        self._text_template = EventTemplate(self._unfinished(PLACEHOLDER))
        self._token_ids: list[int] = []
        self._calls: list[list[str]] = []

    @staticmethod
    @abstractmethod
    def content_fields(
        text: str = "", thinking: str = "", calls: Iterable[ToolCall] = ()
    ) -> dict[str, Any]:
        """The JSON fields for the model's text, reasoning and tool calls."""

    @classmethod
    def empty(cls, name: str, reason: str) -> dict[str, Any]:
        """A final object with no content."""
        head = {"model": name, "created_at": date(time.time())}
        return head | cls.content_fields() | {"done": True, "done_reason": reason}

    def whole(self, answer: Answer) -> dict[str, Any]:
        self._token_ids = list(answer.token_ids)
        content_fields = self.content_fields(answer.text, answer.reasoning, answer.tool_calls)
        return self._last(answer) | content_fields | _logprobs(answer.logprobs)

    def delta(self, delta: Delta) -> bytes:
        self._token_ids += delta.token_ids
        if delta.reasoning or delta.logprobs:
            lines = self._unfinished(delta.text, delta.reasoning, tokens=delta.logprobs)
        else:
            lines = self._text_template.fill(delta.text) if delta.text else b""
        # Arguments are an object here, so a call is sent only when it is whole.
        for piece in delta.tool_calls:
            if piece.id is not None:
                self._calls.append([piece.id, piece.name or ""])
            self._calls[piece.index].append(piece.arguments)
        if delta.usage is None:
            return lines
        if calls := [ToolCall(id, name, "".join(rest)) for id, name, *rest in self._calls]:
            lines += self._unfinished(calls=calls)
        return lines + line(self._last(delta))

    def ping(self) -> bytes:
        return self._text_template.fill("")

    def error(self, error: Exception) -> bytes:
        return line(envelope(error))

    def _unfinished(
        self,
        text: str = "",
        thinking: str = "",
        calls: Iterable[ToolCall] = (),
        tokens: list[Logprob] | None = None,
    ) -> bytes:
        content_fields = self.content_fields(text, thinking, calls)
        return line(self._head | content_fields | {"done": False} | _logprobs(tokens))

    def _last(self, end: Answer | Delta) -> dict[str, Any]:
        assert end.usage is not None and end.timings is not None
        reason = "length" if end.finish_reason == "length" else "stop"
        return {
            **self.empty(self._name, reason),
            **durations(),
            **left_out_field(self.source.left_out),
            "prompt_eval_count": end.usage.prompt_tokens,
            "prompt_eval_duration": round(end.timings.prompt * 1e9),
            "eval_count": end.usage.completion_tokens,
            "eval_duration": max(1, round(end.timings.generation * 1e9)),  # Clients divide by it.
        }


class OllamaChatReply(_OllamaReply):
    def __init__(self, body: OllamaChatBody, model: Model) -> None:
        super().__init__(body, model, *body.translate())

    @staticmethod
    def content_fields(
        text: str = "", thinking: str = "", calls: Iterable[ToolCall] = ()
    ) -> dict[str, Any]:
        message: dict[str, Any] = {"role": "assistant", "content": text}
        if thinking:
            message["thinking"] = thinking
        for index, call in enumerate(calls):
            # Skip a call that the token limit cut off, as `done_reason` shows.
            with suppress(ValueError):
                arguments = read_arguments(call.arguments)
                function = {"index": index, "name": call.name, "arguments": arguments}
                message.setdefault("tool_calls", []).append({"id": call.id, "function": function})
        return {"message": message}


class GenerateReply(_OllamaReply):
    def __init__(self, body: GenerateBody, model: Model) -> None:
        super().__init__(body, model, *body.translate(model))
        self._resumable = not (body.raw or body.suffix or body.images)

    @staticmethod
    def content_fields(
        text: str = "", thinking: str = "", calls: Iterable[ToolCall] = ()
    ) -> dict[str, Any]:
        return {"response": text, "thinking": thinking} if thinking else {"response": text}

    def _last(self, end: Answer | Delta) -> dict[str, Any]:
        if not self._resumable:
            return super()._last(end)
        closing = [] if end.end_token is None else [end.end_token]
        context = [*self.source.prompt_ids, *self._token_ids, *closing]
        return super()._last(end) | {"context": context}


def _logprobs(tokens: list[Logprob] | None) -> dict[str, Any]:
    return {"logprobs": logprobs.entries(tokens)} if tokens else {}


def line(content: Mapping[str, Any]) -> bytes:
    return event(content)[len("data: ") : -1]
