"""`generate_many` and `agenerate`."""

import asyncio
import itertools
import sys

import pytest

from tests.scripted import HI, ScriptedModel, eventually
from tokenmill import ContextLengthError, RequestError
from tokenmill.library.generation import many


@pytest.fixture
def model():
    with ScriptedModel("red green blue") as model:
        yield model


def test_answers_come_in_order_and_equal_those_of_generate(model, monkeypatch, capsys):
    monkeypatch.setattr(many, "AHEAD", 3)
    prompts = ["a", "red", HI, "red green", [5, 6], "b", "red"]
    alone = [model.generate(prompt, cache_prompt=False) for prompt in prompts]
    assert len({answer.text for answer in alone}) == 3
    assert [*model.generate_many(prompts, cache_prompt=False)] == alone
    assert [*model.generate_many([])] == [] and capsys.readouterr() == ("", "")

    async def together():
        return await asyncio.gather(*(model.agenerate(p, cache_prompt=False) for p in prompts))

    assert asyncio.run(together()) == alone


def test_an_endless_input_is_read_a_window_ahead_and_leaving_cancels_it(model):
    for _ in model.generate_many(itertools.repeat("a")):
        assert len(model.requests) == many.AHEAD
        break
    assert len(model.cancelled) == many.AHEAD
    model.wait_until_idle()


def test_a_bad_prompt_raises_in_its_place(model):
    answers = model.generate_many(["a", "red", "1" * 600, "b"])
    assert [next(answers).text, next(answers).text] == ["red green blue", " green blue"]
    with pytest.raises(ContextLengthError, match=r"prompts\[2\]: prompt is too long"):
        next(answers)
    with pytest.raises(RequestError, match="a list of prompts, not str"):
        model.generate_many("abc")


@pytest.mark.parametrize("progress", [True, False])
def test_the_bar_is_on_stderr_and_leaves_stdout_alone(model, monkeypatch, capsys, progress):
    monkeypatch.setenv("TTY_COMPATIBLE", "1")
    for answer in model.generate_many(["a", "b"], progress=progress):
        print(answer.text)
    out, err = capsys.readouterr()
    assert out == "red green blue\n" * 2 and ("2/2" in err) == progress


def test_the_bar_changes_no_printed_text_and_ends_with_the_last_answer(model, monkeypatch, capsys):
    monkeypatch.setenv("TTY_COMPATIBLE", "1")
    text, stderr = "x[i] = 1 :smile: [/INST] " * 9, sys.stderr
    answers = model.generate_many(["a", "b"])
    next(answers)
    print(text, end="", flush=True, file=sys.stderr)
    assert text in capsys.readouterr().err
    next(answers)
    assert sys.stderr is stderr and "2/2" in capsys.readouterr().err


def test_cancelling_agenerate_cancels_its_request(model):
    async def cancel():
        task = asyncio.ensure_future(model.agenerate("a"))
        await asyncio.to_thread(eventually, model.runner.paused.is_set)
        task.cancel()
        await asyncio.wait([task])

    model.runner.pause_at = 1
    asyncio.run(cancel())
    assert model.cancelled == model.requests != []
