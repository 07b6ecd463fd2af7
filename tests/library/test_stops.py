"""Stop strings count in an answer's content, and not in its reasoning, calls or markers."""

import pytest

from tests.chat.families import speaking
from tests.chat.test_dialects import every_dialect, written
from tests.scripted import HI, TOOLS, ScriptedModel, call_text

WEATHER = call_text("weather", city="Paris")
ASK = {"tools": TOOLS, "temperature": 0}


@every_dialect
@pytest.mark.parametrize("choice", ["auto", "required"])
def test_no_stop_matches_in_a_call(family, choice):
    stop = ["\n", "Paris", "{", "<", "[", "weather"]
    with speaking(family, written(family, ("weather", {"city": "Paris"}))) as model:
        answer = model.generate(HI, stop=stop, tool_choice=choice, **ASK)
    assert (answer.finish_reason, answer.stopped_by) == ("tool_calls", None)
    assert [call.arguments for call in answer.tool_calls] == ['{"city": "Paris"}']


@pytest.mark.parametrize("on_token", [None, lambda token: None])
@pytest.mark.parametrize(
    ("output", "stop", "text", "stopped", "calls"),
    [
        ("<think>a\n\nb</think>\n\nOne\n\nTwo", "\n\n", "One", True, 0),
        ("<think>red</think>A red one", "red", "A ", True, 0),
        ("<think>a</think>red", "red", "", True, 0),
        ("<thin ice", "<thin", "", True, 0),
        ("a <tool b", "<tool", "a ", True, 0),
        ("One\n", "\n", "One", True, 0),
        ("One tw", "two", "One tw", False, 0),
        (f"On it.\n{WEATHER}", "\n", "On it.", False, 1),
        (f"On it.\n{WEATHER}", "it.\n<", "On it.", False, 1),
        (f"One\nTwo {WEATHER}", "\n", "One", True, 0),
    ],
)
def test_a_stop_matches_in_the_content(output, stop, text, stopped, calls, on_token):
    with ScriptedModel.agent(output) as model:
        answer = model.chat(stop=stop, **ASK).send("Hi", on_token=on_token)
    assert (answer.text, len(answer.tool_calls)) == (text, calls)
    assert answer.stopped_by == (stop if stopped else None)


def test_the_tokens_and_logprobs_of_each_choice_end_before_the_stop():
    with ScriptedModel.agent("<think>so red</think>A red one, and more") as model:
        answer = model.generate(HI, stop=" red one", temperature=0, logprobs=0, n=2)
        for choice in answer.choices:
            assert model.detokenize(choice.token_ids) == "<think>so red</think>A"
            assert [entry.id for entry in choice.logprobs] == choice.token_ids
    assert answer.usage.completion_tokens == 2 * (len(answer.token_ids) + 2)


def test_no_stop_matches_in_the_wrap_up_of_a_budget():
    with ScriptedModel.agent("<think>" + " hm" * 50 + "</think>Yes") as model:
        answer = model.generate(HI, reasoning_budget=4, stop=["\n\n", "."], temperature=0)
    assert (answer.text, answer.stopped_by) == ("Yes", None)


def test_a_stop_matches_in_gpt_oss_final_channel():
    output = "<|channel|>analysis<|message|>a, b<|end|><|start|>assistant"
    with speaking("harmony", output + "<|channel|>final<|message|>c, d") as model:
        answer = model.generate(HI, stop=[",", "final"], temperature=0)
    assert (answer.reasoning, answer.text, answer.stopped_by) == ("a, b", "c", ",")
