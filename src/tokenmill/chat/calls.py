"""A call of a tool, whole and in the pieces in which it streams."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class ToolCall:
    id: str
    name: str
    arguments: str
    """A JSON object as text, in every dialect. Unfinished if the answer was cut off in it."""


@dataclass(frozen=True, slots=True)
class ToolCallDelta:
    """The first piece of a call, and no other, has its id and name."""

    index: int
    """How many calls of this choice came before."""
    arguments: str
    id: str | None = None
    name: str | None = None
