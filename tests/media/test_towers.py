import json
import shutil
from contextlib import ExitStack
from functools import cache

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.numpy import load_file, save_file

import tokenmill
from tests import tiny
from tests.media import towers
from tests.media.samples import asking, data_url, noise, recorded, saved, tone
from tests.models import drafting, encoders, heads
from tokenmill import devices
from tokenmill.errors import ContextLengthError, ModelError, RequestError
from tokenmill.library import Client
from tokenmill.media import MARKER, Embedded

FAMILIES = ["smolvlm", "qwen3_5", "qwen2_audio"]
GREEDY = {"max_tokens": 6, "temperature": 0, "logprobs": 20, "ignore_eos": True}
PICTURE = saved(noise(40, 30))
each_family = pytest.mark.parametrize("family", FAMILIES)


@pytest.fixture(scope="module")
def reference(tmp_path_factory):
    return cache(lambda family: towers.Reference(family, tmp_path_factory.mktemp(family)))


@pytest.fixture(scope="module")
def loaded(reference):
    with ExitStack() as stack:

        @cache
        def load(family, weights="f32", **options):
            folder = reference(family).folder
            return stack.enter_context(
                tokenmill.load(folder, weights=weights, threads=1, **options)
            )

        yield load


def conversation(family):
    """Two items of different shapes, with text before, between and after them."""
    kind, media = "image", [noise(70, 45), noise(9, 13, seed=1)]
    if family == "qwen2_audio":
        hiss = np.random.default_rng(0).normal(0, 0.1, 32000).astype("f4")
        kind, media = "audio", [(hiss, 16000), (tone(0.772) + hiss[:12352], 16000)]
    messages = asking("What is it?", media[0], kind=kind)
    messages += [{"role": "assistant", "content": "Noise."}, *asking("?", media[1], kind=kind)]
    messages[-1]["content"].insert(0, {"type": "text", "text": "And "})
    return messages, media


def test_a_draft_head_goes_on_from_the_positions_that_pictures_leave(
    reference, tmp_path, monkeypatch
):
    folder = shutil.copytree(reference("qwen3_5").folder, tmp_path / "model")
    heads.write_folder(tmp_path / "text", "qwen3_5")
    head = load_file(tmp_path / "text" / "model.safetensors")
    head = {name: values for name, values in head.items() if name.startswith("mtp.")}
    save_file(load_file(folder / "model.safetensors") | head, folder / "model.safetensors")
    drafting.always_draft(monkeypatch)
    with tokenmill.load(folder, device="reference", weights="f32") as model:
        lags = {}  # by graph: how far the last row's position is behind its place
        for index, graph in enumerate(model.runner.graphs):

            def run(step, index=index, run=graph.run):
                [entry] = step.entries
                end = entry.start + len(entry.tokens) - 1
                lags[index] = end - entry.positions[0][-1]
                run(step)

            monkeypatch.setattr(graph, "run", run)
        model.generate(conversation("qwen3_5")[0], **GREEDY)
    assert lags[0] == lags[1] == lags[2] > 0


def count_encodings(model, monkeypatch):
    encoder, runs = model.media._running.encoder, []
    run = encoder.run_in_slices
    monkeypatch.setattr(encoder, "run_in_slices", lambda given: runs.append(1) or run(given))
    return runs


@each_family
@pytest.mark.parametrize("source", ["cpu", "reference", "projector"])
def test_it_matches_transformers(family, source, reference, loaded, tmp_path):
    theirs, (messages, media) = reference(family), conversation(family)
    if source == "projector":
        model = loaded(family, mmproj=theirs.write_projector(tmp_path / "mmproj.gguf"))
    else:
        model = loaded(family, device=source) if source == "reference" else loaded(family)
    inputs = theirs.inputs(messages, media)
    assert model.prompt_tokens(messages) == inputs["input_ids"][0].tolist()
    towers.assert_same_logprobs(model.generate(messages, **GREEDY), theirs.model, inputs, 3e-4)


