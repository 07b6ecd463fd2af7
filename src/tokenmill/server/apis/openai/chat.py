"""/v1/chat/completions: `ChatBody` reads the request, and `ChatReply` formats the answer."""

from typing import Any, Literal

from pydantic import Field

from tokenmill.errors import RequestError
from tokenmill.library import Answer, AsyncStream, Delta, Logprob, Model, ToolCall, ToolCallDelta
from tokenmill.server.apis.common import logprobs
from tokenmill.server.apis.common.custom_tools import custom_input
from tokenmill.server.apis.common.messages import left_out_field
from tokenmill.server.apis.common.options import merge
from tokenmill.server.apis.openai import history
from tokenmill.server.apis.openai.completion import (
    CompletionBody,
    CompletionReply,
    choice,
    limit_prompt_logprobs,
)
from tokenmill.server.handling.bodies import MAX_MESSAGES, Count, JsonObject
from tokenmill.server.handling.replies import PLACEHOLDER, EventTemplate


class _DeepSeekThinking(JsonObject):
    type: Literal["enabled", "adaptive", "disabled"]
    budget_tokens: Count | None = None


class _OpenRouterReasoning(JsonObject):
    enabled: bool | None = None
    effort: str | None = None
    max_tokens: Count | None = None


class ChatBody(CompletionBody):
    messages: list[dict[str, Any]] = Field(min_length=1, max_length=MAX_MESSAGES)
    logprobs: bool | None = None
    top_logprobs: Count | None = None
    continue_final_message: bool | None = None
    thinking: _DeepSeekThinking | None = None
    reasoning: _OpenRouterReasoning | None = None

    def history(self) -> list[dict[str, Any]]:
        """The messages in the library's format."""
        return [history.message(each, f"messages[{at}]") for at, each in enumerate(self.messages)]

    def custom_names(self) -> set[str]:
        """The names of the tools that take free text. Call `options` first, which checks them."""
        tools = (self.model_extra or {}).get("tools")
        custom = filter(history.is_custom, tools if isinstance(tools, list) else [])
        return {tool["custom"]["name"] for tool in custom}

    def options(self) -> dict[str, Any]:
        """The keyword arguments for `Model.astream`."""
        options = super().options()
        if self.logprobs:
            merge(options, "n_probs", logprobs=self.top_logprobs)
            options.setdefault("logprobs", 0)
        elif self.top_logprobs:
            raise RequestError("top_logprobs needs logprobs to be true")
        if thinking := self.thinking:
            merge(options, "thinking", enable_thinking=thinking.type != "disabled")
            merge(options, "thinking", reasoning_budget=thinking.budget_tokens)
        if reasoning := self.reasoning:
            merge(options, "reasoning.enabled", enable_thinking=reasoning.enabled)
            merge(options, "reasoning.effort", reasoning_effort=reasoning.effort)
            merge(options, "reasoning.max_tokens", reasoning_budget=reasoning.max_tokens)
        if isinstance(tools := options.get("tools"), list):
            options["tools"] = [history.tool(each, f"tools[{at}]") for at, each in enumerate(tools)]
        if isinstance(choice := options.get("tool_choice"), dict) and "allowed_tools" in choice:
            options |= _allowed_tools(choice["allowed_tools"], options.get("tools"))
        elif choice and history.is_custom(choice):
            options["tool_choice"] = {"type": "function", "function": choice.get("custom")}
        options |= {} if self.continue_final_message else self.prefill_options()
        if self.continue_final_message:
            if self.messages[-1].get("role") != "assistant":
                raise RequestError("continue_final_message needs a last message by the assistant")
            # vLLM makes its clients turn this off in order to continue.
            options.pop("add_generation_prompt", None)
        return options


def _allowed_tools(allowed: Any, tools: Any) -> dict[str, Any]:
    """The options for `tool_choice.allowed_tools`. The model is shown only those tools."""
    try:
        by_name = {tool["function"]["name"]: tool for tool in tools}
        named = (t["custom" if history.is_custom(t) else "function"] for t in allowed["tools"])
        kept = [by_name[each["name"]] for each in named]
        return {"tools": kept, "tool_choice": allowed["mode"]}
    except (KeyError, TypeError):
        raise RequestError(
            "tool_choice.allowed_tools must have a mode, and a list of functions that are in tools"
        ) from None


