import gc
from types import SimpleNamespace

import numpy as np
import pytest

from tests.devices.networks import Network, outputs, random_tensor, start
from tokenmill import storage
from tokenmill.graph import Linear


@pytest.fixture
def root(tmp_path, monkeypatch):
    """An empty cache folder."""
    monkeypatch.setenv("TOKENMILL_CACHE", str(tmp_path / "cache"))
    (tmp_path / "cache").mkdir()
    return storage.cache_root()


@pytest.fixture
def free(root, monkeypatch):
    """Leaves so many bytes free on the disk, until packed weights are written or removed."""

    def taken():
        return sum(path.stat().st_size for path in root.glob("weights/*"))

    def free(size):
        limit = size + taken()
        monkeypatch.setattr(
            "shutil.disk_usage", lambda _: SimpleNamespace(total=2**40, free=limit - taken())
        )

    return free


@pytest.fixture
def started(root):
    """Starts a network with 2.5 MB of weights, which differ by seed."""

    def started(seed=0, **options):
        table = random_tensor(np.random.default_rng(seed), "Q8_0", 2304, 1024)
        network = Network(table, lambda ops, x: ops.linear(x, Linear(table)))
        return start(network, **{"fingerprint": lambda: str(seed)} | options)

    return started


@pytest.fixture
def load(started):
    """Returns the logits, and whether the weights had to be packed."""

    def load(seed=0, **options):
        packed = []
        runner = started(seed, progress=lambda *done: packed.append(done), **options)
        logits = outputs(runner, [1, 2]).tolist()
        runner.close()
        gc.collect()  # A file that is still mapped counts as in use.
        return logits, bool(packed)

    return load
