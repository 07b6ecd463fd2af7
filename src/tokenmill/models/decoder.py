"""The transformer that writes token by token, alone or after an encoder."""

from collections.abc import Iterator, Sequence

import numpy as np

from tokenmill.backends.ops import Attention, Cache, Linear, Ops, Rows
from tokenmill.backends.tensor import Tensor
from tokenmill.errors import ModelError
from tokenmill.models import layouts
from tokenmill.models.attention import SelfAttention, every_row
from tokenmill.models.block import Block, Mixer
from tokenmill.models.config import Config
from tokenmill.models.delta_net import DeltaNet
from tokenmill.models.family import FULL, LINEAR, SLIDING
from tokenmill.models.layer_inputs import LayerInputs
from tokenmill.models.positions import position_table, relative_bias, require_learned
from tokenmill.models.source import Source, scaled


class Decoder:
    def __init__(self, source: Source, needs_head: bool = True) -> None:
        """A model that only embeds or ranks may lack a head, and then gives no scores."""
        family, config, weights, width = source.family, source.config, source.weights, source.width
        self.vocab_size = config.size("vocab_size")
        self.trained_context = config.size("max_position_embeddings", 2048)

        self.embeddings = weights.table("model.embed_tokens", self.vocab_size, width)
        usual_gain = width**0.5 if family.scaled_embeddings else 1
        self.embedding_gain = config.number("embedding_multiplier", usual_gain)
        learned = family.learned_positions
        self.positions = position_table(source, self.trained_context) if learned else None
        self.embedding_norm = source.embedding_norm()
        size = config.size("hidden_size_per_layer_input", 0, least=0)
        self.inputs = LayerInputs(source, size, self.vocab_size) if size else None

        self.blocks = [Block(source, i, mixer, size) for i, mixer in enumerate(_mixers(source))]
        self.last_writer = [block for block in self.blocks if block.mixer.caches][-1]

        self.norm = source.final_norm()
        self.head: Linear | None = None
        # A stored head wins: a fine-tune may have trained it, and kept the config that ties it.
        if config.get("tie_word_embeddings") and "lm_head.weight" not in weights:
            self.head = Linear(self.embeddings)
        elif needs_head or "lm_head.weight" in weights:
            self.head = weights.linear("lm_head", self.vocab_size, width)
        if self.head and (bias := weights.optional("final_logits_bias", 1, self.vocab_size)):
            self.head = Linear(self.head.weight, layouts.derived(bias, np.ravel, bias.shape[1:]))
        self.logit_gain = 1 / config.number("logits_scaling", 1)
        capped = "final_logit_softcapping" in config
        self.logit_cap = config.number("final_logit_softcapping") if capped else None

        self.caches: Sequence[Cache] = [c for block in self.blocks for c in block.mixer.caches]
        self.matrices: Sequence[Tensor] = weights.matrices
        tables = [self.inputs.table] if self.inputs else []
        heads = [self.head.weight] if self.head else []
        self.vocab_matrices: Sequence[Tensor] = [self.embeddings, *heads, *tables]
        self.exact_matrices: Sequence[Tensor] = weights.exact

    def forward(self, ops: Ops[Rows]) -> Rows:
        require_learned(ops.context, self.positions)
        x = ops.substitute(scaled(ops, ops.embed(self.embeddings), self.embedding_gain))
        if self.positions:
            x = ops.add(x, ops.embed(self.positions, by_position=True))
        if self.embedding_norm:
            x = self.embedding_norm(ops, x)
        inputs = self.inputs(ops, x) if self.inputs else None

        for block in self.blocks:
            # Once they have written the last cache, the rows that want no scores are done.
            keep = ops.wanted if block is self.last_writer else every_row
            x = block.mix(ops, x, keep)
            inputs = None if inputs is None else keep(inputs)
            x = block.feed(ops, x, inputs)
        del inputs

        x = ops.hidden(self.norm(ops, x) if self.norm else x)
        if not self.head:
            return x
        x = scaled(ops, ops.linear(x, self.head), self.logit_gain)
        if cap := self.logit_cap:
            x = ops.multiply(ops.activate(ops.multiply(x, 1 / cap), "tanh"), cap)
        return x


class CrossDecoder(Decoder):
    """For a family that `crosses`. `cross_context` is the most rows that its encoder gives."""

    def __init__(self, source: Source, cross_context: int) -> None:
        super().__init__(source)
        self.cross_context, self.width = cross_context, source.width

    def project(self, ops: Ops[Rows]) -> None:
        encoded = ops.inputs(self.width)
        for block in self.blocks:
            assert block.cross
            block.cross.project(ops, encoded)


def _mixers(source: Source) -> Iterator[Mixer]:
    """A layer without a cache of its own reads that of the last layer of its type."""
    sharing = source.config.size("num_kv_shared_layers", 0, least=0, most=source.layers - 1)
    latest: dict[str, Attention] = {}
    bias = relative_bias(source, causal=True)
    for layer in range(source.layers):
        kind, shares = _layer_type(source, layer), layer >= source.layers - sharing
        if shares and kind not in latest:
            raise ModelError(f"num_kv_shared_layers leaves layer {layer} no {kind} cache to read")
        if kind == LINEAR:
            yield DeltaNet(source, layer)
        else:
            attention = SelfAttention(source, layer, kind, latest[kind] if shares else None, bias)
            latest[kind] = attention.layer
            yield attention


def _layer_type(source: Source, layer: int) -> str:
    if source.family.ends_in_full_attention and layer == source.layers - 1:
        return FULL
    if "layer_types" not in source.config:
        return source.family.layer_type(source.config, layer)
    listed = source.config.items("layer_types", source.layers)[layer]
    return Config({"layer_types": listed}).choice("layer_types", (FULL, SLIDING, LINEAR))
