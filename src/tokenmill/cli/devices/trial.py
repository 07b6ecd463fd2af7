"""Tries a device on models of random weights, beside the CPU: its logits, its bits, its speed."""

import time
from collections.abc import Iterator, Sequence
from contextlib import closing
from functools import cache
from statistics import median
from typing import Any, NamedTuple

import numpy as np

from tokenmill import devices, models
from tokenmill.graph import Network
from tokenmill.graph.formats import FORMATS
from tokenmill.graph.tensor import Bytes, Floats, Tensor
from tokenmill.runtime.batch import Batch, Entry, Runner, Want, pages_for


class Shape(NamedTuple):
    """A Llama, or with experts a Mixtral."""

    width: int
    inner: int
    layers: int
    heads: int
    vocab_size: int
    experts: int = 0


SMALL = Shape(256, 512, 2, 4, 1024)
MIXTURE = SMALL._replace(inner=256, layers=1, experts=4)
LARGE = Shape(4096, 14336, 4, 32, 32000)
"""Four layers of an 8B model. At 0.7 GB, they are larger than any processor's cache."""
NEEDED_BYTES = 2 * 10**9

_TOKENS = 270
"""More than one of attention's segments."""
_CHUNKS = (1, 5, 40, 170)
"""These and the rest of the tokens each take another of a matmul's tiles."""
_SCORED = 24
_TOLERANCE = 0.15
"""Rounding alone moves a token's logits by up to 5%. A wrong kernel is off by far more."""
_PROMPT, _STEPS, _ROUNDS = 256, 16, 3
_TYPICAL_REQUEST = {"prompt": 1000, "decoding": 250}
_SCALES = {
    "Q4_0": {0: 1 / 4.6},
    "Q8_0": {0: 1 / 74},
    "Q4_K": {0: 1 / 260, 2: 7.5 / 260},
    "Q6_K": {208: 1 / 1365},
}
"""By their offsets in a block: the scales that give random codes a variance of about 1."""


def run(device: str, timed: Shape) -> dict[str, Any]:
    """The reason for its `failure`, or None and the figures."""
    errors = []
    for shape, formats in (SMALL, ["Q4_K", "Q6_K", "Q4_0", "Q8_0", "F16"]), (MIXTURE, ["Q4_K"]):
        network = _network(shape, formats)
        tokens = np.random.default_rng(0).integers(shape.vocab_size, size=_TOKENS).tolist()
        with _started(network, "cpu") as cpu, _started(network, device) as runner:
            expected, got = _logits(cpu, tokens), _logits(runner, tokens)
            off = np.linalg.norm(got - expected, axis=1) / np.linalg.norm(expected, axis=1)
            # Rounding may give a token of a mixture another expert, and so other logits.
            errors.append(float(np.quantile(off, 0.75 if shape.experts else 1)))
            if not np.isfinite(got).all():
                return {"failure": "its logits are not finite"}
            if errors[-1] > _TOLERANCE:
                return {"failure": f"its logits differ from the CPU's by {errors[-1]:.0%}"}
            if not np.array_equal(_logits(runner, tokens, _CHUNKS, in_company=True), got):
                return {"failure": "its logits change with the batch"}
    network = _network(timed, ["Q4_K"])
    own, cpu_speeds = (_speeds(network, name) for name in (device, "cpu"))
    seconds = [
        sum(tokens / speeds[phase] for phase, tokens in _TYPICAL_REQUEST.items())
        for speeds in (own, cpu_speeds)
    ]
    speeds = {phase: (own[phase], cpu_speeds[phase]) for phase in own}
    return {
        "failure": None,
        "error": max(errors),
        "speeds": speeds,
        "speedup": seconds[1] / seconds[0],
    }


def _started(network: Network, device: str) -> closing[Runner]:
    options = devices.RunnerOptions(device=device, context=512, cache_tokens=1024)
    return closing(devices.start(network, options))


def _logits(
    runner: Runner, tokens: list[int], chunks: Sequence[int] = (), in_company: bool = False
) -> Floats:
    """Those of the last tokens. `in_company`, another sequence shares each of the steps."""
    count, sizes, rows = pages_for(len(tokens)), iter(chunks), []
    pages, start = list(range(count, 2 * count) if in_company else range(count)), 0
    while start < len(tokens):
        chunk = tokens[start : start + next(sizes, runner.max_rows - 1)]
        end = start + len(chunk)
        wanted = min(max(end - (len(tokens) - _SCORED), 0), len(chunk))
        others = [Entry(tokens[:1], 0, [0], Want(1))] * in_company
        *_, scores = runner.run(Batch([*others, Entry(chunk, start, pages, Want(wanted))]))
        rows += [row.logits() for row in scores]
        start = end
    return np.stack(rows)


