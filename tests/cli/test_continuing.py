"""The terminal chat's `/model`, and the last chat that `--continue` takes up."""

import json
import os
import re
import signal
import stat
import subprocess
import sys
from contextlib import closing
from pathlib import Path
from types import SimpleNamespace

import pexpect
import pytest

import tokenmill.library
from tests.cli.test_interactive import CTRL_D, type_into
from tests.cli.test_saving import scripted
from tests.scripted import SMOL, ScriptedRunner
from tokenmill import ModelError
from tokenmill.checkpoints import downloads
from tokenmill.checkpoints.model_names import ModelName
from tokenmill.cli import main
from tokenmill.cli.chat import last
from tokenmill.cli.chat.last import path as real_path


@pytest.fixture(autouse=True)
def loads(monkeypatch, tmp_path):
    """Each model that was loaded, with its name and options."""
    found = []

    def load(name, **options):
        assert not any(each.model.alive for each in found), "two models are in memory"
        if name == "org/absent":
            raise ModelError("there is no model org/absent")
        found.append(SimpleNamespace(**options | {"name": name, "model": scripted()}))
        return found[-1].model

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(tokenmill.library, "load", load)
    return found


def chat(line, *typed):
    return type_into(line.split(), "".join(f"{each}\r" for each in typed) + CTRL_D)


def kept():
    messages = json.loads(last.path().read_bytes())["chat"]["messages"]
    return [message["content"] for message in messages if message["role"] == "user"]


def test_continue_takes_up_the_model_and_settings_from_any_folder(loads, tmp_path, capsys):
    for name in "local", "adapter", "elsewhere":
        (tmp_path / name).mkdir()
    flags = "--weights q4 --lora adapter:0.5 --ctx-size 256 --system Brief"
    assert chat(f"local {flags}", "one", "/set top_k 7", "two", "three") == 0
    capsys.readouterr()
    os.chdir("elsewhere")
    assert chat("--continue --ctx-size 300", "four") == 0
    out, err = capsys.readouterr()
    assert out == "> two\nred green blue\n> three\nred green blue\nred green blue\n"
    assert "[2 earlier messages]" in err and kept() == ["one", "two", "three", "four"]
    first, second = loads
    assert (second.name, second.weights, second.ctx_size) == (str(tmp_path / "local"), "q4", 300)
    assert second.lora == {str(tmp_path / "adapter"): 0.5}
    assert second.model.prompt().startswith(first.model.prompt())
    assert second.model.requests[0].sampling.top_k == 7


@pytest.mark.parametrize(
    ("words", "name", "weights", "said"),
    [
        (["And then?"], "org/m", "q4", ["And then?"]),
        (["Why?"], "org/m", "q4", ["Why?"]),
        (["more"], "org/m", "q4", ["more"]),
        (["--seed", "1", "3.14"], "org/m", "q4", ["3.14"]),
        (["notes"], "org/m", "q4", ["notes"]),
        (["small"], "small", "auto", []),
        (["local"], "local", "auto", []),
        (["misspelt.gguf"], "misspelt.gguf", "auto", []),
        (["org/m", "more"], "org/m", "q4", ["more"]),
        (["org/other:Q8_0"], "org/other:Q8_0", "auto", []),
    ],
)
def test_continue_takes_a_prompt_or_another_model(loads, monkeypatch, words, name, weights, said):
    os.mkdir("notes")
    os.mkdir("local")
    Path("local/model.gguf").touch()
    on_disk = [SimpleNamespace(name="org/Small-1B")]
    monkeypatch.setattr("tokenmill.library.downloads.list_downloads", lambda: on_disk)
    assert chat("org/m --weights q4", "one") == type_into(["--continue", *words], CTRL_D) == 0
    assert (loads[-1].name, loads[-1].weights, kept()) == (name, weights, ["one", *said])


def test_a_word_before_continue_is_a_model(loads):
    assert chat("org/m", "one") == chat("misspelt --continue") == 0
    assert (loads[-1].name, kept()) == ("misspelt", ["one"])


