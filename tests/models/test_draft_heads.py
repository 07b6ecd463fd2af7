"""Draft heads guess what transformers' do, are found where they lie, and change no answer."""

import shutil
from functools import cache

import numpy as np
import pytest

import tokenmill
from tests.devices.networks import random_tensor
from tests.engine.conftest import clock  # noqa: F401
from tests.engine.test_equal_bits import check_schedules
from tests.models import heads
from tests.models.drafting import FEW_TOKENS, always_draft, assert_drafts_match, warnings, watch
from tests.models.running import TOKENS, assert_close
from tokenmill.checkpoints import open_checkpoint
from tokenmill.checkpoints.naming import choose_head
from tokenmill.engine.scheduling.draft_cost import DraftCost
from tokenmill.graph import Linear
from tokenmill.models.layouts import input_halves

QUICK = {"device": "reference", "weights": "f32"}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    @cache
    def save(family):
        folder = tmp_path_factory.mktemp(family) / "model"
        return folder, heads.write_folder(folder, family)

    return save


@pytest.mark.parametrize("family", heads.FAMILIES)
def test_drafts_are_those_of_transformers(saved, monkeypatch, caplog, family):
    assert_drafts_match(*saved(family), monkeypatch, device="reference")
    assert not warnings(caplog)


@pytest.mark.parametrize("family", ["qwen3_5", "gemma4"])
def test_drafts_score_only_common_tokens_on_the_cpu(saved, monkeypatch, family):
    monkeypatch.setattr("tokenmill.models.drafting.base.COMMON_IDS", 10)
    monkeypatch.setattr("tokenmill.engine.scheduling.draft_head._MAX_RARE_SHARE", 0.9)
    passes = assert_drafts_match(*saved(family), monkeypatch)
    # The tokenizer has 3 control tokens and 256 single bytes before its merges.
    assert {tuple(np.flatnonzero(np.isfinite(p[2]))) for p in passes} == {tuple(range(259))}


def test_text_of_rare_tokens_is_drafted_from_the_whole_vocabulary(saved, monkeypatch):
    monkeypatch.setattr("tokenmill.models.drafting.base.COMMON_IDS", 10)
    always_draft(monkeypatch)
    with tokenmill.load(saved("qwen3")[0], **QUICK) as model:
        passes = watch(model)
        model.generate([300] * 20, max_tokens=60, **FEW_TOKENS)
    assert [np.isfinite(passes[i][2]).sum() for i in (0, -1)] == [384, 259]


def test_a_cached_prefix_has_the_heads_keys_too(saved, monkeypatch):
    """Only the state before its first new token is lost, and none if that token starts a choice."""
    folder, reference = saved("qwen3")
    always_draft(monkeypatch)
    with tokenmill.load(folder, **QUICK) as model:
        passes = watch(model)
        model.generate(TOKENS[:50], max_tokens=4, n=3, **FEW_TOKENS)
        assert len(passes) >= 3
        for tokens, draft, logits in passes:
            assert_close(logits, reference.logits(tokens, draft))
        passes.clear()
        assert model.generate(TOKENS[:60], max_tokens=4, **FEW_TOKENS).usage.cached_tokens == 50
    for tokens, draft, logits in passes:
        assert_close(logits, reference.logits(tokens, draft, lost=[50]))


@pytest.mark.parametrize("family", ["qwen3_5", "gemma4"])
def test_logits_are_bit_equal_with_and_without_a_head(tmp_path, clock, family):  # noqa: F811
    folder = tmp_path / "model"
    heads.write_folder(folder, family, tie_word_embeddings=True, initializer_range=0.04)
    check_schedules(open_checkpoint(folder).with_head_beside(), clock, "q8", "f16", head=True)


