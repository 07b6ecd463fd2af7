"""A chat with a real hybrid, through the library, does not read its history again."""

import pytest

import tokenmill
from tests.models import families

# As Qwen's: a new answer opens with a thought, which earlier answers have lost.
DROPS_REASONING = (
    "{% for message in messages %}"
    "{{ '<|im_start|>' + message['role'] + '\n' + message['content'] + '<|im_end|>\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\n<think>\n' }}{% endif %}"
)
OPTIONS = {"max_tokens": 40, "temperature": 0, "ignore_eos": True}


@pytest.mark.parametrize("family", ["qwen3_5", "gemma3"])
def test_the_fifth_turn_and_an_edit_compute_only_the_last_exchange(tmp_path, family):
    folder = families.write_folder(tmp_path, family, max_position_embeddings=4096)
    (folder / "chat_template.jinja").write_text(DROPS_REASONING)
    with tokenmill.load(folder) as model:
        chat = model.chat(system="The sky is blue, and the grass is green. " * 30, **OPTIONS)
        turns = [chat.send(f"Turn {n}: " + "once upon a time " * 30) for n in range(5)]
        edited = chat.messages[:-1]
        edited[-1]["content"] = "Hello world! " + edited[-1]["content"]
        edit = model.generate(edited, **OPTIONS)
    fourth, fifth = turns[3].usage, turns[4].usage
    assert fourth.prompt_tokens > 1024
    # The margin is the header of the fourth answer, which the template rewrote.
    assert fourth.prompt_tokens - 16 <= fifth.cached_tokens < fourth.prompt_tokens
    assert edit.usage.cached_tokens >= fourth.prompt_tokens - 16

    for messages, answer in (chat.messages[:-1], turns[4]), (edited, edit):
        with tokenmill.load(folder, speculate=False) as cold:
            assert cold.generate(messages, **OPTIONS).token_ids == answer.token_ids
