"""Tiny random models that see or hear, written by transformers, and what it makes of a prompt."""

import json

import gguf
import numpy as np
import tokenizers
import torch
import transformers
from safetensors.numpy import load_file

from tests import tiny
from tests.models import families

_CONTROLS = [
    *("<image>", "<fake_token_around_image>", "<global-img>", "<end_of_utterance>"),
    *(f"<row_{row}_col_{column}>" for row in (1, 2, 3) for column in (1, 2, 3)),
    *("<|image_pad|>", "<|vision_start|>", "<|vision_end|>"),
    *("<|AUDIO|>", "<|audio_bos|>", "<|audio_eos|>"),
    *("<start_of_image>", "<image_soft_token>", "<end_of_image>"),
    *("<|image>", "<|image|>", "<image|>"),
]
_VOCABULARY = 416
_TOWER = {"hidden_size": 48, "intermediate_size": 80, "initializer_range": 0.1}
_COLOURS = {"image_mean": [0.4, 0.5, 0.6], "image_std": [0.3, 0.4, 0.5]}
QWEN_WRITES = "<|vision_start|><|image_pad|><|vision_end|>"
_WRITES = {
    "smolvlm": "<image>",
    "qwen3_5": QWEN_WRITES,
    "qwen2_audio": "<|audio_bos|><|AUDIO|><|audio_eos|>",
}


def template(family, writes=None):
    return (
        "{% for m in messages %}<|im_start|>{{ m.role }}\n"
        "{% if m.content is string %}{{ m.content }}{% else %}{% for part in m.content %}"
        "{% if part.type == 'text' %}{{ part.text }}"
        "{% elif m.role != 'system' %}Look: " + (writes or _WRITES[family]) + "{% endif %}"
        "{% endfor %}{% endif %}<|im_end|>\n{% endfor %}"
        "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
    )


