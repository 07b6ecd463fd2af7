"""The errors that a user can cause. Each message names the cause and is fit to show as it is."""

from typing import Any


class TokenmillError(Exception):
    """The base of every error that tokenmill raises on purpose."""

    def __reduce__(self) -> tuple[Any, ...]:
        # Pickle would call the class with the message, which not every subclass takes.
        return type(self).__new__, (type(self), *self.args), self.__dict__


class ModelError(TokenmillError):
    """A model is missing, damaged or unsupported, or cannot run with the options given."""


class RequestError(TokenmillError, ValueError):
    """A prompt or an option of one request is invalid. Other requests are unaffected."""


class ContextLengthError(RequestError):
    """The prompt leaves no room in the context for an answer."""

    def __init__(self, prompt_tokens: int, context: int, *, counted_all: bool = True) -> None:
        rest = "" if counted_all else "counting stopped there, and "
        super().__init__(
            f"prompt is too long: {prompt_tokens} tokens > {context - 1} maximum "
            f"({rest}the context of {context} tokens must also hold the answer)"
        )
        self.prompt_tokens = prompt_tokens
        self.context = context


class EngineError(TokenmillError):
    """The model was closed, or a step failed, before the request finished."""


class DeviceError(EngineError):
    """A GPU was lost, or had no memory left. The model has to be loaded again."""


class OverloadedError(TokenmillError):
    """Other requests hold the memory that this one needs. It may succeed later."""


class ChatExistsError(RequestError):
    """A Runtime already has a conversation with this id."""


class ChatNotFoundError(RequestError, LookupError):
    """A Runtime has no conversation with this id."""


class SavedFileError(TokenmillError):
    """A saved chat or cache cannot be written, or is missing, damaged or of another version."""
