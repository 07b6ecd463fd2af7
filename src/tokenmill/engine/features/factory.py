"""Checks a request's features against the model, and builds sequences with their hooks."""

from collections import Counter
from collections.abc import Sequence as Items
from dataclasses import replace
from typing import NamedTuple

from tokenmill.engine.cache import PageTable
from tokenmill.engine.cache.layouts import KeyLayout, SelfExtend, Shift
from tokenmill.engine.cache.table import salt_of, scope_of
from tokenmill.engine.features.adapters import AdapterHook, AdapterInfo, active_adapters
from tokenmill.engine.features.cache_reuse import CacheReuseHook, ReuseSources
from tokenmill.engine.features.media import MediaEncoder, MediaHook
from tokenmill.engine.features.moved_keys import MovedKeysHook
from tokenmill.engine.request import EncoderSource, MediaSpan, Request, Scales
from tokenmill.engine.sampling import Sampler
from tokenmill.engine.scheduling.draft_head import HiddenRowsHook
from tokenmill.engine.scheduling.scheduler import Scheduler
from tokenmill.engine.scheduling.sequence import Sequence
from tokenmill.errors import ContextLengthError, RequestError
from tokenmill.runtime.batch import PAGE_TOKENS, Adapting, Runner, pages_for
from tokenmill.text import Tokenizer

_UNLIMITED = 1 << 62


class SequenceSpec(NamedTuple):
    """Everything that a sequence's keys and values depend on. See the fields of `Sequence`."""

    tokens: Items[int]
    max_length: int
    salts: dict[int, int]
    scope: int
    adapters: Items[Adapting] = ()
    spans: Items[MediaSpan] = ()
    source: EncoderSource | None = None
    layout: KeyLayout | None = None


