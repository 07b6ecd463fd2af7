"""Qwen4's per-layer embedding (PLE): rows of a huge table, found by hashing the last few tokens."""

from itertools import count, takewhile

import numpy as np

from tokenmill.errors import ModelError
from tokenmill.graph import Convolution, Linear, Ngrams, Ops, Rows
from tokenmill.graph.tensor import Floats, Tensor
from tokenmill.models import layouts
from tokenmill.models.config import Config
from tokenmill.models.layers.loader import Loader
from tokenmill.models.layers.norms import stream_norm


class NgramLayer:
    def __init__(self, loader: Loader, layer: int, streams: int) -> None:
        config, weights, width = loader.config, loader.weights, loader.width
        at, total = f"model.layers.{layer}.ple", streams * width
        self.hashing = _hashing(loader, layer, f"{at}.ple_embedding")
        size, heads = config.size("ple_embed_dim", width), len(self.hashing.sizes)
        if size % heads:
            raise ModelError(f"ple_embed_dim, {size}, does not divide into {heads} n-gram heads")
        self.table = _table(loader, f"{at}.ple_embedding.ngram_embedding", size // heads)
        self.key = weights.linear(f"{at}.key_proj", total, size)
        self.value = weights.linear(f"{at}.value_proj", width, size)
        self.key_norm, self.query_norm, self.convolution_norm = (
            stream_norm(loader, f"{at}.norm_{part}", streams) for part in ("key", "query", "conv")
        )
        sums = layouts.constant(f"{at}.sums", np.eye(streams).repeat(width, axis=1))
        self.sum_each_stream = weights.use(Linear(sums), exact=True)
        self.scale = width**-0.5

        # The convolution is dilated: its taps lie one n-gram apart, with zeros between them.
        taps, gap = config.size("ple_conv_kernel_size", 4, least=2, most=8), self.hashing.longest
        self.convolution = Convolution(layer, total, (taps - 1) * gap + 1, "n-grams")

        def dilated(filters: Floats) -> Floats:
            spread = np.zeros((total, self.convolution.taps), np.float32)
            spread[:, ::gap] = filters
            return spread

        filters = weights.take(f"{at}.conv1d.weight", total, 1, taps)
        self.filters = layouts.derived(filters, dilated, (total, self.convolution.taps))
        loader.caches += [self.hashing, self.convolution]

    def __call__(self, ops: Ops, x: Rows) -> Rows:
        """What to add to the streams. Each takes the value as far as it matches its own key."""
        key, value = ops.linears(ops.embed_ngrams(self.table, self.hashing), self.key, self.value)
        products = ops.multiply(self.key_norm(ops, key), self.query_norm(ops, x))
        match = ops.multiply(ops.linear(products, self.sum_each_stream), self.scale)
        y = ops.outer(ops.activate(ops.activate(match, "signed_sqrt"), "sigmoid"), value)
        nearby = ops.convolve(self.convolution_norm(ops, y), self.filters, self.convolution)
        return ops.add(y, ops.activate(nearby, "silu"))


def ngram_layers(loader: Loader) -> set[int]:
    """The layers that have a table. The config counts them from 1."""
    listed = (Config({"ple_layer_ids": id}) for id in loader.config.items("ple_layer_ids"))
    return {each.size("ple_layer_ids", most=loader.layers) - 1 for each in listed}


def _hashing(loader: Loader, layer: int, at: str) -> Ngrams:
    config = loader.config
    longest = config.size("ngram_size", least=2, most=8)
    heads = (longest - 1) * config.size("heads_per_ngram", most=64)

    def integers(name: str, length: int) -> tuple[int, ...]:
        """GGUF has them among its keys, and safetensors as tensors."""
        if name in config:
            values = config.items(name)
        else:
            stored = loader.weights.take(f"{at}.{name}", length)
            values = stored.read(0, 1).view(np.int64)[0].tolist() if stored.format == "I64" else []
        if len(values) != length or not all(type(v) is int and 0 <= v < 2**63 for v in values):
            raise ModelError(f"{at}.{name} must be {length} integers that are not negative")
        return tuple(values)

    ends = config.get("eos_token_id")
    first_end = Config({"eos_token_id": ends[0] if isinstance(ends, list) and ends else ends})
    return Ngrams(
        layer,
        integers("layer_multipliers", longest),
        integers("ngram_heads_vocab_sizes", heads),
        integers("ngram_heads_offsets", heads),
        boundary=first_end.size("eos_token_id", least=0),
    )


def _table(loader: Loader, at: str, width: int) -> list[Tensor]:
    """Its shards in order. They are not among the model's matrices, so no device packs them."""
    weights = loader.weights
    names = list(takewhile(weights.__contains__, (f"{at}.shard_{i}.weight" for i in count())))
    if not names:  # A GGUF file has one table, outside the layers.
        whole = "model.ngram_embedding.weight"
        names = [whole if whole in weights else f"{at}.weight"]
    rows = [weights.tensors[name].shape[0] if name in weights else 0 for name in names]
    return [weights.take(name, own, width) for name, own in zip(names, rows, strict=True)]
