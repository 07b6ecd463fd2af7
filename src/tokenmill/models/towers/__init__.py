"""Towers: the networks that turn a picture or a sound into rows for a decoder's prompt."""

from collections.abc import Callable, Mapping
from typing import Any

from tokenmill.graph.tensor import Tensor
from tokenmill.models.config import Config
from tokenmill.models.towers.base import Layout, Scaling, Tower, TowerRun
from tokenmill.models.towers.gemma3_vision import Gemma3Vision
from tokenmill.models.towers.gemma4_vision import Gemma4UnifiedVision, Gemma4Vision
from tokenmill.models.towers.qwen_audio import QwenAudio
from tokenmill.models.towers.qwen_vision import QwenVision
from tokenmill.models.towers.smolvlm import SmolVlm

__all__ = ["TOWERS", "Layout", "Scaling", "Tower", "TowerRun"]

TOWERS: dict[str, Callable[[Config, Config, Mapping[str, Tensor]], Tower[Any]]] = {
    "idefics3": SmolVlm,
    "smolvlm": SmolVlm,
    "gemma3": Gemma3Vision,
    "gemma4": Gemma4Vision,
    "gemma4_unified": Gemma4UnifiedVision,
    "qwen3_vl": QwenVision,
    "qwen3_vl_moe": QwenVision,
    "qwen3_5": QwenVision,
    "qwen3_5_moe": QwenVision,
    "qwen4": QwenVision,
    "qwen4_moe": QwenVision,
    "qwen4_exp": QwenVision,
    "qwen2_audio": QwenAudio,
}
"""By `model_type`. Each takes the model's config, its processor's settings and its tensors."""
