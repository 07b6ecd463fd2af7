"""Inputs that must be encoded first: media in a prompt, and an encoder-decoder model's source.

They are encoded on demand, since the prefix cache often makes that unnecessary. When a prompt's
next chunk needs one, `MediaHook` reports that it is not ready. The scheduler skips the prompt, and
after the step the loop has `MediaEncoder` encode what was missing.

A span may take far longer than a step. So it is encoded in slices, as many after each step as there
is time for. If its tokens attend to each other, the decoder then prefills it in the same way.
"""

from collections import OrderedDict
from collections.abc import Callable, Generator
from collections.abc import Sequence as Items
from functools import partial
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from tokenmill.engine.cache import CacheManager
from tokenmill.engine.request import EncoderSource, MediaSpan
from tokenmill.engine.scheduling.sequence import Sequence, SequenceHook
from tokenmill.errors import DeviceError, RequestError
from tokenmill.graph.tensor import Floats
from tokenmill.runtime.batch import Batch, Cross, Entry, Runner, Want
from tokenmill.runtime.encoder import Encoder, Input
from tokenmill.runtime.slices import Slices

_CACHE_BYTES = 64 << 20
_MAX_SOURCE_ROWS = 512
"""Short sources are encoded together, up to this many rows."""

_Encodable = MediaSpan | EncoderSource
_Encoded = dict[_Encodable, Floats]
_Served = tuple[Sequence, Entry | Exception | None]
"""A sequence that was worked for, and any entry that is now computed or error that ended it."""


class _Job(NamedTuple):
    """A span that is being encoded or prefilled for a sequence."""

    sequence: Sequence
    slices: Slices[Entry | None]


class MediaEncoder:
    """Runs encoders, and prefills bidirectional spans, between steps. An engine has one."""

    def __init__(self, runner: Runner, encoder: Encoder | None, pages: CacheManager) -> None:
        self._runner, self._encoder, self._pages = runner, encoder, pages
        self.missing: dict[Sequence, tuple[_Encodable, _Encoded]] = {}
        """What each sequence was last blocked on, and where the result is to go."""
        self._job: _Job | None = None  # only one, since its activations fill the runner's buffers
        # The latest spans' embeddings. Unlike their pages, they can be reused after any prefix.
        self._cache: OrderedDict[bytes, Floats] = OrderedDict()
        self._cache_bytes = 0

    @property
    def busy(self) -> bool:
        """Whether a span is half done."""
        return self._job is not None

    def work(self, blocked: list[Sequence], has_time: Callable[[], bool]) -> list[_Served]:
        """Work on one span while there is time, or encode a few sources."""
        if not self._job:
            sequence = blocked[0]
            if sequence not in self.missing:
                self._job = _Job(sequence, self._prefill(sequence))
            elif isinstance(span := self.missing[sequence][0], MediaSpan):
                self._job = _Job(sequence, self._encode_span(span, self.missing[sequence][1]))
            else:
                return self._serve_sources(blocked)
        sequence, slices = self._job
        try:
            while next(slices) and has_time():
                pass
        except StopIteration as done:
            self._job = None
            return [(sequence, done.value)]
        except DeviceError:  # It is not this request's fault, and ends all.
            raise
        except Exception as error:
            self._job = None
            return [(sequence, error)]
        return [(sequence, None)]

    def forget(self, sequence: Sequence) -> None:
        """Stop all work for a sequence that is about to lose its pages."""
        self.missing.pop(sequence, None)
        if self._job and self._job.sequence is sequence:
            self._job.slices.close()
            self._job = None

    def _prefill(self, sequence: Sequence) -> Slices[Entry | None]:
        """The rest of a bidirectional span, for which the scheduler has allocated the pages."""
        start = sequence.computed
        tokens = sequence.tokens[start : sequence.bidirectional_end(start)]
        entry = prepared = self._pages.entry(sequence, tokens, start, Want())
        for hook in sequence.hooks:
            prepared = hook.prepare(sequence, prepared, Batch())
        for worked in self._runner.prefill_bidirectional(prepared):
            yield worked
            if sequence.computed != start:  # It has found more in the cache, and has other pages.
                return None
        return entry

    def _encode_span(self, span: MediaSpan, encoded: _Encoded) -> Slices[None]:
        if (rows := self._cache.get(span.key)) is None:
            result = span.rows()
            rows = (yield from result) if isinstance(result, Generator) else result
            rows = self._cache[span.key] = np.ascontiguousarray(rows, np.float32)
            self._cache_bytes += rows.nbytes
        self._cache.move_to_end(span.key)
        while self._cache_bytes > _CACHE_BYTES:
            self._cache_bytes -= self._cache.popitem(last=False)[1].nbytes
        if rows.shape != (shape := (span.length, self._runner.embedding_width)):
            raise RequestError(f"a span's embeddings have the shape {rows.shape}, not {shape}")
        encoded[span] = rows

    def _serve_sources(self, blocked: list[Sequence]) -> list[_Served]:
        sources = []
        for sequence in blocked:  # The outputs must line up with the start of `blocked`.
            if not isinstance(media := self.missing[sequence][0], EncoderSource):
                break
            sources.append(media)
        served: list[_Served] = []
        for sequence, rows in zip(blocked, self._encode_sources(sources), strict=False):
            if isinstance(rows, Exception):
                served.append((sequence, rows))
            else:
                media, encoded = self.missing[sequence]
                encoded[media] = rows
                served.append((sequence, None))
        return served

    def _encode_sources(self, sources: list[EncoderSource]) -> list[Floats | Exception]:
        """The outputs of the first source, and of as many more as fit in one run."""
        assert self._encoder
        count = sum(rows <= _MAX_SOURCE_ROWS for rows in accumulate(s.length for s in sources))
        sources = sources[: max(count, 1)]
        outputs = encode_groups(self._encoder, [partial(_inputs, source) for source in sources])
        return [_checked(source, rows) for source, rows in zip(sources, outputs, strict=True)]


