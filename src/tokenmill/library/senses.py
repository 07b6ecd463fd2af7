"""A model's eyes or ears: it turns the media of a prompt into spans for the engine."""

import hashlib
import logging
import os
import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from tokenmill import backends
from tokenmill.backends.batch import Runner
from tokenmill.backends.encoder import Encoder
from tokenmill.backends.tensor import Floats
from tokenmill.chat.media import marked, read_part
from tokenmill.checkpoints import Checkpoint
from tokenmill.engine import Span
from tokenmill.errors import ContextLengthError, ModelError, RequestError
from tokenmill.media import Embedded, Kind, Markup, Part
from tokenmill.media.parts import MAX_PARTS
from tokenmill.models.config import Config
from tokenmill.text import Tokenizer

if TYPE_CHECKING:
    from tokenmill.media.reading import Reader
    from tokenmill.models.towers import Stretch, Tower

log = logging.getLogger(__name__)

_VERSION = 1
"""Of what the same media give. Spans are kept on disk, so raise it when that changes."""
_REMEMBERED = 4096


class _Rows(NamedTuple):
    """A span that has no place yet."""

    length: int
    key: bytes
    rows: Callable[[], Floats]
    grid: tuple[int, int] | None


class _Running(NamedTuple):
    tower: "Tower[Any]"
    encoder: Encoder
    identity: Callable[[], object]
    """All but the content that its rows depend on. It may have to hash the weights."""


