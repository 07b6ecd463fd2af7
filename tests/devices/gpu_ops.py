"""Tests that every GPU device takes in: each kernel against the reference device, and its bits
whatever the batch. The fixture `gpu` gives the device's name."""

import numpy as np
import pytest

from tests.devices import test_encoders as encoders
from tests.devices import test_entries as entries
from tests.devices import test_sparse_attention as sparse
from tests.devices.networks import (
    SIGMOID_ROUTINGS,
    Network,
    assert_best_tokens,
    assert_close,
    copying,
    floats,
    outputs,
    random_tensor,
    rope,
    scanning,
    showing_weights,
    start,
)
from tests.devices.test_entries import PAGES, entry, logits
from tests.devices.test_latent import check_shift, latent_network, per_head_network
from tests.devices.test_relative import relative_network
from tokenmill.graph import Attention, Bias, Linear, Routing, StateSpace, Unfolding
from tokenmill.runtime.batch import KINDS, Batch, Cross, Entry, Move, Want
from tokenmill.runtime.encoder import Input


def both(gpu, network, **options):
    return (start(network, device=device, **options) for device in (gpu, "reference"))


def rows_of(runner, tokens, chunks=(), want=1):
    """The logits of the last `want` tokens of each chunk."""
    done, found = 0, []
    for size in chunks or [len(tokens)]:
        chunk = entry(tokens[done : done + size], done, min(want, size), saves=[(size, 0)])
        found += list(logits(runner, chunk))
        done += size
    return np.array(found)


def test_sparse_attention(gpu, rng):
    tokens, positions = rng.integers(64, size=41).tolist(), rng.integers(99, size=(3, 41))
    got, want = (
        sparse.rows_at(runner, tokens, positions, [34, 7], wanted=2)
        for runner in both(gpu, sparse.network(block=3, budget=4), kv_type="f32")
    )
    assert_close(got, want)


def test_outer_products_and_signed_roots(gpu, rng):
    assert_close(*(outputs(runner, [0, 1, 2]) for runner in both(gpu, sparse.streams(rng))))


def test_element_wise_ops(gpu, rng):
    gain = floats(rng.normal(size=15))

    def body(ops, x):
        y = ops.multiply(ops.normalize(x, 1e-5, 15, centered=True), gain)
        for function in "silu", "gelu", "gelu_tanh", "relu", "relu2", "sigmoid", "tanh", "softplus":
            y = ops.add(y, ops.activate(x, function))
        y = ops.multiply(y, ops.activate(ops.clamp(ops.columns(x, 7, 8), -np.inf, 0.5), "exp"))
        y = ops.multiply_heads(y, ops.columns(x, 2, 7))
        return ops.add(ops.normalize(y, 1e-6), 1.5)

    network = Network(floats(rng.normal(size=(4, 1065)) * [[1], [3], [30], [1e-3]]), body)
    assert_close(*(outputs(runner, [0, 1, 2, 3]) for runner in both(gpu, network)))


@pytest.mark.parametrize(
    ("kv_type", "layer", "tolerance"),
    [
        ("f32", Attention(0, 2, 2, 20, 0.4), 2e-5),
        ("f16", Attention(0, 5, 1, 20, 0.4, window=70), 2e-3),
        ("q8", Attention(0, 2, 1, 20, 0.4), 3e-3),
    ],
    ids=["f32", "f16", "q8"],
)
def test_attention_over_stale_pages_and_across_lanes(gpu, rng, kv_type, layer, tolerance):
    qkv = copying(rng, 50, layer.heads * 20, *[layer.kv_heads * 20] * 2)
    rotary, sinks = rope(8), floats(rng.normal(size=layer.heads))
    bias = Bias(rng.normal(size=(layer.heads, 21)).astype(np.float32))

    def body(ops, x):
        q, k, v = (ops.columns(x, at, at + part.weight.shape[0]) for at, part in enumerate(qkv))
        ops.cache(k, v, layer, rotary)
        return ops.attend(q, layer, rotary, sinks, bias)

    network = Network(floats(rng.normal(size=(64, 102))), body, caches=[layer])
    ours, reference = both(gpu, network, kv_type=kv_type)
    for page in PAGES:  # NaN in every type of float
        ours.write(layer.kind, page, b"\xff" * ours.slot_bytes(layer.kind))
    tokens = rng.integers(64, size=266).tolist()
    got, expected = (rows_of(runner, tokens, [248, 18], 18)[18:] for runner in (ours, reference))
    assert_close(got, expected, tolerance)
    for position in 255, 265:
        alone = logits(ours, entry([tokens[position]], position))
        np.testing.assert_array_equal(alone[0], got[position - 266])