@pytest.mark.parametrize("taken_up", ["--continue", "org/m --resume a"])
def test_a_flag_beats_the_saved_setting_that_it_competes_with(loads, monkeypatch, taken_up):
    monkeypatch.setattr(ScriptedRunner, "movable", True)
    assert chat("org/m --save a --regex red.*", "one") == 0
    flags = ["--context-shift", "--grammar", 'root ::= "red green blue"']
    keys = "".join(f"{str(number) * 70}\r" for number in range(10)) + CTRL_D
    assert type_into([*taken_up.split(), *flags], keys) == 0
    model = loads[-1].model
    assert model.requests[-1].context_shift and len(model.requests[-1].prompt) > model.ctx_size


def test_only_a_chat_that_is_meant_to_be_kept_replaces_the_last():
    assert chat("org/m", "one", "two", "/undo", "/clear", "/system Hi") == 0
    assert chat("org/m", "/set seed 1") == main(["run", "org/m", "a script's"]) == 0
    assert chat("org/m --no-remember", "secret") == chat("org/m --no-disk-cache", "secret") == 0
    assert kept() == ["one"]
    assert main(["run", "org/m", "asked for", "--remember"]) == 0 and kept() == ["asked for"]
    assert chat("--continue", "/undo") == 0 and kept() == []


@pytest.mark.skipif(os.name != "posix", reason="needs POSIX modes, owners and links")
def test_the_last_chat_is_its_users_alone(monkeypatch, tmp_path, capsys):
    monkeypatch.setenv("TOKENMILL_CACHE", str(tmp_path))
    monkeypatch.setattr(last, "path", real_path)
    last.path().parent.mkdir()
    last.path().symlink_to(elsewhere := tmp_path / "public")
    assert chat("org/m", "one") == 0 and not elsewhere.exists()
    ours = last.path()
    assert stat.S_IMODE(ours.stat().st_mode) == 0o600

    with monkeypatch.context() as other_user:
        other_user.setattr(last, "_user", lambda: os.geteuid() + 1)
        assert chat("--continue") == 1 and "no chat to continue" in capsys.readouterr().err
        os.link(ours, last.path())
        assert chat("--continue") == 1 and "another user's" in capsys.readouterr().err
    assert main(["cache", "clear", "chats"]) == 0 and not ours.exists()


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ('"version": 1', '"version": 2', "version 2"),
        ("}}", "", "damaged"),
        ('"lora": []', '"lora": 3', "damaged"),
        ('"weights"', '"save"', "damaged"),
        ('"role"', '"rule"', "damaged"),
    ],
)
def test_a_last_chat_that_cannot_be_read_is_refused(capsys, old, new, cause):
    assert chat("org/m", "one") == 0
    last.path().write_text(last.path().read_text().replace(old, new))
    assert chat("--continue") == 1 and cause in capsys.readouterr().err


def test_a_kill_while_it_is_written_leaves_the_last_chat_whole(killed):
    assert chat("org/m", "one") == 0
    program = """
import os, pathlib, sys, types
from tokenmill.cli.chat import last
last.path = lambda: pathlib.Path(sys.argv[1])
os.fsync = lambda _: os.kill(os.getpid(), 9)
last.write({}, types.SimpleNamespace(messages=[], settings={}))
"""
    ended = subprocess.run([sys.executable, "-c", program, last.path()])
    assert ended.returncode == killed
    assert chat("--continue", "two") == 0 and kept() == ["one", "two"]
    assert [*last.path().parent.iterdir()] == [last.path()]


def test_a_folder_that_cannot_be_written_costs_one_note(monkeypatch, tmp_path, capsys):
    (tmp_path / "file").touch()
    monkeypatch.setattr(last, "path", lambda: tmp_path / "file" / "last")
    assert chat("org/m", "one", "two") == 0
    out, err = capsys.readouterr()
    assert out.count("red") == 2 and err.count("not kept for --continue") == 1


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("", "give a MODEL"),
        ("--continue --raw", "--raw leaves out"),
        ("--continue --resume a", "give only one"),
        ("--continue --save a", "would write over it"),
    ],
)
def test_flags_that_clash_are_refused(capsys, line, cause):
    assert chat("org/m --save a", "one") == 0
    assert chat(line) == 1 and cause in capsys.readouterr().err


