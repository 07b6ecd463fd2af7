"""The decoder-only transformer, as Llama has it."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from tokenmill.backends.ops import Attention, Linear, Ops, Rows
from tokenmill.backends.tensor import Tensor
from tokenmill.errors import ModelError
from tokenmill.models.config import Config
from tokenmill.models.rope import rotary


class Block(NamedTuple):
    attention: Attention
    attention_norm: Tensor
    qkv: tuple[Linear, Linear, Linear]
    out: Linear
    mlp_norm: Tensor
    gate_up: tuple[Linear, Linear]
    down: Linear


class Decoder:
    def __init__(self, config: Config, tensors: Mapping[str, Tensor]) -> None:
        if (activation := config.get("hidden_act", "silu")) not in ("silu", "swish"):
            raise ModelError(f"the config's hidden_act {activation!r} is not supported")
        self.config = config
        self.eps = config.number("rms_norm_eps", 1e-6)
        self.vocab_size = config.size("vocab_size")
        self.trained_context = config.size("max_position_embeddings", 2048)
        weights, width = Weights(tensors), config.size("hidden_size")

        self.embeddings = weights.take("model.embed_tokens.weight", self.vocab_size, width)
        layers = range(config.size("num_hidden_layers"))
        self.blocks = [_block(config, weights, layer) for layer in layers]
        self.norm = weights.take("model.norm.weight", width)
        if config.get("tie_word_embeddings"):
            self.head = Linear(self.embeddings)
        else:
            self.head = weights.linear("lm_head", self.vocab_size, width)

        self.caches: Sequence[Attention] = [block.attention for block in self.blocks]
        self.matrices: Sequence[Tensor] = weights.matrices
        self.vocab_matrices: Sequence[Tensor] = [self.embeddings, self.head.weight]
        self.exact_matrices: Sequence[Tensor] = []

    def forward(self, ops: Ops[Rows]) -> Rows:
        rope = rotary(self.config, self.caches[0].head_size, ops.context)
        x = ops.embed(self.embeddings)

        def norm(x: Rows, weight: Tensor) -> Rows:
            return ops.multiply(ops.normalize(x, self.eps), weight)

        for block in self.blocks:
            q, k, v = ops.linears(norm(x, block.attention_norm), *block.qkv)
            ops.cache(k, v, block.attention, rope)
            if block is self.blocks[-1]:  # the other rows only have to leave their keys and values
                x, q = ops.wanted(x), ops.wanted(q)
            x = ops.linear(ops.attend(q, block.attention, rope), block.out, residual=x)
            gate, up = ops.linears(norm(x, block.mlp_norm), *block.gate_up)
            x = ops.linear(ops.multiply(ops.activate(gate, "silu"), up), block.down, residual=x)
        return ops.linear(norm(x, self.norm), self.head)


class Weights:
    """Hands out a checkpoint's tensors, each checked against the shape that the config implies."""

    def __init__(self, tensors: Mapping[str, Tensor]) -> None:
        self.tensors = tensors
        self.matrices: list[Tensor] = []

    def take(self, name: str, *shape: int) -> Tensor:
        if name not in self.tensors:
            raise ModelError(f"the checkpoint lacks the tensor {name}")
        tensor = self.tensors[name]
        if tensor.shape != shape:
            raise ModelError(f"{name} has the shape {tensor.shape}, but the config needs {shape}")
        if len(shape) == 2:
            self.matrices.append(tensor)
        return tensor

    def linear(self, name: str, outputs: int, inputs: int) -> Linear:
        bias = self.take(f"{name}.bias", outputs) if f"{name}.bias" in self.tensors else None
        return Linear(self.take(f"{name}.weight", outputs, inputs), bias)


def _block(config: Config, weights: Weights, layer: int) -> Block:
    width, inner = config.size("hidden_size"), config.size("intermediate_size")
    heads = config.size("num_attention_heads", most=1024)
    kv_heads = config.size("num_key_value_heads", heads)
    size = config.size("head_dim", width // heads, most=1024)
    if heads % kv_heads:
        raise ModelError(f"{heads} attention heads cannot share {kv_heads} key-value heads")
    at = f"model.layers.{layer}"
    return Block(
        attention=Attention(layer, heads, kv_heads, size, scale=size**-0.5),
        attention_norm=weights.take(f"{at}.input_layernorm.weight", width),
        qkv=(
            weights.linear(f"{at}.self_attn.q_proj", heads * size, width),
            weights.linear(f"{at}.self_attn.k_proj", kv_heads * size, width),
            weights.linear(f"{at}.self_attn.v_proj", kv_heads * size, width),
        ),
        out=weights.linear(f"{at}.self_attn.o_proj", width, heads * size),
        mlp_norm=weights.take(f"{at}.post_attention_layernorm.weight", width),
        gate_up=(
            weights.linear(f"{at}.mlp.gate_proj", inner, width),
            weights.linear(f"{at}.mlp.up_proj", inner, width),
        ),
        down=weights.linear(f"{at}.mlp.down_proj", width, inner),
    )
