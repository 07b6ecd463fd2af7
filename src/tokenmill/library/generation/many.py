"""Runs many prompts in one batch, and yields their answers in order."""

import sys
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sized
from contextlib import ExitStack, contextmanager
from itertools import islice

from tokenmill.errors import RequestError
from tokenmill.library.generation.results import Answer
from tokenmill.library.generation.streams import Stream
from tokenmill.options import Prompt

AHEAD = 256
"""The most prompts that have started and not been yielded: enough to keep the batch full behind a
long answer, while the input may be endless."""


def answers(
    start: Callable[[Prompt], Stream], prompts: Iterable[Prompt], progress: bool
) -> Generator[Answer, None, None]:
    """An error is raised in its prompt's place, so every answer before it is still yielded."""
    started: deque[Stream] = deque()
    done = 0
    waiting, failure = enumerate(prompts), None
    total = len(prompts) if isinstance(prompts, Sized) else None
    try:
        with ExitStack() as bar:
            advance = bar.enter_context(_progress_bar(total, progress))
            while True:
                try:
                    for index, prompt in islice(waiting, 0 if failure else AHEAD - len(started)):
                        started.append(_start(start, prompt, index))
                except Exception as error:  # of a prompt, or of the caller's iterator
                    failure = error
                if not started:
                    break
                answer = started[0].answer()
                started.popleft().close()
                advance()
                if (done := done + 1) == total:
                    bar.close()  # A caller such as `zip` never asks for more.
                yield answer
    finally:
        for stream in started:
            stream.close()
    if failure:
        raise failure


def _start(start: Callable[[Prompt], Stream], prompt: Prompt, index: int) -> Stream:
    try:
        return start(prompt)
    except RequestError as error:
        error.args = (f"prompts[{index}]: {error}",)
        raise


@contextmanager
def _progress_bar(total: int | None, wanted: bool) -> Iterator[Callable[[], None]]:
    from rich.console import Console
    from rich.progress import MofNCompleteColumn, Progress

    # What the caller prints passes through this console, which must not style it or wrap it.
    console = Console(stderr=True, markup=False, emoji=False, highlight=False, soft_wrap=True)
    with Progress(
        *Progress.get_default_columns(),
        MofNCompleteColumn(),
        console=console,
        refresh_per_second=2,  # A thread that wakes takes a core from the kernels.
        # What the caller prints goes above the bar, unless it is meant for a file or a pipe.
        redirect_stdout=bool(sys.stdout and sys.stdout.isatty()),
        disable=not (wanted and (console.is_terminal or console.is_jupyter)),
    ) as bar:
        task = bar.add_task("Generating", total=total)
        yield lambda: bar.advance(task)
