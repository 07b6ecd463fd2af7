"""The arithmetic and the reading that a decoder cannot do without, counted from its graph."""

from collections import Counter

from tokenmill.graph.graph import ALL, Routed
from tokenmill.graph.ops import Attend, AttendSparsely, Attention, MatMul
from tokenmill.runtime.batch import PAGE_TOKENS
from tokenmill.runtime.decoder import DecoderRunner

ATTENTION = "attention"


class Work:
    """A prompt's work leaves out the nodes that run only for its last token."""

    def __init__(self, runner: DecoderRunner) -> None:
        self._weight_bytes = 0
        self._per_token: Counter[str] = Counter()
        self._attention: list[tuple[Attention, int, bool, int]] = []
        """Each layer, a token's bytes, whether all rows attend, and the most that one sees or 0."""
        for node in runner.graphs[0].graph.nodes:
            device = runner.devices[node.device]
            op = node.op
            if isinstance(op, AttendSparsely) or (isinstance(op, Attend) and not op.cross):
                most = op.layer.window
                if isinstance(op, AttendSparsely):
                    most = op.indexer.budget * op.indexer.block
                token_bytes = device.cache_bytes(op.layer) // PAGE_TOKENS
                self._attention.append((op.layer, token_bytes, node.outputs[0].rows is ALL, most))
            for matrix in node.matrices if isinstance(node.op, MatMul) else ():
                rows, size = node.outputs[0].rows, device.matrix_bytes(matrix)
                products = matrix.shape[-2] * matrix.shape[-1]
                if isinstance(rows, Routed):
                    size, products = size // rows.experts * rows.top_k, products * rows.top_k
                    rows = rows.parent
                self._weight_bytes += size
                self._per_token[device.formats[matrix]] += products * (rows is ALL)

    def bytes(self, depth: int) -> int:
        """What a step of one token reads, behind `depth` others."""
        cached = (size * min(most or depth, depth) for _, size, _, most in self._attention)
        return self._weight_bytes + sum(cached)

    def products(self, tokens: int) -> Counter[str]:
        """A prompt's multiply-adds with weights of each format, and in ATTENTION."""
        products = Counter({format: count * tokens for format, count in self._per_token.items()})
        for layer, _, for_all_rows, most in self._attention:
            seen = sum(min(most or tokens, row + 1) for row in range(tokens))
            per_head = layer.head_size + layer.latent + layer.value_size
            products[ATTENTION] += for_all_rows * layer.heads * per_head * seen
        return products
