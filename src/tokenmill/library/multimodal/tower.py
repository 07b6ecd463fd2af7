"""Finds a model's vision or audio tower, in its checkpoint or a GGUF projector, and runs it."""

import hashlib
import logging
import os
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from tokenmill import devices
from tokenmill.chat.templates.masks import Masks
from tokenmill.checkpoints import Checkpoint
from tokenmill.checkpoints.gguf.projector import Projector, open_projector
from tokenmill.errors import ModelError
from tokenmill.graph.tensor import Floats
from tokenmill.models import Networks
from tokenmill.models.config import Config
from tokenmill.runtime.slices import Slices

if TYPE_CHECKING:
    from tokenmill.models.towers import Tower, TowerRun

log = logging.getLogger(__name__)

_VERSION = 3
"""Raise this when the same media give other embeddings, since the disk cache is keyed by it."""
_TOWER_KEYS = {"vision_config", "audio_config"}
_WAIT = 0.002
"""The seconds that the engine's thread waits for another, before it runs a step instead."""


class FoundTower(NamedTuple):
    tower: "Tower[Any]"
    files: Projector
    sources: tuple[Path, ...]
    """The files that hold its weights."""

    def options(self, model: devices.RunnerOptions) -> devices.RunnerOptions:
        """A tower is small beside its decoder, and loses more from 4 bits, so it never takes q4."""
        return replace(
            model,
            weights="auto" if model.weights == "q4" else model.weights,
            context=None,
            fingerprint=self.files.fingerprint,
            sources=self.sources,
        )


def find_tower(
    checkpoint: Checkpoint, networks: Networks, mmproj: str | os.PathLike[str] | bool | None
) -> FoundTower | None:
    """`mmproj` is a projector file, or False for no tower. By default the model's own is used."""
    if isinstance(mmproj, str | os.PathLike):
        return _open_tower(checkpoint, networks, Path(mmproj).expanduser())
    if mmproj is False or not (checkpoint.projector or _TOWER_KEYS & checkpoint.config.keys()):
        return None
    try:
        return _open_tower(checkpoint, networks, checkpoint.projector)
    except ModelError as error:
        log.warning("%s takes only text: %s.", checkpoint.name, error)
        return None


class RunningTower:
    def __init__(self, found: FoundTower, options: devices.RunnerOptions) -> None:
        self.tower, self._files, self._weights = found.tower, found.files, options.weights
        self.encoder = devices.start_encoder(self.tower, options, sliced=True)
        self._preprocessor = ThreadPoolExecutor(1, "tokenmill-media")
        self._lock = threading.Lock()  # All replicas share one tower.
        log.info("The %s tower: %s", self.tower.markup.kind, self.encoder.summary)

    @cached_property
    def identity(self) -> bytes:
        """A hash of everything but the input that the tower's output depends on."""
        files = self._files
        facts = _VERSION, files.fingerprint(), self._weights, files.config, files.settings
        return hashlib.sha256(repr(facts).encode()).digest()

    def run(self, segment: "TowerRun", content: Callable[[], object]) -> Slices[Floats]:
        """Decoding a picture and cutting it into patches has no slices, so it has a thread."""
        preparing = self._preprocessor.submit(lambda: segment.input(content()))
        try:
            while not wait([preparing], _WAIT).done:
                yield False
            given = preparing.result()
        finally:
            preparing.cancel()
            del preparing  # Its error would refer back to it, and keep the picture in memory.
        while not self._lock.acquire(timeout=_WAIT):
            yield False
        try:
            return (yield from self.encoder.run_in_slices(given))
        finally:
            self._lock.release()

    def close(self) -> None:
        self._preprocessor.shutdown(wait=False, cancel_futures=True)
        with self._lock:
            self.encoder.close()


def _open_tower(checkpoint: Checkpoint, networks: Networks, path: Path | None) -> FoundTower:
    from tokenmill.models.towers import TOWERS  # It imports Pillow, which is slow.

    name = path or "its tower"
    files = open_projector(path) if path else _built_in_projector(checkpoint)
    if networks.encoder or not networks.decoder:
        raise ModelError(f"{name} is for a plain decoder, which {checkpoint.name} is not")
    if (family := str(files.config.get("model_type"))) not in TOWERS:
        raise ModelError(f"the tower of {family!r} is not supported (known: {', '.join(TOWERS)})")
    tower = TOWERS[family](Config(files.config), Config(files.settings), files.tensors)
    if tower.output_width != (width := networks.decoder.vocab_matrices[0].shape[-1]):
        raise ModelError(f"{name} is for a model of width {tower.output_width}, not {width}")
    if tower.deepstack_layers != (own := getattr(networks.decoder, "deepstack_layers", 0)):
        raise ModelError(
            f"{name} is for a model with {tower.deepstack_layers} DeepStack layers, not {own}"
        )
    controls = Masks(checkpoint.tokenizer, "").controls
    for token in tower.markup.placeholder, *tower.edges:
        if token not in controls.by_spelling:
            raise ModelError(f"{name} is for a model with the token {token}")
    return FoundTower(tower, files, (path,) if path else checkpoint.weight_files)


def _built_in_projector(checkpoint: Checkpoint) -> Projector:
    files = Config(checkpoint.settings)
    nested = Config(files.section("processor_config.json")).section("image_processor")
    settings = nested or files.section("preprocessor_config.json")
    return Projector(
        checkpoint.config, settings, checkpoint.tensors, lambda: checkpoint.fingerprint
    )
