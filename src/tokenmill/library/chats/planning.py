"""Turns a chat's messages into the request for its next answer, in each prompt format."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import groupby
from typing import Any

from tokenmill.chat import Trusted
from tokenmill.engine import Prefix, Request, common_prefix_length
from tokenmill.errors import ContextLengthError, RequestError
from tokenmill.library.base import ModelBase
from tokenmill.library.chats.settings import PromptStyle, unescape
from tokenmill.library.generation.planning import Plan
from tokenmill.options import Message, Options, declared
from tokenmill.text import Tokenizer

UNTIL_FULL = -2
"""A value of `max_tokens`: end the answer when the context is full, even with `context_shift`."""

_CHATML_END = "<|im_end|>"
_INSTRUCTION, _RESPONSE = "### Instruction:", "### Response:"


class ChatPlanner:
    """Adds what a chat needs to the model's plan: its format, its stops and its cached tokens."""

    def __init__(self, model: ModelBase, style: PromptStyle, started: float) -> None:
        self._model, self._style = model, style
        self._tokenizer = tokenizer = model._tokenizer
        self._fixed: Options = {}
        self.plain_format = None
        self.reverse_prompts = self._stops = style.reverse_prompts
        if style.format in ("instruct", "raw"):
            self.plain_format = PlainFormat(style, tokenizer)
            self.reverse_prompts = self._stops = self.plain_format.reverse_prompts
        else:
            self._fixed["template_time"] = started  # A resumed chat must see the same date.
        if style.format == "chatml":
            self._fixed["chat_template"] = "chatml"
            self._stops += (_CHATML_END,)  # It may not be one of this model's end tokens.
        # A stop string can match a control token only if that token shows in the text.
        self._preserved = [t["id"] for s in self._stops for *_, t in tokenizer.special.find(s)]

    def plan(self, messages: Sequence[Message], given: Options, before: Prefix) -> Plan:
        """`before` is what the model has read and written so far."""
        if self._style.format == "chatml" and given.get("chat_template") is not None:
            raise RequestError("chat_template cannot be used with the format chatml")
        options: Any = self._fixed | {name: v for name, v in given.items() if v is not None}
        negative = options.pop("negative_prompt", None)
        limit = options.pop("max_tokens") if options.get("max_tokens") in (-1, UNTIL_FULL) else 0
        # A chat's `context_shift` moves its cache instead, so only `truncate` leaves turns out.
        with_defaults = {**self._model.defaults, **options}
        options.pop("truncate", None)
        plan_for = partial(self._plan, options=options, negative=negative, before=before)
        if declared(Options)["truncate"].check(with_defaults.get("truncate")):
            limits = {} if limit else with_defaults
            plan = self._model._planner.truncated(messages, plan_for, limits)
        else:
            plan = plan_for(messages)
        if limit:
            request = plan.request
            room = self._model.engine.max_answer_length(request) if limit == UNTIL_FULL else None
            plan = replace(plan, request=replace(request, max_tokens=room))  # type: ignore[call-arg]
        return plan

    def _plan(
        self, messages: Sequence[Message], options: Options, negative: object, before: Prefix
    ) -> Plan:
        plan = self._render(messages, options)
        request = plan.request
        if request.n > 1:
            raise RequestError("n must be 1 in a chat, which can go on from only one answer")

        changes: dict[str, Any] = {"prompt": request.prompt}
        if not request.spans:  # Media spans refer to positions, which this could move.
            changes["prompt"] = reuse_tokens(request.prompt, before.tokens, self._tokenizer)
        if request.context_shift:
            self._check_length(messages, options)
            if plan.options.get("n_keep", -1) == -1:
                changes["n_keep"] = self._system_length(request, options)
        negative = plan.options.get("negative_prompt") if negative is None else negative
        if request.cfg_scale > 1 or negative is not None:
            changes["negative_prompt"] = self._negative(
                negative, messages, changes["prompt"], options
            )
        changes["stop"] = (*request.stop, *self._stops)
        changes["preserved_tokens"] = (*request.preserved_tokens, *self._preserved)
        return replace(plan, request=replace(request, session=before.session, **changes))

    def _render(self, messages: Sequence[Message], options: Options) -> Plan:
        if self.plain_format:
            return self._model._plan(self.plain_format.encode(messages), False, options)
        if self._style.parse_special:
            messages = [_trusted(message) for message in messages]
        return self._model._plan(messages, False, options | {"truncate": False})

    def _first_prompt(self, system: str | None, content: object, options: Options) -> Sequence[int]:
        """The prompt of a chat with just this system prompt and this first message, if any."""
        given = {"system": system, "user": content}
        messages = [{"role": role, "content": c} for role, c in given.items() if c is not None]
        if self.plain_format:
            return self.plain_format.encode(messages)
        return self._render(messages, options).request.prompt

    def _system_length(self, request: Request, options: Options) -> int:
        """How many tokens come before the user's first word: the system prompt and the tools.

        It is the common prefix of two chats whose first messages differ.
        """
        one, other = (self._first_prompt(self._style.system, text, options) for text in "a1")
        return min(common_prefix_length(one, other), common_prefix_length(one, request.prompt))

    def _check_length(self, messages: Sequence[Message], options: Options) -> None:
        """Refuse a new message that overflows the context, since a shift would drop its start."""
        texts = []
        for message in reversed(messages):
            if message["role"] not in ("user", "tool"):
                break
            texts.append(message["content"] if isinstance(message["content"], str) else "")
        length = len(self._first_prompt(self._style.system, "".join(texts) or "a", options))
        if length >= self._model.ctx_size:
            raise ContextLengthError(length, self._model.ctx_size)

    def _negative(
        self, system: object, messages: Sequence[Message], prompt: Sequence[int], options: Options
    ) -> list[int]:
        """The negative prompt for guidance: the same conversation under another system prompt."""
        if not isinstance(system, str | None):
            raise RequestError("in a chat, negative_prompt is text: it replaces the system prompt")
        system = unescape(system or "") if self._style.escape else system or ""
        first = next((message for message in messages if message["role"] != "system"), None)
        content = first["content"] if first and first["role"] == "user" else None
        ours, theirs = (
            self._first_prompt(s, content, options) for s in (self._style.system, system)
        )
        shared = common_prefix_length(ours[::-1], theirs[::-1])
        return [*theirs[: len(theirs) - shared], *prompt[len(ours) - shared :]]


