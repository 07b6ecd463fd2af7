"""What encoders share: the embeddings of those for text, and the blocks of those for media."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

from tokenmill.errors import ModelError
from tokenmill.graph import Ops, Rotary, Rows
from tokenmill.graph.tensor import Tensor
from tokenmill.models.layers.attention import EncoderAttention
from tokenmill.models.layers.block import Block
from tokenmill.models.layers.loader import Loader
from tokenmill.models.layers.mlp import plain_mlp
from tokenmill.models.layers.norms import layer_norm

MAX_CONTEXT = 1 << 16
"""A device allocates buffers for the whole context, which no tensor's shape may bound."""


class TextEncoder(ABC):
    input_width, type_count = 0, 1
    first_row_only = False
    """Set for a classifier, which reads no other."""

    def __init__(self, loader: Loader, context: int | None) -> None:
        config, weights = loader.config, loader.weights
        trained = config.size("max_position_embeddings")
        self.vocab_size, self.context = config.size("vocab_size"), context or trained
        if self.context > MAX_CONTEXT:
            raise ModelError(
                f"an encoder takes at most {MAX_CONTEXT} tokens, not {self.context}: "
                "choose a smaller context"
            )
        self.embeddings = weights.vocab_table("model.embed_tokens", self.vocab_size, loader.width)
        # These lists grow as the subclass builds its layers.
        self.matrices: Sequence[Tensor] = weights.matrices
        self.vocab_matrices: Sequence[Tensor] = weights.vocab
        self.exact_matrices: Sequence[Tensor] = weights.exact

    def forward(self, ops: Ops) -> Rows:
        x = self.encode(ops)
        return ops.first_rows(x) if self.first_row_only else x

    @abstractmethod
    def encode(self, ops: Ops) -> Rows: ...


class PreNormEncoder:
    """The blocks of a vision transformer or of Whisper's encoder, without the final norm."""

    def __init__(self, loader: Loader, rotary: Rotary | None = None) -> None:
        self.blocks = [
            Block(loader, i, layer_norm, EncoderAttention(loader, i, rotary), plain_mlp)
            for i in range(loader.layers)
        ]

    def __call__(self, ops: Ops, x: Rows) -> Rows:
        for block in ops.layers(self.blocks):
            x = self.apply(ops, block, x)
        return x

    def apply(self, ops: Ops, block: Block, x: Rows) -> Rows:
        x = ops.add(x, block.attention(ops, block.attention_norm(ops, x)))
        return ops.add(x, block.mlp(ops, block.mlp_norm(ops, x)))
