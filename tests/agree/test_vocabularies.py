"""The published vocabularies in llama.cpp's tree, and the tokens that it lists for test texts."""

from functools import partial
from unicodedata import normalize

import numpy as np
import pytest

from tests import tiny
from tokenmill.checkpoints.gguf import ollama
from tokenmill.checkpoints.gguf.header import read_header
from tokenmill.checkpoints.gguf.pre_tokenizers import PRE_TOKENIZERS
from tokenmill.checkpoints.gguf.tokenizer import end_tokens, read_vocabulary
from tokenmill.errors import ModelError
from tokenmill.text import Tokenizer

SUPPORTED = "bert-bge command-r gemma-4 gpt-2 llama-bpe llama-spm mpt phi-3 qwen2 qwen35 refact"
SUPPORTED += " starcoder"
REFUSED = "deepseek-coder deepseek-llm falcon"


@pytest.fixture
def keys(llama_cpp):
    return lambda name: read_header(llama_cpp / "models" / f"ggml-vocab-{name}.gguf")[0]


def sample_texts(tree, name="llama-bpe"):
    path, end = tree / "models" / f"ggml-vocab-{name}.gguf.inp", "\n__ggml_vocab_test__\n"
    return path.read_bytes().decode().removesuffix(end).split(end)


@pytest.fixture
def check(llama_cpp):
    def check(name, metadata):
        texts = sample_texts(llama_cpp, name)
        lines = (llama_cpp / "models" / f"ggml-vocab-{name}.gguf.out").read_text().splitlines()
        assert len(texts) > 40
        encode = partial(
            Tokenizer(read_vocabulary(metadata)).encode, add_special=False, parse_special=False
        )
        for text, line in zip(texts, lines, strict=True):
            if name.startswith("qwen") and (composed := normalize("NFC", text)) != text:
                # Qwen's own tokenizer composes accents first, which llama.cpp leaves out.
                assert encode(text) == encode(composed)
            else:
                assert encode(text) == [*map(int, line.split())], text

    return check


def test_every_vocabulary_with_expected_tokens_is_listed(llama_cpp):
    names = {path.name for path in llama_cpp.glob("models/*.gguf.out")}
    assert names == {f"ggml-vocab-{name}.gguf.out" for name in f"{SUPPORTED} {REFUSED}".split()}


@pytest.mark.parametrize("name", SUPPORTED.split())
def test_a_vocabulary_gives_the_expected_tokens(keys, check, name):
    check(name, keys(name))


@pytest.mark.peer
@pytest.mark.parametrize("name", ["deepseek-v3", "glm4", "chatglm-bpe", "lfm2", "granite-docling"])
def test_a_pre_tokenizer_with_no_vocabulary_in_the_tree_splits_as_in_llama_cpp(
    llama_cpp, keys, peer, tmp_path, name
):
    """Llama 3's vocabulary stands in. It has numbers of several digits, and unreachable words."""
    metadata = keys("llama-bpe")
    metadata["tokenizer.ggml.pre"] = name
    own = {key: value for key, value in metadata.items() if key.startswith("tokenizer.ggml.")}
    table = np.zeros((len(own["tokenizer.ggml.tokens"]), 64), np.float32)
    file = tiny.write_gguf(
        tiny.write_folder(tmp_path / "m"),
        tmp_path / "m.gguf",
        metadata=own | {"tokenizer.ggml.add_bos_token": None},
        tensors={"token_embd.weight": table, "output.weight": None},
    )
    ours = Tokenizer(read_vocabulary(metadata))
    with peer(file) as llama:
        for text in [*sample_texts(llama_cpp), "x.y(_z)[a]\\b カタカナとかな漢字abc 12345 ±€5"]:
            assert ours.encode(text, add_special=False, parse_special=False) == llama.tokenize(text)
        assert bool(llama.tokenize("", add_special=True)) == PRE_TOKENIZERS[name].adds_bos


@pytest.mark.parametrize("name", REFUSED.split())
def test_an_unknown_pre_tokenizer_is_refused(keys, name):
    with pytest.raises(ModelError, match=f"pre-tokenizer '{name}' is not supported"):
        read_vocabulary(keys(name))


def test_gemma_4_as_ollama_stores_it(keys, check, tmp_path):
    metadata = keys("gemma-4")
    count = len(metadata["tokenizer.ggml.tokens"])
    del metadata["tokenizer.ggml.add_space_prefix"]
    own = {"model": "llama", "pre": "gemma4", "scores": [*map(float, range(count))]}
    metadata |= {f"tokenizer.ggml.{key}": value for key, value in own.items()}
    ollama.translate(tmp_path, metadata, {})
    check("gemma-4", metadata)


@pytest.mark.parametrize(
    ("name", "ends"),
    [
        ("gemma-4", "<eos> <turn|> <|tool_response>"),
        ("llama-bpe", "<|end_of_text|> <|eot_id|>"),
        ("phi-3", "<|endoftext|> <|end|>"),
        ("qwen2", "<|endoftext|> <|im_end|>"),
        ("llama-spm", "</s>"),
    ],
)
def test_the_tokens_that_end_an_answer(keys, name, ends):
    metadata = keys(name)
    tokens = metadata["tokenizer.ggml.tokens"]
    assert {tokens[id] for id in end_tokens(metadata)} == set(ends.split())
