"""A Python function as a tool: its signature gives the schema, and checks the model's arguments."""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Annotated, Any

import pydantic
from pydantic.fields import FieldInfo
from pydantic.json_schema import GenerateJsonSchema

from tokenmill.errors import RequestError


class _WithoutTitles(GenerateJsonSchema):
    """A title only repeats its parameter's name, and would cost tokens in every prompt."""

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False


class FunctionTool:
    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function
        plain = function.func if isinstance(function, partial) else function
        self.name: str = getattr(plain, "__name__", type(plain).__name__)
        try:
            self._parameters = _open_parameters(function)
            # Aliases allow the names that pydantic reserves, such as `json` or `_id`.
            fields: Any = {f"p{at}": _field(each) for at, each in enumerate(self._parameters)}
            config = pydantic.ConfigDict(extra="forbid")
            self._arguments = pydantic.create_model(self.name, __config__=config, **fields)
            schema = self._arguments.model_json_schema(schema_generator=_WithoutTitles)
        except (pydantic.PydanticUserError, NameError, TypeError, ValueError) as error:
            reason = str(error).partition("\n")[0].partition(". Set ")[0]
            raise RequestError(
                f"the signature of the tool {self.name} has no JSON schema: {reason}"
            ) from None
        del schema["title"]
        described = {"name": self.name, "description": inspect.getdoc(plain) or ""}
        self.definition = {"type": "function", "function": described | {"parameters": schema}}

    def bind(self, arguments: str) -> Callable[[], Any]:
        """The call with these JSON arguments, as their annotated types. Raises RequestError."""
        try:
            checked = self._arguments.model_validate_json(arguments or "{}")
        except pydantic.ValidationError as error:
            faults = (": ".join([*map(str, e["loc"]), e["msg"]]) for e in error.errors())
            raise RequestError(f"invalid arguments: {'; '.join(faults)}") from None
        positional, named = [], {}
        for parameter, (field, value) in zip(self._parameters, checked, strict=True):
            if parameter.kind is parameter.POSITIONAL_ONLY:
                positional.append(value)
            elif field in checked.model_fields_set or isinstance(parameter.default, FieldInfo):
                named[parameter.name] = value
        return partial(self.function, *positional, **named)


def as_json(result: object) -> Any:
    """A function's result as JSON values. It may hold dataclasses, dates and pydantic models."""
    try:
        return pydantic.TypeAdapter(Any).dump_python(result, mode="json")
    except ValueError as error:
        raise RequestError(f"a tool's result must be text or JSON values: {error}") from None


def _open_parameters(function: Callable[..., Any]) -> list[inspect.Parameter]:
    """The parameters that the model fills in. It must not override those that `partial` fixes."""
    fixed = function.keywords if isinstance(function, partial) else {}
    return [
        each
        for each in inspect.signature(function, eval_str=True).parameters.values()
        if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD) and each.name not in fixed
    ]


def _field(parameter: inspect.Parameter) -> tuple[Any, Any]:
    kind = Any if parameter.annotation is parameter.empty else parameter.annotation
    default = ... if parameter.default is parameter.empty else parameter.default
    return Annotated[kind, pydantic.Field(alias=parameter.name)], default
