"""gpt-oss's Harmony: an answer is several messages, each with a channel and maybe a recipient."""

import re
from collections.abc import Sequence

from tokenmill.chat.dialects.base import Call, Dialect, Tools, dumps, read_arguments
from tokenmill.chat.reply import Reply
from tokenmill.chat.scanner import Reading, Scanner
from tokenmill.chat.tools import Tool, Toolset
from tokenmill.engine.grammar import Either, Grammar, Marker, Part, Seq, Text, Until, optional
from tokenmill.errors import RequestError

_START, _MESSAGE, _END = "<|start|>assistant", "<|message|>", "<|end|>"
_COMMENTARY = "<|channel|>commentary"
_RECIPIENT = re.compile(r"to=functions\.([A-Za-z0-9_.:/-]+)")


class Harmony(Dialect):
    name = "harmony"
    opener = " to=functions."
    signs = ("<|channel|>", _MESSAGE, "<|call|>")
    markers = (_START, _MESSAGE, _END, _COMMENTARY, "<|constrain|>")
    parallel = False
    speaks_with_calls = False
    content_start = "<|channel|>final" + _MESSAGE

    def read(self, text: Scanner, reply: Reply, tools: Tools, structured: bool) -> Reading[None]:
        while True:
            text.mark()
            has_header = yield from text.accept("<|start|>", "<|channel|>", _MESSAGE, "to=")
            text.rewind()
            if not has_header:  # Text that the model has put in no message is not to be lost.
                if not (yield from text.until((_END,), reply.say)):
                    return
                continue
            header: list[str] = []
            if not (yield from text.until((_MESSAGE,), header.append)):
                return
            yield from self.read_calls(text, reply, tools, "".join(header))

    def read_calls(self, text: Scanner, reply: Reply, tools: Tools, opener: str) -> Reading[None]:
        """Read one message, of which `opener` is the header."""
        recipient = _RECIPIENT.search(opener) if tools else None
        if recipient and (yield from read_arguments(text, reply, recipient[1])):
            return
        emit = reply.think if "<|channel|>analysis" in opener else reply.say
        if (yield from text.until((_END,), emit)) or emit == reply.think:
            reply.marker()

    def write(self, calls: Sequence[Call]) -> str:
        return f"<|call|>{_START}".join(
            f"{self.opener}{c.name}{_COMMENTARY} json{_MESSAGE}{dumps(c.arguments)}" for c in calls
        )

    def call_grammar(self, tools: Sequence[Tool]) -> Part:
        constrain = Seq(optional(" "), Marker("<|constrain|>"), optional(" "))
        kind = optional(Either(" ", constrain), "json")

        def calls(*channel: Part) -> Part:
            each = (Seq(t.name, *channel, kind, Marker(_MESSAGE), t.json()) for t in tools)
            return Seq(self.opener, Either(*each))

        # The model names the recipient after the channel, and its template before.
        return Either(Seq(Marker(_COMMENTARY), calls()), calls(Marker(_COMMENTARY)))

    def grammar(self, tools: Toolset, answer: Grammar | None) -> Grammar | None:
        if answer and answer.triggers:
            if tools.offered:
                raise RequestError("grammar_lazy cannot be used with tools on this model")
            return answer
        if answer is None and not tools.offered:
            return None
        ways: list[Part] = []
        if not tools.required:
            ways.append(Seq(Marker(self.content_start), answer.root if answer else Text()))
        if tools.allowed:
            preamble = optional(Marker(_COMMENTARY + _MESSAGE), Until(_END), Marker(_START))
            ways.append(Seq(preamble, self.call_grammar(tools.allowed)))
        return Grammar(Seq(optional(Marker(_START)), Either(*ways)))
