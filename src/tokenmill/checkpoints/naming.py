"""Decides from file names which files make up a model, both in a folder and on the hub."""

import json
import re
from collections.abc import Collection
from pathlib import Path, PurePosixPath

from tokenmill.checkpoints.files import read_json, reading
from tokenmill.errors import ModelError

WEIGHTS = "model.safetensors"
INDEX = "model.safetensors.index.json"
TOKENIZERS = ("tokenizer.json", "tekken.json", "tokenizer.model")
"""Only the first that a model has is read."""
ADDED_TOKENS = "added_tokens.json"
"""The tokens that a fine-tune has added to its tokenizer.model."""
USAGE_FILES = (
    "generation_config.json",
    "preprocessor_config.json",
    "processor_config.json",
    "modules.json",
    "sentence_bert_config.json",
    "config_sentence_transformers.json",
)
TOOL_TEMPLATE = "additional_chat_templates/tool_use.jinja"
SETTINGS_FILES = (
    "config.json",
    *TOKENIZERS,
    ADDED_TOKENS,
    *USAGE_FILES,
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "chat_template.json",
    TOOL_TEMPLATE,
)
DRAFT_KINDS = ("mtp", "eagle3", "dflash", "dspark")
"""Draft heads for speculative decoding. Their files, or their folder, have one of these names."""

_SHARD = re.compile(r"-(\d{5})-of-(\d{5})(?=\.gguf$)", re.IGNORECASE)
_WEIGHTS_SHARD = re.compile(r"model[^/]*\.safetensors")
_QUANT = re.compile(r"(?<![a-z0-9])([it]?q[1-8]_|b?f16|f32|(mx|nv)fp4)", re.IGNORECASE)
_QUANT_LABEL = re.compile(
    r"(?<![a-z0-9])(UD-)?([it]?q[1-8]_\w+|b?f16|f32|(mx|nv)fp4\w*)(?![a-z0-9])", re.IGNORECASE
)
_DRAFT = re.compile(f"({'|'.join(DRAFT_KINDS)})-")  # "MTP-" is in the names of whole models
_DRAFT_FOLDER = re.compile(f"(^|/)({'|'.join(DRAFT_KINDS)})/", re.IGNORECASE)
_GENERATES = re.compile("CausalLM|LMHeadModel|ConditionalGeneration")
_MODULE_FILE = re.compile(r"\d+_\w+/(config\.json|model\.safetensors)", re.ASCII)
_CTRANSLATE2_VOCABULARY = re.compile(r"(shared_|source_)?vocabulary\.(json|txt)")
_PROJECTOR_FORMATS = ("f16", "bf16", "q8_0", "f32")  # best first


def has_safetensors(model: str, files: Collection[str]) -> bool:
    """Whether `files` are a model in transformers' layout. Raise if required files are missing."""
    if WEIGHTS not in files and INDEX not in files:
        if "model.bin" in files and any(map(_CTRANSLATE2_VOCABULARY.fullmatch, files)):
            raise ModelError(
                f"{model} was converted for CTranslate2, whose format is not read: "
                "name the model that it was converted from, which needs no conversion"
            )
        return False
    if "config.json" not in files:
        raise ModelError(f"{model} has no config.json")
    if not tokenizer_file(files):
        raise ModelError(f"{model} has no tokenizer.json, tekken.json or tokenizer.model")
    return True


def weight_files(files: Collection[str]) -> list[str]:
    """A model's safetensors files, told by their names alone. Its index has the last word."""
    return [WEIGHTS] if WEIGHTS in files else sorted(filter(_WEIGHTS_SHARD.fullmatch, files))


def tokenizer_file(files: Collection[str]) -> str | None:
    return next((name for name in TOKENIZERS if name in files), None)


