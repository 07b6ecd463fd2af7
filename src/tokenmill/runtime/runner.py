"""Takes a network's graphs through the passes, onto their devices, and runs them step by step."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from time import perf_counter
from typing import Any

from tokenmill.graph import lora
from tokenmill.graph.fusion import fuse
from tokenmill.graph.graph import Graph, Node, Rows
from tokenmill.graph.liveness import last_uses
from tokenmill.graph.ops import DeviceCopy, Kind, Placeholder
from tokenmill.graph.placement import Placement, place
from tokenmill.graph.prune import prune
from tokenmill.graph.tensor import Floats
from tokenmill.graph.trace import EncoderNetwork, Network, check_context
from tokenmill.runtime.device import Device, Executable, Shard
from tokenmill.runtime.options import RunnerOptions
from tokenmill.runtime.slices import Slices, products, row_ranges
from tokenmill.runtime.step import Step, StepLimits

OpenDevice = Callable[[Shard, RunnerOptions], Device[Any]]


class GraphRunner:
    """Runs one graph: a decoder, an encoder, a tower, or a projection for cross-attention."""

    def __init__(
        self, graph: Graph, devices: Mapping[str, Device[Any]], limits: StepLimits
    ) -> None:
        self.graph, self.limits = graph, limits
        names = dict.fromkeys(node.device for node in graph.nodes)
        self.executables = {name: devices[name].executable(limits) for name in names}
        self._devices = [devices[name] for name in names]
        self._home: dict[Rows, Executable[Any]] = {}
        self._actions: list[Callable[[Step], None]] = []
        self._by_position = [
            (node.outputs[0], node.op.of_positions)
            for node in graph.nodes
            if isinstance(node.op, Placeholder) and node.op.of_positions
        ]
        self._lower()
        for executable in self.executables.values():
            executable.warm_up()
        self.kernel_seconds = 0.0

    def run(self, step: Step) -> None:
        for executable in self.executables.values():
            executable.feed(step)
        for x in self.graph.inputs.values():
            for first, values in step.given:
                self._home[x].write(x, first, values)
        for x, function in self._by_position:
            self._home[x].write(x, 0, function(step.positions(x.rows)[:, :1]))
        started = perf_counter()
        for action in self._actions:
            action(step)
        if step.meanwhile:  # A GPU is still at work.
            step.meanwhile()
        for executable in self.executables.values():
            executable.plan_next(step)
        for device in self._devices:
            device.wait()
        self.kernel_seconds += perf_counter() - started

    def read(self, output: str, first: int, count: int) -> Floats:
        """A copy of some rows that the last step computed."""
        x = self.graph.outputs[output]
        return self._home[x].read(x, first, count)

    def peek(self, output: str, count: int) -> tuple[memoryview, int]:
        """See `Executable.peek`."""
        x = self.graph.outputs[output]
        return self._home[x].peek(x, count)

    def _lower(self) -> None:
        """Consecutive nodes of one device become one program, with the copies between programs."""
        recording: Executable[Any] | None = None
        for node in self._nodes():
            executable, copies = self.executables[node.device], isinstance(node.op, DeviceCopy)
            if recording and (copies or recording is not executable):
                self._actions.append(partial(_launch, recording.cut()))
            recording = None if copies else executable
            executable.lower(node)
            if copies:
                [x], [copy] = node.inputs, node.outputs
                self._actions.append(partial(_copy, self._home[x], x, executable, copy))
        if recording:
            self._actions.append(partial(_launch, recording.cut()))

    def _nodes(self) -> Iterator[Node]:
        """Each node in turn, to be lowered. After it, the buffers that it last used are free."""
        for node, dead in zip(self.graph.nodes, last_uses(self.graph), strict=True):
            self._home |= dict.fromkeys(node.outputs, self.executables[node.device])
            yield node
            for each in self.executables.values():
                each.buffers.release(dead)


class SlicedRunner(GraphRunner):
    """A graph whose step may be interrupted, to run another graph on the same devices."""

    def run(self, step: Step) -> None:
        for _ in self.slices(step):
            pass

    def slices(self, step: Step) -> Slices[None]:
        """Starting a step ends the use of any that is unfinished."""
        for executable in self.executables.values():
            executable.feed(step)
        for x in self.graph.inputs.values():
            for first, values in step.given:
                for part in row_ranges(len(values), x.width):
                    self._home[x].write(x, first + part.start, values[part])
                    yield True
        for node, program in self._programs:
            if isinstance(node.op, DeviceCopy):
                [x], [copy] = node.inputs, node.outputs
                _copy(self._home[x], x, self._home[copy], copy, step)
            for _ in program(products(node, step)):
                for device in self._devices:
                    device.wait()
                yield True

    def _lower(self) -> None:
        self._programs: list[tuple[Node, Callable[[int], Iterator[None]]]] = []
        for node in self._nodes():
            self.executables[node.device].lower(node)
            self._programs.append((node, self.executables[node.device].cut_in_slices()))


def _launch(program: Callable[[], None], step: Step) -> None:
    program()


def _copy(
    source: Executable[Any], x: Rows, target: Executable[Any], copy: Rows, step: Step
) -> None:
    target.write(copy, 0, source.read(x, 0, step.count(x.rows)))


class PlacedNetwork:
    """A network's graphs, divided among devices that have read no weights yet.

    So the caller can see what memory they need, and choose the context, before `load`.
    """

    def __init__(
        self,
        network: Network | EncoderNetwork,
        graphs: Sequence[Graph],
        options: RunnerOptions,
        placement: Placement,
        open_device: OpenDevice,
    ) -> None:
        self._graphs = [place(prune(graph), placement, options.device) for graph in graphs]
        nodes = [node for graph in self._graphs for node in graph.nodes]
        caches = getattr(network, "caches", None)
        self.devices: dict[str, Device[Any]] = {}
        for name in dict.fromkeys([options.device, *(node.device for node in nodes)]):
            used = {matrix for node in nodes if node.device == name for matrix in node.matrices}
            experts = {m for node in nodes if node.is_expert_matmul for m in node.matrices} & used
            shard = Shard(
                [matrix for matrix in network.matrices if matrix in used],
                network.vocab_matrices,
                network.exact_matrices,
                [c for c in caches or () if placement.of_cache(c, options.device) == name],
                network.vocab_size,
                lora.count(network.matrices),
                is_encoder=caches is None,
                experts=[matrix for matrix in network.matrices if matrix in experts],
            )
            self.devices[name] = open_device(shard, options.on(name))
        self.weight_bytes = sum(device.weight_bytes for device in self.devices.values())
        names = " and ".join(device.name for device in self.devices.values())
        self.summary = f"{names}, {self.weight_bytes / 1e6:.0f} MB of weights"

    def sharing_memory(self) -> list[list[Device[Any]]]:
        """The devices, in groups that draw on the same memory."""
        groups: dict[str, list[Device[Any]]] = {}
        for name, device in self.devices.items():
            groups.setdefault(name if device.memory else "host", []).append(device)
        return list(groups.values())

    def load(self, limits: Sequence[StepLimits], slots: Mapping[Kind, int]) -> list[GraphRunner]:
        """Pack the weights, allocate so many cache slots, and compile each graph for its limits."""
        for graph, own in zip(self._graphs, limits, strict=True):
            check_context(graph, own.context)
        rules = {name: device.fusion for name, device in self.devices.items() if device.fusion}
        graphs = [fuse(graph, rules) for graph in self._graphs]
        with self.loading():
            for name, device in self.devices.items():
                device.caches.allocate(slots, device.zeros)
                device.load([n for graph in graphs for n in graph.nodes if n.device == name])
            return [
                (SlicedRunner if own.sliced else GraphRunner)(graph, self.devices, own)
                for graph, own in zip(graphs, limits, strict=True)
            ]

    @contextmanager
    def loading(self) -> Iterator[None]:
        """Surrounds all that allocates the devices' memory."""
        with ExitStack() as stack:
            for device in self.devices.values():
                stack.enter_context(device.loading())
            yield
