"""Computes only the rows that an output needs, and drops the nodes that none needs.

A prompt needs logits for its last token alone. Every token must still reach the caches, so the
last layer computes keys and values for all rows, but its attention, its MLP and the head run on
one. This pass finds that out, by moving each pick of rows as far up the graph as it can go.
"""

from dataclasses import replace

from tokenmill.graph import ops
from tokenmill.graph.graph import Graph, Node, Routed, Rows, RowSet, Tokens


def prune(graph: Graph) -> Graph:
    needed = _needed_rows(graph)
    nodes: list[Node] = []
    # What takes the place of each old value, on the rows that it is computed for or on fewer.
    new: dict[tuple[Rows, RowSet], Rows] = {}

    def on(x: Rows, tokens: RowSet, user: Node) -> Rows:
        if (x, tokens) not in new and tokens.parent:
            wider = on(x, tokens.parent, user)
            new[x, tokens] = Rows(tokens, x.width)
            nodes.append(Node(ops.PICK, (wider,), (new[x, tokens],), user.layer))
        return new[x, tokens]

    for node in graph.nodes:
        if not _is_needed(node, needed):
            continue
        inputs = tuple(on(x, tokens, node) for x, tokens in _reads(node, needed))
        if _picks_tokens(node):  # Its input comes picked already.
            new[node.outputs[0], needed[node.outputs[0]]] = inputs[0]
            continue
        outputs = []
        for x in node.outputs:
            tokens = needed[x] if _is_row_wise(node) else _tokens(x)
            rows = replace(x.rows, parent=tokens) if isinstance(x.rows, Routed) else tokens
            new[x, tokens] = x if rows == x.rows else Rows(rows, x.width)
            outputs.append(new[x, tokens])
        nodes.append(node._replace(inputs=inputs, outputs=tuple(outputs)))
    results = {name: new[x, _tokens(x)] for name, x in graph.outputs.items()}
    return Graph(nodes, graph.inputs, results)


def _needed_rows(graph: Graph) -> dict[Rows, RowSet]:
    """For each value that is used, the fewest tokens that serve all its users."""
    needed = {x: _tokens(x) for x in (*graph.inputs.values(), *graph.outputs.values())}
    for node in reversed(graph.nodes):
        if _is_needed(node, needed):
            for x, tokens in _reads(node, needed):
                needed[x] = _union(tokens, needed.get(x, tokens))
    return needed


def _reads(node: Node, needed: dict[Rows, RowSet]) -> list[tuple[Rows, RowSet]]:
    """Each input, with the tokens for which the node reads it."""
    reads = [(x, _tokens(x)) for x in node.inputs]
    if _is_row_wise(node):
        # Attention over a whole input needs every key and value, whichever queries remain.
        count = 1 if isinstance(node.op, ops.AttendAll) else len(reads)
        reads[:count] = [(x, needed[node.outputs[0]]) for x in node.inputs[:count]]
    return reads


def _is_row_wise(node: Node) -> bool:
    """Whether some rows of its output can be computed without the others."""
    if isinstance(node.op, ops.Formula):
        return node.op.term.operation != "substitute"
    return isinstance(
        node.op,
        ops.Columns
        | ops.MatMul
        | ops.ChooseExperts
        | ops.CombineExperts
        | ops.SplitHeads
        | ops.JoinHeads
        | ops.Attend
        | ops.AttendSparsely
        | ops.AttendAll,
    )


def _is_needed(node: Node, needed: dict[Rows, RowSet]) -> bool:
    writes_cache = isinstance(node.op, ops.CacheKeys | ops.CacheBlocks)
    return writes_cache or any(x in needed for x in node.outputs)


def _picks_tokens(node: Node) -> bool:
    return node.op is ops.PICK and isinstance(node.outputs[0].rows, Tokens)


def _tokens(x: Rows) -> RowSet:
    return x.rows.parent if isinstance(x.rows, Routed) else x.rows


def _union(one: RowSet, other: RowSet) -> RowSet:
    """The smallest row set that holds both."""
    holding_one = [one]
    while parent := holding_one[-1].parent:
        holding_one.append(parent)
    while other not in holding_one and other.parent:
        other = other.parent
    return other