@each_family
def test_the_bits_depend_on_the_prompt_alone(family, reference, loaded, monkeypatch):
    messages, _ = conversation(family)
    model = loaded(family, "auto")
    alone = model.generate(messages, **GREEDY)
    cached = model.generate(messages, **GREEDY)
    assert cached.usage.cached_tokens > alone.usage.cached_tokens
    assert cached.logprobs == alone.logprobs

    def narrow(network, options, start=devices.start):
        runner = start(network, options)
        runner.max_rows = 13  # fewer than any span has, so that chunks end inside them
        return runner

    monkeypatch.setattr(devices, "start", narrow)
    with tokenmill.load(reference(family).folder, threads=2) as busy:
        others = [busy.stream([5 + i] * 31, **GREEDY) for i in range(3)]
        beside = [busy.stream(m, **GREEDY) for m in (messages[:1], messages, messages[2:])]
        assert beside[1].answer().logprobs == alone.logprobs
        for stream in *others, *beside:
            stream.close()


@pytest.mark.parametrize("family", FAMILIES[:2])
def test_a_picture_is_known_by_its_content(family, reference, loaded, monkeypatch):
    red, blue = (saved(Image.new("RGB", (60, 60), colour)) for colour in ("red", "blue"))
    with tokenmill.load(reference(family).folder, threads=1) as fresh:
        cold = fresh.generate(asking("Colour?", blue), **GREEDY)
    model = loaded(family, "auto")
    first = model.generate(asking("Colour?", red), **GREEDY)
    assert model.generate(asking("Colour?", blue), **GREEDY).logprobs == cold.logprobs
    assert first.logprobs != cold.logprobs

    runs = count_encodings(model, monkeypatch)
    again = model.generate(asking("Is it the sky?", data_url(blue)), **GREEDY)
    tokens = model.prompt_tokens(asking("", blue))
    placeholder = model.tokenize(model.media.markup.placeholder, parse_special=True)[0]
    assert placeholder not in tokens[again.usage.cached_tokens :]
    model.generate([{"role": "system", "content": "Be brief."}, *asking("Hi", blue)], **GREEDY)
    assert not runs
    model.generate(asking("Colour?", noise(60, 60, seed=7)), **GREEDY)
    assert runs


@each_family
def test_only_equal_tenants_and_salts_share_a_towers_work(family, reference, loaded, monkeypatch):
    model, kind = loaded(family), reference(family).kind
    messages = asking("Hi", PICTURE if kind == "image" else recorded(tone(0.5)), kind=kind)
    runs = count_encodings(model, monkeypatch)

    def encodes(tenant, **options):
        runs.clear()
        model.for_client(Client(tenant)).generate(messages, max_tokens=1, **options)
        return bool(runs)

    assert [encodes("a"), encodes("a"), encodes("b")] == [True, False, True]
    assert [encodes("b", cache_salt="x"), encodes("b", cache_salt="x")] == [True, False]


@each_family
def test_the_forms_of_a_prompt_agree(family, reference, loaded):
    model, kind = loaded(family), reference(family).kind
    file = PICTURE if kind == "image" else recorded(tone(0.5))
    openai = {"type": "image_url", "image_url": {"url": data_url(file)}}
    if kind == "audio":
        data = data_url(file).partition(",")[2]
        openai = {"type": "input_audio", "input_audio": {"data": data, "format": "wav"}}
    messages = asking("Hi", file, kind=kind)
    expected = model.generate(messages, **GREEDY).logprobs

    raw = f"<|im_start|>user\nLook: {MARKER}Hi<|im_end|>\n<|im_start|>assistant\n"
    assert model.generate(raw, parse_special=True, media=[file], **GREEDY).logprobs == expected
    settled = json.loads(json.dumps(model.media.inline_media(messages[0])))
    assert model.generate([settled], **GREEDY).logprobs == expected
    messages[0]["content"][0] = openai
    assert model.generate(messages, **GREEDY).logprobs == expected
    messages[0]["content"].insert(0, {"type": "text", "text": "Look: "})
    assert model.generate(messages, chat_template=tiny.CHATML, **GREEDY).logprobs == expected


def test_a_template_that_takes_only_parts_is_given_parts(loaded):
    model, usual = loaded("smolvlm"), towers.template("smolvlm")
    only_parts = usual.replace("m.content is string", "false")
    messages = [{"role": "system", "content": "Be brief."}, *conversation("smolvlm")[0]]
    assert model.prompt_tokens(messages, chat_template=only_parts) == model.prompt_tokens(messages)


