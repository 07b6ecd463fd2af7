"""What only the families with latent attention have: their forms of file, and their sizes."""

import numpy as np
import pytest
import torch
import transformers

from benchmarks import to_gguf
from tests import tiny
from tests.checkpoints.test_gguf_families import assert_same_logits
from tests.devices.networks import floats
from tests.models import families
from tests.models.running import TOKENS, assert_close, build, logits
from tokenmill import models
from tokenmill.checkpoints import open_checkpoint
from tokenmill.devices.cpu.kernels import latent
from tokenmill.devices.cpu.kernels.pages import Heads
from tokenmill.devices.cpu.pool import SCRATCH_BYTES
from tokenmill.errors import ModelError
from tokenmill.graph.tensor import Tensor
from tokenmill.graph.trace import trace_decoder


@pytest.mark.parametrize(
    ("model_type", "billions", "layers"), [("glm4_moe_lite", 30, 47), ("deepseek_v3", 671, 61)]
)
def test_the_published_sizes_load_and_cache_one_latent(model_type, billions, layers):
    config = transformers.AutoConfig.for_model(model_type)
    with torch.device("meta"):
        shapes = transformers.AutoModelForCausalLM.from_config(config).state_dict()
    tensors = {name: Tensor(name, "BF16", tuple(t.shape), None) for name, t in shapes.items()}
    network = models.build(config.to_dict(), tensors)
    trace_decoder(network)
    assert round(sum(np.prod(matrix.shape) for matrix in network.matrices) / 1e9) == billions
    assert [np.prod(layer.shape) for layer in network.caches] == [512 + 64] * layers
    assert Heads.of(network.caches[0], "q16").head_bytes == 32 * (2 * (512 + 64) + 8)
    for cache_type in "q16", "f32":
        heads = latent.in_groups(Heads.of(network.caches[0], cache_type), SCRATCH_BYTES)
        assert latent.scratch_bytes(heads) <= SCRATCH_BYTES and heads.queries >= 8


def test_queries_without_a_latent_of_their_own(tmp_path):
    config = families.config("deepseek_v3")
    config.q_lora_rank = None
    torch.manual_seed(0)
    model = families.randomize(transformers.AutoModelForCausalLM.from_config(config))
    folder = families.save(model, tmp_path / "m")
    assert_close(logits(build(folder)), families.transformers_logits(folder, TOKENS))
    assert_same_logits(tiny.write_gguf(folder, tmp_path / "m.gguf"), folder)


def test_an_older_file_with_one_up_projection(folder_of, tmp_path):
    folder, changes = folder_of("deepseek_v3"), {}
    for name, values in (arrays := to_gguf.convert(folder)[1]).items():
        if ".attn_v_b." in name:
            keys = name.replace("_v_b", "_k_b")
            both = np.hstack([arrays[keys].swapaxes(1, 2), values]).reshape(-1, values.shape[-1])
            changes |= {name: None, keys: None, name.replace("_v_b", "_kv_b"): both}
    sizes = {"head_count_kv": 4, "key_length": 48, "value_length": 64}
    sizes |= {"key_length_mla": None, "value_length_mla": None}
    metadata = {f"deepseek2.attention.{key}": value for key, value in sizes.items()}
    file = tiny.write_gguf(folder, tmp_path / "m.gguf", metadata=metadata, tensors=changes)
    assert changes
    assert_same_logits(file, folder)


def test_a_quantized_up_projection_gives_the_logits_of_its_values(folder_of):
    folder, name = folder_of("glm4_moe_lite"), "model.layers.1.self_attn.kv_b_proj.weight"
    rounded = floats(open_checkpoint(folder).tensors[name].floats(), "Q4_0")
    got, want = (
        logits(build(folder, tensors={name: t})) for t in (rounded, floats(rounded.floats()))
    )
    np.testing.assert_array_equal(got, want)


def test_multi_token_layers_change_nothing(tmp_path):
    """They follow the model's own, under the same names."""
    model = families.model("glm4_moe_lite", num_hidden_layers=3)
    folder = families.save(model, tmp_path)
    network = build(folder, {"num_hidden_layers": 2, "num_nextn_predict_layers": 1})
    model.model.layers = model.model.layers[:2]
    with torch.no_grad():
        assert_close(logits(network, [5, 6, 7]), model(torch.tensor([[5, 6, 7]])).logits[0])


def test_a_file_of_deepseek_v2_is_refused_by_name(folder_of, tmp_path):
    without_bias = {"blk.1.exp_probs_b.bias": None}
    file = tiny.write_gguf(folder_of("deepseek_v3"), tmp_path / "m.gguf", tensors=without_bias)
    with pytest.raises(ModelError, match="as in DeepSeek-V2, is not supported"):
        open_checkpoint(file)
