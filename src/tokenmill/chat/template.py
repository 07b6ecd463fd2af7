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

Parts = list[str | int]  # control tokens, and the text between them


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
        # that out, so it tells which control tokens are the template's own.
        parts, masked = self._render(light, add_generation_prompt), light != plain
        if strict != light:
            safe = self._render(strict, add_generation_prompt)
            if _controls(safe) != _controls(parts):
                parts, masked = safe, True
        if masked:
            parts = [self._masks.reveal(p) if isinstance(p, str) else p for p in parts]
        require_unicode("".join(part for part in parts if isinstance(part, str)))
        return self._tokenizer.encode_chat(parts)

    @cached_property
    def _template(self) -> "Template":
        if self._source is None:
            raise RequestError(
                "this model has no chat template, so it cannot take messages: give it a text prompt"
            )
        from tokenmill.chat.sandbox import compile_template  # completions never import Jinja

        try:
            return compile_template(self._source)
        except Exception as error:  # Jinja's errors, and Python's on the code that Jinja writes
            raise RequestError(f"the model's chat template is invalid: {error}") from error

    def _render(self, messages: list[dict[str, Any]], add_generation_prompt: bool) -> Parts:
        template = self._template
        try:
            text = template.render(
                self._tokenizer.named,
                messages=messages,
                tools=None,
                documents=None,
                add_generation_prompt=add_generation_prompt,
            )
        except RequestError:
            raise
        except Exception as error:  # a template is a program, and may raise anything
            raise RequestError(
                f"the model's chat template fails on these messages: {error!r}"
            ) from error
        return self._tokenizer.special.split(text)


def _controls(parts: Parts) -> list[int]:
    return [part for part in parts if isinstance(part, int)]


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
