"""Converts a chat to the JSON values of its saved file, and back."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tokenmill.chat.tools import definition_of
from tokenmill.errors import SavedFileError
from tokenmill.library import saved
from tokenmill.options import ChatSettings

# These maps are saved as pairs, since JSON would turn integer keys into text.
_BY_ID = ("logit_bias", "lora")
_LATEST = 1 << 37  # in seconds: about the year 6325, which `datetime` can still represent


def to_record(messages: list[dict[str, Any]], given: ChatSettings, started: float) -> Any:
    settings: dict[str, Any] = {name: value for name, value in given.items() if value is not None}
    if isinstance(schema := settings.get("json_schema"), type):
        settings["json_schema"] = schema.model_json_schema()  # type: ignore[attr-defined]
    if "tools" in settings:
        settings["tools"] = [*map(definition_of, settings["tools"])]
    for name in _BY_ID:
        if isinstance(settings.get(name), Mapping):
            settings[name] = list(settings[name].items())
    return {"messages": messages, "settings": settings, "started": started}


def from_record(record: Any, path: saved.FilePath) -> tuple[list[dict[str, Any]], Any, float]:
    """A chat's messages, settings and start time. The settings are checked when it opens."""
    match record:
        case None:
            raise SavedFileError(f"{Path(path).name} holds a prompt's cache, and no chat")
        case {"messages": list(messages), "settings": dict(settings), "started": float(started)}:
            pairs = {name: settings[name] for name in _BY_ID if name in settings}
            sound = all(map(_is_message, messages)) and all(map(_are_pairs, pairs.values()))
            if sound and 0 <= started < _LATEST:
                return messages, settings | {name: dict(v) for name, v in pairs.items()}, started
    raise saved.damaged(path)


def _is_message(message: object) -> bool:
    match message:
        case {"role": "assistant", "content": str(), **rest}:
            calls = rest.get("tool_calls", [])
            return (
                isinstance(rest.get("reasoning_content", ""), str)
                and isinstance(calls, list)
                and all(isinstance(call, dict) and "id" in call for call in calls)
            )
        case {"role": "system" | "tool", "content": str()}:
            return True
        case {"role": "user", "content": str() | list()}:
            return True
    return False


def _are_pairs(pairs: object) -> bool:
    return isinstance(pairs, list) and all(
        isinstance(pair, list) and len(pair) == 2 and isinstance(pair[0], int | str)
        for pair in pairs
    )
