"""`tokenmill serve`: llama-server's command lines, and which models are offered."""

import asyncio
import logging
import os
import shlex
import shutil
import signal
import subprocess
import sys
from collections import Counter
from types import SimpleNamespace

import numpy as np
import ollama
import pytest
from safetensors.numpy import save_file
from starlette.exceptions import HTTPException

import tokenmill.library
import tokenmill.server
from tests import tiny
from tests.scripted import HI, PATIENCE, SMOL, ScriptedModel
from tokenmill.cli import cluster, main, model_choices, serve, served_models
from tokenmill.cli.flags import Parser
from tokenmill.cli.llama.table import TABLE
from tokenmill.engine.disk.tier import DEFAULT_LIMIT
from tokenmill.errors import TokenmillError
from tokenmill.library import describe


@pytest.fixture(scope="module")
def gguf(tmp_path_factory):
    folder = tiny.write_folder(tmp_path_factory.mktemp("tiny"))
    return tiny.write_gguf(folder, tmp_path_factory.mktemp("gguf") / "tiny.gguf", "Q8_0")


@pytest.fixture
def start(monkeypatch, caplog):
    """Runs a command line up to the point of serving. Any name loads."""
    seen = SimpleNamespace(loads=[], models=[])

    def load(source, **options):
        seen.loads.append(options | {"source": source})
        seen.models.append(ScriptedModel("red", name=options.get("name")))
        return seen.models[-1]

    def serve(catalog, sock, keys, **settings):
        catalog.start()
        seen.catalog, seen.keys, seen.settings = catalog, keys, settings
        seen.names = {entry.spec.name: entry.status for entry in catalog}

    def run(line, **variables):
        for name, value in variables.items():
            monkeypatch.setenv(name, value)
        words = shlex.shlex(line, posix=True)
        words.whitespace_split, words.escape = True, ""  # Windows' paths have backslashes.
        assert main(["serve", "--port", "0", *words]) == 0
        return seen

    monkeypatch.setattr(tokenmill.library, "load", load)
    monkeypatch.setattr(tokenmill.server, "serve", serve)
    monkeypatch.setattr(model_choices, "full_name", str)  # "m" could be short for a cached model.
    with caplog.at_level(logging.INFO, "tokenmill"):
        yield run
    for model in seen.models:
        model.close()


def test_a_llama_server_command_line(start, tmp_path):
    (keys := tmp_path / "keys").write_bytes(b"\xef\xbb\xbfk3\r\n\r\n# a comment\r\n k4 \r\n")
    seen = start(
        "-m m.gguf -a fast,quick -c 4096 -n 64 -t -1 -ngl 0 -ctk q8_0 -ctv q8_0 -md d.gguf "
        "--lora a,b --lora-scaled c:0.5 --lora-scaled d -1 --mmproj p.gguf --temp 0.5 --top_k=7 "
        "-s -1 -l 5+1 -l 6-inf --samplers 'top_k;temperature' -r 'a\\n' -r b --context-shift "
        "--keep -1 --cache-reuse 256 --chat-template-kwargs '{\"a\": 1}' --reasoning-format none "
        f"-b 512 --no-slots --props --api-prefix /llm/ --slot-save-path {tmp_path} --no-webui "
        f"--api-key k1 --api-key k2 --api-key-file {keys} --numa distribute --pooling mean"
    )
    (loaded,) = seen.loads
    assert loaded.pop("defaults") == {
        **{"max_tokens": 64, "temperature": 0.5, "top_k": 7, "logit_bias": {5: 1.0, 6: False}},
        **{"samplers": ("top_k", "temperature"), "stop": ["a\n", "b"], "context_shift": True},
        **{"n_keep": -1, "cache_reuse": 256, "chat_template_kwargs": {"a": 1}},
        "reasoning_format": "none",
    }
    assert list(loaded.pop("lora").items()) == [("a", 1), ("b", 1), ("c", 0.5), ("d", -1)]
    assert {name: value for name, value in loaded.items() if value is not None} == {
        **{"source": "m.gguf", "name": "fast", "ctx_size": 4096, "device": "auto"},
        **{"gpu_layers": 0, "cpu_moe": False},
        **{"kv_type": "q8", "draft": "d.gguf", "mmproj": "p.gguf", "numa": "distribute"},
        **{"pooling": "mean", "weights": "auto", "speculate": True},
        **{"disk_cache": True, "allow_private_urls": False},
    }
    assert seen.catalog.named("quick").spec.name == "fast"
    assert [*seen.keys.callers] == ["k1", "k2", "k3", "k4"]
    wanted = {"batch_size": 512, "slots": False, "props": True, "api_prefix": "/llm", "page": False}
    assert seen.settings.items() >= (wanted | {"slot_save_path": tmp_path.resolve()}).items()


