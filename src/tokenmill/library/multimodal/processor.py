"""Turns the images, audio and embeddings in a prompt into placeholder tokens and spans.

A span tells the engine which of the prompt's positions take their embeddings from a tower.
"""

import hashlib
import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from tokenmill.chat.templates.media import marked, read_part
from tokenmill.engine import MediaSpan
from tokenmill.errors import ContextLengthError, RequestError
from tokenmill.graph.tensor import Floats
from tokenmill.library.multimodal.attachments import Attachments
from tokenmill.library.multimodal.decoded import DecodedAudio, LazyImage
from tokenmill.library.multimodal.tower import RunningTower
from tokenmill.media import Embedded, Kind, Markup, Part
from tokenmill.media.parts import MAX_PARTS
from tokenmill.media.sounds import Samples, Sound, TooLong, joined
from tokenmill.runtime.batch import Runner
from tokenmill.runtime.slices import Slices
from tokenmill.text import Tokenizer

if TYPE_CHECKING:
    from tokenmill.media.reading import Reader

_MAX_DECODABLE = 4096


class CacheScope(NamedTuple):
    """Only requests with equal scopes share cached work, whose speed reveals what others sent."""

    tenant: str = ""
    salt: str = ""


class _UnplacedSpan(NamedTuple):
    """A span whose position in the prompt is not known yet."""

    length: int
    key: bytes
    rows: Callable[[], Floats | Slices[Floats]]
    grid: tuple[int, int] | None
    bidirectional: bool = False


class _MediaItem(NamedTuple):
    """An image, a sound or embeddings, as the markup text and the spans that stand for it."""

    key: bytes
    pieces: list[str | _UnplacedSpan]
    check: Callable[[], object] | None = None
    """Decodes an image, to find out before the request starts whether it is damaged."""


