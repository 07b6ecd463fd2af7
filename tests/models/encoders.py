"""Tiny random encoders, and encoders with decoders, written by transformers and by gguf."""

import json
import re
from pathlib import Path

import numpy as np
import tokenizers
from tokenizers import decoders, normalizers, pre_tokenizers, processors, trainers

from tests import tiny

VOCAB = 384
CONTEXT = 160  # beyond the reach of T5's buckets
_BERT = {
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "max_position_embeddings": CONTEXT,
}
_ROBERTA = {**_BERT, "max_position_embeddings": CONTEXT + 2, "pad_token_id": 1}
_T5 = {
    "d_model": 64,
    "d_kv": 24,
    "d_ff": 96,
    "num_layers": 2,
    "num_decoder_layers": 3,
    "num_heads": 4,
    "decoder_start_token_id": 1,
    "eos_token_id": 2,
}
ENCODERS = {
    "bert": _BERT,
    "roberta": {**_ROBERTA, "type_vocab_size": 1},
    "xlm-roberta": {**_ROBERTA, "type_vocab_size": 1, "layer_norm_eps": 1e-5},
    "camembert": {**_ROBERTA, "type_vocab_size": 1},
    "mpnet": _ROBERTA,
    "distilbert": {
        "dim": 64,
        "hidden_dim": 96,
        "n_layers": 2,
        "n_heads": 4,
        "max_position_embeddings": CONTEXT,
    },
    "nomic_bert": _BERT,
}
PAIRS = {
    "t5": _T5,
    "mt5": _T5,
    "bart": {
        "d_model": 64,
        "encoder_layers": 2,
        "decoder_layers": 3,
        "encoder_attention_heads": 4,
        "decoder_attention_heads": 2,
        "encoder_ffn_dim": 96,
        "decoder_ffn_dim": 128,
        "max_position_embeddings": CONTEXT,
        "forced_eos_token_id": None,
    },
}
_SPECIAL = ["<s>", "<pad>", "</s>", "<unk>"]


def wordpiece():
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordPiece(unk_token="[UNK]"))
    tokenizer.normalizer = normalizers.BertNormalizer()
    tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    tokenizer.decoder = decoders.WordPiece()
    special = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
    words = sorted({w for line in tiny.CORPUS for w in re.findall("[a-z]+", line.lower())})
    letters = [chr(code) for code in range(33, 127) if not chr(code).isupper()]
    pieces = dict.fromkeys([*special, *letters, *(f"##{c}" for c in [*letters, "ing"]), *words])
    ids = {piece: id for id, piece in enumerate(pieces)}
    tokenizer.model = tokenizers.models.WordPiece(ids, unk_token="[UNK]")
    tokenizer.add_special_tokens(special)
    tokenizer.post_processor = processors.BertProcessing(("[SEP]", 3), ("[CLS]", 2))
    return tokenizer


def unigram():
    words = sorted({word for line in tiny.CORPUS for word in line.split()})
    pieces = {"▁", *"".join(words), *(f"▁{word}" for word in words), *(w[-3:] for w in words)}
    scores = np.random.default_rng(0).uniform(-9, -3, len(pieces)).astype(np.float32).tolist()
    vocab = [(token, 0.0) for token in _SPECIAL] + list(zip(sorted(pieces), scores, strict=True))
    tokenizer = tokenizers.Tokenizer(tokenizers.models.Unigram(vocab, unk_id=3))
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace()
    tokenizer.decoder = decoders.Metaspace()
    tokenizer.add_special_tokens(_SPECIAL)
    tokenizer.post_processor = processors.TemplateProcessing(
        "<s> $A </s>", "<s> $A </s> </s> $B </s>", [("<s>", 0), ("</s>", 2)]
    )
    return tokenizer


def byte_level():
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=VOCAB, special_tokens=_SPECIAL, initial_alphabet=alphabet, show_progress=False
    )
    tokenizer.train_from_iterator(tiny.CORPUS, trainer)
    tokenizer.post_processor = processors.RobertaProcessing(("</s>", 2), ("<s>", 0))
    return tokenizer


def tokenizer_of(family):
    if family in ("roberta", "bart"):
        return byte_level()
    return wordpiece() if "bert" in family.split("_") or family == "distilbert" else unigram()


