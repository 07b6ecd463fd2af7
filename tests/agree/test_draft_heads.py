"""Draft heads as llama.cpp's converter writes them, against transformers."""

from pathlib import Path

import pytest

from tests.agree import converter, vocabularies
from tests.models import heads
from tests.models.drafting import assert_drafts_match, warnings


def _saved(folder, family, vocabulary):
    both = heads.pair(family, vocab_size=vocabularies.SIZES.get(vocabulary, 384))
    both.save(folder)
    vocabularies.write(vocabulary, folder)
    return both


@pytest.mark.parametrize(
    ("family", "apart"),
    [
        ("qwen3_5", False),
        ("qwen4_exp", True),
        ("nemotron_h", False),
        pytest.param("nemotron_h", True, marks=pytest.mark.peer),
        ("glm4_moe_lite", False),
        pytest.param("qwen3_next", True, marks=pytest.mark.peer),
        pytest.param("qwen4_exp", False, marks=pytest.mark.peer),
        pytest.param("glm4_moe_lite", True, marks=pytest.mark.peer),
    ],
)
def test_a_multi_token_layer(llama_cpp, tmp_path, monkeypatch, caplog, family, apart):
    vocabulary = vocabularies.glm if family == "glm4_moe_lite" else vocabularies.smollm
    both = _saved(folder := tmp_path / "model", family, vocabulary)
    file = converter.model(llama_cpp, folder, tmp_path / "m.gguf", *["--no-mtp"] * apart)
    if apart:
        converter.model(llama_cpp, folder, tmp_path / "mtp-m.gguf", "--mtp")
    assert_drafts_match(file, both, monkeypatch, device="reference")
    assert not warnings(caplog)


def test_an_assistant(llama_cpp, tmp_path, monkeypatch):
    both = _saved(folder := tmp_path / "model", "gemma4", vocabularies.gemma4)
    vocabularies.write(vocabularies.gemma4, assistant := Path(f"{folder}-assistant"))
    converter.model(llama_cpp, assistant, tmp_path / "mtp-m.gguf")
    file = converter.model(llama_cpp, folder, tmp_path / "m.gguf")
    assert_drafts_match(file, both, monkeypatch, device="reference")
