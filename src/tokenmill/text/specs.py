"""Writes the stages of a tokenizer.json for vocabularies that are stored in other formats."""

from base64 import b64encode
from collections.abc import Callable, Collection, Iterable
from typing import Any

from tokenmill.text.backend import Json
from tokenmill.text.vocabulary import SPACE, check_piece_lengths

Merges = list[tuple[str, str]]


def byte_level_bpe(
    patterns: Iterable[str], merges: list[str] | Merges, whole_words: bool
) -> dict[str, Any]:
    """`patterns` split the text in turn. With `whole_words`, a known piece needs no merging."""
    splits = [
        {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}
        for pattern in patterns
    ]
    to_bytes = {"type": "ByteLevel"} | dict.fromkeys(
        ("add_prefix_space", "trim_offsets", "use_regex"), False
    )
    return {
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": [*splits, to_bytes]},
        "model": {"merges": merges, "ignore_merges": whole_words},
        "decoder": to_bytes,
    }


def derived_merges(pieces: Collection[str], rank: Callable[[str], float]) -> Merges:
    """SentencePiece and tiktoken list no merges. They join any two neighbours that spell a piece,
    and the piece of the lowest rank first."""
    check_piece_lengths(pieces)
    merges = [
        (piece[:cut], piece[cut:])
        for piece in pieces
        for cut in range(1, len(piece))
        if piece[:cut] in pieces and piece[cut:] in pieces
    ]
    # They break ties from the left, which a list of merges cannot express. Preferring the longer
    # left piece gives the same result for runs of spaces, which is where ties occur.
    merges.sort(key=lambda pair: (rank("".join(pair)), -len(pair[0]), -len(pair[1])))
    return merges


def sentencepiece_bpe(merges: list[str] | Merges, dummy_space: bool) -> dict[str, Any]:
    """BPE on the whole text, with a token for each byte of a character that has no piece."""
    normalizers: list[Json] = [{"type": "Replace", "pattern": {"String": " "}, "content": SPACE}]
    if dummy_space:
        normalizers.append({"type": "Prepend", "prepend": SPACE})
    return {
        "normalizer": {"type": "Sequence", "normalizers": normalizers},
        "model": {"merges": merges, "byte_fallback": True, "fuse_unk": True},
        "decoder": {"type": "Metaspace", "prepend_scheme": "always" if dummy_space else "never"},
    }


def sentencepiece_normalizers(charsmap: bytes, strips: bool) -> list[Json]:
    """SentencePiece's table of replacements. If it `strips`, only single spaces between words
    remain."""
    table: Json = {"type": "Precompiled", "precompiled_charsmap": b64encode(charsmap).decode()}
    spaces: Json = {"type": "Replace", "pattern": {"Regex": r"\A +| +\z| +(?= )"}, "content": ""}
    return [table] * bool(charsmap) + [spaces] * strips
