"""How real clients send a request: compressed, cut within an emoji, or over a Unix socket."""

import gzip
import json
import random
import socket
import struct
import sys
import threading
import tracemalloc
import zlib
from contextlib import chdir

import httpx
import pytest

from tests.scripted import HI, PATIENCE, ScriptedModel, tool
from tokenmill.errors import TokenmillError
from tokenmill.server.handling.bodies import RequestBody, _parse
from tokenmill.server.middleware.uploads import MAX_BODY_BYTES
from tokenmill.server.transport.connection import Connection
from tokenmill.server.transport.listener import Server, bind

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

CHAT, TEXT = "/v1/chat/completions", "/v1/completions"
CODINGS = {"gzip": gzip.compress, "deflate": zlib.compress, "zstd": zstd.compress}
HALF = "cut \ud83d"
SAID = [{"role": "user", "content": HALF}]


@pytest.mark.parametrize(
    ("path", "body"),
    [
        (CHAT, {"messages": SAID}),
        (CHAT, {"messages": HI, "tools": [tool("f", **{HALF: "string"})], "stop": HALF}),
        (TEXT, {"prompt": HALF}),
        ("/completion", {"prompt": [HALF]}),
        ("/v1/responses", {"input": "Hi", "instructions": HALF}),
        ("/v1/messages", {"messages": SAID}),
        ("/api/chat", {"messages": SAID}),
    ],
)
def test_half_an_emoji_becomes_the_replacement_character(agent, path, body):
    served = agent("red")
    assert served.raw(path, body)[0] == 200
    prompt = served.model.prompt()
    assert "cut \ufffd" in prompt or "cut \\ufffd" in prompt


def test_half_an_emoji_in_the_json_of_an_earlier_call(agent):
    served = agent("red")
    call = {"id": "1", "type": "function", "function": {"name": "f"}}
    call["function"]["arguments"] = json.dumps({"text": HALF})
    result = {"role": "tool", "tool_call_id": "1", "content": "ok"}
    messages = [*HI, {"role": "assistant", "tool_calls": [call]}, result]
    status, raw = served.raw(CHAT, {"messages": messages})
    assert status == 200, raw
    assert "cut \ufffd" in served.model.prompt()


def test_only_lone_surrogates_are_replaced():
    pieces = ["\\ud83d", "\\uDE00", "\\uD83D", "\\\\", "ud83d", "\\u00e9", "a", "😀", '\\"']
    draw = random.Random(0)
    for _ in range(2000):
        spelled = f'"{"".join(draw.choices(pieces, k=6))}"'
        expected = "".join(
            "\ufffd" if "\ud800" <= c <= "\udfff" else c for c in json.loads(spelled)
        )
        assert _parse(f'{{"model":{spelled}}}'.encode(), RequestBody).model == expected


def test_a_body_may_begin_with_a_bom(red):
    assert red.raw(TEXT, b'\xef\xbb\xbf{"prompt": "Hi"}')[0] == 200


def test_a_base_url_may_end_in_a_slash(serve):
    served = serve("red", api_keys=["key"], api_prefix="/llm")
    for path in "/llm//api/chat", "//llm/api/chat", "/llm/v1//messages":
        assert served.raw(path, {"messages": HI}, {"X-Api-Key": "key"})[0] == 200
        assert served.raw(path, {"messages": HI})[0] == 401
    assert served.raw("/llm//health")[0] == 200
    assert isinstance(json.loads(served.raw("/llm//api/chat", {})[1])["error"], str)


def test_two_slashes_at_the_start_are_no_host_name(red):
    assert red.raw("//api/chat", {"messages": HI})[0] == red.raw("//api/tags")[0] == 200


@pytest.mark.parametrize("coding", CODINGS)
def test_a_compressed_body_is_decoded_whole_or_refused(red, coding):
    body = json.dumps({"padding": "a" * 10**6, "prompt": [7, 8, 9]}).encode()
    packed, header = CODINGS[coding](body), {"Content-Encoding": coding.upper()}
    assert red.raw(TEXT, packed, header)[0] == 200
    assert [*red.model.requests[-1].prompt] == [7, 8, 9]
    for damaged in packed[:-3], packed + b"more", body:
        status, raw = red.raw(TEXT, damaged, header)
        assert status == 400 and coding in raw.decode()


@pytest.mark.parametrize("coding", CODINGS)
def test_a_small_body_that_decodes_to_too_much_is_cut_off_at_the_limit(red, coding):
    packed = CODINGS[coding](b" " * 3 * MAX_BODY_BYTES, 1)
    tracemalloc.start()
    try:
        assert red.raw(TEXT, packed, {"Content-Encoding": coding})[0] == 413
        assert tracemalloc.get_traced_memory()[1] < 1.5 * MAX_BODY_BYTES
    finally:
        tracemalloc.stop()


def test_an_unknown_encoding_is_refused_by_name(red):
    status, raw = red.raw(TEXT, {"prompt": "Hi"}, {"Content-Encoding": "br"})
    assert status == 415 and "'br'" in raw.decode()


@pytest.mark.skipif(not hasattr(socket, "AF_UNIX"), reason="needs Unix sockets")
def test_a_host_that_ends_in_sock_is_a_unix_socket(tmp_path):
    path = tmp_path / "x.sock"
    with chdir(tmp_path), ScriptedModel("red") as model:  # A socket's path must be short.
        with socket.socket(socket.AF_UNIX) as killed:
            killed.bind("x.sock")
        with bind("x.sock", 8080) as sock:
            sock.listen()
            server = Server([model])
            (thread := threading.Thread(target=server.run, args=([sock],))).start()
            try:
                with httpx.Client(transport=httpx.HTTPTransport(uds="x.sock")) as client:
                    url = f"http://localhost{TEXT}"
                    reply = client.post(url, json={"prompt": "Hi"}, timeout=PATIENCE)
                assert reply.json()["choices"][0]["text"] == "red"
                with pytest.raises(TokenmillError, match=r"cannot listen on x\.sock"):
                    bind("x.sock", 8080)
            finally:
                server.stop()
                thread.join()
        assert not path.exists()
        path.write_text("somebody's file")
        with pytest.raises(TokenmillError, match=r"cannot listen on x\.sock"):
            bind("x.sock", 8080)
        assert path.exists()


def test_a_reply_to_a_closing_connection_is_no_error(serve, monkeypatch, caplog):
    """When a client leaves, the transport closes one turn of the loop before uvicorn is told."""
    receive = Connection.data_received

    def receive_and_close(connection, data):
        receive(connection, data)
        connection._transport.close()

    monkeypatch.setattr(Connection, "data_received", receive_and_close)
    served = serve("red")
    with pytest.raises(ConnectionError):
        served.raw("/health")
    served.close()
    assert not caplog.records


def test_a_client_that_resets_before_it_is_accepted_leaves_the_server_listening():
    with ScriptedModel("red") as model, bind("127.0.0.1", 0) as sock:
        sock.listen()
        host, port = sock.getsockname()
        with socket.create_connection((host, port)) as impatient:
            no_linger = struct.pack("hh" if sys.platform == "win32" else "ii", 1, 0)
            impatient.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, no_linger)
        server = Server([model])
        (thread := threading.Thread(target=server.run, args=([sock],))).start()
        try:
            url = f"http://{host}:{port}/health"
            assert httpx.get(url, timeout=PATIENCE, trust_env=False).status_code == 200
        finally:
            server.stop()
            thread.join()
