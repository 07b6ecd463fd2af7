"""An inference engine for language models that writes its own CPU kernels."""

from typing import TYPE_CHECKING

from tokenmill.errors import (
    ChatExistsError,
    ChatNotFoundError,
    ContextLengthError,
    EngineError,
    ModelError,
    RequestError,
    SavedFileError,
    TokenmillError,
)

__all__ = [
    "Answer",
    "AsyncStream",
    "Chat",
    "ChatExistsError",
    "ChatNotFoundError",
    "Choice",
    "ContextLengthError",
    "Delta",
    "EngineError",
    "Logprob",
    "Model",
    "ModelError",
    "RequestError",
    "SavedFileError",
    "Stream",
    "Token",
    "TokenmillError",
    "ToolCall",
    "ToolCallDelta",
    "Usage",
    "load",
]

if TYPE_CHECKING:
    from tokenmill.library import (
        Answer,
        AsyncStream,
        Chat,
        Choice,
        Delta,
        Logprob,
        Model,
        Stream,
        Token,
        ToolCall,
        ToolCallDelta,
        Usage,
        load,
    )
else:
    # The library brings NumPy with it, which `tokenmill --help` should not wait for.
    def __getattr__(name: str) -> object:
        if name not in __all__:
            raise AttributeError(f"module 'tokenmill' has no attribute {name!r}")
        from tokenmill import library

        return getattr(library, name)

    def __dir__() -> list[str]:
        return __all__
