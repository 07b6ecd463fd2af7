"""The hybrids of Mamba-2 and of short convolutions, at their published sizes."""

import math

import pytest
import torch
import transformers

from tests.models import families
from tokenmill import models
from tokenmill.graph.tensor import Tensor
from tokenmill.graph.trace import check_context, trace_decoder


def _attending(layers, kind, other, *indices):
    return {"layer_types": [kind if i in indices else other for i in range(layers)]}


_NEMOTRON = {"model_type": "nemotron_h", "vocab_size": 131072, "time_step_limit": [0.0, math.inf]}
_LFM2 = {"vocab_size": 65536, "hidden_size": 2048, "num_attention_heads": 32}
# By name: the billions of parameters, and the config.
PUBLISHED = {
    "Nemotron-Nano-9B-v2": (
        8.9,
        _NEMOTRON
        | {"hybrid_override_pattern": "M-M-M-MM-M-M-M*-M-M-M*-M-M-M-M*-M-M-M-M*-M-MM-M-M-M-M-M-"}
        | {"hidden_size": 4480, "intermediate_size": 15680, "num_attention_heads": 40}
        | {"mamba_head_dim": 80},
    ),
    "Nemotron-3-Nano-30B-A3B": (
        31.6,
        _NEMOTRON
        | {"hybrid_override_pattern": "MEMEM*E" * 5 + "MEMEMEM*EMEMEMEME"}
        | {"hidden_size": 2688, "num_attention_heads": 32, "num_key_value_heads": 2}
        | {"mamba_num_heads": 64, "n_routed_experts": 128, "num_experts_per_tok": 6}
        | {"moe_intermediate_size": 1856, "moe_shared_expert_intermediate_size": 3712},
    ),
    "granite-4.0-h-small": (
        32.2,
        {"model_type": "granitemoehybrid", "vocab_size": 100352, "tie_word_embeddings": True}
        | {"num_hidden_layers": 40, **_attending(40, "attention", "mamba", 5, 15, 25, 35)}
        | {"hidden_size": 4096, "num_attention_heads": 32, "num_key_value_heads": 8}
        | {"mamba_d_state": 128, "num_local_experts": 72, "num_experts_per_tok": 10}
        | {"intermediate_size": 768, "shared_intermediate_size": 1536},
    ),
    "LFM2-1.2B": (
        1.2,
        {"model_type": "lfm2", **_LFM2, "block_ff_dim": 12288}
        | {"num_hidden_layers": 16, "full_attn_idxs": [2, 5, 8, 10, 12, 14]},
    ),
    "LFM2-8B-A1B": (
        8.3,
        {"model_type": "lfm2_moe", **_LFM2, "num_hidden_layers": 24}
        | _attending(24, families.FULL, "conv", 2, 6, 10, 14, 18, 21)
        | {"intermediate_size": 7168, "num_experts": 32, "moe_intermediate_size": 1792},
    ),
    "LFM3-1.7B": (
        1.7,
        {"model_type": "lfm3", "vocab_size": 128000, "num_hidden_layers": 24}
        | {"hidden_size": 2048, "intermediate_size": 7680, "num_attention_heads": 16},
    ),
}


@pytest.mark.parametrize("name", PUBLISHED)
def test_a_published_size_loads_by_its_shapes_alone(name, caplog):
    billions, config = PUBLISHED[name]
    with torch.device("meta"):
        theirs = transformers.AutoModelForCausalLM.from_config(
            transformers.AutoConfig.for_model(**config)
        )
    tensors = {
        key: Tensor(key, "BF16", tuple(values.shape), lambda *_: pytest.fail("it read a weight"))
        for key, values in (*theirs.named_parameters(), *theirs.state_dict().items())
        if key != "lm_head.weight" or not theirs.config.tie_word_embeddings
    }
    caplog.clear()
    network = models.build(config, tensors)
    check_context(trace_decoder(network), network.trained_context)
    assert not caplog.messages
    assert round(sum(math.prod(m.shape) for m in network.matrices) / 1e9, 1) == billions
