"""The Responses routes, through the real client."""

import json
import re
from dataclasses import replace
from itertools import groupby

import openai
import pydantic
import pytest
from openai.types.responses import Response, ResponseStreamEvent

from tests.scripted import HI, TOOLS, call_text
from tokenmill.library.generation.results import DeltaParser

PATH = "/v1/responses"
PARIS = call_text("weather", city="Paris")
WEATHER, ADD = ({"type": "function", **tool["function"]} for tool in TOOLS)
MATHS = {"type": "namespace", "name": "maths", "description": "Sums.", "tools": [ADD]}
PATCH = {"type": "custom", "name": "patch", "description": "Edits."}


class Weather(pydantic.BaseModel):
    city: str


def ask(served, stream, input="Hi", **options):
    request = {"model": "any", "input": input} | options
    if not stream:
        return served.client.responses.create(**request)
    with served.client.responses.stream(**request) as events:
        *_, last = events
        return last.response


def test_a_tool_loop_replays_reasoning_text_and_calls_as_one_turn(agent, stream):
    served = agent(f"<think>Ask.</think>One moment.{PARIS}", "Sunny.")
    options = {"tools": [WEATHER], "instructions": "Be brief."}
    first = ask(served, stream, **options)
    reasoning, _, call = first.output
    assert (reasoning.content[0].text, first.output_text) == ("Ask.", "One moment.")
    assert (call.name, json.loads(call.arguments)) == ("weather", {"city": "Paris"})
    result = {"type": "function_call_output", "call_id": call.call_id, "output": "21 C"}
    second = ask(served, stream, [*HI, *first.output, result], **options)
    assert (second.output_text, second.status) == ("Sunny.", "completed")
    assert served.model.prompt() == served.model.prompt(0) + (
        f"<think>Ask.</think>One moment.{PARIS}<|im_end|>\n"
        "<|im_start|>tool\n21 C<|im_end|>\n<|im_start|>assistant\n"
    )
    assert second.usage.input_tokens_details.cached_tokens >= first.usage.input_tokens


def test_replies_fit_the_clients_types_and_events_come_in_order(agent):
    served = agent(f"<think>Ask.</think>One moment.{PARIS}{call_text('patch', input='+a')}")
    body = {
        "input": "Hi",
        "tools": [WEATHER, MATHS, PATCH],
        "tool_choice": {"type": "allowed_tools"},
    }
    body["tool_choice"] |= {"mode": "auto", "tools": [WEATHER, PATCH]}
    Response.model_validate_json(served.raw(PATH, body)[1])
    events = served.events(PATH, body)
    pydantic.TypeAdapter(list[ResponseStreamEvent]).validate_python(events)
    assert [event["sequence_number"] for event in events] == list(range(len(events)))

    def item(stem, has_part=False):
        inner = [f"{stem}.delta", f"{stem}.done"]
        inner = ["content_part.added", *inner, "content_part.done"] if has_part else inner
        return ["output_item.added", *inner, "output_item.done"]

    assert [name for name, _ in groupby(e["type"].removeprefix("response.") for e in events)] == [
        *("created", "in_progress"),
        *item("reasoning_text", has_part=True),
        *item("output_text", has_part=True),
        *item("function_call_arguments"),
        *item("custom_tool_call_input"),
        "completed",
    ]
    # Codex reads nothing of a call but this event.
    done = [event["item"] for event in events if event["type"] == "response.output_item.done"]
    assert done == events[-1]["response"]["output"]
    deltas = [event for event in events if "delta" in event]
    joined = ["".join(e["delta"] for e in deltas if e["item_id"] == each["id"]) for each in done]
    assert joined == ["Ask.", "One moment.", done[2]["arguments"], "+a"]


def test_every_function_is_usable_beside_a_namespace_and_a_hosted_tool(agent, stream):
    text = PARIS + call_text("maths__add", a=1, b=2) + call_text("patch", input='+"a"\n')
    served, tools = agent(text), [WEATHER, MATHS, PATCH, {"type": "web_search"}]
    response = ask(served, stream, tools=tools)
    named = [(call.type, call.namespace, call.name) for call in response.output]
    assert named == [
        ("function_call", None, "weather"),
        ("function_call", "maths", "add"),
        ("custom_tool_call", None, "patch"),
    ]
    assert response.output[2].input == '+"a"\n'
    assert [tool.type for tool in response.tools] == ["function", "namespace", "custom"]
    results = [
        {"type": f"{c.type}_output", "call_id": c.call_id, "output": "ok"} for c in response.output
    ]
    ask(served, stream, [*HI, *response.output, *results], tools=tools)
    assert text in served.model.prompt() and "Sums." in served.model.prompt()


