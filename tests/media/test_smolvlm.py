"""SmolVLM-256M. It sees one tile here, since the 13 of a whole picture take a while."""

import pytest
import torch
import transformers

import tokenmill
from tests.media import towers
from tests.media.samples import asking, disc, saved

NAME = "HuggingFaceTB/SmolVLM-256M-Instruct"


def at_low_detail(text, image):
    messages = asking(text, saved(image))
    messages[0]["content"][0]["detail"] = "low"
    return messages


def test_f32_matches_transformers():
    image, question = disc("red"), "What is this?"
    with tokenmill.load(NAME, weights="f32", ctx_size=2048) as model:
        folder, messages = model.checkpoint.path, at_low_detail(question, image)
        answer = model.generate(messages, max_tokens=4, temperature=0, logprobs=10)
        tokens = [model.prompt_tokens(given) for given in (asking(question, image), messages)]

    pictures = transformers.Idefics3ImageProcessorPil.from_pretrained(folder)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    processor = transformers.Idefics3Processor(pictures, tokenizer, 64, model.chat_template)
    text = processor.apply_chat_template(messages, add_generation_prompt=True)
    for ours, edge in zip(tokens, (2048, 512), strict=True):
        size = {"longest_edge": edge}
        inputs = processor(text=text, images=[[image]], size=size, return_tensors="pt")
        assert ours == inputs["input_ids"][0].tolist()
    theirs = transformers.AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32)
    towers.assert_same_logprobs(answer, theirs, inputs, 2e-3)


def test_the_default_weights_describe_a_picture():
    with tokenmill.load(NAME, ctx_size=2048) as model:
        for colour in "red", "blue":
            messages = at_low_detail("Describe this image in one sentence.", disc(colour))
            text = model.generate(messages, max_tokens=24, temperature=0).text.lower()
            assert colour in text and "circle" in text


@pytest.mark.large
def test_a_whole_picture_is_described():
    with tokenmill.load(NAME, ctx_size=2048) as model:
        described, colour = (
            model.generate(asking(question, disc("green")), max_tokens=24, temperature=0).text
            for question in ("Describe this image in one sentence.", "What color is the circle?")
        )
    assert described == " In this image there is a circle."  # as transformers writes in f32
    assert "green" in colour.lower()
