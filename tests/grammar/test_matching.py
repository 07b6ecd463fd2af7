"""Regexes, choices, composed parts and triggers, over each kind of tokenizer."""

import gc
import itertools
import json
import subprocess
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from tests.grammar.matching import Bench, small, smol
from tests.grammar.schemas import record
from tests.text import samples
from tokenmill.engine.grammar import (
    SPACE,
    Compiler,
    Either,
    Gbnf,
    Grammar,
    Json,
    Marker,
    Repeat,
    Seq,
    Text,
    Until,
    lazy,
)
from tokenmill.errors import RequestError

MARKERS = ("<call>", "</call>", "<think>", "</think>")
ARGUMENTS = Json(record(n={"type": "integer"}))
CALL = Seq(Marker("<call>"), SPACE, ARGUMENTS, SPACE, Marker("</call>"))
GOOD, BAD = '<call>\n{"n": 1}\n</call>', '<call>{"n": "one"}</call>'


@pytest.fixture(params=["special", "added", "text"])
def bench(request):
    """Markers as control tokens, as added tokens and as plain text."""
    return smol() if request.param == "text" else small(**{request.param: MARKERS})


def test_regex_and_choices():
    grammar = Grammar.regex(r"\d{2}/[a-z]+s")
    assert smol().accepts(grammar, "12/cats")
    assert not any(smol().accepts(grammar, text) for text in ["12/cat", "١٢/cats", " 12/cats"])
    choices = ["yes", "yes, (a|b)*", 'é"\\\n\x7f', ""]
    rng = np.random.default_rng(0)
    assert all(smol().accepts(Grammar.choices(choices), choice) for choice in choices)
    assert {smol().sample(Grammar.choices(choices), rng) for _ in range(20)} <= {*choices}


