"""Saved chats and saved prefixes, and all that can go wrong with their files."""

import os
import subprocess
import sys
from datetime import datetime
from pathlib import Path

import numpy as np
import pydantic
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import tokenmill
from tests.scripted import TOOLS, ScriptedModel, call_text
from tokenmill.library import prefixes, saved

OPTIONS = {
    "max_tokens": 12,
    "seed": 1,
    "logprobs": 128,
    "logit_bias": {0: False, 1: False, 2: False},
}
SYSTEM = "The sky is blue, and the grass is green. " * 6


def load(folder, **options):
    return tokenmill.load(folder, threads=1, disk_cache=False, **options)


def talk(model, path, turns=2, **settings):
    """Saves a chat, and returns its messages then and the answer that it would have given next."""
    chat = model.chat(system=SYSTEM, **OPTIONS | settings)
    for number in range(turns):
        chat.send(f"Turn {number}: once upon a time")
    chat.save(path)
    return chat.messages, chat.send("And then?")


@pytest.fixture(scope="module")
def llama(folder_of):
    with load(folder_of("llama")) as model:
        yield model


@pytest.fixture(scope="module")
def story(llama, tmp_path_factory):
    path = tmp_path_factory.mktemp("story") / "talk.chat"
    messages, answer = talk(llama, path)
    return path.read_bytes(), messages, answer


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("llama", {}),
        ("llama", {"input_prefix": "\nQ: ", "input_suffix": "\nA:", "reverse_prompts": "Q:"}),
        ("gemma3", {}),
        ("qwen3_5", {}),
        ("llama", {"context_shift": True, "turns": 12}),
        ("llama", {"context_shift": True, "turns": 12, "cfg_scale": 2, "negative_prompt": "No."}),
        ("llama", {"grp_attn_n": 2, "grp_attn_w": 64}),
    ],
)
def test_a_resumed_chat_has_the_bits_of_an_unbroken_one(folder_of, tmp_path, family, settings):
    context = {"ctx_size": 256} if "turns" in settings else {}
    with load(folder_of(family), **context) as model:
        messages, unbroken = talk(model, tmp_path / "talk.chat", **settings)
    with load(folder_of(family), **context) as model:
        chat = model.resume(tmp_path / "talk.chat")
        assert chat.messages == messages
        answer = chat.send("And then?")
    assert answer.logprobs == unbroken.logprobs
    assert answer.usage.cached_tokens >= answer.usage.prompt_tokens - 60
    assert answer.usage.prompt_tokens > context.get("ctx_size", 2 * 60)


@pytest.mark.parametrize("other", ["model", "weights"])
def test_another_model_gets_the_messages_and_none_of_the_cache(folder_of, story, tmp_path, other):
    (path := tmp_path / "talk.chat").write_bytes(story[0])
    folder = folder_of("llama", twin=other == "model")
    with load(folder, weights="f16" if other == "weights" else "auto") as model:
        chat = model.resume(path)
        assert chat.messages == story[1]
        answer = chat.send("And then?")
        fresh = model.generate(chat.messages[:-1], cache_prompt=False, **OPTIONS)
        assert prefixes.restore(model, path).cached == 0
    assert answer.usage.cached_tokens == 0 and answer.logprobs == fresh.logprobs


