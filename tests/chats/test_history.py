"""A chat that starts from messages, or is undone, edited or regenerated."""

import asyncio
import copy

import pytest

import tokenmill
from tests.cli.test_saving import scripted
from tests.media.samples import noise
from tests.media.samples import saved as saved_image
from tests.media.towers import Reference
from tests.scripted import TOOLS, ScriptedModel, call_text
from tokenmill import ContextLengthError, RequestError
from tokenmill.library import saved

EARLIER = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": "one"},
    {"role": "assistant", "content": "1"},
    {"role": "user", "content": "two"},
    {"role": "assistant", "content": "2"},
]
ANSWER = {"role": "assistant", "content": "red green blue"}


def user(content):
    return {"role": "user", "content": content}


def test_a_chat_goes_on_from_its_own_copy_of_messages(model):
    given = copy.deepcopy(EARLIER)
    chat = model.chat(messages=given)
    given[1]["content"] = "changed"
    chat.send("three")
    assert [*model.requests[-1].prompt] == model.prompt_tokens([*EARLIER, user("three")])
    assert chat.messages == [*EARLIER, user("three"), ANSWER]
    assert chat.afresh().messages == EARLIER[:1]


def test_only_the_first_system_message_is_the_system_prompt(model):
    later = [user("one"), {"role": "system", "content": r"C:\new"}]
    assert model.chat(messages=[EARLIER[0], *later], system="Be kind.").messages[1:] == later
    chat = model.chat(messages=[later[1], *later], escape=True)
    assert chat.messages == [later[1], *later]
    chat.configure(system=None)
    assert chat.messages == later


def test_a_second_system_message_outlives_the_system_prompt(tmp_path):
    later = [{"role": "system", "content": "Two"}, user("one")]
    with ScriptedModel("red") as model:
        model.engine.layout = "scripted"
        chat = model.chat(messages=[{"role": "system", "content": "One"}, *later])
        chat.configure(system=None)
        chat.configure(top_k=3)
        chat.save(tmp_path / "chat")
        assert chat.messages == model.resume(tmp_path / "chat").messages == later


def test_messages_as_clients_write_them_can_be_answered_and_saved(tmp_path):
    call = {"function": {"name": "weather", "arguments": {"city": "Oslo"}}}
    given = [
        {"role": "developer", "content": [{"type": "text", "text": "Be brief."}]},
        user([{"type": "text", "text": "Rain?"}]),
        {"role": "assistant", "content": None, "tool_calls": [call], "refusal": None},
    ]
    with ScriptedModel.agent("Yes") as model:
        model.engine.layout = "scripted"
        model.chat(messages=given, tools=TOOLS).save(tmp_path / "chat")
        assert model.resume(tmp_path / "chat").send_results(["rain"]).text == "Yes"
        whole = [*given, {"role": "tool", "content": "rain"}]
        assert [*model.requests[-1].prompt] == model.prompt_tokens(whole, tools=TOOLS)


@pytest.mark.parametrize(
    ("messages", "cause"),
    [
        ("Hi", "must be a list"),
        ("", "must be a list"),
        (["Hi"], r"messages\[0\] must be an object"),
        ([user("a"), {"role": "robot", "content": "b"}], r"messages\[1\].role"),
        ([user([{"type": "image", "image": b"x"}])], "cannot take images"),
        ([{"role": "tool", "content": [{"type": "image", "image": b"x"}]}], "only the user"),
    ],
)
def test_bad_messages_are_refused_at_once(model, messages, cause):
    with pytest.raises(RequestError, match=cause):
        model.chat(messages=messages)


def test_undo_takes_back_a_turn_with_its_calls():
    with ScriptedModel.agent(call_text("weather", city="Oslo"), "Yes") as model:
        chat = model.chat(messages=EARLIER, tools=TOOLS)
        chat.send("Rain?")
        chat.send_results(["rain"])
        chat.regenerate()
        assert model.requests[-1].prompt == model.requests[-2].prompt
        assert [m["role"] for m in chat.undo()] == ["user", "assistant", "tool", "assistant"]
        assert chat.messages == EARLIER
        assert (chat.undo(), chat.undo()) == (EARLIER[3:], EARLIER[1:3])
        for call in chat.undo, chat.regenerate, lambda: chat.edit("a"):
            with pytest.raises(RequestError, match="no message"):
                call()


