from functools import cache

import pytest

from tests.models import families


@pytest.fixture(scope="session")
def folder_of(tmp_path_factory):
    return cache(lambda family: families.write_folder(tmp_path_factory.mktemp(family), family))
