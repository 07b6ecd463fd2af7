"""A choice as the scheduler sees it: tokens that are known, and tokens that are computed."""

import sys

from tokenmill.backends.batch import Want
from tokenmill.engine.cache import PageTable
from tokenmill.engine.sampling import Sampler


class Sequence(PageTable):
    def __init__(self, tokens: list[int], sampler: Sampler, limit: int) -> None:
        super().__init__(tokens)
        self.sampler = sampler
        self.want: Want = sampler.want
        """For one row."""
        self.prompt_length = len(tokens)
        self.limit = limit
        """The length at which the answer is cut off."""
        self.unscored = sys.maxsize
        """The place of the first token that needs a logprob and has none yet."""
        self.rank = (0, 0)
        """Its place among the prompts: the lowest is read first."""
        self.reached = 0
        """The most that was computed before a pre-emption."""
        self.cached = self.drafted = self.accepted = 0

    @property
    def generated(self) -> int:
        return len(self.tokens) - self.prompt_length

    @property
    def first_wanted(self) -> int:
        """The first row whose scores are needed. It must be computed, whatever is cached."""
        return min(self.unscored, len(self.tokens)) - 1
