"""Reads and checks the lines of a batch's input file.

Their bodies wait in a temporary file, so that memory holds only a short record for each line, and
so that the input may be a pipe, or be edited while the batch runs.
"""

import codecs
import hashlib
import json
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from itertools import count
from typing import Any, BinaryIO

from starlette.exceptions import HTTPException

from tokenmill.errors import RequestError, TokenmillError
from tokenmill.server.apis.common.options import RANDOM_SEED
from tokenmill.server.middleware.uploads import MAX_BODY_BYTES, check_value_count
from tokenmill.text.tokenizer import require_unicode

_GENERATING = ("/v1/chat/completions", "/v1/completions", "/v1/responses")
_URLS = (*_GENERATING, "/v1/embeddings", "/v1/rerank")
# The fields that decide what a request finds in the prefix cache, in the order of a usual prompt.
_PREFIX_FIELDS = ("cache_salt", "lora", "tools", "instructions", "messages", "input", "prompt")
_LONGEST_ID = 512


@dataclass(slots=True)
class Line:
    number: int
    custom_id: str | None = None
    error: str | None = None
    """Why it is no valid request. The fields below are then unset."""
    url: str = ""
    digest: str = ""
    """A hash of the URL and the body."""
    prefix_key: bytes = b""
    """Sorting by it brings together the requests that begin alike."""
    offset: int = 0
    size: int = 0


class InputFile:
    def __init__(self, file: BinaryIO, bodies: BinaryIO, seed: int) -> None:
        """`bodies` is an empty temporary file."""
        self._bodies, self._seed = bodies, seed
        self.lines: list[Line] = []
        self.by_id: dict[str, Line] = {}
        for number, text in zip(count(1), _bounded_lines(file)):
            if number == 1 and text.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
                raise TokenmillError(f"cannot read {file.name}: save it as UTF-8")
            if len(text) > MAX_BODY_BYTES or text.removeprefix(codecs.BOM_UTF8).strip():
                self.lines.append(line := Line(number))
                try:
                    self._read(line, _parse(text))
                except RequestError as error:
                    line.error = str(error)
                except RecursionError:
                    line.error = "it is nested too deeply"
        if not self.lines:
            raise TokenmillError(f"{file.name} has no requests")

    def request_of(self, line: Line) -> tuple[str, bytes]:
        self._bodies.seek(line.offset)
        return line.url, self._bodies.read(line.size)

    def _read(self, line: Line, fields: dict[str, Any]) -> None:
        custom_id, url, body = map(fields.get, ("custom_id", "url", "body"))
        if not isinstance(custom_id, str) or not 0 < len(custom_id) <= _LONGEST_ID:
            raise RequestError(f"custom_id must be a string of 1 to {_LONGEST_ID} characters")
        require_unicode(custom_id)
        line.custom_id = custom_id
        if (first := self.by_id.setdefault(custom_id, line)) is not line:
            raise RequestError(f"line {first.number} has the same custom_id")
        if str(fields.get("method", "POST")).upper() != "POST":
            raise RequestError("method must be POST")
        if url not in _URLS:
            raise RequestError(f"url must be one of {', '.join(_URLS)}")
        if not isinstance(body, dict):
            raise RequestError("body must be a JSON object")
        if body.get("stream"):
            raise RequestError("stream cannot be used in a batch: leave it out")
        line.url, line.digest = url, digest_of([url, body])
        line.prefix_key = _prefix_key(_encode([body.get(name) for name in _PREFIX_FIELDS]))
        if url in _GENERATING and body.get("seed") in (None, -1, RANDOM_SEED):
            body["seed"] = int(digest_of([self._seed, custom_id]), 16) >> 1  # 63 bits
        line.offset = self._bodies.tell()
        line.size = self._bodies.write(_encode(body))


def digest_of(value: Any) -> str:
    return hashlib.sha256(_encode(value)).hexdigest()[:16]


def _encode(value: Any) -> bytes:
    """JSON, in which a lone surrogate is an escape, as it was in the file."""
    text = json.dumps(value, ensure_ascii=False, separators=(",", ":"))
    return text.encode(errors="backslashreplace")


def _bounded_lines(file: BinaryIO) -> Iterator[bytes]:
    """Each line. Of one that is over the limit, only enough is kept to tell that it is."""
    pieces = iter(partial(file.readline, MAX_BODY_BYTES + 1), b"")
    for piece in pieces:
        yield piece
        while piece and not piece.endswith(b"\n"):
            piece = next(pieces, b"")


def _parse(text: bytes) -> dict[str, Any]:
    if len(text) > MAX_BODY_BYTES:
        raise RequestError(f"it is over the limit of {MAX_BODY_BYTES >> 20} MiB")
    try:
        check_value_count(text)
        fields = json.loads(text.decode("utf-8-sig").rstrip())
    except HTTPException as error:
        raise RequestError(error.detail) from None
    except UnicodeError:
        raise RequestError("it is not UTF-8") from None
    except json.JSONDecodeError as error:
        problem = error.msg.removesuffix(" at")
        raise RequestError(f"it is not JSON: {problem} at column {error.pos + 1}") from None
    except ValueError:
        raise RequestError("it has a number with too many digits") from None
    if not isinstance(fields, dict):
        raise RequestError("it must be a JSON object with custom_id, url and body")
    return fields


def _prefix_key(text: bytes) -> bytes:
    """A checksum for each block of the text. The blocks grow, so that a long text has few."""
    key, start = b"", 0
    while start < len(text):
        end = start + max(64, start // 16)
        key, start = key + zlib.crc32(text[start:end]).to_bytes(4), end
    return key