@settings(max_examples=60, derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
@given(st.floats(0, 1, exclude_max=True), st.booleans())
def test_damage_costs_a_recomputation_or_an_error(llama, story, tmp_path, where, cut):
    data, messages, unbroken = story
    at = int(where**3 * len(data))
    rest = b"" if cut else bytes([data[at] ^ 0x40]) + data[at + 1 :]
    (path := tmp_path / "talk.chat").write_bytes(data[:at] + rest)
    prefixes.erase(llama, llama.prompt_tokens(messages)[:32])
    if at < saved._HEADER.size + saved._HEADER.unpack_from(data)[2]:
        with pytest.raises(tokenmill.SavedFileError, match=r"talk\.chat"):
            llama.resume(path)
        return
    chat = llama.resume(path)
    assert chat.messages == messages
    answer = chat.send("And then?")
    assert answer.logprobs == unbroken.logprobs
    assert answer.usage.cached_tokens < unbroken.usage.cached_tokens


def test_other_files_are_named_for_what_they_are(llama, story, tmp_path):
    (tmp_path / "notes").write_text("Dear diary")
    (tmp_path / "newer").write_bytes(story[0][:16] + b"\x02" + story[0][17:])
    prefixes.save(llama, [5, 6], tmp_path / "slot")
    causes = {
        "absent": "cannot read",
        "notes": "not a chat",
        "newer": "version 2",
        "slot": "no chat",
    }
    for name, cause in causes.items():
        with pytest.raises(tokenmill.SavedFileError, match=cause):
            llama.resume(tmp_path / name)


@pytest.mark.skipif(os.name != "posix", reason="needs named pipes in folders")
def test_a_pipe_is_neither_read_nor_replaced(llama, tmp_path):
    os.mkfifo(path := tmp_path / "pipe")
    for call in llama.resume, llama.chat().save:
        with pytest.raises(tokenmill.SavedFileError, match="not a regular file"):
            call(path)
    assert path.is_fifo()


def test_a_full_disk_drops_the_cache_and_then_keeps_the_old_file(llama, story, tmp_path, full_disk):
    (path := tmp_path / "talk.chat").write_bytes(story[0])
    chat = llama.resume(path)
    chat.send("More")
    with full_disk(100), pytest.raises(tokenmill.SavedFileError, match="cannot write"):
        chat.save(path)
    assert path.read_bytes() == story[0]
    with full_disk(len(story[0]) // 2):
        chat.save(path)
    assert llama.resume(path).messages == chat.messages and list(tmp_path.iterdir()) == [path]


def test_a_read_only_folder_is_an_error_and_the_chat_goes_on(llama, open_folder, read_only):
    chat = llama.chat(max_tokens=1)
    chat.send("Hi")
    chat.save(path := open_folder / "talk.chat")
    assert path.stat().st_mode & 0o777 == 0o600
    chat.send("More")
    with read_only(open_folder), pytest.raises(tokenmill.SavedFileError, match="denied"):
        chat.save(path)
    assert (len(llama.resume(path).messages), len(chat.messages)) == (2, 4)


KILLED_IN_A_SAVE = """
import os, sys, tokenmill
model = tokenmill.load(sys.argv[1], threads=1, disk_cache=False)
chat, export = model.resume(sys.argv[2]), model.engine.export
def dying(prefix):
    yield next(export(prefix))
    os.kill(os.getpid(), 9)
chat.send("More")
model.engine.export = dying
chat.save(sys.argv[2])
"""


def test_kill_9_in_a_save_leaves_the_chat_as_last_saved(folder_of, llama, story, tmp_path, killed):
    (path := tmp_path / "talk.chat").write_bytes(story[0])
    done = subprocess.run([sys.executable, "-c", KILLED_IN_A_SAVE, folder_of("llama"), path])
    assert done.returncode == killed and len(list(tmp_path.iterdir())) == 2
    assert path.read_bytes() == story[0]
    llama.resume(path).save(path)
    assert list(tmp_path.iterdir()) == [path]


class City(pydantic.BaseModel):
    name: str


def test_settings_and_open_calls_survive_and_may_be_changed(tmp_path):
    with ScriptedModel.agent(call_text("weather", city="Rome"), "Sunny") as model:
        model.engine.export = lambda prefix: ()
        model.engine.layout = "scripted"
        chat = model.chat(
            system="Old", tools=TOOLS, logit_bias={np.int64(7): -1.0, "red": np.float32(2)}
        )
        chat.send("Hi")
        chat.save(tmp_path / "a")
        assert model.resume(tmp_path / "a", system="New").send_results(["sun"]).text == "Sunny"
        first, second = model.requests
        assert first.sampling == second.sampling and "New" in model.prompt()
        assert "Old" not in model.prompt()
        model.chat(json_schema=City).save(tmp_path / "b")
        assert model.resume(tmp_path / "b")._options["json_schema"] == City.model_json_schema()


def test_a_chat_that_is_saved_without_its_cache_goes_on_the_same(folder_of, llama, story, tmp_path):
    (path := tmp_path / "talk.chat").write_bytes(story[0])
    llama.resume(path).save(path, cache=False)
    with load(folder_of("llama")) as model:
        answer = model.resume(path).send("And then?")
    assert answer.usage.cached_tokens == 0 and answer.logprobs == story[2].logprobs


def test_a_chat_can_be_saved_after_its_model_has_closed(folder_of, llama, tmp_path):
    with load(folder_of("llama")) as model:
        chat = model.chat(max_tokens=2)
        chat.send("Hi")
    chat.save(tmp_path / "talk.chat")
    assert llama.resume(tmp_path / "talk.chat").messages == chat.messages


def test_a_resumed_chat_sees_the_date_on_which_it_began(folder_of, tmp_path, monkeypatch):
    dated = "{{ strftime_now('%Y') }}{% for m in messages %}{{ m.content }}{% endfor %}"
    with load(folder_of("llama"), chat_template=dated) as model:
        with monkeypatch.context() as patch:
            patch.setattr("time.time", datetime(2001, 6, 1).timestamp)
            model.chat(max_tokens=1).save(tmp_path / "a")
        chat = model.resume(tmp_path / "a")
        chat.send("Hi")
        assert model.detokenize(chat.prefix.tokens).startswith("2001Hi")


def test_a_prefix_is_saved_erased_and_restored(llama, tmp_path):
    tokens, path = list(range(100, 200)), tmp_path / "slot"
    cold = llama.generate(tokens, **OPTIONS)
    kept = prefixes.save(llama, tokens, path)
    assert kept[1:] == (100, path.stat().st_size)
    assert prefixes.erase(llama, tokens) == 100
    assert prefixes.save(llama, tokens, tmp_path / "empty").cached == 0
    restored = prefixes.restore(llama, path)
    assert restored.prefix.tokens == tokens and restored[1:] == kept[1:]
    warm = llama.generate(tokens, **OPTIONS)
    assert warm.usage.cached_tokens == 99 and warm.logprobs == cold.logprobs


VERSION_1 = Path(__file__).parent / "version1"
"""Written by the first release with `tiny.write_folder`'s model. Never write them again."""


def test_a_chat_of_the_first_release_goes_on(llama):
    chat = llama.resume(VERSION_1 / "talk.chat")
    assert [message["content"] for message in chat.messages] == ["Be brief.", "Hi", "iefief"]
    assert chat.send("More").token_ids == [300, 300]  # by its saved bias and limit


def test_a_slot_file_of_the_first_release_gives_its_tokens_and_none_of_its_cache(llama):
    tokens = list(range(100, 120))
    prefixes.erase(llama, tokens)
    kept = prefixes.restore(llama, VERSION_1 / "slot.cache")
    assert (kept.prefix.tokens, kept.cached) == (tokens, 0)
    assert llama.engine.cached_length(kept.prefix) == 0
    assert saved.is_expendable(VERSION_1 / "slot.cache")


def test_a_slot_file_with_a_damaged_page_restores_only_the_pages_before_it(llama, tmp_path):
    tokens, path = list(range(200, 296)), tmp_path / "slot"
    cold = llama.generate(tokens, **OPTIONS)
    size = prefixes.save(llama, tokens, path).bytes
    with open(path, "r+b") as file:
        file.seek(size // 2)
        file.write(bytes(64))
    prefixes.erase(llama, tokens)
    assert prefixes.restore(llama, path).cached == 32
    assert llama.generate(tokens, **OPTIONS).logprobs == cold.logprobs


def test_a_slot_file_of_a_larger_vocabulary_is_refused(llama, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(saved, "_identity", lambda model: "another")
        prefixes.save(llama, [5, llama.vocab_size], tmp_path / "slot")
    with pytest.raises(tokenmill.SavedFileError, match="another vocabulary"):
        prefixes.restore(llama, tmp_path / "slot")
