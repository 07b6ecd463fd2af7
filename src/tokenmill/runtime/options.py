"""How a model is to be run, and what follows from that for every device."""

import re
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

from tokenmill.errors import ModelError
from tokenmill.graph import Matrices
from tokenmill.graph.bidirectional import Bidirectional
from tokenmill.graph.placement import Placement
from tokenmill.graph.tensor import FLOAT_FORMATS, Tensor
from tokenmill.options.loading import WEIGHT_FORMATS, resolve_load_options

_FORMATS = {"q8": "Q8_0", "q4": "Q4_0", "f16": "F16", "f32": "F32"}
_DEVICE = re.compile(r"auto|cpu|reference|(cuda|vulkan)(:[0-9]{1,3})?")
_DECLARED_AS = {"context": "ctx_size"} | {
    name: name for name in ("kv_type", "threads", "memory", "numa", "parallel")
}
"""The fields that are options of `load`, whose declarations give their valid values."""


@dataclass(frozen=True)
class RunnerOptions:
    weights: str = "stored"
    """With "auto", floats become q8, and what is already quantized stays as it is."""
    kv_type: str = "auto"
    context: int | None = None
    threads: int | None = None
    device: str = "auto"
    cache_tokens: int | None = None
    fingerprint: Callable[[], str] | None = None
    """Hashes the weights. Without it, packed weights are not kept on disk."""
    sources: tuple[Path, ...] = ()
    """The weights' files. Their packed copy is evicted once they change or go."""
    progress: Callable[[int, int], None] | None = None
    """Told how many bytes of how many are packed, when there is packing to do."""
    memory: int | None = None
    """The most bytes for the weights and the caches, if not all that the machine has."""
    numa: str | None = None
    """Pin threads and place weights: on one node with "isolate", and else on all."""
    replica: tuple[int, int] = (0, 1)
    """Which of how many on this device. They share the weights, and split cores and memory."""
    parallel: int | None = None
    """How many sequences will run at once, if the user says. The cache then holds so many."""
    bidirectional: Bidirectional | None = None
    """For a decoder whose tower asks for it."""
    placement: Placement = field(default_factory=Placement)
    """What runs elsewhere than on `device`."""
    budgets: Mapping[str, int] | None = None
    """In place of `memory`, that of each device. One that is not listed may use all it has."""

    def __post_init__(self) -> None:
        if not _DEVICE.fullmatch(str(self.device)):
            raise ModelError(
                f"device must be auto, cpu, cuda[:N] or vulkan[:N], not {self.device!r}"
            )
        resolve_load_options({name: getattr(self, own) for own, name in _DECLARED_AS.items()})
        if self.numa and (sys.platform != "linux" or self.on_card):
            raise ModelError("numa applies only to the CPU, and only on Linux")
        if self.kv_type == "q16" and self.on_card:
            raise ModelError("kv_type q16 is for the CPU: on a card, use f16")
        if self.weights not in (formats := ("stored", *WEIGHT_FORMATS)):
            raise ModelError(f"weights must be one of {', '.join(formats)}, not {self.weights!r}")
        tokens = self.cache_tokens
        if tokens is not None and not (type(tokens) is int and 1 <= tokens <= 2**30):
            raise ModelError(f"cache_tokens must be an integer from 1 to {2**30}, not {tokens!r}")

    @property
    def on_card(self) -> bool:
        """Never for "auto": `load` puts the name of a GPU in its place, if it takes one."""
        return self.device.startswith(("cuda", "vulkan"))

    def on(self, device: str) -> "RunnerOptions":
        """The options for one of the devices that a network is divided among."""
        memory = self.memory if self.budgets is None else self.budgets.get(device)
        return replace(self, device=device, memory=memory)

    def cache_type(self, default: str) -> str:
        """`default` is the 16-bit type that the device is fastest with."""
        if self.kv_type != "auto":
            return self.kv_type
        return "f32" if self.weights == "f32" else default

    def charged(self, shared_bytes: int) -> int:
        """What the replicas on a device have between them counts towards the first one's memory."""
        return 0 if self.replica[0] else shared_bytes

    def formats(self, network: Matrices) -> dict[Tensor, str]:
        """The format in which each matrix runs."""
        return {matrix: self.format_of(matrix, network) for matrix in network.matrices}

    def format_of(self, matrix: Tensor, network: Matrices) -> str:
        if self.weights in ("auto", "q4", "q8") and matrix in network.exact_matrices:
            return matrix.format
        if self.weights == "auto" and matrix.format in FLOAT_FORMATS:
            return "Q8_0"
        if self.weights == "q4" and matrix in network.vocab_matrices and matrix.format != "Q4_0":
            return "Q8_0"
        return _FORMATS.get(self.weights, matrix.format)


def device_names(text: str) -> list[str]:
    """Each device of a name such as "cuda:0,1"."""
    kind, _, cards = str(text).partition(":")
    named = [f"{kind}:{card.strip()}" for card in cards.split(",")] if cards else [text]
    if len(set(named)) < len(named):
        raise ModelError(f"device {text!r} names a card twice: for that, use replicas")
    return named
