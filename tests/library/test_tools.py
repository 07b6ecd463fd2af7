"""Tool calls, as a caller of the library sees them."""

import asyncio
import json
from datetime import datetime

import pytest

import tokenmill
from tests import tiny
from tests.scripted import AGENT_TEMPLATE, HI, TOOLS, ScriptedModel, call_text, encode, tool
from tokenmill.chat.templates import clock

WEATHER, ADD = call_text("weather", city="Paris"), call_text("add", a=1, b=2)
ASK = {"tools": TOOLS, "temperature": 0}
NOWHERE = {"$ref": "#/nowhere"}


def names(answer):
    return [call.name for call in answer.tool_calls]


def test_parallel_calls_stream_with_their_own_index_and_id():
    async def read(model):
        return [delta async for delta in model.astream(HI, **ASK)]

    with ScriptedModel.agent(f"<think>Hm.</think>\nOn it.\n{WEATHER}\n{ADD}") as model:
        deltas = asyncio.run(read(model))
    pieces = [piece for delta in deltas for piece in delta.tool_calls]
    opened = [piece for piece in pieces if piece.id]
    assert [(piece.index, piece.name) for piece in opened] == [(0, "weather"), (1, "add")]
    assert opened[0].id != opened[1].id
    arguments = ["".join(p.arguments for p in pieces if p.index == index) for index in (0, 1)]
    assert arguments == ['{"city": "Paris"}', '{"a": 1, "b": 2}']
    assert "".join(delta.reasoning + delta.text for delta in deltas) == "Hm.On it."
    assert deltas[-1].finish_reason == "tool_calls"


def test_a_call_that_is_cut_off_ends_as_length_and_can_be_sent_back():
    with ScriptedModel.agent(WEATHER) as model:
        answer = model.generate(HI, max_tokens=len(encode(WEATHER)) - 10, **ASK)
        assert answer.finish_reason == "length"
        assert answer.tool_calls[0].arguments.startswith('{"city"')
        model.generate([*HI, answer.message, {"role": "tool", "content": "Bad JSON"}], **ASK)
        assert '{"unparsed": "{\\"city\\"' in model.prompt()


def test_tool_choice_beats_what_the_model_would_say():
    named = {"type": "function", "function": {"name": "add"}}
    with ScriptedModel.agent("Hello", WEATHER, WEATHER, f"{WEATHER}\n{ADD}") as model:
        ask = ASK | {"enable_thinking": False, "max_tokens": 200}
        assert model.generate(HI, tool_choice="required", **ask).finish_reason == "tool_calls"
        [call] = model.generate(HI, tool_choice=named, **ask).tool_calls
        assert call.name == "add" and json.loads(call.arguments).keys() == {"a", "b"}
        assert names(model.generate(HI, tool_choice="none", **ask)) == []
        assert names(model.generate(HI, parallel_tool_calls=False, **ask)) == ["weather"]
    assert len({request.prompt for request in model.requests}) == 1


def test_with_a_schema_the_model_calls_or_answers_in_it():
    schema = {"type": "object", "properties": {"a": {"type": "string"}}}
    with ScriptedModel.agent(ADD, '{"a": "<tool_call>"}') as model:
        calling = model.generate(HI, json_schema=schema, **ASK)
        assert (names(calling), calling.parsed) == (["add"], None)
        assert model.generate(HI, json_schema=schema, **ASK).parsed == {"a": "<tool_call>"}


@pytest.mark.parametrize("template", [AGENT_TEMPLATE, tiny.CHATML], ids=["own", "generic"])
@pytest.mark.parametrize("on_token", [None, lambda token: None])
def test_a_chat_runs_a_tool_loop_and_computes_nothing_twice(template, on_token):
    with ScriptedModel.agent(f"{WEATHER}\n{ADD}", ADD, "Done.", template=template) as model:
        chat = model.chat(**ASK)
        first = chat.send("Hi", on_token=on_token)
        with pytest.raises(tokenmill.RequestError, match="a list of 2"):
            chat.send_results(["Sun"])
        second = chat.send_results(["Sun", {"sum": 3}], on_token=on_token)
        third = chat.send_results([3], on_token=on_token)
        with pytest.raises(tokenmill.RequestError, match="called no tool"):
            chat.send_results([3])
    assert (names(first), names(second), third.text) == (["weather", "add"], ["add"], "Done.")
    assert second.usage.cached_tokens >= first.usage.prompt_tokens
    assert third.usage.cached_tokens >= second.usage.prompt_tokens
    assert '"weather"' in model.prompt(0) and '{"sum": 3}' in model.prompt(1)
    assert chat.messages[3]["tool_call_id"] == first.tool_calls[1].id


def test_midnight_does_not_change_the_prompt_of_a_conversation(monkeypatch):
    class Days:
        now = iter(datetime(2030, 1, day) for day in range(1, 9)).__next__

    monkeypatch.setattr(clock, "datetime", Days)
    with ScriptedModel.agent("Yes", template="{{ strftime_now('%d') }}" + tiny.CHATML) as model:
        model.generate([*HI, model.generate(HI).message, *HI])
        model.generate(HI)
    assert [model.prompt(index)[:2] for index in range(3)] == ["01", "01", "03"]


