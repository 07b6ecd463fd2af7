"""In every family, a token's logits depend on its prefix alone."""

import pytest

from tests.engine.conftest import clock  # noqa: F401
from tests.engine.test_equal_bits import check_schedules
from tests.models import families
from tokenmill.checkpoints import open_checkpoint


@pytest.mark.parametrize("family", families.FAMILIES)
def test_logits_are_bit_equal_however_a_prompt_is_scheduled(tmp_path, clock, family):  # noqa: F811
    # These make a random model repeat itself, so that lookup has something to find.
    repetitive = {"tie_word_embeddings": True, "initializer_range": 0.04}
    folder = families.write_folder(tmp_path, family, **repetitive)
    check_schedules(open_checkpoint(folder), clock, "q8", "f16")
