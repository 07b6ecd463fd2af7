"""`<tool_call><function=f><parameter=x>text</parameter></function></tool_call>`, each on a line
of its own: Qwen3-Coder and Qwen 3.5. A string has no quotes, so only the schema tells its type."""

from collections.abc import Sequence

from tokenmill.chat.dialects.base import (
    NAME,
    Call,
    Dialect,
    Tools,
    open_call,
    read_arguments,
)
from tokenmill.chat.dialects.objects import expect
from tokenmill.chat.dialects.tagged import PairTags, read_pairs, written
from tokenmill.chat.reply import ReplyBuilder
from tokenmill.chat.scanner import Reading, Scanner
from tokenmill.chat.tools import Tool, Toolset
from tokenmill.engine.grammar import (
    QWEN_VALUE_END,
    SPACE,
    EarlyCall,
    Either,
    Marker,
    Part,
    Repeat,
    Seq,
    optional,
)

_CLOSER, _FUNCTION = "</tool_call>", "<function="
_PAIRS = PairTags("<parameter=", (">",), "\n" + QWEN_VALUE_END, "</function>")


class QwenXmlDialect(Dialect):
    """Qwen3-Coder may omit `<tool_call>`, and Qwen 3.5 may call from inside its reasoning."""

    name = "qwen-xml"
    opener = "<tool_call>"
    template_strings = (opener, _FUNCTION, "<parameter=")
    markers = (_CLOSER,)
    early_call = f"{opener}\n{_FUNCTION}"

    def openers(self, tools: Sequence[Tool]) -> tuple[str, ...]:
        return (self.opener, *(f"{_FUNCTION}{tool.name}>" for tool in tools))

    def read_calls(
        self, text: Scanner, reply: ReplyBuilder, tools: Tools, opener: str
    ) -> Reading[None]:
        name = opener.removeprefix(_FUNCTION).removesuffix(">")
        if opener == self.opener:
            if not (yield from expect(text, _FUNCTION)):
                return
            name = yield from text.run(NAME)
            if name not in tools or not (yield from expect(text, ">")):
                return
        if not (yield from read_arguments(text, reply, name)):
            open_call(text, reply, name)
            yield from read_pairs(text, reply, tools[name], _PAIRS)
        if opener == self.opener:
            yield from text.until((_CLOSER,), lambda _: None)
        else:
            yield from text.accept("</function>")
            yield from text.accept(_CLOSER)

    def write(self, calls: Sequence[Call]) -> str:
        lines = []
        for call in calls:
            lines += [self.opener, f"<function={call.name}>"]
            for key, value in call.arguments.items():
                lines += [f"<parameter={key}>", written(value), QWEN_VALUE_END]
            lines += ["</function>", _CLOSER]
        return "\n".join(lines)

    def call_grammar(self, tools: Sequence[Tool]) -> Part:
        closer = Seq("\n", Marker(_CLOSER))
        bare = Seq(_FUNCTION, _function(tools), optional(closer))
        return Either(Seq(Marker(self.early_call), _function(tools), closer), bare)

    def early_grammar(self, tools: Toolset) -> EarlyCall | None:
        if not tools.allowed:
            return None
        others = [SPACE, Repeat(Seq(self.call_grammar(tools.allowed), SPACE))] * tools.parallel
        rest = Seq(_function(tools.allowed), "\n", Marker(_CLOSER), *others)
        return EarlyCall(self.early_call, rest)


def _function(tools: Sequence[Tool]) -> Part:
    """The grammar from the function's name to `</function>`."""
    return Either(*(Seq(f"{tool.name}>\n", tool.arguments("qwen")) for tool in tools))
