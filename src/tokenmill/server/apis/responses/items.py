"""The input items of the Responses API, and how each is added to the chat messages."""

from typing import Annotated, Any, Literal

from pydantic import AliasChoices, BeforeValidator, ConfigDict, Field, TypeAdapter

from tokenmill.errors import RequestError
from tokenmill.server.apis.common.blocks import decode_reasoning
from tokenmill.server.apis.common.custom_tools import custom_arguments
from tokenmill.server.apis.common.messages import ContentPart, MessageBuilder, file, image
from tokenmill.server.apis.responses.built_in import BUILT_INS
from tokenmill.server.apis.responses.tools import ResponsesTool, flat_name
from tokenmill.server.handling.bodies import BY_TYPE, Integer, JsonObject, or_text


class _TextPart(JsonObject):
    type: Literal["input_text", "output_text", "text", "reasoning_text", "summary_text"]
    text: str


class _RefusalPart(JsonObject):
    type: Literal["refusal"]
    text: str = Field(alias="refusal")


class _ImagePart(JsonObject):
    type: Literal["input_image"]
    image_url: str | None = None
    detail: str | None = None


class _AudioPart(JsonObject):
    type: Literal["input_audio"]
    input_audio: dict[str, Any] | None = None
    audio_url: str | None = None


class _FilePart(JsonObject):
    type: Literal["input_file"]
    file_data: str | None = None
    file_url: str | None = None
    filename: str | None = None


_Part = _TextPart | _RefusalPart | _ImagePart | _AudioPart | _FilePart
_OR_TEXT = or_text(lambda text: {"type": "input_text", "text": text})
_Texts = Annotated[list[Annotated[_TextPart | _RefusalPart, BY_TYPE]], _OR_TEXT]
_Parts = Annotated[list[Annotated[_Part, BY_TYPE]], _OR_TEXT]


class _LegacyCall(JsonObject):
    name: str
    arguments: str


class _ChatCall(JsonObject):
    id: str | None = None
    function: _LegacyCall


class _MessageItem(JsonObject):
    type: Literal["message"] = "message"
    role: Literal["system", "developer", "user", "assistant"]
    content: _Parts | None = None
    # Clients that were written for chat completions replay its messages as they are.
    refusal: str | None = None
    function_call: _LegacyCall | None = None
    tool_calls: list[_ChatCall] | None = None


class _ReasoningItem(JsonObject):
    type: Literal["reasoning"]
    content: _Texts | None = None
    summary: _Texts | None = None
    encrypted_content: str | None = None


class _CallItem(JsonObject):
    call_id: str
    name: str
    namespace: str | None = None


class _FunctionCall(_CallItem):
    type: Literal["function_call"]
    arguments: str


class _CustomCallItem(_CallItem):
    type: Literal["custom_tool_call"]
    input: str


class _BuiltInCall(JsonObject):
    type: Literal["shell_call", "local_shell_call", "apply_patch_call", "tool_search_call"]
    call_id: str | None = None
    fields: dict[str, Any] = Field(
        validation_alias=AliasChoices("action", "operation", "arguments"),
        serialization_alias="action",
    )


class _CallOutput(JsonObject):
    type: Literal["function_call_output", "custom_tool_call_output"]
    call_id: str | None = None
    output: _Parts


class _LocalShellOutput(JsonObject):
    type: Literal["local_shell_call_output"]
    call_id: str = Field(validation_alias=AliasChoices("call_id", "id"))
    output: str


class _Outcome(JsonObject):
    type: Literal["exit", "timeout"]
    exit_code: Integer | None = None


class _CommandOutput(JsonObject):
    stdout: str
    stderr: str
    outcome: _Outcome

    @property
    def text(self) -> str:
        timed_out = self.outcome.type == "timeout"
        end = "Timed out." if timed_out else f"Exit code: {self.outcome.exit_code}"
        return _lines(self.stdout, self.stderr and f"stderr: {self.stderr}", end)


class _ShellOutput(JsonObject):
    type: Literal["shell_call_output"]
    call_id: str
    output: list[_CommandOutput]


class _PatchOutput(JsonObject):
    type: Literal["apply_patch_call_output"]
    call_id: str
    status: Literal["completed", "failed"]
    output: str | None = None


