"""The real hub client against a mock hub on loopback."""

import json
import re
import shutil

import huggingface_hub
import pytest

import tokenmill
from tests import tiny
from tests.checkpoints.mock_hub import COMMIT, go_offline
from tests.models import encoders, heads
from tokenmill import storage
from tokenmill.checkpoints import hub as hub_module
from tokenmill.checkpoints import open_checkpoint
from tokenmill.checkpoints.naming import choose_gguf, default_gguf, gguf_models
from tokenmill.errors import ModelError


def test_only_the_needed_files_are_downloaded_and_only_once(hub, sharded, tmp_path, monkeypatch):
    opened = open_checkpoint("org/m")
    assert (opened.name, opened.fingerprint) == ("m", open_checkpoint(sharded).fingerprint)
    assert sorted(hub.downloads) == sorted(path.name for path in sharded.iterdir())
    assert (tmp_path / "cache/hub/models--org--m").exists() and not (tmp_path / "shared").exists()
    go_offline(monkeypatch)
    assert open_checkpoint("org/m").chat_template == tiny.CHATML


def test_the_shared_cache_is_the_default_and_is_always_searched(hub, tmp_path, monkeypatch):
    with monkeypatch.context() as default:
        default.delenv("TOKENMILL_CACHE")
        default.setattr("platformdirs.user_cache_path", lambda name: tmp_path / name)
        open_checkpoint("org/m")
    assert (tmp_path / "shared/models--org--m").exists()
    assert open_checkpoint("org/m").path.is_relative_to(tmp_path / "shared")
    go_offline(monkeypatch)
    assert open_checkpoint("org/m").chat_template == tiny.CHATML


@pytest.mark.parametrize("ending", [".safetensors", "chat_template.jinja"])
def test_half_a_download_is_finished_not_used(hub, original, ending):
    hub.failing = {max(name for name in hub.files if name.endswith(ending))}
    for _ in range(2):
        with pytest.raises(ModelError, match="download failed"):
            open_checkpoint("org/m")
    hub.failing = set()
    opened = open_checkpoint("org/m")
    assert (
        opened.chat_template and opened.tensors.keys() == open_checkpoint(original).tensors.keys()
    )
    assert len(hub.downloads) == len(set(hub.downloads))


def test_another_programs_half_download_is_not_used(hub, tmp_path):
    for name in hub.files.keys() - {"chat_template.jinja"}:
        huggingface_hub.HfApi().hf_hub_download("org/m", name, cache_dir=tmp_path / "shared")
    listing = tmp_path / "shared/models--org--m/trees" / f"{COMMIT}.json"
    listing.parent.mkdir(exist_ok=True)
    files = {name: {"size": 1, "blob_id": "0" * 40} for name in hub.files}
    listing.write_text(json.dumps({"format_version": 1, "files": files}))
    with hub_module.access(offline=True), pytest.raises(ModelError, match=r"mill pull`$"):
        open_checkpoint("org/m")
    assert open_checkpoint("org/m").chat_template == tiny.CHATML


def leave_in_the_cache(tmp_path, names):
    """As transformers does, which asks for files one by one and keeps no listing."""
    for name in names:
        huggingface_hub.HfApi().hf_hub_download("org/m", name, cache_dir=tmp_path / "shared")
    return tmp_path / "shared/models--org--m/snapshots" / COMMIT


@pytest.fixture
def embedder(hub, tmp_path):
    """The hub has a sentence-transformers model, and the cache what transformers needs of it."""
    folder = encoders.save(encoders.model("bert"), tmp_path / "bert")
    hub.files = {path.name: path.read_bytes() for path in folder.iterdir()}
    snapshot = leave_in_the_cache(tmp_path, hub.files)
    paths = {"Transformer": "", "Pooling": "1_Pooling", "Normalize": "2_Normalize"}
    steps = [{"type": f"sentence_transformers.models.{k}", "path": v} for k, v in paths.items()]
    hub.files["modules.json"] = json.dumps(steps).encode()
    hub.files["1_Pooling/config.json"] = b'{"pooling_mode_cls_token": true}'
    return snapshot


@pytest.mark.parametrize("own_cache_folder", [False, True])
def test_what_another_program_left_out_is_fetched(
    hub, embedder, tmp_path, monkeypatch, own_cache_folder
):
    if not own_cache_folder:
        monkeypatch.delenv("TOKENMILL_CACHE")
        monkeypatch.setattr("platformdirs.user_cache_path", lambda name: tmp_path / name)
    hub.downloads.clear()
    wanted = {"modules.json", "1_Pooling/config.json"}
    assert wanted <= open_checkpoint("org/m").settings.keys()
    assert own_cache_folder or set(hub.downloads) == wanted
    go_offline(monkeypatch)
    assert wanted <= open_checkpoint("org/m").settings.keys()


