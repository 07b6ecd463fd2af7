"""Draft heads: small networks that come with a model, and guess its further tokens."""

import logging
from collections.abc import Callable
from typing import Any

from tokenmill.checkpoints import Checkpoint
from tokenmill.checkpoints.heads import ASSISTANT
from tokenmill.errors import ModelError
from tokenmill.graph.draft_head import trace_with_head
from tokenmill.models.drafting import multi_token
from tokenmill.models.drafting.base import DraftNetwork, common_tokens
from tokenmill.models.drafting.gemma_assistant import GemmaAssistant
from tokenmill.models.drafting.streams import StreamsHead
from tokenmill.models.layers.decoder import Decoder
from tokenmill.models.layers.loader import Loader

log = logging.getLogger(__name__)

_MAX_LAYERS = 8  # of a multi-token head

_LIKE_LLAMA = "qwen3 qwen3_moe qwen3_5_text qwen3_5_moe_text qwen3_next deepseek_v3 glm4_moe_lite"
HEADS: dict[str, Callable[[Loader, Any], DraftNetwork]] = {
    **dict.fromkeys(_LIKE_LLAMA.split(), multi_token.like_llama),
    "nemotron_h": multi_token.nemotron,
    **dict.fromkeys(("qwen4_text", "qwen4_moe_text", "qwen4_exp_text"), StreamsHead),
    **dict.fromkeys(("gemma4_text", "gemma4_unified_text"), GemmaAssistant),
}
"""By `model_type`: what builds the head, from the model's loader and its finished decoder."""


def add_head(checkpoint: Checkpoint, loader: Loader, decoder: Decoder, *, wanted: bool) -> None:
    """Give the decoder its `draft_head`, if one is wanted and the checkpoint has one.

    A model runs as well without, so a head that cannot be used only costs a warning.
    """
    weights, build = loader.weights, HEADS.get(loader.config.get("model_type"))
    apart = ("mtp.", "model.mtp.", f"{ASSISTANT}.")
    signs = (*apart, f"model.layers.{loader.layers}.eh_proj.")
    if not build or not any(name.startswith(signs) for name in weights.tensors):
        return
    if wanted:
        growing: list[list[Any]] = [loader.caches, weights.matrices, weights.vocab, weights.exact]
        lengths = list(map(len, growing))
        loader.config = loader.config.updated({ASSISTANT: checkpoint.config.get(ASSISTANT)})
        try:
            head = build(loader, decoder)
            head.has_state = any(cache.kind == "state" for cache in loader.caches[lengths[0] :])
            head.reduce_vocabulary(loader, common_tokens(checkpoint.tokenizer, decoder.vocab_size))
            trace_with_head(decoder, head)  # This checks its shapes.
            decoder.draft_head = head
        except ModelError as error:
            log.warning("%s: going without its draft head, since %s.", checkpoint.name, error)
            for items, length in zip(growing, lengths, strict=True):
                del items[length:]
    weights.skip(*apart, *(f"model.layers.{loader.layers + n}." for n in range(_MAX_LAYERS)))
