"""Multi-head latent attention (MLA), from DeepSeek-V2's paper.

Every head's key and value are linear in one small latent, so the cache holds only that and a rotary
key, which all heads share too. Keys and values are never expanded: the keys' up-projection is
applied to the queries, and the values' to the result.
"""

import math

import numpy as np

from tokenmill.graph import Attention, Linear, Ops, Rows
from tokenmill.models import layouts
from tokenmill.models.config import FULL, Config
from tokenmill.models.layers.loader import Loader
from tokenmill.models.layers.norms import Norm

_EPS = 1e-6
"""Of the latents' norms. transformers does not give them the config's."""


class LatentAttention:
    def __init__(self, loader: Loader, layer: int) -> None:
        config, weights, width = loader.config, loader.weights, loader.width
        at, heads = f"model.layers.{layer}.self_attn", config.size("num_attention_heads", most=1024)
        self.plain, rotary, rank, value = (
            config.size(key, most=1024)
            for key in ("qk_nope_head_dim", "qk_rope_head_dim", "kv_lora_rank", "v_head_dim")
        )
        self.rope = loader.rope(loader.layer_type(layer, (FULL,)), rotary)
        scale = (self.plain + rotary) ** -0.5 * _yarn_gain(self.rope.settings) ** 2
        self.shape = Attention(layer, heads, 1, rotary, scale, latent=rank)
        loader.caches.append(self.shape)

        def with_rope(stored: Linear, plain: int) -> Linear:
            """Each head has `plain` outputs, and then its rotary ones. If those pair with their
            neighbours, they are reordered for our RoPE, which pairs the two halves."""
            if config.get("rope_interleave"):
                pairs = plain + np.arange(rotary)
                stored = layouts.reordered(stored, [*range(plain), *pairs[::2], *pairs[1::2]])
            return weights.use(stored)

        def norm(name: str, size: int) -> Norm:
            return Norm(_EPS, weights.take(f"{at}.{name}.weight", size))

        queries, self.q_norm = heads * (self.plain + rotary), None
        if f"{at}.q_proj.weight" in weights:
            self.q = with_rope(weights.stored(f"{at}.q_proj", queries, width), self.plain)
        else:
            q_rank = config.size("q_lora_rank")
            self.q = weights.linear(f"{at}.q_a_proj", q_rank, width)
            self.q_norm = norm("q_a_layernorm", q_rank)
            self.q_up = with_rope(weights.stored(f"{at}.q_b_proj", queries, q_rank), self.plain)
        kv = weights.stored(f"{at}.kv_a_proj_with_mqa", rank + rotary, width)
        kv_down, k_rotary = layouts.split(kv, rank, rotary)
        self.kv_down, self.k_rotary = weights.use(kv_down), with_rope(k_rotary, 0)
        self.kv_norm = norm("kv_a_layernorm", rank)
        self.k_up, self.v_up = _up_projections(loader, at, heads, self.plain, value, rank)
        self.out = weights.linear(f"{at}.o_proj", width, heads * value)

    def __call__(self, ops: Ops, x: Rows) -> Rows:
        q, latent, k_rotary = ops.linears(x, self.q, self.kv_down, self.k_rotary)
        ops.cache(k_rotary, self.kv_norm(ops, latent), self.shape, self.rope)
        if self.q_norm:
            q = ops.linear(self.q_norm(ops, q), self.q_up)
        q = ops.split_heads(q, self.shape.heads)
        q_plain, q_rotary = ops.columns(q, 0, self.plain), ops.columns(q, self.plain, q.width)
        q = ops.join_heads(q_rotary, ops.linear(q_plain, self.k_up))
        y = ops.split_heads(ops.attend(q, self.shape, self.rope), self.shape.heads)
        return ops.linear(ops.join_heads(ops.linear(y, self.v_up)), self.out)


def _up_projections(
    loader: Loader, at: str, heads: int, key: int, value: int, rank: int
) -> list[Linear]:
    """For each head, the keys' matrix transposed, and the values'. GGUF stores them that way."""
    weights = loader.weights
    if f"{at}.k_b_proj.weight" in weights:
        keys = weights.take(f"{at}.k_b_proj.weight", heads, rank, key)
        values = weights.take(f"{at}.v_b_proj.weight", heads, value, rank)
    else:
        both = Linear(weights.take(f"{at}.kv_b_proj.weight", heads * (key + value), rank))
        keys, values = (layouts.cut(part.weight, heads) for part in layouts.split(both, key, value))
        keys = layouts.transposed(layouts.as_floats(keys))
    return [weights.use(Linear(matrix)) for matrix in (keys, values)]


def _yarn_gain(rope: Config) -> float:
    """Under a scaled RoPE, the whole of each query and key grows by this."""
    if rope.get("rope_type", rope.get("type", "default")) == "default":
        return 1
    weight = rope.number("mscale_all_dim") if rope.get("mscale_all_dim") else 0
    return 1 + 0.1 * weight * math.log(max(rope.number("factor", 1), 1))
