"""`tokenmill batch`, beside the server's answers to the same requests."""

import json
import shutil
import signal
import subprocess
import sys
import time
from contextlib import closing
from functools import partial

import pytest
from openai.types import Completion, CreateEmbeddingResponse
from openai.types.chat import ChatCompletion
from openai.types.responses import Response

import tokenmill
import tokenmill.library
from tests import tiny
from tests.scripted import HI, ScriptedModel, eventually
from tests.server.conftest import Served
from tokenmill import budget
from tokenmill.cli import main
from tokenmill.cli.batch import input_file
from tokenmill.storage import writing

CHAT, TEXT = "/v1/chat/completions", "/v1/completions"
SAMPLED = {"max_tokens": 12, "temperature": 1.5, "ignore_eos": True}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return str(tiny.write_folder(tmp_path_factory.mktemp("tiny")))


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def scripted(monkeypatch):
    """Any name loads a scripted model. This lists those that were loaded."""
    loaded = []

    def load(name, **options):
        loaded.append(ScriptedModel("red green blue", context=2048))
        return loaded[-1]

    monkeypatch.setattr(tokenmill.library, "load", load)
    return loaded


def line(custom_id, url=CHAT, **body):
    body = {"messages": HI} | body if url == CHAT else body
    return json.dumps({"custom_id": custom_id, "method": "POST", "url": url, "body": body})


def write(*lines):
    with open("in.jsonl", "w", encoding="utf-8") as file:
        file.writelines(f"{each}\n" for each in lines)


def run(model="m", *flags, out="out.jsonl"):
    return main(["batch", model, "in.jsonl", out, "--threads", "1", *flags])


def results(path="out.jsonl"):
    with open(path) as file:
        return [json.loads(each) for each in file]


def answers(path="out.jsonl"):
    return [(each["custom_id"], each["response"]["body"]["choices"]) for each in results(path)]


def test_each_route_answers_as_the_server_does(folder):
    seeded = SAMPLED | {"seed": 7}
    write(
        line("chat", **seeded, n=2, logprobs=True),
        line("text", TEXT, prompt="Once upon", **seeded),
        line("response", "/v1/responses", input="Hi", max_output_tokens=9, seed=7),
        line("vector", "/v1/embeddings", input=["red", "blue"]),
    )
    assert run(folder) == 0
    assert [each["error"] for each in results()] == [None] * 4
    chat, text, response, vectors = (each["response"]["body"] for each in results())
    with tokenmill.load(folder, threads=1) as model, closing(Served([model], ())) as served:
        client, extra = served.client, {"extra_body": seeded}
        wanted = served.chat(HI, n=2, logprobs=True, **extra)
        assert ChatCompletion.model_validate(chat).choices == wanted.choices
        wanted = served.complete("Once upon", **extra)
        assert Completion.model_validate(text).choices == wanted.choices
        wanted = client.responses.create(
            model="m", input="Hi", max_output_tokens=9, extra_body={"seed": 7}
        )
        assert Response.construct(**response).output_text == wanted.output_text != ""
        wanted = client.embeddings.create(model="m", input=["red", "blue"], encoding_format="float")
        assert CreateEmbeddingResponse.model_validate(vectors).data == wanted.data


def test_a_killed_batch_resumes_with_the_same_samples(folder, tmp_path, capsys):
    unseeded = [{}, {"seed": None}, {"seed": -1}, {"seed": 2**32 - 1}]
    write(*(line(f"r{n}", **SAMPLED, **unseeded[n % 4]) for n in range(200)))
    command = [sys.executable, "-m", "tokenmill", "batch", folder, "in.jsonl", "out.jsonl"]
    out = tmp_path / "out.jsonl"
    with subprocess.Popen([*command, "--parallel", "1", "--threads", "1"]) as process:
        eventually(lambda: out.exists() and b"\n" in out.read_bytes())
        process.kill()
    before = out.read_bytes().split(b"\n")[:-1]
    assert 0 < len(before) < 200
    assert run(folder) == 0
    assert f"Resuming: {len(before)} of 200" in capsys.readouterr().err
    assert set(before) < set(out.read_bytes().split(b"\n"))

    assert run(folder, out="whole.jsonl") == run(folder, "--seed", "1", out="other.jsonl") == 0
    assert answers() == answers("whole.jsonl")
    assert len({str(choices) for _, choices in answers() + answers("other.jsonl")}) == 400


