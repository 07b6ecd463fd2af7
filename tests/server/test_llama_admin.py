"""llama.cpp's routes for operators: properties, slots, metrics and adapters."""

from contextlib import closing

import pytest
from prometheus_client.parser import text_string_to_metric_families

import tokenmill
from tests.scripted import HI, ScriptedModel, eventually
from tests.server.llama import ask, complete, get, refused

PROMPT = [*range(10, 110)]


def scrape(served, path="/metrics", headers=None):
    status, raw = served.raw(path, None, headers)
    assert status == 200, raw
    samples = (s for family in text_string_to_metric_families(raw.decode()) for s in family.samples)
    return {(s.name, *s.labels.values()) if s.labels else s.name: s.value for s in samples}


def test_props_show_the_models_defaults(serve, folder):
    defaults = {"top_k": 5, "max_tokens": 9}
    model = tokenmill.load(folder, weights="f32", name="tiny", defaults=defaults, parallel=3)
    served = serve(model)
    props = get(served, "/props")
    params = props["default_generation_settings"]["params"]
    assert (params["top_k"], params["n_predict"], params["temperature"]) == (5, 9, 0.8)
    assert props["default_generation_settings"]["n_ctx"] == model.ctx_size
    assert (props["total_slots"], props["model_alias"]) == (3, "tiny")
    assert (props["model_path"], props["eos_token"]) == (str(folder), "<|im_end|>")
    assert props["modalities"] == {"vision": False, "audio": False}
    # Front ends send these back as they got them.
    assert complete(served, "Hi", **params | {"ignore_eos": True})["tokens_predicted"] == 9


def test_routes_that_are_off_say_which_flag_turns_them_on(serve):
    served = serve("red", slots=False)
    assert "--no-slots" in refused(served, "/slots", None, 501)
    assert "--props" in refused(served, "/props", {}, 501)
    assert "--slot-save-path" in refused(served, "/slots/0?action=erase", {}, 501)
    served = serve("red", props=True)
    assert ask(served, "/props") == {"success": True}
    assert "top_k" in refused(served, "/props", {"top_k": 1})


def test_slots_show_the_requests_of_every_dialect_and_none_of_their_text(serve):
    model = ScriptedModel("red green")
    model.parallel, model.runner.pause_at = 2, 0
    served = serve(model)
    idle = {"n_ctx": 512, "speculative": False, "is_processing": False}
    assert get(served, "/slots") == [{"id": 0, **idle}, {"id": 1, **idle}]
    body = {"messages": HI, "top_k": 3, "n_predict": 9, "stop": ["secret"]}
    with (
        closing(served.send("/v1/messages", body)) as first,
        closing(served.send("/v1/chat/completions", body)) as second,
    ):
        eventually(lambda: all(slot["is_processing"] for slot in get(served, "/slots")))
        assert refused(served, "/slots?fail_on_no_slot=1", None, 503)
        model.runner.resume.set()
        assert first.getresponse().status == second.getresponse().status == 200
    eventually(lambda: not any(slot["is_processing"] for slot in get(served, "/slots")))
    slots = get(served, "/slots?fail_on_no_slot=1")
    following = {"has_next_token": False, "has_new_line": False, "n_remain": 7, "n_decoded": 2}
    assert [(s["params"]["top_k"], s["next_token"]) for s in slots] == [(3, [following])] * 2
    assert "secret" not in str(slots)


def test_a_slot_is_saved_erased_and_restored_in_another_server(serve, folder, tmp_path):
    def start():
        model = tokenmill.load(folder, weights="f32", disk_cache=False)
        return serve(model, slot_save_path=tmp_path)

    served, fields = start(), {"n_predict": 5, "ignore_eos": True, "n_probs": 2, "seed": 1}
    first = complete(served, PROMPT, id_slot=1, **fields)
    saved = ask(served, "/slots/1?action=save", filename="a b.bin")
    assert saved["n_saved"] == first["tokens_cached"] == 104 and saved["timings"]["save_ms"] > 0
    assert [(f.name, f.stat().st_size) for f in tmp_path.iterdir()] == [
        ("a b.bin", saved["n_written"])
    ]
    assert served.raw("/slots/1?action=erase", b"") == (200, b'{"id_slot":1,"n_erased":104}')
    assert complete(served, PROMPT, **fields)["timings"]["cache_n"] == 0

    served = start()
    restored = ask(served, "/slots/0?action=restore", filename="a b.bin")
    assert (restored["n_restored"], restored["n_read"]) == (104, saved["n_written"])
    assert ask(served, "/slots/0?action=save", filename="again")["n_saved"] == 104
    again = complete(served, PROMPT, **fields)
    assert again["timings"]["cache_n"] == 99
    assert again["completion_probabilities"] == first["completion_probabilities"]

    assert ask(served, "/slots/3?action=save", filename="empty")["n_saved"] == 0
    (tmp_path / "damaged").write_bytes(b"not a slot")
    for name in "damaged", "missing":
        message = refused(served, "/slots/0?action=restore", {"filename": name})
        assert name in message and str(tmp_path) not in message


