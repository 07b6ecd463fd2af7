"""An inference engine for language models that writes its own CPU kernels."""

from typing import TYPE_CHECKING

from tokenmill.errors import (
    ChatExistsError,
    ChatNotFoundError,
    ContextLengthError,
    DeviceError,
    EngineError,
    ModelError,
    OverloadedError,
    RequestError,
    SavedFileError,
    TokenmillError,
)

__all__ = [
    "Adapter",
    "Answer",
    "AsyncStream",
    "Chat",
    "ChatExistsError",
    "ChatNotFoundError",
    "ChatSettings",
    "Choice",
    "Client",
    "Confidence",
    "ContextLengthError",
    "Delta",
    "DeviceError",
    "Embedded",
    "Embeddings",
    "EngineError",
    "Info",
    "Logprob",
    "Model",
    "ModelError",
    "OverloadedError",
    "Pending",
    "Progress",
    "Ranked",
    "Ranking",
    "RequestError",
    "Runtime",
    "SavedFileError",
    "Segment",
    "Stats",
    "Stream",
    "Timings",
    "Token",
    "TokenmillError",
    "ToolCall",
    "ToolCallDelta",
    "Transcript",
    "Usage",
    "describe",
    "load",
]

if TYPE_CHECKING:
    from tokenmill.library import (
        Adapter,
        Answer,
        AsyncStream,
        Chat,
        ChatSettings,
        Choice,
        Client,
        Confidence,
        Delta,
        Embedded,
        Embeddings,
        Info,
        Logprob,
        Model,
        Pending,
        Progress,
        Ranked,
        Ranking,
        Runtime,
        Segment,
        Stats,
        Stream,
        Timings,
        Token,
        ToolCall,
        ToolCallDelta,
        Transcript,
        Usage,
        describe,
        load,
    )
else:
    # The library imports NumPy, which `tokenmill --help` should not wait for.
    def __getattr__(name: str) -> object:
        if name not in __all__:
            raise AttributeError(f"module 'tokenmill' has no attribute {name!r}")
        from tokenmill import library

        return getattr(library, name)

    def __dir__() -> list[str]:
        return __all__