def test_offline_an_embedder_without_its_modules_is_refused(embedder, monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(ModelError, match=rf"lacks modules\.json.* {re.escape(str(embedder))}$"):
        open_checkpoint("org/m")
    assert "modules.json" not in open_checkpoint(embedder).settings
    noted = embedder.parent.with_name(".no_exist") / COMMIT
    noted.mkdir(parents=True)
    (noted / "modules.json").touch()  # as the client notes that the hub has no such file
    assert open_checkpoint("org/m").path == embedder


@pytest.mark.parametrize(
    "name", ["generation_config.json", "chat_template.jinja", "tokenizer_config.json"]
)
def test_a_chat_model_is_completed_or_offline_refused(hub, tmp_path, name):
    leave_in_the_cache(tmp_path, hub.files.keys() - {name})
    with hub_module.access(offline=True), pytest.raises(ModelError, match=f"offline.*lacks {name}"):
        open_checkpoint("org/m")
    assert (open_checkpoint("org/m").path / name).exists()


def test_another_programs_whole_download_is_used_offline_and_online(hub, tmp_path):
    snapshot = leave_in_the_cache(tmp_path, hub.files)
    hub.downloads.clear()
    hub.tokens.clear()
    with hub_module.access(offline=True):
        assert open_checkpoint("org/m").path == snapshot and not hub.tokens
    assert open_checkpoint("org/m").path == snapshot and not hub.downloads


def test_a_whole_copy_is_kept_when_the_repository_has_moved_on(hub, tmp_path):
    snapshot = leave_in_the_cache(tmp_path, hub.files)
    hub.commit = "d1" * 20
    hub.downloads.clear()
    assert open_checkpoint("org/m").path == snapshot and not hub.downloads


def test_a_model_without_a_template_opens_offline_from_the_hubs_cache_alone(hub, tmp_path):
    del hub.files["chat_template.jinja"]
    folder = open_checkpoint("org/m").path
    shutil.rmtree(tmp_path / "cache/listings")
    with hub_module.access(offline=True):
        assert open_checkpoint("org/m").path == folder


def test_a_listing_of_version_1_vouches_for_a_model_offline(hub, tmp_path):
    del hub.files["chat_template.jinja"]
    snapshot = leave_in_the_cache(tmp_path, hub.files)
    listing = storage.cache_path("listings", 1, "org/m", COMMIT)
    storage.write_whole(listing, [json.dumps({"files": [*hub.files]}).encode()])
    with hub_module.access(offline=True):
        assert open_checkpoint("org/m").path == snapshot
        (snapshot / "generation_config.json").unlink()
        with pytest.raises(ModelError, match=r"lacks generation_config\.json, without"):
            open_checkpoint("org/m")


def test_damage_to_downloaded_weights_is_refused_until_they_are_fetched_again(hub, links):
    opened = open_checkpoint("org/m")
    fingerprint, blob = opened.fingerprint, opened.weight_files[-1].resolve()
    blob.write_bytes(blob.read_bytes()[:-64] + bytes(64))
    with pytest.raises(ModelError, match=f"SHA-256 .* Delete {re.escape(str(blob))} and"):
        open_checkpoint("org/m").fingerprint  # noqa: B018
    blob.unlink()
    assert open_checkpoint("org/m").fingerprint == fingerprint


def test_weights_that_arrive_damaged_are_refused(hub, links):
    hub.damaging = {name for name in hub.files if name.endswith(".safetensors")}
    with pytest.raises(ModelError, match="SHA-256 is not the published one"):
        open_checkpoint("org/m").fingerprint  # noqa: B018


def test_a_damaged_listing_is_fetched_again(hub, tmp_path):
    template = open_checkpoint("org/m").path / "chat_template.jinja"
    template.unlink()
    (listing,) = (tmp_path / "cache/listings").iterdir()
    listing.write_bytes(listing.read_bytes().replace(b"chat_template", b"chat_tempmate"))
    assert open_checkpoint("org/m").chat_template == tiny.CHATML


def test_a_token_goes_with_every_request(hub):
    with hub_module.access(token="secret"):
        open_checkpoint("org/m")
    assert hub.tokens == {"Bearer secret"}


def test_a_draft_is_never_taken_for_the_model(hub, original, tmp_path):
    model = tiny.write_gguf(original, tmp_path / "m.gguf", "Q8_0").read_bytes()
    models = [f"Qwen3.6-35B-A3B-{quant}.gguf" for quant in ("BF16", "Q4_K_M", "Q8_0")]
    others = ["mtp-Qwen3.6-35B-A3B-Q4_0.gguf", "dflash-Qwen3.6-35B-A3B-Q4_K_M.gguf"]
    hub.files = dict.fromkeys([*models, *others, "mmproj-Qwen3.6-35B-A3B-Q8_0.gguf"], model)
    with pytest.raises(ModelError, match=f"has no Q4_0 file. It has: {', '.join(models)}$"):
        open_checkpoint("org/m:Q4_0")
    open_checkpoint("org/m")
    assert hub.downloads == ["Qwen3.6-35B-A3B-Q4_K_M.gguf"]


def test_the_head_of_a_model_is_downloaded_once_it_is_asked_for(hub, tmp_path, monkeypatch):
    heads.write_folder(folder := tmp_path / "qwen3", "qwen3")
    model = heads.write_gguf(folder, tmp_path / "m.gguf", head=False).read_bytes()
    head = heads.write_gguf(folder, tmp_path / "h.gguf", model=False).read_bytes()
    hub.files = {"m-Q4_K_M.gguf": model, "mtp-m-Q4_0.gguf": head, "mtp-m-BF16.gguf": b"x"}
    assert "model.layers.2.eh_proj.weight" in open_checkpoint("org/m").with_head_beside().tensors
    assert hub.downloads == ["m-Q4_K_M.gguf", "mtp-m-Q4_0.gguf"]
    go_offline(monkeypatch)
    assert "model.layers.2.eh_proj.weight" in open_checkpoint("org/m").with_head_beside().tensors


@pytest.mark.parametrize(("repo", "found"), [("google/gemma-4-E2B-it", True), ("org/tuned", False)])
def test_only_googles_gemma_4_is_asked_for_an_assistant(tmp_path, monkeypatch, repo, found):
    heads.write_folder(tmp_path / "model", "gemma4")
    folders = {repo: tmp_path / "model", f"{repo}-assistant": tmp_path / "model-assistant"}
    monkeypatch.setattr(hub_module, "fetch", lambda name, *_: folders[name])
    assert ("assistant" in open_checkpoint(repo).with_head_beside().config) == found


def test_an_unsupported_family_is_refused_before_its_weights(hub):
    with pytest.raises(ModelError, match="architecture 'llama' is not supported"):
        open_checkpoint("org/m", families=["mamba"])
    assert hub.downloads == ["config.json"]


def test_an_unknown_decoder_in_a_known_wrapper_is_refused_before_its_weights(hub):
    config = {"model_type": "mistral3", "text_config": {"model_type": "rwkv"}}
    hub.files["config.json"] = json.dumps(config).encode()
    with pytest.raises(ModelError, match="architecture 'rwkv' is not supported"):
        tokenmill.load("org/m")
    assert hub.downloads == ["config.json"]


@pytest.mark.parametrize("ranges", [True, False])
@pytest.mark.parametrize(
    ("name", "cause"), [("rwkv7", "'rwkv7' is not supported .*llama"), ("gptoss", "Ollama's own")]
)
def test_an_unknown_gguf_is_refused_from_its_header(hub, original, tmp_path, name, cause, ranges):
    metadata = {"general.architecture": name, "general.description": "x" * 2**17}
    tiny.write_gguf(original, tmp_path / "m.gguf", metadata=metadata, split_max_tensors=15)
    hub.files = {path.name: path.read_bytes() for path in tmp_path.glob("*.gguf")}
    hub.ranges = ranges
    with hub_module.access(token="secret"), pytest.raises(ModelError, match=f"in org/m.*{cause}"):
        tokenmill.load("org/m")
    assert hub.downloads == ([] if ranges else [min(hub.files)])  # which is not read to its end
    assert hub.tokens == {"Bearer secret"} and not list(tmp_path.rglob("blobs/*"))


def test_a_known_gguf_is_downloaded_after_a_look_at_its_header(hub, original, tmp_path):
    hub.files = {"m.gguf": tiny.write_gguf(original, tmp_path / "m.gguf").read_bytes()}
    assert open_checkpoint("org/m", families=["llama"]).is_gguf
    assert hub.downloads == ["m.gguf"]


def test_a_quant_in_a_shard_folder(hub, original, tmp_path, monkeypatch):
    tiny.write_gguf(original, tmp_path / "m-UD-Q8_0.gguf", "Q8_0", split_max_tensors=15)
    shards = {f"UD-Q8_0/{path.name}": path.read_bytes() for path in tmp_path.glob("*.gguf")}
    hub.files = shards | {"m-Q4_0.gguf": b"x", "mmproj-Q8_0.gguf": b"x"}
    hub.failing = {max(shards)}
    with pytest.raises(ModelError, match="download failed"):
        open_checkpoint("org/m:q8_0")
    hub.failing = set()
    assert open_checkpoint("org/m:q8_0").tensors["lm_head.weight"].format == "Q8_0"
    assert hub.downloads == sorted(shards)
    go_offline(monkeypatch)
    assert open_checkpoint("org/m:Q8_0").name == "m:Q8_0"


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("org/absent", "nor a model on the hub"),
        ("org/gated", "is gated"),
        ("org/m:Q4_0", "has no GGUF files"),
    ],
)
def test_what_the_hub_lacks_is_named(hub, name, cause):
    with pytest.raises(ModelError, match=cause):
        open_checkpoint(name)


