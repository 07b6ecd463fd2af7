"""Carries images and audio through a chat template.

In a message's text, each item is a stand-in: a lone surrogate, which no user can write. So the code
that joins and moves messages handles only strings. In the prompt's tokens, item i is the id `~i`.
"""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import PurePath
from typing import Any

from tokenmill.errors import RequestError
from tokenmill.media import MARKER, Kind, Markup, Part
from tokenmill.media.parts import MAX_PARTS
from tokenmill.text import require_unicode

_FIRST = 0xD800  # `Masks` uses higher surrogates.
STAND_IN = re.compile(f"([{chr(_FIRST)}-{chr(_FIRST + MAX_PARTS - 1)}])")
_PARTS: dict[str, tuple[Kind, str | None]] = {
    "image": ("image", None),
    "audio": ("audio", None),
    "image_url": ("image", "url"),
    "input_audio": ("audio", "data"),
}
"""By a part's type: its kind, and the key under which OpenAI wraps its content."""


class Composed(str):
    """Text with stand-ins. Its other characters have been checked to be valid Unicode."""

    __slots__ = ()


def read_part(part: Mapping[str, Any], where: str) -> Part | None:
    """The image or audio in one part of a message's content. None for any other part."""
    if not isinstance(name := part["type"], str) or name not in _PARTS:
        return None
    kind, key = _PARTS[name]
    source, detail = part.get(name), part.get("detail")
    if key and isinstance(wrapper := source, Mapping):
        source, detail, name = wrapper.get(key), wrapper.get("detail"), f"{name}.{key}"
    if source is None:
        raise RequestError(f"{where}.{name} is missing")
    if detail not in (None, "auto", "low", "high", "original"):
        raise RequestError(f"{where}: detail must be auto, low or high, not {detail!r:.40}")
    return Part(source, where, kind, detail == "low")


def read_file_part(part: object, where: str) -> tuple[object, str | None] | None:
    """The source and the name of an attached file. None for any other part."""
    if not isinstance(part, Mapping) or part.get("type") != "file":
        return None
    source, name = part.get("file"), part.get("filename")
    if isinstance(wrapper := source, Mapping):
        source, name = wrapper.get("file_data"), wrapper.get("filename")
        if source is None and wrapper.get("file_id") is not None:
            raise RequestError(f"{where}: file_id is not supported: send the file as file_data")
    if source is None:
        raise RequestError(f"{where}.file.file_data is missing")
    if not isinstance(name, str | None):
        raise RequestError(f"{where}: filename must be a string")
    return source, source.name if name is None and isinstance(source, PurePath) else name


def compose(pieces: Iterable[str | Part], media: list[Part]) -> Composed:
    """Join texts and media into one text with stand-ins, and append the media to `media`."""
    texts = []
    for piece in pieces:
        if isinstance(piece, str):
            require_unicode(piece)
            texts.append(piece)
        elif len(media) < MAX_PARTS:
            texts.append(chr(_FIRST + len(media)))
            media.append(piece)
        else:
            raise RequestError(f"a prompt may have at most {MAX_PARTS} images or sounds")
    return Composed("".join(texts))


def with_parts(message: dict[str, Any], kind: Kind) -> dict[str, Any]:
    """A message with stand-ins as a list of parts, the form that multimodal templates take."""
    if not stand_ins(message["content"]):
        return message
    parts = [
        {"type": "text", "text": piece} if isinstance(piece, str) else {"type": kind}
        for piece in _split(message["content"])
    ]
    return message | {"content": parts}


def stand_ins(text: str) -> list[str]:
    return STAND_IN.findall(text)


def for_placeholders(text: str, markup: Markup, shown: Sequence[str]) -> str:
    """Put the stand-ins back where a template has written its placeholders."""
    first, *rest = text.split(markup.placeholder)
    if len(rest) != len(shown):
        raise RequestError(
            f"the chat template shows {len(rest)} of the {len(shown)} {markup.kind} parts: "
            "it may take them only from the user"
        )
    spaced = (markup.gap + stand_in + markup.gap for stand_in in shown)
    return first + "".join(map(str.__add__, spaced, rest))


def wrapped(text: str, markup: Markup | None) -> str:
    """For a template that knows only text: write around each stand-in what the model expects."""
    if markup is None:
        return text
    before, after = markup.before + markup.gap, markup.gap + markup.after
    return STAND_IN.sub(lambda found: before + found[0] + after, text)


def with_ids(parts: Iterable[str | int]) -> list[str | int]:
    """Split the texts at their stand-ins, and put the id `~i` in the place of item i."""
    return [p for part in parts for p in (_split(part) if isinstance(part, str) else [part])]


def marked(pieces: Iterable[str | int], gaps: Sequence[str]) -> list[str | int]:
    """Split a raw prompt at its media markers, and put the id `~i` in the place of marker i.

    `gaps` has the `Markup.gap` of each item.
    """
    parts: list[str | int] = []
    found, count = 0, len(gaps)
    for piece in pieces:
        first, *rest = piece.split(MARKER) if isinstance(piece, str) else [piece]
        parts.append(first)
        for text in rest:
            gap = gaps[found] if found < count else ""
            parts[-1:] = f"{parts[-1]}{gap}", ~found, f"{gap}{text}"
            found += 1
    if found != count:
        raise RequestError(
            f"the prompt needs one {MARKER} for each item of media: it has {found}, for {count}"
        )
    return [part for part in parts if part != ""]


def _split(text: str) -> Iterator[str | int]:
    for index, piece in enumerate(STAND_IN.split(text)):
        if piece:
            yield ~(ord(piece) - _FIRST) if index % 2 else piece
