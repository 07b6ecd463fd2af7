"""Quantized safetensors load with their own values, at their stored size."""

import json
import shutil
from functools import partial

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

import tokenmill
from tests.devices.networks import Network, start
from tests.models import families, quantizers
from tests.models.quantizers import awq, compressed, fp8, gptq, mlx
from tests.models.running import TOKENS, assert_close, build, logits
from tokenmill.checkpoints import open_checkpoint
from tokenmill.errors import ModelError
from tokenmill.graph.grouped import GROUPED, e4m3_values

ALL = 10**6  # rows or columns that share a scale


def tensors_of(format, *weights, **settings):
    groups = {f"group_{i}": {"weights": own} for i, own in enumerate(weights)}
    return {
        "quant_method": "compressed-tensors",
        "format": format,
        "config_groups": groups,
    } | settings


def int_groups(bits, size, **more):
    return {"type": "int", "num_bits": bits, "strategy": "group", "group_size": size} | more


def mixed_bits(name, weight):
    return (compressed(8, 64, True) if "down" in name else compressed(4, 128, True))(name, weight)


FP8, GPTQ, AWQ = ({"quant_method": method} for method in ("fp8", "gptq", "awq"))
DESC_ACT = GPTQ | {"desc_act": True}
FLOATS = {"type": "float", "num_bits": 8}
packed = partial(tensors_of, "pack-quantized")
METHODS = {
    "fp8 blocks": (fp8(128, 128, "_scale_inv"), FP8 | {"weight_block_size": [128, 128]}),
    "fp8 exponents": (fp8(1, 64, "_scale_inv", powers=True), FP8 | {"weight_block_size": [1, 64]}),
    "fp8 matrices": (fp8(ALL, ALL), FP8),
    "fbgemm rows": (fp8(1, ALL), {"quant_method": "fbgemm_fp8"}),
    "compressed fp8": (
        fp8(128, 128, dtype=torch.bfloat16),
        tensors_of(
            "float-quantized", FLOATS | {"strategy": "block", "block_structure": [128, 128]}
        ),
    ),
    "compressed 4": (compressed(4, 128, True), packed(int_groups(4, 128))),
    "compressed 3, zeros": (compressed(3, 32, False), packed(int_groups(3, 32, symmetric=False))),
    "compressed 4 and 8": (mixed_bits, packed(int_groups(4, 128), int_groups(8, 64))),
    "compressed bytes": (
        compressed(8, ALL, False, packs=False),
        tensors_of("int-quantized", {"num_bits": 8, "strategy": "channel", "symmetric": False}),
    ),
    "awq 128": (awq(128), AWQ | {"version": "GEMM", "group_size": 128}),
    "awq 32": (awq(32), AWQ | {"group_size": 32}),
    "gptq 4": (gptq(4, 128), GPTQ | {"bits": 4, "group_size": 128, "desc_act": False}),
    "gptq 3": (gptq(3, 64), GPTQ | {"bits": 3, "group_size": 64}),
    "gptq 8, rows": (gptq(8, ALL), GPTQ | {"bits": 8, "group_size": -1, "desc_act": True}),
    "gptq 4, ordered": (gptq(4, 32, reorder=True), DESC_ACT | {"group_size": 32}),
    "gptq 3, ordered": (gptq(3, 64, reorder=True), DESC_ACT | {"bits": 3, "group_size": 64}),
    "compressed 5, ordered": (
        compressed(5, 32, False, reorder=True),
        packed(int_groups(5, 32, symmetric=False, actorder="group")),
    ),
    "compressed bytes, ordered": (
        compressed(8, 32, True, packs=False, reorder=True),
        tensors_of("int-quantized", int_groups(8, 32, actorder=True)),
    ),
    "gptq v2": (gptq(2, 32, 0), GPTQ | {"bits": 2, "group_size": 32, "format": "gptq_v2"}),
    **{
        f"mlx {bits}": (mlx(bits, group), {"bits": bits, "group_size": group}, "quantization", True)
        for bits, group in [(2, 32), (3, 64), (4, 64), (5, 32), (6, 128), (8, 64)]
    },
}


