"""The kernels of Qwen4, against the reference device: sparse attention, and residual streams."""

import numpy as np
import pytest

from tests.devices.networks import Network, assert_close, floats, outputs, start
from tests.devices.test_entries import PAGES, ROPE, entry, logits
from tokenmill.graph import Attention, Indexer
from tokenmill.runtime.batch import Batch


def network(block, budget):
    """Its indexer has two heads, so a quarter of all blocks tie at a score of 0."""
    layer, indexer = Attention(0, 4, 2, 20, 0.4), Indexer(0, 2, 20, 16, block, budget)

    def body(ops, x):
        edges = (0, 80), (80, 120), (120, 160), (160, 200), (200, 220)
        q, k, v, index, key = (ops.columns(x, *each) for each in edges)
        ops.cache(k, v, layer, ROPE)
        ops.cache_blocks(key, indexer, ROPE)
        return ops.attend_sparsely(q, index, layer, indexer, ROPE)

    table = floats(np.random.default_rng(0).normal(size=(64, 220)))
    return Network(table, body, caches=[layer, indexer])


def streams(rng):
    def body(ops, x):
        value = ops.columns(x, 3, 48)
        spread = ops.outer(ops.activate(ops.columns(x, 0, 3), "signed_sqrt"), value)
        return ops.normalize(ops.add(ops.tile(value, 3), spread), 1e-6, 45)

    table = rng.normal(size=(3, 48))
    table[0, :3] = 0, 1e-9, -1e-9
    return Network(floats(table), body)


def rows_at(runner, tokens, positions, chunks, wanted=256):
    """The last rows of each chunk."""
    found, done = [], 0
    for size in chunks:
        own = positions[:, done : done + size].tolist()
        chunk = entry(tokens[done : done + size], done, min(wanted, size), positions=own)
        found += list(logits(runner, chunk))
        done += size
    return np.array(found)


@pytest.mark.parametrize(("block", "budget"), [(4, 50), (3, 2)])
def test_sparse_attention_with_positions_on_several_axes(isa, rng, block, budget):
    tokens, positions = rng.integers(64, size=300).tolist(), rng.integers(999, size=(3, 300))
    runner, reference = (
        start(network(block, budget), kv_type="f32", device=name) for name in ("cpu", "reference")
    )
    runner.device.caches.slots["page"][:] = 0xFF  # NaN, as a stale page may hold
    got = rows_at(runner, tokens, positions, [256, 44])
    assert_close(got, rows_at(reference, tokens, positions, [150, 150]))
    in_pieces = rows_at(runner, tokens, positions, [1, 1, 31, 97, 125, 2, 1, 1, 41])
    np.testing.assert_array_equal(in_pieces, got)


def test_sequences_that_share_pages_choose_their_own_blocks(rng):
    runner, prefix = start(network(4, 5)), rng.integers(64, size=256).tolist()
    logits(runner, entry(prefix))
    entries = [entry([token], 256, pages=[*PAGES[:8], token]) for token in range(6)]
    alone = np.vstack([logits(runner, each) for each in entries])
    np.testing.assert_array_equal(logits(runner, *entries), alone)


@pytest.mark.parametrize("device", ["cpu", "reference"])
@pytest.mark.parametrize("block", [4, 3])
def test_a_page_that_is_read_in_part_holds_all_of_those_tokens_and_no_others(rng, device, block):
    runner, tokens = start(network(block, 1), device=device), rng.integers(64, size=32).tolist()
    runner.run(Batch([entry(tokens, pages=[0]), entry(tokens[:13], pages=[1])]))
    np.testing.assert_array_equal(runner.read("page", 0, 13), runner.read("page", 1))


def test_outer_products_and_signed_roots(isa, rng):
    own = streams(rng)
    assert_close(*(outputs(start(own, device=name), [0, 1, 2]) for name in ("cpu", "reference")))
