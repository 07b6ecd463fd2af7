"""Opens a checkpoint. Its parsed form is cached, so a later start needs only a few small reads."""

import copy
import hashlib
import json
import logging
import math
import os
import sys
from collections.abc import Collection, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

from tokenmill import storage
from tokenmill.checkpoints.contents import VERSION, Contents
from tokenmill.checkpoints.facts import Facts, describe
from tokenmill.checkpoints.files import Stamp, reading, tensor_at, verified_hash
from tokenmill.checkpoints.heads import read_head
from tokenmill.checkpoints.locate import ModelFiles, locate
from tokenmill.checkpoints.quantized import reader_for
from tokenmill.checkpoints.tables import find_tables, hash_around, mapped_tables
from tokenmill.errors import ModelError
from tokenmill.graph.tensor import Tensor
from tokenmill.text import Tokenizer

log = logging.getLogger(__name__)


class Checkpoint:
    """A model with transformers' config keys and tensor names. Weights are read on demand."""

    def __init__(self, source: ModelFiles, contents: Contents, stamps: Mapping[str, Stamp]) -> None:
        self.name = source.name
        self.is_gguf = source.is_gguf
        self.config: Mapping[str, Any] = contents.config
        tensors = {
            name: tensor_at(name, info, stamps[info.file]) for name, info in contents.infos.items()
        }
        self.tables = find_tables(contents.infos)
        """The tensors that stay in their files, and so take no memory."""
        self.tensors: Mapping[str, Tensor] = tensors | mapped_tables(tensors, self.tables, stamps)
        self._quantized = None if source.is_gguf else reader_for(self.config, source.name)
        if reader := self._quantized:
            with reading(source.name):
                self.config, self.tensors = reader.config, reader.tensors(self.tensors)
        with reading(f"the tokenizer of {source.name}"):
            self.tokenizer = Tokenizer(contents.vocabulary)
        self.chat_template = contents.chat_template
        self.tool_template = contents.tool_template
        """A second chat template, named `tool_use`, for requests that have tools."""
        # These tokens also end a fill-in-the-middle completion.
        roles = ("pad", "rep", "sep") if "mid" in contents.fim else ()
        ends = {id for role, id in contents.fim.items() if role in roles}
        self.end_tokens = contents.end_tokens | ends
        self.suppressed_tokens = contents.suppressed_tokens
        """The tokens that the model's makers forbid it to write, such as markers of media."""
        self.sampling: Mapping[str, float] = contents.sampling
        self.settings: Mapping[str, Any] = contents.settings
        self.fim: Mapping[str, int] = contents.fim
        """Its fill-in-the-middle token ids by role: any of pre, suf, mid, pad, rep and sep."""
        self.path = source.weights[0] if source.is_gguf else source.weights[0].parent
        self.weight_files = tuple(source.weights)
        self.metadata: Mapping[str, Any] = contents.metadata
        self._source, self._infos = source, contents.infos
        self._weights = [stamps[path.name] for path in source.weights]

    def explaining(self) -> AbstractContextManager[None]:
        """Within it, an error that comes of Ollama's own way of storing a model says so."""
        return _explaining(self._source)

    @cached_property
    def facts(self) -> Facts:
        facts = describe(self.path, self.config, self._infos, self.metadata)
        if not self._quantized:
            return facts
        parameters = sum(math.prod(tensor.shape) for tensor in self.tensors.values())
        return facts._replace(parameters=parameters, quantization=self._quantized.method.upper())

    @cached_property
    def projector(self) -> Path | None:
        """The mmproj file beside a GGUF model. One on the hub is downloaded now."""
        try:
            return self._source.projector() if self.is_gguf else None
        except ModelError as error:
            log.warning("%s: going without a projector, since %s.", self.name, error)
            return None

    def with_head(self, source: ModelFiles) -> "Checkpoint | None":
        """A copy that includes the draft head in these files. None if they hold a whole model."""
        if not (head := read_head(source, self.config, self.metadata.get("general.architecture"))):
            return None
        stamps = {path.name: stamp for path, stamp in head.stamps.items()}
        added = {name: tensor_at(name, i, stamps[i.file]) for name, i in head.infos.items()}
        both = copy.copy(self)
        both.config, both.tensors = {**self.config, **head.config}, {**self.tensors, **added}
        both.weight_files = (*self.weight_files, *head.stamps)
        both._weights = [*self._weights, *head.stamps.values()]
        vars(both).pop("fingerprint", None)
        return both

    def with_head_beside(self) -> "Checkpoint":
        """With the draft head that lies beside it, if any. One on the hub is downloaded now."""
        if self.is_gguf and any(".eh_proj." in name for name in self.tensors):  # It has its own.
            return self
        try:
            source = self._source.head(str(self.config.get("model_type")))
            return (source and self.with_head(source)) or self
        except ModelError as error:
            log.warning("%s: going without a draft head, since %s.", self.name, error)
            return self

    @cached_property
    def fingerprint(self) -> str:
        """A hash of the weights and config. Lazy, so that a model can be refused before hashing."""
        config = json.dumps(self.config, sort_keys=True).encode()
        if self._quantized:  # Its settings decide what the weights' bytes mean.
            config += json.dumps(self._quantized.settings, sort_keys=True).encode()
        hashes = map(self._hash, self.weight_files, self._weights)
        return f"{VERSION[0]}-{hashlib.sha256(b''.join([*hashes, config])).hexdigest()}"

    def _hash(self, path: Path, stamp: Stamp) -> bytes:
        tables = [table for table in self.tables.values() if table.file == path.name]
        return hash_around(stamp, tables) if tables else verified_hash(path, stamp)


def open_checkpoint(name: str | os.PathLike[str], *, families: Collection[str] = ()) -> Checkpoint:
    """Open a folder, a GGUF file, a hub id or `repo:QUANT`, downloading it if need be.

    If `families` lists model types, the weights of an unknown architecture are not downloaded.
    """
    source = locate(name, families)
    folder, files = source.weights[0].parent, source.weights + source.settings
    stamps = {path.relative_to(folder).as_posix(): Stamp.of(path) for path in files}

    def parse() -> bytes:
        parsed = _parse(source).to_bytes()
        for stamp in stamps.values():
            stamp.check()
        return parsed

    path = storage.cache_path("checkpoints", VERSION, sys.byteorder, stamps)
    with _explaining(source):
        contents = Contents.from_bytes(storage.read_or_build(path, parse))
        if contents.unused:
            log.warning("%s: not using its %s.", source.name, " or its ".join(contents.unused))
        return Checkpoint(source, contents, stamps)


@contextmanager
def _explaining(source: ModelFiles) -> Iterator[None]:
    try:
        yield
    except ModelError as error:
        from tokenmill.checkpoints.gguf.ollama import explained

        if source.is_gguf and (better := explained(source.weights[0], error)) is not error:
            raise better from error
        raise


def _parse(source: ModelFiles) -> Contents:
    # A warm start needs neither parser.
    from tokenmill.checkpoints.folder import parse_folder
    from tokenmill.checkpoints.gguf.model import parse_gguf

    if source.is_gguf:
        return parse_gguf(source.weights)
    return parse_folder(source.weights, source.settings)
