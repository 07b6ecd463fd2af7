"""Parsing a command line: argparse, with a TOKENMILL_ variable behind every flag."""

import argparse
import os
from collections.abc import Callable
from typing import Any, NoReturn

from tokenmill.errors import TokenmillError

_BOOLEANS = {
    **dict.fromkeys(("1", "true", "yes", "on"), True),
    **dict.fromkeys(("0", "false", "no", "off"), False),
}


class Parser(argparse.ArgumentParser):
    def __init__(self, **settings: Any) -> None:
        # An abbreviation that works today would break when a flag is added.
        super().__init__(allow_abbrev=False, **settings)
        self._flags: list[argparse.Action] = []
        self._intermixing = False

    def flag(self, name: str, help: str, **settings: Any) -> None:
        self._flags.append(self.add_argument(name, help=help, **settings))

    def switch(self, name: str, help: str, *, default: bool | None = False) -> None:
        """A flag that is on or off, and its --no- form."""
        self.flag(name, help, action=argparse.BooleanOptionalAction, default=default)

    def error(self, message: str) -> NoReturn:
        raise TokenmillError(f"{message} (see `{self.prog} --help`)")

    def parse_known_args(self, args: Any = None, namespace: Any = None) -> Any:
        # Intermixed parsing lets flags stand between MODEL and PROMPT. It calls this method.
        if not self._flags or self._intermixing:
            return super().parse_known_args(args, namespace)
        unset = argparse.Namespace(**dict.fromkeys(flag.dest for flag in self._flags))
        self._intermixing = True
        try:
            parsed, rest = self.parse_known_intermixed_args(args, unset)
        finally:
            self._intermixing = False
        for flag in self._flags:
            if getattr(parsed, flag.dest) is None:
                setattr(parsed, flag.dest, _from_environment(flag))
        return parsed, rest


def _from_environment(flag: argparse.Action) -> object:
    variable = f"TOKENMILL_{flag.dest.upper()}"
    if (text := os.environ.get(variable)) is None:
        return flag.default
    if isinstance(flag, argparse.BooleanOptionalAction):
        if text.lower() not in _BOOLEANS:
            raise TokenmillError(f"{variable}: {text!r} is not one of {', '.join(_BOOLEANS)}")
        return _BOOLEANS[text.lower()]
    try:
        value = flag.type(text) if callable(flag.type) else text
    except argparse.ArgumentTypeError as error:
        raise TokenmillError(f"{variable}: {error}") from None
    except ValueError:
        raise TokenmillError(f"{variable}: {text!r} is not a valid number") from None
    if flag.choices is not None and value not in flag.choices:
        raise TokenmillError(f"{variable}: {text!r} is not one of {', '.join(flag.choices)}")
    # A flag that may be repeated collects a list.
    return [value] if flag.default == [] else value


def integer(least: int, most: int | None = None) -> Callable[[str], int]:
    wanted = f"of at least {least}" if most is None else f"from {least} to {most}"

    def convert(text: str) -> int:
        if not text.isdecimal() or int(text) < least or (most is not None and int(text) > most):
            raise argparse.ArgumentTypeError(f"{text!r} is not an integer {wanted}")
        return int(text)

    return convert
