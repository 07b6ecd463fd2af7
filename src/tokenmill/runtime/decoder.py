"""A decoder that is ready to run: the engine's `Runner`, on any devices."""

import hashlib
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from tokenmill.errors import ModelError
from tokenmill.graph import lora, ops
from tokenmill.graph.bidirectional import bidirectional_prefill
from tokenmill.graph.draft_head import draft_head_of, trace_with_head
from tokenmill.graph.graph import WANTED, Graph, Rows
from tokenmill.graph.ops import Kind
from tokenmill.graph.placement import Placement
from tokenmill.graph.tensor import Bytes, Floats
from tokenmill.graph.trace import CrossNetwork, Network, trace_decoder, trace_projection
from tokenmill.runtime.batch import KINDS, PAGE_TOKENS, Batch, Entry, Scores
from tokenmill.runtime.bounds import check, check_slot
from tokenmill.runtime.device import Device
from tokenmill.runtime.draft_head import DraftHeadRunner
from tokenmill.runtime.options import RunnerOptions
from tokenmill.runtime.runner import OpenDevice, PlacedNetwork, SlicedRunner
from tokenmill.runtime.scores import read_scores
from tokenmill.runtime.sizing import CacheSize, Footprint, size_memory, tightest
from tokenmill.runtime.slices import Slices
from tokenmill.runtime.step import Step, StepLimits

_DRAFTS_ON_A_CARD = 64
"""The most sequences that a head drafts for. On a card, even unused rows of logits take memory."""


