"""Tiny random Gemmas and Qwens that see, at several shapes, written by transformers."""

from typing import NamedTuple

import torch
import transformers
from safetensors.torch import load_file, save_file

from tests.media import towers
from tests.models import families
from tests.models.families import FULL, SLIDING


class Case(NamedTuple):
    model_type: str
    text: dict
    """Changes to the text model of `families.WRAPPERS`."""
    vision: dict
    tokens: int = 0
    """For Gemma, the most that a picture takes."""
    family: str | None = None
    """Another text model than the wrapper's."""


_SIZES = {"hidden_size": 48, "intermediate_size": 80, "initializer_range": 0.1}
_ODD_SIZES = {"hidden_size": 60, "intermediate_size": 75, "initializer_range": 0.1}
# A layer's attention within a picture shows only in the keys of later layers.
_LAYERS = {"num_hidden_layers": 4, "layer_types": [SLIDING, FULL, SLIDING, FULL]}

_BOTH_WAYS = {"use_bidirectional_attention": "vision"}
_PER_LAYER = {"vocab_size_per_layer_input": 416}
_SIGLIP = {**_SIZES, "num_hidden_layers": 2, "num_attention_heads": 2, "patch_size": 4}
_GEMMA4 = {**_SIGLIP, "patch_size": 2, "num_key_value_heads": 2, "head_dim": 24}
_GEMMA4 |= {"position_embedding_size": 900}
_UNIFIED = {"patch_size": 2, "mm_embed_dim": 48, "output_proj_dims": 48, "initializer_range": 0.1}
_QWEN = {**_SIZES, "depth": 3, "num_heads": 2, "patch_size": 4, "num_position_embeddings": 25}
_QWEN |= {"out_hidden_size": 64}
_ODD_QWEN = {**_QWEN, **_ODD_SIZES, "num_heads": 3, "patch_size": 3, "spatial_merge_size": 3}

CASES = {
    "gemma3": Case("gemma3", _LAYERS, {**_SIGLIP, "image_size": 32}, 16),
    # Its pictures are longer than a step, a segment of attention and the window.
    "gemma3 long": Case("gemma3", _LAYERS, {**_SIGLIP, "image_size": 136}, 289),
    "gemma3 odd": Case(
        "gemma3",
        {**_LAYERS, "hidden_size": 52, "head_dim": 10, "num_key_value_heads": 1},
        {**_SIGLIP, **_ODD_SIZES, "num_attention_heads": 5, "patch_size": 3, "image_size": 60},
        25,
    ),
    "gemma4": Case("gemma4", _PER_LAYER, {**_GEMMA4, "use_clipped_linears": True}, 70),  # as E2B
    "gemma4 moe": Case(  # as 26B-A4B
        "gemma4", _LAYERS | _BOTH_WAYS, {**_GEMMA4, "standardize": True}, 70, "gemma4_moe"
    ),
    "gemma4 long": Case(
        "gemma4",
        {**_PER_LAYER, **_BOTH_WAYS},
        {
            **_GEMMA4,
            **_ODD_SIZES,
            "num_key_value_heads": 1,
            "head_dim": 20,
            "pooling_kernel_size": 2,
        },
        280,
    ),
    "gemma4 unified": Case("gemma4_unified", {"sliding_window": 72}, _UNIFIED, 70),
    "gemma4 unified causal": Case(
        "gemma4_unified",
        {"use_bidirectional_attention": False},
        {**_UNIFIED, "patch_size": 5, "pooling_kernel_size": 2},
        140,
    ),
    "qwen3_vl": Case(
        "qwen3_vl", {"num_hidden_layers": 3}, {**_QWEN, "deepstack_visual_indexes": [0, 2]}
    ),
    "qwen3_vl odd": Case("qwen3_vl", {}, {**_ODD_QWEN, "deepstack_visual_indexes": [2, 0, 1]}),
    "qwen3_vl moe": Case("qwen3_vl_moe", {}, {**_QWEN, "deepstack_visual_indexes": [1]}),
    "qwen4": Case("qwen4", {}, _QWEN),
    "qwen4 moe odd": Case("qwen4_moe", {}, _ODD_QWEN),
    "qwen4_exp": Case("qwen4_exp", {}, _QWEN),
}