@pytest.mark.parametrize(
    "options", [{"context_shift": True}, {"grp_attn_n": 2, "grp_attn_w": 16}], ids=str
)
def test_a_head_drafts_on_while_keys_move(saved, monkeypatch, options):
    always_draft(monkeypatch)
    ask, answers = {"max_tokens": 80 if "context_shift" in options else 40} | FEW_TOKENS, []
    for speculate in (False, True):
        with tokenmill.load(saved("qwen3")[0], ctx_size=64, speculate=speculate, **QUICK) as model:
            passes = watch(model) if speculate else []
            answers.append(model.generate(TOKENS[:20], **ask, **options).token_ids)
    assert answers[0] == answers[1]
    assert len(passes[-1][0]) > 20 + ask["max_tokens"] - 8


def test_keys_that_waited_while_nothing_was_drafted_are_right(saved, monkeypatch):
    """Two answers cross pages with no drafts. A later prompt copies the last page of one."""
    folder, reference = saved("qwen3")
    always_draft(monkeypatch)
    with tokenmill.load(folder, **QUICK) as model:
        passes, keys = watch(model), model.runner.graphs[1]
        runs, run = [], keys.run
        monkeypatch.setattr(keys, "run", lambda step: (runs.append(1), run(step)))
        with monkeypatch.context() as patch:
            patch.setattr(DraftCost, "needs_plain_step", True)
            answer = model.generate(TOKENS[:20], max_tokens=55, n=2, **FEW_TOKENS).token_ids
        assert not passes and len(runs) < 10
        prompt = TOKENS[:20] + answer + [7]
        assert model.generate(prompt, max_tokens=4, **FEW_TOKENS).usage.cached_tokens == 74
    assert passes
    for tokens, draft, logits in passes:
        assert_close(logits, reference.logits(tokens, draft, lost=[74]))


def test_the_heads_keys_come_back_from_disk(saved, tmp_path, monkeypatch):
    (folder, reference), prompt = saved("qwen3_next"), (TOKENS * 4)[:530]
    monkeypatch.setenv("TOKENMILL_CACHE", str(tmp_path))
    always_draft(monkeypatch)
    for _ in range(2):
        with tokenmill.load(folder, disk_cache=True, ctx_size=576, **QUICK) as model:
            passes = watch(model)
            cached = model.generate(prompt, max_tokens=4, **FEW_TOKENS).usage.cached_tokens
    assert cached > 500 and passes
    for tokens, draft, logits in passes:
        assert_close(logits, reference.logits(tokens, draft, lost=[cached]))


def test_an_assistant_keeps_the_oldest_page_of_its_window(saved):
    with tokenmill.load(saved("gemma4")[0], **QUICK) as model:
        assert model.runner.window == saved("gemma4")[1].model.config.sliding_window + 1


def test_a_gguf_head_is_in_the_file_or_beside_it_or_named(saved, tmp_path, monkeypatch, caplog):
    folder, reference = saved("qwen3")
    whole = heads.write_gguf(folder, tmp_path / "whole.gguf")
    assert_drafts_match(whole, reference, monkeypatch, **QUICK)

    model = heads.write_gguf(folder, tmp_path / "m-F32.gguf", head=False)
    head = heads.write_gguf(folder, tmp_path / "elsewhere.gguf", model=False)
    with tokenmill.load(model, **QUICK) as alone:
        assert alone.runner.head is None
    assert_drafts_match(model, reference, monkeypatch, draft=head, **QUICK)
    head.rename(tmp_path / "mtp-m-Q8_0.gguf")
    assert_drafts_match(model, reference, monkeypatch, **QUICK)
    assert not warnings(caplog)
    # Packed weights and saved caches depend on the head's file too.
    assert open_checkpoint(model).with_head_beside().fingerprint != alone.checkpoint.fingerprint


@pytest.mark.parametrize("family", ["qwen3_5", "gemma4"])
def test_without_speculation_no_head_is_loaded(saved, caplog, family):
    with tokenmill.load(saved(family)[0], speculate=False, **QUICK) as model:
        assert model.runner.head is None
    assert not warnings(caplog)


