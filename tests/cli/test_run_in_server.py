"""`tokenmill run` on the model of a running server: the same answers, or else its own copy."""

import asyncio
import os
import shutil
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from unittest.mock import patch

import pytest

import tokenmill
from tests import tiny
from tests.cli.test_interactive import CTRL_D, type_into
from tests.scripted import PATIENCE, ScriptedModel, eventually
from tokenmill.cli import main, run, serve
from tokenmill.cli.control import find_servers
from tokenmill.cli.control.remote_chat import RemoteChat, find_model
from tokenmill.cli.control.service import listening
from tokenmill.cli.flags import Parser
from tokenmill.cli.served_models import make_catalog
from tokenmill.errors import EngineError

SAMPLED = ["--seed", "1", "--max-tokens", "6", "--ignore-eos"]


@pytest.fixture(scope="module")
def gguf(tmp_path_factory):
    folder = tiny.write_folder(tmp_path_factory.mktemp("tiny"))
    return str(tiny.write_gguf(folder, tmp_path_factory.mktemp("gguf") / "tiny.gguf", "Q8_0"))


@pytest.fixture(autouse=True)
def own_loads(tmp_path, monkeypatch):
    """The models that `run` has loaded itself."""
    monkeypatch.setenv("TOKENMILL_SERVERS_DIR", str(tmp_path / "servers"))
    monkeypatch.setenv("TOKENMILL_DEVICE", "cpu")
    monkeypatch.setenv("TOKENMILL_THREADS", "1")
    with patch.object(run, "load_model", wraps=run.load_model) as load_model:
        yield load_model


@pytest.fixture
def scripted(monkeypatch):
    """Every load gives a model that answers "red green", with the keywords in this dictionary."""
    keywords = {"name": "tiny"}
    monkeypatch.setattr(
        "tokenmill.library.load", lambda *_, **__: ScriptedModel("red green", **keywords)
    )
    return keywords


def parsed(command, *words):
    command.add_arguments(parser := Parser())
    return parser.parse_args([*map(str, words)])


@contextmanager
def server(*words):
    catalog = make_catalog(parsed(serve, *words))
    try:
        catalog.start()
        with listening(catalog, "http://127.0.0.1:1"):
            yield catalog
    finally:
        asyncio.run(catalog.close())


def test_answers_and_saved_chats_equal_those_of_its_own_copy(
    gguf, own_loads, capsys, tmp_path, monkeypatch
):
    def session(name):
        keys = "one\r\r/system Be brief.\rtwo\r/undo\rthree\r/set seed 2\r/retry\r/set top_p 7\r"
        keys += f"/model {gguf}\rfour\r{CTRL_D}"
        assert type_into([gguf, *SAMPLED, "--save", name], keys) == 0
        assert main(["run", gguf, "five", "--resume", name]) == 0
        assert type_into(["--continue"], f"/retry\r{CTRL_D}") == 0
        assert main(["run", gguf, "Once", "--raw", *SAMPLED]) == 0
        assert main(["run", gguf, "six", "--seed", "1", "--regex", "[ab]{5}"]) == 0
        assert main(["run", gguf, "seven", "--regex", "("]) == 1
        return capsys.readouterr()

    monkeypatch.chdir(tmp_path)
    alone = session("alone")
    own_loads.reset_mock()
    with server(gguf, "--truncate") as catalog:
        assert session("served") == alone and len(alone.out) > 40 and not own_loads.called
        assert catalog.traffic.totals()[0]["tiny", "", "200"] == 10
    with tokenmill.load(gguf, threads=1, device="cpu") as model:
        served = model.resume("served")
        assert served.send("more").usage.cached_tokens > 40
        assert served.messages[:-2] == model.resume("alone").messages


@pytest.mark.parametrize(
    ("server_flags", "run_flags", "is_used"),
    [
        ("--threads 2 --no-speculate --api-key k", "--temperature 0", True),
        ("--ctx-size 300 --weights int8", "--ctx-size 300 --weights q8", True),
        ("--temp 0.5", "", False),
        ("--ctx-size 300", "", False),
        ("--chat-template chatml", "", False),
        ("--lora a", "--lora a", False),
        ("", "--kv-type q8", False),
        ("", "--weights q4", False),
        ("", "--no-disk-cache", False),
        ("", "--threads 1", False),
        ("", "--embed", False),
        ("", "--no-use-server", False),
    ],
)
def test_it_is_used_only_if_the_flags_agree(gguf, scripted, server_flags, run_flags, is_used):
    with server(gguf, *server_flags.split()):
        model = find_model(gguf, parsed(run, gguf, *run_flags.split()))
        assert (model is not None) == is_used
        if model:
            model.close()


