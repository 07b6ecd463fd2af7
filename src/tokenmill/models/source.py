"""What every block is built from: the family's entry, the config and the tensors."""

from collections.abc import Mapping
from functools import cache, partial
from typing import NamedTuple

from tokenmill.backends.ops import Activation, Ops, Rows
from tokenmill.backends.tensor import Tensor
from tokenmill.models import layouts
from tokenmill.models.config import Config
from tokenmill.models.family import Family
from tokenmill.models.rope import Rope
from tokenmill.models.weights import Weights

_ACTIVATIONS: dict[str, Activation] = {
    "silu": "silu",
    "swish": "silu",
    "relu": "relu",
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
}


class Norm(NamedTuple):
    eps: float
    gain: Tensor | None = None
    size: int = 0
    """Of each head, or 0 for the whole row."""
    centered: bool = False
    bias: Tensor | None = None

    def __call__(self, ops: Ops[Rows], x: Rows) -> Rows:
        x = ops.normalize(x, self.eps, self.size, self.centered)
        x = ops.multiply(x, self.gain) if self.gain else x
        return ops.add(x, self.bias) if self.bias else x


class Source:
    def __init__(self, family: Family, config: Config, tensors: Mapping[str, Tensor]) -> None:
        self.family, self.config = family, config
        transposed = family.transposed == "layers" and not config.get("linear_layout")
        self.weights = Weights(tensors, family.names, transposed)
        self.width = config.size("hidden_size", most=1 << 16)
        self.layers = config.size("num_hidden_layers", most=1024)
        self.eps = config.number("rms_norm_eps", 1e-6)
        key = "hidden_activation" if "hidden_activation" in family.defaults else "hidden_act"
        self.activation = _ACTIVATIONS[config.choice(key, _ACTIVATIONS, "silu")]
        self.rope = cache(partial(Rope, config))
        """By layer type and head size. A back end keeps a table of angles for each."""

    def norm(self, name: str, head_size: int = 0) -> Norm:
        size, kind = head_size or self.width, self.family.norm
        gain = self.weights.take(f"{name}.weight", size)
        if kind == "layer":
            return Norm(self.eps, gain, head_size, True, self.weights.take(f"{name}.bias", size))
        if kind == "rms plus one":
            gain = layouts.derived(gain, lambda values: values + 1)
        return Norm(self.eps, gain, head_size)

    def embedding_norm(self) -> Norm | None:
        return self.norm("model.embed_norm") if self.family.norms_after else None

    def final_norm(self) -> Norm | None:
        return None if self.family.norms_after else self.norm("model.norm")


def scaled(ops: Ops[Rows], x: Rows, factor: float) -> Rows:
    return x if factor == 1 else ops.multiply(x, factor)
