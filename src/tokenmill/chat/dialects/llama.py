"""`{"name": "f", "parameters": {}}`: Llama 3.1 to 3.3."""

from collections.abc import Sequence

from tokenmill.chat.dialects.base import Call, Dialect, Tools, dumps
from tokenmill.chat.dialects.objects import read_after_name
from tokenmill.chat.reply import Reply
from tokenmill.chat.scanner import Reading, Scanner
from tokenmill.chat.tools import Tool
from tokenmill.engine.grammar import Either, Part, Seq

_STARTS = ('{"name": "', '{"type": "function", "name": "')


class Llama(Dialect):
    """Nothing marks a call, so it opens with a tool's name: any other JSON is content.

    A `<|python_tag|>` before it is a control token, and has no text.
    """

    name = "llama3"
    opener = _STARTS[0]
    signs = ("<|start_header_id|>", "ipython", '"parameters"')
    parallel = False

    def openers(self, tools: Sequence[Tool]) -> tuple[str, ...]:
        return tuple(f'{start}{tool.name}"' for tool in tools for start in _STARTS)

    def read_calls(self, text: Scanner, reply: Reply, tools: Tools, opener: str) -> Reading[None]:
        name = opener.split('"')[-2]
        yield from read_after_name(text, reply, name, ",", '"parameters"', ":")

    def write(self, calls: Sequence[Call]) -> str:
        return "\n".join(dumps({"name": c.name, "parameters": c.arguments}) for c in calls)

    def call_grammar(self, tools: Sequence[Tool]) -> Part:
        calls = (Seq(f'{tool.name}", "parameters": ', tool.json()) for tool in tools)
        return Seq(Either(*_STARTS), Either(*calls), "}")
