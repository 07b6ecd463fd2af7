"""Starts a model's tower, from its own checkpoint or from a GGUF projector."""

import hashlib
import logging
import threading
from dataclasses import replace
from functools import cached_property
from pathlib import Path

from tokenmill import backends
from tokenmill.backends.tensor import Floats
from tokenmill.checkpoints import Checkpoint
from tokenmill.checkpoints.projector import Projector, open_projector
from tokenmill.errors import ModelError
from tokenmill.models.config import Config
from tokenmill.models.towers import TOWERS, Stretch

log = logging.getLogger(__name__)

_VERSION = 1
"""Of what the same media give. Spans are kept on disk, so raise it when that changes."""


class RunningTower:
    def __init__(
        self, checkpoint: Checkpoint, width: int, options: backends.Options, path: Path | None
    ) -> None:
        """`width` is that of the decoder's embeddings."""
        self._found = found = open_projector(path) if path else _own(checkpoint)
        if (family := str(found.config.get("model_type"))) not in TOWERS:
            known = ", ".join(TOWERS)
            raise ModelError(f"the tower of {family!r} is not supported (known: {known})")
        tower = TOWERS[family](Config(found.config), Config(found.settings), found.tensors)
        name, markup = path or "its tower", tower.markup
        if tower.output_width != width:
            raise ModelError(f"{name} is for a model of width {tower.output_width}, not {width}")
        if markup.placeholder not in checkpoint.tokenizer.special.by_spelling:
            raise ModelError(f"{name} is for a model with the token {markup.placeholder}")

        # A tower takes little memory beside its decoder, and suffers more from few bits.
        self._weights = "auto" if options.weights in ("stored", "q4") else options.weights
        own = replace(options, weights=self._weights, context=None, fingerprint=found.fingerprint)
        self.tower, self.encoder = tower, backends.start_encoder(tower, own)
        self._lock = threading.Lock()  # replicas share it
        log.info("%s, for %s: %s", checkpoint.name, markup.kind, self.encoder.summary)

    @cached_property
    def identity(self) -> bytes:
        """All but the content that its rows depend on."""
        found = self._found
        facts = _VERSION, found.fingerprint(), self._weights, found.config, found.settings
        return hashlib.sha256(repr(facts).encode()).digest()

    def run(self, stretch: Stretch) -> Floats:
        given = stretch.input()
        with self._lock:
            return self.encoder.run([given])[0]

    def close(self) -> None:
        with self._lock:
            self.encoder.close()


def _own(checkpoint: Checkpoint) -> Projector:
    files = Config(checkpoint.settings)
    nested = Config(files.section("processor_config.json")).section("image_processor")
    settings = nested or files.section("preprocessor_config.json")
    return Projector(
        checkpoint.config, settings, checkpoint.tensors, lambda: checkpoint.fingerprint
    )
