"""Qwen4's multi-token layer, which goes on from all of the model's residual streams."""

from tokenmill.graph import Linear, Ops, Rows
from tokenmill.models import layouts
from tokenmill.models.drafting.base import DraftNetwork
from tokenmill.models.drafting.multi_token import QWEN_NAMES, rename
from tokenmill.models.layers.loader import Loader
from tokenmill.models.layers.norms import stream_norm, zero_centered_rms_norm
from tokenmill.models.qwen4 import Qwen4, StreamBlock, StreamMixer

_NAMES = QWEN_NAMES | {
    "fc_embedding.": "e_proj.",
    "fc_hidden.": "h_proj.",
    "hyper_connection_mixer.": "hyper_connection_mixer.",
}


class StreamsHead(DraftNetwork):
    has_cache = True

    def __init__(self, loader: Loader, model: Qwen4) -> None:
        rename(loader, _NAMES)
        at, weights, width = f"model.layers.{loader.layers}", loader.weights, loader.width
        self.embeddings, self.lm_head = model.embeddings, model.head
        self.output = StreamMixer(loader, f"{at}.hyper_connection_mixer")
        self.token_norm = zero_centered_rms_norm(loader, f"{at}.enorm")
        self.hidden_norm = stream_norm(loader, f"{at}.hnorm", self.output.streams)
        if f"{at}.eh_proj.weight" in weights:  # as in GGUF
            token, hidden = layouts.input_halves(weights.stored(f"{at}.eh_proj", width, 2 * width))
        else:
            token, hidden = (weights.stored(f"{at}.{part}_proj", width, width) for part in "eh")
        for_each_stream = layouts.stacked(f"{at}.h_proj", [hidden.weight] * self.output.streams)
        self.token_projection = weights.use(token)
        self.hidden_projection = weights.use(Linear(for_each_stream))
        self.block = StreamBlock(loader, loader.layers, model.load_mlp)

    def forward(self, ops: Ops) -> tuple[Rows, Rows]:
        streams = self.output.streams
        token = ops.linear(self.token_norm(ops, ops.embed(self.embeddings)), self.token_projection)
        hidden = self.hidden_norm(ops, ops.inputs(streams * token.width))
        x = ops.join_heads(ops.linear(ops.split_heads(hidden, streams), self.hidden_projection))
        x = self.block(ops, ops.add(x, ops.tile(token, streams)))
        return x, self.output(ops, x)
