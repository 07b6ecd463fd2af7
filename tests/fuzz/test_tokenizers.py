"""Any GGUF metadata is refused, or gives a tokenizer that takes any text."""

import struct

import pytest
from hypothesis import event, given
from hypothesis import strategies as st

from tests.fuzz.effort import examples
from tests.text.samples import from_gguf, plain
from tokenmill.chat import ChatFormat
from tokenmill.checkpoints.files import reading
from tokenmill.checkpoints.gguf.pre_tokenizers import PRE_TOKENIZERS
from tokenmill.errors import ModelError, RequestError
from tokenmill.text import Tokenizer

KINDS = ["gpt2", "llama", "gemma4", "bert", "t5"]
SIGNS = [*"ab1 ▁Ġ\n\0é\u0301🦩-]^\\", "##", "<s>", "<0x61>", "<0xFF>", "[CLS]", "<|im_end|>"]
words = st.lists(st.sampled_from(SIGNS), max_size=3).map("".join)
texts = st.lists(words | st.text(max_size=3), max_size=6).map("".join)
IDS = "bos eos eot unknown seperator padding fim_mid"
SWITCHES = "add_bos_token add_eos_token add_space_prefix normalizer.lowercase"


def keyed(model, tokens, **keys):
    keys |= {"model": model, "tokens": tokens}
    return {f"tokenizer.ggml.{key}": value for key, value in keys.items()}


@st.composite
def metadata(draw, model):
    tokens = draw(st.lists(words, max_size=12))

    def each(values):
        return st.lists(values, min_size=len(tokens), max_size=len(tokens))

    ids = st.integers(-1, max(len(tokens) - 1, 0))
    needed = {
        "pre": st.sampled_from(sorted(PRE_TOKENIZERS)),
        "merges": st.lists(st.tuples(*[st.sampled_from([*tokens, ""])] * 2).map(" ".join)),
        **{f"{name}_token_id": ids for name in IDS.split()},
    }
    optional = {
        "token_type": each(st.sampled_from([1, 1, 1, 1, *range(-1, 8)])),
        "scores": each(st.floats(width=32)),
        **dict.fromkeys(SWITCHES.split(), st.booleans()),
    }
    if model == "t5":
        optional["remove_extra_whitespaces"] = st.booleans()
        optional["precompiled_charsmap"] = st.lists(st.sampled_from([0, 0, 0, 4, 97, 255]))
    architecture = draw(st.sampled_from(["llama", "phi3", "smollm3", "bert"]))
    keys = draw(st.fixed_dictionaries(needed, optional=optional))
    return keyed(model, tokens, **keys) | {"general.architecture": architecture}


def check(metadata, text):
    try:
        with reading("the file"):
            tokenizer = from_gguf(metadata)
    except ModelError as error:
        event(f"refused: {str(error)[:50]}")
        return
    for special in True, False:
        tokens = tokenizer.encode(text, add_special=special, parse_special=special)
        assert all(0 <= token < tokenizer.vocab_size for token in tokens)
        tokenizer.decode(tokens)
    controls = {token["id"] for token in tokenizer.special.by_spelling.values()}
    assert controls.isdisjoint({*tokens} - {tokenizer._vocabulary.unknown})
    tokenizer.token_id(text)
    ChatFormat("{{ messages[0].content }}", tokenizer).turn([{"role": "user", "content": text}], {})


@pytest.mark.parametrize("model", KINDS)
def test_any_metadata_is_refused_or_takes_any_text(model):
    examples(40)(given(metadata(model), texts)(check))()


def test_a_special_token_must_be_among_the_ids():
    with pytest.raises(ModelError, match="special token 3 is not among"):
        from_gguf(keyed("llama", [*"abcd"], token_type=[1, 1, 1, 5], bos_token_id=3))


def test_wordpiece_without_an_unknown_token_is_refused():
    ids = dict.fromkeys(["bos_token_id", "seperator_token_id", "unknown_token_id"], -1)
    with pytest.raises(ModelError, match="no unknown token"):
        from_gguf(keyed("bert", [*"ab"], **ids))


def test_a_splitter_that_makes_the_library_panic_fails_only_the_request():
    vocabulary = from_gguf(keyed("llama", [*"abc"]))._vocabulary
    tokenizer = Tokenizer(vocabulary._replace(pre_tokenizer={"type": "FixedLength", "length": 0}))
    with pytest.raises(RequestError, match="tokenizer fails on this text"):
        plain(tokenizer, "a")


def charsmap(offset=256, value=0, texts=b"b\0"):
    """SentencePiece's trie of replacements, with one entry: for "a", what is at `value`."""
    units = [0] * 512
    units[ord("a")] = (offset ^ ord("a")) << 10 | 1 << 8 | ord("a")
    units[256] = 1 << 31 | value
    return struct.pack("<513I", 4 * len(units), *units) + texts


def unigram_with(table):
    return keyed("t5", ["▁", "a", "<unk>", "b"], precompiled_charsmap=list(table), eos_token_id=-1)


def test_a_table_of_replacements_is_applied():
    assert plain(from_gguf(unigram_with(charsmap())), "a") == [0, 3]


@pytest.mark.parametrize(
    "table",
    [
        *(b"\1", bytes(4), charsmap()[:99], charsmap(offset=512), charsmap(value=3)),
        *(charsmap(texts=b"\xff"), charsmap(value=1, texts="é\0".encode())),
    ],
    ids=range(7),
)
def test_a_table_on_which_the_library_would_panic_is_refused(table):
    with pytest.raises(ModelError, match="precompiled_charsmap"):
        from_gguf(unigram_with(table))


@examples(100)
@given(
    st.dictionaries(
        st.sampled_from([*range(8), *range(392, 396), *range(1028, 1032), 2052, 2053])
        | st.integers(0, 2053),
        st.integers(0, 255),
        max_size=3,
    ),
    texts,
)
def test_any_damage_to_a_table_is_refused_or_harmless(changes, text):
    table = [changes.get(at, byte) for at, byte in enumerate(charsmap())]
    check(unigram_with(table), "a" + text)


@pytest.mark.parametrize("model", ["llama", "bert", "t5"])
def test_pieces_that_would_take_cubic_time_are_refused(model):
    tokens = ["a" * length for length in range(1, 600)]
    with pytest.raises(ModelError, match="characters, and the limit is 512"):
        from_gguf(keyed(model, tokens))
