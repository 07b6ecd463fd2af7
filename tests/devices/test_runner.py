"""What surrounds the kernels: checks, sizes, files on disk, threads and instruction sets."""

import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import llvmlite.binding as llvm
import numpy as np
import pytest

from tests.devices.networks import Network, outputs, random_tensor, start
from tests.scripted import eventually
from tokenmill.devices import RunnerOptions
from tokenmill.devices.cpu import isa as instruction_sets
from tokenmill.devices.cpu import jit, pool
from tokenmill.devices.cpu.kernels import (
    attention,
    embed,
    experts,
    key_blocks,
    lora,
    matmul,
    pages,
    prepare,
    recurrent,
    scores,
    unmasked,
    walk,
)
from tokenmill.errors import ModelError
from tokenmill.graph import Attention, DeltaRule, Linear, Routing
from tokenmill.graph.formats import FORMATS, GGUF_FORMATS
from tokenmill.graph.ops import Term
from tokenmill.runtime import host
from tokenmill.runtime.batch import Batch, Entry, Want
from tokenmill.runtime.sizing import Footprint, MemoryLimit, size_cache


def network(format="Q4_0", seed=0):
    table = random_tensor(np.random.default_rng(seed), format, 64, 256)
    return Network(table, lambda ops, x: ops.linear(x, Linear(table)))


@pytest.mark.parametrize(
    "batch",
    [
        Batch([Entry([64], 0, [0])]),
        Batch([Entry([-1], 0, [0])]),
        Batch([Entry([], 0, [0])]),
        Batch([Entry([1], -1, [0])]),
        Batch([Entry([1], 1024, [0] * 40)]),
        Batch([Entry([1], 32, [0])]),
        Batch([Entry([1], 0, [64])]),
        Batch([Entry([1], 0, [-1])]),
        Batch([Entry([1], 0, [0], Want(2))]),
        Batch([Entry([1], 0, [0], Want(1, 129))]),
        Batch([Entry([1], 0, [0], Want(1, 0))]),
        Batch([Entry([1] * 30, 0, [0])] * 9),
        Batch(copies=[(0, 64)]),
    ],
)
def test_no_bad_batch_reaches_a_kernel(batch):
    runner = start(network())
    with pytest.raises(ValueError):
        runner.run(batch)
    assert outputs(runner, [1]).shape == (1, 64)


def test_a_closed_runner_refuses_batches():
    runner = start(network())
    runner.close()
    runner.close()
    with pytest.raises(ValueError):
        outputs(runner, [1])


@pytest.mark.parametrize("format", list(GGUF_FORMATS))
def test_weights_run_at_their_stored_size(format):
    table = random_tensor(np.random.default_rng(0), format, 96, 256)  # whole strips in every set
    ratio = start(Network(table, lambda ops, x: x)).device.weight_bytes / table.read(0, 96).nbytes
    assert 1 <= ratio <= (1.08 if FORMATS[format].codebook else 1)


def test_a_model_that_does_not_fit_is_refused_unread(monkeypatch):
    monkeypatch.setattr(host, "usable_memory", lambda: 2**20)
    with pytest.raises(ModelError, match="GB"):
        start(network(), fingerprint=lambda: pytest.fail("the weights were hashed"))


def test_an_instruction_set_that_the_cpu_lacks_is_refused(monkeypatch):
    lacking = next(
        n for n, s in instruction_sets.SETS.items() if s not in instruction_sets.available()
    )
    for name in (lacking, "mmx"):
        monkeypatch.setenv("TOKENMILL_ISA", name)
        with pytest.raises(ModelError, match=f"{name}.*this CPU has: .*plain"):
            start(network())


def test_a_set_that_has_never_run_is_not_the_default(monkeypatch):
    monkeypatch.delenv("TOKENMILL_ISA", raising=False)
    monkeypatch.setattr(instruction_sets, "available", lambda: list(instruction_sets.SETS.values()))
    assert instruction_sets.choose().name == "avx512"


