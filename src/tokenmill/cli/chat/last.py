"""The last chat, for `--continue`: one JSON file for each user, which only that user can read.

It holds no tokens and no KV cache, so it opens with any model. A long chat's cache is in the prompt
cache on disk.
"""

import json
import os
import re
import time
from argparse import Namespace
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from tokenmill import storage
from tokenmill.cli.chat.backend import Conversation
from tokenmill.cli.loading import import_library
from tokenmill.errors import ModelError, RequestError, SavedFileError

VERSION = 1
OWN_FLAGS = ("lora", "mmproj", "draft", "chat_template")
"""The loading flags that belong to one model, and so do not pass to another."""
_KEPT_FLAGS = ("weights", "ctx_size", "kv_type", "lora", "mmproj", "chat_template")
"""The loading flags that change a model's answers."""
_MODEL_NAME = re.compile(r"https?://\S+|[\w.:@~+/\\-]*[\w/]", re.ASCII)
_PLAIN_WORD = re.compile(r"[\w.-]+(?<!\.gguf)", re.IGNORECASE)


class LastChat(NamedTuple):
    messages: list[dict[str, Any]]
    settings: dict[str, Any]


def path() -> Path:
    """Users who share a cache folder each have a file of their own."""
    return storage.cache_path("chats", "last", _user())


def describe_model(args: Namespace) -> dict[str, Any]:
    """The name and the flags that load this model again, from any working directory."""
    flags = {name: getattr(args, name) for name in _KEPT_FLAGS}
    flags["lora"] = [(_absolute(name), scale) for name, scale in args.lora]
    flags["mmproj"] = args.mmproj and _absolute(args.mmproj)
    return {"model": full_name(args.model), "flags": flags}


def full_name(model: str) -> str:
    """A short name may mean another model, or several, after the next download."""
    from tokenmill.checkpoints.locate import hub_name
    from tokenmill.models import FAMILIES

    if not os.path.exists(name := _absolute(model)):
        with suppress(ModelError):  # Loading reports a name that means nothing.
            return str(hub_name(name, FAMILIES))
    return name


def write(model: Mapping[str, Any], chat: Conversation) -> None:
    """`model` is from `describe_model`. Raises OSError."""
    from tokenmill.library.chats.records import to_record

    settings: Any = chat.settings
    record = {"version": VERSION, **model, "chat": to_record(chat.messages, settings, time.time())}
    path().parent.mkdir(parents=True, exist_ok=True)
    storage.replace(path(), [json.dumps(record).encode()], private=True)


def take_up(args: Namespace) -> LastChat:
    """Read the last chat, and put its model and flags in `args` where the user gave none."""
    import_library()
    from tokenmill.library.chats.records import from_record

    if args.resume:
        raise RequestError("--continue and --resume each name a chat: give only one")
    if args.prompt is None and args.model and _is_prompt(args.model, args.command_line):
        args.model, args.prompt = None, args.model
    record = _read()
    messages, settings, _ = from_record(record["chat"], path())
    if args.model is None or full_name(args.model) == record["model"]:
        args.model = record["model"]
        given = {name.removesuffix("_file") for name in args.given}
        vars(args).update({n: v for n, v in record["flags"].items() if n not in given})
    return LastChat(messages, settings)


def _read() -> dict[str, Any]:
    try:
        with path().open("rb") as file:
            # Whoever writes the file chooses the model and the system prompt.
            if os.name == "posix" and os.fstat(file.fileno()).st_uid != _user():
                raise SavedFileError(f"{path()} is another user's file, so it is not continued")
            record: Any = json.load(file)
    except FileNotFoundError:
        raise RequestError(
            "there is no chat to continue: start one with `tokenmill run MODEL`"
        ) from None
    except OSError as error:
        raise SavedFileError(f"cannot read {path()}: {error.strerror}") from None
    except ValueError:
        record = None
    match record:
        case {"version": int(version)} if version != VERSION:
            raise SavedFileError(
                f"the last chat is in version {version} of its format, and this tokenmill reads "
                f"version {VERSION}: upgrade it, or start a new chat"
            )
        case {"version": _, "model": str(), "flags": dict(flags), "chat": dict()}:
            if _are_flags(flags):
                return dict(record)
    raise SavedFileError(f"the last chat, in {path()}, is damaged: start a new one")


def _are_flags(flags: dict[str, Any]) -> bool:
    """Whether they have the shape of the command's flags. Loading checks their values."""
    match flags:
        case {"lora": list(adapters)} if flags.keys() == set(_KEPT_FLAGS):
            return all(isinstance(each, list) and len(each) == 2 for each in adapters)
    return False


def _is_prompt(text: str, words: list[str]) -> bool:
    """Whether the command's only positional argument is its PROMPT, and not its MODEL."""
    if not (_MODEL_NAME.fullmatch(text) or os.path.exists(text)):
        return True
    # A word before --continue stays a MODEL, so that a misspelt name is not sent as a message.
    follows_flag = "--continue" in words and text in words[words.index("--continue") :]
    return follows_flag and bool(_PLAIN_WORD.fullmatch(text)) and not _is_model_on_disk(text)


def _is_model_on_disk(word: str) -> bool:
    from tokenmill.checkpoints.locate import locate
    from tokenmill.library.downloads import list_downloads, matching
    from tokenmill.models import FAMILIES

    if not os.path.exists(word):
        return bool(matching(word, (each.name for each in list_downloads()), strict=True))
    try:
        return bool(locate(word, FAMILIES))
    except ModelError:
        return False


def _absolute(name: str) -> str:
    local = os.path.expanduser(name)
    return os.path.abspath(local) if os.path.exists(local) else name


def _user() -> int | str:
    return os.geteuid() if os.name == "posix" else os.path.expanduser("~")
