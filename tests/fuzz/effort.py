"""How hard the fuzzers try. FUZZ=100 runs each a hundred times as long, on new seeds."""

import os
import random

from hypothesis import HealthCheck, settings

TIMES = int(os.environ.get("FUZZ", "1"))
SEED = 0 if TIMES == 1 else random.randrange(1 << 32)


def examples(count):
    return settings(
        max_examples=count * TIMES,
        derandomize=TIMES == 1,
        deadline=None,
        database=None,
        suppress_health_check=list(HealthCheck),
    )