@pytest.mark.parametrize(
    ("line", "wanted"),
    [
        ("-hf a/b:Q4_0", {"source": "a/b:Q4_0"}),
        ("-hf a/b:Q4_0 -hff c.gguf -m ignored", {"source": "a/b:c.gguf"}),
        ("--fim-qwen-3b-default", {"source": "ggml-org/Qwen2.5-Coder-3B-Q8_0-GGUF"}),
        ("-fa m -c 0", {"source": "m", "ctx_size": None}),
        ("-fa auto m -dev CUDA0,CUDA2", {"source": "m", "device": "cuda:0,2"}),
        ("m -ngl 20 -dev Vulkan1,Vulkan0", {"device": "vulkan:1,0", "gpu_layers": 20}),
        ("m -ngl all -dev ROCm0 -cmoe", {"device": "cuda:0", "gpu_layers": None, "cpu_moe": True}),
        ("m -ncmoe 7 -ts 3/0.5,1", {"n_cpu_moe": 7, "tensor_split": (3, 0.5, 1)}),
        ("m -ctk q8_0 -ctv f16", {"kv_type": "f16"}),
        ("m -ctk q8_0", {"kv_type": "f16"}),
        ("m -ctv f32", {"kv_type": "f32"}),
        ("m --kv-unified-per-slot 100 -c 400", {"ctx_size": 100}),
        ("m -r 'a\\n\\xc3\\xa9'", {"defaults": {"stop": ["a\né"]}}),
        ("m -r 'a\\n' --no-escape", {"defaults": {"stop": ["a\\n"]}}),
        ("m --temp -1 -s 4294967295 --grammar ''", {"defaults": {"temperature": 0}}),
        (
            "--gpt-oss-20b-default --port 0 --top-k 9",
            {"defaults": {"temperature": 1, "top_p": 1, "top_k": 9, "min_p": 0.01}},
        ),
        (
            "--gpt-oss-120b-default --port 0",
            {"defaults": {"temperature": 1, "top_p": 1, "top_k": 0, "min_p": 0.01}},
        ),
        ("m -np 8", {"parallel": 8}),
        ("m --draft 16", {"draft": None}),
        ("m --lora a --lora-init-without-apply --no-mmproj", {"lora": {"a": 0}, "mmproj": False}),
        ("m --no-disk-cache --disk-cache-size 1", {"disk_cache": False}),
        ("m --disk-cache-size 0.5 --weights int8", {"disk_cache": 2**29, "weights": "int8"}),
        ("m --replicas 2 --allow-private-urls", {"replicas": 2, "allow_private_urls": True}),
        ("m --grp-attn-n 2 -gaw 64", {"defaults": {"grp_attn_n": 2, "grp_attn_w": 64}}),
    ],
)
def test_flags_reach_the_library(start, line, wanted):
    assert start(line).loads[0].items() >= wanted.items()


@pytest.mark.parametrize("line", ["--top-p 2", "-t 2000", "-n -3", "--embd-normalize -2"])
def test_a_flag_of_llama_server_has_its_options_declared_range(line):
    serve.add_arguments(parser := Parser())
    with pytest.raises(TokenmillError, match=f"{line.split()[0]}: .* must be "):
        parser.parse_args(["m", *line.split()])


def test_the_help_gives_the_defaults_that_the_server_and_the_engine_have():
    serve.add_arguments(parser := Parser())
    for flag, default in [
        ("--max-requests", tokenmill.server.ServerSettings.max_requests),
        ("--drain-seconds", tokenmill.server.ServerSettings.drain_seconds),
        ("--disk-cache-size", DEFAULT_LIMIT / 2**30),
    ]:
        assert parser.flags[flag].help.endswith(f"Default: {default:g}.")


def test_a_cluster_may_have_more_replicas_than_one_process():
    cluster.add_arguments(parser := Parser())
    assert parser.parse_args(["m", "--replicas", "300"]).replicas == 300