@pytest.fixture(scope="module")
def dense(tmp_path_factory):
    """The keys' 96 rows fill no block of FP8."""
    sizes = {"hidden_size": 128, "intermediate_size": 384, "num_hidden_layers": 1, "head_dim": 96}
    return families.write_folder(
        tmp_path_factory.mktemp("dense"), "qwen3", num_key_value_heads=1, **sizes
    )


@pytest.mark.parametrize("method", METHODS)
def test_every_weight_has_its_own_value_at_its_stored_size(dense, tmp_path, method):
    folder, plain = quantizers.write(dense, tmp_path, *METHODS[method])
    checkpoint, want = open_checkpoint(folder), load_file(plain / "model.safetensors")
    assert checkpoint.tensors.keys() == want.keys()
    for name, tensor in checkpoint.tensors.items():
        np.testing.assert_array_equal(tensor.floats().reshape(tensor.shape), want[name])
    assert checkpoint.facts.parameters == sum(tensor.numel() for tensor in want.values())

    layer = "model.layers.0.mlp.up_proj"
    matrix = checkpoint.tensors[f"{layer}.weight"]
    np.testing.assert_array_equal(matrix.floats(131, 141), want[matrix.name][131:141])
    stored = load_file(folder / "model.safetensors")
    size = sum(tensor.nbytes for name, tensor in stored.items() if name.startswith(layer))
    assert matrix.format in GROUPED and matrix.read(0, matrix.rows).nbytes <= 1.1 * size


def test_the_cpu_packs_them_without_growth(dense, tmp_path):
    folder, _ = quantizers.write(dense, tmp_path, *METHODS["awq 128"])
    matrix = open_checkpoint(folder).tensors["model.layers.0.mlp.up_proj.weight"]
    device = start(Network(matrix, lambda ops, x: x), weights="auto").device
    assert device.weight_bytes == matrix.read(0, matrix.rows).nbytes


def test_e4m3_is_read_as_torch_reads_it():
    want = torch.arange(256, dtype=torch.uint8).view(torch.float8_e4m3fn).float().numpy()
    np.testing.assert_array_equal(e4m3_values()[~np.isnan(want)], want[~np.isnan(want)])


@pytest.mark.parametrize("method", ["fp8 blocks", "awq 32"])
def test_a_mixture_gives_the_logits_of_its_values(folder_of, tmp_path, method):
    folder, plain = quantizers.write(folder_of("qwen3_moe"), tmp_path, *METHODS[method])
    want = families.transformers_logits(plain, TOKENS)
    assert_close(logits(build(folder)), want)
    got = logits(build(folder), device="cpu", weights="stored", kv_type="f32")
    if method == "fp8 blocks":  # FP8 rounds no activations.
        assert_close(got, want)
    assert np.median(np.abs(got - want)) < 0.02 * want.std()


