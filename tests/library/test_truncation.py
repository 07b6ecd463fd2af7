"""Conversations that outgrow the context, under `truncate`."""

import random
from itertools import pairwise

import numpy as np
import pytest

import tokenmill
from tests import tiny
from tests.scripted import TOOLS, ScriptedModel

CONTEXT = 1024
SYSTEM = {"role": "system", "content": "Be brief."}


def user(text):
    return {"role": "user", "content": text}


def assistant(text, *ids, **fields):
    calls = [{"id": id, "function": {"name": "add", "arguments": "{}"}} for id in ids]
    return {"role": "assistant", "content": text, "tool_calls": calls, **fields}


def result(id, text):
    return {"role": "tool", "tool_call_id": id, "content": text}


def turns(count, words=20):
    pairs = ((user(f"Question {n}"), assistant("word " * words)) for n in range(count))
    return [message for pair in pairs for message in pair]


def kept(messages, left_out):
    return [message for at, message in enumerate(messages) if at not in left_out]


@pytest.fixture(scope="module")
def model():
    with ScriptedModel.agent("red", context=CONTEXT) as model:
        yield model


def ask(model, messages, **options):
    """The answer, once it is checked to have read exactly the messages that it says it kept."""
    answer = model.generate(messages, truncate=True, **options)
    shown = model.prompt_tokens(kept(messages, answer.left_out), **options)
    assert list(model.requests[-1].prompt) == shown
    return answer


def test_it_is_off_unless_asked_for(model):
    messages = [SYSTEM, *turns(60), user("Last")]
    with pytest.raises(tokenmill.ContextLengthError):
        model.generate(messages)
    assert ask(model, messages).text == "red"
    assert ask(model, messages[:6]).left_out == ()
    with pytest.raises(tokenmill.RequestError, match="truncate must be true or false"):
        model.generate(messages, truncate="yes")
    with pytest.raises(tokenmill.RequestError, match="truncate applies only to a prompt"):
        model.generate("Hi", truncate=True)


@pytest.mark.parametrize("word", ["word ", "7"])
def test_whole_turns_go_in_large_steps_so_that_the_cache_holds(model, word):
    messages, answers, dice = [SYSTEM], [], random.Random(0)
    for n in range(50):
        messages.append(user(f"Question {n}"))
        answers.append(answer := ask(model, messages, tools=TOOLS))
        assert answer.left_out == tuple(range(1, 1 + len(answer.left_out)))
        assert messages[1 + len(answer.left_out)]["role"] == "user"
        assert answer.usage.prompt_tokens < 0.8 * CONTEXT
        messages.append(assistant(word * dice.randint(5, 40)))
    assert "Be brief." in model.prompt() and "weather" in model.prompt()
    steps = [len(b.left_out) - len(a.left_out) for a, b in pairwise(answers)]
    assert 3 <= sum(map(bool, steps)) <= 7 and min(filter(None, steps)) >= 8
    for (before, answer), step in zip(pairwise(answers), steps, strict=True):
        assert step or answer.usage.cached_tokens >= before.usage.prompt_tokens - 32


@pytest.mark.parametrize("reminders", [False, True])
def test_an_agent_keeps_its_task_and_each_call_with_its_results(model, reminders):
    messages, cuts = [SYSTEM, *turns(2), user("The task")], []
    for n in range(24):
        messages += [assistant("", f"a{n}", f"b{n}", reasoning_content="Hm. " * 5)]
        messages += [result(f"a{n}", "word " * 10), result(f"b{n}", "4")]
        messages += [user("A reminder")] * reminders
        cuts.append(left_out := ask(model, messages, tools=TOOLS).left_out)
        shown = kept(messages, left_out)
        calls = [call["id"] for m in shown for call in m.get("tool_calls", ())]
        assert calls == [m["tool_call_id"] for m in shown if m["role"] == "tool"]
        assert user("The task") in shown and len(calls) >= 2 * min(n + 1, 2)
    assert shown[:2] == [SYSTEM, user("The task")] and shown[2 + reminders]["tool_calls"]
    assert 3 <= len(set(cuts)) <= 9
    later = [*messages, assistant("Done."), user("Thanks")]
    assert user("The task") in kept(later, ask(model, later, tools=TOOLS).left_out)


def test_an_agent_that_was_interrupted_keeps_its_new_task(model):
    def calls(ids):
        return [each for id in ids for each in (assistant("", id), result(id, "word " * 50))]

    tasks = [user("The task"), user("No, this one")]
    messages = [tasks[0], *calls("ab"), user("Wait"), *calls("c"), tasks[1], *calls("defghijklmno")]
    shown = kept(messages, ask(model, messages).left_out)
    assert shown[:2] == tasks and shown[2:] == messages[2 - len(shown) :] and len(shown) < 24


