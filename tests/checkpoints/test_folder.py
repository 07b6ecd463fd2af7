import codecs
import json
import os
import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from tests import tiny
from tokenmill.checkpoints import checkpoint as checkpoint_module
from tokenmill.checkpoints import files as files_module
from tokenmill.checkpoints import open_checkpoint
from tokenmill.errors import ModelError


def amend(path, **values):
    path.write_text(json.dumps(json.loads(path.read_bytes()) | values))


def amend_tensor(folder, **values):
    path = folder / "model.safetensors"
    stored = path.read_bytes()
    end = 8 + int.from_bytes(stored[:8], "little")
    header = json.loads(stored[8:end])
    header["model.norm.weight"] |= values
    text = json.dumps(header).encode()
    path.write_bytes(len(text).to_bytes(8, "little") + text + stored[end:])


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
@pytest.mark.parametrize("shard_size", ["1GB", "100KB"])
def test_tensors_equal_what_safetensors_reads(tmp_path, dtype, shard_size):
    folder = tiny.write_folder(tmp_path / "m", dtype=dtype, max_shard_size=shard_size)
    files = list(folder.glob("*.safetensors"))
    assert (len(files) > 1) == (shard_size == "100KB")
    expected = {name: t.float().numpy() for file in files for name, t in load_file(file).items()}
    tensors = open_checkpoint(folder).tensors
    assert tensors.keys() == expected.keys()
    for name, tensor in tensors.items():
        np.testing.assert_array_equal(tensor.floats().reshape(tensor.shape), expected[name])


def test_rows_can_be_read_from_many_threads(original):
    tensor = open_checkpoint(original).tensors["lm_head.weight"]
    with ThreadPoolExecutor(8) as pool:
        rows = list(pool.map(lambda row: tensor.read(row, row + 1), range(tensor.rows)))
    np.testing.assert_array_equal(np.concatenate(rows), tensor.read(0, tensor.rows))
    with pytest.raises(IndexError):
        tensor.read(0, tensor.rows + 1)


def test_end_tokens_come_from_both_configs_and_the_tokenizer(folder):
    amend(folder / "config.json", eos_token_id=[7, 8])
    amend(folder / "generation_config.json", eos_token_id=9)
    assert open_checkpoint(folder).end_tokens == {2, 7, 8, 9}


def test_a_multimodal_folder_may_nest_its_end_tokens_and_template(folder):
    amend(folder / "config.json", eos_token_id=None, text_config={"eos_token_id": [7, 8]})
    (folder / "chat_template.jinja").unlink()
    (folder / "chat_template.json").write_text('{"chat_template": "the processor"}')
    opened = open_checkpoint(folder)
    assert (opened.end_tokens, opened.chat_template) == ({2, 7, 8}, "the processor")


def test_mxfp4_comes_as_bytes_and_old_buffers_are_left_out(folder):
    blocks = torch.arange(192, dtype=torch.uint8).reshape(2, 3, 2, 16)
    stored = {"down_proj_blocks": blocks, "h.0.attn.bias": torch.ones(1, 1, 4, 4, dtype=torch.bool)}
    save_file(stored, folder / "model.safetensors")
    amend(folder / "config.json", quantization_config={"quant_method": "mxfp4"})
    with pytest.raises(ModelError, match="quantized with mxfp4"):
        open_checkpoint(folder)
    amend(folder / "config.json", model_type="gpt_oss")
    (tensor,) = open_checkpoint(folder).tensors.values()
    assert (tensor.format, tensor.shape) == ("U8", (2, 3, 2, 16))
    np.testing.assert_array_equal(tensor.read(5, 7), blocks.reshape(-1, 16)[5:7])


def test_only_usable_sampling_is_recommended(folder, caplog):
    assert open_checkpoint(folder).sampling == {}
    amend(folder / "generation_config.json", temperature=0.6, top_k=20, top_p=7, min_p=None)
    assert open_checkpoint(folder).sampling == {"temperature": 0.6, "top_k": 20}
    assert "top_p" in caplog.text
    amend(folder / "generation_config.json", do_sample=False)
    assert open_checkpoint(folder).sampling["temperature"] == 0


