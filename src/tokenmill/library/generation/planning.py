"""Turns a prompt and its options into the one `Request` that the engine runs."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from typing import Any

import numpy as np

from tokenmill.chat import ChatFormat, LengthCheck, ReplyParser, Turn, check_template
from tokenmill.checkpoints import Checkpoint
from tokenmill.engine import EncoderSource, Request, Sampling, common_prefix_length
from tokenmill.engine.grammar import Grammar
from tokenmill.errors import ModelError, RequestError
from tokenmill.library.generation.truncation import Truncation, opening
from tokenmill.library.inputs import source_ids
from tokenmill.library.multimodal.processor import CacheScope, MediaProcessor
from tokenmill.media import Markup, Part
from tokenmill.models import Networks
from tokenmill.options import (
    ChatOptions,
    ContextOptions,
    GuidanceOptions,
    Message,
    Options,
    OutputOptions,
    SamplingOptions,
    StructureOptions,
    declared,
    resolve,
    stated,
)
from tokenmill.text import Tokenizer


@dataclass(frozen=True, slots=True)
class Plan:
    """A request, and what its reader needs to make sense of the output."""

    request: Request
    new_parser: Callable[[], ReplyParser] | None
    """Makes the parser of one choice. None if all that the model writes is content."""
    schema: Any
    """The JSON schema or pydantic class with which `Choice.parsed` reads the text."""
    options: Mapping[str, Any]
    """The options as they were given, on top of the model's `defaults`."""
    left_out: tuple[int, ...] = ()
    """The indexes of the messages that `truncate` has left out."""

    @property
    def length(self) -> int:
        """How much of the context is taken before the answer starts."""
        return max(len(self.prompt_ids), len(self.request.negative_prompt or ()))

    @property
    def prompt_ids(self) -> Sequence[int]:
        """The tokens that the model reads. For an encoder-decoder, they are the encoder's input."""
        source = self.request.source
        return source.input().tokens if source else self.request.prompt


