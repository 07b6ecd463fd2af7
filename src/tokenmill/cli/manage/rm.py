"""`tokenmill rm`: removes downloaded models."""

import os
from argparse import Namespace
from contextlib import suppress
from pathlib import Path

from tokenmill.cli.flags import Parser
from tokenmill.cli.manage.common import rescan_in_servers
from tokenmill.cli.terminal import print_note, print_text
from tokenmill.errors import ModelError

SUMMARY = "Remove downloaded models, with their packed weights."


def add_arguments(parser: Parser) -> None:
    parser.add_argument("models", metavar="NAME", nargs="+", help="As `list` shows it, or short.")


def execute(args: Namespace) -> None:
    from tokenmill import storage
    from tokenmill.library.downloads import remove, to_remove
    from tokenmill.library.pulling import gigabytes

    # Every other command would take such a name for the path, and not for a download.
    for name in args.models:
        if os.path.exists(os.path.expanduser(name)):
            raise ModelError(
                f"{name} is a path, and rm removes only downloads: name one as hf.co/owner/repo"
            )
    models = to_remove(args.models)
    _unload({_place(model.path) for model in models})
    in_use = any(storage.is_held(path) for model in models for path in model.packed)
    freed = remove(models)
    rescan_in_servers()
    print_text(f"Removed {', '.join(each.name for each in models)}: {gigabytes(freed)} freed\n")
    if in_use:
        print_note("Another process has its packed weights open, and frees them when it ends.")


def _unload(paths: set[Path]) -> None:
    from tokenmill.cli.control.client import ServerGoneError, find_servers

    for server in find_servers():
        with suppress(ServerGoneError):
            for model in server.models():
                if model.path and _place(Path(model.path)) in paths:
                    if model.requests or model.status == "loading":
                        print_note(f"Waiting until {server.url} is done with {model.name}...")
                    server.unload(model.name)


def _place(path: Path) -> Path:
    """Only the folder is resolved, since a GGUF file is a link to a blob that others may share."""
    return path.parent.resolve() / path.name
