"""Whatever a model writes, in whatever pieces, is read into the same answer at a steady cost."""

import tracemalloc
from functools import partial

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.chat.families import TEMPLATES
from tests.chat.test_dialects import ARGUMENTS, BY_NAME, RICH, every_dialect, parse, written
from tests.fuzz.effort import examples
from tokenmill.chat import ReplyParser
from tokenmill.chat.parser import ContentStops
from tokenmill.chat.reasoning import WRAP_UP, find_tags
from tokenmill.chat.tools import Toolset
from tokenmill.text import StopMatcher

TOOLS = Toolset.read(RICH, "auto", True).allowed
SIGNS = [*' \n\t\xa0{}[]",:<>=\\é🦩\0', "word", "null", "None", "<response>", "</response>"]


def tags_of(family):
    return find_tags(TEMPLATES[family], lambda _: True)


def outputs(family):
    """Calls, markers and signs, whole or with a part cut out."""
    dialect, tags = BY_NAME[family], tags_of(family)
    calls = [written(family, ("search", ARGUMENTS)), written(family, ("add", {"a": 1, "b": 2}))]
    markers = [dialect.opener, *dialect.markers, dialect.content_start, WRAP_UP]
    markers += [tags.open, tags.close, tags.gap]
    whole, place = st.sampled_from(calls) | st.sampled_from(markers), st.integers(0, 400)

    def spliced(text, start, sign, end):
        return text[: start % (len(text) + 1)] + sign + text[end:]

    signs = st.sampled_from(SIGNS)
    fragments = whole | signs | st.builds(spliced, whole, place, st.just("") | signs, place)
    return st.lists(fragments, max_size=8).map("".join)


def parsers(family):
    return st.builds(
        partial(partial, ReplyParser, BY_NAME[family]),
        st.sampled_from([TOOLS, TOOLS, ()]),
        st.sampled_from([tags_of(family), None]),
        st.sampled_from(["before", "inside", "after"]),
        st.sampled_from(["auto", "none", "deepseek-legacy"]),
        structured=st.booleans(),
        resumed=st.booleans(),
        budgeted=st.booleans(),
        gap=st.sampled_from([None, "", "\n\n"]),
    )


def stopped(new_parser, stops, pieces):
    matcher = ContentStops(new_parser, StopMatcher(stops))
    return "".join(map(matcher.push, pieces)) + matcher.flush(), matcher.matched


@every_dialect
def test_any_split_of_any_output_gives_the_same_message_and_stop(family):
    stops = st.lists(st.sampled_from(SIGNS), min_size=1, max_size=2).map("".join)

    @examples(30)
    @given(outputs(family), parsers(family), st.lists(st.integers(0, 600)), st.lists(stops))
    def check(text, new_parser, cuts, stops):
        cuts = sorted(cut % (len(text) + 1) for cut in cuts)
        pieces = [text[a:b] for a, b in zip([0, *cuts], [*cuts, None], strict=True)]
        whole, (kept, stop) = parse(new_parser(), [text]), stopped(new_parser, stops, [text])
        for split in pieces, text:
            assert parse(new_parser(), split) == whole
            assert stopped(new_parser, stops, split) == (kept, stop)
        assert kept == text if stop is None else text.startswith(kept + stop)
        assert stop is None or stop in whole[1]

    check()


@every_dialect
@pytest.mark.parametrize("filler", " a")
def test_a_piece_costs_the_same_however_much_is_held_before_it(family, filler):
    """A parser that copies all that it holds, for each piece, takes quadratic time."""
    call, tags = written(family, ("search", {"q": "a", "limit": 1})), tags_of(family)
    for start in ["word", tags.open + "Hm", *(call[:end] for end in range(len(call) + 1))]:
        reader = ContentStops(partial(ReplyParser, BY_NAME[family], TOOLS, tags), StopMatcher("?"))
        reader.push(start)
        reader.push(filler * 20_000)
        reader.push(filler)
        tracemalloc.start()
        reader.push(filler)
        _, peak = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        assert peak < 10_000, start
