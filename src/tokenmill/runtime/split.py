"""Divides a model between GPUs and the CPU, by the memory that is free on each GPU.

A step runs from the first layer on the CPU to the head on the last GPU. If the GPUs cannot hold
everything, the CPU takes the embedding tables, which cost it no arithmetic. Next it takes routed
experts, of which a token reads only a few, and then whole layers. Both go from the first layer on.
"""

import logging
import math
from bisect import bisect_right
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import accumulate, groupby
from typing import NamedTuple, cast

from tokenmill.graph import EncoderNetwork, Network, ops
from tokenmill.graph.draft_head import draft_head_of, trace_with_head
from tokenmill.graph.graph import Graph
from tokenmill.graph.placement import Placement, layers_of
from tokenmill.graph.trace import CrossNetwork, trace_decoder, trace_encoder, trace_projection
from tokenmill.runtime import host
from tokenmill.runtime.options import RunnerOptions
from tokenmill.runtime.runner import OpenDevice, PlacedNetwork
from tokenmill.runtime.sizing import (
    GPU_CONTEXT,
    GPU_CONTEXT_SHARE,
    Footprint,
    MemoryLimit,
    one_sequence,
)

log = logging.getLogger(__name__)

CPU = "cpu"
_MARGIN = 2**26
"""A GPU's free memory changes a little between planning and loading."""
_FOR_THE_SYSTEM = 2**32
"""An integrated GPU's memory cannot be swapped out, so it leaves this much RAM, or a quarter."""
_LEAST_CACHE = 4096, 2
"""A context, and recurrent states. A model stays whole if a cache of this size fits beside it."""
_AMPLE_CACHES = (GPU_CONTEXT, 32), (8192, 16)
"""A model that is split anyway gets the first of these that takes at most a quarter of the room."""
_FILL_STEPS = 64
"""Layers are spread by filling each GPU to 1/64 of its room, then to 2/64, until all fit."""


class Offload(NamedTuple):
    """The user's limits, with llama-server's meanings. Lack of memory may move more to the CPU."""

    gpu_layers: int | None = None
    """The most layers on GPUs. They are the last ones, and the head counts as one."""
    cpu_moe: int = 0
    """The experts of so many first layers run on the CPU."""
    tensor_split: Sequence[float] = ()
    """Each GPU's share of those layers. By default it follows from their free memory."""


class ModelPart(NamedTuple):
    """One of a model's networks: its decoder, encoder, tower or draft model."""

    network: Network | EncoderNetwork
    options: RunnerOptions


Plan = dict[str, RunnerOptions]
"""For each part, by its name: its options, which say where it runs."""


class _CpuShare(NamedTuple):
    """What goes to the CPU: the tables, and the experts and all else of so many first layers."""

    tables: bool
    experts: int
    layers: int


class _Sizes:
    """A part's bytes on one GPU, by layer. The head and a draft head count as one more layer."""

    def __init__(self, part: ModelPart, graphs: Sequence[Graph], gpu: str, open_device: OpenDevice):
        self._network, self._options = part
        self._replicas = part.options.replica[1]
        options = replace(part.options, device=gpu)
        placed = PlacedNetwork(part.network, graphs, options, Placement(), open_device)
        device = placed.devices[gpu]
        self.name, self.whole = device.name, device.weight_bytes
        self.free, overhead, _ = device.memory or MemoryLimit(host.usable_memory())
        self.overhead = overhead * self._replicas
        self.head = 1 + max((node.layer or 0) for graph in graphs for node in graph.nodes)

        uses = {
            (matrix, self.head if layer is None else layer, node.is_expert_matmul)
            for graph in graphs
            for node, layer in zip(graph.nodes, layers_of(graph), strict=True)
            for matrix in node.matrices
            if matrix in device.formats and not isinstance(node.op, ops.Embed)
        }
        self.dense, self.experts = Counter[int](), Counter[int]()
        for matrix, layer, is_expert in uses:
            (self.experts if is_expert else self.dense)[layer] += device.matrix_bytes(matrix)
        multiplied = {matrix for matrix, _, _ in uses}
        self.tables = [matrix for matrix in device.shard.matrices if matrix not in multiplied]
        """Those that are only looked up. One that is also the head stays with the head."""
        self.table_bytes = sum(map(device.matrix_bytes, self.tables))
        self.adapters = self.whole - sum(map(device.matrix_bytes, device.shard.matrices))

        self._slots = [Counter[str]() for _ in range(self.head + 1)]
        for cache in device.caches.spans:
            self._slots[min(cache.layer, self.head)][cache.kind] += device.cache_bytes(cache)
        for each in placed.devices.values():
            each.close()

    def caches(self, context: int, states: int) -> list[int]:
        """The room that each layer's cache needs, if `size_cache` is to choose this context."""
        if not any(self._slots):
            return [0] * len(self._slots)
        network, options = cast(Network, self._network), self._options
        chosen = min(context, options.context or network.trained_context)
        default, given = (one_sequence(options, network, n) for n in (chosen, options.context or 1))
        rooms = []
        for own in self._slots:
            cost = Footprint(0, own["page"], own["window_page"]).caches
            paged = max(math.ceil(cost(default) / GPU_CONTEXT_SHARE), cost(given))
            rooms.append(self._replicas * (paged + states * own["state"]))
        return rooms

    def layers(self, cut: _CpuShare, caches: Sequence[int]) -> list[int]:
        """What each layer takes if it is on this GPU."""
        sizes = [
            self.dense[layer] + self.experts[layer] * (layer >= cut.experts) + cache
            for layer, cache in enumerate(caches)
        ]
        sizes[0] += self.table_bytes * (not cut.tables)
        return sizes

    @property
    def least(self) -> int:
        """What it takes whole, with the smallest cache that is of use."""
        return self.whole + sum(self.caches(*_LEAST_CACHE))


