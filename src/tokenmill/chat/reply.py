"""Collects what a parser finds, and keeps the whitespace around markers out of it."""

import os
from collections.abc import Callable
from typing import NamedTuple

from tokenmill.chat.calls import ToolCallDelta


class Parsed(NamedTuple):
    reasoning: str
    content: str
    calls: list[ToolCallDelta]


class Reply:
    def __init__(self, position: Callable[[], int], *, may_call: bool) -> None:
        """`position` tells how much of the model's text has been read."""
        self._position = position
        self._spans: list[tuple[int, str]] = []
        self._said = 0  # where the latest content ends, with the whitespace that is held back
        self.calls = 0
        self.in_call = False
        self._may_call = may_call
        self._reasoning = self._content = ""
        self._pieces: list[ToolCallDelta] = []
        self._space = ""  # Held back, since a marker may follow it.
        self._after_marker = False
        self._has_content = False

    @property
    def held(self) -> int:
        """How much whitespace may yet turn out to be content."""
        return len(self._space)

    def take_spans(self, *, last: bool) -> list[tuple[int, str]]:
        """In place of `take`: the new content, and where each piece starts in the model's text."""
        spans = self._spans + [(self._said - self.held, self._space)] * (last and self.held > 0)
        self.take(last=last)
        return spans

    def take(self, *, last: bool) -> Parsed:
        """What is new."""
        parsed = Parsed(self._reasoning, self._content + self._space * last, self._pieces)
        self._reasoning, self._content, self._pieces, self._spans = "", "", [], []
        return parsed

    def marker(self, *, trim: bool = True) -> None:
        """`trim` says that the whitespace after it is no part of what follows."""
        self._space, self._after_marker = "", trim

    def think(self, text: str) -> None:
        self._reasoning += self._trimmed(text, hold=True)

    def say(self, text: str, *, read: bool = False) -> None:
        """`text` starts at the present position, or ends there if it has been `read`."""
        self._said = self._position() + (0 if read else len(text))
        resumes = self._after_marker and self._has_content
        if text := self._trimmed(text, hold=self._may_call):
            self._content += "\n" + text if resumes else text
            self._has_content = True
            self._spans.append((self._said - self.held - len(text), text))

    def say_verbatim(self, text: str) -> None:
        self._content += text

    def open_call(self, name: str) -> None:
        self.marker()
        self._pieces.append(ToolCallDelta(self.calls, "", f"call_{os.urandom(12).hex()}", name))
        self.calls += 1
        self.in_call = True

    def arguments(self, text: str) -> None:
        last = self._pieces.pop() if self._pieces else ToolCallDelta(self.calls - 1, "")
        self._pieces.append(ToolCallDelta(last.index, last.arguments + text, last.id, last.name))

    def close_call(self) -> None:
        self.in_call = False

    def _trimmed(self, text: str, *, hold: bool) -> str:
        if self._after_marker:
            text = text.lstrip()
            self._after_marker = not text
        text = self._space + text
        kept = text.rstrip() if hold else text
        self._space = text[len(kept) :]
        return kept
