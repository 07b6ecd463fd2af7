"""The downloaded models: listing, naming and removing them."""

import os
from collections.abc import Iterable
from dataclasses import replace

from tokenmill import models
from tokenmill.checkpoints import downloads, locate, model_names
from tokenmill.checkpoints.downloads import Download, total_bytes, unreadable
from tokenmill.checkpoints.heads import ASSISTANT_TYPES
from tokenmill.checkpoints.model_names import matching
from tokenmill.checkpoints.removal import check_removable, remove
from tokenmill.errors import ModelError

__all__ = [
    "Download",
    "NotDownloadedError",
    "find_download",
    "full_name",
    "list_downloads",
    "list_stored",
    "matching",
    "remove",
    "to_remove",
    "total_bytes",
    "unreadable",
]


class NotDownloadedError(ModelError):
    """No model on disk has this name."""


def list_downloads() -> list[Download]:
    """The downloaded models that are whole and supported, by name. It uses no network."""
    return [each for each in downloads.scan(models.FAMILIES) if each.complete and each.supported]


def list_stored() -> list[Download]:
    """As `list_downloads`, with those that only take space: incomplete ones, and draft heads."""
    return [each for each in downloads.scan((*models.FAMILIES, *ASSISTANT_TYPES)) if each.supported]


def to_remove(names: Iterable[str]) -> list[Download]:
    """The models for `remove`. It raises unless each name leaves no doubt of what is meant."""
    stored, chosen = [*map(_with_tagged_names, list_stored())], {}
    for name in names:
        if not (model := downloads.find(name, stored, strict=True)):
            asked = model_names.parse(name)
            similar = matching(asked.repo, (each.name for each in stored)) if asked else []
            guess = f": did you mean {' or '.join(similar)}?" if similar else ""
            raise NotDownloadedError(f"no downloaded model is named {name[:200]!r}{guess}")
        pinned = (asked := model_names.parse(name)) and asked.revision
        if pinned and not (model.hub_name.revision or "").lower().startswith(pinned.lower()):
            raise ModelError(f"{name} has the same files as {model.name}: remove it by that name")
        chosen[model.name] = model
    check_removable(chosen.values())
    return list(chosen.values())


def _with_tagged_names(model: Download) -> Download:
    """A repository's name could mean its default quantization, or all of them."""
    aliases = (name for name in model.aliases if ":" in name or not model.hub_name.tag)
    return replace(model, aliases=tuple(aliases))


def find_download(name: str) -> Download | None:
    """The one of `list_downloads` that has this name in any form. If several do, it raises."""
    return downloads.find(name, list_downloads())


def full_name(name: str) -> str:
    """A name that means this model from any folder, and after other models are downloaded."""
    if os.path.exists(path := os.path.expanduser(name)):
        return os.path.abspath(path)
    return str(locate.hub_name(name, models.FAMILIES))
