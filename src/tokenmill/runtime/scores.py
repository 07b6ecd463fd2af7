"""Reads each entry's `Scores` from a graph that has run a step."""

from functools import partial
from typing import cast

from tokenmill.graph.ops import MAX_TOP_K
from tokenmill.graph.tensor import Floats
from tokenmill.runtime.batch import Scores
from tokenmill.runtime.runner import GraphRunner
from tokenmill.runtime.step import Step


def read_scores(graph: GraphRunner, step: Step) -> list[list[Scores]]:
    counts = [0 if want.hidden else want.rows for _, want in step.shape]
    vocab_size = graph.graph.outputs["logits"].width
    # Faster than NumPy, whose code the kernels have pushed out of the CPU's caches.
    words, stride = graph.peek("top_k", sum(counts))
    ids, floats = words.cast("i"), words.cast("f")
    results: list[list[Scores]] = []
    first = 0
    for entry, count in zip(step.entries, counts, strict=True):
        top_k = min(entry.want.top_k, vocab_size)
        results.append(own := [])
        for row in range(first, first + count):
            at = row * stride // 4
            best = ids[at : at + top_k].tolist()
            top = floats[at + MAX_TOP_K : at + MAX_TOP_K + top_k].tolist()
            mass = floats[at + 2 * MAX_TOP_K]
            own.append(Scores(best, cast("list[float]", top), mass, partial(_logits, graph, row)))
        first += count
    return results


def _logits(graph: GraphRunner, row: int) -> Floats:
    logits: Floats = graph.read("logits", row, 1)[0]
    return logits
