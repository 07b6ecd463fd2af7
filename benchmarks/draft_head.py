"""What a multi-token head costs, on slices of real size whose layers repeat to the full depth.

The weights are random, so no draft is right, and nothing here says how many of a real head's are.
Each figure is a ratio to the same model without a head. The two take turns.
"""

import argparse
import re
import statistics
import time
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import replace

import numpy as np
import prepare
import results

from tokenmill import devices, models
from tokenmill.checkpoints import Checkpoint, open_checkpoint
from tokenmill.engine import Engine, Request, Sampling
from tokenmill.graph.tensor import Tensor
from tokenmill.runtime.batch import Batch, Entry, HiddenRows, Runner, Want

LAYERS = {"dense-8b": 36, "moe-30b": 48}
PROMPT = np.random.default_rng(0).integers(1000, 30000, 128).tolist()


def deepened(checkpoint: Checkpoint, layers: int) -> Checkpoint:
    """The repeated layers share their memory, of which the CPU's caches hold only a small part."""
    stored, tensors = checkpoint.config["num_hidden_layers"], dict(checkpoint.tensors)
    for name, tensor in checkpoint.tensors.items():
        if found := re.fullmatch(r"model\.layers\.(\d+)\.(.*)", name):
            for layer in range(int(found[1]), layers, stored):
                tensors[f"model.layers.{layer}.{found[2]}"] = tensor
            if int(found[1]) == 0:  # The head has a copy of its own.
                own = f"model.layers.{layers}.{found[2]}"
                tensors[own] = replace(tensor, name=own)

    at, width = f"model.layers.{layers}", checkpoint.config["hidden_size"]
    for norm in ("enorm", "hnorm", "shared_head.norm"):
        tensors[f"{at}.{norm}.weight"] = tensors["model.norm.weight"]
    query = tensors["model.layers.0.self_attn.q_proj.weight"]
    tensors[f"{at}.eh_proj.weight"] = Tensor(
        "eh_proj", query.format, (width, 2 * width), lambda a, b: np.tile(query.read(a, b), 2)
    )
    checkpoint.tensors = tensors
    checkpoint.config = {**checkpoint.config, "num_hidden_layers": layers}
    return checkpoint


def step(runner: Runner, drafts: int) -> Callable[[], None]:
    """A decoding step after the prompt, with so many tokens drafted and checked."""
    pages, kept = list(range(8)), HiddenRows()
    runner.run(Batch([Entry(PROMPT, 0, pages, Want(1), hidden_rows=kept)]))
    start, rows = kept.start, kept.rows

    def run() -> None:
        kept.start, kept.rows = start, rows
        tokens, hidden = [PROMPT[0]], kept.before(len(PROMPT))
        for place in range(len(PROMPT), len(PROMPT) + drafts):
            entry = Entry(tokens[-1:], place, pages, Want(1))
            [scores], [hidden] = runner.head.draft([entry], [hidden], reduced=True)
            tokens.append(scores.ids[0])
        runner.run(Batch([Entry(tokens, len(PROMPT), pages, Want(len(tokens)), hidden_rows=kept)]))

    return run


def answer(engine: Engine, tokens: int) -> Callable[[], None]:
    """Each has a new seed, so that none is drafted from an earlier one."""
    seeds = iter(range(10**6))

    def run() -> None:
        done: Future[object] = Future()
        sampling = Sampling(temperature=1, top_k=40, top_p=1, min_p=0, seed=next(seeds))
        request = Request(PROMPT, sampling=sampling, max_tokens=tokens)
        engine.submit(request, lambda delta: delta.finish_reason and done.set_result(None))
        done.result()

    return run


def ratio(one: Callable[[], None], other: Callable[[], None], rounds: int) -> tuple[float, float]:
    """The median of the first's time over the second's, and the second's median seconds."""
    pairs = []
    for number in range(-1, rounds):  # The first warms up.
        seconds = {}
        for run in (one, other)[:: 1 if number % 2 else -1]:
            started = time.perf_counter()
            run()
            seconds[run] = time.perf_counter() - started
        pairs += [(seconds[one] / seconds[other], seconds[other])] * (number >= 0)
    shares, plain = zip(*pairs, strict=True)
    return statistics.median(shares), statistics.median(plain)


def measure(model: str, rounds: int, tokens: int, layers: int | None) -> dict[str, float]:
    checkpoint = open_checkpoint(prepare.gguf(model))
    fingerprint = checkpoint.fingerprint  # so that the packed weights are kept, for any depth
    checkpoint = deepened(checkpoint, layers or LAYERS[model.partition(":")[0]])
    options = devices.RunnerOptions(context=2048, fingerprint=lambda: fingerprint)
    plain, drafting = (
        devices.start(models.assemble(checkpoint, drafts=drafts).decoder, options)
        for drafts in (False, True)
    )
    two, seconds = ratio(step(drafting, 2), step(plain, 0), 3 * rounds)
    figures = {
        "plain_step_seconds": seconds,
        "step_with_two_drafts_time_ratio": two,
    }
    if tokens:
        off, on = (
            Engine(r, checkpoint.tokenizer, (), speculate=r is drafting) for r in (plain, drafting)
        )
        speed, _ = ratio(answer(off, tokens), answer(on, tokens), rounds)
        figures["useless_head_speed_ratio"] = speed
        off.close()
        on.close()
    return figures


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", default=[f"{name}:Q4_K_M" for name in LAYERS])
    parser.add_argument("--rounds", type=int, default=11)
    parser.add_argument("--tokens", type=int, default=48, help="in each answer; 0 for no answers")
    parser.add_argument("--layers", type=int, help="if not as many as the published model has")
    results.add_json_flag(parser, "draft_head")
    args = parser.parse_args()

    figures = {m: measure(m, args.rounds, args.tokens, args.layers) for m in args.models}
    results.save(args.json, {"models": figures})
    results.print_columns(figures)


if __name__ == "__main__":
    main()
