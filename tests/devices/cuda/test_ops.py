"""Each kernel against the reference device, and its bits whatever the batch."""

import numpy as np
import pytest

from tests.devices import test_encoders as encoders
from tests.devices import test_entries as entries
from tests.devices import test_sparse_attention as sparse
from tests.devices.networks import (
    GROUPED_SAMPLE,
    SIGMOID_ROUTINGS,
    Network,
    assert_best_tokens,
    assert_close,
    copying,
    floats,
    out_of_order,
    outputs,
    random_tensor,
    rope,
    scanning,
    showing_weights,
    start,
)
from tests.devices.test_entries import PAGES, entry, logits
from tokenmill.graph import Attention, Bias, Linear, Routing, StateSpace, Unfolding
from tokenmill.graph.formats import GGUF_FORMATS
from tokenmill.runtime.batch import KINDS, Batch, Cross, Entry, Move, Want
from tokenmill.runtime.encoder import Input


def both(network, **options):
    return (start(network, device=device, **options) for device in ("cuda", "reference"))


def rows_of(runner, tokens, chunks=(), want=1):
    """The logits of the last `want` tokens of each chunk."""
    done, found = 0, []
    for size in chunks or [len(tokens)]:
        chunk = entry(tokens[done : done + size], done, min(want, size), saves=[(size, 0)])
        found += list(logits(runner, chunk))
        done += size
    return np.array(found)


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


def test_sparse_attention(rng):
    tokens, positions = rng.integers(64, size=41).tolist(), rng.integers(99, size=(3, 41))
    got, want = (
        sparse.rows_at(runner, tokens, positions, [34, 7], wanted=2)
        for runner in both(sparse.network(block=3, budget=4), kv_type="f32")
    )
    assert_close(got, want)


def test_outer_products_and_signed_roots(rng):
    assert_close(*(outputs(runner, [0, 1, 2]) for runner in both(sparse.streams(rng))))


@pytest.mark.parametrize("weights", ["stored", "f32"])
def test_matrices_whose_columns_are_stored_out_of_order(rng, weights):
    network, want = out_of_order(rng)
    assert_close(outputs(start(network, device="cuda", weights=weights), [0, 1, 2]), want[:3], 2e-3)


def test_element_wise_ops(rng):
    gain = floats(rng.normal(size=15))

    def body(ops, x):
        y = ops.multiply(ops.normalize(x, 1e-5, 15, centered=True), gain)
        for function in "silu", "gelu", "gelu_tanh", "relu", "relu2", "sigmoid", "tanh", "softplus":
            y = ops.add(y, ops.activate(x, function))
        y = ops.multiply(y, ops.activate(ops.clamp(ops.columns(x, 7, 8), -np.inf, 0.5), "exp"))
        y = ops.multiply_heads(y, ops.columns(x, 2, 7))
        return ops.add(ops.normalize(y, 1e-6), 1.5)

    network = Network(floats(rng.normal(size=(4, 1065)) * [[1], [3], [30], [1e-3]]), body)
    assert_close(*(outputs(runner, [0, 1, 2, 3]) for runner in both(network)))


@pytest.mark.parametrize(
    ("kv_type", "layer", "tolerance"),
    [
        ("f32", Attention(0, 2, 2, 20, 0.4), 2e-5),
        ("f16", Attention(0, 5, 1, 20, 0.4, window=70), 2e-3),
        ("q8", Attention(0, 2, 1, 20, 0.4), 3e-3),
    ],
    ids=["f32", "f16", "q8"],
)
def test_attention_over_stale_pages_and_across_lanes(rng, kv_type, layer, tolerance):
    qkv = copying(rng, 50, layer.heads * 20, *[layer.kv_heads * 20] * 2)
    rotary, sinks = rope(8), floats(rng.normal(size=layer.heads))
    bias = Bias(rng.normal(size=(layer.heads, 21)).astype(np.float32))

    def body(ops, x):
        q, k, v = (ops.columns(x, at, at + part.weight.shape[0]) for at, part in enumerate(qkv))
        ops.cache(k, v, layer, rotary)
        return ops.attend(q, layer, rotary, sinks, bias)

    network = Network(floats(rng.normal(size=(64, 102))), body, caches=[layer])
    ours, reference = both(network, kv_type=kv_type)
    for slots in ours.device.caches.slots.values():
        slots[:] = 255  # NaN in every type of float
    tokens = rng.integers(64, size=266).tolist()
    got, expected = (rows_of(runner, tokens, [248, 18], 18)[18:] for runner in (ours, reference))
    assert_close(got, expected, tolerance)
    for position in 255, 265:
        alone = logits(ours, entry([tokens[position]], position))
        np.testing.assert_array_equal(alone[0], got[position - 266])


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
    assert_close(*(rows_of(r, tokens, [200] * 3) for r in both(network, kv_type="f32")))


@pytest.mark.parametrize("count", SIGMOID_ROUTINGS)
def test_sigmoid_routing(rng, count):
    assert_close(*(rows_of(r, list(range(9)), want=9) for r in both(showing_weights(rng, count))))