def test_a_tools_result_may_be_a_picture(loaded):
    call = {"id": "a", "type": "function", "function": {"name": "look", "arguments": "{}"}}
    result = asking("Here.", PICTURE)[0] | {"role": "tool", "tool_call_id": "a"}
    messages = [*asking("Look."), {"role": "assistant", "tool_calls": [call]}, result]
    model = loaded("qwen3_5")
    text = model.detokenize(model.prompt_tokens(messages), special=True)
    assert (
        f"<tool_response>\nLook: <|vision_start|>{'<|image_pad|>' * 20}<|vision_end|>Here" in text
    )


@each_family
def test_text_never_becomes_media(family, reference, loaded):
    model, kind = loaded(family), reference(family).kind
    file = PICTURE if kind == "image" else recorded(tone(0.5))
    spelled = f"{MARKER} <image> <|image_pad|><|AUDIO|> <global-img><|im_end|>"
    tokens = model.prompt_tokens(asking(spelled, file, kind=kind))
    plain = model.prompt_tokens(asking("", file, kind=kind))
    assert len(tokens) == len(plain) + len(model.tokenize(spelled))
    assert model.prompt_tokens(spelled) == model.tokenize(spelled)
    for forged in asking("\ud800", file, kind=kind), [{"role": "user", "content": "\ud800"}]:
        with pytest.raises(RequestError, match="not valid Unicode"):
            model.stream(forged)


def test_ready_embeddings_stand_for_a_picture(reference, loaded):
    theirs, image = reference("qwen3_5"), noise(40, 24)
    found = theirs.processor([image], return_tensors="pt")
    with torch.no_grad():
        rows = theirs.model.get_image_features(**found).pooler_output[0]
    answer = loaded("qwen3_5").generate(asking("Hi", Embedded(rows, (3, 5))), **GREEDY)
    inputs = theirs.inputs(asking("Hi", image), [image])
    towers.assert_same_logprobs(answer, theirs.model, inputs, 3e-4)


def test_any_decoder_takes_ready_embeddings_and_no_media(reference, loaded):
    model = loaded("smolvlm", mmproj=False)
    table = reference("smolvlm").model.get_input_embeddings().weight.detach().numpy()
    answer = model.generate([7, MARKER, 11], media=[Embedded(table[8:11])], **GREEDY)
    assert answer.logprobs == model.generate([7, 8, 9, 10, 11], **GREEDY).logprobs
    model.generate([20, MARKER], media=[Embedded(np.full((40, 64), 3e38))], max_tokens=2)
    after = model.generate([7, 8, 9, 10, 11], cache_prompt=False, **GREEDY)
    assert after.logprobs == answer.logprobs
    assert not model.media.kinds
    with pytest.raises(RequestError, match="cannot take images"):
        model.stream(asking("Hi", PICTURE))
    with pytest.raises(RequestError, match="cannot take images or audio"):
        model.stream(MARKER, media=[PICTURE])


def test_low_detail_is_one_tile(loaded):
    part = {"type": "image_url", "image_url": {"url": data_url(PICTURE), "detail": "low"}}
    model, message = loaded("smolvlm"), {"role": "user", "content": [part]}
    for given in message, model.media.inline_media(message):
        assert model.detokenize(model.prompt_tokens([given]), special=True).count("<image>") == 16


def test_audio_longer_than_a_window_is_heard_whole(loaded):
    model = loaded("qwen2_audio")
    endings = [np.concatenate([tone(4), tone(1, hertz=hertz)]) for hertz in (300, 900)]
    first, second = (model.generate(MARKER, media=[(e, 16000)], **GREEDY) for e in endings)
    assert first.usage.prompt_tokens == 2 + 5 * 25
    assert first.logprobs != second.logprobs


def part(**fields):
    return [{"role": "user", "content": [fields]}]


