"""A causal convolution, which keeps the last few tokens' inputs as its state."""

from dataclasses import replace

from tokenmill.graph import Convolution, Ops, Rows
from tokenmill.models.layers.loader import Loader


class CausalConvolution:
    """Each channel over the last few tokens, with a filter of its own."""

    def __init__(self, loader: Loader, layer: int, name: str, channels: int, taps_key: str) -> None:
        taps = loader.config.size(taps_key, least=2, most=16)
        self.state = Convolution(layer, channels, taps)
        filters = loader.weights.take(f"{name}.weight", channels, 1, taps)
        self.filters = replace(filters, shape=(channels, taps))
        self.bias = loader.weights.optional(f"{name}.bias", channels)
        loader.caches.append(self.state)

    def __call__(self, ops: Ops, x: Rows) -> Rows:
        x = ops.convolve(x, self.filters, self.state)
        return ops.add(x, self.bias) if self.bias else x
