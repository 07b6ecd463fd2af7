"""Both SDKs finish a tool loop on a real model, and the cache keeps all that was read before."""

import json

import pytest

import tokenmill
from tests.scripted import tool

pytestmark = pytest.mark.large

QUESTIONS = ["What is the weather in Paris?", "And in Oslo?"]
TEMPERATURES = {"Paris": "21", "Oslo": "3"}
WEATHER = tool("get_weather", city="string")["function"]
OPTIONS = {
    "model": "any",
    "timeout": 600,
    "extra_body": {"enable_thinking": False, "temperature": 0},
}


def run_tool(arguments):
    return f"{TEMPERATURES[arguments['city']]} degrees Celsius"


def chat_turn(served, history):
    """Adds the answer and its calls' results. Returns a final text, and tokens read and cached."""
    tools = [{"type": "function", "function": WEATHER | {"strict": True}}]
    options = {"stream_options": {"include_usage": True}, "max_tokens": 80, **OPTIONS}
    with served.client.chat.completions.stream(messages=history, tools=tools, **options) as events:
        reply = events.get_final_completion()
    history.append(message := reply.choices[0].message)
    for call in message.tool_calls or []:
        content = run_tool(call.function.parsed_arguments)
        history.append({"role": "tool", "tool_call_id": call.id, "content": content})
    text = None if message.tool_calls else message.content
    return text, reply.usage.prompt_tokens, reply.usage.prompt_tokens_details.cached_tokens


def responses_turn(served, history):
    tools = [{"type": "function", **WEATHER, "description": "The weather today."}]
    options = {"tools": tools, "max_output_tokens": 80, **OPTIONS}
    with served.client.responses.stream(input=history, **options) as events:
        reply = events.get_final_response()
    history += reply.output
    calls = [item for item in reply.output if item.type == "function_call"]
    for call in calls:
        output = run_tool(json.loads(call.arguments))
        history.append({"type": "function_call_output", "call_id": call.call_id, "output": output})
    text = None if calls else reply.output_text
    return text, reply.usage.input_tokens, reply.usage.input_tokens_details.cached_tokens


def anthropic_turn(served, history):
    tools = [{"name": "get_weather", "description": "Now.", "input_schema": WEATHER["parameters"]}]
    options = {"tools": tools, "max_tokens": 80, **OPTIONS}
    with served.anthropic.messages.stream(messages=history, **options) as events:
        reply = events.get_final_message()
    history.append({"role": "assistant", "content": reply.content})
    if results := [
        {"type": "tool_result", "tool_use_id": block.id, "content": run_tool(block.input)}
        for block in reply.content
        if block.type == "tool_use"
    ]:
        history.append({"role": "user", "content": results})
    cached = reply.usage.cache_read_input_tokens
    return None if results else reply.content[0].text, reply.usage.input_tokens + cached, cached


def test_each_dialect_finishes_a_tool_loop_and_reads_no_turn_twice(serve):
    served = serve(tokenmill.load("HuggingFaceTB/SmolLM3-3B", ctx_size=2048))
    # Each describes the tool in its own words, so that none finds another's turns in the cache.
    for turn in (chat_turn, responses_turn, anthropic_turn):
        history, read_before = [], 0
        for question, temperature in zip(QUESTIONS, TEMPERATURES.values(), strict=True):
            history.append({"role": "user", "content": question})
            for calls in range(3):
                text, read, cached = turn(served, history)
                print(f"{turn.__name__}: {cached} of {read} tokens cached, {text or 'a call'!r}")
                assert cached >= read_before
                read_before = read
                if text is not None:
                    assert calls and temperature in text
                    break
            else:
                pytest.fail("the model never answered")
