"""Hides the spellings of control tokens in users' text while a template renders it.

A character is swapped for a lone surrogate. Lengths stay the same, and no user can forge one,
since text with a lone surrogate is refused.
"""

import re

from tokenmill.text import Tokenizer

_FIRST_MASK = 0xDB80


class Masks:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self._special = tokenizer.special
        ends = {spelling[end] for spelling in self._special.by_spelling for end in (0, -1)}
        self._masks = {c: chr(_FIRST_MASK + index) for index, c in enumerate(sorted({*ends, "d"}))}
        self._characters = {mask: character for character, mask in self._masks.items()}
        # A template that prints a whole list or dict, or ASCII-only JSON, escapes the mask.
        escapes = {ascii(mask)[1:-1]: character for mask, character in self._characters.items()}
        self._escape = re.compile("|".join(map(re.escape, escapes)))
        # Before a low surrogate's escape, it is half of a real character.
        self._mask = re.compile(
            rf"[{''.join(self._characters)}]|(?:{self._escape.pattern})(?!\\ud[c-f])"
        )
        self._characters |= escapes
        self._brackets = [end for end in ends if not end.isalnum() and not end.isspace()]

    def hide_spellings(self, text: str) -> str:
        pieces, done = [], 0
        for start, _, _ in self._special.find(text):
            pieces += [text[done:start], self._masks[text[start]]]
            done = start + 1
        text = "".join([*pieces, text[done:]])
        # Text that reads like an escaped mask loses a letter, so that it is not taken for one.
        return self._escape.sub(lambda found: found[0].replace("d", self._masks["d"], 1), text)

    def hide_brackets(self, text: str) -> str:
        """Also hide all that could open or close a spelling, however a template edits the text."""
        text = self.hide_spellings(text)
        for bracket in self._brackets:
            text = text.replace(bracket, self._masks[bracket])
        return text

    def reveal(self, text: str) -> str:
        return self._mask.sub(lambda found: self._characters[found[0]], text)
