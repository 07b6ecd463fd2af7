"""A published GGUF file, which GGUF_FILE names, against llama.cpp on the same file."""

import os

import numpy as np
import pytest

import tokenmill
from tests.devices.networks import outputs, start
from tests.models.test_real_weights import PROMPTS
from tokenmill import models
from tokenmill.checkpoints import open_checkpoint

pytestmark = [
    pytest.mark.peer,
    pytest.mark.skipif("GGUF_FILE" not in os.environ, reason="GGUF_FILE names no file"),
]
ANSWER = 24
# The last is longer than the window of the smaller Gemmas.
TEXTS = [*PROMPTS[:-1], " ".join(f"Day {n}: {PROMPTS[n % 9]}." for n in range(50))]


def test_it_gives_llama_cpps_tokens_and_likeliest_next_tokens(peer):
    """Both round activations to 8 bits, in ways of their own. So where llama.cpp's two best logits
    nearly tie, either token may win: the limit is how far its logits are from those in f32."""
    file, options = os.environ["GGUF_FILE"], {"temperature": 0, "ignore_eos": True}
    with tokenmill.load(file, ctx_size=1024, disk_cache=False) as model:
        prompts = [model.prompt_tokens(text) for text in TEXTS]
        answers = [model.generate(p, max_tokens=ANSWER, **options).token_ids for p in prompts]
    checkpoint = open_checkpoint(file)
    network = models.build(checkpoint.config, checkpoint.tensors)
    exact, same = start(network, weights="f32", context=1024), []
    with peer(file) as llama:
        for text, prompt, answer in zip(TEXTS, prompts, answers, strict=True):
            assert prompt == llama.tokenize(text, add_special=True, parse_special=False)
            tokens = prompt + answer[:-1]
            theirs = llama.logits(tokens, first=len(prompt) - 1)
            rows = outputs(exact, tokens)[-ANSWER:]
            for token, row, true in zip(answer, theirs, rows, strict=True):
                best = np.argpartition(row, -10)[-10:]
                same.append(token == row.argmax())
                assert row.max() - row[token] <= np.ptp((row - true)[best]) < 2
    print(f"{sum(same)} of {len(same)} tokens are llama.cpp's likeliest")
    assert np.mean(same) > 0.9
