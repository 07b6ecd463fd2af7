"""Perplexity at twice the trained length, with self-extend and without.

The text is prose and code from Python's standard library, as for `quality.py`. The default model
was trained on 2,048 tokens, which keeps the run short. Fails if self-extend does not help.
"""

import argparse
import inspect
import sys
from importlib import import_module
from pydoc_data.topics import topics

import numpy as np
import results

import tokenmill
from tokenmill.checkpoints import open_checkpoint

PROSE, CODE = "specialnames", "argparse"


def perplexities(model: tokenmill.Model, texts: list[list[int]], **options: int) -> list[float]:
    """Of the tokens within the trained length, and of those past it."""
    halves = []
    for ids in texts:
        scored = model.generate(ids, max_tokens=0, prompt_logprobs=0, **options).prompt_logprobs
        losses = [-entry.logprob for entry in scored[1:]]
        halves.append([np.mean(half) for half in np.array_split(losses, 2)])
    return np.exp(np.mean(halves, 0)).tolist()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM-135M")
    results.add_json_flag(parser, "self_extend")
    args = parser.parse_args()

    trained = open_checkpoint(args.model).config["max_position_embeddings"]
    runs = {"none": {}, "self-extend": {"grp_attn_n": 4, "grp_attn_w": trained // 2}}
    with tokenmill.load(args.model, ctx_size=2 * trained + 1, disk_cache=False) as model:
        sources = topics[PROSE], inspect.getsource(import_module(CODE))
        texts = [model.tokenize(text)[: 2 * trained] for text in sources]
        if min(map(len, texts)) < 2 * trained:
            sys.exit(f"The texts are shorter than {2 * trained} tokens.")
        rows = {name: perplexities(model, texts, **options) for name, options in runs.items()}

    results.save(args.json, {"model": args.model, "trained": trained, "runs": runs, "rows": rows})
    print(f"\nPerplexity of {args.model}; self-extend has {runs['self-extend']}\n")
    print(f"| | tokens 1 to {trained} | {trained + 1} to {2 * trained} |\n|---|--:|--:|")
    for name, (within, past) in rows.items():
        print(f"| {name} | {within:.2f} | {past:.2f} |")
    if not rows["self-extend"][1] < rows["none"][1]:
        sys.exit("Self-extend does not lower the perplexity past the trained length.")


if __name__ == "__main__":
    main()
