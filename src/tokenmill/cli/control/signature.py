"""Tells whether a model in a server answers as it would if `tokenmill run` loaded it."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tokenmill import models
from tokenmill.checkpoints.locate import locate
from tokenmill.errors import ModelError
from tokenmill.options.loading import resolve_load_options
from tokenmill.version import __version__

ONLY_FOR_SPEED = ("threads", "replicas", "numa", "memory", "parallel", "draft", "speculate")
"""The options of `load` that change no answer, except that memory may limit the context."""
# The terminal sends no URL, and gives its own defaults with each chat.
_IGNORED = {*ONLY_FOR_SPEED, "name", "on_progress", "allow_private_urls", "defaults"}


def signature(name: str, options: Mapping[str, Any]) -> str | None:
    """Equal for the same files under the same options of `load`. Missing files are downloaded.

    None if no server may stand in: an operator can change an adapter's scale at any time.
    """
    if options.get("lora"):
        return None
    given = {key: value for key, value in options.items() if key not in _IGNORED}
    chosen = resolve_load_options(given)
    chosen["disk_cache"] = bool(chosen["disk_cache"])  # It says whether prompts reach the disk.
    try:
        files, projector = locate(name, models.FAMILIES), chosen.pop("mmproj")
        if projector is None and files.is_gguf:
            projector = files.projector()
        paths = [*files.weights, *files.settings, *filter(None, [projector])]
        stamps = [_stamp(Path(path).expanduser()) for path in paths]
    except (ModelError, OSError):  # Loading it will say what is wrong.
        return None
    isa = os.environ.get("TOKENMILL_ISA", "")
    return repr((__version__, stamps, projector is False, sorted(chosen.items()), isa))


def _stamp(path: Path) -> tuple[str, int, int]:
    status = path.stat()
    return os.path.realpath(path), status.st_size, status.st_mtime_ns
