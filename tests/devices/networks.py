"""Small networks over random tensors, each of which isolates a few ops."""

from dataclasses import replace

import gguf
import numpy as np
import pytest

from tokenmill import devices
from tokenmill.devices.reference.arithmetic import top_k
from tokenmill.graph import Attention, Linear, Rotary, Routing
from tokenmill.graph.formats import FORMATS
from tokenmill.graph.grouped import GROUPED
from tokenmill.graph.ops import MAX_TOP_K
from tokenmill.graph.tensor import Tensor
from tokenmill.runtime.batch import PAGE_TOKENS, Batch, Entry, Want

# The formats of quantized safetensors are every combination of these ones' traits.
GROUPED_SAMPLE = ["F8_G128_F32", "U4_ZERO_G128_F16", "U8_BIAS_G64_BF16"] + [
    pytest.param(name, marks=pytest.mark.large)
    for name in ("F8_G32_F32", "U2_ZERO_G64_F32", "U3_BIAS_G32_F32", "U6_BIAS_G128_F16")
]
# Where a block has its half-precision scales: random bytes there could be NaN.
HALVES = {
    "Q2_K": (80, 82), "Q3_K": (108,), "Q6_K": (208,), "TQ1_0": (52,), "TQ2_0": (64,),
    **dict.fromkeys(("MXFP4", "NVFP4", "IQ1_M"), ()),
    **dict.fromkeys(("Q4_1", "Q5_1", "Q4_K", "Q5_K"), (0, 2)),
}  # fmt: skip


def stored(format, shape, data):
    rows = np.ascontiguousarray(data).view(np.uint8).reshape(int(np.prod(shape[:-1])), -1)
    return Tensor(f"{format}{shape}", format, shape, lambda start, stop: rows[start:stop])


def floats(values, format="F32"):
    values = np.asarray(values, np.float32)
    return stored(format, values.shape, gguf.quantize(values, gguf.GGMLQuantizationType[format]))


