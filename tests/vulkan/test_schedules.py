"""Through the real engine, no batch, chunk, cache hit, draft or preemption changes a bit."""

import pytest

from tests import tiny
from tests.engine.conftest import clock  # noqa: F401
from tests.engine.test_equal_bits import check_schedules
from tests.models import families
from tokenmill.checkpoints import open_checkpoint


def test_a_dense_model(vulkan, tmp_path, clock):  # noqa: F811
    check_schedules(open_checkpoint(tiny.write_folder(tmp_path)), clock, "q4", "f16", device=vulkan)


@pytest.mark.large
@pytest.mark.parametrize("family", ["gemma4_moe", "qwen3_5"])
def test_windows_experts_and_states(vulkan, tmp_path, clock, family):  # noqa: F811
    repetitive = {"tie_word_embeddings": True, "initializer_range": 0.04}
    folder = families.write_folder(tmp_path, family, **repetitive)
    check_schedules(open_checkpoint(folder), clock, "q8", "q8", device=vulkan)
