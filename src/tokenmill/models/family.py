"""What an entry in the table of families can say. Left alone, each field is as Llama has it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from tokenmill.errors import ModelError
from tokenmill.models.config import Config

FULL, SLIDING, LINEAR = "full_attention", "sliding_attention", "linear_attention"


@dataclass(frozen=True)
class Family:
    defaults: Mapping[str, Any] = field(default_factory=dict)
    """For the keys that a config leaves out, as in transformers."""
    keys: Mapping[str, str] = field(default_factory=dict)
    """The family's own config keys, and the usual key for each."""
    names: Mapping[str, str] = field(default_factory=dict)
    """Patterns in the family's own tensor names, and what Llama has in the place of each."""
    derive: Callable[[Config], Mapping[str, Any]] = lambda config: {}
    """The values of usual keys that follow from several of the family's own."""
    requires: Mapping[str, Any] = field(default_factory=dict)
    """Keys whose other values are not implemented."""

    layer_type: Callable[[Config, int], str] = lambda config, layer: FULL
    """Unless the config lists `layer_types`."""
    rotates: Callable[[Config, int], bool] = lambda config, layer: True
    attention_scale: Callable[[Config, int], float | None] = lambda config, layer: None
    """None for 1 / sqrt(head size)."""
    has_experts: Callable[[Config, int], bool] = lambda config, layer: False

    norm: Literal["rms", "rms plus one", "layer"] = "rms"
    head_norms: Literal["", "qk", "qkv"] = ""
    output_norms: bool = False
    """What a block adds to the residual stream is normalized too."""
    norms_after: bool = False
    """Norms follow the embeddings and each addition to the residual stream, as in BERT."""
    scaled_embeddings: bool = False
    """By the square root of their width."""
    learned_positions: bool = False
    relative_bias: bool = False
    crosses: bool = False
    """After its own tokens, each layer attends to an encoder's output."""
    ends_in_full_attention: bool = False
    """Whatever `layer_types` says."""
    sinks: bool = False
    attention_gate: bool = False
    """Each head's query is followed by a gate on its output."""
    mlp: Literal["gated", "plain", "clamped"] = "gated"
    shared_expert: bool = False
    layer_gains: bool = False
    """Each layer ends by scaling the residual stream."""
    transposed: Literal["", "layers", "experts"] = ""
    """The weights that are stored as (inputs, outputs). Such experts interleave gate and up."""

    def config(self, given: Mapping[str, Any]) -> Config:
        for key, only in self.requires.items():
            if given.get(key) not in (None, only):
                name = given.get("model_type")
                raise ModelError(f"{name} with {key} set to {given[key]!r} is not supported")
        # Mostly a null asks for the default, but these two mean "no window" and "no sharing".
        values = {
            self.keys.get(key, key): value
            for key, value in sorted(given.items(), key=lambda item: item[0] in self.keys)
            if value is not None or key in ("sliding_window", "num_key_value_heads")
        }
        values = {**self.defaults, **values}
        return Config({**values, **self.derive(Config(values))})
