"""Muse-Glimmer: Gemma's blocks, with a gate on attention's output and no RoPE in global layers."""

from tokenmill.errors import ModelError
from tokenmill.graph import Ops, Rows
from tokenmill.models.config import FULL, SLIDING, Config
from tokenmill.models.family import Family
from tokenmill.models.gemma import GemmaBlock
from tokenmill.models.layers.attention import SelfAttention
from tokenmill.models.layers.decoder import Decoder, LmHead
from tokenmill.models.layers.loader import Loader
from tokenmill.models.layers.norms import Norm, rms_norm, zero_centered_rms_norm


class MuseGlimmer(Decoder):
    def __init__(self, loader: Loader) -> None:
        super().__init__(loader)
        self.embedding_norm = Norm(loader.eps)
        self.blocks = [_block(loader, i) for i in range(loader.layers)]
        self.norm = rms_norm(loader, "model.norm")
        self.head = LmHead(loader, self.embeddings)

    def forward(self, ops: Ops) -> Rows:
        x = ops.substitute(self.embedding_norm(ops, ops.embed(self.embeddings)))
        for block in ops.layers(self.blocks):
            x = block.attend(ops, x)
            x = block.feed_forward(ops, x)
        return self.head(ops, self.norm(ops, x))


class MuseAttention(SelfAttention):
    def __init__(self, loader: Loader, layer: int) -> None:
        config = loader.config
        scale = config.number("qk_scale_factor") * config.size("head_dim") ** -0.5
        thetas = config.items("layer_rope_theta", loader.layers * ("layer_rope_theta" in config))
        rope = bool(thetas[layer]) if thetas else _usual_layer_type(config, layer) == SLIDING
        super().__init__(loader, layer, scale, rope)
        if thetas and self.rope and thetas[layer] != self.rope.settings.get("rope_theta", 10000):
            raise ModelError("a layer_rope_theta other than 0 or rope_theta is not supported")
        heads, size = self.shape.heads, self.shape.head_size
        self.q_norm = self.k_norm = Norm(loader.eps, head_size=size)
        name = f"model.layers.{layer}.self_attn.gate_proj"
        self.gate = loader.weights.linear(name, heads * size, loader.width)

    def __call__(self, ops: Ops, x: Rows) -> Rows:
        q, k, v, gate = ops.linears(x, *self.qkv, self.gate)
        ops.cache(self.k_norm(ops, k), v, self.shape, self.rope)
        y = ops.attend(self.q_norm(ops, q), self.shape, self.rope)
        return ops.linear(ops.multiply(y, ops.activate(gate, "sigmoid")), self.out)


def _block(loader: Loader, layer: int) -> GemmaBlock:
    block = GemmaBlock(loader, layer, zero_centered_rms_norm, MuseAttention(loader, layer))
    eps = loader.config.number("post_norm_eps")
    block.post_attention_norm = block.post_attention_norm._replace(eps=eps)
    block.post_mlp_norm = block.post_mlp_norm._replace(eps=eps)
    return block


def _usual_layer_type(config: Config, layer: int) -> str:
    """Every fourth layer is global, counted back from the last."""
    return SLIDING if (config.size("num_hidden_layers") - 1 - layer) % 4 else FULL


GLIMMER: Family[Decoder] = Family(
    MuseGlimmer,
    {
        "max_position_embeddings": 131072,
        "num_key_value_heads": 2,
        "head_dim": 128,
        "sliding_window": 2048,
        "rms_norm_eps": 1e-5,
        "post_norm_eps": 1e-8,
        "qk_scale_factor": 3.87,
        "output_multiplier": 0.19611613513818404,
        "final_logit_softcapping": 20.0,
    },
    derive=lambda config: {"logits_scaling": 1 / config.number("output_multiplier")},
    layer_type=_usual_layer_type,
    activation_key="hidden_activation",
)
