"""Calls as models really write them, and tools as clients really define them."""

import json
from itertools import permutations

import pytest

from tests.chat.families import TEMPLATES, speaking
from tests.chat.test_dialects import accepts, every_dialect, matcher_for, parse, written
from tests.scripted import HI

INTEGER, STRING = {"type": "integer"}, {"type": "string"}


def offered(parameters, **more):
    return [{"function": {"name": "read", "parameters": parameters, **more}}]


READ = offered(
    {"properties": {"path": STRING, "offset": INTEGER, "limit": INTEGER}, "required": ["path"]}
)
THINKING = TEMPLATES["qwen-xml"] + "<think>\n"


def call(family, arguments):
    """With the keys in the order given, which Gemma's writer would sort."""
    if family != "gemma4":
        return written(family, ("read", arguments))
    inside = (written(family, ("f", {k: v})).split("{", 1)[1][:-13] for k, v in arguments.items())
    return f"<|tool_call>call:read{{{','.join(inside)}}}<tool_call|>"


def read_back(family, text, tools, source=None):
    """The reasoning, the content and the calls' arguments. None if the grammar refuses the text."""
    if not accepts(family, text, source, tools=tools):
        return None
    turn = matcher_for(family, source, tools=tools)[1]
    whole = parse(turn.new_parser(), [text])
    assert parse(turn.new_parser(), text) == whole
    return whole[0], whole[1], [json.loads(arguments) for _, arguments in whole[2]]


def arguments_of(family, arguments, tools):
    found = read_back(family, call(family, arguments), tools)
    return found and found[2][0]


@every_dialect
def test_arguments_come_in_any_order_but_each_once(family):
    given = {"path": "a.py", "offset": 10, "limit": 5}
    for order in permutations(given.items()):
        assert arguments_of(family, dict(order), READ) == given
    assert not accepts(family, call(family, {"limit": 5, "offset": 1}), tools=READ)
    assert not accepts(family, call(family, given).replace("limit", "offset"), tools=READ)


@every_dialect
def test_the_keys_of_an_object_within_the_arguments_come_in_any_order(family):
    edit = {"properties": {"old": STRING, "new": STRING}, "required": ["old", "new"]}
    tools = offered({"properties": {"edits": {"type": "array", "items": edit}}})
    given = {"edits": [{"new": "b", "old": "a"}, {"old": "c", "new": "d"}]}
    assert arguments_of(family, given, tools) == given


@pytest.mark.parametrize("rule", [{"maxProperties": 2}, {"patternProperties": {"^x": STRING}}])
def test_a_rare_keyword_fixes_no_order(rule):
    tools = offered({"properties": {"a": INTEGER, "b": INTEGER}, "required": ["a", "b"]} | rule)
    assert arguments_of("hermes", {"b": 1, "a": 2}, tools) == {"b": 1, "a": 2}


def test_a_tool_may_have_more_arguments_than_a_rule_has_bits():
    names = [f"a{n}" for n in range(70)]
    tools = offered({"properties": dict.fromkeys(names, INTEGER), "required": ["a69"]})
    given = dict.fromkeys(reversed(names), 1)
    assert arguments_of("hermes", given, tools) == given
    assert arguments_of("hermes", {"a1": 1}, tools) is None


@pytest.mark.parametrize("family", ["qwen-xml", "gemma4", "glm", "atem", "lfm"])
@pytest.mark.parametrize(
    ("rules", "valid", "invalid"),
    [
        ({"minLength": 2}, 'a"\n\\', "a"),
        ({"maxLength": 2}, "é\n", "abc"),
        ({"pattern": "^[a-c]+$"}, "abc", "abd"),
        ({"format": "date"}, "2026-02-03", "today"),
        ({"enum": ["1", "a b"]}, "1", "2"),
    ],
)
def test_a_string_with_rules_is_still_bare_text(family, rules, valid, invalid):
    tools = offered({"properties": {"x": STRING | rules}})
    assert arguments_of(family, {"x": valid}, tools) == {"x": valid}
    assert arguments_of(family, {"x": invalid}, tools) is None


