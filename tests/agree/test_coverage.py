"""A family that tokenmill accepts cannot be left out of these checks unnoticed."""

from tests.agree import test_decoders, test_encoders
from tests.models import families
from tokenmill import models

# llama.cpp's converter writes no file for these, so tests/models alone compares them.
WITHOUT_CONVERTER = {
    "bart": "BartForConditionalGeneration",
    "lfm3": "Lfm3ForCausalLM",
    "inkling2": "Inkling2ForConditionalGeneration",
    "inkling2_text": "Inkling2ForCausalLM",
    "ministral": "MinistralForCausalLM",
    "mpnet": "MPNetModel",
    "qwen4": "Qwen4ForConditionalGeneration",
    "qwen4_moe": "Qwen4MoeForConditionalGeneration",
    "qwen4_moe_text": "Qwen4MoeForCausalLM",
    "qwen4_text": "Qwen4ForCausalLM",
    "whisper": "WhisperForConditionalGeneration",
}
UNKNOWN_TOKENIZER = {"camembert"}


def test_every_family_has_a_case():
    covered = {*test_encoders.VOCABULARIES, *test_encoders.REFUSED}
    for case in test_decoders.CASES.values():
        changes = families.WRAPPERS[case.wrapper][1] if case.wrapper else {}
        text = families.given(case.family, **changes)["model_type"]
        covered |= {text, case.wrapper or text}
    assert {*models.FAMILIES} - covered == WITHOUT_CONVERTER.keys() | UNKNOWN_TOKENIZER


def test_the_converter_knows_none_of_those_without_a_case(llama_cpp):
    classes = (llama_cpp / "conversion" / "__init__.py").read_text()
    assert '"LlamaForCausalLM"' in classes
    assert not [name for name in WITHOUT_CONVERTER.values() if f'"{name}"' in classes]
    tokenizers = (llama_cpp / "convert_hf_to_gguf_update.py").read_text().lower()
    assert "smollm" in tokenizers
    assert not [name for name in UNKNOWN_TOKENIZER if name in tokenizers]
