"""Builds the library's chat messages from a dialect's list of content blocks or items."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby
from typing import Any, Protocol, TypeVar

from tokenmill.errors import RequestError
from tokenmill.library import Model
from tokenmill.server.handling.bodies import MAX_MESSAGES

_Item = TypeVar("_Item")

ContentPart = str | dict[str, Any]
"""A text, or an image, a sound or a file as the library takes it."""


class ChatRequest(Protocol):
    """A body of any dialect that holds a conversation."""

    def history(self) -> list[dict[str, Any]]: ...
    def options(self) -> dict[str, Any]: ...


def prompt_ids(body: ChatRequest, model: Model) -> list[int]:
    return model.prompt_tokens(body.history(), **body.options())


def count_tokens(body: ChatRequest, model: Model) -> dict[str, Any]:
    """The reply of OpenAI's input_tokens routes."""
    return {"object": "response.input_tokens", "input_tokens": len(prompt_ids(body, model))}


class MessageBuilder:
    """Merges consecutive parts of one role into one message, as many templates need alternation."""

    def __init__(self) -> None:
        self._messages: list[dict[str, Any]] = []
        self._starts: list[int] = []  # By message: the index of the first item that went into it.
        self._item = -1

    def numbered(self, items: Iterable[_Item]) -> Iterator[tuple[int, _Item]]:
        """Enumerate the request's own list while it is added, which `items_of` then refers to."""
        for self._item, item in enumerate(items):
            yield self._item, item

    def items_of(self, messages: Iterable[int]) -> list[int]:
        """The indexes in the request's own list of the items that became these messages."""
        starts = [*self._starts, self._item + 1]
        spans = (range(starts[at], max(starts[at + 1], starts[at] + 1)) for at in messages)
        return sorted({item for span in spans for item in span})

    def messages(self) -> list[dict[str, Any]]:
        if len(self._messages) > MAX_MESSAGES:
            raise RequestError(
                f"messages: a request may have at most {MAX_MESSAGES}, counting each tool result"
            )
        return [*map(_joined, self._messages)]

    def add_content(self, role: str, part: ContentPart) -> None:
        self._message(role)["content"].append(part)

    def add_reasoning(self, text: str) -> None:
        if text:
            self._message("assistant").setdefault("reasoning_content", []).append(text)

    @property
    def assistant_has_begun(self) -> bool:
        """Whether a message of the assistant or of a tool follows the user's last one."""
        roles = (each["role"] for each in reversed(self._messages) if each["role"] != "system")
        return next(roles, "user") != "user"

    def drop_reasoning(self, keep: int) -> None:
        """Remove the reasoning from all but the assistant's last `keep` turns."""
        keep += not self.assistant_has_begun
        for message in reversed(self._messages):
            if keep <= 0:
                message.pop("reasoning_content", None)
            keep -= message["role"] == "user"

    def add_tool_call(self, id: str | None, name: str, arguments: str | dict[str, Any]) -> None:
        call = {"id": id, "type": "function", "function": {"name": name, "arguments": arguments}}
        self._message("assistant").setdefault("tool_calls", []).append(call)

    def add_tool_result(self, call_id: str | None, parts: Iterable[ContentPart]) -> None:
        self._append({"role": "tool", "tool_call_id": call_id, "content": [*parts]})

    def _message(self, role: str) -> dict[str, Any]:
        if not self._messages or self._messages[-1]["role"] != role:
            self._append({"role": role, "content": []})
        return self._messages[-1]

    def _append(self, message: dict[str, Any]) -> None:
        self._messages.append(message)
        self._starts.append(self._item)


def left_out_field(indexes: Sequence[int]) -> dict[str, list[int]]:
    """How every dialect's reply tells which of the request's messages `truncate` has left out."""
    return {"left_out": [*indexes]} if indexes else {}


def _joined(message: dict[str, Any]) -> dict[str, Any]:
    joined = message | {"content": _content(message)}
    if "reasoning_content" in message:
        joined["reasoning_content"] = "".join(message["reasoning_content"])
    return joined


def _content(message: dict[str, Any]) -> str | list[dict[str, Any]]:
    role = message["role"]
    # The assistant's blocks are joined with no gap. That restores the text as it was generated,
    # which the prefix cache may hold.
    gap = {"assistant": "", "tool": "\n"}.get(role, "\n\n")
    parts = [part for part in message["content"] if part or role == "tool"]
    if all(isinstance(part, str) for part in parts):
        return gap.join(parts)
    content: list[dict[str, Any]] = []
    for is_text, run in groupby(parts, lambda part: isinstance(part, str)):
        alike = [*run]
        content += [{"type": "text", "text": gap.join(alike)}] if is_text else alike
    return content


def image(url: str, detail: str | None = None) -> dict[str, Any]:
    return {"type": "image_url", "image_url": {"url": url, "detail": detail}}


def file(source: str, name: str | None = None) -> dict[str, Any]:
    """`source` is base64, a data URL or a web URL."""
    return {"type": "file", "file": {"file_data": source, "filename": name}}


def function_tool(
    name: str, description: str | None, parameters: dict[str, Any] | None, strict: bool | None
) -> dict[str, Any]:
    function = {
        "name": name,
        "description": description,
        "parameters": parameters,
        "strict": strict,
    }
    return {"type": "function", "function": function}


def named_choice(name: str) -> dict[str, Any]:
    return {"type": "function", "function": {"name": name}}
