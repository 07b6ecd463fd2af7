"""What all decoders share: the token embeddings, the LM head, and what a runner asks of them."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

import numpy as np

from tokenmill.graph import Cache, Linear, Ops, Rows
from tokenmill.graph.draft_head import DraftHead
from tokenmill.graph.tensor import Tensor
from tokenmill.models import layouts
from tokenmill.models.layers.block import CrossBlock
from tokenmill.models.layers.loader import Loader
from tokenmill.models.layers.norms import scaled, softcap


class LmHead:
    def __init__(self, loader: Loader, embeddings: Tensor) -> None:
        config, weights = loader.config, loader.weights
        self.linear: Linear | None = None
        # A stored head wins: a fine-tune may have trained it, and kept the config that ties it.
        if config.get("tie_word_embeddings") and "lm_head.weight" not in weights:
            self.linear = Linear(embeddings)
        elif loader.needs_head or "lm_head.weight" in weights:
            self.linear = weights.linear("lm_head", *embeddings.shape)
            weights.vocab.append(self.linear.weight)
        if self.linear and (bias := weights.optional("final_logits_bias", 1, embeddings.rows)):
            self.linear = self.linear._replace(bias=layouts.derived(bias, np.ravel, bias.shape[1:]))
        self.scale = 1 / config.number("logits_scaling", 1)
        capped = "final_logit_softcapping" in config
        self.softcap = config.number("final_logit_softcapping") if capped else None

    def __call__(self, ops: Ops, x: Rows) -> Rows:
        x = ops.hidden(x)  # what requests for embeddings get
        if not self.linear:
            return x
        x = scaled(ops, ops.linear(x, self.linear), self.scale)
        return softcap(ops, x, self.softcap) if self.softcap else x


class Decoder(ABC):
    head: LmHead
    draft_head: DraftHead | None = None

    def __init__(self, loader: Loader) -> None:
        config, weights = loader.config, loader.weights
        self.vocab_size = config.size("vocab_size")
        self.trained_context = config.size("max_position_embeddings", 2048)
        self.embeddings = weights.vocab_table("model.embed_tokens", self.vocab_size, loader.width)
        self.embedding_scale = config.number("embedding_multiplier", 1)
        # These lists grow as the subclass builds its layers.
        self.caches: Sequence[Cache] = loader.caches
        self.matrices: Sequence[Tensor] = weights.matrices
        self.vocab_matrices: Sequence[Tensor] = weights.vocab
        self.exact_matrices: Sequence[Tensor] = weights.exact

    @abstractmethod
    def forward(self, ops: Ops) -> Rows: ...

    def embed(self, ops: Ops) -> Rows:
        """Each token's embedding, or in its place the row that an image or a sound gives."""
        return ops.substitute(scaled(ops, ops.embed(self.embeddings), self.embedding_scale))


class CrossDecoder(Decoder):
    """A decoder that attends to an encoder's output, which has at most `cross_context` rows."""

    blocks: list[CrossBlock]

    def __init__(self, loader: Loader, cross_context: int) -> None:
        super().__init__(loader)
        self.cross_context, self.width = cross_context, loader.width

    def project(self, ops: Ops) -> None:
        encoded = ops.inputs(self.width)
        for block in ops.layers(self.blocks):
            block.cross.project(ops, encoded)
