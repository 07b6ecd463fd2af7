"""What a flag of llama-server can do. An effect turns the flag's text into our values."""

import re
from argparse import ArgumentTypeError
from collections.abc import Callable
from functools import partial
from typing import Any

from tokenmill.cli.flags import Values, boolean, json_object, read_number
from tokenmill.cli.loading import OPTION
from tokenmill.options import Options, declared

Effect = Callable[[str], Values]

_CACHE_TYPES = {"f32": "f32", "f16": "f16", "q8_0": "q8"}
_PAGE_OPTIONS = ("temperature", "samplers", "systemMessage", "custom", "customJson")


class NoEffectError(Exception):
    """The flag is accepted, and the log gives this reason why it does nothing."""


def no_effect(reason: str) -> Effect:
    def effect(text: str) -> Values:
        raise NoEffectError(reason)

    return effect


def refused(reason: str, *neutral: str) -> Effect:
    """Refuse the flag unless its value is `neutral`. Ignoring it would change answers or access."""

    def effect(text: str) -> Values:
        if re.sub(r"(?<=\d)\.0*$", "", text.lower()) in ("", *neutral):
            raise NoEffectError("that is how it always is")
        raise ArgumentTypeError(f"not supported, since {reason}")

    return effect


def refused_switch(reason: str) -> Effect:
    return lambda text: refused(reason, "false")(str(boolean(text)))


def always_on(reason: str) -> Effect:
    """A switch that is refused when it is turned off."""
    return lambda text: refused(reason, "true")(str(boolean(text)))


def sets(name: str, convert: Callable[[str], Any] = str, *automatic: str) -> Effect:
    """Set a value. A text that is among `automatic` sets None, which stands for our default."""
    return lambda text: {name: None if text.lower() in automatic else convert(text)}


def option(name: str, convert: Callable[[str], Any] | None = None, *automatic: str) -> Effect:
    """Set the default of a request's option. Without `convert`, its declaration reads the text."""
    return sets(OPTION + name, convert or reader(Options, name), *automatic)


def reader(group: type, name: str) -> Callable[[str], Any]:
    """A converter that has the type and the range of a declared option."""
    option = declared(group)[name]
    if int in option.types or float in option.types:
        return partial(read_number, option)
    return boolean if bool in option.types else str


def same_named_options(*rows: str) -> dict[str, Effect]:
    """Rows whose last flag is an option's name, as --top-p is for `top_p`."""
    return {row: option(re.findall(r"--(\S+)", row)[-1].replace("-", "_")) for row in rows}


def preset(repo: str, port: int, **more: Any) -> Effect:
    return lambda text: (
        {"hf_repo": f"ggml-org/{repo}", "port": port, **more} if boolean(text) else {}
    )


def coder(repo: str, *, drafted: bool = False) -> Effect:
    """A preset for code completion, as llama.vim's instructions use."""
    more: Values = {"batch_size": 1024, f"{OPTION}cache_reuse": 256}
    if drafted:
        more["draft"] = "ggml-org/Qwen2.5-Coder-0.5B-Q8_0-GGUF"
    return preset(f"{repo}-Q8_0-GGUF", 8012, **more)


def gpt_oss(repo: str) -> Effect:
    sampling = {"temperature": 1.0, "top_p": 1.0, "top_k": 0, "min_p": 0.01}
    return preset(repo, 8013, **{OPTION + name: value for name, value in sampling.items()})


def logit_bias(text: str) -> dict[int, float | bool]:
    if not (found := re.fullmatch(r"(\d+)([-+].+)", text)):
        raise ArgumentTypeError(f"{text!r} is not a token id and a bias, such as 15043+1")
    return {int(found[1]): False if found[2].lower() == "-inf" else float(found[2])}


def breakers(text: str) -> list[str]:
    return [] if text == "none" else [text]


def cache_type(text: str) -> str:
    if text.lower() not in _CACHE_TYPES:
        raise ArgumentTypeError(f"{text!r} is not supported: use {', '.join(_CACHE_TYPES)}")
    return _CACHE_TYPES[text.lower()]


def adaptive_target(text: str) -> Values:
    """Any negative target turns the sampler off."""
    return refused("there is no adaptive-p sampler", "-1")("-1" if float(text) < 0 else text)


def page_settings(text: str) -> Values:
    """Ignore the settings of llama-server's page, but refuse those that would change answers.

    Its sampling options are the names with an underscore, and `_PAGE_OPTIONS`.
    """
    for name, value in json_object(text).items():
        unset = value in ("", None) or value is False
        if ("_" in name or name in _PAGE_OPTIONS) and not unset:
            raise ArgumentTypeError(
                f"{name} is not supported, since the chat page keeps its settings in the browser"
            )
    raise NoEffectError("the chat page keeps its settings in the browser")


def device(text: str) -> Values:
    for theirs, ours in ("CUDA", "cuda"), ("ROCm", "cuda"), ("Vulkan", "vulkan"):
        if re.fullmatch(rf"{theirs}\d+(,{theirs}\d+)*", text):
            return {"device": f"{ours}:{text.replace(theirs, '')}"}
    return {"device": "cpu" if text == "none" else text}


def draft(text: str) -> Values:
    """Our --draft names a model. In older llama-servers it was a number of tokens."""
    if text.isdecimal():
        raise NoEffectError("the length of a draft follows how well drafts do")
    return {"draft": text}


def aliases(text: str) -> Values:
    if not all(names := [name.strip() for name in text.split(",")]):
        raise ArgumentTypeError("a name cannot be empty")
    return {"aliases": names}


def projector(text: str) -> Values:
    return {} if boolean(text) else {"mmproj": False}
