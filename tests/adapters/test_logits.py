"""Logits with an adapter: against peft, against the reference, and whatever the batch."""

import numpy as np
import pytest

from tests import tiny
from tests.adapters import trained
from tests.adapters.trained import entry, logits, runner_of
from tests.models import families
from tokenmill.runtime.batch import Adapting

TOKENS = np.random.default_rng(0).integers(10, 384, size=45).tolist()
FIRST = [Adapting(0, 1.0)]


def assert_as_peft(model, runner, tokens=TOKENS, adapters=FIRST):
    expected = trained.peft_logits(model, tokens)
    with_it, without = logits(runner, entry(tokens, adapters), entry(tokens, [], slot=1))
    np.testing.assert_allclose(with_it, expected, atol=3e-4, rtol=0)
    assert np.abs(without - expected).max() > 0.1


@pytest.mark.parametrize("device", ["cpu", "reference"])
@pytest.mark.parametrize(
    "config",
    [
        {},
        {
            "use_rslora": True,
            "target_modules": ["q_proj", "v_proj", "down_proj", "lm_head"],
            "rank_pattern": {"v_proj": 17, r"layers\.1.*q_proj": 1},
            "alpha_pattern": {"^model.layers.0.mlp.down_proj": 2, "_proj": 99, "v_proj": 20},
        },
    ],
    ids=["plain", "patterns"],
)
def test_lora_matches_peft(base, tmp_path, device, config):
    model = trained.write_peft(base, tmp_path, **config)
    assert_as_peft(model, runner_of(base, tmp_path, device=device))


@pytest.mark.parametrize("device", ["cpu", "reference"])
def test_activated_lora_matches_peft(base, tmp_path, device):
    model = trained.write_peft(base, tmp_path, alora_invocation_tokens=[7, 8, 9])
    tokens = [*TOKENS[:5], 7, 8, 9, *TOKENS[:30], 7, 8, 9, *TOKENS[:6]]
    assert_as_peft(model, runner_of(base, tmp_path, device=device), tokens, [Adapting(0, 1.0, 38)])


@pytest.mark.parametrize(
    ("family", "targets"),
    [
        ("llama", "all-linear"),  # GGUF pairs its Q and K
        ("phi3", "all-linear"),  # fused layers
        ("gpt2", "all-linear"),  # transposed ones
        ("qwen3_5", "all-linear"),  # gated queries, and value heads in another order
        ("gemma4", "all-linear"),  # layers that share a cache
        ("qwen3_moe", ["q_proj", "o_proj"]),
        ("nemotron_h", ["in_proj", "q_proj"]),  # saved as "backbone", and adapted as "model"
        ("lfm2", "all-linear"),
        # The rotary rows of these are reordered.
        pytest.param("glm4_moe_lite", ["q_b_proj", "kv_a_proj_with_mqa"], marks=pytest.mark.large),
    ],
)
def test_either_format_of_adapter_runs_on_either_format_of_model(tmp_path, family, targets):
    base, folder = families.write_folder(tmp_path / "base", family), tmp_path / "adapter"
    model = trained.write_peft(base, folder, target_modules=targets)
    file = trained.write_gguf(base, folder, tmp_path / "adapter.gguf")
    for stored in base, tiny.write_gguf(base, tmp_path / "base.gguf"):
        runner = runner_of(stored, folder, file, device="reference")
        for adapter in 0, 1:
            assert_as_peft(model, runner, TOKENS[:12], [Adapting(adapter, 1.0)])


def test_an_adapter_of_a_tied_head_leaves_the_embeddings_alone(tmp_path):
    base = tiny.write_folder(tmp_path / "base", tie_word_embeddings=True)
    model = trained.write_peft(base, tmp_path / "adapter", target_modules=["lm_head"])
    assert_as_peft(model, runner_of(base, tmp_path / "adapter"))


def test_scales_weigh_adapters_as_in_peft(base, folders):
    model = trained.write_peft(base, folders[0].with_name("again"), r=19)
    model.load_adapter(folders[1], "narrow")
    model.base_model.set_adapter(["default", "narrow"])
    for module in model.modules():
        if hasattr(module, "set_scale"):
            module.set_scale("default", 0.5)
            module.set_scale("narrow", -2.0)
    assert_as_peft(model, runner_of(base, *folders), adapters=[Adapting(0, 0.5), Adapting(1, -2.0)])


MIXES = [
    [],
    [Adapting(0, 1.0)],
    [Adapting(1, 0.7)],
    [Adapting(0, -0.3), Adapting(1, 1.0), Adapting(2, 1.0, 20)],
    [Adapting(2, 1.5, 44)],
]


def test_kernels_agree_with_the_reference_over_quantized_weights(base, folders, isa):
    entries = [entry(TOKENS, mix, slot) for slot, mix in enumerate(MIXES)]
    ours, reference = (
        np.array(logits(runner_of(base, *folders, weights="q8", device=device), *entries))
        for device in ("cpu", "reference")
    )
    # Where an activation rounds the other way, a row differs by far more than the rest.
    assert np.median(np.abs(ours - reference), axis=(1, 2)).max() < 0.02
    assert np.median(np.abs(reference[1:4] - reference[0]), axis=(1, 2)).min() > 0.1


@pytest.mark.parametrize("weights", ["q4", "f16"])
def test_a_rows_bits_do_not_depend_on_its_batch(base, folders, weights):
    alone = runner_of(base, *folders, weights=weights, threads=1)
    expected = [logits(alone, entry(TOKENS, mix))[0] for mix in MIXES]
    together = runner_of(base, *folders, weights=weights, threads=3)
    for start, end, wanted in (0, 23, 5), (23, 24, 1), (24, 43, 0), (43, 45, 2):
        entries = [entry(TOKENS[start:end], m, s, start, wanted) for s, m in enumerate(MIXES)]
        for got, want in zip(logits(together, *entries), expected, strict=True):
            assert got.tobytes() == want[end - wanted : end].tobytes()

    [plain] = logits(runner_of(base, weights=weights), entry(TOKENS, []))
    assert plain.tobytes() == expected[0].tobytes()
    assert plain[:44].tobytes() == expected[4][:44].tobytes()


@pytest.mark.parametrize(
    "adapters", [[Adapting(3, 1.0)], [Adapting(0, 1.0)] * 2, [Adapting(0, float("nan"))]]
)
def test_a_batch_with_bad_adapters_is_refused(base, folders, adapters):
    with pytest.raises(ValueError, match="adapter"):
        logits(runner_of(base, *folders), entry(TOKENS, adapters))
