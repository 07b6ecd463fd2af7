"""`tokenmill stop`: unloads a model from this user's servers."""

import os
from argparse import Namespace
from typing import TYPE_CHECKING

from tokenmill.cli.flags import Parser
from tokenmill.cli.terminal import print_text
from tokenmill.errors import ModelError

if TYPE_CHECKING:
    from tokenmill.cli.control.client import ServedModel

SUMMARY = "Unload a model from your running server, once its open requests have ended."


def add_arguments(parser: Parser) -> None:
    parser.add_argument("model", metavar="MODEL", help="As `ps` shows it, or short.")


def execute(args: Namespace) -> None:
    from tokenmill.cli.control.client import find_servers

    if not (servers := find_servers()):
        raise ModelError("no server of yours is running, so no model is loaded")
    offered = [(server, model) for server in servers for model in server.models()]
    meant = _named(args.model, [model for _, model in offered])
    running = [each for each in offered if each[1] in meant and each[1].status != "unloaded"]
    if not running:
        raise ModelError(f"{args.model} is not loaded: `tokenmill ps` lists what is")
    if len(names := {model.name for _, model in running}) > 1:
        raise ModelError(f"{args.model} could be any of {', '.join(sorted(names))}: name one")
    for server, model in running:
        server.unload(model.name)
        print_text(f"Stopped {model.name} at {server.url}\n")


def _named(name: str, models: list["ServedModel"]) -> list["ServedModel"]:
    from tokenmill.checkpoints.model_names import matching

    def names(model: "ServedModel") -> set[str]:
        own = [model.name, *model.aliases]
        return {*map(str.lower, own), *([os.path.realpath(model.path)] if model.path else [])}

    exact = {name.lower(), os.path.realpath(os.path.expanduser(name))}
    if found := [model for model in models if names(model) & exact]:
        return found
    close = matching(name, (each for model in models for each in names(model)))
    return [model for model in models if names(model).intersection(close)]
