"""Ollama's converter stores some architectures in its own way. Each is translated or refused."""

import re
from pathlib import Path

from tokenmill.checkpoints.files import Stamp, TensorInfo, reading, verified_hash
from tokenmill.checkpoints.gguf.architectures import ARCHITECTURES
from tokenmill.checkpoints.gguf.header import Metadata, leading_keys
from tokenmill.errors import ModelError

TRANSLATED = ("glm4moelite",)
REFUSED = ("gptoss", "qwen25vl", "mllama", "deepseekocr", "glmocr")
"""These two list the names of architectures that only Ollama uses."""
_OWN_KEYS = ("add_padding_token", "add_unknown_token", "add_mask_token", "eos_token_ids")
_IN_STORE = re.compile(r"/blobs/sha256-[0-9a-f]{64}$")
_SCALED_CONTEXT = 131072  # Gemma 3 reaches it only with a scaled RoPE


def translate(path: Path, metadata: Metadata, infos: dict[str, TensorInfo]) -> None:
    """Change `metadata` and `infos` to what llama.cpp's converter would have written."""
    name = metadata.get("general.architecture")
    if name == "gemma4":
        # Its tokenizer is BPE by the stored merges, though it is called SentencePiece.
        if metadata.get("tokenizer.ggml.model") == "llama":
            metadata["tokenizer.ggml.model"] = "gemma4"
        for old in [name for name in infos if name.endswith(".ffn_gate_inp.per_expert_scale")]:
            new = old.replace("ffn_gate_inp.per_expert_scale", "ffn_down_exps.scale")
            infos[new] = infos.pop(old)
    elif name == "glm4moelite":
        _as_deepseek2(metadata)
    elif (
        (name == "mistral3" and _is_ollamas(metadata, infos))
        or (name == "gemma3" and _lacks_gemma3_keys(metadata, infos))
        or (name in ("qwen35", "qwen35moe") and "blk.0.ssm_dt" in infos)
    ):
        raise refusal(path, name)


def refusal(file: Path | str, name: object, cause: str = "") -> ModelError:
    why = f" ({cause})" if cause else ""
    return ModelError(
        f"{file} is Ollama's own variant of {name}, which is not supported{why}. "
        "Use the model's safetensors, or a GGUF file made for llama.cpp"
    )


def explained(path: Path, error: ModelError) -> ModelError:
    """What to tell the user of an error in a GGUF file, which Ollama may have written.

    Such a file is sound, though it lacks what llama.cpp's converter writes, or has it in another
    form. But one in Ollama's store whose SHA-256 is not its name is damaged indeed.
    """
    with reading(path), path.open("rb") as file:
        metadata = leading_keys(file, path.stat().st_size)
    name, message = str(metadata.get("general.architecture")), str(error)
    own_name = name in (*REFUSED, *TRANSLATED)
    if "Ollama's own variant" in message or not (own_name or name in ARCHITECTURES):
        return error
    if "damaged" in message and _IN_STORE.search((stored := path.resolve()).as_posix()):
        verified_hash(stored, Stamp.of(path))
    elif "truncated" in message or not (own_name or _is_ollamas(metadata, {})):
        return error
    cause = re.sub(r"^.*? damaged: ", "", message.removeprefix(f"{path}: "))
    return refusal(path, name, cause)


def _as_deepseek2(metadata: Metadata) -> None:
    for key in [key for key in metadata if key.startswith("glm4moelite.")]:
        metadata[key.replace("glm4moelite.", "deepseek2.")] = metadata.pop(key)
    metadata["general.architecture"] = "deepseek2"
    # Where it lists every head, the usual keys have a head's sizes, as in llama.cpp's older files.
    if metadata.get("deepseek2.attention.head_count_kv") != 1:
        for part in "key", "value":
            metadata.pop(f"deepseek2.attention.{part}_length_mla", None)


def _is_ollamas(metadata: Metadata, infos: dict[str, TensorInfo]) -> bool:
    has_own_keys = any(f"tokenizer.ggml.{key}" in metadata for key in _OWN_KEYS)
    return has_own_keys or any(name.startswith("v.") for name in infos)


def _lacks_gemma3_keys(metadata: Metadata, infos: dict[str, TensorInfo]) -> bool:
    """Ollama hard-codes these values instead of storing them, and our defaults would be wrong."""
    needed = ["attention.layer_norm_rms_epsilon", "rope.freq_base"]
    if _is_ollamas(metadata, infos) and metadata.count("gemma3.context_length") >= _SCALED_CONTEXT:
        needed.append("rope.scaling.factor")
    return any(f"gemma3.{key}" not in metadata for key in needed)
