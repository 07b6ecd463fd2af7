"""The terminal chat, with its keys typed into prompt_toolkit's own pipe."""

import signal

import pytest
from prompt_toolkit.application import create_app_session
from prompt_toolkit.input import create_pipe_input
from prompt_toolkit.output import DummyOutput

from tests.scripted import ScriptedModel, smol
from tokenmill.cli import interactive, terminal

CTRL_C, CTRL_D, ALT_ENTER = "\x03", "\x04", "\x1b\r"


@pytest.fixture
def model():
    with ScriptedModel("red green blue") as model:
        yield model


def converse(model, keys, save=None):
    """The prompts that these keys lead to."""
    with create_pipe_input() as typed, create_app_session(typed, DummyOutput()):
        typed.send_text(keys)
        interactive.Terminal(model.chat(system="Be brief."), "m", {}, False, save).converse()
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
    assert converse(model, "/help\r/quit\r") == [] and capsys.readouterr().err.count("/clear") == 2


def test_each_turn_is_saved_before_the_next(model, tmp_path):
    model.engine.layout = "scripted"
    converse(model, f"one\r{CTRL_D}", save=tmp_path / "chat")
    assert model.resume(tmp_path / "chat").messages[-1]["content"] == "red green blue"


def test_a_message_that_does_not_fit_leaves_the_chat_open(model, capsys):
    (prompt,) = converse(model, "1" * 600 + "\rshort\r/exit\r")
    assert "1" not in prompt and "prompt is too long" in capsys.readouterr().err


def test_ctrl_c_stops_the_answer_and_the_chat_goes_on(model, monkeypatch):
    def interrupt_once(text):
        monkeypatch.undo()
        signal.raise_signal(signal.SIGINT)
        model.runner.resume.set()

    model.runner.pause_at = 1
    monkeypatch.setattr(terminal, "print_text", interrupt_once)
    _, second = converse(model, f"one\rtwo\r{CTRL_D}")
    assert "one\nassistant\nred" in second and "blue" not in second
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


def test_reasoning_is_shown_apart(capsys):
    with ScriptedModel.agent("<think>hm</think>Yes") as model:
        converse(model, f"one\r{CTRL_D}")
    out, err = capsys.readouterr()
    assert out == "Yes\n" and "hm\n" in err
