"""Each kernel against the reference back end, whose weights come from `gguf`'s dequantizers."""

import numpy as np
import pytest

from tests.backends.networks import Network, floats, outputs, random_tensor, start, stored
from tokenmill.backends import reference
from tokenmill.backends.batch import Batch, Entry, Want
from tokenmill.backends.cpu.formats import FORMATS
from tokenmill.backends.ops import Attention, Linear, Rotary

ALL_FORMATS = ["F32", "F16", "BF16", *FORMATS]


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def awkward_width(format):
    return (
        512
        if format in FORMATS and FORMATS[format].block == 256
        else 352
        if format in FORMATS
        else 301
    )


def assert_matches_reference(network, tokens, tolerance=1e-5, **options):
    """Also checks that neither chunks nor threads change a bit."""
    got = outputs(start(network, threads=1, **options), tokens)
    want = outputs(start(network, device="reference", **options), tokens)
    np.testing.assert_allclose(got, want, rtol=0, atol=tolerance * np.abs(want).max())
    chunks = [1, 2, 3, 4, 5, 6, 7, 8, 9, 25, 1, 180, 1, 7, 1, 40, 1, 1, 210, 1, 1, 3, 1]
    np.testing.assert_array_equal(
        outputs(start(network, threads=3, **options), tokens, chunks), got
    )


@pytest.mark.parametrize("format", ALL_FORMATS)
def test_embeddings_come_back_from_the_panels(any_isa, rng, format):
    network = Network(
        random_tensor(rng, format, 45, awkward_width(format)), lambda ops, x: ops.wanted(x)
    )
    assert_matches_reference(network, list(range(45)), tolerance=1e-6)


@pytest.mark.parametrize("format", ALL_FORMATS)
def test_matmul_with_bias_and_residual(any_isa, rng, format):
    width = awkward_width(format)
    layer = Linear(random_tensor(rng, format, width, width), random_tensor(rng, "F32", width))
    table = random_tensor(rng, "F32", 141, width)
    network = Network(table, lambda ops, x: ops.linear(x, layer, residual=x), [layer.weight])
    assert_matches_reference(network, list(range(141)))


@pytest.mark.parametrize("format", list(FORMATS))
def test_the_largest_products_do_not_saturate(any_isa, rng, format):
    blocks = (
        random_tensor(rng, format, 4, 256).read(0, 4).reshape(4, -1, FORMATS[format].block_bytes)
    )
    parts = FORMATS[format].unpack
    for row, byte in zip(blocks, (0xFF, 0x00, 0x80, 0x77), strict=True):
        scale = parts(row).scale.copy()
        row[:] = byte
        parts(row).scale[:] = scale
        if FORMATS[format].minimum:
            at = 82 if format == "Q2_K" else 2
            row[:, at : at + 2] = 0
    layer = Linear(stored(format, (4, 256), blocks), floats(np.zeros(4)))
    table = floats([[1.0] * 256, [-1.0] * 256])
    network = Network(
        table, lambda ops, x: ops.linear(x, layer, ops.linear(x, layer)), [layer.weight]
    )
    assert_matches_reference(network, [0, 1])


@pytest.mark.parametrize("part", range(4))
def test_layers_of_mixed_formats_share_an_input(any_isa, rng, part):
    shapes = [("Q4_0", 7), ("Q4_0", 40), ("Q6_K", 33), ("F16", 5)]
    layers = [Linear(random_tensor(rng, format, rows, 256)) for format, rows in shapes]
    network = Network(
        random_tensor(rng, "F32", 5, 256),
        lambda ops, x: ops.wanted(ops.linears(x, *layers)[part]),
        [layer.weight for layer in layers],
    )
    assert_matches_reference(network, [0, 4, 2, 2, 1])


