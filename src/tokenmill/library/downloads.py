"""The models on disk that tokenmill can run, and what a name stands for."""

import os

from tokenmill import models
from tokenmill.checkpoints import downloads, locate
from tokenmill.checkpoints.downloads import Download
from tokenmill.checkpoints.model_names import matching

__all__ = ["Download", "find_download", "full_name", "list_downloads", "matching"]


def list_downloads() -> list[Download]:
    """The downloaded models that are whole and supported, by name. It uses no network."""
    return [each for each in downloads.scan(models.FAMILIES) if each.complete and each.supported]


def find_download(name: str) -> Download | None:
    """The one of `list_downloads` that has this name in any form. If several do, it raises."""
    return downloads.find(name, list_downloads())


def full_name(name: str) -> str:
    """A name that means this model from any folder, and after other models are downloaded."""
    if os.path.exists(path := os.path.expanduser(name)):
        return os.path.abspath(path)
    return str(locate.hub_name(name, models.FAMILIES))
