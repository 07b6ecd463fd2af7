"""Validates a tokenizer.json, and converts it to a `Vocabulary`, which loads quickly from disk."""

import math
import re
from array import array
from collections.abc import Iterable, Iterator, Mapping
from itertools import accumulate
from typing import Any, NamedTuple

from tokenmill.errors import ModelError
from tokenmill.text import backend
from tokenmill.text.backend import BYTE_TOKENS, MAX_IDS, UNKNOWN, Json
from tokenmill.text.charsmap import check_charsmap

SPACE = "▁"  # how SentencePiece spells a space
MAX_PIECE = 512  # characters: SentencePiece's own limit
_BRACKETED = re.compile(r"<.+>|\[.+\]")

# Byte-level BPE spells each byte as a printable character: itself if it is one, else from U+0100.
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_BYTE_OF = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(0x100 + index): byte for index, byte in enumerate(sorted({*range(256)} - {*_PRINTABLE}))
}

_SPELLING_OF = {byte: character for character, byte in _BYTE_OF.items()}


class Vocabulary(NamedTuple):
    """All that a `Tokenizer` is made from, as plain values that `marshal` can store."""

    kind: str
    """BPE, WordPiece or Unigram."""
    model: Json
    """The library's model, from `pack_model`. It lacks control and bracketed tokens."""
    normalizer: Json | None
    pre_tokenizer: Json | None
    byte_level: bool
    dummy_space: bool
    """Whether encoding puts a space before the text, as SentencePiece does."""
    added: list[Json]
    """The tokens that are matched whole, before any merging, as tokenizer.json lists them."""
    named: dict[str, str]
    """The spellings of bos_token, eos_token and so on."""
    prefix: list[int]
    suffix: list[int]
    """The special tokens that go before and after a text, such as BOS and EOS."""
    between: list[int]
    """The special tokens that separate the two texts of a pair, as in reranking."""
    typed: bool
    """Whether the second text of a pair has a token type of its own."""
    prefix_in_chat: bool
    """Whether a chat gets `prefix` even if its template writes none."""
    token_bytes: bytes
    """The decoded bytes of all tokens, joined in order of id."""
    token_starts: bytes
    """uint32: where each token starts in `token_bytes`, and where the last one ends."""
    byte_tokens: dict[int, int]
    """The id of each byte's fallback token, such as <0x0A>."""
    unknown: int | None


def spelled_bytes(spelling: str, byte_level: bool) -> bytes:
    """The bytes that a token decodes to, given its spelling in the vocabulary, such as "Ġthe"."""
    if not byte_level:
        return spelling.replace(SPACE, " ").encode()
    try:
        return bytes(map(_BYTE_OF.__getitem__, spelling))
    except KeyError:  # as the library decodes it
        return spelling.encode()


def byte_level_spelling(data: bytes) -> str:
    return data.decode("latin-1").translate(_SPELLING_OF)


def is_bracketed(added: Json) -> bool:
    """Whether an added token that is not marked as special looks like markup, as <think> does."""
    return not added["special"] and bool(_BRACKETED.fullmatch(added["content"]))


def steps(stage: Json | None) -> Iterator[Json]:
    """The steps of one stage of a tokenizer.json, with its sequences flattened."""
    if stage and stage["type"] == "Sequence":
        [listed] = (value for value in stage.values() if isinstance(value, list))
        for step in listed:
            yield from steps(step)
    elif stage:
        yield stage


