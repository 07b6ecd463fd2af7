"""The forms in which published checkpoints hold a model, which differ from a plain save."""

import json
from dataclasses import replace

import numpy as np
import pytest
import safetensors.torch
import torch
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from tests.devices.networks import floats
from tests.models import families
from tests.models.families import transformers_logits
from tests.models.running import TOKENS, assert_close, build, logits
from tokenmill import models
from tokenmill.checkpoints import open_checkpoint
from tokenmill.devices import RunnerOptions
from tokenmill.errors import ModelError

LEFT_OUT = {
    "inkling2": "model.vision_tower",
    "mistral3": "multi_modal_projector, vision_tower",
    "muse_glimmer": "model.vision_adapter, model.vision_projection, model.vision_tower",
}


def values(tensor):
    return tensor.floats().reshape(tensor.shape)


@pytest.mark.parametrize("wrapper", families.WRAPPERS)
def test_a_multimodal_checkpoint_runs_as_text_and_names_a_tower_that_is_left_out(
    tmp_path, caplog, wrapper
):
    model, unused = families.wrapper(wrapper), LEFT_OUT.get(wrapper)
    folder = families.save(model, tmp_path)
    with torch.no_grad():
        tokens = [
            token for token in TOKENS if token != getattr(model.config, "image_token_id", None)
        ]
        want = model(torch.tensor([tokens])).logits[0].numpy()

    caplog.clear()
    assert_close(logits(build(folder), tokens), want)
    warning = f"Loading as a text model, without these parts: {unused}."
    assert caplog.messages == ([warning] if unused else [])


def test_a_stored_head_wins_over_a_config_that_ties_it(folder_of):
    folder = folder_of("llama")
    assert "lm_head.weight" in open_checkpoint(folder).tensors
    tied = build(folder, {"tie_word_embeddings": True})
    np.testing.assert_array_equal(logits(tied), logits(build(folder)))


def test_unused_tensors_are_reported_but_spare_copies_are_not(folder_of, caplog):
    copies = ["model.layers.5.self_attn.k_proj.weight"]
    unused = ["mtp.fc.weight", "mtp.layers.0.norm.weight", "model.layers.6.mlp.gain"]
    build(folder_of("gemma4"), tensors=dict.fromkeys(copies + unused, floats([0.0])))
    parts = "model.layers.*.mlp.gain, mtp"
    assert caplog.messages == [f"Loading as a text model, without these parts: {parts}."]


def test_a_tensor_that_a_layer_would_ignore_is_refused(folder_of):
    name = "model.layers.1.mlp.up_proj.weight_scale"
    with pytest.raises(ModelError, match=f"{name} is not supported"):
        build(folder_of("llama"), tensors={name: floats([2.0])})


@pytest.mark.parametrize("family", ["mixtral", "qwen3_moe", "qwen3_5_moe"])
def test_fused_experts_equal_one_tensor_for_each(tmp_path, folder_of, family):
    folder = families.save(families.model(family), tmp_path, save_original_format=False)
    assert "model.layers.0.mlp.experts.gate_up_proj" in open_checkpoint(folder).tensors
    np.testing.assert_array_equal(logits(build(folder)), logits(build(folder_of(family))))


def test_stacked_experts_equal_gpt_oss_own_form(folder_of):
    folder, changes = folder_of("gpt_oss"), {}
    for name, tensor in open_checkpoint(folder).tensors.items():
        at, found, own = name.partition(".experts.")
        if found:
            kind = "bias" if own.endswith("bias") else "weight"
            stored = values(tensor) if kind == "bias" else values(tensor).swapaxes(1, 2)
            halves = {"gate": stored[:, ::2], "up": stored[:, 1::2]}
            for part, data in (halves if "gate" in own else {"down": stored}).items():
                changes |= {name: None, f"{at}.experts.{part}_proj.{kind}": floats(data)}
    np.testing.assert_array_equal(logits(build(folder, tensors=changes)), logits(build(folder)))


def test_gpt_oss_in_bfloat16(tmp_path):
    folder = families.save(families.model("gpt_oss").bfloat16(), tmp_path)
    assert_close(logits(build(folder), device="cpu"), transformers_logits(folder, TOKENS))


@pytest.fixture(scope="module")
def mxfp4(tmp_path_factory):
    """A folder as gpt-oss is published, and transformers' logits for its dequantized weights."""
    model, packed = families.model("gpt_oss"), {}
    for name, weight in model.state_dict().items():
        if name.endswith("_proj"):
            experts, inputs, outputs = weight.shape
            blocks = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
            scales = torch.randint(118, 122, blocks.shape[:-1], dtype=torch.uint8)
            weight.copy_(convert_moe_packed_tensors(blocks, scales, dtype=torch.float32))
            packed |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
        else:
            packed[name] = weight
    folder = families.save(model, tmp_path_factory.mktemp("mxfp4"))
    want = transformers_logits(folder, TOKENS)
    safetensors.torch.save_file(packed, folder / "model.safetensors")
    config = json.loads((folder / "config.json").read_text())
    config["quantization_config"] = {"quant_method": "mxfp4"}
    (folder / "config.json").write_text(json.dumps(config))
    return folder, want


def test_mxfp4_keeps_its_codes(mxfp4):
    folder, want = mxfp4
    network = build(folder)
    experts = [matrix for matrix in network.matrices if len(matrix.shape) == 3]
    assert {RunnerOptions("auto").format_of(matrix, network) for matrix in experts} == {"MXFP4"}
    assert_close(logits(network, device="cpu"), want)
    assert np.median(abs(logits(network, weights="stored", device="cpu") - want)) < 0.01


@pytest.mark.parametrize(
    ("name", "tensor", "message"),
    [
        ("down_proj_scales", None, "lacks the tensor .*down_proj_scales"),
        ("down_proj_scales", floats(np.ones((6, 64, 3))), "cannot have the type F32"),
        ("down_proj_bias", replace(floats(np.ones((6, 64))), format="U8"), "the type U8"),
    ],
)
def test_damaged_mxfp4_is_refused(mxfp4, name, tensor, message):
    with pytest.raises(ModelError, match=message):
        build(mxfp4[0], tensors={f"model.layers.0.mlp.experts.{name}": tensor})


@pytest.mark.parametrize(
    "family",
    [
        "phi3",
        "gpt2",
        "deepseek_v3",
        "mixtral",
        "gemma4_moe",
        "gpt_oss",
        "qwen3_5",
        "qwen3_next",
        "mxfp4",
    ],
)
def test_a_view_gives_the_same_rows_in_any_pieces(folder_of, mxfp4, family):
    for matrix in build(mxfp4[0] if family == "mxfp4" else folder_of(family)).matrices:
        pieces = [matrix.read(i, min(i + 37, matrix.rows)) for i in range(0, matrix.rows, 37)]
        np.testing.assert_array_equal(np.vstack(pieces), matrix.read(0, matrix.rows))


def test_gpt2_without_its_prefix_or_with_plain_matrices(folder_of):
    checkpoint = open_checkpoint(folder_of("gpt2"))
    want = logits(build(folder_of("gpt2")))
    bare = {name.removeprefix("transformer."): t for name, t in checkpoint.tensors.items()}
    np.testing.assert_array_equal(logits(models.build(checkpoint.config, bare)), want)
    turned = {n: floats(values(t).T) for n, t in checkpoint.tensors.items() if ".c_" in n}
    got = logits(build(folder_of("gpt2"), {"linear_layout": True}, turned))
    np.testing.assert_array_equal(got, want)
