"""The prompt cache on disk."""

import os
import random
import struct
import subprocess
import sys
import threading
from collections import namedtuple

import pytest

import tokenmill
from tests.adapters import trained
from tests.scripted import PATIENCE, eventually
from tokenmill import storage
from tokenmill.cli import main
from tokenmill.engine import Engine
from tokenmill.engine.disk.folder import CacheFolder
from tokenmill.engine.disk.tier import DiskCache

OPTIONS = {"max_tokens": 4, "temperature": 0, "logprobs": 128, "ignore_eos": True}


def tokens(seed, length=600):
    return random.Random(seed).choices(range(3, 384), k=length)


@pytest.fixture
def run(folder_of, prompts):
    """Starts a model, answers one prompt, and stops it."""

    def run(prompt, family="llama", twin=False, options=OPTIONS, **loading):
        loading = {"threads": 1, "disk_cache": True, **loading}
        with tokenmill.load(folder_of(family, twin=twin), **loading) as model:
            return model.generate(prompt, **options)

    return run


def size_of(folder):
    return sum(path.stat().st_size for path in folder.iterdir())


@pytest.mark.parametrize("length", [600, 640, 641])
@pytest.mark.parametrize("family", ["llama", "gemma3", "glm4_moe_lite", "qwen3_5"])
def test_a_prompt_from_disk_has_the_same_bits(run, family, length):
    prompt = tokens(1, length)
    cold, warm = run(prompt, family), run(prompt, family)
    assert cold.usage.cached_tokens == 0 and warm.usage.cached_tokens >= length - 32
    assert warm.logprobs == cold.logprobs


@pytest.mark.parametrize(
    "family",
    [
        "llama",
        "gemma3",
        "deepseek_v3",
        "qwen3_5",
        "qwen3_next",
        "qwen4_exp",
        "ministral3",
        "muse_glimmer",
        "inkling2",
    ],
)
def test_a_shared_system_prompt_comes_from_disk(run, family):
    system = [*tokens(1, 589), 2]
    run(system + tokens(2, 100), family)
    prompt = system + tokens(3, 100)
    warm, cold = run(prompt, family), run(prompt, family, disk_cache=False)
    assert warm.usage.cached_tokens >= 576 and warm.logprobs == cold.logprobs


def test_a_prompt_and_its_answer_are_written_in_one_pass(folder_of, prompts, monkeypatch):
    written = []
    monkeypatch.setattr(DiskCache, "_write", lambda _, prefix: written.append(prefix.tokens))
    monkeypatch.setattr(Engine, "busy", True)
    monkeypatch.setattr("tokenmill.engine.disk.tier._PATIENCE", 1e6)
    with tokenmill.load(folder_of("llama"), threads=1, disk_cache=True) as model:
        for seed in 0, 1:
            model.generate(tokens(seed), **OPTIONS)
    assert [(each[:600], len(each)) for each in written] == [(tokens(0), 603), (tokens(1), 603)]


@pytest.mark.parametrize("family", ["nemotron_h", "granite4", "lfm2", "lfm2_moe", "lfm3"])
def test_the_states_of_mamba_and_of_convolutions_come_from_disk(run, family):
    cold, warm = run(tokens(1), family), run(tokens(1), family)
    assert cold.usage.cached_tokens == 0 and warm.usage.cached_tokens >= 576
    assert warm.logprobs == cold.logprobs


def test_an_evicted_prompt_is_found_again(folder_of, prompts):
    with tokenmill.load(folder_of("llama"), threads=1, ctx_size=640, disk_cache=True) as model:
        cold = model.generate(tokens(0), **OPTIONS)
        model.engine.tier.flush()
        for seed in range(1, 20):
            model.generate(tokens(seed), max_tokens=0)
        assert model.engine.cached_length(tokenmill.engine.Prefix(tokens(0))) < 32
        warm = model.generate(tokens(0), **OPTIONS)
    assert warm.usage.cached_tokens == 576 and warm.logprobs == cold.logprobs


