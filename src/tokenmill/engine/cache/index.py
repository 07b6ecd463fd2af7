"""The tree of cached prefixes, with a page for each node.

A page is indexed by its parent page and its own tokens, which identifies its whole prefix. No hash
is involved, so two texts cannot collide. Adapters and media add a salt to the first token that they
affect.
"""

from bisect import bisect_left
from collections.abc import Sequence

from tokenmill.engine.cache.table import Tokens

ROOT = -1
"""The parent of every first page."""


class PrefixTree:
    def __init__(self) -> None:
        self.keys: dict[int, tuple[int, Tokens]] = {}
        """The parent and the tokens of each indexed page."""
        # Sorted by tokens, and no child is a prefix of another, so bisection finds the best match.
        self._children: dict[int, list[tuple[Tokens, int]]] = {}

    def closest(self, parent: int, tokens: Tokens) -> tuple[int, int]:
        """The child of `parent` that matches `tokens` furthest, as (matching tokens, page)."""
        children = self._children.get(parent, [])
        at = bisect_left(children, (tokens,))
        if at < len(children) and children[at][0] == tokens:  # as for all but a prompt's last page
            return len(tokens), children[at][1]
        near = children[max(at - 1, 0) : at + 1]
        return max(
            ((common_prefix_length(tokens, held), page) for held, page in near), default=(0, ROOT)
        )

    def add(self, page: int, parent: int, tokens: Tokens) -> int | None:
        """Index a page. If it extends a partial sibling, return that for the caller to remove."""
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
        """If `parent` has three or more children, the length of their common prefix.

        Two children do not indicate a popular prefix: any chat template that rewrites the last
        answer leaves two.
        """
        children = self._children.get(parent, [])
        return common_prefix_length(children[0][0], children[-1][0]) if len(children) > 2 else None


def parent_of(path: Sequence[int], number: int) -> int:
    """The page before `path[number]`."""
    return path[number - 1] if number else ROOT


def common_prefix_length(ours: Sequence[int], theirs: Sequence[int]) -> int:
    if ours == theirs:
        return len(ours)
    shorter = min(len(ours), len(theirs))
    return next((i for i in range(shorter) if ours[i] != theirs[i]), shorter)
