"""GPTQ's `desc_act` and compressed-tensors' `actorder`, which scatter each group over the row."""

import json
from dataclasses import replace

import numpy as np
import pytest
from safetensors.torch import load_file, save_file

from tests.adapters import trained
from tests.devices.networks import Network, out_of_order, outputs, random_tensor, start
from tests.models import families, quantizers
from tests.models.running import TOKENS, assert_close, build, logits
from tests.models.test_quantized import METHODS, amend
from tokenmill.checkpoints import open_checkpoint
from tokenmill.errors import ModelError
from tokenmill.graph import Linear
from tokenmill.graph.ops import MatMul
from tokenmill.graph.trace import trace_decoder
from tokenmill.models import layouts
from tokenmill.models.drafting.base import _rows
from tokenmill.runtime.batch import Adapting

GPTQ, COMPRESSED = METHODS["gptq 4, ordered"], METHODS["compressed 5, ordered"]
SOME = TOKENS[:20]


@pytest.fixture(scope="module")
def written(folder_of, tmp_path_factory):
    return quantizers.write(folder_of("llama"), tmp_path_factory.mktemp("ordered"), *GPTQ)


@pytest.fixture
def ordered():
    rng = np.random.default_rng(0)
    return replace(random_tensor(rng, "U4_ZERO_G32_F16", 8, 128), order=rng.permutation(128))


def test_the_logits_are_those_of_its_values(written):
    network, want = build(written[0]), families.transformers_logits(written[1], SOME)
    assert all(m.order is not None for m in network.matrices if "proj" in m.name)
    assert_close(logits(network, SOME), want)


@pytest.mark.large
def test_the_cpu_gives_equal_bits_from_the_stored_codes(written):
    network, want = build(written[0]), families.transformers_logits(written[1], SOME)
    runner = start(network, device="cpu", weights="stored", kv_type="f32")
    got = outputs(runner, SOME)
    assert np.median(np.abs(got - want)) < 0.02 * want.std()
    np.testing.assert_array_equal(outputs(runner, SOME, [1, 7, 2]), got)
    [last] = trained.logits(runner, trained.entry(SOME, [], wanted=1))
    np.testing.assert_array_equal(last, got[-1:])


@pytest.mark.large
@pytest.mark.parametrize("family", ["phi3", "qwen3_5", "gemma4", "lfm2"])
@pytest.mark.parametrize("method", [GPTQ, COMPRESSED], ids=["gptq", "compressed"])
def test_families_that_split_their_matrices(folder_of, tmp_path, family, method):
    def where_it_fits(name, weight):
        fits = weight.shape[1] % 32 == 0 == len(weight) % 8
        return method[0](name, weight) if fits else ({name: weight}, weight)

    folder, plain = quantizers.write(folder_of(family), tmp_path, where_it_fits, method[1])
    network, want = build(folder), families.transformers_logits(plain, SOME)
    assert any(matrix.order is not None for matrix in network.matrices)
    for device in "reference", "cpu":
        assert_close(logits(network, SOME, device=device, kv_type="f32"), want)


@pytest.mark.parametrize("device", ["reference", pytest.param("cpu", marks=pytest.mark.large)])
def test_adapters_are_as_in_peft(written, tmp_path, device):
    want = trained.peft_logits(trained.write_peft(written[1], tmp_path), SOME)
    runner = trained.runner_of(written[0], tmp_path, device=device)
    assert_close(*trained.logits(runner, trained.entry(SOME, [Adapting(0, 1.0)])), want)


def test_layers_with_equal_orders_share_their_input():
    graph = trace_decoder(out_of_order(np.random.default_rng(0))[0])
    q, k, v = (node.inputs for node in graph.nodes if isinstance(node.op, MatMul))
    assert q == k != v


def test_views_of_a_matrix_keep_its_values(ordered):
    want, layer, ids = ordered.floats(), Linear(ordered), np.array([1, 2, 5])
    top, bottom = (part.weight for part in layouts.split(layer, 3, 5))
    for view, values in [
        (bottom, want[3:]),
        (layouts.joined([top, bottom]), want),
        (layouts.reordered(layer, range(7, -1, -1)).weight, want[::-1]),
        (layouts.input_halves(layer)[1].weight, want[:, 64:]),
        (layouts.rows_from(ordered, 2), want[2:]),
        (layouts.as_floats(ordered), want),
        (_rows(ordered, ids), want[ids]),
    ]:
        np.testing.assert_array_equal(view.floats(), values)


def test_tables_and_experts_are_refused(ordered):
    with pytest.raises(ModelError, match=r"table .* activation order"):
        trace_decoder(Network(ordered, lambda ops, x: x))
    with pytest.raises(ModelError, match=r"experts of up .* activation order"):
        layouts.stacked("up", [ordered, ordered])


@pytest.mark.parametrize(("method", "name"), [(GPTQ, "desc_act"), (COMPRESSED, "actorder: group")])
def test_a_mixture_is_refused_from_its_config(tmp_path, method, name):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "mixtral", "num_experts": 8}))
    amend(tmp_path, method[1])
    for file in "model.safetensors", "tokenizer.json":
        (tmp_path / file).write_bytes(b"not read")
    with pytest.raises(ModelError, match=f"{name} in a mixture of experts"):
        open_checkpoint(tmp_path)


@pytest.mark.parametrize("damage", ["missing", "uneven", "out of range"])
def test_a_damaged_order_is_refused(folder_of, tmp_path, damage):
    folder, _ = quantizers.write(folder_of("llama"), tmp_path, *GPTQ)
    stored, name = load_file(folder / "model.safetensors"), "model.layers.0.mlp.up_proj.g_idx"
    if damage == "missing":
        del stored[name]
    else:
        stored[name][0] = stored[name][0] ^ 1 if damage == "uneven" else 999
    save_file(stored, folder / "model.safetensors")
    with pytest.raises(ModelError, match=f"damaged: .*{name}"):
        open_checkpoint(folder)
