"""What an operator relies on: the limit on requests, draining, health and the log."""

import json
import logging
import re
import signal
import socket
from contextlib import closing

import pytest

from tests.scripted import HI, PATIENCE, ScriptedModel, eventually
from tokenmill.server.middleware.uploads import MAX_BODY_BYTES
from tokenmill.server.transport import listener

CHAT, TEXT, BODY = "/v1/chat/completions", "/v1/completions", {"prompt": "Hi"}


def held(served, body=BODY):
    """A request that stays open until the runner is resumed."""
    runner = served.model.runner
    runner.pause_at = runner.steps
    connection = served.send(TEXT, body)
    assert runner.paused.wait(PATIENCE)
    return closing(connection)


def endless():
    return ScriptedModel("red green", ends=False, context=2**24, pages=2**19)


def test_one_request_too_many_is_told_when_to_come_back(serve):
    served = serve("red", max_requests=1)
    with held(served) as first:
        for path, key in [(TEXT, "error"), ("/v1/messages", "type"), ("/api/chat", "error")]:
            with closing(served.send(path, BODY | {"messages": HI})) as connection:
                reply = connection.getresponse()
                assert (reply.status, reply.getheader("Retry-After")) == (503, "1")
                assert key in json.load(reply)
        assert served.raw("/health")[0] == served.raw("/v1/models")[0] == 200
        served.model.runner.resume.set()
        assert first.getresponse().status == 200
    eventually(lambda: served.raw(TEXT, BODY)[0] == 200)


def test_no_body_fills_the_server_alone(red):
    assert red.raw(TEXT, b"," * MAX_BODY_BYTES)[0] == 413


def test_a_client_that_waits_for_its_answer_is_not_taken_for_idle(serve, monkeypatch):
    monkeypatch.setattr(listener, "IDLE_SECONDS", 0.3)
    served = serve("red")
    with held(served) as waiting:
        with socket.create_connection(("127.0.0.1", served.port), PATIENCE) as later:
            assert later.recv(1) == b""
        served.model.runner.resume.set()
        assert waiting.getresponse().status == 200


def test_sigterm_lets_open_answers_finish_and_admits_no_more(serve):
    served = serve("red green", drain_seconds=PATIENCE)
    with held(served) as connection:
        served.signal(signal.SIGTERM)
        eventually(lambda: served.raw("/health")[0] == 503)
        assert served.raw(TEXT, BODY)[0] == 503
        served.model.runner.resume.set()
        assert json.load(connection.getresponse())["choices"][0]["text"] == "red green"
    eventually(lambda: not served.running)
    assert not served.model.alive


@pytest.mark.parametrize(
    ("seconds", "signals"),
    [(0.01, [signal.SIGTERM]), (999, [signal.SIGTERM] * 2), (999, [signal.SIGINT])],
)
def test_the_deadline_or_another_signal_ends_open_answers_with_an_error(serve, seconds, signals):
    served = serve(endless(), drain_seconds=seconds)
    with closing(served.send(TEXT, BODY)) as connection:
        eventually(lambda: served.model.requests)
        for each in signals:
            served.signal(each)
        reply = connection.getresponse()
        assert (reply.status, json.load(reply)["error"]["type"]) == (503, "unavailable_error")
    eventually(lambda: not served.running)


def test_health_outlives_a_failed_step_but_not_a_stopped_model(serve):
    served = serve("red")
    served.model.runner.fail_at = 0
    assert served.raw(TEXT, BODY)[0] == 503
    assert served.raw("/health") == (200, b'{"status":"ok"}')
    served.model.engine.close()
    assert served.raw("/health")[0] == 503


def test_each_request_has_one_line_in_the_log_and_none_of_its_text(serve, caplog):
    served = serve(ScriptedModel("red green", name="paint"))
    secret = [{"role": "user", "content": "secret"}]
    with caplog.at_level(logging.INFO, "tokenmill.requests"):
        served.raw("/health")
        served.raw(CHAT + "?secret", {"messages": secret, "model": "secret"})
        served.raw(CHAT, {"messages": secret, "stream": True})
        served.raw(CHAT, {"messages": "secret"})
        served.raw("/a%0Ab%1B[2J")
        served.close()
    lines = [re.sub(r" [\d.]+s", "", line) for line in caplog.messages]
    assert sorted(lines) == [
        "GET /a%0Ab%1B%5B2J 404",
        f"POST {CHAT} 200 paint prompt=31 cached=0 output=3",
        f"POST {CHAT} 200 paint prompt=31 cached=30 output=3",
        f"POST {CHAT} 400",
    ]


def test_the_log_tells_of_an_answer_that_was_cut_short(serve, caplog, stream):
    served = serve(endless())
    with caplog.at_level(logging.INFO, "tokenmill.requests"):
        with closing(served.send(TEXT, BODY | {"stream": stream})):
            eventually(lambda: served.model.requests)
        eventually(lambda: caplog.messages)
        served.model.wait_until_idle()
        served.model.runner.fail_at = served.model.runner.steps
        served.raw(TEXT, BODY | {"stream": stream})
        served.close()
    lines = [each.getMessage() for each in caplog.records if each.name == "tokenmill.requests"]
    assert [line.split()[2] for line in lines] == ["499", "503"]


def test_a_low_limit_on_open_files_is_raised(monkeypatch):
    resource = pytest.importorskip("resource")
    before = resource.getrlimit(resource.RLIMIT_NOFILE)
    monkeypatch.setattr(listener.Server, "run", lambda *_: None)
    resource.setrlimit(resource.RLIMIT_NOFILE, (256, before[1]))
    try:
        with listener.bind("127.0.0.1", 0) as sock:
            listener.serve([], sock)
        assert resource.getrlimit(resource.RLIMIT_NOFILE)[0] == min(before[1], 65536)
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, before)
