"""How a model is to be run, and what follows from that for every back end."""

from collections.abc import Callable
from dataclasses import dataclass

from tokenmill.backends.ops import Matrices
from tokenmill.backends.tensor import FLOAT_FORMATS, Tensor
from tokenmill.errors import ModelError

_FORMATS = {"q8": "Q8_0", "q4": "Q4_0", "f16": "F16", "f32": "F32"}
_CHOICES = {
    "weights": ("stored", "auto", *_FORMATS),
    "kv_type": ("auto", "f16", "f32", "q8"),
    "device": ("auto", "cpu", "reference"),
}
_LIMITS = {
    "context": (2, 2**24),
    "threads": (1, 1024),
    "cache_tokens": (1, 2**30),
    "memory": (1, 2**60),
}


@dataclass(frozen=True)
class Options:
    weights: str = "stored"
    """With "auto", floats become q8, and what is already quantized stays as it is."""
    kv_type: str = "auto"
    context: int | None = None
    threads: int | None = None
    device: str = "auto"
    cache_tokens: int | None = None
    fingerprint: Callable[[], str] | None = None
    """Hashes the weights. Without it, packed weights are not kept on disk."""
    progress: Callable[[int, int], None] | None = None
    """Told how many bytes of how many are packed, when there is packing to do."""
    memory: int | None = None
    """The most bytes for the weights and the caches, if not all that the machine has."""

    def __post_init__(self) -> None:
        if str(self.device).startswith("cuda"):
            raise ModelError(f"device {self.device!r} is not supported: there is no GPU back end")
        for name, choices in _CHOICES.items():
            if (value := getattr(self, name)) not in choices:
                raise ModelError(f"{name} must be one of {', '.join(choices)}, not {value!r}")
        for name, (low, high) in _LIMITS.items():
            value = getattr(self, name)
            if value is not None and not (type(value) is int and low <= value <= high):
                raise ModelError(f"{name} must be a whole number from {low} to {high}: {value!r}")

    @property
    def cache_type(self) -> str:
        if self.kv_type != "auto":
            return self.kv_type
        return "f32" if self.weights == "f32" else "f16"

    def format_of(self, matrix: Tensor, network: Matrices) -> str:
        """The format in which a matrix is asked to run."""
        if self.weights in ("auto", "q4", "q8") and matrix in network.exact_matrices:
            return matrix.format
        if self.weights == "auto" and matrix.format in FLOAT_FORMATS:
            return "Q8_0"
        if self.weights == "q4" and matrix in network.vocab_matrices and matrix.format != "Q4_0":
            return "Q8_0"
        return _FORMATS.get(self.weights, matrix.format)
