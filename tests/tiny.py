"""Tiny random Llama checkpoints, written by transformers and by the gguf package."""

import io
from functools import cache
from pathlib import Path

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
    from benchmarks import to_gguf

    usual, arrays = to_gguf.convert(Path(folder))
    arrays = {name: a for name, a in (arrays | (tensors or {})).items() if a is not None}
    split = {"split_max_tensors": split_max_tensors}
    return to_gguf.write(Path(path), usual | (metadata or {}), arrays, type, **split)


@cache
def sentencepiece_model(**options):
    import sentencepiece

    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(CORPUS),
        model_writer=model,
        hard_vocab_limit=False,
        minloglevel=2,
        **options,
    )
    return model.getvalue()
