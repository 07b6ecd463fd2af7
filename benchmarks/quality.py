"""What quantization costs: KL divergence from the f32 model, for tokenmill and for llama.cpp.

It is measured near the start of several texts, and 7,000 tokens into a long one. They are prose and
code from Python's standard library, so figures differ a little between Python versions. Fails if,
with its default cache, tokenmill's mean is over 1.05 times llama.cpp's in the same format.
"""

import argparse
import gc
import hashlib
import inspect
import itertools
import sys
from collections.abc import Callable
from contextlib import closing
from functools import cache
from importlib import import_module
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any, NamedTuple

import llama_logits
import numpy as np
import prepare
import results

from tokenmill import devices, models
from tokenmill.checkpoints import open_checkpoint
from tokenmill.runtime.batch import Batch, Entry, Runner, Want, pages_for

WINDOW = 1024
DEPTH = 7000
PROSE = ("execmodel", "attribute-access", "debugger", "formatstrings")
CODE = ("argparse", "fractions", "http.client", "shutil")
LONG_PROSE = "specialnames"
WORST_RATIO = 1.05


class Run(NamedTuple):
    format: str
    """llama.cpp runs the GGUF file in this format, and so do we if `weights` is "stored"."""
    weights: str = "stored"

    @property
    def label(self) -> str:
        stored = self.weights == "stored"
        return "the same file" if stored else f"safetensors, `--weights {self.weights}`"


RUNS = {
    "Q4_0": Run("Q4_0"),
    "q4": Run("Q4_0", weights="q4"),
    "Q8_0": Run("Q8_0"),
    "q8": Run("Q8_0", weights="q8"),
    "Q4_K_M": Run("Q4_K_M"),
    **{format: Run(format) for format in prepare.IQ_FORMATS},
}
# Only the largest model has rows that divide into K-quants' blocks of 256.
DEFAULT_RUNS = dict.fromkeys(("135M", "360M"), ("Q4_0", "q4", "Q8_0", "q8")) | {"1.7B": ("Q4_K_M",)}


class Text(NamedTuple):
    ids: list[int]
    first: int
    """The first position that is scored. Those before it have no logits computed."""


