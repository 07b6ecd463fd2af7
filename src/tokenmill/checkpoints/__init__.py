"""Finds a model, on disk or on the hub, and reads it into one shape whatever its format."""

from tokenmill.checkpoints.checkpoint import Checkpoint, open_checkpoint
from tokenmill.checkpoints.facts import Facts

__all__ = ["Checkpoint", "Facts", "open_checkpoint"]
