"""Conversations by id, and what one may do to the others."""

import asyncio
import gc
import os
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import tokenmill
from tests.scripted import PATIENCE, ScriptedModel, eventually
from tokenmill.library import runtime as runtime_module

SAID = "red green blue"


@pytest.fixture
def loaded(monkeypatch):
    """The models that the runtime has loaded."""
    models = []

    def load(name, **options):
        if name == "absent":
            raise tokenmill.ModelError("no such model")
        models.append(ScriptedModel(SAID))
        return models[-1]

    monkeypatch.setattr(runtime_module, "load", load)
    return models


@pytest.fixture
def runtime(loaded):
    with tokenmill.Runtime() as runtime:
        yield runtime


def test_conversations_share_a_model_and_the_last_one_frees_it(runtime, loaded):
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda id: runtime.create(id, "m", system=f"S{id}"), range(4)))
    runtime.create("other", "m", loading={"weights": "q4"})
    shared, other = loaded
    assert runtime.chat(2, "Hi").text == SAID
    assert [len(runtime[id].messages) for id in range(4)] == [1, 1, 3, 1]
    for id in range(4):
        assert not shared.runner.closed
        runtime.destroy(id)
    assert shared.runner.closed and not other.runner.closed and runtime.ids == ["other"]
    runtime.close()
    assert other.runner.closed
    with pytest.raises(tokenmill.EngineError, match="closed"):
        runtime.create("late", "m")


def test_an_id_that_exists_or_does_not_has_its_own_error(runtime):
    runtime.create("a", "m")
    with pytest.raises(tokenmill.ChatExistsError, match="'a'"):
        runtime.create("a", "m")
    for call in runtime.stop, runtime.destroy, lambda id: runtime.chat(id, "Hi"):
        with pytest.raises(tokenmill.ChatNotFoundError, match="'b'"):
            call("b")
    assert "a" in runtime and "b" not in runtime


def test_a_failed_create_leaves_neither_its_id_nor_its_model(runtime, loaded):
    with pytest.raises(tokenmill.ModelError):
        runtime.create("a", "absent")
    with pytest.raises(tokenmill.RequestError):
        runtime.create("a", "m", top_p=2)
    assert loaded[0].runner.closed
    runtime.create("a", "m")
    assert runtime.chat("a", "Hi").text == SAID


def test_conversations_share_a_batch(runtime, loaded):
    for id in range(8):
        runtime.create(id, "m", format="raw", max_tokens=30, ignore_eos=True)
    model = loaded[0]
    model.runner.pause_at = 0
    with ThreadPoolExecutor(8) as pool:
        turns = [pool.submit(runtime.chat, id, "Hi") for id in range(8)]
        eventually(lambda: len(model.requests) == 8)
        model.runner.resume.set()
        assert [turn.result().usage.completion_tokens for turn in turns] == [30] * 8
    assert model.runner.steps < 40


@pytest.mark.parametrize("last", [False, True])
def test_destroying_in_mid_answer_ends_that_answer(runtime, loaded, last):
    for id in ["a"] if last else ["a", "b"]:
        runtime.create(id, "m")
    seen = []
    answer = runtime.chat(
        "a",
        "Hi",
        ignore_eos=True,
        on_token=lambda token: (seen.append(token), token.step == 1 and runtime.destroy("a")),
    )
    assert (answer.text, answer.finish_reason, seen[-1].last) == ("red green", "cancelled", True)
    assert loaded[0].runner.closed == last
    assert last or runtime.chat("b", "Hi").text == SAID


def test_a_callback_that_blocks_or_raises_holds_up_only_its_own_conversation(runtime):
    for id in "blocks", "raises", "fine":
        runtime.create(id, "m")
    blocked, release = threading.Event(), threading.Event()
    with ThreadPoolExecutor(1) as pool:
        slow = pool.submit(
            runtime.chat, "blocks", "Hi", on_token=lambda _: (blocked.set(), release.wait(PATIENCE))
        )
        assert blocked.wait(PATIENCE)
        with pytest.raises(ZeroDivisionError):
            runtime.chat("raises", "Hi", on_token=lambda _: 1 / 0)
        assert runtime.chat("fine", "Hi").text == SAID and not slow.done()
        release.set()
        assert slow.result().text == SAID
    assert runtime["raises"].messages == [] and runtime.chat("raises", "Hi").text == SAID


def test_async_callbacks_that_block_hold_up_neither_the_loop_nor_other_conversations(loaded):
    crowd = 40  # more than any default pool has threads
    together = threading.Barrier(crowd + 1, timeout=PATIENCE)

    async def main():
        async with tokenmill.Runtime() as runtime:
            await asyncio.gather(*(runtime.acreate(id, "m") for id in range(crowd + 1)))
            block = lambda token: token.step or together.wait() + 1  # noqa: E731
            turns = [runtime.achat(id, "Hi", on_token=block) for id in range(crowd)]
            slow = asyncio.gather(*turns)

            async def until_blue(token):
                await asyncio.sleep(0)
                return token.text != " blue"

            answer = await runtime.achat(crowd, "Hi", on_token=until_blue, ignore_eos=True)
            assert answer.text == "red green" and not slow.done()
            await asyncio.to_thread(together.wait)
            assert {answer.text for answer in await slow} == {SAID}

    asyncio.run(main())
    assert len(loaded) == 1 and loaded[0].runner.closed


@pytest.mark.parametrize("how", ["cancel", "astop"])
def test_an_async_answer_that_is_ended_keeps_what_was_said(runtime, loaded, how):
    async def main():
        await runtime.acreate("a", "m", format="raw")
        loaded[0].runner.pause_at = 1
        first = asyncio.Event()

        async def hear(token):
            first.set()

        task = asyncio.create_task(runtime.achat("a", "Hi", on_token=hear))
        await first.wait()
        task.cancel() if how == "cancel" else await runtime.astop("a")
        await asyncio.sleep(0)
        loaded[0].runner.resume.set()
        await asyncio.wait([task])
        await runtime.achat("a", "More")
        said = [message["content"] for message in runtime["a"].messages]
        await runtime.adestroy("a")
        return said

    assert asyncio.run(main()) == ["Hi", "red", "More", SAID]


def test_a_cancelled_create_leaves_nothing_behind(runtime, loaded, monkeypatch):
    load, go_on = runtime_module.load, threading.Event()
    monkeypatch.setattr(runtime_module, "load", lambda name: go_on.wait(PATIENCE) and load(name))

    async def main():
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(runtime.acreate("a", "m"), 0.01)

    asyncio.run(main())
    go_on.set()
    eventually(lambda: loaded and loaded[0].runner.closed)
    assert runtime.ids == []


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_fifty_loads_leak_no_threads_files_or_memory(folder_of):
    folder, runtime = folder_of("llama"), tokenmill.Runtime(threads=2)

    def footprint(loads):
        for _ in range(loads):
            runtime.create("a", folder, max_tokens=2)
            runtime.chat("a", "~" * 600)  # long enough for the disk
            runtime.destroy("a")
        eventually(
            lambda: not any("tokenmill-disk" in t.name for t in set(threading.enumerate()) - old)
        )
        gc.collect()
        resident = int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGESIZE")
        counts = (len(os.listdir(f"/proc/self/{name}")) for name in ("task", "fd"))
        return *counts, resident, len(gc.get_objects())

    old = set(threading.enumerate())
    before, after = footprint(3), footprint(50)
    threads, files, resident, objects = (b - a for a, b in zip(before, after, strict=True))
    assert threads <= 0 and files <= 0
    assert resident < 10 << 20 and objects < 500  # One model that stayed would have thousands.
