"""Fits the context and the caches into memory, beside the weights or the most used of them."""

import logging
from bisect import bisect_right
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

from tokenmill.errors import ModelError
from tokenmill.graph import Attention, CrossNetwork, Network
from tokenmill.graph.draft_head import draft_head_of
from tokenmill.runtime import host
from tokenmill.runtime.batch import pages_for
from tokenmill.runtime.options import RunnerOptions

log = logging.getLogger(__name__)

_OVERHEAD = 2**28  # the interpreter and the activations
_LEAST_CONTEXT = 512
_CHUNK_TOKENS = 512  # While a prompt is read, window pages hold its next rows too.
_CACHED_CONTEXTS, _CONTEXTS_ON_A_CARD = 8, 128
"""By default the cache holds this many full contexts, if a quarter of the spare memory does.

A card serves more users, and has nothing else to do with its memory: there it may take half.
"""
GPU_CONTEXT, GPU_CONTEXT_SHARE = 16384, 0.75
"""To reach this context, a GPU's cache may take this share of the spare memory. The rest is for
more window pages and recurrent states."""
_ONE_CHAT = 16
"""Windows, or states, that let a chat keep all that it may return to, and draft as well."""
_MOST_WINDOWS, _MOST_STATES = 64, 128
_LEAST_EXPERT_ROOM = 2**26
"""The memory that experts need, if they are read from disk: or a sixteenth of them, if less."""


class Footprint(NamedTuple):
    """Bytes, over all layers. A kind of cache that the model lacks has 0."""

    weights: int
    page: int
    window_page: int = 0
    state: int = 0

    def caches(self, size: "CacheSize") -> int:
        paged = size.pages * self.page + size.window_pages * self.window_page
        return paged + size.states * self.state


class CacheSize(NamedTuple):
    """The fields of `Runner` that have the same names."""

    context: int
    pages: int
    window: int = 0
    window_pages: int = 0
    states: int = 0


class MemoryLimit(NamedTuple):
    """A device's bytes, and what each replica needs of them beside its weights and caches."""

    memory: int
    overhead: int = _OVERHEAD
    integrated: bool = False
    """Whether it is a GPU that takes them from the host's RAM."""


def _spare(options: RunnerOptions, weights: int, limit: MemoryLimit | None) -> tuple[int, int]:
    """The bytes that there are, and those that are left beside the weights."""
    memory, each, _ = limit or MemoryLimit(host.usable_memory())
    overhead = each * options.replica[1]
    if options.memory and options.memory < memory - overhead:
        return options.memory, options.memory - weights
    return memory, memory - weights - overhead


def _subject(options: RunnerOptions) -> str:
    return f"the model's part on {options.device}" if options.placement.layers else "the model"


def check_weights(options: RunnerOptions, weights: int, limit: MemoryLimit | None = None) -> None:
    """For a model that has no cache."""
    memory, spare = _spare(options, weights, limit)
    if spare < 0:
        raise ModelError(
            f"{_subject(options)} needs {(memory - spare) / 1e9:.2f} GB of memory, but there is "
            f"{memory / 1e9:.2f} GB. Choose fewer bits per weight"
        )


