"""The `infill` sampler, and the probabilities that are left after the samplers."""

from dataclasses import replace
from math import exp

import numpy as np
import pytest
import torch
import transformers

from tests.engine.fakes import Form, ask, noise, scores_of, words
from tokenmill.engine import Sampling
from tokenmill.engine.sampling import Sampler


class Words:
    WORDS = ("", "", "ret", "return", "r", "x", "y", "z", "u", "v")  # The first two end.

    def token_bytes(self, token):
        return self.WORDS[token].encode()


def drawn(chances, **options):
    """The words that infill leaves of these. End tokens go by their ids."""
    sampling = Sampling(top_k=len(chances), samplers=["top_k", "infill"], seed=0, **options)
    sampler = Sampler(sampling, len(Words.WORDS), Words(), [0], end_tokens=[0, 1])
    row = np.full(len(Words.WORDS), -30.0)
    row[1] = -20
    for word, chance in chances.items():
        row[Words.WORDS.index(word) if isinstance(word, str) else word] = np.log(chance)
    tokens = {sampler.choose(scores_of(row, sampler.want), count) for count in range(200)}
    return {Words.WORDS[token] or token for token in tokens}


@pytest.mark.parametrize(
    ("chances", "left"),
    [
        ({"x": 0.89, 0: 0.11, "y": 1e-3}, {0}),  # An end is likely enough.
        ({"x": 0.45, "y": 0.4, "z": 0.15}, {"x", "y"}),
        ({"x": 0.76, "y": 0.24}, {"x"}),  # under a third
        ({"return": 0.19, "ret": 0.18, "r": 0.17} | dict.fromkeys("xyz", 0.15), {"return"}),
        (dict.fromkeys(["r", *"xyzuv"], 1 / 6), {1}),  # No text is likely: the best end token.
    ],
)
def test_infill(chances, left):
    assert drawn(chances) == left


def test_infill_draws_no_end_token_that_is_banned():
    chances = dict.fromkeys("xyzuv", 0.165) | {"r": 0.175}
    assert drawn(chances, logit_bias={0: False, 1: False}) == {"r"}


def test_post_sampling_probabilities_are_those_after_transformers_warpers(rig):
    sampling = Sampling(0.7, top_k=9, top_p=0.8, min_p=0, repeat_penalty=1.5, seed=1)
    request = ask(words(0, 20), 20, sampling, logprobs=12, post_sampling_probs=True)
    reply = rig().one(request)
    assert reply.tokens == rig().one(replace(request, post_sampling_probs=False)).tokens
    warpers = transformers.LogitsProcessorList(
        [
            transformers.RepetitionPenaltyLogitsProcessor(1.5),
            transformers.TopKLogitsWarper(9),
            transformers.TopPLogitsWarper(0.8),
            transformers.TemperatureLogitsWarper(0.7),
        ]
    )
    tokens = list(request.prompt)
    for entry in reply.logprobs:
        [row] = warpers(torch.tensor([tokens]), torch.tensor(noise(tokens))[None]).softmax(-1)
        right = {token: row[token].item() for token in row.nonzero()[:, 0].tolist()}
        assert {top.id: exp(top.logprob) for top in entry.top} == pytest.approx(right, abs=1e-5)
        assert exp(entry.logprob) == pytest.approx(right[entry.id], abs=1e-5)
        tokens.append(entry.id)


@pytest.mark.parametrize("sampling", [Sampling(0), Sampling(seed=1), Sampling(mirostat=2, seed=1)])
def test_a_token_that_was_forced_or_greedy_was_certain(rig, sampling):
    options = {"grammar": Form("_12_3"), "logprobs": 128, "post_sampling_probs": True}
    entries = rig().one(ask([1], 9, sampling, **options)).logprobs
    for entry, wanted in zip(entries, "_12_3", strict=True):
        assert (entry.logprob == 0) == (wanted != "_" or not sampling.temperature)
        assert sum(exp(top.logprob) for top in entry.top) == pytest.approx(1, abs=0.2)
