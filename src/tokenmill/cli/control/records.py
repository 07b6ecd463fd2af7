"""The file by which a running server tells its user's other commands how to reach it."""

import json
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from tokenmill import storage

VERSION = 1

if sys.platform == "win32":
    _USER = 0  # Every file has this owner there. The folder's access list keeps others out.
else:
    _USER = os.geteuid()


class Record(NamedTuple):
    socket: str
    secret: str
    """Each side proves that it knows this, without sending it, before anything else is sent."""
    url: str
    """Where the server answers HTTP. It is only shown."""
    pid: int
    release: str
    """The server's version of tokenmill."""


def folder() -> Path:
    """Each user has their own, since several may share one TOKENMILL_CACHE."""
    moved = os.environ.get("TOKENMILL_SERVERS_DIR")
    return Path(moved).expanduser() if moved else storage.cache_root() / f"servers-{_USER}"


@contextmanager
def published(record: Record) -> Iterator[None]:
    """Keep the record on disk during the block. Its lock shows that the server is alive."""
    folder().parent.mkdir(parents=True, exist_ok=True)
    folder().mkdir(mode=0o700, exist_ok=True)
    path = folder() / f"{os.urandom(8).hex()}.server.json"
    text = json.dumps({"version": VERSION, **record._asdict()})
    storage.replace(path, [text.encode()], private=True)
    try:
        with path.open("rb") as file:
            storage.hold(file)
            yield
    finally:
        path.unlink(missing_ok=True)


def read_all() -> Iterator[tuple[Path, Record]]:
    """Skips a file that is damaged, is of another version, or could be known to another user."""
    for path in sorted(folder().glob("*.server.json")):
        with suppress(OSError, ValueError):
            if _is_private(path.lstat()):
                match json.loads(path.read_bytes()):
                    case {
                        "version": version,
                        "socket": str(socket),
                        "secret": str(secret),
                        "url": str(url),
                        "pid": int(pid),
                        "release": str(release),
                    } if version == VERSION:
                        yield path, Record(socket, secret, url, pid, release)


def _is_private(status: os.stat_result) -> bool:
    return status.st_uid == _USER and (sys.platform == "win32" or not status.st_mode & 0o077)
