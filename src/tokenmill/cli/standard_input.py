"""What `tokenmill run` reads from standard input: text for the prompt, or one image or sound."""

import errno
import io
import os
import sys
import threading
from argparse import Namespace
from contextlib import suppress

from tokenmill.cli.terminal import print_note
from tokenmill.errors import RequestError

NAMES = ("-", "/dev/stdin")
MAX_TEXT_BYTES = 64 << 20
_WAIT_SECONDS = 3  # If a pipe takes longer, a note says what we are waiting for.


def is_terminal() -> bool:
    return sys.stdin is not None and sys.stdin.isatty()


def take(args: Namespace) -> str:
    """Return the piped text. With `--image -` or `--audio -`, the bytes go into `args` instead."""
    claims = [files for files in (args.image, args.audio) for file in files if file in NAMES]
    if not claims:
        optional = bool(args.prompt or args.image or args.audio)
        return _text(optional) if args.stdin and not is_terminal() else ""
    if len(claims) > 1:
        raise RequestError("standard input holds one file, so give - only once")
    if is_terminal() or not (data := _read()):
        raise RequestError("- stands for standard input, and no file is piped to it")
    claims[0][:] = [data if file in NAMES else file for file in claims[0]]
    return ""


def _text(optional: bool) -> str:
    # A parent process may leave a pipe open and never write to it. That must not look like a hang.
    note = "Waiting for the end of standard input. --no-stdin leaves it unread."
    timer = threading.Timer(_WAIT_SECONDS, print_note, [note])
    if optional:
        timer.start()
    try:
        data = _read(MAX_TEXT_BYTES + 1)
    finally:
        timer.cancel()
    if len(data) > MAX_TEXT_BYTES:
        raise RequestError(f"standard input is longer than {MAX_TEXT_BYTES >> 20} MiB")
    try:
        return io.TextIOWrapper(io.BytesIO(data), "utf-8-sig").read()
    except UnicodeError as error:
        raise RequestError(
            f"standard input is not UTF-8 text ({error}). "
            "For an image or a sound, add --image - or --audio -"
        ) from None


def _read(most: int = -1) -> bytes:
    if sys.stdin is None:  # It was closed, as by `<&-`.
        return b""
    if sys.platform != "win32":  # A non-blocking pipe would end at the writer's first pause.
        with suppress(OSError):
            os.set_blocking(sys.stdin.fileno(), True)
    try:
        return sys.stdin.buffer.read(most)
    except OSError as error:
        # nohup replaces a terminal's stdin with a file that is not open for reading.
        if error.errno == errno.EBADF:
            return b""
        raise RequestError(f"cannot read standard input: {error.strerror}") from None
