"""A request for a message, as the library's messages and options."""

import json
import re
from typing import Annotated, Any, Literal

from pydantic import Field
from pydantic.json_schema import SkipJsonSchema

from tokenmill.errors import RequestError
from tokenmill.server.apis.anthropic.content import OR_TEXT, InputBlock, TextBlock, add_block
from tokenmill.server.apis.common.messages import MessageBuilder, function_tool, named_choice
from tokenmill.server.apis.common.options import GenerationBody, merge
from tokenmill.server.handling.bodies import MAX_MESSAGES, MAX_TOOLS, Count, JsonObject

# Claude Code opens with this line. It differs between requests, so the cache would never hit.
_BILLING_LINE = re.compile(r"\Ax-anthropic-billing-header:.*\n*")


class NoThreadsError(RequestError):
    """Threads are refused, since their later requests hold only the new messages."""


class _Effort(JsonObject):
    effort: str | None = None


class _AnthropicMessage(JsonObject):
    role: Literal["user", "assistant", "system"]
    content: Annotated[list[InputBlock], OR_TEXT] | None = None
    clear_at: Literal["never", "next_user_message"] | None = None
    output_config: _Effort | None = None


class _AnthropicTool(JsonObject):
    type: str | None = None
    name: str | None = None
    description: str | None = None
    input_schema: dict[str, Any] | None = None
    input_examples: list[dict[str, Any]] | None = None
    strict: bool | None = None


class _AnthropicToolChoice(JsonObject):
    type: Literal["auto", "any", "tool", "none"]
    name: str | None = None
    disable_parallel_tool_use: bool | None = None

    def translated(self) -> str | dict[str, Any]:
        if self.type != "tool":
            return "required" if self.type == "any" else self.type
        if self.name is None:
            raise RequestError("tool_choice.name must say which tool to call")
        return named_choice(self.name)


class _ThinkingConfig(JsonObject):
    type: Literal["enabled", "adaptive", "disabled", "between_tools"]
    budget_tokens: Count | None = None
    display: str | None = None


class _OutputFormat(JsonObject):
    type: Literal["json_schema"]
    definition: dict[str, Any] = Field(alias="schema")


class _OutputConfig(_Effort):
    format: _OutputFormat | None = None
    task_budget: SkipJsonSchema[Any] = None


class _KeptTurns(JsonObject):
    type: str
    value: Count | None = None
    """None with the type `all`."""


class _Edit(JsonObject):
    type: str
    keep: _KeptTurns | Literal["all"] | None = None

    def apply(self, builder: MessageBuilder) -> None:
        if not self.type.startswith("clear_thinking_"):
            raise RequestError(
                f"context_management: {self.type!r:.60} is not supported here: leave it out"
            )
        if self.keep is None:
            builder.drop_reasoning(keep=1)
        elif self.keep != "all" and self.keep.value is not None:
            builder.drop_reasoning(self.keep.value)


class _ContextManagement(JsonObject):
    edits: list[_Edit] | None = Field(None, max_length=16)


class MessagesBody(GenerationBody):
    messages: list[_AnthropicMessage] = Field(min_length=1, max_length=MAX_MESSAGES)
    system: Annotated[list[TextBlock], OR_TEXT] | None = None
    max_tokens: Count | None = None
    stop_sequences: list[str] | None = None
    tools: list[_AnthropicTool] | None = Field(None, max_length=MAX_TOOLS)
    tool_choice: _AnthropicToolChoice | None = None
    thinking: _ThinkingConfig | None = None
    output_config: _OutputConfig | None = None
    output_format: _OutputFormat | None = None  # `output_config.format`, as it was in beta
    context_management: _ContextManagement | None = None
    thread: SkipJsonSchema[Any] = None

    def history(self, builder: MessageBuilder | None = None) -> list[dict[str, Any]]:
        builder = builder or MessageBuilder()
        for part in self.system or []:
            if text := _BILLING_LINE.sub("", part.text):
                builder.add_content("system", text)
        asked = max((at for at, m in enumerate(self.messages) if m.role == "user"), default=0)
        for at, message in builder.numbered(self.messages):
            if message.content is None and message.output_config is None:
                raise RequestError(f"messages.{at}.content is missing")
            if message.clear_at != "next_user_message" or at >= asked:
                for block in message.content or []:
                    add_block(builder, message.role, block)
        for edit in (self.context_management and self.context_management.edits) or []:
            edit.apply(builder)
        messages = builder.messages()
        if not any(message.content for message in self.messages) or not messages:
            raise RequestError("messages are empty: at least one must have content")
        return messages

    def options(self) -> dict[str, Any]:
        if self.thread is not None:
            raise NoThreadsError("thread is not supported here: send the whole history each time")
        options = self.shared_options(self.max_tokens) | self.prefill_options()
        merge(options, "stop_sequences", stop=self.stop_sequences or None)
        if self.tools:
            options["tools"] = [_function(index, tool) for index, tool in enumerate(self.tools)]
        if (choice := self.tool_choice) is not None:
            options["tool_choice"] = choice.translated()
            if (single := choice.disable_parallel_tool_use) is not None:
                merge(options, "tool_choice", parallel_tool_calls=not single)
        config = self.output_config or _OutputConfig()
        if config.task_budget is not None:
            raise RequestError("output_config.task_budget is not supported here: leave it out")
        if config.format is not None:
            merge(options, "output_config.format", json_schema=config.format.definition)
        if self.output_format is not None:
            merge(options, "output_format", json_schema=self.output_format.definition)
        if (thinking := self.thinking) is not None:
            merge(options, "thinking", enable_thinking=thinking.type in ("enabled", "adaptive"))
            merge(options, "thinking", reasoning_budget=thinking.budget_tokens)
        # As in Anthropic's API, thinking is off unless it is asked for. Clients expect the text in
        # `content[0]`.
        kwargs = options.get("chat_template_kwargs")
        if not (isinstance(kwargs, dict) and "enable_thinking" in kwargs):
            options.setdefault("enable_thinking", False)
        if options.get("enable_thinking"):
            # A system message within the conversation may change the effort.
            configs = [config, *(message.output_config for message in self.messages)]
            efforts = [None, *(each.effort for each in configs if each and each.effort)]
            merge(options, "output_config.effort", reasoning_effort=efforts[-1])
        return options


def _function(index: int, tool: _AnthropicTool) -> dict[str, Any]:
    if tool.type not in (None, "custom"):
        raise RequestError(
            f"tools.{index}: {tool.type!r:.60} is not supported: send tools with an input_schema"
        )
    if tool.name is None:
        raise RequestError(f"tools.{index}.name is missing")
    examples = (json.dumps(each, ensure_ascii=False) for each in tool.input_examples or [])
    notes = filter(None, [tool.description, *(f"Example input: {each}" for each in examples)])
    return function_tool(tool.name, "\n".join(notes), tool.input_schema, tool.strict)
