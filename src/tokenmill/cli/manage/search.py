"""`tokenmill search`: finds models on the hub, and tells which fit this machine."""

from argparse import Namespace

from tokenmill.cli.flags import Parser, integer
from tokenmill.cli.manage.common import add_memory_flags, memory_for, print_table, quantity
from tokenmill.cli.terminal import print_note
from tokenmill.errors import ModelError

SUMMARY = "Find models on the Hugging Face hub, and see which fit this machine."


def add_arguments(parser: Parser) -> None:
    parser.add_argument(
        "words",
        metavar="WORD",
        nargs="+",
        help="Part of a name. A whole owner/repo, or its URL, lists each of its quantizations.",
    )
    parser.flag(
        "--limit",
        "The most repositories. Default: 20.",
        type=integer(1, 100),
        default=20,
        metavar="N",
    )
    add_memory_flags(parser)


def execute(args: Namespace) -> None:
    from tokenmill.library import pulling
    from tokenmill.library.downloads import list_downloads
    from tokenmill.library.pulling import gigabytes

    words, memory = " ".join(args.words), memory_for(args)
    if "/" in words:
        found = sorted(pulling.models_at(words), key=lambda model: model.bytes)
    else:
        repositories = pulling.search(words, args.limit)
        found = [pulling.best_fit(models, memory) or models[0] for models in repositories]
    if not found:
        raise ModelError(f"the hub has no supported model with {words!r} in its name")
    on_disk = {each.name for each in list_downloads()}
    rows = [("NAME", "PARAMETERS", "SIZE", "MEMORY", "FIT", "DOWNLOADS", "NOTE")]
    for model in found:
        name, needed = str(model.name), pulling.memory_needed(model)
        rows.append(
            (
                name,
                quantity(model.parameters) if model.parameters else "-",
                gigabytes(model.bytes),
                gigabytes(needed),
                pulling.fit(needed, memory) if pulling.is_supported(model) else "unsupported",
                quantity(model.repo.downloads or 0),
                "on disk" if name in on_disk else "gated" if model.repo.gated else "",
            )
        )
    print_table(rows)
    print_note(f"FIT is for {gigabytes(memory)} of memory. `tokenmill pull NAME` downloads one.")