@pytest.mark.parametrize("ended_by", ["a lull", "the deadline"])
def test_writing_waits_a_while_for_the_model_to_be_idle(folder_of, prompts, monkeypatch, ended_by):
    busy, looks = threading.Event(), []
    busy.set()
    monkeypatch.setattr(Engine, "busy", property(lambda _: looks.append(1) or busy.is_set()))
    monkeypatch.setattr("tokenmill.engine.disk.tier._PATIENCE", 1e6 if ended_by == "a lull" else 0)
    with tokenmill.load(folder_of("llama"), threads=1, disk_cache=True) as model:
        model.generate(tokens(0), **OPTIONS)
        if ended_by == "a lull":
            eventually(lambda: len(looks) > 5)
            assert not any(prompts.glob("*"))
            busy.clear()
        eventually(lambda: any(prompts.glob("*")))


@pytest.mark.parametrize("other", [{"twin": True}, {"weights": "f16"}, {"kv_type": "q8"}])
def test_another_models_pages_are_not_used(run, other):
    run(tokens(1))
    assert run(tokens(1), **other).usage.cached_tokens == 0


def test_replicas_share_what_is_on_disk(folder_of, run):
    def crowd():
        with tokenmill.load(folder_of("llama"), replicas=2, threads=2) as model:
            streams = [model.stream(tokens(seed % 4), **OPTIONS) for seed in range(8)]
            answers = [stream.answer() for stream in streams]
            assert all(engine.stats().steps for engine in model.engines)
        return answers

    for seed, (cold, warm) in enumerate(zip(crowd(), crowd(), strict=True)):
        assert warm.usage.cached_tokens >= 576 and warm.logprobs == cold.logprobs
        assert seed or run(tokens(0), disk_cache=False).logprobs == warm.logprobs


def test_pages_serve_only_the_adapter_and_the_scale_that_made_them(folder_of, run, tmp_path):
    def adapted(seed, scale=1.0, **loading):
        path = tmp_path / f"{seed}-{scale}-{len(loading)}" / "adapter"  # The name is the same.
        trained.write_peft(folder_of("llama"), path, seed)
        return run(tokens(1), lora={path: scale}, **loading)

    firsts = run(tokens(1)), adapted(0), adapted(1), adapted(0, 0.5)
    assert [answer.usage.cached_tokens for answer in firsts] == [0] * 4
    warm, off = adapted(1, threads=2), adapted(1, 0.0)
    assert warm.usage.cached_tokens == off.usage.cached_tokens == 576
    assert warm.logprobs == firsts[2].logprobs != firsts[0].logprobs == off.logprobs


def test_nothing_is_written_of_short_prompts_or_when_turned_off(run, prompts):
    run(tokens(1, 400))
    run(tokens(1), disk_cache=False)
    run(tokens(1), options=OPTIONS | {"cache_prompt": False})
    assert not prompts.exists()
    with pytest.raises(tokenmill.ModelError, match="disk_cache"):
        run(tokens(1), disk_cache="yes")


@pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX modes")
def test_files_are_the_owners_alone_and_hold_neither_text_nor_ids(run, folder_of, prompts):
    text = "The sky is blue, and the grass is green. " * 60
    run(text)
    with tokenmill.load(folder_of("llama"), threads=1) as model:
        ids = model.tokenize(text)[20:24]
    forms = [b"sky is", *(struct.pack(f"<4{width}", *ids) for width in "Hiq")]
    forms += [gap.join(map(str, ids)).encode() for gap in (",", ", ")]
    files = list(prompts.iterdir())
    assert prompts.stat().st_mode & 0o777 == 0o700 and len(files) > 16
    for path in files:
        assert path.stat().st_mode & 0o777 == 0o600
        assert not any(form in path.name.encode() + path.read_bytes() for form in forms)


