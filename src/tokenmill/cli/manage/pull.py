"""`tokenmill pull`: downloads or updates models."""

import os
from argparse import Namespace

from tokenmill.cli.flags import Parser
from tokenmill.cli.manage.common import add_memory_flags, memory_for, rescan_in_servers
from tokenmill.cli.terminal import print_note, print_text, progress_bar
from tokenmill.errors import ModelError

SUMMARY = "Download a model from the Hugging Face hub, or update it."


def add_arguments(parser: Parser) -> None:
    parser.add_argument(
        "models", metavar="NAME", nargs="+", help="owner/repo[@REVISION][:QUANT], or its URL."
    )
    parser.switch("--force", "Download a model even if it is larger than the memory.")
    add_memory_flags(parser)


def execute(args: Namespace) -> None:
    for name in args.models:
        _pull(name, memory_for(args), force=args.force)


def _pull(name: str, memory: int, *, force: bool) -> None:
    from tokenmill.library.downloads import list_stored
    from tokenmill.library.pulling import PlannedPull

    if os.path.exists(os.path.expanduser(name)):
        raise ModelError(f"{name} is a path here, and runs as it is. The hub's is hf.co/{name}")
    plan = PlannedPull(name, memory)
    plan.check(force=force)
    if plan.bytes:
        print_note(f"{plan.name}: {plan.summary}.")
    before = list_stored()
    with progress_bar("Downloading") as on_progress:
        plan.download(on_progress or (lambda done, total: None))
    plan.verify()
    rescan_in_servers()
    state = "ready" if plan.bytes else "up to date"
    print_text(f"{plan.name} is {state}: tokenmill run {plan.name}\n")
    names, paths = {plan.name, *(each.name for each in before)}, {each.path for each in before}
    for each in list_stored():
        if each.path in paths and each.name not in names:  # The update has taken its name.
            print_note(f"The earlier version is kept until you run: tokenmill rm {each.name}")