class DecoderRunner:
    """`Runner` documents its attributes and methods."""

    def __init__(
        self,
        network: Network,
        options: RunnerOptions,
        placement: Placement,
        open_device: OpenDevice,
    ) -> None:
        head = draft_head_of(network)
        traced = trace_with_head(network, head) if head else {"decoder": trace_decoder(network)}
        graph, graphs = traced["decoder"], list(traced.values())
        self.cross_context = self.cross_width = 0
        if isinstance(network, CrossNetwork):
            graphs.append(trace_projection(network))
            self.cross_context = network.cross_context
            self.cross_width = graphs[1].inputs["floats"].width
        self.vocab_size, self.adapters = network.vocab_size, lora.count(network.matrices)
        self.embedding_width = _width(graph.inputs.get("floats"))
        self.hidden_width = _width(graph.outputs.get("hidden"))

        placed = PlacedNetwork(network, graphs, options, placement, open_device)
        self.devices = placed.devices
        self.max_rows = min(device.max_rows for device in self.devices.values())
        size = _size_cache(network, placed)
        is_paged = sum(d.weight_bytes for d in self.devices.values()) < placed.weight_bytes
        self.min_chunk = self.max_rows if is_paged else 0
        self._footprint = _footprint(list(self.devices.values()))
        self.context, self.pages, self.window, self.window_pages, self.states = size
        self.device_bytes = {
            name: options.charged(device.weight_bytes) + _footprint([device]).caches(size)
            for name, device in self.devices.items()
        }
        """The part of `memory_bytes` that is on each device."""
        self.memory_bytes = sum(self.device_bytes.values())
        self.summary = f"{placed.summary}, context {self.context}, {self.device.cache_type} cache"

        rows = self.max_rows
        drafts = min(rows, _DRAFTS_ON_A_CARD) if options.on_card else rows
        most = (rows if name in ("decoder", "keys") else drafts for name in traced)
        limits = [StepLimits(n, n, self.context, self.cross_context) for n in most]
        if self.cross_context:
            limits.append(StepLimits(rows, 1, self.cross_context))
        slots = dict(zip(KINDS, (self.pages, self.window_pages, self.states), strict=True))
        self.graphs = placed.load(limits, slots)
        """The decoder's, and then its head's, or the projection's if it attends to an encoder."""
        self.head: DraftHeadRunner | None = None
        if head:
            named = dict(zip(traced, self.graphs, strict=True))
            self.head = DraftHeadRunner(head, named, partial(check, runner=self))
            self.summary += ", with a draft head"
        self.bidirectional_rows, self._bidirectional = 0, None
        if how := options.bidirectional:
            if self.states:
                raise ModelError("recurrent layers cannot read a picture in both directions")
            self.bidirectional_rows = how.rows
            prefill = bidirectional_prefill(self.graphs[0].graph, how)
            with placed.loading():
                # With as many rows as a step has, both graphs use the same compiled kernels.
                own = StepLimits(max(how.rows, rows), 1, self.context, sliced=True)
                self._bidirectional = SlicedRunner(prefill, self.devices, own)

        self._rotaries = {
            op.layer: op.rope.rotary(self.context) if op.rope else None
            for each in traced.values()
            for op in each.ops
            if isinstance(op, ops.CacheKeys)
        }
        self.movable = any(self._rotaries.values()) and not _has_absolute_positions(graph)
        self.layout = self._layout(graphs)
        self._step = Step([])

    @property
    def device(self) -> Device[Any]:
        """The main one, which runs all that is not placed elsewhere."""
        return next(iter(self.devices.values()))

    def run(self, batch: Batch) -> list[list[Scores]]:
        check(batch, self)
        if batch.copies or batch.window_copies or batch.moves:
            self._flush_head()
            for device in self.devices.values():
                device.copy_slots("page", batch.copies)
                device.copy_slots("window_page", batch.window_copies)
                if batch.moves:
                    device.move_keys(batch.moves, self._rotaries)
                device.wait()
        for values, pages in batch.projections:
            self._project(values, pages)
        self._step = Step(list(batch.entries), batch.meanwhile)
        if not batch.entries:
            return []
        self.graphs[0].run(self._step)
        if self.head:
            self.head.follow(self._step)
        return read_scores(self.graphs[0], self._step)

    def prefill_bidirectional(self, entry: Entry) -> Slices[None]:
        check(Batch([entry]), self, self.bidirectional_rows)
        assert self._bidirectional
        return self._bidirectional.slices(Step([entry]))

    def hidden(self, entry: int) -> Floats:
        counts = self._step.runs(WANTED).counts
        count = counts[entry] * self._step.entries[entry].want.hidden
        return self.graphs[0].read("hidden", sum(counts[:entry]), count)

    def slot_bytes(self, kind: Kind) -> int:
        size: int = getattr(self._footprint, kind)
        return size

    def read(self, kind: Kind, slot: int, tokens: int = PAGE_TOKENS) -> Bytes:
        check_slot(kind, slot, self)
        self._flush_head()
        parts = []
        for device in self.devices.values():
            parts.append(data := device.read_slot(kind, slot))
            if tokens < PAGE_TOKENS:
                device.clear_page(kind, data, tokens)
        return np.concatenate(parts) if parts[1:] else parts[0]

    def write(self, kind: Kind, slot: int, data: Bytes | bytes) -> None:
        check_slot(kind, slot, self, data)
        self._flush_head()
        rest = np.frombuffer(data, np.uint8)
        for device in self.devices.values():
            own, rest = np.split(rest, [device.caches.slot_bytes[kind]])
            device.write_slot(kind, slot, own)

    def close(self) -> None:
        """Gives back the memory. With no pages left, any later batch is refused."""
        self.pages, self.graphs, self._bidirectional = 0, [], None
        if self.head:
            self.head.close()
        while self.devices:
            self.devices.popitem()[1].close()

    def _flush_head(self) -> None:
        if self.head:
            self.head.flush()

    def _project(self, values: Floats, pages: Sequence[int]) -> None:
        for start in range(0, len(values), self.max_rows):
            rows = values[start : start + self.max_rows]
            self.graphs[1].run(Step([Entry([0] * len(rows), start, pages, embeddings=[(0, rows)])]))

    def _layout(self, graphs: Sequence[Graph]) -> str:
        """Covers all that decides a cache's bits, apart from the weights: the ops, where they run,
        the kernels, the formats, and RoPE's frequencies, which may depend on the context."""
        digest = hashlib.sha256(repr([list(graph.ops) for graph in graphs]).encode())
        order = list(self.devices)
        digest.update(bytes(order.index(n.device) for g in self.graphs for n in g.graph.nodes))
        for device in self.devices.values():
            digest.update(repr([device.layout, *device.formats.values()]).encode())
        for rotary in filter(None, dict.fromkeys(self._rotaries.values())):
            digest.update(rotary.frequencies.tobytes() + repr((rotary.gain, rotary.axes)).encode())
        return f"{self.device.layout.split()[0]} {digest.hexdigest()[:32]}"


def _width(x: Rows | None) -> int:
    return x.width if x else 0


def _has_absolute_positions(graph: Graph) -> bool:
    """Whether positions enter by a table, a bias or blocks, which no rotation of keys undoes."""
    return any(
        (isinstance(op, ops.Embed) and op.by == "position")
        or (isinstance(op, ops.Attend) and bool(op.bias or op.profiles))
        or isinstance(op, ops.CacheBlocks)
        for op in graph.ops
    )


def _footprint(devices: Sequence[Device[Any]]) -> Footprint:
    slots = (sum(device.caches.slot_bytes[kind] for device in devices) for kind in KINDS)
    return Footprint(sum(device.weight_bytes for device in devices), *slots)


def _size_cache(network: Network, placed: PlacedNetwork) -> CacheSize:
    sizes, main = [], next(iter(placed.devices.values()))
    for group in placed.sharing_memory():
        if placed.weight_bytes and not any(device.weight_bytes for device in group):
            continue  # a host that only looks up n-grams
        paged = max(group, key=lambda device: device.pageable_bytes)
        size, room = size_memory(
            group[0].options, network, _footprint(group), paged.pageable_bytes, group[0].memory
        )
        if room < paged.pageable_bytes:
            paged.page_experts(room)
        if any(device.caches.spans for device in group) or not network.caches:
            sizes.append(size)
    return tightest(main.options, network, sizes)
