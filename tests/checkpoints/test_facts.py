"""What a checkpoint says of itself, and what is found beside it."""

import pytest

from tests import tiny
from tokenmill.checkpoints import naming, open_checkpoint
from tokenmill.errors import ModelError


def test_both_formats_give_their_facts(tmp_path):
    from safetensors.numpy import load_file

    folder = tiny.write_folder(tmp_path / "m", dtype="float16")
    count = sum(array.size for array in load_file(folder / "model.safetensors").values())
    facts = open_checkpoint(folder).facts
    assert facts[:9] == ("llama", count, 2 * count, "F16", 64, 512, 384, folder, "safetensors")
    file = tiny.write_gguf(folder, tmp_path / "m.gguf", "Q8_0", metadata={"general.file_type": 15})
    facts = open_checkpoint(file).facts
    assert (facts.parameters, facts.quantization, facts.path) == (count, "Q4_K_M", file)
    assert facts.metadata["llama.block_count"] == 2


def test_ggufs_keys_name_the_fill_in_tokens(tmp_path):
    ids = {"prefix": 9, "fim_pre": 10, "suffix": 11, "fim_mid": 12, "fim_sep": 13}
    keys = {f"tokenizer.ggml.{name}_token_id": id for name, id in ids.items()}
    folder = tiny.write_folder(tmp_path / "m")
    checkpoint = open_checkpoint(tiny.write_gguf(folder, tmp_path / "m.gguf", metadata=keys))
    assert checkpoint.fim == {"pre": 10, "suf": 11, "mid": 12, "sep": 13}
    assert checkpoint.end_tokens & {10, 11, 12, 13} == {13}


@pytest.mark.parametrize(
    ("files", "chosen"),
    [
        ("mmproj-F32.gguf mmproj-BF16.gguf mmproj-F16.gguf", "mmproj-F16.gguf"),
        ("mmproj-model-f16.gguf mmproj-Eye-2B-Q8_0.gguf", "mmproj-Eye-2B-Q8_0.gguf"),
        ("Eye-2B.mmproj-f16.GGUF mmproj-Eye-9B-f16.gguf", "Eye-2B.mmproj-f16.GGUF"),
        ("mmproj-Other-2B-f16.gguf mmproj.txt", None),
    ],
)
def test_a_projector_is_the_models_own_or_nobodys(files, chosen):
    assert naming.choose_projector("eye-2b-Q4_K_M.gguf", files.split()) == chosen


@pytest.mark.parametrize("vocabulary", ["shared_vocabulary.json", "vocabulary.txt"])
def test_a_ctranslate2_folder_is_refused_with_advice(tmp_path, vocabulary):
    for name in "model.bin", "config.json", vocabulary:
        (tmp_path / name).write_text("{}")
    with pytest.raises(ModelError, match=r"CTranslate2.*name the model that it was converted from"):
        open_checkpoint(tmp_path)
