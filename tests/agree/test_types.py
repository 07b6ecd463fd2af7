"""GGUF's tensor types against llama.cpp's own dequantizers, and NVFP4 through its converter."""

import ctypes
import json
import re

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.agree import converter, vocabularies
from tests.agree.test_decoders import TOKENS, assert_agree
from tests.devices.networks import Network, outputs, random_tensor, start
from tests.models import families
from tokenmill import models
from tokenmill.checkpoints import open_checkpoint
from tokenmill.graph.formats import FORMATS

E2M1 = torch.tensor([sign * size for sign in (1, -1) for size in (0, 0.5, 1, 1.5, 2, 3, 4, 6)])
NOT_LLAMA_CPPS = ("NVFP4_SCALED", "Q2_0_G128")


@pytest.mark.peer
@pytest.mark.parametrize(
    "format", [f for f in FORMATS if re.match(r"[IT]?Q\d|..FP4", f) and f not in NOT_LLAMA_CPPS]
)
def test_a_type_has_llama_cpps_values(peer, format):
    from llama_logits import library_path

    table = random_tensor(np.random.default_rng(0), format, 64, 2048)
    blocks, expected = table.read(0, 64), np.empty(table.shape, np.float32)
    dequantize = ctypes.CDLL(library_path())[f"dequantize_row_{format.lower().replace('_k', '_K')}"]
    dequantize(blocks.ctypes, expected.ctypes, ctypes.c_int64(expected.size))
    got = outputs(start(Network(table, lambda ops, x: x)), list(range(64)))
    np.testing.assert_allclose(got, expected, rtol=0, atol=1e-6 * np.abs(expected).max())


def nvfp4(name, shape):
    """Random tensors as ModelOpt saves one layer, and the weights that they stand for."""
    codes = torch.randint(16, shape, dtype=torch.uint8)
    scales = (torch.rand(shape[0], shape[1] // 16) * 400).to(torch.float8_e4m3fn)
    overall = (torch.rand(()) + 0.5) * 1.5e-4
    saved = {
        name: codes[:, ::2] | codes[:, 1::2] << 4,
        f"{name}_scale": scales,
        f"{name}_scale_2": overall,
        name.replace(".weight", ".input_scale"): torch.tensor(0.01),
    }
    return saved, E2M1[codes.long()] * scales.float().repeat_interleave(16, 1) * overall


@pytest.mark.parametrize(
    ("family", "vocabulary"), [("llama", vocabularies.llama), ("qwen3_moe", vocabularies.smollm)]
)
def test_a_converted_nvfp4_model_gives_transformers_logits(llama_cpp, tmp_path, family, vocabulary):
    vocabularies.write(vocabulary, tmp_path)
    sizes = {"intermediate_size": 192, "vocab_size": vocabularies.SIZES.get(vocabulary, 384)}
    sizes |= {"moe_intermediate_size": 64} if family == "qwen3_moe" else {}
    families.model(family, **sizes).save_pretrained(tmp_path)
    plain, quantized = load_file(weights := tmp_path / "model.safetensors"), {}
    for name in [name for name in plain if name.endswith("_proj.weight")]:
        saved, plain[name] = nvfp4(name, plain[name].shape)
        quantized |= saved
    save_file(plain, weights, {"format": "pt"})
    expected = families.transformers_logits(tmp_path, TOKENS)

    save_file(plain | quantized, weights, {"format": "pt"})
    settings = {"producer": {"name": "modelopt"}, "quantization": {"quant_algo": "NVFP4"}}
    (tmp_path / "hf_quant_config.json").write_text(json.dumps(settings))
    checkpoint = open_checkpoint(converter.model(llama_cpp, tmp_path, tmp_path / "model.gguf"))
    network = models.build(checkpoint.config, checkpoint.tensors)
    assert {matrix.format for matrix in network.matrices} == {"F32", "NVFP4_SCALED"}
    assert_agree(outputs(start(network, weights="f32", device="reference"), TOKENS), expected)
