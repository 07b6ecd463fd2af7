"""`<TOOLCALL>[{"name": "f", "arguments": {}}]</TOOLCALL>`: Nemotron Nano 2.

Nemotron 3 writes Qwen's XML.
"""

from collections.abc import Sequence

from tokenmill.chat.dialects.base import Call, Tools
from tokenmill.chat.dialects.objects import ListDialect, write_object
from tokenmill.chat.reply import ReplyBuilder
from tokenmill.chat.scanner import Reading, Scanner
from tokenmill.chat.tools import Tool
from tokenmill.engine.grammar import SPACE, Marker, Part, Seq

_CLOSER = "</TOOLCALL>"


class NemotronDialect(ListDialect):
    name = "nemotron"
    opener = "<TOOLCALL>"
    template_strings = (opener, _CLOSER)
    markers = (_CLOSER,)

    def read_calls(
        self, text: Scanner, reply: ReplyBuilder, tools: Tools, opener: str
    ) -> Reading[None]:
        before = reply.calls
        yield from super().read_calls(text, reply, tools, opener)
        if reply.calls > before:
            yield from text.until((_CLOSER,), lambda _: None)

    def write(self, calls: Sequence[Call]) -> str:
        return f"{self.opener}[{', '.join(map(write_object, calls))}]{_CLOSER}"

    def calls_grammar(self, tools: Sequence[Tool], parallel: bool) -> Part:
        return Seq(super().calls_grammar(tools, parallel), SPACE, Marker(_CLOSER), SPACE)
