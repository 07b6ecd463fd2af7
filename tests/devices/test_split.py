"""A model that is divided between GPUs and the CPU, from free memory or by the user's options."""

from functools import cache, partial

import numpy as np
import pytest

import tokenmill
from tests.adapters import trained
from tests.models import drafting, encoders, families, heads
from tokenmill.errors import DeviceError, ModelError
from tokenmill.graph import ops
from tokenmill.runtime import host, sizing

AMPLE = 10**9
PROMPT = list(range(3, 43))


@pytest.fixture(scope="module")
def folder_of(tmp_path_factory):
    @cache
    def write(family, **overrides):
        return families.write_folder(tmp_path_factory.mktemp(family), family, **overrides)

    return write


@pytest.fixture(scope="module")
def mixtral(folder_of):
    return folder_of("mixtral", num_hidden_layers=4)


@pytest.fixture(scope="module")
def room(mixtral):
    """The room for the mixture and its context's cache, less some layers' experts."""
    with load(mixtral, "cpu") as model:
        device, cache = model.runner.device, 16 * model.runner.slot_bytes("page") * 4 // 3 + 4
        experts = sum(map(device.matrix_bytes, device.shard.experts)) // 4
    return lambda without, replicas=1: device.weight_bytes + replicas * cache - without * experts


def load(path, device="vulkan", **options):
    return tokenmill.load(path, device=device, threads=1, disk_cache=False, **options)


def answer(model, prompt=PROMPT, **options):
    options = {"max_tokens": 4, "temperature": 0, "logprobs": 3, "ignore_eos": True} | options
    return model.generate(prompt, **options).logprobs


def on_cpu(path, run=answer, **options):
    with load(path, "cpu", **options) as model:
        return run(model)


def homes(model):
    """The device of each layer's attention and of its experts, and those of the table and head."""
    nodes = model.runner.graphs[0].graph.nodes
    attention = [node.device for node in nodes if isinstance(node.op, ops.Attend)]
    experts = [node.device for node in nodes if isinstance(node.op, ops.CombineExperts)]
    [table] = [node.device for node in nodes if isinstance(node.op, ops.Embed)]
    marks = {"cpu": "c", "vulkan": "0", "vulkan:0": "0", "vulkan:1": "1", "vulkan:2": "2"}
    groups = [table], attention, experts, [nodes[-1].device]
    return " ".join("".join(map(marks.get, group)) for group in groups)


def test_as_memory_shrinks_the_table_goes_then_experts_then_layers(machine, mixtral, room):
    expected, seen = on_cpu(mixtral), []
    for size in range(room(0), 0, -24_000):
        machine.install(size)
        with load(mixtral) as model:
            if homes(model) not in seen:
                seen.append(homes(model))
                assert answer(model) == expected and model.ctx_size == 512
                assert not model.on_gpu or model.memory_bytes == size - machine.free_bytes("vulkan")
    assert seen == [
        *("0 0000 0000 0", "c 0000 0000 0"),
        *("c 0000 c000 0", "c 0000 cc00 0", "c 0000 ccc0 0", "c 0000 cccc 0"),
        *("c c000 cccc 0", "c cc00 cccc 0", "c ccc0 cccc 0", "c cccc cccc 0", "c cccc cccc c"),
    ]


def test_one_line_says_what_went_where(machine, mixtral, room, caplog):
    machine.install(room(2), kind="integrated")
    load(mixtral).close()
    [line] = [line for line in drafting.warnings(caplog) if "split" in line]
    assert "the CPU has the embeddings and the experts of layers 0-1; " in line
    assert "vulkan (Card 0) has layers 0-3 and the head, in " in line


@pytest.mark.parametrize(
    ("options", "wanted"),
    [
        ({"gpu_layers": 99}, "0 0000 0000 0"),
        ({"gpu_layers": 5}, "0 0000 0000 0"),
        ({"gpu_layers": 4}, "c c000 c000 0"),
        ({"gpu_layers": 1}, "c cccc cccc 0"),
        ({"gpu_layers": 0}, "c cccc cccc c"),
        ({"cpu_moe": True}, "c 0000 cccc 0"),
        ({"n_cpu_moe": 3, "gpu_layers": 4}, "c c000 ccc0 0"),
        # llama.cpp gives the i-th of n layers to the first GPU whose shares so far exceed i / n.
        ({"tensor_split": [3, 2]}, "0 0001 0001 1"),
        ({"tensor_split": [1, 0, 1], "gpu_layers": 4}, "c c002 c002 2"),
        ({"tensor_split": [1, 1], "device": "vulkan:2,1"}, "2 2221 2221 1"),
        ({"tensor_split": [0, 1]}, "1 1111 1111 1"),
        ({"tensor_split": [0, 0]}, "0 0000 0000 0"),
    ],
)
def test_the_options_have_llama_servers_meanings(machine, mixtral, options, wanted):
    machine.install(AMPLE, AMPLE, AMPLE)
    with load(mixtral, **options) as model:
        assert homes(model) == wanted and len(model.engines) == 1
        assert answer(model) == on_cpu(mixtral)


