"""The commands: in this process where the model is scripted, and else as real processes."""

import os
import re
import signal
import socket
import subprocess
import sys
from pathlib import Path

import openai
import pytest

import tokenmill.library
from tests import tiny
from tests.chat.families import speaking
from tests.scripted import HI, PATIENCE, SMOL, ScriptedModel, encode, eventually, smol
from tokenmill.cli import main
from tokenmill.engine import Sampling
from tokenmill.options.loading import resolve_load_options

TOKENMILL = [sys.executable, "-m", "tokenmill"]


@pytest.fixture(scope="module")
def gguf(tmp_path_factory):
    folder = tiny.write_folder(tmp_path_factory.mktemp("tiny"))
    return str(tiny.write_gguf(folder, tmp_path_factory.mktemp("gguf") / "tiny.gguf", "Q8_0"))


@pytest.fixture
def model(monkeypatch):
    """What any name loads. `loaded_with` has the options that it was loaded with."""
    with ScriptedModel("red green blue") as model:

        def load(name, **options):
            model.loaded_with = options
            return model

        monkeypatch.setattr(tokenmill.library, "load", load)
        yield model


def prompt_of(model):
    return smol().tokenizer.decode(model.requests[0].prompt)


def test_run_prints_the_answer_and_nothing_else(model, capsys):
    assert main(["run", "m", "--system", "Be brief.", "Hi"]) == 0
    assert capsys.readouterr() == ("red green blue\n", "")
    assert prompt_of(model) == "system\nBe brief.\nuser\nHi\nassistant\n"


def test_a_piped_prompt_may_have_a_bom_and_crlf(model, pipe):
    pipe("\ufeffcafé\r\nbar".encode())
    assert main(["run", "m", "--raw"]) == 0
    assert list(model.requests[0].prompt) == encode("café\nbar")


def test_flags_reach_the_library(model, capsys):
    flags = "--weights q4 --ctx-size 99 --threads 3 --device cpu --kv-type q8 --draft d"
    flags += " --no-speculate --temperature 1 --top-k 7 --top-p .5 --min-p .25 --seed 3"
    flags += " --max-tokens 9 --stop x --stop blue --ignore-eos"
    assert main(["run", "m", "Hi", *flags.split()]) == 0
    wanted = {"weights": "q4", "ctx_size": 99, "threads": 3, "device": "cpu", "kv_type": "q8"}
    wanted |= {"draft": "d", "speculate": False}
    assert resolve_load_options(model.loaded_with) == resolve_load_options(wanted)
    request = model.requests[0]
    assert request.sampling == Sampling(1, 7, 0.5, 0.25, 3)
    assert (request.max_tokens, request.stop, request.ignore_eos) == (9, ("x", "blue"), True)


def test_a_variable_stands_in_for_its_flag_and_loses_to_it(model, monkeypatch):
    variables = {"CTX_SIZE": "99", "SPECULATE": "0", "STOP": "blue", "THREADS": "x", "RAW": "true"}
    for name, value in variables.items():
        monkeypatch.setenv(f"TOKENMILL_{name}", value)
    assert main(["run", "m", "Hi", "--threads", "3", "--no-raw"]) == 0
    options = model.loaded_with
    assert (options["ctx_size"], options["speculate"], options["threads"]) == (99, False, 3)
    assert (model.requests[0].stop, len(model.requests[0].prompt)) == (("blue",), 31)


def test_an_empty_variable_is_unset(model, monkeypatch):
    for name in "CTX_SIZE", "SPECULATE", "STOP", "SYSTEM_FILE", "SAVE", "DRAFT", "DEVICE", "LORA":
        monkeypatch.setenv(f"TOKENMILL_{name}", "")
    assert main(["run", "m", "Hi", "--seed", "-1"]) == 0
    wanted = {"ctx_size": None, "speculate": True, "draft": None, "device": "auto", "lora": None}
    assert model.loaded_with.items() >= wanted.items()
    assert (model.requests[0].stop, model.requests[0].sampling.seed) == ((), None)


