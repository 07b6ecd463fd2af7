"""A request's tools as the flat list of functions that a model is shown, and the way back."""

from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from pydantic_core import from_json

from tokenmill.errors import RequestError
from tokenmill.server.bodies import MAX_TOOLS, Record
from tokenmill.server.turns import function_tool, named_choice

# A custom tool takes free text. The model sees a function of one string.
_ONE_STRING = {
    "type": "object",
    "properties": {"input": {"type": "string"}},
    "required": ["input"],
    "additionalProperties": False,
}
_CALLABLE = ("function", "custom")


class _InputFormat(Record):
    type: str
    syntax: str | None = None
    definition: str | None = None


class Tool(Record):
    type: str
    name: str | None = None
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None
    format: _InputFormat | None = None
    tools: "list[Tool] | None" = None


class ToolChoice(Record):
    type: str
    name: str | None = None
    namespace: str | None = None
    mode: str = "auto"
    tools: "list[ToolChoice] | None" = None


@dataclass(frozen=True, slots=True)
class Origin:
    """A function as the client knows it."""

    name: str
    namespace: str | None = None
    custom: bool = False


def flat_name(name: str, namespace: str | None) -> str:
    return name if namespace is None else f"{namespace.removesuffix('__')}__{name}"


def custom_arguments(input: str) -> dict[str, Any]:
    return {"input": input}


def custom_input(arguments: str) -> str:
    with suppress(ValueError):  # Nothing of it has been written yet.
        return str(from_json(arguments, allow_partial="trailing-strings").get("input", ""))
    return ""


class Toolbox:
    """Tools that OpenAI runs itself (`web_search`) are left out, since agents send them unasked."""

    def __init__(self, tools: Iterable[Tool]) -> None:
        self.offered = [tool for tool in tools if tool.type in (*_CALLABLE, "namespace")]
        self._functions: list[dict[str, Any]] = []
        self._origins: dict[str, Origin] = {}
        for tool in self.offered:
            if tool.type != "namespace":
                self._add(tool)
                continue
            members = (member for member in tool.tools or [] if member.type in _CALLABLE)
            for number, member in enumerate(members):
                self._add(member, _name(tool), preface=None if number else tool.description)
        if len(self._functions) > MAX_TOOLS:
            raise RequestError(f"tools: a request may have at most {MAX_TOOLS}")

    def origin(self, name: str) -> Origin:
        return self._origins.get(name) or Origin(name)

    def options(self, choice: str | ToolChoice | None) -> dict[str, Any]:
        functions = self._functions
        if not isinstance(choice, ToolChoice):
            return {"tools": functions or None, "tool_choice": choice}
        if choice.type != "allowed_tools":
            return {"tools": functions, "tool_choice": named_choice(self._chosen(choice))}
        allowed = {self._chosen(each) for each in choice.tools or [] if each.type in _CALLABLE}
        functions = [tool for tool in functions if tool["function"]["name"] in allowed]
        return {"tools": functions or None, "tool_choice": choice.mode}

    def _add(self, tool: Tool, namespace: str | None = None, preface: str | None = None) -> None:
        origin = Origin(_name(tool), namespace, custom=tool.type == "custom")
        notes = [preface, tool.description]
        if (format := tool.format) is not None and format.definition:
            notes.append(f"The input follows this {format.syntax} grammar:\n{format.definition}")
        name, description = flat_name(origin.name, namespace), "\n\n".join(filter(None, notes))
        parameters = _ONE_STRING if origin.custom else tool.parameters
        self._functions.append(function_tool(name, description, parameters, tool.strict))
        self._origins[name] = origin

    def _chosen(self, choice: ToolChoice) -> str:
        if choice.type not in _CALLABLE:
            raise RequestError(f"tool_choice: a tool of type {choice.type!r:.40} cannot be called")
        wanted = flat_name(choice.name or "", choice.namespace)
        if wanted in self._origins:
            return wanted
        # The SDK's choice has no place for a namespace.
        found = [name for name, origin in self._origins.items() if origin.name == wanted]
        if len(found) != 1:
            raise RequestError(f"tool_choice: {wanted!r:.80} is the name of {len(found)} tools")
        return found[0]


def _name(tool: Tool) -> str:
    if not tool.name:
        raise RequestError(f"tools: a {tool.type} tool needs a name, beside its type")
    return tool.name
