"""The tests of every GPU's kernels, and those of CUDA's own layouts and tiles."""

import numpy as np
import pytest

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
from tests.devices.test_entries import entry, logits
from tokenmill.graph import Attention, Linear, Routing
from tokenmill.graph.formats import GGUF_FORMATS


@pytest.mark.parametrize("format", [*GGUF_FORMATS, *GROUPED_SAMPLE, "F32", "F16", "BF16"])
def test_tables_and_matrices_of_every_format(rng, format):
    table, weight = (random_tensor(rng, format, rows, 256) for rows in (9, 20))
    x = table.floats()[[3, 8]]
    gain = float(1 / np.abs(x).max())

    def body(ops, x):
        return ops.linear(ops.multiply(x, gain), Linear(weight))

    got = logits(start(Network(table, body, [weight]), device="cuda"), entry([3, 8], rows=2))
    assert_close(got, x * gain @ weight.floats().T, 1e-5 if format == "F32" else 2e-3)


@pytest.mark.parametrize("format", list(GGUF_FORMATS))
def test_weights_take_their_stored_size(rng, format):
    table = random_tensor(rng, format, 128, 1024)
    weights = start(Network(table, lambda ops, x: x), device="cuda").device.weights
    parts = weights.place([table])["packed"][:-1]  # The last is a table of values, of a fixed size.
    assert sum(part.nbytes for part in parts if part is not None) == weights.bytes
    assert 1 <= weights.bytes / table.read(0, 128).nbytes <= 1.1


@pytest.mark.parametrize("format", ["IQ2_XS", "NVFP4_SCALED"])
def test_experts_whose_scales_span_several_chunks(rng, format):
    layer = Linear(random_tensor(rng, format, 3, 20, 768))
    table = floats(rng.normal(size=(1, 768)), "F16")

    def body(ops, x):
        return ops.experts(x, ops.columns(x, 0, 3), Routing(1), lambda x: ops.linear(x, layer))

    [x] = table.floats()
    got = logits(start(Network(table, body, [layer.weight]), device="cuda"), entry([0]))
    assert_close(got[0], layer.weight.floats().reshape(3, 20, -1)[x[:3].argmax()] @ x, 2e-3)


def test_every_tile_of_a_matmul_gives_the_same_bits(rng):
    """The matrix is long enough to be summed in segments, and fills no chunk or strip."""
    table, bias = floats(rng.normal(size=(9, 544)), "F16"), floats(rng.normal(size=70))
    weight = random_tensor(rng, "Q4_0", 70, 544)

    def body(ops, x):
        return ops.add(ops.columns(x, 3, 73), ops.linear(x, Linear(weight, bias)))

    runner = start(Network(table, body, [weight]), device="cuda")
    x = table.floats()[5:6]
    alone, *among = (rows_of(runner, [1] * others + [5]) for others in (0, 16, 64))
    assert_close(alone, x @ weight.floats().T + bias.floats() + x[:, 3:73], 1e-3)
    np.testing.assert_array_equal(among, [alone] * 2)


@pytest.mark.parametrize("weights", ["stored", "f32"])
def test_matrices_whose_columns_are_stored_out_of_order(rng, weights):
    network, want = out_of_order(rng)
    assert_close(outputs(start(network, device="cuda", weights=weights), [0, 1, 2]), want[:3], 2e-3)


def test_pages_beyond_32_bit_offsets(rng, monkeypatch):
    """As in a card's cache of tens of GB. Here that memory is never touched."""
    import torch

    def untouched(device, slots, slot_bytes):
        return torch.empty(slots, slot_bytes, dtype=torch.uint8, device=device.card)

    monkeypatch.setattr("tokenmill.devices.cuda.device.CudaDevice.zeros", untouched)
    layer = Attention(0, 1, 1, 128, 0.1)

    def body(ops, x):
        ops.cache(x, x, layer, None)
        return ops.attend(x, layer, None)

    network = Network(floats(rng.normal(size=(9, 128))), body, caches=[layer])
    runner = start(network, device="cuda", kv_type="q8", cache_tokens=2**23)
    assert (runner.pages - 1) * runner.slot_bytes("page") > 2**31
    first, last = (logits(runner, entry([1, 2, 3], pages=[p])) for p in (0, runner.pages - 1))
    np.testing.assert_array_equal(first, last)
    assert runner.read("page", 0, 3).tobytes() == runner.read("page", runner.pages - 1, 3).tobytes()


def test_a_lane_takes_several_stretches(rng, monkeypatch):
    monkeypatch.setattr("tokenmill.devices.cuda.step.MOST_LANES", 2)
    layer = Attention(0, 1, 1, 16, 0.3)

    def body(ops, x):
        ops.cache(x, x, layer, None)
        return ops.attend(x, layer, None)

    network = Network(floats(rng.normal(size=(64, 16))), body, caches=[layer])
    tokens = rng.integers(64, size=600).tolist()
    assert_close(*(rows_of(r, tokens, [200] * 3) for r in both("cuda", network, kv_type="f32")))
