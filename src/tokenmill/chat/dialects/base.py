"""The base of all dialects: parse streamed tool calls, write past ones, and give a grammar.

The `read` methods are generators over a `Scanner`, which yield whenever they need more text.
"""

import json
import re
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from tokenmill.chat.reply import ReplyBuilder
from tokenmill.chat.scanner import Reading, Scanner
from tokenmill.chat.tools import Tool, Toolset
from tokenmill.engine.grammar import (
    SPACE,
    EarlyCall,
    Either,
    Grammar,
    Part,
    Repeat,
    Seq,
    Text,
    Trigger,
)
from tokenmill.errors import RequestError

Tools = Mapping[str, Tool]
NAME = re.compile(r"[A-Za-z0-9_.:/-]*")
PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}
"""Templates print JSON's constants as Python does, so models may write them that way."""


class Call(NamedTuple):
    id: str
    name: str
    arguments: Mapping[str, Any]


class Dialect(ABC):
    name: str
    template_strings: tuple[str, ...]
    """A chat template that contains all of these uses this dialect."""
    trained_strings: tuple[str, ...] = ()
    """A template with one of these keeps this dialect even if it shows no tools, and
    `instructions` then lists them."""
    opener: str
    """The text that starts a tool call."""
    markers: tuple[str, ...] = ()
    """Other markers that the parser must see, even if they are control tokens."""
    parallel = True
    """Whether a message can have more than one call."""
    allows_content_with_calls = True
    """Whether the template shows content beside tool calls. If not, it joins the reasoning."""
    keeps_reasoning = True
    """Whether the model expects its reasoning back with its calls, if the template drops it."""
    content_start = ""
    """What a model writes before its content."""
    early_call = ""
    """The start of a call that ends the reasoning, for models that leave out the closing tag."""
    content_markers: tuple[str, ...] = ()
    """Markers in the content that start something other than a call. See `read_content_marker`."""
    effort_variable = "reasoning_effort"
    """The template's name for the reasoning effort."""
    reasoning_field = "reasoning_content"
    """The key under which the template looks for a message's reasoning."""

    @abstractmethod
    def read_calls(
        self, text: Scanner, reply: ReplyBuilder, tools: Tools, opener: str
    ) -> Reading[None]:
        """Parse what follows an opener. If no call is opened, that text becomes content."""

    @abstractmethod
    def write(self, calls: Sequence[Call]) -> str: ...

    @abstractmethod
    def call_grammar(self, tools: Sequence[Tool]) -> Part:
        """The grammar of one call to any of `tools`, starting at its opener."""

    def calls_grammar(self, tools: Sequence[Tool], parallel: bool) -> Part:
        call = self.call_grammar(tools)
        return Repeat(Seq(call, SPACE), 1) if parallel else call

    def instructions(self, definitions: Sequence[Mapping[str, Any]]) -> str:
        """What the system message says of the tools, for a template that shows none."""
        return ""

    def early_grammar(self, tools: Toolset) -> EarlyCall | None:
        return None

    def read_content_marker(self, text: Scanner, reply: ReplyBuilder, marker: str) -> Reading[None]:
        yield from ()

    def openers(self, tools: Sequence[Tool]) -> tuple[str, ...]:
        return (self.opener,)

    def template_variables(self, given: Mapping[str, Any]) -> dict[str, Any]:
        """`given`, with the options for reasoning under the template's own names too."""
        return dict(given)

    def leaves_free(self, tools: Toolset, answer: Grammar | None) -> bool:
        """For a dialect whose answers are several messages: whether those need no grammar."""
        if answer and answer.triggers and tools.offered:
            raise RequestError("grammar_lazy cannot be used with tools on this model")
        return bool(answer.triggers) if answer else not tools.offered

    def call_id(self, id: str) -> str:
        """Convert a call's id to the form that the template requires."""
        return id

    def read(
        self, text: Scanner, reply: ReplyBuilder, tools: Tools, structured: bool
    ) -> Reading[None]:
        """Parse all that follows the reasoning. `structured` content may contain markers."""
        openers = self.openers(list(tools.values())) if tools else ()
        opener = None
        if structured and openers:
            text.mark()
            if not (opener := (yield from text.accept(*openers))):
                openers = ()
                text.rewind()
        markers = openers if structured else (*openers, *self.content_markers)
        while opener := opener or (yield from text.until(markers, reply.add_content)):
            if opener in self.content_markers:
                yield from self.read_content_marker(text, reply, opener)
                opener = None
                continue
            calls = reply.calls
            text.mark()
            yield from self.read_calls(text, reply, tools, opener)
            if reply.calls == calls:
                # If the answer is cut off before a name, end here, and show nothing of the call.
                yield from text.peek()
                text.rewind()
                reply.add_content(opener, read=True)
            opener = None

    def grammar(self, tools: Toolset, answer: Grammar | None, limited: bool) -> Grammar | None:
        """The grammar for all that follows the reasoning, or None if that is unconstrained.

        `answer` is what the content must fit. `limited` means that reasoning is off or has a
        budget.
        """
        if not tools.allowed:
            if answer or not tools.offered:
                return answer
            return Grammar(Text(avoid=self.openers(tools.offered)))
        calls = self.calls_grammar(tools.allowed, tools.parallel and self.parallel)
        if tools.required:
            return Grammar(Seq(SPACE, calls))
        if answer is None:
            return Grammar(calls, tuple(Trigger("word", w) for w in self.openers(tools.allowed)))
        if answer.triggers:
            raise RequestError("grammar_lazy cannot be used with tools, unless tool_choice is none")
        return Grammar(Either(calls, answer.root))


def dumps(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)


def read_arguments(text: Scanner, reply: ReplyBuilder, name: str) -> Reading[bool]:
    """Parse a call's arguments as a JSON object. Return False if no object starts here."""
    yield from text.accept()
    if not name or (yield from text.peek()) != "{":
        return False
    open_call(text, reply, name)
    yield from text.json(reply.add_arguments)
    reply.close_call()
    return True


def open_call(text: Scanner, reply: ReplyBuilder, name: str) -> None:
    text.unmark()
    reply.open_call(name)