def test_a_context_for_the_chat_model_does_not_keep_an_embedder_from_loading(start, gguf):
    seen = start(f"{gguf} sentence-transformers/all-MiniLM-L6-v2 --ctx-size 4096")
    assert [load["ctx_size"] for load in seen.loads] == [4096, 512]


def test_a_flag_beats_our_variable_which_beats_theirs(start):
    variables = {"MODEL": "theirs", "CTX_SIZE": "11", "THREADS": "x", "DEVICE": "none"}
    variables |= {"ENDPOINT_SLOTS": "0", "NO_PREFILL_ASSISTANT": "1", "PORT": "1", "TOP_K": "4"}
    variables = {f"LLAMA_ARG_{name}": value for name, value in variables.items()}
    seen = start("-t 2", TOKENMILL_CTX_SIZE="22", LLAMA_API_KEY="a,b", **variables)
    wanted = {"source": "theirs", "ctx_size": 22, "threads": 2, "device": "cpu"}
    assert seen.loads[0].items() >= (wanted | {"defaults": {"top_k": 4}}).items()
    assert [*seen.keys.callers] == ["a", "b"]
    assert seen.settings.items() >= {"slots": False, "prefill_assistant": False}.items()
    assert start("mine -t 1").loads[-1]["source"] == "mine"


def test_a_repository_and_its_file_may_be_a_variable_and_a_flag(start):
    assert start("-hff c.gguf", LLAMA_ARG_HF_REPO="a/b").loads[0]["source"] == "a/b:c.gguf"


@pytest.mark.parametrize(
    ("line", "context"),
    [("-c 4096 -np 4", 4096), ("-c 32000 -np 8", 8192), ("-c 32000 -np 2", 16000)],
)
def test_a_context_for_all_slots_does_not_carry_one_past_its_training(start, line, context):
    assert start(f"{SMOL} {line}").loads[0]["ctx_size"] == context


def test_a_flag_that_means_nothing_here_has_one_line_in_the_log(start, caplog):
    start("m -fa on -ub 512 -sm row --no-mmap --jinja --metrics", LLAMA_ARG_FIT="1")
    warned = [record.message for record in caplog.records if record.levelname == "WARNING"]
    named = [line.partition(" has no effect here: ")[0] for line in warned]
    assert named == ["-fa", "-ub", "-sm", "--no-mmap", "--jinja", "--metrics", "LLAMA_ARG_FIT"]


def test_a_flag_at_its_neutral_value_is_accepted(start):
    line = "m --adaptive-target -0.01 --rope-freq-base 0.00 --yarn-ext-factor -1.0 --rpc '' "
    line += "--yarn-attn-factor 1 --yarn-beta-fast 32.0 --reasoning-budget-message '' "
    line += """--ui-config '{"theme": "dark"}' --cors-credentials --video-fps 4"""
    assert start(line).loads == start("m").loads[-1:] * 2


def test_variables_that_only_look_set_are_unset(start):
    names = ["CTX_SIZE", "MODELS_DIR", "HF_REPO", "TOP_K", "NO_SLOTS", "MMPROJ", "ALIAS", "RPC"]
    empty = {prefix + name: "" for prefix in ("TOKENMILL_", "LLAMA_ARG_") for name in names}
    plain = start("m").settings
    seen = start("m", **empty)
    assert seen.loads[0] == seen.loads[1] and seen.settings == plain


def test_the_port_of_a_kubernetes_service_is_not_ours(monkeypatch):
    monkeypatch.setenv("TOKENMILL_PORT", "tcp://10.96.0.7:80")
    serve.add_arguments(parser := Parser())
    assert parser.parse_args(["m"]).port == 8080
    monkeypatch.setenv("LLAMA_ARG_PORT", "8012")
    assert parser.parse_args(["m"]).port == 8012


@pytest.mark.parametrize(
    "name",
    ["TOKENMILL_API_KEY", "TOKENMILL_OPERATOR_KEY", "LLAMA_API_KEY", "LLAMA_ARG_API_KEY_FILE"],
)
def test_a_key_that_failed_to_load_does_not_open_the_server(start, monkeypatch, name):
    monkeypatch.setenv(name, "")
    assert main(["serve", "m", "--port", "0"]) == 1


