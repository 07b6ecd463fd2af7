"""The kernels of latent attention against the reference device."""

import numpy as np
import pytest

from tests.devices.cuda.test_ops import both, rows_of
from tests.devices.networks import assert_close
from tests.devices.test_latent import check_shift, latent_network, per_head_network


def test_each_head_has_a_matrix_of_its_own(rng):
    tokens = rng.integers(64, size=36).tolist()
    assert_close(*(rows_of(r, tokens, [1, 35], want=34) for r in both(per_head_network(rng)[0])))


@pytest.mark.parametrize(("kv_type", "tolerance"), [("f32", 2e-5), ("q8", 3e-3)])
def test_latent_attention(rng, kv_type, tolerance):
    ours, reference = both(latent_network(rng, heads=18), kv_type=kv_type)
    tokens = rng.integers(64, size=70).tolist()
    got = rows_of(ours, tokens, want=2)
    assert_close(got, rows_of(reference, tokens, want=2), tolerance)
    np.testing.assert_array_equal(rows_of(ours, tokens, [69, 1]), got)


def test_a_shift_of_latents_equals_a_shorter_text(rng):
    check_shift(rng, 3e-2, kv_type="q8", device="cuda")
