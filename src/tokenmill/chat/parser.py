"""Splits what a model writes into reasoning, content and tool calls, as it streams."""

from collections.abc import Sequence
from contextlib import suppress

from tokenmill.chat.dialects import Dialect
from tokenmill.chat.reasoning import WRAP_UP, Phase, Tags
from tokenmill.chat.reply import Parsed, Reply
from tokenmill.chat.scanner import Ended, Reading, Scanner
from tokenmill.chat.tools import Tool


class ReplyParser:
    """For one choice. With `structured`, a marker within the content is content."""

    def __init__(
        self,
        dialect: Dialect,
        tools: Sequence[Tool],
        tags: Tags | None = None,
        phase: Phase = "before",
        format: str = "auto",
        *,
        structured: bool = False,
    ) -> None:
        self._scanner, self._reply = Scanner(), Reply(may_call=bool(tools))
        self._format = format
        self._texts: list[str] = []
        self._reasoned = 0  # characters
        body = dialect.read(self._scanner, self._reply, {t.name: t for t in tools}, structured)
        self._reading = self._read(tags, phase, body)

    def push(self, text: str, *, last: bool = False) -> Parsed:
        self._texts.append(text)
        self._scanner.feed(text)
        self._scanner.ended = last
        next(self._reading, None)
        return self._reply.take(last=last)

    @property
    def called(self) -> bool:
        """Whether there are calls, and the last of them is complete."""
        return self._reply.calls > 0 and not self._reply.in_call

    @property
    def reasoning_bytes(self) -> int:
        """How much of the output was reasoning, with its tags."""
        return len("".join(self._texts)[: self._reasoned].encode())

    def _read(self, tags: Tags | None, phase: Phase, body: Reading[None]) -> Reading[None]:
        scanner = self._scanner
        if tags and phase == "before":
            scanner.mark()
            if (yield from scanner.accept(tags.open)):
                scanner.unmark()
                phase = "inside"
            else:
                scanner.rewind()
        if tags and phase == "inside":
            yield from self._read_reasoning(tags)
        with suppress(Ended):
            yield from body

    def _read_reasoning(self, tags: Tags) -> Reading[None]:
        reply, in_content = self._reply, self._format in ("none", "deepseek-legacy")

        def emit(text: str) -> None:
            if in_content:
                reply.say_verbatim(text)
            if self._format != "none":
                reply.think(text)

        self._reasoned = 1 << 62
        reply.marker()
        reply.say_verbatim(tags.open * in_content)
        closed = yield from self._scanner.until((tags.close, WRAP_UP + tags.close), emit)
        self._reasoned = self._scanner.position
        reply.marker()
        if closed and in_content:
            reply.say_verbatim(tags.close)
