"""Converts SentencePiece's tokenizer.model to a tokenizer.json."""

from collections import defaultdict
from pathlib import Path
from typing import Any

import numpy as np

from tokenmill.errors import ModelError
from tokenmill.text import specs

NORMAL, UNKNOWN, CONTROL, USER_DEFINED, UNUSED, BYTE = range(1, 7)
"""The kinds of piece. GGUF numbers its token types in the same way."""

# The numbers of the fields in SentencePiece's sentencepiece_model.proto.
_PIECES, _TRAINER, _NORMALIZER = 1, 2, 3
_SPELLING, _SCORE, _KIND = 1, 2, 3
_ALGORITHM, _SPACE_AS_SUFFIX, _BYTE_FALLBACK, _BOS, _EOS = 3, 24, 35, 46, 47
_CHARSMAP, _DUMMY_SPACE, _STRIPS_SPACES, _ESCAPES_SPACES = 2, 3, 4, 5
_UNIGRAM, _BPE = 1, 2


def read_sentencepiece(path: Path) -> tuple[dict[str, Any], dict[str, Any]]:
    """A tokenizer.json, and the defaults of tokenizer_config.json. Call it inside `reading`."""
    data = path.read_bytes()
    if not data.startswith(b"\n"):  # the tag of the first piece
        raise ModelError(f"{path} is not a SentencePiece model: add the model's tokenizer.json")
    model = _Message(data)
    trainer, normalizer = (_Message(model.get(part, b"")) for part in (_TRAINER, _NORMALIZER))
    algorithm = trainer.get(_ALGORITHM, _UNIGRAM)
    if algorithm not in (_UNIGRAM, _BPE):
        raise ModelError(f"{path}: only SentencePiece's BPE and Unigram models are supported")
    if trainer.get(_SPACE_AS_SUFFIX, 0) or not normalizer.get(_ESCAPES_SPACES, 1):
        raise ModelError(f"{path}: pieces that end in a space or keep it plain are not supported")

    pieces = [_Message(piece) for piece in model.fields[_PIECES]]
    spellings = [piece.get(_SPELLING, b"").decode() for piece in pieces]
    scores = [np.frombuffer(piece.get(_SCORE, bytes(4)), "<f4").item() for piece in pieces]
    kinds = [piece.get(_KIND, NORMAL) for piece in pieces]
    vocab = {spelling: id for id, spelling in enumerate(spellings) if kinds[id] != UNUSED}
    unknown = kinds.index(UNKNOWN)

    # Both algorithms take the text whole, with its spaces spelled in the same way.
    spec = specs.sentencepiece_bpe([], bool(normalizer.get(_DUMMY_SPACE, 1)))
    spec["normalizer"]["normalizers"][:0] = specs.sentencepiece_normalizers(
        normalizer.get(_CHARSMAP, b""), bool(normalizer.get(_STRIPS_SPACES, 1))
    )
    if algorithm == _BPE:
        learnt = {spelling: -scores[id] for spelling, id in vocab.items() if kinds[id] == NORMAL}
        merges = specs.derived_merges(learnt, learnt.__getitem__)
        spec["model"] |= {"vocab": vocab, "merges": merges, "unk_token": spellings[unknown]}
    else:
        listed = [(s if s in vocab else "", scores[id]) for id, s in enumerate(spellings)]
        spec["model"] = {"type": "Unigram", "vocab": listed, "unk_id": unknown}
    spec["model"]["byte_fallback"] = bool(trainer.get(_BYTE_FALLBACK, 0))
    spec["added_tokens"] = [
        {"id": id, "content": spellings[id], "special": kind != USER_DEFINED}
        for id, kind in enumerate(kinds)
        if kind in (UNKNOWN, CONTROL, USER_DEFINED)
    ]
    bos, eos = trainer.get(_BOS, b"<s>").decode(), trainer.get(_EOS, b"</s>").decode()
    names = {"bos_token": bos, "eos_token": eos, "unk_token": spellings[unknown]}
    named = {key: name for key, name in names.items() if name in vocab}
    return spec, {**named, "add_bos_token": True}


class _Message:
    """A message in protobuf's wire format. A field is an integer, or else bytes."""

    def __init__(self, data: bytes) -> None:
        self._data, self._at = data, 0
        self.fields: dict[int, list[Any]] = defaultdict(list)
        while self._at < len(data):
            number, wire_type = divmod(self._varint(), 8)
            self.fields[number].append(self._value(wire_type))

    def get(self, number: int, default: Any) -> Any:
        """A field's value, which must be of its default's type."""
        value = self.fields[number][-1] if self.fields[number] else default
        if type(value) is not type(default):
            raise ValueError(f"field {number} of a message has a wrong type")
        return value

    def _value(self, wire_type: int) -> int | bytes:
        if wire_type == 0:
            return self._varint()
        if wire_type not in (1, 2, 5):
            raise ValueError(f"it has a field of the unknown type {wire_type}")
        size = self._varint() if wire_type == 2 else 8 if wire_type == 1 else 4
        return self._take(size)

    def _varint(self) -> int:
        value = 0
        for shift in range(0, 70, 7):
            [byte] = self._take(1)
            value |= (byte & 0x7F) << shift
            if byte < 0x80:
                return value
        raise ValueError("it has a number of over 64 bits")

    def _take(self, size: int) -> bytes:
        self._at += size
        if self._at > len(self._data):
            raise ValueError("it is cut off")
        return self._data[self._at - size : self._at]
