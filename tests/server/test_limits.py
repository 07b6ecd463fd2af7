"""The stated limits, in every dialect that has a place for what they count."""

import json
import select
import socket
from contextlib import closing, suppress

import pytest
from pydantic import ValidationError

from tests.scripted import HI, PATIENCE, ScriptedModel, eventually, tool
from tokenmill.server import create_app
from tokenmill.server.apis.openai.chat import ChatBody
from tokenmill.server.apis.responses.request import ResponsesBody
from tokenmill.server.handling.routes import Operation
from tokenmill.server.middleware.uploads import MAX_BODY_BYTES
from tokenmill.server.transport.connection import MAX_HEAD_BYTES

CHAT, TEXT, NATIVE = "/v1/chat/completions", "/v1/completions", "/completion"
RESPONSES, MESSAGES, OLLAMA = "/v1/responses", "/v1/messages", "/api/chat"
JSON_ROUTES = [
    route.path.replace("{id}", "0?action=erase")
    for route in create_app([]).routes
    if isinstance(route, Operation) and route.body and not route.form
]


def asking(path, text="Hi", count=1):
    messages = [{"role": "user", "content": text}] * count
    field = {RESPONSES: "input", CHAT: "messages", MESSAGES: "messages", OLLAMA: "messages"}
    return {field[path]: messages} if path in field else {"prompt": text}


def tools(path, count):
    listed = [tool(f"f{number}") for number in range(count)]
    if path in (RESPONSES, MESSAGES):
        kind = {"type": "function"} if path == RESPONSES else {"input_schema": {}}
        listed = [each["function"] | kind for each in listed]
    return {"tools": listed}


def stops(path, listed):
    if path.startswith("/api/"):
        return {"options": {"stop": listed}}
    return {"stop_sequences" if path == MESSAGES else "stop": listed}


def refusal(served, path, body):
    status, raw = served.raw(path, body)
    assert status == 400, raw[:300]
    return raw.decode()


@pytest.mark.parametrize("path", [CHAT, RESPONSES, MESSAGES, OLLAMA])
def test_messages_and_tools(red, path):
    assert "at most 16384" in refusal(red, path, asking(path, count=16385))
    assert "at most 1024" in refusal(red, path, asking(path) | tools(path, 1025))
    # At the limits, only this model's small context objects.
    assert "prompt is too long" in refusal(red, path, asking(path, count=16384))
    assert "prompt is too long" in refusal(red, path, asking(path) | tools(path, 1024))


def test_what_is_nested_in_one_item_counts_too(red):
    results = [{"type": "tool_result", "tool_use_id": "1"}] * 16385
    assert "at most 16384" in refusal(red, MESSAGES, asking(MESSAGES, results))
    namespace = {"type": "namespace", "name": "n", **tools(RESPONSES, 1025)}
    assert "at most 1024" in refusal(red, RESPONSES, {"input": "Hi", "tools": [namespace]})


@pytest.mark.parametrize("path", [CHAT, TEXT, NATIVE, RESPONSES, MESSAGES, OLLAMA, "/api/generate"])
def test_stop_strings_and_a_huge_prompt(red, monkeypatch, path):
    most = [f"{number:064}" for number in range(1024)]
    assert red.raw(path, asking(path) | stops(path, most))[0] == 200
    assert "1024" in refusal(red, path, asking(path) | stops(path, ["a"] * 1025))
    assert "65536" in refusal(red, path, asking(path) | stops(path, ["a" * 65537])).replace(",", "")

    tokenizer, read = red.model.checkpoint.tokenizer, []
    encode = tokenizer._encode_text
    monkeypatch.setattr(tokenizer, "_encode_text", lambda t, *a: read.append(t) or encode(t, *a))
    huge = " ".join(map(str, range(10**6)))
    assert "prompt is too long" in refusal(red, path, asking(path, huge))
    assert 0 < sum(map(len, read)) < len(huge) / 50