@pytest.mark.parametrize("count", SIGMOID_ROUTINGS)
def test_sigmoid_routing(gpu, rng, count):
    assert_close(
        *(rows_of(r, list(range(9)), want=9) for r in both(gpu, showing_weights(rng, count)))
    )


@pytest.mark.parametrize("among_chosen", [True, False])
def test_experts(gpu, rng, among_chosen):
    layer = Linear(random_tensor(rng, "F32", 5, 9, 12), random_tensor(rng, "F32", 5, 9))
    routing = Routing(2, among_chosen, floats(rng.uniform(0.5, 2, 5)))

    def body(ops, x):
        y = ops.experts(x, ops.columns(x, 0, 5), routing, lambda x: ops.linear(x, layer))
        return y

    values = rng.normal(size=(8, 12)) + np.eye(12)[4] * 9 - np.eye(12)[0] * 9  # all, and none
    values[0, :5] = 1  # of equals, the first
    ours, reference = both(gpu, Network(floats(values), body, [layer.weight]))
    if gpu == "cuda":  # as on a card, where they compile the kernels
        ours.graphs[0].executables[gpu].run_empty_steps()
    tokens = [*rng.integers(1, 8, size=36).tolist(), 0, 3]
    got = rows_of(ours, tokens, want=5)
    assert_close(got, rows_of(reference, tokens, want=5))
    np.testing.assert_array_equal(rows_of(ours, tokens[-1:]), got[-1:])


def test_the_selective_scan_resumes_with_the_same_bits(gpu, rng):
    ours, reference = both(gpu, scanning(rng, StateSpace(0, 4, 2, 40, 5)))
    got = outputs(ours, [3, 1, 4, 1, 5])
    assert_close(got, outputs(reference, [3, 1, 4, 1, 5]))
    np.testing.assert_array_equal(outputs(ours, [3, 1, 4, 1, 5], [2, 3]), got)


def test_the_best_tokens_and_the_mass_are_found_on_the_device(gpu, rng):
    values = rng.normal(size=(3, 9000)).round(1) * 3  # with many equals
    values[1], values[2, 100:] = -0.0 * values[1], -np.inf
    runner = start(Network(floats(values), lambda ops, x: x), device=gpu)
    wants = [Want(1, 12, 0.7), Want(1, 3, 1e-50), Want(1, 2, 1.5), Want(1)]
    results = runner.run(Batch([Entry([i % 3], 0, [i], want) for i, want in enumerate(wants)]))
    for [got], want in zip(results, wants, strict=True):
        assert_best_tokens(got, got.logits(), want)


def test_positions_embeddings_and_hidden_states(gpu, rng):
    tokens, floats = rng.integers(64, size=9).tolist(), rng.normal(size=(3, 50)).astype(np.float32)
    batch = [
        entry(tokens, rows=2, pages=[0], positions=rng.integers(1000, size=(3, 9)).tolist()),
        Entry(tokens, 0, [1], Want(3, hidden=True), embeddings=[(2, floats)]),
        entry(tokens[:2], rows=0, pages=[2]),
        entry(tokens[:4], pages=[3], embeddings=[(0, floats[:1]), (3, floats[2:])]),
    ]
    ours, reference = both(gpu, entries.network(), kv_type="f32")
    assert_close(logits(ours, *batch), logits(reference, *batch))
    assert_close(ours.hidden(1), reference.hidden(1))