def compile_vocabulary(
    spec: Json,
    *,
    named: Mapping[str, str] | None = None,
    prefix_in_chat: bool = False,
) -> Vocabulary:
    for step in steps(spec.get("normalizer")):
        if step["type"] == "Precompiled":
            check_charsmap(step["precompiled_charsmap"])
    normalizer, pre_tokenizer = spec.get("normalizer"), spec.get("pre_tokenizer")
    backend.word_level({}, normalizer=normalizer, pre_tokenizer=pre_tokenizer)  # validates them
    model = _normalized_model(spec["model"])
    kind = model["type"]
    byte_level, dummy_space = (
        _decoding(spec.get("decoder")) if kind != "WordPiece" else (False, True)
    )

    added = [token for token in spec.get("added_tokens", []) if token["content"]]
    listed = [*model["vocab"].values(), *(token["id"] for token in added)]
    if {*map(type, listed)} != {int}:
        raise ModelError("the tokenizer has no tokens, or an id that is not a whole number")
    lowest, size = min(listed), 1 + max(listed)
    if lowest < 0 or size > MAX_IDS:
        raise ModelError(f"the tokenizer has impossible token ids, from {lowest} to {size - 1}")
    # With these left out, no merge of plain text can yield a control token.
    control = {token["id"] for token in added if token["special"]}
    ids = {
        spelling: id for spelling, id in model["vocab"].items() if spelling and id not in control
    }

    byte_tokens = {}
    if model.get("byte_fallback"):
        byte_tokens = {byte: ids.pop(name) for byte, name in enumerate(BYTE_TOKENS) if name in ids}
    pieces = [b""] * size
    for spelling, id in ids.items():
        if kind == "WordPiece":  # which marks the pieces that do not start with a space
            mark = model["continuing_subword_prefix"]
            spelling = spelling.removeprefix(mark) if spelling.startswith(mark) else f" {spelling}"
        pieces[id] = spelled_bytes(spelling, byte_level)
    for byte, id in byte_tokens.items():
        pieces[id] = bytes([byte])
    for token in added:
        if not token["special"]:
            content = token["content"]
            pieces[token["id"]] = content.encode() if byte_level else spelled_bytes(content, False)

    unknown = model.get("unk_id", model["vocab"].get(model.get("unk_token")))
    if unknown is not None and (type(unknown) is not int or not 0 <= unknown < size):
        raise ModelError(f"the tokenizer's special token {unknown!r:.20} is not among its ids")
    # The model must not produce these either, since a chat may have to keep them as text.
    bracketed = {token["id"] for token in added if is_bracketed(token)}
    ids = {spelling: id for spelling, id in ids.items() if id not in bracketed}
    prefix, between, suffix, typed = _affixes(spec.get("post_processor"))

    return Vocabulary(
        kind=kind,
        model=_packed_model(model, ids, byte_tokens, unknown),
        normalizer=normalizer,
        pre_tokenizer=pre_tokenizer,
        byte_level=byte_level,
        dummy_space=dummy_space,
        added=added,
        named=dict(named or {}),
        prefix=prefix,
        suffix=suffix,
        between=between,
        typed=typed,
        prefix_in_chat=prefix_in_chat,
        token_bytes=b"".join(pieces),
        token_starts=array("I", accumulate(map(len, pieces), initial=0)).tobytes(),
        byte_tokens=byte_tokens,
        unknown=unknown,
    )


def check_piece_lengths(pieces: Iterable[str]) -> None:
    """Refuse huge tokens, where trying every way to split one would take cubic time."""
    if (longest := max(map(len, pieces), default=1)) > MAX_PIECE:
        raise ModelError(
            f"the tokenizer has a token of {longest} characters, and the limit is {MAX_PIECE}"
        )


def ids_by_spelling(model: Json) -> Mapping[str, int]:
    """The vocabulary of a tokenizer.json's model. Unigram's is a list, with scores."""
    if isinstance(vocab := model["vocab"], list):
        return {spelling: id for id, (spelling, _) in enumerate(vocab)}
    return dict(vocab)


def _normalized_model(model: Json) -> Json:
    """Adds the model's type, which old files leave out, and makes its vocabulary a mapping."""
    guess = "BPE" if "merges" in model else "Unigram" if "unk_id" in model else "WordPiece"
    if (kind := model.get("type", guess)) == "Unigram":
        scores = [float(score) for _, score in model["vocab"]]
        return {**model, "type": kind, "vocab": ids_by_spelling(model), "scores": scores}
    if kind == "WordPiece":
        defaults = {"continuing_subword_prefix": "##", "max_input_chars_per_word": 100}
        return {**defaults, **model, "type": kind}
    if kind != "BPE":
        raise ModelError(f"{kind} tokenizers are not supported, only BPE, WordPiece and Unigram")
    for option in ("continuing_subword_prefix", "end_of_word_suffix", "dropout"):
        if model.get(option):
            raise ModelError(f"tokenizers with {option} are not supported")
    return {**model, "type": kind}


