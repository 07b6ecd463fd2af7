"""What all draft heads share: logits over the whole vocabulary, or over its common tokens.

The LM head is often larger than all the rest of a draft head, and most of its rows are for rare
tokens. Leaving those out can only cost a wrong guess.
"""

import copy
import zlib
from abc import ABC, abstractmethod
from collections.abc import Sequence

import numpy as np

from tokenmill.graph import Linear, Ops, Rows
from tokenmill.graph.tensor import Bytes, Tensor
from tokenmill.models import layouts
from tokenmill.models.layers.decoder import LmHead
from tokenmill.models.layers.loader import Loader
from tokenmill.text import Tokenizer

COMMON_IDS = 32768


class DraftNetwork(ABC):
    """`graph.draft_head.DraftHead` documents its attributes and methods."""

    has_cache: bool
    has_state = False
    lm_head: LmHead
    common_tokens: Sequence[int] = ()

    @abstractmethod
    def forward(self, ops: Ops) -> tuple[Rows, Rows]: ...

    def logits(self, ops: Ops, x: Rows, *, reduced: bool) -> Rows:
        return (self._reduced_lm_head if reduced else self.lm_head)(ops, x)

    def reduce_vocabulary(self, loader: Loader, tokens: Sequence[int]) -> None:
        if not tokens:
            return
        assert self.lm_head.linear
        (weight, bias), ids = self.lm_head.linear, np.array(tokens)
        bias = bias and layouts.derived(bias, lambda values: values[:, ids], ids.shape)
        self.common_tokens, self._reduced_lm_head = tokens, copy.copy(self.lm_head)
        self._reduced_lm_head.linear = loader.weights.use(Linear(_rows(weight, ids), bias))


def common_tokens(tokenizer: Tokenizer, vocab_size: int) -> list[int]:
    """The tokens that drafts score, or none if that would save little.

    A vocabulary lists its tokens roughly by falling frequency. The exceptions may be at its end:
    single characters, control tokens, and markup such as </think>.
    """
    lengths = np.diff(tokenizer.token_starts)[:vocab_size]
    ids = {*range(min(COMMON_IDS, vocab_size)), *np.flatnonzero(lengths <= 1).tolist()}
    ids |= {token["id"] for token in tokenizer.bracketed.values() if token["id"] < vocab_size}
    return sorted(ids) if len(ids) <= 0.75 * vocab_size else []


def _rows(table: Tensor, ids: np.ndarray) -> Tensor:
    def read(start: int, stop: int) -> Bytes:
        own = ids[start:stop]
        runs = np.split(own, np.flatnonzero(np.diff(own) > 1) + 1)
        return np.vstack([table.read(int(run[0]), int(run[-1]) + 1) for run in runs])

    # Packed weights are cached under their names, so the name has to tell which rows these are.
    name = f"{table.name}[rows {zlib.crc32(ids.tobytes()):08x}]"
    return Tensor(name, table.format, (len(ids), table.shape[1]), read, order=table.order)
