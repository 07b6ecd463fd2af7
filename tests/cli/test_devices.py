"""`tokenmill devices`, its verdicts, and what `--device` makes of them."""

import json
import sys
from contextlib import closing

import numpy as np
import pytest

import tokenmill
from tests import tiny
from tests.devices.stand_ins import StandIn
from tokenmill import devices
from tokenmill.cli import devices as command
from tokenmill.cli import main, serve
from tokenmill.cli.devices import trial
from tokenmill.cli.flags import Parser
from tokenmill.cli.served_models import make_catalog
from tokenmill.devices import choice, verdicts
from tokenmill.devices.cpu.executable import CpuExecutable
from tokenmill.devices.verdicts import Verdict
from tokenmill.errors import ModelError
from tokenmill.runtime import host

GB = 10**9


@pytest.fixture(scope="module")
def model_file(tmp_path_factory):
    return tiny.write_folder(tmp_path_factory.mktemp("tiny"))


@pytest.fixture
def taken(model_file, caplog):
    """Loads a model, and gives the devices that it runs on."""

    def load(**options):
        with caplog.at_level("INFO", "tokenmill"), tokenmill.load(model_file, **options) as model:
            return sorted(model.runner.devices)

    return load


def catalog_of(*words):
    serve.add_arguments(parser := Parser())
    return make_catalog(parser.parse_args([*map(str, words)]))


def test_auto_points_to_the_command_once_until_it_has_run(machine, taken, monkeypatch, caplog):
    [gpu] = machine.install(GB)
    monkeypatch.setattr(choice, "_may_have_gpu", lambda: True)
    assert taken() == taken() == ["cpu"]
    assert caplog.text.count("Run `tokenmill devices`") == 1
    verdicts.save([Verdict(gpu, None, 3.0)])
    assert taken() == ["vulkan:0"]
    assert taken(kv_type="q16") == ["cpu"] and taken(gpu_layers=0) == ["cpu"]