def test_another_file_or_a_replaced_one_is_not_taken_for_the_loaded_one(gguf, scripted, tmp_path):
    copy = shutil.copy(gguf, tmp_path / "tiny.gguf")
    with server(copy):
        assert find_model(gguf, parsed(run, gguf)) is None
        os.utime(copy, (1, 1))
        assert find_model(str(copy), parsed(run, copy)) is None


@pytest.mark.parametrize("autoload", [True, False])
def test_the_server_loads_on_demand_if_it_may(gguf, scripted, own_loads, autoload):
    flags = [] if autoload else ["--no-models-autoload"]
    with server("--models-dir", os.path.dirname(gguf), *flags) as catalog:
        assert main(["run", gguf, "Hi"]) == 0
        assert (catalog.named("tiny").status == "loaded") == autoload != own_loads.called


def test_a_server_that_is_starting_is_waited_for_only_if_it_will_have_the_model(
    gguf, scripted, tmp_path
):
    other = shutil.copy(gguf, tmp_path / "other.gguf")
    catalog = make_catalog(parsed(serve, gguf))
    with ThreadPoolExecutor() as pool, ExitStack() as stack:
        stack.callback(lambda: asyncio.run(catalog.close()))
        stack.enter_context(listening(catalog, "http://127.0.0.1:1"))
        waiting = pool.submit(find_model, gguf, parsed(run, gguf))
        assert pool.submit(find_model, str(other), parsed(run, other)).result(PATIENCE) is None
        assert not waiting.done()
        catalog.start()
        waiting.result(PATIENCE).close()


def test_a_chat_outlives_an_unload_and_a_restart(gguf, scripted):
    with ExitStack() as stack:
        with server(gguf):
            model = find_model(gguf, parsed(run, gguf))
            stack.callback(model.close)
            (chat := model.chat()).send("one")
            assert find_servers()[0].unload("tiny")  # An open chat does not hold the model.
            chat.send("two")
        with pytest.raises(EngineError):
            chat.send("lost")
        with server(gguf):
            chat.send("three")
    assert [message["content"] for message in chat.messages[::2]] == ["one", "two", "three"]


def test_http_clients_do_not_share_the_terminals_cache(gguf, scripted):
    with server(gguf) as catalog:
        assert main(["run", gguf, "A secret"]) == 0
        answer = catalog.named("tiny").model.generate([{"role": "user", "content": "A secret"}])
        assert answer.usage.cached_tokens == 0


def test_a_prompt_beyond_the_servers_context_gets_its_own_copy(gguf, scripted, own_loads, capsys):
    scripted["context"] = 64
    with server(gguf):
        scripted["context"] = 512
        assert main(["run", gguf, "word " * 100]) == 0
    assert own_loads.called and capsys.readouterr().out == "red green\n"


def test_ctrl_c_stops_the_answer_and_the_chat_keeps_its_start(gguf, scripted, tmp_path):
    scripted |= {"ends": False, "context": 2**24, "pages": 2**19}
    send = RemoteChat.send

    def interrupted(chat, text, *, on_token, **options):
        def on_each(token):
            if token.step == 2:
                signal.raise_signal(signal.SIGINT)
            return on_token(token)

        return send(chat, text, on_token=on_each, **options)

    with server(gguf) as catalog, patch.object(RemoteChat, "send", interrupted):
        assert main(["run", gguf, "Hi", "--save", str(tmp_path / "chat")]) == 130
        (model := catalog.named("tiny").model).wait_until_idle()
        assert model.resume(tmp_path / "chat").messages[-1]["content"].startswith("red greenred")


def test_a_terminal_that_stops_reading_does_not_hold_the_model(gguf, scripted):
    scripted |= {"ends": False, "context": 4096}
    reading = threading.Event()
    with server(gguf) as catalog:
        model, entry = find_model(gguf, parsed(run, gguf)), catalog.named("tiny")
        options = {"max_tokens": 2000, "on_token": lambda _: reading.wait(PATIENCE)}
        (turn := threading.Thread(target=model.chat().send, args=["Hi"], kwargs=options)).start()
        eventually(lambda: entry.model.runner.steps >= 2000 and not entry.instance.users)
        reading.set()
        turn.join()
        model.close()