class MediaHook(SequenceHook):
    def __init__(
        self,
        encoder: MediaEncoder,
        cache: CacheManager,
        spans: Items[MediaSpan],
        source: EncoderSource | None,
    ) -> None:
        self._encoder, self._cache, self._spans, self._source = encoder, cache, spans, source
        self._encoded: _Encoded = {}  # held only until the step that consumes them

    def is_ready(self, sequence: Sequence, start: int, end: int) -> bool:
        needed: list[_Encodable] = [*self._spans_within(start, end)]
        if self._source and not self._cache.has_encoder_output(sequence):
            needed.insert(0, self._source)
        for media in needed:
            if media not in self._encoded:
                self._encoder.missing[sequence] = media, self._encoded
                return False
        self._encoder.missing.pop(sequence, None)
        return True

    def prepare(self, sequence: Sequence, entry: Entry, batch: Batch) -> Entry:
        start, end = entry.start, entry.start + len(entry.tokens)
        embeddings = []
        for span in self._spans_within(start, end):
            rows = self._encoded.pop(span) if span.end <= end else self._encoded[span]
            part = rows[max(start - span.start, 0) : end - span.start]
            embeddings.append((max(span.start - start, 0), part))
        return entry._replace(
            embeddings=embeddings,
            positions=self._positions(start, end),
            cross=self._cross_attention(sequence, batch),
        )

    def on_release(self, sequence: Sequence) -> None:
        self._encoder.forget(sequence)

    def _spans_within(self, start: int, end: int) -> list[MediaSpan]:
        if not self._spans or start >= self._spans[-1].end:
            return []
        return [span for span in self._spans if span.start < end and start < span.end]

    def _positions(self, start: int, end: int) -> Items[Items[int]]:
        """`Entry.positions` for multimodal RoPE, or nothing if the spans count like text."""
        if not any(span.positions or span.extent for span in self._spans):
            return ()
        rows: list[Items[int]] = []
        at, saved = start, 0  # `saved` is how far positions lag behind token indices.
        for span in self._spans:
            rows += [(token - saved,) * 3 for token in range(at, min(span.start, end))]
            for row in range(max(at - span.start, 0), min(end - span.start, span.length)):
                own = span.positions[row] if span.positions else (row,) * 3
                rows.append([span.start - saved + offset for offset in own])
            at, saved = max(at, span.end), saved + span.length - (span.extent or span.length)
        rows += [(token - saved,) * 3 for token in range(at, end)]
        return [list(axis) for axis in zip(*rows, strict=True)]

    def _cross_attention(self, sequence: Sequence, batch: Batch) -> Cross | None:
        """The pages with the encoder's output. If they are not cached, the batch fills them."""
        source, table = self._source, sequence.encoder_table
        if not (source and table):
            return None
        if sequence.source_cached is None:
            sequence.source_cached = bool(table.computed)
        if not table.computed:
            batch.projections = [*batch.projections, (self._encoded.pop(source), table.pages)]
        return Cross(table.pages, source.length)


def encode_groups(
    encoder: Encoder, groups: Items[Callable[[], Items[Input]]]
) -> list[list[Floats] | Exception]:
    """Encode all groups of inputs in one run, and return the outputs of each.

    If the run fails, each group is retried alone, so that only the faulty ones get an error.
    """
    try:
        inputs = [group() for group in groups]
        rows = iter(encoder.run([given for group in inputs for given in group]))
        return [[next(rows) for _ in group] for group in inputs]
    except DeviceError:
        raise
    except Exception as error:
        if len(groups) > 1:
            return [encode_groups(encoder, [group])[0] for group in groups]
        return [RequestError(str(error)) if type(error) is ValueError else error]


def _inputs(source: EncoderSource) -> list[Input]:
    return [source.input()]


def _checked(source: EncoderSource, output: list[Floats] | Exception) -> Floats | Exception:
    if isinstance(output, Exception):
        return output
    if len(output[0]) != source.length:
        return RequestError(f"the encoder gave {len(output[0])} rows, not {source.length}")
    return output[0]
