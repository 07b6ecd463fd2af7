"""Reads a model in transformers' layout: safetensors, and the JSON files beside them."""

import json
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from tokenmill.checkpoints import naming
from tokenmill.checkpoints.contents import Contents, recommended_sampling, suppressed_tokens
from tokenmill.checkpoints.facts import fim_tokens_by_spelling
from tokenmill.checkpoints.files import TensorInfo, read_json, reading
from tokenmill.checkpoints.quantized import reader_for
from tokenmill.checkpoints.safetensors import read_tensor_infos
from tokenmill.checkpoints.sentencepiece import read_sentencepiece
from tokenmill.checkpoints.tekken import read_tekken
from tokenmill.errors import ModelError
from tokenmill.text.backend import Json
from tokenmill.text.vocabulary import SPACE, Vocabulary, compile_vocabulary, ids_by_spelling


def read_config(folder: Path, model: str) -> dict[str, Any]:
    config = read_json(folder / "config.json")
    with reading(folder / "config.json"):
        reader_for(config, model)  # refuses a quantization that is not supported
    return config


def parse_folder(weights: list[Path], others: Sequence[Path] = ()) -> Contents:
    folder = weights[0].parent
    config = read_config(folder, str(folder))
    infos: dict[str, TensorInfo] = {}
    quantized = reader_for(config, str(folder)) is not None
    for path in weights:
        found = read_tensor_infos(path, quantized=quantized)
        if repeated := found.keys() & infos.keys():
            raise ModelError(f"{path} is damaged: tensor {min(repeated)} is in another shard too")
        infos |= found
    usage: dict[str, Any] = {}
    for path in others:
        name = path.relative_to(folder).as_posix()
        if path.suffix == ".safetensors":
            for tensor, info in read_tensor_infos(path).items():
                infos[f"{path.parent.name}.{tensor}"] = info._replace(file=name)
        elif name in naming.USAGE_FILES or name not in naming.SETTINGS_FILES:
            with reading(path):
                usage[name] = json.loads(path.read_bytes())

    generation = _optional(folder / "generation_config.json")
    # Encoder-decoder models decode greedily by default, as in transformers.
    if generation.get("do_sample", not config.get("is_encoder_decoder")) is False:
        generation["temperature"] = 0.0
    settings = _optional(folder / "special_tokens_map.json")
    settings |= _optional(folder / "tokenizer_config.json")
    if type(longest := settings.get("model_max_length")) is int:
        usage["tokenizer_config.json"] = {"model_max_length": longest}
    with reading(f"the tokenizer of {folder}"):
        vocabulary, settings = _read_tokenizer(folder, settings)

    ends = [t["id"] for t in vocabulary.added if t["content"] == vocabulary.named.get("eos_token")]
    for source in (config, config.get("text_config"), generation):
        declared = source.get("eos_token_id") if isinstance(source, dict) else None
        ends += declared if isinstance(declared, list) else [] if declared is None else [declared]
    if any(type(token) is not int for token in ends):
        raise ModelError(f"{folder} is damaged: eos_token_id must be an id or a list of ids")
    # Whisper's list applies only to text tokens, so transcription applies it separately.
    listed = None if config.get("model_type") == "whisper" else generation.get("suppress_tokens")
    with reading(folder / "generation_config.json"):
        suppressed = suppressed_tokens(listed, config)
    return Contents(
        config=config,
        infos=infos,
        vocabulary=vocabulary,
        chat_template=_chat_template(folder, settings, "default", "chat_template.jinja"),
        tool_template=_chat_template(folder, settings, "tool_use", naming.TOOL_TEMPLATE),
        end_tokens=frozenset(token for token in ends if token >= 0),
        suppressed_tokens=suppressed,
        sampling=recommended_sampling(
            generation | {"repeat_penalty": generation.get("repetition_penalty")}
        ),
        unused=[],
        settings=usage,
        metadata={},
        fim=fim_tokens_by_spelling({token["content"]: token["id"] for token in vocabulary.added}),
    )


def _optional(path: Path) -> dict[str, Any]:
    return read_json(path) if path.exists() else {}


