"""What these commands share: tables, the memory that a model has to fit in, and rescans."""

from argparse import Namespace
from collections.abc import Iterable, Sequence
from contextlib import suppress

from tokenmill.cli.flags import Parser, gibibytes
from tokenmill.cli.terminal import print_text
from tokenmill.options import LoadOptions, declared

_UNITS = {"year": 365 * 86400, "month": 30 * 86400, "day": 86400, "hour": 3600, "minute": 60}


def add_memory_flags(parser: Parser) -> None:
    default = declared(LoadOptions)["device"].default
    parser.flag(
        "--device",
        f"The device whose memory a model has to fit in. Default: {default}.",
        default=default,
        metavar="DEVICE",
    )
    parser.flag("--memory", "That memory's size, in GiB.", type=gibibytes, metavar="GIB")


def memory_for(args: Namespace) -> int:
    from tokenmill.devices import memory_with_cpu

    return int(args.memory or memory_with_cpu(args.device))


def rescan_in_servers() -> None:
    """Otherwise a server would go on using a loaded model that has been updated or removed."""
    from tokenmill.cli.control.client import ServerGoneError, find_servers

    for server in find_servers():
        with suppress(ServerGoneError):
            server.rescan()


def print_table(rows: Iterable[Sequence[str]]) -> None:
    """Cells are never wrapped or cut, so that a script can take a name from the first column."""
    table = [[" ".join(cell.split()) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    for row in table:
        print_text("   ".join(map(str.ljust, row, widths)).rstrip() + "\n")


def duration(seconds: float) -> str:
    """In its largest whole unit, such as "3 days"."""
    unit, length = next((each for each in _UNITS.items() if each[1] <= seconds), ("second", 1))
    count = max(int(seconds // length), 0)
    return f"{count} {unit}{'s' * (count != 1)}"


def quantity(count: int) -> str:
    """Such as 135M or 8.2B."""
    for letter, unit in (("B", 1e9), ("M", 1e6), ("K", 1e3)):
        if count >= unit:
            return f"{count / unit:.{int(count < 100 * unit)}f}{letter}"
    return str(count)