class Splitter:
    """Plans for one model. Its first part may be divided. Each of the others stays whole, on the
    GPU that has the first one's head or else on the CPU."""

    def __init__(
        self,
        parts: Mapping[str, ModelPart],
        gpus: Sequence[str],
        integrated: Collection[str],
        offload: Offload,
        open_device: OpenDevice,
    ) -> None:
        """`integrated` are those of the `gpus` that use the host's memory."""
        self._parts, self._integrated, self._offload = parts, integrated, offload
        self._main, *self._others = parts
        graphs = {name: _trace(part.network) for name, part in parts.items()}
        self._sizes = {
            gpu: {name: _Sizes(parts[name], graphs[name], gpu, open_device) for name in parts}
            for gpu in gpus
        }
        self._shape = self._sizes[gpus[0]][self._main]
        head, most = self._shape.head, offload.gpu_layers
        layers = 0 if most is None else max(head + 1 - most, 0)
        experts = min(offload.cpu_moe, head + 1)
        experts *= any(layer < experts for layer in self._shape.experts)
        self._asked = _CpuShare(bool(layers or experts), experts, layers)

    def whole(self, gpu: str, budget: int | None) -> Plan | None:
        """All parts on one GPU, if they fit there and the user has sent nothing to the CPU."""
        sizes = self._sizes[gpu][self._main]
        rooms = self._rooms({gpu: budget}, self._others)
        if self._asked.tables or sizes.least > rooms[gpu]:
            return None
        return self._plan(Placement(), rooms, self._others)

    def copies(self, budget: int | None) -> list[Plan]:
        """The whole model on every GPU, the tightest first, or nothing if one cannot hold it.

        `budget` is for the GPUs together.
        """
        each = budget and budget // len(self._sizes)
        gpus = sorted(self._sizes, key=lambda gpu: self._rooms({gpu: each}, self._others)[gpu])
        plans = [plan for gpu in gpus if (plan := self.whole(gpu, each))]
        return plans if len(plans) == len(gpus) else []

    def divided(self, name: str, budget: int | None) -> Plan:
        """Over all the GPUs, and the CPU if need be. `budget` is for the GPUs together.

        It logs what went where, under the model's `name`.
        """
        shares = self._shares()
        total = sum(shares.values()) or 1
        budgets = {gpu: budget and int(budget * share / total) for gpu, share in shares.items()}
        beside = self._beside(budgets)
        rooms, last = self._rooms(budgets, beside), [*budgets][-1]
        for cut, caches in self._attempts(sum(rooms.values())):
            sizes = {gpu: self._sizes[gpu][self._main].layers(cut, caches[gpu]) for gpu in rooms}
            homes = self._assign(sizes, rooms, cut.layers)
            if homes is not None:
                break
        else:
            room = max(rooms[last], 0) / 1e9
            log.warning("%s runs on the CPU: %s has room for only %.2f GB.", name, last, room)
            return {key: replace(part.options, device=CPU) for key, part in self._parts.items()}

        taken = Counter[str]()
        for layer, gpu in homes.items():
            taken[gpu] += sizes[gpu][layer]
        in_ram = sum(
            self._reserved(gpu, beside if gpu == last else []) + taken[gpu]
            for gpu in taken
            if gpu in self._integrated
        )
        if in_ram:
            rooms = {CPU: host.usable_memory() - in_ram} | rooms
        forced = cut != self._asked or beside != self._others
        summary = self._summary(cut, homes, taken, beside)
        log.log(logging.WARNING if forced else logging.INFO, "%s is split: %s.", name, summary)
        return self._plan(self._placement(cut, homes), rooms, beside)

    def _shares(self) -> dict[str, float]:
        """The GPUs to use, with the user's proportions or else with their free memory."""
        if self._offload.tensor_split:
            return dict(zip(self._sizes, self._offload.tensor_split, strict=True))
        free = {gpu: float(sizes[self._main].free) for gpu, sizes in self._sizes.items()}
        # The last GPU gets the head, so one that is too full for it must not take part.
        head = self._shape.layers(self._asked, self._shape.caches(*_LEAST_CACHE))[-1]
        head += self._shape.adapters
        return {gpu: free[gpu] for gpu in free if self._rooms({gpu: None}, [])[gpu] >= head} or free

    def _need(self, gpu: str, parts: Iterable[str]) -> int:
        return sum(self._sizes[gpu][name].least for name in parts)

    def _reserved(self, gpu: str, beside: Sequence[str]) -> int:
        """For the parts that are `beside` the first, and for the activations of all."""
        overhead = sum(self._sizes[gpu][name].overhead for name in (self._main, *beside))
        return overhead + self._need(gpu, beside)

    def _rooms(self, budgets: Mapping[str, int | None], beside: Sequence[str]) -> dict[str, int]:
        """Each GPU's bytes for the first part's weights and caches. The last has `beside` too."""
        rooms = {}
        for gpu, budget in budgets.items():
            others = beside if gpu == [*budgets][-1] else []
            free = self._sizes[gpu][self._main].free
            if gpu in self._integrated:
                ram = host.usable_memory()
                free = min(free, ram - min(_FOR_THE_SYSTEM, ram // 4))
            rooms[gpu] = free - self._reserved(gpu, others) - _MARGIN
            if budget is not None:
                rooms[gpu] = min(rooms[gpu], budget - self._need(gpu, others))
        return rooms

    def _beside(self, budgets: Mapping[str, int | None]) -> list[str]:
        """The other parts that stay on a GPU: those that leave the first one half of its room."""
        last, kept = [*budgets][-1], list[str]()
        wanted = min(self._rooms(budgets, [])[last] // 2, self._shape.least)
        for name in self._others:
            if self._rooms(budgets, [*kept, name])[last] >= max(wanted, 0):
                kept.append(name)
        return kept

    def _attempts(self, room: int) -> Iterator[tuple[_CpuShare, dict[str, list[int]]]]:
        """From the fastest to the slowest: a cut, and the room for each layer's cache."""

        def caches(size: tuple[int, int]) -> dict[str, list[int]]:
            return {gpu: sizes[self._main].caches(*size) for gpu, sizes in self._sizes.items()}

        affordable = (size for size in _AMPLE_CACHES if sum(self._shape.caches(*size)) <= room // 4)
        least, ample = caches(_LEAST_CACHE), caches(next(affordable, _LEAST_CACHE))
        asked, head = self._asked, self._shape.head
        for cut in asked, asked._replace(tables=True):
            yield cut, ample
            yield cut, least
        for layer in sorted(self._shape.experts):
            if layer >= max(asked.experts, asked.layers):
                yield (cut := cut._replace(experts=layer + 1)), ample
        for layers in range(asked.layers + 1, head + 1):
            yield cut._replace(layers=layers), ample

    def _assign(
        self, sizes: Mapping[str, Sequence[int]], rooms: Mapping[str, int], first: int
    ) -> dict[int, str] | None:
        """The GPU of each layer from `first` on, or None if they do not fit."""
        gpus, layers = list(rooms), range(first, self._shape.head + 1)
        rooms = {gpu: rooms[gpu] - self._sizes[gpu][self._main].adapters for gpu in gpus}
        if shares := self._offload.tensor_split:  # as llama.cpp counts
            ends = [end / sum(shares) for end in accumulate(shares)][:-1]
            homes = {n: gpus[bisect_right(ends, i / len(layers))] for i, n in enumerate(layers)}
            homes[layers[-1]] = gpus[-1]
            taken = ((gpu, [sizes[gpu][n] for n in layers if homes[n] == gpu]) for gpu in gpus)
            return homes if all(not own or sum(own) <= rooms[gpu] for gpu, own in taken) else None
        # The fullest GPU limits the cache, so all are filled alike, and no further than needed.
        for level in range(1, _FILL_STEPS + 1):
            homes, waiting = {}, list(layers)
            for gpu in reversed(gpus):
                room = rooms[gpu] * level // _FILL_STEPS
                while waiting and (room := room - sizes[gpu][waiting[-1]]) >= 0:
                    homes[waiting.pop()] = gpu
            if not waiting and homes[layers[-1]] == gpus[-1]:
                return homes
        return None

    def _placement(self, cut: _CpuShare, homes: Mapping[int, str]) -> Placement:
        head = self._shape.head
        layers = {layer: homes.get(layer, CPU) for layer in range(head)}
        moved: list[int | None] = [None if n == head else n for n in range(cut.experts)]
        tables = dict.fromkeys(self._shape.tables, CPU if cut.tables else layers[0])
        return Placement(layers, CPU if moved else None, frozenset(moved), tables)

    def _plan(self, placement: Placement, rooms: Mapping[str, int], beside: Sequence[str]) -> Plan:
        main, budgets = [*rooms][-1], {name: max(room, 1) for name, room in rooms.items()}
        options = self._parts[self._main].options
        plan = {self._main: replace(options, device=main, placement=placement, budgets=budgets)}
        for name in self._others:
            options = replace(self._parts[name].options, device=CPU, memory=None)
            if name in beside:  # It may also have what the first part leaves of its room.
                memory = budgets[main] + self._need(main, [name])
                options = replace(options, device=main, memory=memory)
            plan[name] = options
        return plan

    def _summary(
        self,
        cut: _CpuShare,
        homes: Mapping[int, str],
        taken: Mapping[str, int],
        beside: Sequence[str],
    ) -> str:
        shape, places = self._shape, []
        experts = [layer for layer in sorted(shape.experts) if cut.layers <= layer < cut.experts]
        on_cpu = ["the embeddings"] * bool(cut.tables and shape.tables)
        on_cpu += _layers(range(cut.layers), shape.head)
        on_cpu += [f"the experts of {each}" for each in _layers(experts, shape.head)]
        on_cpu += [f"the {name}" for name in self._others if name not in beside]
        if on_cpu:
            places.append(f"the CPU has {_listed(on_cpu)}")
        for gpu, own in groupby(sorted(homes), homes.__getitem__):
            others = beside if gpu == homes[shape.head] else []
            held = _listed([*_layers(list(own), shape.head), *(f"the {name}" for name in others)])
            sizes, size = self._sizes[gpu][self._main], taken[gpu] + self._need(gpu, others)
            places.append(
                f"{gpu} ({sizes.name}) has {held}, "
                f"in up to {size / 1e9:.2f} GB of the {sizes.free / 1e9:.2f} GB that were free"
            )
        return "; ".join(places)


def _trace(network: Network | EncoderNetwork) -> list[Graph]:
    if not hasattr(network, "caches"):
        return [trace_encoder(network)]
    network = cast(Network, network)
    if head := draft_head_of(network):
        return list(trace_with_head(network, head).values())
    projection = [trace_projection(network)] if isinstance(network, CrossNetwork) else []
    return [trace_decoder(network), *projection]


def _layers(layers: Sequence[int], head: int) -> list[str]:
    """Such as ["layers 3-7", "the head"]."""
    blocks = [layer for layer in layers if layer != head]
    words = [f"layers {blocks[0]}-{blocks[-1]}"] if blocks[1:] else [f"layer {n}" for n in blocks]
    return words + ["the head"] * (head in layers)


def _listed(items: Sequence[str]) -> str:
    return " and ".join(filter(None, [", ".join(items[:-1]), items[-1]]))
