"""Positions that are learned: a row for each place, or a bias for each distance."""

import numpy as np

from tokenmill.backends.ops import Bias, Linear
from tokenmill.backends.tensor import Tensor
from tokenmill.errors import ModelError
from tokenmill.models import layouts
from tokenmill.models.source import Source


def position_table(source: Source, rows: int) -> Tensor:
    """RoBERTa and BART leave the first rows of theirs unused."""
    skipped = source.config.size("position_offset", 0, least=0)
    stored = source.weights.take("model.embed_positions.weight", skipped + rows, source.width)
    return source.weights.use(Linear(layouts.rows_from(stored, skipped)), exact=True).weight


def require_learned(context: int, table: Tensor | None) -> None:
    if table and context > table.rows:
        raise ModelError(
            f"a context of {context} tokens is too long: "
            f"this model has learned only {table.rows} positions"
        )


def relative_bias(source: Source, *, causal: bool) -> Bias | None:
    """T5's buckets, one for each near distance and then wider and wider, for every distance."""
    config = source.config
    if not source.family.relative_bias:
        return None
    count = config.size("relative_attention_num_buckets", least=4, most=1024)
    one_way = count if causal else count // 2
    near = one_way // 2
    reach = config.size("relative_attention_max_distance", least=near + 1, most=8192)
    table = source.weights.take(
        "model.relative_bias.weight", count, config.size("num_attention_heads")
    )

    offsets = np.arange(-reach, reach + 1)
    distance = np.maximum(-offsets, 0) if causal else np.abs(offsets)
    # In float32, as in training: some distances lie just on the edge of a bucket.
    logarithm = np.log(np.maximum(distance, near) / near).astype(np.float32)
    far = near + (logarithm / np.float32(np.log(reach / near)) * (one_way - near)).astype(int)
    buckets = np.where(distance < near, distance, np.minimum(far, one_way - 1))
    buckets += 0 if causal else one_way * (offsets > 0)
    return Bias(np.ascontiguousarray(table.floats()[buckets].T))
