"""The public Python API, which the server and the commands use too."""

from tokenmill.engine import Delta, Usage
from tokenmill.library.conversation import Chat, Token
from tokenmill.library.loading import load
from tokenmill.library.model import Model
from tokenmill.library.options import Options, Prompt
from tokenmill.library.streams import Answer, AsyncStream, Stream

__all__ = [
    "Answer",
    "AsyncStream",
    "Chat",
    "Delta",
    "Model",
    "Options",
    "Prompt",
    "Stream",
    "Token",
    "Usage",
    "load",
]