def size_memory(
    options: RunnerOptions,
    network: Network,
    footprint: Footprint,
    experts: int,
    limit: MemoryLimit | None = None,
) -> tuple[CacheSize, int]:
    """The caches, and how many of the `experts` bytes among the weights stay in memory.

    All stay if they can. Otherwise the caches are sized within half of what the other weights
    leave, or within more if the context needs it, and the experts get what the caches do not take.
    """
    others = footprint.weights - experts

    def beside(room: int) -> CacheSize:
        return size_cache(options, network, footprint._replace(weights=others + room), limit)

    try:
        return beside(experts), experts
    except ModelError:
        if not experts:
            raise
    least, (_, left) = min(_LEAST_EXPERT_ROOM, experts // 16), _spare(options, others, limit)
    size = None
    with suppress(ModelError):
        size = beside(max(left // 2, least))
    size = size or beside(least)
    # An eighth is left for a draft model and a tower, and some of the rest for other programs.
    caches = footprint.caches(size) * options.replica[1]
    room = max(min(left - left // 8, host.available_memory() - others) - caches, least)
    if not options.replica[0]:
        log.warning(
            "The model is larger than memory. Of its %.1f GB of experts, the most used %.1f GB "
            "stay in memory, and the others are read from disk as they are needed.",
            *(experts / 1e9, room / 1e9),
        )
    return size, room


def one_sequence(options: RunnerOptions, network: Network, tokens: int) -> CacheSize:
    """The pages that a sequence of so many tokens needs."""
    cross = network.cross_context if isinstance(network, CrossNetwork) else 0
    window = max((c.window for c in network.caches if isinstance(c, Attention)), default=0)
    if window and (head := draft_head_of(network)) and not head.has_cache:
        window += 1  # Such a head attends from one position before the decoder's next row.
    chunk = max(_CHUNK_TOKENS, options.bidirectional.rows if options.bidirectional else 0)
    pages = pages_for(tokens)
    window_pages = min(pages, _window_span(window) + pages_for(chunk)) if window else 0
    return CacheSize(tokens, pages + pages_for(cross), window, window_pages)


def _window_span(window: int) -> int:
    """The most pages that one token sees."""
    return pages_for(window - 1) + 1


def tightest(options: RunnerOptions, network: Network, sizes: Sequence[CacheSize]) -> CacheSize:
    """A slot has the same id on every device, so the tightest memory decides how many there are."""
    size = CacheSize(*(min(filter(None, each), default=0) for each in zip(*sizes, strict=True)))
    context, trained = size.context, network.trained_context
    if context > trained:
        log.warning("The context of %d tokens is past the trained %d.", context, trained)
    elif context < trained and not options.context:
        log.warning("Memory limits the context to %d of the trained %d tokens.", context, trained)
    return size


def size_cache(
    options: RunnerOptions, network: Network, footprint: Footprint, limit: MemoryLimit | None = None
) -> CacheSize:
    """Says how much memory is needed, if not even one sequence fits."""
    memory, left = _spare(options, footprint.weights, limit)
    replicas = options.replica[1]
    spare = left // replicas
    trained, cost = network.trained_context, footprint.caches
    cross = network.cross_context if isinstance(network, CrossNetwork) else 0

    def sequence(tokens: int) -> CacheSize:
        return one_sequence(options, network, tokens)._replace(states=min(footprint.state, 1))

    def longest(room: int) -> int:
        return bisect_right(range(1, trained + 1), room, key=lambda n: cost(sequence(n)))

    # An integrated GPU takes its whole cache from other programs' RAM at once, used or not.
    integrated = limit and limit.integrated
    fitting = longest(spare // (8 if integrated else 2))
    if options.on_card:
        fitting = max(fitting, min(longest(int(GPU_CONTEXT_SHARE * spare)), GPU_CONTEXT))
    context = options.context or min(trained, options.cache_tokens or max(fitting, _LEAST_CONTEXT))
    tokens = max(context, options.cache_tokens or 0)
    size = sequence(tokens)._replace(context=context)
    if cost(size) > spare:
        raise ModelError(
            f"{_subject(options)} needs {(memory - left + cost(size) * replicas) / 1e9:.1f} GB "
            f"of memory, but there is {memory / 1e9:.1f} GB: the weights need "
            f"{footprint.weights / 1e9:.1f} GB and a cache of {tokens} tokens "
            f"{cost(size) / 1e9:.1f} GB{' in each replica' * (replicas > 1)}. "
            "Choose a smaller context or fewer bits per weight"
        )

    def grown(count: int, each: int, *, enough: int, most: int) -> int:
        """Up to `enough` out of a quarter of the spare memory, or `most` out of an eighth."""
        each = max(each, 1)
        wanted = max(min(enough, spare // 4 // each), min(most, spare // 8 // each))
        return max(count, min(wanted, count + (spare - cost(size)) // each))

    if footprint.state:
        states = grown(size.states, footprint.state, enough=_ONE_CHAT, most=_MOST_STATES)
        size = size._replace(states=states)
    if not options.cache_tokens:
        pages = pages_for(max(_CACHED_CONTEXTS, options.parallel or 0) * (context + cross))
        enough = 0 if integrated and not options.parallel else pages
        size = size._replace(pages=grown(size.pages, footprint.page, enough=enough, most=pages))
        if options.on_card and not integrated and footprint.page:  # 0 if every layer has a window
            pages = pages_for(_CONTEXTS_ON_A_CARD * (context + cross))
            most = size.pages + (spare // 2 - cost(size)) // footprint.page
            size = size._replace(pages=max(size.pages, min(pages, most)))
    if size.window:
        span = _window_span(size.window)
        enough, most = _ONE_CHAT * span, _MOST_WINDOWS * span
        pages = grown(size.window_pages, footprint.window_page, enough=enough, most=most)
        size = size._replace(window_pages=min(pages, size.pages))
    return size
