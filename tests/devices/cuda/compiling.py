"""Compiles the launches of recorded programs for cards that are not there, and prints the results.

It runs as a process of its own, since Triton either interprets or compiles. Its arguments are
"every", "one" or "main", and the targets. With "every", it takes all the variants that its networks
use, and with "one", one of each kernel and the tiles of a matmul. "main" is the same for the first
two targets, and one matmul and attention for the others.
"""

import json
import re
import sys
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import torch
import triton
from triton.backends.compiler import GPUTarget

from tests.devices import test_encoders, test_entries, test_relative
from tests.devices.networks import Network, floats, out_of_order, random_tensor, rope, start
from tests.devices.test_latent import latent_network, per_head_network
from tokenmill.devices.cuda import card
from tokenmill.devices.cuda.program import for_amd
from tokenmill.graph import (
    Attention,
    Bias,
    Convolution,
    DeltaRule,
    Indexer,
    Linear,
    Routing,
    StateSpace,
)
from tokenmill.graph.tensor import Update

WIDTH = 512
rng = np.random.default_rng(0)


def decoder(format, head_size):
    """Calls every op."""
    layer = Attention(0, WIDTH // head_size, 1, head_size, 0.1, window=99)
    full, indexer = layer._replace(window=0), Indexer(0, layer.heads, head_size, head_size, 4, 8)
    convolution, rule = Convolution(1, WIDTH, 4), DeltaRule(1, 4, 4, 128, 128)
    scan = StateSpace(1, 8, 4, 64, 128)
    table, weight = (random_tensor(rng, format, WIDTH, WIDTH) for _ in range(2))
    update = Update(0, floats(np.ones((4, WIDTH))), floats(np.ones((WIDTH, 4))), 1.0)
    plain = Linear(replace(weight, updates=(update,)), floats(np.ones(WIDTH)))
    expert, vector = (
        Linear(random_tensor(rng, format, 2, WIDTH, WIDTH)),
        floats(np.ones(layer.heads)),
    )
    rotary, bias = rope(head_size // 2), Bias(np.ones((layer.heads, 9), np.float32))

    def body(ops, x):
        x = ops.multiply(ops.normalize(ops.substitute(x), 1e-5, centered=True), 2.0)
        for function in "silu", "gelu", "gelu_tanh", "relu", "sigmoid", "tanh", "softplus", "exp":
            x = ops.activate(x, function)
        x = ops.add(ops.embed(table), ops.linear(ops.add(ops.clamp(x, -1, 1), 1.0), plain))
        ops.cache(*[ops.columns(x, 0, head_size)] * 2, layer, rotary)
        x = ops.attend(x, layer, rotary, vector, bias)
        ops.cache_blocks(ops.columns(x, 0, head_size), indexer, rotary)
        x = ops.attend_sparsely(x, x, full, indexer, rotary)
        x = ops.outer(ops.activate(ops.columns(x, 0, 4), "signed_sqrt"), ops.columns(x, 0, 128))
        x = ops.convolve(x, floats(np.ones((WIDTH, 4))), convolution)
        x = ops.delta_rule(x, x, x, *[ops.columns(x, 0, 4)] * 2, rule)
        per_head = ops.columns(x, 0, 8)
        x = ops.selective_scan(x, x, x, per_head, per_head, scan)
        x = ops.multiply_heads(ops.activate(x, "relu2"), per_head)
        x = ops.experts(x, ops.columns(x, 0, 2), Routing(2), lambda x: ops.linear(x, expert))
        grouped = Routing(1, sigmoid=True, bias=floats(np.ones(4)), groups=2)
        return ops.experts(x, ops.columns(x, 0, 4), grouped, lambda x: ops.multiply(x, 2.0))

    caches = [layer, full, indexer, convolution, rule, scan]
    return Network(table, body, [plain.weight, expert.weight], caches)


def runners(every):
    yield start(decoder("Q8_0", 128), device="cuda")
    yield start(decoder("Q4_0", 128), device="cuda")
    yield start(per_head_network(rng, "Q8_0")[0], device="cuda")
    if every:
        for format, head_size, kv_type in [
            ("Q2_K", 512, "f16"),
            ("Q5_K", 256, "q8"),
            ("MXFP4", 64, "q8"),
            *((format, 128, "f16") for format in ("Q4_K", "Q6_K", "IQ1_M", "IQ2_XS", "IQ3_S")),
            *((format, 128, "f16") for format in ("TQ1_0", "Q1_0", "NVFP4_SCALED")),
            ("F16", 256, "f16"),
            ("F32", 128, "f32"),
            ("F32", 256, "f32"),
        ]:
            yield start(decoder(format, head_size), device="cuda", kv_type=kv_type)
        for kv_type in "f16", "q8", "f32":
            yield start(latent_network(rng, 20, 64, 512), device="cuda", kv_type=kv_type)
        yield start(test_relative.relative_network(np.random.default_rng(0)), device="cuda")
        yield start(out_of_order(rng)[0], device="cuda")
        yield start(test_entries.Translator(), device="cuda")
        encoder = test_encoders.attention(Attention(0, 2, 2, 72, 0.1), rope(36))
        yield test_encoders.start(encoder, device="cuda")


def main(variants, arches):
    every = variants == "every"
    card.find = lambda name: torch.device("cpu")
    executables = [r.graphs[0].executables["cuda"] for r in runners(every)]
    launches = [
        launch for e in executables for program in e.programs for launch in program.launches
    ]
    seen = set()
    for arch in arches:
        is_amd = arch.startswith("gfx")
        target = GPUTarget("hip", arch, 32) if is_amd else GPUTarget("cuda", int(arch[3:]), 32)
        driver = SimpleNamespace(
            get_current_device=lambda arch=arch: arch,
            get_current_stream=lambda device: 0,
            get_current_target=lambda target=target: target,
        )
        triton.runtime.driver.set_active(driver)
        for kernel, _, arguments in launches:
            name, bits = kernel.fn.__name__, arguments.get("CODING", [None])[0]
            variant = name == "matmul" and (bits, bits == 8 and arguments["TOKENS"])
            if (arch, name, variant) in seen and not every:
                continue
            is_main = name == "attend" or variant == (4, False)
            if variants == "main" and arch in arches[2:] and not is_main:
                continue
            seen.add((arch, name, variant))
            compiled = kernel.warmup(grid=(1,), **for_amd(arguments) if is_amd else arguments)
            text, code = map(compiled.asm.get, ("amdgcn", "hsaco") if is_amd else ("ptx", "cubin"))
            products = re.findall(r"(wgmma\.mma_async|mma\.sync|v_wmma)\S*?([kx]\d+)[._]", text)
            facts = {
                "arch": arch,
                "kernel": name,
                "bits": bits,
                "code": len(code),
                "shared": compiled.metadata.shared,
                "products": sorted(set(map(" ".join, products))),
            }
            print(json.dumps(facts), flush=True)


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2:])
