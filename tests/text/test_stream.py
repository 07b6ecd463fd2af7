from itertools import accumulate

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.text.samples import plain, seeded, sentencepiece, smol
from tokenmill.text import TextStream
from tokenmill.text.stops import StopMatcher

both = pytest.mark.parametrize("pair", [smol, sentencepiece])


class Pieces:
    """A tokenizer whose tokens are the given bytes."""

    dummy_space = False

    def __init__(self, pieces):
        self.token_bytes = pieces.__getitem__


def run(stream, tokens):
    """The ids and the text of each delta."""
    deltas = []
    for token in tokens:
        deltas.append(stream.push(token))
        if stream.stopped_by:
            break
    deltas.append(stream.finish())
    return [id for ids, _ in deltas for id in ids], [text for _, text in deltas]


def test_only_a_preserved_control_token_has_text():
    tokenizer = smol()[0]
    assert run(TextStream(tokenizer, preserved=[1]), [1, 2]) == ([1, 2], ["<|im_start|>", "", ""])


@both
def test_a_character_is_never_split(pair):
    tokenizer = pair()[0]
    tokens = plain(tokenizer, "🦩")
    ids, texts = run(TextStream(tokenizer, starts_text=True), tokens)
    assert len(tokens) > 1 and ids == tokens
    assert [text for text in texts if text] == ["🦩"]


def test_text_held_for_a_stop_is_released_at_the_end():
    tokenizer = smol()[0]
    tokens = plain(tokenizer, "red green")
    assert run(TextStream(tokenizer, ["green!"]), tokens) == (tokens, ["red", " ", "green"])


def test_a_stop_and_the_tokens_that_overlap_it_are_never_sent():
    tokenizer = smol()[0]
    stream = TextStream(tokenizer, ["green!"])
    ids, texts = run(stream, plain(tokenizer, "red green! blue"))
    assert (ids, "".join(texts), stream.stopped_by) == (plain(tokenizer, "red"), "red ", "green!")


@both
def test_a_completion_keeps_its_leading_space(pair):
    tokenizer = pair()[0]
    tokens = plain(tokenizer, "The sky is blue")[len(plain(tokenizer, "The sky is")) :]
    assert "".join(run(TextStream(tokenizer), tokens)[1]) == " blue"


def test_a_chat_answer_loses_only_the_dummy_space():
    for tokenizer in (smol()[0], sentencepiece()[0]):
        space = plain(tokenizer, " ")
        tokens = [2, *space, *space, *plain(tokenizer, "\n")[-1:]]
        text = "".join(run(TextStream(tokenizer, starts_text=True), tokens)[1])
        assert text == (" \n" if tokenizer.dummy_space else "  \n")


def test_bad_bytes_do_not_stall_and_a_last_fragment_is_replaced():
    stream = TextStream(Pieces([b"\x80", b"\xf0\x9f", b"a"]))
    assert run(stream, [0, 1, 2, 1]) == ([0, 1, 2, 1], ["\ufffd", "", "\ufffda", "", "\ufffd"])


bytes_of_text = st.sampled_from([b"a", b"a", b"b", b"b", b"\xc3", b"\xa9", "é".encode()])


@seeded
@given(
    st.lists(st.lists(bytes_of_text, max_size=3).map(b"".join), max_size=12),
    st.lists(st.text("abé", min_size=1, max_size=4), max_size=4),
)
def test_streaming_equals_cutting_the_whole_text(pieces, stops):
    whole = b"".join(pieces).decode(errors="replace")
    matches = [(whole.find(s) + len(s), whole.find(s), s) for s in stops if s in whole]
    _, start, stop = min(matches, default=(0, len(whole), None))
    ends = [len(data.decode(errors="replace")) for data in accumulate(pieces)]

    stream = TextStream(Pieces(pieces), stops)
    ids, texts = run(stream, range(len(pieces)))
    assert ("".join(texts), stream.stopped_by) == (whole[:start], stop)
    assert ids == [id for id, end in enumerate(ends) if end <= start]


@seeded
@given(st.text("abc", max_size=20), st.lists(st.text("ab", min_size=2, max_size=6), max_size=4))
def test_only_what_could_still_match_is_held(text, stops):
    matcher, released = StopMatcher(stops), ""
    for end in range(1, len(text) + 1):
        released += matcher.push(text[end - 1])
        if matcher.matched:
            break
        starts = [at for at in range(end) if any(s.startswith(text[at:end]) for s in stops)]
        assert released == text[: min(starts, default=end)]


def test_long_and_many_stops_that_nearly_match():
    # A matcher that rescans what it holds, or tries each stop, needs billions of steps here.
    stops = ["a" * 50_000 + "b", *(f"a{number}" for number in range(20_000))]
    stream = TextStream(Pieces([b"a", b"b"]), stops)
    ids, texts = run(stream, [0] * 100_000 + [1])
    assert (len(ids), "".join(texts), stream.stopped_by) == (50_000, "a" * 50_000, stops[0])


def test_copies_of_a_matcher_follow_their_own_texts():
    first = StopMatcher(["abcd", "bx"])
    second = first.copy()
    assert (first.push("abc"), second.push("ab")) == ("", "")
    assert (second.push("x"), second.matched, first.matched) == ("a", "bx", None)
    assert (first.push("d"), first.matched) == ("", "abcd")