@pytest.mark.parametrize("damage", ["flip", "cut", "empty", "swap", "remove"])
@pytest.mark.parametrize("family", ["llama", "gemma3", "qwen3_5"])
def test_a_damaged_file_is_computed_again_and_replaced(run, prompts, family, damage):
    cold = run(tokens(1), family)
    pages = sorted(prompts.glob("*.page"), key=os.path.getmtime, reverse=True)
    data = pages[5].read_bytes()
    flipped = data[:999] + bytes([data[999] ^ 1]) + data[1000:]
    bad = {"flip": flipped, "cut": data[:-1], "empty": b"", "swap": pages[6].read_bytes()}
    pages[5].write_bytes(bad[damage]) if damage in bad else pages[5].unlink()
    damaged, healed = run(tokens(1), family), run(tokens(1), family)
    assert damaged.usage.cached_tokens <= 5 * 32 and healed.usage.cached_tokens >= 576
    assert damaged.logprobs == healed.logprobs == cold.logprobs


def test_the_least_recently_used_goes_first_and_from_its_end(run, prompts):
    run(tokens(1))
    limit = int(2.6 * size_of(prompts))
    for seed in 2, 1, 3:
        run(tokens(seed), disk_cache=limit)
        assert size_of(prompts) <= limit
    first, third, second = (run(tokens(seed)).usage.cached_tokens for seed in (1, 3, 2))
    assert first == third == 576 and 0 < second < 400


def test_a_file_of_the_users_own_is_never_evicted(run, prompts):
    prompts.mkdir()
    (prompts / "system.txt").write_bytes(bytes(100_000))
    run(tokens(1), disk_cache=50_000)
    assert (prompts / "system.txt").exists()


def test_a_prompt_larger_than_the_cap_keeps_its_start(run, prompts):
    run(tokens(1), disk_cache=50_000)
    assert size_of(prompts) <= 50_000
    assert run(tokens(1)).usage.cached_tokens == 5 * 32


@pytest.mark.parametrize("trouble", ["full", "nearly full", "read-only"])
def test_a_disk_that_cannot_be_written_costs_one_warning(
    folder_of, run, prompts, full_disk, read_only, monkeypatch, caplog, trouble
):
    cold = run(tokens(1), disk_cache=False)
    prompts.mkdir()
    if trouble == "nearly full":
        usage = namedtuple("Usage", "total free")(1 << 40, 1 << 20)
        monkeypatch.setattr("shutil.disk_usage", lambda _: usage)
    with tokenmill.load(folder_of("llama"), threads=1, disk_cache=True) as model:
        blocked = {"full": full_disk(1000), "read-only": read_only(prompts)}
        with blocked.get(trouble, full_disk(1 << 40)):
            answers = [model.generate(tokens(seed), **OPTIONS) for seed in (1, 2)]
            model.engine.tier.flush()
    assert answers[0].logprobs == cold.logprobs and not list(prompts.iterdir())
    assert [record.message[:19] for record in caplog.records] == ["Cannot keep prompts"]


def test_a_cache_folder_that_cannot_be_made_costs_one_warning(tmp_path, monkeypatch, caplog):
    (tmp_path / "file").touch()
    monkeypatch.setenv("TOKENMILL_CACHE", str(tmp_path / "file"))
    for kind in "kernels", "kernels", "weights":
        assert storage.read_or_build(storage.cache_path(kind, 1), lambda: b"built") == b"built"
    assert len(caplog.records) == 1 and "TOKENMILL_CACHE" in caplog.text


@pytest.mark.parametrize("hangs", ["read", "write"])
def test_a_disk_that_hangs_stalls_no_other_request(folder_of, run, monkeypatch, hangs):
    run(tokens(1))
    hanging, go_on, usual = threading.Event(), threading.Event(), getattr(CacheFolder, hangs)
    slow = lambda *arguments: (hanging.set(), go_on.wait(PATIENCE), usual(*arguments))[2]  # noqa: E731
    monkeypatch.setattr(CacheFolder, hangs, slow)
    with tokenmill.load(folder_of("llama"), threads=1, disk_cache=True) as model:
        stream = model.stream(tokens(1 if hangs == "read" else 2), **OPTIONS)
        assert hanging.wait(PATIENCE)
        assert len(model.generate(tokens(3), **OPTIONS).token_ids) == 4
        go_on.set()
        assert len(stream.answer().token_ids) == 4


