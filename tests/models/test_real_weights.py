"""Published checkpoints against transformers. `make test-large` runs the large ones."""

import gc
import shutil
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest
import torch
import transformers

import tokenmill
from tests.models.families import transformers_logits
from tests.models.running import build, logits

PROMPTS = [
    "Once upon a time",
    "def fibonacci(n):\n",
    "The capital of Australia is",
    "1, 1, 2, 3, 5, 8,",
    "Dear hiring manager,",
    "SELECT name FROM",
    "Il était une fois",
    "Q: Why is the sky blue?\nA:",
    "🦩 Flamingos are",
    "Tides rise and fall twice a day. " * 40,
]
LARGE = ["HuggingFaceTB/SmolLM3-3B", "ibm-granite/granite-3.3-2b-instruct"]


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    """Gigabytes of weights in f32 are not to stay in the user's cache."""
    monkeypatch.setenv("TOKENMILL_CACHE", str(tmp_path / "cache"))
    yield
    shutil.rmtree(tmp_path / "cache", ignore_errors=True)


@pytest.mark.parametrize(
    ("name", "count"), [("HuggingFaceTB/SmolLM2-135M-Instruct", 64), ("openai-community/gpt2", 24)]
)
def test_greedy_tokens_are_those_of_transformers(name, count):
    prompts = transformers.AutoTokenizer.from_pretrained(name)(PROMPTS).input_ids
    reference = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    options = {"max_tokens": count, "temperature": 0, "ignore_eos": True}
    with tokenmill.load(name, weights="f32") as model, ThreadPoolExecutor(len(prompts)) as pool:
        answers = list(pool.map(partial(model.generate, **options), prompts))
    for prompt, answer in zip(prompts, answers, strict=True):
        # If it would choose each of our tokens after the ones before, it would write them all.
        with torch.no_grad():
            rows = reference(torch.tensor([prompt + answer.token_ids[:-1]]), logits_to_keep=count)
        assert answer.token_ids == rows.logits[0].argmax(-1).tolist()


@pytest.mark.large
@pytest.mark.parametrize("name", LARGE)
def test_logits_are_those_of_transformers(name):
    tokens = transformers.AutoTokenizer.from_pretrained(name)(" ".join(PROMPTS[:-1])).input_ids
    want = transformers_logits(name, tokens)
    gc.collect()  # Each side needs up to 13 GB.
    got = logits(build(name), tokens, device="cpu", context=512)
    np.testing.assert_allclose(got, want, atol=1e-3, rtol=0)


@pytest.mark.large
@pytest.mark.parametrize("name", LARGE)
def test_a_chat_makes_sense_at_the_default_weights(name):
    with tokenmill.load(name, ctx_size=1024) as model:
        chat = model.chat(system="Answer in one word. /no_think")
        assert "Canberra" in chat.send("What is the capital of Australia?", temperature=0).text
        assert "Paris" in chat.send("And of France?", temperature=0).text
