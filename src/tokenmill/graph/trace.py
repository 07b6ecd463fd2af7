"""Traces a model: its forward pass calls `Ops`, and each call adds a node to a graph.

Generated kernels check no bounds, so every shape that reaches one is checked here.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import accumulate, pairwise
from typing import Any, Protocol, TypeVar, cast, runtime_checkable

import numpy as np

from tokenmill.errors import ModelError
from tokenmill.graph import ops as op
from tokenmill.graph.graph import (
    ALL,
    FIRST,
    SCORED,
    WANTED,
    Graph,
    Node,
    PerHead,
    Routed,
    Rows,
    RowSet,
    Unfolded,
)
from tokenmill.graph.ops import (
    AXES,
    Activation,
    Attention,
    Bias,
    Cache,
    Convolution,
    DeltaRule,
    Indexer,
    Linear,
    Ngrams,
    Rope,
    Routing,
    StateSpace,
    Term,
    Unfolding,
)
from tokenmill.graph.tensor import Floats, Integers, Tensor

Block = TypeVar("Block")
_X, _Y = Term.input(0), Term.input(1)


class Ops:
    """What a forward pass is written with. A model computes every row in every layer: `prune`
    later drops the rows that no output needs."""

    def __init__(self, vocab_size: int = 0, type_count: int = 1, caches: Iterable[Cache] = ()):
        self.graph = Graph([], {}, {})
        self._vocab_size, self._type_count = vocab_size, type_count
        self._caches = set(map(op.storage_of, caches))
        self._layer: int | None = None
        self._gathered: dict[tuple[Rows, Term], Rows] = {}
        self.head_input: Rows | None = None
        """What a draft head starts from: the hidden states, unless the forward pass sets others."""

    # For every network.

    def layers(self, blocks: Iterable[Block]) -> Iterator[Block]:
        """Loop over a model's blocks with this, so that each node knows its layer."""
        for self._layer, block in enumerate(blocks):
            yield block
        self._layer = None

    def embed(self, table: Tensor) -> Rows:
        """The table's row for each token."""
        _require(table.rows >= self._vocab_size > 0, f"{table.name} does not cover the vocabulary")
        return self._look_up(op.Embed(table, "token"), ALL)

    def embed_positions(self, table: Tensor, x: Rows) -> Rows:
        """The table's row for the position of each row of x. Unfolded rows count up from 0."""
        _require(not isinstance(x.rows, Routed), "an expert's rows have no positions")
        return self._look_up(op.Embed(table, "position"), x.rows)

    def inputs(self, width: int) -> Rows:
        """The floats that an encoder, or `project`, is given."""
        if "floats" not in self.graph.inputs:
            self.graph.inputs["floats"] = x = Rows(ALL, width)
            # They are written before the graph runs, so no earlier node may use their buffer.
            self.graph.nodes.insert(0, Node(op.Placeholder(), (), (x,)))
        _require(self.graph.inputs["floats"].width == width, "the inputs have two widths")
        return self.graph.inputs["floats"]

    def by_position(self, function: Callable[[Integers], Floats]) -> Rows:
        """One column: a function of each token's position, which the host computes in each step."""
        source = op.Placeholder(function)
        if all(node.op != source for node in self.graph.nodes):  # first, like the inputs
            self.graph.nodes.insert(0, Node(source, (), (Rows(ALL, 1),)))
        return next(node.outputs[0] for node in self.graph.nodes if node.op == source)

    def normalize(
        self, x: Rows, eps: float, size: int = 0, centered: bool = False, floor: float = 0.0
    ) -> Rows:
        """x / sqrt(max(mean(x * x), floor) + eps), over each `size` columns or the whole row.

        If `centered`, the mean is taken off first.
        """
        size = size or x.width
        _require(size > 0 and x.width % size == 0, f"norms of {size} do not fit rows of {x.width}")
        return self._formula(Term("normalize", (_X,), (eps, centered, floor, size)), x)

    def clip_norm(self, x: Rows, limit: float, size: int) -> Rows:
        """Each `size` columns, scaled down to an L2 norm of `limit` if theirs is larger."""
        floor = limit * limit / size
        return self.multiply(self.normalize(x, 0.0, size, floor=floor), floor**0.5)

    def add(self, x: Rows, y: Rows | Tensor | float) -> Rows:
        """A shorter vector repeats along the row, and so do rows of one column."""
        return self._binary("add", x, y)

    def multiply(self, x: Rows, y: Rows | Tensor | float) -> Rows:
        """Element by element. `y` repeats as in `add`."""
        return self._binary("multiply", x, y)

    def multiply_heads(self, x: Rows, factors: Rows) -> Rows:
        """`factors` has one column for each head of x."""
        size, rest = divmod(x.width, factors.width)
        _require(rest == 0, f"rows of {x.width} do not divide into {factors.width} heads")
        stretch = op.Formula(Term("stretch", (_X,), (size,)))
        return self.multiply(x, self._add(stretch, (factors,), factors.rows, x.width))

    def clamp(self, x: Rows, low: float, high: float) -> Rows:
        return self._formula(Term("clamp", (_X,), (low, high)), x)

    def activate(self, x: Rows, function: Activation) -> Rows:
        return self._formula(Term(function, (_X,)), x)

    def columns(self, x: Rows, start: int, stop: int) -> Rows:
        _require(0 <= start < stop <= x.width, f"rows of {x.width} lack columns {start} to {stop}")
        return self._add(op.Columns(start, stop), (x,), x.rows, stop - start)

    def split(self, x: Rows, *widths: int) -> list[Rows]:
        """Consecutive runs of columns."""
        return [self.columns(x, start, stop) for start, stop in pairwise([0, *accumulate(widths)])]

    def tile(self, x: Rows, times: int) -> Rows:
        """Copies of each row, side by side."""
        tiled = op.Formula(Term("tile", (_X,), (x.width,)))
        return self._add(tiled, (x,), x.rows, times * x.width)

    def outer(self, weights: Rows, x: Rows) -> Rows:
        """A copy of x for each column of `weights`, times that column."""
        return self.multiply_heads(self.tile(x, weights.width), weights)

    def linear(self, x: Rows, layer: Linear) -> Rows:
        weight, bias = layer
        stack = (x.rows.experts,) if isinstance(x.rows, Routed) else ()
        fits = weight.shape[:-2] == stack and weight.shape[len(stack) + 1 :] == (x.width,)
        _require(fits, f"{weight.name} does not take rows of {x.width}")
        _require(not bias or bias.shape == weight.shape[:-1], f"{weight.name} has a wrong bias")
        _require(not (stack and weight.updates), "experts take no adapters")
        if weight.order is not None:
            x = self._gather(x, weight.order)
        return self._add(op.MatMul((layer,)), (x,), x.rows, weight.shape[-2])

    def linears(self, x: Rows, *layers: Linear) -> list[Rows]:
        return [self.linear(x, layer) for layer in layers]

    def experts(
        self, x: Rows, scores: Rows, routing: Routing, expert: Callable[[Rows], Rows]
    ) -> Rows:
        """The weighted sum of `expert(x)` over each row's best experts; of equals, the first.

        Within `expert`, the weight and the bias of a linear layer have a leading axis of experts.
        """
        count = scores.width
        _expect(x.rows, count, scores)
        _require(not isinstance(x.rows, Routed), "experts cannot be nested")
        _check_routing(routing, count)
        if routing.sigmoid:
            scores = self.activate(scores, "sigmoid")
        routed = Routed(x.rows, count, routing.top_k)
        choices = self._add(op.ChooseExperts(routing), (scores,), x.rows, 0)
        y = expert(self._pick(x, routed))
        _expect(routed, y.width, y)
        return self._add(op.CombineExperts(), (y, choices), x.rows, y.width)

    def split_heads(self, x: Rows, heads: int) -> Rows:
        """A row for each head. A linear layer over those has a leading axis of heads."""
        _require(not isinstance(x.rows, Routed), "an expert's rows have no heads")
        _require(heads > 0 and x.width % heads == 0, f"rows of {x.width} lack {heads} heads")
        return self._add(op.SplitHeads(), (x,), PerHead(x.rows, heads, heads), x.width // heads)

    def join_heads(self, *parts: Rows) -> Rows:
        """A row for each token again, in which each head is its parts side by side."""
        rows = cast(PerHead, parts[0].rows)
        fits = isinstance(rows, PerHead) and all(x.rows == rows for x in parts)
        _require(fits, "only the rows of the same heads can be joined")
        width = rows.experts * sum(x.width for x in parts)
        return self._add(op.JoinHeads(), parts, rows.parent, width)

    # For decoders.

    def substitute(self, x: Rows, y: Rows | None = None) -> Rows:
        """x, but y for the rows whose entry brings `embeddings`. By default y is those."""
        y = y or self.inputs(x.width)
        _expect(ALL, x.width, x, y)
        return self._formula(Term("substitute", (_X, _Y)), x, y)

    def embed_ngrams(self, shards: Sequence[Tensor], layer: Ngrams) -> Rows:
        """Each head's row of a table, side by side. The table stays in its file, in shards."""
        self._expect_cache(layer)
        rows, width = sum(shard.rows for shard in shards), shards[0].shape[-1]
        _require(all(s.shape[1:] == (width,) for s in shards), "a table's shards differ in width")
        heads = zip(layer.offsets, layer.sizes, strict=True)
        inside = all(0 <= offset < offset + size <= rows for offset, size in heads)
        _require(inside, f"the n-gram heads do not lie within their table of {rows} rows")
        return self._add(op.EmbedNgrams(tuple(shards), layer), (), ALL, len(layer.sizes) * width)

    def cache(self, k: Rows, v: Rows, layer: Attention, rope: Rope | None) -> None:
        """Rotate the keys, and keep them with the values."""
        self._expect_cache(layer)
        _expect(ALL, layer.kv_heads * layer.head_size, k)
        _expect(ALL, layer.kv_heads * layer.value_size, v)
        self.graph.nodes.append(Node(op.CacheKeys(layer, rope), (k, v), (), self._layer))

    def attend(
        self,
        q: Rows,
        layer: Attention,
        rope: Rope | None,
        sinks: Tensor | None = None,
        bias: Bias | None = None,
    ) -> Rows:
        """Rotate the queries, and attend causally to a cache, which several layers may read.

        A sink is one more logit in its head's softmax, with a value of zero.
        """
        self._expect_cache(layer)
        _expect_queries(q, ALL, layer, bias)
        _require(not sinks or sinks.shape == (layer.heads,), "each head needs one sink")
        return self._add(
            op.Attend(layer, rope, sinks, bias), (q,), ALL, layer.heads * layer.value_size
        )

    def attend_relative(
        self, q: Rows, layer: Attention, profiles: Tensor, mixture: Rows, sinks: Rows
    ) -> Rows:
        """As `attend` without RoPE, but each query's head has a sink and a bias of its own.

        The bias of the key d tokens back is mixture @ profiles[:, d], and 0 beyond the profiles.
        """
        self._expect_cache(layer)
        _expect_queries(q, ALL, layer, None)
        _expect(ALL, layer.heads * profiles.rows, mixture)
        _expect(ALL, layer.heads, sinks)
        return self._add(op.Attend(layer, profiles=profiles), (q, mixture, sinks), ALL, q.width)

    def cache_blocks(self, k: Rows, layer: Indexer, rope: Rope) -> None:
        """Keep the key of each block's last token, rotated to the position of its first."""
        self._expect_cache(layer)
        _expect(ALL, layer.head_size, k)
        turned = 2 * len(rope.rotary(1).frequencies)
        _require(layer.turned == turned <= layer.head_size, "RoPE does not fit the indexer")
        self.graph.nodes.append(Node(op.CacheBlocks(layer, rope), (k,), (), self._layer))

    def attend_sparsely(
        self, q: Rows, index: Rows, layer: Attention, indexer: Indexer, rope: Rope
    ) -> Rows:
        """As `attend`, but to the best of the whole blocks so far, and the tokens after them.

        A block's score is the sum of relu(query @ key) over the rotated heads of `index`. Of equal
        blocks, the first are chosen.
        """
        self._expect_cache(layer)
        _require(op.CacheBlocks(indexer, rope) in self.graph.ops, "the indexer caches no keys")
        _expect_queries(q, ALL, layer, None)
        _expect(ALL, indexer.heads * indexer.head_size, index)
        _require(not layer.window, "sparse attention cannot have a sliding window")
        return self._add(op.AttendSparsely(layer, indexer, rope), (q, index), ALL, q.width)

    def attend_across(self, q: Rows, layer: Attention) -> Rows:
        """Attend to all that `project` has cached under `layer`, in the entry's `cross` pages."""
        self._expect_cache(layer)
        _expect_queries(q, ALL, layer, None)
        _require(not layer.window, "cross-attention cannot have a sliding window")
        _require(not layer.latent, "only causal attention can be latent")
        return self._add(op.Attend(layer, cross=True), (q,), ALL, q.width)

    def convolve(self, x: Rows, weight: Tensor, layer: Convolution) -> Rows:
        """Each channel over time. `weight` is (channels, taps), oldest first."""
        self._expect_cache(layer)
        _expect(ALL, layer.channels, x)
        _require(weight.shape == (layer.channels, layer.taps), f"{weight.name} has a wrong shape")
        return self._add(op.Convolve(layer, weight), (x,), ALL, x.width)

    def delta_rule(
        self, q: Rows, k: Rows, v: Rows, decay: Rows, beta: Rows, layer: DeltaRule
    ) -> Rows:
        """Token by token, with one `decay` and `beta` for each value head.

        S *= decay;  S += outer(k, beta * (v - k @ S));  the output is q @ S.
        """
        self._expect_cache(layer)
        _expect(ALL, layer.key_heads * layer.key_size, q, k)
        _expect(ALL, layer.value_heads * layer.value_size, v)
        _expect(ALL, layer.value_heads, decay, beta)
        _require(layer.value_heads % layer.key_heads == 0, "value heads must share key heads")
        return self._add(op.ApplyDeltaRule(layer), (q, k, v, decay, beta), ALL, v.width)

    def selective_scan(
        self, x: Rows, b: Rows, c: Rows, step: Rows, decay: Rows, layer: StateSpace
    ) -> Rows:
        """Mamba-2's recurrence, token by token, with one `step` and `decay` for each head.

        S = decay * S + outer(b, step * x);  the output is c @ S.
        """
        self._expect_cache(layer)
        _expect(ALL, layer.heads * layer.head_size, x)
        _expect(ALL, layer.groups * layer.state_size, b, c)
        _expect(ALL, layer.heads, step, decay)
        _require(layer.heads % layer.groups == 0, "Mamba's heads must form equal groups")
        return self._add(op.SelectiveScan(layer), (x, b, c, step, decay), ALL, x.width)

    def hidden(self, x: Rows) -> Rows:
        """Offer x as the hidden states. What is computed from the result is only for logits."""
        _expect(ALL, x.width, x)
        self.head_input = self.head_input or x
        self.graph.outputs["hidden"] = wanted = self._pick(x, WANTED)
        return self._pick(wanted, SCORED)

    def logits(self, x: Rows) -> None:
        """End a decoder's graph."""
        if x.rows is ALL:
            x = self._pick(self._pick(x, WANTED), SCORED)
        _expect(SCORED, x.width, x)
        self.graph.outputs["logits"] = x
        self.graph.outputs["top_k"] = self._add(op.TopK(), (x,), SCORED, op.TOP_K_WIDTH)

    # For encoders.

    def embed_types(self, table: Tensor) -> Rows:
        """The table's row for each token's type."""
        _require(table.rows >= self._type_count, f"{table.name} does not cover the token types")
        return self._look_up(op.Embed(table, "type"), ALL)

    def attend_all(
        self,
        q: Rows,
        k: Rows,
        v: Rows,
        layer: Attention,
        rope: Rope | None = None,
        bias: Bias | None = None,
    ) -> Rows:
        """Each query attends to every key of its own input."""
        _expect_queries(q, k.rows, layer, bias)
        _expect(k.rows, layer.kv_heads * layer.head_size, k, v)
        _require(not layer.window, "an encoder cannot have a sliding window")
        _require(not layer.latent, "only causal attention can be latent")
        _require(not isinstance(q.rows, Routed), "an expert cannot attend")
        return self._add(op.AttendAll(layer, rope, bias), (q, k, v), q.rows, q.width)

    def unfold(self, x: Rows, how: Unfolding) -> Rows:
        """Within each input. A convolution is a linear layer over the result."""
        _require(0 <= 2 * how.padding < how.size and how.stride > 0, f"{how} would add rows")
        _require(not isinstance(x.rows, Routed), "an expert's rows cannot be unfolded")
        return self._add(op.Unfold(how), (x,), Unfolded(x.rows, how), how.size * x.width)

    def first_rows(self, x: Rows) -> Rows:
        """Only the first row of each input, which is all that a classifier reads."""
        _expect(ALL, x.width, x)
        return self._pick(x, FIRST)

    def _add(self, kind: op.Op, inputs: tuple[Rows, ...], rows: RowSet, width: int) -> Rows:
        out = Rows(rows, width)
        self.graph.nodes.append(Node(kind, inputs, (out,), self._layer))
        return out

    def _pick(self, x: Rows, rows: RowSet) -> Rows:
        return self._add(op.PICK, (x,), rows, x.width)

    def _look_up(self, embed: op.Embed, rows: RowSet) -> Rows:
        table = embed.table
        _require(table.order is None, f"the table {table.name} cannot be in activation order")
        return self._add(embed, (), rows, table.shape[1])

    def _gather(self, x: Rows, order: Integers) -> Rows:
        """x[:, order]. Layers with equal orders share it, so that their matmuls can be merged."""
        term = Term("gather", (_X,), (order.astype(np.int32).tobytes(),))
        if (x, term) not in self._gathered:
            self._gathered[x, term] = self._formula(term, x)
        return self._gathered[x, term]

    def _formula(self, term: Term, x: Rows, *others: Rows) -> Rows:
        return self._add(op.Formula(term), (x, *others), x.rows, x.width)

    def _binary(self, operation: str, x: Rows, y: Rows | Tensor | float) -> Rows:
        if isinstance(y, Rows):
            repeats = y.width == 1 < x.width
            _expect(x.rows, 1 if repeats else x.width, y)
            other = Term("repeat", (_Y,)) if repeats else _Y
            return self._formula(Term(operation, (_X, other)), x, y)
        constant: Any = y if isinstance(y, Tensor) else float(y)
        if isinstance(y, Tensor):
            fits = y.rows == 1 and x.width % y.shape[-1] == 0
            _require(fits, f"{y.name} does not fit rows of {x.width}")
        other = Term("vector" if isinstance(y, Tensor) else "number", constants=(constant,))
        return self._formula(Term(operation, (_X, other)), x)

    def _expect_cache(self, layer: Cache) -> None:
        _require(
            op.storage_of(layer) in self._caches, f"the model does not declare the cache {layer}"
        )


class Matrices(Protocol):
    """A network's weights, as a device sees them."""

    @property
    def matrices(self) -> Sequence[Tensor]:
        """Every table, and the weight of every linear layer."""

    @property
    def vocab_matrices(self) -> Sequence[Tensor]:
        """The embeddings and the head, which suffer most from few bits."""

    @property
    def exact_matrices(self) -> Sequence[Tensor]:
        """Small ones that are never quantized on loading: routers, gates and position tables."""


class Network(Matrices, Protocol):
    """A decoder."""

    vocab_size: int
    trained_context: int
    caches: Sequence[Cache]

    def forward(self, ops: Ops) -> Rows:
        """The logits."""


@runtime_checkable
class CrossNetwork(Network, Protocol):
    """A decoder that attends to an encoder's output."""

    cross_context: int
    """The most rows that such an output has."""

    def project(self, ops: Ops) -> None:
        """Turn `ops.inputs` into each layer's keys and values, and `cache` them.

        They are kept in ordinary pages, so under the `Attention` of the layer's own keys.
        """


class EncoderNetwork(Matrices, Protocol):
    """A network that reads each input whole and keeps nothing: BERT, a tower, T5's encoder."""

    vocab_size: int
    """0 if it takes no tokens."""
    type_count: int
    """Types are below this, which is at least 1."""
    input_width: int
    """0 if it takes no floats."""
    context: int
    """The most rows in an input. Positions are below this."""

    def forward(self, ops: Ops) -> Rows | Sequence[Rows]:
        """A tower may have several outputs, whose rows go to the decoder side by side."""


def trace_decoder(network: Network) -> Graph:
    """Its outputs are "logits", "top_k" and, if the model offers them, "hidden"."""
    ops = Ops(network.vocab_size, caches=network.caches)
    ops.logits(network.forward(ops))
    crosses = any(isinstance(each, op.Attend) and each.cross for each in ops.graph.ops)
    _require(not crosses or isinstance(network, CrossNetwork), "there is no encoder to attend to")
    return ops.graph


def trace_projection(network: CrossNetwork) -> Graph:
    """It has no outputs, and only writes to the cache."""
    ops = Ops(caches=network.caches)
    network.project(ops)
    return ops.graph


def trace_encoder(network: EncoderNetwork) -> Graph:
    """Its outputs are "rows", and any others that a tower has."""
    ops = Ops(network.vocab_size, network.type_count)
    result = network.forward(ops)
    first, *others = [result] if isinstance(result, Rows) else result
    _require(all(x.rows == first.rows for x in others), "its outputs are of different rows")
    ops.graph.outputs.update({"rows": first} | {f"rows {i}": x for i, x in enumerate(others, 1)})
    widths = [x.width for x in ops.graph.inputs.values()] or [0]
    _require(widths == [network.input_width], f"its inputs are not {network.input_width} wide")
    return ops.graph


def check_context(graph: Graph, context: int) -> None:
    """The checks that have to wait until the context is chosen."""
    for node in graph.nodes:
        match node.op:
            case op.Embed(table, "position") if table.rows < _longest(
                node.outputs[0].rows, context
            ):
                raise ModelError(
                    f"a context of {context} tokens is too long: "
                    f"this model has learned only {table.rows} positions"
                )
            case op.CacheKeys(layer, rope) | op.Attend(layer, rope) | op.AttendAll(layer, rope):
                if rope:
                    rotary, size = rope.rotary(context), layer.head_size
                    pairs, axes = len(rotary.frequencies), rotary.axes
                    _require(2 * pairs <= size, f"RoPE turns {2 * pairs} of {size} elements")
                    valid = len(axes) in (0, pairs) and set(axes) <= set(range(AXES))
                    _require(valid, "RoPE follows an axis that positions do not have")


def _longest(rows: RowSet, context: int) -> int:
    """Positions in these rows are below this."""
    return rows.how.count(_longest(rows.parent, context)) if isinstance(rows, Unfolded) else context


def _require(condition: bool, problem: str) -> None:
    if not condition:
        raise ModelError(f"the model's layers do not fit together: {problem}")


def _expect(rows: RowSet, width: int, *values: Rows) -> None:
    for x in values:
        _require(x.width == width, f"an op takes rows of {width}, and not of {x.width}")
        _require(x.rows == rows, "an op is given the rows of other tokens")


def _check_routing(routing: Routing, count: int) -> None:
    groups, kept = routing.groups, routing.top_groups
    _require(routing.sigmoid or not (routing.bias or groups > 1), "these experts need sigmoids")
    _require(0 < kept <= groups, f"cannot choose {kept} of {groups} groups of experts")
    even = groups == 1 or (count % groups == 0 and count >= 2 * groups)
    _require(even, f"{count} experts do not form {groups} equal groups of two or more")
    eligible = count // groups * kept
    _require(0 < routing.top_k <= eligible, f"cannot choose {routing.top_k} of {eligible} experts")
    for vector in routing.gains, routing.bias:
        _require(not vector or vector.shape == (count,), "each expert needs one gain and one bias")


def _expect_queries(q: Rows, rows: RowSet, layer: Attention, bias: Bias | None) -> None:
    _expect(rows, layer.heads * (layer.head_size + layer.latent), q)
    _require(not layer.latent or layer.kv_heads == 1, "all heads must share one latent")
    _require(layer.heads % layer.kv_heads == 0, "query heads must share key-value heads evenly")
    if bias:
        fits = bias.values.shape == (layer.heads, 2 * bias.reach + 1)
        _require(fits and bias.values.dtype == np.float32, "the position bias has a wrong shape")
