"""Adapters through the library: choosing them, and what they may share in the cache."""

import shutil
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest

import tokenmill
from tests import tiny
from tests.adapters import trained

PROMPT = list(range(10, 110))
INVOKED = [*PROMPT[:20], 7, 8, 9, *PROMPT[20:], 7, 8, 9, 11]


@pytest.fixture
def load(base, folders):
    def load():
        return tokenmill.load(base, lora=folders, weights="f32", threads=1, disk_cache=False)

    return load


def answer(model, lora, prompt=PROMPT):
    return model.generate(
        prompt, lora=lora, max_tokens=6, temperature=0, logprobs=1, ignore_eos=True
    )


def bits(result):
    return [(token.id, token.logprob) for token in result.logprobs]


def test_no_adapter_reads_what_another_has_cached(load):
    choices = [{"wide": 1.0}, {"narrow": 1.0}, {"wide": 0.5}, {}, {0: 1.0, 1: 1.0}]
    cold = []
    for lora in choices:
        with load() as model:
            cold.append(bits(answer(model, lora)))
    assert len(set(map(tuple, cold))) == len(choices)
    with load() as model:
        for lora, expected in zip(choices, cold, strict=True):
            first, again = answer(model, lora), answer(model, lora)
            assert bits(first) == bits(again) == expected
            assert (first.usage.cached_tokens, again.usage.cached_tokens) == (0, len(PROMPT) - 1)
    with load() as model, ThreadPoolExecutor(len(choices)) as pool:
        assert list(pool.map(lambda lora: bits(answer(model, lora)), choices)) == cold


def test_an_activated_adapter_matches_peft_on_the_base_models_cache(load, base, tmp_path):
    import torch

    peft = trained.write_peft(base, tmp_path, 2, alora_invocation_tokens=[7, 8, 9])
    with load() as model:
        plain = answer(model, {}, INVOKED)
        result = answer(model, {"activated": 1.0}, INVOKED)
        assert result.usage.cached_tokens == len(INVOKED) - 4
        assert bits(answer(model, {}, INVOKED)) == bits(plain) != bits(result)
        assert bits(answer(model, {"activated": 1.0})) == bits(answer(model, {}))

    ids, logprobs = zip(*bits(result), strict=True)
    logits = trained.peft_logits(peft, [*INVOKED, *ids[:-1]])[-len(ids) :]
    expected = torch.tensor(logits).log_softmax(-1).max(-1)
    assert list(ids) == expected.indices.tolist()
    assert list(logprobs) == pytest.approx(expected.values.tolist(), abs=1e-3)


def test_the_models_scales_serve_requests_that_name_none(load):
    with load() as model:
        model.set_adapter_scales({"narrow": 0.5})
        assert bits(answer(model, None)) == bits(answer(model, {1: 0.5})) != bits(answer(model, {}))


def test_a_name_that_two_adapters_have_is_refused(base, folders, tmp_path):
    twins = [folders[0], shutil.copytree(folders[1], tmp_path / folders[0].name)]
    with tokenmill.load(base, lora=twins, weights="f32", threads=1) as model:
        for choose in model.set_adapter_scales, partial(answer, model):
            with pytest.raises(tokenmill.RequestError, match="several adapters are named 'wide'"):
                choose({"wide": 1.0})


def test_errors_leave_a_loaded_model_serving(load, base, folders, tmp_path):
    with load() as model:
        before = bits(answer(model, {0: 1.0}))
        for lora in {3: 1.0}, {"other": 1.0}, {0: float("nan")}:
            with pytest.raises(tokenmill.RequestError, match="lora"):
                answer(model, lora)
        with pytest.raises(tokenmill.ModelError, match=r"wide does not fit .* has the shape"):
            tokenmill.load(tiny.write_folder(tmp_path, hidden_size=32), lora=folders)
        assert bits(answer(model, {0: 1.0})) == before
