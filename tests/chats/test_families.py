"""Every kind of model from `tokenmill run`, and media in chats."""

import json

import numpy as np
import pytest

import tokenmill
from tests.media import samples, towers
from tokenmill.cli import main

EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"


@pytest.fixture
def run(capsys):
    def run(*words, code=0):
        capsys.readouterr()
        assert main(["run", *map(str, words)]) == code
        out, err = capsys.readouterr()
        return err if code else out

    return run


@pytest.fixture(scope="module")
def seeing(tmp_path_factory):
    return towers.Reference("smolvlm", tmp_path_factory.mktemp("smolvlm")).folder


def test_an_embedding_is_printed_without_loss(run):
    with tokenmill.load(EMBEDDER) as model:
        (vector,) = model.embed("A text").vectors
    assert np.array_equal(np.float32(json.loads(run(EMBEDDER, "A text"))), vector)
    assert "--seed does not apply" in run(EMBEDDER, "A text", "--seed", 1, code=1)
    assert "context_shift does not apply" in run(EMBEDDER, "A text", "--context-shift", code=1)


def test_documents_are_ranked_one_to_a_line(run):
    documents = ["--document", "Bananas are yellow.", "--document", "Paris is\nthe capital."]
    lines = run(RERANKER, "What is the capital of France?", *documents).splitlines()
    assert [line.split("\t")[1] for line in lines] == ["Paris is the capital.", documents[1]]
    assert "--document" in run(RERANKER, "What?", code=1)


def test_an_encoder_decoder_needs_no_template(run):
    prompt = "Translate to German: The house is small."
    assert "Haus" in run("google/flan-t5-small", prompt, "--temperature", 0)


def test_speech_is_transcribed(run, tmp_path, monkeypatch):
    monkeypatch.setattr("sys.stdin.isatty", lambda: True)
    (path := tmp_path / "speech.wav").write_bytes(samples.spoken(samples.SENTENCE))
    with tokenmill.load("openai/whisper-tiny") as model:
        text, timed = model.transcribe(path).text, model.transcribe(path, timestamps=True)
    assert run("openai/whisper-tiny", "--audio", path) == text.strip() + "\n"
    assert run("openai/whisper-tiny", "--audio", path, "--subtitles", "srt") == timed.srt()


def test_an_image_goes_with_the_prompt(run, seeing, tmp_path):
    samples.noise(40, 30).save(path := tmp_path / "picture.png")
    flags = "What?", "--max-tokens", 8, "--seed", 1
    with tokenmill.load(seeing) as model:
        answer = model.generate(samples.asking("What?", path), max_tokens=8, seed=1)
    assert run(seeing, *flags, "--image", path) == answer.text + "\n" != run(seeing, *flags)


def test_a_saved_chat_carries_its_images_and_their_cache(seeing, tmp_path):
    samples.noise(40, 30).save(picture := tmp_path / "picture.png")
    with tokenmill.load(seeing) as model:
        chat = model.chat(max_tokens=4, seed=1, logprobs=20)
        first = chat.send("What?", images=[picture])
        picture.unlink()
        chat.save(tmp_path / "chat")
        unbroken = chat.send("And?")
    with tokenmill.load(seeing, disk_cache=False) as model:
        answer = model.resume(tmp_path / "chat").send("And?")
    assert answer.logprobs == unbroken.logprobs
    assert answer.usage.cached_tokens >= first.usage.prompt_tokens - 1