def test_model_carries_the_chat_over_and_survives_a_bad_name(loads, capsys):
    typed = (
        "one",
        "/model org/absent",
        "/model org/other",
        "two",
        "/model org/m",
        "/model org/other",
    )
    assert chat("org/m --lora adapter --weights q4 --top-k 7", *typed) == 0
    assert "no model org/absent" in capsys.readouterr().err
    found = [(each.name, bool(each.lora), each.weights) for each in loads]
    assert found == [
        ("org/m", True, "q4"),
        *[("org/m", True, "q4"), ("org/other", False, "q4")] * 2,
    ]
    other = loads[2].model
    assert other.prompt().startswith(loads[0].model.prompt() + "red green blue")
    assert other.requests[0].sampling.top_k == 7
    assert chat("--continue") == 0 and (loads[-1].name, loads[-1].lora) == ("org/other", None)


def test_a_short_name_is_kept_as_the_model_that_it_meant(loads, monkeypatch):
    meant = SimpleNamespace(hub_name=ModelName("org", "small-1B", None, "Q8_0"))
    with monkeypatch.context() as on_disk:
        on_disk.setattr(downloads, "scan", lambda families: [])
        on_disk.setattr(downloads, "find", lambda name, models: meant)
        assert chat("small", "one") == 0
    assert chat("--continue") == 0 and loads[-1].name == "org/small-1B:Q8_0"


@pytest.mark.skipif(os.name != "posix", reason="needs /dev/fd")
def test_a_template_from_a_pipe_is_kept(loads):
    reader, writer = os.pipe()
    with open(reader), open(writer, "w") as pipe:
        pipe.write("chatml")
        pipe.close()
        assert chat(f"org/m --chat-template-file /dev/fd/{reader}", "one") == 0
    assert chat("--continue") == 0 and [each.chat_template for each in loads] == ["chatml"] * 2


@pytest.mark.parametrize("flag", ["", "--no-truncate"])
def test_a_long_chat_leaves_out_old_turns_and_says_so(loads, capsys, flag):
    messages = [str(number) * 70 for number in range(10)]
    assert chat(f"org/m --system Brief {flag}", *messages) == 0
    err, model = capsys.readouterr().err, loads[0].model
    if flag:
        assert "prompt is too long" in err and "no longer sees" not in err and "/undo" in err
        return
    assert kept() == messages and "error" not in err
    assert "Brief" in model.prompt() and messages[0] not in model.prompt()
    starts = {tuple(request.prompt[:16]) for request in model.requests}
    notes = re.findall(r"no longer sees (\d+) old messages", err)
    assert 1 <= len(notes) == len(starts) - 1 < 5
    assert int(notes[-1]) == 2 * sum(message not in model.prompt() for message in messages)
    assert main(["run", "--continue", "And now?"]) == 0
    assert "no longer sees" in capsys.readouterr().err


def test_version_1_keeps_opening(loads):
    last.path().write_text("""{"version": 1, "model": "org/m", "flags": {"weights": "q4",
        "ctx_size": null, "kv_type": "auto", "lora": [], "mmproj": null, "chat_template": null},
        "chat": {"messages": [{"role": "user", "content": "one"}, {"role": "assistant",
        "content": "1"}], "settings": {"top_k": 7, "truncate": true}, "started": 1800000000.5}}""")
    assert chat("--continue", "two") == 0 and kept() == ["one", "two"]
    assert (loads[0].weights, loads[0].model.requests[0].sampling.top_k) == ("q4", 7)


@pytest.mark.large
def test_a_real_model_in_a_pseudo_terminal(tmp_path):
    def start(*words):
        command = ["-m", "tokenmill", "run", *words, "--threads", "1"]
        own = os.environ | {"TOKENMILL_CACHE": str(tmp_path), "TERM": "xterm"}
        terminal = pexpect.spawn(sys.executable, command, env=own, encoding="utf-8", timeout=300)
        return closing(terminal)

    def enter(terminal, keys):
        terminal.expect_exact("\x1b[?2004h")  # The prompt turns bracketed paste on.
        terminal.send(keys)

    with start(SMOL, "--temperature", "0", "--ignore-eos", "--no-markdown") as terminal:
        enter(terminal, "What is the capital of France?\r")
        terminal.expect_exact("Paris")
        terminal.sendintr()
        enter(terminal, "/stats\r")
        terminal.expect_exact("tokens/s")
        terminal.kill(signal.SIGKILL)
    with start("--continue") as terminal:
        terminal.expect_exact("Paris")
        enter(terminal, "/undo\r")
        terminal.expect_exact("Took back: What is the capital of France?")
        enter(terminal, CTRL_D)
        terminal.expect(pexpect.EOF)
        assert terminal.wait() == 0
