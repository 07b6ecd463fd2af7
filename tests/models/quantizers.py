"""Rounds a folder's matrices, and stores them as each quantization method does.

A method takes a matrix's name and values. It returns the tensors to store, and the values that
those stand for.
"""

import json
import shutil
import zlib
from functools import partial

import numpy as np
import torch
from safetensors.torch import load_file, save_file


def write(source, target, method, settings, key="quantization_config", tables=False):
    """Returns a quantized copy of the folder, and a copy that has its values as plain floats."""
    stored, plain = {}, {}
    for name, weight in load_file(source / "model.safetensors").items():
        is_layer = name.endswith("proj.weight") or (tables and weight.ndim == 2)
        own, plain[name] = method(name, weight) if is_layer else ({name: weight}, weight)
        stored |= own
    for folder, tensors in (target / "quantized", stored), (target / "plain", plain):
        shutil.copytree(source, folder)
        save_file({n: t.contiguous() for n, t in tensors.items()}, folder / "model.safetensors")
    config = json.loads((source / "config.json").read_text())
    (target / "quantized/config.json").write_text(json.dumps(config | {key: settings}))
    return target / "quantized", target / "plain"


def spread(factors, height, width, shape):
    return factors[torch.arange(shape[0]) // height][:, torch.arange(shape[1]) // width]


def words(fields, bits):
    """Each row's fields as one little-endian number, cut into 32-bit words."""
    size = -(-fields.shape[1] * bits // 32) * 4
    numbers = (sum(code << bits * i for i, code in enumerate(row)) for row in fields.tolist())
    data = b"".join(number.to_bytes(size, "little") for number in numbers)
    return torch.from_numpy(np.frombuffer(data, np.int32).reshape(len(fields), -1).copy())


def integers(weight, bits, group, dtype, symmetric=False):
    """Unsigned codes, scales, zero points, and their values."""
    rows, columns = weight.shape
    group, top = min(group, columns), 2**bits - 1
    shape = rows, -(-columns // group)
    scales = ((1 + torch.rand(shape)) * 3 * weight.std() / top).to(dtype)
    zeros = torch.randint(top // 2, top // 2 + 2, shape) if not symmetric else top // 2 + 1
    zeros = torch.zeros(shape, dtype=torch.long) + zeros
    scale, zero = (spread(x, 1, group, weight.shape) for x in (scales.float(), zeros))
    codes = (weight / scale + zero).round().clamp(0, top).long()
    return codes, scales, zeros, (codes - zero) * scale


def fp8(height, width, suffix="_scale", dtype=torch.float32, powers=False):
    def method(name, weight):
        shape = -(-len(weight) // height), -(-weight.shape[1] // width)
        scales = ((1 + torch.rand(shape)) * weight.abs().max() / 440).to(dtype)
        if powers:
            scales = scales.log2().ceil().exp2()
        scale = spread(scales.float(), height, width, weight.shape)
        codes = (weight / scale).to(torch.float8_e4m3fn)
        scales = scales.to(torch.float8_e8m0fnu) if powers else scales
        stored = {name: codes, name + suffix: scales.squeeze() if height > 999 else scales}
        return stored | {
            name.replace("weight", "input_scale"): torch.ones(1)
        }, codes.float() * scale

    return method


def scattered(name, weight, bits, group, *more):
    """As `integers` in activation order, and g_idx. Only q and k have the same order."""
    seed = zlib.crc32(name.replace("k_proj", "q_proj").encode())
    shuffled = torch.randperm(weight.shape[1], generator=torch.Generator().manual_seed(seed))
    codes, scales, zeros, _ = integers(weight[:, shuffled], bits, group, *more)
    codes, g_idx = codes[:, shuffled.argsort()], shuffled.argsort() // group
    return codes, scales, zeros, (codes - zeros[:, g_idx]) * scales.float()[:, g_idx], g_idx.int()


def gptq(bits, group, one_less=1, reorder=False):
    def method(name, weight):
        if reorder:
            codes, scales, zeros, values, g_idx = scattered(name, weight, bits, group, torch.half)
        else:
            codes, scales, zeros, values = integers(weight, bits, group, torch.float16)
            g_idx = torch.arange(weight.shape[1], dtype=torch.int32) // group
        parts = {
            "qweight": words(codes, bits).T,
            "qzeros": words(zeros.T - one_less, bits),
            "scales": scales.T,
            "g_idx": g_idx,
        }
        return {name.replace("weight", part): tensor for part, tensor in parts.items()}, values

    return method


def awq(group):
    def packed(fields):
        by_word = fields.T.reshape(fields.shape[1], -1, 8)
        return words(by_word[..., [0, 2, 4, 6, 1, 3, 5, 7]].flatten(1), 4)

    def method(name, weight):
        codes, scales, zeros, values = integers(weight, 4, group, torch.float16)
        parts = {"qweight": packed(codes), "qzeros": packed(zeros), "scales": scales.T}
        return {name.replace("weight", part): tensor for part, tensor in parts.items()}, values

    return method


def compressed(bits, group, symmetric, packs=True, reorder=False):
    def method(name, weight):
        rounded = partial(scattered, name) if reorder else integers
        codes, scales, zeros, values, *g_idx = rounded(
            weight, bits, group, torch.bfloat16, symmetric
        )
        if packs:
            parts = {"_packed": words(codes, bits), "_shape": torch.tensor(weight.shape)}
            zeros = words(zeros.T, bits).T
        else:
            parts, zeros = {"": (codes - 128).to(torch.int8)}, (zeros - 128).to(torch.int8)
        parts |= {"_scale": scales} | ({} if symmetric else {"_zero_point": zeros})
        parts |= {"_g_idx": g_idx[0]} if reorder else {}
        return {name + part: tensor for part, tensor in parts.items()}, values

    return method


def mlx(bits, group):
    def method(name, weight):
        codes, scales, zeros, _ = integers(weight, bits, group, torch.bfloat16)
        biases = (-scales.float() * (zeros + 0.3)).bfloat16()
        scale, bias = (spread(x.float(), 1, group, weight.shape) for x in (scales, biases))
        parts = {
            "weight": words(codes, bits).view(torch.uint32),
            "scales": scales,
            "biases": biases,
        }
        return {name.replace("weight", part): t for part, t in parts.items()}, codes * scale + bias

    return method