@pytest.mark.parametrize(
    ("name", "triple"),
    [
        ("amx", "x86_64-unknown-linux-gnu"),
        ("avx512", "x86_64-unknown-linux-gnu"),
        ("avxvnni", "x86_64-unknown-linux-gnu"),
        ("avx2", "x86_64-pc-windows-msvc-elf"),
        ("plain", "x86_64-unknown-linux-gnu"),
        ("neon", "arm64-apple-darwin"),
        ("plain", "aarch64-unknown-linux-gnu"),
    ],
)
def test_kernels_compile_for_other_machines_and_call_no_library(monkeypatch, name, triple):
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    isa = instruction_sets.SETS[name]
    monkeypatch.setattr(llvm, "get_process_triple", lambda: triple)
    heads = pages.Heads(3, 2, 64, "f16", window=100)
    shape = key_blocks.Shape(4, 2, 72, isa.has_pairs)
    forms = {
        format: prepare.InputFormat.of(format, isa, 256)
        for format in ("Q8_0", "Q6_K", "IQ4_XS", "F16")
    }
    term = Term("normalize", (Term.input(0),), (1e-5, True, 0.0, 300))
    for function in ("silu", "gelu", "softplus"):
        term = Term(function, (term,))
    for kernel, *constants in [
        *[(matmul.matmul, *pair, True, True, True, "F16") for pair in forms.items()],
        (prepare.evaluate, term, 300, 300, forms["Q6_K"]._replace(mixed=True)),
        (experts.choose, 128, Routing(8)),
        (experts.sort, 128, 8),
        (recurrent.convolve, 300, 4),
        (recurrent.delta_rule, DeltaRule(0, 2, 4, 128, 128)),
        (pages.store, heads, (0, 1) * 16),
        (lora.down, "F16", forms["Q8_0"]),
        (pages.move, heads, 32),
        (key_blocks.pack, shape, (0,) * 36),
        (unmasked.attend, shape, (0,) * 36, 0.125, 128),
        (embed.gather, 300, 3),
        (attention.attend, heads, (0,) * 32, 0.125, 128, 16, False, False),
        (attention.merge, heads, True, False),
        (embed.embed, "F16"),
        (scores.top_k, 1000),
    ]:
        code = jit.build("kernel", kernel, isa, *constants)
        assert b"kernel" in code
        for library in (b"chkstk", b"fmaf", b"sqrtf", b"hfsf2", b"sfhf2", b"memcpy", b"memset"):
            assert library not in code, kernel.__name__


def test_models_on_several_threads_share_the_pool():
    runners = [start(network(seed=seed), threads=1 + seed) for seed in range(4)]
    want = [outputs(runner, list(range(64))) for runner in runners]
    with ThreadPoolExecutor(4) as pool:
        got = list(pool.map(lambda runner: outputs(runner, list(range(64)), [1] * 64), runners))
    np.testing.assert_array_equal(got, want)


def test_threads_that_share_ranges_of_tasks_give_the_same_bits():
    tokens = list(range(64)) * 4
    one, many = (outputs(start(network(), threads=n), tokens) for n in (1, walk.MOST_RANGES + 3))
    np.testing.assert_array_equal(many, one)


@pytest.mark.parametrize("threads", [1, 3])
def test_python_runs_behind_the_kernels_and_changes_no_bit(threads):
    runner, running = start(network(), threads=threads), []
    shared, entry = pool.POOL._shared, Entry(list(range(32)), 0, [0], Want(1))

    def meanwhile():
        running.append(shared[walk.RUNNING])
        if threads > 1:  # The workers finish the step alone.
            eventually(lambda: not shared[walk.RUNNING])

    def failing():
        raise OSError

    want = runner.run(Batch([entry]))[0][0].logits()
    with pytest.raises(OSError):
        runner.run(Batch([entry._replace(tokens=[1] * 32)], meanwhile=failing))
    assert not shared[walk.RUNNING]
    got = runner.run(Batch([entry], meanwhile=meanwhile))[0][0].logits()
    np.testing.assert_array_equal(got, want)
    assert running[0] or threads > 1


def test_a_worker_on_its_way_to_sleep_joins_the_next_program(monkeypatch):
    walks, may_leave = threading.Semaphore(0), threading.Event()

    def walk(self, program=0):
        if not program:
            walks.release()
            may_leave.wait()

    monkeypatch.setattr(pool._NativeThread, "walk", walk)
    threads = pool.Pool()
    threads.run(1, 2)
    assert walks.acquire(timeout=60)
    threads.run(1, 2)
    may_leave.set()
    assert walks.acquire(timeout=60)


def test_idle_workers_go_to_sleep():
    outputs(start(network(), threads=3), [1])
    for _ in range(600):  # On a busy machine, each of a worker's yields can last a time slice.
        before = time.process_time()
        time.sleep(0.1)
        if time.process_time() - before < 0.005:
            return
    pytest.fail("the process still uses the CPU")


def test_python_exits_while_workers_spin(tmp_path, monkeypatch):
    monkeypatch.setenv("TOKENMILL_CACHE", str(tmp_path))
    script = """
from tests.devices.test_runner import *
from tokenmill.devices.cpu.kernels import walk
walk._YIELDS = 2**60
outputs(start(network(), threads=8), [1])
"""
    assert subprocess.run([sys.executable, "-c", script], timeout=60).returncode == 0


def test_a_card_sizes_a_model_whose_layers_all_have_windows(monkeypatch):
    monkeypatch.setattr(RunnerOptions, "on_card", property(lambda _: True))
    monkeypatch.setattr(
        RunnerOptions, "__post_init__", lambda _: None
    )  # It would look for the card.
    windowed = Network(network().table, None, caches=[Attention(0, 1, 1, 64, 1.0, 128)])
    size = size_cache(RunnerOptions(), windowed, Footprint(2**20, 0, 2**16), MemoryLimit(2**32))
    assert (size.context, size.window) == (1024, 128) and size.pages >= size.window_pages > 32
