"""Messages to token ids, by the chat template. Only the template writes control tokens."""

from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any

from tokenmill.chat.masks import Masks
from tokenmill.chat.messages import normalize
from tokenmill.errors import RequestError
from tokenmill.text import Tokenizer, require_unicode

if TYPE_CHECKING:
    from jinja2 import Template


class ChatTemplate:
    def __init__(self, source: str | None, tokenizer: Tokenizer) -> None:
        """A missing or broken template fails only in `encode`, so that completions still work."""
        self._source = source
        self._tokenizer = tokenizer
        self._masks = Masks(tokenizer)

    def encode(
        self, messages: Sequence[Mapping[str, Any]], *, add_generation_prompt: bool = True
    ) -> list[int]:
        try:
            plain = _map_strings(normalize(messages), _checked)
            light = _map_strings(plain, self._masks.hide_spellings)
            strict = _map_strings(plain, self._masks.hide_brackets)
        except RecursionError:
            raise RequestError("messages are nested too deeply") from None

        # The light mask leaves ordinary messages as they are, for templates that look inside them.
        # But a template that joins or edits texts could assemble a spelling. The strict mask rules
        # that out, so it is used if it yields other control tokens and the template's branching
        # does not explain why.
        given = {**self._tokenizer.named, "add_generation_prompt": add_generation_prompt}
        text, masked = _render(self._template, light, given), light != plain
        if strict != light:
            safe = _render(self._template, strict, given)
            if self._controls(safe) != self._controls(text) and self._assembled(text, light, given):
                text, masked = safe, True
        parts = self._tokenizer.special.split(text)
        if masked:
            parts = [self._masks.reveal(p) if isinstance(p, str) else p for p in parts]
        require_unicode("".join(part for part in parts if isinstance(part, str)))
        return self._tokenizer.encode_chat(parts)

    @cached_property
    def _template(self) -> "Template":
        return _compile(self._source)

    @cached_property
    def _masked_template(self) -> "Template":
        return _compile(self._source and self._masks.hide_spellings(self._source))

    def _controls(self, text: str) -> list[int]:
        return [token["id"] for _, _, token in self._tokenizer.special.find(text)]

    def _assembled(self, text: str, messages: object, given: Mapping[str, object]) -> bool:
        """Whether `text` may have a control token that the template does not spell out whole."""
        hidden = _map_strings(given, self._masks.hide_spellings)
        rest = _render(self._masked_template, messages, hidden)
        return bool(self._controls(rest)) or self._masks.reveal(rest) != self._masks.reveal(text)


def _compile(source: str | None) -> "Template":
    if source is None:
        raise RequestError(
            "this model has no chat template, so it cannot take messages: give it a text prompt"
        )
    from tokenmill.chat.sandbox import compile_template  # completions never import Jinja

    try:
        return compile_template(source)
    except Exception as error:  # Jinja's errors, and Python's on the code that Jinja writes
        raise RequestError(f"the model's chat template is invalid: {error}") from error


def _render(template: "Template", messages: object, given: Mapping[str, object]) -> str:
    try:
        return template.render(given, messages=messages, tools=None, documents=None)
    except RequestError:
        raise
    except Exception as error:  # a template is a program, and may raise anything
        raise RequestError(
            f"the model's chat template fails on these messages: {error!r}"
        ) from error


def _checked(text: str) -> str:
    require_unicode(text)
    return text


def _map_strings(value: Any, change: Callable[[str], str]) -> Any:
    if isinstance(value, str):
        return change(value)
    if isinstance(value, Mapping):
        return {_map_strings(k, change): _map_strings(v, change) for k, v in value.items()}
    if isinstance(value, list | tuple):
        return [_map_strings(item, change) for item in value]
    if isinstance(value, int | float | None):
        return value
    raise RequestError(f"messages may hold only JSON values, not {type(value).__name__}")
