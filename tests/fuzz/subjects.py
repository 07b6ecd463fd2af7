"""A tiny model of every kind and in every format, each in a folder as `trials` wants it."""

import shutil
from functools import partial

import tokenizers
import transformers

from tests import tiny
from tests.adapters import trained
from tests.media import towers, vision
from tests.models import encoders, families


def decoder(family, path):
    families.write_folder(path / "model", family)


def encoder(family, path):
    kind = "AutoModelForSeq2SeqLM" if family in encoders.PAIRS else "AutoModel"
    encoders.save(encoders.model(family, kind), path / "model")


def reranker(path):
    made = encoders.model("bert", "AutoModelForSequenceClassification", num_labels=1)
    encoders.save(made, path / "model")


def sentences(path):
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer import modules

    encoder("bert", path)
    steps = modules.Transformer(str(path / "model")), modules.Pooling(64), modules.Dense(64, 32)
    SentenceTransformer(modules=steps).save(str(path / "model"), create_model_card=False)


def whisper(path):
    tokenizer = tokenizers.Tokenizer.from_str(encoders.byte_level().to_str())
    names = "endoftext startoftranscript en translate transcribe startofprev notimestamps"
    tokenizer.add_special_tokens([f"<|{name}|>" for name in names.split()])
    end = tokenizer.token_to_id("<|endoftext|>")
    config = transformers.WhisperConfig(
        **{k: v for k, v in encoders.PAIRS["bart"].items() if "coder" in k or k == "d_model"},
        **dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id"), end),
        decoder_start_token_id=end + 1,
        vocab_size=end + 64,
        max_source_positions=50,
        max_target_positions=32,
        begin_suppress_tokens=[end],
    )
    transformers.WhisperForConditionalGeneration(config).save_pretrained(path / "model")
    tokenizer.save(str(path / "model" / "tokenizer.json"))


def tower(family, path):
    return towers.Reference(family, path / "model")


def seeing(name, path):
    vision.Seeing(name.replace("-", " "), path / "model")


def projector(family, path):
    tower(family, path).write_projector(path / "mmproj.gguf")


def adapter(family, path, as_gguf=False):
    decoder(family, path)
    trained.write_peft(path / "model", path / "lora")
    if as_gguf:
        trained.write_gguf(path / "model", path / "lora", path / "lora.gguf")
        shutil.rmtree(path / "lora")


def gguf(write_folder, convert, family, path):
    write_folder(family, path)
    convert(path / "model", path / "model.gguf", "Q8_0")
    shutil.rmtree(path / "model")


_TOWERS = "smolvlm", "qwen3_5", "qwen2_audio"
SUBJECTS = {
    f"{kind}-{family}": partial(write, family)
    for kind, write, of in [
        ("decoder", decoder, families.FAMILIES),
        ("gguf", partial(gguf, decoder, tiny.write_gguf), families.WITH_GGUF),
        ("encoder", encoder, encoders.ENCODERS | encoders.PAIRS),
        (
            "gguf",
            partial(gguf, encoder, encoders.write_gguf),
            ("bert", "xlm-roberta", "nomic_bert"),
        ),
        ("tower", tower, _TOWERS),
        ("tower", seeing, ("gemma3", "gemma4", "gemma4-unified", "qwen3_vl")),
        ("projector", projector, _TOWERS),
        ("peft", adapter, ("llama", "gpt2", "qwen3_5")),
        ("lora", partial(adapter, as_gguf=True), ("llama", "qwen3_5")),
    ]
    for family in of
} | {"reranker": reranker, "sentences": sentences, "whisper": whisper}