@pytest.mark.parametrize("among_chosen", [True, False])
def test_experts(rng, among_chosen):
    layer = Linear(random_tensor(rng, "F32", 5, 9, 12), random_tensor(rng, "F32", 5, 9))
    routing = Routing(2, among_chosen, floats(rng.uniform(0.5, 2, 5)))

    def body(ops, x):
        y = ops.experts(x, ops.columns(x, 0, 5), routing, lambda x: ops.linear(x, layer))
        return y

    values = rng.normal(size=(8, 12)) + np.eye(12)[4] * 9 - np.eye(12)[0] * 9  # all, and none
    values[0, :5] = 1  # of equals, the first
    ours, reference = both(Network(floats(values), body, [layer.weight]))
    ours.graphs[0].executables["cuda"].run_empty_steps()
    tokens = [*rng.integers(1, 8, size=36).tolist(), 0, 3]
    got = rows_of(ours, tokens, want=5)
    assert_close(got, rows_of(reference, tokens, want=5))
    np.testing.assert_array_equal(rows_of(ours, tokens[-1:]), got[-1:])


def test_the_selective_scan_resumes_with_the_same_bits(rng):
    ours, reference = both(scanning(rng, StateSpace(0, 4, 2, 40, 5)))
    got = outputs(ours, [3, 1, 4, 1, 5])
    assert_close(got, outputs(reference, [3, 1, 4, 1, 5]))
    np.testing.assert_array_equal(outputs(ours, [3, 1, 4, 1, 5], [2, 3]), got)


def test_the_best_tokens_and_the_mass_are_found_on_the_device(rng):
    values = rng.normal(size=(3, 9000)).round(1) * 3  # with many equals
    values[1], values[2, 100:] = -0.0 * values[1], -np.inf
    runner = start(Network(floats(values), lambda ops, x: x), device="cuda")
    wants = [Want(1, 12, 0.7), Want(1, 3, 1e-50), Want(1, 2, 1.5), Want(1)]
    results = runner.run(Batch([Entry([i % 3], 0, [i], want) for i, want in enumerate(wants)]))
    for [got], want in zip(results, wants, strict=True):
        assert_best_tokens(got, got.logits(), want)


def test_positions_embeddings_and_hidden_states(rng):
    tokens, floats = rng.integers(64, size=9).tolist(), rng.normal(size=(3, 50)).astype(np.float32)
    batch = [
        entry(tokens, rows=2, pages=[0], positions=rng.integers(1000, size=(3, 9)).tolist()),
        Entry(tokens, 0, [1], Want(3, hidden=True), embeddings=[(2, floats)]),
        entry(tokens[:2], rows=0, pages=[2]),
        entry(tokens[:4], pages=[3], embeddings=[(0, floats[:1]), (3, floats[2:])]),
    ]
    ours, reference = both(entries.network(), kv_type="f32")
    assert_close(logits(ours, *batch), logits(reference, *batch))
    assert_close(ours.hidden(1), reference.hidden(1))


@pytest.mark.parametrize(("kv_type", "window"), [("f16", 0), ("q8", 0), ("q8", 90)])
def test_keys_are_copied_moved_and_carried_as_bytes(rng, kv_type, window):
    network, tokens = entries.network(window, recurrent=True), rng.integers(64, size=40).tolist()
    prefix = "window_" * bool(window)
    moves = [] if window else [Move(PAGES, 26, [5], 3, [0, *[-23] * 13])]
    changes = {f"{prefix}copies": [(PAGES[0], 5)], "moves": moves}
    ours, reference = both(network, kv_type=kv_type)
    got = []
    for runner in ours, reference:
        logits(runner, entry(tokens, saves=[(17, 1)]))
        got.append(logits(runner, entry([7], 17, pages=[5], state=1), **changes))
    assert_close(*got, 3e-3)

    other = start(network, kv_type=kv_type, device="cuda")
    assert other.layout == ours.layout != reference.layout
    for kind in filter(ours.slot_bytes, KINDS):
        other.write(kind, 2, ours.read(kind, 1 if kind == "state" else 5, 17).tobytes())
        with pytest.raises(ValueError, match="bytes"):
            other.write(kind, 2, b"short")
    kind = f"{prefix}page"
    assert other.read(kind, 2).tobytes() != ours.read(kind, 5).tobytes()  # no later tokens
    np.testing.assert_array_equal(logits(other, entry([7], 17, pages=[2], state=2)), got[0])


def test_attention_to_an_encoders_output(rng):
    sources = [Cross(PAGES[:17], 520), Cross([20], 1)]
    projections = [(rng.normal(size=(n, 40)).astype(np.float32), pages) for pages, n in sources]
    batch = [entry([1, 2, 3], 0, 2, [i], cross=cross) for i, cross in enumerate(sources)]
    got = [logits(r, *batch, projections=projections) for r in both(entries.Translator())]
    assert_close(*got, 2e-3)


@pytest.mark.parametrize("how", [None, Unfolding(3, 2, 1), Unfolding(4, 4)], ids=str)
def test_encoders(rng, how):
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
    ours, reference = (
        encoders.start(network, device=d, kv_type="f32") for d in ("cuda", "reference")
    )
    got = ours.run(inputs)
    for own, expected in zip(got, reference.run(inputs), strict=True):
        assert len(own) == len(expected)
        np.testing.assert_allclose(own.ravel(), expected.ravel(), atol=1e-4)
    np.testing.assert_array_equal(ours.run(inputs[2:])[0], got[2])