def test_tool_choice_is_enforced(agent):
    served, options = agent("", PARIS), {"tools": [WEATHER, MATHS], "max_output_tokens": 30}
    options["extra_body"] = {"seed": 2}  # A call that is forced off the script is drawn at random.

    def names(choice):
        response = ask(served, False, tool_choice=choice, parallel_tool_calls=False, **options)
        return [item.name for item in response.output if item.type == "function_call"]

    assert names("required") and not names("none")
    assert names({"type": "function", "name": "add"}) == ["add"]
    allowed = {"type": "allowed_tools", "mode": "required"}
    assert names(allowed | {"tools": [{"type": "function", "name": "add"}]}) == ["add"]


def test_items_are_accepted_as_codex_sends_them(agent):
    def message(role, text, kind="input_text"):
        return {"type": "message", "role": role, "content": [{"type": kind, "text": text}]}

    served = agent("Hi")
    items = [message("developer", "B"), message("user", "C"), message("user", "D")]
    items += [{"type": "reasoning", "summary": [], "content": None, "encrypted_content": "other"}]
    items += [message("assistant", "E", "output_text"), message("developer", "F"), *HI]
    fields = {"store": False, "reasoning": {"summary": "auto"}, "prompt_cache_key": "key"}
    ask(served, True, items, instructions="A", **fields)
    assert re.findall(r"<\|im_start\|>(.*?)<\|im_end\|>", served.model.prompt(), re.S) == [
        *("system\nA\n\nB", "user\nC\n\nD", "assistant\nE", "system\nF", "user\nHi")
    ]


def test_reasoning_comes_back_from_its_opaque_form_and_can_be_turned_off(agent, stream):
    served = agent("<think>Ask.</think>Hi")
    reasoning, message = ask(served, stream, include=["reasoning.encrypted_content"]).output
    opaque = {"type": "reasoning", "summary": [], "encrypted_content": reasoning.encrypted_content}
    ask(served, stream, [*HI, opaque, message, *HI], reasoning={"effort": "none"})
    assert re.search("<think>Ask.</think>Hi.*<think></think>$", served.model.prompt(), re.S)


def test_a_call_that_is_cut_off_is_incomplete(agent, stream):
    served = agent("So" + call_text("weather", city="a very long name " * 20))
    response = ask(served, stream, tools=[WEATHER], max_output_tokens=40)
    assert (response.status, response.incomplete_details.reason) == (
        "incomplete",
        "max_output_tokens",
    )
    assert [item.status for item in response.output] == ["completed", "incomplete"]


def test_a_call_that_is_open_at_a_stop_is_incomplete(agent, monkeypatch, stream):
    parse = DeltaParser.__call__

    def stop_at_the_limit(self, raw):
        delta = parse(self, raw)
        return replace(delta, finish_reason=delta.finish_reason and "stop")

    monkeypatch.setattr(DeltaParser, "__call__", stop_at_the_limit)
    served = agent("So" + call_text("weather", city="a very long name " * 20))
    response = ask(served, stream, tools=[WEATHER], max_output_tokens=40)
    assert (response.status, response.incomplete_details) == ("incomplete", None)
    assert [item.status for item in response.output] == ["completed", "incomplete"]


def test_a_tool_with_a_number_beyond_every_float_breaks_no_reply(agent, stream):
    tool = WEATHER | {"parameters": {"type": "object", "examples": [777]}}
    body = json.dumps({"input": "Hi", "tools": [tool], "stream": stream}).replace("777", "1e999")
    status, raw = agent("Hi").raw(PATH, body)
    assert status == 400 or (status == 200 and b'"completed"' in raw and b"Infinity" not in raw)


def test_the_parse_helpers_give_instances(agent):
    served = agent('{"city": "Oslo"}', call_text("Weather", city="Rome"))
    responses, request = served.client.responses, {"model": "any", "input": "Hi"}
    assert responses.parse(**request, text_format=Weather).output_parsed == Weather(city="Oslo")
    assert served.model.requests[-1].grammar
    with responses.stream(**request, tools=[openai.pydantic_function_tool(Weather)]) as events:
        assert events.get_final_response().output[0].parsed_arguments == Weather(city="Rome")


