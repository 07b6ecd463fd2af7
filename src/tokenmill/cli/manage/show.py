"""`tokenmill show`: what a model on disk is and can do."""

import os
from argparse import Namespace

from tokenmill.cli.flags import Parser
from tokenmill.cli.loading import MODEL_HELP
from tokenmill.cli.manage.common import add_memory_flags, memory_for, print_table, quantity
from tokenmill.cli.terminal import print_text
from tokenmill.errors import ModelError

SUMMARY = "Show what a model on disk is and can do."


def add_arguments(parser: Parser) -> None:
    parser.add_argument("model", metavar="MODEL", help=MODEL_HELP)
    parser.switch("--template", "Print only its chat template.")
    add_memory_flags(parser)


def execute(args: Namespace) -> None:
    from tokenmill.checkpoints import hub, open_checkpoint
    from tokenmill.library import describe
    from tokenmill.library.downloads import find_download
    from tokenmill.library.pulling import fit, gigabytes

    is_path = os.path.exists(os.path.expanduser(args.model))
    download = None if is_path else find_download(args.model)
    if not (is_path or download):
        raise ModelError(f"{args.model} is not on disk: `tokenmill pull` downloads a model")
    with hub.access(offline=True):
        info = describe(download.name if download else args.model)
    if args.template:
        if info.chat_template is None:
            raise ModelError(f"{args.model} has no chat template")
        print_text(f"{info.chat_template}\n")
        return
    memory, sampling = memory_for(args), open_checkpoint(info.path).sampling
    disk = gigabytes(download.bytes if download else info.bytes)
    if download and download.packed:
        disk += f", and {gigabytes(download.packed_bytes)} packed"
    needed = f"about {gigabytes(info.weight_bytes)} of {gigabytes(memory)}"
    facts = {
        "name": download.name if download else info.name,
        "architecture": info.architecture,
        "parameters": quantity(info.parameters),
        "context length": str(info.trained_context),
        "embedding length": str(info.width),
        "quantization": f"{info.quantization} ({info.format})",
        "capabilities": ", ".join(sorted(info.capabilities)),
        "sampling": ", ".join(f"{name} {value}" for name, value in sampling.items()),
        "disk": disk,
        "memory": f"{needed}: {fit(info.weight_bytes, memory)}",
        "path": str(info.path),
    }
    print_table(row for row in facts.items() if row[1])