def _trusted(message: Message) -> Message:
    """For `parse_special`: let the spellings of control tokens in a message be those tokens."""
    if message["role"] not in ("system", "user"):
        return message
    if not isinstance(message["content"], str):
        raise RequestError("parse_special cannot be used with images or audio")
    return {**message, "content": Trusted(message["content"])}


class PlainFormat:
    """The formats "instruct" and "raw", which put each message between a prefix and a suffix."""

    def __init__(self, style: PromptStyle, tokenizer: Tokenizer) -> None:
        self._tokenizer, self._parse_special = tokenizer, style.parse_special
        self._prefix, self._suffix = style.input_prefix, style.input_suffix
        self.reverse_prompts = style.reverse_prompts
        if style.format == "instruct":
            self._prefix, self._suffix = f"\n\n{_INSTRUCTION}\n\n", f"\n\n{_RESPONSE}\n\n"
            self.reverse_prompts += (_INSTRUCTION,)
        self._bos = self._control(tokenizer.named.get("bos_token")) if style.input_bos else []
        if style.input_bos and not self._bos:
            raise RequestError("input_bos: this model has no BOS token")

    def encode(self, messages: Sequence[Message]) -> list[int]:
        """The prompt's tokens. A final message from the assistant is left open to be continued."""
        parts: list[str | int] = []
        for controls, group in groupby(self._parts(messages), lambda part: isinstance(part, int)):
            run = list(group)
            parts += run if controls else ["".join(map(str, run))]
        tokens = self._tokenizer.encode_chat(parts)
        opening = self._tokenizer.encode("", add_special=True, parse_special=False)
        return tokens if tokens[: len(opening)] == opening else opening + tokens

    def _parts(self, messages: Sequence[Message]) -> Iterator[str | int]:
        split, ending = self._tokenizer.special.split, ""
        for number, message in enumerate(messages, 1):
            if not isinstance(text := message["content"], str) or message["role"] == "tool":
                raise RequestError("media and tools need the format template or chatml")
            if message["role"] == "user":
                yield from self._bos
                yield from split(_without_reverse_prompt(self._prefix, ending))
                yield from split(text) if self._parse_special else [text]
                yield from split(self._suffix)
                ending = ""
                continue
            ending = max(filter(text.endswith, self.reverse_prompts), key=len, default="")
            text = text.removesuffix(ending)
            yield from (
                split(text) if self._parse_special and message["role"] == "system" else [text]
            )
            yield from split(ending)
            if number < len(messages):
                yield from self._control(message.get("end_token"))

    def _control(self, spelling: object) -> list[str | int]:
        """The control token with this spelling, if any. A saved chat may name another model's."""
        token = self._tokenizer.special.by_spelling.get(str(spelling))
        return [token["id"]] if token else []


def _without_reverse_prompt(prefix: str, ending: str) -> str:
    """Drop the prefix's start if it repeats `ending`, the reverse prompt that ended the answer."""
    core = ending.strip() or ending
    before, found, rest = prefix.partition(core) if ending else ("", "", "")
    if not found or before.strip():
        return prefix
    return rest.removeprefix(ending.partition(core)[2])


def reuse_tokens(prompt: Sequence[int], before: Sequence[int], tokenizer: Tokenizer) -> list[int]:
    """Rewrite `prompt` to use the tokens of `before` for as long as both spell the same text.

    A model does not always split its text as the tokenizer would. The cache holds the model's own
    tokens, and after a context shift it is costly to compute them again.
    """
    spell = tokenizer.token_bytes
    ours = theirs = 0
    agreed = 0, 0
    new = old = b""
    while True:
        if not (new or old):
            while ours < len(prompt) and theirs < len(before) and prompt[ours] == before[theirs]:
                ours, theirs = ours + 1, theirs + 1
            agreed = ours, theirs
        # A control token has no bytes, and equals only itself.
        if not new:
            new, ours = spell(prompt[ours]) if ours < len(prompt) else b"", ours + 1
        if not old:
            old, theirs = spell(before[theirs]) if theirs < len(before) else b"", theirs + 1
        both = min(len(new), len(old))
        if not both or new[:both] != old[:both]:
            return [*before[: agreed[1]], *prompt[agreed[0] :]]
        new, old = new[both:], old[both:]