def random_tensor(rng, format, *shape):
    """Quantized blocks are random bytes, which reach every code that a file could hold."""
    if format in ("F32", "F16", "BF16"):
        return floats(rng.normal(size=shape) / np.sqrt(shape[-1] if shape[1:] else 1), format)
    if format == "NVFP4_SCALED":
        blocks = (plain := random_tensor(rng, "NVFP4", *shape)).read(0, plain.rows)
        scales = rng.normal(0, 1e-4, (plain.rows, 1)).astype(np.float32)
        return stored(format, shape, np.hstack([blocks, scales.view(np.uint8)]))
    block, size = FORMATS[format].block, FORMATS[format].block_bytes
    data = rng.integers(0, 256, (np.prod(shape) // block, size), np.uint8)
    if layout := GROUPED.get(format):
        count = 1 + (layout.kind == "bias")
        scales = floats(rng.normal(0, 1e-3, (len(data), count)), layout.scale_type.upper())
        data[:, : count * layout.field_bytes[0]] = scales.read(0, len(data))
    for at in HALVES.get(format, () if layout else (0,)):
        data[:, at : at + 2] = rng.normal(0, 1e-3, (len(data), 1)).astype(np.float16).view(np.uint8)
    if format == "MXFP4":
        data[:, 0] = rng.integers(118, 124, len(data))
    if format == "IQ1_M":  # the top of its scale: the sign stays random, and the exponent is small
        data[:, 55] = data[:, 55] & 0x8F | 0x10
    return stored(format, shape, data)


class Network:
    """Embeds the tokens, and takes what `body` makes of them as the logits."""

    trained_context = 1024

    def __init__(self, table, body, matrices=(), caches=()):
        self.table, self.body = table, body
        self.caches = caches or [Attention(0, 1, 1, 2, 1.0)]
        self.vocab_size = table.rows
        self.matrices, self.vocab_matrices = [table, *matrices], [table]
        self.exact_matrices = []

    def forward(self, ops):
        return self.body(ops, ops.embed(self.table))


def start(network, placement=None, **options):
    return devices.start(
        network, devices.RunnerOptions(**{"cache_tokens": 2048} | options), placement
    )


def assert_best_tokens(scores, logits, want):
    count = min(want.top_k, len(logits))
    row = top_k(logits, count, want.temperature)
    assert scores.ids == row.view(np.int32)[:count].tolist()
    assert scores.top == row[MAX_TOP_K:][:count].tolist()
    np.testing.assert_allclose(scores.mass, row[-1], rtol=1e-5)


def outputs(runner, tokens, chunks=None, first_page=0):
    """Every token's logits, from one sequence that is fed in chunks of the given sizes."""
    pages = list(range(first_page, first_page + len(tokens) // PAGE_TOKENS + 1))[::-1]
    sizes, rows = iter(chunks or ()), []
    while (done := len(rows)) < len(tokens):
        chunk = tokens[done : done + next(sizes, runner.max_rows)]
        entry = Entry(chunk, done, pages, Want(len(chunk)), pages, 0, [(len(chunk), 0)])
        [scores] = runner.run(Batch([entry]))
        rows += [row.logits() for row in scores]
    return np.stack(rows)


def copying(rng, width, *outputs):
    """Layers whose outputs each copy one input, so that every device rounds the same numbers."""
    return [Linear(floats(np.eye(width)[rng.integers(width, size=n)])) for n in outputs]


SIGMOID_ROUTINGS = {
    6: Routing(3, among_chosen=False, sigmoid=True),
    7: Routing(2, scale=1.8, sigmoid=True, eps=0.25),
    45: Routing(4, scale=2.5, sigmoid=True, groups=5, top_groups=2),
}
"""By the number of experts."""


def showing_weights(rng, count):
    """A network whose outputs are each expert's weight, under one of `SIGMOID_ROUTINGS`."""
    routing = SIGMOID_ROUTINGS[count]
    if routing.among_chosen:
        routing = routing._replace(bias=floats(rng.normal(-0.5, 0.3, count)))
    layer = Linear(floats(np.zeros((count, count, count))), floats(np.eye(count)))

    def body(ops, x):
        return ops.experts(x, x, routing, lambda x: ops.linear(x, layer))

    return Network(floats(rng.normal(size=(50, count))), body, [layer.weight])


def out_of_order(rng, width=288):
    """Three layers over one input, of which two share an order; and each token's outputs."""
    table = floats(rng.normal(size=(9, width + 3)), "F16")
    orders = [rng.permutation(width)] * 2 + [rng.permutation(width)]
    plain = [random_tensor(rng, "U4_ZERO_G32_F16", 20, width) for _ in orders]
    weights = [replace(w, order=order.copy()) for w, order in zip(plain, orders, strict=True)]

    def body(ops, x):
        x = ops.multiply(ops.columns(x, 3, width + 3), 0.5)
        q, k, v = ops.linears(x, *map(Linear, weights))
        return ops.add(ops.add(q, k), v)

    x = table.floats()[:, 3:] * 0.5
    want = sum(x[:, order] @ w.floats().T for w, order in zip(plain, orders, strict=True))
    return Network(table, body, weights), want


def scanning(rng, layer):
    """Mamba-2's recurrence over the columns of the embeddings."""
    shared = layer.groups * layer.state_size
    widths = layer.heads * layer.head_size, shared, shared, layer.heads, layer.heads

    def body(ops, x):
        x, b, c, step, decay = ops.split(x, *widths)
        return ops.selective_scan(x, b, c, step, ops.activate(decay, "sigmoid"), layer)

    table = floats(rng.normal(size=(20, sum(widths))))
    return Network(table, body, caches=[layer, Attention(1, 1, 1, 2, 1.0)])


def rope(pairs, axes=()):
    return Rotary((1e4 ** -(np.arange(pairs) / pairs)).astype(np.float32), 1.1, axes)


def assert_close(got, want, tolerance=2e-5):
    np.testing.assert_allclose(got, want, rtol=0, atol=tolerance * np.abs(want).max())


def attention_tolerance(kv_type):
    """With a cache of integers, the kernel also rounds the queries and the softmax's weights."""
    return 5e-4 if kv_type.startswith("q") else 2e-5