def test_all_that_a_template_shows_counts_towards_a_huge_prompt(agent, monkeypatch):
    served, huge, read = agent("red"), " ".join(map(str, range(10**6))), []
    tokenizer = served.model.checkpoint.tokenizer
    encode = tokenizer._encode_text
    monkeypatch.setattr(tokenizer, "_encode_text", lambda t, *a: read.append(t) or encode(t, *a))
    call = {"id": "1", "function": {"name": "f", "arguments": {"a": huge}}}
    called = [
        {"role": "assistant", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "1", "content": "done"},
    ]
    for fields in [
        {"tools": [{"function": {"name": "f", "description": huge}}]},
        {"tools": [tool("f")], "messages": HI + called},
        {"messages": [*HI, {"role": "assistant", "content": "", "reasoning_content": huge}]},
    ]:
        read.clear()
        assert "counting stopped" in refusal(served, CHAT, asking(CHAT) | fields)
        assert 0 < sum(map(len, read)) < len(huge) / 50
    unused = {"chat_template_kwargs": {"unused": huge}}
    assert served.raw(CHAT, asking(CHAT) | unused)[0] == 200


def test_a_prompt_that_is_merely_too_long_has_its_exact_count(red):
    assert "too long: 5000 tokens > 511 maximum" in refusal(red, TEXT, {"prompt": " red" * 5000})


@pytest.mark.parametrize(
    ("path", "field", "beside"),
    [
        *[(path, "n", {}) for path in (CHAT, TEXT, NATIVE)],
        *[(path, "n_probs", {}) for path in (CHAT, TEXT, NATIVE)],
        *[(path, "top_logprobs", {"logprobs": True}) for path in (CHAT, OLLAMA, "/api/generate")],
        (RESPONSES, "top_logprobs", {}),
        (TEXT, "logprobs", {}),
        (TEXT, "best_of", {}),
    ],
)
def test_choices_and_alternatives(red, path, field, beside):
    assert red.raw(path, asking(path) | beside | {field: 128})[0] == 200
    assert "128" in refusal(red, path, asking(path) | beside | {field: 129})


@pytest.mark.parametrize(
    ("path", "field"),
    [
        *[(path, "prompt") for path in (TEXT, NATIVE)],
        *[(path, "input") for path in ("/v1/embeddings", "/embedding", "/api/embed")],
        *[("/rerank", field) for field in ("documents", "texts")],
    ],
)
def test_a_batch(red, path, field):
    assert "at most 2048" in refusal(red, path, {"query": "a", field: ["a"] * 2049})


def test_every_route_refuses_a_large_body_before_it_comes_and_a_deep_one(serve, tmp_path):
    served = serve("red", slot_save_path=tmp_path)
    for path in JSON_ROUTES:
        assert served.raw(path, b"", {"Content-Length": str(MAX_BODY_BYTES + 1)})[0] == 413, path
    for path in {*JSON_ROUTES} - {"/api/pull", "/api/delete"}:  # These are off, and read no body.
        assert "recursion limit" in refusal(served, path, b'{"x":' + b"[" * 250 + b"]" * 250 + b"}")


def test_headers_that_never_end_are_cut_off_and_a_body_is_not_taken_for_them(red):
    with closing(red.send(TEXT, b'{"prompt": "Hi"}'.ljust(10**6))) as connection:
        assert connection.getresponse().read().startswith(b'{"id"')
        connection.request("GET", "/health", headers={"Cookie": "a" * 60_000})
        assert connection.getresponse().read() == b'{"status":"ok"}'
        connection.send(b"GET /health HTTP/1.1\r\nCookie: ".ljust(MAX_HEAD_BYTES + 1, b"a"))
        assert b"64 KiB" in connection.sock.recv(999)


@pytest.mark.parametrize("answered", [False, True])
@pytest.mark.parametrize("sent", [b"", b"\r\n", b"GET /health HTTP/1.1\r\nHost: "])
def test_a_connection_that_falls_silent_is_closed(serve, monkeypatch, answered, sent):
    monkeypatch.setattr("tokenmill.server.transport.listener.IDLE_SECONDS", 0.3)
    with socket.create_connection(("127.0.0.1", serve("red").port), PATIENCE) as link:
        if answered:
            link.sendall(b"GET /health HTTP/1.1\r\n\r\n")
            assert link.recv(999).startswith(b"HTTP/1.1 200")
        link.sendall(sent)
        assert b"HTTP" not in b"".join(iter(lambda: link.recv(999), b""))


