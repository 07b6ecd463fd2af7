"""Parses the header of one GGUF file. The gguf package's reader takes seconds to do so."""

import struct
from contextlib import suppress
from pathlib import Path
from typing import Any, BinaryIO, TypeVar

from tokenmill.checkpoints.files import (
    MAX_HEADER,
    TensorInfo,
    check_layout,
    reading,
    refuse_lfs_pointer,
)
from tokenmill.errors import ModelError
from tokenmill.graph.formats import FORMATS
from tokenmill.graph.tensor import FLOAT_FORMATS

T = TypeVar("T")

_NUMBERS = dict(zip((0, 1, 2, 3, 4, 5, 6, 7, 10, 11, 12), "BbHhIif?Qqd", strict=True))
_STRING, _ARRAY = 8, 9
_NEWER_TYPES = {41: "Q1_0", 42: "Q2_0"}  # than some releases of the gguf package
_MAX_ITEMS = 1 << 22
_BUFFER = 1 << 16
_length_at = struct.Struct("<Q").unpack_from


class Metadata(dict[str, Any]):
    """A GGUF file's key-value pairs, with getters that check types. Use it inside `reading`."""

    def value(self, key: str, kind: type[T], default: T | None = None) -> T:
        value = self[key] if default is None else self.get(key, default)
        if kind is float and type(value) is int:
            value = float(value)
        if type(value) is not kind:
            raise ValueError(f"{key} should be of type {kind.__name__}, not {type(value).__name__}")
        return value

    def count(self, key: str, default: int | None = None) -> int:
        if (value := self.value(key, int, default)) < 1:
            raise ValueError(f"{key} is {value}")
        return value

    def values_of(self, key: str, kind: type[T], default: list[T] | None = None) -> list[T]:
        values = self.value(key, list, default)
        if values and type(values[0]) is not kind:
            raise ValueError(f"{key} should be a list of {kind.__name__}")
        return values


