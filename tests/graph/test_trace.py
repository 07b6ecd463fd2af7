"""Generated code checks no bounds, so a model whose shapes do not fit is refused when traced."""

import numpy as np
import pytest

from tests.devices.networks import Network, random_tensor, rope, start
from tokenmill.errors import ModelError
from tokenmill.graph import Attention, Bias, Convolution, DeltaRule, Linear, Routing, StateSpace

LAYER = Attention(0, 2, 2, 16, 1.0)
CONVOLUTION, DELTA_RULE = Convolution(1, 32, 4), DeltaRule(2, 2, 2, 16, 16)
SCAN = StateSpace(3, 4, 2, 8, 16)


def tensor(*shape):
    return random_tensor(np.random.default_rng(0), "F32", *shape)


def experts(ops, x, routing, *shape):
    return ops.experts(x, x, routing, lambda rows: ops.linear(rows, Linear(tensor(*shape))))


MISFITS = {
    "does not cover the vocabulary": lambda ops, x: ops.embed(tensor(8, 32)),
    "learned only 8 positions": lambda ops, x: ops.embed_positions(tensor(8, 32), x),
    "does not take rows of 32": lambda ops, x: ops.linear(x, Linear(tensor(32, 64))),
    "has a wrong bias": lambda ops, x: ops.linear(x, Linear(tensor(32, 32), tensor(8))),
    "does not fit rows of 32": lambda ops, x: ops.multiply(x, tensor(5)),
    "rows of 32, and not of 16": lambda ops, x: ops.add(x, ops.columns(x, 0, 16)),
    "rows of other tokens": lambda ops, x: ops.add(x, ops.hidden(x)),
    "lack columns 16 to 48": lambda ops, x: ops.columns(x, 16, 48),
    "norms of 5": lambda ops, x: ops.normalize(x, 1e-5, 5),
    "does not declare the cache": lambda ops, x: ops.attend(x, LAYER._replace(layer=5), None),
    "RoPE turns 18 of 16": lambda ops, x: ops.attend(x, LAYER, rope(9)),
    "an axis that positions do not have": lambda ops, x: ops.attend(x, LAYER, rope(2, (0, 3))),
    "one sink": lambda ops, x: ops.attend(x, LAYER, None, tensor(3)),
    "position bias": lambda ops, x: ops.attend(x, LAYER, None, bias=Bias(np.zeros((1, 3), "f"))),
    "no encoder to attend to": lambda ops, x: ops.attend_across(x, LAYER),
    "has a wrong shape": lambda ops, x: ops.convolve(x, tensor(32, 3), CONVOLUTION),
    "rows of 2, and not of 32": lambda ops, x: ops.delta_rule(x, x, x, x, x, DELTA_RULE),
    "cannot choose 9 of 8": lambda ops, x: experts(ops, x, Routing(9, sigmoid=True, groups=4)),
    "5 equal groups": lambda ops, x: experts(ops, x, Routing(2, sigmoid=True, groups=5)),
    "rows of 4, and not of 32": lambda ops, x: ops.selective_scan(x, x, x, x, x, SCAN),
    "do not divide into 5 heads": lambda ops, x: ops.multiply_heads(x, ops.columns(x, 0, 5)),
    "cannot choose 33 of 32": lambda ops, x: experts(ops, x, Routing(33), 32, 32, 32),
    "does not take rows": lambda ops, x: experts(ops, x, Routing(2), 4, 32, 32),
}


@pytest.mark.parametrize("problem", MISFITS)
def test_shapes_that_do_not_fit_are_refused_by_name(problem):
    caches = [LAYER, CONVOLUTION, DELTA_RULE, SCAN]
    network = Network(tensor(64, 32), MISFITS[problem], caches=caches)
    with pytest.raises(ModelError, match=problem):
        start(network)
