"""Each kernel against the reference device, whose weights come from `gguf`'s dequantizers."""

from functools import reduce
from itertools import pairwise
from typing import get_args

import numpy as np
import pytest

from tests.devices.networks import (
    GROUPED_SAMPLE,
    SIGMOID_ROUTINGS,
    Network,
    assert_best_tokens,
    attention_tolerance,
    floats,
    out_of_order,
    outputs,
    random_tensor,
    scanning,
    showing_weights,
    start,
    stored,
)
from tokenmill.devices.cpu.isa import choose
from tokenmill.devices.cpu.step import PagedRows
from tokenmill.graph import (
    Activation,
    Attention,
    Convolution,
    DeltaRule,
    Linear,
    Rotary,
    Routing,
    StateSpace,
)
from tokenmill.graph.formats import FORMATS, GGUF_FORMATS
from tokenmill.graph.graph import ALL
from tokenmill.runtime.batch import Batch, Entry, Want
from tokenmill.runtime.step import Step, StepLimits

# These differ only in their numbers from a format that runs by default on every instruction set.
VARIANTS = ("IQ1_S", "IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ3_XXS", "TQ2_0", "Q1_0", "Q2_0_G128", "NVFP4")
QUANTIZED = [pytest.param(f, marks=[pytest.mark.large] * (f in VARIANTS)) for f in GGUF_FORMATS]
LARGE_ON_STAND_INS = [
    pytest.param(f, marks=pytest.mark.large)
    for f in ("IQ2_XS", "TQ1_0", "NVFP4", "U8_BIAS_G64_BF16")
]
ALL_FORMATS = ["F32", "F16", "BF16", *QUANTIZED, *GROUPED_SAMPLE]


def awkward_width(format):
    """With a last chunk that is not whole, if the format's blocks allow one."""
    return 352 + -352 % FORMATS[format].block if format in FORMATS else 301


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
def test_embeddings_come_back_from_the_panels(isa, rng, format):
    network = Network(random_tensor(rng, format, 45, awkward_width(format)), lambda ops, x: x)
    assert_matches_reference(network, list(range(45)), tolerance=1e-6)


@pytest.mark.parametrize("width", [96, pytest.param(4128, marks=pytest.mark.large)])
def test_matrices_whose_columns_are_stored_out_of_order(isa, rng, width):
    network, want = out_of_order(rng, width)
    runner, tokens = start(network, weights="f32"), list(range(9))
    got = outputs(runner, tokens)
    np.testing.assert_allclose(got, want, rtol=0, atol=1e-5 * np.abs(want).max())
    np.testing.assert_array_equal(outputs(runner, tokens, [1, 3]), got)


@pytest.mark.parametrize("format", VARIANTS)
def test_embeddings_of_the_variants_on_the_best_set(rng, format):
    table = random_tensor(rng, format, 50, awkward_width(format))
    got = outputs(start(Network(table, lambda ops, x: x)), list(range(50)))
    np.testing.assert_array_equal(got, table.floats())


@pytest.mark.parametrize("format", ALL_FORMATS)
def test_matmul_with_bias_and_residual(isa, rng, format):
    check_matmul(rng, format)


@pytest.mark.parametrize("format", ["Q4_K", "Q6_K", "IQ4_XS", *LARGE_ON_STAND_INS])
def test_matmul_on_stand_in_instructions(emulated_isa, rng, format):
    check_matmul(rng, format)


def check_matmul(rng, format):
    width = awkward_width(format)
    layer = Linear(random_tensor(rng, format, width, width), random_tensor(rng, "F32", width))
    table = random_tensor(rng, "F32", 141, width)
    network = Network(table, lambda ops, x: ops.add(x, ops.linear(x, layer)), [layer.weight])
    assert_matches_reference(network, list(range(141)))