def texts_at(repo: str, place: str, windows: int) -> list[Text]:
    tokenizer = open_checkpoint(repo).tokenizer

    def middle(text: str, length: int) -> list[int]:
        """A module's start is all imports and notices."""
        ids = tokenizer.encode(text, add_special=False, parse_special=False)
        assert len(ids) >= length, text[:80]
        return ids[(len(ids) - length) // 2 :][:length]

    if place == "deep":
        return [Text(middle(topics[LONG_PROSE], DEPTH + WINDOW), DEPTH)]
    prose = (topics[name] for name in PROSE)
    code = (inspect.getsource(import_module(name)) for name in CODE)
    in_turn = [text for pair in zip(prose, code, strict=True) for text in pair]
    return [Text(middle(text, WINDOW), 0) for text in in_turn[:windows]]


def kept(key: tuple[Any, ...], compute: Callable[[], np.ndarray]) -> np.ndarray:
    """What other programs compute stays on disk (200 MB a text), so that a rerun is quick."""
    name = hashlib.sha256(repr(key).encode()).hexdigest()[:16]
    path = prepare.BUILD / "quality" / f"{name}.npy"
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        unfinished = path.with_suffix(".partial.npy")
        np.save(unfinished, compute())
        unfinished.replace(path)
    return np.load(path, mmap_mode="r")


def log_softmax(logits: np.ndarray) -> np.ndarray:
    shifted = logits - logits.max(-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(-1, keepdims=True))


@cache
def f32_model(repo: str) -> Any:
    from transformers import AutoModelForCausalLM

    return AutoModelForCausalLM.from_pretrained(repo, dtype="float32").requires_grad_(False)


def true_logprobs(repo: str, text: Text) -> np.ndarray:
    def compute() -> np.ndarray:
        import torch

        ids, scored = torch.tensor([text.ids]), len(text.ids) - text.first
        output = f32_model(repo)(ids, use_cache=False, logits_to_keep=scored)
        return log_softmax(output.logits[0].numpy())

    return kept((repo, *text), compute)


def compare(truth: np.ndarray, logits: np.ndarray) -> np.ndarray:
    """For each position: the KL divergence in nats, and whether the best token is the same."""
    rows = zip(truth, logits, strict=True)
    return np.array([(np.exp(p) @ (p - log_softmax(q)), p.argmax() == q.argmax()) for p, q in rows])


def peer_scores(repo: str, file: Path, text: Text) -> np.ndarray:
    def compute() -> np.ndarray:
        with llama_logits.Llama(file) as llama:
            return compare(true_logprobs(repo, text), llama.logits(text.ids, first=text.first))

    changed = [Path(path).stat().st_mtime_ns for path in (file, llama_logits.library_path())]
    return kept((repo, file.name, changed, *text), compute)


def our_logits(runner: Runner, text: Text) -> np.ndarray:
    pages, rows = list(range(pages_for(len(text.ids)))), []
    for start in range(0, len(text.ids), runner.max_rows):
        chunk = text.ids[start : start + runner.max_rows]
        scored = len(chunk[max(text.first - start, 0) :])
        [scores] = runner.run(Batch([Entry(chunk, start, pages, Want(scored))]))
        rows += [row.logits() for row in scores]
    return np.stack(rows)


def our_scores(
    repo: str, file: Path, run: Run, kv_type: str, texts: list[Text]
) -> list[np.ndarray]:
    checkpoint = open_checkpoint(file if run.weights == "stored" else repo)
    options = devices.RunnerOptions(
        weights=run.weights,
        kv_type=kv_type,
        context=max(len(text.ids) for text in texts),
        threads=llama_logits.THREADS,
        fingerprint=lambda: checkpoint.fingerprint,
    )
    network = models.build(checkpoint.config, checkpoint.tensors)
    with closing(devices.start(network, options)) as runner:
        return [compare(true_logprobs(repo, text), our_logits(runner, text)) for text in texts]


def summary(scores: list[np.ndarray]) -> dict[str, Any]:
    by_window = np.mean(scores, 1, np.float64)
    kl, top_1 = by_window.mean(0).tolist()
    return {"kl": kl, "top_1": top_1, "kl_by_window": by_window[:, 0].tolist()}


def print_table(rows: list[dict[str, Any]]) -> None:
    setting = "format | tokenmill runs | its cache | place"
    print(f"| {setting} | KL | llama.cpp's | ratio | top-1 agreement | llama.cpp's |")
    print("|---|---|---|---|--:|--:|--:|--:|--:|")
    for row in rows:
        run, ours, peer = RUNS[row["run"]], row["tokenmill"], row["peer"]
        print(
            f"| {run.format} | {run.label} | {row['kv_type']} | {row['place']} "
            f"| {ours['kl']:.5f} | {peer['kl']:.5f} "
            f"| {row['ratio']:.3f}x | {ours['top_1']:.1%} | {peer['top_1']:.1%} |"
        )


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add, places, most = parser.add_argument, ("start", "deep"), len(PROSE + CODE)
    add("--size", choices=DEFAULT_RUNS, default="360M")
    add(
        "--runs",
        nargs="+",
        choices=RUNS,
        help="by default Q4_K_M for 1.7B, else those of 4 and 8 bits",
    )
    caches = "tokenmill's caches; the limit holds for auto"
    add("--kv-types", nargs="+", choices=("auto", "f16", "q8"), default=["auto"], help=caches)
    add("--places", nargs="+", choices=places, default=places)
    windows = f"how many texts of {WINDOW} tokens are scored at the start"
    add("--windows", type=int, choices=range(1, most + 1), default=most, help=windows)
    results.add_json_flag(parser, "quality")
    return parser.parse_args()


def main() -> None:
    args = parse_arguments()
    repo = prepare.repository(args.size)
    texts = {place: texts_at(repo, place, args.windows) for place in args.places}
    # The f32 model takes up to 7 GB, so it does all its work and goes before another is loaded.
    for text in itertools.chain(*texts.values()):
        true_logprobs(repo, text)
    f32_model.cache_clear()
    gc.collect()

    version, rows = llama_logits.version(), []
    tokens = {place: len(found) * WINDOW for place, found in texts.items()}
    setting = {"model": repo, "tokens": tokens, "python": sys.version.split()[0], "peer": version}
    runs = args.runs or DEFAULT_RUNS[args.size]
    for name, place, kv_type in itertools.product(runs, texts, args.kv_types):
        file = prepare.gguf(f"{args.size}:{RUNS[name].format}")
        peer = summary([peer_scores(repo, file, text) for text in texts[place]])
        ours = summary(our_scores(repo, file, RUNS[name], kv_type, texts[place]))
        row = {"run": name, "place": place, "kv_type": kv_type, "tokenmill": ours, "peer": peer}
        rows.append(row | {"ratio": ours["kl"] / peer["kl"]})
        print(f"  {name}, {place}, {kv_type}: {rows[-1]['ratio']:.3f}x", file=sys.stderr)
        results.save(args.json, {**setting, "rows": rows})

    scored = " and ".join(f"{count} tokens ({place})" for place, count in tokens.items())
    print(f"\nMean KL divergence from {repo} in f32, on {scored}, beside {version}\n")
    print_table(rows)
    print("\nllama.cpp has its default f16 cache in every row.")
    # Another cache is a trade that the user asks for, so it has no limit. NaN must fail too.
    misses = [row for row in rows if row["kv_type"] == "auto" and not row["ratio"] <= WORST_RATIO]
    if names := [f"{row['run']} ({row['place']})" for row in misses]:
        sys.exit(f"Over {WORST_RATIO} times llama.cpp's divergence: {', '.join(names)}")


if __name__ == "__main__":
    main()
