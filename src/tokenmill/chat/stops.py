"""Lets stop strings match only in an answer's content: not in reasoning, calls or markers."""

from collections.abc import Callable

from tokenmill.chat.parser import ReplyParser
from tokenmill.text import StopMatcher


class ContentStops:
    """For one choice. It takes and gives the model's raw text, and parses it on the way.

    It runs in the engine's step, so that tokens, logprobs and usage end where the text does.
    """

    def __init__(self, new_parser: Callable[[], ReplyParser], matcher: StopMatcher) -> None:
        self._parser, self._matcher = new_parser(), matcher
        self._held: list[str] = []
        # These are places in the raw text.
        self._received = self._released = 0
        self._fed = 0  # the end of the content that the matcher has seen
        self._clear = 0  # the end of what it has given back
        self.matched: str | None = None

    def push(self, text: str) -> str:
        return "" if self.matched is not None else self._read(text, last=False)

    def flush(self) -> str:
        return "" if self.matched is not None else self._read("", last=True)

    def _read(self, text: str, *, last: bool) -> str:
        self._held.append(text)
        self._received += len(text)
        for start, content in self._parser.push_for_content(text, last=last):
            self._skip_to(start)
            self._fed += len(content)
            self._clear += len(self._matcher.push(content))
            if self._matcher.matched is not None:
                self.matched = self._matcher.matched
                return self._release()
        self._skip_to(self._received if last else self._parser.settled)
        if last:
            self._clear = self._fed
        return self._release()

    def _skip_to(self, place: int) -> None:
        """Pass over what is not content. No stop string reaches across it."""
        if place > self._fed:
            self._matcher.flush()
            self._clear = self._fed = place

    def _release(self) -> str:
        count, self._released = self._clear - self._released, self._clear
        if not count:
            return ""
        held = "".join(self._held)
        self._held = [held[count:]]
        return held[:count]
