"""Mistral's published tokenizers and chat formats, against its own library."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import sentencepiece
import torch

from benchmarks import llama_tree
from tests.agree.test_decoders import TOKENS, assert_agree
from tests.agree.test_templates import CALL, CALLING, QUESTION, RESULT, TOOLS
from tests.agree.test_vocabularies import sample_texts
from tests.models import families
from tests.models.running import build, logits
from tests.text.test_other_files import encode, with_files
from tokenmill.chat import ChatFormat
from tokenmill.checkpoints import open_checkpoint

# mistral-common asks for an older NumPy than it needs, so it is kept out of the environment.
PACKAGES = ["mistral-common==1.13.1", "pydantic-extra-types", "pycountry"]
NEWER_CONTROLS = ["[ARGS]", "[CALL_ID]", "[THINK]", "[/THINK]"]


@pytest.fixture(scope="module")
def data():
    """The folder of mistral-common's tokenizers. The library can be imported meanwhile."""
    target = llama_tree.BUILD / PACKAGES[0].replace("==", "-")
    if not target.exists():
        pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--target", target]
        subprocess.run([*pip, *PACKAGES], check=True)
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(target)
        yield target / "mistral_common" / "data"


@pytest.mark.parametrize(
    "name", ["tokenizer.model.v1", "mistral_instruct_tokenizer_241114.model.v7"]
)
def test_tokenizer_model_gives_the_ids_of_sentencepiece(llama_cpp, data, tmp_path, name):
    model = (data / name).read_bytes()
    ours = with_files(tmp_path, tokenizer__model=model)
    theirs = sentencepiece.SentencePieceProcessor(model_proto=model)
    for text in [*sample_texts(llama_cpp), "[INST]", Path(__file__).read_text("utf-8")]:
        assert encode(ours, text) == theirs.encode(text, add_bos=True), text


def small_tekken(data, version):
    """The library has no files of the later versions, so the start of an older one stands in."""
    from mistral_common.tokens.tokenizers.tekken import Tekkenizer

    old = json.loads((data / "tekken_240718.json").read_bytes())
    controls = [token["token_str"] for token in Tekkenizer.DEPRECATED_SPECIAL_TOKENS]
    controls += NEWER_CONTROLS[: {"v7": 0, "v11": 2, "v13": 4}[version]]
    return {
        "config": old["config"] | {"version": version, "default_vocab_size": 5000},
        "vocab": old["vocab"][:4000],
        "special_tokens": [
            {"rank": id, "token_str": name, "is_control": True} for id, name in enumerate(controls)
        ],
    }


def read_by_both(folder, tekken):
    from mistral_common.tokens.tokenizers.mistral import MistralTokenizer

    ours = with_files(folder, tekken__json=tekken)
    return ours, MistralTokenizer.from_file(folder / "tekken.json")


def test_tekken_gives_the_ids_of_mistral_common(llama_cpp, data, tmp_path):
    ours, theirs = read_by_both(tmp_path, (data / "tekken_240911.json").read_bytes())
    theirs = theirs.instruct_tokenizer.tokenizer
    assert ours.tokenizer.vocab_size == theirs.n_words
    for id in range(theirs.num_special_tokens):
        assert ours.tokenizer.spelling(id).decode() == theirs.id_to_piece(id)
    for text in [*sample_texts(llama_cpp), "[INST]", (llama_cpp / "README.md").read_text("utf-8")]:
        assert encode(ours, text) == theirs.encode(text, bos=True, eos=False), text


@pytest.mark.parametrize(
    ("version", "dialect"), [("v7", "mistral-list"), ("v11", "mistral-ids"), ("v13", "mistral")]
)
def test_a_chat_gives_the_ids_of_mistral_common(data, tmp_path, version, dialect):
    from mistral_common.protocol.instruct.request import ChatCompletionRequest

    ours, theirs = read_by_both(tmp_path, small_tekken(data, version))
    chat = ChatFormat(ours.chat_template, ours.tokenizer)
    assert (chat.capabilities.dialect.name, chat.capabilities.thinks) == (dialect, version == "v13")

    function = CALL["function"] | {"arguments": json.dumps(CALL["function"]["arguments"])}
    ids = CALL["id"], "f5g6h7i8j"
    calls = [CALL | {"id": id, "function": function} for id in ids]
    thought = {"reasoning_content": "Hm."} if version == "v13" else {}
    messages = [
        {"role": "system", "content": "Be brief."},
        *QUESTION,
        {"role": "assistant", "content": "Which? "},
        *QUESTION,
        CALLING | {"tool_calls": calls} | thought,
        *(RESULT | {"tool_call_id": id} for id in ids),
    ]
    request = ChatCompletionRequest.from_openai(messages=messages, tools=TOOLS)
    expected = theirs.encode_chat_completion(request).tokens
    assert list(chat.turn(messages, {"tools": TOOLS}).prompt) == expected


def test_mistral_small_3_as_published_and_as_converted(llama_cpp, data, tmp_path):
    """Small 3.2 is a multimodal model with tekken.json, and with no other tokenizer or template."""
    model = families.wrapper("mistral3", vocab_size=5000, head_dim=32)
    model.config.text_config.sliding_window = None
    model.save_pretrained(folder := tmp_path / "m")
    (folder / "tekken.json").write_text(json.dumps(small_tekken(data, "v11")))
    script, file = llama_cpp / "convert_hf_to_gguf.py", tmp_path / "m.gguf"
    subprocess.run(
        [sys.executable, "-B", script, folder, "--outfile", file, "--outtype", "f32"],
        env=os.environ | {"PYTHONPATH": str(data.parent.parent)},
        check=True,
    )
    with torch.no_grad():
        expected = model(torch.tensor([TOKENS])).logits[0].numpy()
    published, converted = open_checkpoint(folder), open_checkpoint(file)
    assert converted.facts.architecture == "mistral3"
    for path, checkpoint in (folder, published), (file, converted):
        assert_agree(logits(build(path), TOKENS), expected)
        chat = ChatFormat(checkpoint.chat_template, checkpoint.tokenizer)
        assert (chat.capabilities.dialect.name, checkpoint.end_tokens) == ("mistral-ids", {2})
    for text in sample_texts(llama_cpp):
        assert encode(converted, text) == encode(published, text)
