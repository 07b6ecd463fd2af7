"""The engine as other threads see it: submit requests, reach the cache, read the statistics."""

import atexit
import copy
import threading
import weakref
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator
from collections.abc import Sequence as Items
from functools import cached_property, partial

from tokenmill.engine import footprint
from tokenmill.engine.cache import CacheManager, CachePiece
from tokenmill.engine.cache.prefix import CacheTier, Prefix
from tokenmill.engine.cache.table import scope_of
from tokenmill.engine.cache.transfer import BYTES_PER_CALL, CacheTransfer
from tokenmill.engine.delta import DeltaCallback
from tokenmill.engine.embedding import DecoderRowsTask, EncoderBatcher, EncoderTask, RowsCallback
from tokenmill.engine.features.adapters import AdapterInfo
from tokenmill.engine.features.factory import SequenceFactory
from tokenmill.engine.features.media import MediaEncoder
from tokenmill.engine.generation.factory import ChoiceFactory, check_tokens
from tokenmill.engine.generation.task import GenerationTask
from tokenmill.engine.loop import EngineLoop, EngineTask
from tokenmill.engine.request import Client, Request, RowsRequest
from tokenmill.engine.sampling import Sampler
from tokenmill.engine.scheduling.draft_cost import DraftCost
from tokenmill.engine.scheduling.draft_head import HeadDrafter
from tokenmill.engine.scheduling.draft_model import DraftModel
from tokenmill.engine.scheduling.drafter import Drafter
from tokenmill.engine.scheduling.scheduler import Scheduler
from tokenmill.engine.scheduling.sequence import Sequence
from tokenmill.engine.scheduling.speculation import Speculator
from tokenmill.engine.scheduling.step_time import StepTimeModel
from tokenmill.engine.stats import Stats
from tokenmill.errors import ContextLengthError, EngineError, ModelError, RequestError
from tokenmill.graph.tensor import Bytes, Floats
from tokenmill.options import Sampling
from tokenmill.runtime.batch import PAGE_TOKENS, Batch, Entry, Kind, Runner, Scores, Want
from tokenmill.runtime.encoder import Encoder
from tokenmill.text import Tokenizer

Cancel = Callable[[], None]
"""Ends a request as "cancelled", unless it has ended. Any thread may call it at any time."""