def test_the_order_of_a_clients_keys_does_not_change_the_prompt():
    def backwards(value):
        return dict(reversed(value.items()))

    turned = [backwards(t | {"function": backwards(t["function"])}) for t in TOOLS]
    with ScriptedModel.agent("") as model:
        assert model.prompt_tokens(HI, tools=turned) == model.prompt_tokens(HI, tools=TOOLS)


REFUSES = "{{ raise_exception('no') if 'system' in messages[1:] | map(attribute='role') }}"
ALTERNATES = (
    "{% for m in messages %}"
    "{{ raise_exception('no') if (m.role == 'user') != (loop.index0 is even) }}{% endfor %}"
)


@pytest.mark.parametrize(
    ("start", "wanted"),
    [
        ("", "system\nNote<|im_end|>\n<|im_start|>user\nMore"),
        (REFUSES, "user\nNote<|im_end|>\n<|im_start|>user\nMore"),
        (ALTERNATES, "user\nNote\n\nMore"),
        (
            "{% set messages = messages | selectattr('role', 'eq', 'system') | list"
            " + messages | rejectattr('role', 'eq', 'system') | list %}",
            "user\nNote<|im_end|>\n<|im_start|>user\nMore",
        ),
    ],
    ids=["takes", "refuses", "alternates", "moves"],
)
def test_a_system_message_stays_in_its_place(start, wanted):
    with ScriptedModel.agent("Yes", template=start + tiny.CHATML) as model:
        first = model.generate(HI)
        later = [{"role": "system", "content": "Note"}, {"role": "user", "content": "More"}]
        second = model.generate([*HI, first.message, *later])
    assert f"Yes<|im_end|>\n<|im_start|>{wanted}<|im_end|>" in model.prompt()
    assert second.usage.cached_tokens >= first.usage.prompt_tokens


def test_user_messages_in_a_row_are_joined_where_roles_must_alternate():
    with ScriptedModel.agent("Yes", template=ALTERNATES + tiny.CHATML) as model:
        model.generate([*HI, {"role": "user", "content": "More"}])
    assert "user\nHi\n\nMore<|im_end|>" in model.prompt()


@pytest.mark.parametrize("template", [AGENT_TEMPLATE, "{# <think> #}" + tiny.CHATML])
def test_reasoning_calls_and_results_reach_the_prompt_in_order(template):
    with ScriptedModel.agent(f"<think>Ponder</think>Checking{WEATHER}", template=template) as model:
        chat = model.chat(**ASK)
        chat.send("Hi")
        chat.send_results(["Sunny"])
    places = [model.prompt().index(text) for text in ("Ponder", "Checking", "Paris", "Sunny")]
    assert places == sorted(places)


def defined(**function):
    return {"tools": [{"type": "function", "function": {"name": "f"} | function}]}


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"tools": "weather"}, "tools must be a list"),
        ({"tools": [None]}, r"tools\[0\] must be an object"),
        ({"tools": [{"type": "web_search"}]}, "type must be 'function'"),
        ({"tools": [tool("f"), tool("f")]}, "two tools are named 'f'"),
        (defined(name='a"b'), "name must be"),
        (defined(description=3), "description must be"),
        (defined(description="\ud800"), "lone surrogate"),
        (defined(parameters={"type": "string"}, strict=True), "of type 'object'"),
        (defined(parameters={"properties": []}, strict=True), "properties must be an object"),
        (defined(parameters={"required": "x"}, strict=True), "required must be a list"),
        (defined(parameters={"default": {1}}), "cannot be written as JSON"),
        (defined(parameters={"$ref": "#/nowhere"}, strict=True), "tool 'f'"),
        (defined(parameters={"default": json.loads("[" * 200 + "]" * 200)}), "nested more than"),
        (defined(parameters=NOWHERE, strict=True) | {"tool_choice": "none"}, "tool 'f'"),
        (
            {
                "tools": TOOLS + defined(parameters=NOWHERE, strict=True)["tools"],
                "tool_choice": {"function": {"name": "add"}},
            },
            "tool 'f'",
        ),
        ({"tools": TOOLS, "tool_choice": "required", "json_schema": NOWHERE}, "points to nothing"),
        ({"tools": TOOLS, "tool_choice": "required", "regex": "(?=a)"}, "look-around"),
        ({"tools": TOOLS, "ignore_eos": True}, "ignore_eos cannot be used with tools"),
        (
            {"regex": "a", "grammar_lazy": True, "grammar_triggers": ["a"], "ignore_eos": True},
            "ignore_eos cannot be used with grammar_lazy",
        ),
        ({"tool_choice": "required"}, "needs tools"),
        ({"tools": TOOLS, "tool_choice": "any"}, "tool_choice must be"),
        ({"tools": TOOLS, "tool_choice": {"function": {"name": "f"}}}, "not among the tools"),
        ({"tools": TOOLS, "parallel_tool_calls": 1}, "parallel_tool_calls must be"),
    ],
)
def test_bad_tools_are_refused(options, cause):
    with ScriptedModel.agent("") as model, pytest.raises(tokenmill.RequestError, match=cause):
        model.stream(HI, **options)