@pytest.mark.parametrize("format", QUANTIZED)
def test_the_largest_products_do_not_saturate(isa, rng, format):
    layout, rows = FORMATS[format], random_tensor(rng, format, 4, 256).read(0, 4)
    blocks = rows[:, : 256 // layout.block * layout.block_bytes].reshape(4, -1, layout.block_bytes)
    for row, byte in zip(blocks, (0xFF, 0x00, 0x80, 0x77), strict=True):
        scale = layout.unpack(row).scale.copy()
        row[:] = byte
        layout.unpack(row).scale[:] = scale
        if layout.minimum:
            at = 82 if format == "Q2_K" else 2
            row[:, at : at + 2] = 0
        if format == "IQ1_M":  # its scale is spread over several bytes, and must not be NaN
            row[:, 55] &= 0x1F
    layer = Linear(stored(format, (4, 256), rows), floats(np.zeros(4)))
    table = floats([[1.0] * 256, [-1.0] * 256])

    def body(ops, x):  # with a bias and a residual, so that it needs no kernel of its own
        return ops.add(ops.linear(x, layer), ops.multiply(ops.columns(x, 0, 4), 0))

    network = Network(table, body, [layer.weight])
    assert_matches_reference(network, [0, 1])


def test_layers_of_mixed_formats_share_an_input(isa, rng):
    shapes = [("Q4_0", 7), ("Q4_0", 40), ("Q6_K", 33), ("F16", 5)]
    layers = [Linear(random_tensor(rng, format, rows, 256)) for format, rows in shapes]

    def body(ops, x):
        return reduce(
            ops.add, [ops.columns(y, y.width - 5, y.width) for y in ops.linears(x, *layers)]
        )

    network = Network(random_tensor(rng, "F32", 5, 256), body, [layer.weight for layer in layers])
    assert_matches_reference(network, [0, 4, 2, 2, 1])


@pytest.mark.parametrize("width", [3, 32, 301])
def test_norm_and_swiglu(isa, rng, width):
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
        gates, ups = ops.linears(ops.multiply(ops.normalize(x, 1e-5), gain), gate, up)
        return ops.linear(ops.multiply(ops.activate(gates, "silu"), ups), down)

    assert_matches_reference(
        Network(table, body, [gate.weight, up.weight, down.weight]), list(range(9))
    )


@pytest.mark.parametrize("function", get_args(Activation))
def test_activations(isa, function):
    x = np.hstack([np.linspace(-9, 9, 97), [-1e4, -80, -1e-20, 1e-20, 80]])
    network = Network(floats([x]), lambda ops, x: ops.activate(x, function))
    want = outputs(start(network, device="reference"), [0])
    np.testing.assert_allclose(outputs(start(network), [0]), want, rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("size", [10, 64])
def test_a_formula_of_every_kind_of_term(isa, rng, size):
    width = 5 * size
    gain, bias = random_tensor(rng, "F32", size), random_tensor(rng, "F32", width)
    layer = Linear(random_tensor(rng, "F32", 7, width))

    def body(ops, x):
        one, x = ops.columns(x, 1, 2), ops.columns(x, 3, 3 + width)
        heads = ops.multiply(ops.normalize(x, 1e-5, size), gain)
        whole = ops.add(ops.normalize(x, 1e-5, centered=True), bias)
        mixed = ops.add(ops.multiply(ops.clamp(heads, -1, 0.5), one), ops.multiply(whole, 3))
        mixed = ops.multiply_heads(mixed, ops.columns(x, 0, 5))
        return ops.add(ops.linear(heads, layer), ops.linear(mixed, layer))

    table = floats(rng.normal(1, 2, (9, width + 4)))
    assert_matches_reference(Network(table, body, [layer.weight]), list(range(9)))


def test_embeddings_by_position(isa, rng):
    table, positions = (random_tensor(rng, "F16", rows, 33) for rows in (5, 1024))
    network = Network(
        table, lambda ops, x: ops.add(x, ops.embed_positions(positions, x)), [positions]
    )
    assert_matches_reference(network, rng.integers(5, size=70).tolist())


@pytest.mark.parametrize(
    ("format", "count", "top_k", "among_chosen"), [("F16", 3, 2, True), ("MXFP4", 37, 5, False)]
)
def test_experts(isa, rng, format, count, top_k, among_chosen):
    up, down = (
        Linear(
            random_tensor(rng, format, count, *shape), random_tensor(rng, "F32", count, shape[0])
        )
        for shape in [(41, 64), (7, 64)]
    )
    routing = Routing(top_k, among_chosen, random_tensor(rng, "F32", count))

    def body(ops, x):
        def expert(x):
            first, second = ops.linears(x, up, down)
            return ops.multiply(ops.columns(first, 34, 41), ops.activate(second, "tanh"))

        return ops.experts(x, ops.columns(x, 0, count), routing, expert)

    table = floats(np.round(rng.normal(size=(50, 64)), 1) + 1e-3)  # with ties
    network = Network(table, body, [up.weight, down.weight])
    assert_matches_reference(network, rng.integers(50, size=260).tolist())


@pytest.mark.parametrize("count", SIGMOID_ROUTINGS)
def test_sigmoid_routing(isa, rng, count):
    assert_matches_reference(showing_weights(rng, count), list(range(50)))


@pytest.mark.parametrize("format", ["IQ3_S", "NVFP4_SCALED"])
def test_experts_in_formats_whose_strips_are_not_as_stored(rng, format):
    layer = Linear(random_tensor(rng, format, 3, 50, awkward_width(format)))

    def body(ops, x):
        return ops.experts(x, ops.columns(x, 0, 3), Routing(2), lambda x: ops.linear(x, layer))

    network = Network(random_tensor(rng, "F32", 50, awkward_width(format)), body, [layer.weight])
    assert_matches_reference(network, list(range(50)))


def test_scores_of_nan_choose_valid_experts(isa, rng):
    layer = Linear(random_tensor(rng, "F32", 4, 4, 4))

    def body(ops, x):
        return ops.experts(x, x, Routing(4), lambda x: ops.linear(x, layer))

    runner = start(Network(floats([[np.nan] * 4, [1, 2, 3, 4]]), body, [layer.weight]))
    np.testing.assert_array_equal(outputs(runner, [0] * 255 + [1])[-1:], outputs(runner, [1]))


@pytest.mark.parametrize(
    "rule", [DeltaRule(0, 2, 4, 5, 7), DeltaRule(0, 2, 4, 16, 128, tiled=True)], ids=str
)
def test_recurrent_layers_and_their_saved_states(isa, rng, rule):
    keys, heads = rule.key_heads * rule.key_size, rule.value_heads
    edges = np.cumsum([0, keys, keys, heads * rule.value_size, heads, heads]).tolist()
    convolution = Convolution(0, edges[-1], 4)
    weight = random_tensor(rng, "F32", edges[-1], 4)

    def body(ops, x):
        x = ops.convolve(x, weight, convolution)
        q, k, v, *gates = (ops.columns(x, *pair) for pair in pairwise(edges))
        k = ops.multiply(ops.normalize(k, 1e-6, rule.key_size), rule.key_size**-0.5)
        decay, beta = (ops.activate(gate, "sigmoid") for gate in gates)
        return ops.delta_rule(q, k, v, decay, beta, rule)

    caches = [convolution, rule, Attention(1, 1, 1, 2, 1.0)]
    check_states(Network(floats(rng.normal(size=(20, edges[-1]))), body, caches=caches), rng)


@pytest.mark.parametrize("layer", [StateSpace(0, 6, 2, 7, 5), StateSpace(0, 2, 1, 80, 16)], ids=str)
def test_the_selective_scan_and_its_saved_states(isa, rng, layer):
    check_states(scanning(rng, layer), rng)


def check_states(network, rng):
    tokens = rng.integers(20, size=30).tolist()
    assert_matches_reference(network, tokens)

    runner = start(network)
    want = outputs(runner, tokens)
    runner.run(Batch([Entry(tokens, 0, [0], saves=[(2, 1), (17, 2)])]))
    resumed = [Entry(tokens[n:], n, [0], Want(1), state=slot) for n, slot in [(2, 1), (17, 2)]]
    for [scores] in runner.run(Batch(resumed)):
        np.testing.assert_array_equal(scores.logits(), want[-1])


@pytest.mark.parametrize("streams", [1, 4])
def test_both_ways_of_prefetching_on_any_cpu(rng, monkeypatch, streams):
    monkeypatch.setattr(choose(), "streams", streams)
    check_matmul(rng, "Q4_K")
    network, tokens = attention_network(rng, 6, 2, 20, 10), rng.integers(64, size=530).tolist()
    assert_matches_reference(network, tokens, attention_tolerance("q16"), kv_type="q16")


def attention_network(rng, heads, kv_heads, size, pairs, window=0):
    layer = Attention(0, heads, kv_heads, size, 2 * size**-0.5, window)
    rotary = Rotary((1e4 ** -(np.arange(pairs) / pairs)).astype(np.float32), 1.1) if pairs else None
    sinks = random_tensor(rng, "F32", heads) if window else None
    # Each output copies one input, so that both devices round the same keys and values.
    qkv = [
        Linear(floats(np.eye(50)[rng.integers(50, size=n * size)]))
        for n in (heads, kv_heads, kv_heads)
    ]

    def body(ops, x):
        q, k, v = ops.linears(x, *qkv)
        ops.cache(k, v, layer, rotary)
        return ops.attend(q, layer, rotary, sinks)

    return Network(floats(rng.normal(size=(64, 50))), body, [part.weight for part in qkv], [layer])


@pytest.mark.parametrize(
    ("heads", "kv_heads", "size", "pairs", "kv_type"),
    [
        (6, 2, 64, 32, "f16"),
        (6, 2, 64, 32, "q8"),
        (6, 2, 64, 32, "q16"),
        (7, 1, 21, 4, "q16"),
        (2, 2, 20, 10, "f32"),
        (7, 1, 22, 4, "f16"),
        (8, 2, 80, 40, "f32"),
        (16, 2, 6, 3, "q8"),
    ],
)
def test_attention(isa, rng, heads, kv_heads, size, pairs, kv_type):
    network = attention_network(rng, heads, kv_heads, size, pairs)
    tokens = rng.integers(64, size=530).tolist()
    assert_matches_reference(network, tokens, attention_tolerance(kv_type), kv_type=kv_type)


@pytest.mark.parametrize(
    ("window", "pairs", "kv_type"),
    [(1, 0, "f16"), (45, 10, "q8"), (301, 10, "q16"), (270, 0, "f32")],
)
def test_attention_in_a_window_and_with_sinks(isa, rng, window, pairs, kv_type):
    network = attention_network(rng, 6, 2, 20, pairs, window)
    tokens = rng.integers(64, size=560).tolist()
    assert_matches_reference(network, tokens, attention_tolerance(kv_type), kv_type=kv_type)


@pytest.mark.parametrize("seen", [1, 8, 9, 256])
def test_the_largest_sums_of_attention_do_not_overflow(isa, seen):
    """All keys equal the query, and all elements of all values are equally large."""
    layer = Attention(0, 1, 1, 256, 1.0)

    def body(ops, x):
        ops.cache(x, x, layer, None)
        return ops.attend(x, layer, None, None)

    network = Network(floats([[-3.0] * 256]), body, caches=[layer])
    np.testing.assert_allclose(outputs(start(network, kv_type="q16"), [0] * seen), -3, rtol=1e-3)


@pytest.mark.parametrize("threads", [1, 9])  # With many, each segment is a task of its own.
@pytest.mark.parametrize(("window", "kv_type"), [(0, "q16"), (0, "f16"), (700, "q16")])
def test_sequences_that_share_pages_get_the_bits_that_they_get_alone(rng, window, kv_type, threads):
    network = attention_network(rng, 6, 2, 20, 10, window)
    runner = start(network, kv_type=kv_type, threads=threads, cache_tokens=8192)
    free, entries = iter(range(runner.window_pages or runner.pages)), []
    common = [next(free) for _ in range(17)]

    def read(first, end, pages):
        for at in range(first, end, 256):
            tokens = rng.integers(64, size=min(end - at, 256)).tolist()
            runner.run(Batch([Entry(tokens, at, pages, window_pages=pages)]))

    read(0, 17 * 32, common)
    for shared, length in [(16, 512), (17, 790), (17, 544), (9, 520), (8, 300), (0, 5), (16, 515)]:
        pages = common[:shared] + [next(free) for _ in range(length // 32 + 1 - shared)]
        read(32 * shared, length, pages)
        entries.append(Entry([shared], length, pages, Want(1), pages))

    def logits(entries):
        return [scores.logits() for [scores] in runner.run(Batch(entries))]

    alone = [row for entry in entries for row in logits([entry])]
    np.testing.assert_array_equal(logits(entries), alone)
    np.testing.assert_array_equal(logits(entries[::-1]), alone[::-1])

    rows = PagedRows(StepLimits(16, 16, 1024), ALL, shares=True, cross=False, busy_blocks=1)
    rows.write(Step(entries))
    blocks = [[0, 3, 2, 4], [3, 2, 1, 3], [5, 1, 1, 1], [6, 1, 3, 3]]
    assert rows.blocks.reshape(-1, 4)[: rows.header[1]].tolist() == blocks


@pytest.mark.parametrize(
    ("window", "kv_type"), [(0, "f16"), (0, "f32"), (0, "q16"), (0, "q8"), (45, "q8")]
)
def test_what_a_page_held_before_does_not_matter(isa, rng, window, kv_type):
    runner = start(attention_network(rng, 6, 2, 20, 10, window), kv_type=kv_type)
    tokens, chunks = rng.integers(64, size=75).tolist(), [1, 7, 30, 1]
    clean = outputs(runner, tokens, chunks)
    for slots in runner.device.caches.slots.values():
        slots[:] = 0xFF  # NaN in every float type
    np.testing.assert_array_equal(outputs(runner, tokens, chunks), clean)


@pytest.mark.parametrize("vocab", [5, 333])
@pytest.mark.parametrize(("top_k", "temperature"), [(1, 0), (40, 0.7), (128, 1e-40)])
def test_best_tokens_and_mass(isa, rng, vocab, top_k, temperature):
    logits = np.round(rng.normal(-9, 3, (vocab, vocab)), 1).astype(np.float32)  # with ties
    runner = start(Network(floats(logits), lambda ops, x: x))
    want = Want(2, top_k, temperature)
    skipped, scores = runner.run(Batch([Entry([1], 0, [0]), Entry([2, 3, 4], 0, [1], want)]))
    assert skipped == []
    for got, row in zip(scores, logits[3:5], strict=True):
        assert_best_tokens(got, row, want)


def test_a_row_of_nan_still_gives_a_valid_token(isa):
    runner = start(Network(floats(np.full((5, 5), np.nan)), lambda ops, x: x))
    [[scores]] = runner.run(Batch([Entry([1], 0, [0], Want(1, 3, 1.0))]))
    assert scores.ids == [0, 1, 2]
