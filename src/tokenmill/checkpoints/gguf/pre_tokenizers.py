"""The byte-level tokenizers that a GGUF file only names, in tokenizer.ggml.pre."""

from typing import NamedTuple

from tokenmill.text.backend import Json


class PreTokenizer(NamedTuple):
    patterns: tuple[str, ...]
    """Regexes that are applied in turn, each to the pieces that the previous one gave."""
    whole_words: bool = False
    """Whether a piece that is in the vocabulary is one token, whatever the merges would give."""
    adds_bos: bool = False
    normalizer: Json | None = None


_SPACES = r"\s+(?!\S)|\s+"
_GPT2 = rf"'s|'t|'re|'ve|'m|'ll|'d| ?\p{{L}}+| ?\p{{N}}+| ?[^\s\p{{L}}\p{{N}}]+|{_SPACES}"
_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_WORD = rf"{_CONTRACTION}|{_LEAD}\p{{L}}+"
_CASED_WORD = f"{_LEAD}{_UPPER}*{_LOWER}+|{_LEAD}{_UPPER}+{_LOWER}*"
_REST = rf" ?[^\s\p{{L}}\p{{N}}]+[\r\n]*|\s*[\r\n]+|{_SPACES}"
_REST_WITH_SLASHES = rf" ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|\s*[\r\n]+|{_SPACES}"
_LLAMA3 = rf"{_WORD}|\p{{N}}{{1,3}}|{_REST}"
_QWEN2 = rf"{_WORD}|\p{{N}}|{_REST}"
_QWEN35 = (  # as Qwen2's, but a combining mark counts as a letter
    rf"{_CONTRACTION}|{_LEAD}[\p{{L}}\p{{M}}]+|\p{{N}}"
    rf"| ?[^\s\p{{L}}\p{{M}}\p{{N}}]+[\r\n]*|\s*[\r\n]+|{_SPACES}"
)
_TEKKEN = rf"{_CASED_WORD}|\p{{N}}|{_REST_WITH_SLASHES}"
_GPT4O = rf"(?:{_CASED_WORD}){_CONTRACTION}?|\p{{N}}{{1,3}}|{_REST_WITH_SLASHES}"
_DEEPSEEK3 = (
    r"\p{N}{1,3}",
    "[\u4e00-\u9fa5\u3040-\u30ff]+",  # Chinese characters and kana
    r"[!-/:-@\[-`{-~][A-Za-z]+"  # an ASCII sign, with the word after it
    r"|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+"
    rf"| ?[\p{{P}}\p{{S}}]+[\r\n]*|\s*[\r\n]+|{_SPACES}",
)

PRE_TOKENIZERS = {
    name: pre_tokenizer
    for names, pre_tokenizer in {
        "gpt-2 phi-2 mpt olmo roberta-bpe granite-docling": PreTokenizer((_GPT2,)),
        "smollm starcoder refact command-r codeshell exaone": PreTokenizer((r"\p{N}", _GPT2)),
        "llama-bpe llama3 llama-v3 falcon3 lfm2": PreTokenizer((_LLAMA3,), True, True),
        "smaug-bpe dbrx chatglm-bpe": PreTokenizer((_LLAMA3,)),
        "glm4 glm5": PreTokenizer((_LLAMA3,), True),
        "deepseek-v3 joyai-llm": PreTokenizer(_DEEPSEEK3),
        "qwen2 deepseek-r1-qwen": PreTokenizer((_QWEN2,), normalizer={"type": "NFC"}),
        "qwen35": PreTokenizer((_QWEN35,), normalizer={"type": "NFC"}),
        "stablelm2": PreTokenizer((_QWEN2,)),
        # The converter says pixtral for Tekken without a BOS, as in Nemotron-H.
        "tekken pixtral": PreTokenizer((_TEKKEN,), True, True),
        "gpt-4o llama4": PreTokenizer((_GPT4O,), True),
    }.items()
    for name in names.split()
}
