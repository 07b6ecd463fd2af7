"""The sampler's distribution against transformers' filters, on each of its paths."""

import numpy as np
import pytest
import torch
import transformers

from tests.engine.fakes import scores_of
from tokenmill.engine import Sampling
from tokenmill.engine.sampling import Sampler

DRAWS = 2000
NORMAL = np.random.default_rng(0).normal(size=600).astype(np.float32)


def draws(logits, count, choice=0, **options):
    sampler = Sampler(Sampling(**{"seed": 1} | options), len(logits), None, [], choice)
    scores = scores_of(logits, sampler.want)
    return [sampler.choose(scores, generated) for generated in range(count)]


def distribution(logits, temperature, top_k, top_p, min_p):
    row = torch.tensor(logits, dtype=torch.float64)[None]
    for warper in (
        transformers.TopKLogitsWarper(top_k or len(logits)),
        transformers.TopPLogitsWarper(top_p),
        transformers.MinPLogitsWarper(min_p),
        transformers.TemperatureLogitsWarper(temperature),
    ):
        row = warper(None, row)
    return row.softmax(-1)[0].numpy()


@pytest.mark.parametrize("spread", [0.5, 3])
@pytest.mark.parametrize("top_k", [0, 10, 128, 300, 1000])
@pytest.mark.parametrize(
    ("temperature", "top_p", "min_p"),
    [(0.7, 1, 0), (2.0, 1, 0), (2.0, 0.8, 0), (2.0, 1, 0.15), (5.0, 0.95, 0.05), (1.0, 0, 0)],
)
def test_the_distribution_is_that_of_filters_then_temperature(
    spread, top_k, temperature, top_p, min_p
):
    options = {"temperature": temperature, "top_k": top_k, "top_p": top_p, "min_p": min_p}
    logits = NORMAL * spread
    wanted = distribution(logits, **options)
    counts = np.bincount(draws(logits, DRAWS, **options), minlength=len(logits))
    assert not counts[wanted == 0].any()
    assert counts[wanted * DRAWS > 15].all()
    order = np.argsort(-logits)  # Kolmogorov-Smirnov, at a level of one in a thousand
    assert np.abs(np.cumsum((counts / DRAWS - wanted)[order])).max() < 1.95 / DRAWS**0.5


@pytest.mark.parametrize("options", [{}, {"top_k": 0}, {"top_k": 0, "top_p": 1, "min_p": 0}])
def test_a_peaked_row_is_never_fetched_whole(options):
    sampler = Sampler(Sampling(seed=0, **options), len(NORMAL), None, [])
    scores = scores_of(NORMAL * 6, sampler.want)._replace(logits=None)
    assert len({sampler.choose(scores, generated) for generated in range(200)}) > 1


@pytest.mark.parametrize("top_k", [3, 130])
def test_of_equal_logits_the_lowest_ids_are_kept(top_k):
    assert set(draws(np.zeros(200), 2000, top_k=top_k, top_p=1)) == set(range(top_k))


def test_draws_are_keyed_by_seed_and_choice():
    assert draws(NORMAL, 20) == draws(NORMAL, 20)
    others = [draws(NORMAL, 20, seed=seed) for seed in (0, 1, 2, -1, 2**70 + 9, None, None)]
    assert len({*map(tuple, others), tuple(draws(NORMAL, 20, choice=1))}) == 8


def test_the_first_draws_of_neighbouring_seeds_are_uniform():
    counts = np.bincount([draws(np.zeros(4), 1, seed=seed)[0] for seed in range(2000)])
    assert np.abs(counts - 500).max() < 70


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("temperature", [0, 5e-324, 1e-5, 1, 1e308])
@pytest.mark.parametrize("top_k", [0, 40, 300])
@pytest.mark.parametrize("filters", [{}, {"top_p": 1, "min_p": 0}, {"min_p": 1}])
def test_extreme_logits_and_temperatures_still_give_a_token(temperature, top_k, filters):
    def chosen(fill, special):
        logits = np.full(600, fill, np.float32)
        logits[[7, 500]] = special
        return set(draws(logits, 20, temperature=temperature, top_k=top_k, **filters))

    for fill, special in [(np.nan, 1), (-np.inf, 1), (0, np.inf), (-3e38, 3e38)]:
        assert chosen(fill, special) <= {7, 500}
    for fill in (np.nan, np.inf, -np.inf):
        assert chosen(fill, fill) <= set(range(600))
