"""The terminal chat, with its keys typed into prompt_toolkit's own pipe."""

import signal
from unittest.mock import patch

import pytest
from prompt_toolkit.application import create_app_session
from prompt_toolkit.input import create_pipe_input
from prompt_toolkit.output import DummyOutput

import tokenmill.library
from tests.cli.test_saving import said, scripted
from tests.scripted import ScriptedModel, smol
from tokenmill.cli import main, standard_input, terminal

CTRL_C, CTRL_D, ALT_ENTER = "\x03", "\x04", "\x1b\r"


@pytest.fixture
def model():
    with scripted() as model:
        yield model


def type_into(words, keys):
    """Runs `tokenmill run` as on a terminal, and returns its exit code."""
    with (
        create_pipe_input() as typed,
        create_app_session(typed, DummyOutput()),
        patch.object(standard_input, "is_terminal", lambda: True),
    ):
        typed.send_text(keys)
        return main(["run", *words])


def converse(model, keys, save=None):
    """The prompts that these keys lead to. The model stays open."""
    words = ["org/m", "--system", "Be brief.", *(["--save", str(save)] if save else [])]
    with patch.object(tokenmill.library, "load", return_value=model), patch.object(model, "close"):
        assert type_into(words, keys) == 0
    return [smol().tokenizer.decode(request.prompt) for request in model.requests]


def test_turns_build_on_each_other_until_clear(model, capsys):
    keys = f"one\rdropped{CTRL_C}two{ALT_ENTER}lines\r/clear\rthree\r{CTRL_D}"
    _, second, third = converse(model, keys)
    assert second.endswith("one\nassistant\nred green blue\nuser\ntwo\nlines\nassistant\n")
    assert third == "system\nBe brief.\nuser\nthree\nassistant\n"
    assert capsys.readouterr().out == "red green blue\n" * 3


def test_an_empty_line_continues_the_answer(model):
    _, second = converse(model, f"one\r\r{CTRL_D}")
    assert second.endswith("one\nassistant\nred green blue")


def test_a_command_that_fails_leaves_the_chat_open(model, capsys):
    (prompt,) = converse(model, f"\r/image absent.png\r/save\r/usr/bin is what?\r{CTRL_D}")
    assert "/usr/bin is what?" in prompt and capsys.readouterr().err.count("error: ") == 3


def test_help_is_no_message(model, capsys):
    assert converse(model, "/help\r/quit\r") == [] and capsys.readouterr().err.count("/clear") == 1


def test_each_turn_is_saved_before_the_next(model, tmp_path):
    converse(model, f"one\r{CTRL_D}", save=tmp_path / "chat")
    assert model.resume(tmp_path / "chat").messages[-1]["content"] == "red green blue"


def test_clear_leaves_the_saved_chat_as_it_is(model, tmp_path):
    converse(model, f"one\r/clear\rtwo\rthree\r/clear\r{CTRL_D}", save=tmp_path / "y.chat")
    found = {path.name: said(path) for path in tmp_path.iterdir()}
    assert found == {"y.chat": ["one"], "y-2.chat": ["two", "three"]}


def test_save_writes_over_this_chats_own_file_only(model, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "notes").write_text("Dear diary")
    keys = "one\r/save notes\r/save 'a b'\rtwo\r/save a\\ b\r/clear\rthree\r/save a b\r"
    converse(model, keys + CTRL_D)
    assert (tmp_path / "notes").read_text() == "Dear diary" and said("a b") == ["one", "two"]
    assert capsys.readouterr().err.count("is not this chat's file") == 2


def test_set_changes_the_next_turns_and_is_saved(model, tmp_path):
    keys = "one\r/set parameter temperature 0.1\r/SET parameter num_predict 2\r"
    keys += '/set system """Be kind."""\rtwo\r/set parameter top_k 7\r'
    _, second = converse(model, keys + CTRL_D, save=tmp_path / "chat")
    assert second.startswith("system\nBe kind.\nuser\none\n") and "/set" not in second
    model.resume(tmp_path / "chat").send("three")
    found = [(r.sampling.temperature, r.max_tokens, r.sampling.top_k) for r in model.requests]
    assert found[0][0] != 0.1 and found[1:] == [(0.1, 2, 40), (0.1, 2, 7)]


def test_set_reads_ollamas_values_as_ollama_does(model):
    keys = '/set parameter num_predict 0\r/set parameter stop User: "the end"\rHi\r'
    converse(model, keys + CTRL_D)
    (request,) = model.requests
    assert request.max_tokens is None and [*request.stop] == ["User:", "the end"]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ('/set system """Be', "is not closed"),
        ("/show info", "unknown command /show"),
        ("  /load llama3", "unknown command /load"),
        ("/temperature=0.1", "unknown command"),
        ("/no_think Hi", "//no_think sends it as text"),
        ("/clear all", "type /clear alone"),
        ("/undo 2", "type /undo alone"),
        ("/undo", "no message from the user"),
        ("/retry", "no message to answer"),
        ("/set history", "/set NAME VALUE"),
        ("/set parameter temperature", "/set NAME VALUE"),
        ("/set parameter temperature hot", "'hot' is not a valid number"),
        ("/set parameter top_p 2", "top_p"),
        ("/set parameter num_gpu 8", "num_gpu: unknown parameter"),
        ("/set parameter num_ctx 8192", "--continue --ctx-size N"),
    ],
)
def test_a_command_is_never_sent_to_the_model(model, capsys, line, cause):
    (prompt,) = converse(model, f"{line}\rHi\r{CTRL_D}")
    assert prompt == "system\nBe brief.\nuser\nHi\nassistant\n"
    assert cause in capsys.readouterr().err


