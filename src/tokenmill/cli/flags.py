"""Parsing a command line: argparse, with a TOKENMILL_ variable behind every flag."""

import argparse
import json
import math
import os
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any, NoReturn

from tokenmill.errors import RequestError, TokenmillError
from tokenmill.options import Option

Values = dict[str, Any]
"""Parsed values, keyed by their attribute names in argparse's namespace."""
ForeignFlags = Callable[[list[str]], tuple[list[str], Values, Values]]
"""Takes another program's flags out of a command line, as `llama.take` does."""

BOOLEANS = {
    **dict.fromkeys(("1", "true", "yes", "on", "enabled"), True),
    **dict.fromkeys(("0", "false", "no", "off", "disabled"), False),
}


class Parser(argparse.ArgumentParser):
    """A parser whose flags can also be set by environment variables.

    The namespace that it returns has `given`: only the values from the command line itself.
    """

    def __init__(self, **settings: Any) -> None:
        self.arguments: list[argparse.Action] = []
        # An abbreviation that works today would break when a flag is added.
        super().__init__(allow_abbrev=False, **settings)
        self.flags: dict[str, argparse.Action] = {}
        self.take_foreign_flags: ForeignFlags = lambda words: (words, {}, {})
        self.keeps_command_line = False
        """Whether the namespace gets the words in their order. A server's may hold its keys."""
        self._intermixing = False

    def add_argument(self, *names: Any, **settings: Any) -> argparse.Action:
        self.arguments.append(action := super().add_argument(*names, **settings))
        return action

    def flag(self, name: str, help: str, **settings: Any) -> None:
        self.flags[name] = self.add_argument(name, help=help, **settings)

    def switch(self, name: str, help: str, *, default: bool | None = False, **more: Any) -> None:
        """A flag that is on or off, and its --no- form."""
        self.flag(name, help, action=argparse.BooleanOptionalAction, default=default, **more)

    def read(self, name: str, text: str) -> Values:
        """Parse a flag's value from a variable or a preset. Call it within `naming`."""
        flag = self.flags[name]
        if isinstance(flag, argparse.BooleanOptionalAction):
            return {flag.dest: boolean(text)}
        value = flag.type(text) if callable(flag.type) else text
        if flag.choices is not None and value not in flag.choices:
            raise argparse.ArgumentTypeError(f"{text!r} is not one of {', '.join(flag.choices)}")
        # A flag that may be repeated collects a list.
        return {flag.dest: [value] if flag.default == [] and type(value) is not list else value}

    def error(self, message: str) -> NoReturn:
        raise TokenmillError(f"{message} (see `{self.prog} --help`)")

    def parse_known_args(self, args: Any = None, namespace: Any = None) -> Any:
        # Intermixed parsing lets flags stand between MODEL and PROMPT. It calls this method.
        if not self.flags or self._intermixing:
            return super().parse_known_args(args, namespace)
        args, given, variables = self.take_foreign_flags(args)
        unset = dict.fromkeys(flag.dest for flag in self.flags.values())
        self._intermixing = True
        try:
            parsed, rest = self.parse_known_intermixed_args(args, argparse.Namespace(**unset))
        finally:
            self._intermixing = False
        if rest:
            self._refuse_unknown(rest)
        given |= {dest: value for dest in unset if (value := getattr(parsed, dest)) is not None}
        for name, flag in self.flags.items():
            variable = variable_of(name)
            if flag.dest not in given and (text := variable_text(variable)) is not None:
                with naming(variable):
                    variables |= self.read(name, text)
        defaults = {flag.dest: flag.default for flag in self.flags.values()}
        vars(parsed).update(defaults | variables | given, given=given)
        if self.keeps_command_line:
            parsed.command_line = args
        return parsed, rest

    def _refuse_unknown(self, words: list[str]) -> NoReturn:
        from difflib import get_close_matches

        meant = get_close_matches(words[0].partition("=")[0], self.flags, 1, cutoff=0.75)
        guess = f": did you mean {meant[0]}?" if meant else ""
        self.error(f"unrecognized arguments: {' '.join(words)}{guess}")