class MediaProcessor:
    """Prepares one model's media. Without a tower, it still accepts precomputed embeddings."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        runner: Runner | None,
        running: RunningTower | None = None,
        allow_private_urls: bool = False,
    ) -> None:
        self._tokenizer, self._runner, self._running = tokenizer, runner, running
        self._context = runner.context if runner else 0
        self._allow_private_urls = allow_private_urls
        self.markup: Markup | None = running.tower.markup if running else None
        self.kinds: frozenset[Kind] = frozenset([self.markup.kind] if self.markup else [])
        self.memory_bytes = running.encoder.memory_bytes if running else 0
        self._decodable: set[bytes] = set()
        self._attachments = Attachments()

    def reader(self) -> "Reader":
        from tokenmill.media.reading import Reader

        return Reader(self._allow_private_urls)

    def inline_files(self, prompt: Any, scope: CacheScope) -> Any:
        """Messages with each `file` part replaced by its text. Other prompts are unchanged."""
        return self._attachments.inline(prompt, self.reader, scope)

    def tokenize_raw(
        self, prompt: object, media: object, special: bool
    ) -> tuple[list[int], list[Part]]:
        """Tokenize a text, or a list of texts and ids, with a marker for each item of `media`.

        The result is the input of `expand`.
        """
        if not isinstance(media, list | tuple) or len(media) > MAX_PARTS:
            raise RequestError(f"media must be a list of at most {MAX_PARTS} images or sounds")
        pieces = [prompt] if isinstance(prompt, str) else prompt
        if not isinstance(pieces, list | tuple) or {type(p) for p in pieces} - {str, int}:
            raise RequestError("media is for a text prompt: in messages, use parts of the content")
        encode = partial(self._tokenizer.encode, add_special=False, parse_special=special)
        parts = [Part(source, f"media[{index}]") for index, source in enumerate(media)]
        gap = self.markup.gap if self.markup else ""
        tokens = [
            token
            for piece in marked(pieces, ["" if _is_embeddings(part) else gap for part in parts])
            for token in (encode(piece) if isinstance(piece, str) else [piece])
        ]
        prefix = list(self._tokenizer.prefix)
        if pieces and isinstance(pieces[0], str) and tokens[: len(prefix)] != prefix:
            tokens = prefix + tokens
        return tokens, parts

    def expand(
        self, prompt: Sequence[int], media: Sequence[Part], scope: CacheScope
    ) -> tuple[Any, list[MediaSpan]]:
        """The tokens and spans of a prompt in which the id `~i` stands for item i of `media`."""
        if not media:
            return prompt, []
        from tokenmill.media.reading import naming

        if sorted(~token for token in prompt if token < 0) != list(range(len(media))):
            raise RequestError("the prompt does not show each image and sound once")
        for part in media:
            with naming(part.where):
                self._require(part)
        reader = self.reader()
        try:
            return self._expand(prompt, media, reader, scope)
        except BaseException:
            reader.memory.release()  # The error's traceback would keep the reservation alive.
            raise

    def _expand(
        self, prompt: Sequence[int], media: Sequence[Part], reader: "Reader", scope: CacheScope
    ) -> tuple[list[int], list[MediaSpan]]:
        from tokenmill.media.reading import naming

        filler = self._encode(self.markup.placeholder if self.markup else "")
        if self._running and self._running.tower.filler is not None:
            filler = [self._running.tower.filler]
        tokens: list[int] = []
        spans: list[MediaSpan] = []
        items: dict[bytes, tuple[Part, _MediaItem]] = {}  # A repeated item is decoded once.
        for token in prompt:
            if token >= 0:
                tokens.append(token)
                continue
            part = media[~token]
            with naming(part.where):
                item = self._item(part, reader, scope, len(tokens))
            pieces = items.setdefault(item.key, (part, item))[1].pieces
            if part.kind is None and self.markup and not _is_embeddings(part):
                pieces = [self.markup.before, *pieces, self.markup.after]
            for piece in pieces:
                if isinstance(piece, str):
                    tokens += self._encode(piece)
                else:
                    spans.append(_placed(piece, len(tokens)))
                    tokens += (filler or [0]) * piece.length
        # Images are decoded last, so that a prompt which cannot fit costs little.
        if len(tokens) < self._context:
            for part, item in items.values():
                with naming(part.where):
                    self._check(item)
        return tokens, spans

    def inline_media(self, message: Mapping[str, Any]) -> dict[str, Any]:
        """A copy of a message with its media inlined as JSON, so no file or URL is read again."""
        if not isinstance(content := message.get("content"), list | tuple):
            return dict(message)
        from tokenmill.media.reading import naming

        reader, parts = self.reader(), list(content)
        for index, given in enumerate(content):
            typed = isinstance(given, Mapping) and "type" in given
            if typed and (part := read_part(given, f"content[{index}]")) and part.kind:
                with naming(part.where):
                    self._require(part)
                    plain = reader.plain(part.source, part.kind)
                detail = {"detail": "low"} if part.small else {}
                parts[index] = {"type": part.kind, part.kind: plain, **detail}
        return {**message, "content": parts}

    def close(self) -> None:
        if self._running:
            self._running.close()

    def _require(self, part: Part) -> None:
        if _is_embeddings(part) or (part.kind in self.kinds if part.kind else self.kinds):
            return
        wanted = {"image": "images", "audio": "audio", None: "images or audio"}[part.kind]
        hint = "" if self.kinds else " (a GGUF model that can needs its projector: --mmproj)"
        raise RequestError(f"this model cannot take {wanted}{hint}")

    def _item(self, part: Part, reader: "Reader", scope: CacheScope, start: int) -> _MediaItem:
        from tokenmill.media.reading import embedded

        if _is_embeddings(part):
            rows = self._embedding_rows(embedded(part.source), scope)
            return _MediaItem(rows.key, self._framed([rows]) if part.kind else [rows])
        assert self._running
        tower, run, identity = self._running.tower, self._running.run, self._running.identity
        held: LazyImage | DecodedAudio
        if tower.markup.kind == "image":
            picture = reader.picture(part.source)
            key = _scoped(_hash(identity, picture.key, part.small), scope)
            layout = tower.lay_out(picture, part.small)
            assert layout.scaling
            held = LazyImage(picture, layout.scaling, reader, partial(self._forget, key))
            check = held.decode
        else:
            sound = reader.sound(part.source)
            key = _scoped(_hash(identity, sound.key, part.small), scope)
            held = DecodedAudio(
                self._decode_sound(sound, tower.tokens_per_second, start, reader), reader
            )
            layout, check = tower.lay_out(held.samples, part.small), None
        pieces = [
            piece
            if isinstance(piece, str)
            else _UnplacedSpan(
                piece.length, _hash(key, at), partial(run, piece, held.get), piece.grid
            )
            for at, piece in enumerate(layout.pieces)
        ]
        return _MediaItem(key, self._framed(pieces), check)

    def _framed(self, pieces: list[str | _UnplacedSpan]) -> list[str | _UnplacedSpan]:
        """An item's text and spans as the decoder reads those of its tower."""
        if not self._running:
            return pieces
        tower = self._running.tower
        if tower.bidirectional:
            pieces = [p if isinstance(p, str) else p._replace(bidirectional=True) for p in pieces]
        return [*tower.edges[:1], *pieces, *tower.edges[1:]]

    def _decode_sound(self, sound: Sound, rate: float, start: int, reader: "Reader") -> Samples:
        """Decode a sound, and stop with an error as soon as it would overflow the context."""
        try:
            return joined(sound.blocks((self._context - start) / rate), reader.hold)
        except TooLong as error:
            raise ContextLengthError(
                start + math.ceil(error.seconds * rate), self._context
            ) from None

    def _embedding_rows(self, given: Embedded, scope: CacheScope) -> _UnplacedSpan:
        width = self._runner.embedding_width if self._runner else 0
        # With DeepStack, a token's embedding is followed by what to add after the first layers.
        plain = min(width, self._runner.hidden_width or width) if self._runner else 0
        if given.rows.shape[1] not in (plain, width):
            widths = " or ".join(map(str, sorted({plain, width})))
            raise RequestError(
                f"this model's embeddings have a width of {widths}, not {given.rows.shape[1]}"
            )
        if given.grid and not (self._running and self._running.tower.has_grid):
            raise RequestError("this model's positions have one axis, so embeddings take no grid")
        key = _scoped(_hash(hashlib.sha256(given.rows.data).digest(), given.grid), scope)
        padding = [(0, 0), (0, width - given.rows.shape[1])]
        return _UnplacedSpan(len(given.rows), key, lambda: np.pad(given.rows, padding), given.grid)

    def _check(self, item: _MediaItem) -> None:
        """Decode an image now, to refuse a damaged one before the request starts.

        An image that has decoded before is skipped, since the KV cache probably holds its span.
        """
        if item.check and item.key not in self._decodable:
            item.check()
            if len(self._decodable) >= _MAX_DECODABLE:
                self._decodable = set()
            self._decodable.add(item.key)

    def _forget(self, key: bytes) -> None:
        self._decodable.discard(key)

    def _encode(self, markup: str) -> list[int]:
        return self._tokenizer.encode(markup, add_special=False, parse_special=True)


def _is_embeddings(part: Part) -> bool:
    return isinstance(part.source, Embedded | Mapping)


def _scoped(key: bytes, scope: CacheScope) -> bytes:
    """Mix the scope into a key, since the engine caches recent spans' embeddings by key alone."""
    return key if scope == CacheScope() else _hash(key, *scope)


def _placed(rows: _UnplacedSpan, start: int) -> MediaSpan:
    """With a grid, each row gets a position on three axes: time, height and width."""
    if rows.grid is None:
        return MediaSpan(start, rows.length, rows.key, rows.rows, bidirectional=rows.bidirectional)
    positions = np.indices((1, *rows.grid)).reshape(3, -1).T.tolist()
    return MediaSpan(start, rows.length, rows.key, rows.rows, positions, max(rows.grid))


def _hash(*values: object) -> bytes:
    return hashlib.sha256(repr(values).encode()).digest()
