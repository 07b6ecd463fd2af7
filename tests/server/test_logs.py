"""The log's two forms, request ids, and the counts of requests in /metrics."""

import io
import json
import logging
import re
from contextlib import closing
from datetime import datetime

import pytest

from tests.scripted import HI, ScriptedModel, eventually
from tests.server.test_llama_admin import scrape
from tokenmill.server import ApiKeys
from tokenmill.server.logs import FORMATTERS

CHAT = "/v1/chat/completions"


@pytest.fixture
def log():
    """Starts a log of this form, and returns a function that waits for so many of its lines."""
    handler = logging.StreamHandler(written := io.StringIO())

    def lines(count):
        eventually(lambda: written.getvalue().count("\n") >= count)
        return written.getvalue().splitlines()

    def start(form):
        handler.setFormatter(FORMATTERS[form]())
        logging.getLogger("tokenmill").setLevel(logging.INFO)
        logging.root.addHandler(handler)
        return lines

    yield start
    logging.root.removeHandler(handler)


@pytest.fixture
def served(serve, tmp_path):
    (keys := tmp_path / "keys").write_text("none name=ann role=operator\nsecret")
    return serve(ScriptedModel("red", name="paint"), api_keys=ApiKeys(files=[keys]))


def test_a_line_of_text_has_the_date_the_id_that_the_client_got_and_the_key(served, log):
    lines = log("text")
    reply = served.client.chat.completions.with_raw_response.create(model="m", messages=HI)
    date, level, id, rest = lines(1)[0].split(" ", 3)
    assert datetime.fromisoformat(date).tzinfo and level == "INFO"
    assert id == f"[{reply.headers['x-request-id']}]"
    assert re.fullmatch(rf"POST {CHAT} 200 \S+s paint key=ann prompt=31 cached=0 output=2", rest)


def test_a_message_cannot_forge_a_line(log):
    lines = log("text")
    logging.getLogger("tokenmill").info("%s: unloaded", "a\n\x1b[2J\u2028é")
    assert lines(1)[0].endswith(r" INFO a\n\x1b[2J\u2028é: unloaded")


def test_a_line_of_json_has_each_field(served, log):
    lines = log("json")
    served.raw(CHAT, {"messages": HI}, {"X-Api-Key": "secret", "X-Request-Id": "from-a.proxy:1"})
    line = json.loads(lines(1)[0])
    assert datetime.fromisoformat(line.pop("time")).tzinfo and line.pop("seconds") >= 0
    assert line.pop("message").startswith(f"POST {CHAT} 200")
    assert line == {
        **{"level": "info", "request_id": "from-a.proxy:1", "method": "POST", "path": CHAT},
        **{"status": 200, "model": "paint", "key": "unnamed"},
        **{"prompt_tokens": 31, "cached_tokens": 0, "output_tokens": 2},
    }


@pytest.mark.parametrize("given", ["two words", "a] INFO [b", "é", "x" * 65])
def test_an_id_that_is_not_plain_is_replaced(red, given):
    with closing(red.send("/health", None, {"X-Request-Id": given})) as connection:
        assert re.fullmatch("[0-9a-f]{12}", connection.getresponse().getheader("X-Request-Id"))


def test_a_bugs_traceback_has_the_id_of_its_reply(serve, log):
    served, lines = serve("red"), log("json")
    served.model.engine.submit = lambda *_, **__: 1 / 0
    with closing(served.send(CHAT, {"messages": HI})) as connection:
        reply = connection.getresponse()
    request, bug = map(json.loads, lines(2))
    assert (reply.status, request["status"]) == (500, 500)
    assert "ZeroDivisionError" in bug["traceback"]
    assert bug["request_id"] == request["request_id"] == reply.getheader("X-Request-Id")


def test_metrics_count_requests_by_status_and_key(served, log):
    lines = log("text")
    for key, body in ("none", HI), ("none", HI), ("secret", HI), ("secret", []), ("wrong", HI):
        served.raw(CHAT, {"messages": body}, {"X-Api-Key": key})
    served.raw("/health")
    lines(5)
    found = scrape(served, headers={"X-Api-Key": "none"})
    counts = {key[1:]: n for key, n in found.items() if key[0] == "tokenmill:requests_total"}
    assert counts == {
        ("ann", "paint", "200"): 2,
        ("unnamed", "paint", "200"): 1,
        ("unnamed", "", "400"): 1,
        ("", "", "401"): 1,
    }
    kinds = "prompt", "cached", "output"
    assert [found["tokenmill:tokens_total", "ann", kind, "paint"] for kind in kinds] == [62, 30, 4]
