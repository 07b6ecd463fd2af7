"""The tests of every GPU's kernels, and those of Vulkan's own layouts and tiles."""

import numpy as np
import pytest

from tests.devices import gpu_ops
from tests.devices.gpu_ops import *  # noqa: F403
from tests.devices.gpu_ops import both, rows_of
from tests.devices.networks import (
    GROUPED_SAMPLE,
    Network,
    assert_close,
    floats,
    out_of_order,
    outputs,
    random_tensor,
    start,
)
from tokenmill.devices.reference.arithmetic import through_int8
from tokenmill.devices.vulkan import packing
from tokenmill.graph import Attention, Linear, Routing
from tokenmill.graph.formats import GGUF_FORMATS


def rounded(x, format):
    return x if packing.multiplies_floats(format) else through_int8(x, 32)


@pytest.mark.parametrize("format", [*GGUF_FORMATS, *GROUPED_SAMPLE, "F32", "F16", "BF16"])
def test_tables_and_matrices_of_every_format(vulkan, rng, format):
    table, weight = (random_tensor(rng, format, rows, 768) for rows in (9, 21))
    gains = floats(rng.uniform(0.5, 2, 768))  # or many inputs would lie halfway between two bytes
    network = Network(
        table, lambda ops, x: ops.linear(ops.multiply(x, gains), Linear(weight)), [weight]
    )
    runner = start(network, device=vulkan)
    got = rows_of(runner, list(range(9)), want=9)
    assert_close(got, rounded(table.floats() * gains.floats(), format) @ weight.floats().T, 5e-4)
    np.testing.assert_array_equal(rows_of(runner, [8]), got[8:])


@pytest.mark.parametrize("format", list(GGUF_FORMATS))
def test_weights_take_their_stored_size(rng, format):
    table = random_tensor(rng, format, 128, 4096)
    size = sum(plane.nbytes for plane in packing.pack(table, format, 0, 128))
    assert size == 128 * packing.row_bytes(format, 4096)
    assert 1 <= size / table.read(0, 128).nbytes <= (1.1 if format[:2] in ("IQ", "TQ") else 1)


@pytest.mark.parametrize("format", ["Q4_0", "F32"])
def test_experts_give_the_same_bits_sorted_or_not(vulkan, rng, format):
    """One expert gets several blocks of rows, and one gets none."""
    layer = Linear(random_tensor(rng, format, 5, 70, 96), floats(rng.normal(size=(5, 70))))
    table = floats(rng.normal(size=(9, 96)) + np.eye(96)[4] * 9 - np.eye(96)[0] * 9)

    def body(ops, x):
        return ops.experts(x, ops.columns(x, 0, 5), Routing(2), lambda x: ops.linear(x, layer))

    ours, reference = both(vulkan, Network(table, body, [layer.weight]))
    tokens = rng.integers(9, size=70).tolist()
    got = outputs(ours, tokens)
    assert_close(got, outputs(reference, tokens))
    np.testing.assert_array_equal(outputs(ours, tokens[:4], [1, 3]), got[:4])


def test_matrices_whose_columns_are_stored_out_of_order(vulkan, rng):
    assert_close(*(outputs(each, [0, 1, 2]) for each in both(vulkan, out_of_order(rng)[0])), 1e-3)


def self_attention(rng, size):
    layer = Attention(0, 1, 1, size, size**-0.5)

    def body(ops, x):
        ops.cache(x, x, layer, None)
        return ops.attend(x, layer, None)

    return Network(floats(rng.normal(size=(64, size))), body, caches=[layer])


def test_a_lane_takes_several_stretches_and_pages_lie_in_several_allocations(
    vulkan, rng, monkeypatch
):
    monkeypatch.setattr("tokenmill.devices.vulkan.executable._MOST_LANES", 2)
    monkeypatch.setattr("tokenmill.devices.vulkan.cache._LARGEST_ALLOCATION", 20000)
    tokens = rng.integers(64, size=600).tolist()
    runners = both(vulkan, self_attention(rng, 16), kv_type="f32")
    assert_close(*(rows_of(runner, tokens, [200] * 3) for runner in runners))


@pytest.mark.parametrize(("kv_type", "size"), [("f16", 138), ("f32", 298)])
def test_heads_that_are_read_in_slices(vulkan, rng, kv_type, size):
    """The first one's queries stay in shared memory, and the second one's do not fit."""
    tokens = rng.integers(64, size=40).tolist()
    runners = both(vulkan, self_attention(rng, size), kv_type=kv_type)
    assert_close(*(rows_of(runner, tokens, want=3) for runner in runners), 2e-3)


def test_attention_on_a_card_without_matrices(vulkan, without_matrices, rng):
    layer = Attention(0, 5, 1, 20, 0.4, window=70)
    gpu_ops.test_attention_over_stale_pages_and_across_lanes(vulkan, rng, "f16", layer, 2e-5)
