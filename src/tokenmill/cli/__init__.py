"""The `tokenmill` command. Each subcommand is a module with `add_arguments` and `execute`.

These modules import little at their top, so that no command waits for another's libraries.
"""

import argparse
import io
import logging
import os
import sys
from collections.abc import Sequence
from typing import Any

from tokenmill.cli import batch, bench, cache, cluster, devices, manage, perplexity, run, serve
from tokenmill.cli.flags import Parser
from tokenmill.cli.terminal import print_error
from tokenmill.errors import TokenmillError
from tokenmill.version import __version__

_COMMANDS = {"run": run, "serve": serve, "cluster": cluster, "bench": bench, "cache": cache}
_COMMANDS |= {"batch": batch, "perplexity": perplexity, "devices": devices} | manage.COMMANDS
_ALIASES = {"list": ["ls"]}


def main(argv: Sequence[str] | None = None) -> int:
    for stream in sys.stdout, sys.stderr:
        # On Windows a pipe or a file would get a code page, which lacks most of what models write.
        if sys.platform == "win32" and isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(encoding="utf-8", errors=stream.errors)
    logging.basicConfig(format="%(message)s")
    try:
        args = _parser().parse_args(argv)
        _COMMANDS[args.command].execute(args)
    except TokenmillError as error:
        print_error(error)
        return 1
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:
        # The reader has closed the pipe, as `head` does. Python's final flush must not fail too.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    return 0


def _parser() -> Parser:
    parser = Parser(prog="tokenmill", description="Run and serve language models.")
    parser.add_argument("--version", action="version", version=f"tokenmill {__version__}")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)
    parser.add_argument(
        "--completion",
        action=_PrintCompletionScript,
        const=commands.choices,
        choices=("bash", "zsh", "fish", "tcsh"),
        metavar="SHELL",
        help="Print a completion script for bash, zsh, fish or tcsh.",
    )
    for name, module in _COMMANDS.items():
        command = commands.add_parser(
            name,
            aliases=_ALIASES.get(name, []),
            help=module.SUMMARY,
            description=module.SUMMARY,
            epilog="Every flag has a variable: --ctx-size is TOKENMILL_CTX_SIZE. The flag wins.",
        )
        command.set_defaults(command=name)  # and not the alias that was typed
        module.add_arguments(command)
    return parser


class _PrintCompletionScript(argparse.Action):
    """Its `const` has the commands' parsers, by name."""

    def __call__(self, parser: argparse.ArgumentParser, _: Any, shell: Any, *__: Any) -> None:
        import shtab

        for command in self.const.values():
            for argument in command.arguments:
                if str(argument.metavar).startswith(("MODEL", "PATH", "FILE")):
                    argument.complete = shtab.FILE
        print(shtab.complete(parser, shell))
        parser.exit()
