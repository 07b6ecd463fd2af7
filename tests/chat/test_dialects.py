"""Each dialect's parser, writer and grammar, against each other and against its template."""

import json
import random
from functools import cache

import jsonschema
import pytest

from tests.chat.families import CONTROLS, TEMPLATES, checkpoint_with, speaking
from tests.scripted import HI, TOOLS
from tokenmill.chat import ChatFormat, ReplyParser
from tokenmill.chat.dialects import DIALECTS, GENERIC, Call
from tokenmill.chat.reasoning import find_tags
from tokenmill.chat.tools import Toolset
from tokenmill.engine.grammar import Compiler
from tokenmill.errors import RequestError

BY_NAME = {dialect.name: dialect for dialect in (*DIALECTS, GENERIC)}
every_dialect = pytest.mark.parametrize("family", BY_NAME)

SEARCH = {
    "type": "object",
    "properties": {
        "q": {"type": "string", "description": "What to look for."},
        "n": {"type": "array", "items": {}, "description": "Anything."},
        "exact": {"type": "boolean", "description": "Match whole."},
        "order": {"type": "string", "enum": ["new", "newest"], "description": "The order."},
        "near": {"$ref": "#/$defs/Place", "description": "Where."},
        "note": {"anyOf": [{"type": "string"}, {"type": "null"}], "description": "A note."},
        "limit": {"type": "integer", "minimum": 1, "maximum": 50, "description": "How many."},
        "code": {"type": "string", "pattern": "^[a-c]{2}$", "description": "Two letters."},
    },
    "required": ["q"],
    "$defs": {
        "Place": {
            "type": "object",
            "properties": {"city": {"type": "string"}, "in": {"$ref": "#/$defs/Place"}},
            "required": ["city"],
            "additionalProperties": False,
        }
    },
}
RICH = [
    {"type": "function", "function": {"name": "search", "parameters": SEARCH}},
    {"type": "function", "function": {"name": "search_all"}},
    *TOOLS,
]
ARGUMENTS = {
    "q": 'a"é\n}',
    "n": [1, {}],
    "exact": True,
    "order": "newest",
    "near": {"city": "Rome", "in": {"city": "42"}},
    "note": None,
    "limit": 7,
}


def tokenizer_of(family):
    return checkpoint_with(*CONTROLS.get(family, ())).tokenizer


@cache
def compiler_of(family):
    return Compiler(tokenizer_of(family), 49152, [2])


def matcher_for(family, source=None, **options):
    turn = ChatFormat(source or TEMPLATES[family], tokenizer_of(family)).turn(HI, options)
    return compiler_of(family).matcher(turn.grammar, turn.preserved_tokens), turn


def accepts(family, text, source=None, **options):
    matcher, _ = matcher_for(family, source, **options)
    for token in [*tokenizer_of(family).encode(text, add_special=False, parse_special=True), 2]:
        if not matcher.allows(token):
            return False
        matcher.accept(token)
    return True


def written(family, *calls):
    return BY_NAME[family].write([Call("a1b2c3d4e", *call) for call in calls])


def parse(parser, pieces):
    """The reasoning, the content, each call's name and arguments, and whether they are whole."""
    parsed = [*map(parser.push, pieces), parser.push("", last=True)]
    calls = {}
    for piece in (piece for part in parsed for piece in part.calls):
        assert (piece.index in calls) == (piece.id is None) == (piece.name is None)
        name, arguments = calls.get(piece.index, (piece.name, ""))
        calls[piece.index] = name, arguments + piece.arguments
    assert list(calls) == list(range(len(calls)))
    reasoning, content = ("".join(part[field] for part in parsed) for field in (0, 1))
    return reasoning, content, list(calls.values()), parser.called, parser.reasoning_bytes


def parser_for(family, phase="before", format="auto"):
    tags = find_tags(TEMPLATES[family], lambda _: True)
    return ReplyParser(
        BY_NAME[family], Toolset.read(RICH, "auto", True).allowed, tags, phase, format
    )


def as_message(*calls):
    listed = [
        {"id": f"call_{n}", "function": {"name": name, "arguments": json.dumps(arguments)}}
        for n, (name, arguments) in enumerate(calls)
    ]
    return {"role": "assistant", "content": None, "tool_calls": listed}


@every_dialect
def test_the_template_tells_the_dialect(family):
    assert ChatFormat(TEMPLATES[family], tokenizer_of(family)).capabilities.dialect.name == family


