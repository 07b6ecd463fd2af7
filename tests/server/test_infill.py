"""Code completion, through the library, /infill and `suffix`."""

import copy
from contextlib import closing

import pytest

import tokenmill
from tests.scripted import ScriptedModel, eventually, smol
from tests.server.llama import ask, refused

# Any of SmolLM2's control tokens can stand in for those that it lacks.
FIM = {"pre": 8, "suf": 9, "mid": 10, "rep": 3, "sep": 5}
PRE, SUF, MID, REP, SEP = (smol().tokenizer.spelling(id).decode() for id in FIM.values())
CODE = {"input_prefix": "def f():\n", "input_suffix": "\nf()"}
FILES = [{"filename": "a.py", "text": "A = 1\n", "time": [1, 2]}, {"text": "B = 2\n"}]
VIM = {
    "id_slot": 0,
    "n_predict": 128,
    "n_indent": 4,
    "top_k": 40,
    "top_p": 0.9,
    "samplers": ["top_k", "top_p", "infill"],
    "stream": False,
    "cache_prompt": True,
    "t_max_prompt_ms": 500,
    "t_max_predict_ms": 1000,
    "model": "",
    "response_fields": ["content", "timings/prompt_n", "timings/predicted_n", "tokens_cached"],
}


def coder(markers=FIM, **settings):
    checkpoint = copy.copy(smol())
    checkpoint.fim = {name: FIM[name] for name in markers}
    return ScriptedModel(" pass", checkpoint=checkpoint, **settings)


def test_other_files_come_first_and_the_typed_line_follows_the_prefix(serve):
    served = serve(coder())
    reply = ask(served, "/infill", **CODE, input_extra=FILES, prompt="   ")
    files = f"{REP}myproject\n{SEP}a.py\nA = 1\n{SEP}tmp\nB = 2\n{SEP}filename\n"
    assert reply["prompt"] == f"{files}{PRE}def f():\n   {SUF}\nf(){MID}"
    assert reply["content"] == " pass"


def test_a_model_with_no_separator_gets_snippets_and_may_want_the_suffix_first(serve):
    served = serve(coder(["pre", "suf", "mid"]), spm_infill=True)
    prompt = ask(served, "/infill", **CODE, input_extra=FILES[:1])["prompt"]
    assert prompt == f"\n\n--- snippet ---\n\nA = 1\n{SUF}\nf(){PRE}def f():\n{MID}"


def test_only_the_typed_line_can_spell_a_control_token(serve):
    served = serve(coder(["pre", "suf", "mid"]))
    extra = [{"text": MID, "filename": MID}]
    ask(served, "/infill", input_prefix=MID, input_suffix=MID, input_extra=extra, prompt=SEP)
    assert [id for id in served.model.requests[-1].prompt if id < 17] == [8, 5, 9, 10]


def test_a_long_file_is_cut_around_the_cursor_and_typing_reuses_the_cache(serve):
    served = serve(coder(context=1024), batch_size=256)
    prefix, extra = "".join(f"x{i} = {i}\n" for i in range(200)), [{"text": "y = 1\n" * 900}]
    computed = []
    for typed in range(1, 9):
        body = {"input_prefix": prefix + "1" * typed, "input_suffix": "\nz = 2" * 99}
        reply = ask(served, "/infill", **body, input_extra=extra)
        computed.append(reply["timings"]["prompt_n"])
        ids = list(served.model.requests[-1].prompt)
        assert ids.index(10) - ids.index(9) - 1 == 62 and 180 < ids.index(9) - ids.index(8) <= 193
        assert f"x199 = 199\n{'1' * typed}{SUF}\nz" in reply["prompt"] and len(ids) <= 1024 - 256
    # The new digit, the suffix and two markers. The cut moves once in 12 tokens.
    assert computed.count(65) >= 6


