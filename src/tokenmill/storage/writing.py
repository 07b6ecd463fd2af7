"""Writes a file whole or not at all, and removes what a killed writer left.

A process holds a shared lock on each file that it is writing or has mapped. The system drops the
lock when the process dies, so any other process can tell whether a file is still in use.
"""

import os
import sys
import time
from collections.abc import Iterable
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path
from typing import BinaryIO

if sys.platform != "win32":
    import fcntl

# Other programs write `.partial` files too, maybe in the folder where a user saves chats.
_UNFINISHED = "tokenmill.partial"
_ABANDONED_SECONDS = 600
"""Without file locks, a partial file counts as abandoned after this long without a write."""
_SHARING_VIOLATION = 32  # Windows' error for renaming a file that is open


def replace(
    path: Path, chunks: Iterable[bytes | memoryview], *, private: bool = False, durable: bool = True
) -> int:
    """Atomically replace the file at `path`, and return its size. On an error the old one stays.

    A `private` file is readable only by its owner. `durable` syncs it to disk, so that it survives
    a power loss, and first removes partial files that killed writers left in the folder.
    """
    if durable:
        remove_abandoned(path.parent.glob(f"*.{_UNFINISHED}"))
    unfinished = path.with_name(f"{path.name[:32]}.{os.urandom(4).hex()}.{_UNFINISHED}")
    opener = partial(os.open, mode=0o600 if private else 0o666)
    try:
        with ExitStack() as until_renamed:
            with open(unfinished, "x+b", opener=opener) as file:
                if hold(file):  # Windows, which has no such lock, cannot rename an open file.
                    until_renamed.callback(os.close, os.dup(file.fileno()))
                file.writelines(chunks)
                size = file.tell()
                file.flush()
                if durable:
                    os.fsync(file.fileno())
            unfinished.replace(path)
    except BaseException:
        with suppress(OSError):
            unfinished.unlink()
        raise
    if durable:
        _sync_folder(path.parent)
    return size


def hold(file: BinaryIO) -> bool:
    """Mark a file as in use until it is closed and unmapped. False if it cannot be locked."""
    if sys.platform != "win32":
        with suppress(OSError):
            fcntl.flock(file, fcntl.LOCK_SH)
            return True
    return False


def is_held(path: Path) -> bool | None:
    """Whether a living process has called `hold` on it. None if that cannot be known.

    On Windows, any process that has the file open or mapped counts.
    """
    if sys.platform == "win32":
        try:
            path.rename(path)
        except OSError as error:
            return True if error.winerror == _SHARING_VIOLATION else None
        return False
    else:
        with suppress(OSError), path.open("r+b") as file:
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                return True
            return False
        return None


def remove_abandoned(partial_files: Iterable[Path]) -> None:
    for path in partial_files:
        with suppress(OSError):
            status = path.stat()
            # An empty file may be so new that its writer has yet to lock it. On Windows, a writer
            # has to close its file before the rename.
            held = is_held(path) if status.st_size and sys.platform != "win32" else None
            if held is None:
                held = status.st_mtime > time.time() - _ABANDONED_SECONDS
            if not held:
                path.unlink()


def _sync_folder(folder: Path) -> None:
    """Make a rename survive a power loss. Windows cannot open a folder, and does not need this."""
    with suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
