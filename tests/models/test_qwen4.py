"""Qwen4 at other shapes and at its published size, and its n-gram table, which stays on disk."""

import builtins
import io
import json
import math
import os
import re
import shutil
from functools import partial

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers.models.qwen4_exp import modeling_qwen4_exp

import tokenmill
from tests.adapters import trained
from tests.devices.networks import outputs, stored
from tests.engine.conftest import clock  # noqa: F401
from tests.engine.test_equal_bits import check_schedules
from tests.models import families, quantizers
from tests.models.families import FULL, LINEAR, QWEN4_DENSE, QWEN4_MOE, transformers_logits
from tests.models.running import TOKENS, assert_close, build, logits
from tokenmill import devices, models
from tokenmill.checkpoints import open_checkpoint
from tokenmill.devices.cpu.device import CpuDevice
from tokenmill.devices.reference.device import ReferenceDevice
from tokenmill.errors import ModelError
from tokenmill.graph.tensor import Tensor
from tokenmill.graph.trace import trace_decoder
from tokenmill.runtime.batch import Adapting
from tokenmill.runtime.runner import PlacedNetwork

large = partial(pytest.param, marks=pytest.mark.large)
WITH_ENDS = [2 if i in (0, 9, 10, 12, 40, 43, 100) else token for i, token in enumerate(TOKENS)]
"""Token 2 ends a text, and no n-gram reaches back past it."""
ODD = {"hidden_size": 52, "hc_count": 3, "hc_lowrank": 7, "indexer_head_dim": 10}
ODD |= {"indexer_compress_ratio": 3, "output_gate_type": None}
TWO_TABLES = {"layer_types": [LINEAR, "indexed_attention", LINEAR], "num_hidden_layers": 3}
TWO_TABLES |= {"ple_layer_ids": [3, 1], "ngram_size": 4, "heads_per_ngram": 2, "ple_embed_dim": 30}
TWO_TABLES |= {"ple_conv_kernel_size": 2, "eos_token_id": [2, 7], "seed": 5}
# Its two convolutions have the same channels and taps.
TWIN_STATES = {"ple_conv_kernel_size": 2, "norm_topk_prob": False, "split_ngram_parts": 1}
DEFAULTS = {"layer_types": None, "num_hidden_layers": 4, "rope_parameters": None}
DEFAULTS |= dict.fromkeys(("indexer_head_dim", "indexer_budget", "indexer_compress_ratio"))
LONG_BLOCKS = {"indexer_compress_ratio": 16, "indexer_budget": 32, "layer_types": [FULL, FULL]}


@pytest.mark.parametrize(
    "changes",
    [
        pytest.param(ODD | TWO_TABLES, id="odd sizes and two tables"),
        large(TWIN_STATES | QWEN4_MOE, id="twin states"),
        large(QWEN4_DENSE | DEFAULTS, id="defaults"),
        large(QWEN4_DENSE | LONG_BLOCKS | {"hc_count": 2}, id="long blocks"),
    ],
)
def test_other_shapes_match_transformers(tmp_path, changes):
    folder = families.write_folder(tmp_path, "qwen4_exp", **changes)
    want, tensors = transformers_logits(folder, WITH_ENDS), open_checkpoint(folder).tensors
    assert_close(logits(build(folder), WITH_ENDS, device="cpu"), want)
    terse = models.build(families.given("qwen4_exp", **changes), tensors)
    assert_close(logits(terse, WITH_ENDS), want)


def test_of_blocks_with_equal_scores_the_first_are_chosen(tmp_path, monkeypatch):
    in_order = partial(modeling_qwen4_exp.select_topk_indices, deterministic=True)
    monkeypatch.setattr(modeling_qwen4_exp, "select_topk_indices", in_order)
    folder = families.write_folder(tmp_path, "qwen4_exp", indexer_n_heads=1)
    want = transformers_logits(folder, TOKENS)
    assert_close(logits(build(folder)), want)
    assert np.abs(logits(build(folder, {"indexer_budget": 28})) - want).max() > 0.01


