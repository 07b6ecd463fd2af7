"""The graph: nodes in the order that they run, and the rows of floats that flow between them."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from tokenmill.graph.ops import Embed, MatMul, Op, Unfolding
from tokenmill.graph.tensor import Tensor


@dataclass(frozen=True, eq=False)
class Tokens:
    """A row for each token of a step, or for some of those in `parent`."""

    name: str
    parent: "Tokens | None" = None


ALL = Tokens("all")
WANTED = Tokens("wanted", ALL)
"""The tokens for which the batch wants anything back, such as the last one of a prompt."""
SCORED = Tokens("scored", WANTED)
"""Those of them that want logits, and not hidden states."""
FIRST = Tokens("first", ALL)
"""The first token of each of an encoder's inputs."""


@dataclass(frozen=True)
class Routed:
    """A row for each pair of a token and one of its experts, sorted by expert."""

    parent: "RowSet"
    experts: int
    top_k: int


@dataclass(frozen=True)
class PerHead(Routed):
    """A row for each pair of a token and a head, sorted by head. To a matmul, heads are experts
    that every token chooses."""


@dataclass(frozen=True)
class Unfolded:
    """A row for each window that slides over an encoder's input."""

    parent: "RowSet"
    how: Unfolding


RowSet = Tokens | Routed | Unfolded
"""What the rows of a value stand for. How many there are changes from step to step."""


@dataclass(frozen=True, eq=False)
class Rows:
    """A value in the graph: `width` floats for each row of a row set."""

    rows: RowSet
    width: int


class Node(NamedTuple):
    op: Op
    inputs: tuple[Rows, ...]
    outputs: tuple[Rows, ...]
    layer: int | None = None
    """The block of the model that it belongs to. The embeddings and the head have none."""
    device: str = ""

    @property
    def matrices(self) -> tuple[Tensor, ...]:
        if isinstance(self.op, MatMul):
            return tuple(layer.weight for layer in self.op.layers)
        return (self.op.table,) if isinstance(self.op, Embed) else ()

    @property
    def is_expert_matmul(self) -> bool:
        """Whether a router chooses which of its weights are read."""
        return isinstance(self.op, MatMul) and type(self.inputs[0].rows) is Routed


class Graph(NamedTuple):
    nodes: list[Node]
    inputs: dict[str, Rows]
    outputs: dict[str, Rows]

    @property
    def ops(self) -> Iterator[Op]:
        return (node.op for node in self.nodes)
