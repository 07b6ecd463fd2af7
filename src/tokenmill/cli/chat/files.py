"""Saves the chat of `tokenmill run`, and never overwrites another chat or any other file."""

import os
import shlex
import sys
from argparse import Namespace
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from itertools import count
from pathlib import Path

from tokenmill.cli.chat.backend import Conversation
from tokenmill.cli.terminal import print_note
from tokenmill.errors import SavedFileError


class ChatFiles:
    """Replaces a file only if it is unchanged since this chat last read or wrote it."""

    def __init__(self, resumed: Path | None = None, autosave: Path | None = None) -> None:
        """Create this before `resumed` is read. `autosave` is the file of `--save`."""
        self._named = self._autosave = autosave
        self._known = {_version(resumed)} if resumed else set()

    def save_as(self, chat: Conversation, path: Path) -> None:
        if not self._save(chat, path, cache=True):
            raise SavedFileError(
                f"{path} exists and is not this chat's file: name another, or delete it first"
            )

    def autosave(self, chat: Conversation, *, cache: bool) -> None:
        """If the file now holds another chat, this one moves to a numbered file beside it."""
        named, taken = self._named, self._autosave
        # A chat that is undone to its start is saved, so that its file loses those turns too.
        unused = not (self._known or has_turns(chat))
        if named is None or taken is None or unused or self._save(chat, taken, cache):
            return
        numbered = (named.with_stem(f"{named.stem}-{n}") for n in count(2))
        self._autosave = next(path for path in numbered if self._save(chat, path, cache))
        print_note(
            f"{taken} holds another chat, and stays as it is. "
            f"This one is saved as {shlex.quote(str(self._autosave))}"
        )

    def start_new_chat(self) -> None:
        """Forget the files written so far, so that the new chat does not overwrite them."""
        self._known.clear()

    def _save(self, chat: Conversation, path: Path, cache: bool) -> bool:
        with _locked_folder(path):
            if has_content(path) and _version(path) not in self._known:
                return False
            chat.save(path, cache=cache)
            self._known.add(_version(path))
        return True


def resumed_file(args: Namespace) -> Path | None:
    """The chat to continue: that of `--resume`, or else the one that is in `--save`'s file."""
    resumed: Path | None = args.resume
    return resumed or (args.save if args.save and has_content(args.save) else None)


def has_turns(chat: Conversation) -> bool:
    return any(message["role"] != "system" for message in chat.messages)


def has_content(path: Path) -> bool:
    """An empty file, such as mktemp makes, is free to use."""
    return os.path.isfile(path) and os.path.getsize(path) > 0


def _version(path: Path) -> tuple[int, ...]:
    """A file's identity, which changes with every save, since saving replaces the file."""
    try:
        stat = path.stat()
    except OSError as error:
        raise SavedFileError(f"cannot read {path}: {error.strerror}") from None
    return stat.st_dev, stat.st_ino, stat.st_size, stat.st_mtime_ns


@contextmanager
def _locked_folder(path: Path) -> Iterator[None]:
    """Keeps another process from saving between our check of a file and our write to it."""
    with ExitStack() as stack:
        if sys.platform == "win32":  # It cannot lock a folder, so all saves share one lock file.
            import tempfile

            from filelock import FileLock

            with suppress(OSError):
                stack.enter_context(FileLock(Path(tempfile.gettempdir(), "tokenmill-save.lock")))
        else:
            import fcntl

            with suppress(OSError):  # Some network file systems have no locks.
                folder = os.open(os.path.dirname(os.path.realpath(path)), os.O_RDONLY)
                stack.callback(os.close, folder)
                fcntl.flock(folder, fcntl.LOCK_EX)
        yield
