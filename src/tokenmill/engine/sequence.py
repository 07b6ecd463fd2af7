"""A request as the scheduler sees it: tokens that are known, and tokens that are computed."""

from tokenmill.engine.cache import PageTable
from tokenmill.engine.request import Request, Usage
from tokenmill.engine.sampling import Sampler


class Sequence(PageTable):
    def __init__(self, request: Request, vocab_size: int, context: int) -> None:
        super().__init__(list(request.prompt))
        self.sampler = Sampler(request.sampling, vocab_size)
        self.prompt_length = len(self.tokens)
        most = context if request.max_tokens is None else request.max_tokens
        self.limit = min(self.prompt_length + most, context)
        """The length at which the answer is cut off."""
        self.rank = (0, 0)
        """Its place among the prompts: the lowest is read first."""
        self.reached = 0
        """The most that was computed before a pre-emption."""
        self.cached = self.drafted = self.accepted = 0

    @property
    def generated(self) -> int:
        return len(self.tokens) - self.prompt_length

    def usage(self) -> Usage:
        return Usage(self.prompt_length, self.generated, self.cached, self.drafted, self.accepted)