class ChatReply(CompletionReply[AsyncStream]):
    id_prefix = "chatcmpl-"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def __init__(self, body: ChatBody, model: Model) -> None:
        options = body.options()
        super().__init__(model.astream(body.history(), **options), body, model)
        limit_prompt_logprobs([self.source], options)
        self._choices = range(body.choice_count)
        self._reporter, self._as_probs = body.reporter(), body.option("post_sampling_probs")
        self._templates: dict[tuple[int, str | int], EventTemplate] = {}
        self._custom_names = body.custom_names()
        # By choice: the index and the arguments so far of a custom tool's call that is open.
        self._custom_calls: dict[int, tuple[int, list[str]]] = {}

    def whole(self, answer: Answer) -> dict[str, Any]:
        choices = [
            choice(
                each.index,
                self._logprobs(each.logprobs, answer.prompt_logprobs),
                each.finish_reason,
                message=self._message(each.reasoning, each.text, each.tool_calls),
            )
            for each in answer.choices
        ]
        completion = self._completion(choices, answer.usage, answer.timings)
        return completion | left_out_field(answer.left_out)

    def opening(self) -> bytes:
        # The OpenAI SDK's accumulator needs the choices' first chunks in order.
        role = {"role": "assistant", "content": None}
        self._text_templates = [self._template(index, "content") for index in self._choices]
        first = self._chunk(0, left_out_field(self.source.left_out), delta=role)
        return first + b"".join(self._chunk(index, delta=role) for index in self._choices[1:])

    def delta(self, delta: Delta) -> bytes:
        # Reasoning, text and tool calls each get their own chunk, as many clients read only one
        # kind from a chunk.
        index, events = delta.index, b""
        if delta.reasoning:
            events = self._template(index, "reasoning_content").fill(delta.reasoning)
        progress_fields = self._reporter.fields(delta) if self._reporter else None
        if progress_fields or delta.logprobs or delta.prompt_logprobs:
            listed = self._logprobs(delta.logprobs, delta.prompt_logprobs)
            content = {"content": delta.text} if delta.text else {}
            events += self._chunk(index, progress_fields or {}, delta=content, logprobs=listed)
        elif delta.text:
            events += self._text_templates[index].fill(delta.text)
        for call in delta.tool_calls:
            events += self._call_chunk(index, call)
        if delta.finish_reason is None:
            return events
        return events + self._end_custom_call(index) + self._ending(delta, delta={})

    def _call_chunk(self, index: int, call: ToolCallDelta) -> bytes:
        if call.id is None:
            if index not in self._custom_calls:
                return self._template(index, call.index).fill(call.arguments)
            self._custom_calls[index][1].append(call.arguments)
            return b""
        events = self._end_custom_call(index)
        if call.name in self._custom_names:
            self._custom_calls[index] = call.index, [call.arguments]
            call = ToolCallDelta(index=call.index, id=call.id, name=call.name, arguments="")
        opened = {"index": call.index, **self._call(call)}
        return events + self._chunk(index, delta={"tool_calls": [opened]})

    def _end_custom_call(self, index: int) -> bytes:
        """Send an open custom call's input in one piece, unwrapped from the model's JSON."""
        if index not in self._custom_calls:
            return b""
        number, pieces = self._custom_calls.pop(index)
        call = {"index": number, "custom": {"input": custom_input("".join(pieces))}}
        return self._chunk(index, delta={"tool_calls": [call]})

    def _template(self, index: int, part: str | int) -> EventTemplate:
        """The template for one field of a choice's message, or for the call of that number."""
        template = self._templates.get((index, part))
        if template is None:
            call = {"index": part, "function": {"arguments": PLACEHOLDER}}
            content = {part: PLACEHOLDER} if isinstance(part, str) else {"tool_calls": [call]}
            template = EventTemplate(self._chunk(index, delta=content))
            self._templates[index, part] = template
        return template

    def _logprobs(
        self, tokens: list[Logprob] | None, prompt: list[Logprob] | None
    ) -> dict[str, Any] | None:
        if tokens is None and prompt is None:
            return None
        content = None if tokens is None else logprobs.entries(tokens, as_probs=self._as_probs)
        listed = {"content": content}
        return listed if prompt is None else listed | {"prompt": logprobs.entries(prompt)}

    def _message(self, reasoning: str, text: str, calls: list[ToolCall]) -> dict[str, Any]:
        message: dict[str, Any] = {"role": "assistant", "content": text or (None if calls else "")}
        if reasoning:
            message["reasoning_content"] = reasoning
        if calls:
            message["tool_calls"] = [*map(self._call, calls)]
        return message

    def _call(self, call: ToolCall | ToolCallDelta) -> dict[str, Any]:
        if call.name in self._custom_names:
            custom = {"name": call.name, "input": custom_input(call.arguments)}
            return {"id": call.id, "type": "custom", "custom": custom}
        function = {"name": call.name, "arguments": call.arguments}
        return {"id": call.id, "type": "function", "function": function}