def read_header(path: Path) -> tuple[Metadata, dict[str, TensorInfo]]:
    with reading(path), path.open("rb") as file:
        start = file.read(8)
        refuse_lfs_pointer(path, start)
        if start[:4] != b"GGUF":
            raise ModelError(f"{path} is not a GGUF file")
        file.seek(4)
        reader = _Reader(path, file, path.stat().st_size)
        if (version := reader.number("I")) not in (2, 3):
            kind = f"version {version}" if version & 0xFFFF else "in big-endian order"
            raise ModelError(f"{path}: GGUF {kind} is not supported")
        tensor_count, key_count = reader.count(), reader.count()
        metadata = Metadata(
            (reader.string(), reader.value(reader.number("I"))) for _ in range(key_count)
        )
        entries = [reader.tensor() for _ in range(tensor_count)]

        alignment = metadata.count("general.alignment", 32)
        data = -(-file.tell() // alignment) * alignment
        infos = {name: info._replace(offset=data + info.offset) for name, info in entries}
        if len(infos) < len(entries):
            raise ValueError("two tensors have the same name")
        check_layout(path, (infos := _with_bonsai_blocks(infos, path.stat().st_size)).items())
    return metadata, infos


def _with_bonsai_blocks(infos: dict[str, TensorInfo], file_size: int) -> dict[str, TensorInfo]:
    """Bonsai's first files have Q2_0's number, but a scale for 128 weights and not for 64.

    Only the room that their tensors take tells them apart.
    """
    in_order = sorted(infos.values(), key=lambda info: info.offset)
    limits = [*(info.offset for info in in_order[1:]), file_size]
    ternary = [pair for pair in zip(in_order, limits, strict=False) if pair[0].format == "Q2_0"]
    # A file that is only cut short lacks room for its last tensors, but not for its first.
    if len(ternary) < 2 or any(
        info.end <= limit or info.shape[-1] % 128 for info, limit in ternary
    ):
        return infos
    layout = FORMATS["Q2_0_G128"]
    return infos | {
        name: info._replace(
            format=layout.name, row_bytes=info.shape[-1] // layout.block * layout.block_bytes
        )
        for name, info in infos.items()
        if info.format == "Q2_0"
    }


def leading_keys(file: BinaryIO, size: int) -> Metadata:
    """The keys in a file's first `size` bytes, up to the first that cannot be read."""
    metadata = Metadata()
    with suppress(ModelError, ValueError, RecursionError, struct.error):
        reader = _Reader(Path(), file, size)
        if reader.take(4) == b"GGUF" and reader.number("I") in (2, 3):
            _, count = reader.count(), reader.count()
            for _ in range(count):
                key = reader.string()
                metadata[key] = reader.value(reader.number("I"))
    return metadata


class _Reader:
    """Reads header values, and checks each length against the file's size before using it."""

    def __init__(self, path: Path, file: BinaryIO, size: int) -> None:
        self._path, self._file = path, file
        self._left = min(size - file.tell(), MAX_HEADER)

    def take(self, size: int) -> bytes:
        self._left -= size
        if self._left < 0:
            raise ModelError(f"{self._path} is truncated or damaged: its header does not fit")
        return self._file.read(size)

    def number(self, code: str) -> Any:
        return struct.unpack(f"<{code}", self.take(struct.calcsize(code)))[0]

    def count(self) -> int:
        if (count := int(self.number("Q"))) > _MAX_ITEMS:
            raise ValueError(f"its header claims {count:,} items")
        return count

    def string(self) -> str:
        return self.take(int.from_bytes(self.take(8), "little")).decode(errors="replace")

    def value(self, kind: int) -> Any:
        if kind in _NUMBERS:
            return self.number(_NUMBERS[kind])
        if kind == _STRING:
            return self.string()
        if kind != _ARRAY:
            raise ValueError(f"its header has a value of unknown type {kind}")
        kind, count = self.number("I"), self.count()
        if kind in _NUMBERS:
            layout = f"<{count}{_NUMBERS[kind]}"
            return list(struct.unpack(layout, self.take(struct.calcsize(layout))))
        return self.strings(count) if kind == _STRING else [self.value(kind) for _ in range(count)]

    def strings(self, count: int) -> list[str]:
        """Read a string array through a buffer: tokens and merges can be nearly a million."""
        found: list[str] = []
        while len(found) < count:
            start, at = self._file.tell(), 0
            buffer = self._file.read(min(_BUFFER, self._left))
            last = len(buffer) - 8
            for _ in range(count - len(found)):
                if at > last or (end := at + 8 + _length_at(buffer, at)[0]) > last:
                    break
                found.append(buffer[at + 8 : end].decode("utf-8", "replace"))
                at = end
            self._file.seek(start + at)
            self._left -= at
            if len(found) < count:
                found.append(self.string())
        return found

    def tensor(self) -> tuple[str, TensorInfo]:
        name, rank = self.string(), self.number("I")
        if not 1 <= rank <= 4:
            raise ValueError(f"tensor {name!r} has {rank} dimensions")
        shape = tuple(reversed([self.number("Q") for _ in range(rank)]))
        format, block, block_bytes = self._format(name, self.number("I"))
        if min(shape) < 1 or shape[-1] % block:
            raise ValueError(f"tensor {name!r} has the shape {shape}, impossible in {format}")
        row_bytes = shape[-1] // block * block_bytes
        return name, TensorInfo(self._path.name, self.number("Q"), format, shape, row_bytes)

    def _format(self, tensor: str, number: int) -> tuple[str, int, int]:
        import gguf

        names = {kind.value: kind.name for kind in gguf.GGMLQuantizationType} | _NEWER_TYPES
        if (name := names.get(number, f"number {number}")) in FORMATS:
            return name, FORMATS[name].block, FORMATS[name].block_bytes
        if name not in FLOAT_FORMATS:
            raise ModelError(
                f"{self._path}: tensor {tensor!r} has the type {name}, which is not supported"
            )
        return name, *gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[name]]
