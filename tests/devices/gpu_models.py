"""Quick tests of a whole model, for every GPU. The fixture `gpu` gives the device's name."""

import numpy as np
import pytest

import tokenmill
from tests import tiny
from tests.adapters import trained
from tests.devices.networks import assert_close
from tests.models import families, running
from tokenmill.runtime.batch import Adapting

TOKENS = running.TOKENS[:45]  # more than a page and a window
SMALL = {"num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 1}


def load(path, device, **options):
    return tokenmill.load(path, device=device, disk_cache=False, speculate=False, **options)


def answer(model, prompt, tokens=3):
    result = model.generate(prompt, max_tokens=tokens, temperature=0, logprobs=1, ignore_eos=True)
    return result, [token.logprob for token in result.logprobs]


def test_a_tiny_model_writes_as_transformers_does_and_reuses_its_cache(gpu, tmp_path):
    import torch

    folder, prompt = tiny.write_folder(tmp_path, **SMALL), TOKENS[:34]
    with load(folder, gpu) as model:
        (cold, logprobs), (warm, again) = answer(model, prompt), answer(model, prompt, 1)
    assert (warm.usage.cached_tokens, again) == (33, logprobs[:1])
    logits = families.transformers_logits(folder, prompt + cold.token_ids[:-1])[-3:]
    expected = torch.tensor(logits).log_softmax(-1).max(-1)
    assert cold.token_ids == expected.indices.tolist()
    assert logprobs == pytest.approx(expected.values.tolist(), abs=0.05)  # the weights have 8 bits


@pytest.mark.parametrize(("weights", "tolerance"), [("f32", 1e-5), ("f16", 5e-3)])
def test_adapters_in_one_batch(gpu, tmp_path, weights, tolerance):
    base = tiny.write_folder(tmp_path / "base", **SMALL)
    trained.write_peft(base, tmp_path / "a", r=19, target_modules=["q_proj", "v_proj", "o_proj"])
    trained.write_peft(base, tmp_path / "b", r=2, target_modules=["v_proj", "lm_head"])
    mixes = [], [Adapting(1, 0.7)], [Adapting(0, -0.5, 2), Adapting(1, 1.0)]
    batch = [trained.entry(TOKENS[:4], mix, slot, wanted=1) for slot, mix in enumerate(mixes)]
    ours, reference = (
        trained.runner_of(base, tmp_path / "a", tmp_path / "b", weights=weights, device=device)
        for device in (gpu, "reference")
    )
    got = trained.logits(ours, *batch)
    assert_close(np.array(got), np.array(trained.logits(reference, *batch)), tolerance)
    # These two have the same number of rows, and must not replay the same graph.
    for index in (0, 2) if weights == "f16" else ():
        np.testing.assert_array_equal(trained.logits(ours, batch[index])[0], got[index])
