"""Gemma 4's per-layer embeddings: each layer gets a short vector of its own for each token."""

from tokenmill.backends.ops import Ops, Rows
from tokenmill.models.source import Source


class LayerInputs:
    """Makes the vectors of all layers at once, side by side."""

    def __init__(self, source: Source, size: int, vocab_size: int) -> None:
        weights, total = source.weights, source.layers * size
        self.size, self.width = size, source.width
        # Token ids are checked against the vocabulary alone, so the table must cover it.
        self.table = weights.table("model.embed_tokens_per_layer", vocab_size, total)
        self.projection = weights.linear("model.per_layer_model_projection", total, source.width)
        self.norm = source.norm("model.per_layer_projection_norm", size)

    def __call__(self, ops: Ops[Rows], embedded: Rows) -> Rows:
        x = self.norm(ops, ops.multiply(ops.linear(embedded, self.projection), self.width**-0.5))
        x = ops.add(x, ops.multiply(ops.embed(self.table), self.size**0.5))
        return ops.multiply(x, 0.5**0.5)


class LayerInput:
    """Adds one layer's vector to the residual stream, which gates it."""

    def __init__(self, source: Source, layer: int, size: int) -> None:
        at = f"model.layers.{layer}"
        self.columns = layer * size, (layer + 1) * size
        self.gate = source.weights.linear(f"{at}.per_layer_input_gate", size, source.width)
        self.activation = source.activation
        self.out = source.weights.linear(f"{at}.per_layer_projection", source.width, size)
        self.norm = source.norm(f"{at}.post_per_layer_input_norm")

    def __call__(self, ops: Ops[Rows], x: Rows, inputs: Rows) -> Rows:
        y = ops.activate(ops.linear(x, self.gate), self.activation)
        y = ops.linear(ops.multiply(y, ops.columns(inputs, *self.columns)), self.out)
        return ops.add(x, self.norm(ops, y))
