"""LoRA adapters: finds them, reads them whatever their format, and attaches them to a network."""

from tokenmill.checkpoints.adapters.adapter import Adapter
from tokenmill.checkpoints.adapters.attach import adapted
from tokenmill.checkpoints.adapters.opening import open_adapter

__all__ = ["Adapter", "adapted", "open_adapter"]
