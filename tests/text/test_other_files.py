"""Folders with only tokenizer.model or tekken.json, against sentencepiece and tiktoken."""

import json
from base64 import b64encode
from functools import cache

import pytest
import sentencepiece
import tiktoken
import transformers
from hypothesis import given

from tests import tiny
from tests.text.samples import seeded, texts
from tokenmill.chat import ChatFormat
from tokenmill.checkpoints import naming, open_checkpoint
from tokenmill.errors import ModelError
from tokenmill.text.vocabulary import spelled_bytes

PLAIN = {"normalization_rule_name": "identity", "remove_extra_whitespaces": False}
LLAMA = {"model_type": "bpe", "vocab_size": 384, "byte_fallback": True, **PLAIN}
TRAININGS = {
    "as Llama": LLAMA,
    "as Gemma": LLAMA | {"add_dummy_prefix": False, "user_defined_symbols": "HelloWorld"},
    "normalized BPE": {"model_type": "bpe", "vocab_size": 200},
    "Unigram": {"vocab_size": 100},
}
PATTERN = r" ?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"


def with_files(folder, **files):
    """A checkpoint with no weights. A name has __ for its dot."""
    files = {"config__json": {}, "model__safetensors": (2).to_bytes(8, "little") + b"{}"} | files
    for name, data in files.items():
        data = data if isinstance(data, bytes) else json.dumps(data).encode()
        (folder / name.replace("__", ".")).write_bytes(data)
    return open_checkpoint(folder)


def encode(checkpoint, text, parse_special=False):
    return checkpoint.tokenizer.encode(text, add_special=True, parse_special=parse_special)


def trained(**options):
    return tiny.sentencepiece_model(num_threads=1, **options)


@pytest.mark.parametrize("training", TRAININGS)
def test_tokenizer_model_gives_the_ids_of_sentencepiece(tmp_path, training):
    model = trained(**TRAININGS[training])
    ours = with_files(tmp_path, tokenizer__model=model)
    theirs = sentencepiece.SentencePieceProcessor(model_proto=model)
    assert ours.end_tokens == {theirs.eos_id()}

    @seeded
    @given(texts("<s>", "</s>", "ＡＢ"))
    def check(text):
        ids = theirs.encode(text, add_bos=True)
        assert encode(ours, text) == ids
        if theirs.unk_id() not in ids:
            assert ours.tokenizer.decode(ids) == theirs.decode(ids)

    check()


def test_tokenizer_model_is_amended_as_in_transformers(tmp_path):
    settings = {"tokenizer_class": "LlamaTokenizer", "legacy": False, "eos_token": "<|im_end|>"}
    settings |= {"add_bos_token": False, "add_eos_token": True}
    ours = with_files(
        tmp_path,
        tokenizer__model=trained(**LLAMA),
        tokenizer_config__json=settings,
        added_tokens__json={"<|im_end|>": 384, "<extra>": 385},
    )
    theirs = transformers.LlamaTokenizer.from_pretrained(tmp_path)
    text = " The sky<|im_end|>is<extra> blue"
    assert encode(ours, text, parse_special=True) == theirs.encode(text)
    assert ours.end_tokens == {384} and encode(ours, text).count(384) == 1


@cache
def ranks():
    vocab = tiny.byte_level_tokenizer().get_vocab()
    learnt = [token for token in sorted(vocab, key=vocab.get) if token not in tiny.SPECIAL_TOKENS]
    return [spelled_bytes(token, True) for token in learnt]


def tekken(version="v3", **config):
    """Like the published files, it lists more tokens than the model has."""
    sizes = {"default_num_special_tokens": 30, "default_vocab_size": 20 + len(ranks())}
    return {
        "config": {"pattern": PATTERN, "version": version} | sizes | config,
        "vocab": [{"token_bytes": b64encode(token).decode()} for token in ranks()],
    }


def test_tekken_gives_the_ids_of_tiktoken(tmp_path):
    ours = with_files(tmp_path, tekken__json=tekken())
    ids = {token: id for id, token in enumerate(ranks()[:-10], 30)}
    theirs = tiktoken.Encoding("tiny", pat_str=PATTERN, mergeable_ranks=ids, special_tokens={})
    assert encode(ours, "[INST]<SPECIAL_29></s>", parse_special=True) == [1, 3, 29, 2]

    @seeded
    @given(texts("[INST]", "</s>"))
    def check(text):
        assert encode(ours, text) == [1, *theirs.encode(text)]
        assert ours.tokenizer.decode(theirs.encode(text)) == text

    check()


def test_tekken_names_a_chat_format_unless_the_folder_has_a_template(tmp_path):
    ours = with_files(tmp_path, tekken__json=tekken("v7"))
    chat = ChatFormat(ours.chat_template, ours.tokenizer)
    said = [{"role": "system", "content": "S"}, {"role": "user", "content": "Q"}]
    spelled = b"".join(map(ours.tokenizer.spelling, chat.turn(said, {}).prompt))
    assert spelled == b"<s>[SYSTEM_PROMPT]S[/SYSTEM_PROMPT][INST]Q[/INST]"
    assert chat.capabilities.dialect.name == "mistral-list"
    own = with_files(tmp_path, chat_template__json={"chat_template": "{{ 1 }}"})
    assert own.chat_template == "{{ 1 }}"


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"tokenizer__model": b"IQ== 0\nIg== 1\n"}, "is not a SentencePiece model"),
        ({"tokenizer__model": b"\n\x05\n\x01a"}, "is damaged: it is cut off"),
        ({"tokenizer__model": b"\n\x02\x08\x01"}, "is damaged: field 1 .* has a wrong type"),
        ({"tokenizer__model": b"\n\x00\x12\x02\x18\x04"}, "only SentencePiece's BPE and Unigram"),
        ({"tokenizer__model": b"\n\x00\x12\x03\xc0\x01\x01"}, "pieces that end in a space"),
        ({"tekken__json": {}}, "is damaged: it lacks 'config'"),
        ({"tekken__json": tekken(default_vocab_size=10**9)}, "it claims 1000000000 tokens"),
        ({"tekken__json": tekken(pattern="(")}, "the tokenizer is invalid"),
    ],
)
def test_a_file_that_cannot_be_read_is_refused(tmp_path, files, message):
    with pytest.raises(ModelError, match=message):
        with_files(tmp_path, **files)


def test_only_one_tokenizer_is_downloaded():
    files = ["config.json", "tokenizer.json", "tekken.json", "tokenizer.model", "added_tokens.json"]
    assert naming.settings_files(files) == files[:2]
    assert naming.settings_files(files[2:]) == ["tekken.json"]
    assert naming.settings_files(files[3:]) == files[3:]
