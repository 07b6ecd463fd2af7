"""All that the chat of `tokenmill run` needs from a model.

The library's `Model` and `Chat` fit these protocols, and say what each call does. Of an `Answer`
the chat reads `finish_reason`, `stopped_by`, `left_out`, `usage` and `timings`. Of a `Token` it
reads `text` and `reasoning`. No `*args` are ever passed: they let a method name its own keywords.
"""

from argparse import Namespace
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

if TYPE_CHECKING:
    from tokenmill.library import Answer


class Conversation(Protocol):
    @property
    def messages(self) -> list[dict[str, Any]]: ...

    @property
    def settings(self) -> Mapping[str, Any]: ...

    @property
    def reverse_prompts(self) -> Sequence[str]: ...

    def send(self, text: str, *args: Any, **options: Any) -> "Answer":
        """The options are `on_token`, `on_progress`, `images` and `audio`."""

    def regenerate(self, *args: Any, **options: Any) -> "Answer": ...

    def undo(self) -> list[dict[str, Any]]: ...

    def stop(self) -> None:
        """A signal handler calls this."""

    def configure(self, *args: Any, **changes: Any) -> None: ...

    def save(self, path: Path, *, cache: bool = True) -> None: ...


class ChatModel(Protocol):
    @property
    def name(self) -> str: ...

    @property
    def ctx_size(self) -> int: ...

    @property
    def chat_template(self) -> str | None: ...

    def chat(self, *args: Any, **settings: Any) -> Conversation:
        """Beside the settings, it may be given `messages`."""

    def resume(self, path: Path, *args: Any, **changes: Any) -> Conversation: ...

    def close(self) -> None:
        """It may be called more than once."""


OpenModel = Callable[[str, Namespace], ChatModel]
"""Opens the model of a name, with the command's flags."""