@pytest.mark.parametrize(("kept", "tail"), [(5, b""), (90, b""), (-1, b""), (0, b"\0" * 99)])
def test_a_line_that_was_cut_short_is_answered_again(scripted, tmp_path, kept, tail):
    write(line("a"), line("b"))
    assert run() == 0
    first, second = (out := tmp_path / "out.jsonl").read_bytes().splitlines(keepends=True)
    out.write_bytes(first + second[:kept] + tail)
    write(line("a"), line("b"), line("c"))
    assert run() == 0
    assert [each["custom_id"] for each in results()] == ["a", "b", "c"]
    assert len(scripted[-1].requests) == (1 if kept == -1 else 2)


def test_a_kill_while_the_file_is_put_in_order_loses_nothing(scripted, tmp_path, monkeypatch):
    write(line("a"), line("b"))
    assert run() == 0
    before = (tmp_path / "out.jsonl").read_bytes()
    monkeypatch.setattr("os.fsync", lambda _: signal.raise_signal(signal.SIGINT))
    assert run() == 130
    assert (tmp_path / "out.jsonl").read_bytes() == before


def test_a_resumed_batch_sees_the_date_on_which_it_began(folder, monkeypatch):
    flags = "--chat-template", "{{ strftime_now('%Y %m %d') }} {{ messages[0].content }}"
    lines = [line(name, **SAMPLED, seed=1, logprobs=True) for name in "ab"]
    write(lines[0])
    with monkeypatch.context() as patch:
        patch.setattr(time, "time", partial(float, 10**9))
        assert run(folder, *flags) == 0
    write(*lines)
    assert run(folder, *flags) == run(folder, *flags, out="today.jsonl") == 0
    assert answers()[0][1] == answers()[1][1] != answers("today.jsonl")[1][1]


def test_resuming_with_another_context_keeps_the_answers_and_says_so(folder, capsys):
    write(
        line("short", TEXT, prompt=[5], **SAMPLED), line("long", TEXT, prompt=[5] * 80, **SAMPLED)
    )
    assert run(folder, "--ctx-size", "64") == run(folder, "--ctx-size", "64") == 1
    assert "has answers from" not in capsys.readouterr().err
    short = results()[0]
    assert run(folder, "--ctx-size", "128") == 0
    assert "context of 64 tokens, and this is cpu with a context of 128" in capsys.readouterr().err
    assert results()[0] == short and results()[1]["tokenmill"]["runtime"].endswith("128 tokens")


def test_the_same_weights_with_other_default_sampling_are_another_model(folder, tmp_path, capsys):
    write(line("a", max_tokens=1))
    copy = shutil.copytree(folder, tmp_path / "copy")
    assert run(folder) == run(str(copy)) == 0
    (copy / "generation_config.json").write_text('{"do_sample": true, "temperature": 0.3}')
    assert run(str(copy)) == 1 and "from another model" in capsys.readouterr().err


def test_a_text_is_completed_though_the_chat_template_fails(folder):
    write(line("text", TEXT, prompt="Once", max_tokens=2), line("chat"))
    assert run(folder, "--chat-template", "{{ raise_exception('never') }}{{ messages }}") == 1
    assert [each["response"]["status_code"] for each in results()] == [200, 400]


