"""Builds a tokenizer from GGUF metadata, by converting it to a tokenizer.json."""

from typing import Any

from tokenmill.checkpoints.facts import fim_tokens_by_spelling
from tokenmill.checkpoints.gguf.header import Metadata
from tokenmill.checkpoints.gguf.pre_tokenizers import PRE_TOKENIZERS
from tokenmill.checkpoints.sentencepiece import CONTROL, NORMAL, UNKNOWN, UNUSED, USER_DEFINED
from tokenmill.errors import ModelError
from tokenmill.text import specs
from tokenmill.text.vocabulary import SPACE, Vocabulary, compile_vocabulary

# A file names one EOS, and most name no EOT or EOM, so the other ends are known by their spelling.
_END_SPELLINGS = {
    *("<|eot_id|>", "<|eom_id|>", "<|im_end|>", "<|end|>", "<end_of_turn>", "<turn|>"),  # of a turn
    *("<end_of_utterance>", "<｜end▁of▁sentence｜>", "<EOT>", "▁<EOT>"),
    *("<|call|>", "<|tool_response>"),  # gpt-oss and Gemma 4 stop on these to wait for a tool
    *("<|endoftext|>", "<|end_of_text|>", "<eos>", "<|return|>"),  # of a document
}
_DEFAULT_IDS = {
    "llama": {"unknown": 0, "bos": 1, "eos": 2},
    "bert": {"unknown": 100, "bos": 101, "seperator": 102},
    "t5": {"eos": 1, "unknown": 2},
}
_ENCODERS = ("bert", "nomic-bert")
# Older key names come first, so that the newer ones override them.
_FIM_KEYS = {"prefix": "pre", "suffix": "suf", "middle": "mid"}
_FIM_KEYS |= {f"fim_{role}": role for role in ("pre", "suf", "mid", "pad", "rep", "sep")}


def end_tokens(metadata: Metadata) -> frozenset[int]:
    tokens = metadata.values_of("tokenizer.ggml.tokens", str)
    ends = {_token_id(metadata, name) for name in ("eos", "eot", "eom")}
    listed = metadata.values_of("tokenizer.ggml.eos_token_ids", int, [])  # Ollama's key
    ends |= {id for id in listed if 0 <= id < len(tokens)}
    # In gpt-oss <|end|> closes the reasoning, and the answer follows.
    spellings = _END_SPELLINGS - {"<|end|>"} if "<|return|>" in tokens else _END_SPELLINGS
    # Files give these any token type, even normal. But </s> must be a control token, since in Gemma
    # it is an HTML tag.
    ends |= {
        id
        for id, (token, kind) in enumerate(zip(tokens, _token_types(metadata), strict=True))
        if token in spellings or (token == "</s>" and kind == CONTROL)
    }
    return frozenset(id for id in ends if id is not None)


def fim_tokens(metadata: Metadata) -> dict[str, int]:
    tokens = metadata.values_of("tokenizer.ggml.tokens", str)
    found = fim_tokens_by_spelling({token: id for id, token in enumerate(tokens)})
    for name, role in _FIM_KEYS.items():
        if (id := _token_id(metadata, name)) is not None:
            found[role] = id
    return found