@pytest.mark.parametrize(
    ("schema", "value"),
    [
        (STRING, "<list>\n  <parameter>a</parameter>\n</list>\n"),
        (STRING, ""),
        (STRING, "null"),
        ({"type": ["string", "null"]}, None),
        ({"type": ["string", "integer"]}, 7),
        ({"type": ["string", "integer"]}, "7 days"),
        ({"type": ["string", "integer"]}, "true"),
        ({"type": ["string", "integer"], "minLength": 2}, 0),
        ({"type": ["string", "integer"]}, " 7"),
        ({}, {"a": [1]}),
        ({}, "[x] done"),
        ({"type": "object", "additionalProperties": INTEGER}, {"b": 1, "a": 2}),
    ],
)
@pytest.mark.parametrize("family", ["qwen-xml", "glm", "atem"])
def test_the_schema_tells_the_type_of_a_value_between_tags(family, schema, value):
    tools = offered({"properties": {"x": schema, "y": INTEGER}})
    assert arguments_of(family, {"x": value, "y": 1}, tools) == {"x": value, "y": 1}


def python_call(arguments):
    return f"<|tool_call_start|>[read({arguments})]<|tool_call_end|>"


@pytest.mark.parametrize(
    ("schema", "value"),
    [
        (STRING, 'a"\n\\ é)]'),
        (STRING, 'it\'s "both"'),
        (STRING | {"enum": ["a", "it's"]}, "a"),
        (STRING | {"format": "date"}, "2026-02-03"),
        ({"type": "boolean"}, False),
        ({"type": ["number", "null"]}, None),
        ({"type": "number"}, -1.5e-07),
        ({"properties": {"a b": {"type": "array"}}}, {"a b": [True, None, "=", {"k": 1}]}),
        ({"type": "object", "additionalProperties": INTEGER}, {"b": 1, "it's": 2}),
    ],
)
def test_lfm_may_write_a_value_as_python_prints_it_or_as_json(schema, value):
    tools = offered({"properties": {"x": schema, "y": INTEGER}})
    for text in repr(value), json.dumps(value):
        assert read_back("lfm", python_call(f"x={text}, y=1"), tools)[2] == [{"x": value, "y": 1}]


@pytest.mark.parametrize(
    ("schema", "text"),
    [
        (STRING | {"enum": ["a"]}, "'b'"),
        (STRING | {"maxLength": 2}, "'abc'"),
        ({"const": True}, "False"),
        (INTEGER, "None"),
        ({"properties": {"a": INTEGER}, "additionalProperties": STRING}, "{'a': 'b'}"),
    ],
)
def test_pythons_spellings_are_held_to_the_schema(schema, text):
    tools = offered({"properties": {"x": schema}, "required": ["x"]})
    assert not accepts("lfm", python_call(f"x={text}"), tools=tools)


def test_lfm_can_call_with_any_name_of_an_argument_and_under_any_strict_schema():
    given = {"a b": 1, "x=(": 2, "é": 3}
    tools = offered({"properties": dict.fromkeys(given, INTEGER)})
    assert arguments_of("lfm", given, tools) == given
    tools = offered({"properties": {"a": INTEGER}, "minProperties": 1}, strict=True)
    assert read_back("lfm", python_call('{"a": 1}'), tools)[2] == [{"a": 1}]


BODY = "<function=read>\n<parameter=path>\na\n</parameter>\n</function>"
WHOLE, CALL = f"<tool_call>\n{BODY}\n</tool_call>", {"path": "a"}