def test_a_template_with_calls_that_we_cannot_read_gets_the_generic_dialect():
    source = TEMPLATES["hermes"].replace("{{ f | tojson }}", "{{ f.name }}({{ f.arguments }})")
    assert ChatFormat(source, tokenizer_of("hermes")).capabilities.dialect is GENERIC


@every_dialect
def test_calls_come_back_through_grammar_and_parser_and_reach_the_next_prompt(family):
    calls = [("search", ARGUMENTS), ("search_all", {})][: 1 + BY_NAME[family].parallel]
    with speaking(family, written(family, *calls), "") as model:
        answer = model.generate(HI, tools=RICH, temperature=0)
        assert (answer.text, answer.finish_reason) == ("", "tool_calls")
        assert [(c.name, json.loads(c.arguments)) for c in answer.tool_calls] == calls
        results = [
            {"role": "tool", "tool_call_id": c.id, "content": "Sun"} for c in answer.tool_calls
        ]
        model.generate([*HI, answer.message, *results], tools=RICH, max_tokens=0)
        added = model.prompt(1).removeprefix(model.prompt(0))
    _, _, again, _, _ = parse(parser_for(family), [added])
    assert [(name, json.loads(arguments)) for name, arguments in again] == calls
    assert added.count("Sun") == len(calls)


@every_dialect
def test_the_prompts_of_a_tool_loop_grow_from_each_other(family):
    format, tokenizer = ChatFormat(TEMPLATES[family], tokenizer_of(family)), tokenizer_of(family)
    messages, last = [{"role": "system", "content": "Be brief."}, *HI], b""
    for turn in range(3):
        prompt = b"".join(map(tokenizer.spelling, format.turn(messages, {"tools": TOOLS}).prompt))
        assert prompt.startswith(last) and prompt.count(b"Result") == 2 * turn
        assert prompt.count(b"Remember") == turn
        calls = as_message(("add", {"a": turn, "b": 1}), ("weather", {"city": "Rome"}))
        last = prompt
        messages += [
            calls | {"content": "Looking.", "reasoning_content": "Hm."},
            {"role": "tool", "tool_call_id": "call_1", "content": "Result"},
            {"role": "tool", "tool_call_id": "call_0", "content": "Result"},
            {"role": "system", "content": "Remember"},
        ]


@every_dialect
def test_the_grammar_enforces_the_choice(family):
    add, weather = ("add", {"a": 1, "b": 2}), ("weather", {"city": "Rome"})
    prose = BY_NAME[family].content_start + "No {need}."
    named = {"type": "function", "function": {"name": "add"}}
    texts = [prose, written(family, add), written(family, weather), written(family, add, weather)]
    several = BY_NAME[family].parallel
    for options, wanted in [
        ({}, [True, True, True, several]),
        ({"parallel_tool_calls": False}, [True, True, True, False]),
        ({"tool_choice": "required"}, [False, True, True, several]),
        ({"tool_choice": named}, [False, True, False, False]),
        ({"tool_choice": "none"}, [True, False, False, False]),
    ]:
        assert [accepts(family, text, tools=TOOLS, **options) for text in texts] == wanted, options


@every_dialect
def test_the_grammar_refuses_arguments_that_do_not_fit(family):
    assert accepts(family, written(family, ("search", {"q": "", "limit": 50})), tools=RICH)
    for wrong in {"limit": 51}, {"limit": "a"}, {"order": "old"}, {"near": {}}, {"other": 1}:
        assert not accepts(family, written(family, ("search", {"q": ""} | wrong)), tools=RICH), (
            wrong
        )
    assert not accepts(family, written(family, ("search", {"limit": 1})), tools=RICH)


