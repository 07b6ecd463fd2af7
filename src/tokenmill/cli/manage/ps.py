"""`tokenmill ps`: the models that this user's servers have in memory."""

import time
from argparse import Namespace

from tokenmill.cli.flags import Parser
from tokenmill.cli.manage.common import duration, print_table
from tokenmill.cli.terminal import print_note

SUMMARY = "List the models that your running server has in memory."


def add_arguments(parser: Parser) -> None:
    """It has none."""


def execute(args: Namespace) -> None:
    from tokenmill.cli.control.client import find_servers
    from tokenmill.library.pulling import gigabytes

    rows = [["NAME", "SIZE", "DEVICE", "CONTEXT", "REQUESTS", "UNTIL", "SERVER"]]
    for server in (servers := find_servers()):
        for model in server.models():
            if model.status == "loading":
                rows.append([model.name, *"----", "loading", server.url])
            elif model.status == "loaded":
                left = model.expires and duration(model.expires - time.time())
                until = f"{left} from now" if left else "forever"
                counts = str(model.ctx_size), str(model.requests)
                size = gigabytes(model.memory_bytes)
                rows.append([model.name, size, model.device, *counts, until, server.url])
    print_table(rows)
    if not servers:
        print_note("No server of yours is running: `tokenmill serve` starts one.")