@pytest.mark.parametrize(
    ("family", "text", "wanted"),
    [
        ("qwen-xml", f"So.\n{BODY}\n</tool_call>", ("", "So.", [CALL])),
        ("qwen-xml", BODY, ("", "", [CALL])),
        ("qwen-xml", f"{BODY}\n</tool_call>\n{WHOLE}", ("", "", [CALL, CALL])),
        ("qwen-xml", f"<think>\nHm.\n{WHOLE}\n{WHOLE}", ("Hm.", "", [CALL, CALL])),
        ("qwen-xml", "<think>A <tool_call>?</think>No.", ("A <tool_call>?", "No.", [])),
        ("qwen-xml", "<functional> <function=f>", ("", "<functional> <function=f>", [])),
        ("qwen-xml", WHOLE.replace("\na\n", "\n"), ("", "", [{"path": ""}])),
        ("qwen-xml", BODY.replace("path", "file"), None),
        ("qwen-xml", "<think>Hm." + WHOLE.replace("path", "file"), None),
        (
            "hermes",
            '<tool_call>\n{"arguments": {"path": "a"}, "name": "read"}\n</tool_call>',
            ("", "", [CALL]),
        ),
        ("llama3", json.dumps({"name": "read", "parameters": CALL}, indent=4), ("", "", [CALL])),
        ("llama3", '{"name":"read","arguments":{"path":"a"}}', ("", "", [CALL])),
        (
            "granite",
            "<|tool_call|>" + json.dumps([{"name": "read", "arguments": CALL}], indent=4),
            ("", "", [CALL]),
        ),
        ("gemma4", "Yes.<|channel>thought\n<channel|>", ("", "Yes.", [])),
        ("gemma4", "Yes.<channel|>", ("", "Yes.", [])),
        (
            "harmony",
            '<|channel|>analysis to=functions.read code<|message|>{"path":"a"}',
            ("", "", [CALL]),
        ),
        (
            "harmony",
            "<|channel|>commentary to=assistant<|channel|>analysis<|message|>Hm.<|end|>"
            "<|start|>assistant<|channel|>final<|message|>Yes.",
            ("Hm.", "Yes.", []),
        ),
    ],
)
def test_the_grammar_and_the_parser_take_what_models_write_in_practice(family, text, wanted):
    assert read_back(family, text, READ) == wanted


@pytest.mark.parametrize(
    "options", [{}, {"tool_choice": "required"}, {"json_schema": {}}, {"reasoning_budget": 20}]
)
def test_a_call_ends_reasoning_that_was_not_closed(options):
    path = "a" + " b" * 30  # It is still being written when the budget would run out.
    text = "Hm.\n" + written("qwen-xml", ("read", {"path": path}))
    with speaking("qwen-xml", text, template=THINKING) as model:
        answer = model.generate(HI, tools=READ, temperature=0, **options)
    assert (answer.reasoning, answer.text, answer.finish_reason) == ("Hm.", "", "tool_calls")
    assert json.loads(answer.tool_calls[0].arguments) == {"path": path}


@pytest.mark.parametrize("family", ["hermes", "qwen-xml", "gemma4", "lfm"])
@pytest.mark.parametrize(
    ("parameters", "valid", "invalid"),
    [
        ({"type": "object", "properties": []}, {}, {"x": 1}),
        ({"type": "object", "properties": None, "required": None}, {}, {"x": 1}),
        ({"type": "", "properties": {"x": INTEGER}}, {"x": 1}, {"x": "a"}),
        ({"properties": {"x": {"type": ""}, "y": INTEGER}}, {"x": "a"}, {"y": "a"}),
        ({"properties": {"x": INTEGER | {"required": True}}}, {"x": 1}, {}),
        ({"properties": {"x": INTEGER}, "required": True}, {}, {"x": "a"}),
        ({"properties": {"x": {"type": "INTEGER"}, "y": "int"}}, {"x": 1, "y": 2}, {"y": "a"}),
        ({"properties": {"x": None, "y": {"$ref": "#/none"}}}, {"x": 1, "y": 2}, {"z": 1}),
        ({"properties": {"x": STRING | {"enum": [], "pattern": "("}}}, {"x": "a"}, {"z": 1}),
        ({"properties": {"x": {"type": "array", "items": None}}}, {"x": [1]}, {"x": 1}),
        ({"properties": {"x": INTEGER | {"enum": ["1"]}}}, {"x": 1}, {"z": 1}),
        ({"properties": {"x": INTEGER}, "not": {}}, {"x": 1}, {"x": "a"}),
        (
            {
                "properties": {"x": {"$ref": "#/components/schemas/X"}},
                "components": {"schemas": {"X": {"type": "int", "maximum": "9"}}},
            },
            {"x": 1},
            {"x": "a"},
        ),
    ],
)
def test_what_can_be_read_of_a_careless_tool_is_enforced(family, parameters, valid, invalid):
    assert arguments_of(family, valid, offered(parameters)) == valid
    assert arguments_of(family, invalid, offered(parameters)) is None
