"""What the Vulkan device asks of a card at Llama-3-8B's shape. It runs nothing, and times nothing.

It gives each kernel's registers, and a decoding step's dispatches and bytes. It needs a driver that
reports on its pipelines. Mesa's RADV does so for a chip that is not there:
    RADV_FORCE_FAMILY=navi21 make vulkan
Mesa 25.0 calls gfx1100 navi31.
"""

import argparse
from collections.abc import Iterator
from typing import Any
from unittest.mock import Mock, patch

import numpy as np
import results

from tokenmill import devices, models
from tokenmill.devices.vulkan import binding as vk
from tokenmill.devices.vulkan import packing, tuning, weights
from tokenmill.devices.vulkan.gpu import Allocation, Gpu
from tokenmill.devices.vulkan.kernels.matmul import Operands
from tokenmill.devices.vulkan.program import Dispatch, GpuProgram
from tokenmill.devices.vulkan.stream import GpuStream
from tokenmill.graph.formats import FORMATS
from tokenmill.graph.tensor import Tensor
from tokenmill.runtime.batch import Batch, Entry, Want, pages_for
from tokenmill.runtime.work import Work

WIDTH, INNER, VOCAB, LAYERS, DEPTH = 4096, 14336, 128256, 32, 1024
CONFIG = {
    "model_type": "llama",
    "vocab_size": VOCAB,
    "hidden_size": WIDTH,
    "intermediate_size": INNER,
    "num_hidden_layers": LAYERS,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 8192,
    "tie_word_embeddings": False,
}
_FEATURE, _EXECUTABLE, _STATISTIC, _CAPTURE_STATISTICS = 1000269000, 1000269003, 1000269004, 0x40
_SHOWN = "VGPRs", "SGPRs", "Spilled VGPRs", "Spilled SGPRs", "Scratch size", "LDS size"


def blank(name: str, format: str, *shape: int) -> Tensor:
    size = _stored_bytes(format, shape[-1])
    return Tensor(name, format, shape, lambda start, stop: np.zeros((stop - start, size), np.uint8))


def _stored_bytes(format: str, weights: int) -> int:
    if format not in FORMATS:
        return weights * (4 if format == "F32" else 2)
    return weights // FORMATS[format].block * FORMATS[format].block_bytes


def tensors(format: str) -> Iterator[Tensor]:
    """Q4_K_M has Q6_K for the head, and for the v and down projections of half the layers."""
    usual, finer = ("Q4_K", "Q6_K") if format == "Q4_K_M" else (format, format)
    yield blank("model.embed_tokens.weight", usual, VOCAB, WIDTH)
    yield blank("lm_head.weight", finer, VOCAB, WIDTH)
    yield blank("model.norm.weight", "F32", WIDTH)
    for layer in range(LAYERS):
        at, varied = f"model.layers.{layer}", (usual, finer)[layer % 2]
        for name in "input", "post_attention":
            yield blank(f"{at}.{name}_layernorm.weight", "F32", WIDTH)
        for name, own, rows, columns in [
            *(
                (f"self_attn.{x}", usual, n, WIDTH)
                for x, n in zip("qko", (WIDTH, 1024, WIDTH), strict=True)
            ),
            ("self_attn.v", varied, 1024, WIDTH),
            *((f"mlp.{x}", usual, INNER, WIDTH) for x in ("gate", "up")),
            ("mlp.down", varied, WIDTH, INNER),
        ]:
            yield blank(f"{at}.{name}_proj.weight", own, rows, columns)


