"""Compiles grammars for one model, and keeps the latest."""

from collections.abc import Collection

from tokenmill.engine.grammar.grammar import Grammar
from tokenmill.engine.grammar.matcher import Matcher
from tokenmill.text import Tokenizer


class Compiler:
    def __init__(self, tokenizer: Tokenizer, vocab_size: int, end_tokens: Collection[int]) -> None:
        self._model = tokenizer, vocab_size, end_tokens

    def matcher(self, grammar: Grammar, preserved: Collection[int] = ()) -> Matcher:
        raise NotImplementedError
