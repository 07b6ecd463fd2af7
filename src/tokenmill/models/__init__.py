"""Architectures, each written once against the ops. `llama.py` is the one to read first."""

import logging
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from tokenmill.checkpoints import Checkpoint
from tokenmill.errors import ModelError
from tokenmill.graph import EncoderNetwork, Network
from tokenmill.graph.tensor import Tensor
from tokenmill.models import (
    bart,
    bert,
    deepseek,
    gemma,
    gpt2,
    inkling,
    lfm,
    llama,
    muse,
    qwen3_5,
    qwen3_vl,
    qwen4,
    t5,
    whisper,
)
from tokenmill.models.config import Config
from tokenmill.models.drafting import add_head
from tokenmill.models.family import Family
from tokenmill.models.generation import GenerationLimits, read_generation
from tokenmill.models.granite4 import GRANITE4
from tokenmill.models.layers.decoder import CrossDecoder, Decoder
from tokenmill.models.layers.encoder import TextEncoder
from tokenmill.models.layers.loader import Loader
from tokenmill.models.nemotron_h import NEMOTRON_H
from tokenmill.models.readout import POOLINGS, Readout, read_readout

__all__ = ["FAMILIES", "POOLINGS", "Networks", "assemble", "build"]

log = logging.getLogger(__name__)

DECODERS: dict[str, Family[Decoder]] = {
    **llama.FAMILIES,
    **deepseek.FAMILIES,
    **gemma.FAMILIES,
    **qwen3_vl.FAMILIES,
    **qwen3_5.FAMILIES,
    **qwen4.FAMILIES,
    **lfm.FAMILIES,
    "granitemoehybrid": GRANITE4,
    "nemotron_h": NEMOTRON_H,
    "gpt2": gpt2.GPT2,
    "inkling2_text": inkling.INKLING2,
    "muse_glimmer_text": muse.GLIMMER,
}
ENCODERS = bert.FAMILIES
ENCODER_DECODERS: dict[str, tuple[Family[TextEncoder], Family[CrossDecoder]]] = {
    "t5": t5.T5,
    "mt5": t5.MT5,
    "bart": bart.BART,
}
WRAPPERS = {
    "gemma3": "gemma3_text",
    "gemma4": "gemma4_text",
    "gemma4_unified": "gemma4_unified_text",
    "idefics3": "llama",
    "inkling2": "inkling2_text",
    "smolvlm": "llama",
    "qwen2_audio": "qwen2",
    "mistral3": "mistral",
    "muse_glimmer": "muse_glimmer_text",
    "qwen3_vl": "qwen3_vl_text",
    "qwen3_vl_moe": "qwen3_vl_moe_text",
    "qwen3_5": "qwen3_5_text",
    "qwen3_5_moe": "qwen3_5_moe_text",
    "qwen4": "qwen4_text",
    "qwen4_moe": "qwen4_moe_text",
    "qwen4_exp": "qwen4_exp_text",
}
"""Multimodal models, and the family of their `text_config` if it names none."""

FAMILIES = sorted([*DECODERS, *WRAPPERS, *ENCODERS, *ENCODER_DECODERS, "whisper"])
"""Every `model_type` that is accepted."""

_HARMLESS_VALUES = {
    "attn_logit_softcapping": (0,),
    "use_bidirectional_attention": (False, "vision"),
    "is_causal": (True,),
    "add_cross_attention": (False,),
}
"""Options that are not implemented, each with the values under which it changes nothing."""

_FAMILY_OPTIONS = {
    "embedding_multiplier": ("granite", 1),
    "residual_multiplier": ("granite", 1),
    "logits_scaling": ("granite", 1),
    "norm_topk_prob": (
        "qwen3_moe|lfm2_moe|nemotron_h|deepseek_v3|glm4_moe_lite|qwen3_next|qwen4",
        1,
    ),
    "partial_rotary_factor": ("phi3|qwen3_5|qwen3_next|qwen4|gemma4|nomic_bert", 1),
    "final_logit_softcapping": ("gemma|muse_glimmer|inkling2", None),
    "global_head_dim": ("gemma4", 0),
    "attention_k_eq_v": ("gemma4", 0),
    "num_kv_shared_layers": ("gemma4", 0),
    "hidden_size_per_layer_input": ("gemma4", 0),
    "enable_moe_block": ("gemma4", 0),
}
"""Options that only some families have: those families, and the value that others may give."""

