"""A Python function as a tool: its signature gives the schema, and checks the model's arguments."""

import inspect
import math
from collections.abc import Callable, Iterator
from functools import partial
from types import SimpleNamespace
from typing import Annotated, Any, get_type_hints

import pydantic
from pydantic.fields import FieldInfo
from pydantic.json_schema import GenerateJsonSchema

from tokenmill.errors import RequestError

_Function = Callable[..., Any]
_BAD_SIGNATURE = (AttributeError, NameError, SyntaxError, TypeError, ValueError)


class _ToolSchema(GenerateJsonSchema):
    """It leaves out titles, and defaults that JSON cannot hold, such as infinity or a sentinel."""

    ignored_warning_kinds = GenerateJsonSchema.ignored_warning_kinds | {"non-serializable-default"}

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False  # A title only repeats the parameter's name, and costs tokens in every prompt.

    def default_schema(self, schema: Any) -> dict[str, Any]:
        described = super().default_schema(schema)
        if isinstance(default := schema.get("default"), float) and not math.isfinite(default):
            described.pop("default", None)
        return described


class FunctionTool:
    """`function` may also be a method, a `partial`, a class or an object with `__call__`."""

    def __init__(self, function: _Function) -> None:
        self.function = function
        layers = list(_layers(function))
        named = next((each for each in layers if hasattr(each, "__name__")), layers[-1])
        self.name: str = getattr(named, "__name__", type(named).__name__)
        try:
            self._parameters = _open_parameters(function)
            # Aliases allow the names that pydantic reserves, such as `json` or `_id`.
            fields: Any = {f"p{at}": _field(each) for at, each in enumerate(self._parameters)}
            config = pydantic.ConfigDict(extra="forbid")
            self._arguments = pydantic.create_model(self.name, __config__=config, **fields)
            schema = self._arguments.model_json_schema(schema_generator=_ToolSchema)
        except (pydantic.PydanticUserError, *_BAD_SIGNATURE) as error:
            reason = str(error).partition("\n")[0].partition(". Set ")[0]
            raise RequestError(
                f"the signature of the tool {self.name} has no JSON schema: {reason}"
            ) from None
        del schema["title"]
        described = {"name": self.name, "description": _docstring(layers), "parameters": schema}
        self.definition = {"type": "function", "function": described}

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


def _layers(function: Any) -> Iterator[Any]:
    """The function, and then each one that it wraps as a `partial` or a decorator."""
    yield function
    if isinstance(function, partial):
        yield from _layers(function.func)
    elif hasattr(function, "__wrapped__"):
        yield from _layers(function.__wrapped__)


def _code_of(function: Any) -> Any:
    """For a callable object, its `__call__`."""
    is_object = not (inspect.isroutine(function) or inspect.isclass(function))
    return function.__call__ if is_object else function


def _docstring(layers: list[Any]) -> str:
    """The outermost one. That of the class `partial` is skipped, which a decorator may copy."""
    found = [inspect.getdoc(each) for each in layers if each.__doc__ != partial.__doc__]
    return next(filter(None, found), inspect.cleandoc(_code_of(layers[-1]).__doc__ or ""))


def _as_one_partial(function: _Function) -> _Function:
    """If any layer is a `partial`, one that fixes all that they fix, and has no `__wrapped__`.

    `inspect.signature` follows that attribute, and so would show the fixed parameters.
    """
    for layer in _layers(function):
        if isinstance(layer, partial):
            return partial(_as_one_partial(layer.func), *layer.args, **layer.keywords)
    return function


def _open_parameters(function: _Function) -> list[inspect.Parameter]:
    """The parameters that the model fills in. It must not override those that `partial` fixes.

    Only their annotations are evaluated, since others may name what only a type checker imports.
    """
    function = _as_one_partial(function)
    fixed = function.keywords if isinstance(function, partial) else {}
    parameters = [
        each
        for each in inspect.signature(function).parameters.values()
        if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD) and each.name not in fixed
    ]
    code = inspect.unwrap(_code_of([*_layers(function)][-1]))
    names = getattr(code, "__globals__", getattr(inspect.getmodule(code), "__dict__", {}))
    written = {p.name: p.annotation for p in parameters if p.annotation is not p.empty}
    types = get_type_hints(SimpleNamespace(__annotations__=written), names, include_extras=True)
    return [each.replace(annotation=types.get(each.name, Any)) for each in parameters]


def _field(parameter: inspect.Parameter) -> tuple[Any, Any]:
    default = ... if parameter.default is parameter.empty else parameter.default
    return Annotated[parameter.annotation, pydantic.Field(alias=parameter.name)], default
