"""The ops that a model is written against. A back end may run them at once or record them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol, TypeVar

import numpy as np

from tokenmill.backends.tensor import Floats, Tensor

Rows = TypeVar("Rows")
"""A back end's handle on activations: one row of floats for each token of the batch."""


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
        return (np.hstack([np.cos(angles), np.sin(angles)]) * self.gain).astype(np.float32)


class Attention(NamedTuple):
    """A layer that attends causally to all earlier positions, and so caches them all."""

    layer: int
    heads: int
    kv_heads: int
    head_size: int
    scale: float


class Ops(Protocol[Rows]):
    context: int

    def embed(self, table: Tensor) -> Rows:
        """The table's row for each token of the batch."""
        ...

    def rms_norm(self, x: Rows, weight: Tensor, eps: float) -> Rows: ...

    def linear(self, x: Rows, layer: Linear, residual: Rows | None = None) -> Rows: ...

    def linears(self, x: Rows, *layers: Linear) -> Sequence[Rows]:
        """Several layers over one input, which a back end may run as one."""
        ...

    def swiglu(self, gate: Rows, up: Rows) -> Rows: ...

    def attention(self, q: Rows, k: Rows, v: Rows, layer: Attention, rotary: Rotary) -> Rows:
        """Rotate q and k, cache k and v, and attend. `q` may hold the wanted rows only."""
        ...

    def wanted(self, x: Rows) -> Rows:
        """Only the rows for which the batch wants scores."""
        ...


class Network(Protocol):
    """A model, as a back end sees it."""

    vocab_size: int
    trained_context: int
    caches: Sequence[Attention]
    matrices: Sequence[Tensor]
    vocab_matrices: Sequence[Tensor]
    """The embeddings and the head, which suffer most from few bits."""

    def forward(self, ops: Ops[Rows]) -> Rows:
        """The logits of the wanted rows."""
        ...