def model(family, kind="AutoModel", **overrides):
    import torch
    import transformers

    values = {"vocab_size": VOCAB, **(ENCODERS | PAIRS)[family], **overrides}
    torch.manual_seed(0)
    made = getattr(transformers, kind).from_config(
        transformers.AutoConfig.for_model(family, **values)
    )
    with torch.no_grad():
        # Norms start as ones and biases as zeros, which would hide their being ignored.
        for name, values in made.state_dict().items():
            if values.ndim == 1 and "norm" in name.lower() and name.endswith("weight"):
                values.uniform_(0.5, 1.5)
            else:
                values.normal_(std=1 if "relative" in name else 0.05 if "t5" in family else 0.1)
    return made.eval()


def save(made, path):
    import transformers

    made.save_pretrained(path)
    tokenizer = tokenizer_of(made.config.model_type)
    typed = tokenizer.token_to_id("[PAD]") is not None
    names = ["input_ids", "attention_mask"]
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer,
        pad_token="[PAD]" if typed else "<pad>",
        sep_token="[SEP]" if typed else "</s>",
        model_max_length=CONTEXT,
        model_input_names=[*names, "token_type_ids"] if typed else names,
    ).save_pretrained(path)
    return Path(path)


def write_gguf(folder, path, format="F32", pooling=1):
    """As llama.cpp's converter does, but with the pooling layer that a classifier needs."""
    import gguf
    from safetensors.numpy import load_file

    from benchmarks import to_gguf

    config = json.loads((folder / "config.json").read_text())
    nomic, layers = config["model_type"] == "nomic_bert", config["num_hidden_layers"]
    name = "nomic-bert" if nomic else "bert"
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH["NOMIC_BERT" if nomic else "BERT"], layers)
    tensors, context = {}, config["max_position_embeddings"]
    context -= 2 * ("roberta" in config["model_type"])  # Its positions count on from the padding.
    for key, array in load_file(folder / "model.safetensors").items():
        if key.endswith("position_ids"):
            continue
        key = key.removeprefix("bert.").removeprefix("roberta.")
        key = key.replace("pooler.dense", "classifier.dense")
        if key in ("classifier.weight", "classifier.bias"):
            key = key.replace(".", ".out_proj.")
        if "position_embeddings" in key:
            array = array[-context:]
        tensors[names.get_name(key, (".weight", ".bias"))] = np.atleast_1d(array.squeeze())
    keys = {
        "block_count": layers,
        "context_length": context,
        "embedding_length": config["hidden_size"],
        "feed_forward_length": config["intermediate_size"],
        "attention.head_count": config["num_attention_heads"],
        "attention.layer_norm_epsilon": config["layer_norm_eps"],
        "attention.causal": False,
        "pooling_type": pooling,
        **({"rope.freq_base": 1000.0} if nomic else {}),
    }
    metadata = {"general.architecture": name} | {f"{name}.{k}": v for k, v in keys.items()}
    tokenizer = tokenizer_keys(json.loads((folder / "tokenizer.json").read_bytes()))
    return to_gguf.write(Path(path), metadata | tokenizer, tensors, format)


def tokenizer_keys(spec):
    vocab, kind = spec["model"]["vocab"], spec["model"]["type"]
    control = {token["content"] for token in spec["added_tokens"]}
    tokens = [piece for piece, _ in vocab] if kind == "Unigram" else sorted(vocab, key=vocab.get)
    keys = {"token_type": [3 if token in control else 1 for token in tokens], "tokens": tokens}
    ids = {"bos": "<s>", "eos": "</s>", "unknown": "<unk>"}
    if kind == "WordPiece":
        ids = {"bos": "[CLS]", "seperator": "[SEP]", "unknown": "[UNK]"}
        marked = [t if t in control else t[2:] if t.startswith("##") else f"▁{t}" for t in tokens]
        keys |= {"model": "bert", "tokens": marked}
    elif kind == "Unigram":
        keys |= {"model": "t5", "scores": [score for _, score in vocab], "add_space_prefix": True}
    else:
        merges = [" ".join(merge) for merge in spec["model"]["merges"]]
        keys |= {"model": "gpt2", "pre": "roberta-bpe", "merges": merges}
    keys |= {
        f"{name}_token_id": tokens.index(token) for name, token in ids.items() if token in tokens
    }
    return {f"tokenizer.ggml.{key}": value for key, value in keys.items()}
