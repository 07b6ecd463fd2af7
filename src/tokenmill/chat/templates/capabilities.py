"""Finds out what a chat template supports, by rendering small probe conversations."""

from dataclasses import replace
from functools import cache, cached_property
from typing import Any

from tokenmill.chat.dialects import GENERIC, Call, Dialect, find_dialect
from tokenmill.chat.options import thinking_switches
from tokenmill.chat.parser import ReplyParser
from tokenmill.chat.reasoning import Tags
from tokenmill.chat.templates.template import ChatTemplate, RenderError
from tokenmill.chat.tools import Tool
from tokenmill.media import Markup
from tokenmill.options.generation import REASONING_EFFORTS

_PROPERTIES = {"probe_key": {"type": "string", "description": "A key."}}
_SCHEMA = {"type": "object", "properties": _PROPERTIES, "required": ["probe_key"]}
_TOOL = Tool("probe_tool", "A tool.", _SCHEMA, False)
_CALL = Call("a1b2c3d4e", _TOOL.name, {"probe_key": "probe-argument"})


def _message(role: str, text: str) -> dict[str, Any]:
    return {"role": role, "content": f"probe-{text}"}


_QUESTION, _ANSWER = _message("user", "question"), _message("assistant", "answer")
_SYSTEM, _AGAIN = _message("system", "system"), _message("user", "again")
_RESULT = _message("tool", "result") | {"tool_call_id": _CALL.id, "name": _CALL.name}


def _calling(**fields: str) -> dict[str, Any]:
    function = {"name": _CALL.name, "arguments": _CALL.arguments}
    calls = [{"id": _CALL.id, "type": "function", "function": function}]
    return {"role": "assistant", "content": "", "tool_calls": calls, **fields}


class TemplateCapabilities:
    """Each property is probed on first use, so a chat without tools renders few probes."""

    def __init__(self, template: ChatTemplate, tags: Tags | None) -> None:
        self._template, self.tags = template, tags
        self.native_dialect = find_dialect(template.source or "")
        """The dialect that the template's source suggests, before any probe has confirmed it."""
        self.shows_media = cache(self._shows_media)

    @cached_property
    def dialect(self) -> Dialect:
        """The native dialect if tools can be shown and its calls parse, else `GENERIC`."""
        source = self._template.source or ""
        if not (self.shows_tools or any(s in source for s in self.native_dialect.trained_strings)):
            return GENERIC
        text = self._render_tool_loop(_calling()).partition(_QUESTION["content"])[2]
        if "probe-argument" not in text:
            return self.native_dialect
        calls = ReplyParser(self.native_dialect, [_TOOL]).push(text, last=True).calls
        parses = any("probe-argument" in call.arguments for call in calls)
        return self.native_dialect if parses else GENERIC

    @cached_property
    def shows_tools(self) -> bool:
        return _TOOL.name in self._render(_QUESTION, tools=[_TOOL.definition])

    @cached_property
    def shows_calls(self) -> bool:
        return self._shows_in_tool_loop("probe-argument")

    @cached_property
    def shows_results(self) -> bool:
        return self._shows_in_tool_loop(_RESULT["content"])

    @cached_property
    def shows_reasoning(self) -> bool:
        message = _calling(reasoning_content="probe-thought", thinking="probe-thought")
        return "probe-thought" in self._render_tool_loop(message)

    @cached_property
    def drops_content_of_calls(self) -> bool:
        """Whether the content of a message with calls is gone after the next user message."""
        if not self.shows_calls:
            return False  # The calls are written into the content.
        # Where the template has no place for such content, it joins the reasoning.
        field = "content" if self.dialect.allows_content_with_calls else "reasoning_content"
        calling = _calling(**{field: "probe-remark"})
        text = self._render(_QUESTION, calling, _RESULT, _ANSWER, _AGAIN, tools=[_TOOL.definition])
        return bool(text) and calling[field] not in text

    @cached_property
    def takes_null_type(self) -> bool:
        """Whether a schema may have the type null. Hermes 2 Pro and 3 recurse for ever on it."""
        schema = _SCHEMA | {"properties": {"probe_key": {"type": ["string", "null"]}}}
        return bool(self._render(_QUESTION, tools=[replace(_TOOL, parameters=schema).definition]))

    @cached_property
    def takes_system_first(self) -> bool:
        return self._in_order(_SYSTEM, _QUESTION, _ANSWER, _AGAIN)

    @cached_property
    def takes_system_later(self) -> bool:
        return self._in_order(_QUESTION, _ANSWER, _SYSTEM, _AGAIN)

    @cached_property
    def alternates(self) -> bool:
        """Whether it refuses two messages in a row from the user."""
        return not self._in_order(_QUESTION, _AGAIN)

    @cached_property
    def has_thinking_switch(self) -> bool:
        return len({self._render(_QUESTION, **thinking_switches(on)) for on in (True, False)}) > 1

    @cached_property
    def needs_thinking_switch(self) -> bool:
        """Whether the template reads `enable_thinking` and has no default for it.

        llama.cpp's editions of the templates of QwQ and DeepSeek-R1 do that.
        """
        if "enable_thinking" not in (self._template.source or ""):
            return False
        from jinja2 import StrictUndefined

        return not self._render(_QUESTION, enable_thinking=StrictUndefined())

    @cached_property
    def thinks(self) -> bool:
        """Whether the model was trained to reason. Qwen3-Coder has the tokens, and was not."""
        tags, source = self.tags, self._template.source or ""
        if not tags or (tags.open not in source and tags.close not in source):
            return False
        if self.has_thinking_switch or tags.open in self._render(_QUESTION):
            return True
        # Qwen3-Instruct-2507 was published with several editions of Qwen3's template that lack
        # the switch but still mention the tags. They are known by a variable of that template.
        return "last_query_index" not in source

    @cached_property
    def efforts(self) -> list[str]:
        """The levels of `reasoning_effort` that the template knows.

        gpt-oss's template prints any word, so a level beyond the usual three counts only if the
        source spells it out.
        """
        source = self._template.source or ""
        if self.native_dialect.effort_variable not in source:
            return []
        return [
            level
            for level in REASONING_EFFORTS[1:]
            if level in ("low", "medium", "high") or f"'{level}'" in source.replace('"', "'")
            if self._render(_QUESTION, reasoning_effort=level, **thinking_switches(True))
        ]

    def _shows_media(self, markup: Markup) -> bool:
        return markup.placeholder in self._render(_QUESTION | {"content": [{"type": markup.kind}]})

    def _in_order(self, *messages: dict[str, Any]) -> bool:
        text = self._render(*messages)
        places = [text.find(message["content"]) for message in messages]
        return min(places) >= 0 and places == sorted(places)

    def _shows_in_tool_loop(self, text: str) -> bool:
        return self.dialect is not GENERIC and text in self._render_tool_loop(_calling())

    def _render_tool_loop(self, call: dict[str, Any]) -> str:
        return self._render(_QUESTION, call, _RESULT, tools=[_TOOL.definition])

    def _render(self, *messages: dict[str, Any], **variables: object) -> str:
        """The rendered text, or an empty one if the template fails on these messages."""
        variables = self.native_dialect.template_variables(variables)
        try:
            return self._template.render_trusted({"messages": list(messages), **variables})
        except RenderError:
            return ""
