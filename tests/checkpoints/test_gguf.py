import os
import random
import subprocess
import sys
from contextlib import suppress

import gguf
import numpy as np
import pytest

from tests import tiny
from tokenmill.chat import ChatTemplate
from tokenmill.checkpoints import open_checkpoint
from tokenmill.checkpoints.gguf.header import Metadata, read_header
from tokenmill.checkpoints.gguf.tokenizer import end_tokens, read_vocabulary
from tokenmill.errors import ModelError, RequestError
from tokenmill.graph.tensor import dequantize

Type = gguf.GGMLQuantizationType


@pytest.fixture
def write(original, tmp_path):
    return lambda *args, **options: tiny.write_gguf(original, tmp_path / "m.gguf", *args, **options)


@pytest.mark.parametrize("type", ["F32", "F16", "BF16", "Q8_0", "Q4_0", "Q5_1"])
def test_tensors_get_back_their_names_and_row_order(original, write, type):
    tensors, expected = open_checkpoint(write(type)).tensors, open_checkpoint(original).tensors
    assert tensors.keys() == expected.keys()
    for name, tensor in tensors.items():
        stored = Type[type if len(tensor.shape) == 2 else "F32"]
        rounded = gguf.dequantize(gguf.quantize(expected[name].floats(), stored), stored)
        assert (tensor.shape, tensor.format) == (expected[name].shape, stored.name)
        np.testing.assert_array_equal(tensor.floats(), rounded)


@pytest.mark.parametrize(("start", "stop"), [(0, 1), (7, 9), (15, 49), (63, 64), (16, 16)])
def test_a_range_of_rows_may_cut_through_heads(original, write, start, stop):
    name = "model.layers.1.self_attn.q_proj.weight"
    np.testing.assert_array_equal(
        open_checkpoint(write()).tensors[name].read(start, stop),
        open_checkpoint(original).tensors[name].read(start, stop),
    )


def test_the_file_alone_gives_config_tokenizer_and_template(original, write):
    opened, expected = open_checkpoint(write()), open_checkpoint(original)
    assert (opened.name, opened.is_gguf, expected.is_gguf) == ("m", True, False)
    assert opened.config.keys() <= expected.config.keys()
    for key in opened.config.keys() & expected.config.keys():
        assert opened.config[key] == pytest.approx(expected.config[key]), key
    messages = [{"role": "user", "content": text} for text in tiny.CORPUS]
    ours, theirs = (ChatTemplate(c.chat_template, c.tokenizer) for c in (opened, expected))
    assert ours.encode(messages) == theirs.encode(messages)
    assert opened.tokenizer.token_bytes(383) == b""


def test_rope_scalings_and_tied_embeddings(write):
    divisors = np.arange(1, 9, dtype=np.float32)
    opened = open_checkpoint(write(tensors={"rope_freqs.weight": divisors, "output.weight": None}))
    assert opened.config["rope_divisors"] == [*range(1, 9)]
    assert opened.config["tie_word_embeddings"] and "lm_head.weight" not in opened.tensors

    scaling = {"llama.rope.scaling.factor": 4.0}
    config = open_checkpoint(write(metadata=scaling)).config
    assert config["rope_parameters"] == {"rope_type": "linear", "factor": 4, "rope_theta": 1e4}
    scaling |= {
        "llama.rope.scaling.type": "yarn",
        "llama.rope.scaling.original_context_length": 128,
    }
    assert open_checkpoint(write(metadata=scaling)).config["rope_parameters"] == {
        "rope_theta": 1e4,
        "rope_type": "yarn",
        "factor": 4,
        "original_max_position_embeddings": 128,
        "attention_factor": pytest.approx(1.1386294),
        "beta_fast": 32,
        "beta_slow": 1,
    }


def test_end_tokens_and_sampling(write):
    metadata = {
        "tokenizer.ggml.eot_token_id": 0,
        "tokenizer.ggml.eom_token_id": 1,
        "general.sampling.temp": 0.6,
        "general.sampling.top_k": 20,
    }
    opened = open_checkpoint(write(metadata=metadata))
    assert (opened.end_tokens, opened.sampling) == ({0, 1, 2}, {"temperature": 0.6, "top_k": 20})


