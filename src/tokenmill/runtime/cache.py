"""Where each layer's cache lies in a device's memory."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Generic, Protocol, Self, TypeVar

from tokenmill.graph.ops import Attention, Cache, Kind, storage_of
from tokenmill.runtime.batch import KINDS


class Sliceable(Protocol):
    """NumPy's arrays, or torch's tensors."""

    def __getitem__(self, index: Any, /) -> Self: ...

    def __setitem__(self, index: Any, value: Any, /) -> None: ...


Array = TypeVar("Array", bound=Sliceable)


class CacheStorage(Generic[Array]):
    """A slot holds every layer of its kind, so that it is one block to touch, copy or save."""

    def __init__(self, layers: Sequence[Cache], size_of: Callable[[Cache], int]) -> None:
        self.slot_bytes = dict.fromkeys(KINDS, 0)
        self.spans: dict[Cache, slice] = {}
        """Each layer's bytes within a slot."""
        self.slots: dict[Kind, Array] = {}
        """For each kind, a row of bytes for each slot."""
        for layer in dict.fromkeys(layers):
            start = self.slot_bytes[layer.kind]
            self.slot_bytes[layer.kind] += size_of(layer)
            self.spans[layer] = slice(start, self.slot_bytes[layer.kind])
        self._shared_spans = {storage_of(layer): span for layer, span in self.spans.items()}

    def allocate(self, counts: Mapping[Kind, int], zeros: Callable[[int, int], Array]) -> None:
        self.slots = {kind: zeros(counts[kind], self.slot_bytes[kind]) for kind in KINDS}

    def of(self, layer: Cache) -> Array:
        """A view of the layer's bytes in every slot."""
        return self.slots[layer.kind][:, self.span(layer)]

    def span(self, layer: Cache) -> slice:
        """As `spans`, but also for a layer that reads another's cache."""
        return self._shared_spans[storage_of(layer)]

    def attention_layers(self, kind: Kind) -> list[Attention]:
        return [c for c in self.spans if isinstance(c, Attention) and c.kind == kind]