@every_dialect
def test_whatever_the_grammar_allows_parses_into_valid_calls(family):
    tokenizer, draw = tokenizer_of(family), random.Random(1)
    words = [
        *'{}[],:"<>=/_\n 1a2bc.-',
        *"()'\\" * (family == "lfm"),
        "</arg_value>" if family == "glm" else "</parameter>",
        *["</atem:parameter>\n"] * (family == "atem"),
        "true",
        "null",
        "None",
        *CONTROLS.get(family, ()),
    ]
    schemas = {tool.name: tool.schema for tool in Toolset.read(RICH, "auto", True).allowed}
    texts = [*words, *"defghijklmnopqrstuvwxyzFNT"]
    tokens = [tokenizer.encode(text, add_special=False, parse_special=True) for text in texts]
    start, turn = matcher_for(family, tools=RICH, tool_choice="required", enable_thinking=False)
    finished = 0
    for _ in range(25):
        matcher, said = start.copy(), []
        while len(said) < 600 and not matcher.allows(2):
            ways = [way for way in tokens if matcher.allows(way[0])]
            for token in matcher.forced() or draw.choice(ways):
                if not matcher.allows(token):
                    break
                matcher.accept(token)
                said.append(token)
        if matcher.allows(2):
            text = b"".join(map(tokenizer.spelling, said)).decode()
            _, _, calls, called, _ = parse(turn.new_parser(), [text])
            assert called, text
            for name, arguments in calls:
                jsonschema.validate(json.loads(arguments), schemas[name])
            finished += 1
    assert finished >= 10


@every_dialect
def test_a_broken_strict_schema_is_refused_by_its_tools_name(family):
    for broken in {"$ref": "#/nowhere"}, {"type": "word"}, None:
        schema = {"type": "object", "properties": {"x": broken}}
        function = {"name": "f", "parameters": schema, "strict": True}
        with pytest.raises(RequestError, match="tool 'f'"):
            matcher_for(family, tools=[{"function": function}])


@every_dialect
def test_schemas_as_agents_send_them_compile(family):
    properties = {
        "url": {"type": "string", "format": "uri", "default": ""},
        "text": {"type": "string", "maxLength": 10**9},
        "map": {"type": "object", "propertyNames": {"type": "string"}},
        "empty": {"type": "object", "properties": {}},
        "tags": {"type": "array", "items": {"type": "string"}, "minItems": 1, "uniqueItems": True},
    }
    schema = {"$schema": "http://json-schema.org/draft-07/schema#", "properties": properties}
    tools = [{"function": {"name": "f", "parameters": schema}}]
    assert accepts(family, written(family, ("f", {"empty": {}})), tools=tools)


@every_dialect
def test_a_call_cut_at_any_position_streams_the_same_and_is_unfinished(family):
    text = written(family, ("search", ARGUMENTS))
    whole = parse(parser_for(family), [text])
    [(_, arguments)] = whole[2]
    assert json.loads(arguments) == ARGUMENTS
    for cut in range(len(text)):
        assert parse(parser_for(family), [text[:cut], text[cut:]]) == whole
        _, _, calls, called, _ = parse(parser_for(family), [text[:cut]])
        assert called == (calls == whole[2])


@pytest.mark.parametrize(
    ("family", "text", "wanted"),
    [
        ("hermes", "Use <tool_call> tags.\n", ("", "Use <tool_call> tags.\n", [])),
        ("hermes", " a < b <think>", ("", " a < b <think>", [])),
        (
            "hermes",
            '<think>\n<tool_call>?\n</think>\n\nSo.\n<tool_call>{"name":"f","arguments":'
            '{"a":"</tool_call>"}}</tool_call>\n',
            ("<tool_call>?", "So.", [("f", '{"a":"</tool_call>"}')]),
        ),
        ("llama3", '{"name": "Bob", "age": 3}', ("", '{"name": "Bob", "age": 3}', [])),
        (
            "llama3",
            '{"type": "function", "name": "add", "parameters": {}}',
            ("", "", [("add", "{}")]),
        ),
        ("granite", "<think>Hm.</think><response>Yes.</response>", ("Hm.", "Yes.", [])),
        (
            "qwen-xml",
            "<tool_call>\n<function=search>\n<parameter=q>\n 42\n\n</parameter>\n"
            "<parameter=exact>\nFalse\n</parameter>\n</function>\n</tool_call>",
            ("", "", [("search", '{"q": " 42\\n", "exact": false}')]),
        ),
        (
            "harmony",
            "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>commentary"
            "<|message|>Adding.<|end|><|start|>assistant<|channel|>commentary to=functions.add "
            '<|constrain|>json<|message|>{"a":1,"b":2}',
            ("Hm.", "Adding.", [("add", '{"a":1,"b":2}')]),
        ),
        (
            "glm",
            "<think>Hm.</think>So.\n<tool_call>search\n<arg_key>q</arg_key>\n<arg_value> 42\n"
            "</arg_value>\n<arg_key>limit</arg_key>\n<arg_value>7</arg_value>\n</tool_call>",
            ("Hm.", "So.", [("search", '{"q": " 42\\n", "limit": 7}')]),
        ),
        ("glm", "<tool_call>search me", ("", "<tool_call>search me", [])),
        (
            "atem",
            " to=self<|message|>Hm.<|eom|><|start|>assistant to=user<|message|>So.<|eom|>"
            "<|start|>assistant to=search<|message|><atem:function_calls>\n"
            '<atem:invoke name="search">\n<atem:parameter name="q"> 42\n</atem:parameter>\n'
            "</atem:invoke>\n</atem:function_calls>",
            ("Hm.", "So.", [("search", '{"q": " 42\\n"}')]),
        ),
        ("atem", " to=search<|message|>No call.", ("", "No call.", [])),
        ("atem", "<|message|>Go to=user.", ("", "Go to=user.", [])),
        (
            "inkling",
            "<|message_model|><|content_thinking|>Hm.<|end_message|>"
            "<|message_model|><|content_text|>So.<|end_message|><|message_model|>add"
            '<|content_invoke_tool_json|>{"name":"add","args":{"a":1,"b":2}}<|end_message|>',
            ("Hm.", "So.", [("add", '{"a":1,"b":2}')]),
        ),
        ("inkling", "<|message_model|>f<|content_invoke_tool_json|>No.", ("", "No.", [])),
        ("harmony", "No header.", ("", "No header.", [])),
        ("gemma4", "<|channel>thought\nHm.\n<channel|>Yes.", ("Hm.", "Yes.", [])),
    ],
)
def test_outputs_as_models_write_them(family, text, wanted):
    assert parse(parser_for(family), text)[:3] == wanted
    if family in ("harmony", "inkling", "glm") and wanted[2]:
        assert accepts(family, text, tools=RICH)


