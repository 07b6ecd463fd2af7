"""Gemma 4's assistant: a few narrow Gemma blocks that attend to the model's own keys and values.

The smaller assistants come with centroids that preselect tokens. As in llama.cpp those are not
used, and the reduced vocabulary takes their place.
"""

from tokenmill.checkpoints.heads import ASSISTANT
from tokenmill.errors import ModelError
from tokenmill.graph import Ops, Rows
from tokenmill.models.config import FULL, SLIDING
from tokenmill.models.drafting.base import DraftNetwork
from tokenmill.models.gemma import FAMILIES, Gemma4, GemmaBlock
from tokenmill.models.layers.attention import input_projections, output_projection
from tokenmill.models.layers.decoder import LmHead
from tokenmill.models.layers.loader import Loader
from tokenmill.models.layers.norms import rms_norm, scaled
from tokenmill.models.layouts import input_halves


class GemmaAssistant(DraftNetwork):
    has_cache = False

    def __init__(self, model_loader: Loader, model: Gemma4) -> None:
        loader, self.width = _own_loader(model_loader), model_loader.width
        weights, layers = loader.weights, range(loader.layers)
        self.embeddings, self.embedding_scale = model.embeddings, model.embedding_scale
        both = weights.stored("pre_projection", loader.width, 2 * self.width)
        self.token_projection, self.hidden_projection = map(weights.use, input_halves(both))
        self.blocks = [
            GemmaBlock(loader, i, rms_norm, BorrowedAttention(loader, i, model)) for i in layers
        ]
        self.scales = [
            weights.take(f"model.layers.{i}.layer_scalar", 1).floats().item() for i in layers
        ]
        self.norm = rms_norm(loader, "model.norm")
        self.post_projection = weights.linear("post_projection", self.width, loader.width)
        table = weights.vocab_table("model.embed_tokens", model.vocab_size, loader.width)
        self.lm_head = LmHead(loader, table)

    def forward(self, ops: Ops) -> tuple[Rows, Rows]:
        token = scaled(ops, ops.embed(self.embeddings), self.embedding_scale)
        x = ops.linear(token, self.token_projection)
        x = ops.add(x, ops.linear(ops.inputs(self.width), self.hidden_projection))
        for block, scale in zip(self.blocks, self.scales, strict=True):
            x = scaled(ops, block.feed_forward(ops, block.attend(ops, x)), scale)
        x = self.norm(ops, x)
        return ops.linear(x, self.post_projection), x


class BorrowedAttention:
    """Queries of its own, over the cache of the model's last layer of the same type."""

    def __init__(self, loader: Loader, layer: int, model: Gemma4) -> None:
        at = f"model.layers.{layer}.self_attn"
        kind = FULL if layer == loader.layers - 1 else loader.layer_type(layer)
        last = {SLIDING if each.shape.window else FULL: each for each in model.attentions}
        if kind not in last:
            raise ModelError(f"the model has no {kind} layer for its assistant to attend to")
        heads = loader.config.size("num_attention_heads", most=1024)
        self.shape, self.rope = last[kind].shape._replace(heads=heads), last[kind].rope
        [self.q] = input_projections(loader, at, self.shape, "q")
        self.q_norm = rms_norm(loader, f"{at}.q_norm", self.shape.head_size)
        self.out = output_projection(loader, at, self.shape)

    def __call__(self, ops: Ops, x: Rows) -> Rows:
        q = self.q_norm(ops, ops.linear(x, self.q))
        return ops.linear(ops.attend(q, self.shape, self.rope), self.out)


def _own_loader(model_loader: Loader) -> Loader:
    """Over the assistant's config and tensors. Its matrices are listed among the model's."""
    theirs, prefix = model_loader.weights, f"{ASSISTANT}."
    tensors = {n.removeprefix(prefix): t for n, t in theirs.tensors.items() if n.startswith(prefix)}
    config = model_loader.config.section(ASSISTANT) | {"final_logit_softcapping": None}
    loader = FAMILIES["gemma4_text"].loader(config, tensors)
    loader.weights.matrices, loader.weights.vocab = theirs.matrices, theirs.vocab
    return loader