def test_the_template_file_wins_and_a_named_list_gives_its_default(folder):
    named = [{"name": "tool_use", "template": "tools"}, {"name": "default", "template": "plain"}]
    amend(folder / "tokenizer_config.json", chat_template=named)
    assert open_checkpoint(folder).chat_template == tiny.CHATML
    (folder / "chat_template.jinja").unlink()
    assert open_checkpoint(folder).chat_template == "plain"
    amend(folder / "tokenizer_config.json", chat_template=None)
    assert open_checkpoint(folder).chat_template is None


def test_a_second_template_for_tools_is_read_from_its_file_or_the_named_list(folder):
    assert open_checkpoint(folder).tool_template is None
    named = [{"name": "tool_use", "template": "listed"}, {"name": "default", "template": "plain"}]
    amend(folder / "tokenizer_config.json", chat_template=named)
    assert open_checkpoint(folder).tool_template == "listed"
    (folder / "additional_chat_templates").mkdir()
    (folder / "additional_chat_templates" / "tool_use.jinja").write_text("filed")
    assert open_checkpoint(folder).tool_template == "filed"


def test_a_bom_and_crlf_change_nothing(original, folder):
    for path in [*folder.glob("*.json"), folder / "chat_template.jinja"]:
        path.write_bytes(codecs.BOM_UTF8 + path.read_bytes().replace(b"\n", b"\r\n"))
    before, after = open_checkpoint(original), open_checkpoint(folder)
    assert (after.config, after.chat_template) == (before.config, before.chat_template)


def test_the_fingerprint_follows_the_weights(original, folder):
    amend(folder / "generation_config.json", top_k=5)
    opened = open_checkpoint(folder)
    assert opened.fingerprint == open_checkpoint(original).fingerprint
    weights = folder / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-4] + b"mill")
    os.utime(weights, (1, 1))
    assert open_checkpoint(folder).fingerprint != opened.fingerprint
    with pytest.raises(ModelError, match="changed while"):
        opened.tensors["model.norm.weight"].floats()


def test_the_fingerprint_follows_the_config(original, folder):
    amend(folder / "config.json", rms_norm_eps=1e-3)
    assert open_checkpoint(folder).fingerprint != open_checkpoint(original).fingerprint


def replace_weights(folder):
    """With others of the same size, as `cp -p` would."""
    weights = folder / "model.safetensors"
    before = weights.stat()
    weights.write_bytes(weights.read_bytes()[:-4] + b"mill")
    os.utime(weights, ns=(before.st_atime_ns, before.st_mtime_ns))


def test_a_replaced_file_is_noticed_where_files_have_no_times(folder, monkeypatch):
    state = files_module._state
    monkeypatch.setattr(files_module, "_state", lambda file: (state(file)[0], 0, 0))
    fingerprint = open_checkpoint(folder).fingerprint
    replace_weights(folder)
    assert open_checkpoint(folder).fingerprint != fingerprint


def test_a_file_that_is_replaced_after_opening_is_neither_hashed_nor_read(folder):
    opened = open_checkpoint(folder)
    (folder / "model.safetensors").chmod(0o600)
    assert opened.tensors["model.norm.weight"].floats().any()
    replace_weights(folder)
    for read in (lambda: opened.fingerprint, opened.tensors["model.norm.weight"].floats):
        with pytest.raises(ModelError, match="changed while"):
            read()


def test_suppress_tokens_are_read(folder):
    assert not open_checkpoint(folder).suppressed_tokens
    amend(folder / "generation_config.json", suppress_tokens=[5, 7, 384])
    assert open_checkpoint(folder).suppressed_tokens == {5, 7}
    amend(folder / "generation_config.json", suppress_tokens="5")
    with pytest.raises(ModelError, match="suppress_tokens must be a list of ids"):
        open_checkpoint(folder)


def test_a_warm_open_neither_parses_nor_hashes(folder, monkeypatch):
    fingerprint = open_checkpoint(folder).fingerprint
    monkeypatch.delattr(checkpoint_module, "_parse")
    monkeypatch.delattr("hashlib.file_digest")
    assert open_checkpoint(folder).fingerprint == fingerprint


