"""SmolLM2-135M in Q4_0, served on the GPU and split with the CPU. `pytest -s` shows its figures."""

from contextlib import closing

import pytest
import torch

import tokenmill
from tests.devices.networks import outputs
from tests.models.families import transformers_logits
from tests.server.conftest import Served

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXT = (
    "A water mill takes its power from a river. The stream turns a wheel, the wheel turns a shaft, "
    "and gears carry the motion to a pair of stones, between which grain is ground into flour. "
    "In Python, the sum of a list is:\n\ndef total(numbers):\n    return sum(numbers)\n"
)


def load(**options):
    return tokenmill.load(MODEL, weights="q4", ctx_size=128, threads=1, disk_cache=False, **options)


def divergence(wanted, got):
    """The mean KL divergence of one model's logits from another's, in nats."""
    wanted, got = (torch.tensor(logits).double().log_softmax(-1) for logits in (wanted, got))
    return (wanted.exp() * (wanted - got)).sum(-1).mean().item()


@pytest.fixture(scope="module")
def references():
    """The text's tokens, and their logits from transformers' float model and from our CPU."""
    with load(device="cpu") as model:
        tokens = model.tokenize(TEXT)
        return tokens, transformers_logits(MODEL, tokens), outputs(model.runner, tokens)


@pytest.mark.parametrize("gpu_layers", [None, 16], ids=["whole", "split"])
def test_it_answers_over_http_and_is_as_accurate_as_on_the_cpu(vulkan, references, gpu_layers):
    tokens, exact, on_cpu = references
    with load(device=vulkan, gpu_layers=gpu_layers) as model:
        assert list(model.runner.devices) == ([vulkan, "cpu"] if gpu_layers else [vulkan])
        logits = outputs(model.runner, tokens)
        with closing(Served([model], ())) as served:
            messages = [{"role": "system", "content": "Be brief."}]
            messages += [{"role": "user", "content": "What is the capital of France?"}]
            reply = served.chat(messages, temperature=0, max_tokens=7)
    assert "Paris" in reply.choices[0].message.content

    own, cpus = divergence(exact, logits), divergence(exact, on_cpu)
    between = divergence(on_cpu, logits)
    print(f"\nKL over {len(tokens)} tokens: {own:.4f}, the CPU {cpus:.4f}, between {between:.4f}")
    assert own <= 1.1 * cpus
    # Four-bit weights make most of both figures, and could hide a smaller fault of a kernel.
    assert between <= 0.1 * cpus