def test_a_bad_line_gets_its_own_error(scripted, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(input_file, "MAX_BODY_BYTES", 1 << 20)
    bad = {
        '{"custom_id": "cut': "not JSON: Unterminated string starting at column 15",
        "[1]": "must be a JSON object",
        "[" * 99_999: "nested too deeply",
        "9" * 9999: "too many digits",
        " " * (3 << 20) + line("long"): "over the limit of 1 MiB",
        line(5): "custom_id must be a string",
        line("\ud800"): "lone surrogate",
        line("good"): "line 1 has the same custom_id",
        line("get").replace("POST", "GET"): "method must be POST",
        line("url", "/models/load"): "url must be one of",
        '{"custom_id": "body", "url": "/v1/completions"}': "body must be",
        line("stream", stream=True): "stream cannot be used",
        line("type", temperature="hot"): "temperature must be",
        line("context", TEXT, prompt="word " * 3000): "too long",
        line("template", chat_template="{{ 1 }}"): "chat_template is not allowed",
        line("input", "/v1/responses"): "input is missing",
    }
    write(line("good"), *bad, line("emoji", TEXT, prompt="cut \ud83d"))
    with open("in.jsonl", "ab") as file:
        file.write(b'"caf\xe9"')
    assert run() == 1
    assert "17 of 19 requests failed" in capsys.readouterr().err
    first, *failed, emoji, latin = results()
    assert first["response"]["body"]["choices"][0]["message"]["content"] == "red green blue"
    assert (emoji["error"], latin["error"]["message"]) == (None, "line 19: it is not UTF-8")
    for number, (result, words) in enumerate(zip(failed, bad.values(), strict=True), 2):
        assert result["error"]["message"].startswith(f"line {number}: ")
        assert words in result["error"]["message"]
    assert failed[-1]["response"]["status_code"] == 400

    write(line("good"), line("type", temperature=1), line("emoji", TEXT, prompt="cut \ud83d"))
    assert run() == 0
    assert [each["error"] for each in results()] == [None] * 3
    assert len(scripted[-1].requests) == 1


def test_both_files_may_have_a_bom_crlf_and_blank_lines(scripted, tmp_path):
    write(line("a"), line("b").replace("POST", "post"))
    assert run() == 0
    clean = (tmp_path / "out.jsonl").read_bytes()
    for path in tmp_path.glob("*.jsonl"):
        path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n \r\n").strip())
    assert run() == 0
    assert (tmp_path / "out.jsonl").read_bytes() == clean
    assert scripted[-1].requests == []


def test_requests_that_share_a_prefix_run_together(scripted):
    documents = ["The same opening. " * 60 + f"{word} " * 200 for word in ("red", "sky", "mill")]
    prompts = [f"{text} Question {n}" for n in range(4) for text in documents]
    write(*(line(f"r{n}", TEXT, prompt=prompt) for n, prompt in enumerate(prompts)))
    assert run("m", "--parallel", "1") == 0
    order = [request.prompt[-20] for request in scripted[0].requests]
    assert order == [word for word in order[::4] for _ in range(4)] and len(set(order)) == 3
    assert [each["custom_id"] for each in results()] == [f"r{n}" for n in range(12)]


def test_requests_wait_for_the_memory_that_others_hold(scripted):
    budget.shared.set_limit(budget.shared.used + (8 << 20))
    write(*(line(f"r{n}", user="x" * 300_000) for n in range(12)))
    assert run() == 0
    assert len(answers()) == 12


def test_a_file_that_is_not_this_batchs_is_left_alone(scripted, tmp_path, capsys):
    out = tmp_path / "out.jsonl"

    def refusal(*flags):
        before = out.read_bytes()
        capsys.readouterr()
        assert run("m", *flags) == 1 and out.read_bytes() == before
        return capsys.readouterr().err

    write(line("a"))
    assert run() == 0
    assert "from other flags" in refusal("--seed", "1")
    assert "from other flags" in refusal("--weights", "q4")
    for changed in line("a", max_tokens=1), line("b"):
        write(changed)
        assert "has changed or is gone" in refusal()
    write(line("a"))
    newer = out.read_text().replace('"version":1', '"version":2')
    for foreign in "my notes", "my notes\n", line("a"), newer:
        out.write_text(foreign)
        assert "is not a result" in refusal()


def test_the_output_has_one_writer(scripted, tmp_path, capsys):
    write(line("a"))
    with (tmp_path / "out.jsonl").open("w+b") as file:
        writing.hold(file)
        assert run() == 1 and "another batch is writing" in capsys.readouterr().err
    assert run() == 0


@pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX modes and links")
def test_the_output_keeps_its_mode_and_link(scripted, tmp_path):
    write(line("a"))
    (real := tmp_path / "real").touch(0o640)
    (tmp_path / "out.jsonl").symlink_to(real)
    assert run() == 0
    assert real.stat().st_mode & 0o777 == 0o640 and len(results(real)) == 1


@pytest.mark.parametrize(
    ("content", "out", "words"),
    [
        (None, "out.jsonl", "in.jsonl: No such file"),
        (b"\n", "out.jsonl", "has no requests"),
        (line("a").encode("utf-16"), "out.jsonl", "save it as UTF-8"),
        (line("a").encode(), ".", "not a regular file"),
        (line("a").encode(), "missing/out.jsonl", "No such file"),
    ],
    ids=["missing", "empty", "utf-16", "folder", "no folder"],
)
def test_bad_files_are_refused_before_the_load(scripted, tmp_path, capsys, content, out, words):
    if content:
        (tmp_path / "in.jsonl").write_bytes(content)
    assert run(out=out) == 1
    assert words in capsys.readouterr().err and scripted == []