@pytest.mark.parametrize("kind", ["checkpoints", "hashes"])
@pytest.mark.parametrize("damage", [lambda b: b[:-9], lambda b: b[:20] + bytes(8) + b[28:]])
def test_a_damaged_cache_is_rebuilt(folder, tmp_path, kind, damage):
    fingerprint = open_checkpoint(folder).fingerprint
    (stored,) = (tmp_path / "cache" / kind).iterdir()
    whole = stored.read_bytes()
    stored.write_bytes(damage(whole))
    assert open_checkpoint(folder).fingerprint == fingerprint
    assert stored.read_bytes() != damage(whole)


@pytest.mark.parametrize(
    ("values", "cause"),
    [
        ({"dtype": "F8_E4M3"}, "type F8_E4M3"),
        ({"dtype": "U8", "shape": [256]}, "type U8"),
        ({"shape": [65]}, "does not match its shape"),
        ({"shape": [-8, -8]}, "impossible"),
        ({"shape": [64.0]}, "impossible"),
        ({"data_offsets": [-256, 0]}, "impossible"),
        ({"data_offsets": [0, 256]}, "overlaps"),
        ({"shape": [2**60], "data_offsets": [2**40, 2**40 + 2**62]}, "truncated"),
    ],
)
def test_impossible_tensors_are_refused(folder, values, cause):
    amend_tensor(folder, **values)
    with pytest.raises(ModelError, match=cause):
        open_checkpoint(folder)


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("config.json", None, "has no config.json"),
        ("config.json", b"{", "config.json is damaged"),
        ("config.json", b"[]", "config.json is damaged"),
        ("config.json", b'{"eos_token_id": "2"}', "eos_token_id"),
        ("config.json", b'{"quantization_config": {"quant_method": "hqq"}}', "hqq"),
        ("tokenizer.json", None, "has no tokenizer.json, tekken.json or tokenizer.model"),
        ("tokenizer.json", b"{}", "tokenizer of .* lacks 'model'"),
        ("model.safetensors", None, "has no model.safetensors"),
        ("model.safetensors", b"", "truncated"),
        ("model.safetensors", b"\xff" * 64, "header does not fit"),
        ("model.safetensors", b"version https://git-lfs", "Git LFS pointer"),
    ],
)
def test_missing_and_damaged_files_are_named(folder, name, content, cause):
    (folder / name).unlink()
    if content is not None:
        (folder / name).write_bytes(content)
    with pytest.raises(ModelError, match=cause):
        open_checkpoint(folder)


@pytest.mark.parametrize("stage", [{"type": "Sequence"}, {"type": "Split"}, {"type": 3}, [1]])
def test_a_damaged_pre_tokenizer_is_one_message(folder, stage):
    amend(folder / "tokenizer.json", pre_tokenizer=stage)
    with pytest.raises(ModelError, match="tokenizer"):
        open_checkpoint(folder)


def test_a_recommended_penalty_is_read(folder):
    amend(folder / "generation_config.json", repetition_penalty=1.05)
    assert open_checkpoint(folder).sampling["repeat_penalty"] == 1.05


def test_truncated_weights_are_refused_even_if_once_whole(folder):
    open_checkpoint(folder)
    os.truncate(folder / "model.safetensors", (folder / "model.safetensors").stat().st_size - 1)
    with pytest.raises(ModelError, match="truncated"):
        open_checkpoint(folder)


def test_a_missing_or_misplaced_shard_is_named(sharded, tmp_path):
    folder = shutil.copytree(sharded, tmp_path / "m")
    last = max(folder.glob("*.safetensors"))
    last.unlink()
    with pytest.raises(ModelError, match=f"{last.name} is missing"):
        open_checkpoint(folder)
    amend(folder / "model.safetensors.index.json", weight_map={"x": "../m.safetensors"})
    with pytest.raises(ModelError, match="not a safetensors file beside it"):
        open_checkpoint(folder)


@pytest.mark.parametrize("name", ["", "nothing", "./a/b", "a/b.gguf", "a/b/c", "a/b:", "a\0"])
def test_a_name_that_is_no_hub_id_is_refused_at_once(name):
    with pytest.raises(ModelError, match=r"does not exist|is not a file"):
        open_checkpoint(name)
