"""Whole models through the kernels. The interpreter is slow, so without a card most are `large`."""

import shutil

import numpy as np
import pytest

import tokenmill
from tests import tiny
from tests.adapters import trained
from tests.devices.cuda.machine import HAS_CARD
from tests.devices.networks import assert_close
from tests.models import drafting, encoders, families, heads, running
from tokenmill.checkpoints import open_checkpoint
from tokenmill.cli import main
from tokenmill.runtime.batch import Adapting
from tokenmill.runtime.work import Work

TOKENS = running.TOKENS[:45]  # more than a page and a window
SMALL = {"num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 1}
slow = (lambda test: test) if HAS_CARD else pytest.mark.large


def load(path, device, **options):
    return tokenmill.load(path, device=device, disk_cache=False, speculate=False, **options)


def answer(model, prompt, tokens=3):
    result = model.generate(prompt, max_tokens=tokens, temperature=0, logprobs=1, ignore_eos=True)
    return result, [token.logprob for token in result.logprobs]


def test_a_tiny_model_writes_as_transformers_does_and_reuses_its_cache(tmp_path):
    import torch

    folder, prompt = tiny.write_folder(tmp_path, **SMALL), TOKENS[:34]
    with load(folder, "cuda") as model:
        (cold, logprobs), (warm, again) = answer(model, prompt), answer(model, prompt, 1)
    assert (warm.usage.cached_tokens, again) == (33, logprobs[:1])
    logits = families.transformers_logits(folder, prompt + cold.token_ids[:-1])[-3:]
    expected = torch.tensor(logits).log_softmax(-1).max(-1)
    assert cold.token_ids == expected.indices.tolist()
    assert logprobs == pytest.approx(expected.values.tolist(), abs=0.05)  # the weights have 8 bits


@slow
def test_a_mixture_that_is_split_with_the_cpu_answers_as_transformers_does(tmp_path):
    import torch

    folder = families.write_folder(tmp_path, "mixtral", num_hidden_layers=3)
    with load(folder, "cuda", weights="f32", gpu_layers=3, n_cpu_moe=2) as model:
        result, logprobs = answer(model, TOKENS[:5], 2)
        assert list(model.runner.devices) == ["cuda", "cpu"]
    logits = families.transformers_logits(folder, TOKENS[:5] + result.token_ids[:-1])[-2:]
    expected = torch.tensor(logits).log_softmax(-1).max(-1).values
    assert logprobs == pytest.approx(expected.tolist(), abs=2e-4)


@pytest.mark.parametrize(("weights", "tolerance"), [("f32", 1e-5), ("f16", 5e-3)])
def test_adapters_in_one_batch(tmp_path, weights, tolerance):
    base = tiny.write_folder(tmp_path / "base", **SMALL)
    trained.write_peft(base, tmp_path / "a", r=19, target_modules=["q_proj", "v_proj", "o_proj"])
    trained.write_peft(base, tmp_path / "b", r=2, target_modules=["v_proj", "lm_head"])
    mixes = [], [Adapting(1, 0.7)], [Adapting(0, -0.5, 2), Adapting(1, 1.0)]
    batch = [trained.entry(TOKENS[:4], mix, slot, wanted=1) for slot, mix in enumerate(mixes)]
    ours, reference = (
        trained.runner_of(base, tmp_path / "a", tmp_path / "b", weights=weights, device=device)
        for device in ("cuda", "reference")
    )
    got = trained.logits(ours, *batch)
    assert_close(np.array(got), np.array(trained.logits(reference, *batch)), tolerance)
    # These two have the same number of rows, and must not replay the same graph.
    for index in (0, 2) if weights == "f16" else ():
        np.testing.assert_array_equal(trained.logits(ours, batch[index])[0], got[index])


@slow
@pytest.mark.parametrize("family", ["qwen3", "gemma4_moe"])
def test_a_heads_drafts_are_those_of_transformers(tmp_path, monkeypatch, family):
    reference = heads.write_folder(folder := tmp_path / "model", family)
    drafting.always_draft(monkeypatch)
    with tokenmill.load(folder, device="cuda", weights="f32", disk_cache=False) as model:
        passes = drafting.watch(model)
        model.generate(TOKENS[:3], max_tokens=4, **drafting.FEW_TOKENS)
    assert len(passes) >= 2
    for tokens, draft, logits in passes:
        running.assert_close(logits, reference.logits(tokens, draft))


@slow
@pytest.mark.parametrize("family", families.FAMILIES)
def test_every_family_matches_transformers_with_equal_bits(tmp_path, family):
    folder = families.write_folder(tmp_path, family)
    runner = trained.runner_of(folder, device="cuda")
    [whole] = trained.logits(runner, trained.entry(TOKENS, [], wanted=2))
    running.assert_close(whole, families.transformers_logits(folder, TOKENS)[-2:])

    runner = trained.runner_of(folder, device="cuda", weights="q8")
    together = trained.entry(TOKENS[:19], [], wanted=1), trained.entry(TOKENS[:18], [], 1, wanted=0)
    [expected, _] = trained.logits(runner, *together)
    [alone] = trained.logits(runner, trained.entry(TOKENS[18:19], [], 1, 18))
    np.testing.assert_array_equal(alone, expected)


@slow
@pytest.mark.parametrize("family", [*encoders.ENCODERS, *encoders.PAIRS])
def test_every_encoder_matches_the_cpu(tmp_path, family):
    pair = family in encoders.PAIRS
    made = encoders.model(family, "AutoModelForSeq2SeqLM" if pair else "AutoModel")
    folder, found = encoders.save(made, tmp_path), []
    for device in "cuda", "cpu":
        with load(folder, device, weights="f32") as model:
            texts = ["The sky is blue, the grass is green.", "Hi"]
            found.append(answer(model, texts[0], 2)[1] if pair else model.embed(texts).vectors)
    np.testing.assert_allclose(*found, atol=2e-4)


@slow
@pytest.mark.parametrize("family", ["smolvlm", "qwen3_5", "qwen2_audio"])
def test_images_and_audio_match_transformers(tmp_path, family):
    from tests.media import test_towers, towers

    theirs, (messages, media) = towers.Reference(family, tmp_path), test_towers.conversation(family)
    with load(theirs.folder, "cuda", weights="f32") as model:
        ours = model.generate(messages, **test_towers.GREEDY | {"max_tokens": 2})
    towers.assert_same_logprobs(ours, theirs.model, theirs.inputs(messages, media), 3e-4)


@slow
@pytest.mark.parametrize("name", ["gemma3", "qwen3_vl"])
def test_bidirectional_pictures_and_deepstack_match_transformers(tmp_path, name):
    from tests.media import samples, towers, vision

    theirs, image = vision.Seeing(name, tmp_path), samples.noise(30, 20)
    messages = samples.asking("What is it?", image)
    with load(theirs.folder, "cuda", weights="f32") as model:
        ours = model.generate(messages, max_tokens=1, temperature=0, logprobs=20)
    towers.assert_same_logprobs(ours, theirs.model, theirs.inputs(messages, [image]), 2e-4)


@slow
def test_whisper_matches_the_cpu(tmp_path, monkeypatch):
    import transformers

    from tests.media import samples, test_whisper

    sizes = {"d_model": 32, "encoder_ffn_dim": 32, "decoder_ffn_dim": 32}
    sizes |= {f"{s}coder_{n}": 1 for s in ("en", "de") for n in ("layers", "attention_heads")}
    real, found = open_checkpoint(test_whisper.NAME).path, []
    config = transformers.WhisperConfig.from_pretrained(real, **sizes)
    transformers.WhisperForConditionalGeneration(config).save_pretrained(tmp_path)
    for file in real.glob("*.json"):
        if file.name != "config.json":
            shutil.copy(file, tmp_path)
    for device in "cuda", "cpu":
        with load(tmp_path, device, weights="f32") as model:
            seen = test_whisper.requests_of(model, monkeypatch, logprobs=1, max_tokens=4)
            model.transcribe(samples.spoken(samples.SENTENCE), language="en", temperature=1, seed=0)
        found.append([step.top[0].logprob for step in seen[0][1]])
    np.testing.assert_allclose(*found, atol=2e-4)


def test_bench_counts_the_same_work_as_on_the_cpu(tmp_path):
    folder = families.write_folder(tmp_path, "mixtral", hidden_size=128, intermediate_size=128)
    ours, cpu = (Work(trained.runner_of(folder, device=device)) for device in ("cuda", "cpu"))
    assert ours.products(9) == cpu.products(9)
    assert ours.bytes(9) - ours.bytes(0) == cpu.bytes(9) - cpu.bytes(0) > 0


@slow
def test_the_bench_command(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("tokenmill.devices.cuda.limits._READ_BYTES", 2**20)
    monkeypatch.setattr("tokenmill.devices.cuda.limits._SIDE", 64)
    line = ["bench", str(tiny.write_folder(tmp_path, **SMALL)), "--device", "cuda", "--rounds", "1"]
    assert main([*line, "--prompt-tokens", "4", "--decode-tokens", "2"]) == 0
    _, machine, *rest = capsys.readouterr().out.splitlines()
    assert machine.endswith("GMAC/s in f16") and len(rest) == 3
    assert main([*line, "--prompt-tokens", "4", "--decode-tokens", "2", "--profile"]) == 1
    assert "--profile" in capsys.readouterr().err


@slow
def test_the_benchmark_runs(monkeypatch, request):
    monkeypatch.syspath_prepend(request.config.rootpath / "benchmarks")
    from benchmarks import gpu

    flags = "--prompt 20 --steps 1 --users 2 --rounds 1 --bandwidth 1"
    config = {"model_type": "llama"} | tiny.CONFIG | SMALL
    figures = gpu.measure(config, "Q4_0", gpu.parser().parse_args(flags.split()))
    assert len(figures) == 5 and min(figures.values()) > 0
