"""A request for a message, as the library's messages and options."""

import re
from typing import Annotated, Any, Literal

from pydantic import Field

from tokenmill.errors import RequestError
from tokenmill.server.blocks import unseal
from tokenmill.server.bodies import MAX_MESSAGES, MAX_TOOLS, Record, or_text
from tokenmill.server.options import Generation, merge
from tokenmill.server.turns import Part, Turns, function_tool, image, named_choice

# Claude Code opens with this line. It differs between requests, so the cache would never hit.
_BILLING_LINE = re.compile(r"\Ax-anthropic-billing-header:.*\n*")
_OR_TEXT = or_text(lambda text: {"type": "text", "text": text})
_BY_TYPE = Field(discriminator="type")


class _Text(Record):
    type: Literal["text"]
    text: str


class _PlainSource(Record):
    type: Literal["text"]
    data: str


class _Document(Record):
    type: Literal["document"]
    source: _PlainSource
    title: str | None = None
    context: str | None = None

    @property
    def text(self) -> str:
        return "\n".join(filter(None, [self.title, self.context, self.source.data]))


class _InlineImage(Record):
    type: Literal["base64"]
    data: str

    @property
    def url(self) -> str:
        # The bytes tell the format: senders often get `media_type` wrong.
        return f"data:image/*;base64,{self.data}"


class _LinkedImage(Record):
    type: Literal["url"]
    url: str


class _Image(Record):
    type: Literal["image"]
    source: Annotated[_InlineImage | _LinkedImage, _BY_TYPE]


class _ToolReference(Record):
    """What a client's search for tools has found. Every tool is in the prompt already."""

    type: Literal["tool_reference"]
    text: str = Field(alias="tool_name")


_Shown = _Text | _Document | _Image


class _ToolResult(Record):
    type: Literal["tool_result"]
    tool_use_id: str
    content: Annotated[list[Annotated[_Shown | _ToolReference, _BY_TYPE]], _OR_TEXT] | None = None
    is_error: bool | None = None


class _ToolUse(Record):
    type: Literal["tool_use"]
    id: str
    name: str
    input: dict[str, Any]


class _Thinking(Record):
    type: Literal["thinking", "redacted_thinking"]
    thinking: str = ""
    signature: str | None = None


_Block = Annotated[_Shown | _ToolResult | _ToolUse | _Thinking, _BY_TYPE]


class _Message(Record):
    role: Literal["user", "assistant", "system"]
    content: Annotated[list[_Block], _OR_TEXT]


class _Tool(Record):
    type: str | None = None
    name: str
    description: str | None = None
    input_schema: dict[str, Any] | None = None
    strict: bool | None = None


class _ToolChoice(Record):
    type: Literal["auto", "any", "tool", "none"]
    name: str | None = None
    disable_parallel_tool_use: bool | None = None

    def translated(self) -> str | dict[str, Any]:
        if self.type != "tool":
            return "required" if self.type == "any" else self.type
        if self.name is None:
            raise RequestError("tool_choice.name must say which tool to call")
        return named_choice(self.name)


class _ThinkingConfig(Record):
    type: Literal["enabled", "adaptive", "disabled"]
    budget_tokens: int | None = Field(None, ge=0)
    display: str | None = None


class _Format(Record):
    type: Literal["json_schema"]
    definition: dict[str, Any] = Field(alias="schema")


class _OutputConfig(Record):
    effort: str | None = None
    format: _Format | None = None


class MessagesBody(Generation):
    messages: list[_Message] = Field(min_length=1, max_length=MAX_MESSAGES)
    system: Annotated[list[_Text], _OR_TEXT] | None = None
    max_tokens: int | None = Field(None, ge=0)
    stop_sequences: list[str] | None = None
    tools: list[_Tool] | None = Field(None, max_length=MAX_TOOLS)
    tool_choice: _ToolChoice | None = None
    thinking: _ThinkingConfig | None = None
    output_config: _OutputConfig | None = None
    output_format: _Format | None = None  # `output_config.format`, as it was in beta

    def history(self) -> list[dict[str, Any]]:
        turns = Turns()
        for part in self.system or []:
            if text := _BILLING_LINE.sub("", part.text):
                turns.say("system", text)
        for message in self.messages:
            for block in message.content:
                _add(turns, message.role, block)
        messages = turns.messages()
        if not any(message.content for message in self.messages) or not messages:
            raise RequestError("messages are empty: at least one must have content")
        return messages

    def options(self) -> dict[str, Any]:
        options = self.shared_options(self.max_tokens) | self.prefill()
        merge(options, "stop_sequences", stop=self.stop_sequences)
        if self.tools:
            options["tools"] = [_function(index, tool) for index, tool in enumerate(self.tools)]
        if (choice := self.tool_choice) is not None:
            options["tool_choice"] = choice.translated()
            if (single := choice.disable_parallel_tool_use) is not None:
                merge(options, "tool_choice", parallel_tool_calls=not single)
        config = self.output_config or _OutputConfig()
        if config.format is not None:
            merge(options, "output_config.format", json_schema=config.format.definition)
        if self.output_format is not None:
            merge(options, "output_format", json_schema=self.output_format.definition)
        if (thinking := self.thinking) is not None:
            merge(options, "thinking", enable_thinking=thinking.type != "disabled")
            merge(options, "thinking", reasoning_budget=thinking.budget_tokens)
        # As with Anthropic, a model thinks only when asked: clients read `content[0].text`.
        kwargs = options.get("chat_template_kwargs")
        if not (isinstance(kwargs, dict) and "enable_thinking" in kwargs):
            options.setdefault("enable_thinking", False)
        if options.get("enable_thinking"):
            merge(options, "output_config.effort", reasoning_effort=config.effort)
        return options


def _add(turns: Turns, role: str, block: _Block) -> None:
    if isinstance(block, _Shown):
        turns.say(role, _part(block))
    elif role != ("user" if isinstance(block, _ToolResult) else "assistant"):
        raise RequestError(f"messages: a {block.type} block cannot be in a message of the {role}")
    elif isinstance(block, _Thinking):
        turns.think(block.thinking or unseal(block.signature))
    elif isinstance(block, _ToolUse):
        turns.call(block.id, block.name, block.input)
    else:
        parts = [*map(_part, block.content or [])]
        # No template has a place for the flag, and the model must not take failure for success.
        if block.is_error:
            first = parts.pop(0) if parts and isinstance(parts[0], str) else ""
            parts.insert(0, f"Error: {first}")
        turns.result(block.tool_use_id, parts)


def _part(block: _Shown | _ToolReference) -> Part:
    return image(block.source.url) if isinstance(block, _Image) else block.text


def _function(index: int, tool: _Tool) -> dict[str, Any]:
    if tool.type not in (None, "custom"):
        raise RequestError(
            f"tools.{index}: {tool.type!r:.60} is not supported: send tools with an input_schema"
        )
    return function_tool(tool.name, tool.description, tool.input_schema, tool.strict)