def test_fp8_is_as_transformers_reads_it_in_fused_experts(tmp_path):
    from transformers import FineGrainedFP8Config
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize

    sizes = {"hidden_size": 128, "moe_intermediate_size": 64, "num_hidden_layers": 1}
    folder = families.save(
        families.model("qwen3_moe", **sizes), tmp_path, save_original_format=False
    )
    stored, want = load_file(folder / "model.safetensors"), {}
    for name in [name for name in stored if ".experts." in name]:  # fused, and stacked
        count, rows, columns = stored[name].shape
        stored[name] = (stored[name] * 500).to(torch.float8_e4m3fn)
        scales = stored[f"{name}_scale_inv"] = torch.rand(count, rows // 32, columns // 64)
        want[name] = Fp8Dequantize(None)._dequantize_one(stored[name], scales)
    save_file(stored, folder / "model.safetensors")
    amend(folder, FineGrainedFP8Config(weight_block_size=(32, 64)).to_dict())
    tensors = open_checkpoint(folder).tensors
    assert len(want) == 2
    for name, values in want.items():
        np.testing.assert_array_equal(tensors[name].floats().reshape(values.shape), values)


def test_mlx_has_its_own_names_norms_and_bits_by_layer(tmp_path):
    source = families.write_folder(tmp_path / "source", "qwen3_5_moe")
    router = "model.layers.0.mlp.gate"

    def method(name, weight):
        return (mlx(8, 64) if name == f"{router}.weight" else mlx(4, 32))(name, weight)

    settings = {"bits": 4, "group_size": 32, router: {"bits": 8, "group_size": 64}}
    folder, plain = quantizers.write(source, tmp_path, method, settings, "quantization", True)
    stored = load_file(folder / "model.safetensors")
    for name, tensor in list(stored.items()):
        if "conv1d" in name:
            stored[name] = tensor.transpose(1, 2).contiguous()
        elif name.endswith("norm.weight") and "linear_attn" not in name:
            stored[name] = tensor + 1
        elif ".experts.0." in name:
            each = [stored.pop(name.replace(".experts.0.", f".experts.{i}.")) for i in range(6)]
            stored[name.replace("experts.0", "switch_mlp")] = torch.stack(each)
    save_file(stored, folder / "model.safetensors")
    assert any("switch_mlp" in name for name in stored)
    assert_close(logits(build(folder)), families.transformers_logits(plain, TOKENS))


def amend(folder, settings):
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": settings}))


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"quant_method": "bitsandbytes"}, "bitsandbytes, which is not supported"),
        (FP8 | {"fmt": "e5m2"}, "fmt set to 'e5m2'"),
        ({"quant_method": "modelopt", "quant_algo": "NVFP4"}, "quant_algo set to 'nvfp4'"),
        (AWQ | {"version": "gemv"}, "version set to 'gemv'"),
        (AWQ | {"zero_point": False}, "zero_point set to False"),
        (GPTQ | {"checkpoint_format": "marlin"}, "checkpoint_format set to 'marlin'"),
        (GPTQ | {"dynamic": {"+:.*mlp.*": {"bits": 8}}}, "differ by layer"),
        (tensors_of("nvfp4-pack-quantized"), "format set to 'nvfp4-pack-quantized'"),
        (packed(int_groups(4, 128, actorder="rows")), "actorder set to 'rows'"),
        (packed(transform_config={"config_groups": {}}), "rotations"),
        (packed(sparsity_config={"format": "sparse-24-bitmask"}), "sparse-24-bitmask"),
        (FP8 | {"weight_block_size": [0, 128]}, "config.json is damaged"),
        (packed("int4"), "config.json is damaged"),
    ],
)
def test_other_variants_are_refused_by_name_from_the_config(dense, tmp_path, settings, cause):
    amend(folder := shutil.copytree(dense, tmp_path / "model"), settings)
    (folder / "model.safetensors").write_bytes(b"not read")
    with pytest.raises(ModelError, match=cause):
        open_checkpoint(folder)


@pytest.mark.parametrize(
    ("written", "cause"),
    [
        ((gptq(4, 32, reorder=True), GPTQ | {"group_size": 32}), "do not match .*g_idx"),
        ((gptq(4, 16), GPTQ | {"group_size": 16}), "groups of 16"),
        ((gptq(4, 32), GPTQ | {"group_size": 64}), "damaged: .*scales has the shape"),
        ((gptq(4, 32), AWQ | {"group_size": 32}), "damaged: .*scales has the shape"),
        ((awq(32), FP8), "the type I32 for"),
        ((fp8(64, 64), FP8 | {"weight_block_size": [128, 128]}), "damaged: .*scale has the shape"),
        ((fp8(1, ALL, "_lost"), FP8), "damaged: it lacks .*weight_scale"),
        ((mlx(4, 64), {"bits": 4, "group_size": 32}, "quantization"), "scales has the shape"),
        ((mlx(4, 32), {"bits": 4, "group_size": 32, "mode": "mxfp4"}, "quantization"), "mxfp4"),
    ],
)
def test_tensors_that_do_not_match_the_config_are_refused(dense, tmp_path, written, cause):
    folder, _ = quantizers.write(dense, tmp_path, *written)
    with pytest.raises(ModelError, match=cause):
        tokenmill.load(folder, device="reference")


def test_settings_that_change_the_values_change_the_fingerprint(dense, tmp_path):
    folder, _ = quantizers.write(dense, tmp_path, gptq(4, 128), GPTQ)
    before = open_checkpoint(folder).fingerprint
    amend(folder, GPTQ | {"checkpoint_format": "gptq_v2"})
    assert open_checkpoint(folder).fingerprint != before
