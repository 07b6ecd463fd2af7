"""Tiny random Llama checkpoints, written by transformers and by the gguf package."""

import json
from pathlib import Path

import gguf
import numpy as np
import tokenizers
from tokenizers import decoders, pre_tokenizers

SPECIAL_TOKENS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]  # ids 0, 1 and 2
CHATML = (
    "{% for message in messages %}"
    "{{ '<|im_start|>' + message['role'] + '\n' + message['content'] + '<|im_end|>\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}"
)
CORPUS = [
    "Once upon a time the user asked the assistant, and the system said: be brief.",
    "The sky is blue, the grass is green and the rose is red. Hi there, hello world!",
    "def mill(tokens):\n    return [token for token in tokens if token]  # 42 café\n\n",
]
CONFIG = {
    "vocab_size": 384,
    "hidden_size": 64,
    "intermediate_size": 160,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
    "rms_norm_eps": 1e-5,
    "tie_word_embeddings": False,
    "initializer_range": 0.1,  # large enough that attention and the MLP shape the logits
    "bos_token_id": 1,
    "eos_token_id": 2,
}


def byte_level_tokenizer(vocab_size=CONFIG["vocab_size"]):
    """A trained BPE with SmolLM's pre-tokenizer."""
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Digits(individual_digits=True),
            pre_tokenizers.ByteLevel(add_prefix_space=False),
        ]
    )
    tokenizer.decoder = decoders.ByteLevel()
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=vocab_size,
        special_tokens=SPECIAL_TOKENS,
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator(CORPUS, trainer)
    return tokenizer


def write_folder(path, *, dtype="float32", max_shard_size="1GB", **config_overrides):
    import torch
    import transformers

    config = transformers.LlamaConfig(**CONFIG | config_overrides)
    torch.manual_seed(0)
    model = transformers.LlamaForCausalLM(config)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            # Norms start as ones and biases as zeros, which would hide their being ignored.
            if "norm" in name:
                parameter.uniform_(0.5, 1.5)
            elif name.endswith("bias"):
                parameter.normal_(std=0.1)
    model.to(getattr(torch, dtype)).save_pretrained(path, max_shard_size=max_shard_size)
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=byte_level_tokenizer(config.vocab_size),
        bos_token="<|im_start|>",
        eos_token="<|im_end|>",
        chat_template=CHATML,
    ).save_pretrained(path)
    return Path(path)


def write_gguf(folder, path, type="F32", *, metadata=None, tensors=None, split_max_tensors=0):
    """Convert a float32 or float16 folder. Returns the file to open: the first, if split.

    `metadata` and `tensors` add or replace entries by their GGUF names; None removes one.
    """
    from safetensors.numpy import load_file

    folder = Path(folder)
    config = json.loads((folder / "config.json").read_text())
    writer = gguf.GGUFWriter(path, "llama", split_max_tensors=split_max_tensors)
    for key, value in (_metadata(folder, config) | (metadata or {})).items():
        if value is not None:
            writer.add_key_value(key, value, _value_type(value))

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    heads = {"q_proj": config["num_attention_heads"], "k_proj": config["num_key_value_heads"]}
    arrays = {}
    for shard in sorted(folder.glob("*.safetensors")):
        for name, array in load_file(shard).items():
            if count := heads.get(name.split(".")[-2]):  # GGUF rotates adjacent pairs, not halves
                halves = array.reshape(count, 2, -1, *array.shape[1:])
                array = halves.swapaxes(1, 2).reshape(array.shape)
            arrays[names.get_name(name, try_suffixes=(".weight", ".bias"))] = array
    for name, array in (arrays | (tensors or {})).items():
        if array is not None:
            stored = gguf.GGMLQuantizationType[type if array.ndim == 2 else "F32"]
            writer.add_tensor(
                name, gguf.quantize(array.astype(np.float32), stored), raw_dtype=stored
            )
    first = writer.format_shard_names(Path(path))[0]
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return first


def _value_type(value):
    plain = type(value) is int and value >= 0  # llama.cpp wants counts and ids unsigned
    return gguf.GGUFValueType.UINT32 if plain else gguf.GGUFValueType.get_type(value)


def _metadata(folder, config):
    model = json.loads((folder / "tokenizer.json").read_text(encoding="utf-8"))["model"]
    tokens = sorted(model["vocab"], key=model["vocab"].get)
    kinds = [
        gguf.TokenType.CONTROL if t in SPECIAL_TOKENS else gguf.TokenType.NORMAL for t in tokens
    ]
    padding = [f"[PAD{index}]" for index in range(len(tokens), config["vocab_size"])]
    rope = config["rope_parameters"]
    assert rope["rope_type"] == "default", "pass a RoPE scaling as metadata or tensors"
    eos = config["eos_token_id"]
    return {
        "llama.block_count": config["num_hidden_layers"],
        "llama.context_length": config["max_position_embeddings"],
        "llama.embedding_length": config["hidden_size"],
        "llama.feed_forward_length": config["intermediate_size"],
        "llama.attention.head_count": config["num_attention_heads"],
        "llama.attention.head_count_kv": config["num_key_value_heads"],
        "llama.attention.key_length": config["head_dim"],
        "llama.attention.value_length": config["head_dim"],
        "llama.attention.layer_norm_rms_epsilon": config["rms_norm_eps"],
        "llama.rope.dimension_count": config["head_dim"],
        "llama.rope.freq_base": float(rope["rope_theta"]),
        "llama.vocab_size": config["vocab_size"],
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": "smollm",
        "tokenizer.ggml.tokens": tokens + padding,
        "tokenizer.ggml.token_type": [*map(int, kinds + [gguf.TokenType.UNUSED] * len(padding))],
        "tokenizer.ggml.merges": [" ".join(pair) for pair in model["merges"]],
        "tokenizer.ggml.bos_token_id": config["bos_token_id"],
        "tokenizer.ggml.eos_token_id": eos[0] if isinstance(eos, list) else eos,
        "tokenizer.ggml.add_bos_token": False,
        "tokenizer.chat_template": CHATML,
    }
