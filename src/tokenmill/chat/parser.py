"""Splits what a model writes into reasoning, content and tool calls, as it streams."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from itertools import accumulate

from tokenmill.chat.dialects import Dialect
from tokenmill.chat.reasoning import WRAP_UP, Phase, Tags
from tokenmill.chat.reply import Parsed, ReplyBuilder
from tokenmill.chat.scanner import Ended, Reading, Scanner
from tokenmill.chat.tools import Tool
from tokenmill.text import StopMatcher


class ReplyParser:
    """Parses the output of one choice."""

    def __init__(
        self,
        dialect: Dialect,
        tools: Sequence[Tool],
        tags: Tags | None = None,
        phase: Phase = "before",
        format: str = "auto",
        *,
        structured: bool = False,
        resumed: bool = False,
        budgeted: bool = False,
        gap: str | None = None,
    ) -> None:
        """`phase` is where the prompt ends, and `format` is the `reasoning_format`.

        With `structured` output, a marker inside the content is part of the content. `resumed` says
        that the prompt holds the start of the reasoning. `budgeted` says that the engine may force
        `WRAP_UP`. If `gap` is given, exactly that whitespace follows the reasoning, and any more is
        content.
        """
        self._scanner = scanner = Scanner()
        self._reply = ReplyBuilder(lambda: scanner.position, may_call=bool(tools))
        self._format, self._resumed, self._budgeted, self._gap = format, resumed, budgeted, gap
        self._texts: list[str] = []
        self._reasoning_end = 0  # in characters of output
        self._early_calls = (dialect.early_call,) if tools and dialect.early_call else ()
        body = dialect.read(self._scanner, self._reply, {t.name: t for t in tools}, structured)
        self._reading = self._read(tags, phase, body)

    def push(self, text: str, *, last: bool = False) -> Parsed:
        """Parse the next piece of output, and return what is new."""
        self._texts.append(text)
        self._advance(text, last)
        return self._reply.take(last=last)

    def push_for_content(self, text: str, *, last: bool = False) -> list[tuple[int, str]]:
        """Like `push`, but returns only new content, with each piece's offset in the output."""
        self._advance(text, last)
        return self._reply.take_spans(last=last)

    @property
    def settled(self) -> int:
        """An offset in the output before which no more content will be found."""
        return 0 if self._scanner.marked else self._scanner.position - self._reply.held

    @property
    def called(self) -> bool:
        """Whether there are calls, and the last of them is complete."""
        return self._reply.calls > 0 and not self._reply.in_call

    @property
    def reasoning_bytes(self) -> int:
        """How many bytes of the output were reasoning, with its tags."""
        return len("".join(self._texts)[: self._reasoning_end].encode())

    def _advance(self, text: str, last: bool) -> None:
        self._scanner.feed(text)
        self._scanner.ended = last
        next(self._reading, None)

    def _read(self, tags: Tags | None, phase: Phase, body: Reading[None]) -> Reading[None]:
        scanner = self._scanner
        if tags and phase == "before":
            scanner.mark()
            if (yield from scanner.accept(tags.open.lstrip())):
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
        scanner, wrap_up = self._scanner, WRAP_UP + tags.close

        def emit(text: str) -> None:
            if self._budgeted and scanner.ends_after(text):  # It may end within `WRAP_UP`.
                text = _without_start_of(wrap_up, text)
            if in_content:
                reply.add_verbatim(text)
            if self._format != "none":
                reply.add_reasoning(text)

        self._reasoning_end = 1 << 62  # Until the reasoning closes, all of the output counts.
        if not self._resumed:
            reply.marker()
            reply.add_verbatim(tags.open * in_content)
        closed = yield from scanner.until((tags.close, wrap_up, *self._early_calls), emit)
        if closed and closed in self._early_calls:
            scanner.unread(closed)
        self._reasoning_end = scanner.position
        reply.marker(trim=self._gap is None)
        if closed and in_content:
            reply.add_verbatim(tags.close)
        if self._gap and closed not in self._early_calls:  # The answer may be cut off within it.
            yield from scanner.accept_here(*accumulate(self._gap))


class ContentStops:
    """Lets stop strings match only in a choice's content: not in reasoning, calls or markers.

    It takes and returns the model's raw text, and parses it to find the content. It runs in the
    engine's step, so that tokens, logprobs and usage end where the text does.
    """

    def __init__(self, new_parser: Callable[[], ReplyParser], matcher: StopMatcher) -> None:
        self._parser, self._matcher = new_parser(), matcher
        self._held: list[str] = []
        # These four are offsets in the raw text.
        self._received = self._released = 0
        self._fed = 0  # the end of the content that the matcher has seen
        self._clear = 0  # the end of the text that cannot be part of a stop string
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
        """Skip text that is not content. A stop string cannot match across it."""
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


def _without_start_of(word: str, text: str) -> str:
    """`text` without the beginning of `word` that it ends in, if any."""
    return text.removesuffix(max(filter(text.endswith, accumulate(word)), key=len, default=""))