def test_an_undone_turn_leaves_the_saved_tokens_and_the_others_stay(tmp_path):
    with scripted() as model:
        chat = model.chat()
        chat.send("one")
        first = [*chat.prefix.tokens]
        chat.send("My password is swordfish")
        chat.undo()
        chat.save(tmp_path / "chat")
        tokens = saved.read(tmp_path / "chat", model).tokens
        assert tokens[: len(first)] == first and "password" not in model.detokenize(tokens)
        assert b"swordfish" not in (tmp_path / "chat").read_bytes()


@pytest.mark.parametrize(("index", "kept"), [(None, 3), (3, 3), (-2, 3), (1, 1), (-4, 1)])
def test_edit_replaces_a_message_and_all_after_it(model, index, kept):
    chat = model.chat(messages=EARLIER)
    assert chat.edit("new", index).text == "red green blue"
    assert chat.messages == [*EARLIER[:kept], user("new"), ANSWER]
    assert [*model.requests[-1].prompt] == model.prompt_tokens(chat.messages[:-1])


def test_a_change_that_fails_leaves_the_chat_as_it_was(model):
    chat = model.chat(messages=EARLIER)
    for index in 0, 2, 5, -7, True, "1":
        with pytest.raises(RequestError, match="index must be"):
            chat.edit("new", index)
    with pytest.raises(RequestError, match="empty"):
        chat.edit("")
    with pytest.raises(ContextLengthError):
        chat.edit("1" * 600)
    with pytest.raises(RequestError, match="top_p"):
        chat.regenerate(top_p=2)
    with pytest.raises(RequestError, match="still answering"):
        chat.regenerate(on_token=lambda _: chat.undo())
    assert chat.messages == EARLIER


def test_regenerate_answers_a_last_message_and_both_can_be_awaited(model):
    chat = model.chat(messages=EARLIER[:4])
    asyncio.run(chat.aregenerate())
    assert chat.messages == [*EARLIER[:4], ANSWER]
    asyncio.run(chat.aedit("new", 1))
    assert chat.messages == [EARLIER[0], user("new"), ANSWER]


@pytest.mark.parametrize("settings", [{}, {"context_shift": True}, {"truncate": True}], ids=str)
def test_after_an_undo_the_logits_are_those_of_a_chat_without_that_turn(folder_of, settings):
    turns = 8 if settings else 2
    settings = settings | {"format": "chatml", "seed": 1, "max_tokens": 6, "logprobs": 0}
    with tokenmill.load(folder_of("llama"), threads=1, ctx_size=256) as model:
        undone, plain = model.chat(**settings), model.chat(**settings)
        for number in range(turns):
            undone.send("a mistake")
            undone.undo()
            text = f"Question {number}, which is long enough to fill the context soon."
            wanted = plain.send(text).logprobs
            assert undone.send(text).logprobs == wanted == undone.regenerate().logprobs
        assert (len(model.prompt_tokens(plain.messages, chat_template="chatml")) > 256) == (
            turns > 2
        )


def test_pictures_are_read_once_and_stay_through_an_edit(tmp_path):
    (path := tmp_path / "a.png").write_bytes(picture := saved_image(noise(40, 40)))
    options = {"temperature": 0, "max_tokens": 3, "logprobs": 0}

    def asking(image, text):
        return [user([{"type": "image", "image": image}, {"type": "text", "text": text}])]

    with tokenmill.load(Reference("smolvlm", tmp_path).folder, weights="f32", threads=1) as model:
        chat = model.chat(messages=asking(path, "Hi"), **options)
        path.unlink()
        wanted = model.generate(asking(picture, "What?"), **options)
        assert chat.edit("What?").logprobs == wanted.logprobs
        chat.send("And this?", images=[saved_image(noise(30, 30))])
        chat.undo()
        chat.save(tmp_path / "chat")
        assert model.resume(tmp_path / "chat").regenerate().logprobs == wanted.logprobs
