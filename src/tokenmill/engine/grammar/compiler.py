"""Compiles grammars for one model, and shares each among all the answers that use it."""

import threading
from collections.abc import Collection, Hashable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple
from weakref import WeakValueDictionary

from tokenmill import budget
from tokenmill.engine.grammar.grammar import Grammar
from tokenmill.engine.grammar.matcher import Mask, Matcher
from tokenmill.errors import RequestError
from tokenmill.text import Tokenizer

if TYPE_CHECKING:
    from tokenmill.engine.grammar.tokens import GrammarTokens

_CACHED_GRAMMARS, _CACHED_BYTES = 32, 32 << 20
# llguidance does not report its memory. It takes 15 to 75 bytes for a character of Lark.
_BYTES_PER_CHARACTER = 64
_MAX_WORKING_BYTES = 96 << 20  # counted while a grammar is turned into Lark
_WAIT_SECONDS = 5.0  # for memory, which other compilations soon release
# Address space: only what a grammar needs is touched. On Windows, Python refuses 256 MiB or more.
_STACK_BYTES = 255 << 20
_stack_size_lock = threading.Lock()


class _Compiled(NamedTuple):
    start: Matcher
    """A matcher at the grammar's start. It is copied, and never advanced itself."""
    size: int
    """Its estimated memory in bytes, including the source grammar."""


@dataclass(frozen=True, slots=True, weakref_slot=True)
class _InUse:
    """Shared by all matchers of one grammar. Its memory stays reserved until the last is freed."""

    compiled: _Compiled
    reservation: budget.Reservation


class Compiler:
    """Costs nothing until its first grammar. Safe across threads."""

    def __init__(self, tokenizer: Tokenizer, vocab_size: int, end_tokens: Collection[int]) -> None:
        self._model = tokenizer, vocab_size, end_tokens
        self._lock, self._indexing = threading.Lock(), threading.Lock()
        self._tokens: GrammarTokens | None = None
        self._in_use = WeakValueDictionary[Hashable, _InUse]()
        # An LRU cache, oldest first, since an agent sends the same tools in each turn.
        self._recent: dict[Hashable, _Compiled] = {}

    def matcher(self, grammar: Grammar, preserved: Collection[int] = ()) -> Matcher:
        """A matcher at the grammar's start. `preserved` control tokens count as their text."""
        try:
            return _CopyOnUse(self._use(grammar, frozenset(preserved)))
        except RecursionError:
            raise RequestError("the grammar or schema is nested too deeply") from None

    def _use(self, grammar: Grammar, preserved: frozenset[int]) -> _InUse:
        key = grammar, preserved
        with self._lock:
            if in_use := self._in_use.get(key):
                return in_use
            compiled = self._recent.get(key)
        reservation = budget.reserve(0, "the grammar or schema")
        try:
            compiled = compiled or _on_deep_stack(self._indexed(), grammar, preserved, reservation)
            reservation.resize(compiled.size, wait=_WAIT_SECONDS)
        except BaseException:
            reservation.release()  # The error's traceback would keep it.
            raise
        with self._lock:
            self._remember(key, compiled)
            return self._in_use.setdefault(key, _InUse(compiled, reservation))

    def _remember(self, key: Hashable, compiled: _Compiled) -> None:
        recent = self._recent
        recent.pop(key, None)
        if compiled.size <= _CACHED_BYTES:
            recent[key] = compiled
        while (
            len(recent) > _CACHED_GRAMMARS or sum(c.size for c in recent.values()) > _CACHED_BYTES
        ):
            del recent[next(iter(recent))]

    def _indexed(self) -> "GrammarTokens":
        from tokenmill.engine.grammar.tokens import GrammarTokens

        with self._indexing:
            self._tokens = self._tokens or GrammarTokens(*self._model)
            return self._tokens


class _CopyOnUse:
    """Copies the compiled matcher on first use, so that queued requests take no memory for it."""

    __slots__ = ("_in_use", "_own")

    def __init__(self, in_use: _InUse, own: Matcher | None = None) -> None:
        self._in_use, self._own = in_use, own

    def mask(self) -> Mask | None:
        return self._owned().mask()

    def allows(self, token: int) -> bool:
        return self._owned().allows(token)

    def accept(self, token: int) -> None:
        self._owned().accept(token)

    def forced(self) -> list[int]:
        return self._owned().forced()

    @property
    def done(self) -> bool:
        return self._owned().done

    @property
    def slow(self) -> bool:
        return (self._own or self._in_use.compiled.start).slow

    def copy(self) -> Matcher:
        return _CopyOnUse(self._in_use, self._own and self._own.copy())

    def _owned(self) -> Matcher:
        if self._own is None:
            self._own = self._in_use.compiled.start.copy()
        return self._own


def _on_deep_stack(
    tokens: "GrammarTokens",
    grammar: Grammar,
    preserved: frozenset[int],
    reservation: budget.Reservation,
) -> _Compiled:
    """Compile on a thread with a large stack: llguidance recurses, and an overflow is fatal."""
    with ThreadPoolExecutor(1, "tokenmill-grammar") as thread:
        with _stack_size_lock:
            usual = threading.stack_size(_STACK_BYTES)
            try:
                compiled = thread.submit(_compile, tokens, grammar, preserved, reservation)
            finally:
                threading.stack_size(usual)
        return compiled.result()


def _compile(
    tokens: "GrammarTokens",
    grammar: Grammar,
    preserved: frozenset[int],
    reservation: budget.Reservation,
) -> _Compiled:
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
    given = len(repr(grammar))
    reservation.resize(min(_BYTES_PER_CHARACTER * given, _MAX_WORKING_BYTES), wait=_WAIT_SECONDS)
    lark = to_lark(grammar, tokens, preserved)
    size = given + _BYTES_PER_CHARACTER * len(lark)
    reservation.resize(size, wait=_WAIT_SECONDS)
    eager = EagerMatcher(LLMatcher(tokens.library, lark, log_level=0, limits=LIMITS), tokens)
    eager.mask()  # Raises if nothing fits the grammar, and caches the first mask for every copy.
    if not grammar.triggers:
        return _Compiled(eager, size)
    lazy = LazyMatcher(grammar, eager, tokens)
    lazy.mask()
    return _Compiled(lazy, size)
