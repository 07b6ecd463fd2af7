"""How a layer's cache lies in a slot on the card, and how its keys are moved."""

import math
from collections.abc import Mapping, Sequence

import numpy as np
import torch

from tokenmill.graph.ops import Attention, Cache, Indexer, Rotary
from tokenmill.runtime.batch import PAGE_TOKENS, Move
from tokenmill.runtime.cache import CacheStorage
from tokenmill.runtime.index_page import IndexPage

_TYPES = {"f32": torch.float32, "f16": torch.float16, "q8": torch.int8}
_MOVED = 2048
"""Tokens that are moved at a time, which bounds the memory that it takes."""

Part = tuple[torch.dtype, tuple[int, ...]]


def layer_bytes(layer: Cache, cache_type: str) -> int:
    return sum(map(_part_bytes, _parts(layer, cache_type)))


def views(layer: Cache, cache_type: str, slots: torch.Tensor) -> list[torch.Tensor]:
    """From the layer's bytes in some slots: its values, and then their scales if they have any.

    Latent attention has those for its rotary keys, and then again for its latents.
    """
    parts = _parts(layer, cache_type)
    return [
        torch.unflatten(data.view(dtype)[:, : math.prod(shape)], 1, shape)
        for data, (dtype, shape) in zip(
            torch.split(slots, [*map(_part_bytes, parts)], 1), parts, strict=True
        )
    ]


def move_keys(
    caches: CacheStorage[torch.Tensor],
    cache_type: str,
    moves: Sequence[Move],
    rotaries: Mapping[Attention, Rotary | None],
) -> None:
    """Rare enough for torch's own ops."""
    device = caches.slots["page"].device
    for move in moves:
        places = np.array(move.places(), np.int64).reshape(-1, 2)
        for first in range(0, len(places), _MOVED):
            source, target = (
                (place // PAGE_TOKENS, ..., place % PAGE_TOKENS, slice(None))
                for place in torch.tensor(places[first : first + _MOVED], device=device).T
            )
            turns = move.turns[first : first + _MOVED]
            turning = torch.tensor(np.flatnonzero(turns), device=device)
            angles = {
                rotary: torch.tensor(rotary.turns(turns), device=device)[turning, None]
                for rotary in filter(None, set(rotaries.values()))
            }
            for layer in caches.attention_layers("page"):
                stored = views(layer, cache_type, caches.of(layer))
                parts = [view[source] for view in stored]
                if rotary := rotaries.get(layer):
                    with_keys = parts[: len(parts) // 2] if layer.latent else parts
                    keys = _rotated([part[turning, 0] for part in with_keys], angles[rotary])
                    for part, values in zip(with_keys, keys, strict=True):
                        part[turning, 0] = values.to(part.dtype)
                for view, part in zip(stored, parts, strict=True):
                    view[target] = part


def _rotated(parts: list[torch.Tensor], angles: torch.Tensor) -> list[torch.Tensor]:
    """Keys, and their scales if they have any, after a rotation."""
    keys = parts[0].float() * parts[1] if parts[1:] else parts[0].float()
    cos, sin = angles.chunk(2, -1)
    a, b, rest = keys.tensor_split([cos.shape[-1], 2 * cos.shape[-1]], -1)
    keys = torch.cat([a * cos - b * sin, b * cos + a * sin, rest], -1)
    if not parts[1:]:
        return [keys.clamp(-65504, 65504) if parts[0].dtype == torch.float16 else keys]
    peak = keys.abs().amax(-1, keepdim=True).clamp_min(1e-30)
    return [(keys * (127 / peak)).round(), peak / 127]


def _parts(layer: Cache, cache_type: str) -> list[Part]:
    """In a page, each head's tokens lie together."""
    if layer.kind == "state":
        return [(torch.float32, layer.shape)]
    if isinstance(layer, Indexer):
        return [(torch.float32, (IndexPage.of(layer).bytes // 4,))]
    *heads, size = layer.shape
    latent = isinstance(layer, Attention) and layer.latent
    scales = [(torch.float32, (*heads, PAGE_TOKENS, 1))] if cache_type == "q8" else []
    sizes = (size - latent, latent) if latent else (size,)
    return [
        part for n in sizes for part in [(_TYPES[cache_type], (*heads, PAGE_TOKENS, n)), *scales]
    ]


def _part_bytes(part: Part) -> int:
    size = part[0].itemsize * math.prod(part[1])
    return size + -size % 128
