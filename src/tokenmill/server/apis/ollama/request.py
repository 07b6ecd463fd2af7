"""Ollama's requests, as the library's prompts and options."""

import math
import re
from collections import deque
from collections.abc import Container
from typing import Annotated, Any

from pydantic import AfterValidator, Field, model_validator

from tokenmill.errors import RequestError
from tokenmill.library import Model, Prompt, infilling
from tokenmill.media import MARKER
from tokenmill.options import Options
from tokenmill.server.apis.common.options import merge, normalize_off_values, pick_options
from tokenmill.server.handling.bodies import (
    MAX_MESSAGES,
    MAX_TOOLS,
    Count,
    Integer,
    JsonObject,
    RequestBody,
    whole,
)

_SCHEMA_KEYS = ("type", "description", "properties", "required", "items", "enum")


class CaseFoldedObject(JsonObject):
    """Matches keys to fields in any letter case, as Go's JSON decoder does for Ollama."""

    @model_validator(mode="before")
    @classmethod
    def _fold_keys(cls, given: Any) -> Any:
        return _folded(given, cls.model_fields)


class NamedModel(CaseFoldedObject):
    model: str | None = None
    name: str | None = None
    """The older field. Ollama's own command sends it beside an empty `model`."""


def folded_tool(given: dict[str, Any]) -> dict[str, Any]:
    tool: dict[str, Any] = _folded(given, ("type", "function"))
    function = _folded(tool.get("function"), ("name", "description", "parameters"))
    if isinstance(function, dict) and "parameters" in function:
        function["parameters"] = _folded_schema(function["parameters"])
    return tool | {"function": function}


def _folded_schema(given: Any) -> Any:
    """Fold a schema's keywords. The names of its properties keep their case."""
    schema = _folded(given, _SCHEMA_KEYS)
    if isinstance(schema, dict) and isinstance(properties := schema.get("properties"), dict):
        schema["properties"] = {name: _folded_schema(each) for name, each in properties.items()}
    return schema


def _folded(given: Any, fields: Container[str]) -> Any:
    """Lower the case of the keys that are among `fields`. Of two spellings, the later wins."""
    if not isinstance(given, dict):
        return given
    return {key.lower() if key.lower() in fields else key: value for key, value in given.items()}


_UNITS = {"ns": 1e-9, "us": 1e-6, "µs": 1e-6, "ms": 1e-3, "s": 1, "m": 60, "h": 3600}
_TERM = rf"(\d+(?:\.\d*)?|\.\d+)({'|'.join(_UNITS)})"
_FOREVER = 10**9  # seconds, and still small enough for a date
# The `options` that have the library's names. Those about loading, such as num_ctx and num_gpu, are
# ignored, since the server's flags decide that.
SAME_NAMES = pick_options(
    Options,
    "seed", "stop", "temperature", "top_k", "top_p", "min_p", "typical_p", "repeat_last_n",
    "repeat_penalty", "presence_penalty", "frequency_penalty", "mirostat", "mirostat_tau",
    "mirostat_eta",
)  # fmt: skip


def _seconds(given: float | str) -> float:
    """Parse seconds, or a Go duration such as 1h30m. A negative one means for ever."""
    if isinstance(given, str):
        if not re.fullmatch(rf"[-+]?(?:\d+|(?:{_TERM})+)", given[:99]) or len(given) > 99:
            raise ValueError("it must be seconds, or a duration such as 5m or 1h30m")
        terms = [float(count) * _UNITS[unit] for count, unit in re.findall(_TERM, given)]
        given = (-1 if given[0] == "-" else 1) * sum(terms) if terms else float(given)
    return given if 0 <= given < _FOREVER else math.inf


class OllamaBody(RequestBody, CaseFoldedObject):
    keep_alive: Annotated[float | str, AfterValidator(_seconds)] | None = None
    options: dict[str, Any] | None = None
    cache_salt: str | None = None

    @property
    def given_options(self) -> dict[str, Any]:
        return {name.lower(): whole(v) for name, v in (self.options or {}).items() if v is not None}

    @property
    def salt(self) -> Any:
        """The `cache_salt`. Ollama's own clients can send it only among the `options`."""
        return self.cache_salt or self.given_options.get("cache_salt")

    @property
    def keep_alive_seconds(self) -> float | None:
        assert not isinstance(self.keep_alive, str)
        return self.keep_alive


class _OllamaGeneration(OllamaBody):
    stream: bool | None = None
    format: str | dict[str, Any] | None = None
    think: bool | str | None = None
    shift: bool | None = None
    logprobs: bool | None = None
    top_logprobs: Count | None = None

    def library_options(self) -> dict[str, Any]:
        given = self.given_options
        if given.get("tfs_z", 1) != 1:
            raise RequestError("options.tfs_z is not supported: leave it out, or set it to 1")
        options = {name: value for name, value in given.items() if name in SAME_NAMES}
        normalize_off_values(options)
        if type(limit := given.get("num_predict", 0)) is not int:
            raise RequestError(f"options.num_predict must be an integer, not {limit!r:.40}")
        if limit > 0:  # Ollama takes any other number for no limit.
            options["max_tokens"] = limit
        if self.shift is not None:
            options["context_shift"] = self.shift
        if "num_keep" in given:
            options["n_keep"] = given["num_keep"]
        if self.logprobs:
            options["logprobs"] = self.top_logprobs or 0
        return options | {"json_schema": self._schema(), "cache_salt": self.salt}

    def _thinking(self) -> dict[str, Any]:
        return {
            "reasoning_effort" if isinstance(self.think, str) else "enable_thinking": self.think
        }

    def _schema(self) -> dict[str, Any] | None:
        if isinstance(self.format, str) and self.format not in ("", "json"):
            raise RequestError('format must be "json" or a JSON schema')
        return {"type": "object"} if self.format == "json" else self.format or None  # type: ignore[return-value]