class Seeing(towers.Reference):
    def __init__(self, name, folder):
        self.case = CASES[name]
        self.maker = self.case.model_type[:6] if "gemma" in name else "qwen"
        writes = {"gemma3": "<start_of_image>", "gemma4": "<|image|>", "qwen": towers.QWEN_WRITES}
        self.writes = writes[self.maker]
        super().__init__(name, folder)
        with torch.no_grad():
            for key, values in self.model.state_dict().items():
                self._randomize(key, values)
        self.model.save_pretrained(folder)
        as_published(folder, self.case.model_type)

    def build(self, id):
        model_type, changes, vision, tokens, family = self.case
        usual, own, _ = families.WRAPPERS[model_type]
        text = self._text(family or usual, max_position_embeddings=2048, **own | changes)
        if text.get("use_bidirectional_attention") is False:
            text["use_bidirectional_attention"] = None
        parts = {"text_config": text, "vision_config": dict(vision), "initializer_range": 0.1}
        if self.maker == "gemma3":
            parts |= {"mm_tokens_per_image": tokens, "image_token_index": id("<image_soft_token>")}
        else:
            parts["image_token_id"] = id("<|image_pad|>" if self.maker == "qwen" else "<|image|>")
        if model_type == "gemma4_unified":  # llama.cpp's converter needs it
            parts["audio_config"] = {"audio_embed_dim": 32}
        config = transformers.AutoConfig.for_model(model_type, **parts)
        model = transformers.AutoModelForImageTextToText.from_config(config)
        return model, self._processor(config.vision_config, tokens)

    def _processor(self, vision, tokens):
        if self.maker == "qwen":
            return self._qwen_processor(vision.patch_size, vision.spatial_merge_size)
        if self.maker == "gemma4":
            sizes = {key: getattr(vision, key) for key in ("patch_size", "pooling_kernel_size")}
            return transformers.Gemma4ImageProcessorPil(max_soft_tokens=tokens, **sizes)
        names = {"boi": "<start_of_image>", "image": "<image_soft_token>", "eoi": "<end_of_image>"}
        self.tokenizer._set_model_specific_special_tokens(
            {f"{name}_token": token for name, token in names.items()}
        )
        size = dict.fromkeys(("height", "width"), vision.image_size)
        pictures = transformers.Gemma3ImageProcessorPil(size=size, image_mean=[0.4, 0.5, 0.6])
        template = self.tokenizer.chat_template
        return transformers.Gemma3Processor(pictures, self.tokenizer, template, tokens)

    def _randomize(self, key, values):
        """These start as zeros, ones or infinities, which would hide their being ignored."""
        if key.endswith(("_min", "_max")):
            values.uniform_(0.8, 2).mul_(-1 if key.endswith("_min") else 1)
        elif key.endswith(("position_embedding_table", "pos_embedding")):
            values.normal_(std=0.3)
        elif key.endswith("mm_input_projection_weight"):  # The converter stores it in halves.
            values.copy_(values.normal_(std=0.1).half())

    def inputs(self, messages, media):
        if self.maker == "qwen":
            return super().inputs(messages, media)
        text = self.tokenizer.apply_chat_template(
            messages, tokenize=False, add_generation_prompt=True
        )
        if self.maker == "gemma3":
            return self.processor(text=text, images=[media], return_tensors="pt")
        # Gemma 4's own processor needs torchvision, and so does the unified model's for images.
        # That one joins each square of patches into one, which is the same as larger patches.
        unit = self.processor.patch_size * self.processor.pooling_kernel_size
        joined = {"patch_size": unit, "pooling_kernel_size": 1} if "unified" in self.family else {}
        found = dict(self.processor(media, return_tensors="pt", **joined))
        first, *rest = text.split(token := "<|image|>")
        each = zip(found.pop("num_soft_tokens_per_image"), rest, strict=True)
        text = first + "".join(f"<|image>{token * int(n)}<image|>{after}" for n, after in each)
        ids = torch.tensor([self.tokenizer.encode(text)])
        types = (ids == self.model.config.image_token_id).int()
        return {**found, "input_ids": ids, "mm_token_type_ids": types}

    def prompt(self, inputs):
        """transformers' tokens, but with padding for a picture's, as Gemma itself looks them up."""
        ids = inputs["input_ids"][0]
        if self.maker != "qwen":
            ids = ids.masked_fill(ids == self.model.config.image_token_id, 0)
        return ids.tolist()


def as_published(folder, model_type):
    """transformers now saves these in another form than llama.cpp's converter knows."""
    tensors = {}
    for name, values in load_file(file := folder / "model.safetensors").items():
        if model_type == "qwen3_vl_moe" and ".mlp.experts." in name:
            values = values.transpose(1, 2).contiguous()
        elif model_type == "gemma3":
            name = name.replace("vision_tower.", "vision_tower.vision_model.")
        tensors[name] = values
    save_file(tensors, file, {"format": "pt"})
