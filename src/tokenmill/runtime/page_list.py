"""A sequence's page ids, in a list that lets a step skip what it has seen in an earlier one."""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any


def _counted(method: Callable[..., Any]) -> Any:
    def edit(pages: "PageList", *arguments: Any, **options: Any) -> Any:
        pages.edits += 1
        return method(pages, *arguments, **options)

    return edit


class PageList(list[int]):
    """While `edits` stays the same, the list has only grown at its end.

    Any other sequence of ids may take its place, and is then checked and copied in every step.
    """

    edits = 0
    _checked = 0, 0, 0
    """The edits, the length and the limit at the latest check that passed."""
    _compared: tuple[object, int, int, int] = None, 0, 0, 0
    """At the latest comparison: the other list, the edits of both, and their common length."""

    __setitem__, __delitem__ = _counted(list.__setitem__), _counted(list.__delitem__)
    insert, pop, remove = _counted(list.insert), _counted(list.pop), _counted(list.remove)
    clear, sort, reverse = _counted(list.clear), _counted(list.sort), _counted(list.reverse)
    __imul__ = _counted(list.__imul__)

    def all_below(self, limit: int) -> bool:
        """Whether every id is from 0 to below `limit`. It reads only those that are new."""
        now = self.edits, len(self), limit
        if now != self._checked:
            edits, length, passed = self._checked
            if not _all_below(
                self[length if (edits, passed) == (self.edits, limit) else 0 :], limit
            ):
                return False
            self._checked = now
        return True

    def common_length(self, other: "PageList") -> int:
        """How many ids both start with. It goes on from where the last comparison stopped."""
        last, *edits, length = self._compared
        known = length if last is other.identity and edits == [self.edits, other.edits] else 0
        length = _common_length(self, other, known)
        self._compared = other.identity, self.edits, other.edits, length
        return length

    @cached_property
    def identity(self) -> object:
        """Stands for the list, without keeping it alive."""
        return object()


def common_length(one: Sequence[int], other: Sequence[int]) -> int:
    if isinstance(one, PageList) and isinstance(other, PageList):
        return one.common_length(other)
    return _common_length(one, other, 0)


def _common_length(one: Sequence[int], other: Sequence[int], known: int) -> int:
    end = min(len(one), len(other))
    while known < end and one[known] == other[known]:
        known += 1
    return known


def all_below(pages: Sequence[int], limit: int) -> bool:
    return pages.all_below(limit) if isinstance(pages, PageList) else _all_below(pages, limit)


def _all_below(pages: Sequence[int], limit: int) -> bool:
    return not len(pages) or (min(pages) >= 0 and max(pages) < limit)
