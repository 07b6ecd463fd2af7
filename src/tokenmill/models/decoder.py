"""The decoder-only transformer that every family is."""

from collections.abc import Iterator, Sequence

from tokenmill.backends.ops import Attention, Cache, Linear, Ops, Rows
from tokenmill.backends.tensor import Tensor
from tokenmill.errors import ModelError
from tokenmill.models.attention import SelfAttention
from tokenmill.models.block import Block, Mixer
from tokenmill.models.config import Config
from tokenmill.models.delta_net import DeltaNet
from tokenmill.models.family import FULL, LINEAR, SLIDING
from tokenmill.models.layer_inputs import LayerInputs
from tokenmill.models.source import Source, scaled


class Decoder:
    def __init__(self, source: Source) -> None:
        family, config, weights, width = source.family, source.config, source.weights, source.width
        self.vocab_size = config.size("vocab_size")
        self.trained_context = config.size("max_position_embeddings", 2048)

        self.embeddings = weights.table("model.embed_tokens", self.vocab_size, width)
        usual_gain = width**0.5 if family.scaled_embeddings else 1
        self.embedding_gain = config.number("embedding_multiplier", usual_gain)
        self.positions = None
        if family.learned_positions:
            rows = self.trained_context
            self.positions = weights.table("model.embed_positions", rows, width, exact=True)
        size = config.size("hidden_size_per_layer_input", 0, least=0)
        self.inputs = LayerInputs(source, size, self.vocab_size) if size else None

        self.blocks = [Block(source, i, mixer, size) for i, mixer in enumerate(_mixers(source))]
        self.last_writer = [block for block in self.blocks if block.mixer.caches][-1]

        self.norm = source.norm("model.norm")
        # A stored head wins: a fine-tune may have trained it, and kept the config that ties it.
        if config.get("tie_word_embeddings") and "lm_head.weight" not in weights:
            self.head = Linear(self.embeddings)
        else:
            self.head = weights.linear("lm_head", self.vocab_size, width)
        self.logit_gain = 1 / config.number("logits_scaling", 1)
        capped = "final_logit_softcapping" in config
        self.logit_cap = config.number("final_logit_softcapping") if capped else None

        self.caches: Sequence[Cache] = [c for block in self.blocks for c in block.mixer.caches]
        self.matrices: Sequence[Tensor] = weights.matrices
        tables = [self.inputs.table] if self.inputs else []
        self.vocab_matrices: Sequence[Tensor] = [self.embeddings, self.head.weight, *tables]
        self.exact_matrices: Sequence[Tensor] = weights.exact

    def forward(self, ops: Ops[Rows]) -> Rows:
        x = scaled(ops, ops.embed(self.embeddings), self.embedding_gain)
        if self.positions:
            if ops.context > self.positions.rows:
                raise ModelError(
                    f"a context of {ops.context} tokens is too long: "
                    f"this model has learned only {self.positions.rows} positions"
                )
            x = ops.add(x, ops.embed(self.positions, by_position=True))
        inputs = self.inputs(ops, x) if self.inputs else None

        for block in self.blocks:
            # Once they have written the last cache, the rows that want no scores are done.
            keep = ops.wanted if block is self.last_writer else _every_row
            x = block.mix(ops, x, keep)
            inputs = None if inputs is None else keep(inputs)
            x = block.feed(ops, x, inputs)
        del inputs

        x = scaled(ops, ops.linear(self.norm(ops, x), self.head), self.logit_gain)
        if cap := self.logit_cap:
            x = ops.multiply(ops.activate(ops.multiply(x, 1 / cap), "tanh"), cap)
        return x


def _every_row(x: Rows) -> Rows:
    return x


def _mixers(source: Source) -> Iterator[Mixer]:
    """A layer without a cache of its own reads that of the last layer of its type."""
    sharing = source.config.size("num_kv_shared_layers", 0, least=0, most=source.layers - 1)
    latest: dict[str, Attention] = {}
    for layer in range(source.layers):
        kind, shares = _layer_type(source, layer), layer >= source.layers - sharing
        if shares and kind not in latest:
            raise ModelError(f"num_kv_shared_layers leaves layer {layer} no {kind} cache to read")
        if kind == LINEAR:
            yield DeltaNet(source, layer)
        else:
            attention = SelfAttention(source, layer, kind, latest[kind] if shares else None)
            latest[kind] = attention.layer
            yield attention


def _layer_type(source: Source, layer: int) -> str:
    if source.family.ends_in_full_attention and layer == source.layers - 1:
        return FULL
    if "layer_types" not in source.config:
        return source.family.layer_type(source.config, layer)
    listed = source.config.items("layer_types", source.layers)[layer]
    return Config({"layer_types": listed}).choice("layer_types", (FULL, SLIDING, LINEAR))
