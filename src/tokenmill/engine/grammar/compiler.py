"""Compiles grammars for one model, and keeps the latest."""

import threading
from collections.abc import Collection
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache, partial
from typing import TYPE_CHECKING

from tokenmill.engine.grammar.grammar import Grammar
from tokenmill.engine.grammar.matcher import Matcher
from tokenmill.errors import RequestError
from tokenmill.text import Tokenizer

if TYPE_CHECKING:
    from tokenmill.engine.grammar.tokens import Tokens

_CACHED_GRAMMARS = 32
_STACK_BYTES = 256 << 20  # address space: only what a grammar needs is touched
_stack_size_lock = threading.Lock()


class Compiler:
    """Costs nothing until its first grammar. Safe across threads."""

    def __init__(self, tokenizer: Tokenizer, vocab_size: int, end_tokens: Collection[int]) -> None:
        self._model = tokenizer, vocab_size, end_tokens
        self._lock = threading.Lock()
        self._tokens: Tokens | None = None

    def matcher(self, grammar: Grammar, preserved: Collection[int] = ()) -> Matcher:
        """A matcher at the grammar's start. `preserved` control tokens count as their text."""
        from tokenmill.engine.grammar.tokens import Tokens

        with self._lock:
            if self._tokens is None:
                self._tokens = Tokens(*self._model)
                self._compile = lru_cache(_CACHED_GRAMMARS)(partial(_on_deep_stack, self._tokens))
        try:
            start = self._compile(grammar, frozenset(preserved))
        except RecursionError:
            raise RequestError("the grammar or schema is nested too deeply") from None
        with self._lock:
            return start.copy()


def _on_deep_stack(tokens: "Tokens", grammar: Grammar, preserved: frozenset[int]) -> Matcher:
    """llguidance recurses along references and properties, and an overflow ends the process."""
    with ThreadPoolExecutor(1, "tokenmill-grammar") as thread:
        with _stack_size_lock:
            usual = threading.stack_size(_STACK_BYTES)
            try:
                compiled = thread.submit(_compile, tokens, grammar, preserved)
            finally:
                threading.stack_size(usual)
        return compiled.result()


def _compile(tokens: "Tokens", grammar: Grammar, preserved: frozenset[int]) -> Matcher:
    from llguidance import LLMatcher

    from tokenmill.engine.grammar.checks import LIMITS
    from tokenmill.engine.grammar.eager import EagerMatcher
    from tokenmill.engine.grammar.lark import to_lark
    from tokenmill.engine.grammar.lazy import LazyMatcher

    for trigger in grammar.triggers:
        if trigger.token is not None:
            preserved |= {trigger.token}
        elif trigger.kind == "word":
            preserved |= {*tokens.encode_marker(trigger.value)}
    lark = to_lark(grammar, tokens, preserved)
    eager = EagerMatcher(LLMatcher(tokens.library, lark, log_level=0, limits=LIMITS), tokens)
    eager.mask()  # which finds a grammar that nothing fits, and is then known to every copy
    if not grammar.triggers:
        return eager
    lazy = LazyMatcher(grammar, eager, tokens)
    lazy.mask()
    return lazy
