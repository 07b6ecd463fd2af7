"""Derives a turn from messages and a chat template: its prompt, its grammar and its parser."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from tokenmill.chat.dialects import GENERIC
from tokenmill.chat.options import TurnSettings, read_options
from tokenmill.chat.parser import ContentStops, ReplyParser
from tokenmill.chat.reasoning import WRAP_UP, Phase, find_tags
from tokenmill.chat.templates.capabilities import TemplateCapabilities
from tokenmill.chat.templates.clock import Clock
from tokenmill.chat.templates.history import adapt
from tokenmill.chat.templates.media import for_placeholders, stand_ins, with_parts, wrapped
from tokenmill.chat.templates.messages import normalize
from tokenmill.chat.templates.named import template_source
from tokenmill.chat.templates.template import ChatTemplate, LengthCheck, Rendered
from tokenmill.engine import ReasoningBudget
from tokenmill.engine.grammar import Grammar, Json
from tokenmill.errors import RequestError
from tokenmill.media import Markup, Part
from tokenmill.options import ChatOptions
from tokenmill.text import StopMatcher, Stops, Tokenizer


@dataclass(frozen=True, slots=True)
class Turn:
    """A tokenized prompt, and what its answer must be generated and parsed with."""

    prompt: Sequence[int]
    grammar: Grammar | None
    starts_text: bool = False
    """Whether the answer begins a new text, so that a tokenizer's leading space is dropped."""
    preserved_tokens: Sequence[int] = ()
    budget: ReasoningBudget | None = None
    new_parser: Callable[[], ReplyParser] | None = None
    """Makes the parser of one choice. None if all that the model writes is content."""
    splits_reasoning: bool = True
    """Whether the reasoning is kept out of the content."""
    unused_grammars: Sequence[Grammar] = ()
    """Grammars that `tool_choice` leaves out of `grammar`. They are still checked for errors."""
    media: Sequence[Part] = ()
    """In `prompt`, the id `~i` stands for item i."""

    @property
    def confine_stops(self) -> Callable[[StopMatcher], Stops] | None:
        return partial(ContentStops, self.new_parser) if self.new_parser else None


