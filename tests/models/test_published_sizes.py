"""Multimodal models whose configs default to a published size load by their shapes alone."""

import math

import pytest
import torch
import transformers
from transformers.core_model_loading import revert_weight_conversion

from tokenmill import models
from tokenmill.graph.tensor import Tensor
from tokenmill.graph.trace import check_context, trace_decoder

# By name: the model_type, that of its text model, and the billions of parameters in that.
PUBLISHED = {
    "Mistral-Small-3.2-24B": ("mistral3", None, 24),
    "Ministral-3-8B": ("mistral3", "ministral3", 8),
    "Muse-Glimmer-30B": ("muse_glimmer", None, 28),
    "Inkling-2-Small": ("inkling2", None, 594),
}


@pytest.mark.large
@pytest.mark.parametrize("name", PUBLISHED)
def test_a_published_size_loads(name):
    model_type, text, billions = PUBLISHED[name]
    own = {"text_config": {"model_type": text}} if text else {}
    config = transformers.AutoConfig.for_model(model_type, tie_word_embeddings=False, **own)
    with torch.device("meta"):
        model = transformers.AutoModelForImageTextToText.from_config(config)
        stored = revert_weight_conversion(model, model.state_dict())
    tensors = {key: Tensor(key, "BF16", tuple(t.shape), None) for key, t in stored.items()}
    network = models.build(config.to_dict(), tensors)
    check_context(trace_decoder(network), network.trained_context)
    ours = sum(math.prod(matrix.shape) for matrix in network.matrices)
    theirs = model.model.language_model.num_parameters() + model.lm_head.weight.numel()
    assert ours == pytest.approx(theirs, rel=1e-4) and round(theirs / 1e9) == billions
