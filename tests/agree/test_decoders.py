"""A tiny random model of each family, converted by llama.cpp, against transformers' logits."""

import json
import math
import shutil
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest
import torch

from tests.adapters import trained
from tests.agree import converter, vocabularies
from tests.devices.networks import outputs, start
from tests.media import vision
from tests.models import families
from tokenmill import models
from tokenmill.checkpoints import open_checkpoint
from tokenmill.checkpoints.gguf.architectures import ARCHITECTURES
from tokenmill.runtime.batch import Adapting

TOKENS = np.random.default_rng(0).integers(10, 384, size=150).tolist()
COLUMNS = 2048  # the logits of each row that are compared
LIMIT = 1e-4
GELU_LIMIT = 3e-3  # llama.cpp looks GELU up in a table of half-precision numbers

# By model_type. The rest get a small SentencePiece model, which converts fastest.
_VOCABULARIES = {
    **dict.fromkeys(("gemma3", "gemma3_text"), vocabularies.gemma3),
    **dict.fromkeys(("gemma4", "gemma4_text", "gemma4_unified"), vocabularies.gemma4),
    "deepseek_v3": vocabularies.smollm,
    "glm4_moe_lite": vocabularies.glm,
    **dict.fromkeys(("qwen3_5", "qwen3_5_moe", "qwen4_exp"), vocabularies.qwen),
    **dict.fromkeys(("qwen3_next", "qwen4_exp_text"), vocabularies.smollm),
    "qwen3_vl_moe": vocabularies.smollm,
    **dict.fromkeys(
        ("gpt2", "gpt_oss", "qwen3_5_text", "qwen3_moe", "smollm3", "starcoder2"),
        vocabularies.smollm,
    ),
    **dict.fromkeys(("muse_glimmer", "muse_glimmer_text"), vocabularies.smollm),
    **dict.fromkeys(("nemotron_h", "lfm2", "lfm2_moe"), vocabularies.smollm),
}
_SMOLVLM = {"architectures": ["VLlama3ForCausalLM"]}  # as published
_NO_WINDOW = {"sliding_window": 512}  # the converter stores none, or llama.cpp ignores it
_NO_EXPERTS = {"num_local_experts": 0, "num_experts_per_tok": 0, "intermediate_size": 64}
_NO_MAMBA = {"layer_types": ["attention"] * 2, "position_embedding_type": "rope"}
_YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128}
_LLAMA3 = _YARN | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
# llama.cpp knows how GLM routes only by its published size, and gives the latents' norms this eps.
_GLM = {"first_k_dense_replace": 1, "scoring_func": "sigmoid", "rms_norm_eps": 1e-6}
_OTHER_LATENT = {"kv_lora_rank": 41, "qk_nope_head_dim": 7, "v_head_dim": 9, "n_shared_experts": 2}
_OTHER_SIZES = {"num_hidden_layers": 5, "head_dim": 16, "num_key_value_heads": 1}
_MINISTRAL3 = _OTHER_SIZES | {
    "model_type": "ministral3",
    "sliding_window": None,
    "tie_word_embeddings": True,
    "rope_parameters": families.MINISTRAL3_ROPE | {"mscale_all_dim": 0.5},
}
_PHI4 = {
    **_NO_WINDOW,
    "original_max_position_embeddings": 64,
    "tie_word_embeddings": True,
    "rope_parameters": {
        "rope_type": "longrope",
        "partial_rotary_factor": 0.75,
        "short_factor": [1.0] * 6,
        "long_factor": [1.0, 1.5, 2.0, 3.0, 5.0, 8.0],
    },
}
# llama.cpp rounds the ends of YaRN's ramp to whole pairs, and gpt-oss does not. With this base the
# ramp runs from pair 0 to a hair below pair 4, where that makes no difference.
_EVEN_RAMP = families.FAMILIES["gpt_oss"][1]["rope_parameters"] | {
    "rope_theta": (128 / math.tau) ** 4 + 1
}


class Case(NamedTuple):
    family: str
    changes: dict = {}  # noqa: RUF012
    flags: tuple[str, ...] = ()
    """For the converter."""
    wrapper: str | None = None
    """The multimodal model around it."""


