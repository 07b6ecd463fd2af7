"""What all checkpoint formats share: reading tensors, hashing files, and reporting damage."""

import hashlib
import json
import math
import os
import re
import stat
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np

from tokenmill import storage
from tokenmill.errors import ModelError
from tokenmill.graph.tensor import Bytes, Floats, Tensor, dequantize

MAX_HEADER = 100_000_000  # bytes: safetensors' own limit, and several times the largest GGUF header
_SAMPLES, _SAMPLE_BYTES = 8, 4096
# The hub's cache and Ollama's name each large file by its SHA-256.
_BLOB = re.compile(r"(?:^|/)blobs/(?:sha256-)?([0-9a-f]{64})$")


class TensorInfo(NamedTuple):
    """Where a tensor is stored, and how to convert it to transformers' layout as it is read."""

    file: str
    offset: int
    format: str
    shape: tuple[int, ...]
    row_bytes: int
    interleaved_head: int = 0
    """The size of a head whose two halves are interleaved, as in GGUF's Q and K; else 0."""
    stride: int = 0
    """The bytes from one expert to the next, if they are parts of a larger tensor; else 0."""
    undo: str = ""
    """A change by the GGUF converter that reading must undo: "plus one", "minus exp" or none."""
    scales: tuple[float, ...] = ()
    """What multiplies an NVFP4 tensor: one number for all of it, or one for each expert."""

    @property
    def end(self) -> int:
        return self.offset + math.prod(self.shape[:-1]) * self.row_bytes


