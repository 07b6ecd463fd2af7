"""`tokenmill --completion SHELL`: a script with which the shell completes commands and flags."""

import argparse
from typing import Any

_PATHS = ("MODEL", "PATH", "FILE")


def add_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--completion",
        action=_PrintScript,
        choices=("bash", "zsh", "fish", "tcsh"),
        metavar="SHELL",
        help="print a completion script for bash, zsh, fish or tcsh",
    )


class _PrintScript(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, _: Any, shell: Any, *__: Any) -> None:
        import shtab

        _mark_paths(parser, shtab.FILE)
        print(shtab.complete(parser, shell))
        parser.exit()


def _mark_paths(parser: argparse.ArgumentParser, mark: object) -> None:
    for action in parser._actions:
        if str(action.metavar).startswith(_PATHS):
            vars(action)["complete"] = mark
        for command in action.choices.values() if isinstance(action.choices, dict) else ():
            _mark_paths(command, mark)
