import io
import json
import random
from concurrent.futures import ThreadPoolExecutor, wait
from functools import cache

import pytest
import tokenizers
import transformers
from hypothesis import given
from tokenizers import AddedToken, normalizers, pre_tokenizers
from transformers.convert_slow_tokenizer import TikTokenConverter

from tests import tiny
from tests.text import samples
from tests.text.samples import from_gguf, ours, plain, seeded, sentencepiece, smol, texts
from tokenmill import budget
from tokenmill.errors import ModelError, RequestError
from tokenmill.text import Tokenizer
from tokenmill.text.chunks import _long_texts
from tokenmill.text.vocabulary import compile_vocabulary

GRANITE = "ibm-granite/granite-3.3-2b-instruct"


def wrapped(backend):
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend)


def edited(theirs, **model):
    spec = json.loads(theirs.backend_tokenizer.to_str())
    spec["model"] |= model
    return tokenizers.Tokenizer.from_str(json.dumps(spec))


def with_added_tokens():
    backend = tiny.byte_level_tokenizer()
    backend.normalizer = normalizers.Sequence([normalizers.NFC(), normalizers.Lowercase()])
    backend.add_special_tokens([AddedToken("<r>", rstrip=True), AddedToken("<l>", lstrip=True)])
    backend.add_tokens(
        [AddedToken("<Think>", normalized=False), "SKY BLUE", AddedToken("zz", single_word=True)]
    )
    return ours(wrapped(backend)), wrapped(backend)