def test_an_answer_cannot_command_the_terminal(monkeypatch, capsys):
    monkeypatch.setattr(tokenmill.library, "load", lambda *_, **__: ScriptedModel("a\x1b[2J\tb"))
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    assert main(["run", "m", "Hi", "--no-markdown"]) == 0
    assert capsys.readouterr().out == "a[2J\tb\n"


@pytest.mark.parametrize(
    ("family", "output"),
    [
        ("hermes", "<think>\nhm\n</think>\n\nYes"),
        (
            "harmony",
            "<|channel|>analysis<|message|>hm<|end|><|start|>assistant<|channel|>final<|message|>Yes",
        ),
    ],
)
def test_reasoning_goes_to_stderr(monkeypatch, capsys, family, output):
    monkeypatch.setattr(tokenmill.library, "load", lambda *_, **__: speaking(family, output))
    assert main(["run", "m", "Hi"]) == 0
    assert capsys.readouterr() == ("Yes\n", "hm\n\n")


def test_thinking_can_be_turned_off(monkeypatch):
    model = ScriptedModel.agent("Yes")
    monkeypatch.setattr(tokenmill.library, "load", lambda *_, **__: model)
    assert main(["run", "m", "Hi", "--no-thinking"]) == 0
    assert model.prompt().endswith("<think></think>")


def test_a_template_file_may_have_a_bom_and_crlf(model, tmp_path):
    source = "{% for m in messages %}\n{{ m.content + '\n' }}\n{% endfor %}"
    (path := tmp_path / "t.jinja").write_bytes(("\ufeff" + source.replace("\n", "\r\n")).encode())
    assert main(["run", "m", "Hi", "--chat-template-file", str(path)]) == 0
    assert model.loaded_with["chat_template"] == source


def test_a_full_context_is_mentioned(model, capsys):
    assert main(["run", "m", "Hi", "--ignore-eos"]) == 0
    assert "512 tokens is full" in capsys.readouterr().err


def assert_refused(capsys, argv, cause):
    capsys.readouterr()
    assert main(argv) == 1
    out, err = capsys.readouterr()
    assert out == "" and re.fullmatch(r"error: .*\n", err) and cause in err


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("", "COMMAND"),
        ("dance", "dance"),
        ("run MODEL Hi --chat-template lama3", "Jinja source"),
        ("run MODEL Hi --chat-template {{", "template is invalid"),
        ("run MODEL Hi --chat-template-file absent.jinja", "cannot read absent.jinja"),
        ("run MODEL Hi --chat-template a --chat-template-file b", "together"),
        ("run", "MODEL"),
        ("run MODEL Hi --shoe-size 4", "--shoe-size"),
        ("run MODEL Hi --weights q3", "q3"),
        ("run MODEL Hi --threads 0", "--threads"),
        ("run MODEL Hi --ctx-size many", "--ctx-size"),
        ("run MODEL Hi --device cuda:99", "cuda:99"),
        ("run MODEL Hi --temperature hot", "--temperature"),
        ("run MODEL Hi --top-p 2", "top_p"),
        ("run MODEL Hi --ctx-size 4", "prompt is too long"),
        ("run MODEL Hi --raw --system x", "--system"),
        ("run MODEL", "empty"),
        ("run ./absent.gguf Hi", "absent.gguf"),
        ("serve ./absent.gguf --port 0", "absent.gguf"),
        ("serve MODEL MODEL --port 0", "two models"),
        ("serve MODEL --port 70000", "--port"),
        ("serve MODEL --api-key=", "--api-key"),
    ],
)
def test_a_users_error_is_one_line_and_exit_code_1(gguf, capsys, line, cause):
    assert_refused(capsys, [gguf if word == "MODEL" else word for word in line.split()], cause)


@pytest.mark.parametrize("name", ["WEIGHTS", "THREADS", "SPECULATE", "TEMPERATURE"])
def test_a_bad_variable_is_named(capsys, monkeypatch, name):
    monkeypatch.setenv(f"TOKENMILL_{name}", "plenty")
    assert_refused(capsys, ["run", "m", "Hi"], f"TOKENMILL_{name}: 'plenty'")


