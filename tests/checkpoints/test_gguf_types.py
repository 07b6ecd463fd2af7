"""The types that take more than their blocks to read: Bonsai's, and NVFP4 with its scales."""

import struct

import gguf
import numpy as np
import pytest

from benchmarks import to_gguf
from tests.devices.networks import random_tensor
from tokenmill.checkpoints import open_checkpoint
from tokenmill.checkpoints.files import Stamp, tensor_at
from tokenmill.checkpoints.gguf.header import read_header
from tokenmill.errors import ModelError

Type = gguf.GGMLQuantizationType


def write_blocks(path, number, block, columns):
    """Two tensors of 64 rows that repeat one block. The `gguf` package cannot write all types."""
    name, data = (b"a", b"b"), block * 64
    header = b"GGUF" + struct.pack("<IQQ", 3, 2, 0)
    for index in range(2):
        header += struct.pack(
            "<Q1sIQQIQ", 1, name[index], 2, columns, 64, number, index * len(data)
        )
    path.write_bytes(header + bytes(-len(header) % 32) + 2 * data)
    return path


HALF = np.float16(0.5).tobytes()


@pytest.mark.parametrize(
    ("number", "codes", "values"),
    [
        (41, [0b00000110] * 16, [-1, 1, 1, -1, -1, -1, -1, -1] * 16),
        (42, [0b11100100] * 16, [-1, 0, 1, 2] * 16),
        (42, [0b00011010] * 32, [1, 1, 0, -1] * 32),
    ],
    ids=["Q1_0", "Q2_0", "Q2_0 in blocks of 128"],
)
def test_bonsais_types(tmp_path, number, codes, values):
    row = (HALF + bytes(codes)) * (256 // len(values))
    path = write_blocks(tmp_path / "t.gguf", number, row, 256)
    for name, info in read_header(path)[1].items():
        got = tensor_at(name, info, Stamp.of(path)).floats()
        np.testing.assert_array_equal(got, 0.5 * np.resize(values, (64, 256)))


def test_a_short_q2_0_file_is_not_taken_for_one_with_larger_blocks(tmp_path):
    path = write_blocks(tmp_path / "t.gguf", 42, bytes(72), 256)
    path.write_bytes(path.read_bytes()[:-100])
    with pytest.raises(ModelError, match="truncated"):
        read_header(path)


def write_nvfp4(original, path, scale, **options):
    """The model with its first Q in NVFP4, and that matrix's values before its scale."""
    metadata, arrays = to_gguf.convert(original)
    weight = random_tensor(
        np.random.default_rng(0), "NVFP4", *arrays.pop("blk.0.attn_q.weight").shape
    )
    writer = to_gguf.open_writer(path, metadata, **options)
    writer.add_tensor("blk.0.attn_q.weight", weight.read(0, weight.rows), raw_dtype=Type.NVFP4)
    arrays |= {"blk.0.attn_q.scale": scale, "blk.0.attn_q.input_scale": [3.0]}
    for name, array in arrays.items():
        writer.add_tensor(name, np.ascontiguousarray(array, np.float32))
    first = writer.format_shard_names(path)[0]
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return first, weight.floats()


def test_an_nvfp4_matrix_gets_its_scale_from_any_shard(original, tmp_path):
    path, values = write_nvfp4(original, tmp_path / "m.gguf", [0.25], split_max_tensors=8)
    for _ in "parsed", "cached":
        checkpoint = open_checkpoint(path)
        got = checkpoint.tensors["model.layers.0.self_attn.q_proj.weight"].floats()
        pairs = values.reshape(-1, checkpoint.config["head_dim"] // 2, 2, values.shape[1])
        np.testing.assert_array_equal(got, 0.25 * pairs.swapaxes(1, 2).reshape(got.shape))


@pytest.mark.parametrize(
    ("scale", "cause"), [([1.0, 2.0], "one float for each matrix"), ([np.nan], "not finite")]
)
def test_an_impossible_scale_is_named(original, tmp_path, scale, cause):
    with pytest.raises(ModelError, match=f"attn_q.scale is .*{cause}"):
        open_checkpoint(write_nvfp4(original, tmp_path / "m.gguf", scale)[0])
