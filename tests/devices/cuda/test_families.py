"""Every kind of model. The interpreter is slow, so without a card these are `large`."""

import pytest

from tests.devices.cuda.machine import HAS_CARD
from tests.devices.gpu_families import *  # noqa: F403

pytestmark = [] if HAS_CARD else pytest.mark.large