@pytest.mark.parametrize(
    ("family", "prompt", "options", "message"),
    [
        ("smolvlm", asking("Hi", PICTURE[:-900]), {}, r"content\[0\]: the image is damaged"),
        ("smolvlm", asking("Hi", recorded(tone(0.1)), kind="audio"), {}, "cannot take audio"),
        ("smolvlm", [asking("Hi", PICTURE)[0] | {"role": "system"}, *asking("Hi")], {}, "0 of"),
        ("smolvlm", [*asking("Hi"), asking("", PICTURE)[0] | {"role": "assistant"}], {}, "final"),
        ("smolvlm", asking("Hi", *[PICTURE] * 513), {}, "at most 512"),
        ("smolvlm", asking("Hi"), {"media": [PICTURE]}, "use parts"),
        ("smolvlm", part(type="image_url", image_url={}), {}, "url is missing"),
        ("smolvlm", part(type="image", image=PICTURE, detail="tiny"), {}, "detail"),
        ("smolvlm", part(type="image", image={"path": "a.png"}), {}, "must be embeddings"),
        ("smolvlm", part(type="video", video=PICTURE), {}, "not supported"),
        ("smolvlm", MARKER * 2, {"media": [PICTURE]}, "it has 2, for 1"),
        ("smolvlm", MARKER, {"media": [PICTURE] * 2}, "it has 1, for 2"),
        ("smolvlm", MARKER, {"media": []}, "it has 1, for 0"),
        ("smolvlm", MARKER, {"media": PICTURE}, "must be a list"),
        ("smolvlm", [-1, MARKER], {"media": [PICTURE]}, "once"),
        ("smolvlm", MARKER, {"media": [Embedded(np.ones((2, 65)))]}, "width of 64"),
        ("smolvlm", MARKER, {"media": [Embedded(np.ones((2, 64)), (1, 2))]}, "no grid"),
        ("qwen2_audio", asking("Hi", PICTURE), {}, "cannot take images"),
        ("qwen2_audio", MARKER, {"media": [PICTURE]}, "no audio"),
        ("qwen2_audio", MARKER, {"media": [(tone(0.01), 16000)]}, "too short"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_media_is_refused_at_once(family, prompt, options, message, loaded):
    with pytest.raises(RequestError, match=message):
        loaded(family).stream(prompt, **options)


def test_too_much_media_is_refused_before_it_is_decoded(loaded):
    with pytest.raises(ContextLengthError):
        loaded("smolvlm").stream(asking("Hi", *[PICTURE[:-900]] * 9))
    with pytest.raises(ContextLengthError):
        loaded("qwen2_audio").stream(MARKER * 2, media=[(tone(30), 16000), b"never read"])


def test_a_projector_is_found_beside_its_model_and_must_fit(reference, loaded, tmp_path):
    theirs, (messages, _) = reference("smolvlm"), conversation("smolvlm")
    text = shutil.copytree(theirs.folder, tmp_path / "text")
    llama = decoder_alone(theirs)
    llama.save_pretrained(text)
    (tmp_path / "gguf").mkdir()
    file = tiny.write_gguf(text, tmp_path / "gguf" / "tiny.gguf")
    projector = theirs.write_projector(file.with_name("mmproj-tiny-f32.gguf"))
    with tokenmill.load(file, weights="f32", threads=1) as model:
        answer = model.generate(messages, **GREEDY)
    assert answer.token_ids == loaded("smolvlm").generate(messages, **GREEDY).token_ids

    with pytest.raises(ModelError, match="not a projector"):
        tokenmill.load(file, mmproj=file)
    with pytest.raises(ModelError, match="with the token <image>"):
        tokenmill.load(tiny.write_folder(tmp_path / "plain"), mmproj=projector)
    with pytest.raises(ModelError, match="of width 64, not 32"):
        tokenmill.load(tiny.write_folder(tmp_path / "narrow", hidden_size=32), mmproj=projector)
    bert = encoders.save(encoders.model("bert"), tmp_path / "bert")
    with pytest.raises(ModelError, match="for a plain decoder"):
        tokenmill.load(bert, mmproj=projector)
    projector.write_bytes(projector.read_bytes()[:-100])
    with tokenmill.load(file, threads=1) as model:
        assert not model.media.kinds
    with pytest.raises(ModelError, match="truncated"):
        tokenmill.load(file, mmproj=projector)


def decoder_alone(theirs):
    from transformers import LlamaForCausalLM

    llama = LlamaForCausalLM(theirs.model.config.text_config)
    llama.model, llama.lm_head = theirs.model.model.text_model, theirs.model.lm_head
    return llama
