"""What the ops do to a single row, and what narrow number formats leave of a float."""

import math
from collections.abc import Callable

import numpy as np

from tokenmill.graph.ops import MAX_TOP_K, TOP_K_WIDTH, Attention, Bias, Indexer, Rotary, Routing
from tokenmill.graph.tensor import Floats


def _softplus(x: Floats) -> Floats:
    return np.logaddexp(np.float32(0), x)


def _sigmoid(x: Floats) -> Floats:
    return np.exp(-_softplus(-x))


def _normalized(row: Floats, eps: float, centered: bool, floor: float, size: int) -> Floats:
    groups = row.reshape(-1, size)
    if centered:
        groups = groups - groups.mean(axis=1, keepdims=True)
    square = np.maximum(np.mean(groups * groups, axis=1, keepdims=True), floor)
    return np.ravel(groups / np.sqrt(square + eps))


FUNCTIONS: dict[str, Callable[..., Floats]] = {
    "add": lambda x, y: np.ravel(x.reshape(-1, y.size) + y),
    "multiply": lambda x, y: np.ravel(x.reshape(-1, y.size) * y),
    "clamp": np.clip,
    "normalize": _normalized,
    "silu": lambda x: x * _sigmoid(x),
    "gelu": lambda x: x * np.array([math.erfc(-v / 2**0.5) / 2 for v in x.tolist()], np.float32),
    "gelu_tanh": lambda x: x * _sigmoid((8 / math.pi) ** 0.5 * (x + 0.044715 * x * x * x)),
    "relu": lambda x: np.maximum(x, np.float32(0)),
    "relu2": lambda x: np.square(np.maximum(x, np.float32(0))),
    "sigmoid": _sigmoid,
    "tanh": np.tanh,
    "softplus": _softplus,
    "exp": np.exp,
    "signed_sqrt": lambda x: np.sign(x) * np.sqrt(np.maximum(np.abs(x), np.float32(1e-6))),
}
"""By a `Term`'s operation. Each takes its operands, and then its constants."""


def softmax(x: Floats) -> Floats:
    powers: Floats = np.exp(x - x.max(axis=-1, keepdims=True))
    powers /= powers.sum(axis=-1, keepdims=True)
    return powers


def route(scores: Floats, routing: Routing) -> tuple[list[int], Floats]:
    """A token's experts, best first, and their weights."""
    merits = scores + (routing.bias.floats()[0] if routing.bias else 0)
    groups = merits.reshape(routing.groups, -1)
    best_groups = np.argsort(-np.sort(groups)[:, -2:].sum(axis=1), kind="stable")
    groups[best_groups[routing.top_groups :]] = -np.inf
    chosen = np.argsort(-groups.ravel(), kind="stable")[: routing.top_k]
    if routing.sigmoid:
        total = scores[chosen].sum() + routing.eps if routing.among_chosen else 1
        shares = scores[chosen] / total
    else:
        shares = softmax(scores[chosen]) if routing.among_chosen else softmax(scores)[chosen]
    return chosen.tolist(), shares * routing.factors(len(scores))[chosen]


def rotated(heads: Floats, angles: Floats) -> Floats:
    """`angles` has the cosines, and then the sines."""
    cos, sin = angles.reshape(2, -1)
    a, b, rest = np.split(heads, [len(cos), 2 * len(cos)], axis=1)
    return np.hstack([a * cos - b * sin, b * cos + a * sin, rest])


def with_rope(heads: Floats, rotary: Rotary | None, position: list[int]) -> Floats:
    """`position` has a number for each axis."""
    return heads if rotary is None else rotated(heads, angles_at(rotary, position))


def angles_at(rotary: Rotary, position: list[int]) -> Floats:
    axes = (rotary.axes or (0,) * len(rotary.frequencies)) * 2
    angles: Floats = rotary.table(position)[list(axes), np.arange(len(axes))]
    return angles


def attention(
    queries: Floats,
    pairs: Floats,
    layer: Attention,
    bias: Bias | None,
    first_distance: int,
    sinks: Floats | None = None,
) -> Floats:
    """`pairs` has a key and a value for each place, from `first_distance` after the query's on."""
    keys, values = pairs[:, 0], pairs[:, -1, :, -layer.value_size :]  # A latent ends its key.
    heads = queries.reshape(layer.kv_heads, -1, keys.shape[-1])
    logits = np.einsum("hgd,phd->hgp", heads, keys) * layer.scale
    if bias:
        distances = np.arange(len(keys)) + first_distance
        columns = distances.clip(-bias.reach, bias.reach) + bias.reach
        logits += bias.values[:, columns].reshape(logits.shape)
    if sinks is not None:
        logits = np.dstack([logits, sinks.reshape(layer.kv_heads, -1)])
    weights = softmax(logits)[..., : len(keys)]
    return np.ravel(np.einsum("hgp,phd->hgd", weights, values))


def chosen_places(queries: Floats, keys: Floats, layer: Indexer, place: int) -> list[int]:
    """What a token attends to, given its indexer's queries and the keys of the whole blocks."""
    scores = np.maximum(np.einsum("hd,bd->bh", queries, keys), 0).sum(axis=1)
    best = np.sort(np.argsort(-scores, kind="stable")[: layer.budget])
    places = best[:, None] * layer.block + np.arange(layer.block)
    return [*places.ravel().tolist(), *range(len(keys) * layer.block, place + 1)]


def top_k(logits: Floats, count: int, temperature: float) -> Floats:
    """A row of the op `TopK`."""
    ids, row = np.argsort(-logits, kind="stable")[:count], np.zeros(TOP_K_WIDTH, np.float32)
    gaps = (logits - logits[ids[0]]).astype(np.float64)
    row.view(np.int32)[:count], row[MAX_TOP_K : MAX_TOP_K + count] = ids, logits[ids]
    row[-1] = np.exp(gaps / temperature).sum() if temperature > 0 else 0
    return row


def through_int8(x: Floats, group: int) -> Floats:
    """What is left of x after each group is rounded to 8 bits under one scale."""
    groups = np.pad(x.ravel(), (0, -x.size % group)).reshape(-1, group)
    peak = np.maximum(np.abs(groups).max(axis=1, keepdims=True), np.float32(1e-30))
    rounded: Floats = np.rint(groups * (127 / peak)) * (peak / 127)
    return rounded.ravel()[: x.size].reshape(x.shape)


def as_cached(heads: Floats, cache_type: str, latent: int = 0) -> Floats:
    """q16 is left exact: tests allow for its error, which is about that of f16."""
    if latent:  # It has a scale of its own.
        parts = np.split(heads, [-latent], axis=-1)
        return np.concatenate([as_cached(part, cache_type) for part in parts], axis=-1)
    if cache_type == "q8":
        return through_int8(heads, heads.shape[-1])
    if cache_type == "f16":
        return heads.clip(-65504, 65504).astype(np.float16).astype(np.float32)
    return heads
