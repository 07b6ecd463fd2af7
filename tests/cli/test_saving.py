"""`tokenmill run --save` loses no chat, and writes over no other file."""

import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

import tokenmill.library
from tests.scripted import ScriptedModel
from tokenmill.cli import main, terminal
from tokenmill.cli.chat.files import ChatFiles


def scripted():
    model = ScriptedModel("red green blue")
    model.engine.layout = "scripted"
    model.engine.export = lambda prefix: ()
    return model


def said(path, role="user"):
    with scripted() as model:
        return [each["content"] for each in model.resume(path).messages if each["role"] == role]


@pytest.fixture
def run(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(tokenmill.library, "load", lambda *_, **__: scripted())
    return lambda line: main(["run", "m", *line.split()])


def test_the_next_day_goes_on_with_the_chat(run, tmp_path, capsys):
    (tmp_path / "y.chat").touch()  # as mktemp leaves it
    assert run("Monday --save y.chat --system Brief") == run("Tuesday --save y.chat") == 0
    assert "Going on with the 3 messages in y.chat" in capsys.readouterr().err
    assert run("Wednesday --resume ./y.chat --save y.chat") == 0
    assert said("y.chat") == ["Monday", "Tuesday", "Wednesday"]
    assert said("y.chat", "system") == ["Brief"]
    assert [path.name for path in tmp_path.iterdir()] == ["y.chat"]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("Hi --save notes", "not a chat"),
        ("Hi --save a --resume b", "would write over it"),
        ("Hi --save a --raw", "would write over it"),
        ("Hi --save c --prompt-cache ./c", "a file of their own"),
        (f"{'1' * 600} --save a", "too long"),
        (f"{'1' * 600} --save c", "too long"),
    ],
    ids=lambda value: value[-30:],
)
def test_a_run_that_fails_changes_no_file(run, tmp_path, capsys, line, cause):
    assert run("A --save a") == run("B --save b") == 0
    (tmp_path / "notes").write_text("Dear diary")
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    assert run(line) == 1 and cause in capsys.readouterr().err
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_ctrl_c_keeps_what_was_said(run, monkeypatch):
    monkeypatch.setattr(terminal, "print_text", lambda text: signal.raise_signal(signal.SIGINT))
    assert run("Hi --save a --ignore-eos") == 130
    assert said("a") == ["Hi"] and said("a", "assistant")[0].startswith("red")


def test_a_reader_that_leaves_costs_no_turn(run, monkeypatch):
    def print_text(text):
        if "red" not in text:
            raise BrokenPipeError

    monkeypatch.setattr(terminal, "print_text", print_text)
    monkeypatch.setattr("os.dup2", lambda *_: None)
    assert run("Hi --save a") == 141
    assert said("a") == ["Hi"] and said("a", "assistant") == ["red"]


def test_terminals_on_one_file_each_keep_their_chat(run, tmp_path):
    assert run("Start --save y.chat") == 0
    path = tmp_path / "y.chat"
    with scripted() as model:
        terminals = [(ChatFiles(path, path), model.resume(path)) for _ in range(4)]

        def talk(number):
            files, chat = terminals[number]
            for _ in range(2):
                chat.send(str(number))
                files.autosave(chat, cache=False)

        with ThreadPoolExecutor(4) as pool:
            list(pool.map(talk, range(4)))
    files = sorted(tmp_path.iterdir())
    assert [file.name for file in files] == ["y-2.chat", "y-3.chat", "y-4.chat", "y.chat"]
    assert sorted(map(said, files)) == [["Start", n, n] for n in "0123"]
