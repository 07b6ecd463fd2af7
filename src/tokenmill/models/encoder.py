"""The transformer that reads each input whole: BERT, the first half of T5, and media towers."""

from collections.abc import Sequence

from tokenmill.backends.ops import FIRST_ROW, Ops, Rotary, Rows
from tokenmill.backends.tensor import Tensor
from tokenmill.errors import ModelError
from tokenmill.models.attention import WholeAttention, every_row
from tokenmill.models.block import Block
from tokenmill.models.family import FULL
from tokenmill.models.positions import position_table, relative_bias, require_learned
from tokenmill.models.source import Source, scaled

MAX_CONTEXT = 1 << 16
"""A back end sets room aside for all the rows of one input, and no tensor need vouch for them."""


class Stack:
    """An encoder's layers, with `model.norm` after them if the family norms before adding."""

    def __init__(self, source: Source, rotary: Rotary | None = None) -> None:
        bias = relative_bias(source, causal=False)
        self.blocks = [
            Block(source, layer, WholeAttention(source, layer, rotary, bias))
            for layer in range(source.layers)
        ]
        self.norm = source.final_norm()

    def __call__(self, ops: Ops[Rows], x: Rows, first_only: bool = False) -> Rows:
        def first_row(x: Rows) -> Rows:
            return ops.unfold(x, FIRST_ROW)

        for block in self.blocks:
            keep = first_row if first_only and block is self.blocks[-1] else every_row
            x = block.mix(ops, x, keep)
            x = block.feed(ops, x)
        return self.norm(ops, x) if self.norm else x


class TextEncoder:
    input_width = 0

    def __init__(self, source: Source, context: int | None, first_only: bool = False) -> None:
        """With `first_only`, each input gives its first row alone, as a classifier needs."""
        family, config, weights, width = source.family, source.config, source.weights, source.width
        trained = config.size("max_position_embeddings")
        self.vocab_size, self.context = config.size("vocab_size"), context or trained
        if self.context > MAX_CONTEXT:
            raise ModelError(
                f"an encoder takes at most {MAX_CONTEXT} tokens, not {self.context}: "
                "choose a smaller context"
            )
        self.first_only = first_only

        self.embeddings = weights.table("model.embed_tokens", self.vocab_size, width)
        self.embedding_gain = config.number("embedding_multiplier", 1)
        self.positions = position_table(source, trained) if family.learned_positions else None
        require_learned(self.context, self.positions)
        types = config.size("type_vocab_size", 0, least=0)
        self.types = weights.table("model.embed_types", types, width, exact=True) if types else None
        self.type_count = max(types, 1)
        self.embedding_norm = source.embedding_norm()

        rotary = None
        if family.rotates(config, 0):
            size = config.size("head_dim", width // config.size("num_attention_heads"))
            rotary = source.rope(FULL, size).rotary(self.context)
        self.stack = Stack(source, rotary)

        self.matrices: Sequence[Tensor] = weights.matrices
        self.vocab_matrices: Sequence[Tensor] = [self.embeddings]
        self.exact_matrices: Sequence[Tensor] = weights.exact

    def forward(self, ops: Ops[Rows]) -> Rows:
        return self.stack(ops, self._embedded(ops), self.first_only)

    def _embedded(self, ops: Ops[Rows]) -> Rows:
        x = scaled(ops, ops.embed(self.embeddings), self.embedding_gain)
        if self.types:
            x = ops.add(x, ops.embed_types(self.types))
        if self.positions:
            x = ops.add(x, ops.embed_positions(self.positions, x))
        return self.embedding_norm(ops, x) if self.embedding_norm else x