class ChatFormat:
    """A chat template with its capabilities, its reasoning tags and its dialect of tool calls."""

    def __init__(
        self,
        source: str | None,
        tokenizer: Tokenizer,
        markup: Markup | None = None,
        tool_source: str | None = None,
    ) -> None:
        """`tool_source` is the model's second template, if it has one for turns with tools."""
        self._tokenizer, self._markup = tokenizer, markup
        source = source and template_source(source, tokenizer)
        self._template = ChatTemplate(source, tokenizer)
        self._tags = find_tags(source or "", lambda text: len(self._marker(text)) == 1)
        self._clock = Clock()
        self.capabilities = TemplateCapabilities(self._template, self._tags)
        self._for_tools = ChatFormat(tool_source, tokenizer, markup) if tool_source else None

    def turn(
        self,
        given: object,
        options: ChatOptions,
        answer: Grammar | None = None,
        check_length: LengthCheck | None = None,
        scope: str = "",
    ) -> Turn:
        """`given` is the messages, and `answer` is a grammar that the content must match.

        Conversations in different `scope`s share no state, such as their start time.
        """
        other = self._for_tools
        if other and options.get("tools") and other.capabilities.dialect is not GENERIC:
            return other.turn(given, options, answer, check_length, scope)
        settings = read_options(options, self.capabilities.efforts)
        media: list[Part] = []
        messages, tools, tags = normalize(given, media), settings.tools, self._tags
        last, prefill = messages[-1], None
        if settings.continues and last["role"] == "assistant":
            prefill = None if "tool_calls" in last else messages.pop()
        if not messages:
            raise RequestError("messages must have one before the assistant's, which is continued")
        if prefill and stand_ins(prefill["content"]):
            raise RequestError("a final assistant message cannot be continued if it has media")

        prompt = self._render(messages, settings, scope)
        phase = self._open_answer(prompt, settings, prefill or {})
        dialect = self.capabilities.dialect if tools.offered else self.capabilities.native_dialect
        if (
            dialect is not self.capabilities.native_dialect
            and self.capabilities.native_dialect.content_start
        ):
            raise RequestError("this chat template has channels, but no place for tools")
        continues = bool(prefill and prefill["content"]) and phase != "inside"
        if continues and answer and not answer.triggers:
            raise RequestError("a final assistant message cannot be continued under a schema")
        # In a dialect with channels, continued content keeps its channel open: no call can follow.
        in_content = continues and bool(dialect.content_start)
        unused = [answer] if answer and tools.required else []
        callable_now = set() if in_content else {tool.name for tool in tools.allowed}
        if excluded := [tool for tool in tools.offered if tool.name not in callable_now]:
            unused.append(Grammar(dialect.call_grammar(excluded)))
        if in_content:
            if tools.required:
                raise RequestError("this model cannot call a tool after a final assistant message")
            tokens = self._template.tokenize(prompt, check_length)
            return Turn(tokens, answer, unused_grammars=unused, media=media)

        limited = settings.thinking is False or settings.budget is not None
        grammar, budget = dialect.grammar(tools, answer, limited), None
        markers = (
            [dialect.opener, *dialect.markers] if tools.offered or dialect.content_start else []
        )
        markers += dialect.content_markers
        structured = answer is not None and not answer.triggers
        resumed, gap = False, None
        if tags and phase != "after":
            markers += [tags.open, tags.close]
            opened = phase == "inside"
            resumed = opened and tags.phase(prompt.text) != "inside"
            if answer and structured and not isinstance(answer.root, Json):
                # Whitespace counts in this grammar, so fix the gap after the closing tag exactly.
                gap = tags.gap if tags.gap.isspace() else ""
            if grammar:
                call = dialect.early_grammar(tools)
                grammar = grammar.after_reasoning(
                    tags.open, tags.close, opened=opened, gap=gap, call=call
                )
            if settings.budget is not None:
                open, close = self._marker(tags.open), self._marker(tags.close)
                lead = self._marker(WRAP_UP)
                early = dialect.early_call if tools.allowed else ""
                budget = ReasoningBudget(settings.budget, open, close, opened, lead, early)
        new_parser = partial(
            ReplyParser,
            dialect,
            tools.allowed,
            tags,
            phase,
            settings.format,
            structured=structured,
            resumed=resumed,
            budgeted=bool(budget),
            gap=gap,
        )
        return Turn(
            self._template.tokenize(prompt, check_length),
            grammar,
            starts_text=not (prefill and (prefill["content"] or prefill.get("reasoning_content"))),
            preserved_tokens=[t["id"] for *_, t in self._tokenizer.special.find(" ".join(markers))],
            budget=budget,
            new_parser=new_parser if markers else None,
            splits_reasoning=settings.format in ("auto", "deepseek"),
            unused_grammars=unused,
            media=media,
        )

    def _render(
        self, messages: list[dict[str, Any]], settings: TurnSettings, scope: str
    ) -> Rendered:
        now, markup = settings.time or self._clock.time_of(messages, scope), self._markup
        defaults: dict[str, Any] = {"date_string": now.strftime("%d %b %Y")}
        if self.capabilities.needs_thinking_switch:
            defaults["enable_thinking"] = True
        shown: list[str] = []

        def variables(given: Mapping[str, Any]) -> dict[str, Any]:
            adapted = adapt(given["messages"], given["tools"], self.capabilities)
            found = [part for m in adapted["messages"] for part in stand_ins(m["content"])]
            if found and markup and self.capabilities.shows_media(markup):
                adapted["messages"] = [with_parts(m, markup.kind) for m in adapted["messages"]]
                shown[:] = found
            return {
                **defaults,
                **self.capabilities.native_dialect.template_variables(given["variables"]),
                **adapted,
                "add_generation_prompt": settings.add_generation_prompt,
                "strftime_now": lambda format: now.strftime(format),
            }

        tools = [tool.definition for tool in settings.tools.offered]
        given = {"messages": messages, "tools": tools, "variables": settings.variables}
        prompt = self._template.render(given, variables)
        prompt.text = wrapped(prompt.text, markup)
        if markup and shown:
            prompt.text = for_placeholders(prompt.text, markup, shown)
        return prompt

    def _open_answer(
        self, prompt: Rendered, settings: TurnSettings, prefill: Mapping[str, Any]
    ) -> Phase:
        """Append the answer's start that the options or a final assistant message dictate.

        Returns where the prompt then ends: before, inside or after the reasoning.
        """
        tags, content = self._tags, prefill.get("content", "")
        phase: Phase = "after"
        if tags:
            phase, reasoning = tags.phase(prompt.text), prefill.get("reasoning_content", "")
            plain = not self._template.controls_in(tags.open)
            if plain and not reasoning and content.lstrip().startswith(tags.open):
                # The caller wrote the reasoning tags into the content: keep them as they are.
                reasoning, closed, content = content.split(tags.open, 1)[1].partition(tags.close)
                prompt.write(tags.open * (phase != "inside"))
                prompt.quote(reasoning)
                prompt.write(closed)
                prompt.quote(content)
                return "after" if closed else "inside"
            thinking_off = settings.thinking is False and settings.add_generation_prompt
            if phase == "before" and (
                reasoning
                or (
                    thinking_off
                    and self.capabilities.thinks
                    and not self.capabilities.has_thinking_switch
                )
            ):
                prompt.write(tags.open + "\n" * (not tags.open.endswith("|>")))
                phase = "inside"
            if phase == "inside":
                prompt.quote(reasoning)
                if content or thinking_off:
                    prompt.write(tags.close + tags.gap)
                    phase = "after"
        if content:
            prompt.write(self.capabilities.native_dialect.content_start)
            prompt.quote(content)
        return "after" if content else phase

    def _marker(self, text: str) -> list[int]:
        """A marker's tokens in the middle of an answer, without SentencePiece's leading space."""
        encode = partial(self._tokenizer.encode, add_special=False, parse_special=True)
        start, tokens = encode("a"), encode("a" + text)
        return tokens[len(start) :] if tokens[: len(start)] == start else encode(text)
