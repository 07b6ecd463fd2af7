"""Takes in a chat's earlier messages, and finds the places at which a conversation can be cut."""

import copy
from collections.abc import Sequence
from typing import Any

from tokenmill.chat.templates.media import stand_ins
from tokenmill.chat.templates.messages import normalize
from tokenmill.errors import RequestError
from tokenmill.library.base import ModelBase
from tokenmill.library.multimodal.processor import CacheScope
from tokenmill.options import Message
from tokenmill.options.declaration import is_integer

Messages = list[dict[str, Any]]


def adopt(given: Sequence[Message], model: ModelBase) -> Messages:
    """A checked copy of a caller's messages that can be saved, with all their files read."""
    if isinstance(given, list | tuple) and not given:
        return []
    given = model.media.inline_files(given, CacheScope(model.tenant, ""))
    messages = normalize(given, [])
    for index, (original, message) in enumerate(zip(given, messages, strict=True)):
        if stand_ins(message["content"]):
            if message["role"] != "user":
                raise RequestError(f"messages[{index}]: in a chat, only the user sends media")
            message["content"] = model.media.inline_media(original)["content"]
        if "tool_calls" in message:  # as they were given: `normalize` parses their arguments
            message["tool_calls"] = [{"id": None, **call} for call in original["tool_calls"]]
    return copy.deepcopy(messages)


def after_system(messages: Messages) -> Messages:
    """The messages without the system prompt."""
    return messages[1:] if messages and messages[0]["role"] == "system" else messages


def find_user_message(messages: Messages, index: int | None = None) -> int:
    """The position of the user's message at `index`, or by default of the last one."""
    positions = [at for at, message in enumerate(messages) if message["role"] == "user"]
    if not positions:
        raise RequestError("this chat has no message from the user yet")
    if index is None:
        return positions[-1]
    if is_integer(index) and (at := index + len(messages) * (index < 0)) in positions:
        return at
    raise RequestError(f"index must be that of a user's message in messages, not {index!r:.40}")


def without_last_answer(messages: Messages) -> Messages:
    asked = messages[:-1] if messages and messages[-1]["role"] == "assistant" else messages
    if not after_system(asked):
        raise RequestError("this chat has no message to answer again")
    return asked


def media_of(message: Message) -> Messages:
    content = message["content"]
    return [] if isinstance(content, str) else [p for p in content if p["type"] != "text"]