def read_vocabulary(metadata: Metadata) -> Vocabulary:
    tokens, kinds = metadata.values_of("tokenizer.ggml.tokens", str), _token_types(metadata)
    model = metadata.value("tokenizer.ggml.model", str)
    if metadata.get("tokenizer.ggml.remove_extra_whitespaces") and model != "t5":
        raise ModelError("tokenizer.ggml.remove_extra_whitespaces is not supported")
    bos, eos, unknown = (_token_id(metadata, name) for name in ("bos", "eos", "unknown"))
    if model == "bert":
        if sum(token.startswith(2 * SPACE) for token in tokens) > len(tokens) / 10:
            raise ModelError(
                "a SentencePiece vocabulary that is stored as WordPiece, as CamemBERT's is, "
                "is not supported: use the model's safetensors"
            )
        eos = _token_id(metadata, "seperator")  # as GGUF spells it
        tokens = [_to_wordpiece_spelling(*token) for token in zip(tokens, kinds, strict=True)]
    # Some files mark these as normal text, which would let a user's text produce them.
    for id in (bos, eos, *end_tokens(metadata)):
        if id is not None and len(tokens[id]) > 1:
            kinds[id] = CONTROL
    vocab = {token: id for id, token in enumerate(tokens) if kinds[id] != UNUSED}

    if model == "gpt2":
        spec, adds_bos = _byte_level(metadata)
    elif model == "llama":
        spec, adds_bos = _sentencepiece(metadata, vocab), True
    elif model == "gemma4":
        merges = metadata.values_of("tokenizer.ggml.merges", str)
        spec, adds_bos = _with_byte_fallback(metadata, merges, dummy_space=False), True
    elif model == "bert":
        spec, adds_bos = _wordpiece(metadata), True
    elif model == "t5":
        spec, adds_bos = _unigram(metadata, vocab, unknown), False
    else:
        raise ModelError(
            f"the GGUF tokenizer {model!r} is not supported "
            "(supported: gpt2, llama, gemma4, bert, t5)"
        )
    spec["model"] = {"vocab": vocab, "unk_token": None} | spec["model"]
    if model != "gpt2" and unknown is not None:
        spec["model"]["unk_token"] = tokens[unknown]
    spec["added_tokens"] = [
        {"id": id, "content": tokens[id], "special": kind != USER_DEFINED}
        for id, kind in enumerate(kinds)
        if kind in (UNKNOWN, CONTROL, USER_DEFINED)
    ]
    if model == "llama" and metadata.get("general.architecture") == "phi3":
        # Phi-3's chat tokens swallow the spaces after them, for which GGUF has no key.
        for token in spec["added_tokens"]:
            token["rstrip"] = token["content"] not in ("<unk>", "<s>", "<|endoftext|>")
    ids = {"bos": bos, "eos": eos, "unk": unknown, "pad": _token_id(metadata, "padding")}
    named = {f"{name}_token": tokens[id] for name, id in ids.items() if id is not None}
    # Gemma 4 needs its BOS, though early files say otherwise.
    adds_bos = metadata.value("tokenizer.ggml.add_bos_token", bool, adds_bos) or model == "gemma4"
    adds_eos = metadata.value("tokenizer.ggml.add_eos_token", bool, False)
    # GGUF templates are written for llama.cpp, which adds the BOS if they do not.
    vocabulary = compile_vocabulary(spec, named=named, prefix_in_chat=True)
    if metadata.get("general.architecture") in _ENCODERS and None not in (bos, eos):
        # Encoders are always trained with these tokens, whatever the metadata says. RoBERTa puts
        # two separators between the texts of a pair.
        adds_bos = adds_eos = True
        typed = model == "bert"
        vocabulary = vocabulary._replace(between=[eos or 0] * (1 if typed else 2), typed=typed)
    return vocabulary._replace(
        prefix=[bos] if adds_bos and bos is not None else [],
        suffix=[eos] if adds_eos and eos is not None else [],
    )


def _token_types(metadata: Metadata) -> list[int]:
    count = len(metadata["tokenizer.ggml.tokens"])
    kinds = list(metadata.values_of("tokenizer.ggml.token_type", int, [NORMAL] * count))
    if len(kinds) != count:
        raise ValueError(f"it has {count} tokens but {len(kinds)} token types")
    return kinds


def _token_id(metadata: Metadata, name: str) -> int | None:
    key = f"tokenizer.ggml.{name}_token_id"
    default = _DEFAULT_IDS.get(str(metadata.get("tokenizer.ggml.model")), {}).get(name, -1)
    if (id := metadata.value(key, int, default)) in (-1, 0xFFFFFFFF):
        return None
    if not 0 <= id < len(metadata["tokenizer.ggml.tokens"]):
        raise ValueError(f"{key} is {id}, outside the vocabulary")
    return id