def flag_settings(option: Option) -> dict[str, Any]:
    """The keywords of `Parser.flag` for a declared option: its help, its type and its range."""
    # A flag's help is the first sentence, and any later one that tells the default.
    summary, *details = re.split(r"(?<=\.) (?=[A-Z])", option.help)
    help = " ".join([summary, *(each for each in details if "default" in each)])
    kind = option.types[0]
    if kind is bool:
        return {"help": help, "action": argparse.BooleanOptionalAction}
    if kind in (int, float):
        metavar = "N" if kind is int else "X"
        return {"help": help, "type": partial(read_number, option), "metavar": metavar}
    if option.choices:
        return {"help": help, "choices": option.choices}
    return {"help": help, "metavar": "TEXT"}


def read_number(option: Option, text: str) -> Any:
    """Parse the value of a numeric option, and check its declared range."""
    kind = float if float in option.types else int
    try:
        return replace(option, types=(kind,)).check(kind(text))
    except RequestError as error:
        raise argparse.ArgumentTypeError(str(error)) from None
    except ValueError:
        wanted = "an integer" if kind is int else "a valid number"
        raise argparse.ArgumentTypeError(f"{text!r} is not {wanted}") from None


def variable_of(flag: str) -> str:
    return f"TOKENMILL_{flag.lstrip('-').replace('-', '_').upper()}"


def variable_text(name: str) -> str | None:
    """The value of an environment variable, or None if it is to count as unset."""
    text = os.environ.get(name)
    # Compose files and service units leave a variable empty to unset it. But an empty key is more
    # likely a secret that failed to load. It is passed on to be refused, so that the server does
    # not start without a key.
    if text == "" and not name.endswith(("_KEY", "API_KEY_FILE")):
        return None
    # Kubernetes sets NAME_PORT=tcp://10.0.0.1:8080 in every pod, for each service's name.
    if text and name.endswith("_PORT") and text.startswith(("tcp://", "udp://", "sctp://")):
        return None
    return text


@contextmanager
def naming(source: str) -> Iterator[None]:
    """Prefix the error of a bad value with its `source`: a flag, a variable or a preset's key."""
    try:
        yield
    except argparse.ArgumentTypeError as error:
        raise TokenmillError(f"{source}: {error}") from None
    except ValueError as error:  # from int or float, whose messages end with the text
        text = str(error).partition(": ")[2]
        raise TokenmillError(f"{source}: {text} is not a valid number") from None


def boolean(text: str) -> bool:
    if (value := BOOLEANS.get(text.lower())) is None:
        raise argparse.ArgumentTypeError(f"{text!r} is not one of {', '.join(BOOLEANS)}")
    return value


def integer(least: int, most: int | None = None) -> Callable[[str], int]:
    wanted = f"of at least {least}" if most is None else f"from {least} to {most}"

    def convert(text: str) -> int:
        whole = text.removeprefix("-").isdecimal()
        if not whole or int(text) < least or (most is not None and int(text) > most):
            raise argparse.ArgumentTypeError(f"{text!r} is not an integer {wanted}")
        return int(text)

    return convert


def positive(text: str) -> float:
    if not 0 < float(text) < math.inf:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive number")
    return float(text)


def gibibytes(text: str) -> int:
    if not 0 < float(text) < math.inf:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive number of GiB")
    return math.ceil(float(text) * 2**30)


def json_object(text: str) -> dict[str, Any]:
    try:
        value = json.loads(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(f"it is not JSON: {error}") from None
    if not isinstance(value, dict):
        raise argparse.ArgumentTypeError("it must be a JSON object")
    return value


def file_text(path: str) -> str:
    try:
        with open(os.path.expanduser(path), encoding="utf-8-sig") as file:
            return file.read()
    except OSError as error:
        raise argparse.ArgumentTypeError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeError:
        raise argparse.ArgumentTypeError(f"cannot read {path}: save it as UTF-8") from None