def _rope(parameters):
    return Case("llama", {"rope_parameters": {"rope_theta": 5e4} | parameters})


CASES = {family: Case(family) for family in families.WITH_GGUF} | {
    f"{name} with a tower": Case(family, wrapper=name)
    for name, (family, *_) in families.WRAPPERS.items()
    if name not in ("qwen3_5_moe", "qwen4", "qwen4_moe", "inkling2")
}
CASES |= {
    "qwen3_5_moe": Case("qwen3_5_moe", {}, ("--fuse-gate-up-exps",), "qwen3_5_moe"),
    "idefics3 with a tower": Case("llama", _SMOLVLM, wrapper="idefics3"),
    "smolvlm with a tower": Case("llama", _SMOLVLM, wrapper="smolvlm"),
    "mistral3 with a tower": Case("mistral", _NO_WINDOW, wrapper="mistral3"),
    "ministral3 with a tower": Case("ministral3", _MINISTRAL3, wrapper="mistral3"),
    "muse_glimmer in other sizes": Case("muse_glimmer", _OTHER_SIZES),
    "gpt2": Case("gpt2", {"n_inner": None, "n_ctx": 512}),  # as published
    "mistral": Case("mistral", _NO_WINDOW),
    "starcoder2": Case("starcoder2", _NO_WINDOW),
    "deepseek_v3": Case("deepseek_v3", {"scoring_func": "sigmoid"}),  # as published
    "glm4_moe_lite": Case("glm4_moe_lite", _GLM),
    "glm4_moe_lite at other sizes": Case("glm4_moe_lite", _OTHER_LATENT),
    "phi4_mini": Case("phi3", _PHI4),
    "gpt_oss with an even ramp": Case("gpt_oss", {"rope_parameters": _EVEN_RAMP}),
    "nemotron_h": Case("nemotron_h", {"moe_latent_size": 32, "n_groups": 4}),  # as Super
    "nemotron_h without experts": Case("nemotron_h", {"hybrid_override_pattern": "M-*-"}),
    "granite4 without experts": Case("granite4", _NO_EXPERTS | {"mamba_n_heads": 8}),
    "granite4 without Mamba": Case("granite4", _NO_MAMBA),
    "granite4 with neither": Case("granite4", _NO_EXPERTS | _NO_MAMBA),
    "fused q, k and v": Case("llama", {"attention_bias": True}, ("--fuse-qkv",)),
    "linear rope": _rope({"rope_type": "linear", "factor": 4.0}),
    "llama3 rope": _rope(_LLAMA3),
    "yarn": _rope(_YARN),
    "yarn as in DeepSeek-R1-0528-Qwen3": _rope(_YARN | {"attn_factor": 0.8782488562869419}),
    "yarn with its own gain": _rope(_YARN | {"attention_factor": 1.4}),
    "yarn with its own ramp": _rope(_YARN | {"beta_fast": 8.0, "beta_slow": 2.0}),
}
# Here llama.cpp ignores what the file says, as docs/reference/model-files.md lists.
_LLAMA_CPP_DIFFERS = {"phi3", "gpt_oss", "yarn with its own gain", "yarn with its own ramp"}
_LLAMA_CPP_DIFFERS |= {"glm4_moe_lite at other sizes"}
_LLAMA_CPP_DIFFERS |= {"qwen4_exp", "qwen4_exp with a tower"}


class Converted(NamedTuple):
    folder: Path
    file: Path
    logits: np.ndarray
    """transformers' for TOKENS."""
    tokens: list[int]
    """transformers' for a text."""


@pytest.fixture(scope="module")
def converted(llama_cpp, tmp_path_factory):
    @cache
    def convert(case):
        family, changes, flags, wrapper = CASES[case]
        folder = tmp_path_factory.mktemp(family)
        vocabulary = _VOCABULARIES.get(wrapper or families.FAMILIES[family][0], vocabularies.llama)
        tokens = vocabularies.write(vocabulary, folder)
        changes = changes | {"vocab_size": vocabularies.SIZES.get(vocabulary, 384)}
        model = (
            families.wrapper(wrapper, **changes) if wrapper else families.model(family, **changes)
        )
        model.save_pretrained(folder)
        _restore_published_config(folder / "config.json")
        if wrapper == "qwen3_vl_moe":
            vision.as_published(folder, wrapper)
        # transformers writes no multi-token layers.
        flags += ("--no-mtp",) * family.startswith(("qwen3_5", "qwen3_next", "qwen4"))
        file = converter.model(llama_cpp, folder, folder / "model.gguf", *flags)
        with torch.no_grad():
            logits = model.eval()(torch.tensor([TOKENS])).logits[0, :, :COLUMNS].numpy().copy()
        return Converted(folder, file, logits, tokens)

    return convert