@pytest.mark.large
@pytest.mark.parametrize("changes", [QWEN4_DENSE, QWEN4_MOE | ODD], ids=["dense", "odd"])
def test_the_other_types_have_equal_bits(tmp_path, clock, changes):  # noqa: F811
    repetitive = {"tie_word_embeddings": True, "initializer_range": 0.04}
    folder = families.write_folder(tmp_path, "qwen4_exp", **changes | repetitive)
    check_schedules(open_checkpoint(folder), clock, "q8", "q16")


@pytest.mark.parametrize(
    ("family", "targets"),
    [
        ("qwen3_next", ["in_proj_qkvz", "in_proj_ba", "out_proj"]),
        large("qwen4_exp", ["index_qk_proj", "input_mix_weight_up", "key_proj", "in_proj_z"]),
    ],
)
def test_an_adapter_of_the_fused_layers_matches_peft(folder_of, tmp_path, family, targets):
    model = trained.write_peft(folder_of(family), tmp_path, target_modules=targets)
    runner = trained.runner_of(folder_of(family), tmp_path, device="reference")
    [got] = trained.logits(runner, trained.entry(TOKENS[:40], [Adapting(0, 1.0)]))
    assert_close(got, trained.peft_logits(model, TOKENS[:40]))


def test_heads_that_lie_outside_the_table_are_refused(folder_of):
    name = "model.layers.0.ple.ple_embedding.ngram_heads_offsets"
    offsets = stored("I64", (2,), np.array([0, 2000]))
    with pytest.raises(ModelError, match="do not lie within their table of 2048 rows"):
        logits(build(folder_of("qwen4_exp"), tensors={name: offsets}))


def test_an_fp8_table_has_one_scale_for_all_its_shards(folder_of, tmp_path):
    settings = {"quant_method": "fp8", "weight_block_size": [32, 32]}
    method = quantizers.fp8(32, 32, "_scale_inv")
    folders = quantizers.write(folder_of("qwen4_exp"), tmp_path, method, settings)
    files = [folder / "model.safetensors" for folder in folders]
    (quantized, plain), scale = map(load_file, files), torch.tensor([0.0013], dtype=torch.bfloat16)
    for name in [name for name in plain if ".shard_" in name]:
        quantized[name] = (plain[name] / scale).to(torch.float8_e4m3fn)
        quantized[name.partition("shard_")[0] + "weight_scale"] = scale
        plain[name] = quantized[name].float() * scale.float()
    for tensors, file in zip((quantized, plain), files, strict=True):
        save_file(tensors, file)
    assert_close(logits(build(folders[0])), transformers_logits(folders[1], TOKENS))


