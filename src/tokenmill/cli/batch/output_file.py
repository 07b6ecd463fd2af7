"""A batch's output file, which is also all the state that resuming it needs.

Each result is appended as it comes, so a kill can only cut the last line short. Beside OpenAI's
fields, a line has a `Stamp` under the key "tokenmill".
"""

import codecs
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal, NamedTuple, Self

from pydantic import BaseModel, ValidationError

from tokenmill.cli.batch.input_file import InputFile, Line
from tokenmill.errors import TokenmillError
from tokenmill.server.handling.replies import new_id
from tokenmill.server.in_process import HttpReply
from tokenmill.storage import writing

_LINE_START = b'{"id":"batch_req_'


class Run(NamedTuple):
    """What the answers depend on, beside their requests."""

    settings: str
    """A hash of the model and the flags."""
    started: int
    """The time that chat templates see, in POSIX seconds."""


class Stamp(BaseModel):
    version: Literal[1]
    settings: str
    started: int
    runtime: str
    """The device and the context size. They may change on resuming, with a warning."""
    request: str
    """The `Line.digest` of the request."""


class _Result(BaseModel):
    custom_id: str | None
    error: dict[str, Any] | None
    tokenmill: Stamp


class OutputFile:
    """A file that is not this batch's is refused, and left as it is."""

    def __init__(self, path: Path, requests: InputFile) -> None:
        if path.exists() and not path.is_file():
            raise TokenmillError(f"cannot write the results to {path}: it is not a regular file")
        if writing.is_held(path):
            raise TokenmillError(f"another batch is writing to {path}")
        self._name, self._path, self._requests = path, path.resolve(), requests
        self._places: dict[int, tuple[int, int]] = {}
        """The offset and the size of each result, by the number of its request's line."""
        self.earlier_run: Run | None = None
        self.earlier_runtimes: set[str] = set()
        self._open()
        try:
            self._find_answers()
        except BaseException:
            self._file.close()
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._file.close()

    def has(self, line: Line) -> bool:
        return line.number in self._places

    def start(self, run: Run, runtime: str) -> None:
        """Prepare for `add`. Errors and a cut line are dropped, since their requests run again."""
        if self.earlier_run not in (None, run):
            raise TokenmillError(
                f"{self._name} has answers from another model, or from other flags: to resume it, "
                "repeat the earlier command, or else name a new file"
            )
        self._run, self._runtime = run, runtime
        self.rewrite()

    def add(self, line: Line, reply: HttpReply | None) -> str | None:
        """Append the result of a line, which has no reply if it is invalid. Returns its error."""
        response, code, message = None, "invalid_request_error", line.error
        if reply:
            body = json.loads(reply.body)
            response = {"status_code": reply.status, "request_id": new_id("req_"), "body": body}
            if reply.status != 200:
                code, message = body["error"]["type"], body["error"]["message"]
        message = message and f"line {line.number}: {message}"
        stamp = Stamp(version=1, runtime=self._runtime, request=line.digest, **self._run._asdict())
        result = {
            "id": new_id("batch_req_"),
            "custom_id": line.custom_id,
            "response": response,
            "error": message and {"code": code, "message": message},
            "tokenmill": stamp.model_dump(),
        }
        # In ASCII, since some readers would end a line at U+2028, or use the locale's encoding.
        text = json.dumps(result, separators=(",", ":")).encode() + b"\n"
        self._places[line.number] = self._file.tell(), self._file.write(text)
        self._file.flush()
        return message

    def rewrite(self) -> None:
        """Atomically replace the file by one that has only the results, in the input's order."""
        places: dict[int, tuple[int, int]] = {}

        def lines() -> Iterator[bytes]:
            end = 0
            with self._file as file:  # Windows cannot replace an open file.
                for number, (offset, size) in sorted(self._places.items()):
                    file.seek(offset)
                    yield (text := _bare(file.read(size)) + b"\n")
                    places[number], end = (end, len(text)), end + len(text)

        mode = self._path.stat().st_mode
        writing.replace(self._path, lines(), private=True)
        self._path.chmod(mode)
        self._places = places
        self._open()

    def _open(self) -> None:
        self._file = self._path.open("a+b")
        writing.hold(self._file)

    def _find_answers(self) -> None:
        self._file.seek(offset := 0)
        for number, text in enumerate(self._file, 1):
            place, offset = (offset, len(text)), offset + len(text)
            if (result := self._parse(number, text)) is None or result.error:
                continue
            line, stamp = self._requests.by_id.get(result.custom_id or ""), result.tokenmill
            run = Run(stamp.settings, stamp.started)
            if line is None or line.digest != stamp.request or self.earlier_run not in (None, run):
                raise TokenmillError(
                    f"line {number} of {self._name} answers a request that has changed or is gone, "
                    "or comes from another batch: delete that line, or name a new file"
                )
            self._places[line.number], self.earlier_run = place, run
            self.earlier_runtimes.add(stamp.runtime)

    def _parse(self, number: int, text: bytes) -> _Result | None:
        """None for a blank line, and for a last one that a kill or a power loss has cut short."""
        try:
            return _Result.model_validate(json.loads(text))
        except ValidationError:
            pass
        except (ValueError, RecursionError):
            start = _bare(text).rstrip(b"\0")[: len(_LINE_START)]
            if not start or (_LINE_START.startswith(start) and not text.endswith(b"\n")):
                return None
        raise TokenmillError(
            f"line {number} of {self._name} is not a result that this version of `tokenmill batch` "
            "has written: name a new file"
        )


def _bare(line: bytes) -> bytes:
    return line.removeprefix(codecs.BOM_UTF8).strip()
