"""The tree of cached prefixes.

A page is indexed under the page before it and its own tokens, so its key chains the whole
prefix, and with no hash in the chain no two texts can collide. Adapters and media add a salt to
the first token that they affect.
"""

from bisect import bisect_left
from collections.abc import Sequence

from tokenmill.engine.cache.table import Tokens

ROOT = -1
"""The parent of every first page."""


class Index:
    def __init__(self) -> None:
        self.keys: dict[int, tuple[int, Tokens]] = {}
        # Sorted, and no child starts with another: the closest match is a bisection away.
        self._children: dict[int, list[tuple[Tokens, int]]] = {}

    def closest(self, parent: int, tokens: Tokens) -> tuple[int, int]:
        """How many of `tokens` the best child of `parent` starts with, and that child."""
        children = self._children.get(parent, [])
        at = bisect_left(children, (tokens,))
        near = children[max(at - 1, 0) : at + 1]
        return max(((common(tokens, held), page) for held, page in near), default=(0, ROOT))

    def add(self, page: int, parent: int, tokens: Tokens) -> int | None:
        """Returns the partial page that this one continues, if any, for the caller to remove."""
        children = self._children.setdefault(parent, [])
        at = bisect_left(children, (tokens,))
        children.insert(at, (tokens, page))
        self.keys[page] = parent, tokens
        if at and tokens[: len(children[at - 1][0])] == children[at - 1][0]:
            return children[at - 1][1]
        return None

    def remove(self, page: int) -> None:
        parent, tokens = self.keys.pop(page)
        children = self._children[parent]
        del children[bisect_left(children, (tokens,))]
        if not children:
            del self._children[parent]

    def children(self, parent: int) -> list[int]:
        return [page for _, page in self._children.get(parent, [])]

    def fork(self, parent: int) -> int | None:
        """If three or more pages follow `parent`, how many tokens they all start with.

        Two prove little: they are left by any template that rewrites the last answer.
        """
        children = self._children.get(parent, [])
        return common(children[0][0], children[-1][0]) if len(children) > 2 else None


def parent_of(path: Sequence[int], number: int) -> int:
    return path[number - 1] if number else ROOT


def common(ours: Sequence[int], theirs: Sequence[int]) -> int:
    if ours == theirs:
        return len(ours)
    shorter = min(len(ours), len(theirs))
    return next((i for i in range(shorter) if ours[i] != theirs[i]), shorter)