def test_a_budget_or_a_longer_context_moves_more_than_the_options_ask_for(machine, mixtral, room):
    machine.install(AMPLE)
    for context, wanted in (None, "c 0000 cc00 0"), (64, "c 0000 c000 0"), (1280, "c cc00 cccc 0"):
        with load(mixtral, memory=room(2), gpu_layers=99, n_cpu_moe=1, ctx_size=context) as model:
            assert homes(model) == wanted and model.memory_bytes <= room(2)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tensor_split": [1, 1, 1]}, "than there are GPUs: vulkan:0, vulkan:1"),
        ({"tensor_split": [1, 1], "device": "vulkan:1"}, "more shares than there are GPUs"),
        ({"tensor_split": "3,1"}, "tensor_split must be a list of numbers"),
        ({"tensor_split": [1, float("nan")]}, "tensor_split must be a list of numbers"),
        ({"gpu_layers": -1}, "gpu_layers must be"),
    ],
)
def test_bad_options_are_refused_before_any_download(machine, options, message):
    machine.install(AMPLE, AMPLE)
    with pytest.raises(ModelError, match=message):
        load("missing.gguf", **options)


def test_named_gpus_each_get_a_copy_unless_one_is_too_small(machine, mixtral, room):
    machine.install(AMPLE, AMPLE)
    with load(mixtral, "vulkan:0,1") as model:
        assert len(model.engines) == 2
    machine.install(0.8 * room(0), 0.35 * room(0))
    with load(mixtral, "vulkan:0,1") as model:
        assert (len(model.engines), homes(model), model.cpu_bytes) == (1, "0 0001 0001 1", 0)
        assert answer(model) == on_cpu(mixtral)


def test_copies_on_unlike_gpus_have_one_context(machine, folder_of):
    folder = folder_of("llama", max_position_embeddings=8192)
    with load(folder, "cpu") as model:
        size = model.runner.device.weight_bytes + 256 * model.runner.slot_bytes("page")
    machine.install(AMPLE, size)
    with load(folder, "vulkan:0,1") as model:
        assert [model.ctx_size, *(engine.context for engine in model.engines)] == [6144] * 3


def test_a_gpu_that_is_full_is_left_out(machine, mixtral, room):
    machine.install(room(2), 1000)
    with load(mixtral, "vulkan:0,1") as model:
        assert homes(model) == "c 0000 cc00 0"


@pytest.mark.parametrize(("gpu", "split"), [(1, True), (3, False)])
def test_an_integrated_gpu_leaves_ram_unless_its_memory_is_its_own(
    machine, mixtral, room, monkeypatch, gpu, split
):
    ram = room(0)
    monkeypatch.setattr(host, "usable_memory", lambda: ram)
    monkeypatch.setattr(sizing, "MemoryLimit", partial(sizing.MemoryLimit, overhead=0))
    machine.install(gpu * ram, kind="integrated")
    with load(mixtral) as model:
        assert bool(model.cpu_bytes) == split == (model.memory_bytes <= 0.75 * ram)


def test_replicas_have_the_same_split_and_share_its_weights(machine, mixtral, room):
    machine.install(room(3, replicas=2))
    with load(mixtral, replicas=2) as model:
        assert homes(model) == "c 0000 ccc0 0"
        assert len({engine.layout for engine in model.engines}) == 1


def test_a_table_that_is_also_the_head_is_held_once(machine, folder_of):
    machine.install(AMPLE)
    with load(folder_of("llama", tie_word_embeddings=True), gpu_layers=2) as model:
        assert homes(model) == "0 c0  0"


@pytest.mark.parametrize(
    "family",
    [
        pytest.param(name, marks=() if name == "gemma4_moe" else pytest.mark.large)
        for name in families.FAMILIES
    ],
)
def test_every_family_gives_the_same_bits_however_it_is_split(machine, folder_of, family):
    machine.install(AMPLE, AMPLE)
    expected = on_cpu(folder := folder_of(family))
    for options in {"gpu_layers": 2}, {"cpu_moe": True, "tensor_split": [1, 4]}:
        with load(folder, **options) as model:
            assert len(model.runner.devices) > 1 and answer(model) == expected


