"""The engine: a `Request` goes in, and `Delta`s come out.

- `engine.py` is the interface for other threads, and `loop.py` is the engine's own thread.
- `scheduling/` decides what each step computes, with the pages that `cache/` manages.
- `features/` hooks adapters, media and moved keys into the scheduler.
- `generation/` turns each step's scores into deltas, with `sampling/` and `grammar/`.
- `embedding.py` serves embeddings and reranking, and `disk/` keeps long prompts on disk.
"""

from tokenmill.engine.cache import CachePiece
from tokenmill.engine.cache.index import common_prefix_length
from tokenmill.engine.cache.prefix import Prefix
from tokenmill.engine.cache.session import Session
from tokenmill.engine.delta import (
    Delta,
    DeltaCallback,
    FinishReason,
    Logprob,
    Progress,
    Timings,
    ToolCallDelta,
    Usage,
    Wake,
)
from tokenmill.engine.engine import Cancel, Engine
from tokenmill.engine.features.adapters import scales_by_index
from tokenmill.engine.request import (
    Client,
    EncoderSource,
    MediaSpan,
    ReasoningBudget,
    Request,
    RowsRequest,
)
from tokenmill.engine.stats import Histogram, Stats
from tokenmill.options import Sampling

__all__ = [
    "CachePiece",
    "Cancel",
    "Client",
    "Delta",
    "DeltaCallback",
    "EncoderSource",
    "Engine",
    "FinishReason",
    "Histogram",
    "Logprob",
    "MediaSpan",
    "Prefix",
    "Progress",
    "ReasoningBudget",
    "Request",
    "RowsRequest",
    "Sampling",
    "Session",
    "Stats",
    "Timings",
    "ToolCallDelta",
    "Usage",
    "Wake",
    "common_prefix_length",
    "scales_by_index",
]