def test_slot_files_stay_in_their_folder(serve, tmp_path):
    (slots := tmp_path / "slots").mkdir()
    served = serve("red", slot_save_path=slots)
    names = [
        None,
        "",
        ".",
        "..",
        "../a",
        str(tmp_path / "a"),
        "a\\b",
        "C:a",
        "a\0",
        "a\n",
        "NUL.bin",
    ]
    for action in "save", "restore":
        for name in [*names, "é" * 101]:
            assert "filename" in refused(served, f"/slots/0?action={action}", {"filename": name})
    assert "action" in refused(served, "/slots/0?action=load", {"filename": "a"})
    assert "id" in refused(served, "/slots/x?action=save", {"filename": "a"})
    assert [*tmp_path.rglob("*")] == [slots]


def test_metrics_count_tokens_under_llama_cpps_names(serve):
    served = serve("red green")
    complete(served, PROMPT)
    served.complete(PROMPT)
    served.model.wait_until_idle()
    found = scrape(served)
    counts = {
        "prompt_tokens_total": 101,
        "prompt_tokens_cached_total": 99,
        "tokens_predicted_total": 6,
        "n_decode_total": served.model.runner.steps,
        "n_busy_slots_per_decode": 1,
        "requests_processing": 0,
        "requests_deferred": 0,
    }
    assert {name: found[f"llamacpp:{name}"] for name in counts} == counts
    speed = 6 / found["llamacpp:tokens_predicted_seconds_total"]
    assert found["llamacpp:predicted_tokens_seconds"] == pytest.approx(speed)
    assert scrape(served)["llamacpp:predicted_tokens_seconds"] == 0
    assert found["tokenmill:first_token_seconds_count"] == 2
    assert found["tokenmill:token_gap_seconds_count"] == 4
    buckets = [found["tokenmill:cache_hit_ratio_bucket", le] for le in ("0.0", "0.9", "+Inf")]
    assert buckets == [1, 1, 2]


def test_the_metrics_of_several_models_are_labelled(serve):
    odd = 'b"}\\'
    served = serve(ScriptedModel("red", name="a"), ScriptedModel("red", name=odd))
    complete(served, PROMPT, model="a")
    found, name = scrape(served), "llamacpp:prompt_tokens_total"
    assert (found[name, "a"], found[name, odd]) == (100, 0)
    assert scrape(served, "/metrics?model=a")[name] == 100


def test_adapters_are_scaled_for_all_requests_or_for_one(serve, folder, tmp_path):
    from tests.adapters.trained import write_peft

    write_peft(folder, tmp_path / "plain", 0)
    write_peft(folder, tmp_path / "activated", 1, alora_invocation_tokens=[20, 21])
    lora = {tmp_path / "plain": 0.5, tmp_path / "activated": 0}
    served = serve(tokenmill.load(folder, weights="f32", lora=lora), slot_save_path=tmp_path)
    plain, activated = get(served, "/lora-adapters")
    assert (plain["id"], plain["path"], plain["scale"]) == (0, str(tmp_path / "plain"), 0.5)
    assert (activated["scale"], activated["alora_invocation_tokens"]) == (0, [20, 21])

    def answer(*scales):
        lora = [{"id": id, "scale": scale} for id, scale in scales]
        reply = complete(
            served, PROMPT, n_predict=1, n_probs=3, temperature=0, lora=lora, id_slot=0
        )
        return reply["completion_probabilities"]

    half, off, other = answer(), answer((0, 0)), answer((1, 1))
    assert half == answer((0, 0.5)) == answer(("plain", 0.5)) != off != other != half
    assert ask(served, "/slots/0?action=save", filename="adapted")["n_saved"] == len(PROMPT)
    assert served.raw("/lora-adapters", b'[{"id":1,"scale":1}]') == (200, b'{"success":true}')
    assert [each["scale"] for each in get(served, "/lora-adapters")] == [0, 1]
    for bad in b"{}", b'[{"id":2,"scale":1}]', b'[{"id":0,"scale":1e99}]':
        refused(served, "/lora-adapters", bad)
    assert answer() == other