class Stamp(NamedTuple):
    """Identifies one version of a file without reading all of it."""

    path: str
    size: int
    modified_ns: int
    changed_ns: int
    sample: int
    """A checksum of blocks spread over the file, since some file systems keep coarse times."""

    @classmethod
    def of(cls, path: Path) -> "Stamp":
        with reading(path):
            if not stat.S_ISREG(path.stat().st_mode):  # a pipe or a device could block for ever
                raise ModelError(f"{path} is not a regular file")
            with path.open("rb", buffering=0) as file:
                size, *times = _state(file)
                sample, last = 0, max(size - _SAMPLE_BYTES, 0)
                for start in sorted({last * i // (_SAMPLES - 1) for i in range(_SAMPLES)}):
                    file.seek(start)
                    sample = zlib.crc32(file.read(_SAMPLE_BYTES), sample)
        return cls(os.path.realpath(path), size, times[0], times[1], sample)

    def check(self) -> None:
        """Raise if the file has changed since the stamp was taken."""
        now = Stamp.of(Path(self.path))
        if now._replace(changed_ns=self.changed_ns) != self:  # a chmod or a new link is no change
            raise self.changed()

    def changed(self) -> ModelError:
        return ModelError(f"{self.path} changed while the model was loading")


def _state(file: IO[bytes]) -> tuple[int, int, int]:
    status = os.fstat(file.fileno())
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns


@contextmanager
def reading(path: Path | str) -> Iterator[None]:
    """Turn I/O errors, and the errors that parsing a malformed file raises, into ModelError."""
    try:
        yield
    except FileNotFoundError:
        raise ModelError(f"{path} is missing") from None
    except OSError as error:
        raise ModelError(f"cannot read {path}: {error.strerror}") from None
    except KeyError as error:
        raise ModelError(f"{path} is damaged: it lacks {error}") from error
    except (ValueError, TypeError, AttributeError, IndexError, ArithmeticError) as error:
        raise ModelError(f"{path} is damaged: {error}") from error
    except RecursionError:
        raise ModelError(f"{path} is damaged: it is nested too deeply") from None


def read_json(path: Path) -> dict[str, Any]:
    with reading(path):
        content = json.loads(path.read_bytes())
        if not isinstance(content, dict):
            raise ValueError("it does not hold a JSON object")
    return content


def unknown_architecture(model: Path | str, name: str, known: Iterable[str]) -> ModelError:
    return ModelError(
        f"{model}: the architecture {name!r} is not supported (supported: {', '.join(known)})"
    )


def refuse_lfs_pointer(path: Path, start: bytes) -> None:
    if start.startswith(b"version "):
        raise ModelError(f"{path} is a Git LFS pointer, not the weights: run `git lfs pull`")


def check_layout(path: Path, infos: Iterable[tuple[str, TensorInfo]]) -> None:
    """Check that every tensor lies within the file, and that none overlap."""
    size, end = path.stat().st_size, 0
    for name, info in sorted(infos, key=lambda item: item[1].offset):
        if info.offset < end:
            raise ModelError(f"{path} is damaged: tensor {name} overlaps another")
        if (end := info.end) > size:
            raise ModelError(
                f"{path} is truncated or damaged: it has {size:,} bytes, "
                f"but tensor {name} ends at byte {end:,}"
            )


def tensor_at(name: str, info: TensorInfo, stamp: Stamp) -> Tensor:
    if info.undo:
        return Tensor(name, "F32", info.shape, partial(_read_unconverted, info, stamp))
    read = _read_deinterleaved if info.interleaved_head else _read_strided if info.stride else _read
    tensor = Tensor(name, info.format, info.shape, partial(read, info, stamp))
    return _with_row_scales(tensor, info.scales) if info.scales else tensor


def _with_row_scales(tensor: Tensor, scales: tuple[float, ...]) -> Tensor:
    """Each row carries its scale, which so stays with it when matrices are split or stacked."""

    def read(start: int, stop: int) -> Bytes:
        rows = tensor.read(start, stop)
        own = np.array(scales, np.float32)[np.arange(start, stop) // (tensor.rows // len(scales))]
        return np.hstack([rows, own[:, None].view(np.uint8)])

    return Tensor(tensor.name, "NVFP4_SCALED", tensor.shape, read)


def _read(info: TensorInfo, stamp: Stamp, start: int, stop: int) -> Bytes:
    _check_rows(info, start, stop)
    rows = np.empty((stop - start, info.row_bytes), np.uint8)
    # Mapped pages would count as resident memory, and a shared handle would need a lock.
    with reading(stamp.path), open(stamp.path, "rb") as file:
        file.seek(info.offset + start * info.row_bytes)
        count = file.readinto(rows.reshape(-1).data)
        if count != rows.size:
            raise stamp.changed()
        if _state(file) != (stamp.size, stamp.modified_ns, stamp.changed_ns):
            stamp.check()
    return rows


def _read_deinterleaved(info: TensorInfo, stamp: Stamp, start: int, stop: int) -> Bytes:
    """Undo GGUF's RoPE interleaving: stored rows 2i and 2i + 1 of a head become i and i + half."""
    _check_rows(info, start, stop)
    head = info.interleaved_head
    if len(info.shape) == 1:  # a bias, whose outputs lie along its one row
        row = _read(info, stamp, start, stop)
        pairs = row.reshape(-1, head // 2, 2, info.row_bytes // info.shape[0])
        return pairs.swapaxes(1, 2).reshape(row.shape)
    first = start // head * head
    rows = _read(info, stamp, first, -(-stop // head) * head)
    halves = rows.reshape(-1, head // 2, 2, info.row_bytes).swapaxes(1, 2)
    return halves.reshape(rows.shape)[start - first : stop - first]


def _read_strided(info: TensorInfo, stamp: Stamp, start: int, stop: int) -> Bytes:
    """Read one part of a tensor that stores each expert's gate and up matrices together."""
    _check_rows(info, start, stop)
    count = info.shape[1]
    pieces = [np.empty((0, info.row_bytes), np.uint8)]
    for expert in range(start // count, -(-stop // count)):
        matrix = info._replace(offset=info.offset + expert * info.stride, shape=info.shape[1:])
        first = expert * count
        pieces.append(_read(matrix, stamp, max(start - first, 0), min(stop - first, count)))
    return np.concatenate(pieces)


def _read_unconverted(info: TensorInfo, stamp: Stamp, start: int, stop: int) -> Bytes:
    """Read as float32, and undo the converter's `x + 1` or `-exp(x)`."""
    values = dequantize(_read(info, stamp, start, stop), info.format)
    if info.undo == "plus one":
        return (values - np.float32(1)).view(np.uint8)
    if not (values <= 0).all():
        raise ModelError(f"{stamp.path} is damaged: the rates in an ssm_a must be negative")
    rates: Floats = np.maximum(-values, np.finfo(np.float32).tiny)  # exp may have underflowed
    return np.log(rates).view(np.uint8)


def _check_rows(info: TensorInfo, start: int, stop: int) -> None:
    if not 0 <= start <= stop <= math.prod(info.shape[:-1]):
        raise IndexError(f"rows {start} to {stop} are outside a tensor of shape {info.shape}")


def file_hash(stamp: Stamp) -> bytes:
    """A file's SHA-256, which is cached by its stamp."""

    def compute() -> bytes:
        with reading(stamp.path), open(stamp.path, "rb") as file:
            digest = hashlib.file_digest(file, "sha256").digest()
        stamp.check()
        return digest

    return storage.read_or_build(storage.cache_path("hashes", "sha256", stamp), compute)


def verified_hash(path: Path, stamp: Stamp) -> bytes:
    """As `file_hash`, but raise if a downloaded file does not have its published hash."""
    digest = file_hash(stamp)
    if _published_hash(path) not in (None, digest.hex()):
        raise ModelError(
            f"{path} is damaged: its SHA-256 is not the published one. "
            f"Delete {stamp.path} and download it again"
        )
    return digest


def record_published_hash(path: Path, sha256: str) -> None:
    """For a download that is not named by its hash, as in a cache without symbolic links."""
    storage.read_or_build(_published_record(path), sha256.encode)


def _published_hash(path: Path) -> str | None:
    with reading(path):
        stored = path.parent / path.readlink() if path.is_symlink() else path
    if blob := _BLOB.search(stored.as_posix()):
        return blob[1]
    record = storage.read(_published_record(path))
    return None if record is None else record.decode()


def _published_record(path: Path) -> Path:
    return storage.cache_path("hashes", "published", os.path.realpath(path))
