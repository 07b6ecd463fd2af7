"""The server outlives a GPU's failure."""

import json
from functools import partial

import pytest

import tokenmill
from tokenmill.server import Catalog, ModelSpec


@pytest.fixture
def served(machine, serve, folder):
    machine.install(10**9)
    load = partial(tokenmill.load, folder, device="vulkan", gpu_layers=2, threads=1)
    return serve(catalog=Catalog([ModelSpec("tiny", load, partial(tokenmill.describe, folder))]))


def test_the_request_fails_with_the_reason_and_the_next_loads_the_model_again(machine, served):
    request = "/v1/completions", {"prompt": "Hi", "max_tokens": 3, "temperature": 0}
    _, before = served.raw(*request)
    machine.lose_next = True
    status, body = served.raw(*request)
    assert status == 503 and json.loads(body)["error"]["message"].startswith("the GPU was lost")
    status, after = served.raw(*request)
    assert status == 200 and json.loads(after)["choices"] == json.loads(before)["choices"]
    assert len(machine.loaded) == 1
    [loaded] = served.ollama.ps().models
    assert machine.loaded[0].taken == loaded.size_vram < loaded.size
