"""A program: kernel launches over fixed buffers, of which only the grids change between steps."""

from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch

from tokenmill.devices.cuda import card

Grid = tuple[int, ...]


class Launch(NamedTuple):
    kernel: Any
    grid: Callable[[], Grid]
    """Asked before each step. With a 0 in it, the launch is left out."""
    arguments: dict[str, Any]


class CardStream:
    """Each model has its own, so that replicas on one card overlap."""

    def __init__(self, device: torch.device) -> None:
        self.on_card = device.type == "cuda"
        self._stream = torch.cuda.Stream(device) if self.on_card else None  # type: ignore[no-untyped-call]

    @contextmanager
    def current(self) -> Iterator[None]:
        """Send this thread's work to the stream."""
        with card.reporting_failures():
            if self._stream is None:
                yield
                return
            with torch.cuda.device(self._stream.device), torch.cuda.stream(self._stream):
                yield

    def wait(self) -> None:
        if self._stream is not None:
            with card.reporting_failures():
                self._stream.synchronize()

    @contextmanager
    def loading(self) -> Iterator[None]:
        with self.current():
            yield
        self.wait()


class CardProgram:
    def __init__(self, stream: CardStream) -> None:
        self._stream = stream
        self.launches: list[Launch] = []
        self.key: Hashable = None
        """Of the next step. Steps with one key have the same grids, and replay one CUDA graph."""
        self._replays: dict[Hashable, Callable[[], None]] = {}

    def add(self, kernel: Any, grid: Callable[[], Grid], **arguments: Any) -> None:
        arguments = for_amd(arguments) if torch.version.hip else arguments
        # Left free, the compiler might fuse a product with a sum in one tile and not in another.
        self.launches.append(Launch(kernel, grid, arguments | {"enable_fp_fusion": False}))

    def run(self) -> None:
        with self._stream.current():
            if self.key in self._replays:
                self._replays[self.key]()
                return
            planned = [(launch, grid) for launch in self.launches if all(grid := launch.grid())]
            _launch(planned)  # which compiles the kernels, as a capture must not
            if self.key is not None:
                captures = self._stream.on_card and planned
                self._replays[self.key] = (
                    _captured(planned) if captures else partial(_launch, planned)
                )


def for_amd(arguments: dict[str, Any]) -> dict[str, Any]:
    """Its cards have 64 KB of shared memory, and so room for fewer loads in flight."""
    return arguments | {"num_stages": min(arguments.get("num_stages", 2), 2)}


def _launch(planned: list[tuple[Launch, Grid]]) -> None:
    for (kernel, _, arguments), grid in planned:
        kernel[grid](**arguments)


def _captured(planned: list[tuple[Launch, Grid]]) -> Callable[[], None]:
    graph = torch.cuda.CUDAGraph()
    # torch hands the same 32 streams round, so a model's own may be another's too, whose work would
    # be captured with ours. Those of a higher priority are another set.
    with card.CAPTURING, torch.cuda.stream(torch.cuda.Stream(priority=-1)):  # type: ignore[no-untyped-call]
        graph.capture_begin(capture_error_mode="thread_local")  # other models go on meanwhile
        try:
            _launch(planned)
        finally:
            graph.capture_end()
    return graph.replay


def send(target: torch.Tensor, values: np.ndarray) -> None:
    """Copy to the start of a buffer. The driver has taken the values when this returns."""
    host = torch.from_numpy(np.require(values, requirements=["C", "W"]))
    target[: len(values)].copy_(host, non_blocking=True)