class Planner:
    """Plans every request of one model, on the caller's thread."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        networks: Networks,
        template: str | None,
        defaults: Mapping[str, Any],
        media: MediaProcessor,
        context: int,
    ) -> None:
        """`defaults` are the options that were given to `load`."""
        self._name, self._networks, self._media = checkpoint.name, networks, media
        self._tokenizer = checkpoint.tokenizer
        self._truncation = Truncation(checkpoint.tokenizer, context)
        for_tools = checkpoint.tool_template if template == checkpoint.chat_template else None
        self._own_format = ChatFormat(template, checkpoint.tokenizer, media.markup, for_tools)
        self._custom_format = lru_cache(8)(partial(_new_format, checkpoint.tokenizer, media.markup))
        try:
            self._recommended = resolve(SamplingOptions, checkpoint.sampling)
        except RequestError as error:
            raise ModelError(f"{checkpoint.name} recommends invalid sampling: {error}") from None
        self._load_defaults = stated(Options, defaults)
        self.defaults = self._recommended | self._load_defaults

    def plan(
        self,
        prompt: Any,
        parse_special: bool,
        options: Options,
        check_length: LengthCheck | None,
        tenant: str,
    ) -> Plan:
        encoder = self._networks.encoder
        if not self._networks.generates or (encoder and not encoder.vocab_size):
            use = "transcribe" if self._networks.generates else "embed or rerank"
            raise RequestError(f"{self._name} does not continue a text: use it to {use}")
        given = self._with_defaults(options, is_chat=_is_chat(prompt))
        shifts = resolve(ContextOptions, given)["context_shift"] and _is_chat(prompt)
        truncates = _is_chat(prompt) and _option("truncate", given.get("truncate", shifts))
        scope = CacheScope(tenant, _option("cache_salt", given.get("cache_salt", "")))
        prompt = self._media.inline_files(prompt, scope)

        def plan_for(prompt: Any) -> Plan:
            # The rendered prompt is checked again, since only the template knows which tools, calls
            # and reasoning it shows.
            if check_length:
                check_length(prompt)
                check_length(given.get("negative_prompt", ()))
            return self._plan(prompt, parse_special, dict(given), check_length, scope)

        plan = self.truncated(prompt, plan_for, given) if truncates else plan_for(prompt)
        if shifts and "n_keep" not in given:
            request = plan.request
            n_keep = common_prefix_length(plan_for(opening(prompt)).request.prompt, request.prompt)
            plan = replace(plan, request=replace(request, n_keep=n_keep))  # type: ignore[call-arg]
        return plan

    def truncated(
        self,
        messages: Sequence[Message],
        plan_for: Callable[[Sequence[Message]], Plan],
        options: Mapping[str, Any],
    ) -> Plan:
        """The plan for as many of the latest turns as fit."""
        max_tokens = _option("max_tokens", options.get("max_tokens"))
        plan, left_out = self._truncation.fit(messages, plan_for, max_tokens)
        return replace(plan, left_out=left_out)

    def _plan(
        self,
        prompt: Any,
        parse_special: bool,
        given: dict[str, Any],
        check_length: LengthCheck | None,
        scope: CacheScope,
    ) -> Plan:
        encoder, media = self._networks.encoder, given.pop("media", None)
        # `Request` has a field of the same name for each option of these groups.
        fields: dict[str, Any] = {"lora": given.get("lora", {})}
        for group in OutputOptions, ContextOptions, GuidanceOptions:
            fields |= resolve(group, given)
        chat = _subset(ChatOptions, given)
        new_turn = partial(self._turn, check_length=check_length, scope=repr(scope))

        turn = new_turn(prompt, parse_special, chat, grammar=_grammar(given), media=media)
        if turn.media and encoder:
            raise RequestError(f"{self._name} takes only text")
        if (negative := fields["negative_prompt"]) is not None:
            fields["negative_prompt"] = _negative(new_turn, negative, prompt, parse_special, chat)
        preserved = self._control_ids(fields.pop("preserved_tokens"))
        if encoder:
            limits = encoder.vocab_size, encoder.context
            source = source_ids(self._tokenizer, turn.prompt, False, *limits)
            fields["source"] = EncoderSource.of(source)
        tokens, spans = self._media.expand(turn.prompt, turn.media, scope)
        request = Request(
            self._networks.start_tokens if encoder else tokens,
            self._sampling(given),
            starts_text=turn.starts_text or encoder is not None,
            spans=spans,
            grammar=turn.grammar and turn.grammar.shared_in(repr(scope)),
            # Together, a grammar and the model's own limits could rule out every token.
            adjust=None if turn.grammar else self._networks.limits,
            preserved_tokens=(*turn.preserved_tokens, *preserved),
            reasoning_budget=turn.budget,
            confine_stops=turn.confine_stops,
            unused_grammars=[unused.shared_in(repr(scope)) for unused in turn.unused_grammars],
            **fields,
        )
        for name in "tools", "grammar_lazy":  # Their grammars end with the model's end token.
            if request.ignore_eos and given.get(name):
                raise RequestError(f"ignore_eos cannot be used with {name}")
        only_json = turn.splits_reasoning and not given.get("grammar_lazy")
        schema = given.get("json_schema") if only_json else None
        return Plan(request, turn.new_parser, schema, self._recommended | given)

    def _with_defaults(self, options: Options, *, is_chat: bool) -> dict[str, Any]:
        """Add the defaults from `load`, except those that would clash with this request."""
        own, defaults = stated(Options, options), self._load_defaults
        skipped = set() if is_chat else set(declared(ChatOptions))
        if own.keys() & _GRAMMARS:
            skipped.update(declared(StructureOptions))
        merged = {name: value for name, value in defaults.items() if name not in skipped} | own
        below, above = defaults.get("chat_template_kwargs"), own.get("chat_template_kwargs")
        if isinstance(below, Mapping) and isinstance(above, Mapping):
            merged["chat_template_kwargs"] = {**below, **above}
        return merged

    def _turn(
        self,
        prompt: Any,
        parse_special: bool,
        chat: Any,
        *,
        check_length: LengthCheck | None,
        scope: str,
        grammar: Grammar | None = None,
        media: object = None,
    ) -> Turn:
        """Tokenize a prompt of any kind: text, token ids or messages."""
        parts: Sequence[Part] = ()
        if isinstance(prompt, np.ndarray):
            prompt = prompt.tolist()
        if media is not None:
            prompt, parts = self._media.tokenize_raw(prompt, media, parse_special)
        elif (encoder := self._networks.encoder) and not _is_chat(prompt):
            limits = encoder.vocab_size, encoder.context
            prompt = source_ids(self._tokenizer, prompt, parse_special, *limits)
        elif isinstance(prompt, str):
            prompt = self._tokenizer.encode(prompt, add_special=True, parse_special=parse_special)
        elif not isinstance(prompt, Sequence) or isinstance(prompt, bytes | bytearray):
            kind = type(prompt).__name__
            raise RequestError(f"a prompt is text, token ids or a list of messages, not {kind}")
        elif parse_special:
            raise RequestError("parse_special applies only to a prompt that is text")
        elif _is_chat(prompt):
            format = self._format(chat.get("chat_template"))
            return format.turn(prompt, chat, grammar, check_length, scope)
        if chat:
            raise RequestError(f"{min(chat)} applies only to a prompt that is a list of messages")
        return Turn(prompt, grammar, media=parts)

    def _format(self, template: object) -> ChatFormat:
        if template is None:
            return self._own_format
        if not isinstance(template, str):  # It may be unhashable, so refuse it before the cache.
            check_template(template)
        return self._custom_format(template)

    def _sampling(self, given: Mapping[str, Any]) -> Sampling:
        options = self._recommended | _subset(SamplingOptions, given)
        if isinstance(biases := options["logit_bias"], Mapping):
            encode = partial(self._tokenizer.encode, add_special=False, parse_special=True)
            options["logit_bias"] = {
                token: bias
                for key, bias in biases.items()
                for token in (encode(key) if isinstance(key, str) else [key])
            }
        return Sampling(**options)

    def _control_ids(self, tokens: Sequence[str | int]) -> list[int]:
        """The ids for `preserved_tokens`. Ordinary text is skipped, since it shows anyway."""
        ids: list[int] = []
        for token in tokens:
            if isinstance(token, str):
                ids += [p for p in self._tokenizer.special.split(token) if isinstance(p, int)]
            else:
                ids.append(token)
        return ids


def _is_chat(prompt: object) -> bool:
    return isinstance(prompt, Sequence) and len(prompt) > 0 and isinstance(prompt[0], Mapping)


def _option(name: str, value: object) -> Any:
    return declared(Options)[name].check(value)


def _subset(group: type, given: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in given.items() if name in declared(group)}


def _new_format(tokenizer: Tokenizer, markup: Markup | None, source: str) -> ChatFormat:
    check_template(source)
    return ChatFormat(source, tokenizer, markup)


def _negative(
    new_turn: Callable[..., Turn], negative: Any, prompt: Any, parse_special: bool, chat: Any
) -> Sequence[int]:
    """The tokens of guidance's negative prompt. Beside messages, a text is the system prompt."""
    if isinstance(negative, str) and _is_chat(prompt):
        has_system = prompt[0].get("role") in ("system", "developer")
        negative = [{"role": "system", "content": negative}, *prompt[has_system:]]
    parse_special &= isinstance(negative, str)
    try:
        turn = new_turn(negative, parse_special, chat if _is_chat(negative) else {})
    except RequestError as error:
        raise RequestError(f"negative_prompt: {error}") from None
    if turn.media:
        raise RequestError("a negative prompt cannot have images or audio")
    return turn.prompt