def settings_files(files: Collection[str]) -> list[str]:
    """Those of `files` that are read, apart from the weights."""
    tokenizer = tokenizer_file(files)
    read = {tokenizer, ADDED_TOKENS} if tokenizer == "tokenizer.model" else {tokenizer}
    spare = {*TOKENIZERS, ADDED_TOKENS} - read
    return [name for name in SETTINGS_FILES if name in files and name not in spare]


def expected_files(folder: Path) -> list[str]:
    """The optional files that a model of this kind usually has, and that affect its results."""
    config, expected = read_json(folder / "config.json"), ["tokenizer_config.json"]
    if not (folder / "tokenizer.json").exists():
        expected += ["tokenizer.json", ADDED_TOKENS]
    with reading(folder):
        head = "".join(config.get("architectures") or [])
        if (path := folder / "modules.json").exists():
            steps = [step for step in json.loads(path.read_bytes()) if step["path"]]
            expected += ["sentence_bert_config.json", "config_sentence_transformers.json"]
            expected += [f"{s['path']}/config.json" for s in steps if "Normalize" not in s["type"]]
        elif _GENERATES.search(head):
            expected.append("generation_config.json")
            if not config.get("is_encoder_decoder") and not _has_older_template(folder):
                expected.append("chat_template.jinja")
        elif "Classification" not in head:
            expected.append("modules.json")
    takes_media = config.keys() & {"vision_config", "audio_config", "num_mel_bins"}
    if takes_media and not (folder / "processor_config.json").exists():
        expected.append("preprocessor_config.json")
    return expected


def _has_older_template(folder: Path) -> bool:
    paths = (folder / name for name in ("tokenizer_config.json", "chat_template.json"))
    return any(path.exists() and read_json(path).get("chat_template") for path in paths)


def module_files(files: Collection[str]) -> list[str]:
    """sentence-transformers keeps each step after the transformer in a numbered folder."""
    return sorted(filter(_MODULE_FILE.fullmatch, files))


def choose_projector(model: str, files: Collection[str]) -> str | None:
    """The mmproj file named after the GGUF file `model`, or else one with a generic name."""

    def words(name: str) -> list[str]:
        return re.split(r"[-. ]", gguf_stem(name).lower())

    ranked = []
    for name in files:
        if "mmproj" in name.lower() and name.lower().endswith(".gguf"):
            own = set(words(name)) - {"mmproj", "model", *_PROJECTOR_FORMATS}
            formats = [format not in words(name) for format in _PROJECTOR_FORMATS]
            if own <= set(words(model)):
                ranked.append((-len(own), formats, name))
    return min(ranked)[-1] if ranked else None


def choose_head(model: str, files: Collection[str]) -> str | None:
    """The `mtp-` file that is named after the GGUF file `model`, in the nearest number of bits."""

    def words(name: str) -> set[str]:
        return set(re.split(r"[-. ]", gguf_stem(name).lower())) - {
            "mtp",
            "model",
            "assistant",
            "ud",
        }

    def bits(name: str) -> int:
        quants = [found[0] for word in words(name) if (found := _QUANT.search(word))]
        return max((int(re.sub(r"\D", "", quant)) for quant in quants), default=16)

    ranked, models = [], gguf_models(files)
    for name in files:
        named = "mtp-" in PurePosixPath(name).name or "mtp/" in name.lower()
        if named and name.lower().endswith(".gguf") and gguf_shards(name)[0] not in models:
            own = {word for word in words(name) if not _QUANT.match(word)}
            if own <= words(model) and PurePosixPath(name).name != model:
                ranked.append((-len(own), abs(bits(name) - bits(model)), name))
    return min(ranked)[-1] if ranked else None


def companions(model: str, files: Collection[str]) -> list[str]:
    """The files of the projector and of the draft head that go with the GGUF file `model`."""
    name = PurePosixPath(model).name
    found = choose_projector(name, files), choose_head(name, files)
    return [shard for first in found if first for shard in gguf_shards(first)]