def _packed_model(
    model: Json, ids: Mapping[str, int], byte_tokens: Mapping[int, int], unknown: int | None
) -> Json:
    """`model`, packed with only the tokens in `ids`, the byte tokens and the unknown token."""
    vocab = {**ids, **{BYTE_TOKENS[byte]: id for byte, id in byte_tokens.items()}}
    if unknown is not None:
        vocab[UNKNOWN] = unknown
    if (kind := model["type"]) == "BPE":
        flags = {
            key: bool(model.get(key)) for key in ("fuse_unk", "byte_fallback", "ignore_merges")
        }
        options: dict[str, Any] = flags | ({} if unknown is None else {"unk_token": UNKNOWN})
        pairs = (merge.split(" ") if isinstance(merge, str) else merge for merge in model["merges"])
        merges = ((a, b) for a, b in pairs if a in ids and b in ids and a + b in ids)
        return backend.pack_model(kind, options, vocab, merges=merges)

    check_piece_lengths(ids)
    if unknown is None:
        raise ModelError(f"the {kind} tokenizer has no unknown token")
    if kind == "Unigram":
        if not all(map(math.isfinite, model["scores"])):
            raise ModelError("the tokenizer has a score that is not a finite number")
        # The library scores unknown text by the model's lowest score, which every model then has.
        scores = {spelling: model["scores"][id] for spelling, id in vocab.items() if spelling}
        scores[UNKNOWN] = min(model["scores"])
        options = {"byte_fallback": bool(model.get("byte_fallback"))}
        return backend.pack_model(kind, options, vocab, scores=scores)
    longest = int(model["max_input_chars_per_word"])
    if not 0 <= longest <= MAX_PIECE:  # time is cubic in a word's length
        raise ModelError(f"the tokenizer's max_input_chars_per_word is over {MAX_PIECE}")
    options = {
        "unk_token": UNKNOWN,
        "continuing_subword_prefix": model["continuing_subword_prefix"],
        "max_input_chars_per_word": longest,
    }
    return backend.pack_model(kind, options, vocab)


def _decoding(decoder: Json | None) -> tuple[bool, bool]:
    """Whether tokens are spelled at byte level, and whether a dummy space leads the text."""
    by_type = {step["type"]: step for step in steps(decoder)}
    if by_type.keys() == {"ByteLevel"}:
        return True, False
    if by_type.keys() - {"ByteFallback", "Fuse", "Strip"} not in ({"Replace"}, {"Metaspace"}):
        raise ModelError(
            f"the tokenizer's decoder ({', '.join(by_type) or 'none'}) is not supported, "
            "only byte-level and SentencePiece ones"
        )
    if "Metaspace" in by_type:
        step = by_type["Metaspace"]
        return False, step.get("prepend_scheme") != "never" and step.get("add_prefix_space", True)
    return False, bool(by_type.get("Strip", {}).get("start"))


def _affixes(post_processor: Json | None) -> tuple[list[int], list[int], list[int], bool]:
    """A `Vocabulary`'s `prefix`, `between`, `suffix` and `typed`, as the library adds them."""
    probe = backend.word_level({"a": MAX_IDS}, post_processor=post_processor)
    with backend.library_errors(ModelError, "the tokenizer's post-processor is invalid"):
        single, pair = probe.encode("a").ids, probe.encode("a", "a")
    at = single.index(MAX_IDS)
    texts = [index for index, id in enumerate(pair.ids) if id == MAX_IDS]
    between = pair.ids[texts[0] + 1 : texts[1]] if len(texts) == 2 else []
    typed = len(pair.ids) > len(texts) and any(pair.type_ids[index] for index in texts)
    return single[:at], between, single[at + 1 :], typed