def with_a_hole(folder, target, size):
    """A copy whose table has one more shard of so many bytes, which take no room on the disk."""
    shutil.copytree(folder, target)
    data = (target / "model.safetensors").read_bytes()
    start = 8 + int.from_bytes(data[:8], "little")
    header, end = json.loads(data[8:start]), len(data) - start
    [last] = [name for name in header if name.endswith("shard_3.weight")]
    shard = {"dtype": "F32", "shape": [size // 128, 32], "data_offsets": [end, end + size]}
    text = json.dumps(header | {last.replace("shard_3", "shard_4"): shard}).encode()
    with (target / "model.safetensors").open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text + data[start:])
        file.truncate(file.tell() + size)
    return target


def answer(model):
    return model.generate(TOKENS, max_tokens=3, temperature=0, logprobs=5).logprobs


def test_a_table_is_never_packed_copied_or_hashed(folder_of, tmp_path, monkeypatch):
    with tokenmill.load(folder_of("qwen4_exp"), threads=1) as model:
        want = answer(model)
    size, read, usual = 2**36, [], builtins.open
    folder = with_a_hole(folder_of("qwen4_exp"), tmp_path / "m", size)

    class Counted(io.FileIO):
        def readinto(self, buffer):
            read.append(len(buffer))
            assert sum(read) < 2**23
            return super().readinto(buffer)

    def opening(path, *args, **options):
        counts = str(path).endswith("model.safetensors")
        return io.BufferedReader(Counted(path)) if counts else usual(path, *args, **options)

    monkeypatch.setattr(builtins, "open", opening)
    with tokenmill.load(folder, threads=1, memory=2**28, disk_cache=True) as model:
        assert answer(model) == want
        assert model.info.bytes > size and model.info.weight_bytes < 2**20
    assert read


def test_another_table_gives_another_fingerprint(folder_of, tmp_path):
    file = shutil.copytree(folder_of("qwen4_exp"), tmp_path / "m") / "model.safetensors"
    before = open_checkpoint(file.parent)
    fingerprint, times = before.fingerprint, file.stat()
    file.chmod(0o600)
    assert open_checkpoint(file.parent).fingerprint == fingerprint

    network = models.build(before.config, before.tensors)
    runner = devices.start(network, devices.RunnerOptions(device="reference"))
    with file.open("r+b") as stream:
        stream.seek(next(iter(before.tables.values())).offset + 5000)
        stream.write(b"\1\2\3\4")
    os.utime(file, ns=(times.st_atime_ns, times.st_mtime_ns + 1))
    assert open_checkpoint(file.parent).fingerprint != fingerprint
    with pytest.raises(ModelError, match="changed while the model was running"):
        outputs(runner, TOKENS[:2])


_FLASH_NEXT = {  # Qwen3.8-Flash-Next
    "hidden_size": 2560,
    "num_hidden_layers": 48,
    "num_attention_heads": 24,
    "linear_num_value_heads": 48,
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e7, "partial_rotary_factor": 0.25},
    "indexer_n_heads": 4,
    "indexer_kv_heads": 1,
    "indexer_head_dim": 128,
    "indexer_budget": 2048,
    "indexer_compress_ratio": 4,
    "moe_intermediate_size": 640,
    "shared_expert_intermediate_size": 640,
    "ple_layer_ids": [2],
    "eos_token_id": 248044,
}


@pytest.mark.parametrize(
    ("model_type", "sizes", "table_rows"),
    [
        ("qwen4_exp_text", _FLASH_NEXT, 320_001_536),
        ("qwen3_next", {}, 0),  # transformers' defaults are the sizes of Qwen3-Next-80B-A3B.
        large("qwen4_text", {}, 0),
        large("qwen4_moe_text", {}, 0),
    ],
)
def test_a_published_size_loads_by_shapes_alone(model_type, sizes, table_rows):
    config = transformers.AutoConfig.for_model(model_type, **sizes)
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config)
    shapes = {name: tuple(values.shape) for name, values in model.state_dict().items()}
    tensors = {name: Tensor(name, "BF16", shape, None) for name, shape in shapes.items()}
    for name, module in model.named_modules():
        if name.endswith("ple_embedding"):
            assert module.ngram_embedding.num_embeddings == table_rows
            for part, values in [
                ("layer_multipliers", [3, 5, 7]),
                ("ngram_heads_vocab_sizes", module.head_vocab_sizes),
                ("ngram_heads_offsets", module.head_offsets),
            ]:
                tensors[f"{name}.{part}"] = stored("I64", (len(values),), np.array(values))

    def open_device(shard, options):
        return (ReferenceDevice if options.device == "reference" else CpuDevice)(shard, options)

    network, options = models.build(config.to_dict(), tensors), devices.RunnerOptions("q8")
    graphs = [trace_decoder(network)]
    placed = PlacedNetwork(network, graphs, options, devices.Placement(), open_device)
    matrices = (s for name, s in shapes.items() if s[1:] and not re.search("conv1d|ngram", name))
    loaded = sum(map(math.prod, matrices))
    assert sum(math.prod(m.shape) for m in network.matrices if m.name[-4:] != "sums") == loaded
    assert loaded < placed.weight_bytes < 1.125 * loaded  # 8 bits each, and their scales
