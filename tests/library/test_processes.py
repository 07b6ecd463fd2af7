"""The library in a program with several processes: pickles and forks."""

import dataclasses
import importlib
import multiprocessing
import pickle
import pkgutil
import subprocess
import sys

import numpy as np
import pytest

import tokenmill
from tests import tiny
from tests.scripted import HI, PATIENCE, TOOLS, ScriptedModel, call_text


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tiny.write_folder(tmp_path_factory.mktemp("tiny"))


def subclasses(cls):
    return [cls, *(each for sub in cls.__subclasses__() for each in subclasses(sub))]


def test_every_error_pickles():
    for package in "chat", "library", "media":
        path = importlib.import_module(f"tokenmill.{package}").__path__
        for module in pkgutil.iter_modules(path, f"tokenmill.{package}."):
            importlib.import_module(module.name)
    for cls in subclasses(tokenmill.TokenmillError):
        code = getattr(cls.__init__, "__code__", None)
        error = cls(*[9] * (code.co_argcount - 1 if code else 1))
        copy = pickle.loads(pickle.dumps(error))
        assert (type(copy), str(copy), vars(copy)) == (cls, str(error), vars(error))


def test_every_result_pickles(folder):
    tokens = []
    with tokenmill.load(folder, pooling="mean") as model:
        options = {"max_tokens": 2, "logprobs": 2, "prompt_logprobs": 1, "return_progress": True}
        answer = model.generate("Hi", n=2, json_schema={"type": "array"}, **options)
        deltas = list(model.stream("Hello", **options))
        model.chat(max_tokens=1).send("Hi", on_token=tokens.append)
        results = [answer, answer.choices[0], answer.usage, answer.timings, answer.logprobs[0]]
        results += [*deltas, deltas[0].progress, *tokens, model.info, model.stats()]
        results += [model.embed("Hi"), tokenmill.Embedded(np.eye(2)), tokenmill.Client("a", "b")]
    with ScriptedModel.agent(call_text("weather", city="Rome")) as model:
        results += model.generate(HI, tools=TOOLS).tool_calls
        results += [call for delta in model.stream(HI, tools=TOOLS) for call in delta.tool_calls]
    public = [getattr(tokenmill, name) for name in tokenmill.__all__]
    records = {cls for cls in public if dataclasses.is_dataclass(cls) or hasattr(cls, "_fields")}
    # These need models of other kinds, and hold only numbers, texts and each other.
    for name in "Adapter", "Confidence", "Ranked", "Ranking", "Segment", "Transcript":
        cls = getattr(tokenmill, name)
        results.append(cls(*range(len(cls.__match_args__))))
    assert {type(result) for result in results} == records
    for result in results:
        copy = pickle.loads(pickle.dumps(result))
        # Arrays have no plain equality, and the set in an `Info` prints in any order.
        assert repr(copy) == repr(result) or copy == result


def answer(folder, length):
    with tokenmill.load(folder, ctx_size=64, threads=1) as model:
        return model.generate([5] * length, max_tokens=2, ignore_eos=True)


def test_answers_and_errors_come_back_from_a_pool(folder):
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        assert len(pool.apply_async(answer, (folder, 9)).get(PATIENCE).token_ids) == 2
        with pytest.raises(tokenmill.ContextLengthError) as caught:
            pool.apply_async(answer, (folder, 99)).get(PATIENCE)
    assert (caught.value.prompt_tokens, caught.value.context) == (99, 64)


FORKS = """
import os, signal, sys, threading, tokenmill
signal.alarm(100)
asked = {"max_tokens": 4, "temperature": 0, "ignore_eos": True}
model = tokenmill.load(sys.argv[1], threads=2, pooling="mean")
runtime = tokenmill.Runtime(threads=1)
runtime.create("old", sys.argv[1], **asked)
tokens, chat = model.generate("Hi", **asked).token_ids, model.chat(**asked)
chat.send("Hi")

# Another thread holds the engine's lock, and work is under way.
inside, leave = threading.Event(), threading.Event()
def hold():
    with model.engine._loop.wake:
        under_way.extend([model.stream("Hi", **asked), model.aembed("Hi")])
        inside.set(), leave.wait()
under_way = []
threading.Thread(target=hold).start()
inside.wait()

if pid := os.fork():
    leave.set()
    assert under_way[0].answer().token_ids == tokens
    sys.exit(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
signal.alarm(90)
for call in (
    lambda: model.generate("Hi"),
    lambda: model.embed("Hi"),
    lambda: chat.send("More"),
    lambda: runtime.chat("old", "Hi"),
    under_way[0].answer,
    under_way[1].result,
):
    try:
        call()
    except tokenmill.EngineError as error:
        assert "os.fork()" in str(error)
    else:
        sys.exit("no error")
assert not model.alive and model.tokenize("Hi")
chat.save(sys.argv[2])
runtime.create("new", sys.argv[1], **asked)
assert runtime.chat("new", "Hi").token_ids
with tokenmill.load(sys.argv[1], threads=2, pooling="mean") as own:
    assert own.generate("Hi", **asked).token_ids == tokens
model.close()
"""


@pytest.mark.skipif(sys.platform == "win32", reason="needs fork")
def test_a_forked_child_raises_at_once_or_loads_its_own_model_and_can_exit(folder, tmp_path):
    done = subprocess.run(
        [sys.executable, "-c", FORKS, folder, tmp_path / "chat"], capture_output=True, text=True
    )
    assert done.returncode == 0 and "Traceback" not in done.stderr, done.stderr
