"""The public Python API, which the server and the commands use too."""

from tokenmill.chat import ToolCall, ToolCallDelta
from tokenmill.engine import Logprob
from tokenmill.library.conversation import Chat, Token
from tokenmill.library.loading import load
from tokenmill.library.model import Model
from tokenmill.library.options import Options, Prompt
from tokenmill.library.results import Answer, Choice, Delta, FinishReason, Usage
from tokenmill.library.streams import AsyncStream, Stream

__all__ = [
    "Answer",
    "AsyncStream",
    "Chat",
    "Choice",
    "Delta",
    "FinishReason",
    "Logprob",
    "Model",
    "Options",
    "Prompt",
    "Stream",
    "Token",
    "ToolCall",
    "ToolCallDelta",
    "Usage",
    "load",
]
