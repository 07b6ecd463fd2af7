"""Attention in which each query brings its own bias and sink, against the reference device."""

import numpy as np
import pytest

from tests.devices.networks import Network, assert_close, floats, outputs, start
from tokenmill.graph import Attention


def relative_network(rng, window=0):
    layer, profiles = Attention(0, 6, 2, 20, 0.3, window), floats(rng.normal(size=(5, 70)))

    def body(ops, x):
        q, k, v, mixture, sinks = (
            ops.columns(x, at, at + width) for at, width in enumerate((120, 40, 40, 30, 6))
        )
        ops.cache(k, v, layer, None)
        q = ops.clip_norm(q, 4.5, 20)  # about half of the heads
        q = ops.multiply(q, ops.by_position(lambda at: np.float32(1 + at / 500)))
        return ops.attend_relative(q, layer, profiles, mixture, ops.multiply(sinks, 4.0))

    return Network(floats(rng.normal(size=(64, 120))), body, caches=[layer])


@pytest.mark.parametrize("window", [0, pytest.param(45, marks=pytest.mark.large)])
def test_across_segments_and_in_any_chunks(isa, rng, window):
    network, tokens = relative_network(rng, window), rng.integers(64, size=300).tolist()
    ours, reference = (start(network, device=d, kv_type="f32") for d in ("cpu", "reference"))
    got = outputs(ours, tokens)
    assert_close(got, outputs(reference, tokens))
    np.testing.assert_array_equal(outputs(ours, tokens, [1, 250, 7, 1, 41]), got)