@pytest.mark.parametrize(
    ("kind", "ends", "others"),
    [
        (3, "<|eot_id|> <|eom_id|> <|end_of_text|>", "<|python_tag|>"),  # Llama 3.2
        (3, "<|endoftext|> <|end|> </s>", "<|user|>"),
        (3, "<|return|> <|call|>", "<|end|>"),
        (1, "<turn|> <eos> <|tool_response>", "</s> <tool_response|>"),  # Gemma 4
    ],
)
def test_well_known_ends_end_an_answer_whatever_the_template_writes(kind, ends, others):
    tokens = [*ends.split(), *others.split()]
    metadata = {
        "tokenizer.ggml.tokens": tokens,
        "tokenizer.ggml.token_type": [kind] * len(tokens),
        "tokenizer.ggml.eos_token_id": 0,
    }
    assert {tokens[id] for id in end_tokens(Metadata(metadata))} == set(ends.split())


def test_sentencepiece_that_is_stored_as_wordpiece_is_refused():
    tokens = [f"▁{piece}{number}" for number in range(60) for piece in ("▁le", "s")]
    metadata = {"tokenizer.ggml.model": "bert", "tokenizer.ggml.tokens": tokens}
    with pytest.raises(ModelError, match="CamemBERT"):
        read_vocabulary(Metadata(metadata))


def test_suppressed_tokens_are_those_that_have_a_logit(write):
    file = write(metadata={"tokenizer.ggml.suppress_tokens": [5, 7, -1, 384]})
    assert open_checkpoint(file).suppressed_tokens == {5, 7}


def test_a_second_template_for_tools_is_read(write):
    file = write(metadata={"tokenizer.chat_template.tool_use": "tools"})
    assert open_checkpoint(file).tool_template == "tools"


def test_strings_of_any_length_are_read_across_buffers(write):
    strings = ["", "é" * 40_000, *map(str, range(20_000)), ""]
    metadata = read_header(write(metadata={"general.tags": strings, "general.last": 7}))[0]
    assert (metadata["general.tags"], metadata["general.last"]) == (strings, 7)


def test_without_a_template_chat_is_refused_and_text_still_encodes(write):
    opened = open_checkpoint(write(metadata={"tokenizer.chat_template": None}))
    with pytest.raises(RequestError, match="no chat template"):
        ChatTemplate(opened.chat_template, opened.tokenizer).encode(
            [{"role": "user", "content": "Hi"}]
        )
    ids = opened.tokenizer.encode("Hi", add_special=True, parse_special=False)
    assert opened.tokenizer.decode(ids) == "Hi"


def test_split_files_equal_one_file_and_a_missing_one_is_named(write, tmp_path):
    whole = open_checkpoint(write()).tensors
    first = write(split_max_tensors=15)
    second = tmp_path / "m-00002-of-00002.gguf"
    for path in (first, second):
        opened = open_checkpoint(path)
        assert opened.name == "m" and opened.tensors.keys() == whole.keys()
        for name, tensor in opened.tensors.items():
            np.testing.assert_array_equal(tensor.floats(), whole[name].floats())
    second.unlink()
    with pytest.raises(ModelError, match=f"{second.name} is missing"):
        open_checkpoint(first)
    with pytest.raises(ModelError, match="is shard 1 of 2"):
        open_checkpoint(first.rename(tmp_path / "renamed.gguf"))


def test_a_folder_stands_for_its_only_gguf_model(write, tmp_path):
    write(split_max_tensors=15)
    assert open_checkpoint(tmp_path).is_gguf
    write()
    with pytest.raises(ModelError, match="several models"):
        open_checkpoint(tmp_path)


@pytest.mark.parametrize("type", Type, ids=lambda type: type.name)
def test_a_type_is_read_if_it_is_for_weights(tmp_path, type):
    raw = np.zeros((3, 2 * gguf.GGML_QUANT_SIZES[type][1]), np.uint8)
    writer = gguf.GGUFWriter(tmp_path / "t.gguf", "llama")
    writer.add_custom_alignment(256)
    writer.add_tensor("t", raw, raw_dtype=type)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    try:
        shape = dequantize(raw, type.name).shape
    except NotImplementedError:
        with pytest.raises(ModelError, match=f"type {type.name}, which is not supported"):
            read_header(tmp_path / "t.gguf")
    else:
        place = read_header(tmp_path / "t.gguf")[1]["t"]
        offset = gguf.GGUFReader(tmp_path / "t.gguf").tensors[0].data_offset
        assert place[1:5] == (offset, type.name, shape, raw.shape[1])