@pytest.mark.parametrize(("kv_type", "window"), [("f16", 0), ("q8", 0), ("q8", 90)])
def test_keys_are_copied_moved_and_carried_as_bytes(gpu, rng, kv_type, window):
    network, tokens = entries.network(window, recurrent=True), rng.integers(64, size=40).tolist()
    prefix = "window_" * bool(window)
    moves = [] if window else [Move(PAGES, 26, [5], 3, [0, *[-23] * 13])]
    changes = {f"{prefix}copies": [(PAGES[0], 5)], "moves": moves}
    ours, reference = both(gpu, network, kv_type=kv_type)
    got = []
    for runner in ours, reference:
        logits(runner, entry(tokens, saves=[(17, 1)]))
        got.append(logits(runner, entry([7], 17, pages=[5], state=1), **changes))
    assert_close(*got, 3e-3)

    other = start(network, kv_type=kv_type, device=gpu)
    assert other.layout == ours.layout != reference.layout
    for kind in filter(ours.slot_bytes, KINDS):
        other.write(kind, 2, ours.read(kind, 1 if kind == "state" else 5, 17).tobytes())
        with pytest.raises(ValueError, match="bytes"):
            other.write(kind, 2, b"short")
    kind = f"{prefix}page"
    assert other.read(kind, 2).tobytes() != ours.read(kind, 5).tobytes()  # no later tokens
    np.testing.assert_array_equal(logits(other, entry([7], 17, pages=[2], state=2)), got[0])


def test_attention_to_an_encoders_output(gpu, rng):
    sources = [Cross(PAGES[:17], 520), Cross([20], 1)]
    projections = [(rng.normal(size=(n, 40)).astype(np.float32), pages) for pages, n in sources]
    batch = [entry([1, 2, 3], 0, 2, [i], cross=cross) for i, cross in enumerate(sources)]
    got = [logits(r, *batch, projections=projections) for r in both(gpu, entries.Translator())]
    assert_close(*got, 2e-3)


@pytest.mark.parametrize("how", [None, Unfolding(3, 2, 1), Unfolding(4, 4)], ids=str)
def test_encoders(gpu, rng, how):
    layer, rotary = Attention(0, 1, 1, 20, 0.3), rope(6, (0, 1) * 3)
    words, types = (random_tensor(rng, "F32", rows, 20) for rows in (9, 2))
    places = random_tensor(rng, "F32", 600, 20 * (how.size if how else 1))

    def forward(ops):
        x = ops.add(ops.add(ops.inputs(20), ops.embed(words)), ops.embed_types(types))
        x = ops.attend_all(x, x, x, layer, rotary)
        x = ops.unfold(x, how) if how else ops.first_rows(x)
        x = ops.add(x, ops.embed_positions(places, x))
        return ops.attend_all(*[ops.columns(x, 0, 20)] * 3, layer)

    network = encoders.network(forward, words, types, places, vocab_size=9, input_width=20)
    inputs = [
        Input(rng.integers(9, size=given.rows).tolist(), given.values)
        for given in encoders.values(rng, 20, [1, 70, 5])
    ]
    inputs[2] = inputs[2]._replace(types=[0, 1, 1, 0, 1], positions=[[9] * 5, [4, 3, 2, 1, 0]])
    ours, reference = (encoders.start(network, device=d, kv_type="f32") for d in (gpu, "reference"))
    got = ours.run(inputs)
    for own, expected in zip(got, reference.run(inputs), strict=True):
        assert len(own) == len(expected)
        np.testing.assert_allclose(own.ravel(), expected.ravel(), atol=1e-4)
    np.testing.assert_array_equal(ours.run(inputs[2:])[0], got[2])


def test_each_head_has_a_matrix_of_its_own(gpu, rng):
    tokens = rng.integers(64, size=36).tolist()
    assert_close(
        *(rows_of(r, tokens, [1, 35], want=34) for r in both(gpu, per_head_network(rng)[0]))
    )


@pytest.mark.parametrize(("kv_type", "tolerance"), [("f32", 2e-5), ("q8", 3e-3)])
def test_latent_attention(gpu, rng, kv_type, tolerance):
    ours, reference = both(gpu, latent_network(rng, heads=18), kv_type=kv_type)
    tokens = rng.integers(64, size=70).tolist()
    got = rows_of(ours, tokens, want=2)
    assert_close(got, rows_of(reference, tokens, want=2), tolerance)
    np.testing.assert_array_equal(rows_of(ours, tokens, [69, 1]), got)


def test_a_shift_of_latents_equals_a_shorter_text(gpu, rng):
    check_shift(rng, 3e-2, kv_type="q8", device=gpu)


def test_relative_attention(gpu, rng):
    ours, reference = both(gpu, relative_network(rng), kv_type="f32")
    tokens = rng.integers(64, size=90).tolist()
    got = rows_of(ours, tokens, want=2)
    assert_close(got, rows_of(reference, tokens, want=2))
    np.testing.assert_array_equal(rows_of(ours, tokens, [88, 2], want=2)[-2:], got)
