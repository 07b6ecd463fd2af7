"""The kernels for real cards' matrix units and real models' heads, which lavapipe cannot run.

They are emitted and validated, and must fit in the shared memory that `card.py` asks of a card.
"""

import pytest

from tests.vulkan.conftest import LAVAPIPE, assert_valid
from tokenmill.devices.vulkan import cache, card, ir, packing, tuning
from tokenmill.devices.vulkan.card import MatrixShape
from tokenmill.devices.vulkan.kernels import attention, matmul
from tokenmill.devices.vulkan.kernels.pages import Pages
from tokenmill.devices.vulkan.kernels.rows import RowCount
from tokenmill.devices.vulkan.kernels.unpack import Packed
from tokenmill.devices.vulkan.program import Dispatch
from tokenmill.graph import Attention

pytestmark = pytest.mark.skipif(not LAVAPIPE, reason="needs spirv-val: `make test-vulkan`")
UNITS = {
    "NVIDIA": (32, (16, 16, 32), (16, 16, 16)),
    "narrow": (32, (16, 8, 32), (16, 8, 8)),
    "AMD": (32, (16, 16, 16), (16, 16, 16)),
    "Intel Xe": (8, (8, 8, 32), (8, 8, 16)),
    "Intel Xe2": (16, (8, 16, 32), (8, 16, 16)),
    "none": (64, None, None),
}
FLOATS, INTEGERS, ADDRESSES = (ir.Array(0, 4, kind) for kind in ("float", "int", "address"))


class Validator:
    """Takes the place of a `Gpu`."""

    def __init__(self, card):
        self.card, self.pipelines, self.shared_bytes = card, {}, 0

    def compile(self, code):
        assert_valid(code)
        assert 0 < self.shared_bytes <= 2**15
        self.shared_bytes = 0


@pytest.fixture(params=UNITS)
def gpu(request, vulkan, monkeypatch):
    size, *shapes = UNITS[request.param]
    int8, f16 = (shape and MatrixShape(*shape) for shape in shapes)
    own = card.find(vulkan)._replace(subgroup_size=size, int8_matrices=int8, f16_matrices=f16)
    gpu, declare = Validator(own), ir.Shared.__init__

    def counted(shared, rows, stride=1, kind="int"):
        gpu.shared_bytes += 4 * rows * stride
        declare(shared, rows, stride, kind)

    monkeypatch.setattr(ir.Shared, "__init__", counted)
    return gpu


def test_attention(gpu):
    """As Phi-3, Llama, Gemma and DeepSeek have it."""
    partials, pages = attention.Partials(FLOATS, FLOATS, 4), Pages(ADDRESSES, INTEGERS, FLOATS)
    for size, latent in (96, 0), (128, 0), (256, 0), (64, 512):
        layer = Attention(0, 8, 1, size, 1.0, latent=latent)
        read = layer, pages, cache.parts(layer, "f16"), FLOATS, attention.Scoring(FLOATS)
        Dispatch(tuple, attention.attend, (INTEGERS, *read, partials)).pipeline(gpu)


@pytest.mark.parametrize("format", ["Q6_K", "F16"])
def test_tiles(gpu, format):
    weights = Packed(format, 4096, 4096, (INTEGERS,) * len(packing.planes(format)), None)
    x = FLOATS if packing.multiplies_floats(format) else INTEGERS
    operands = matmul.Operands(RowCount(INTEGERS), x, weights, FLOATS, 4096)
    tiles = tuning.candidates(gpu.card, format, 256)
    for tile in [each for each in tiles if each.uses_matrices] or tiles[-1:]:
        Dispatch(tuple, tile.kernel, (tile, operands)).pipeline(gpu)