def test_offline_a_model_that_is_not_cached_says_so(hub, monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(ModelError, match="not cached"):
        open_checkpoint("org/m")


FILES = [
    "m-Q4_K_M.gguf",
    "m-UD-Q4_K_M.gguf",
    "m-UD-Q4_K_XL.gguf",
    "m.q4_0.gguf",
    "m-Q4_0_4_4.gguf",
    "m-IQ4_XS.gguf",
    "m-BF16.gguf",
    "mmproj-m-F16.gguf",
    "Q8_0/m-00001-of-00002.gguf",
    "Q8_0/m-00002-of-00002.gguf",
    "a-Q2_K.gguf",
    "b-Q2_K.gguf",
]


@pytest.mark.parametrize(
    ("quant", "expected"),
    [
        ("q4_k_m", FILES[:1]),
        ("UD-Q4_K_M", FILES[1:2]),
        ("Q4_K_XL", FILES[2:3]),
        ("Q4_0", FILES[3:4]),
        ("Q8_0", FILES[8:10]),
        ("b-Q2_K.gguf", FILES[11:]),
    ],
)
def test_a_quant_picks_its_files(quant, expected):
    assert choose_gguf("org/m", FILES, quant) == expected


@pytest.mark.parametrize("quant", ["Q4_K", "Q4_XS", "F16", "Q4"])
def test_a_quant_never_matches_part_of_another(quant):
    with pytest.raises(ModelError, match=rf"has no {quant} file\. It has: .*m-Q4_K_M"):
        choose_gguf("org/m", FILES, quant)


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        (FILES, "m-Q4_K_M.gguf"),
        (FILES[2:], "Q8_0/m-00001-of-00002.gguf"),
        (["m-Q6_K.gguf", "m-F16.gguf", "eagle3-m-Q8_0.gguf", "dspark-m-Q4_K_M.gguf"], "m-F16.gguf"),
        (["m-MTP-Q8_0.gguf", "m-BF16.gguf"], "m-MTP-Q8_0.gguf"),
        (["m-mtp-Q8_0.gguf", "m-BF16.gguf"], "m-BF16.gguf"),
        (["m-mtp-Q8_0.gguf"], "m-mtp-Q8_0.gguf"),
        (["mtp-m-Q8_0.gguf", "mmproj-m.gguf", "imatrix.gguf"], None),
        (["MTP/m-Q8_0-MTP.gguf", "m-Q8_0.gguf"], "m-Q8_0.gguf"),
        (["imatrix_m.gguf", "m-imatrix.gguf", "m.Q6_K.gguf"], "m.Q6_K.gguf"),
        (["m-Q4_K_M-imatrix.gguf", "m-Q8_0.gguf"], "m-Q4_K_M-imatrix.gguf"),
    ],
)
def test_without_a_quant_llama_cpps_choice_is_made(files, expected):
    assert default_gguf(files) == expected
    assert bool(gguf_models(files)) == bool(expected)


def test_an_ambiguous_quant_lists_the_choices():
    with pytest.raises(ModelError, match=r"a-Q2_K\.gguf, b-Q2_K\.gguf"):
        choose_gguf("org/m", FILES, "Q2_K")
