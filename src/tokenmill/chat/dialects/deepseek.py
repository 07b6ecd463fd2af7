"""DeepSeek's two generations of calls: a list between control tokens, with JSON arguments."""

from collections.abc import Mapping, Sequence
from typing import Any

from tokenmill.chat.dialects.base import NAME, Call, Dialect, Tools, dumps, read_arguments
from tokenmill.chat.dialects.objects import expect
from tokenmill.chat.reply import ReplyBuilder
from tokenmill.chat.scanner import Reading, Scanner
from tokenmill.chat.tools import Tool
from tokenmill.engine.grammar import Either, Marker, Part, Repeat, Seq, optional


def _token(words: str) -> str:
    """They are spelled with a wide bar, and with SentencePiece's sign for a space."""
    return f"<\uff5c{words}\uff5c>".replace(" ", "\u2581")


CALLS_BEGIN, CALLS_END = _token("tool calls begin"), _token("tool calls end")
CALL_BEGIN, CALL_END = _token("tool call begin"), _token("tool call end")
SEPARATOR = _token("tool sep")


class DeepseekDialect(Dialect):
    """A call is its name, a separator and its arguments: V3.1."""

    name = "deepseek"
    opener = CALLS_BEGIN
    template_strings: tuple[str, ...] = (CALLS_BEGIN, SEPARATOR)
    # The templates of the first V3 and R1, and of R1's distillations, have the same calls but lack
    # this. Those models were not trained to call tools.
    trained_strings = ("is_last_user",)
    keeps_reasoning = False
    markers = (CALLS_END, CALL_BEGIN, CALL_END, SEPARATOR)
    before_name, after_name, after_arguments, between_calls = "", SEPARATOR, "", ""

    def read_calls(
        self, text: Scanner, reply: ReplyBuilder, tools: Tools, opener: str
    ) -> Reading[None]:
        while (yield from text.accept(CALL_BEGIN, CALLS_END)) == CALL_BEGIN:
            if not (yield from expect(text, self.before_name)):
                return
            name = yield from text.run(NAME)
            if not (yield from expect(text, self.after_name.strip())):
                return
            if not (yield from read_arguments(text, reply, name)):
                return
            yield from text.until((CALL_END,), lambda _: None)

    def write(self, calls: Sequence[Call]) -> str:
        return self._listed([(call.name, dumps(call.arguments)) for call in calls])

    def _listed(self, calls: Sequence[tuple[str, str]]) -> str:
        each = (
            f"{CALL_BEGIN}{self.before_name}{name}{self.after_name}"
            f"{arguments}{self.after_arguments}{CALL_END}"
            for name, arguments in calls
        )
        return f"{CALLS_BEGIN}{self.between_calls.join(each)}{CALLS_END}"

    def call_grammar(self, tools: Sequence[Tool]) -> Part:
        return self.calls_grammar(tools, parallel=False)

    def calls_grammar(self, tools: Sequence[Tool], parallel: bool) -> Part:
        named = Either(*(Seq(t.name, Marker(self.after_name), t.arguments()) for t in tools))
        call = Seq(
            Marker(CALL_BEGIN + self.before_name), named, Marker(self.after_arguments + CALL_END)
        )
        others = [Repeat(Seq(optional("\n"), call))] if parallel else []
        return Seq(Marker(CALLS_BEGIN), call, *others, Marker(CALLS_END))

    def instructions(self, definitions: Sequence[Mapping[str, Any]]) -> str:
        """In the layout that DeepSeek documents, since its templates have no place for tools."""
        listed = "".join(
            f"### {tool['name']}\nDescription: {tool.get('description', '')}\n\n"
            f"Parameters: {dumps(tool.get('parameters', {}))}\n\n"
            for tool in (definition["function"] for definition in definitions)
        )
        example = self._listed([("tool_name", '{"parameter": "value"}')])
        return (
            f"## Tools\nYou can use these tools:\n\n{listed}"
            f"Always write a call in exactly this form:\n{example}\n"
            "The arguments are JSON that fits the tool's parameters. "
            "To make several calls, put them one after another in the same list."
        )


class DeepseekFencedDialect(DeepseekDialect):
    """The word `function`, a separator, the name, and the arguments in a code block: V3 and R1."""

    name = "deepseek-fenced"
    template_strings = (*DeepseekDialect.template_strings, "```json")
    before_name, after_name = f"function{SEPARATOR}", "\n```json\n"
    after_arguments, between_calls = "\n```", "\n"