_TOWER = re.compile(
    r"(model\.)?(vision_model|connector|visual|audio_tower|multi_modal_projector\.linear)\."
    r"|(model\.)?(embed_vision\.|vision_embedder\.|multi_modal_projector\.mm_|vision_tower\."
    r"(vision_model|encoder|embeddings|post_layernorm|head|patch_embedder|std_))"
)
"""Tensors that `towers` reads."""

_LAYER = re.compile(r"model\.layers\.(\d{1,4})\.")


class Networks(NamedTuple):
    """A decoder, an encoder, or an encoder and the decoder that attends to it."""

    decoder: Network | None
    encoder: EncoderNetwork | None = None
    start_tokens: Sequence[int] = ()
    """For an encoder-decoder, the tokens that the decoder starts from."""
    readout: Readout | None = None
    """How it embeds or ranks. None for an encoder-decoder."""
    generates: bool = True
    """Whether there is a decoder with a head."""
    quantizes_badly: bool = False
    """Rounding its weights and activations to 8 bits changes its results too much."""
    limits: GenerationLimits | None = None
    """For an encoder-decoder, what its generation config forbids it to write."""

    @property
    def vocab_size(self) -> int:
        network = self.decoder or self.encoder
        return network.vocab_size if network else 0

    @property
    def embeds(self) -> bool:
        return self.readout is not None and not self.readout.ranks

    @property
    def ranks(self) -> bool:
        return self.readout is not None and self.readout.ranks


def assemble(
    checkpoint: Checkpoint,
    tensors: Mapping[str, Tensor] | None = None,
    *,
    pooling: str | None = None,
    context: int | None = None,
    drafts: bool = False,
) -> Networks:
    """All the networks of a checkpoint, over its own tensors unless others are given.

    `pooling` and `context` are the user's. With a `pooling`, T5 and BART are their encoders alone.
    With `drafts`, a decoder gets the draft head that the checkpoint has.
    """
    config, name = checkpoint.config, str(checkpoint.config.get("model_type"))
    tensors = checkpoint.tensors if tensors is None else tensors
    if name in ENCODER_DECODERS:
        tensors = _with_shared_embeddings(tensors)

    def loader_of(family: Family[object]) -> Loader:
        _check_family_options(config)
        return family.loader(config, tensors)

    if name == "whisper":
        if pooling:
            raise ModelError(f"{checkpoint.name} transcribes, and takes no pooling")
        speech = whisper.ENCODER.network(loader_of(whisper.ENCODER))
        text = whisper.DECODER.network(loader_of(whisper.DECODER), speech.output_rows)
        return Networks(text, speech, quantizes_badly=speech.quantizes_badly)

    if name in ENCODER_DECODERS and not pooling and any("decoder." in key for key in tensors):
        first, second = ENCODER_DECODERS[name]
        encoder = first.network(loader_of(first), context)
        cross_decoder = second.network(loader_of(second), encoder.context)
        start_tokens, limits = read_generation(checkpoint, cross_decoder.vocab_size)
        return Networks(cross_decoder, encoder, start_tokens, limits=limits)

    if name in ENCODERS or name in ENCODER_DECODERS:
        first = ENCODERS.get(name) or ENCODER_DECODERS[name][0]
        loader = loader_of(first)
        readout = read_readout(checkpoint, loader, pooling, causal=False)
        readout.max_seq_length = context or readout.max_seq_length
        trained = loader.config.size("max_position_embeddings")
        encoder = first.network(loader, context or min(readout.max_seq_length or trained, trained))
        encoder.first_row_only = readout.ranks
        return Networks(None, encoder, readout=readout, generates=False)

    family, loader = _decoder_loader(config, tensors)
    readout = read_readout(checkpoint, loader, pooling, causal=True)
    readout.max_seq_length = context or readout.max_seq_length
    loader.needs_head = not readout.dedicated
    with checkpoint.explaining():
        decoder = family.network(loader)
    generates = decoder.head.linear is not None
    add_head(checkpoint, loader, decoder, wanted=drafts and generates and not readout.dedicated)
    _check_unused(loader)
    # An embedding is a single row, so nothing averages out the rounding of a decoder's outliers.
    embeds = readout.dedicated and not readout.ranks
    return Networks(decoder, readout=readout, generates=generates, quantizes_badly=embeds)


