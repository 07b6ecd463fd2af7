"""Whole models through the kernels. The interpreter is slow, so without a card most are `large`."""

import pytest

from tests import tiny
from tests.adapters import trained
from tests.devices.cuda.machine import HAS_CARD
from tests.devices.gpu_models import *  # noqa: F403
from tests.devices.gpu_models import SMALL, TOKENS, answer, load
from tests.models import families
from tokenmill.cli import main
from tokenmill.runtime.work import Work

slow = (lambda test: test) if HAS_CARD else pytest.mark.large


@slow
def test_a_mixture_that_is_split_with_the_cpu_answers_as_transformers_does(tmp_path):
    import torch

    folder = families.write_folder(tmp_path, "mixtral", num_hidden_layers=3)
    with load(folder, "cuda", weights="f32", gpu_layers=3, n_cpu_moe=2) as model:
        result, logprobs = answer(model, TOKENS[:5], 2)
        assert list(model.runner.devices) == ["cuda", "cpu"]
    logits = families.transformers_logits(folder, TOKENS[:5] + result.token_ids[:-1])[-2:]
    expected = torch.tensor(logits).log_softmax(-1).max(-1).values
    assert logprobs == pytest.approx(expected.tolist(), abs=2e-4)


def test_bench_counts_the_same_work_as_on_the_cpu(tmp_path):
    folder = families.write_folder(tmp_path, "mixtral", hidden_size=128, intermediate_size=128)
    ours, cpu = (Work(trained.runner_of(folder, device=device)) for device in ("cuda", "cpu"))
    assert ours.products(9) == cpu.products(9)
    assert ours.bytes(9) - ours.bytes(0) == cpu.bytes(9) - cpu.bytes(0) > 0


@slow
def test_the_bench_command(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("tokenmill.devices.cuda.limits._READ_BYTES", 2**20)
    monkeypatch.setattr("tokenmill.devices.cuda.limits._SIDE", 64)
    line = ["bench", str(tiny.write_folder(tmp_path, **SMALL)), "--device", "cuda", "--rounds", "1"]
    assert main([*line, "--prompt-tokens", "4", "--decode-tokens", "2"]) == 0
    _, machine, *rest = capsys.readouterr().out.splitlines()
    assert machine.endswith("GMAC/s in f16") and len(rest) == 3
    assert main([*line, "--prompt-tokens", "4", "--decode-tokens", "2", "--profile"]) == 1
    assert "--profile" in capsys.readouterr().err


@slow
def test_the_benchmark_runs(monkeypatch, request):
    monkeypatch.syspath_prepend(request.config.rootpath / "benchmarks")
    from benchmarks import gpu

    flags = "--prompt 20 --steps 1 --users 2 --rounds 1 --bandwidth 1"
    config = {"model_type": "llama"} | tiny.CONFIG | SMALL
    figures = gpu.measure(config, "Q4_0", gpu.parser().parse_args(flags.split()))
    assert len(figures) == 5 and min(figures.values()) > 0