def test_damaged_and_unsupported_models_are_named(gguf, tmp_path, capsys):
    cut = tmp_path / "cut.gguf"
    cut.write_bytes(Path(gguf).read_bytes()[:-999])
    assert_refused(capsys, ["run", str(cut), "Hi"], "cut.gguf")
    config = tiny.write_folder(tmp_path / "other") / "config.json"
    config.write_text(config.read_text().replace('"llama"', '"alpaca"'))
    assert_refused(capsys, ["run", str(config.parent), "Hi"], "alpaca")


def test_a_model_without_a_template_points_to_raw(model, capsys):
    model.chat_template = None
    assert_refused(capsys, ["run", "m", "Hi"], "--raw")


def test_a_busy_port_is_refused_before_loading(capsys):
    with socket.create_server(("127.0.0.1", 0)) as busy:
        port = str(busy.getsockname()[1])
        assert_refused(capsys, ["serve", "./absent.gguf", "--port", port], f"port {port}")


@pytest.mark.words
def test_a_real_model_answers_a_pipe():
    command = [*TOKENMILL, "run", SMOL, "--temperature", "0", "--max-tokens", "16"]
    done = subprocess.run(command, input=b"What is the capital of France?", capture_output=True)
    assert done.returncode == 0 and b"Paris" in done.stdout


def test_a_warm_run_imports_no_heavy_library(gguf):
    command = [sys.executable, "-X", "importtime", *TOKENMILL[1:], "run", gguf, "Hi"]
    command += ["--no-stdin"]
    for _ in range(2):
        done = subprocess.run([*command, "--max-tokens", "1"], capture_output=True, check=True)
    imported = set(re.findall(r"\| +(\w+)", done.stderr.decode()))
    heavy = {"gguf", "huggingface_hub", "prompt_toolkit", "pydantic", "rich", "starlette", "torch"}
    assert "numpy" in imported and not imported & (heavy | {"asyncio"})


def test_a_reader_that_leaves_causes_no_traceback(gguf):
    read, write = os.pipe()
    os.close(read)
    command = [*TOKENMILL, "run", gguf, "Hi", "--no-stdin"]
    done = subprocess.run(command, stdout=write, stderr=subprocess.PIPE)
    os.close(write)
    assert (done.returncode, done.stderr) == (141, b"")


@pytest.mark.skipif(sys.platform != "win32", reason="only Windows gives pipes a code page")
def test_a_pipe_gets_utf_8(gguf):
    command = [*TOKENMILL, "run", gguf, "--grammar", 'root ::= "日本"']
    done = subprocess.run(command, input=b"Hi", capture_output=True)
    assert done.stdout.decode().strip() == "日本", done.stderr


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_serve_answers_sleeps_when_idle_and_stops_on_ctrl_c(gguf):
    command = [*TOKENMILL, "serve", gguf, "--port", "0"]
    env = os.environ | {"TOKENMILL_API_KEY": "key"}
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, env=env) as server:
        try:
            url = next(line.split()[-1] for line in server.stderr if "Listening on" in line)
            with openai.OpenAI(base_url=f"{url}/v1", api_key="key") as client:
                options = {"model": "any", "messages": HI, "extra_body": {"ignore_eos": True}}
                reply = client.chat.completions.create(max_tokens=3, **options)
                assert reply.usage.completion_tokens == 3
                with pytest.raises(openai.AuthenticationError):
                    client.with_options(api_key="other").chat.completions.create(**options)

            def no_thread_runs():
                def snapshot():
                    return [
                        p.read_text() for p in Path(f"/proc/{server.pid}").glob("task/*/schedstat")
                    ]

                before = snapshot()
                with pytest.raises(subprocess.TimeoutExpired):
                    server.wait(0.5)
                return before and before == snapshot()

            eventually(no_thread_runs)
            server.send_signal(signal.SIGINT)
            assert server.wait(PATIENCE) == 130
            _model, _ready, *requests = server.stderr
            assert [line.split()[5] for line in requests] == ["200", "401"]
        finally:
            server.kill()
