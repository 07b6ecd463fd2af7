"""Makes a decoder's graph into one for a picture whose tokens attend to each other, as in Gemma.

Text stays causal, so a picture's keys and values depend on the picture and on what precedes it.
"""

from dataclasses import replace
from typing import NamedTuple

from tokenmill.graph.graph import Graph, Rows
from tokenmill.graph.ops import Attend, Kind


class Bidirectional(NamedTuple):
    """Where a decoder lets the tokens of one picture see the later ones."""

    rows: int
    """The most tokens in a picture."""
    layers: tuple[Kind, ...]
    """The layers that do so, by the kind of their cache. A window still hides earlier tokens."""


def bidirectional_prefill(graph: Graph, how: Bidirectional) -> Graph:
    """Only the nodes that lead to a cache. A fused graph gives one that shares its weights."""
    used: set[Rows] = set()
    nodes = []
    for node in reversed(graph.nodes):
        if used.intersection(node.outputs) or not node.outputs:
            used.update(node.inputs)
            if isinstance(node.op, Attend) and node.op.layer.kind in how.layers:
                node = node._replace(op=replace(node.op, bidirectional=True))
            nodes.append(node)
    return Graph(nodes[::-1], graph.inputs, {})