@pytest.mark.parametrize("width", [3, 32, 301])
def test_norm_and_swiglu(any_isa, rng, width):
    gain = random_tensor(rng, "F32", width)
    gate = Linear(
        floats(rng.normal(size=(width + 2, width)) * np.geomspace(0.01, 50, width + 2)[:, None])
    )
    up, down = (
        Linear(random_tensor(rng, "F32", width + 2, width)),
        Linear(floats(np.eye(width + 2))),
    )
    table = floats(
        rng.normal(size=(9, width)) * np.array([0, *np.geomspace(1e-4, 1e4, 8)])[:, None]
    )

    def body(ops, x):
        return ops.linear(ops.swiglu(*ops.linears(ops.rms_norm(x, gain, 1e-5), gate, up)), down)

    assert_matches_reference(
        Network(table, body, [gate.weight, up.weight, down.weight]), list(range(9))
    )


def attention_network(rng, heads, kv_heads, size, pairs):
    layer = Attention(0, heads, kv_heads, size, scale=2 * size**-0.5)
    rotary = Rotary((1e4 ** -(np.arange(pairs) / pairs)).astype(np.float32), gain=1.1)
    # Each output copies one input, so that both back ends round the same keys and values.
    qkv = [
        Linear(floats(np.eye(50)[rng.integers(50, size=n * size)]))
        for n in (heads, kv_heads, kv_heads)
    ]

    def body(ops, x):
        q, k, v = ops.linears(x, *qkv)
        return ops.attention(ops.wanted(q), k, v, layer, rotary)

    return Network(floats(rng.normal(size=(64, 50))), body, [part.weight for part in qkv], [layer])


@pytest.mark.parametrize(
    ("heads", "kv_heads", "size", "pairs", "kv_type"),
    [
        (6, 2, 64, 32, "f16"),
        (6, 2, 64, 32, "q8"),
        (2, 2, 20, 10, "f32"),
        (7, 1, 22, 4, "f16"),
        (8, 2, 80, 40, "f32"),
        (16, 2, 6, 3, "q8"),
    ],
)
def test_attention(any_isa, rng, heads, kv_heads, size, pairs, kv_type):
    network = attention_network(rng, heads, kv_heads, size, pairs)
    assert_matches_reference(network, rng.integers(64, size=530).tolist(), 2e-5, kv_type=kv_type)


@pytest.mark.parametrize("kv_type", ["f16", "f32", "q8"])
def test_what_a_page_held_before_does_not_matter(any_isa, rng, kv_type):
    runner = start(attention_network(rng, 6, 2, 20, 10), kv_type=kv_type)
    tokens, chunks = rng.integers(64, size=75).tolist(), [1, 7, 30, 1]
    clean = outputs(runner, tokens, chunks)
    runner.cache.storage[:] = 0xFF  # NaN in every float type
    np.testing.assert_array_equal(outputs(runner, tokens, chunks), clean)


@pytest.mark.parametrize("vocab", [5, 333])
@pytest.mark.parametrize(("top_k", "temperature"), [(1, 0), (40, 0.7), (128, 1e-40)])
def test_best_tokens_and_mass(any_isa, rng, vocab, top_k, temperature):
    logits = np.round(rng.normal(-9, 3, (vocab, vocab)), 1).astype(np.float32)  # with ties
    runner = start(Network(floats(logits), lambda ops, x: ops.wanted(x)))
    want = Want(2, top_k, temperature)
    skipped, scores = runner.run(Batch([Entry([1], 0, [0]), Entry([2, 3, 4], 0, [1], want)]))
    assert skipped == []
    for got, row in zip(scores, logits[3:5], strict=True):
        expected = reference.scores(row, want)
        assert (got.ids, got.top) == (expected.ids, expected.top)
        assert got.mass == pytest.approx(expected.mass, rel=1e-5)


def test_a_row_of_nan_still_gives_a_valid_token(any_isa):
    runner = start(Network(floats(np.full((5, 5), np.nan)), lambda ops, x: ops.wanted(x)))
    [[scores]] = runner.run(Batch([Entry([1], 0, [0], Want(1, 3, 1.0))]))
    assert scores.ids == [0, 1, 2]
