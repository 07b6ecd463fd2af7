"""The control socket: how commands find and call the user's running server, and nothing else."""

import json
import os
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from multiprocessing import AuthenticationError
from multiprocessing.connection import Listener

import pytest

from tests.scripted import ScriptedModel
from tokenmill.cli.control import channel, find_servers, records
from tokenmill.cli.control.service import listening
from tokenmill.errors import TokenmillError
from tokenmill.server import Catalog, ModelSpec

URL = "http://127.0.0.1:1"
posix = pytest.mark.skipif(os.name != "posix", reason="needs Unix's file modes and locks")


@pytest.fixture(autouse=True)
def servers(tmp_path, monkeypatch):
    monkeypatch.setenv("TOKENMILL_SERVERS_DIR", str(tmp_path / "servers"))
    return tmp_path / "servers"


def leave_record(**changes):
    """Write a record as a killed server leaves it."""
    with records.published(records.Record("", "secret", URL, 1, "0")._replace(**changes)):
        (path,) = records.folder().iterdir()
        content = path.read_bytes()
    path.touch(0o600)
    path.write_bytes(content)
    return path


def test_a_running_server_lists_and_unloads_its_models(servers):
    with ScriptedModel("red") as model:
        catalog = Catalog([ModelSpec("a", lambda: model, lambda: model.info, ["b"])])
        catalog.pool.preload(catalog.named("a"), model)
        assert find_servers() == []
        with listening(catalog, URL):
            (server,) = find_servers()
            assert (server.url, server.pid) == (URL, os.getpid())
            (served,) = server.models()
            assert served[:3] == ("a", ["b"], "loaded") and served.ctx_size == model.ctx_size
            assert server.unload("b") and not model.alive and not server.unload("a")
            with pytest.raises(TokenmillError, match="no model is named 'c'"):
                server.unload("c")
        assert [*servers.iterdir()] == []
        with pytest.raises(TokenmillError, match="has stopped"):
            server.models()


@posix
def test_a_record_is_private_and_is_ignored_once_it_is_not(servers):
    with listening(Catalog([]), URL):
        (path,) = servers.iterdir()
        assert (servers.stat().st_mode & 0o777, path.stat().st_mode & 0o777) == (0o700, 0o600)
        path.chmod(0o640)
        assert find_servers() == []


def test_a_record_that_is_cut_off_or_of_another_version_is_ignored(servers):
    with listening(Catalog([]), URL):
        (path,) = servers.iterdir()
        whole = path.read_text()
        later = json.dumps(json.loads(whole) | {"version": records.VERSION + 1})
        for text in "", whole[:40], "[]", later, whole:
            path.write_text(text)
            assert len(find_servers()) == (text == whole)


@posix
def test_a_kill_while_the_record_is_written_leaves_nothing_behind(servers):
    program = """
import os
from tokenmill.cli.control import records
os.fsync = lambda _: os.kill(os.getpid(), 9)
records.published(records.Record("", "secret", "", 1, "0")).__enter__()
"""
    assert subprocess.run([sys.executable, "-c", program]).returncode == -signal.SIGKILL
    (partial,) = servers.iterdir()
    assert not [*records.read_all()]
    with listening(Catalog([]), URL):
        assert len(find_servers()) == 1 and not partial.exists()


def test_the_record_of_a_killed_server_is_removed():
    with Listener() as listener:
        address = listener.address
    path = leave_record(socket=address)
    assert find_servers() == [] and not path.exists()


@pytest.mark.parametrize("manner", ["silent", "chatty", "bluffing"])
def test_another_program_at_a_stale_address_is_sent_no_command_and_no_secret(manner, monkeypatch):
    monkeypatch.setattr(channel, "HANDSHAKE_SECONDS", 0.01 if manner == "silent" else 30)
    heard = []

    def impostor():
        with listener.accept() as connection, suppress(EOFError, OSError):
            if manner == "chatty":
                connection.send_bytes(b"HTTP/1.1 400 Bad Request")
            if manner == "bluffing":  # It welcomes any client, but cannot answer a challenge.
                connection.send_bytes(b"#CHALLENGE#" + bytes(20))
                heard.append(connection.recv_bytes())
                connection.send_bytes(b"#WELCOME#")
                heard.append(connection.recv_bytes())
                connection.send_bytes(bytes(16))
            while True:
                heard.append(connection.recv_bytes())

    with ExitStack() as stack:
        listener = stack.enter_context(Listener())
        (thread := threading.Thread(target=impostor)).start()
        stack.callback(thread.join)
        leave_record(socket=listener.address)
        assert find_servers() == []
    assert len(heard) == (3 if manner == "bluffing" else 0) and b"secret" not in b"".join(heard)


def test_one_clients_proof_does_not_pass_as_the_servers_with_another():
    with ThreadPoolExecutor() as pool, Listener() as listener:
        record = records.Record(listener.address, "secret", URL, 1, "0")
        connecting = pool.submit(channel.connect, record)
        with listener.accept() as first:
            first.send_bytes(b"#CHALLENGE#" + bytes(20))
            first.recv_bytes()
            first.send_bytes(b"#WELCOME#")
            pool.submit(channel.connect, record)
            with listener.accept() as second:
                second.send_bytes(first.recv_bytes())
                first.send_bytes(second.recv_bytes())
            with pytest.raises(AuthenticationError):
                connecting.result()


def test_a_client_without_the_secret_is_not_served(servers):
    with listening(Catalog([]), URL):
        (path,) = servers.iterdir()
        path.write_text(json.dumps(json.loads(path.read_text()) | {"secret": "guessed"}))
        assert find_servers() == []
