import pytest

from tests import tiny
from tests.adapters import trained


@pytest.fixture(scope="session")
def base(tmp_path_factory):
    return tiny.write_folder(tmp_path_factory.mktemp("base"))


@pytest.fixture(scope="session")
def folders(base, tmp_path_factory):
    """Two plain adapters of different ranks and layers, and an activated one."""
    configs = {
        "wide": {"r": 19},
        "narrow": {"r": 2, "target_modules": ["k_proj", "up_proj", "lm_head"]},
        "activated": {"alora_invocation_tokens": [7, 8, 9]},
    }
    root = tmp_path_factory.mktemp("adapters")
    for seed, (name, config) in enumerate(configs.items()):
        trained.write_peft(base, root / name, seed, **config)
    return [root / name for name in configs]
