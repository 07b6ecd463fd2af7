"""Random schemas in each notation, against the jsonschema package.

What a grammar accepts is valid, and what is valid is accepted, in any order of keys.
"""

import json
import random

import jsonschema
import pytest

from tests.chat.test_arguments import offered
from tests.chat.test_dialects import BY_NAME, parse
from tests.grammar.matching import small
from tokenmill.chat import ReplyParser
from tokenmill.chat.dialects import Call
from tokenmill.chat.tools import Toolset
from tokenmill.engine.grammar import Grammar
from tokenmill.errors import RequestError

SCALARS = [None, True, False, 0, 7, -12, 2.5, "", "a", "ab", "b c", 'é"\n']
LEAVES = [
    *({"type": kind} for kind in ("null", "boolean", "integer", "number", "string")),
    {},
    {"type": ["integer", "null"], "minimum": 1},
    {"type": "string", "minLength": 2},
    {"type": ["string", "boolean"], "maxLength": 1},
    {"type": "string", "pattern": "^a"},
    {"enum": ["a", "ab", 7, None]},
    {"const": True},
    {"$ref": "#"},
]


def random_object(draw, depth):
    names = draw.sample(["a", "ab", "b", "c d"], draw.randint(1, 3))
    return {
        "type": "object",
        "properties": {name: random_schema(draw, depth + 1) for name in names},
        "required": [name for name in names if draw.random() < 0.3],
        "additionalProperties": draw.choice([False, False, True, {"type": "integer"}]),
    }


def random_schema(draw, depth):
    kind = draw.choice(["leaf"] * 3 + ["object", "array", "anyOf", "allOf"] * (depth < 3))
    if kind == "leaf":
        return draw.choice(LEAVES)
    if kind == "object":
        return random_object(draw, depth)
    inner = [random_schema(draw, depth + 1) for _ in range(2)]
    if kind != "array":
        return {kind: inner}
    more = [{}, {"minItems": 1}, {"maxItems": 1}, {"prefixItems": inner[1:], "maxItems": 2}]
    return {"type": "array", "items": inner[0]} | draw.choice(more)


def random_value(draw, schema, root, depth=0):
    """Often one that fits."""
    if depth > 4 or draw.random() < 0.03:
        return draw.choice(SCALARS)
    if options := schema.get("anyOf") or schema.get("allOf") or [root] * ("$ref" in schema):
        return random_value(draw, draw.choice(options), root, depth + 1)
    if "properties" in schema:
        listed = [*schema["properties"].items(), *[("z", {})] * (draw.random() < 0.2)]
        chosen = [pair for pair in draw.sample(listed, len(listed)) if draw.random() < 0.8]
        return {name: random_value(draw, inner, root, depth + 1) for name, inner in chosen}
    if "items" in schema:
        inner = [*schema.get("prefixItems", ()), schema["items"], schema["items"]]
        return [random_value(draw, s, root, depth + 1) for s in inner[: draw.randint(0, 2)]]
    fitting = filter(jsonschema.Draft202012Validator(schema).is_valid, SCALARS)
    return draw.choice([*fitting] if draw.random() < 0.9 else SCALARS)


@pytest.mark.parametrize("family", ["hermes", "qwen-xml", "gemma4", "glm"])
def test_a_call_is_accepted_just_if_its_arguments_are_valid(family, rounds=40):
    draw, dialect, counts = random.Random(family), BY_NAME[family], {True: 0, False: 0}
    for _ in range(rounds):
        schema = random_object(draw, 0)
        tools = Toolset.read(offered(schema, strict=True), "auto", True).allowed
        grammar, validator = Grammar(dialect.call_grammar(tools)), jsonschema.Draft202012Validator
        values = [random_value(draw, schema, schema) for _ in range(6)]
        values = [value for value in values if isinstance(value, dict)]
        try:
            small().matcher(grammar)
        except RequestError as error:
            some_fit = any(map(validator(schema).is_valid, values))
            assert not some_fit or "circular references" in str(error), (schema, error)
            continue
        for value in values:
            text, valid = (
                dialect.write([Call("", "read", value)]),
                validator(schema).is_valid(value),
            )
            counts[valid] += 1
            if not small().accepts(grammar, text):
                assert not valid, (schema, text)
                continue
            # Qwen's 7 may be the string "7", so it is what the parser reads that must be valid.
            read = json.loads(parse(ReplyParser(dialect, tools), [text])[2][0][1])
            assert validator(schema).is_valid(read), (schema, text)
            assert read == value or not valid, (schema, text)
    assert min(counts.values()) > rounds