def test_what_a_cut_drops_is_not_tokenized(serve, monkeypatch):
    served, huge = serve(coder(context=1024)), "x = 1\n" * 200_000
    lengths, tokenizer = [], served.model.checkpoint.tokenizer
    encode = tokenizer.encode
    monkeypatch.setattr(
        tokenizer, "encode", lambda text, **how: lengths.append(len(text)) or encode(text, **how)
    )
    extra = [{"text": huge}, {"text": huge + "last\n"}]
    reply = ask(
        served, "/infill", input_prefix=huge + "a", input_suffix="b" + huge, input_extra=extra
    )
    assert f"last\n{SEP}" in reply["prompt"] and f"1\na{SUF}bx" in reply["prompt"]
    assert reply["tokens_evaluated"] > 700
    for path, body in [
        ("/infill", CODE | {"prompt": huge}),
        ("/completion", {"prompt": [1, huge]}),
        ("/v1/completions", {"prompt": "a", "suffix": huge}),
        ("/api/generate", {"prompt": huge, "context": [1]}),
    ]:
        assert b"too long" in served.raw(path, body)[1]
    assert 0 < max(lengths) <= 32 * 1024


def test_llama_vims_requests_are_answered(serve):
    served = serve(coder())
    warm_up = {"n_predict": 0, "samplers": [], "response_fields": [""], "prompt": ""}
    empty = {"input_prefix": "", "input_suffix": "", "input_extra": FILES}
    assert ask(served, "/infill", **VIM | warm_up | empty) == {}
    reply = ask(served, "/infill", **VIM, **CODE, input_extra=FILES, prompt="   ")
    assert reply.keys() == {*VIM["response_fields"]} and reply["content"] == " pass"
    assert reply["timings/prompt_n"] < 12 < reply["tokens_cached"]


def test_a_request_that_the_editor_drops_stops_in_its_prompt(serve):
    model = coder(context=4096)
    served, model.runner.pause_at = serve(model), 1
    with closing(served.send("/infill", CODE | {"input_prefix": "x = 1\n" * 200})):
        eventually(model.runner.paused.is_set)
    eventually(lambda: model.cancelled)
    model.runner.resume.set()
    model.wait_until_idle()
    assert model.runner.steps == 2


def test_a_suffix_on_openais_route_fills_in(serve):
    served = serve(coder(["pre", "suf", "mid"]))
    assert served.complete("def f():", suffix="\nf()").choices[0].text == " pass"
    assert served.model.prompt() == f"{PRE}def f():{SUF}\nf(){MID}"
    assert "echo" in refused(
        served, "/v1/completions", {"prompt": "a", "suffix": "b", "echo": True}
    )


def test_the_library_fills_in_and_cuts_nothing():
    with coder() as model:
        assert model.infill("a", "b", extra={"c.py": "d"}).text == " pass"
        assert model.prompt() == f"{REP}myproject\n{SEP}c.py\nd{SEP}filename\n{PRE}a{SUF}b{MID}"
        with pytest.raises(tokenmill.ContextLengthError):
            model.infill("x = 1\n" * 200, "")
        for prefix, extra in (None, {}), ("a", ["ab"]), ("a", {"a": 1}):
            with pytest.raises(tokenmill.RequestError, match=r"prefix|extra"):
                model.infill(prefix, "b", extra=extra)


def test_a_bad_infill_is_refused(serve, red):
    assert "fill-in-the-middle" in refused(red, "/infill", CODE, 501)
    served = serve(coder())
    assert "input_suffix" in refused(served, "/infill", {"input_prefix": "a"})
    assert "input_prefix" in refused(served, "/infill", CODE | {"input_prefix": 5})
    assert "input_extra.0.text" in refused(served, "/infill", CODE | {"input_extra": [{}]})


@pytest.mark.large
def test_llama_vim_gets_a_sensible_completion_from_granite(serve):
    served = serve(tokenmill.load("ibm-granite/granite-3.3-2b-instruct", ctx_size=4096))
    geometry = "def circle_area(radius):\n    return 3.14159 * radius**2\n"
    prefix = "from geometry import circle_area\n\ndef cylinder_volume(radius, height):\n"
    body = VIM | {
        "input_extra": [{"filename": "geometry.py", "text": geometry, "time": [1, 2]}],
        "input_prefix": prefix,
        "input_suffix": "\n\nprint(cylinder_volume(1, 2))\n",
        "seed": 1,
    }
    first, then = (ask(served, "/infill", **body, prompt=f"    return{end}") for end in ("", " c"))
    # Either way it has read the other file.
    called, inlined = "circle_area(radius) * height", "3.14159 * radius**2 * height"
    assert first["content"].strip() in (called, inlined)
    assert "c" + then["content"].rstrip() == called
    assert then["timings/prompt_n"] < first["timings/prompt_n"] / 3
