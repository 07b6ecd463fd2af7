"""What a caller may ask for, and the engine's request that it becomes."""

from collections.abc import Mapping, Sequence
from dataclasses import fields, replace
from typing import Any, TypedDict

from tokenmill.engine import Request, Sampling
from tokenmill.errors import RequestError

Message = Mapping[str, Any]
Prompt = str | Sequence[int] | Sequence[Message]


class Options(TypedDict, total=False):
    """The keyword arguments of every call that generates. None stands for the default."""

    max_tokens: int | None
    stop: str | Sequence[str] | None
    ignore_eos: bool | None
    temperature: float | None
    top_k: int | None
    top_p: float | None
    min_p: float | None
    seed: int | None


_SAMPLING = frozenset(field.name for field in fields(Sampling))


def make_request(
    prompt: Sequence[int], defaults: Sampling, options: Options, *, starts_text: bool = False
) -> Request:
    if unknown := options.keys() - Options.__optional_keys__:
        known = ", ".join(Options.__annotations__)
        raise RequestError(f"unknown option {min(unknown)!r}: the options are {known}")
    given: dict[str, Any] = {name: value for name, value in options.items() if value is not None}
    sampling = replace(defaults, **{name: given.pop(name) for name in _SAMPLING & given.keys()})
    return Request(prompt, sampling, starts_text=starts_text, **given)
