"""A causal convolution, which keeps the last few tokens' inputs as its state."""

from dataclasses import replace

from tokenmill.graph import Convolution, Ops, Rows
from tokenmill.graph.tensor import Tensor
from tokenmill.models.layers.loader import Loader


class CausalConvolution:
    """Each channel over the last few tokens, with a filter of its own."""

    def __init__(
        self,
        loader: Loader,
        layer: int,
        filters: Tensor,
        bias: Tensor | None = None,
        part: str = "",
    ) -> None:
        """`filters` is (channels, taps), oldest first. Convolutions of one layer that have the same
        filters need a `part` to tell them apart."""
        channels, taps = filters.shape
        self.filters, self.bias = filters, bias
        self.state = Convolution(layer, channels, taps, part or filters.name)
        loader.caches.append(self.state)

    def __call__(self, ops: Ops, x: Rows) -> Rows:
        x = ops.convolve(x, self.filters, self.state)
        return ops.add(x, self.bias) if self.bias else x


def conv1d(loader: Loader, layer: int, name: str, channels: int, key: str) -> CausalConvolution:
    """As PyTorch's layer stores it. The config has the number of taps under `key`."""
    taps = loader.config.size(key, least=2, most=16)
    filters = replace(
        loader.weights.take(f"{name}.weight", channels, 1, taps), shape=(channels, taps)
    )
    return CausalConvolution(
        loader, layer, filters, loader.weights.optional(f"{name}.bias", channels)
    )
