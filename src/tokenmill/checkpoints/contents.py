"""Everything parsed from a checkpoint except the weights' bytes, in a form that caches well."""

import logging
import marshal
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

from tokenmill.checkpoints.files import TensorInfo
from tokenmill.text.vocabulary import Vocabulary

log = logging.getLogger(__name__)

# Raise the first number whenever the same files would give another model. It is part of the
# fingerprint, so packed weights and saved caches are then dropped too. Raise the second when only
# the stored form changes.
VERSION = (12, 4, marshal.version)


class Contents(NamedTuple):
    config: dict[str, Any]
    infos: dict[str, TensorInfo]
    vocabulary: Vocabulary
    chat_template: str | None
    tool_template: str | None
    end_tokens: frozenset[int]
    suppressed_tokens: frozenset[int]
    sampling: dict[str, float]
    unused: list[str]
    """Descriptions of the parts that were left out, for a warning in the log."""
    settings: dict[str, Any]
    """The parsed JSON files that configure its use, such as modules.json, by relative path."""
    metadata: dict[str, Any]
    """A GGUF file's metadata, except for list values."""
    fim: dict[str, int]

    def to_bytes(self) -> bytes:
        plain = {name: tuple(info) for name, info in self.infos.items()}
        fields: tuple[Any, ...] = (self.config, plain, tuple(self.vocabulary), *self[3:])
        return marshal.dumps(fields)

    @classmethod
    def from_bytes(cls, stored: bytes) -> "Contents":
        config, plain, vocabulary, *rest = marshal.loads(stored)
        infos = {name: TensorInfo(*info) for name, info in plain.items()}
        return cls(config, infos, Vocabulary(*vocabulary), *rest)


def suppressed_tokens(declared: object, config: Mapping[str, Any]) -> frozenset[int]:
    """The ids in a `suppress_tokens` list that are in the vocabulary. Call it inside `reading`."""
    if declared is None:
        return frozenset()
    if not isinstance(declared, list) or any(type(id) is not int for id in declared):
        raise ValueError("suppress_tokens must be a list of ids")
    size = (config.get("text_config") or config).get("vocab_size") or math.inf
    return frozenset(id for id in declared if 0 <= id < size)


def recommended_sampling(declared: Mapping[str, Any]) -> dict[str, float]:
    """The model's recommended sampling options, without invalid ones that would fail requests."""
    sampling = {}
    for name, usable in (
        ("temperature", lambda value: 0 <= value < math.inf),
        ("top_k", lambda value: type(value) is int and value >= 0),
        ("top_p", lambda value: 0 < value <= 1),
        ("min_p", lambda value: 0 <= value <= 1),
        ("repeat_penalty", lambda value: 0.1 <= value <= 10),
    ):
        value: Any = declared.get(name)
        if type(value) in (int, float) and usable(value):
            sampling[name] = round(value, 6)  # GGUF keeps them as float32
        elif value is not None:
            log.warning("The model recommends an invalid %s of %r: using the default.", name, value)
    return sampling
