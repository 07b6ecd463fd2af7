"""Hashes n-grams and reads their rows. The host does this for every device, from the file."""

from collections.abc import Sequence

import numpy as np

from tokenmill.graph.ops import Ngrams
from tokenmill.graph.tensor import Floats, Integers, Tensor


def advance(layer: Ngrams, earlier: Floats, token: int) -> tuple[Floats, Floats]:
    """From the state before a token: the state after it, and the longest n-gram that it ends.

    Both list tokens from the newest, each less the boundary token. So a new state, which is all
    zeros, stands for boundary tokens.
    """
    ngram = np.concatenate([np.array([token - layer.boundary], np.float32), earlier])
    return (np.zeros_like(earlier) if token == layer.boundary else ngram[:-1]), ngram


def hashed(layer: Ngrams, ngrams: Floats) -> Integers:
    """For each n-gram from `advance`, the table's row for each head."""
    products = (ngrams.astype(np.int64) + layer.boundary) * np.array(layer.multipliers)
    hashes = np.bitwise_xor.accumulate(products, axis=1)[:, 1:]  # of 2 tokens, of 3, and so on
    for_heads = hashes.repeat(len(layer.sizes) // hashes.shape[1], axis=1)
    rows: Integers = for_heads % np.array(layer.sizes) + np.array(layer.offsets)
    return rows


def look_up(shards: Sequence[Tensor], rows: Integers) -> Floats:
    """Some rows of a table whose shards follow each other."""
    starts = np.cumsum([0, *(shard.rows for shard in shards)])
    owners = np.searchsorted(starts, rows, side="right") - 1
    # Every shard is asked before any is waited for, so that the disk works on all rows at once.
    asked = {i: shards[i].request(rows[owners == i] - starts[i]) for i in set(owners.tolist())}
    found = np.empty((len(rows), shards[0].shape[-1]), np.float32)
    for i, wait in asked.items():
        found[owners == i] = wait()
    return found
