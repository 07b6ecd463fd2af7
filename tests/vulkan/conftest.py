"""These tests run on the machine's GPU, or under `on_lavapipe.sh`, as `make test-vulkan` does.

There, every test also fails on any message of Khronos' validation layer, and on any module that
`spirv-val` rejects.
"""

import os
import subprocess

import pytest

from tests.devices.conftest import rng  # noqa: F401
from tests.models.conftest import folder_of  # noqa: F401
from tokenmill.devices.vulkan import binding, card
from tokenmill.devices.vulkan.gpu import Gpu

LAVAPIPE = os.environ.get("LAVAPIPE")
NO_MATRICES = {"int8_matrices": None, "f16_matrices": None}


@pytest.fixture(scope="session")
def validation_log(tmp_path_factory):
    """Opens Vulkan anew with the layer on. GpuProgram that the tests start run without it."""
    if not LAVAPIPE:
        if not any(each.kind != "software" and not each.lacks for each in card.cards()):
            pytest.skip("needs a GPU with a Vulkan driver, or mesa-lavapipe: `make test-vulkan`")
        return None
    folder = tmp_path_factory.mktemp("validation")
    (folder / "vk_layer_settings.txt").write_text(
        "khronos_validation.validate_sync = true\n"
        "khronos_validation.report_flags = error,warn\n"
        "khronos_validation.debug_action = VK_DBG_LAYER_ACTION_LOG_MSG\n"
        f"khronos_validation.log_filename = {folder / 'log'}\n"
    )
    for remembered in binding.instance, binding._function, card.cards:
        remembered.cache_clear()
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("VK_INSTANCE_LAYERS", "VK_LAYER_KHRONOS_validation")
        patch.setenv("VK_LAYER_SETTINGS_PATH", str(folder))
        assert card.cards()
    return folder / "log"


def assert_valid(code):
    command = [f"{LAVAPIPE}/env/bin/spirv-val", "--target-env", "vulkan1.3", "-"]
    result = subprocess.run(command, input=code, capture_output=True)
    assert result.returncode == 0, result.stderr.decode()


def pretend(monkeypatch, **traits):
    changed = [each._replace(**traits) for each in card.cards()]
    monkeypatch.setattr(card, "cards", lambda: changed)


@pytest.fixture
def vulkan(validation_log, monkeypatch):
    """The device's name."""
    if not LAVAPIPE:
        yield "vulkan"
        return
    compile, seen = Gpu.compile, validation_log.stat().st_size

    def validated(gpu, code, *flags):
        assert_valid(code)
        return compile(gpu, code, *flags)

    monkeypatch.setattr(Gpu, "compile", validated)
    yield "vulkan"
    assert validation_log.read_bytes()[seen:].decode() == ""


@pytest.fixture
def gpu(vulkan):
    return vulkan


@pytest.fixture
def without_matrices(vulkan, monkeypatch):
    """As a card that has no cooperative matrices."""
    pretend(monkeypatch, **NO_MATRICES)