def _byte_level(metadata: Metadata) -> tuple[dict[str, Any], bool]:
    name = metadata.value("tokenizer.ggml.pre", str, "default")
    if name not in PRE_TOKENIZERS:
        raise ModelError(
            f"the GGUF pre-tokenizer {name!r} is not supported "
            f"(supported: {', '.join(sorted(PRE_TOKENIZERS))})"
        )
    pre = PRE_TOKENIZERS[name]
    # SmolLM3 has Llama 3's tokenizer, but gets another pre-tokenizer name as it adds no BOS.
    whole_words = pre.whole_words or metadata.get("general.architecture") == "smollm3"
    merges = metadata.values_of("tokenizer.ggml.merges", str)
    spec = specs.byte_level_bpe(pre.patterns, merges, whole_words)
    return spec | {"normalizer": pre.normalizer}, pre.adds_bos


def _sentencepiece(metadata: Metadata, vocab: dict[str, int]) -> dict[str, Any]:
    scores = _scores(metadata)
    normal = [
        score for score, kind in zip(scores, _token_types(metadata), strict=True) if kind == NORMAL
    ]
    if normal == sorted(normal):
        # Without a tokenizer.model, converters give every piece one score, or its id. Pieces are
        # numbered in the order in which they were learnt, so the lowest id is the best.
        scores = [-float(id) for id in range(len(scores))]
    merges = specs.derived_merges(vocab, lambda piece: -scores[vocab[piece]])
    dummy_space = metadata.get("general.architecture") != "gemma3"
    return _with_byte_fallback(metadata, merges, dummy_space)


def _scores(metadata: Metadata) -> list[float]:
    count = len(metadata["tokenizer.ggml.tokens"])
    scores = metadata.values_of("tokenizer.ggml.scores", float, [0.0] * count)
    if len(scores) != count:
        raise ValueError(f"it has {count} tokens but {len(scores)} scores")
    return scores


def _to_wordpiece_spelling(token: str, kind: int) -> str:
    """GGUF marks the pieces that start a word, where WordPiece marks the others."""
    if token.startswith(SPACE) or kind != NORMAL or token in ("[CLS]", "[SEP]", "[UNK]"):
        return token.removeprefix(SPACE)
    return f"##{token}"


def _wordpiece(metadata: Metadata) -> dict[str, Any]:
    lowercase = metadata.value("tokenizer.ggml.normalizer.lowercase", bool, True)
    strips = metadata.value("tokenizer.ggml.normalizer.strip_accents", bool, lowercase)
    return {
        "normalizer": {
            "type": "BertNormalizer",
            "clean_text": True,
            "handle_chinese_chars": True,
            "lowercase": lowercase,
            "strip_accents": strips,
        },
        "pre_tokenizer": {"type": "BertPreTokenizer"},
        "model": {"type": "WordPiece"},
    }


def _unigram(metadata: Metadata, vocab: dict[str, int], unknown: int | None) -> dict[str, Any]:
    table = metadata.values_of("tokenizer.ggml.precompiled_charsmap", int, [])
    charsmap = bytes(byte & 0xFF for byte in table)
    dummy_space = metadata.value("tokenizer.ggml.add_space_prefix", bool, True)
    scheme = "always" if dummy_space else "never"
    metaspace = {"type": "Metaspace", "replacement": SPACE, "prepend_scheme": scheme}
    strips = metadata.value("tokenizer.ggml.remove_extra_whitespaces", bool, False)
    splitters = [{"type": "WhitespaceSplit"}, metaspace] if strips and dummy_space else [metaspace]
    normalizers = specs.sentencepiece_normalizers(charsmap, strips and not dummy_space)
    pieces = zip(metadata["tokenizer.ggml.tokens"], _scores(metadata), strict=True)
    listed = [(token, score) if token in vocab else ("", 0.0) for token, score in pieces]
    return {
        "normalizer": {"type": "Sequence", "normalizers": normalizers},
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": splitters},
        "model": {"type": "Unigram", "vocab": listed, "unk_id": unknown},
        "decoder": metaspace,
    }


def _with_byte_fallback(metadata: Metadata, merges: list[Any], dummy_space: bool) -> dict[str, Any]:
    dummy_space = metadata.value("tokenizer.ggml.add_space_prefix", bool, dummy_space)
    return specs.sentencepiece_bpe(merges, dummy_space)
