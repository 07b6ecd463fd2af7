"""Files as Ollama's converter writes them, and as its store keeps them."""

# ruff: noqa: F811  (the fixtures are imported)

import hashlib
import struct

import numpy as np
import pytest

import tokenmill
from tests import tiny
from tests.checkpoints.test_gguf_families import assert_same_logits, folder_of, write  # noqa: F401
from tokenmill.checkpoints import open_checkpoint
from tokenmill.checkpoints.gguf.header import read_header
from tokenmill.errors import ModelError

OWN = {"tokenizer.ggml.add_padding_token": False}


def in_store(file):
    blob = file.parent / "blobs" / f"sha256-{hashlib.sha256(file.read_bytes()).hexdigest()}"
    blob.parent.mkdir()
    return file.rename(blob)


def refusal(path):
    with pytest.raises(ModelError) as caught:
        tokenmill.load(path)
    return str(caught.value)


def test_a_blob_that_llama_cpp_wrote_runs(folder_of, write):
    assert_same_logits(in_store(write("llama")), folder_of("llama"))


@pytest.mark.parametrize(
    ("metadata", "tensors", "cause"),
    [
        ({"llama.attention.layer_norm_rms_epsilon": None}, {}, "lacks 'llama.attention.layer_norm"),
        ({"llama.attention.head_count_kv": [0, 2]}, {}, "head_count_kv should be of type int"),
        (OWN | {"llama.mrope_sections": [1, 2]}, {}, "mrope_sections"),
        (OWN | {"tokenizer.ggml.pre": "default"}, {}, "default"),
        (OWN, {"blk.0.attn_out.weight": np.ones((64, 64))}, "attn_out.weight"),
        (OWN | {"llama.feed_forward_length": 128}, {}, "has the shape"),
    ],
)
def test_a_sound_blob_that_cannot_run_is_named_as_ollamas(write, metadata, tensors, cause):
    message = refusal(in_store(write("llama", metadata=metadata, tensors=tensors)))
    assert "is Ollama's own variant of llama" in message
    assert cause in message and "damaged" not in message


def test_a_copy_outside_the_store_is_known_by_its_keys(write):
    lacking = {"llama.attention.layer_norm_rms_epsilon": None}
    assert "Ollama's own variant" in refusal(write("llama", metadata=lacking | OWN))
    assert "is damaged" in refusal(write("llama", metadata=lacking))


def test_ollamas_own_number_for_a_type_is_named_as_its_variant(write):
    file = write("llama", metadata={"general.architecture": "gptoss"})
    entry = b"output_norm.weight" + struct.pack("<IQ", 1, 64)
    file.write_bytes(file.read_bytes().replace(entry + bytes(4), entry + struct.pack("<I", 4)))
    message = refusal(file)
    assert "Ollama's own variant of gptoss" in message and "number 4" in message


def test_a_blob_that_was_cut_short_is_still_called_damaged(write):
    blob = in_store(write("llama", metadata=OWN))
    blob.write_bytes(blob.read_bytes()[:-100])
    assert "SHA-256 is not the published one" in refusal(blob)


def test_an_unknown_architecture_is_not_blamed_on_ollama(write):
    blob = in_store(write("llama", metadata=OWN | {"general.architecture": "rwkv7"}))
    assert "the architecture 'rwkv7' is not supported" in refusal(blob)


def test_glm_with_ollamas_keys_gives_the_same_logits(folder_of, write, tmp_path):
    usual = {k: v for k, v in read_header(write("glm4_moe_lite"))[0].items() if "deepseek2." in k}
    own = {key.replace("deepseek2", "glm4moelite"): value for key, value in usual.items()}
    sizes = {"head_count_kv": 4, "key_length": 48, "value_length": 64, "value_length_mla": 32}
    own |= {f"glm4moelite.attention.{key}": value for key, value in sizes.items()}
    metadata = dict.fromkeys(usual) | own | {"general.architecture": "glm4moelite"}
    file = tiny.write_gguf(folder_of("glm4_moe_lite"), tmp_path / "o.gguf", metadata=metadata)
    assert open_checkpoint(file).config["model_type"] == "deepseek_v3"
    assert_same_logits(file, folder_of("glm4_moe_lite"))
