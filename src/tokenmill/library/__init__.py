"""The public Python API, which the server and the commands use too."""

from tokenmill.chat import ToolCall, ToolCallDelta
from tokenmill.engine import Logprob, Progress, Stats, Timings
from tokenmill.library.adapters import Adapter
from tokenmill.library.conversation import Chat, Token
from tokenmill.library.describing import Info, describe
from tokenmill.library.embedding import Embeddings
from tokenmill.library.loading import load
from tokenmill.library.model import Model
from tokenmill.library.options import Options, Prompt
from tokenmill.library.pending import Pending
from tokenmill.library.reranking import Ranked, Ranking
from tokenmill.library.results import Answer, Choice, Delta, FinishReason, Usage
from tokenmill.library.streams import AsyncStream, Stream

__all__ = [
    "Adapter",
    "Answer",
    "AsyncStream",
    "Chat",
    "Choice",
    "Delta",
    "Embeddings",
    "FinishReason",
    "Info",
    "Logprob",
    "Model",
    "Options",
    "Pending",
    "Progress",
    "Prompt",
    "Ranked",
    "Ranking",
    "Stats",
    "Stream",
    "Timings",
    "Token",
    "ToolCall",
    "ToolCallDelta",
    "Usage",
    "describe",
    "load",
]
