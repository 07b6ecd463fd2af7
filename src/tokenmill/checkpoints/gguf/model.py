"""Reads a GGUF model, in one file or in shards, with transformers' config and tensor names."""

from pathlib import Path

from tokenmill.checkpoints.contents import Contents, recommended_sampling, suppressed_tokens
from tokenmill.checkpoints.files import TensorInfo, reading, unknown_architecture
from tokenmill.checkpoints.gguf import nvfp4, ollama, tensors
from tokenmill.checkpoints.gguf.architectures import ARCHITECTURES
from tokenmill.checkpoints.gguf.header import Metadata, read_header
from tokenmill.checkpoints.gguf.keys import ArchitectureKeys
from tokenmill.checkpoints.gguf.tokenizer import end_tokens, fim_tokens, read_vocabulary
from tokenmill.errors import ModelError

_SAMPLING = {
    "temperature": "temp",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "repeat_penalty": "penalty_repeat",
}


def parse_gguf(shards: list[Path]) -> Contents:
    path = shards[0]
    metadata, infos = read_shards(shards)
    with reading(path):
        if (kind := metadata.value("general.type", str, "model")) != "model":
            raise ModelError(f"{path} is not a model: its type is {kind!r}")
        ollama.translate(path, metadata, infos)
        check_architecture(path, name := metadata.value("general.architecture", str))
        architecture = ARCHITECTURES[name]
        infos = nvfp4.with_scales(path.parent, infos, architecture)
        keys = ArchitectureKeys(path, metadata, name, tensors.unfused(infos, architecture))
        config = {"model_type": architecture.model_type} | architecture.config(keys)
        keys.refuse_unread()
        unused = tensors.unused(keys.infos, range(keys.layers, keys.blocks))
        dropped = set().union(*unused.values())
        if head := tensors.multi_token_layer(path, architecture, config, keys.infos, keys.layers):
            del unused[tensors.MULTI_TOKEN]
        return Contents(
            config=config,
            infos=dict(
                tensors.to_transformers(path, architecture, config, name, info)
                for name, info in keys.infos.items()
                if name not in dropped
            )
            | head,
            vocabulary=read_vocabulary(metadata),
            chat_template=metadata.value("tokenizer.chat_template", str, "") or None,
            tool_template=metadata.value("tokenizer.chat_template.tool_use", str, "") or None,
            end_tokens=end_tokens(metadata),
            suppressed_tokens=suppressed_tokens(
                metadata.get("tokenizer.ggml.suppress_tokens"), config
            ),
            sampling=recommended_sampling(
                {ours: metadata.get(f"general.sampling.{key}") for ours, key in _SAMPLING.items()}
            ),
            unused=list(unused),
            settings={},
            metadata={key: value for key, value in metadata.items() if type(value) is not list},
            fim=fim_tokens(metadata),
        )


def check_architecture(file: Path | str, name: str) -> None:
    if name in ollama.REFUSED:
        raise ollama.refusal(file, name)
    if name not in ARCHITECTURES and name not in ollama.TRANSLATED:
        raise unknown_architecture(file, name, ARCHITECTURES)


def read_shards(shards: list[Path]) -> tuple[Metadata, dict[str, TensorInfo]]:
    headers = [read_header(path) for path in shards]
    infos: dict[str, TensorInfo] = {}
    for index, (path, (metadata, found)) in enumerate(zip(shards, headers, strict=True)):
        with reading(path):
            number = metadata.value("split.no", int, 0) + 1
            count = metadata.value("split.count", int, 0) or 1
        if (number, count) != (index + 1, len(shards)):
            raise ModelError(
                f"{path} is shard {number} of {count}, "
                f"so its name must end in -{number:05}-of-{count:05}.gguf"
            )
        infos |= found
    metadata, stored = headers[0][0], sum(len(found) for _, found in headers)
    if len(infos) != stored or (metadata.get("split.tensors.count") or stored) != stored:
        raise ModelError(f"the shards of {shards[0]} do not belong to one model")
    return metadata, infos
