"""Attention in which each query brings its own bias and sink, against the reference device."""

import numpy as np

from tests.devices.cuda.test_ops import both, rows_of
from tests.devices.networks import assert_close
from tests.devices.test_relative import relative_network


def test_relative_attention(rng):
    ours, reference = both(relative_network(rng), kv_type="f32")
    tokens = rng.integers(64, size=90).tolist()
    got = rows_of(ours, tokens, want=2)
    assert_close(got, rows_of(reference, tokens, want=2))
    np.testing.assert_array_equal(rows_of(ours, tokens, [88, 2], want=2)[-2:], got)
