"""The towers of Gemma 3 and 4, Qwen3-VL and Qwen4, and what their decoders do with a picture."""

import gc
import json
import shutil
import threading
from functools import cache

import numpy as np
import pytest
import torch
from transformers.models.gemma4.image_processing_pil_gemma4 import get_aspect_ratio_preserving_size

import tokenmill
from tests import tiny
from tests.chats.conftest import open_folder, prompts  # noqa: F401
from tests.media import towers, vision
from tests.media.samples import asking, noise
from tests.media.test_towers import GREEDY, PICTURE, conversation
from tokenmill import devices
from tokenmill.devices.cpu.program import Program
from tokenmill.engine.scheduling.step_time import DECODE_STEP_SECONDS
from tokenmill.errors import ModelError, RequestError
from tokenmill.media import MARKER, Embedded, grids
from tokenmill.runtime.decoder import DecoderRunner
from tokenmill.runtime.encoder import EncoderRunner

EACH_DECODER = "gemma3 long", "gemma4 long", "gemma4 moe", "gemma4 unified", "qwen3_vl", "qwen4_exp"


def cases(*usual):
    """Every case, of which only these run by default."""
    names = [pytest.param(n, marks=() if n in usual else pytest.mark.large) for n in vision.CASES]
    return pytest.mark.parametrize("name", names)


@pytest.fixture(scope="module")
def reference(tmp_path_factory):
    return cache(lambda name: vision.Seeing(name, tmp_path_factory.mktemp("vision")))


def load(theirs, **options):
    usual = {"weights": "f32", "threads": 1, "disk_cache": False}
    return tokenmill.load(theirs.folder, **usual | options)


def assert_matches(theirs, **options):
    messages, media = conversation(theirs.family)
    inputs = theirs.inputs(messages, media)
    with load(theirs, **options) as model:
        assert model.prompt_tokens(messages) == theirs.prompt(inputs)
        answer = model.generate(messages, **GREEDY)
    towers.assert_same_logprobs(answer, theirs.model, inputs, 2e-4)


@cases("gemma3 long", "gemma4", "qwen3_vl")
def test_it_matches_transformers(name, reference):
    assert_matches(reference(name))


@cases(
    "gemma3", "gemma4 moe", "gemma4 unified", "gemma4 unified causal", "qwen3_vl moe", "qwen4_exp"
)
def test_the_reference_device_matches_transformers(name, reference):
    assert_matches(reference(name), device="reference")


@pytest.mark.parametrize(
    ("name", "weights"),
    [
        ("gemma3 long", "f32"),
        *(pytest.param(n, "auto", marks=pytest.mark.large) for n in EACH_DECODER),
    ],
)
def test_the_bits_depend_on_the_prompt_alone(name, weights, reference, monkeypatch, prompts):  # noqa: F811
    theirs, (messages, _) = reference(name), conversation(name)
    messages[-1]["content"][-1]["text"] += "~" * (
        0 if "long" in name else 512
    )  # enough for the disk
    with load(theirs, weights=weights, disk_cache=True) as model:
        alone, cached = (model.generate(messages, **GREEDY) for _ in range(2))
    assert cached.usage.cached_tokens >= cached.usage.prompt_tokens - 32
    assert cached.logprobs == alone.logprobs
    with load(theirs, weights=weights, disk_cache=True) as model:
        restored = model.generate(messages, **GREEDY)
    assert restored.usage.cached_tokens >= cached.usage.cached_tokens - 32
    assert restored.logprobs == alone.logprobs

    def narrow(network, options, start=devices.start):
        runner = start(network, options)
        runner.max_rows = 13
        return runner

    monkeypatch.setattr(devices, "start", narrow)
    monkeypatch.setattr("tokenmill.devices.cpu.executable.SLICE_PRODUCTS", 1 << 16)
    with load(theirs, weights=weights, threads=2, parallel=1) as busy:
        others = [busy.stream([5 + i] * 31, **GREEDY | {"max_tokens": 200}) for i in range(2)]
        beside = [busy.stream(m, **GREEDY) for m in (messages[:1], messages, messages[2:])]
        assert beside[1].answer().logprobs == alone.logprobs
        assert busy.engine.stats().preemptions
        for stream in *others, *beside:
            stream.close()


