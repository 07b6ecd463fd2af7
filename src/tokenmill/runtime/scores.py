"""Reads each entry's `Scores` from a graph that has run a step."""

from functools import cache, partial
from struct import Struct

from tokenmill.graph.ops import MAX_TOP_K
from tokenmill.graph.tensor import Floats
from tokenmill.runtime.batch import Scores
from tokenmill.runtime.runner import GraphRunner
from tokenmill.runtime.step import Step


def read_scores(graph: GraphRunner, step: Step) -> list[list[Scores]]:
    """It calls no NumPy, whose code the kernels have pushed out of the CPU's caches."""
    rows = 0
    for _, want in step.shape:
        rows += 0 if want.hidden else want.rows
    words, stride = graph.peek("top_k", rows)
    vocab_size, row = graph.graph.outputs["logits"].width, 0
    results: list[list[Scores]] = []
    for _, want in step.shape:
        own: list[Scores] = []
        k = min(want.top_k, vocab_size)
        while len(own) < want.rows and not want.hidden:
            *best, mass = _record(k).unpack_from(words, row * stride)
            own.append(Scores(best[:k], best[k:], mass, partial(_logits, graph, row)))
            row += 1
        results.append(own)
    return results


@cache
def _record(k: int) -> Struct:
    """The ids and the logits each have room for MAX_TOP_K, and then comes the mass."""
    unused = 4 * (MAX_TOP_K - k)
    return Struct(f"{k}i{unused}x{k}f{unused}xf")


def _logits(graph: GraphRunner, row: int) -> Floats:
    logits: Floats = graph.read("logits", row, 1)[0]
    return logits
