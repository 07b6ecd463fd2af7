"""What the readers of quantized safetensors share."""

import math
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import lru_cache
from typing import Any, NamedTuple, cast

import numpy as np
from numpy.typing import NDArray

from tokenmill.checkpoints.safetensors import is_plain
from tokenmill.errors import ModelError
from tokenmill.graph.grouped import (
    GROUPS,
    Encoding,
    Grouped,
    ScaleType,
    e4m3_values,
    pack_bits,
    unpack_bits,
)
from tokenmill.graph.tensor import FLOAT_FORMATS, Bytes, Floats, Integers, Tensor

Rows = Callable[[int, int], NDArray[Any]]
"""Gives something for each of a matrix's rows from `start` to `stop`."""

_ACTIVATION_SCALES = (
    *("input_scale", "input_scale_ub", "input_zero_point", "activation_scale"),
    *("k_scale", "v_scale", "q_scale", "kv_scale", "prob_scale", "output_scale"),
)
"""These serve kernels that round activations or the KV cache to the weights' type. Ours do not."""
_EXPERT_COUNTS = ("num_experts", "num_local_experts", "n_routed_experts")


class UnsupportedError(ModelError):
    def __init__(self, model: str, variant: str) -> None:
        super().__init__(
            f"{model} is quantized with {variant}, which is not supported: "
            "use the original weights or a GGUF file"
        )


class Scales(NamedTuple):
    """For each row, a scale for every `group` columns."""

    read: Rows
    type: str
    group: int