def start(format: str) -> Any:
    """Compiles the model, with its pipelines' statistics kept. The card's memory is not touched."""
    wanted, compile = Gpu._wanted, Gpu.compile

    def with_statistics(gpu: Gpu) -> tuple[list[str], vk.Struct]:
        extensions, features = wanted(gpu)
        feature = vk.info(_FEATURE, "I", 1, then=features)
        return [*extensions, "VK_KHR_pipeline_executable_properties"], feature

    def on_the_host(block: Allocation, gpu: Gpu, size: int, usage: str) -> None:
        block.size, vars(block)["memory"] = size, (memory := np.empty(size, np.uint8))
        block.address = block.mapped = memory.ctypes.data

    for replacement in [
        patch.object(Gpu, "_wanted", with_statistics),
        patch.object(Gpu, "compile", lambda gpu, code: compile(gpu, code, _CAPTURE_STATISTICS)),
        patch.object(Allocation, "__init__", on_the_host),
        patch.object(weights, "free_bytes", lambda card: 2**35),
        patch.object(packing, "pack", lambda m, name, *_: [[]] * len(packing.planes(name))),
        patch.object(GpuStream, "__init__", lambda stream, gpu: setattr(stream, "gpu", gpu)),
        patch.multiple(GpuStream, upload=Mock(), wait=Mock()),
        patch.object(GpuProgram, "run", Mock()),
        patch.object(tuning.Tuner, "tune", Mock()),
    ]:
        replacement.start()
    network = models.build(CONFIG, {tensor.name: tensor for tensor in tensors(format)})
    return devices.start(network, devices.RunnerOptions(device="vulkan", cache_tokens=8192))


def registers(runner: Any) -> dict[str, list[int]]:
    """For each kernel and each tile that a timing could choose, the most at any of its shapes."""
    gpu, found = runner.device.stream.gpu, {}
    for dispatch in dispatches(runner):
        variants = {dispatch.kernel.__name__: dispatch}
        if isinstance(operands := dispatch.arguments[-1], Operands):
            format, variants = operands.weights.format, {}
            for tile in (t for n in tuning.SIZES for t in tuning.candidates(gpu.card, format, n)):
                name = f"matmul {format} {tile.tokens}x{tile.outputs}/{tile.threads}"
                name += " on matrices" * tile.uses_matrices
                variants[name] = Dispatch(dispatch.grid, tile.kernel, (tile, operands))
        for name, each in variants.items():
            request = vk.info(_EXECUTABLE, "QI", each.pipeline(gpu), 0)
            function = "vkGetPipelineExecutableStatisticsKHR"
            listed = vk.listing(function, "IP256s256sIQ", gpu.handle, request, type=_STATISTIC)
            figures = {vk.text(title): value for _, _, title, _, _, value in listed}
            own = [figures.get(title, -1) for title in _SHOWN]
            found[name] = list(map(max, found.get(name, own), own))
    return found


def dispatches(runner: Any) -> list[Dispatch]:
    [executable] = runner.graphs[0].executables.values()
    return [dispatch for program in executable.programs for dispatch in program.dispatches]


def decoding(runner: Any) -> dict[str, float]:
    runner.run(Batch([Entry([7], DEPTH, range(pages_for(DEPTH + 1)), Want(1, 40, 0.8))]))
    launched = [dispatch for dispatch in dispatches(runner) if all(dispatch.grid())]
    read = [d.arguments[-1].weights for d in launched if isinstance(d.arguments[-1], Operands)]
    work = Work(runner)
    return {
        "dispatches": len(launched),
        "MB_of_weights_read": sum(w.outputs * packing.row_bytes(w.format, w.columns) for w in read)
        / 1e6,
        "MB_of_those_in_the_file": sum(_stored_bytes(w.format, w.outputs * w.columns) for w in read)
        / 1e6,
        f"MB_of_cache_read_at_{DEPTH}": (work.bytes(DEPTH) - work.bytes(0)) / 1e6,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--format", default="Q4_K_M", help="or a GGUF type, for all matrices")
    results.add_json_flag(parser, "vulkan")
    args = parser.parse_args()
    runner = start(args.format)
    step, kernels = decoding(runner), registers(runner)
    results.save(args.json, {"card": runner.device.name, "step": step, "kernels": kernels})
    print(f"| {runner.device.name} | {' | '.join(_SHOWN)} |\n|---|{'--:|' * len(_SHOWN)}")
    for name, figures in kernels.items():
        print(f"| {name} | {' | '.join(map(str, figures))} |")
    print()
    print(*(f"{name.replace('_', ' ')}: {value:.0f}" for name, value in step.items()), sep="\n")


if __name__ == "__main__":
    main()
