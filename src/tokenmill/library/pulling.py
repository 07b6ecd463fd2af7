"""Finds models on the hub, tells whether they fit this machine, and downloads them."""

from collections.abc import Callable
from typing import Literal

from tokenmill import models
from tokenmill.checkpoints import locate, open_checkpoint, remote
from tokenmill.checkpoints.pulling import Pull
from tokenmill.checkpoints.remote import RemoteModel
from tokenmill.errors import ModelError
from tokenmill.library.describing import BITS_PER_WEIGHT

_ROOMY = 0.8
"""Weights that take more than this share of the memory leave little for a context."""


def gigabytes(size: float) -> str:
    """In powers of ten, as the hub and Ollama show sizes."""
    return f"{size / 1e9:.1f} GB" if size >= 1e9 else f"{size / 1e6:.{int(size < 1e7)}f} MB"


def memory_needed(model: RemoteModel) -> int:
    """An estimate of its weights' size in memory, in the default format."""
    if model.is_quantized or not model.parameters:
        return model.bytes
    return min(model.bytes, int(model.parameters * BITS_PER_WEIGHT["q8"] / 8))


def fit(size: int, memory: int) -> Literal["fits", "tight", "too large"]:
    return "fits" if size <= _ROOMY * memory else "tight" if size <= memory else "too large"


def best_fit(choices: list[RemoteModel], memory: int) -> RemoteModel | None:
    """The first if it fits well, and otherwise the largest that does."""
    fitting = [each for each in choices if fit(memory_needed(each), memory) == "fits"]
    if fitting and fitting[0] is choices[0]:
        return choices[0]
    return max(fitting, key=memory_needed, default=None)


def search(words: str, limit: int) -> list[list[RemoteModel]]:
    """The models of each supported repository whose name has these words, its default first."""
    return remote.search(words, models.FAMILIES, limit)


def is_supported(model: RemoteModel) -> bool:
    return remote.is_supported(model.repo, models.FAMILIES)


def models_at(name: str) -> list[RemoteModel]:
    """The models of a repository, with the one that has this name first."""
    return remote.models_at(locate.hub_name(name, models.FAMILIES))


class PlannedPull:
    """What a download would take of the disk and of `memory` bytes. It has fetched nothing yet."""

    def __init__(self, name: str, memory: int) -> None:
        self._choices, self._memory = models_at(name), memory
        self._pull = Pull(self._choices[0])
        self.name = str(self._choices[0].name)
        self.bytes = self._pull.bytes
        """How much there is to download."""
        self._needed, self._free = memory_needed(self._choices[0]), self._pull.free_bytes
        self.fit = fit(self._needed, memory)

    @property
    def summary(self) -> str:
        free = "" if self._free is None else f" ({gigabytes(self._free)} free)"
        verdict = {"fits": "it fits", "tight": "a tight fit", "too large": "too large"}[self.fit]
        return (
            f"{gigabytes(self.bytes)} to download{free}. Its weights take about "
            f"{gigabytes(self._needed)} of {gigabytes(self._memory)} of memory: {verdict}"
        )

    def check(self, *, force: bool = False) -> None:
        """Refuse a download that is too large for the disk or, without `force`, for the memory."""
        if self._free is not None and self.bytes > self._free:
            raise ModelError(
                f"{self.name} needs {gigabytes(self.bytes)} of disk, but {self._pull.cache} has "
                f"{gigabytes(self._free)} free: make room, or set TOKENMILL_CACHE to another disk"
            )
        if self.bytes and self.fit == "too large" and not force:
            smaller = best_fit(self._choices, self._memory)
            instead = f" {smaller.name} would fit." if smaller else ""
            raise ModelError(
                f"{self.name} needs about {gigabytes(self._needed)} of memory, and there is "
                f"{gigabytes(self._memory)}.{instead} `tokenmill pull --force` downloads it all "
                "the same, since a mixture of experts can run from disk"
            )

    def download(self, on_progress: Callable[[int, int], None]) -> None:
        """`on_progress` gets the bytes done and their total. It may raise, to stop the download."""
        self._pull.run(models.FAMILIES, on_progress)

    def verify(self) -> None:
        """Read the model, check its published hashes, and fetch a head that is published apart."""
        # With the host, no folder of the same name is taken for it.
        checkpoint = open_checkpoint(f"hf.co/{self.name}", families=models.FAMILIES)
        checkpoint.with_head_beside().fingerprint  # noqa: B018
