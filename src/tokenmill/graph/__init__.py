"""A model's forward pass as a graph that knows no device, and the passes that prepare it to run.

A model calls `Ops` once, which traces it. The passes then run in this order: `prune`, `placement`,
`fusion` and `liveness`. This module exports what models are written with.
"""

from tokenmill.graph.graph import Rows
from tokenmill.graph.ops import (
    AXES,
    Activation,
    Attention,
    Bias,
    Cache,
    Convolution,
    DeltaRule,
    Indexer,
    Linear,
    Ngrams,
    Rope,
    Rotary,
    Routing,
    StateSpace,
    Unfolding,
)
from tokenmill.graph.trace import CrossNetwork, EncoderNetwork, Matrices, Network, Ops

__all__ = [
    "AXES",
    "Activation",
    "Attention",
    "Bias",
    "Cache",
    "Convolution",
    "CrossNetwork",
    "DeltaRule",
    "EncoderNetwork",
    "Indexer",
    "Linear",
    "Matrices",
    "Network",
    "Ngrams",
    "Ops",
    "Rope",
    "Rotary",
    "Routing",
    "Rows",
    "StateSpace",
    "Unfolding",
]
