import pytest

from tokenmill.checkpoints.model_names import matching, parse
from tokenmill.errors import ModelError

COMMIT = "abc1234" + "0" * 33
NAMES = [
    "Qwen/Qwen3-8B",
    "Qwen/Qwen3-8B@v1",
    "Qwen/Qwen3.5-4B",
    "unsloth/Qwen3-1.7B-GGUF:Q4_K_M",
    "unsloth/Qwen3-1.7B-GGUF:Q8_0",
    "meta-llama/Llama-3.2-3B-Instruct",
    "sentence-transformers/all-MiniLM-L6-v2",
    f"org/old@{COMMIT}",
    "a/twin",
    "b/twin",
]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("o/r", "o/r"),
        ("o/r:latest", "o/r"),
        ("o/r@main", "o/r"),
        ("o/r@refs/pr/3", "o/r@refs/pr/3"),
        ("o/r:Q8_0@v1.0", "o/r@v1.0:Q8_0"),
        ("o/r@v1.0:Q8_0", "o/r@v1.0:Q8_0"),
        ("hf.co/o/r:Q4_K_M", "o/r:Q4_K_M"),
        ("HF.co/o/r@v1", "o/r@v1"),
        ("huggingface.co/o/r/", "o/r"),
        ("hf://o/r@v1/m.gguf", "o/r@v1:m.gguf"),
        ("https://www.huggingface.co/o/r?library=transformers#usage", "o/r"),
        ("https://huggingface.co/o/r/tree/main", "o/r"),
        ("https://huggingface.co/o/r/tree/refs%2Fpr%2F3/Q8_0", "o/r@refs/pr/3:Q8_0"),
        ("https://huggingface.co/o/r/blob/main/model.safetensors", "o/r"),
        ("https://huggingface.co/o/r/resolve/v1/a/m.gguf?download=true", "o/r@v1:a/m.gguf"),
        ("https://huggingface.co/o/r?show_file_info=m-Q4_0.gguf", "o/r:m-Q4_0.gguf"),
    ],
)
def test_every_spelling_of_a_hub_name(text, expected):
    assert str(parse(text)) == expected and parse(expected) == parse(text)


@pytest.mark.parametrize(
    "text", ["", "./m", "/o/r", "~/m", "a/b/c", "o/r@a/../../b", "o/r@a@b", "o/r\n", "x" * 513]
)
def test_what_is_no_name(text):
    assert parse(text) is None


@pytest.mark.parametrize(
    "url",
    [
        "https://example.com/o/r",
        "https://huggingface.co.example.com/o/r",
        "https://huggingface.co/datasets/o/r",
        "https://huggingface.co/o/r/tree/..%2F..%2Fx",
        "hf.co/o",
        "http://[",
    ],
)
def test_any_other_address_is_refused(url):
    with pytest.raises(ModelError, match="not the address of a model"):
        parse(url)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("hf.co/qwen/QWEN3-8b:latest", [0]),
        ("qwen3-8b", [0]),
        ("qwen3:8b", [0]),
        ("qwen3:8b@v1", [1]),
        ("qwen3.5", [2]),
        ("qwen3", [0, 3, 4]),
        ("unsloth/Qwen3-1.7B-GGUF", [3, 4]),
        ("qwen3-1.7b:q8_0", [4]),
        ("llama3.2:3b", [5]),
        ("all-minilm", [6]),
        ("minilm", [6]),
        ("old", [7]),
        ("org/old@abc1234", [7]),
        ("twin", [8, 9]),
        ("org/old", []),
        ("Qwen/Qwen3", []),
        ("qwen3:7b", []),
        ("qwen3:Q4_K", []),
        ("llama3", []),
    ],
)
def test_a_short_name_is_made_of_whole_words(text, expected):
    assert matching(text, NAMES) == [NAMES[index] for index in expected]
    assert matching(text, NAMES, strict=True) == matching(text, NAMES)


@pytest.mark.parametrize("text", ["l6", "3b", "instruct", "Q8_0", "lla", "unsloth:q8_0"])
def test_a_strict_name_starts_as_the_repository_does(text):
    assert len(matching(text, NAMES)) == 1 and not matching(text, NAMES, strict=True)


@pytest.mark.parametrize("other", ["Qwen/Qwen3-Embedding-8B", "Qwen/Qwen3-VL-8B-Instruct"])
def test_a_word_between_those_of_a_short_name_marks_another_model(other):
    assert matching("qwen3:8b", [other, "Qwen/Qwen3-8B"]) == ["Qwen/Qwen3-8B"]
    assert matching("qwen3:8b", [other]) == [other]
    assert matching("qwen3:8b", [other], strict=True) == []


def test_a_strict_name_may_skip_a_version():
    names = ["mistralai/Mistral-Small-3.2-24B-Instruct-2506"]
    assert matching("mistral-small:24b", names, strict=True) == names


@pytest.mark.parametrize("strict", [True, False])
def test_a_whole_name_at_a_revision_beats_part_of_a_name_at_main(strict):
    names = ["Qwen/Qwen3-8B-Base", "Qwen/Qwen3-8B@v1"]
    assert matching("Qwen3-8B", names, strict=strict) == names[1:]