def test_the_memory_for_models_follows_where_they_would_run(machine, tmp_path):
    ram = host.usable_memory()
    verdicts.save([Verdict(machine.install(8 * GB, 2 * GB)[0], None, 3.0)])
    assert devices.memory_of("auto") == devices.memory_of("vulkan") == 8 * GB
    assert devices.memory_of("vulkan", shares=[4, 1]) == 10 * GB
    for flags in ["-ngl", "0"], ["--kv-type", "q16"]:
        assert catalog_of(*flags, "--models-dir", tmp_path).pool.memory == int(0.9 * ram)
    assert devices.memory_with_cpu("auto") == ram + 8 * GB
    machine.install(GB // 10)  # Another program has taken the rest.
    assert devices.memory_of("auto") == ram
    machine.install(2 * GB, kind="integrated")
    assert devices.memory_with_cpu("auto") == devices.memory_with_cpu("cpu") == ram


def test_a_server_of_many_models_unloads_one_rather_than_split_the_next(machine, tmp_path):
    for name in "abcd":
        tiny.write_folder(tmp_path / name, intermediate_size=1024, max_position_embeddings=256)
    machine.install(int(2.65 * tokenmill.describe(tmp_path / "a").weight_bytes))
    catalog = catalog_of("--models-dir", tmp_path, "--device", "vulkan", "--threads", 1)
    with closing(catalog.pool) as pool:
        for name in "ab":
            (instance := pool.acquire(catalog.named(name))).ready.result()
            assert (instance.model.on_gpu, instance.model.cpu_bytes) == (True, 0)
            pool.release(instance)


def test_a_card_with_two_drivers_counts_once(machine):
    first, second = machine.install(GB, GB)
    machine.gpus = [first, first._replace(name="vulkan:2", driver="other 1.0"), second]
    verdicts.save(map(Verdict, machine.gpus, [None] * 3, [8.0, 9.0, 7.0]))
    assert [gpu.name for gpu in choice.automatic()] == ["vulkan:2", "vulkan:1"]
    assert choice.all_of("vulkan") == ["vulkan:0", "vulkan:1"]


@pytest.mark.parametrize(
    ("kind", "failure", "speedup"),
    [("software", None, 9.0), ("integrated", None, 0.9), ("discrete", "it is wrong", 9.0)],
)
def test_auto_leaves_a_slow_a_failed_and_a_software_gpu(machine, taken, kind, failure, speedup):
    verdicts.save([Verdict(machine.install(GB, kind=kind)[0], failure, speedup)])
    assert taken() == ["cpu"]


def test_auto_takes_the_fastest_and_spreads_only_what_needs_it(machine, taken):
    for size, wanted in (GB, ["vulkan:1"]), (250_000, ["vulkan:1", "vulkan:2"]):
        found = machine.install(GB, size, size)
        verdicts.save(map(Verdict, found, [None] * 3, [2.0, 9.0, 6.0]))
        assert taken() == wanted


def test_a_failed_gpu_is_refused_until_its_driver_changes(machine, taken, caplog):
    verdicts.save([Verdict(machine.install(GB)[0], "its logits are not finite")])
    with pytest.raises(ModelError, match=r"\(Card 0\) failed its check: its logits are not finite"):
        tokenmill.load("missing.gguf", device="vulkan")
    machine.install(GB, driver="acme 2.0")
    assert taken(device="vulkan") == taken(device="vulkan") == ["vulkan"]
    assert caplog.text.count("has not been checked") == 1


@pytest.mark.parametrize("change", ["driver", "version", "damage"])
def test_a_pass_holds_for_one_driver_and_one_version(machine, taken, monkeypatch, change):
    monkeypatch.setattr(choice, "_may_have_gpu", lambda: True)
    verdicts.save([Verdict(machine.install(GB)[0], None, 3.0)])
    if change == "driver":
        machine.install(GB, driver="acme 2.0")
    elif change == "version":
        monkeypatch.setattr(verdicts, "__version__", "0.0.0")
    else:
        verdicts._path().write_bytes(verdicts._path().read_bytes().replace(b"3.0", b"9.0"))
    assert taken() == ["cpu"] and choice._point_to_command.cache_info().currsize == 1


def test_verdicts_survive_an_interrupted_write(machine, monkeypatch):
    first, second = (Verdict(gpu, None, 3.0) for gpu in machine.install(GB, GB))
    verdicts.save([first])

    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr("os.replace", interrupt)
    with pytest.raises(KeyboardInterrupt):
        verdicts.save([second])
    assert verdicts.read() == [first]


@pytest.mark.parametrize(
    ("fault", "failure"),
    [
        (lambda logits, first: logits, None),
        (lambda logits, first: logits * np.nan, "its logits are not finite"),
        (lambda logits, first: np.roll(logits, 1), "its logits differ from the CPU's by 14"),
        (lambda logits, first: logits * (1 + first * 1e-6), "its logits change with the batch"),
    ],
)
def test_the_trial_finds_each_kind_of_fault(machine, monkeypatch, fault, failure):
    class Faulty(CpuExecutable):
        def read(self, x, first, count):
            return fault(super().read(x, first, count), first)

    def executable(self, limits):
        return Faulty(limits, self.launcher, self.weights, self.caches, self.cache_type)

    machine.install(GB)
    monkeypatch.setattr(StandIn, "executable", executable)
    found = trial.run("vulkan:0", trial.SMALL)
    assert found["failure"].startswith(failure) if failure else found["speedup"] > 0


CHILD = """
import json, os, sys, time
action, name = sys.argv[1:]
print("a driver's chatter", end="")
if name == "cuda":
    answer = {"error": "torch is missing"}
elif action == "list":
    answer = {"result": [[f"vulkan:{n}", f"Card {n}", "discrete", "acme 1.0", str(n), 10**9]
                         for n in range(4)]}
elif name == "vulkan:0":
    speeds = {"prompt": [900, 100], "decoding": [50, 10]}
    answer = {"result": {"failure": None, "error": 0.02, "speeds": speeds, "speedup": 126.0}}
elif name == "vulkan:1":
    print("the driver gave up", file=sys.stderr, flush=True)
    os._exit(3)
elif name == "vulkan:2":
    answer = {"result": {"skipped": "it has 0.1 GB free"}}
else:
    time.sleep(60)
print("\\nanswer: " + json.dumps(answer))
"""


def test_the_command_outlives_a_crash_and_keeps_the_verdicts(machine, taken, monkeypatch, capsys):
    machine.install(GB, GB, GB, GB)
    monkeypatch.setattr(command, "_CHILD", (sys.executable, "-S", "-c", CHILD))
    assert main(["devices", "vulkan:0", "vulkan:1", "vulkan:2"]) == 0
    shown = capsys.readouterr().out
    assert "decoding: 50 tokens/s, and 10 on the CPU" in shown and "0.1 GB free" in shown
    assert "passed, at 126 times the CPU's speed" in shown
    assert "refused: its process ended with the status 3 (the driver gave up)" in shown
    monkeypatch.setattr(command, "_SECONDS_TO_CHECK", 0.2)
    assert main(["devices", "vulkan:3"]) == 0
    assert "no answer in 0.2 seconds" in capsys.readouterr().out

    assert main(["devices", "--no-check", "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert [gpu["status"] for gpu in report["gpus"]] == ["passed", "failed", "unchecked", "failed"]
    assert report["unavailable"] == {"cuda": "torch is missing"}
    assert report["auto"] == taken() == ["vulkan:0"]
    assert main(["devices", "cuda"]) == 1
    assert "there is no GPU 'cuda': torch is missing" in capsys.readouterr().err
