"""`tokenmill perplexity`, beside transformers and llama-perplexity."""

import io
import json
import random
import re
import subprocess
import tracemalloc
from tempfile import TemporaryFile

import pytest

import tokenmill
from tests import tiny
from tests.models import families
from tests.scripted import ScriptedModel
from tokenmill.cli import main
from tokenmill.library import perplexity

WORDS = " ".join(tiny.CORPUS).split(" ")
TEXT = " ".join(random.Random(0).choices(WORDS, k=300)) + " <|im_end|>"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tiny.write_folder(tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="module")
def other(tmp_path_factory):
    return tiny.write_folder(tmp_path_factory.mktemp("other"), initializer_range=0.12)


@pytest.fixture
def file(tmp_path):
    (tmp_path / "text.txt").write_bytes(TEXT.encode())
    return tmp_path / "text.txt"


@pytest.fixture
def run(file, capsys):
    def figures(model, *flags):
        words = ["perplexity", model, file, "--threads", 1, "--weights", "f32", "--json", *flags]
        assert main([*map(str, words)]) == 0, capsys.readouterr().err
        return json.loads(capsys.readouterr().out)

    return figures


def logprobs_by_transformers(folder, size):
    """The logprobs at each scored place, and the tokens that stand there."""
    import torch
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(folder, split_special_tokens=True)
    ids = torch.tensor(tokenizer(TEXT).input_ids)
    chunks = ids[: len(ids) // size * size].view(-1, size)
    with torch.no_grad():
        logits = transformers.AutoModelForCausalLM.from_pretrained(folder)(chunks).logits
    rows = logits[:, size // 2 : -1].flatten(0, 1).double().log_softmax(-1)
    return rows, chunks[:, size // 2 + 1 :].reshape(-1, 1)


def test_the_figures_are_those_of_transformers(folder, other, run, monkeypatch):
    monkeypatch.setattr(perplexity, "_ROWS", 40)  # so that a chunk takes several requests
    got = run(other, "--base", folder, "--base-weights", "f32", "--ctx-size", 201)
    (ours, tokens), (base, _) = (logprobs_by_transformers(each, 201) for each in (other, folder))
    loss, base_loss = -ours.gather(1, tokens), -base.gather(1, tokens)
    kl, root = (base.exp() * (base - ours)).sum(1), len(tokens) ** 0.5
    wanted = {"kl_divergence": kl.mean(), "kl_divergence_error": kl.std() / root}
    for name, each in {"perplexity": loss, "base_perplexity": base_loss}.items():
        wanted |= {name: each.mean().exp(), f"{name}_error": each.mean().exp() * each.std() / root}
    wanted["ratio"] = wanted["perplexity"] / wanted["base_perplexity"]
    wanted["ratio_error"] = wanted["ratio"] * (loss - base_loss).std() / root
    wanted["kl_divergence_max"] = kl.max()
    wanted["same_top_token"] = (ours.argmax(1) == base.argmax(1)).double().mean()
    assert got["scored_tokens"] == len(tokens) == 100 * got["chunks"] > 100
    for name, value in wanted.items():
        assert got[name] == pytest.approx(value.item(), rel=1e-4), name
    high = kl.quantile(0.99, interpolation="higher").item()
    low = kl.quantile(0.99, interpolation="lower").item()
    assert low <= got["kl_divergence_p99"] <= 1.011 * high


@pytest.mark.large
@pytest.mark.system("llama-perplexity")
@pytest.mark.parametrize("bos", [False, True])
def test_the_figures_are_those_of_llama_perplexity(folder, other, run, file, tmp_path, bos):
    metadata = {"tokenizer.ggml.add_bos_token": bos}
    base = tiny.write_gguf(folder, tmp_path / "base.gguf", metadata=metadata)
    model = tiny.write_gguf(other, tmp_path / "model.gguf", metadata=metadata)
    command = ["llama-perplexity", "-f", file, "-c", "128", "-t", "1", "-fa", "off"]
    command += ["-ctk", "f32", "-ctv", "f32", "--kl-divergence-base", tmp_path / "logits"]
    subprocess.run([*command, "-m", base], check=True)
    command += ["-m", model, "--kl-divergence"]
    # A thread writes its output, and on a busy machine it may exit before that thread is done.
    outputs = (subprocess.check_output(command, encoding="utf-8") for _ in range(20))
    output = next(each for each in outputs if "Same top p:" in each)
    got = run(model, "--base", base, "--base-weights", "f32", "--ctx-size", 128)
    for name, label in {
        "base_perplexity": "Mean PPL(base)",
        "perplexity": "Mean PPL(Q) ",
        "kl_divergence": "Mean    KLD",
    }.items():
        found = re.search(rf"{re.escape(label)} *: *(\S+) \S+ +(\S+)", output).groups()
        assert [got[name], got[f"{name}_error"]] == pytest.approx([*map(float, found)], rel=1e-3)


@pytest.mark.large
@pytest.mark.parametrize("family", ["mistral", "qwen3_next"])
def test_windows_and_states_carry_over_within_a_chunk(family, run, tmp_path, monkeypatch):
    model = families.write_folder(tmp_path / "model", family)
    whole = run(model, "--ctx-size", 200)
    monkeypatch.setattr(perplexity, "_ROWS", 21)
    assert run(model, "--ctx-size", 200) == whole


def test_a_model_is_its_own_base_in_other_weights(folder, run, file, capsys):
    same = run(folder, "--base-weights", "f32", "--chunks", 2, "--ctx-size", 64)
    assert (same["kl_divergence_max"], same["ratio"], same["same_top_token"]) == (0, 1, 1)
    assert same["scored_tokens"] == 62
    assert main(["perplexity", str(folder), str(file), "--base-weights", "f32"]) == 0
    assert 0 < float(re.search(r"KL divergence +(\S+)", capsys.readouterr().out)[1]) < 0.01


def test_a_bom_and_crlf_change_nothing_and_a_short_text_is_one_chunk(folder, run, file):
    file.write_bytes(tiny.CORPUS[2].encode())
    clean = run(folder)
    assert clean["chunks"] == 1 and clean["chunk_tokens"] < 64
    file.write_bytes(tiny.CORPUS[2].replace("\n", "\r\n").encode("utf-8-sig"))
    assert run(folder) == clean


def test_memory_does_not_grow_with_the_text(folder, monkeypatch):
    monkeypatch.setattr("tokenmill.text.chunks._CHUNK", 512)
    monkeypatch.setattr("tokenmill.text.chunks._LONGEST_CHUNK", 2048)

    def peak(repeats):
        text = io.StringIO(TEXT * repeats)
        tracemalloc.start()
        try:
            with TemporaryFile() as spool:
                chunked = perplexity.ChunkedText(model, text, spool, None)
                perplexity.score(model, None, chunked, lambda done, total: None)
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    with tokenmill.load(folder, weights="f32", ctx_size=128, threads=1, speculate=False) as model:
        peak(2)  # It fills the prefix cache.
        assert peak(16) < 1.25 * peak(2)


@pytest.mark.parametrize(
    ("content", "words"),
    [(b"Hi", "needs at least 8"), (TEXT.encode("utf-16"), "save it as UTF-8")],
    ids=["short", "utf-16"],
)
def test_a_bad_text_is_refused(folder, file, capsys, content, words):
    file.write_bytes(content)
    assert main(["perplexity", str(folder), str(file), "--weights", "f32"]) == 1
    assert words in capsys.readouterr().err


def test_another_vocabulary_is_refused(folder):
    with (
        tokenmill.load(folder, weights="f32", threads=1) as model,
        ScriptedModel("Hi") as base,
        TemporaryFile() as spool,
    ):
        text = perplexity.ChunkedText(model, io.StringIO(TEXT), spool, None)
        with pytest.raises(tokenmill.ModelError, match="vocabularies differ"):
            perplexity.score(model, base, text, lambda done, total: None)
