"""Qwen4: Qwen3.5's layers on several residual streams, with sparse attention and n-gram tables."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial, reduce
from typing import Any

from tokenmill.graph import Ops, Rows
from tokenmill.models import qwen3_5
from tokenmill.models.config import FULL, LINEAR, Config
from tokenmill.models.family import Family
from tokenmill.models.layers.attention import TokenMixer
from tokenmill.models.layers.decoder import Decoder, LmHead
from tokenmill.models.layers.delta_net import DeltaNet
from tokenmill.models.layers.indexer import BlockIndexer
from tokenmill.models.layers.loader import Loader
from tokenmill.models.layers.mlp import LoadMlp, gated_mlp
from tokenmill.models.layers.ngrams import NgramLayer, ngram_layers
from tokenmill.models.layers.norms import stream_norm, zero_centered_rms_norm


class Qwen4(Decoder):
    """A row of x holds all the residual streams, side by side."""

    def __init__(self, loader: Loader, mlp: LoadMlp = gated_mlp) -> None:
        super().__init__(loader)
        self.output = StreamMixer(loader, "model.hyper_connection_mixer")
        with_ngrams = ngram_layers(loader)
        self.blocks = [StreamBlock(loader, i, mlp, i in with_ngrams) for i in range(loader.layers)]
        self.head = LmHead(loader, self.embeddings)
        self.load_mlp = mlp  # for a multi-token head

    def forward(self, ops: Ops) -> Rows:
        x = ops.tile(self.embed(ops), self.output.streams)
        for block in ops.layers(self.blocks):
            x = block(ops, x)
        ops.head_input = x
        return self.head(ops, self.output(ops, x))


class StreamBlock:
    def __init__(self, loader: Loader, layer: int, mlp: LoadMlp, ngrams: bool = False) -> None:
        at = f"model.layers.{layer}"
        self.attention_connection = HyperConnection(loader, f"{at}.attn_hyper_connection")
        self.mlp_connection = HyperConnection(loader, f"{at}.mlp_hyper_connection")
        self.ngrams = NgramLayer(loader, layer, self.mlp_connection.streams) if ngrams else None
        self.attention, self.mlp = _mixer(loader, layer), mlp(loader, layer)

    def __call__(self, ops: Ops, x: Rows) -> Rows:
        if self.ngrams:
            x = ops.add(x, self.ngrams(ops, x))
        y, weights = self.attention_connection.read(ops, x)
        x = ops.add(x, ops.outer(weights, self.attention(ops, y)))
        y, weights = self.mlp_connection.read(ops, x)
        return ops.add(x, ops.outer(weights, self.mlp(ops, y)))


class StreamMixer:
    """Makes one row of the residual streams: their mean, after a norm and a low-rank gate."""

    def __init__(self, loader: Loader, at: str) -> None:
        self.streams, self.width = loader.config.size("hc_count", least=2, most=16), loader.width
        rank, total = loader.config.size("hc_lowrank"), self.streams * self.width
        self.norm = stream_norm(loader, f"{at}.hc_norm", self.streams)
        self.down = loader.weights.linear(f"{at}.input_mix_weight_down", rank, total)
        self.up = loader.weights.linear(f"{at}.input_mix_weight_up", total, rank)

    def __call__(self, ops: Ops, x: Rows) -> Rows:
        return self.mix(ops, self.norm(ops, x))

    def mix(self, ops: Ops, normed: Rows) -> Rows:
        low = ops.activate(ops.multiply(ops.linear(normed, self.down), 1 / self.streams), "silu")
        gated = ops.multiply(ops.activate(ops.linear(low, self.up), "sigmoid"), normed)
        streams = [ops.columns(gated, i, i + self.width) for i in range(0, gated.width, self.width)]
        return ops.multiply(reduce(ops.add, streams), 1 / self.streams)


class HyperConnection(StreamMixer):
    """Takes the place of a norm and a residual connection. A layer reads the mix of the streams,
    and each stream adds the layer's output with a weight of its own."""

    def __init__(self, loader: Loader, at: str) -> None:
        super().__init__(loader, at)
        name, total = f"{at}.block_inject_weight", self.streams * self.width
        self.inject = loader.weights.linear(name, self.streams, total, exact=True)

    def read(self, ops: Ops, x: Rows) -> tuple[Rows, Rows]:
        """The layer's input, and each stream's weight for its output."""
        normed = self.norm(ops, x)
        scores = ops.multiply(ops.linear(normed, self.inject), 1 / self.streams)
        return self.mix(ops, normed), ops.multiply(ops.activate(scores, "sigmoid"), 2.0)


class SparseAttention(qwen3_5.GatedAttention):
    """Each query attends only to the blocks of tokens that the indexer picks for it."""

    def __init__(self, loader: Loader, layer: int) -> None:
        super().__init__(loader, layer, qk_norm=zero_centered_rms_norm)
        self.indexer = BlockIndexer(loader, layer, loader.rope(FULL, self.shape.head_size))

    def attend(self, ops: Ops, x: Rows, q: Rows) -> Rows:
        index = self.indexer(ops, x)
        return ops.attend_sparsely(q, index, self.shape, self.indexer.shape, self.indexer.rope)


def _mixer(loader: Loader, layer: int) -> TokenMixer:
    if loader.layer_type(layer, (FULL, LINEAR)) == FULL:
        return SparseAttention(loader, layer)
    config = loader.config
    gate = config.choice("output_gate_type", ("sigmoid", "silu"), config.get("hidden_act", "silu"))
    return DeltaNet(loader, layer, "sigmoid" if gate == "sigmoid" else "silu")


def _layer_types(config: Config) -> Mapping[str, Any]:
    """Published configs list the sparse layers as full ones, and transformers renames them."""
    types = [FULL if kind == "indexed_attention" else kind for kind in config.items("layer_types")]
    return {"layer_types": types} if "layer_types" in config else {}


_SHARED = {
    "max_position_embeddings": 32768,
    "head_dim": 256,
    "mrope_section": [11, 11, 10],
    "hc_count": 4,
    "hc_lowrank": 320,
}
_INDEXER = {"indexer_head_dim": 256, "indexer_budget": 2048, "indexer_compress_ratio": 4}
_MIXTURE = {"num_experts_per_tok": 10, "ngram_size": 3, "heads_per_ngram": 8}
_DENSE = Family(
    Qwen4,
    {**_SHARED, **_INDEXER, "indexer_n_heads": 16},
    names={r"^(?=hyper_connection_mixer\.)": "model."},  # as a model without a head is saved
    derive=_layer_types,
    requires={"indexer_kv_heads": 1},
    layer_type=qwen3_5.layer_type,
)
_EXPERIMENTAL = replace(
    _DENSE, network=partial(Qwen4, mlp=qwen3_5.SharedExpertMoe), defaults=_SHARED | _MIXTURE
)

FAMILIES = {
    "qwen4_text": _DENSE,
    "qwen4_exp_text": _EXPERIMENTAL,
    "qwen4_moe_text": replace(
        _EXPERIMENTAL, defaults={**_SHARED, **_MIXTURE, **_INDEXER, "indexer_n_heads": 4}
    ),
}