def older_sentencepiece():
    backend = edited(sentencepiece()[1])
    backend.pre_tokenizer = None
    backend.normalizer = normalizers.Sequence(
        [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
    )
    return wrapped(backend)


def paired(theirs):
    return ours(theirs), theirs


PAIRS = {
    "smol": smol,
    "smol from gguf": lambda: (
        from_gguf(samples.byte_level_metadata(smol()[1], "smollm")),
        smol()[1],
    ),
    "added tokens": with_added_tokens,
    "sentencepiece": sentencepiece,
    "legacy sentencepiece": lambda: sentencepiece(legacy=True),
    "older sentencepiece": lambda: paired(older_sentencepiece()),
    "sentencepiece from gguf": lambda: (
        from_gguf(samples.sentencepiece_metadata()),
        older_sentencepiece(),
    ),
    "gemma": lambda: paired(samples.gemma()),
    "gemma 3 from gguf": lambda: (from_gguf(samples.gemma_metadata("llama")), samples.gemma()),
    "gemma 4 from gguf": lambda: (from_gguf(samples.gemma_metadata("gemma4")), samples.gemma()),
    "no byte fallback": lambda: paired(
        wrapped(edited(sentencepiece()[1], byte_fallback=False, unk_token="<unk>"))
    ),
}
pair = cache(lambda name: PAIRS[name]())


@pytest.mark.parametrize("name", PAIRS)
@seeded
@given(texts("<|im_end|>", "</s>", "<r>", "<l>", "<Think>", "Sky blue", "zz", "> <"))
def test_ids_equal_transformers(name, text):
    tokenizer, theirs = pair(name)
    assert tokenizer.encode(text, add_special=True, parse_special=True) == theirs.encode(text)


@pytest.mark.parametrize(
    "name", ["smol", "sentencepiece", "sentencepiece from gguf", "gemma 4 from gguf"]
)
@seeded
@given(texts("</s>", "<|im_end|>"))
def test_decoding_equals_transformers(name, text):
    tokenizer, theirs = pair(name)
    ids = theirs.encode(text)
    assert tokenizer.decode(ids) == theirs.decode(ids, skip_special_tokens=True)


@pytest.mark.parametrize("name", ["smol", "sentencepiece", "sentencepiece from gguf"])
@pytest.mark.parametrize("unit", [" ".join(samples.FRAGMENTS), "the", " ", "日本語"])
def test_long_texts_and_huge_words_equal_transformers(name, unit):
    tokenizer, theirs = pair(name)
    text = unit * (30_000 // len(unit))
    assert plain(tokenizer, text) == theirs.backend_tokenizer.encode(text, None, False, False).ids


@cache
def with_pre_tokenizer(pre):
    """Trained across word borders, so that a border in the wrong place changes the ids."""
    backend = tiny.byte_level_tokenizer()
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.pre_tokenizer = to_bytes
    trainer = tokenizers.trainers.BpeTrainer(
        special_tokens=tiny.SPECIAL_TOKENS,
        initial_alphabet=to_bytes.alphabet(),
        show_progress=False,
    )
    backend.train_from_iterator(
        [a + b for a in samples.FRAGMENTS for b in samples.FRAGMENTS], trainer
    )
    if pre == "llama-bpe":
        backend = edited(wrapped(backend), ignore_merges=True)
        split = pre_tokenizers.Split(tokenizers.Regex(TikTokenConverter().pattern), "isolated")
        backend.pre_tokenizer = pre_tokenizers.Sequence([split, to_bytes])
    else:
        family = {"gpt-2": "GPT2", "qwen2": "Qwen2", "qwen35": "Qwen3_5"}[pre]
        stages = getattr(transformers, f"{family}Tokenizer")().backend_tokenizer
        backend.normalizer, backend.pre_tokenizer = stages.normalizer, stages.pre_tokenizer
    return from_gguf(samples.byte_level_metadata(wrapped(backend), pre)), backend


@pytest.mark.parametrize("pre", ["gpt-2", "llama-bpe", "qwen2", "qwen35"])
@seeded
@given(texts())
def test_gguf_pre_tokenizers_equal_their_families_in_transformers(pre, text):
    tokenizer, theirs = with_pre_tokenizer(pre)
    assert plain(tokenizer, text) == theirs.encode(text).ids


@pytest.mark.parametrize("pre", ["gpt-2", "llama-bpe", "qwen35"])
def test_a_long_text_without_english_words_is_cut_between_its_own(pre, monkeypatch):
    monkeypatch.setattr("tokenmill.text.chunks._CHUNK", 7)
    tokenizer, theirs = with_pre_tokenizer(pre)
    fragments = [fragment for fragment in samples.FRAGMENTS if len(fragment) < 16]
    text = "".join(random.Random(0).choices(fragments, k=4000))
    assert plain(tokenizer, text) == theirs.encode(text).ids


@pytest.mark.parametrize("name", PAIRS)
def test_cutting_a_text_anywhere_keeps_its_ids(name, monkeypatch):
    monkeypatch.setattr("tokenmill.text.chunks._CHUNK", 7)
    tokenizer, theirs = pair(name)
    added = ["<|im_end|>", "</s>", "<r>", "<l>", "<Think>", "Sky blue", "zz", "> <"]
    text = "".join(random.Random(0).choices(samples.FRAGMENTS + 4 * added, k=1500))
    assert tokenizer.encode(text, add_special=True, parse_special=True) == theirs.encode(text)


@pytest.mark.parametrize("name", PAIRS)
def test_a_text_that_is_read_in_parts_has_the_ids_of_the_whole(name, monkeypatch):
    tokenizer = pair(name)[0]
    text = "".join(random.Random(0).choices([*samples.FRAGMENTS, "</s>", "<|im_end|>"], k=1500))
    text += "" if name != "sentencepiece from gguf" else "x" * 5000 + " a"  # no place to cut
    wanted, file = plain(tokenizer, text), io.StringIO(text)
    monkeypatch.setattr("tokenmill.text.chunks._CHUNK", 200)
    monkeypatch.setattr("tokenmill.text.chunks._LONGEST_CHUNK", 2000)
    first = next(parts := tokenizer.encode_stream(file.read))
    assert file.tell() < len(text)
    assert first + [token for part in parts for token in part] == wanted


@pytest.mark.parametrize("name", ["smol", "sentencepiece from gguf"])
def test_a_long_text_counts_against_the_memory_budget(name, monkeypatch):
    tokenizer = pair(name)[0]
    monkeypatch.setattr(budget.shared, "limit", budget.shared.used + (8 << 20))
    used = budget.shared.used
    assert plain(tokenizer, "the sky " * 10_000)
    for text in "the sky " * 100_000, "a" * 60_000:  # many tokens, and one huge word
        with pytest.raises(RequestError, match="tokenizing the text needs"):
            plain(tokenizer, text)
    assert budget.shared.used <= used


def test_a_long_text_waits_for_shorter_ones_and_not_for_longer():
    tokenizer, short, long = pair("smol")[0], "the sky " * 1000, "the sky " * 3000
    with ThreadPoolExecutor() as pool:
        with _long_texts.join(2 * len(short)):
            later, sooner = (pool.submit(plain, tokenizer, text) for text in (long, short))
            assert len(sooner.result(60)) == 2001
            assert not wait([later], 0.5).done
        assert len(later.result(60)) == 6001


def test_a_run_of_spaces_too_long_for_the_regex_engine_is_refused():
    with pytest.raises(RequestError, match="524,288 characters in a row"):
        plain(with_pre_tokenizer("llama-bpe")[0], " " * 20 * 2**19 + "x")


def test_gguf_splits_digits_before_spaces_for_smollm():
    assert plain(pair("smol from gguf")[0], "a  42") == [81, 256, 36, 34]


def test_tekken_takes_a_word_whole_and_splits_it_by_case():
    tokens = ["<unk>", "<s>", "</s>", *"HeloWrd12", "Hello", "World", "HelloWorld", "12"]
    metadata = {
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": "tekken",
        "tokenizer.ggml.tokens": tokens,
        "tokenizer.ggml.merges": ["1 2"],
        "tokenizer.ggml.bos_token_id": 1,
    }
    ids = from_gguf(metadata).encode("HelloWorld12", add_special=True, parse_special=False)
    assert [tokens[id] for id in ids] == ["<s>", "Hello", "World", "1", "2"]


@pytest.mark.parametrize(
    ("pre", "architecture", "pieces"),
    [
        ("gpt-4o", "gpt-oss", ["Ab", "Cd's", "123", "4"]),
        ("smaug-bpe", "smollm3", ["AbCd", "'s", "123", "4"]),
        ("smaug-bpe", "llama", [*"AbCd's1234"]),
    ],
)
def test_where_words_end_and_whether_they_skip_the_merges(pre, architecture, pieces):
    tokens = [*"AbCd's1234", "Ab", "Cd's", "AbCd", "'s", "123", "1234"]
    metadata = {
        "general.architecture": architecture,
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": pre,
        "tokenizer.ggml.tokens": tokens,
        "tokenizer.ggml.merges": [],
    }
    assert [tokens[id] for id in plain(from_gguf(metadata), "AbCd's1234")] == pieces


@pytest.mark.parametrize(("architecture", "text"), [("phi3", "Hi"), ("llama", "\nHi")])
def test_only_phi_3_swallows_the_spaces_after_a_control_token(architecture, text):
    tokenizer = from_gguf(samples.sentencepiece_metadata() | {"general.architecture": architecture})
    ids = tokenizer.encode("</s>\nHi", add_special=False, parse_special=True)
    assert tokenizer.decode(ids) == text


@pytest.mark.parametrize("repo", ["openai-community/gpt2", "HuggingFaceTB/SmolLM3-3B", GRANITE])
def test_published_tokenizers_equal_transformers(repo):
    tokenizer, theirs = paired(transformers.PreTrainedTokenizerFast.from_pretrained(repo))
    fragments = [*samples.FRAGMENTS, " Việt", theirs.eos_token or ""]
    text = "".join(random.Random(0).choices(fragments, k=3000))
    assert tokenizer.encode(text, add_special=True, parse_special=True) == theirs.encode(text)


def test_control_tokens_are_parsed_only_on_request():
    tokenizer = smol()[0]
    assert plain(tokenizer, "a<|im_end|>b") == [81, 44, 108, 306, 79, 486, 108, 46, 82]
    assert tokenizer.encode("a<|im_end|>b", add_special=False, parse_special=True) == [81, 2, 82]


def test_merges_cannot_spell_a_control_token():
    metadata = {
        "tokenizer.ggml.model": "llama",
        "tokenizer.ggml.tokens": ["<unk>", "<s>", "</s>", "▁", "<", "s", ">", "<s"],
    }
    assert plain(from_gguf(metadata), "<s>") == [3, 7, 6]


@pytest.mark.parametrize("text", ["Hi", "<s>Hi"])
def test_a_text_gets_exactly_one_bos(text):
    ids = sentencepiece()[0].encode(text, add_special=True, parse_special=True)
    assert ids[0] == 1 and ids.count(1) == 1


def test_the_settings_can_ask_for_a_bos():
    tokenizer = ours(
        wrapped(tiny.byte_level_tokenizer()), add_bos_token=True, bos_token="<|im_start|>"
    )
    assert tokenizer.encode("", add_special=True, parse_special=False) == [1]


def test_control_and_padding_tokens_have_no_bytes():
    tokenizer = smol()[0]
    assert tokenizer.vocab_size == 49152
    assert [tokenizer.token_bytes(id) for id in (2, 81, 49152, -1)] == [b"", b"a", b"", b""]


def test_a_lone_surrogate_is_refused():
    with pytest.raises(RequestError, match=r"U\+D83E"):
        plain(smol()[0], "a\ud83e")


def test_other_kinds_of_tokenizer_are_refused_by_name():
    with pytest.raises(ModelError, match="WordLevel"):
        compile_vocabulary({"model": {"type": "WordLevel", "vocab": {"a": 0}}})


def test_a_bracketed_token_can_be_kept_as_text():
    backend = tiny.byte_level_tokenizer()
    backend.add_tokens([AddedToken(text, normalized=False) for text in ("<think>", "the", "<x>")])
    tokenizer, text = ours(wrapped(backend)), "the<think><x>"
    ids = {token["id"] for token in tokenizer.bracketed.values()}
    assert tokenizer.encode_chat([text]) == backend.encode(text).ids
    tokens = tokenizer.encode_chat([text], frozenset({"<think>"}))
    assert tokenizer.decode(tokens) == text and ids & {*tokens} == {backend.token_to_id("<x>")}


def test_merges_cannot_spell_a_token_that_is_kept_as_text():
    metadata = {
        "tokenizer.ggml.model": "llama",
        "tokenizer.ggml.tokens": ["<unk>", "<s>", "</s>", "▁", "<", "x", ">", "<x", "<x>"],
        "tokenizer.ggml.token_type": [2, 3, 3, 1, 1, 1, 1, 1, 4],
    }
    tokenizer = from_gguf(metadata)
    assert tokenizer.encode_chat(["<x>"]) == [1, 8]
    assert tokenizer.encode_chat(["<x>"], frozenset({"<x>"})) == [1, 3, 7, 6]


@pytest.mark.parametrize("name", PAIRS)
@seeded
@given(texts("> <", "<unk>", "<Think>", "Sky blue"))
def test_a_partial_model_gives_the_ids_of_the_whole_one(name, text):
    samples.check_partial_model(pair(name)[0], text)


def test_threads_share_a_tokenizer_while_it_goes_from_partial_models_to_the_whole():
    tokenizer, theirs = Tokenizer(smol()[0]._vocabulary), smol()[1]
    given = ["".join(random.Random(n).choices(samples.FRAGMENTS, k=20)) for n in range(200)]
    with ThreadPoolExecutor(8) as pool:
        ids = list(pool.map(lambda text: plain(tokenizer, text), given))
    assert ids == [theirs.encode(text) for text in given]


def test_the_whole_model_is_built_only_once_there_has_been_much_text():
    tokenizer = Tokenizer(smol()[0]._vocabulary)
    assert plain(tokenizer, "Why is the sky blue?") == [4898, 314, 260, 6376, 4461, 47]
    assert tokenizer._model.whole is None
    for _ in range(300):
        assert plain(tokenizer, "Why is the sky blue?") == [4898, 314, 260, 6376, 4461, 47]
    assert tokenizer._model.whole is not None