def test_flags_that_belong_together_may_come_from_anywhere(start, tmp_path):
    (path := tmp_path / "presets.ini").write_text(
        "[*]\nno-reasoning-preserve = 1\nreasoning-budget = 0\nmodel = m\n"
        '[a]\nchat-template-kwargs = {"b": "c ;d"} ; a comment\nreasoning-budget = -1\n'
        'reverse-prompt = "### User"\nload_on_startup = 1'
    )
    caches = {"LLAMA_ARG_CACHE_TYPE_K": "q8_0", "LLAMA_ARG_CACHE_TYPE_V": "q8_0"}
    (loaded,) = start(f"--models-preset {path}", **caches).loads
    assert (loaded["source"], loaded["kv_type"]) == ("m", "q8")
    dropping = dict.fromkeys(("clear_thinking", "truncate_history_thinking", "drop_thinking"), True)
    assert loaded["defaults"] == {
        "chat_template_kwargs": {"b": "c ;d", "preserve_thinking": False, **dropping},
        "stop": ["### User"],
    }


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("m --rope-scaling yarn", "--rope-scaling: not supported"),
        ("m --control-vector v", "--control-vector: not supported"),
        ("m -ctk q4_0", "-ctk: 'q4_0'"),
        ("m --no-jinja", "--no-jinja: not supported"),
        ("m --no-cors-credentials", "--no-cors-credentials: not supported"),
        ("m --adaptive-target 0.5", "--adaptive-target: not supported"),
        ('m --ui-config {"top_k":0}', "top_k is not supported"),
        ("m -np many", "-np: 'many'"),
        ("m --temp hot", "--temp: 'hot'"),
        ("m -c", "-c needs a value"),
        ("m -l 5", "-l: '5'"),
        ("m -j [", "-j: it is not JSON"),
        ("m -hff f", "--hf-repo"),
        ("m --api-prefix llm", "--api-prefix"),
        (f"m --api-key-file {os.devnull}", "--api-key-file: a key"),
        ("m --allow-origin example.com", "not an origin"),
        ("m --slot-save-path absent", "absent is not a folder"),
        ("m --memory nan", "--memory"),
        ("a b -a c", "--alias"),
        ("-a c", "--alias"),
        ("--models-dir absent", "cannot read absent"),
        ("--models-preset absent", "cannot read absent"),
        ("GGUF --top-p 2", "top_p"),
        (f"GGUF {SMOL} --memory 0.00001", "error: SmolLM2"),
        ("GGUF --memory 0.00001", "budget"),
        ("GGUF --ssl-cert-file absent", "certificate"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(capsys, gguf, line, cause):
    assert main(["serve", "--port", "0", *line.replace("GGUF", str(gguf)).split()]) == 1
    assert cause in capsys.readouterr().err


def test_no_spelling_is_in_two_rows_and_few_are_in_the_help(capsys):
    counts = Counter(word for row in TABLE for word in row.split() if word not in "|?")
    assert [word for word, count in counts.items() if count > 1] == []
    with pytest.raises(SystemExit):
        main(["serve", "--help"])
    shown = capsys.readouterr().out
    assert "--models-dir" in shown and "llama-server" in shown and "--flash-attn" not in shown


def test_a_folder_offers_its_models_and_opens_none(start, tmp_path):
    for name in (
        *("a.gguf", "B-00001-of-00002.GGUF", "B-00002-of-00002.GGUF", "mmproj-a.gguf", ".x.gguf"),
        *("c/c-Q4_0.gguf", "c/mmproj.gguf", "d/config.json", "e/notes.txt", "notes.txt"),
    ):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    seen = start(f"--models-dir {tmp_path}")
    assert seen.names == dict.fromkeys("Bacd", "unloaded") and not seen.loads


def touch(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).touch()


def source_of(seen, name):
    seen.catalog.named(name).spec.load()
    return seen.loads[-1]["source"]


def test_every_model_in_nested_folders_is_offered(start, tmp_path, monkeypatch):
    touch(
        tmp_path, "a.gguf", "a/a.gguf", "mtp-a.gguf", "drafts/eagle3-x.gguf", "junk/x/config.json"
    )
    touch(tmp_path, "two/t-F16.gguf", "two/t-Q8_0.gguf", "two/dspark-t.gguf", "two/config.json")
    touch(tmp_path, "maker/repo/x-Q4_0.gguf", "maker/repo/dflash-x.gguf", "maker/repo/mmproj.gguf")
    touch(tmp_path, "maker/repo/MTP/x-Q8_0-MTP.gguf")
    touch(tmp_path, "other/repo/y.gguf", "other/big/Q8_0/b-00001-of-00002.gguf", "x/two/z.gguf")
    touch(
        tmp_path, "hf/config.json", "hf/model.safetensors", "hf/1_Pooling/config.json", "hf/h.gguf"
    )
    monkeypatch.setattr(served_models, "describe", lambda *_, **__: SimpleNamespace(weight_bytes=1))
    seen = start(f"--models-dir {tmp_path}")
    assert [*seen.names] == [
        *("a", "a.gguf", "hf", "two/t-Q8_0", "hf/h", "maker/repo", "other/big/Q8_0"),
        *("other/repo", "two/t-F16", "x/two"),
    ]
    for path, names in {
        "two/t-Q8_0.gguf": ["two", "t-Q8_0", "two:q8_0"],
        "two/t-F16.gguf": ["t-F16", "two:F16"],
        "maker/repo": ["x-Q4_0", "maker/repo/x-Q4_0", "maker/repo:Q4_0"],
        "other/big/Q8_0": ["b"],
    }.items():
        assert {source_of(seen, name) for name in names} == {str(tmp_path / path)}
    with pytest.raises(HTTPException, match="no model is named 'repo'"):  # Two have that name.
        seen.catalog.named("repo")


def test_a_section_finds_a_model_by_any_of_its_names(start, tmp_path, monkeypatch):
    touch(tmp_path, "one/o.gguf", "two/t-F16.gguf", "two/t-Q8_0.gguf")
    text = f"[ONE]\nc = 11\n[t-F16]\nc = 22\n[two]\nmodel = {tmp_path}/two/t-F16.gguf\nc = 33"
    (presets := tmp_path / "presets.ini").write_text(text)
    info = SimpleNamespace(weight_bytes=1, capabilities={"completion"})
    monkeypatch.setattr(served_models, "describe", lambda *_, **__: info)
    seen = start(f"--models-dir {tmp_path} --models-preset {presets}")
    contexts = {entry.spec.name: entry.spec.ctx_size for entry in seen.catalog}
    assert contexts == {"one": 11, "two/t-F16": 22, "two/t-Q8_0": None, "two": 33}
    assert source_of(seen, "two").endswith("F16.gguf")
    assert source_of(seen, "t-Q8_0").endswith("Q8_0.gguf")


def test_a_section_has_its_own_settings_for_routes(start, tmp_path):
    text = "[a]\nm = a\nembd-normalize = -1\nno-prefill-assistant = 1\nb = 64\n[b]\nm = b"
    (presets := tmp_path / "presets.ini").write_text(text)
    seen = start(f"--models-preset {presets} -b 32")
    own = {"embd_normalize": -1, "prefill_assistant": False, "batch_size": 32}
    assert [entry.spec.settings for entry in seen.catalog] == [own, {}]


def test_a_section_of_gpt_oss_is_told_that_only_its_port_is_left_out(start, tmp_path, caplog):
    (presets := tmp_path / "presets.ini").write_text("[a]\ngpt-oss-20b-default = true")
    start(f"--models-preset {presets}")
    assert "the port of gpt-oss-20b-default has no effect" in caplog.text


def test_naming_a_model_of_the_folder_loads_it(start, tmp_path, gguf):
    for name in "ab":
        shutil.copy(gguf, tmp_path / f"{name}.gguf")
    seen = start(f"{tmp_path}/b.gguf --models-dir {tmp_path}")
    assert [*seen.names.items()] == [("b", "loaded"), ("a", "unloaded")]


@pytest.mark.parametrize(("room", "beside"), [(3, 2), (2.1, 1)])
def test_named_models_leave_room_for_each_other_if_they_can(start, tmp_path, room, beside):
    (presets := tmp_path / "presets.ini").write_text(f"[other]\nm = {SMOL}\nload-on-startup = 1")
    budget = int(room * (weights := describe(SMOL).weight_bytes))
    seen = start(f"{SMOL} --models-preset {presets} --memory {budget / 2**30}")
    assert seen.loads[0]["memory"] == weights + (budget - beside * weights) // 2


@pytest.mark.parametrize("saved", [str, lambda text: "\ufeff" + text.replace("\n", "\r\n")])
def test_presets_stand_between_the_command_line_and_variables(start, tmp_path, gguf, saved):
    shutil.copy(gguf, tmp_path / "a.gguf")
    text = f"""version = 1
        ; for all
        [*]
        c = 100
        load-on-startup = true
        temp = 0.5

        [a]
        LLAMA_ARG_CTX_SIZE = 200  ; for one
        Weights = q4
        no-speculate = true
        threads = 9
        top-k =
        [own]
        model = {gguf}
        alias = "also"
        [far/away:Q4_0]
        load-on-startup = false
    """
    (path := tmp_path / "presets.ini").write_bytes(saved(text).encode())
    seen = start(f"--models-dir {tmp_path} --models-preset {path} -t 1", LLAMA_ARG_CTX_SIZE="50")
    assert seen.names == {"a": "loaded", "own": "loaded", "far/away:Q4_0": "unloaded"}
    keys = "name", "ctx_size", "weights", "speculate", "threads", "defaults"
    assert [tuple(map(options.get, keys)) for options in seen.loads] == [
        ("a", 200, "q4", False, 1, {"temperature": 0.5}),
        ("own", 100, "auto", True, 1, {"temperature": 0.5}),
    ]
    assert seen.catalog.named("also").spec.name == "own"
    assert asyncio.run(seen.catalog.named("far/away:Q4_0").local_info()) is None


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("[a]\nshoe-size = 4", "[a]: shoe-size"),
        ("[a]\nc = x", "[a]: c: 'x'"),
        ("c = 1", "line: 1"),
        ("", "presets.ini has none"),
        ("[a]\napi-key =", "api-key: a key"),
        ("[a]\nc = 2\n[ A ]\nc = 3", "[A] twice"),
        ("[*]\napi-key = secret", "[*]: api-key is for the whole server"),
        ("[a]\nssl-cert-file = c.pem", "[a]: ssl-cert-file is for the whole server"),
    ],
)
def test_a_bad_preset_is_named(capsys, tmp_path, text, cause):
    (path := tmp_path / "presets.ini").write_text(text)
    assert main(["serve", "--port", "0", "--models-preset", str(path)]) == 1
    assert cause in capsys.readouterr().err