def test_headers_that_trickle_in_are_cut_off(serve, monkeypatch):
    monkeypatch.setattr("tokenmill.server.transport.listener.IDLE_SECONDS", 0.3)
    with socket.create_connection(("127.0.0.1", serve("red").port), PATIENCE) as link:
        link.sendall(b"GET /health HTTP/1.1\r\nCookie: ")
        link.settimeout(0.05)
        for _ in range(1000):
            with suppress(TimeoutError):
                try:
                    link.sendall(b"a")
                    assert link.recv(999) == b""
                except ConnectionError:
                    pass
                return
        pytest.fail("the connection stayed open")


def test_an_open_request_outlasts_the_idle_limit(serve, monkeypatch):
    monkeypatch.setattr("tokenmill.server.transport.listener.IDLE_SECONDS", 1)
    body = b'{"prompt": "Hi"}'
    with closing(serve("red").send(TEXT, b"", {"Content-Length": str(len(body))})) as connection:
        assert not select.select([connection.sock], [], [], 1.5)[0]
        connection.send(body)
        assert connection.getresponse().status == 200


def test_a_body_of_undeclared_size_is_counted(red):
    assert red.raw(TEXT, iter([b" " * (1 << 20)] * 33))[0] == 413


@pytest.mark.parametrize("depth", [40, 95, 190])
def test_any_depth_that_is_read_is_answered_or_refused(agent, depth):
    served, value, schema, grammar = agent("red"), [], {}, '"a"'
    for _ in range(depth):
        value, schema, grammar = [value], {"items": schema}, f"({grammar})"
    call = {"function": {"name": "f", "arguments": {"a": value}}}
    for path, fields in [
        (CHAT, {"json_schema": schema}),
        (CHAT, {"tools": [{"function": {"name": "f", "parameters": schema}}]}),
        (CHAT, {"messages": [*HI, {"role": "assistant", "tool_calls": [call]}]}),
        (CHAT, {"chat_template_kwargs": {"a": value}}),
        (NATIVE, {"grammar": f"root ::= {grammar}"}),
        (RESPONSES, {"tools": [{"type": "function", "name": "f", "parameters": {"x": value}}]}),
    ]:
        assert served.raw(path, asking(path) | fields | {"n_predict": 2})[0] in (200, 400)


@pytest.mark.parametrize(
    ("record", "body"),
    [
        (ChatBody, {"messages": [0] * 9}),
        (ResponsesBody, {"input": [{"role": "user", "content": [0] * 9}]}),
        (ResponsesBody, {"input": "Hi", "metadata": dict.fromkeys("abc", 0)}),
    ],
)
def test_only_the_first_bad_item_is_looked_at(record, body):
    with pytest.raises(ValidationError) as raised:
        record.model_validate_json(json.dumps(body))
    assert raised.value.error_count() == 1


def test_a_body_that_pauses_gives_up_its_place(serve, monkeypatch):
    monkeypatch.setattr("tokenmill.server.middleware.uploads.PAUSE_SECONDS", 0.05)
    served = serve("red", max_requests=1)
    assert served.raw(TEXT, b"{", {"Content-Length": "100"})[0] == 408
    eventually(lambda: served.raw(TEXT, {"prompt": "Hi"})[0] == 200)


@pytest.mark.skipif(not hasattr(socket, "TCP_USER_TIMEOUT"), reason="needs Linux")
def test_a_whole_reply_that_nobody_reads_is_dropped(serve, monkeypatch):
    monkeypatch.setattr("tokenmill.server.transport.listener.UNREAD_SECONDS", 1)
    served = serve(ScriptedModel("red"))
    longest = max(range(49152), key=lambda token: len(served.model.token_bytes(token)))
    with closing(served.send("/detokenize", {"tokens": [longest] * 10**5})):
        eventually(lambda: served.connections)
        eventually(lambda: not served.connections)
