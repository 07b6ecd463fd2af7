"""Receives a request's body within limits of time and size, and decodes its Content-Encoding."""

import asyncio
import gzip
import io
import sys
import zlib
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope

from tokenmill import budget
from tokenmill.server.workers import run_in_thread

MAX_BODY_BYTES = 32 << 20
"""The limit applies both before and after decompression."""
MAX_BODY_VALUES = 4 << 20
PAUSE_SECONDS = 60.0
"""The longest pause within a body. The whole body gets this plus its size at the slowest rate."""
SLOWEST_BYTES_PER_SECOND = 32 << 10

_PIECE_BYTES = 256 << 10
# The memory for each byte of a body. It is also held as parsed text, at up to four bytes a
# character, and as a rendered prompt.
_COPIES = 6
_BYTES_PER_VALUE, _BYTES_PER_MEMBER = 64, 128  # An object's member is a value with a name.


class ReceivedBody(NamedTuple):
    body: bytes
    footprint: int
    """An estimate of the bytes that the body takes until its request is answered."""


def check_value_count(body: bytes) -> None:
    """Refuse JSON with too many values before parsing, since a value takes 20 times its text."""
    if len(body) > MAX_BODY_VALUES and _max_values(body) > MAX_BODY_VALUES:
        raise HTTPException(413, f"the body has over {MAX_BODY_VALUES:,} commas and brackets")
    if (limit := budget.shared.limit) and (size := _parsed_bytes(body)) > limit // 2:
        raise HTTPException(
            413,
            f"the body has so many commas, colons and brackets that it may need {size / 1e6:.0f} "
            f"MB of memory, but one request may hold {limit // 2 / 1e6:.0f} MB: see --memory",
        )


def footprint_of(json: bytes) -> int:
    """An estimate of the bytes that some JSON takes while a request uses it."""
    return _COPIES * len(json) + _parsed_bytes(json)


def _max_values(body: bytes) -> int:
    return sum(map(body.count, b",[{"))


def _parsed_bytes(body: bytes) -> int:
    return _BYTES_PER_VALUE * _max_values(body) + _BYTES_PER_MEMBER * body.count(b":")


async def receive_body(
    scope: Scope, receive: Receive, reserve: Callable[[int], None]
) -> ReceivedBody:
    """Receive the whole body. `reserve` gets the bytes held so far, and may refuse them."""
    headers = Headers(scope=scope)
    encoding = _encoding(headers)
    _check_size(int(headers.get("content-length", 0)))
    sent, clock = _Buffer(), asyncio.get_running_loop().time
    started, more = clock(), True
    while more:
        allowed = started + sent.size / SLOWEST_BYTES_PER_SECOND
        try:
            async with asyncio.timeout_at(min(allowed, clock()) + PAUSE_SECONDS):
                message = await receive()
        except TimeoutError:
            reason = "the body came too slowly: send the request again"
            raise HTTPException(408, reason, {"Connection": "close"}) from None
        if message["type"] == "http.disconnect":
            raise ClientDisconnect
        sent.add(message.pop("body", b""))
        reserve(sent.size)
        more = message.get("more_body", False)
    if not encoding or not sent.size:
        return sent.finish()
    decoded, pieces = _Buffer(), _decode(sent.finish().body, encoding)
    while (piece := await run_in_thread(next, pieces, None)) is not None:
        decoded.add(piece)
        reserve(sent.size + decoded.size)
    return decoded.finish()


class _Buffer:
    def __init__(self) -> None:
        self.size = self._parsed = 0
        self._bytes = io.BytesIO()  # It gives its contents without a copy.

    def add(self, piece: bytes) -> None:
        _check_size(self.size + len(piece))
        self.size += self._bytes.write(piece)
        self._parsed += _parsed_bytes(piece)

    def finish(self) -> ReceivedBody:
        return ReceivedBody(self._bytes.getvalue(), _COPIES * self.size + self._parsed)


def _check_size(size: int) -> None:
    if size > MAX_BODY_BYTES:
        raise HTTPException(413, f"the body is over the limit of {MAX_BODY_BYTES >> 20} MiB")


def _encoding(headers: Headers) -> str:
    name = ",".join(headers.getlist("content-encoding")).strip().lower()
    if name in ("gzip", "x-gzip", "deflate", "zstd"):
        return name
    if name in ("", "identity", "utf-8", "utf8"):  # Some clients put the charset here.
        return ""
    accepted = "gzip, deflate, zstd"
    reason = f"the Content-Encoding {name!r:.40} is not supported: use one of {accepted}"
    raise HTTPException(415, reason, {"Accept-Encoding": accepted})


def _decode(data: bytes, encoding: str) -> Iterator[bytes]:
    """Decompress in pieces, since a few kilobytes may expand to gigabytes."""
    if sys.version_info >= (3, 14):
        from compression import zstd
    else:
        from backports import zstd

    try:
        if encoding == "deflate":
            yield from _inflate(data)
        else:
            with (zstd.open if encoding == "zstd" else gzip.open)(io.BytesIO(data)) as file:
                yield from iter(partial(file.read, _PIECE_BYTES), b"")
    except (OSError, EOFError, zlib.error, zstd.ZstdError) as error:
        reason = f"the body is not in {encoding}, as its Content-Encoding says: {error!s:.100}"
        raise HTTPException(400, reason) from None


def _inflate(data: bytes) -> Iterator[bytes]:
    inflater = zlib.decompressobj()
    while not inflater.eof:
        piece = inflater.decompress(data, _PIECE_BYTES)
        data = inflater.unconsumed_tail
        if not (piece or data or inflater.eof):
            raise EOFError("it is cut off")
        yield piece
    if inflater.unused_data:
        raise zlib.error("more follows its end")