def test_adapters_follow_their_layers(machine, mixtral, tmp_path):
    machine.install(AMPLE)
    trained.write_peft(mixtral, tmp_path / "lora", r=4, target_modules=["q_proj", "lm_head"])
    with load(mixtral, gpu_layers=3, lora=tmp_path / "lora") as model:
        assert answer(model) == on_cpu(mixtral, lora=tmp_path / "lora") != on_cpu(mixtral)


@pytest.mark.parametrize(("share", "draft_device"), [(9, "vulkan"), (1.1, "vulkan"), (0.5, "cpu")])
def test_a_draft_model_stays_on_the_gpu_if_it_leaves_half(
    machine, mixtral, folder_of, room, share, draft_device
):
    machine.install(share * room(0))
    with load(mixtral, draft=folder_of("llama")) as model:
        assert list(model._replicas[0].draft.devices) == [draft_device]
        assert ("cpu" in model.runner.devices) == (share < 9)
        assert answer(model) == on_cpu(mixtral)


@pytest.mark.large
def test_a_draft_model_leaves_the_tower_its_room(machine, tmp_path):
    from tests.media import vision

    folder = vision.Seeing("gemma3", tmp_path / "model").folder
    machine.install(AMPLE)
    with load(folder, draft=folder, ctx_size=64) as model:
        sizes = [own.weight_bytes for own in machine.loaded]
        page = model.runner.slot_bytes("page") + model.runner.slot_bytes("window_page")
    machine.install(sum(sizes) + 6 * page)
    with load(folder, draft=folder, ctx_size=64) as model:
        assert (len(machine.loaded), model.cpu_bytes) == (3, 0)


@pytest.mark.large
@pytest.mark.parametrize("family", heads.FAMILIES)
def test_a_split_models_head_drafts_as_in_transformers(machine, tmp_path, monkeypatch, family):
    machine.install(AMPLE, AMPLE)
    reference = heads.write_folder(folder := tmp_path / "model", family)
    options = {"device": "vulkan", "gpu_layers": 2, "cpu_moe": True, "tensor_split": [1, 1]}
    drafting.assert_drafts_match(folder, reference, monkeypatch, **options)


@pytest.mark.large
@pytest.mark.parametrize("name", ["gemma3", "qwen3_vl", "gemma4 long"])
def test_pictures_reach_a_split_model_from_a_tower_on_either_side(machine, tmp_path, name):
    from tests.media import samples, vision

    folder, sides = vision.Seeing(name, tmp_path / "model").folder, set()
    messages = samples.asking("What is it?", samples.noise(30, 20))
    expected = on_cpu(folder, lambda model: answer(model, messages))
    for size in AMPLE, 60_000:
        machine.install(size)
        with load(folder, gpu_layers=2) as model:
            sides.add(any(device.shard.is_encoder for device in machine.loaded))
            assert answer(model, messages) == expected
    assert sides == {True, False}


@pytest.mark.large
@pytest.mark.parametrize("family", ["bert", "t5"])
def test_encoders_are_split_too(machine, tmp_path, family):
    machine.install(AMPLE)
    made = encoders.model(family, "AutoModelForSeq2SeqLM" if family == "t5" else "AutoModel")
    folder, text = encoders.save(made, tmp_path / "model"), "The sky is blue."

    def run(model):
        return (
            answer(model, text)
            if family == "t5"
            else np.array(model.embed([text]).vectors).tolist()
        )

    with load(folder, gpu_layers=2) as model:
        assert model.cpu_bytes and model.on_gpu and run(model) == on_cpu(folder, run)


def test_a_lost_gpu_fails_its_requests_and_the_model_loads_again(machine, mixtral):
    machine.install(AMPLE)
    with tokenmill.Runtime(device="vulkan", threads=1) as runtime:
        runtime.create("first", mixtral)
        machine.lose_next = True
        with pytest.raises(DeviceError, match=r"GPU was lost\. The model must be loaded again"):
            runtime.chat("first", "Hi", max_tokens=2)
        runtime.create("second", mixtral)
        assert runtime.chat("second", "Hi", max_tokens=2, ignore_eos=True).finish_reason == "length"
    assert machine.loaded == []


def test_a_failed_allocation_refuses_the_load_and_frees_all(machine, mixtral):
    machine.install(AMPLE)
    machine.full = True
    with pytest.raises(ModelError, match="could not be loaded: the GPU has no memory left"):
        load(mixtral)
    machine.full = False
    with load(mixtral) as model:
        assert answer(model) == on_cpu(mixtral)