@pytest.mark.parametrize(
    ("metadata", "cause"),
    [
        ({"general.architecture": "mamba"}, "architecture 'mamba' is not supported"),
        ({"general.type": "adapter"}, "'adapter'"),
        ({"llama.expert_count": 8}, "lacks 'llama.expert_used_count'"),
        ({"llama.attention.max_alibi_bias": 8.0}, "max_alibi_bias = 8.0 is not supported"),
        ({"llama.attention.causal": False}, "causal = False is not supported"),
        ({"llama.attention.value_length": 8}, "value_length = 8 is not supported"),
        ({"llama.rope.scaling.attn_factor": 2.0}, "attn_factor = 2.0 is not supported"),
        ({"llama.block_count": 1}, "claims 1 layers, but has the tensor blk.1"),
        ({"llama.block_count": 2**31}, "claims 2147483648 layers"),
        ({"llama.block_count": None}, "lacks 'llama.block_count'"),
        ({"llama.attention.head_count": 0}, "head_count is 0"),
        ({"llama.attention.head_count": [4, 4]}, "head_count should be of type int"),
        ({"llama.rope.dimension_count": 8}, "rope.dimension_count"),
        ({"llama.rope.scaling.type": "longrope"}, "'longrope' is not supported"),
        ({"tokenizer.ggml.model": "rwkv"}, "tokenizer 'rwkv' is not supported"),
        ({"tokenizer.ggml.pre": "novel"}, "pre-tokenizer 'novel' is not supported"),
        ({"tokenizer.ggml.pre": None}, "pre-tokenizer 'default' is not supported"),
        ({"tokenizer.ggml.tokens": [1, 2]}, "list of str"),
        ({"tokenizer.ggml.token_type": [1]}, "1 token types"),
        ({"tokenizer.ggml.eos_token_id": 384}, "outside the vocabulary"),
    ],
)
def test_unsupported_or_impossible_metadata_is_named(write, metadata, cause):
    with pytest.raises(ModelError, match=cause):
        open_checkpoint(write(metadata=metadata))


def test_a_tensor_that_the_architecture_lacks_is_not_ignored(write):
    with pytest.raises(ModelError, match="attn_q_norm"):
        open_checkpoint(write(tensors={"blk.0.attn_q_norm.weight": np.ones(16)}))


@pytest.mark.parametrize(
    ("offset", "patch", "cause"),
    [
        (0, b"PK", "not a GGUF file"),
        (4, b"\1", "version 1"),
        (4, b"\0\0\0\3", "big-endian"),
        (8, b"\xff" * 8, "claims"),
        (24, b"\xff" * 7, "header does not fit"),
    ],
)
def test_a_bad_header_is_refused(write, offset, patch, cause):
    with (path := write()).open("r+b") as file:
        file.seek(offset)
        file.write(patch)
    with pytest.raises(ModelError, match=cause):
        open_checkpoint(path)


def test_a_file_cut_anywhere_is_refused(write):
    path = write()
    for size in [path.stat().st_size - 33, *range(12_000, 3, -97)]:
        os.truncate(path, size)
        with pytest.raises(ModelError, match="truncated"):
            open_checkpoint(path)


def test_random_damage_to_the_header_never_crashes(write, monkeypatch):
    monkeypatch.setattr("tokenmill.storage.write_whole", lambda *_: False)
    path, rng = write("Q4_0"), random.Random(0)
    whole = path.read_bytes()
    end = min(place.offset for place in read_header(path)[1].values())
    for _ in range(300):
        damaged = bytearray(whole)
        damaged[rng.choice([rng.randrange(900), rng.randrange(end - 2000, end)])] = rng.randrange(
            256
        )
        path.write_bytes(damaged)
        with suppress(ModelError):
            for tensor in open_checkpoint(path).tensors.values():
                assert tensor.read(0, tensor.rows).size < len(whole)


def test_a_warm_open_imports_no_heavy_library(write):
    open_checkpoint(path := write())
    script = (
        "import sys, tokenmill.checkpoints as c; c.open_checkpoint(sys.argv[1]).fingerprint;"
        "assert not {'gguf', 'huggingface_hub', 'jinja2'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script, path], check=True)
