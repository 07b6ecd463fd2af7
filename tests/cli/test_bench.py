"""`tokenmill bench`: what it counts and prints. No speed is asserted."""

import json
import sys
from unittest.mock import ANY

import pytest

import tokenmill
from tests.models import families
from tokenmill.cli import main
from tokenmill.cli.simulate import Recording
from tokenmill.devices.cpu import limits
from tokenmill.devices.cpu.simulation import Machine
from tokenmill.runtime.work import Work

SHORT = ["--prompt-tokens", "40", "--decode-tokens", "4", "--rounds", "1"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return str(families.write_folder(tmp_path_factory.mktemp("bench"), "llama"))


def test_figures_as_json(folder, capsys):
    assert main(["bench", folder, *SHORT, "--json", "--profile"]) == 0
    report = json.loads(capsys.readouterr().out)
    decode, machine = report["decode"], report["machine"]
    assert decode["of_limit"] == pytest.approx(decode["gb_s"] / machine["bandwidth_gb_s"])
    assert min(machine["int8_gmac_s"], report["prefill"]["tokens_per_second"]) > 0
    assert sys.platform == "win32" or report["python"]["http_us"] > 0
    assert all({"attention", "norm"} <= set(ops) for ops in report["profile"].values())


def test_figures_as_text(folder, capsys, monkeypatch):
    monkeypatch.setattr(limits, "bandwidth", lambda isa, threads: 12.5e9)
    assert main(["bench", folder, *SHORT, "--depth", "50"]) == 0
    _, *lines = capsys.readouterr().out.splitlines()
    assert [line.split()[0] for line in lines] == ["machine", "prefill", "decode", "Python"]
    assert "12.5 GB/s" in lines[0]


@pytest.mark.parametrize(
    "family", ["mixtral", "gemma3", "qwen3_5", pytest.param("qwen4_exp", marks=pytest.mark.large)]
)
def test_a_simulation_accounts_for_all_of_its_time(tmp_path, family, capsys, monkeypatch):
    monkeypatch.setattr(limits, "bandwidth", lambda isa, threads: 12.5e9)
    folder = str(families.write_folder(tmp_path, family))
    assert main(["bench", folder, *SHORT, "--depth", "70", "--simulate", "4,64", "--json"]) == 0
    few, many = json.loads(capsys.readouterr().out)["simulations"]
    assert (few["cores"], few["bandwidth_gb_s"], many["bandwidth_gb_s"]) == (4, 24, 384)
    for figures in few["prefill"], few["decode"], many["prefill"], many["decode"]:
        lost = sum(loss["share"] for loss in figures["losses"])
        assert figures["of_limit"] + lost == pytest.approx(1)
        assert sum(figures["causes"].values()) == pytest.approx(lost)
        assert {"op": "Python", "cause": "serial", "share": ANY} in figures["losses"]


def test_a_simulation_says_that_it_is_one(folder, capsys, monkeypatch):
    monkeypatch.setattr(limits, "bandwidth", lambda isa, threads: 12.5e9)
    flags = ["--simulate", "16", "--simulate-bandwidth", "0.001", "--simulate-hand-over", "3"]
    assert main(["bench", folder, *SHORT, *flags]) == 0
    text = capsys.readouterr().out
    assert "A simulation, not a measurement: 16 cores, 0.001 GB/s, 3 µs for a hand-over" in text
    assert text.count("of the limit, which bandwidth sets") == 2


def test_a_simulated_step_is_planned_for_its_cores(tmp_path):
    folder = families.write_folder(tmp_path, "llama", max_position_embeddings=4096)

    def attention_tasks(cores):
        recording = Recording(model.runner, Machine(cores, 1e9, 0), 512, depth=1, rounds=1)
        return sum(len(each.seconds) for each in recording.prefill if each.label == "attention")

    with tokenmill.load(folder, threads=1) as model:
        usual = model.runner.graphs[0]
        assert attention_tasks(64) > attention_tasks(1)
        assert model.runner.graphs[0] is usual and model.runner.device.launcher.threads == 1


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--ctx-size", "100"], "needs a context of 513"),
        (["--device", "reference"], "not measure the reference"),
        (["--replicas", "2"], "one replica"),
        (["--simulate", "16,0"], "'0' is not an integer from 1"),
        (["--simulate-bandwidth", "0"], "not a positive number"),
    ],
)
def test_what_cannot_be_measured_is_refused(folder, capsys, flags, message):
    assert main(["bench", folder, *flags]) == 1
    assert message in capsys.readouterr().err


def test_a_token_reads_only_the_experts_that_it_uses(tmp_path):
    sizes = {"hidden_size": 96, "intermediate_size": 192, "num_hidden_layers": 2}

    def work(top_k):
        folder = families.write_folder(
            tmp_path / str(top_k), "mixtral", num_experts_per_tok=top_k, **sizes
        )
        with tokenmill.load(folder, weights="f32") as model:
            return Work(model.runner)

    one, two, expert = work(1), work(2), 3 * 96 * 192
    assert two.bytes(0) - one.bytes(0) == 2 * 4 * expert
    # The last layer computes only the rows whose scores are wanted.
    assert two.products(10).total() - one.products(10).total() == 10 * expert
