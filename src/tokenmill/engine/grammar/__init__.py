"""Structured output: a `Grammar` says what may be written, and a `Matcher` masks tokens by it.

A grammar is composed of `parts`. `compiler` has `lark` write it in llguidance's notation, with the
help of `schema` for JSON Schema and `cfg` for GBNF. `eager` and `lazy` are the matchers. llguidance
is imported when the first grammar is compiled.
"""

from tokenmill.engine.grammar.compiler import Compiler
from tokenmill.engine.grammar.grammar import EarlyCall, Grammar, Trigger
from tokenmill.engine.grammar.matcher import Matcher
from tokenmill.engine.grammar.parts import (
    ATEM_VALUE_END,
    GEMMA_QUOTE,
    GLM_VALUE_END,
    QWEN_VALUE_END,
    SPACE,
    Either,
    Gbnf,
    Json,
    Marker,
    Notation,
    Part,
    Regex,
    Repeat,
    Seq,
    Text,
    Until,
    optional,
    python_keyword,
)
from tokenmill.engine.grammar.schema.alternatives import property_types
from tokenmill.engine.grammar.schema.keywords import repaired

__all__ = [
    "ATEM_VALUE_END",
    "GEMMA_QUOTE",
    "GLM_VALUE_END",
    "QWEN_VALUE_END",
    "SPACE",
    "Compiler",
    "EarlyCall",
    "Either",
    "Gbnf",
    "Grammar",
    "Json",
    "Marker",
    "Matcher",
    "Notation",
    "Part",
    "Regex",
    "Repeat",
    "Seq",
    "Text",
    "Trigger",
    "Until",
    "optional",
    "property_types",
    "python_keyword",
    "repaired",
]