def _speeds(network: Network, device: str) -> dict[str, float]:
    """Tokens per second. The first round compiles and pages in, and does not count."""
    pages, prompts, steps = list(range(pages_for(_PROMPT + _STEPS))), [], []
    with _started(network, device) as runner:

        def seconds(tokens: list[int], start: int) -> float:
            started = time.perf_counter()
            runner.run(Batch([Entry(tokens, start, pages, Want(1, 40, 0.8))]))
            return time.perf_counter() - started

        for _ in range(1 + _ROUNDS):
            prompts.append(seconds(list(range(_PROMPT)), 0))
            steps.append(median(seconds([7], _PROMPT + step) for step in range(_STEPS)))
    return {"prompt": _PROMPT / median(prompts[1:]), "decoding": 1 / median(steps[1:])}


def _network(shape: Shape, formats: Sequence[str]) -> Network:
    """Its matrices take the formats in turn."""
    config = {
        "model_type": "mixtral" if shape.experts else "llama",
        "vocab_size": shape.vocab_size,
        "hidden_size": shape.width,
        "intermediate_size": shape.inner,
        "num_hidden_layers": shape.layers,
        "num_attention_heads": shape.heads,
        "num_key_value_heads": shape.heads // 4,
        "num_local_experts": shape.experts or None,
        "num_experts_per_tok": 2 if shape.experts else None,
        "max_position_embeddings": 512,
        "tie_word_embeddings": False,
    }
    tensors = {
        f"{name}.weight": _tensor(f"{name}.weight", size, formats[index % len(formats)], index)
        for index, (name, *size) in enumerate(_sizes(shape))
    }
    return models.build({key: value for key, value in config.items() if value is not None}, tensors)


def _sizes(shape: Shape) -> Iterator[tuple[Any, ...]]:
    """Each weight's name and shape."""
    width, inner, stack = shape.width, shape.inner, (shape.experts,) * bool(shape.experts)
    yield from ((name, shape.vocab_size, width) for name in ("model.embed_tokens", "lm_head"))
    yield "model.norm", width
    for layer in range(shape.layers):
        at, mlp = f"model.layers.{layer}", "mlp.experts" if stack else "mlp"
        yield from ((f"{at}.{name}_layernorm", width) for name in ("input", "post_attention"))
        for name, rows in {"q": width, "k": width // 4, "v": width // 4, "o": width}.items():
            yield f"{at}.self_attn.{name}_proj", rows, width
        yield from ((f"{at}.{mlp}.{name}_proj", *stack, inner, width) for name in ("gate", "up"))
        yield f"{at}.{mlp}.down_proj", *stack, width, inner
        if stack:
            yield f"{at}.mlp.gate", shape.experts, width


def _tensor(name: str, shape: Sequence[int], format: str, seed: int) -> Tensor:
    """Its rows repeat, so that a large one costs no time to make."""
    if len(shape) == 1:
        ones = np.ones((1, *shape), np.float32).view(np.uint8)
        return Tensor(name, "F32", tuple(shape), lambda start, stop: ones)
    rows = _random_rows(format, shape[-1])

    def read(start: int, stop: int) -> Bytes:
        return rows.take(np.arange(start, stop) + 61 * seed, axis=0, mode="wrap")

    return Tensor(name, format, tuple(shape), read)


@cache
def _random_rows(format: str, columns: int, count: int = 1031) -> Bytes:
    """Any bytes are valid codes. The scales keep a matmul's outputs as large as its inputs."""
    rng, gain = np.random.default_rng(columns), columns**-0.5
    if format == "F16":
        return rng.normal(0, gain, (count, columns)).astype(np.float16).view(np.uint8)
    layout = FORMATS[format]
    blocks = rng.integers(0, 256, (count * columns // layout.block, layout.block_bytes), np.uint8)
    signs = rng.choice([-gain, gain], (len(blocks), 1))
    for offset, scale in _SCALES[format].items():
        blocks[:, offset : offset + 2] = (signs * scale).astype(np.float16).view(np.uint8)
    return blocks.reshape(count, -1)