def _grammar(given: Mapping[str, Any]) -> Grammar | None:
    """The grammar that the options for structured output ask for."""
    kinds = [kind for kind in _GRAMMARS if kind in given]
    if len(kinds) > 1:
        raise RequestError(f"{' and '.join(kinds)} cannot be used together")
    options = resolve(StructureOptions, given)
    lazy, triggers = options["grammar_lazy"], options["grammar_triggers"]
    if triggers and not lazy:
        raise RequestError("grammar_triggers needs grammar_lazy")
    if not kinds:
        if lazy:
            raise RequestError("grammar_lazy needs a grammar")
        return None
    grammar = _GRAMMARS[kinds[0]](options[kinds[0]])
    return grammar.lazy(triggers) if lazy else grammar


def _schema_grammar(schema: Any) -> Grammar:
    if isinstance(schema, type):
        if not hasattr(schema, "model_json_schema"):
            raise RequestError(f"json_schema must be a schema or a pydantic class, not {schema}")
        from pydantic import PydanticUserError

        try:
            schema = schema.model_json_schema()
        except PydanticUserError as error:
            raise RequestError(f"json_schema: {error.message}") from None
    return Grammar.json_schema(schema)


_GRAMMARS: dict[str, Callable[[Any], Grammar]] = {
    "json_schema": _schema_grammar,
    "regex": Grammar.regex,
    "choices": Grammar.choices,
    "grammar": Grammar.gbnf,
}
