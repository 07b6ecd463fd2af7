"""What the commands show: answers on stdout, and all else on stderr."""

import errno
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from typing import TYPE_CHECKING, Self

if TYPE_CHECKING:
    from tokenmill.cli.markdown import LiveMarkdown

# Control characters are removed from output, since a prompt could make the model write terminal
# escape sequences.
_CONTROLS = dict.fromkeys({*range(0x20), *range(0x7F, 0xA0)} - {ord("\n"), ord("\t")})
_WAIT_SECONDS = 0.5  # A prompt that takes longer gets a progress bar.


def print_text(text: str) -> None:
    try:
        sys.stdout.write(text.translate(_CONTROLS) if sys.stdout.isatty() else text)
        sys.stdout.flush()
    except OSError as error:
        if sys.platform == "win32" and error.errno == errno.EINVAL:  # its code for a closed pipe
            raise BrokenPipeError from error
        raise


class AnswerPrinter:
    """Shows one answer as it streams. Its reasoning goes to stderr, dimmed on a terminal."""

    def __init__(self, markdown: bool, before: str = "") -> None:
        """`before` is the text that the answer continues, which may end inside a block."""
        self._renders = markdown and sys.stdout.isatty()
        self._markdown: LiveMarkdown | None = None
        self._bar, self._before = ExitStack(), before
        self._reasoning = self._wrote = False

    def prompt_progress(self) -> Callable[[int, int], None] | None:
        """The callback of a progress bar for a long prompt. The bar goes when the answer starts."""
        bar = progress_bar("Reading the prompt", counts=True, after=_WAIT_SECONDS)
        return self._bar.enter_context(bar)

    def show(self, reasoning: str, text: str) -> None:
        self._bar.close()
        if reasoning:
            self._end_markdown()
            shown = reasoning.translate(_CONTROLS)
            sys.stderr.write(f"\x1b[2m{shown}\x1b[0m" if sys.stderr.isatty() else shown)
            sys.stderr.flush()
            self._reasoning = True
        if text:
            if self._reasoning:
                print_note("\n")
                self._reasoning = False
            self._write(text)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, failure: object, *_: object) -> None:
        self._bar.close()
        if self._markdown:
            self._end_markdown()
        elif self._wrote or not failure:
            print_text("\n")

    def _write(self, text: str) -> None:
        if not self._renders:
            self._wrote = True
            print_text(text)
            return
        from tokenmill.cli.markdown import LiveMarkdown  # A pipe never imports rich.

        self._markdown = self._markdown or LiveMarkdown(self._before.translate(_CONTROLS))
        self._markdown.write(text.translate(_CONTROLS))

    def _end_markdown(self) -> None:
        if self._markdown:
            self._markdown.close()
        self._markdown = None


def print_note(note: str) -> None:
    print(note.translate(_CONTROLS), file=sys.stderr)


def print_error(error: Exception) -> None:
    print_note(f"error: {error}")


@contextmanager
def progress_bar(
    title: str, *, counts: bool = False, after: float = 0
) -> Iterator[Callable[[int, int], None] | None]:
    """Yield a callback `(done, total)` that draws a bar, or None if stderr is not a terminal.

    The amounts are bytes unless `counts` is set. The bar appears only `after` so many seconds.
    """
    due = time.monotonic() + after
    with ExitStack() as stack:

        @cache
        def start() -> Callable[[int, int], None]:
            from rich.console import Console
            from rich.progress import DownloadColumn, MofNCompleteColumn, Progress

            amount = MofNCompleteColumn() if counts else DownloadColumn()
            columns = (*Progress.get_default_columns(), amount)
            bar = Progress(*columns, console=Console(stderr=True), transient=True)
            task = stack.enter_context(bar).add_task(title, total=None)
            return lambda done, total: bar.update(task, completed=done, total=total)

        def report(done: int, total: int) -> None:
            if time.monotonic() >= due:
                start()(done, total)

        yield report if sys.stderr.isatty() else None


@contextmanager
def long_progress(title: str) -> Iterator[Callable[[int, int], None]]:
    """As `progress_bar`, for work that may take hours: a log gets a line each minute instead."""
    due = time.monotonic() + 60

    def log(done: int, total: int) -> None:
        nonlocal due
        if time.monotonic() >= due:
            due = time.monotonic() + 60
            print_note(f"{title}: {done} of {total}")

    with progress_bar(title, counts=True) as draw:
        yield draw or log