def test_a_late_result_keeps_its_call(model):
    for count in range(20, 30):
        waiting = [user("Start"), assistant("", "slow"), *turns(3), result("slow", "Done")]
        messages = [*waiting, assistant("Good."), *turns(count), user("Last")]
        left_out = ask(model, messages).left_out
        assert (1 in left_out) == (8 in left_out)
    assert 8 in left_out


def test_a_large_document_stays_while_it_fits(model):
    messages = [SYSTEM, user("word " * 800), assistant("I see."), user("And so?")]
    assert ask(model, messages).left_out == ()
    assert ask(model, [*messages, assistant("word " * 300), user("Next")]).left_out == (1, 2)


def test_a_large_system_prompt_does_not_cost_the_history(model):
    system = {"role": "developer", "content": "word " * 800}
    assert ask(model, [system, *turns(3), user("Last")]).left_out == ()
    assert 0 < len(ask(model, [system, *turns(9), user("Last")]).left_out) < 18


def test_a_short_answer_needs_little_room(model):
    messages = [*turns(26), user("Last")]
    assert ask(model, messages).left_out and not ask(model, messages, max_tokens=10).left_out


def test_a_last_turn_that_is_too_long_is_refused_with_its_own_length(model):
    last = [SYSTEM, user("word " * CONTEXT)]
    with pytest.raises(tokenmill.ContextLengthError) as caught:
        model.generate([SYSTEM, *turns(50), last[1]], truncate=True)
    assert caught.value.prompt_tokens == len(model.prompt_tokens(last))


def test_a_continued_answer_keeps_its_question(model):
    messages = [*turns(40), user("Last"), assistant("", "a"), result("a", "4"), assistant("It is")]
    assert max(ask(model, messages).left_out) < 80


def test_an_error_names_a_message_by_its_place_in_the_whole(model):
    picture = user([{"type": "image", "image": b""}])
    with pytest.raises(tokenmill.RequestError, match=r"messages\[600\].* cannot take images"):
        model.generate([*turns(300), picture], truncate=True)


def test_a_huge_history_is_not_tokenized_whole(model, monkeypatch):
    read, encode = [], model._tokenizer.encode
    spy = lambda text, **how: read.append(len(text)) or encode(text, **how)  # noqa: E731
    monkeypatch.setattr(model._tokenizer, "encode", spy)
    messages = [*turns(100, words=20_000), *turns(3), user("Last")]
    assert ask(model, messages).left_out == tuple(range(200))
    assert sum(read) < sum(len(message["content"]) for message in messages) / 10


@pytest.mark.parametrize("format", ["template", "instruct"])
def test_a_chat_keeps_all_its_messages_and_tells_which_were_left_out(format):
    with ScriptedModel("red green blue", context=256) as model:
        chat = model.chat(system="Be brief.", format=format, truncate=True)
        answers = [chat.send(f"Question {n}") for n in range(40)]
    assert len(chat.messages) == 81 and {answer.text for answer in answers} == {"red green blue"}
    first = len(answers[-1].left_out) // 2
    assert model.prompt().count("Question") == 40 - first and "Be brief." in model.prompt()
    assert f"Question {first}" in model.prompt()
    assert len({answer.left_out for answer in answers}) < 12


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tiny.write_folder(tmp_path_factory.mktemp("tiny"))


def test_pictures_count_by_their_real_size_and_go_with_their_turns(folder):
    rows = np.random.default_rng(0).normal(size=(7, 60, 64)).astype("f4")
    asked = [user([{"type": "image", "image": tokenmill.Embedded(each)}]) for each in rows]
    messages = [message for each in asked for message in (each, assistant("red"))][:-1]
    options = {"temperature": 0, "max_tokens": 4, "logprobs": 1}
    with tokenmill.load(folder, ctx_size=256, threads=1) as model:
        answer = model.generate(messages, truncate=True, **options)
        assert 120 < answer.usage.prompt_tokens < 256
        expected = model.generate(kept(messages, answer.left_out), cache_prompt=False, **options)
    assert answer.logprobs == expected.logprobs


def test_context_shift_leaves_turns_out_and_keeps_the_system_prompt_in_a_long_answer(folder):
    messages = [SYSTEM, *turns(20, words=2), user("Last")]
    options = {"temperature": 0, "ignore_eos": True, "max_tokens": 200, "context_shift": True}
    with tokenmill.load(folder, ctx_size=256, threads=1) as model:
        answer = model.generate(messages, **options)
        prompt = model.prompt_tokens(kept(messages, answer.left_out), truncate=False)
        system = model.tokenize("<|im_start|>system\nBe brief.<|im_end|>\n", parse_special=True)
        n_keep = len(system) + len(model.tokenize("<|im_start|>user\n", parse_special=True))
        assert answer.left_out and answer.usage.total_tokens > 256
        assert answer.token_ids == model.generate(prompt, n_keep=n_keep, **options).token_ids
        assert answer.token_ids != model.generate(prompt, n_keep=0, **options).token_ids
        with pytest.raises(tokenmill.ContextLengthError):
            model.generate(messages, truncate=False, **options)