WRITER = """
import os, random, sys, tokenmill
from pathlib import Path
from tokenmill import storage
folder, prompts, dies = sys.argv[1:]
usual, replace = storage.cache_folder, storage.replace
storage.cache_folder = lambda kind: Path(prompts) if kind == "prompts" else usual(kind)
def halves(chunks):
    yield from chunks[:-1]
    yield chunks[-1][:5000]
    if len(os.listdir(prompts)) == int(dies):
        os.kill(os.getpid(), 9)
    yield chunks[-1][5000:]
model = tokenmill.load(folder, threads=1, disk_cache=True)
storage.replace = lambda path, chunks, **how: replace(
    path, halves(chunks) if path.suffix == ".page" else chunks, **how
)
for seed in 1, 2, 3:
    model.generate(random.Random(seed).choices(range(3, 384), k=600), max_tokens=1)
"""


def test_kill_9_in_a_write_keeps_the_pages_before_it(folder_of, run, prompts, killed):
    cold = run(tokens(1), disk_cache=False)
    done = subprocess.run([sys.executable, "-c", WRITER, folder_of("llama"), prompts, "8"])
    assert done.returncode == killed and len(list(prompts.glob("*.partial"))) == 1
    warm = run(tokens(1))
    assert warm.usage.cached_tokens == 7 * 32 and warm.logprobs == cold.logprobs


def test_two_processes_write_the_same_prompts_and_finish_at_exit(folder_of, run, prompts):
    cold = run(tokens(3), disk_cache=False)
    command = [sys.executable, "-c", WRITER, folder_of("llama"), prompts, "0"]
    writers = [subprocess.Popen(command, stderr=subprocess.PIPE) for _ in range(2)]
    assert [(writer.communicate()[1], writer.returncode) for writer in writers] == [(b"", 0)] * 2
    assert len(list(prompts.iterdir())) == 3 * 18
    warm = run(tokens(3))
    assert warm.usage.cached_tokens == 576 and warm.logprobs == cold.logprobs


def test_the_command_shows_and_clears_our_folders_and_no_others(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("TOKENMILL_CACHE", str(tmp_path))
    key = "0123456789abcdef" * 2
    ours = f"prompts/{key}.32.page", f"prompts/{key}.64.page", f"weights/{key}"
    theirs = "checkpoints/epoch-1/a", "prompts/system.txt", "thesis/a"
    for name in *ours, *theirs, "hub/models--a--b/blobs/a", f"triton/{'A2' * 26}/a.cubin":
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_bytes(bytes(1 << 20))
    if sys.platform != "win32":
        (tmp_path / "hub/models--c--d").symlink_to(tmp_path / "thesis")
    assert main(["cache"]) == 0
    lines = [line.split()[:4] for line in capsys.readouterr().out.splitlines()]
    assert ["prompts", "2.0", "MiB", "2"] in lines and lines[-1] == ["total", "5.0", "MiB"]
    assert main(["cache", "clear", "prompts"]) == 0 and (tmp_path / ours[2]).exists()
    assert main(["cache", "clear", "../thesis"]) == 1
    assert main(["cache", "clear"]) == 0
    left = {path for path in tmp_path.rglob("*") if path.is_file()}
    assert left == {tmp_path / name for name in theirs}


def test_each_tenant_and_salt_has_its_own_prompts_on_disk(folder_of, prompts):
    def cached(*scopes):
        with tokenmill.load(folder_of("llama"), threads=1, replicas=2) as model:
            views = ((model.for_client(tokenmill.Client(tenant)), salt) for tenant, salt in scopes)
            answers = [view.generate(tokens(1), cache_salt=salt, **OPTIONS) for view, salt in views]
        return [answer.usage.cached_tokens for answer in answers]

    assert cached(("a", None)) == [0]
    assert cached(("b", None), ("", None), ("a", "x"), ("a", None)) == [0, 0, 0, 576]
