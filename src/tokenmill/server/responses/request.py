"""A request for a response, as the library's messages and options."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field
from pydantic.json_schema import SkipJsonSchema

from tokenmill.errors import RequestError
from tokenmill.server.blocks import unseal
from tokenmill.server.bodies import MAX_MESSAGES, Record, or_text
from tokenmill.server.formats import Format
from tokenmill.server.options import Generation, merge
from tokenmill.server.responses.tools import Tool, Toolbox, ToolChoice, custom_arguments, flat_name
from tokenmill.server.turns import Part, Turns, image

_BY_TYPE = Field(discriminator="type")


class _Text(Record):
    type: Literal["input_text", "output_text", "text", "reasoning_text", "summary_text"]
    text: str


class _Refusal(Record):
    type: Literal["refusal"]
    text: str = Field(alias="refusal")


class _Image(Record):
    type: Literal["input_image"]
    image_url: str
    detail: str | None = None


class _Audio(Record):
    type: Literal["input_audio"]
    input_audio: dict[str, Any]


_Part = _Text | _Refusal | _Image | _Audio
_OR_TEXT = or_text(lambda text: {"type": "input_text", "text": text})
_Texts = Annotated[list[Annotated[_Text | _Refusal, _BY_TYPE]], _OR_TEXT]
_Parts = Annotated[list[Annotated[_Part, _BY_TYPE]], _OR_TEXT]


class _Message(Record):
    type: Literal["message"] = "message"
    role: Literal["system", "developer", "user", "assistant"]
    content: _Parts


class _Reasoning(Record):
    type: Literal["reasoning"]
    content: _Texts | None = None
    summary: _Texts | None = None
    encrypted_content: str | None = None


class _Call(Record):
    call_id: str
    name: str
    namespace: str | None = None


class _FunctionCall(_Call):
    type: Literal["function_call"]
    arguments: str


class _CustomCall(_Call):
    type: Literal["custom_tool_call"]
    input: str


class _CallOutput(Record):
    type: Literal["function_call_output", "custom_tool_call_output"]
    call_id: str
    output: _Parts


class _MoreTools(Record):
    type: Literal["additional_tools"]
    tools: list[Tool]


_Item = Annotated[
    _Message | _Reasoning | _FunctionCall | _CustomCall | _CallOutput | _MoreTools,
    _BY_TYPE,
    BeforeValidator(lambda item: {"type": "message"} | item if isinstance(item, dict) else item),
]


class _TextConfig(Record):
    format: Format | None = None


class _ReasoningConfig(Record):
    effort: str | None = None


class ResponsesBody(Generation):
    input: Annotated[
        list[_Item],
        Field(max_length=MAX_MESSAGES),
        or_text(lambda text: {"role": "user", "content": text}),
    ]
    instructions: str | None = None
    max_output_tokens: int | None = Field(None, ge=0)
    tools: list[Tool] | None = None
    tool_choice: ToolChoice | str | None = None
    text: _TextConfig | None = None
    reasoning: _ReasoningConfig | None = None
    include: list[str] | None = None
    top_logprobs: int | None = Field(None, ge=0)
    metadata: dict[str, str] | None = None
    prompt: SkipJsonSchema[Any] = None

    def history(self) -> list[dict[str, Any]]:
        if self.prompt is not None:
            raise RequestError("prompt is not supported here: this server stores no prompts")
        turns = Turns()
        if self.instructions:
            turns.say("system", self.instructions)
        for item in self.input:
            _add(turns, item)
        if not (messages := turns.messages()):
            raise RequestError("input must hold at least one message")
        return messages

    def toolbox(self) -> Toolbox:
        more = [tool for item in self.input if isinstance(item, _MoreTools) for tool in item.tools]
        return Toolbox([*(self.tools or []), *more])

    def options(self, toolbox: Toolbox) -> dict[str, Any]:
        options = self.shared_options(self.max_output_tokens) | self.prefill()
        if self.text and self.text.format:
            merge(options, "text.format", json_schema=self.text.format.constraint("text.format"))
        if self.reasoning is not None:
            merge(options, "reasoning.effort", reasoning_effort=self.reasoning.effort)
        options |= toolbox.options(self.tool_choice)
        if self.top_logprobs or self.includes("message.output_text.logprobs"):
            _refuse_mixed_text(options)
            options["logprobs"] = self.top_logprobs or 0
        return options

    def includes(self, name: str) -> bool:
        return name in (self.include or [])


def _refuse_mixed_text(options: dict[str, Any]) -> None:
    """Logprobs are of the text alone, whose tokens are known only if it is one run at the end."""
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


def _add(turns: Turns, item: _Item) -> None:
    match item:
        case _Message():
            for part in item.content:
                turns.say("system" if item.role == "developer" else item.role, _part(part))
        case _Reasoning():
            turns.think(
                _text(item.content) or unseal(item.encrypted_content) or _text(item.summary)
            )
        case _FunctionCall():
            turns.call(item.call_id, flat_name(item.name, item.namespace), item.arguments)
        case _CustomCall():
            name = flat_name(item.name, item.namespace)
            turns.call(item.call_id, name, custom_arguments(item.input))
        case _CallOutput():
            turns.result(item.call_id, map(_part, item.output))


def _part(part: _Part) -> Part:
    if isinstance(part, _Image):
        return image(part.image_url, part.detail)
    return part.model_dump() if isinstance(part, _Audio) else part.text


def _text(parts: _Texts | None) -> str:
    return "\n".join(part.text for part in parts or [])
