"""Reads the header of a safetensors file."""

import json
from pathlib import Path

from tokenmill.checkpoints.files import (
    MAX_HEADER,
    TensorInfo,
    check_layout,
    reading,
    refuse_lfs_pointer,
)
from tokenmill.errors import ModelError

_ELEMENT_BYTES = {"F32": 4, "F16": 2, "BF16": 2}
_CODE_BYTES = {"F8_E4M3": 1, "F8_E8M0": 1, "I8": 1, "U8": 1, "I32": 4, "U32": 4, "I64": 8}
_MXFP4_PARTS = ("_blocks", "_scales")
_HASH_CONSTANTS = (".layer_multipliers", ".ngram_heads_vocab_sizes", ".ngram_heads_offsets")
# Older checkpoints saved these constants, in any type.
_BUFFERS: tuple[str, ...] = (
    ".attn.bias",
    ".attn.masked_bias",
    ".position_ids",
    ".rotary_emb.inv_freq",
)
_BUFFERS += (".token_ordering",)  # of the centroids in Gemma 4's assistants, which are not used


def is_plain(name: str, format: str) -> bool:
    """Whether a model can take this tensor as it is, with no `quantized` reader."""
    if format == "U8":
        return name.endswith(_MXFP4_PARTS)
    return name.endswith(_HASH_CONSTANTS) if format == "I64" else format in _ELEMENT_BYTES


def read_tensor_infos(path: Path, *, quantized: bool = False) -> dict[str, TensorInfo]:
    sizes = _ELEMENT_BYTES | _CODE_BYTES
    with reading(path), path.open("rb") as file:
        start = file.read(8)
        refuse_lfs_pointer(path, start)
        length = int.from_bytes(start, "little")
        if length > min(MAX_HEADER, path.stat().st_size - 8):
            raise ModelError(f"{path} is truncated or is not safetensors: its header does not fit")
        infos = {}
        for name, entry in json.loads(file.read(length)).items():
            if name == "__metadata__" or name.endswith(_BUFFERS):
                continue
            format, shape = entry["dtype"], tuple(entry["shape"]) or (1,)
            if not (format in sizes if quantized else is_plain(name, format)):
                raise ModelError(
                    f"{path}: tensor {name} has the type {format}, which is not supported "
                    f"(supported: {', '.join(sizes if quantized else _ELEMENT_BYTES)})"
                )
            begin, end = entry["data_offsets"]
            if any(type(n) is not int for n in (*shape, begin, end)) or min(shape) < 1 or begin < 0:
                raise ValueError(f"tensor {name} has an impossible shape or offset")
            row_bytes = shape[-1] * sizes[format]
            infos[name] = TensorInfo(path.name, 8 + length + begin, format, shape, row_bytes)
            if infos[name].end != 8 + length + end:
                raise ValueError(f"the size of tensor {name} does not match its shape")
        check_layout(path, infos.items())
    return infos