class _OllamaFunction(CaseFoldedObject):
    name: str
    arguments: dict[str, Any] | str | None = None


class _OllamaCall(CaseFoldedObject):
    id: str | None = None
    function: _OllamaFunction


class _OllamaMessage(CaseFoldedObject):
    role: str
    content: str | None = None
    thinking: str | None = None
    images: list[str] | None = None
    tool_calls: list[_OllamaCall] | None = None
    tool_name: str | None = None
    tool_call_id: str | None = None


class OllamaChatBody(_OllamaGeneration):
    messages: list[_OllamaMessage] | None = Field(None, max_length=MAX_MESSAGES)
    tools: list[dict[str, Any]] | None = Field(None, max_length=MAX_TOOLS)
    truncate: bool | None = None

    @property
    def is_empty(self) -> bool:
        return not self.messages

    def translate(self) -> tuple[Prompt, dict[str, Any]]:
        tools = [*map(folded_tool, self.tools or [])]
        options = self.library_options() | self._thinking() | {"tools": tools or None}
        # Ollama's Python client can send it only among the `options`.
        merge(options, "options.truncate", truncate=self.given_options.get("truncate"))
        merge(options, "options.truncate", truncate=self.truncate)
        return _history(self.messages or []), options | self.prefill_options()


def _history(given: list[_OllamaMessage]) -> list[dict[str, Any]]:
    """Translate the messages, and give ids to tool calls and their results.

    Many templates pair a call with its result by id, and Ollama's clients send none.
    """
    messages: list[dict[str, Any]] = []
    unanswered: dict[str | None, deque[dict[str, Any]]] = {}
    answered: set[str] = set()
    calls = 0
    for each in given:
        message = {"role": each.role.lower(), "content": _content(each.content, each.images)}
        message["reasoning_content"] = each.thinking or None
        if each.tool_calls:
            message["tool_calls"], unanswered = [], {}
            for call in each.tool_calls:
                calls += 1
                # Nine letters and digits, as Mistral's templates demand.
                made = {"id": call.id or f"call{calls:05}", "function": call.function.model_dump()}
                message["tool_calls"].append(made)
                for key in (None, call.function.name):
                    unanswered.setdefault(key, deque()).append(made)
        if message["role"] == "tool":
            message |= {"tool_call_id": each.tool_call_id, "name": each.tool_name or None}
            waiting = unanswered.get(each.tool_name or None, deque())
            while waiting and waiting[0]["id"] in answered:
                waiting.popleft()
            if waiting and not each.tool_call_id:
                message |= {
                    "tool_call_id": waiting[0]["id"],
                    "name": waiting[0]["function"]["name"],
                }
            answered.add(message["tool_call_id"])
        messages.append(message)
    return messages


def _content(text: str | None, images: list[str] | None) -> Any:
    if not images:
        return text or ""
    return [
        *({"type": "image", "image": image} for image in images),
        {"type": "text", "text": text or ""},
    ]


class GenerateBody(_OllamaGeneration):
    prompt: str | None = None
    suffix: str | None = None
    system: str | None = None
    template: str | None = None
    context: list[Integer] | None = None
    raw: bool | None = None
    images: list[str] | None = None

    @property
    def is_empty(self) -> bool:
        return not (self.prompt or self.suffix or self.images)

    def translate(self, model: Model) -> tuple[Prompt, dict[str, Any]]:
        options, text = self.library_options(), self.prompt or ""
        # Editors send the template {{ .Prompt }} where they mean `raw`.
        bare = re.fullmatch(r"\{\{-? ?\.Prompt ?-?\}\}", self.template or "")
        if self.template and not bare:
            raise RequestError("template is not supported: format the prompt, and set raw to true")
        if self.suffix:
            self._refuse("suffix", "raw", "system", "context", "images", "think")
            return infilling.prompt(model, text, self.suffix), options
        if self.context:  # The text is tokenized here, to be appended to `context`.
            model.check_prompt_size([self.system, text])
        if self.raw or bare or model.chat_template is None:
            self._refuse("a prompt that has no template", "system", "think")
            if self.raw:
                self._refuse("raw", "context")
            if self.context:
                self._refuse("context", "images")
                return self.context + model.tokenize(text, parse_special=True), options
            if self.images:
                text = text if MARKER in text else MARKER * len(self.images) + text
                options["media"] = self.images
            return text, options | {"parse_special": True}
        system = [{"role": "system", "content": self.system}] if self.system else []
        messages = [*system, {"role": "user", "content": _content(text, self.images)}]
        if not self.context:
            return messages, options | self._thinking()
        self._refuse("context", "images", "think")  # Both need the history as messages.
        return self.context + model.prompt_tokens(messages, **self._thinking()), options

    def _refuse(self, cause: str, *names: str) -> None:
        for name in names:
            if getattr(self, name):
                raise RequestError(f"{name} cannot be used with {cause}")
