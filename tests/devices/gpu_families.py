"""Tests of every kind of model, for every GPU. The fixture `gpu` gives the device's name."""

import shutil

import numpy as np
import pytest

import tokenmill
from tests.adapters import trained
from tests.devices.gpu_models import TOKENS, answer, load
from tests.models import drafting, encoders, families, heads, running
from tokenmill.checkpoints import open_checkpoint


@pytest.mark.parametrize("family", ["qwen3", "gemma4_moe"])
def test_a_heads_drafts_are_those_of_transformers(gpu, tmp_path, monkeypatch, family):
    reference = heads.write_folder(folder := tmp_path / "model", family)
    drafting.always_draft(monkeypatch)
    with tokenmill.load(folder, device=gpu, weights="f32", disk_cache=False) as model:
        passes = drafting.watch(model)
        model.generate(TOKENS[:3], max_tokens=4, **drafting.FEW_TOKENS)
    assert len(passes) >= 2
    for tokens, draft, logits in passes:
        running.assert_close(logits, reference.logits(tokens, draft))


@pytest.mark.parametrize("family", families.FAMILIES)
def test_every_family_matches_transformers_with_equal_bits(gpu, tmp_path, family):
    folder = families.write_folder(tmp_path, family)
    runner = trained.runner_of(folder, device=gpu)
    [whole] = trained.logits(runner, trained.entry(TOKENS, [], wanted=2))
    running.assert_close(whole, families.transformers_logits(folder, TOKENS)[-2:])

    runner = trained.runner_of(folder, device=gpu, weights="q8")
    together = trained.entry(TOKENS[:19], [], wanted=1), trained.entry(TOKENS[:18], [], 1, wanted=0)
    [expected, _] = trained.logits(runner, *together)
    [alone] = trained.logits(runner, trained.entry(TOKENS[18:19], [], 1, 18))
    np.testing.assert_array_equal(alone, expected)


@pytest.mark.parametrize("family", [*encoders.ENCODERS, *encoders.PAIRS])
def test_every_encoder_matches_the_cpu(gpu, tmp_path, family):
    pair = family in encoders.PAIRS
    made = encoders.model(family, "AutoModelForSeq2SeqLM" if pair else "AutoModel")
    folder, found = encoders.save(made, tmp_path), []
    for device in gpu, "cpu":
        with load(folder, device, weights="f32") as model:
            texts = ["The sky is blue, the grass is green.", "Hi"]
            found.append(answer(model, texts[0], 2)[1] if pair else model.embed(texts).vectors)
    np.testing.assert_allclose(*found, atol=2e-4)


@pytest.mark.parametrize("family", ["smolvlm", "qwen3_5", "qwen2_audio"])
def test_images_and_audio_match_transformers(gpu, tmp_path, family):
    from tests.media import test_towers, towers

    theirs, (messages, media) = towers.Reference(family, tmp_path), test_towers.conversation(family)
    with load(theirs.folder, gpu, weights="f32") as model:
        ours = model.generate(messages, **test_towers.GREEDY | {"max_tokens": 2})
    towers.assert_same_logprobs(ours, theirs.model, theirs.inputs(messages, media), 3e-4)


@pytest.mark.parametrize("name", ["gemma3", "qwen3_vl"])
def test_bidirectional_pictures_and_deepstack_match_transformers(gpu, tmp_path, name):
    from tests.media import samples, towers, vision

    theirs, image = vision.Seeing(name, tmp_path), samples.noise(30, 20)
    messages = samples.asking("What is it?", image)
    with load(theirs.folder, gpu, weights="f32") as model:
        ours = model.generate(messages, max_tokens=1, temperature=0, logprobs=20)
    towers.assert_same_logprobs(ours, theirs.model, theirs.inputs(messages, [image]), 2e-4)


def test_whisper_matches_the_cpu(gpu, tmp_path, monkeypatch):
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
    for device in gpu, "cpu":
        with load(tmp_path, device, weights="f32") as model:
            seen = test_whisper.requests_of(model, monkeypatch, logprobs=1, max_tokens=4)
            model.transcribe(samples.spoken(samples.SENTENCE), language="en", temperature=1, seed=0)
        found.append([step.top[0].logprob for step in seen[0][1]])
    np.testing.assert_allclose(*found, atol=2e-4)
