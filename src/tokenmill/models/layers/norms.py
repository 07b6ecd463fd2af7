"""RMSNorm and LayerNorm, over a whole row or over each head."""

from collections.abc import Callable
from typing import NamedTuple

from tokenmill.graph import Ops, Rows
from tokenmill.graph.tensor import Tensor
from tokenmill.models import layouts
from tokenmill.models.layers.loader import Loader


class Norm(NamedTuple):
    eps: float
    gain: Tensor | None = None
    head_size: int = 0
    """0 to normalize the whole row."""
    centered: bool = False
    bias: Tensor | None = None

    def __call__(self, ops: Ops, x: Rows) -> Rows:
        x = ops.normalize(x, self.eps, self.head_size, self.centered)
        x = ops.multiply(x, self.gain) if self.gain else x
        return ops.add(x, self.bias) if self.bias else x


LoadNorm = Callable[[Loader, str], Norm]


def rms_norm(loader: Loader, name: str, head_size: int = 0) -> Norm:
    gain = loader.weights.take(f"{name}.weight", head_size or loader.width)
    return Norm(loader.eps, gain, head_size)


def zero_centered_rms_norm(loader: Loader, name: str, head_size: int = 0) -> Norm:
    """The gain is 1 + weight, as in Gemma 3 and Qwen3.5."""
    weight = loader.weights.take(f"{name}.weight", head_size or loader.width)
    return Norm(loader.eps, layouts.derived(weight, lambda values: values + 1), head_size)


def stream_norm(loader: Loader, name: str, streams: int) -> Norm:
    """A zero-centered norm of each of several residual streams, which have gains of their own."""
    return zero_centered_rms_norm(loader, name, streams * loader.width)._replace(
        head_size=loader.width
    )


def layer_norm(loader: Loader, name: str) -> Norm:
    gain, bias = (loader.weights.take(f"{name}.{end}", loader.width) for end in ("weight", "bias"))
    return Norm(loader.eps, gain, centered=True, bias=bias)


def softcap(ops: Ops, x: Rows, cap: float) -> Rows:
    return ops.multiply(ops.activate(ops.multiply(x, 1 / cap), "tanh"), cap)


def scaled(ops: Ops, x: Rows, factor: float) -> Rows:
    return x if factor == 1 else ops.multiply(x, factor)