def build(config: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> Network:
    """The decoder that a config describes, over tensors under transformers' names."""
    family, loader = _decoder_loader(config, tensors)
    network = family.network(loader)
    _check_unused(loader)
    return network


def _decoder_loader(
    config: Mapping[str, Any], tensors: Mapping[str, Tensor]
) -> tuple[Family[Decoder], Loader]:
    given = _text_config(config)
    name = str(given.get("model_type"))
    if name not in DECODERS:
        raise _unsupported(f"the architecture {name!r}")
    for key, harmless in _HARMLESS_VALUES.items():
        if given.get(key) not in (None, *harmless):
            raise _unsupported(f"{name} with {key} set to {given[key]!r}")
    _check_family_options(given)
    for values in config, given:
        quantization = Config(values).section("quantization_config")
        if quantization and (name, quantization.get("quant_method")) != ("gpt_oss", "mxfp4"):
            raise ModelError(
                f"this quantization_config is not supported for {name}: "
                "use the unquantized model, or a GGUF file"
            )
    return DECODERS[name], DECODERS[name].loader(given, tensors)


def _check_family_options(config: Mapping[str, Any]) -> None:
    name = str(config.get("model_type"))
    for key, (families, neutral) in _FAMILY_OPTIONS.items():
        if config.get(key) not in (None, neutral) and not re.match(families, name):
            raise _unsupported(f"{name} with {key} set to {config[key]!r}")


def _check_unused(loader: Loader) -> None:
    """Refuses an unused tensor within a layer, where it would change logits. Warns of others."""
    unused = sorted(name for name in loader.weights.unused if not _TOWER.match(name))
    for name in unused:
        if (layer := _LAYER.match(name)) and int(layer[1]) < loader.config.size(
            "num_hidden_layers"
        ):
            raise ModelError(
                f"the tensor {name} is not supported: "
                "the layers of this architecture have no such part"
            )
    if parts := sorted(set(map(_part_of, unused))):
        log.warning("Loading as a text model, without these parts: %s.", ", ".join(parts))


def _unsupported(what: str) -> ModelError:
    return ModelError(f"{what} is not supported; known families: {', '.join(FAMILIES)}")


def _text_config(config: Mapping[str, Any]) -> Mapping[str, Any]:
    if (usual := WRAPPERS.get(str(config.get("model_type")))) is None:
        return config
    text = {"model_type": usual, **Config(config).section("text_config")}
    if blocks := qwen3_vl.deepstack_blocks(Config(config)):
        text["deepstack_layers"] = len(blocks)
    # Either level may be the one that ties the head, while the other repeats a default.
    if config.get("tie_word_embeddings"):
        text["tie_word_embeddings"] = True
    return text


def _part_of(name: str) -> str:
    """The top module that a tensor belongs to, unless that is the model's own layers."""
    if name.startswith("model.layers."):
        return re.sub(r"\.\d+\.", ".*.", name)
    return ".".join(name.split(".")[: 2 if name.startswith("model.") else 1])


def _with_shared_embeddings(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Puts tied embeddings, saved under any one name, first as `shared`. Later tensors win."""
    ends = "shared.weight", "embed_tokens.weight", "lm_head.weight"
    tables = [tensors[name] for end in ends for name in tensors if name.endswith(end)]
    others = {name: tensor for name, tensor in tensors.items() if not name.endswith(ends[0])}
    return {"shared.weight": tables[0], **others} if tables else others
