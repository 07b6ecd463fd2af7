"""The kernels as they are laid out for subgroups of 32 and 64, which most cards have.

lavapipe runs 16 lanes at most, whatever it reports. So here several of its subgroups act as one.
"""

import pytest

from tests.devices.gpu_ops import (  # noqa: F401
    test_element_wise_ops,
    test_experts,
    test_sparse_attention,
    test_the_best_tokens_and_the_mass_are_found_on_the_device,
    test_the_selective_scan_resumes_with_the_same_bits,
)
from tests.vulkan import test_ops
from tests.vulkan.conftest import LAVAPIPE, NO_MATRICES, pretend
from tokenmill.devices.vulkan import card, ir
from tokenmill.devices.vulkan.spirv import Op

pytestmark = pytest.mark.skipif(not LAVAPIPE, reason="needs mesa-lavapipe: `make test-vulkan`")
THREAD, SUBGROUP, LANE = 29, 40, 41  # among SPIR-V's built-ins


@pytest.fixture(params=[32, 64])
def gpu(request, vulkan, monkeypatch):
    size, real = request.param, card.find(vulkan).subgroup_size
    built_in, shuffle = ir.Emitter.built_in, ir.shuffle

    def wide_built_in(emitter, which, count=1):
        if which == SUBGROUP:
            emitter.thread = ir.Value(built_in(emitter, THREAD), "int")
            return (emitter.thread // size).id
        return (emitter.thread % size).id if which == LANE else built_in(emitter, which, count)

    def wide_shuffle(x, lane, op=Op.GroupShuffle):
        """Kernels shuffle by number only within eight lanes."""
        if op == Op.GroupShuffle:
            return shuffle(x, lane % real)
        if lane < real:
            return shuffle(x, lane, op)
        shared, thread = ir.Shared(ir.current().threads, kind=x.kind), ir.current().thread
        ir.barrier()
        shared[thread] = x
        ir.barrier()
        return shared[thread ^ lane]

    monkeypatch.setattr(ir.Emitter, "built_in", wide_built_in)
    monkeypatch.setattr(ir, "shuffle", wide_shuffle)
    pretend(monkeypatch, subgroup_size=size, sets_subgroup_size=False, **NO_MATRICES)
    return vulkan


def test_matmuls(gpu, rng):
    test_ops.test_tables_and_matrices_of_every_format(gpu, rng, "Q4_K")


def test_attention(gpu, rng):
    test_ops.test_attention_on_a_card_without_matrices(gpu, None, rng)