class _SearchSource(JsonObject):
    title: str | None = None
    url: str | None = Field(None, validation_alias=AliasChoices("url", "source_website_url"))
    snippet: str | None = Field(None, validation_alias=AliasChoices("snippet", "caption"))


class _WebSearch(JsonObject):
    """A search that another server ran earlier in the conversation."""

    type: Literal["web_search_call"]
    id: str | None = None
    status: str | None = None
    action: dict[str, Any] | None = None
    results: list[_SearchSource] | None = None


class MoreTools(JsonObject):
    type: Literal["additional_tools", "tool_search_output"]
    call_id: str | None = None
    tools: list[ResponsesTool]


Item = Annotated[
    _MessageItem
    | _ReasoningItem
    | _FunctionCall
    | _CustomCallItem
    | _BuiltInCall
    | _CallOutput
    | _LocalShellOutput
    | _ShellOutput
    | _PatchOutput
    | _WebSearch
    | MoreTools,
    BY_TYPE,
    BeforeValidator(lambda item: {"type": "message"} | item if isinstance(item, dict) else item),
]
ITEM_LIST = TypeAdapter(list[Item], config=ConfigDict(defer_build=True))


def add(builder: MessageBuilder, item: Item) -> None:
    match item:
        case _MessageItem():
            _add_message(builder, item)
        case _ReasoningItem():
            builder.add_reasoning(
                _text(item.content)
                or decode_reasoning(item.encrypted_content)
                or _text(item.summary)
            )
        case _FunctionCall():
            builder.add_tool_call(
                item.call_id, flat_name(item.name, item.namespace), item.arguments
            )
        case _CustomCallItem():
            name = flat_name(item.name, item.namespace)
            builder.add_tool_call(item.call_id, name, custom_arguments(item.input))
        case _BuiltInCall():
            name = item.type.removesuffix("_call")
            builder.add_tool_call(item.call_id, name, BUILT_INS[name].arguments(item.fields))
        case _CallOutput():
            builder.add_tool_result(item.call_id, map(_part, item.output))
        case _LocalShellOutput():
            builder.add_tool_result(item.call_id, [item.output])
        case _ShellOutput():
            builder.add_tool_result(item.call_id, [command.text for command in item.output])
        case _PatchOutput(status="failed"):
            builder.add_tool_result(
                item.call_id, [f"Error: {item.output or 'the patch was not applied'}"]
            )
        case _PatchOutput():
            builder.add_tool_result(item.call_id, [item.output or "Done."])
        case _WebSearch():
            found = [_lines(each.title, each.url, each.snippet) for each in item.results or []]
            builder.add_tool_call(item.id, "web_search", item.action or {})
            builder.add_tool_result(item.id, found or [item.status or "completed"])
        case MoreTools(type="tool_search_output"):
            names = ", ".join(tool.name or tool.type for tool in item.tools)
            builder.add_tool_result(item.call_id, [f"Tools found: {names or 'none'}"])


def _add_message(builder: MessageBuilder, message: _MessageItem) -> None:
    role = "system" if message.role == "developer" else message.role
    older = [_ChatCall(function=message.function_call)] if message.function_call else []
    calls = message.tool_calls or older
    if message.content is None and not (message.refusal or calls):
        raise RequestError(f"input: a message of the {message.role} has no content")
    for part in message.content or []:
        builder.add_content(role, _part(part))
    if message.refusal:
        builder.add_content(role, message.refusal)
    for call in calls:
        builder.add_tool_call(call.id, call.function.name, call.function.arguments)


def _part(part: _Part) -> ContentPart:
    match part:
        case _TextPart() | _RefusalPart():
            return part.text
        case _ImagePart(image_url=str(url)):
            return image(url, part.detail)
        case _AudioPart() if part.input_audio or part.audio_url:
            return {"type": part.type, "input_audio": part.input_audio or {"data": part.audio_url}}
        case _FilePart(file_data=str(source)) | _FilePart(file_url=str(source)):
            return file(source, part.filename)
    raise RequestError(
        f"input: an {part.type} part must have its content or a URL: file_id is not supported"
    )


def _text(parts: _Texts | None) -> str:
    return "\n".join(part.text for part in parts or [])


def _lines(*texts: str | None) -> str:
    return "\n".join(text.removesuffix("\n") for text in texts if text)
