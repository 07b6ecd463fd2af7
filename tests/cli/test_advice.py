"""What an operator is told before any model loads."""

import socket

import pytest

from tokenmill.cli import main
from tokenmill.version import __version__


@pytest.mark.parametrize(
    ("flags", "advice"),
    [
        ("--prot=1", "did you mean --port? (see `tokenmill serve --help`)"),
        ("--api-key-file FILE", "save it as UTF-8"),
        ("--ssl-cert-file FILE", "must be in PEM"),
        ("--port TAKEN", "choose another --port"),
    ],
)
def test_an_error_says_what_to_do_next(capsys, tmp_path, flags, advice):
    (file := tmp_path / "file").write_text("key", "utf-16")
    with socket.create_server(("127.0.0.1", 0)) as taken:
        words = {"FILE": str(file), "TAKEN": str(taken.getsockname()[1])}
        assert main(["serve", "absent.gguf", *(words.get(w, w) for w in flags.split())]) == 1
    assert advice in capsys.readouterr().err


def test_the_version(capsys):
    with pytest.raises(SystemExit):
        main(["--version"])
    assert capsys.readouterr().out == f"tokenmill {__version__}\n"
