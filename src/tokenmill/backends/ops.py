"""The ops that a model is written against. A back end may run them at once or record them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple, Protocol, TypeVar

import numpy as np

from tokenmill.backends.tensor import Floats, Tensor

Rows = TypeVar("Rows")
"""A back end's handle on activations: one row of floats for each token of the batch."""

Activation = Literal["silu", "gelu", "gelu_tanh", "sigmoid", "tanh", "softplus", "exp"]


class Linear(NamedTuple):
    weight: Tensor
    bias: Tensor | None = None


@dataclass(frozen=True, eq=False)
class Rotary:
    """RoPE. It turns elements i and i + len(frequencies) of each head as one pair."""

    frequencies: Floats
    gain: float = 1.0

    def table(self, positions: Sequence[int]) -> Floats:
        """For each position, the cosines and then the sines."""
        # Models are trained on angles that were rounded to float32.
        angles = np.outer(np.array(positions, np.float32), self.frequencies).astype(np.float64)
        return np.asarray(np.hstack([np.cos(angles), np.sin(angles)]) * self.gain, np.float32)


class Attention(NamedTuple):
    """A layer's cache of keys and values, and how queries read it."""

    layer: int
    heads: int
    kv_heads: int
    head_size: int
    scale: float
    window: int = 0
    """A query sees this many positions, its own included; 0 for all that came before."""


class Convolution(NamedTuple):
    """A layer's recurrent state: the last `taps - 1` inputs of each channel."""

    layer: int
    channels: int
    taps: int


class DeltaRule(NamedTuple):
    """A layer's recurrent state: for each value head, a matrix of key_size x value_size."""

    layer: int
    key_heads: int
    value_heads: int
    key_size: int
    value_size: int
    tiled: bool = False
    """Value head h uses key head h % key_heads, and not h // (value_heads // key_heads)."""


Cache = Attention | Convolution | DeltaRule


class Routing(NamedTuple):
    """An expert's weight is the softmax of its score, times its gain."""

    top_k: int
    among_chosen: bool = True
    """The softmax is over the chosen experts, and not over all of them."""
    gains: Tensor | None = None


class Ops(Protocol[Rows]):
    context: int

    def embed(self, table: Tensor, by_position: bool = False) -> Rows:
        """The table's row for each token of the batch, or for its position."""
        ...

    def normalize(self, x: Rows, eps: float, size: int = 0, centered: bool = False) -> Rows:
        """x / sqrt(mean(x * x) + eps), over each `size` columns or else the whole row.

        If `centered`, the mean is taken off first.
        """
        ...

    def add(self, x: Rows, y: Rows | Tensor | float) -> Rows:
        """A shorter vector repeats along the row, and so do rows of one column."""
        ...

    def multiply(self, x: Rows, y: Rows | Tensor | float) -> Rows:
        """Element by element. `y` repeats as in `add`."""
        ...

    def clamp(self, x: Rows, low: float, high: float) -> Rows: ...

    def activate(self, x: Rows, function: Activation) -> Rows: ...

    def columns(self, x: Rows, start: int, stop: int) -> Rows: ...

    def linear(self, x: Rows, layer: Linear, residual: Rows | None = None) -> Rows: ...

    def linears(self, x: Rows, *layers: Linear) -> Sequence[Rows]:
        """Several layers over one input, which a back end may run as one."""
        ...

    def experts(
        self, x: Rows, scores: Rows, routing: Routing, expert: Callable[[Rows], Rows]
    ) -> Rows:
        """The weighted sum of `expert(x)` over each row's best experts; of equals, the first.

        Within `expert`, the weight and the bias of a linear layer have a leading axis of experts.
        """
        ...

    def cache(self, k: Rows, v: Rows, layer: Attention, rotary: Rotary | None) -> None:
        """Rotate the keys, and keep them with the values. Takes all rows."""
        ...

    def attend(
        self, q: Rows, layer: Attention, rotary: Rotary | None, sinks: Tensor | None = None
    ) -> Rows:
        """Rotate the queries, and attend causally to a cache, which several layers may read.

        A sink is one more logit in its head's softmax, with a value of zero.
        """
        ...

    def convolve(self, x: Rows, weight: Tensor, layer: Convolution) -> Rows:
        """Each channel over time. `weight` is (channels, taps), oldest first. Takes all rows."""
        ...

    def delta_rule(
        self, q: Rows, k: Rows, v: Rows, decay: Rows, beta: Rows, layer: DeltaRule
    ) -> Rows:
        """Token by token, with one `decay` and `beta` for each value head. Takes all rows.

        S *= decay;  S += outer(k, beta * (v - k @ S));  the output is q @ S.
        """
        ...

    def wanted(self, x: Rows) -> Rows:
        """Only the rows for which the batch wants scores. Takes all rows."""
        ...


class Network(Protocol):
    """A model, as a back end sees it."""

    vocab_size: int
    trained_context: int
    caches: Sequence[Cache]
    matrices: Sequence[Tensor]
    """Every table, and the weight of every linear layer."""
    vocab_matrices: Sequence[Tensor]
    """The embeddings and the head, which suffer most from few bits."""
    exact_matrices: Sequence[Tensor]
    """Small ones that are never quantized on loading: routers, gates and position tables."""

    def forward(self, ops: Ops[Rows]) -> Rows:
        """The logits of the wanted rows."""
        ...
