"""How each API asks for old turns to be left out, and is told which were."""

import json

import ollama
import openai
import pytest

from tests.scripted import ScriptedModel

TURNS = [
    {"role": role, "content": f"<{2 * n + (role == 'assistant')}> " + "word " * 10}
    for n in range(30)
    for role in ("user", "assistant")
][:-1]


def missing(served):
    """The numbers of the messages that the last prompt lacks."""
    prompt = served.model.prompt()
    assert "Be brief." in prompt
    absent = [n for n in range(len(TURNS)) if f"<{n}>" not in prompt]
    assert 0 < len(absent) < len(TURNS) - 2
    return absent


def after_system(served):
    return [n + 1 for n in missing(served)]


def with_system():
    return [{"role": "system", "content": "Be brief."}, *TURNS]


def test_chat_completions(red, stream):
    with pytest.raises(openai.BadRequestError, match="too long"):
        red.chat(with_system())
    reply = red.chat(with_system(), stream=stream, extra_body={"truncate": True})
    first, *_ = reply if stream else [reply]
    assert first.left_out == after_system(red)
    assert "left_out" not in red.chat(TURNS[:1], extra_body={"truncate": True}).model_extra


def test_responses(red, stream):
    reasoning = {"type": "reasoning", "summary": [{"type": "summary_text", "text": "Hm"}]}
    request = {"model": "any", "instructions": "Be brief.", "truncation": "auto"}
    request["input"] = [TURNS[0], reasoning, *TURNS[1:]]  # Two items make one message.
    reply = red.client.responses.create(**request, stream=stream)
    reply = [*reply][-1].response if stream else reply
    assert (reply.truncation, reply.left_out) == ("auto", [0, *after_system(red)])
    assert red.client.responses.input_tokens.count(**request).input_tokens == (
        reply.usage.input_tokens
    )


def test_anthropics_messages(red, stream):
    calls = [{"type": "tool_use", "id": id, "name": "f", "input": {}} for id in "ab"]
    results = [{"type": "tool_result", "tool_use_id": id, "content": "4"} for id in "ab"]
    loop = [{"role": "assistant", "content": calls}, {"role": "user", "content": results}]
    request = {"model": "any", "max_tokens": 99, "system": "Be brief."}
    request |= {"messages": [TURNS[0], *loop, *TURNS[1:]], "extra_body": {"truncate": True}}
    if stream:
        with red.anthropic.messages.stream(**request) as events:
            reply = events.get_final_message()
    else:
        reply = red.anthropic.messages.create(**request)
    assert reply.left_out == [*range(len(missing(red)) + 2)]


def test_ollamas_chat(red, stream):
    body = {"messages": with_system(), "truncate": True, "stream": stream}
    last = json.loads(red.raw("/api/chat", body)[1].splitlines()[-1])
    assert last["left_out"] == after_system(red)
    with pytest.raises(ollama.ResponseError, match=r"too long.* truncate: true"):
        red.ollama.chat("any", with_system())
    reply = red.ollama.chat("any", with_system(), options={"truncate": True})
    assert reply.prompt_eval_count == last["prompt_eval_count"]


def test_the_operator_turns_it_on_for_all_and_a_request_may_still_refuse_it(serve):
    served = serve(ScriptedModel("red", defaults={"truncate": True}))
    assert served.chat(with_system()).left_out == after_system(served)
    assert served.ollama.chat("any", with_system()).message.content == "red"
    assert served.complete("Hi").choices[0].text == "red"
    assert served.client.responses.create(model="any", input=TURNS).truncation == "auto"
    with pytest.raises(openai.BadRequestError, match="too long"):
        served.client.responses.create(model="any", input=TURNS, truncation="disabled")
    assert served.raw("/api/chat", {"messages": TURNS, "truncate": False})[0] == 400
