"""A tokenizer of each kind that llama.cpp's converter accepts, saved into a model's folder.

It knows a BPE or WordPiece tokenizer by a hash of its tokens, so those are published ones.
"""

import shutil
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory

import transformers

from benchmarks import llama_tree
from tests import tiny
from tests.text import samples
from tokenmill.checkpoints import hub
from tokenmill.checkpoints.gguf.header import read_header

TEXT = "The Sky is blue,  said the user: café ☃☃ 12345\n\n  thinking"


def _published(repo, folder):
    def copy(files, get):
        names = {"tokenizer.json", "tokenizer_config.json", "special_tokens_map.json"}
        for name in names.intersection(files):
            shutil.copyfile(get(name), folder / name)
        return get("config.json").parent

    hub.fetch(repo, quant=None, families=(), gather=copy)


def smollm(folder):
    _published(samples.SMOL, folder)


def glm(folder):
    """The converter wants GLM's control tokens, in any vocabulary that it knows."""
    smollm(folder)
    for path in folder.glob("*.json"):
        text = path.read_text(encoding="utf-8")
        names = {"<reponame>": "[gMASK]", "<gh_stars>": "<|user|>", "<filename>": "<|observation|>"}
        for old, new in names.items():
            text = text.replace(old, new)
        path.write_text(text, encoding="utf-8")


def wordpiece(folder):
    _published("sentence-transformers/all-MiniLM-L6-v2", folder)


def roberta(folder):
    _published("FacebookAI/roberta-base", folder)


def qwen(folder):
    keys, _ = read_header(llama_tree.tree() / "models" / "ggml-vocab-qwen2.gguf")
    learnt = keys["tokenizer.ggml.tokens"][: keys["tokenizer.ggml.tokens"].index("<|endoftext|>")]
    merges = [tuple(merge.split(" ")) for merge in keys["tokenizer.ggml.merges"]]
    ids = {token: id for id, token in enumerate(learnt)}
    transformers.Qwen2Tokenizer(vocab=ids, merges=merges).save_pretrained(folder)


def _bpe_model(**options):
    plain = {"normalization_rule_name": "identity", "remove_extra_whitespaces": False}
    return tiny.sentencepiece_model(
        model_type="bpe", vocab_size=384, byte_fallback=True, **plain, **options
    )


def llama(folder):
    (folder / "tokenizer.model").write_bytes(_bpe_model())
    transformers.LlamaTokenizer.from_pretrained(folder, add_bos_token=True).save_pretrained(folder)


def gemma3(folder):
    names = {"pad_id": 3, "bos_piece": "<bos>", "eos_piece": "<eos>"}
    model = _bpe_model(add_dummy_prefix=False, user_defined_symbols="<mask>", **names)
    (folder / "tokenizer.model").write_bytes(model)
    transformers.GemmaTokenizer.from_pretrained(folder, add_bos_token=True).save_pretrained(folder)


def gemma4(folder):
    gemma3(folder)
    (folder / "tokenizer.model").unlink()


def xlm_roberta(folder):
    (folder / "sentencepiece.bpe.model").write_bytes(tiny.sentencepiece_model(vocab_size=100))
    transformers.XLMRobertaTokenizer.from_pretrained(folder).save_pretrained(folder)


def t5(folder):
    (folder / "spiece.model").write_bytes(tiny.sentencepiece_model(vocab_size=100))
    transformers.T5Tokenizer.from_pretrained(folder, extra_ids=0).save_pretrained(folder)


SIZES = {smollm: 49152, glm: 49152, qwen: 151936, wordpiece: 30522, roberta: 50265}
"""The others have at most 384 tokens."""


def write(vocabulary, folder):
    """Save one of the above, and return transformers' tokens for TEXT."""
    saved, tokens = _saved(vocabulary)
    shutil.copytree(saved.name, folder, dirs_exist_ok=True)
    return tokens


@cache
def _saved(vocabulary):
    saved = TemporaryDirectory()
    vocabulary(Path(saved.name))
    return saved, transformers.AutoTokenizer.from_pretrained(saved.name).encode(TEXT)


def our_tokens(checkpoint):
    return checkpoint.tokenizer.encode(TEXT, add_special=True, parse_special=False)