class Reference:
    writes = None
    """What the template writes for an item, in a subclass with families of its own."""

    def __init__(self, family, folder):
        self.family, self.folder = family, folder
        self.kind = "audio" if family == "qwen2_audio" else "image"
        bpe = json.loads(tiny.byte_level_tokenizer().to_str())
        known = bpe["model"]["vocab"]  # GGUF's converter looks for control tokens only there
        known |= {token: id for id, token in enumerate(_CONTROLS, len(known))}
        if "ĠĊ" not in known:  # It joins a template's space with a newline that a processor adds.
            known["ĠĊ"] = len(known)
            bpe["model"]["merges"].append(["Ġ", "Ċ"])
        self.tokenizer = transformers.PreTrainedTokenizerFast(
            tokenizer_object=tokenizers.Tokenizer.from_str(json.dumps(bpe)),
            bos_token="<|im_start|>",
            eos_token="<|im_end|>",
            chat_template=template(family, self.writes),
        )
        self.tokenizer.add_special_tokens({"additional_special_tokens": _CONTROLS})
        torch.manual_seed(0)
        model, self.processor = self.build(self.tokenizer.convert_tokens_to_ids)
        self.model = families.randomize(model).eval()
        for part in self.model, self.tokenizer, self.processor:
            part.save_pretrained(folder)

    def build(self, id):
        return getattr(self, f"_{self.family}")(id)

    def _text(self, family, **changes):
        return families.given(family, vocab_size=_VOCABULARY, **changes)

    def _smolvlm(self, id):
        shapes = {"image_size": 32, "patch_size": 4, "num_attention_heads": 2}
        config = transformers.Idefics3Config(
            text_config=self._text("llama"),
            vision_config={**_TOWER, **shapes, "num_hidden_layers": 2},
            image_token_id=id("<image>"),
            pad_token_id=0,
            initializer_range=0.1,
        )
        pictures = transformers.Idefics3ImageProcessorPil(
            size={"longest_edge": 96}, max_image_size={"longest_edge": 32}, **_COLOURS
        )
        processor = transformers.Idefics3Processor(
            pictures, self.tokenizer, 16, template(self.family)
        )
        return transformers.Idefics3ForConditionalGeneration(config), processor

    def _qwen3_5(self, id):
        shapes = {"depth": 2, "num_heads": 2, "patch_size": 4, "num_position_embeddings": 25}
        config = transformers.Qwen3_5Config(
            text_config=self._text("qwen3_5"),
            vision_config={**_TOWER, **shapes, "out_hidden_size": 64},
            image_token_id=id("<|image_pad|>"),
        )
        return transformers.Qwen3_5ForConditionalGeneration(config), self._qwen_processor(4, 2)

    def _qwen_processor(self, patch, merge):
        size = {"shortest_edge": 16 * 16, "longest_edge": 80 * 80}
        return transformers.Qwen2VLImageProcessorPil(
            size=size, patch_size=patch, merge_size=merge, **_COLOURS
        )

    def _qwen2_audio(self, id):
        shapes = {"d_model": 64, "encoder_ffn_dim": 80, "encoder_attention_heads": 2}
        config = transformers.Qwen2AudioConfig(
            text_config=self._text("qwen2"),
            audio_config={
                **shapes,
                "encoder_layers": 3,
                "max_source_positions": 100,
                "initializer_range": 0.1,
            },
            audio_token_index=id("<|AUDIO|>"),
        )
        features = transformers.WhisperFeatureExtractor(128, chunk_length=2)
        processor = transformers.Qwen2AudioProcessor(
            features, self.tokenizer, template(self.family)
        )
        return transformers.Qwen2AudioForConditionalGeneration(config), processor

    def inputs(self, messages, media):
        text = self.tokenizer.apply_chat_template(
            messages, tokenize=False, add_generation_prompt=True
        )
        if self.family == "smolvlm":
            return self.processor(text=text, images=[media], return_tensors="pt")
        if self.family == "qwen2_audio":
            samples = [samples for samples, _ in media]
            return self.processor(text=text, audio=samples, return_tensors="pt")
        # Qwen3.5's own processor also takes video, for which it needs torchvision.
        found = self.processor(media, return_tensors="pt")
        first, *rest = text.split(pad := "<|image_pad|>")
        counts = (found.image_grid_thw.prod(1) // self.processor.merge_size**2).tolist()
        text = first + "".join(pad * n + after for n, after in zip(counts, rest, strict=True))
        ids = torch.tensor([self.tokenizer.encode(text)])
        types = (ids == self.model.config.image_token_id).int()
        return {**found, "input_ids": ids, "mm_token_type_ids": types}

    def write_projector(self, path):
        """As llama.cpp's converter does, with the names from the gguf package's own table."""
        writer = gguf.GGUFWriter(path, "clip")
        names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.MMPROJ, 3)
        for name, values in load_file(self.folder / "model.safetensors").items():
            name = name.replace("model.visual.", "visual.").replace("model.audio_", "audio_")
            name = name.removeprefix("model.") if "multi_modal" in name else name
            name = name.replace("multi_modal", "audio.multi_modal")
            if name == "visual.patch_embed.proj.weight":
                writer.add_tensor("v.patch_embd.weight", values[:, :, 0].copy())
                writer.add_tensor("v.patch_embd.weight.1", values[:, :, 1].copy())
            elif name.startswith("visual.merger."):
                part, end = name.split(".")[2:]
                own = {"norm": "v.post_ln", "linear_fc1": "mm.0", "linear_fc2": "mm.2"}[part]
                writer.add_tensor(f"{own}.{end}", values)
            elif own := names.get_name(name, (".weight", ".bias")):
                column = "conv" in name and values.ndim == 1
                writer.add_tensor(own, values[:, None] if column else values)
        for key, value in self._metadata().items():
            writer.add_key_value(f"clip.{key}", value, gguf.GGUFValueType.get_type(value))
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
        return path

    def _metadata(self):
        shared = {"feed_forward_length": 80, "block_count": 2, "attention.head_count": 2}
        if self.kind == "audio":
            own = {**shared, "block_count": 3, "embedding_length": 64, "num_mel_bins": 128}
            return {"projector_type": "qwen2a"} | {f"audio.{k}": v for k, v in own.items()}
        own = {**shared, **_COLOURS, "embedding_length": 48, "projection_dim": 64, "patch_size": 4}
        own["attention.layer_norm_epsilon"] = 1e-6
        if self.family == "smolvlm":
            type = "idefics3"
            own |= {"image_size": 32, "preproc_image_size": 96, "projector.scale_factor": 2}
        else:
            type = "qwen3vl_merger"
            own |= {"image_min_pixels": 16 * 16, "image_max_pixels": 80 * 80}
        vision = {f"vision.{key}": value for key, value in own.items()}
        return {"projector_type": type, "use_gelu": True, **vision}


def assert_same_logprobs(answer, model, inputs, tolerance):
    """Those of the likeliest tokens at each step, when transformers is given the same answer."""
    inputs, written = dict(inputs), torch.tensor([answer.token_ids[:-1]], dtype=torch.long)
    inputs["input_ids"] = torch.hstack([inputs["input_ids"], written])
    for name, fill in ("attention_mask", 1), ("mm_token_type_ids", 0), ("token_type_ids", 0):
        if name in inputs:
            inputs[name] = torch.hstack([inputs[name], torch.full_like(written, fill)])
    with torch.no_grad():
        rows = model(**inputs).logits[0, -len(answer.token_ids) :].log_softmax(-1).numpy()
    for step, row in zip(answer.logprobs, rows, strict=True):
        ids, ours = zip(*((top.id, top.logprob) for top in step.top), strict=True)
        np.testing.assert_allclose(ours, row[list(ids)], atol=tolerance)