@pytest.mark.parametrize(
    ("other", "reason"),
    [
        ({"num_hidden_layers": 3}, "head of a GGUF model of 3 qwen3 layers"),
        ({"intermediate_size": 64}, "has the shape"),
        (None, "is not a GGUF file"),
    ],
)
def test_a_head_that_does_not_fit_is_left_out_unless_it_was_named(
    saved, tmp_path, caplog, other, reason
):
    model = heads.write_gguf(saved("qwen3")[0], tmp_path / "m.gguf", head=False)
    with tokenmill.load(model, **QUICK) as alone:
        expected, size = alone.generate([5], max_tokens=4, seed=0), alone.runner.memory_bytes
    head = tmp_path / "mtp-m.gguf"
    head.write_bytes(b"junk")
    if other:
        heads.write_folder(tmp_path / "other", "qwen3", **other)
        heads.write_gguf(tmp_path / "other", head, model=False)
    with tokenmill.load(model, **QUICK) as loaded:
        assert (loaded.runner.head, loaded.runner.memory_bytes) == (None, size)
        assert loaded.generate([5], max_tokens=4, seed=0).token_ids == expected.token_ids
    assert reason in caplog.text
    with pytest.raises(tokenmill.ModelError, match=r"mtp-m\.gguf"):
        tokenmill.load(model, draft=head, **QUICK)


def test_an_assistant_may_be_named_and_may_have_centroids(saved, tmp_path, monkeypatch):
    from safetensors.numpy import load_file, save_file

    folder, reference = saved("gemma4")
    assistant = shutil.copytree(f"{folder}-assistant", tmp_path / "helper")
    centroids = {
        "masked_embedding.centroids.weight": np.ones((8, 32), np.float32),
        "masked_embedding.token_ordering": np.arange(384),
    }
    weights = assistant / "model.safetensors"
    save_file(load_file(weights) | centroids, weights)
    model = shutil.copytree(folder, tmp_path / "model")
    assert_drafts_match(model, reference, monkeypatch, draft=assistant, **QUICK)


@pytest.mark.parametrize(
    ("model", "others", "head"),
    [
        ("m-Q4_K_M", ["mtp-m-BF16", "mtp-m-Q4_0", "mtp-m-Q8_0"], "mtp-m-Q4_0"),
        ("m-UD-IQ2_XS", ["mtp-m-BF16", "mtp-m-Q8_0"], "mtp-m-Q8_0"),
        ("m-4B-Q8_0", ["mtp-m-9B-Q8_0", "m-9B-Q8_0"], None),
        ("m-4B-Q8_0", ["mtp-model-Q8_0", "mtp-m-4B-F16"], "mtp-m-4B-F16"),
        ("m-Q8_0", ["MTP/m-Q8_0-MTP"], "MTP/m-Q8_0-MTP"),
        ("m-Q8_0", ["m-MTP-Q8_0", "eagle3-m-Q8_0", "mmproj-m-F16"], None),
        ("m-mtp-Q8_0", ["m-mtp-Q4_0"], None),
    ],
)
def test_the_head_file_is_chosen_by_its_name(model, others, head):
    files = [f"{name}.gguf" for name in (model, *others)]
    assert choose_head(files[0], files) == (head and f"{head}.gguf")


@pytest.mark.parametrize(
    ("format", "inputs", "kept"),
    [("BF16", 10, "BF16"), ("Q8_0", 64, "Q8_0"), ("Q4_K", 512, "Q4_K"), ("Q4_K", 768, "F32")],
)
def test_a_projection_is_halved_with_its_own_values(format, inputs, kept):
    whole = random_tensor(np.random.default_rng(0), format, 5, inputs)
    halves = [half.weight for half in input_halves(Linear(whole))]
    assert {half.format for half in halves} == {kept}
    np.testing.assert_array_equal(np.hstack([half.floats() for half in halves]), whole.floats())
