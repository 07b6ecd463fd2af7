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
        self._reasoning: list[str] = []
        self._content: list[str] = []
        self._calls: list[tuple[str | None, str | None, list[str]]] = []  # id, name, arguments
        self._space: list[str] = []  # Held back, since a marker may follow it.
        self.held = 0
        """How much whitespace may yet turn out to be content."""
        self._after_marker = False
        self._has_content = False

    def take_spans(self, *, last: bool) -> list[tuple[int, str]]:
        """In place of `take`: the new content, and where each piece starts in the model's text."""
        spans = self._spans
        if last and self.held:
            spans.append((self._said - self.held, "".join(self._space)))
        self.take(last=last)
        return spans

    def take(self, *, last: bool) -> Parsed:
        """What is new."""
        calls = [
            ToolCallDelta(index, "".join(arguments), id, name)
            for index, (id, name, arguments) in enumerate(
                self._calls, self.calls - len(self._calls)
            )
        ]
        parsed = Parsed(
            "".join(self._reasoning), "".join(self._content + self._space * last), calls
        )
        self._reasoning, self._content, self._calls, self._spans = [], [], [], []
        return parsed

    def marker(self, *, trim: bool = True) -> None:
        """`trim` says that the whitespace after it is no part of what follows."""
        self._space, self.held, self._after_marker = [], 0, trim

    def think(self, text: str) -> None:
        self._reasoning.append(self._trimmed(text, hold=True))

    def say(self, text: str, *, read: bool = False) -> None:
        """`text` starts at the present position, or ends there if it has been `read`."""
        self._said = self._position() + (0 if read else len(text))
        resumes = self._after_marker and self._has_content
        if text := self._trimmed(text, hold=self._may_call):
            self._content.append("\n" + text if resumes else text)
            self._has_content = True
            self._spans.append((self._said - self.held - len(text), text))

    def say_verbatim(self, text: str) -> None:
        self._content.append(text)

    def open_call(self, name: str) -> None:
        self.marker()
        self._calls.append((f"call_{os.urandom(12).hex()}", name, []))
        self.calls += 1
        self.in_call = True

    def arguments(self, text: str) -> None:
        if not self._calls:
            self._calls.append((None, None, []))
        self._calls[-1][2].append(text)

    def close_call(self) -> None:
        self.in_call = False

    def _trimmed(self, text: str, *, hold: bool) -> str:
        if self._after_marker:
            text = text.lstrip()
            self._after_marker = not text
        kept = text.rstrip() if hold else text
        space = text[len(kept) :]
        if kept:
            kept, self._space, self.held = "".join([*self._space, kept]), [], 0
        if space:
            self._space.append(space)
            self.held += len(space)
        return kept