def indexed_shards(index: Path) -> list[str]:
    with reading(index):
        names = sorted(set(read_json(index)["weight_map"].values()))
        if not names:
            raise ValueError("it lists no weights")
        for name in names:
            if not re.fullmatch(r"[^/\\:]+\.safetensors", name):
                raise ValueError(f"{name!r} is not a safetensors file beside it")
    return names


def gguf_shards(name: str) -> list[str]:
    """The names of all shards of a split model, given the name of any one."""
    if not (shard := _SHARD.search(name)) or not 1 <= int(shard[1]) <= int(shard[2]):
        return [name]
    head, tail = name[: shard.start(1)], name[shard.end(1) :]
    return [f"{head}{number:05}{tail}" for number in range(1, int(shard[2]) + 1)]


def gguf_stem(name: str) -> str:
    return PurePosixPath(_SHARD.sub("", name)).stem


def gguf_models(files: Collection[str]) -> list[str]:
    """The first file of each GGUF model among `files`, which may lie in folders.

    Projectors, importance matrices and the draft heads of speculative decoding are no models.
    A name with both "imatrix" and a quantization is that of a model quantized with such a matrix.
    """
    found = {
        _SHARD.sub(r"-00001-of-\2", name): PurePosixPath(name).name
        for name in files
        if name.lower().endswith(".gguf") and "mmproj" not in name.lower()
        if "imatrix" not in PurePosixPath(name).name.lower() or _QUANT.search(name)
    }
    models = [
        name
        for name, base in found.items()
        if not (_DRAFT.search(base) or _DRAFT_FOLDER.search(name))
    ]
    # With no other model to draft for, "x-mtp-Q8_0.gguf" is a whole model that includes its head.
    return sorted(models or (name for name, base in found.items() if not _DRAFT.match(base)))


def choose_gguf(model: str, files: Collection[str], quant: str | None) -> list[str]:
    """The shards of the model in `files` that matches `quant`, or else of the only model."""
    if not (models := gguf_models(files)):
        wanted = "GGUF files of a model" if quant else f"{WEIGHTS}, {INDEX} or GGUF file of a model"
        raise ModelError(f"{model} has no {wanted}")
    if quant and quant in files and quant.lower().endswith(".gguf"):
        return gguf_shards(quant)
    found = _in_quant(models, quant) if quant else models
    if len(found) == 1:
        return gguf_shards(found[0])
    if not found:
        raise ModelError(f"{model} has no {quant} file. It has: {', '.join(models)}")
    raise ModelError(
        f"{model} holds several models: {', '.join(found)}. "
        "Name one by its path, or on the hub as repo:QUANT or repo:FILE"
    )


def default_gguf(files: Collection[str]) -> str | None:
    """The model of a repository that is named without a quantization, as llama.cpp chooses it."""
    models = gguf_models(files)
    preferred = [name for quant in ("Q4_K_M", "Q8_0") for name in _in_quant(models, quant)]
    return next(iter(preferred + models), None)


def gguf_tags(name: str, files: Collection[str]) -> list[str]:
    """Each TAG for which `repo:TAG` is the model `name` among `files`, best first."""
    models, labels = gguf_models(files), [*_QUANT_LABEL.finditer(_SHARD.sub("", name))]
    quants = [quant for label in reversed(labels) for quant in (label[0], label[2])]
    return [*dict.fromkeys(q for q in quants if _in_quant(models, q) == [name]), *gguf_shards(name)]


def _in_quant(models: list[str], quant: str) -> list[str]:
    if exact := [name for name in models if name.lower() == quant.lower()]:
        return exact
    # An underscore may come before the name, but after it would continue it: Q4_K is not Q4_K_M.
    pattern = re.compile(rf"(?:^|[-._/]){re.escape(quant)}(?:$|[-./])", re.IGNORECASE)
    found = [name for name in models if pattern.search(_SHARD.sub("", name))]
    # Unsloth's dynamic quantizations answer to the plain name, unless there is a plain file too.
    return [name for name in found if not re.search("(?:^|[-._/])UD-", name, re.I)] or found