def _restore_published_config(path):
    """The converter misreads two configs in the form that today's transformers gives them."""
    config = json.loads(path.read_text())
    if config["model_type"] == "granitemoehybrid":
        older = {families.FULL: "attention", families.LINEAR: "mamba"}
        config["layer_types"] = [older[kind] for kind in config["layer_types"]]
    elif "mlp" in (types := config.get("layers_block_type", [])):
        letters = {families.LINEAR: "M", families.FULL: "*", "mlp": "-"}
        pattern = "".join(map(letters.get, types))
        config |= {"hybrid_override_pattern": pattern, "num_hidden_layers": len(types)}
        # Given a model_type, it would ask transformers, whose defaults include experts.
        experts = "n_routed_experts", "num_experts_per_tok", "n_group", "topk_group"
        for key in "model_type", "layers_block_type", *experts:
            del config[key]
    path.write_text(json.dumps(config))


def assert_agree(logits, expected, limit=LIMIT):
    assert (
        np.abs(logits[:, :COLUMNS] - expected[:, :COLUMNS]).max() <= limit * np.abs(expected).max()
    )


@pytest.mark.parametrize("case", CASES)
def test_we_give_transformers_logits_and_tokens(converted, case):
    _, file, expected, tokens = converted(case)
    checkpoint = open_checkpoint(file)
    network = models.build(checkpoint.config, checkpoint.tensors)
    assert_agree(outputs(start(network, weights="f32", device="reference"), TOKENS), expected)
    assert vocabularies.our_tokens(checkpoint) == tokens


def test_every_architecture_is_converted(converted):
    found = {open_checkpoint(converted(case).file).facts.architecture for case in CASES}
    assert found == ARCHITECTURES.keys() - {"bert", "nomic-bert"}  # see test_encoders.py


@pytest.mark.peer
@pytest.mark.parametrize("case", [case for case in CASES if case not in _LLAMA_CPP_DIFFERS])
def test_llama_cpp_gives_the_same_logits(converted, peer, case):
    folder, file, expected, _ = converted(case)
    with peer(file) as llama:
        logits = llama.logits(TOKENS, f32_cache=True)
    has_gelu = "gelu" in (folder / "config.json").read_text()
    assert_agree(logits, expected, GELU_LIMIT if has_gelu else LIMIT)


@pytest.mark.parametrize(
    ("case", "targets"),
    [
        ("llama", "all-linear"),  # GGUF pairs its Q and K
        ("granite", "all-linear"),
        ("phi3", "all-linear"),  # fused layers
        ("gemma3", "all-linear"),
        ("gemma4", "all-linear"),  # layers that share a cache
        ("qwen3_5", "all-linear"),  # gated queries, and value heads in another order
        ("qwen3_moe", ["q_proj", "o_proj"]),
    ],
)
def test_a_converted_adapter_gives_pefts_logits(llama_cpp, converted, tmp_path, case, targets):
    folder, file, *_ = converted(case)
    model = trained.write_peft(folder, tmp_path, target_modules=targets)
    base = shutil.copytree(folder, tmp_path / "base")
    if case == "qwen3_5":  # The converter insists on this key, which published configs have.
        config = json.loads((base / "config.json").read_text()) | {"mtp_num_hidden_layers": 1}
        (base / "config.json").write_text(json.dumps(config))
    adapter = converter.adapter(llama_cpp, tmp_path, tmp_path / "adapter.gguf", base)
    expected = trained.peft_logits(model, TOKENS[:12])
    for base in folder, file:
        runner = trained.runner_of(base, adapter, device="reference")
        [logits] = trained.logits(runner, trained.entry(TOKENS[:12], [Adapting(0, 1.0)]))
        assert_agree(logits, expected)