class Senses:
    """Without a tower, a model still takes ready embeddings."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        runner: Runner | None,
        running: _Running | None = None,
        allow_private_urls: bool = False,
    ) -> None:
        self._tokenizer, self._runner, self._running = tokenizer, runner, running
        self._allow_private_urls = allow_private_urls
        self.markup: Markup | None = running.tower.markup if running else None
        self.kinds: frozenset[Kind] = frozenset([self.markup.kind] if self.markup else [])
        self.memory_bytes = running.encoder.memory_bytes if running else 0
        self._decoded: dict[bytes, None] = {}
        self._encoding = threading.Lock()  # replicas share a tower

    def reader(self) -> "Reader":
        from tokenmill.media.reading import Reader

        return Reader(self._allow_private_urls)

    def raw(self, prompt: object, media: object, special: bool) -> tuple[list[int], list[Part]]:
        """For `expand`: a text, or a list of texts and ids, with a marker for each of `media`."""
        if not isinstance(media, list | tuple) or len(media) > MAX_PARTS:
            raise RequestError(f"media must be a list of at most {MAX_PARTS} images or sounds")
        pieces = [prompt] if isinstance(prompt, str) else prompt
        if not isinstance(pieces, list | tuple) or {type(p) for p in pieces} - {str, int}:
            raise RequestError("media is for a text prompt: in messages, use parts of the content")
        encode = partial(self._tokenizer.encode, add_special=False, parse_special=special)
        tokens = [
            token
            for piece in marked(pieces, len(media))
            for token in (encode(piece) if isinstance(piece, str) else [piece])
        ]
        prefix = list(self._tokenizer.prefix)
        if pieces and isinstance(pieces[0], str) and tokens[: len(prefix)] != prefix:
            tokens = prefix + tokens
        return tokens, [Part(source, f"media[{index}]") for index, source in enumerate(media)]

    def expand(self, prompt: Sequence[int], media: Sequence[Part]) -> tuple[Any, list[Span]]:
        """The tokens and spans of a prompt in which the id `~i` stands for item i of `media`."""
        if not media:
            return prompt, []
        from tokenmill.media.reading import naming

        if sorted(~token for token in prompt if token < 0) != list(range(len(media))):
            raise RequestError("the prompt does not show each image and sound once")
        for part in media:
            with naming(part):
                self._require(part)
        reader, filler = self.reader(), self._encode(self.markup.placeholder if self.markup else "")
        tokens: list[int] = []
        spans: list[Span] = []
        checks: list[tuple[Part, Callable[[], None]]] = []
        for token in prompt:
            if token >= 0:
                tokens.append(token)
                continue
            with naming(part := media[~token]):
                pieces, check = self._pieces(part, reader, len(tokens))
            checks.append((part, check))
            for piece in pieces:
                if isinstance(piece, str):
                    tokens += self._encode(piece)
                else:
                    spans.append(_placed(piece, len(tokens)))
                    tokens += (filler or [0]) * piece.length
        # Pictures are decoded last, so that a prompt which cannot fit costs little.
        if self._runner and len(tokens) < self._runner.context:
            for part, check in checks:
                with naming(part):
                    check()
        return tokens, spans

    def settle(self, message: Mapping[str, Any]) -> dict[str, Any]:
        """A copy in which media are JSON, and need no file or server to be read again."""
        if not isinstance(content := message.get("content"), list | tuple):
            return dict(message)
        from tokenmill.media.reading import naming

        reader, parts = self.reader(), list(content)
        for index, given in enumerate(content):
            typed = isinstance(given, Mapping) and "type" in given
            if typed and (part := read_part(given, f"content[{index}]")) and part.kind:
                with naming(part):
                    self._require(part)
                    plain = reader.plain(part.source, part.kind)
                detail = {"detail": "low"} if part.small else {}
                parts[index] = {"type": part.kind, part.kind: plain, **detail}
        return {**message, "content": parts}

    def close(self) -> None:
        if self._running:
            with self._encoding:
                self._running.encoder.close()

    def _require(self, part: Part) -> None:
        ready = isinstance(part.source, Embedded | Mapping)
        if ready or (part.kind in self.kinds if part.kind else self.kinds):
            return
        wanted = {"image": "images", "audio": "audio", None: "images or audio"}[part.kind]
        hint = "" if self.kinds else " (a GGUF model that can needs its projector: --mmproj)"
        raise RequestError(f"this model cannot take {wanted}{hint}")

    def _pieces(
        self, part: Part, reader: "Reader", start: int
    ) -> tuple[list[str | _Rows], Callable[[], None]]:
        from tokenmill.media.reading import embedded

        if isinstance(part.source, Embedded | Mapping):
            return [self._ready(embedded(part.source))], lambda: None
        assert self._running and self._runner
        tower = self._running.tower
        if tower.markup.kind == "image":
            picture = reader.picture(part.source)
            content, layout = picture.key, tower.lay_out(picture, part.small)
        else:
            sound = reader.sound(part.source)
            content, layout = sound.key, tower.lay_out(sound.decode(), part.small)
        key = _hash(self._identity, content, part.small)
        pieces = [
            piece
            if isinstance(piece, str)
            else _Rows(piece.length, _hash(key, index), partial(self._run, piece), piece.grid)
            for index, piece in enumerate(layout.pieces)
        ]
        if tower.markup.kind == "audio":  # It is decoded already, so the next has to be stopped.
            end = start + sum(piece.length for piece in pieces if not isinstance(piece, str))
            if end >= self._runner.context:
                raise ContextLengthError(end, self._runner.context)
        if part.kind is None:
            pieces = [tower.markup.before, *pieces, tower.markup.after]
        return pieces, partial(self._check, key, layout.prepare)

    def _ready(self, given: Embedded) -> _Rows:
        width = self._runner.embedding_width if self._runner else 0
        if given.rows.shape[1] != width:
            raise RequestError(
                f"this model's embeddings have a width of {width}, not {given.rows.shape[1]}"
            )
        if given.grid and not (self._running and self._running.tower.has_grid):
            raise RequestError("this model's positions have one axis, so embeddings take no grid")
        key = _hash(hashlib.sha256(given.rows.data).digest(), given.grid)
        return _Rows(len(given.rows), key, lambda: given.rows, given.grid)

    def _check(self, key: bytes, prepare: Callable[[], object]) -> None:
        """A picture that was whole before is likely to be in the cache, and may never be needed."""
        if key not in self._decoded:
            prepare()
            if len(self._decoded) >= _REMEMBERED:
                self._decoded = {}
            self._decoded[key] = None

    def _run(self, stretch: "Stretch") -> Floats:
        assert self._running
        given = stretch.input()
        with self._encoding:
            return self._running.encoder.run([given])[0]

    def _encode(self, markup: str) -> list[int]:
        return self._tokenizer.encode(markup, add_special=False, parse_special=True)

    @cached_property
    def _identity(self) -> bytes:
        assert self._running
        return _hash(_VERSION, self._running.identity())


def open_senses(
    checkpoint: Checkpoint,
    runner: Runner | None,
    options: backends.Options,
    mmproj: str | os.PathLike[str] | bool | None = None,
    allow_private_urls: bool = False,
) -> Senses:
    """`mmproj` is a projector's file, False for no tower, or else the model's own is looked for."""
    running = None
    if isinstance(mmproj, str | os.PathLike):
        running = _start(checkpoint, runner, options, Path(mmproj).expanduser())
    elif mmproj is not False and runner:
        try:
            if checkpoint.projector or {"vision_config", "audio_config"} & checkpoint.config.keys():
                running = _start(checkpoint, runner, options, checkpoint.projector)
        except ModelError as error:
            log.warning("%s takes only text: %s.", checkpoint.name, error)
    return Senses(checkpoint.tokenizer, runner, running, allow_private_urls)


def _start(
    checkpoint: Checkpoint, runner: Runner | None, options: backends.Options, path: Path | None
) -> _Running:
    from tokenmill.checkpoints.projector import Projector, open_projector
    from tokenmill.models.towers import TOWERS

    if path:
        found = open_projector(path)
    else:
        files = Config(checkpoint.settings)
        nested = Config(files.section("processor_config.json")).section("image_processor")
        settings = nested or files.section("preprocessor_config.json")
        found = Projector(
            checkpoint.config, settings, checkpoint.tensors, lambda: checkpoint.fingerprint
        )
    if (family := str(found.config.get("model_type"))) not in TOWERS:
        raise ModelError(f"the tower of {family!r} is not supported (known: {', '.join(TOWERS)})")
    tower = TOWERS[family](Config(found.config), Config(found.settings), found.tensors)

    width = runner.embedding_width if runner else 0
    if tower.output_width != width:
        raise ModelError(
            f"{path or 'its tower'} is for a model of width {tower.output_width}, not {width}"
        )
    if tower.markup.placeholder not in checkpoint.tokenizer.special.by_spelling:
        raise ModelError(
            f"{path or 'its tower'} is for a model with the token {tower.markup.placeholder}"
        )
    # Projectors mostly come as floats, whatever the model beside them is.
    weights = "auto" if options.weights in ("stored", "q4") else options.weights
    own = replace(options, weights=weights, context=None, fingerprint=found.fingerprint)
    encoder = backends.start_encoder(tower, own)
    log.info("%s, for %s: %s", checkpoint.name, tower.markup.kind, encoder.summary)
    return _Running(tower, encoder, lambda: (found.fingerprint(), weights, *found[:2]))


def _placed(rows: _Rows, start: int) -> Span:
    if rows.grid is None:
        return Span(start, rows.length, rows.key, rows.rows)
    positions = np.indices((1, *rows.grid)).reshape(3, -1).T.tolist()
    return Span(start, rows.length, rows.key, rows.rows, positions, max(rows.grid))


def _hash(*values: object) -> bytes:
    return hashlib.sha256(repr(values).encode()).digest()