class SequenceFactory:
    """Its methods may be called on any thread."""

    def __init__(
        self,
        runner: Runner,
        tokenizer: Tokenizer,
        scheduler: Scheduler,
        media: MediaEncoder,
        adapters: Items[AdapterInfo],
        *,
        has_encoder: bool,
    ) -> None:
        self._runner, self._tokenizer, self._context = runner, tokenizer, scheduler.cache.context
        self._scheduler, self._media = scheduler, media
        self._reuse = ReuseSources(scheduler.cache)
        self._adapters, self._has_encoder = adapters, has_encoder
        self._pages = runner.pages  # A closed runner has none.

    def specs(self, request: Request, tenant: str = "") -> list[SequenceSpec]:
        """The spec for a request's prompt and, with guidance, a second for its negative prompt."""
        self._check_media(request)
        self._check_moves(request)
        prompts = [request.prompt]
        if request.cfg_scale > 1:
            prompts.append(request.negative_prompt or request.prompt[-1:])
        context, longest = self._context, max(map(len, prompts))
        if request.source:
            pages = self._pages - pages_for(request.source.length)
            context = min(context, pages * PAGE_TOKENS)
        shifts = request.context_shift and request.grp_attn_n == 1
        if longest >= context and not (shifts and request.session):
            raise ContextLengthError(longest, context)
        room = _UNLIMITED if shifts else context - longest
        room = room if request.max_tokens is None else min(room, request.max_tokens)
        layouts = self._shifts(request, prompts, context) if shifts else None
        width, factor = request.grp_attn_w, request.grp_attn_n
        extend = SelfExtend(width, width, factor) if factor > 1 else None
        scope = scope_of(tenant, request.cache_salt)
        return [
            self._spec(request, ids, len(ids) + room, scope, layouts[n] if layouts else extend)
            for n, ids in enumerate(prompts)
        ]

    def prefill_only_spec(self, tokens: Items[int], scales: Scales, scope: int = 0) -> SequenceSpec:
        """The spec for a text from which nothing is generated."""
        adapters = active_adapters(self._adapters, scales, tokens)
        return SequenceSpec(
            tokens, len(tokens) + 1, dict(self._salts(scope, adapters)), scope, adapters
        )

    def build(self, spec: SequenceSpec, tokens: list[int], sampler: Sampler) -> Sequence:
        """A sequence with the hooks that it needs. `tokens` is its own copy of the spec's."""
        sequence = Sequence(tokens, sampler, spec.max_length, spec.salts)
        sequence.scope = spec.scope
        if self._runner.head:
            sequence.hooks += (HiddenRowsHook(),)
        if spec.adapters:
            sequence.hooks += (AdapterHook(spec.adapters),)
        if spec.spans or spec.source:
            cache = self._scheduler.cache
            sequence.hooks += (MediaHook(self._media, cache, spec.spans, spec.source),)
        if spec.spans:
            sequence.media_end = spec.spans[-1].end
            sequence.bidirectional = [range(s.start, s.end) for s in spec.spans if s.bidirectional]
        if source := spec.source:
            # Each output row depends on the whole input, so the pages are keyed by its hash alone.
            blanks = [0] * (pages_for(source.length) * PAGE_TOKENS)
            salt = spec.scope + salt_of("encoded", source.key)
            sequence.encoder_table = PageTable(blanks, {0: salt})
        if spec.layout and spec.layout.first <= spec.max_length:
            sequence.layout, sequence.private_from = spec.layout, spec.layout.first
            sequence.hooks += (MovedKeysHook(self._scheduler, spec.layout),)
        return sequence

    def allow_cache(self, sequence: Sequence, request: Request, *, first_choice: bool) -> None:
        """Set what a sequence may take from earlier requests.

        Later choices get their prompt from the first, through the cache, whatever the request says.
        Their negative sequences do not start from the first's, so those may use a session too.
        """
        sequence.skips_cache = first_choice and not request.cache_prompt
        if sequence.skips_cache or (sequence.takes_slot and not first_choice):
            return
        if request.cache_reuse and not request.spans:  # One image's placeholders match any other's.
            sequence.hooks = (CacheReuseHook(self._reuse, request.cache_reuse), *sequence.hooks)
        if request.session:
            request.session.resume(sequence, sequence.first_wanted)

    def _spec(
        self,
        request: Request,
        tokens: Items[int],
        length: int,
        scope: int,
        layout: KeyLayout | None,
    ) -> SequenceSpec:
        adapters = active_adapters(self._adapters, request.lora, tokens)
        spans = request.spans if tokens is request.prompt else _shared_spans(request, tokens)
        salts = self._salts(scope, adapters)
        for span in spans:
            salts[span.start] += salt_of("span", span.key, span.length, span.positions, span.extent)
            salts[span.start] += salt_of("bidirectional") if span.bidirectional else 0
        if request.source:
            salts[0] += salt_of("source", request.source.key)
        if request.cache_reuse:
            salts[0] += salt_of("approximate")
        return SequenceSpec(
            tokens, length, dict(salts), scope, adapters, spans, request.source, layout
        )

    def _salts(self, scope: int, adapters: Items[Adapting]) -> Counter[int]:
        salts = Counter({0: scope} if scope else {})
        for index, scale, start in adapters:
            salts[start] += salt_of("adapter", index, self._adapters[index].fingerprint, scale)
        return salts

    def _shifts(self, request: Request, prompts: list[Items[int]], context: int) -> list[Shift]:
        """The context shift for each prompt.

        With guidance, both sequences must shift before the same token of the answer, and by the
        same amount.
        """
        keep = len(request.prompt) if request.n_keep < 0 else request.n_keep
        longest, bounds = max(map(len, prompts)), []
        for prompt in prompts:
            # A special token that opens the prompt is an attention sink, and must be kept.
            opening = int(not self._tokenizer.token_bytes(prompt[0]))
            own = max(keep + len(prompt) - len(request.prompt), opening)
            bounds.append((context - longest + len(prompt), own))
        free = min(size - own for size, own in bounds)
        if free < 1:
            raise RequestError(
                f"n_keep ({keep}) leaves nothing to drop from the context of {context} tokens"
                if keep >= context
                else "negative_prompt and the prompt differ too much in length to shift together"
            )
        step = min(request.n_discard, free) or max(free // 2, 1)
        return [Shift(size, step, own) for size, own in bounds]

    def _check_media(self, request: Request) -> None:
        source = request.source
        if request.spans and not self._runner.embedding_width:
            raise RequestError("this model takes no media or embeddings in its prompt")
        for span in request.spans:
            if span.bidirectional and span.length > (most := self._runner.bidirectional_rows):
                raise RequestError(f"a picture may have {most} tokens, and not {span.length}")
        if self._has_encoder != (source is not None):
            does = "needs an input for its" if self._has_encoder else "has no"
            raise RequestError(f"this model {does} encoder")
        if source and source.length > self._runner.cross_context:
            raise ContextLengthError(source.length, self._runner.cross_context + 1)
        if source and request.cfg_scale > 1:
            raise RequestError("cfg_scale cannot be used with an encoder-decoder model")

    def _check_moves(self, request: Request) -> None:
        """Refuse the features that move cached keys, if this model's keys cannot be moved."""
        asked = {
            "self-extend (grp_attn_n)": request.grp_attn_n > 1,
            "context_shift": request.context_shift,
            "cache_reuse": request.cache_reuse,
        }
        if not (name := next((name for name, on in asked.items() if on), None)):
            return
        runner = self._runner
        obstacles = {
            "has recurrent layers": runner.states,
            "has layers with a sliding window": runner.window,
            "does not place tokens by RoPE alone": not runner.movable or self._has_encoder,
            "reads pictures in both directions": any(s.bidirectional for s in request.spans),
            "gives media positions of their own": any(
                span.positions or span.extent for span in request.spans
            ),
        }
        if reason := next((reason for reason, there in obstacles.items() if there), None):
            hint = ". A long conversation can go on with truncate" * (name == "context_shift")
            raise RequestError(f"{name} cannot be used with this model, which {reason}{hint}")


def _shared_spans(request: Request, negative: Items[int]) -> list[MediaSpan]:
    """The prompt's spans that lie in a suffix which the negative prompt shares, moved there."""
    offset = len(negative) - len(request.prompt)
    return [
        replace(span, start=span.start + offset)
        for span in request.spans
        if span.start + offset >= 0
        and negative[span.start + offset :] == request.prompt[span.start :]
    ]
