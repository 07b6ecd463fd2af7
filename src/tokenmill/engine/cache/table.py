"""One sequence's place in a cache."""

from tokenmill.backends.batch import PAGE_TOKENS


class PageTable:
    def __init__(self, tokens: list[int]) -> None:
        self.tokens = tokens
        """The tokens that are known. A draft is not among them until it is accepted."""
        self.computed = 0
        """How many of them the cache holds."""
        self.pages: list[int] = []
        """Empty unless the table is seated in a cache."""
        self.sealed = 0
        """The leading pages that are full and indexed. Only those are ever shared."""
        self.marks: set[int] = set()
        """The lengths at which another sequence is likely to leave this one."""

        self.window_pages: list[int] = []
        self.passed = 0
        """The leading window pages that are out of sight, and no longer held."""

        self.state = 0
        """The slot that the table alone writes."""
        self.snapshot: int | None = None
        """If set, the state after `computed` tokens is in this slot, and not in `state`."""
        self.saved = 0
        """The length at the latest snapshot."""
        self.saves: dict[int, int] = {}
        """For the rows under way: the slot that gets the state at each length, in rising order."""


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_TOKENS)
