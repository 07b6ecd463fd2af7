"""What adapters cost: eight requests over four rank-16 adapters, against the model without any.

The adapters are random and cover every linear layer of every block. The two take turns, and each
ratio is the median of the rounds.
"""

import argparse
import json
import random
import statistics
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import results
from safetensors.numpy import save_file

import tokenmill
from tokenmill.checkpoints import open_checkpoint

ADAPTERS, REQUESTS, RANK = 4, 8, 16
PROMPT, ANSWER = 32, 64


def write_adapter(model: str, folder: Path, seed: int) -> Path:
    rng, arrays = np.random.default_rng(seed), {}
    for name, tensor in open_checkpoint(model).tensors.items():
        if name.endswith("_proj.weight"):
            module, (outputs, inputs) = name.removesuffix(".weight"), tensor.shape
            for half, shape in ("A", (RANK, inputs)), ("B", (outputs, RANK)):
                values = rng.normal(0, 0.02, shape).astype(np.float32)
                arrays[f"base_model.model.{module}.lora_{half}.weight"] = values
    folder.mkdir()
    save_file(arrays, folder / "adapter_model.safetensors")
    config = {"peft_type": "LORA", "r": RANK, "lora_alpha": RANK}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    return folder


def speed(model: tokenmill.Model, seed: int, prompt: int, answer: int) -> float:
    """Tokens per second of eight requests at once. The prompts are new, so none is cached."""
    rng = random.Random(seed)
    prompts = [rng.choices(range(100, 20_000), k=prompt) for _ in range(REQUESTS)]

    def request(index: int) -> None:
        lora: dict[str, Any] = {"lora": {index % ADAPTERS: 1.0}} if model.adapters else {}
        result = model.generate(prompts[index], max_tokens=answer, ignore_eos=True, seed=0, **lora)
        assert result.usage.completion_tokens == answer

    with ThreadPoolExecutor(REQUESTS) as pool:
        started = time.perf_counter()
        list(pool.map(request, range(REQUESTS)))
        return REQUESTS * (answer if answer > 1 else prompt) / (time.perf_counter() - started)


def measure(name: str, weights: str, lora: list[Path], rounds: int) -> dict[str, float]:
    options: dict[str, Any] = {"weights": weights, "speculate": False, "ctx_size": 1024}
    figures = {}
    with (
        tokenmill.load(name, **options) as base,
        tokenmill.load(name, lora=lora, **options) as ours,
    ):
        for model in base, ours:
            speed(model, -1, 8, 4)
        for task, sizes in ("generating", (PROMPT, ANSWER)), ("prompts", (2 * PROMPT, 1)):
            seen = [
                [speed(model, 2 * round + sizes[0], *sizes) for model in (base, ours)]
                for round in range(rounds)
            ]
            figures[f"{task}_base_tokens_per_second"] = statistics.median(b for b, _ in seen)
            figures[f"{task}_speed_ratio"] = statistics.median(a / b for b, a in seen)
    return figures


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--weights", nargs="+", default=["q8", "q4"])
    parser.add_argument("--rounds", type=int, default=3)
    results.add_json_flag(parser, "adapters")
    args = parser.parse_args()

    with tempfile.TemporaryDirectory() as folder:
        lora = [write_adapter(args.model, Path(folder, f"a{i}"), i) for i in range(ADAPTERS)]
        figures = {w: measure(args.model, w, lora, args.rounds) for w in args.weights}
    results.save(args.json, {"model": args.model, "weights": figures})
    results.print_columns(figures)


if __name__ == "__main__":
    main()
