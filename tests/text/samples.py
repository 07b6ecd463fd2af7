"""Tokenizers for tests, each as transformers has it and as we read it."""

import json
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory

import gguf
import numpy as np
import tokenizers
import transformers
from hypothesis import settings
from hypothesis import strategies as st
from transformers.tokenization_utils_base import generate_merges

from tests import tiny
from tokenmill.checkpoints import hub
from tokenmill.checkpoints.folder import parse_folder
from tokenmill.checkpoints.gguf.header import Metadata
from tokenmill.checkpoints.gguf.tokenizer import read_vocabulary
from tokenmill.text import Tokenizer

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
seeded = settings(derandomize=True, deadline=None, database=None, max_examples=200)
FRAGMENTS = [
    *" ".join(tiny.CORPUS).split(),
    *[" ", " ", " ", "  ", "\n", "\r\n", "\t", "\xa0", "\x04", "'s", "'LL", "12345", "/", "▁"],
    *["🦩", "é", "e\u0301", "日本語", "HelloWorld", "aaaa", "<", ">", "<0x41>", "नमस्ते"],
]


def texts(*extra):
    return st.lists(st.sampled_from([*FRAGMENTS, *extra * 8]), max_size=14).map("".join)


def ours(theirs, **settings):
    """Save a tokenizer with transformers, change its `settings`, and read it back."""
    with TemporaryDirectory() as name:
        folder = Path(name)
        theirs.save_pretrained(folder)
        config = folder / "tokenizer_config.json"
        config.write_text(json.dumps(json.loads(config.read_bytes()) | settings))
        (folder / "config.json").write_text("{}")
        (folder / "model.safetensors").write_bytes((2).to_bytes(8, "little") + b"{}")
        return Tokenizer(parse_folder([folder / "model.safetensors"]).vocabulary)


@cache
def smol_folder():
    return hub.fetch(SMOL, quant=None, families=())


@cache
def smol():
    theirs = transformers.PreTrainedTokenizerFast.from_pretrained(smol_folder())
    return Tokenizer(parse_folder([smol_folder() / "model.safetensors"]).vocabulary), theirs


@cache
def sentencepiece_vocab():
    trained = tokenizers.Tokenizer(tokenizers.models.BPE())
    trained.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace()
    trainer = tokenizers.trainers.BpeTrainer(vocab_size=200, show_progress=False)
    trained.train_from_iterator(tiny.CORPUS, trainer)
    pieces = sorted(trained.get_vocab(), key=trained.token_to_id)
    tokens = ["<unk>", "<s>", "</s>", *(f"<0x{b:02X}>" for b in range(256)), *pieces, "▁▁"]
    return {token: id for id, token in enumerate(tokens)}


@cache
def sentencepiece(legacy=False):
    vocab = sentencepiece_vocab()
    theirs = transformers.LlamaTokenizer(
        vocab=dict(vocab), merges=generate_merges(vocab), legacy=legacy, add_bos_token=True
    )
    return ours(theirs, legacy=legacy), theirs


def sentencepiece_metadata():
    tokens, kinds = list(sentencepiece_vocab()), gguf.TokenType
    types = [kinds.UNKNOWN, kinds.CONTROL, kinds.CONTROL] + [kinds.BYTE] * 256
    return {
        "tokenizer.ggml.model": "llama",
        "tokenizer.ggml.tokens": tokens,
        "tokenizer.ggml.scores": (-np.arange(len(tokens), dtype=float)).tolist(),
        "tokenizer.ggml.token_type": [*map(int, types + [kinds.NORMAL] * (len(tokens) - 259))],
        "tokenizer.ggml.bos_token_id": 1,
        "tokenizer.ggml.eos_token_id": 2,
    }


@cache
def gemma():
    """As in Gemma's vocabulary, one token has a space inside, and others are runs of newlines."""
    tokens = [*sentencepiece_vocab(), "<", ">", "▁<", ">▁<", "\n\n\n"]
    vocab = {token: id for id, token in enumerate(dict.fromkeys(tokens))}
    names = {"unk_token": "<unk>", "bos_token": "<s>", "eos_token": "</s>", "pad_token": "<unk>"}
    return transformers.GemmaTokenizer(
        vocab=vocab, merges=generate_merges(vocab), mask_token=None, add_bos_token=True, **names
    )


def gemma_metadata(model):
    """Gemma 3's files list scores, and Gemma 4's list merges."""
    return byte_level_metadata(gemma(), "default") | {
        "tokenizer.ggml.model": model,
        "tokenizer.ggml.scores": (-np.arange(len(gemma()), dtype=float)).tolist(),
        "tokenizer.ggml.add_space_prefix": False,
        "tokenizer.ggml.add_bos_token": model == "llama",  # as in the first files of Gemma 4
    }


def byte_level_metadata(theirs, pre):
    model = json.loads(theirs.backend_tokenizer.to_str())["model"]
    tokens = sorted(model["vocab"], key=model["vocab"].get)
    control = {str(token) for token in theirs.added_tokens_decoder.values()}
    return {
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": pre,
        "tokenizer.ggml.tokens": tokens,
        "tokenizer.ggml.token_type": [3 if token in control else 1 for token in tokens],
        "tokenizer.ggml.merges": [" ".join(pair) for pair in model["merges"]],
        "tokenizer.ggml.bos_token_id": 1,
        "tokenizer.ggml.eos_token_id": 2,
    }


def from_gguf(metadata):
    return Tokenizer(read_vocabulary(Metadata(metadata)))


def plain(tokenizer, text):
    return tokenizer.encode(text, add_special=False, parse_special=False)


def check_partial_model(tokenizer, text):
    tokenizer.warm_up()
    partial = Tokenizer(tokenizer._vocabulary)
    partial._model._characters_left = 10**6
    assert plain(partial, text) == plain(tokenizer, text)
    assert partial._model.whole is None