class Reader(ABC):
    """Making one checks the method's settings."""

    def __init__(
        self, config: Mapping[str, Any], settings: Mapping[str, Any], model: str, method: str
    ) -> None:
        self.settings, self._model, self.method = settings, model, method
        self.config = _unquantized(config)
        """The config of a model with the joined tensors."""
        self._tensors: dict[str, Tensor] = {}
        self.check()

    @abstractmethod
    def check(self) -> None:
        """Reads the settings, and refuses those that are not supported."""

    @abstractmethod
    def join(self, name: str) -> Tensor | None:
        """If the tensor holds a matrix's codes, takes it and its companions, and joins them."""

    def tensors(self, stored: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """What an unquantized checkpoint would hold. Call it inside `reading`."""
        self._tensors = {n: t for n, t in stored.items() if not n.endswith(_ACTIVATION_SCALES)}
        joined = [*self._fp8_tables(), *(self.join(n) for n in stored if n in self._tensors)]
        for name, tensor in self._tensors.items():
            if not is_plain(name, tensor.format):
                raise self.unsupported(f"and the type {tensor.format} for {name}")
        return self._tensors | {tensor.name: tensor for tensor in joined if tensor}

    def _fp8_tables(self) -> list[Tensor]:
        """Under any method, an n-gram table may be FP8, with one scale for all its shards."""
        shards = [t for t in self._tensors.values() if t.fetch and t.format == "F8_E4M3"]
        names = [re.sub(r"(shard_\d+\.)?weight$", "weight_scale", shard.name) for shard in shards]
        scales = {name: self.take(name, FLOAT_FORMATS, 1).floats().item() for name in set(names)}
        return [
            _looked_up(self._tensors.pop(shard.name), e4m3_values() * scales[name])
            for shard, name in zip(shards, names, strict=True)
        ]

    def unsupported(self, detail: str) -> ModelError:
        return UnsupportedError(self._model, f"{self.method} {detail}")

    def choice(self, settings: Mapping[str, Any], key: str, *known: Any) -> Any:
        """A setting that must have one of these values. The first is its default."""
        value = known[0] if settings.get(key) is None else settings[key]
        value = value.lower() if isinstance(value, str) else value
        if value not in known:
            raise self.unsupported(f"and {key} set to {value!r:.60}")
        return known[known.index(value)]

    def refuse_experts(self, setting: str) -> None:
        """Under activation order, each expert would need its inputs in an order of its own."""
        text = self.config.get("text_config")
        if any((text if isinstance(text, dict) else self.config).get(k) for k in _EXPERT_COUNTS):
            raise self.unsupported(f"and {setting} in a mixture of experts")

    def find(self, name: str) -> Tensor | None:
        return self._tensors.get(name)

    def take(self, name: str, types: tuple[str, ...], *shape: int) -> Tensor:
        """Takes a tensor out of the checkpoint's, and checks its type, and any given shape."""
        tensor = self._tensors.pop(name)
        if tensor.format not in types:
            raise self.unsupported(f"and the type {tensor.format} for {name}")
        if tensor.fetch:
            raise self.unsupported(f"in its n-gram table {name}")
        if shape and tensor.shape != shape:
            raise ValueError(f"{name} has the shape {tensor.shape}, but its layer needs {shape}")
        return tensor

    def matrix(
        self,
        name: str,
        shape: tuple[int, ...],
        kind: Encoding,
        bits: int,
        codes: Rows,
        scales: Scales,
        offsets: Rows | None = None,
        order: Integers | None = None,
    ) -> Tensor:
        """A `Grouped` matrix. `codes` are packed as there, and `offsets` lie as the scales do.

        A scale that serves more columns than a format's group is repeated. With an `order` from
        `column_order`, the codes are put in that order as they are read.
        """
        columns = shape[-1]
        if (group := math.gcd(max(GROUPS), scales.group, columns)) not in GROUPS:
            raise self.unsupported(
                f"and groups of {scales.group} in the {columns} inputs of {name}"
            )
        format = Grouped(kind, bits, group, cast(ScaleType, scales.type.lower()))

        def read(start: int, stop: int) -> Bytes:
            own, rows = np.arange(0, columns, group) // scales.group, stop - start
            fields = [each(start, stop)[:, own] for each in (scales.read, offsets) if each]
            packed = codes(start, stop)
            if order is not None:
                packed = pack_bits(unpack_bits(packed, bits).take(order, axis=1), bits)
            fields.append(packed)
            stored = (np.ascontiguousarray(field).view(np.uint8) for field in fields)
            return np.dstack([x.reshape(rows, len(own), -1) for x in stored]).reshape(rows, -1)

        return Tensor(name, format.name, shape, read, order=order)


def column_order(g_idx: Tensor, group: int) -> Integers | None:
    """The order that puts each group's columns side by side, or None if they are so already.

    `g_idx` has each column's group. Quantizing in activation order scatters a group over the row.
    """
    groups = g_idx.read(0, 1).view(np.int32)[0]
    consecutive = np.arange(len(groups)) // group
    if np.array_equal(groups, consecutive):
        return None
    order = np.argsort(groups, kind="stable")
    if not np.array_equal(groups[order], consecutive):
        raise ValueError(f"{g_idx.name} does not divide the inputs into groups of {group}")
    return order


def _looked_up(codes: Tensor, values: Floats) -> Tensor:
    """A mapped table of one-byte codes as floats, which are made only of the rows that are read."""

    def decoded(rows: Bytes) -> Bytes:
        return values[rows].view(np.uint8)

    def fetch(rows: Integers) -> Callable[[], Bytes]:
        assert codes.fetch
        wait = codes.fetch(rows)
        return lambda: decoded(wait())

    return replace(codes, format="F32", read=lambda *rows: decoded(codes.read(*rows)), fetch=fetch)


def items(tensor: Tensor) -> Rows:
    """Its rows with an unsigned integer for each element, so that the bits can be moved about."""

    def read(start: int, stop: int) -> NDArray[Any]:
        rows = tensor.read(start, stop)
        return rows.view(f"u{rows.shape[1] // tensor.shape[-1]}")

    return read


@lru_cache(maxsize=3)  # a layer's codes, scales and zero points, whose rows are asked for in order
def whole(tensor: Tensor) -> NDArray[Any]:
    """For tensors that are stored transposed, or are small."""
    return items(tensor)(0, tensor.rows)


def _unquantized(config: Mapping[str, Any]) -> dict[str, Any]:
    plain = {k: v for k, v in config.items() if k not in ("quantization", "quantization_config")}
    if isinstance(text := plain.get("text_config"), dict):
        plain["text_config"] = _unquantized(text)
    return plain
