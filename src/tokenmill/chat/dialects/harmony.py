"""gpt-oss's Harmony: an answer is several messages, each with a channel and maybe a recipient."""

import re
from collections.abc import Sequence

from tokenmill.chat.dialects.base import Call, Dialect, Tools, dumps, read_arguments
from tokenmill.chat.reply import ReplyBuilder
from tokenmill.chat.scanner import Reading, Scanner
from tokenmill.chat.tools import Tool, Toolset
from tokenmill.engine.grammar import (
    Either,
    Grammar,
    Marker,
    Part,
    Repeat,
    Seq,
    Text,
    Until,
    optional,
)

_START, _MESSAGE, _END = "<|start|>assistant", "<|message|>", "<|end|>"
_COMMENTARY, _ANALYSIS, _FINAL = (f"<|channel|>{c}" for c in ("commentary", "analysis", "final"))
_CONSTRAIN = Seq(optional(" "), Marker("<|constrain|>"), optional(" "))
_CONTENT_TYPE = optional(Either(" ", _CONSTRAIN), Either("json", "code"))
_RECIPIENT = re.compile(r"to=functions\.([A-Za-z0-9_.:/-]+)")


class HarmonyDialect(Dialect):
    name = "harmony"
    opener = " to=functions."
    template_strings = ("<|channel|>", _MESSAGE, "<|call|>")
    markers = (_START, _MESSAGE, _END, _COMMENTARY, "<|constrain|>")
    parallel = False
    allows_content_with_calls = False
    content_start = _FINAL + _MESSAGE
    reasoning_field = "thinking"

    def read(
        self, text: Scanner, reply: ReplyBuilder, tools: Tools, structured: bool
    ) -> Reading[None]:
        while True:
            text.mark()
            has_header = yield from text.accept("<|start|>", "<|channel|>", _MESSAGE, "to=")
            text.rewind()
            if not has_header:  # Text outside any message is kept as content.
                if not (yield from text.until((_END,), reply.add_content)):
                    return
                continue
            header: list[str] = []
            if not (yield from text.until((_MESSAGE,), header.append)):
                return
            yield from self.read_calls(text, reply, tools, "".join(header))

    def read_calls(
        self, text: Scanner, reply: ReplyBuilder, tools: Tools, opener: str
    ) -> Reading[None]:
        """Read one message, of which `opener` is the header."""
        recipient = _RECIPIENT.search(opener) if tools else None
        if recipient and (yield from read_arguments(text, reply, recipient[1])):
            return
        emit = reply.add_reasoning if _ANALYSIS in opener else reply.add_content
        if (yield from text.until((_END,), emit)) or emit == reply.add_reasoning:
            reply.marker()

    def write(self, calls: Sequence[Call]) -> str:
        return f"<|call|>{_START}".join(
            f"{self.opener}{c.name}{_COMMENTARY} json{_MESSAGE}{dumps(c.arguments)}" for c in calls
        )

    def call_grammar(self, tools: Sequence[Tool]) -> Part:
        channel = Either(Marker(_COMMENTARY), Marker(_ANALYSIS))

        def calls(*between: Part) -> Part:
            rest = (*between, _CONTENT_TYPE, Marker(_MESSAGE))
            return Seq(self.opener, Either(*(Seq(t.name, *rest, t.arguments()) for t in tools)))

        # The model writes the recipient after the channel, but its template writes it before.
        return Either(Seq(channel, calls()), calls(channel))

    def grammar(self, tools: Toolset, answer: Grammar | None, limited: bool) -> Grammar | None:
        if self.leaves_free(tools, answer):
            return answer
        # gpt-oss-20b at times writes a commentary header with no message before another header.
        stray = optional(Marker(_COMMENTARY), optional(" to=assistant"))
        rest = Marker(_MESSAGE), Until(_END), Marker(_START)
        thoughts = Repeat(Seq(stray, Marker(_ANALYSIS), *rest), 0, 0 if limited else None)
        preambles = Repeat(Seq(Marker(_COMMENTARY), *rest, thoughts))
        options: list[Part] = []
        if not tools.required:
            header = Seq(stray, Marker(_FINAL), _CONTENT_TYPE, Marker(_MESSAGE))
            if answer:
                options.append(Seq(header, answer.root))
            else:
                commentary = Marker(_COMMENTARY + _MESSAGE)
                options.append(Seq(preambles, Either(header, commentary), Text(avoid=(_END,))))
        if tools.allowed:
            options.append(Seq(preambles, self.call_grammar(tools.allowed)))
        return Grammar(Seq(optional(Marker(_START)), thoughts, Either(*options)))