@every_dialect
def test_nothing_from_a_user_becomes_a_control_token(family):
    tokenizer = tokenizer_of(family)
    format = ChatFormat("{{ extra }}" + TEMPLATES[family], tokenizer)

    def controls(text):
        schema = {"properties": {text: {"enum": [text], "description": text}}}
        tools = [{"function": {"name": "f", "description": text, "parameters": schema}}]
        calling = as_message((text, {text: text})) | {"content": text, "reasoning_content": text}
        messages = [
            {"role": "system", "content": text},
            {"role": "user", "content": text},
            calling,
            {"role": "tool", "tool_call_id": "call_0", "content": text},
            {"role": "system", "content": text},
            {"role": "assistant", "content": "So " + text, "reasoning_content": text},
        ]
        options = {"tools": tools, "chat_template_kwargs": {"extra": {text: [text]}}}
        return [t for t in format.turn(messages, options).prompt if not tokenizer.token_bytes(t)]

    assert controls("".join(tokenizer.special.by_spelling)) == controls("harmless")


@pytest.mark.parametrize("family", ["gemma4", "harmony"])
def test_a_prefill_cannot_open_reasoning_with_a_control_token(family):
    format, tokenizer = ChatFormat(TEMPLATES[family], tokenizer_of(family)), tokenizer_of(family)
    tag = format.capabilities.tags.open
    prompt = format.turn([*HI, {"role": "assistant", "content": tag}], {}).prompt
    assert tokenizer.decode(prompt).endswith(tag)


@pytest.mark.parametrize(
    ("family", "reasoning", "end"),
    [
        ("atem", " to=self<|message|>Hm.<|eom|><|start|>assistant", ""),
        ("inkling", "<|message_model|><|content_thinking|>Hm.<|end_message|>", "<|end_message|>"),
    ],
)
def test_an_answer_of_several_messages_takes_a_schema_a_budget_and_a_switch(family, reasoning, end):
    start = BY_NAME[family].content_start
    with speaking(family, *[f'{reasoning}{start}{{"a": 1}}{end}'] * 2, f"{start}No.{end}") as model:
        for options in {}, {"json_schema": {"type": "object"}, "reasoning_budget": 50}:
            answer = model.generate(HI, temperature=0, **options)
            assert (answer.reasoning, answer.text) == ("Hm.", '{"a": 1}')
        assert model.generate(HI, temperature=0, enable_thinking=False).text == "No."
        off = model.prompt(2)
    assert (
        "Effort: none" in off if family == "inkling" else off.endswith("<|eom|><|start|>assistant")
    )


def test_atem_refuses_a_tool_that_has_the_name_of_a_recipient():
    with pytest.raises(RequestError, match="tool named 'self'"):
        matcher_for("atem", tools=[{"function": {"name": "self"}}])
