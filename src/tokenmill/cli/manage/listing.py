"""`tokenmill list`: the downloaded models, and what they take on disk."""

import time
from argparse import Namespace

from tokenmill.cli.flags import Parser
from tokenmill.cli.manage.common import duration, print_table
from tokenmill.cli.terminal import print_note

SUMMARY = "List the downloaded models, with what each takes on disk."


def add_arguments(parser: Parser) -> None:
    parser.add_argument("text", metavar="TEXT", nargs="?", default="", help="Part of their names.")


def execute(args: Namespace) -> None:
    from tokenmill.library.downloads import list_stored, total_bytes, unreadable
    from tokenmill.library.pulling import gigabytes

    stored = list_stored()
    models = [each for each in stored if args.text.lower() in each.name.lower()]
    rows = [["NAME", "SIZE", "FILES", "PACKED", "MODIFIED", ""]]
    for model in sorted(models, key=lambda each: -each.modified):
        files, packed = model.bytes, model.packed_bytes
        sizes = (gigabytes(size) if size else "-" for size in (files + packed, files, packed))
        age = f"{duration(time.time() - model.modified)} ago"
        rows.append([model.name, *sizes, age, "" if model.complete else "incomplete"])
    print_table(rows)
    for problem in unreadable():
        print_note(f"Not listed: {problem}")
    if not stored:
        print_note("There are none yet. `tokenmill search WORD` finds one to pull.")
    elif len(models) > 1:
        print_note(f"{len(models)} models take {gigabytes(total_bytes(models))}.")
