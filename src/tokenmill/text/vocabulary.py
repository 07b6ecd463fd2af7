"""Compiles a tokenizer.json into flat tables, which load from the disk cache with no parsing.

The tokenizers library spends over 100 ms and 18 MB on every start to load 49,000 tokens, and more
in step with the vocabulary. So it only normalizes and splits text, and the merges are ours.
"""

import re
from array import array
from collections.abc import Iterator, Mapping, Sequence
from itertools import accumulate
from typing import Any, NamedTuple

from tokenmill.errors import ModelError

Json = Mapping[str, Any]
SPACE = "▁"  # how SentencePiece spells a space
ID_BITS = 22

# Byte-level BPE spells each byte as a printable character: itself if it is one, else from U+0100.
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_BYTE_OF = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(0x100 + index): byte for index, byte in enumerate(sorted({*range(256)} - {*_PRINTABLE}))
}


class Vocabulary(NamedTuple):
    """Plain values only, so that `marshal` can store it."""

    normalizer: Json | None
    pre_tokenizer: Json | None
    byte_level: bool
    dummy_space: bool
    """Whether encoding puts a space before the text, as SentencePiece does."""
    word_ends: str
    """The visible ASCII characters that no token has before a space, so text may be cut there."""
    added: list[Json]
    """The tokens that are matched whole, before any merging, as tokenizer.json lists them."""
    named: dict[str, str]
    """The spellings of bos_token, eos_token and so on."""
    prefix: list[int]
    suffix: list[int]
    prefix_in_chat: bool
    """Whether a chat gets `prefix` even if its template writes none."""
    token_bytes: bytes
    token_starts: bytes
    """uint32: where each token starts in `token_bytes`, and where the last one ends."""
    characters: dict[str, int]
    byte_tokens: dict[int, int]
    unknown: int | None
    fuse_unknown: bool
    merge_pairs: bytes
    """uint64, sorted: left id << ID_BITS | right id."""
    merge_results: bytes
    """uint64, beside each pair: rank << ID_BITS | merged id."""
    whole_words: bytes
    """uint32 ids sorted by their bytes, if a word that is a token skips the merges."""


def spelled_bytes(spelling: str, byte_level: bool) -> bytes:
    if not byte_level:
        return spelling.replace(SPACE, " ").encode()
    try:
        return bytes(map(_BYTE_OF.__getitem__, spelling))
    except KeyError:  # as the library decodes it
        return spelling.encode()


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
    ranks: Sequence[int] | None = None,
    prefix_in_chat: bool = False,
) -> Vocabulary:
    """`ranks` orders the merges, if not by position. Merges of equal rank go left to right."""
    model = spec["model"]
    if (kind := model.get("type", "BPE")) != "BPE":
        raise ModelError(f"{kind} tokenizers are not supported, only BPE")
    for option in ("continuing_subword_prefix", "end_of_word_suffix", "dropout"):
        if model.get(option):
            raise ModelError(f"tokenizers with {option} are not supported")
    byte_level, dummy_space = _decoding(spec.get("decoder"))

    added = [token for token in spec.get("added_tokens", []) if token["content"]]
    size = 1 + max([*model["vocab"].values(), *(token["id"] for token in added)])
    lowest = min([*model["vocab"].values(), *(token["id"] for token in added)])
    if lowest < 0 or size > 1 << ID_BITS:
        raise ModelError(f"the tokenizer has impossible token ids, from {lowest} to {size - 1}")
    # With these left out, no merge of plain text can yield a control token.
    control = {token["id"] for token in added if token["special"]}
    ids = {spelling: id for spelling, id in model["vocab"].items() if id not in control}

    byte_tokens = {}
    if model.get("byte_fallback"):
        byte_tokens = {b: ids.pop(name) for b in range(256) if (name := f"<0x{b:02X}>") in ids}
    pieces = [b""] * size
    for spelling, id in ids.items():
        pieces[id] = spelled_bytes(spelling, byte_level)
    for byte, id in byte_tokens.items():
        pieces[id] = bytes([byte])
    for token in added:
        if not token["special"]:
            content = token["content"]
            pieces[token["id"]] = content.encode() if byte_level else spelled_bytes(content, False)

    pairs, results = _merge_tables(model["merges"], ranks, ids)
    words = sorted(ids.values(), key=pieces.__getitem__) if model.get("ignore_merges") else []
    joined = b"".join(re.findall(rb"([!-~]) ", b"\n".join(map(pieces.__getitem__, ids.values()))))
    prefix, suffix = _affixes(spec.get("post_processor"))

    return Vocabulary(
        normalizer=spec.get("normalizer"),
        pre_tokenizer=spec.get("pre_tokenizer"),
        byte_level=byte_level,
        dummy_space=dummy_space,
        word_ends=bytes(byte for byte in range(0x21, 0x7F) if byte not in joined).decode(),
        added=added,
        named=dict(named or {}),
        prefix=prefix,
        suffix=suffix,
        prefix_in_chat=prefix_in_chat,
        token_bytes=b"".join(pieces),
        token_starts=array("I", accumulate(map(len, pieces), initial=0)).tobytes(),
        characters={spelling: id for spelling, id in ids.items() if len(spelling) == 1},
        byte_tokens=byte_tokens,
        unknown=model["vocab"].get(model.get("unk_token")),
        fuse_unknown=bool(model.get("fuse_unk")),
        merge_pairs=pairs,
        merge_results=results,
        whole_words=array("I", words).tobytes(),
    )


def _merge_tables(
    merges: Sequence[Any], ranks: Sequence[int] | None, ids: Mapping[str, int]
) -> tuple[bytes, bytes]:
    """There may be half a million merges, so each is looked up once and NumPy does the rest."""
    import numpy as np

    found, id_of = array("q"), ids.get
    for merge in merges:
        left, right = merge.split(" ") if isinstance(merge, str) else merge
        found.extend((id_of(left, -1), id_of(right, -1), id_of(left + right, -1)))
    rank = np.arange(len(merges)) if ranks is None else np.array(ranks, np.int64)
    table = np.column_stack([np.array(found).reshape(-1, 3), rank])
    lefts, rights, merged, rank = table[(table >= 0).all(axis=1)][::-1].T  # The last listing wins.
    pairs, first = np.unique(lefts << ID_BITS | rights, return_index=True)
    return pairs.tobytes(), (rank << ID_BITS | merged)[first].tobytes()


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
        return False, by_type["Metaspace"].get("prepend_scheme") != "never"
    return False, bool(by_type.get("Strip", {}).get("start"))


def _affixes(post_processor: Json | None) -> tuple[list[int], list[int]]:
    """The special tokens that go before and after a text."""
    prefix: list[int] = []
    suffix: list[int] = []
    for step in steps(post_processor):
        if step["type"] == "TemplateProcessing":
            side = prefix
            for item in step["single"]:
                if "Sequence" in item:
                    side = suffix
                else:
                    side += map(int, step["special_tokens"][item["SpecialToken"]["id"]]["ids"])
        elif step["type"] != "ByteLevel":  # which only moves offsets
            raise ModelError(f"the tokenizer's post-processor {step['type']} is not supported")
    return prefix, suffix
