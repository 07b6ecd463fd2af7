"""Traces a draft head: a small network that guesses further tokens from a decoder's hidden state.

Given a token and the hidden state of the row before it, a head gives logits for the next token, and
a hidden state of its own from which it can go on.
"""

from collections.abc import Sequence
from typing import Protocol

from tokenmill.errors import ModelError
from tokenmill.graph.graph import Graph, Rows
from tokenmill.graph.trace import Network, Ops

HEAD_INPUT = "head_input"
"""The output, of a decoder's graph and of a head's, that the head takes as its input."""


class DraftHead(Protocol):
    """Its matrices and caches are listed among the decoder's."""

    has_cache: bool
    """Whether it keeps keys and values for every token. If not, it attends to the decoder's."""
    has_state: bool
    """Whether it also has a part in each sequence's recurrent state."""
    common_tokens: Sequence[int]
    """The reduced vocabulary, in rising order. Empty if the whole one is small enough."""

    def forward(self, ops: Ops) -> tuple[Rows, Rows]:
        """From `ops.inputs`: its next input, and the rows that `logits` takes."""

    def logits(self, ops: Ops, x: Rows, *, reduced: bool) -> Rows: ...


def draft_head_of(network: Network | None) -> DraftHead | None:
    return getattr(network, "draft_head", None)


def trace_with_head(network: Network, head: DraftHead) -> dict[str, Graph]:
    """The graph of the "decoder", and those of the head that it needs:

    - "keys" only writes the head's cache, for all rows of the decoder's step.
    - "full" drafts a token from the whole vocabulary, and "reduced" from the common tokens.
    """
    ops = Ops(network.vocab_size, caches=network.caches)
    ops.logits(network.forward(ops))
    assert ops.head_input
    # A head with no cache needs only the rows that it drafts from, so prompts stay pruned.
    hidden = ops.head_input if head.has_cache else ops.graph.outputs["hidden"]
    ops.graph.outputs[HEAD_INPUT] = hidden
    graphs = {"decoder": ops.graph}

    for name in ["keys"] * head.has_cache + ["reduced"] * bool(head.common_tokens) + ["full"]:
        ops = Ops(network.vocab_size, caches=network.caches)
        next_hidden, x = head.forward(ops)
        if not hidden.width == next_hidden.width == ops.graph.inputs["floats"].width:
            raise ModelError("the draft head does not take the model's hidden states")
        if name != "keys":
            ops.logits(head.logits(ops, x, reduced=name == "reduced"))
            ops.graph.outputs[HEAD_INPUT] = next_hidden
        graphs[name] = ops.graph
    return graphs
