"""The flags of `tokenmill run`, in groups, since each kind of model takes only some of them."""

import os
from argparse import ArgumentTypeError, BooleanOptionalAction, Namespace
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from tokenmill.cli import standard_input
from tokenmill.cli.flags import (
    Parser,
    Values,
    boolean,
    file_text,
    flag_settings,
    integer,
    json_object,
)
from tokenmill.options import ChatSettings, TranscribeOptions, declared


def _existing_file(text: str) -> Path:
    """Checked now, so that a typo is reported before the model loads."""
    if not os.path.exists(path := os.path.expanduser(text)) or os.path.isdir(path):
        raise ArgumentTypeError(f"there is no file {text}")
    return Path(path)


def _media_file(text: str) -> Path | str:
    return text if text in standard_input.NAMES else _existing_file(text)


def _new_file(text: str) -> Path:
    path = Path(os.path.expanduser(text))
    folder = os.path.dirname(os.path.realpath(path))
    if (os.path.exists(path) and not os.path.isfile(path)) or not os.path.isdir(folder):
        raise ArgumentTypeError(f"{text} must be a file, in a folder that exists")
    return path


def _chat_file(text: str) -> Path:
    """Refuse a file that cannot be written now, before there is a chat to lose."""
    path = _new_file(text)
    if not os.access(folder := os.path.dirname(os.path.realpath(path)), os.W_OK):
        raise ArgumentTypeError(f"cannot write to the folder {folder}")
    return path


def _seed(text: str) -> int | None:
    try:
        return None if int(text) == -1 else int(text)
    except ValueError:
        raise ArgumentTypeError(f"{text!r} is not an integer") from None


_Flag = dict[str, Any]
"""The keywords of `Parser.flag`."""
_OPTIONS = {**declared(TranscribeOptions), **declared(ChatSettings)}
_REPEATED: _Flag = {"action": "append", "default": []}
_MEDIA_FILES: _Flag = {**_REPEATED, "type": _media_file, "metavar": "FILE"}


def _declared(*names: str, **overrides: Any) -> dict[str, _Flag]:
    """The flags for these options of the library."""
    return {name: flag_settings(_OPTIONS[name]) | overrides for name in names}


def _switch(help: str) -> _Flag:
    return {"help": help, "action": BooleanOptionalAction}


def _file_flag(help: str, check: Callable[[str], Path]) -> _Flag:
    return {"help": help, "type": check, "metavar": "FILE"}


# Each group is keyed by the names that the library uses.
ANSWER = {
    **_declared(
        "max_tokens",
        type=integer(-2),
        help="The most tokens in an answer (-1: no limit, -2: until the context is full).",
    ),
    **_declared("stop", **_REPEATED),
    **_declared("ignore_eos", "temperature", "top_k", "top_p", "min_p", "repeat_penalty"),
    **_declared("seed", type=_seed, help=f"{_OPTIONS['seed'].help} So does -1."),
    **_declared("enable_thinking", "reasoning_effort", "reasoning_budget", "cfg_scale"),
    **_declared(
        "negative_prompt",
        help="What guidance steers away from. It stands in for the system prompt, or with --raw "
        "for the prompt.",
    ),
    **_declared("json_schema", type=json_object, metavar="JSON"),
    **_declared("grammar", "regex"),
}
FORMAT = _declared("format", "input_prefix", "input_suffix", "input_bos")
CHAT = FORMAT | _declared("reverse_prompts", **_REPEATED)
CONVERSATION = {
    **_declared("system", "escape", "parse_special"),
    "raw": _switch("Continue the prompt as it is, with no chat template."),
    "image": {"help": "An image for the first message (-: standard input).", **_MEDIA_FILES},
    "audio": {
        "help": "Speech to transcribe, or a sound for the first message (-: standard input).",
        **_MEDIA_FILES,
    },
    "markdown": _switch("Render Markdown on a terminal. Default: on."),
    "verbose": _switch("Show the token counts and the speeds after each answer."),
    "continue": _switch("Take up the last chat, with its model and its settings."),
    "remember": _switch(
        "Keep this chat on disk for --continue. Default: on in the terminal chat and with "
        "--continue, unless --no-disk-cache is given."
    ),
    "resume": _file_flag("Continue a saved chat.", _existing_file),
    "save": _file_flag("Save the chat after each turn. A chat in it is continued.", _chat_file),
    "prompt_cache": _file_flag("Keep the prompt's KV cache here for the next run.", _new_file),
}
SPEECH = {
    **_declared("language", metavar="CODE"),
    "translate": _switch("Translate the speech into English."),
    "subtitles": {"help": "Print the transcript with times.", "choices": ("srt", "vtt")},
}
SEARCH = {
    "embed": _switch("Print the prompt's embedding, as is the default for an encoder."),
    "document": {
        "help": "A text to rank, with the prompt as the query.",
        "metavar": "TEXT",
        **_REPEATED,
    },
}
ALL = CONVERSATION | CHAT | ANSWER | SPEECH | SEARCH
_FROM_FILE = {
    "system": lambda path: without_last_newlines(file_text(path)),
    "json_schema": lambda path: json_object(file_text(path)),
    "grammar": file_text,
}

# The flags whose names differ from their options'.
_FLAGS = {
    "enable_thinking": "thinking",
    "input_prefix": "in_prefix",
    "input_suffix": "in_suffix",
    "input_bos": "in_prefix_bos",
    "reverse_prompts": "reverse_prompt",
}

# What `/set parameter` takes beside ANSWER: options that have no flag, and Ollama's names.
_PARAMETERS = _declared(
    "presence_penalty", "frequency_penalty", "typical_p", "repeat_last_n", "truncate"
)
_OLLAMA_NAMES = {"num_predict": "max_tokens", "think": "enable_thinking"}


def add_run_flags(parser: Parser) -> None:
    parser.switch("--stdin", "Read piped standard input. Default: on.", default=True)
    for name, settings in ALL.items():
        flag, repeatable = spell(name), " Repeatable." if settings.get("action") == "append" else ""
        parser.flag(flag, **settings | {"help": settings["help"] + repeatable})
        if read := _FROM_FILE.get(name):
            help = f"Read {flag} from a file."
            parser.flag(f"{flag}-file", help, dest=name, type=read, metavar="FILE")


def read_parameter(name: str, text: str | None) -> Values:
    """The option of an answer that `/set` names. No text unsets it. Call it within `naming`."""
    known = ANSWER | _PARAMETERS
    name = name.lower().replace("-", "_")
    if name == "num_predict" and text == "0":  # In Ollama, 0 means no limit.
        text = "-1"
    if (name := _OLLAMA_NAMES.get(name, name)) not in known:
        raise ArgumentTypeError(f"unknown parameter: they are {', '.join(known)}")
    if text is None:
        return {name: None}
    is_switch = known[name].get("action") is BooleanOptionalAction
    return {name: (boolean if is_switch else known[name].get("type", str))(text)}


def without_last_newlines(text: str) -> str:
    """Remove the last newline and any blank lines after it. Trailing spaces stay."""
    kept = text.rstrip()
    return kept + text[len(kept) :].partition("\n")[0]


def spell(name: str) -> str:
    """The flag for an option's name."""
    return "--" + _FLAGS.get(name, name).replace("_", "-")


def given(args: Namespace, names: Iterable[str]) -> dict[str, Any]:
    """The values of those `names` that the user has set, keyed by their names in the library."""
    values = {name: getattr(args, _FLAGS.get(name, name)) for name in names}
    return {name: value for name, value in values.items() if value not in (None, [])}