@pytest.mark.parametrize("text", ["/usr/bin/x", "/a.txt is?", "/* C */", "// C", "//host/share"])
def test_text_may_start_with_a_slash(model, text):
    first, second = converse(model, f"{text}\r//set it up\r{CTRL_D}")
    assert f"user\n{text}\n" in first and "user\n/set it up\n" in second


def test_files_that_a_failed_turn_drops_are_mentioned(model, capsys):
    (prompt,) = converse(model, f"/image {__file__}\rWhat?\rHi\r{CTRL_D}")
    assert "What?" not in prompt and "add them again" in capsys.readouterr().err


def test_a_message_that_does_not_fit_leaves_the_chat_open(model, capsys):
    (prompt,) = converse(model, "1" * 600 + "\rshort\r/exit\r")
    assert "1" not in prompt and "prompt is too long" in (err := capsys.readouterr().err)
    assert "Shorten the message." in err and "/undo" not in err


def test_set_turns_truncation_off_and_on(model, capsys):
    turns = "".join(f"{str(number) * 70}\r" for number in range(10))
    *_, last = converse(model, f"/set truncate false\r{turns}/set truncate true\rHi\r{CTRL_D}")
    assert "make room with /undo" in capsys.readouterr().err
    assert "Hi" in last and "0" * 70 not in last


def test_retry_sends_a_message_that_failed_and_keeps_the_answer_before_it(model):
    _, second, again = converse(model, f"one\r/image {__file__}\rtwo\r/retry\r/retry\r{CTRL_D}")
    assert second == again and second.endswith("red green blue\nuser\ntwo\nassistant\n")


def test_ctrl_c_stops_the_answer_and_the_chat_goes_on(model, monkeypatch):
    def interrupt_once(text):
        terminal.print_text = print_text
        signal.raise_signal(signal.SIGINT)
        model.runner.resume.set()

    model.runner.pause_at, print_text = 1, terminal.print_text
    monkeypatch.setattr(terminal, "print_text", interrupt_once)
    _, second = converse(model, f"one\rtwo\r{CTRL_D}")
    assert "one\nassistant\nred" in second and "blue" not in second
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


def test_reasoning_is_shown_apart(capsys):
    with ScriptedModel.agent("<think>hm</think>Yes") as model:
        converse(model, f"one\r{CTRL_D}")
    out, err = capsys.readouterr()
    assert out == "Yes\n" and "hm\n" in err


def test_undo_and_retry_change_the_chat_and_its_file(model, tmp_path, capsys):
    _, second, again, third = converse(model, f"one\rtwo\r/retry\r/undo\rthree\r{CTRL_D}")
    assert again == second and third == second.replace("two", "three")
    assert "Took back: two" in (err := capsys.readouterr().err) and "same answer" not in err
    converse(model, f"/set seed 1\rone\r/retry\r/undo\r{CTRL_D}", save=tmp_path / "chat")
    assert said(tmp_path / "chat") == [] and "same answer" in capsys.readouterr().err


def test_system_shows_changes_and_removes_the_system_prompt(model, capsys):
    keys = f'/system\r/system Be{ALT_ENTER}kind.\rone\r/system ""\r/system\rtwo\r{CTRL_D}'
    first, second = converse(model, keys)
    assert first.startswith("system\nBe\nkind.\nuser") and "kind" not in second
    assert "\nBe brief.\n" in (err := capsys.readouterr().err) and "No system prompt" in err


def test_set_shows_settings_and_takes_them_back(model, capsys):
    keys = "/set top_k 7\r/set stop a\rone\r/set\r/set top_k default\r/set stop DEFAULT\rtwo\r"
    converse(model, keys + CTRL_D)
    assert [(r.sampling.top_k, len(r.stop)) for r in model.requests] == [(7, 1), (40, 0)]
    assert "\ntop_k 7\nstop ['a']\n" in capsys.readouterr().err


def test_speeds_are_shown_only_on_request(model, capsys):
    converse(model, f"one\r/stats\r/set verbose\rtwo\r/set quiet\rthree\r{CTRL_D}")
    first, second = (line for line in capsys.readouterr().err.split("\n") if "tokens/s" in line)
    lengths = [len(request.prompt) for request in model.requests]
    assert first.startswith(f"[prompt: {lengths[0]} tokens, 0 cached")
    assert "answer: 4 tokens" in second and second.endswith(f"{lengths[1] + 4} of 512]")
