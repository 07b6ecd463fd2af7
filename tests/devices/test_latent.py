"""The kernels of latent attention against the reference device."""

import numpy as np
import pytest

from tests.devices.networks import (
    Network,
    assert_close,
    attention_tolerance,
    copying,
    floats,
    outputs,
    random_tensor,
    rope,
    start,
)
from tests.devices.test_entries import PAGES, entry, logits
from tokenmill.graph import Attention, Linear
from tokenmill.runtime.batch import Batch, Entry, Move, Want


def latent_network(rng, heads=3, rotary=6, latent=37, key_gain=1.0):
    layer, turn = Attention(0, heads, 1, rotary, latent**-0.5, latent=latent), rope(rotary // 2)
    layers = copying(rng, 50, heads * (rotary + latent), rotary, latent)

    def body(ops, x):
        q, k, v = ops.linears(x, *layers)
        ops.cache(ops.multiply(k, key_gain), v, layer, turn)
        return ops.attend(q, layer, turn)

    return Network(floats(rng.normal(size=(64, 50))), body, [p.weight for p in layers], [layer])


def per_head_network(rng, format="F32"):
    layer = Linear(random_tensor(rng, format, 3, 21, 32))

    def body(ops, x):
        heads = ops.split_heads(x, 3)
        return ops.join_heads(
            ops.columns(heads, 32, 37), ops.linear(ops.columns(heads, 0, 32), layer)
        )

    return Network(floats(rng.normal(size=(64, 3 * 37))), body, [layer.weight]), layer.weight


def assert_matches_with_equal_bits(network, tokens, kv_type):
    runner = start(network, kv_type=kv_type)
    got = outputs(runner, tokens)
    want = outputs(start(network, kv_type=kv_type, device="reference"), tokens)
    assert_close(got, want, attention_tolerance(kv_type))
    np.testing.assert_array_equal(outputs(runner, tokens, [1, 40, 1, 213, 1, 1, 3]), got)


def test_each_head_has_a_matrix_of_its_own(isa, rng):
    (network, weight), tokens = per_head_network(rng), rng.integers(64, size=140).tolist()
    heads = network.table.floats()[tokens].reshape(140, 3, 37)
    products = np.einsum("thi,hoi->tho", heads[..., :32], weight.floats().reshape(3, 21, 32))
    want = np.dstack([heads[..., 32:], products]).reshape(140, -1)
    for device in "cpu", "reference":
        runner = start(network, device=device)
        assert_close(outputs(runner, tokens, [1, 130]), want)
        assert_close(logits(runner, entry(tokens, rows=2)), want[-2:])


@pytest.mark.parametrize("kv_type", ["q16", "f16"])
def test_latent_attention(isa, rng, kv_type):
    assert_matches_with_equal_bits(
        latent_network(rng), rng.integers(64, size=300).tolist(), kv_type
    )


@pytest.mark.large
@pytest.mark.parametrize("kv_type", ["q16", "q8", "f16", "f32"])
@pytest.mark.parametrize("heads", [20, 32])
def test_latent_attention_at_published_sizes(isa, rng, heads, kv_type):
    network = latent_network(rng, heads, 64, 512)
    assert_matches_with_equal_bits(network, rng.integers(64, size=270).tolist(), kv_type)


def test_large_rotary_keys_cost_the_latents_no_precision(rng):
    network = latent_network(rng, key_gain=1000.0)
    got = logits(start(network, kv_type="q16"), entry([5]))
    assert_close(got, logits(start(network, kv_type="f32", device="reference"), entry([5])), 2e-4)


def test_sequences_that_share_latents_get_the_bits_that_they_get_alone(rng):
    runner, entries = start(latent_network(rng), kv_type="q16", threads=1), []
    runner.run(Batch([Entry(rng.integers(64, size=256).tolist(), 0, list(range(8)))]))
    for own, length in enumerate([1, 20, 7]):
        pages = [*range(8), 8 + own]
        runner.run(Batch([Entry(rng.integers(64, size=length).tolist(), 256, pages)]))
        entries.append(Entry([own], 256 + length, pages, Want(1)))
    alone = np.vstack([logits(runner, each) for each in entries])
    np.testing.assert_array_equal(logits(runner, *entries), alone)


def check_shift(rng, tolerance, **options):
    """In a first layer, a key depends on nothing but its token and its position."""
    runner, tokens = start(latent_network(rng), **options), rng.integers(64, size=40).tolist()
    want = logits(runner, entry([*tokens[:5], *tokens[16:], 7]))
    logits(runner, entry(tokens))
    got = logits(runner, entry([7], 29), moves=[Move(PAGES, 16, PAGES, 5, [-11] * 24)])
    assert_close(got, want, tolerance)


@pytest.mark.parametrize("device", ["cpu", "reference"])
def test_a_shift_of_latents_equals_a_shorter_text(rng, device):
    check_shift(rng, 2e-3, kv_type="q16", device=device)