def test_text_has_logprobs(agent, stream):
    include = ["message.output_text.logprobs"]
    entries = (
        ask(agent("a🦩"), stream, include=include, top_logprobs=2).output[0].content[0].logprobs
    )
    assert bytes(byte for entry in entries for byte in entry.bytes).decode() == "a🦩"
    assert all(len(entry.top_logprobs) == 2 for entry in entries)


@pytest.mark.parametrize(
    ("said", "stop", "tokens"),
    [
        ("<think>red green</think>\n\nred green", None, ["red", " green"]),
        ("<think></think>red", None, ["red"]),
        ("<think>Hm</think>red red green", " red green", ["red"]),
        ("<think>Hm</think>red<|im_start|> green", None, ["red", "<|im_start|>", " green"]),
    ],
)
def test_logprobs_are_of_the_text_alone(agent, said, stop, tokens):
    served, body = agent(said), {"input": "Hi", "top_logprobs": 1, "stop": stop}
    whole = json.loads(served.raw(PATH, body)[1])["output"][-1]["content"][0]["logprobs"]
    assert [entry["token"] for entry in whole] == tokens
    events = served.events(PATH, body)
    deltas = [event for event in events if event["type"] == "response.output_text.delta"]
    assert [entry for event in deltas for entry in event["logprobs"]] == whole
    assert events[-1]["response"]["output"][-1]["content"][0]["logprobs"] == whole


def test_input_tokens_are_counted(red):
    assert red.client.responses.input_tokens.count(model="any", input="Hi").input_tokens == 31


def test_an_overflow_has_the_code_that_codex_knows(red, stream):
    with pytest.raises(openai.BadRequestError, match="> 511 maximum") as info:
        ask(red, stream, "Hi " * 600)
    assert info.value.code == "context_length_exceeded"


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"input": []}, "input"),
        ({"input": [5]}, "input.0"),
        ({"input": [{"type": "item_reference", "id": "msg_1"}]}, "item_reference"),
        ({"input": [{"role": "user", "content": [{"type": "input_image"}]}]}, "input_image"),
        ({"previous_response_id": "resp_1"}, "previous_response_id"),
        ({"prompt": {"id": "pmpt_1"}}, "prompt"),
        ({"context_management": [{"type": "compaction"}]}, "context_management"),
        ({"tools": [{"type": "file_search", "vector_store_ids": ["a"]}]}, "file_search"),
        (
            {"tools": [{"type": "shell", "environment": {"type": "container_auto"}}]},
            "container_auto",
        ),
        ({"tools": [WEATHER, WEATHER]}, "two tools"),
        ({"input": [{"role": "user"}]}, "no content"),
        ({"truncation": "middle"}, "truncation"),
        ({"text": {"format": {"schema": {}}}}, "text.format.type is missing"),
        ({"text": {"format": {"type": "json_schema", "properties": {}}}}, "no key named schema"),
        ({"text": {"format": {"type": "text", "schema": {}}}}, "not text"),
        ({"top_logprobs": 1, "tools": [WEATHER]}, "logprobs .* with tools"),
        ({"top_logprobs": 1, "reasoning_format": "none"}, "logprobs .* reasoning_format"),
        ({"tools": TOOLS}, "needs a name"),
        ({"tools": [WEATHER | {"parameters": {"$ref": "#/nowhere"}, "strict": True}]}, "nowhere"),
        ({"tools": [WEATHER], "tool_choice": {"type": "web_search"}}, "web_search"),
        ({"tools": [WEATHER], "tool_choice": {"type": "function", "name": "up"}}, "'up'"),
        ({"text": {"format": {"type": "json_schema", "schema": {"$ref": "#/nowhere"}}}}, "nowhere"),
    ],
    ids=lambda value: str(value)[:50],
)
def test_a_bad_body_is_refused_with_its_cause(red, fields, cause):
    with pytest.raises(openai.BadRequestError, match=cause) as info:
        ask(red, False, extra_body=fields)
    openai.types.ErrorObject.model_validate(info.value.body)


def test_a_failed_step_fails_the_response(serve):
    served = serve("red green")
    served.model.runner.fail_at = 1
    response = ask(served, True)
    assert (response.status, response.error.code) == ("failed", "server_error")
