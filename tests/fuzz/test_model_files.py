"""A model file with impossible shapes or sizes is refused before anything is allocated."""

import subprocess
import sys
from functools import cache

import pytest

from tests.fuzz.effort import SEED, TIMES
from tests.fuzz.subjects import SUBJECTS

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's limits on a process")

FEW = ["decoder-llama", "gguf-llama", "encoder-bert", "projector-smolvlm", "peft-llama"]
CHOSEN = FEW if TIMES == 1 else list(SUBJECTS)


@pytest.fixture(scope="module")
def faults(tmp_path_factory):
    root = tmp_path_factory.mktemp("subjects")

    @cache
    def folder_of(name):
        SUBJECTS[name](root / name)
        return root / name

    def run(trial, count, *names):
        arguments = trial, str(count), str(SEED), *map(folder_of, names)
        command = [sys.executable, "-m", "tests.fuzz.trials", *arguments]
        return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout

    return run


def test_each_size_that_is_impossible_is_refused_with_little_memory(faults):
    assert not faults("impossible", 1, *CHOSEN)


def test_a_file_with_any_value_changed_is_refused_with_little_memory_or_runs(faults):
    assert not faults("damaged", 3 * TIMES, *CHOSEN)


def test_sizes_that_are_odd_but_possible_stay_within_bounds(faults):
    folders = [name for name in CHOSEN if name.startswith(("decoder", "encoder", "tower", "whis"))]
    assert not faults("resized", 1 + TIMES // 10, *folders[: None if TIMES > 1 else 1])
