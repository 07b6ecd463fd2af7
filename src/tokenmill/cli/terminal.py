"""What the commands show: answers on stdout, and all else on stderr."""

import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache

# A terminal obeys these, and a model writes whatever its prompt leads it to.
_CONTROLS = dict.fromkeys({*range(0x20), *range(0x7F, 0xA0)} - {ord("\n"), ord("\t")})


def print_text(text: str) -> None:
    sys.stdout.write(text.translate(_CONTROLS) if sys.stdout.isatty() else text)
    sys.stdout.flush()


class AnswerPrinter:
    """Shows one answer as it streams. Its reasoning goes to stderr, dimmed on a terminal."""

    def __init__(self) -> None:
        self._reasoning = False

    def show(self, reasoning: str, text: str) -> None:
        if reasoning:
            shown = reasoning.translate(_CONTROLS)
            sys.stderr.write(f"\x1b[2m{shown}\x1b[0m" if sys.stderr.isatty() else shown)
            sys.stderr.flush()
            self._reasoning = True
        if text:
            if self._reasoning:
                print_note("\n")
                self._reasoning = False
            print_text(text)


def print_note(note: str) -> None:
    print(note.translate(_CONTROLS), file=sys.stderr)


def print_error(error: Exception) -> None:
    print_note(f"error: {error}")


@contextmanager
def progress_bar(title: str) -> Iterator[Callable[[int, int], None] | None]:
    """A callback for bytes done and their total. The bar appears with its first call."""
    with ExitStack() as stack:

        @cache
        def start() -> Callable[[int, int], None]:
            from rich.console import Console
            from rich.progress import DownloadColumn, Progress

            columns = (*Progress.get_default_columns(), DownloadColumn())
            bar = Progress(*columns, console=Console(stderr=True), transient=True)
            task = stack.enter_context(bar).add_task(title)
            return lambda done, total: bar.update(task, completed=done, total=total)

        yield (lambda done, total: start()(done, total)) if sys.stderr.isatty() else None
