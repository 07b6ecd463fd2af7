"""Starting and stopping the servers under test."""

import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Self

import prepare
from workloads import open_url

TOKENMILL = (sys.executable, "-m", "tokenmill")


class StartError(SystemExit):
    """A server exited before it answered. Unless caught, it ends the program with its log."""


class Server:
    """A process that answers at `url` once the constructor returns."""

    def __init__(self, command: Callable[[str], Sequence[str | Path]]) -> None:
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = str(probe.getsockname()[1])
        self.url = f"http://127.0.0.1:{port}"
        self._folder = tempfile.TemporaryDirectory()
        self._log = Path(self._folder.name, "log")
        with self._log.open("wb") as log:
            self.process = subprocess.Popen(command(port), stdout=log, stderr=log)
        try:
            while not self._healthy():
                if self.process.poll() is not None:
                    raise StartError(f"{self.process.args} failed:\n{self.log()}")
                time.sleep(0.05)
        except BaseException:
            self.stop()
            raise

    def log(self) -> str:
        return self._log.read_text(encoding="utf-8", errors="replace")

    def stop(self) -> None:
        self.process.kill()
        self.process.wait()
        self._folder.cleanup()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    def _healthy(self) -> bool:
        try:
            open_url(f"{self.url}/health", timeout=5).close()
        except OSError:
            return False
        return True


def tokenmill(model: Path, flags: Sequence[str] = (), prefix: Sequence[str] = ()) -> Server:
    """With its defaults, which `flags` and TOKENMILL_ variables can change.

    `prefix` is a command that runs the server's.
    """
    return Server(lambda port: [*prefix, *TOKENMILL, "serve", model, *flags, "--port", port])


def peer(model: Path, flags: Sequence[str], prefix: Sequence[str] = ()) -> Server:
    python, script = prepare.peer_python(), prepare.HERE / "llama_server.py"
    return Server(lambda port: [*prefix, python, script, model, port, *flags])