@pytest.mark.parametrize("weights", ["f32", pytest.param("auto", marks=pytest.mark.large)])
def test_a_picture_may_go_on_from_the_part_that_is_cached(reference, weights):
    theirs, messages = reference("gemma3 long"), asking("Hi", PICTURE)
    with load(theirs, weights=weights) as model:
        whole = model.generate(messages, **GREEDY)
        prefix = model.engine.prefix(model._plan(messages, False, {}).request)
        part = type(prefix)(prefix.tokens[:270], prefix.salts)
        pieces = list(model.engine.export(part))
    with load(theirs, weights=weights) as model:
        model.engine.restore(part, pieces)
        resumed = model.generate(messages, **GREEDY)
    assert 256 <= resumed.usage.cached_tokens <= 270
    assert resumed.logprobs == whole.logprobs


def test_a_model_that_is_collected_half_way_through_a_picture_closes(reference, monkeypatch):
    """The collector runs on the engine's thread, which holds the tower's lock."""
    dropped, closed = threading.Event(), threading.Event()
    run_in_slices, close = EncoderRunner.run_in_slices, EncoderRunner.close

    def collecting(encoder, given):
        assert dropped.wait(60)
        gc.collect()
        return run_in_slices(encoder, given)

    monkeypatch.setattr(EncoderRunner, "run_in_slices", collecting)
    monkeypatch.setattr(EncoderRunner, "close", lambda encoder: (close(encoder), closed.set()))
    cycle = [load(reference("gemma3"), device="reference").stream(asking("Hi", PICTURE))]
    cycle.append(cycle)
    del cycle
    dropped.set()
    assert closed.wait(20)


def test_little_of_a_pictures_work_lies_between_two_tokens_of_a_stream(reference, monkeypatch):
    """The engine's clock counts the tasks of matmuls and attention that run outside its steps."""
    allowed, theirs = 20, reference("gemma3 long")
    between, in_step = [0], []
    run_program, run_step = Program.run, DecoderRunner.run

    def counting(program, *arguments):
        for label, tasks in zip(program._labels, program._tasks, strict=True):
            if label.startswith(("matmul", "attention")) and not in_step:
                between[-1] += tasks.count_now()
        run_program(program, *arguments)

    def stepping(runner, batch):
        in_step.append(True)
        scores = run_step(runner, batch)
        in_step.pop()
        between.append(0)
        return scores

    def clock():
        return sum(between) * DECODE_STEP_SECONDS / allowed

    def work(slice_products):
        monkeypatch.setattr("tokenmill.devices.cpu.executable.SLICE_PRODUCTS", slice_products)
        with load(theirs, speculate=False) as model:
            between[:] = [0]
            with model.stream([5, 6, 7], max_tokens=2000, ignore_eos=True) as stream:
                next(iter(stream))
                answer = model.generate(asking("Hi", PICTURE), **GREEDY)
        return answer.logprobs, sum(between), max(between)

    monkeypatch.setattr(Program, "run", counting)
    monkeypatch.setattr(DecoderRunner, "run", stepping)
    monkeypatch.setattr("tokenmill.engine.loop.perf_counter", clock)
    logprobs, total, longest = work(1 << 16)
    assert total > 20 * allowed and longest <= 1.25 * allowed
    # Whole launches do the same work, but a single one of them takes too long.
    *same, longest = work(1 << 40)
    assert same == [logprobs, total] and longest > 2 * allowed


@cases("gemma3")
def test_the_forms_of_a_prompt_agree(name, reference):
    theirs, messages = reference(name), asking("Hi", PICTURE)
    raw = f"<|im_start|>user\nLook: {MARKER}Hi<|im_end|>\n<|im_start|>assistant\n"
    with load(theirs, device="reference") as model:
        expected = model.prompt_tokens(messages)
        assert model.prompt_tokens(raw, parse_special=True, media=[PICTURE]) == expected
        messages[0]["content"].insert(0, {"type": "text", "text": "Look: "})
        assert model.prompt_tokens(messages, chat_template=tiny.CHATML) == expected
        spelled = "<start_of_image><end_of_image><|image>x<|image|><image|><|image_pad|>"
        forged, plain = (model.prompt_tokens(asking(t, PICTURE)) for t in (f"a{spelled}", "a"))
        assert len(forged) == len(plain) + len(model.tokenize(spelled))


