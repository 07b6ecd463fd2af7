from concurrent.futures import ThreadPoolExecutor

import pytest

import tokenmill
from tests.scripted import PATIENCE, ScriptedModel, encode, eventually


@pytest.fixture
def model():
    with ScriptedModel("red green blue") as model:
        yield model


def test_each_turn_carries_the_history_and_reads_only_what_is_new(model):
    chat = model.chat(system="Be brief.")
    first, second = chat.send("Hi"), chat.send("More")
    assert [(message["role"], message["content"]) for message in chat.messages] == [
        ("system", "Be brief."),
        ("user", "Hi"),
        ("assistant", "red green blue"),
        ("user", "More"),
        ("assistant", "red green blue"),
    ]
    assert first.usage.prompt_tokens == 18
    assert second.usage.cached_tokens == 18 + 3


def test_messages_is_a_copy(model):
    chat = model.chat(system="Be brief.")
    chat.messages[0]["content"] = "Be rude."
    assert chat.messages == [{"role": "system", "content": "Be brief."}]


def test_a_turns_options_beat_the_chats(model):
    chat = model.chat(max_tokens=1)
    assert (chat.send("Hi").text, chat.send("Hi", max_tokens=2).text) == ("red", "red green")


def test_bad_options_are_refused_when_the_chat_opens(model):
    with pytest.raises(tokenmill.RequestError, match="top_p"):
        model.chat(top_p=2)


def test_on_token_gets_each_token_and_prints_as_text(model, capsys):
    tokens = []
    model.chat().send("Hi", on_token=lambda token: (tokens.append(token), print(token, end="|")))
    assert capsys.readouterr().out == "red| green| blue||"[: None if tokens[-1].id is None else -1]
    assert [token.id for token in tokens if token.id] == encode("red green blue")
    assert [token.step for token in tokens] == list(range(len(tokens)))
    assert [token.last for token in tokens] == [False] * (len(tokens) - 1) + [True]


@pytest.mark.parametrize("options", [{}, {"stop": "een"}, {"max_tokens": 2}, {"stop": "green!"}])
def test_on_token_sees_exactly_the_answers_text(options):
    with ScriptedModel("a🦩 green") as model:
        tokens = []
        followed = model.chat().send("Hi", on_token=tokens.append, **options)
        whole = model.chat().send("Hi", **options)
    assert "".join(map(str, tokens)) == followed.text == whole.text
    assert followed.token_ids == whole.token_ids


def test_on_token_stops_the_answer_by_returning_false(model):
    chat = model.chat()
    answer = chat.send("Hi", on_token=lambda token: token.text != " green")
    assert (answer.text, answer.finish_reason) == ("red", "cancelled")
    assert chat.messages[-1]["content"] == "red"


def test_the_last_token_is_kept_whatever_on_token_returns(model):
    answer = model.chat().send("Hi", max_tokens=2, on_token=lambda token: not token.last)
    assert (answer.text, answer.finish_reason) == ("red green", "length")


def test_a_failed_turn_leaves_the_chat_intact(model):
    chat = model.chat()
    chat.send("Hi")
    before = chat.messages
    with pytest.raises(tokenmill.ContextLengthError):
        chat.send("word " * 600)
    with pytest.raises(tokenmill.RequestError, match="no answer to continue"):
        model.chat().send("")
    with pytest.raises(tokenmill.RequestError, match="still answering"):
        chat.send("Hi", on_token=lambda token: chat.send("Again"))
    with pytest.raises(ZeroDivisionError):
        chat.send("Hi", on_token=lambda token: 1 / 0)
    model.wait_until_idle()
    model.runner.fail_at = model.runner.steps
    with pytest.raises(tokenmill.EngineError):
        chat.send("Hi")
    assert chat.messages == before
    assert chat.send("Hi").text == "red green blue"


@pytest.mark.parametrize(("message", "said"), [("Hi", "red green"), ("word " * 200, "")])
def test_stop_from_another_thread_keeps_what_was_said(model, message, said):
    chat = model.chat(system="Be brief.")
    model.runner.pause_at = 1
    with ThreadPoolExecutor(1) as pool:
        turn = pool.submit(chat.send, message)
        assert model.runner.paused.wait(PATIENCE)
        chat.stop()
        eventually(lambda: model.cancelled)
        model.runner.resume.set()
        assert (turn.result().text, turn.result().finish_reason) == (said, "cancelled")
    assert chat.messages[-1] == {"role": "assistant", "content": said}
    assert chat.send("Go on").text == "red green blue"


def test_stop_drops_what_a_slow_callback_has_not_seen(model):
    chat, tokens = model.chat(), []

    def dawdle(token):
        model.wait_until_idle()
        tokens.append(token)
        chat.stop()

    answer = chat.send("Hi", on_token=dawdle, ignore_eos=True, max_tokens=9)
    assert (answer.text, answer.finish_reason) == ("red", "cancelled")
    assert [token.last for token in tokens] == [False, True]
    assert chat.send("").text == " green blue"
    assert chat.messages[1:] == [{"role": "assistant", "content": "red green blue"}]


def test_on_progress_follows_a_long_prompt(model):
    seen = []
    answer = model.chat().send("word " * 100, on_progress=lambda *counts: seen.append(counts))
    total = answer.usage.prompt_tokens
    assert len(seen) > 3 and seen == sorted(seen) and seen[-1] == (total, total)
