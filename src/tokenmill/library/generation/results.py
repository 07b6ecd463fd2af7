"""What a request returns: deltas as it runs, or the answer that they add up to."""

import json
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, fields, replace
from itertools import accumulate, chain
from typing import Any, TypeVar

from tokenmill.chat import ReplyParser, ToolCall
from tokenmill.engine import Delta, FinishReason, Logprob, Timings, ToolCallDelta, Usage
from tokenmill.text import Tokenizer

_T = TypeVar("_T")


@dataclass(frozen=True, slots=True)
class Choice:
    index: int
    text: str
    reasoning: str
    tool_calls: list[ToolCall]
    token_ids: list[int]
    finish_reason: FinishReason
    stopped_by: str | None
    logprobs: list[Logprob] | None
    end_logprob: Logprob | None
    _schema: Any = field(repr=False, compare=False)
    end_token: int | None = field(default=None, kw_only=True)

    @property
    def parsed(self) -> Any:
        """The text as a pydantic instance or as JSON values, according to `json_schema`.

        None if there was no schema, or if the choice calls a tool or was cut off.
        """
        if self._schema is None or self.finish_reason != "stop" or self.stopped_by is not None:
            return None
        if isinstance(self._schema, type):
            return self._schema.model_validate_json(self.text)  # type: ignore[attr-defined]
        return json.loads(self.text)

    @property
    def message(self) -> dict[str, Any]:
        """The choice as a message in OpenAI's shape, to append to those of the next request."""
        message: dict[str, Any] = {"role": "assistant", "content": self.text}
        if self.reasoning:
            message["reasoning_content"] = self.reasoning
        if self.tool_calls:
            message["tool_calls"] = [
                {
                    "id": call.id,
                    "type": "function",
                    "function": {"name": call.name, "arguments": call.arguments},
                }
                for call in self.tool_calls
            ]
        return message


@dataclass(frozen=True, slots=True)
class Answer(Choice):
    """All of a request's choices. It also stands for the first of them."""

    usage: Usage
    prompt_logprobs: list[Logprob] | None
    choices: list[Choice] = field(repr=False)
    timings: Timings | None = field(default=None, kw_only=True, repr=False, compare=False)
    left_out: tuple[int, ...] = field(default=(), kw_only=True)
    """The indexes of the messages that `truncate` left out of the prompt."""


class DeltaParser:
    """Splits the raw text of one request's deltas into reasoning, content and tool calls.

    It runs on the reader's thread, so that it takes no time from the engine's step. With no
    `new_parser`, all the text is content.
    """

    def __init__(self, new_parser: Callable[[], ReplyParser] | None, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._parsers = None if new_parser is None else defaultdict[int, ReplyParser](new_parser)
        self._tokens = defaultdict[int, list[int]](list)

    def __call__(self, delta: Delta) -> Delta:
        """Change the delta in place, and return it."""
        if self._parsers is None or delta.progress:
            return delta
        parser = self._parsers[delta.index]
        self._tokens[delta.index] += delta.token_ids
        parsed = parser.push(delta.text, last=delta.finish_reason is not None)
        delta.reasoning, delta.text, delta.tool_calls = parsed
        if delta.finish_reason == "stop" and parser.called:
            delta.finish_reason = "tool_calls"
        if delta.usage:
            reasoning = sum(map(self._reasoning_tokens, self._parsers, self._parsers.values()))
            delta.usage = replace(delta.usage, reasoning_tokens=reasoning)
        return delta

    def _reasoning_tokens(self, index: int, parser: ReplyParser) -> int:
        """How many of a choice's first tokens spell the bytes that were parsed as reasoning."""
        if not (length := parser.reasoning_bytes):
            return 0
        ends = [*accumulate(len(self._tokenizer.spelling(token)) for token in self._tokens[index])]
        return min(bisect_left(ends, length) + 1, len(ends))


def merge(deltas: Sequence[Delta]) -> Delta:
    """Join consecutive deltas of one choice. Progress is kept only if there is nothing else."""
    deltas = [delta for delta in deltas if delta.progress is None] or deltas[-1:]
    first, last = deltas[0], deltas[-1]
    if first is last:
        return first
    pieces: dict[int, list[ToolCallDelta]] = {}
    for piece in chain.from_iterable(delta.tool_calls for delta in deltas):
        pieces.setdefault(piece.index, []).append(piece)
    return Delta(
        last.index,
        [token for delta in deltas for token in delta.token_ids],
        "".join(delta.text for delta in deltas),
        last.finish_reason,
        last.usage,
        _joined(delta.logprobs for delta in deltas),
        first.prompt_logprobs,
        last.stopped_by,
        last.end_logprob,
        "".join(delta.reasoning for delta in deltas),
        [
            ToolCallDelta(index, "".join(piece.arguments for piece in own), own[0].id, own[0].name)
            for index, own in pieces.items()
        ],
        last.end_token,
        last.timings,
    )


def make_answer(deltas: Sequence[Delta], schema: Any, left_out: tuple[int, ...]) -> Answer:
    """Build an answer from one merged delta for each choice. The last of them has the usage."""
    last, deltas = deltas[-1], sorted(deltas, key=lambda delta: delta.index)
    assert last.usage is not None
    choices = [_choice_fields(delta, schema) for delta in deltas]
    return Answer(
        **choices[0],
        choices=[Choice(**choice) for choice in choices],
        usage=last.usage,
        prompt_logprobs=deltas[0].prompt_logprobs,
        timings=last.timings,
        left_out=left_out,
    )


def _choice_fields(delta: Delta, schema: Any) -> dict[str, Any]:
    """A choice copies its delta's fields of the same names, and has whole tool calls."""
    calls = [ToolCall(c.id or "", c.name or "", c.arguments) for c in delta.tool_calls]
    same = {f.name: getattr(delta, f.name, None) for f in fields(Choice)}
    return same | {"tool_calls": calls, "_schema": schema}


def _joined(lists: Iterable[list[_T] | None]) -> list[_T] | None:
    given = [items for items in lists if items is not None]
    return list(chain.from_iterable(given)) if given else None
