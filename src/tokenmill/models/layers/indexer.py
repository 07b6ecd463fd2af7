"""Qwen4's indexer: small queries and keys that decide which blocks of tokens attention reads."""

import numpy as np

from tokenmill.errors import ModelError
from tokenmill.graph import Convolution, Indexer, Ops, Rope, Rows
from tokenmill.models import layouts
from tokenmill.models.layers.loader import Loader
from tokenmill.models.layers.norms import zero_centered_rms_norm


class BlockIndexer:
    def __init__(self, loader: Loader, layer: int, rope: Rope) -> None:
        config, weights, width = loader.config, loader.weights, loader.width
        at, self.rope = f"model.layers.{layer}.self_attn.indexer", rope
        heads = config.size("indexer_n_heads", most=64)
        size = config.size("indexer_head_dim", most=1024)
        block = config.size("indexer_compress_ratio", least=2, most=32)
        budget, odd = divmod(config.size("indexer_budget"), block)
        if odd:
            raise ModelError("the config's indexer_compress_ratio must divide its indexer_budget")
        turned = 2 * len(rope.rotary(1).frequencies)
        if turned > size:
            raise ModelError(f"RoPE turns {turned} elements, but indexer_head_dim is {size}")
        self.shape = Indexer(layer, heads, size, turned, block, budget)

        if f"{at}.index_qk_proj.weight" in weights:
            self.q, self.k = weights.parts(f"{at}.index_qk_proj", width, heads * size, size)
        else:
            self.q = weights.linear(f"{at}.q_proj", heads * size, width)
            self.k = weights.linear(f"{at}.k_proj", size, width)
        self.q_norm = zero_centered_rms_norm(loader, f"{at}.q_layernorm", size)
        self.k_norm = zero_centered_rms_norm(loader, f"{at}.k_layernorm", size)
        # A block's key is the mean of its tokens' keys, which is a moving average at its last one.
        self.average = layouts.constant(f"{at}.average", np.full((size, block), 1 / block))
        self.recent_keys = Convolution(layer, size, block, "indexer")
        loader.caches += [self.recent_keys, self.shape]

    def __call__(self, ops: Ops, x: Rows) -> Rows:
        """Caches the keys, and returns the queries."""
        q, k = ops.linears(x, self.q, self.k)
        k = ops.convolve(k, self.average, self.recent_keys)
        ops.cache_blocks(self.k_norm(ops, k), self.shape, self.rope)
        return self.q_norm(ops, q)