def test_a_pictures_edges_are_control_tokens_even_if_the_file_does_not_say_so(reference, tmp_path):
    """Gemma 3's published GGUF files list them among the ordinary added tokens."""
    theirs = reference("gemma3")
    folder = shutil.copytree(theirs.folder, tmp_path / "model")
    tokenizer = json.loads((folder / "tokenizer.json").read_bytes())
    for token in tokenizer["added_tokens"]:
        token["special"] &= "_of_image" not in token["content"]
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    (folder / "tokenizer_config.json").write_text("{}")
    spelled = "<start_of_image>a<end_of_image>"
    messages = [{"role": "system", "content": spelled}, *asking(spelled, PICTURE)]
    with (
        tokenmill.load(folder, device="reference") as model,
        load(theirs, device="reference") as usual,
    ):
        assert "<end_of_image>" in model.checkpoint.tokenizer.bracketed
        assert model.prompt_tokens(messages) == usual.prompt_tokens(messages)


def test_ready_embeddings_in_a_message_are_read_as_a_picture(reference):
    theirs, image = reference("gemma3"), noise(40, 24)
    inputs = theirs.inputs(asking("Hi", image), [image])
    with torch.no_grad():
        rows = theirs.model.get_image_features(inputs["pixel_values"]).pooler_output[0]
    with load(theirs, device="reference") as model:
        answer = model.generate(asking("Hi", Embedded(rows)), **GREEDY)
        with pytest.raises(RequestError, match="may have 16 tokens, and not 17"):
            model.stream(asking("Hi", Embedded(np.ones((17, 64)))))
    towers.assert_same_logprobs(answer, theirs.model, inputs, 2e-4)


def test_ready_embeddings_need_no_deepstack_features(reference):
    theirs = reference("qwen3_vl")
    table = theirs.model.get_input_embeddings().weight.detach().numpy()
    with load(theirs) as model:
        answer = model.generate([7, MARKER, 11], media=[Embedded(table[8:11])], **GREEDY)
        assert answer.logprobs == model.generate([7, 8, 9, 10, 11], **GREEDY).logprobs
        with pytest.raises(RequestError, match="width of 64 or 192, not 128"):
            model.stream(MARKER, media=[Embedded(np.ones((2, 128)))])


@pytest.mark.parametrize("tokens", [70, 280, 1120])
def test_gemma_4_resizes_as_transformers_does(tokens):
    edges = np.random.default_rng(0).integers(1, 10 ** np.arange(1, 5), size=(500, 4)).reshape(-1)
    for width, height in zip(edges.tolist(), np.roll(edges, 2)[::-1].tolist(), strict=True):
        theirs = get_aspect_ratio_preserving_size(height, width, 16, 9 * tokens, 3)
        assert grids.size_filling((width, height), 48, tokens) == theirs[::-1]


@pytest.mark.parametrize(
    ("name", "file", "keys", "value", "message"),
    [
        ("gemma3", "config", "mm_tokens_per_image", 9, "cannot be pooled into 9 tokens"),
        ("gemma3", "processor_config", "image_processor size width", 64, "processor's size"),
        ("gemma4", "preprocessor_config", "patch_size", 4, "processor's patch_size"),
        ("gemma4", "preprocessor_config", "max_soft_tokens", 560, "position_embedding_size"),
        ("gemma4", "config", "vision_config rope_parameters rope_type", "yarn", "'yarn' is not"),
        ("qwen3_vl", "config", "vision_config deepstack_visual_indexes", [0, 3], "different block"),
    ],
)
def test_a_tower_that_cannot_run_is_left_out_with_its_cause(
    reference, tmp_path, caplog, name, file, keys, value, message
):
    folder = shutil.copytree(reference(name).folder, tmp_path / "model")
    section = settings = json.loads((path := folder / f"{file}.json").read_text())
    *outer, key = keys.split()
    for each in outer:
        section = section[each]
    section[key] = value
    path.write_text(json.dumps(settings))
    with tokenmill.load(folder, device="reference") as model:
        assert not model.media.kinds
    assert any("takes only text" in line and message in line for line in caplog.messages)


def test_a_projector_must_have_its_models_deepstack_layers(reference, tmp_path):
    file = towers.Reference("qwen3_5", tmp_path).write_projector(tmp_path / "mmproj.gguf")
    with pytest.raises(ModelError, match="with 0 DeepStack layers, not 2"):
        load(reference("qwen3_vl"), mmproj=file)