def _chat_template(folder: Path, settings: Json, name: str, file: str) -> str | None:
    """The template in `file`, or else the one called `name` in the JSON files."""
    if (path := folder / file).exists():
        with reading(path):
            return path.read_text(encoding="utf-8-sig") or None
    # Multimodal checkpoints used to keep it in a file of the processor's.
    template = settings.get("chat_template")
    template = template or _optional(folder / "chat_template.json").get("chat_template")
    with reading(f"the chat template of {folder}"):
        if isinstance(template, list):
            template = {entry["name"]: entry["template"] for entry in template}
        template = (template if isinstance(template, dict) else {"default": template}).get(name)
        if not isinstance(template, str | None):
            raise ValueError("chat_template is not text")
    return template or None


def _read_tokenizer(folder: Path, settings: dict[str, Any]) -> tuple[Vocabulary, dict[str, Any]]:
    """Also returns `settings`, with the defaults of the tokenizer's own file."""
    name = naming.tokenizer_file(os.listdir(folder))
    if name == "tekken.json":
        spec, defaults = read_tekken(folder / name)
    elif name == "tokenizer.model":
        spec, defaults = read_sentencepiece(folder / name)
        known = {token["content"] for token in spec["added_tokens"]}
        spec["added_tokens"] += [
            {"id": id, "content": content, "special": False}
            for content, id in _optional(folder / naming.ADDED_TOKENS).items()
            if content not in known
        ]
    else:
        return _vocabulary(read_json(folder / "tokenizer.json"), settings), settings
    if (folder / "chat_template.json").exists():
        defaults.pop("chat_template", None)
    settings = defaults | {key: value for key, value in settings.items() if value is not None}
    vocabulary = _vocabulary(spec, settings)
    if settings.get("add_eos_token"):
        eos = vocabulary.named["eos_token"]
        ends = [token["id"] for token in vocabulary.added if token["content"] == eos]
        vocabulary = vocabulary._replace(suffix=ends)
    return vocabulary, settings


def _vocabulary(spec: dict[str, Any], settings: Json) -> Vocabulary:
    """tokenizer.json, amended by tokenizer_config.json as transformers amends it."""
    named = {
        name: _spelling(value)
        for name, value in settings.items()
        if name.endswith("_token") and value and isinstance(value, str | dict)
    }
    added = {token["content"]: token for token in spec.get("added_tokens") or []}
    for id, token in (settings.get("added_tokens_decoder") or {}).items():
        added[token["content"]] = {"special": False, **token, "id": int(id)}
    special = [named.get(name) for name in ("bos_token", "eos_token", "unk_token")]
    for key in ("additional_special_tokens", "extra_special_tokens"):
        listed = settings.get(key) or []
        special += map(_spelling, listed.values() if isinstance(listed, dict) else listed)
    ids = ids_by_spelling(spec["model"])
    for spelling in special:
        if spelling in added:
            added[spelling]["special"] = True
        elif spelling and spelling in ids:
            added[spelling] = {"id": ids[spelling], "content": spelling, "special": True}
    spec["added_tokens"] = list(added.values())

    vocabulary = compile_vocabulary(spec | _stage_overrides(spec, settings), named=named)
    if settings.get("add_bos_token") and not vocabulary.prefix and named.get("bos_token") in added:
        return vocabulary._replace(prefix=[added[named["bos_token"]]["id"]])
    return vocabulary


def _stage_overrides(spec: Json, settings: Json) -> dict[str, Any]:
    """The stages of tokenizer.json that transformers overrides for certain tokenizer classes."""
    name = str(settings.get("tokenizer_class")).removesuffix("Fast").removesuffix("Tokenizer")
    scheme = "never" if settings.get("add_prefix_space") is False else "always"
    metaspace = {"type": "Metaspace", "replacement": SPACE, "prepend_scheme": scheme}
    if name == "Llama" and spec["model"].get("byte_fallback"):
        if scheme == "always" and not settings.get("legacy"):
            metaspace["prepend_scheme"] = "first"
        whole = metaspace | {"split": False}
        return {"normalizer": None, "pre_tokenizer": whole, "decoder": whole}
    if name in ("T5", "MT5", "XLMRoberta", "Camembert") and "unk_id" in spec["model"]:
        splitters = [{"type": "WhitespaceSplit"}, metaspace]
        return {"pre_tokenizer": {"type": "Sequence", "pretokenizers": splitters}}
    normalizer = spec.get("normalizer") or {}
    if (
        name == "Bert"
        and normalizer.get("type") == "BertNormalizer"
        and "do_lower_case" in settings
    ):
        return {"normalizer": normalizer | {"lowercase": bool(settings["do_lower_case"])}}
    return {}


def _spelling(token: str | Json) -> str:
    return token if isinstance(token, str) else str(token["content"])
