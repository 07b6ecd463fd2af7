"""What the scheduler schedules, and how optional features attach to it.

A request has a sequence for each choice. `scheduler.py` describes a sequence's life.
"""

import sys
from collections.abc import Mapping

from tokenmill.engine.cache import PageTable
from tokenmill.engine.request import Client
from tokenmill.engine.sampling import Sampler
from tokenmill.engine.scheduling.prompt_lookup import NgramIndex
from tokenmill.runtime.batch import Batch, Entry, HiddenRows, Want

_NO_CLIENT = Client()


class Sequence(PageTable):
    """A prompt and the tokens generated after it. `tokens` and `computed` are the PageTable's."""

    def __init__(
        self, tokens: list[int], sampler: Sampler, max_length: int, salts: Mapping[int, int]
    ) -> None:
        super().__init__(tokens, salts)
        self.prompt_length = len(tokens)
        self.max_length = max_length
        """The length, with the prompt, at which the answer is cut off."""
        self.sampler = sampler
        self.want: Want = sampler.want
        """What the runner is to return for one row."""
        self.next_unscored = sys.maxsize
        """The index of the first token that needs a logprob and has none yet."""
        self.hooks: tuple[SequenceHook, ...] = ()
        self.skips_cache = False
        """It takes nothing from the prefix cache that it has not computed itself."""
        self.speculates = True
        self.prompt_index: NgramIndex | None = None
        """For drafts from a long prompt. The choices of a request share it."""
        self.hidden_rows = HiddenRows()
        """For drafts from the model's own head."""

        # For fair queuing.
        self.client = _NO_CLIENT
        self.takes_slot = True
        """False for a companion, which runs in the slot of another sequence of its client.

        The negative prompt of classifier-free guidance is one.
        """
        self.rank = (0, 0)
        """Its order among its client's prompts, lowest first. See `FairQueue.assign_rank`."""
        self.prefill_length = 0
        """How many tokens it had to prefill when it was queued or, later, admitted."""
        self.queued_at = 0
        """When it was queued, on `FairQueue.clock`."""
        self.queued_step = 0
        """When it was queued, in the admission policy's steps."""
        self.computed_before = 0
        """The most tokens that it had computed when it was evicted. 0 if it never was."""

        # For the request's usage.
        self.cached = self.drafted = self.accepted = 0
        self.source_cached: bool | None = None
        """With an encoder: whether its output was cached. None before the first step."""

    @property
    def generated(self) -> int:
        return len(self.tokens) - self.prompt_length

    @property
    def first_wanted(self) -> int:
        """The first row whose scores are needed. It must be computed even if it is cached."""
        return min(self.next_unscored, len(self.tokens)) - 1

    @property
    def reusable(self) -> int:
        """The most tokens that the prefix cache may supply."""
        most = min(self.first_wanted, self.private_from - 1)
        return min(most, self.computed_before) if self.skips_cache else most

    def want_for_chunk(self, start: int, end: int) -> Want:
        """What the runner is to return for a prefill of `tokens[start:end]`."""
        rows = end - max(start, self.first_wanted)
        only_caching = self.next_unscored >= self.max_length == len(self.tokens)  # max_tokens=0
        return self.want._replace(rows=rows) if rows > 0 and not only_caching else Want()


class SequenceHook:
    """An optional feature of a sequence. It overrides the events that it needs.

    They are listed in the order in which they happen, and all run on the engine's thread. The
    implementations are in `engine/features/`.
    """

    def is_ready(self, sequence: Sequence, start: int, end: int) -> bool:
        """Whether `tokens[start:end]` can be prefilled now. If not, this step skips the prompt."""
        return True

    def on_admit(self, sequence: Sequence, batch: Batch) -> None:
        """It has just left the waiting queue and been given pages."""

    def prepare(self, sequence: Sequence, entry: Entry, batch: Batch) -> Entry:
        """Its entry as the runner is to see it, once the whole batch is scheduled.

        Work that must come before the entry is added to `batch`.
        """
        return entry

    def on_commit(self, sequence: Sequence) -> None:
        """Its entry has run, and `computed` is up to date."""

    def on_fork(self, sequence: Sequence, others: list[Sequence]) -> None:
        """Its prompt is computed, and the request's other choices are about to start from it."""

    def on_evict(self, sequence: Sequence) -> None:
        """It is about to lose its pages, and will run again later. `on_release` follows."""

    def on_release(self, sequence: Sequence) -> None:
        """It is about to give up any pages that it has, because it was evicted or has ended."""
