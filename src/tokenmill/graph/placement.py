"""Gives each node a device, and inserts a copy wherever rows have to cross to another."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field

from tokenmill.graph import ops
from tokenmill.graph.graph import Graph, Node, Routed, Rows
from tokenmill.graph.tensor import Tensor


@dataclass(frozen=True)
class Placement:
    """Devices by name. What it does not place runs on the model's main device."""

    layers: Mapping[int, str] = field(default_factory=dict)
    """A layer's cache lives with it, and what comes before the first layer runs with that."""
    experts: str | None = None
    """For the routed experts of `expert_layers`."""
    expert_layers: Collection[int | None] | None = None
    """By default all. A draft head's experts belong to the layer None."""
    tables: Mapping[Tensor, str] = field(default_factory=dict)
    """For the lookups in each table."""
    ngrams: str = "reference"
    """For n-gram tables, which stay in their files: the host hashes the tokens and reads rows."""

    def of_cache(self, cache: ops.Cache, main: str) -> str:
        return self.ngrams if isinstance(cache, ops.Ngrams) else self.layers.get(cache.layer, main)


def place(graph: Graph, placement: Placement, main: str) -> Graph:
    nodes: list[Node] = []
    home: dict[Rows, str] = {}
    copies: dict[tuple[Rows, str], Rows] = {}

    def on(device: str, x: Rows) -> Rows:
        if home[x] == device:
            return x
        if (x, device) not in copies:
            copies[x, device] = Rows(x.rows, x.width)
            nodes.append(Node(ops.DeviceCopy(), (x,), (copies[x, device],), device=device))
        return copies[x, device]

    for node, layer in zip(graph.nodes, layers_of(graph), strict=True):
        device = _device_of(node, layer, placement, main)
        inputs = tuple(on(device, x) for x in node.inputs)
        nodes.append(Node(node.op, inputs, node.outputs, node.layer, device))
        home |= dict.fromkeys(node.outputs, device)
    return graph._replace(nodes=nodes)


def layers_of(graph: Graph) -> Iterator[int | None]:
    """The layer with which each node is placed: its own, or the first for a node before that."""
    layer = next((node.layer for node in graph.nodes if node.layer is not None), None)
    started = False
    for node in graph.nodes:
        started = started or node.layer is not None
        yield node.layer if started else layer


def _device_of(node: Node, layer: int | None, placement: Placement, main: str) -> str:
    if isinstance(node.op, ops.Embed):
        return placement.tables.get(node.op.table, main)
    moves = placement.expert_layers is None or layer in placement.expert_layers
    routes = isinstance(node.op, ops.ChooseExperts | ops.CombineExperts)
    routes = routes or any(type(x.rows) is Routed for x in node.outputs)
    if placement.experts and moves and routes:
        return placement.experts
    if isinstance(node.op, ops.EmbedNgrams | ops.CacheBlocks | ops.AttendSparsely):
        return placement.of_cache(node.op.layer, main)
    if isinstance(
        node.op, ops.CacheKeys | ops.Attend | ops.Convolve | ops.ApplyDeltaRule | ops.SelectiveScan
    ):
        layer = node.op.layer.layer  # They run where their cache is, which may be another layer's.
    return main if layer is None else placement.layers.get(layer, main)
