"""Structured output: a `Grammar` says what may be written, and a `Matcher` holds an answer to it.

llguidance is imported when the first grammar is compiled.
"""

from tokenmill.engine.grammar.compiler import Compiler
from tokenmill.engine.grammar.grammar import Grammar, Trigger
from tokenmill.engine.grammar.matcher import Matcher
from tokenmill.engine.grammar.parts import (
    SPACE,
    Either,
    Gbnf,
    Json,
    Marker,
    Part,
    Regex,
    Repeat,
    Seq,
    Text,
    Until,
    optional,
)

__all__ = [
    "SPACE",
    "Compiler",
    "Either",
    "Gbnf",
    "Grammar",
    "Json",
    "Marker",
    "Matcher",
    "Part",
    "Regex",
    "Repeat",
    "Seq",
    "Text",
    "Trigger",
    "Until",
    "optional",
]
