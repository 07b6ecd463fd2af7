"""Runs the manual's examples, with small models and short answers, in a folder of props."""

import copy
import io
import json
import re
import shlex
import subprocess
from contextlib import closing

import numpy as np
import pydantic
import pytest

import tokenmill
from tests import tiny
from tests.adapters import trained
from tests.docs.pages import blocks
from tests.media import samples
from tests.scripted import HI, SMOL, ScriptedModel, smol
from tests.server.conftest import Served
from tokenmill import cli

SMALLER = r"HuggingFaceTB/Smol(LM2-360M-Instruct|LM3-3B|LM-135M)|smollm2:360m"
ADDRESS = r"(localhost|127\.0\.0\.1):\d+"
CALL = '<tool_call>\n{"name": "weather", "arguments": {"city": "Paris"}}\n</tool_call>'


class Person(pydantic.BaseModel):
    name: str


@pytest.fixture(scope="module")
def props(tmp_path_factory):
    """The files that examples name. The GGUF file and the adapters are of a tiny random model."""
    folder = tmp_path_factory.mktemp("props")
    base = tiny.write_folder(folder / "base", max_position_embeddings=8192)
    tiny.write_gguf(base, folder / "model.gguf", "Q8_0")
    trained.write_peft(base, folder / "sql")
    trained.write_gguf(base, folder / "sql", folder / "poems.gguf")
    samples.disc("red", (256, 32)).save(folder / "cat.jpg")  # flat, so of few tiles
    (folder / "talk.mp3").write_bytes(samples.recorded(samples.tone(1), format="MP3"))
    return folder


@pytest.fixture(autouse=True)
def among_props(props, monkeypatch):
    monkeypatch.chdir(props)


@pytest.fixture(scope="module")
def model():
    with tokenmill.load(SMOL, defaults={"max_tokens": 48, "temperature": 0}) as model:
        yield model


@pytest.fixture(scope="module")
def chatting(model):
    with closing(Served([model], ())) as served:
        yield served


@pytest.fixture(scope="module")
def served(props):
    with (
        tokenmill.load(props / "base", lora=[props / "sql"], defaults={"max_tokens": 8}) as model,
        closing(Served([model], ())) as served,
    ):
        yield served


def load_briefly(source, real=tokenmill.load, **options):
    if "SmolLM3" in source:  # No small model calls tools.
        return ScriptedModel.agent(CALL, "It rains.")
    source = "base" if "lora" in options else re.sub(SMALLER, SMOL, source)
    return real(source, **options, defaults={"max_tokens": 8})


def stand_in_for(code, model, request):
    """What a fragment means by `model`, where the small chat model lacks what it needs."""
    if ".infill(" in code:
        coder = copy.copy(smol())
        coder.fim = {"pre": 8, "suf": 9, "mid": 10}
        model = ScriptedModel(" a + b", checkpoint=coder)
    elif "media=" in code:
        model = load_briefly("HuggingFaceTB/SmolVLM-256M-Instruct")
    else:
        return model
    request.addfinalizer(model.close)
    return model


@pytest.mark.parametrize("code", blocks("python"))
def test_python(code, model, chatting, request, monkeypatch, capsys):
    monkeypatch.setattr(tokenmill, "load", load_briefly)
    monkeypatch.setattr("tokenmill.library.runtime.load", load_briefly)
    code = re.sub(ADDRESS, f"127.0.0.1:{chatting.port}", code)
    picture = tokenmill.Embedded(np.ones((2, 576), "f4"))
    given = {
        "model": stand_in_for(code, model, request),
        "messages": HI,
        "long_text": "A long text. " * 8,
        "source": "A = 1\n",
        "first": picture,
        "second": picture,
        **{"tokenmill": tokenmill, "pydantic": pydantic, "json": json, "Person": Person},
    }
    exec(code.replace("100_000", "8"), given)
    assert bool(capsys.readouterr().out.strip()) == ("print" in code)


def commands(script, program):
    """The arguments of each line that runs the program."""
    for line in script.replace("\\\n", "").splitlines():
        if (words := shlex.split(line.rpartition("| ")[2], comments=True))[:1] == [program]:
            yield words[1:]


def with_a(program):
    return [block for block in blocks("sh") if any(commands(block.values[0], program))]


@pytest.mark.parametrize("script", with_a("tokenmill"))
def test_commands(script, monkeypatch, capsys, tmp_path):
    """Those that listen on a port, or measure for long, are only parsed."""
    for words in commands(re.sub(SMALLER, SMOL, script), "tokenmill"):
        takes_no_limit = re.search("MiniLM|whisper", " ".join(words))
        monkeypatch.setenv("TOKENMILL_MAX_TOKENS", "" if takes_no_limit else "8")
        assert cli._parser().parse_args(words).command == words[0]
        if words[0] == "cache":
            monkeypatch.setenv("TOKENMILL_CACHE", str(tmp_path))
        if words[0] in ("run", "cache"):
            monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(b"+ a line")))
            assert cli.main(words) == 0, capsys.readouterr().err


@pytest.mark.system("curl")
@pytest.mark.parametrize("script", with_a("curl"))
def test_curl(script, served):
    for words in commands(re.sub(ADDRESS, f"127.0.0.1:{served.port}", script), "curl"):
        assert any(f"127.0.0.1:{served.port}/" in word for word in words)
        reply = subprocess.run(["curl", "--fail-with-body", *words], capture_output=True)
        assert reply.returncode == 0 and reply.stdout, reply.stdout
