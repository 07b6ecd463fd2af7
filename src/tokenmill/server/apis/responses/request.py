"""A request for a response, as the library's messages and options."""

from collections.abc import Sequence
from functools import cached_property
from typing import Annotated, Any, Literal, Self

from pydantic import Field
from pydantic.json_schema import SkipJsonSchema

from tokenmill.chat.options import history_switches
from tokenmill.errors import RequestError
from tokenmill.server.apis.common.formats import ResponseFormat
from tokenmill.server.apis.common.messages import MessageBuilder
from tokenmill.server.apis.common.options import ProgressBody, merge
from tokenmill.server.apis.responses import items
from tokenmill.server.apis.responses.store import StoredResponse
from tokenmill.server.apis.responses.tools import ResponsesTool, ToolChoice, ToolTable
from tokenmill.server.handling.bodies import MAX_MESSAGES, Count, JsonObject, or_text


class _TextConfig(JsonObject):
    format: ResponseFormat | None = None


class _ReasoningConfig(JsonObject):
    effort: str | None = None
    context: Literal["auto", "current_turn", "all_turns"] | None = None
    mode: Literal["standard"] | None = None
    experimental: SkipJsonSchema[Any] = None


class _CacheOptions(JsonObject):
    prewarm: bool | None = None


class ResponsesBody(ProgressBody):
    input: Annotated[
        list[items.Item],
        Field(max_length=MAX_MESSAGES),
        or_text(lambda text: {"role": "user", "content": text}),
    ] = Field(default_factory=list)
    previous_response_id: str | None = None
    store: bool | None = None
    truncation: Literal["auto", "disabled"] | None = None
    instructions: str | None = None
    max_output_tokens: Count | None = None
    tools: list[ResponsesTool] | None = None
    tool_choice: ToolChoice | str | None = None
    text: _TextConfig | None = None
    reasoning: _ReasoningConfig | None = None
    include: list[str] | None = None
    top_logprobs: Count | None = None
    metadata: dict[str, str] | None = None
    prompt_cache_options: _CacheOptions | None = None
    prompt: SkipJsonSchema[Any] = None
    _earlier: Sequence[items.Item] = ()

    def after(self, responses: Sequence[StoredResponse]) -> Self:
        """A copy that goes on from the inputs and outputs of these responses."""
        if not responses:
            return self
        body, earlier = self.model_copy(), list[items.Item]()
        for response in responses:
            earlier += items.ITEM_LIST.validate_json(response.items)
            if len(earlier) + len(self.input) > MAX_MESSAGES:
                raise RequestError(
                    f"previous_response_id: a conversation may have at most {MAX_MESSAGES} items"
                )
        body._earlier = earlier
        return body

    @property
    def all_items(self) -> list[items.Item]:
        return [*self._earlier, *self.input]

    @property
    def prewarms(self) -> bool:
        """Whether the request only fills the prefix cache, and generates nothing."""
        return bool(self.prompt_cache_options and self.prompt_cache_options.prewarm)

    def history(self, builder: MessageBuilder | None = None) -> list[dict[str, Any]]:
        if self.prompt is not None:
            raise RequestError("prompt is not supported here: this server stores no prompts")
        if not (self._earlier or "input" in self.model_fields_set):
            raise RequestError("input is missing")
        builder = builder or MessageBuilder()
        if self.instructions:
            builder.add_content("system", self.instructions)
        for _, item in builder.numbered(self.all_items):
            items.add(builder, item)
        if self.reasoning and self.reasoning.context == "current_turn":
            builder.drop_reasoning(keep=1 if builder.assistant_has_begun else 0)
        if not (messages := builder.messages()):
            raise RequestError("input must hold at least one message")
        return messages

    @cached_property
    def tool_table(self) -> ToolTable:
        more = (item.tools for item in self.all_items if isinstance(item, items.MoreTools))
        return ToolTable(self.tools or [], [tool for tools in more for tool in tools])

    def options(self) -> dict[str, Any]:
        options = self.shared_options(self.max_output_tokens) | self.prefill_options()
        if self.text and self.text.format:
            merge(options, "text.format", json_schema=self.text.format.constraint("text.format"))
        if self.truncation:
            merge(options, "truncation", truncate=self.truncation == "auto")
        if self.prewarms:
            options["max_tokens"] = 0
        if self.reasoning is not None:
            if self.reasoning.experimental:
                raise RequestError("reasoning.experimental is not supported here: leave it out")
            merge(options, "reasoning.effort", reasoning_effort=self.reasoning.effort)
            variables = options.get("chat_template_kwargs", {})
            if self.reasoning.context == "all_turns" and isinstance(variables, dict):
                options["chat_template_kwargs"] = history_switches(keep=True) | variables
        options |= self.tool_table.options(self.tool_choice)
        if self.top_logprobs or self.includes("message.output_text.logprobs"):
            _refuse_mixed_text(options)
            options["logprobs"] = self.top_logprobs or 0
        return options

    def includes(self, name: str) -> bool:
        return name in (self.include or [])


def _refuse_mixed_text(options: dict[str, Any]) -> None:
    """Refuse logprobs unless the text is one run of tokens at the end of the answer.

    A response lists only the text's logprobs, and otherwise its tokens cannot be told apart.
    """
    if options.get("tools") and options.get("tool_choice") != "none":
        other = "tools"
    elif options.get("reasoning_format") in ("none", "deepseek-legacy"):
        other = f"the reasoning_format {options['reasoning_format']}"
    else:
        return
    raise RequestError(
        f"logprobs (top_logprobs, or in include) cannot be combined with {other} in a response: "
        "chat completions list every token"
    )