@pytest.mark.system("bash")
def test_bash_completes_flags(capsys):
    with pytest.raises(SystemExit):
        main(["--completion", "bash"])
    typing = "COMP_WORDS=(tokenmill serve --models-d); COMP_CWORD=2; _shtab_tokenmill"
    script = f'{capsys.readouterr().out}\n{typing}; echo "${{COMPREPLY[@]}}"'
    done = subprocess.run(["bash"], input=script, capture_output=True, text=True)
    assert done.stdout == "--models-dir\n"


@pytest.mark.skipif(os.name != "posix", reason="needs SIGTERM")
def test_real_models_take_turns_beside_some_that_cannot_load(gguf, tmp_path):
    for name in "ab":
        shutil.copy(gguf, tmp_path / f"{name}.gguf")
    (tmp_path / "damaged.gguf").write_bytes(b"GGUF")
    (adapter := tmp_path / ".adapter").mkdir()
    (adapter / "adapter_config.json").write_text("{}")
    halves = {
        f"model.layers.0.self_attn.q_proj.lora_{h}.weight": np.eye(2, dtype="f") for h in "AB"
    }
    save_file(halves, adapter / "adapter_model.safetensors")
    (presets := tmp_path / "presets.ini").write_text(f"[misfit]\nm = {gguf}\nlora = {adapter}")
    unfit = {SMOL: "needs at least 143 MB", "damaged": "damaged", "misfit": "does not fit"}
    command = [sys.executable, "-m", "tokenmill", "serve", "--models-dir", tmp_path, SMOL]
    command += ["--port", "0", "--memory", "0.1", "--models-max", "1", "-t", "1", "-n", "3"]
    command += ["--models-preset", presets]
    with subprocess.Popen([*command, "--ignore-eos"], stderr=subprocess.PIPE, text=True) as server:
        try:
            url = next(line.split()[-1] for line in server.stderr if "Listening on" in line)
            with ollama.Client(url, timeout=PATIENCE) as client:
                assert len(client.list().models) == 5
                for name in "aba":
                    assert client.chat(name, HI).eval_count == 3
                    for other, cause in unfit.items():
                        with pytest.raises(ollama.ResponseError, match=cause):
                            client.chat(other, HI)
                    assert [model.name for model in client.ps().models] == [f"{name}:latest"]
            server.send_signal(signal.SIGTERM)
            assert server.wait(PATIENCE) == 0
            log = server.stderr.read()
            assert log.count("POST /api/chat 200") == 3 and "Traceback" not in log
        finally:
            server.kill()
