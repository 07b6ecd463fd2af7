"""RoPE's scalings against transformers, under each spelling that configs use."""

import numpy as np
import pytest

from tests.models import families
from tests.models.families import transformers_logits
from tests.models.running import TOKENS, assert_close, build, logits

STRETCHED = {"factor": 8.0, "original_max_position_embeddings": 64}
FACTORS = {"short_factor": [1.0, 1.5] * 4, "long_factor": [1.0, 2.0] * 4}
SCALINGS = {
    "linear": {"factor": 4.0},
    "proportional": {"factor": 2.0, "partial_rotary_factor": 0.5},
    "llama3": STRETCHED | {"low_freq_factor": 1.0, "high_freq_factor": 4.0},
    "yarn": STRETCHED,
    "yarn tuned": STRETCHED
    | {"beta_fast": 16.0, "mscale": 1.0, "mscale_all_dim": 0.5, "truncate": False},
    "longrope": STRETCHED | FACTORS,
}


@pytest.mark.parametrize("name", SCALINGS)
def test_a_scaling_matches_transformers(tmp_path, name):
    kind, settings = name.split()[0], SCALINGS[name]
    rope = {"rope_type": kind, "rope_theta": 5e4} | settings
    folder = families.write_folder(tmp_path, "llama", rope_parameters=rope)
    want = transformers_logits(folder, TOKENS)
    assert_close(logits(build(folder), device="cpu"), want)

    scaling = {"rope_scaling": {"type": kind} | settings}
    older = scaling | {"rope_parameters": None, "rope_theta": 5e4}
    added_by_hand = scaling | {"rope_parameters": {"rope_type": "default", "rope_theta": 5e4}}
    for config in older, added_by_hand:
        assert_close(logits(build(folder, config)), want)


def test_dynamic_scaling_is_fixed_by_the_context(tmp_path):
    rope = {"rope_type": "dynamic", "factor": 4.0}
    folder = families.write_folder(tmp_path, "llama", max_position_embeddings=50, rope_scaling=rope)
    assert_close(logits(build(folder), context=len(TOKENS)), transformers_logits(folder, TOKENS))


@pytest.mark.parametrize("length", [64, len(TOKENS)])
def test_phi3_picks_its_short_or_long_factors_by_the_context(tmp_path, length):
    own = {"original_max_position_embeddings": 64, "rope_scaling": {"type": "su"} | FACTORS}
    folder = families.write_folder(tmp_path, "phi3", **own)
    want = transformers_logits(folder, TOKENS[:length])
    for config in {}, own | {"rope_parameters": None}:
        assert_close(logits(build(folder, config), TOKENS[:length], context=length), want)


def test_divisors_may_stand_for_a_scaling_of_one_layer_type(folder_of):
    still = {"rope_theta": 1e6, "rope_divisors": [1.0] * 8 + [1e30] * 24}
    rope = {families.FULL: still, families.SLIDING: {"rope_theta": 1e4}}
    folder = folder_of("gemma4")
    got = logits(build(folder, {"rope_parameters": rope}))
    np.testing.assert_allclose(got, logits(build(folder)), atol=1e-6)
