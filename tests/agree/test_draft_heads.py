"""Draft heads as llama.cpp's converter writes them, against transformers."""

from pathlib import Path

import pytest

from tests.agree import converter, vocabularies
from tests.models import heads
from tests.models.drafting import assert_drafts_match, warnings

_VOCABULARIES = {"qwen3_5": vocabularies.smollm, "qwen3_5_moe": vocabularies.qwen}


def _saved(folder, family, vocabulary):
    both = heads.pair(family, vocab_size=vocabularies.SIZES.get(vocabulary, 384))
    both.save(folder)
    vocabularies.write(vocabulary, folder)
    return both


@pytest.mark.parametrize(("family", "apart"), [("qwen3_5", False), ("qwen3_5_moe", True)])
def test_a_multi_token_layer(llama_cpp, tmp_path, monkeypatch, caplog, family, apart):
    both = _saved(folder := tmp_path / "model", family, _VOCABULARIES[family])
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
