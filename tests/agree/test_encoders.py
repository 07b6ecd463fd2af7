"""Tiny random encoders, rerankers and towers, converted by llama.cpp, against transformers."""

import json

import pytest
import torch
import transformers

import tokenmill
from tests.agree import converter, vocabularies
from tests.media import towers, vision
from tests.media.test_towers import GREEDY, conversation
from tests.media.test_vision import assert_matches
from tests.models import encoders
from tests.models.running import assert_close
from tokenmill.checkpoints import open_checkpoint
from tokenmill.checkpoints.gguf import projector
from tokenmill.errors import ModelError

VOCABULARIES = {
    "bert": vocabularies.wordpiece,
    "distilbert": vocabularies.wordpiece,
    "roberta": vocabularies.roberta,
    "xlm-roberta": vocabularies.xlm_roberta,
    "nomic_bert": vocabularies.wordpiece,
}
REFUSED = ("t5", "mt5")
_T5 = {"n_positions": 512, "num_decoder_layers": 2}
# The converter wants these keys of the published config, which transformers no longer writes.
_NOMIC = {
    "n_positions": 8192,
    "activation_function": "swiglu",
    **dict.fromkeys(("causal", "qkv_proj_bias", "mlp_fc1_bias", "mlp_fc2_bias", "prenorm"), False),
    "rotary_emb_fraction": 1.0,
    "rotary_emb_interleaved": False,
    "rotary_emb_scale_base": None,
}


def convert(llama_cpp, folder, family, kind="AutoModel", **changes):
    """transformers' model and tokenizer, and the GGUF file."""
    vocabulary = VOCABULARIES[family]
    vocabularies.write(vocabulary, folder)
    size = vocabularies.SIZES.get(vocabulary, encoders.VOCAB)
    model = encoders.model(family, kind, vocab_size=size, **changes)
    model.save_pretrained(folder)
    if family == "nomic_bert":
        config = folder / "config.json"
        config.write_text(json.dumps(json.loads(config.read_text()) | _NOMIC))
    file = converter.model(llama_cpp, folder, folder / "model.gguf")
    return model, transformers.AutoTokenizer.from_pretrained(folder), file


def load(path, **options):
    return tokenmill.load(path, weights="f32", device="reference", threads=1, **options)


@pytest.mark.parametrize("family", VOCABULARIES)
def test_an_encoder_gives_transformers_embedding(llama_cpp, tmp_path, family):
    theirs, tokenizer, file = convert(llama_cpp, tmp_path, family)
    with torch.no_grad():
        rows = theirs(**tokenizer(vocabularies.TEXT, return_tensors="pt")).last_hidden_state[0]
    with load(file) as ours:
        assert vocabularies.our_tokens(ours.checkpoint) == tokenizer.encode(vocabularies.TEXT)
        embedding = ours.embed([vocabularies.TEXT]).vectors[0]
    assert_close(embedding, rows.mean(0) / rows.mean(0).norm())


@pytest.mark.parametrize("family", ["roberta", "xlm-roberta"])
def test_a_reranker_gives_transformers_score(llama_cpp, tmp_path, family):
    kind, pair = "AutoModelForSequenceClassification", ("the sky", "The grass is green.")
    theirs, tokenizer, file = convert(llama_cpp, tmp_path, family, kind, num_labels=1)
    with torch.no_grad():
        expected = theirs(**tokenizer(*pair, return_tensors="pt")).logits.sigmoid().item()
    with load(file) as ours:
        [score] = ours.rerank(pair[0], pair[1:]).scores
    assert_close(score, expected)


def test_a_bert_reranker_is_refused_since_the_converter_drops_a_layer(llama_cpp, tmp_path):
    kind = "AutoModelForSequenceClassification"
    *_, file = convert(llama_cpp, tmp_path, "bert", kind, num_labels=1)
    with pytest.raises(ModelError, match="lacks the pooling layer"):
        load(file)


@pytest.mark.parametrize("family", REFUSED)
def test_an_encoder_with_a_decoder_is_refused_by_name(llama_cpp, tmp_path, family):
    vocabularies.write(vocabularies.t5, tmp_path)
    encoders.model(family, "AutoModelForSeq2SeqLM", **_T5).save_pretrained(tmp_path)
    file = converter.model(llama_cpp, tmp_path, tmp_path / "model.gguf")
    with pytest.raises(ModelError, match="the architecture 't5' is not supported"):
        open_checkpoint(file)


@pytest.mark.parametrize("family", ["smolvlm", "qwen3_5", "qwen2_audio"])
def test_a_projector_gives_transformers_logits(llama_cpp, tmp_path, monkeypatch, family):
    # The converter stores no limits on a picture's size, and the tiny processor has its own.
    monkeypatch.setattr(projector, "QWEN_PIXELS", (16 * 16, 80 * 80))
    theirs, (messages, media) = towers.Reference(family, tmp_path), conversation(family)
    file = converter.model(llama_cpp, tmp_path, tmp_path / "mmproj.gguf", "--mmproj")
    inputs = theirs.inputs(messages, media)
    with load(tmp_path, mmproj=file) as ours:
        assert ours.prompt_tokens(messages) == inputs["input_ids"][0].tolist()
        answer = ours.generate(messages, **GREEDY)
    # The converter keeps Qwen2-Audio's convolutions in half precision.
    towers.assert_same_logprobs(answer, theirs.model, inputs, 2e-3 if "audio" in family else 3e-4)


# The converter stores no other pooling for Gemma 4, nor whether the unified model is causal, and
# knows only one type of Qwen4.
_UNCONVERTED = "gemma4 long", "gemma4 unified causal", "qwen4", "qwen4 moe odd"
_PROJECTORS = [name for name in vision.CASES if name not in _UNCONVERTED]


@pytest.mark.parametrize(
    "name",
    [pytest.param(n, marks=[pytest.mark.large] * n.endswith(("odd", "long"))) for n in _PROJECTORS],
)
def test_a_gemma_or_qwen_projector_gives_transformers_logits(
    llama_cpp, tmp_path, monkeypatch, name
):
    monkeypatch.setattr(projector, "QWEN_PIXELS", (16 * 16, 80 * 80))
    monkeypatch.setattr(projector, "GEMMA4_TOKENS", 70)
    monkeypatch.setattr(projector, "GEMMA4_CAUSAL_WIDTHS", [64] * (name == "gemma4"))
    theirs = vision.Seeing(name, tmp_path)
    file = converter.model(llama_cpp, tmp_path, tmp_path / "mmproj.gguf", "--mmproj")
    assert_matches(theirs, mmproj=file, device="reference")