class Engine:
    """Serves any number of requests on one thread. Closing it closes its runners and encoder."""

    def __init__(
        self,
        runner: Runner | None,
        tokenizer: Tokenizer,
        end_tokens: Iterable[int],
        *,
        speculate: bool = True,
        draft: Runner | None = None,
        adapters: Items[AdapterInfo] = (),
        encoder: Encoder | None = None,
        parallel: int | None = None,
        fingerprint: Callable[[], str] | None = None,
        suppressed_tokens: Collection[int] = (),
    ) -> None:
        """`parallel` is the most sequences that run at once. `fingerprint` hashes the weights."""
        if draft and not speculate:
            raise ModelError("a draft model is of no use with speculation turned off")
        if draft and encoder:
            raise ModelError("a model with an encoder cannot have a draft model")
        if parallel is not None and not (type(parallel) is int and parallel > 0):
            raise ModelError(f"parallel must be a whole number of at least 1: {parallel!r}")
        closers = [part.close for part in (runner, draft, encoder) if part]
        self._has_decoder = runner is not None
        self._runner = runner = runner or _EmptyRunner()
        self._tokenizer, self._fingerprint, ends = tokenizer, fingerprint, frozenset(end_tokens)
        self._cache = CacheManager(runner, ends)
        self._transfer = CacheTransfer(self._cache, runner)
        self.context = self._cache.context
        self.tier: CacheTier | None = None

        step_time = StepTimeModel(min_chunk=runner.min_chunk)
        cost = DraftCost(step_time)
        drafter: Drafter | None = None
        if draft:
            _check_draft(draft, runner, tokenizer)
            drafter = DraftModel(draft, ends, cost, runner.vocab_size)
        elif runner.head:
            drafter = HeadDrafter(runner.head, self._cache, cost)
        speculator = Speculator(step_time, cost, drafter) if speculate else None
        self._scheduler = Scheduler(self._cache, runner.max_rows, step_time, speculator, parallel)

        media, totals = MediaEncoder(runner, encoder, self._cache), Stats()
        self._sequences = SequenceFactory(
            runner, tokenizer, self._scheduler, media, adapters, has_encoder=bool(encoder)
        )
        self._choices = ChoiceFactory(
            self._sequences,
            tokenizer,
            runner.vocab_size,
            ends,
            suppressed_tokens,
            speculate=speculate,
        )
        self._batcher = EncoderBatcher(encoder, totals) if encoder else None
        self._loop = EngineLoop(
            runner, self._scheduler, step_time, media, self._batcher, totals, closers
        )
        atexit.register(self.close)  # so that no kernel is running when memory is unmapped

    def submit(
        self, request: Request, callback: DeltaCallback, client: Client | None = None
    ) -> Cancel:
        """Queue a request. `callback` gets its deltas, or an error in place of the last.

        The callback runs on the engine's thread, so it should only hand the delta over. If it
        raises, the request is dropped. If it returns a `Future`, the choice gives up its slot until
        that is done. It may also return a `Wake`. With no `client`, the request is a client of its
        own, of the default tenant.
        """
        self._check_decoder()
        self._loop.check_open()
        client = client or Client()
        size = footprint.of_request(request, self._runner.vocab_size)
        with client.memory.reserve(size, "its prompts and choices").released_on_error() as memory:
            choices = self._choices.build(request, client.tenant)
            task = GenerationTask(request, choices, callback, client, memory, self._loop, self.tier)
            return self._post(task)

    def check(self, request: Request, client: Client | None = None) -> None:
        """Raise the error that `submit` would for an invalid request, and queue nothing."""
        self._check_decoder()
        self._choices.build(request, client.tenant if client else "")

    def submit_rows(
        self, request: RowsRequest, callback: RowsCallback, client: Client | None = None
    ) -> Cancel:
        """Queue a request for the encoder's output or, with no encoder, for a decoder's rows.

        `callback` is called once: with a result for each input, or with an error. Cancelling gives
        an error too.
        """
        if not request.inputs:
            raise RequestError("there is no input")
        client = client or Client()
        self._sequences.prefill_only_spec((), request.lora)  # This checks the adapters.
        if self._batcher:
            if any(request.lora.values()):
                raise RequestError("lora cannot be used with an encoder")
            return self._post(EncoderTask(request, callback, client, self._batcher))
        if request.logits_from is None and not self._runner.hidden_width:
            raise RequestError("this model gives no embeddings")
        for given in request.inputs:
            if not len(given.tokens):
                raise RequestError("an input is empty")
            if len(given.tokens) > self.context:
                raise ContextLengthError(len(given.tokens), self.context + 1)
            check_tokens("", given.tokens, self._runner.vocab_size)
        unused = Sampler(Sampling(temperature=0), self._runner.vocab_size, self._tokenizer, [])
        scope = scope_of(client.tenant, request.cache_salt)
        make = partial(self._input_sequence, request, scope, unused)
        return self._post(DecoderRowsTask(request, callback, client, self._loop, make))

    def max_answer_length(self, request: Request) -> int:
        """How many tokens an answer can have before the context is full."""
        spec, length = self._sequences.specs(request)[0], len(request.prompt)
        if spec.layout and spec.layout.capacity <= self.context:
            return spec.layout.next_move(length) - length
        negative = len(request.negative_prompt or ()) if request.cfg_scale > 1 else 0
        return self.context - max(length, negative)

    @cached_property
    def layout(self) -> str:
        """Engines with equal layouts can restore each other's pieces."""
        if not self._fingerprint:
            raise ModelError("the cache of a model with no fingerprint cannot be kept")
        return f"{self._fingerprint()} {self._runner.layout}"

    def prefix(self, request: Request, answer_tokens: Items[int] = ()) -> Prefix:
        """The cache key of a request's prompt followed by `answer_tokens`, without a tenant."""
        salts = self._sequences.specs(request)[0].salts
        return Prefix((*request.prompt, *answer_tokens), salts, request.session)

    def cached_length(self, prefix: Prefix) -> int:
        """How many of a prefix's tokens are cached. A step in progress may change that."""
        return self._cache.find(prefix.table(), len(prefix.tokens)).length

    def export(self, prefix: Prefix, start: int = 0) -> Iterator[CachePiece]:
        """Copy out what is cached of a prefix, and its session. `start` is at a page boundary.

        It is copied a little at a time between steps, and ends early if the rest is evicted or the
        engine closes.
        """
        table = prefix.table()
        try:
            while pieces := self._loop.call(partial(self._transfer.read, table, start)):
                yield from pieces
                start = -(-pieces[-1].end // PAGE_TOKENS) * PAGE_TOKENS
                if start != pieces[-1].end:
                    break
        except EngineError:
            if not self._loop.closed:
                raise
        if prefix.session:
            yield from prefix.session.pieces()

    def restore(self, prefix: Prefix, pieces: Iterable[CachePiece]) -> int:
        """Load exported pieces as far as there is room, and return how many tokens are now cached.

        `pieces` is read on the caller's thread. One that does not fit the model is a ValueError.
        """
        table, swapped, fits = prefix.table(), [], True
        pending: list[CachePiece] = []
        size = 0
        for piece in pieces:
            if piece.kind.startswith("swapped"):
                swapped.append(piece)
            elif fits:
                pending.append(piece)
                if (size := size + len(piece.data)) >= BYTES_PER_CALL:
                    fits = self._loop.call(partial(self._transfer.write, table, pending))
                    pending, size = [], 0
            elif not prefix.session:
                break
        if pending:
            self._loop.call(partial(self._transfer.write, table, pending))
        if not (prefix.session and swapped):
            return self.cached_length(prefix)
        prefix.session.restore(swapped, self._runner.slot_bytes("page"))
        return max(self.cached_length(prefix), prefix.session.longest(table))

    def erase(self, prefix: Prefix) -> int:
        """Remove a prefix from the cache, except what others use. Return the tokens removed."""
        return self._loop.call(partial(self._transfer.erase, prefix.table()))

    def stats(self) -> Stats:
        scheduler, cache = self._scheduler, self._cache
        stats = copy.deepcopy(self._loop.totals)
        stats.running = len(scheduler.decoding) + len(scheduler.prefilling) + len(scheduler.paused)
        stats.running += len(self._loop.encoder_tasks)
        stats.waiting = len(self._loop.arrivals) + scheduler.waiting.size
        stats.pages_in_use = len(cache.pool.ref_counts)
        stats.window_pages_in_use = len(cache.windows.pool.ref_counts) if cache.windows else 0
        stats.states_in_use = len(cache.states.pool.ref_counts) if cache.states else 0
        stats.preemptions = scheduler.preemptions
        return stats

    @property
    def busy(self) -> bool:
        return self._scheduler.busy

    @property
    def alive(self) -> bool:
        return not self._loop.closed and self._loop.thread.is_alive()

    def close(self) -> None:
        """End every request with an EngineError, once the present step is over."""
        tier, self.tier = self.tier, None
        if threading.current_thread() is self._loop.thread:
            self._loop.close()
            if tier:  # Closing it waits for exports, which need this thread.
                threading.Thread(target=tier.close, name="tokenmill-closing").start()
            return
        try:
            if tier:
                tier.close()
        finally:
            self._loop.close()
            atexit.unregister(self.close)

    def _post(self, task: EngineTask) -> Cancel:
        self._loop.post(task)
        # Cancelling takes no lock, so a finalizer may do it. It need not wake the engine's thread,
        # which is stepping or polling for as long as the request lives.
        return partial(_cancel, self._loop.cancels, weakref.ref(task))

    def _check_decoder(self) -> None:
        if not self._has_decoder:
            raise RequestError("this model cannot generate text: it has no decoder")

    def _input_sequence(
        self, request: RowsRequest, scope: int, sampler: Sampler, index: int
    ) -> Sequence:
        tokens = list(request.inputs[index].tokens)
        spec = self._sequences.prefill_only_spec(tokens, request.lora, scope)
        sequence = self._sequences.build(spec, tokens, sampler)
        sequence.want = Want(1, hidden=request.logits_from is None)
        if not request.last_only:
            sequence.next_unscored = (request.logits_from or 0) + 1  # This asks for the rows.
        return sequence


def _cancel(cancels: deque[EngineTask], reference: weakref.ref[EngineTask]) -> None:
    """The task is held weakly, so that the memory of one that has ended is freed."""
    if task := reference():
        cancels.append(task)


def _check_draft(draft: Runner, target: Runner, tokenizer: Tokenizer) -> None:
    """The two vocabularies may differ only in the padding that follows the tokenizer's."""
    sizes = draft.vocab_size, target.vocab_size
    if sizes[0] != sizes[1] and min(sizes) < tokenizer.vocab_size:
        raise ModelError(
            f"the draft model has a vocabulary of {draft.vocab_size} tokens, "
            f"but the model has {target.vocab_size}"
        )


class _EmptyRunner(Runner):
    """The runner of a model that is only an encoder. It has no room, so it never gets a batch."""

    vocab_size = context = max_rows = pages = window = window_pages = states = memory_bytes = 0
    adapters = embedding_width = hidden_width = cross_context = cross_width = 0
    bidirectional_rows = 0
    summary = layout = ""
    movable = False
    head = None

    def run(self, batch: Batch) -> list[list[Scores]]:
        raise ValueError("this model has no decoder")

    def prefill_bidirectional(self, entry: Entry) -> Iterator[bool]:
        raise ValueError("this model has no decoder")

    def hidden(self, entry: int) -> Floats:
        raise ValueError("this model has no decoder")

    def slot_bytes(self, kind: Kind) -> int:
        return 0

    def read(self, kind: Kind, slot: int, tokens: int = PAGE_TOKENS) -> Bytes:
        raise ValueError("this model has no cache")

    def write(self, kind: Kind, slot: int, data: Bytes | bytes) -> None:
        raise ValueError("this model has no cache")

    def close(self) -> None:
        pass