@pytest.mark.parametrize(
    ("make", "given", "cause"),
    [
        (Grammar.regex, "(a", "unclosed group"),
        (Grammar.regex, "a\\", "lone backslash"),
        (Grammar.regex, r"(a)\1", "backreferences"),
        (Grammar.regex, "(?=a)", "look-around"),
        (Grammar.regex, "((a{999}){999}){999}", "demands over"),
        (Grammar.regex, "(" * 5000 + ")" * 5000, "nested"),
        (Grammar.regex, r"[^\s\S]", "no text"),
        (Grammar.regex, "a?" * 9000, "longer than"),
        (Grammar.choices, ["word"] * 60_000, "too long"),
        (Grammar.choices, [], "one or more strings"),
        (Grammar.choices, "yes", "one or more strings"),
        (Grammar.choices, ["a", 1], "one or more strings"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_bad_regexes_and_choices(make, given, cause):
    with pytest.raises(RequestError, match=cause):
        small().matcher(make(given))


@pytest.mark.parametrize("source", ["folder", "gguf"])
def test_sentencepiece_adds_no_space_and_falls_back_to_bytes(source):
    metadata = samples.sentencepiece_metadata()
    tokenizer = samples.from_gguf(metadata) if source == "gguf" else samples.sentencepiece()[0]
    bench, rng = Bench(tokenizer), np.random.default_rng(0)
    for text in ["the sky is blue 🦩", " the  sky", "a▁b"]:
        matcher, tokens = bench.matcher(Grammar.choices([text])), []
        while not matcher.done:
            tokens.append(int(rng.choice(bench.allowed(matcher))))
            matcher.accept(tokens[-1])
        assert b"".join(map(tokenizer.token_bytes, tokens)).decode() == text


def test_end_tokens_control_tokens_and_padding():
    plain = small().encode("a")[0]  # an end token need not be a control token
    bench = Bench(small().tokenizer, ends=(2, 0, plain), padding=50)
    matcher = bench.matcher(Grammar.regex("(?s).+"))
    first = {*bench.allowed(matcher)}
    assert max(first) < bench.tokenizer.vocab_size
    assert not first & {0, 1, 2, plain}
    matcher.accept(bench.encode("b")[0])
    assert {*bench.allowed(matcher)} == first | {0, 2, plain}
    assert {token for token in range(bench.size) if matcher.allows(token)} == first | {0, 2, plain}
    matcher.accept(0)
    assert matcher.done
    assert {*bench.allowed(matcher)} == {0, 2, plain}


def test_forced_text_comes_in_its_usual_tokens():
    matcher = smol().matcher(Grammar.regex(r"The answer is: \d"))
    forced = matcher.forced()
    assert forced[:4] == smol().encode("The answer is:")
    for token in forced:
        assert [*smol().allowed(matcher)] == [token]
        matcher.accept(token)
    with pytest.raises(RequestError, match="cannot be followed"):
        matcher.accept(smol().encode("x")[0])


def test_matchers_are_independent_across_threads():
    grammar = Grammar(ARGUMENTS)

    def run(seed):
        return smol().sample(grammar, np.random.default_rng(seed))

    with ThreadPoolExecutor(4) as pool:
        assert [*pool.map(run, range(12))] == [*map(run, range(12))]


def test_calls_among_free_text(bench):
    body = Seq(*CALL.parts[1:])
    grammar = Grammar(Seq(Repeat(Seq(Until("<call>"), body)), Text(("<call>",))))
    for text in ["", "a <cal b", f"See <<{GOOD} and{GOOD}."]:
        assert bench.accepts(grammar, text)
    for text in [BAD, "a<call>", f"{GOOD}{BAD}"]:
        assert not bench.accepts(grammar, text)


def test_until_a_marker_of_text_and_tokens(bench):
    grammar = Grammar(Seq(Until("\n</call>!", avoid=("<think>",)), "x"))
    assert bench.accepts(grammar, "a\n\n</call>!x")
    assert not bench.accepts(grammar, "a<think>\n</call>!x")
    assert not bench.accepts(grammar, "a\n</call>!y\n</call>!x")


def test_literals_that_begin_alike_and_two_grammars():
    grammar = Grammar(Either(Seq("\n", Json({"const": "<"})), Seq('\n"x', ARGUMENTS)))
    assert small().accepts(grammar, '\n"x{"n":1}')
    tags = Grammar(Seq(Repeat(Seq("\n<a>", ARGUMENTS)), SPACE, "\n</b>"))
    assert small().accepts(tags, '\n<a>{"n":1}\n</b>')
    both = Grammar(Seq(Gbnf("root ::= [a-z]+"), Gbnf('root ::= "s" | "(" root ")"')))
    assert small().accepts(both, "cats")


@pytest.mark.parametrize("opened", [True, False])
def test_a_schema_binds_after_the_reasoning(bench, opened):
    grammar = Grammar(ARGUMENTS).after_reasoning("<think>", "</think>", opened=opened)
    start = "" if opened else "<think>"
    assert bench.accepts(grammar, start + 'so {"n": x</think>\n\n{"n": 1}')
    assert not bench.accepts(grammar, start + "so")
    assert not bench.accepts(grammar, start + "so</think>It is 1")
    assert bench.accepts(grammar, '{"n": 1}') != opened


@pytest.mark.parametrize("opened", [True, False])
def test_no_trigger_counts_in_the_reasoning(bench, opened):
    grammar = Grammar(CALL).lazy(["<call>"]).after_reasoning("<think>", "</think>", opened=opened)
    thought = ("" if opened else "<think>") + f"{BAD}</think>"
    assert bench.accepts(grammar, thought + GOOD)
    assert not bench.accepts(grammar, thought + BAD)
    assert bench.accepts(grammar, BAD) == opened


def test_a_lazy_grammar_is_free_until_its_word(bench):
    grammar = Grammar.gbnf('root ::= "<call>" [0-9]+ "."').lazy([{"type": 1, "value": "<call>"}])
    assert bench.after(grammar, "Any <cal text").mask() is None
    assert bench.accepts(grammar, "Any text")
    assert bench.after(grammar, "So <call>12.").done
    assert not bench.accepts(grammar, "So <call>")
    assert not bench.accepts(grammar, "So <call>x.")


def test_no_token_runs_through_a_trigger_into_refused_text():
    grammar = Grammar.gbnf('root ::= "<call>" "\\n" [0-9]').lazy(["<call>"])
    matcher = smol().after(grammar, "So <call")
    through = {text for t in smol().allowed(matcher) if (text := smol().spell([t]))[:1] == ">"}
    assert through == {">"}
    inside = Grammar.gbnf('root ::= "{" [0-9]').lazy(["{"])
    assert smol().accepts(inside, "a {1")
    assert not smol().matcher(inside).allows(*smol().encode(' {"'))


@pytest.mark.parametrize(
    ("trigger", "woken", "asleep"),
    [
        ({"type": 0, "value": "", "token": 1}, "a<|im_start|>", "a<"),
        ({"type": 2, "value": r"n[o0]w: (go)"}, "go now: go", "go now go"),
        ({"type": 2, "value": "go$"}, "a go", "a g"),
        ({"type": 3, "value": r"\s*(go)"}, "  go", "a go"),
    ],
)
def test_each_kind_of_trigger(trigger, woken, asleep):
    grammar = Grammar.gbnf('root ::= ("go" | "<|im_start|>") [0-9]').lazy([trigger])
    assert smol().accepts(grammar, woken + "1")
    assert not smol().accepts(grammar, woken + " x")
    assert smol().accepts(grammar, asleep + " x")


@pytest.mark.parametrize(
    ("triggers", "text", "cause"),
    [
        ([], "", "needs 1 to"),
        ("go", "", "must be a list"),
        ([""], "", "1 to 4096 characters"),
        ([{"type": 4, "value": "go"}], "", "type must be"),
        ([{"type": 0, "value": "go"}], "", "needs its id"),
        ([{"type": 0, "token": 10**12}], "", "cannot begin with"),
        (["stop"], "", "cannot begin with 'stop'"),
        ([{"type": 2, "value": "("}], "", "is invalid"),
        ([{"type": 2, "value": "stop"}], "a stop", "woke the grammar"),
        ([{"type": 3, "value": "(a|aa)+[bc]"}], "a" * 80, "too long to match"),
    ],
)
def test_bad_triggers(triggers, text, cause, monkeypatch):
    monkeypatch.setattr(lazy, "_PATTERN_SECONDS", 0.05)
    with pytest.raises(RequestError, match=cause):
        smol().after(Grammar.gbnf('root ::= "go"').lazy(triggers), text)


def test_patterns_share_one_deadline_for_a_token(monkeypatch):
    monkeypatch.setattr(lazy, "monotonic", itertools.count(step=0.3).__next__)
    grammar, pattern = Grammar.gbnf('root ::= "go"'), {"type": 2, "value": "go"}
    assert smol().after(grammar.lazy([pattern] * 3), "a b c")
    with pytest.raises(RequestError, match="too long to match"):
        smol().after(grammar.lazy([pattern] * 4), "a")


def test_a_matcher_is_slow_while_it_searches_for_patterns():
    grammar = Grammar.gbnf('root ::= "go on"')
    searching = grammar.lazy([{"type": 2, "value": "go"}])
    assert smol().after(searching, "a").slow
    assert not smol().after(searching, "a go").slow
    assert not smol().after(grammar.lazy(["go"]), "a").slow


def test_a_dropped_compiler_frees_its_tables():
    compiler = Compiler(small().tokenizer, small().size, [2])
    compiler.matcher(Grammar.json_schema({"type": "object"}))
    tables = weakref.ref(compiler._tokens)
    del compiler
    gc.collect()
    assert tables() is None


def test_llguidance_is_imported_late():
    code = "import json, sys, tokenmill.engine.grammar; print(json.dumps([*sys.modules]))"
    modules = json.loads(subprocess.check_output([sys.executable, "-c", code]))
    assert not {"llguidance", "regex", "transformers"} & {*modules}
