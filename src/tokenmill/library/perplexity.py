"""A text's perplexity, and the KL divergence between two models on it, as in llama-perplexity.

The text is cut into chunks that fill the context. The first half of a chunk is only read, so that
every scored token has some text before it. Nothing in memory grows with the text.
"""

import math
from array import array
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, BinaryIO, TextIO

import numpy as np
from numpy.typing import NDArray

from tokenmill.engine import RowsRequest
from tokenmill.errors import ModelError, RequestError
from tokenmill.graph.tensor import Floats
from tokenmill.library.base import ModelBase
from tokenmill.library.pending import Pending
from tokenmill.runtime.encoder import Input

_Doubles = NDArray[np.float64]

_LEAST_TOKENS = 8
_LEAST_LOGPROB = -600.0  # It keeps every figure finite.
_ROWS = 256
"""The most rows of logits that are held at once. The prefix cache supplies what precedes them."""
_KL_EDGES = np.append(0, np.geomspace(1e-9, 1e4, 3000))  # a histogram's, 1% apart


class ChunkedText:
    """The tokens of a text in whole chunks. A text that is shorter than one is a chunk itself."""

    def __init__(self, model: ModelBase, text: TextIO, spool: BinaryIO, most: int | None) -> None:
        """The tokens are kept in `spool`, an empty file. Reading stops after `most` chunks."""
        _require_decoder(model)
        tokenizer = model.checkpoint.tokenizer
        self._spool, self._bos = spool, tokenizer.prefix
        array("i", self._bos).tofile(spool)
        length = len(self._bos)
        for tokens in tokenizer.encode_stream(text.read):
            array("i", tokens).tofile(spool)
            length += len(tokens)
            if most and length >= most * model.ctx_size:
                length = most * model.ctx_size
                break
        if length < _LEAST_TOKENS:
            raise RequestError(f"the text has {length} tokens, but needs at least {_LEAST_TOKENS}")
        self.chunk_tokens = min(model.ctx_size, length)
        self.chunks = length // self.chunk_tokens

    def __iter__(self) -> Iterator[list[int]]:
        self._spool.seek(0)
        for _ in range(self.chunks):
            (tokens := array("i")).fromfile(self._spool, self.chunk_tokens)
            yield [*self._bos, *tokens[len(self._bos) :]]


def score(
    model: ModelBase,
    base: ModelBase | None,
    text: ChunkedText,
    on_progress: Callable[[int, int], None],
) -> dict[str, Any]:
    """The figures by name. Each `_error` is the standard error of the one that it is named for."""
    loss, comparison = _Mean(), _Comparison(model, base) if base else None
    for done, tokens in enumerate(text):
        on_progress(done, text.chunks)
        base_rows = _logprobs(base, tokens) if base else None
        for token, row in _logprobs(model, tokens):
            loss.add(-row[token])
            if comparison and base_rows:
                comparison.add(token, row, next(base_rows)[1])
    return {
        "model": model.name,
        "chunks": text.chunks,
        "chunk_tokens": text.chunk_tokens,
        "scored_tokens": loss.count,
        **loss.exponential("perplexity"),
        **(comparison.report() if comparison else {}),
    }


def _logprobs(model: ModelBase, tokens: list[int]) -> Iterator[tuple[int, _Doubles]]:
    """Each scored token of a chunk, with the logprobs of the whole vocabulary at its place."""
    for start in range(len(tokens) // 2, len(tokens) - 1, _ROWS):
        seen = tokens[: min(start + _ROWS, len(tokens) - 1)]
        request = RowsRequest(
            [Input(seen)], lambda _, rows: rows, logits_from=start, lora=model.scales_for(None)
        )
        submit = partial(model.engine.submit_rows, request)
        rows: Floats = Pending(model, submit, lambda results: results[0]).result()
        for token, logits in zip(tokens[start + 1 :], rows, strict=False):
            if not math.isfinite(best := logits.max()):
                raise ModelError(f"{model.name} gave logits that are not finite: it may be damaged")
            row = np.maximum(logits.astype(np.float64) - best, _LEAST_LOGPROB)
            yield token, row - math.log(np.exp(row).sum())


def _require_decoder(model: ModelBase) -> None:
    if model.networks.encoder or not model.networks.generates:
        raise ModelError(f"{model.name} has no perplexity, since it is no plain decoder")


class _Mean:
    """A running mean and its standard error, by Welford's method."""

    def __init__(self) -> None:
        self.count, self.mean, self._squares = 0, 0.0, 0.0

    def add(self, value: float) -> None:
        self.count += 1
        distance = float(value) - self.mean
        self.mean += distance / self.count
        self._squares += distance * (float(value) - self.mean)

    @property
    def error(self) -> float:
        return math.sqrt(self._squares / self.count / (self.count - 1))

    def exponential(self, name: str) -> dict[str, float]:
        value = math.exp(self.mean)
        return {name: value, f"{name}_error": value * self.error}


class _Comparison:
    """Sums up how a model's distributions differ from those of its base."""

    def __init__(self, model: ModelBase, base: ModelBase) -> None:
        _require_decoder(base)
        token = model.checkpoint.tokenizer.first_difference(base.checkpoint.tokenizer)
        if token is not None:
            raise ModelError(
                f"{model.name} cannot be compared with {base.name}: "
                f"their vocabularies differ, first at token {token}"
            )
        self._base = base.name
        self._width = min(model.vocab_size, base.vocab_size)  # The rest is padding.
        self._base_loss, self._more_loss, self._kl = _Mean(), _Mean(), _Mean()
        self._histogram = np.zeros(len(_KL_EDGES) + 1, np.int64)
        self._worst, self._same_top = 0.0, 0

    def add(self, token: int, row: _Doubles, base_row: _Doubles) -> None:
        self._base_loss.add(-base_row[token])
        self._more_loss.add(base_row[token] - row[token])
        self._same_top += int(row.argmax() == base_row.argmax())
        row, base_row = row[: self._width], base_row[: self._width]
        self._kl.add(kl := float((np.exp(base_row) * (base_row - row)).sum()))
        self._histogram[_KL_EDGES.searchsorted(kl)] += 1
        self._worst = max(self._worst, kl)

    def report(self) -> dict[str, Any]:
        count = self._kl.count
        edge = self._histogram.cumsum().searchsorted(0.99 * count)
        return {
            "base": self._base,
            **self._base_loss.exponential("base_perplexity"),
            **self._more_loss.exponential("ratio"),
            "kl_divergence": self._kl.mean,
            "kl_divergence_error": self._kl.error,
            "kl_divergence_p99": float(_KL_EDGES[edge:].min(initial=self._worst)),
            "kl_divergence_max": self._worst,
            "same_top_token": self._same_top / count,
        }
