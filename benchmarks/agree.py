"""Show that llama.cpp, transformers and tokenmill agree on a tiny random model of each family.

transformers runs the folder that it wrote. The other two run that folder's GGUF file, in F32. A
figure is the largest difference between two programs' logits, over the largest logit.
"""

import argparse
import itertools
import math
import sys
import tempfile
from pathlib import Path

import numpy as np
import prepare
import to_gguf
import transformers
from llama_logits import Llama

sys.path.insert(0, str(prepare.HERE.parent))
from tests.backends.networks import outputs, start
from tests.models import families
from tokenmill import models
from tokenmill.checkpoints import open_checkpoint

TOKENS = np.random.default_rng(0).integers(families.COMMON["vocab_size"], size=150).tolist()
LIMIT = 1e-4
# llama.cpp looks GELU up in a table of half-precision numbers.
GELU_LIMIT = 3e-3

# llama.cpp rounds the ends of YaRN's ramp to whole pairs, and gpt-oss does not. With this base the
# ramp runs from pair 0 to a hair below pair 4, where that makes no difference.
_GPT_OSS_ROPE = families.FAMILIES["gpt_oss"][1]["rope_parameters"]
_EVEN_RAMP = {"rope_theta": (_GPT_OSS_ROPE["original_max_position_embeddings"] / math.tau) ** 4 + 1}
_NO_WINDOW = {"sliding_window": 512}  # llama.cpp has none for these families
CASES = {family: (family, {}) for family in families.FAMILIES} | {
    "mistral": ("mistral", _NO_WINDOW),
    "phi3": ("phi3", _NO_WINDOW),
    "starcoder2": ("starcoder2", _NO_WINDOW),
    "gpt_oss": ("gpt_oss", {"rope_parameters": _GPT_OSS_ROPE | _EVEN_RAMP}),
    "phi4_mini": (
        "phi3",
        {
            "original_max_position_embeddings": 64,
            "tie_word_embeddings": True,
            "rope_parameters": {
                "rope_type": "longrope",
                "partial_rotary_factor": 0.75,
                "short_factor": [1.0] * 6,
                "long_factor": [1.0, 1.5, 2.0, 3.0, 5.0, 8.0],
            },
        }
        | _NO_WINDOW,
    ),
}


def logits(case: str, scratch: Path, device: str) -> tuple[dict[str, np.ndarray], bool]:
    """Each program's logits, and whether the model uses GELU."""
    family, overrides = CASES[case]
    folder = families.write_folder(scratch / case, family, **overrides)
    file = to_gguf.write(scratch / f"{case}.gguf", *to_gguf.convert(folder), "F32")
    checkpoint = open_checkpoint(file)
    network = models.build(checkpoint.config, checkpoint.tensors)
    runner = start(network, weights="f32", device=device)
    with Llama(file) as peer:
        found = {
            "tokenmill": outputs(runner, TOKENS),
            "transformers": families.transformers_logits(folder, TOKENS),
            "llama.cpp": peer.logits(TOKENS, f32_cache=True),
        }
    runner.close()
    return found, "gelu" in (folder / "config.json").read_text()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--families", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--device", default="cpu", choices=("cpu", "reference"))
    args = parser.parse_args()
    transformers.logging.disable_progress_bar()
    transformers.logging.set_verbosity_error()

    pairs = list(itertools.combinations(("tokenmill", "transformers", "llama.cpp"), 2))
    print(f"| family | {' | '.join(f'{a} to {b}' for a, b in pairs)} | |\n|---|--:|--:|--:|---|")
    failed = []
    with tempfile.TemporaryDirectory() as scratch:
        for case in args.families:
            found, has_gelu = logits(case, Path(scratch), args.device)
            largest = np.abs(found["transformers"]).max()
            gaps = [np.abs(found[a] - found[b]).max() / largest for a, b in pairs]
            limits = [GELU_LIMIT if has_gelu and "llama.cpp" in pair else LIMIT for pair in pairs]
            agree = all(gap <= limit for gap, limit in zip(gaps, limits, strict=True))
            failed += [] if agree else [case]
            figures = " | ".join(f"{gap:.0e}" for gap in gaps)
            print(f"| {case} | {figures} | {'agree' if agree else 'DIFFER'} |", flush=True)
    if failed:
        sys.exit(f"The logits differ for {', '.join(failed)}.")


if __name__ == "__main__":
    main()
