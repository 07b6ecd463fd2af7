"""What a layer is built from: the model's config and its weights."""

from collections.abc import Callable, Sequence
from functools import cache, partial

from tokenmill.graph import Activation, Cache
from tokenmill.models.config import FULL, SLIDING, Config
from tokenmill.models.layers.rope import ScaledRope
from tokenmill.models.weights import Weights

_ACTIVATIONS: dict[str, Activation] = {
    "silu": "silu",
    "swish": "silu",
    "relu": "relu",
    "relu2": "relu2",
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
}


class Loader:
    def __init__(
        self,
        config: Config,
        weights: Weights,
        activation_key: str,
        default_layer_type: Callable[[Config, int], str],
    ) -> None:
        self.config, self.weights, self._default_layer_type = config, weights, default_layer_type
        self.width = config.size("hidden_size", most=1 << 16)
        self.layers = config.size("num_hidden_layers", most=1024)
        self.eps = config.number("rms_norm_eps", 1e-6)
        self.activation = _ACTIVATIONS[config.choice(activation_key, _ACTIVATIONS, "silu")]
        self.rope = cache(partial(ScaledRope, config))
        """By layer type and head size, so that such layers share one table of angles."""
        self.caches: list[Cache] = []
        """Each layer adds its KV cache or recurrent state here as it is built."""
        self.needs_head = True
        """A decoder that only embeds or ranks may come without an LM head."""

    def layer_type(self, layer: int, known: Sequence[str] = (FULL, SLIDING)) -> str:
        if layer >= self.layers:  # a multi-token layer
            return FULL
        if "layer_types" not in self.config:
            return self._default_layer_type(self.config, layer)
        listed = self.config.items("layer_types", self.layers)[layer]
        return Config({"layer_types": listed}).choice("layer_types", known)
