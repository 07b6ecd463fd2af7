"""The flags of `tokenmill run`, in groups, since each kind of model takes only some of them."""

from argparse import ArgumentTypeError, Namespace
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from tokenmill.cli.flags import Parser, file_text, integer
from tokenmill.cli.llama.effects import json_object


def _file(text: str) -> Path:
    """Looked for now, and not after the model has loaded."""
    if not Path(text).is_file():
        raise ArgumentTypeError(f"there is no file {text}")
    return Path(text)


def _new_file(text: str) -> Path:
    if Path(text).is_dir() or not Path(text).parent.is_dir():
        raise ArgumentTypeError(f"{text} must be a file, in a folder that exists")
    return Path(text)


_SWITCH: dict[str, Any] = {}
_TEXT = {"metavar": "TEXT"}
_TEXTS = {**_TEXT, "action": "append", "default": []}
_FILES = {**_TEXTS, "type": _file, "metavar": "FILE"}
_COUNT = {"type": integer(0), "metavar": "N"}
_NUMBER = {"type": float, "metavar": "X"}

# By the name in the library: the help, and the flag's settings.
_Group = dict[str, tuple[str, dict[str, Any]]]
ANSWER: _Group = {
    "max_tokens": (
        "the most tokens in an answer (-1: no limit, -2: until the context is full)",
        {**_COUNT, "type": integer(-2)},
    ),
    "stop": ("end before this; repeatable", _TEXTS),
    "ignore_eos": ("go on past the model's end token", _SWITCH),
    "temperature": ("0 always takes the best token", _NUMBER),
    "top_k": ("keep the N best tokens (0: all)", _COUNT),
    "top_p": ("keep the best tokens that add up to X", _NUMBER),
    "min_p": ("keep tokens at least X times the best", _NUMBER),
    "repeat_penalty": ("above 1, makes recent tokens less likely", _NUMBER),
    "seed": ("makes an answer repeatable", {**_COUNT, "type": int}),
    "enable_thinking": ("let the model reason (default: as its template)", _SWITCH),
    "reasoning_effort": ("none, minimal, low, medium or high", {"metavar": "LEVEL"}),
    "reasoning_budget": ("the most tokens of reasoning", _COUNT),
    "cfg_scale": ("above 1, steer away from the negative prompt", _NUMBER),
    "negative_prompt": ("stands in for the system prompt, or with --raw for the prompt", _TEXT),
    "json_schema": (
        "hold the answer to this JSON schema",
        {"type": json_object, "metavar": "JSON"},
    ),
    "grammar": ("or to this GBNF grammar", _TEXT),
    "regex": ("or to this regular expression", _TEXT),
}
FORMAT: _Group = {
    "format": (
        "how messages become a prompt (default: the model's template)",
        {"choices": ("template", "chatml", "instruct", "raw")},
    ),
    "input_prefix": ("in the format raw, goes before each message", _TEXT),
    "input_suffix": ("and this after it", _TEXT),
    "input_bos": ("and a BOS before the prefix", _SWITCH),
}
CHAT: _Group = FORMAT | {
    "reverse_prompts": ("hand back control at this, and keep it in the context; repeatable", _TEXTS)
}
CONVERSATION: _Group = {
    "system": ("the system prompt", _TEXT),
    "raw": ("continue the prompt as it is, with no chat template", _SWITCH),
    "escape": (r"read \n, \r, \t, \xNN and escaped quotes in prompts", _SWITCH),
    "parse_special": ("the spelling of a control token in a prompt is that token", _SWITCH),
    "image": ("a picture for the first message; repeatable", _FILES),
    "audio": ("speech to transcribe, or a sound for the first message; repeatable", _FILES),
    "markdown": ("render Markdown on a terminal (default: on)", _SWITCH),
    "resume": ("go on with a saved chat", {"type": _file, "metavar": "FILE"}),
    "save": ("save the chat as it goes", {"type": _new_file, "metavar": "FILE"}),
    "prompt_cache": (
        "keep what is computed of the prompt here, for the next run",
        {"type": _new_file, "metavar": "FILE"},
    ),
}
SPEECH: _Group = {
    "language": ("of the speech (default: detected)", {"metavar": "CODE"}),
    "translate": ("write the speech down in English", _SWITCH),
    "subtitles": ("print the transcript with times", {"choices": ("srt", "vtt")}),
}
SEARCH: _Group = {
    "embed": ("print the prompt's embedding, as an encoder does anyway", _SWITCH),
    "document": ("a text to rank, with the prompt as the query; repeatable", _TEXTS),
}
ALL = CONVERSATION | CHAT | ANSWER | SPEECH | SEARCH
_FROM_FILE = {
    "system": lambda path: file_text(path).removesuffix("\n"),
    "json_schema": lambda path: json_object(file_text(path)),
    "grammar": file_text,
}

# Where llama.cpp's flag, or ours, is not the name in the library.
_FLAGS = {
    "enable_thinking": "thinking",
    "input_prefix": "in_prefix",
    "input_suffix": "in_suffix",
    "input_bos": "in_prefix_bos",
    "reverse_prompts": "reverse_prompt",
}


def add_run_flags(parser: Parser) -> None:
    for name, (help, settings) in ALL.items():
        if settings is _SWITCH:
            parser.switch(spell(name), help, default=None)
        else:
            parser.flag(spell(name), help, **settings)
        if read := _FROM_FILE.get(name):
            parser.flag(
                f"{spell(name)}-file", "the same from a file", dest=name, type=read, metavar="FILE"
            )


def spell(name: str) -> str:
    return "--" + _FLAGS.get(name, name).replace("_", "-")


def given(args: Namespace, names: Iterable[str]) -> dict[str, Any]:
    """The values of those that the user has set, by their names in the library."""
    values = {name: getattr(args, _FLAGS.get(name, name)) for name in names}
    return {name: value for name, value in values.items() if value not in (None, [])}
