"""`tokenmill cache`: shows and clears all that we keep on disk."""

import shutil
from argparse import Namespace
from contextlib import suppress
from pathlib import Path

from tokenmill import storage
from tokenmill.cli.flags import Parser
from tokenmill.cli.terminal import print_text
from tokenmill.errors import TokenmillError

SUMMARY = "Show or clear what tokenmill keeps on disk."


def add_arguments(parser: Parser) -> None:
    parser.add_argument("action", nargs="?", choices=("show", "clear"), default="show")
    parser.add_argument(
        "kinds", nargs="*", metavar="KIND", help=f"{', '.join(storage.KINDS)} (default: all)"
    )


def execute(args: Namespace) -> None:
    if unknown := [kind for kind in args.kinds if kind not in storage.KINDS]:
        raise TokenmillError(f"{unknown[0]!r} is not one of {', '.join(storage.KINDS)}")
    folders = {kind: storage.cache_folder(kind) for kind in args.kinds or storage.KINDS}
    sizes = {kind: _sizes(folder) for kind, folder in folders.items()}
    total = _amount(sum(map(sum, sizes.values())))
    if args.action == "clear":
        for folder in folders.values():
            _clear(folder)
        print_text(f"Cleared {total} from {storage.cache_root()}\n")
        return
    print_text(f"{storage.cache_root()}\n")
    for kind, files in sizes.items():
        print_text(f"{kind:<12}{_amount(sum(files)):>11}{len(files):>7} files  ")
        print_text(f"{storage.KINDS[kind]}\n")
    print_text(f"{'total':<12}{total:>11}\n")


def _sizes(folder: Path) -> list[int]:
    sizes = []
    for path in folder.rglob("*"):
        with suppress(OSError):  # A running model may have removed it.
            if not path.is_symlink() and path.is_file():
                sizes.append(path.stat().st_size)
    return sizes


def _clear(folder: Path) -> None:
    """The folder itself stays: it may be a link or a mount that leads to a larger disk."""
    for path in folder.glob("*"):
        try:
            if path.is_dir() and not path.is_symlink():
                shutil.rmtree(path)
            else:
                path.unlink(missing_ok=True)
        except OSError as error:
            raise TokenmillError(f"cannot remove {path}: {error.strerror}") from None


def _amount(size: int) -> str:
    return f"{size / 2**30:.2f} GiB" if size >= 2**30 else f"{size / 2**20:.1f} MiB"
