"""Hides the spellings of control tokens in users' text while a template renders it.

A character is swapped for a lone surrogate. Lengths stay the same, and no user can forge one,
since text with a lone surrogate is refused.

Vocabularies do not mark all their markup as special, so two more kinds of token are hidden:
- Added tokens with a bar, like Gemma 4's `<|tool_call>` in a GGUF file, are control tokens. So
  are the two that Gemma 3 puts around a picture.
- Tags are the other added tokens in brackets that a prompt is built with, like Qwen's `<think>` and
  `<tool_response>`. A model writes them as text, so its earlier answers may hold them, and so may
  the system prompt that teaches them. Anywhere else they are hidden.
"""

import re

from tokenmill.text import Tokenizer
from tokenmill.text.added import AddedTokens

_FIRST_MASK = 0xDB80
_BARRED = re.compile(r"<.*[|\uff5c].*>|<(start|end)_of_image>")
_OUR_TAGS = "<think></think><tool_call></tool_call><tool_response></tool_response>"
"""The tags that we write ourselves when a template has no place for reasoning or tools."""


class Masks:
    def __init__(self, tokenizer: Tokenizer, template: str) -> None:
        added = tokenizer.bracketed
        barred = {text: t for text, t in added.items() if _BARRED.fullmatch(text)}
        written = template + _OUR_TAGS
        tags = {text: t for text, t in added.items() if text not in barred and text in written}
        self.controls = AddedTokens({**tokenizer.special.by_spelling, **barred})
        self._tags = AddedTokens(tags)
        self.markup = AddedTokens({**self.controls.by_spelling, **tags})
        """The control tokens and the tags together."""
        self.unmarked = frozenset((*barred, *tags))
        """The markup that is not marked as special, and so would be tokenized in plain text."""

        ends = {spelling[end] for spelling in self.controls.by_spelling for end in (0, -1)}
        hidden = sorted({*ends, *(tag[0] for tag in tags), "d"})
        self._masks = {c: chr(_FIRST_MASK + index) for index, c in enumerate(hidden)}
        self._characters = {mask: character for character, mask in self._masks.items()}
        # A template that prints a whole list or dict, or ASCII-only JSON, escapes the mask.
        escapes = {ascii(mask)[1:-1]: character for mask, character in self._characters.items()}
        self._escape = re.compile("|".join(map(re.escape, escapes)))
        # An escape that is followed by a low surrogate's is half of a real character, and no mask.
        self._mask = re.compile(
            rf"[{''.join(self._characters)}]|(?:{self._escape.pattern})(?!\\ud[c-f])"
        )
        self._characters |= escapes
        self._brackets = [end for end in ends if not end.isalnum() and not end.isspace()]

    def hide_spellings(self, text: str) -> str:
        """The light mask: hide the first character of each control token's spelling."""
        text = self._hide(self.controls, text)
        # In text that looks like an escaped mask, hide the "d", so that `reveal` restores the text.
        return self._escape.sub(lambda found: found[0].replace("d", self._masks["d"], 1), text)

    def hide_brackets(self, text: str) -> str:
        """The strict mask: also hide every character that could open or close a spelling."""
        text = self.hide_spellings(text)
        for bracket in self._brackets:
            text = text.replace(bracket, self._masks[bracket])
        return text

    def hide_tags(self, text: str) -> str:
        return self._hide(self._tags, text)

    def hide_brackets_between_tags(self, text: str) -> str:
        pieces, done = [], 0
        for start, end, _ in self._tags.find(text):
            pieces += [self.hide_brackets(text[done:start]), text[start:end]]
            done = end
        return "".join([*pieces, self.hide_brackets(text[done:])])

    def reveal(self, text: str) -> str:
        return self._mask.sub(lambda found: self._characters[found[0]], text)

    def _hide(self, tokens: AddedTokens, text: str) -> str:
        pieces, done = [], 0
        for start, _, _ in tokens.find(text):
            pieces += [text[done:start], self._masks[text[start]]]
            done = start + 1
        return "".join([*pieces, text[done:]])
