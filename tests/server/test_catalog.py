"""Several models in one server: which are in memory, and when."""

import copy
import json
import random
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace

import openai
import pytest

import tokenmill
from tests.scripted import HI, PATIENCE, ScriptedModel, eventually, smol
from tests.server.llama import get, refused
from tokenmill.library import Adapter
from tokenmill.library.describing import describe_checkpoint
from tokenmill.server import Catalog, ModelSpec, create_app

MB = 10**6


class Sized(ScriptedModel):
    memory_bytes = 0


class Shelf:
    """Offers models that say their own names, and keeps each that was loaded."""

    def __init__(self, serve):
        self._serve, self.loads, self.may_load = serve, [], threading.Event()
        self.may_load.set()
        self.adapters, self.most_open, self.pageable = (), 0, 0

    def serve(self, sizes, **limits):
        """A size is the megabytes of the weights, or of those and of the loaded model."""
        offers = [
            self._offer(name, *(s if isinstance(s, tuple) else (s, s))) for name, s in sizes.items()
        ]
        self.served = self._serve(catalog=Catalog(offers, **limits))
        return self.served

    def _offer(self, name, weights, whole):
        def load():
            assert self.may_load.wait(PATIENCE)
            if whole is None:
                raise tokenmill.ModelError(f"{name} is damaged")
            model = Sized(name, name=name)
            model.memory_bytes, model.adapters = whole * MB, self.adapters
            self.most_open = max(self.most_open, len(self.open) + 1)
            self.loads.append(model)
            return model

        sizes = {"weight_bytes": weights * MB, "pageable_bytes": self.pageable * MB}
        return ModelSpec(name, load, lambda: replace(describe_checkpoint(smol()), **sizes))

    def ask(self, *names):
        for name in names:
            assert self.served.complete("Hi", model=name).choices[0].text == name

    def hold(self, name):
        """A stream from a loaded model, which stays open until its runner is resumed."""
        runner = next(m for m in reversed(self.loads) if m.name == name).runner
        runner.pause_at = runner.steps
        connection = self.served.send(
            "/v1/completions", {"prompt": "Hi", "model": name, "stream": True}
        )
        assert runner.paused.wait(PATIENCE)
        return connection, runner

    def post(self, verb, name):
        status, body = self.served.raw(f"/models/{verb}", {"model": name})
        return status, json.loads(body)

    def status(self, name):
        return json.loads(self.served.raw(f"/v1/models/{name}")[1])["status"]

    @property
    def open(self):
        return [model.name for model in self.loads if not model.runner.closed]


@pytest.fixture
def shelf(serve):
    return Shelf(serve)


def test_a_mixture_beyond_the_budget_takes_all_of_it(shelf):
    shelf.pageable = 200
    shelf.serve({"small": 10, "mixture": (250, 80), "too-large": 350}, memory=100 * MB)
    shelf.ask("small", "mixture")
    assert shelf.open == ["mixture"]
    assert shelf.post("load", "too-large")[0] == 400


def test_several_models_are_routed_by_name(serve):
    served = serve(ScriptedModel("red", name="a"), ScriptedModel("green", name="org/b"))
    assert [model.id for model in served.client.models.list()] == ["a", "org/b"]
    assert [m["name"] for m in json.loads(served.raw("/v1/models")[1])["models"]] == ["a", "org/b"]
    assert served.client.models.retrieve("org/b").meta["n_vocab"] == 49152
    for name in ("org/b", "ORG/b:latest"):
        reply = served.complete("Hi", model=name)
        assert (reply.model, reply.choices[0].text) == ("org/b", "green")
    assert json.loads(served.raw("/v1/completions", {"prompt": "Hi"})[1])["model"] == "a"
    assert served.raw("/models/unload", {"model": "a"})[0] == 400


def test_two_models_cannot_share_a_name(red):
    with pytest.raises(tokenmill.ModelError, match="two models are named"):
        create_app([red.model, red.model])


def test_a_request_can_name_only_what_was_offered(shelf, folder):
    served = shelf.serve({"red": 1, "green": 1})
    for name in ("blue", str(folder), "../red"):
        with pytest.raises(openai.NotFoundError, match="this server has red, green"):
            served.chat(HI, model=name)
        assert (shelf.post("load", name)[0], shelf.post("unload", name)[0]) == (404, 400)
    assert not shelf.loads


def test_lists_load_nothing_and_many_requests_load_once(shelf):
    served = shelf.serve({"red": 1, "green": 1})
    for path in "/models", "/api/tags", "/health", "/metrics?model=red":
        assert served.raw(path)[0] == 200
    props = get(served, "/props")
    assert (props["role"], props["model_alias"], props["is_sleeping"]) == ("router", "red", True)
    assert "?model=" in refused(served, "/slots", None)
    assert served.raw("/api/show", {"model": "red"})[0] == 200
    assert not shelf.loads
    shelf.may_load.clear()
    with ThreadPoolExecutor(8) as pool:
        answers = [pool.submit(shelf.ask, "green") for _ in range(8)]
        eventually(lambda: shelf.status("green") == {"value": "loading"})
        shelf.may_load.set()
        assert not any(answer.result() for answer in answers)
    assert shelf.open == ["green"]


@pytest.mark.parametrize(
    ("size", "limits"),
    [(4, {"memory": 10 * MB}), ((1, 4), {"memory": 10 * MB}), (1, {"max_loaded": 2})],
)
def test_the_least_recently_used_makes_room(shelf, size, limits):
    served = shelf.serve(dict.fromkeys(["red", "green", "blue"], size), **limits)
    shelf.ask("red", "green", "red")
    assert served.raw("/props?model=green")[0] == 200  # which is no use of it
    shelf.ask("blue")
    assert shelf.open == ["red", "blue"]
    shelf.ask("green")
    assert shelf.open == ["blue", "green"]


def test_an_idle_model_goes_before_an_older_one_that_answers(shelf):
    shelf.serve({"red": 1, "green": 1, "blue": 1}, max_loaded=2)
    shelf.ask("red")
    connection, _ = shelf.hold("red")
    with closing(connection):
        shelf.ask("green", "blue")
        assert shelf.open == ["red", "blue"]


def test_a_model_finishes_its_answers_and_then_gives_way_though_more_are_waiting(shelf):
    shelf.serve({"red": 1, "green": 1}, max_loaded=1)
    shelf.ask("red")
    connection, runner = shelf.hold("red")
    with closing(connection), ThreadPoolExecutor(2) as pool:
        other = pool.submit(shelf.ask, "green")
        eventually(lambda: shelf.status("red") == {"value": "unloaded"})
        again = pool.submit(shelf.ask, "red")
        eventually(lambda: shelf.status("red") == {"value": "loading"})
        assert shelf.open == ["red"]
        runner.resume.set()
        assert connection.getresponse().read().endswith(b"[DONE]\n\n")
        assert other.result() is again.result() is None
    assert [model.name for model in shelf.loads] == ["red", "green", "red"]


def test_a_client_that_leaves_gives_its_model_back(shelf):
    shelf.serve({"red": 1, "green": 1}, max_loaded=1)
    shelf.ask("red")
    connection, runner = shelf.hold("red")
    connection.close()
    eventually(lambda: shelf.loads[0].cancelled)
    runner.resume.set()
    shelf.ask("green")
    assert shelf.open == ["green"]


@pytest.mark.parametrize(
    ("size", "cause"),
    [(11, "at least 11 MB.*is 10 MB"), ((1, 11), "at least 11 MB"), ((1, None), "is damaged")],
)
def test_a_model_that_cannot_load_harms_no_other(shelf, size, cause):
    served = shelf.serve({"red": 4, "green": size}, memory=10 * MB)
    shelf.ask("red")
    with pytest.raises(openai.BadRequestError, match=f"green.*{cause}"):
        served.chat(HI, model="green")
    assert shelf.status("green")["failed"] and served.raw("/health")[0] == 200
    shelf.ask("red")
    assert shelf.open == ["red"] and shelf.loads[0].alive


def test_loading_and_unloading_by_request(shelf):
    served = shelf.serve({"red": 1, "green": 11}, autoload=False, memory=10 * MB)
    with pytest.raises(openai.BadRequestError, match="/models/load"):
        shelf.ask("red")
    assert shelf.post("unload", "red")[0] == shelf.post("load", "green")[0] == 400
    assert shelf.post("load", "red") == (200, {"success": True})
    assert shelf.post("load", "red")[1]["error"]["message"] == "model is already running"
    shelf.ask("red")
    connection, runner = shelf.hold("red")
    with closing(connection):
        assert shelf.post("unload", "red") == (200, {"success": True})
        assert shelf.open == ["red"]
        runner.resume.set()
        assert connection.getresponse().read().endswith(b"[DONE]\n\n")
    eventually(lambda: not shelf.open)
    assert served.raw("/props?model=red&autoload=true")[0] == 200


def test_an_idle_model_leaves_when_its_time_is_up(shelf):
    served = shelf.serve({"red": 1, "green": 1}, keep_alive=0.01)
    assert served.ollama.generate("green", keep_alive=-1).done_reason == "load"
    shelf.ask("red")
    eventually(lambda: shelf.open == ["green"])
    assert [model.name for model in served.ollama.ps().models] == ["green:latest"]
    assert served.ollama.generate("green", "Hi", keep_alive="10ms").response == "green"
    eventually(lambda: not shelf.open)
    assert served.ollama.chat("red", keep_alive=0).done_reason == "unload"
    assert len(shelf.loads) == 2
    served.ollama.chat("red", keep_alive="1h")
    served.ollama.chat("red", keep_alive=0)
    eventually(lambda: not shelf.open)


def test_a_model_that_sleeps_keeps_its_props_and_its_adapters_scales(shelf):
    shelf.adapters = (Adapter(0, "sql", "sql", 1.0, (), "", "", "0"),)
    served = shelf.serve({"red": 1})
    assert served.raw("/lora-adapters", b'[{"id":0,"scale":0.5}]')[0] == 200
    awake = get(served, "/props")
    shelf.post("unload", "red")
    assert get(served, "/props?model=red") == awake | {"is_sleeping": True} != awake
    assert len(shelf.loads) == 1
    assert get(served, "/lora-adapters")[0]["scale"] == 0.5 and len(shelf.loads) == 2


def test_no_mix_of_loads_and_unloads_loses_an_answer_or_a_model(shelf):
    names = ["red", "green", "blue"]
    served = shelf.serve(dict.fromkeys(names, (3, 4)), max_loaded=2, memory=9 * MB)

    def client(seed):
        rng = random.Random(seed)
        for name in rng.choices(names, k=12):
            body = {"model": name, "prompt": "Hi", "keep_alive": rng.choice([0, 0.002, None])}
            if (kind := rng.randrange(5)) == 0:
                assert shelf.post(rng.choice(["load", "unload"]), name)[0] in (200, 400)
            elif kind == 1:
                served.send("/api/generate", body).close()
            else:
                reply = served.raw("/api/generate", body | {"stream": False})[1]
                assert json.loads(reply)["response"] == name
            assert served.raw("/metrics")[0] == served.raw("/health")[0] == 200

    with ThreadPoolExecutor(6) as pool:
        list(pool.map(client, range(6)))
    eventually(lambda: {shelf.post("unload", n)[0] for n in names} == {400} and not shelf.open)
    assert shelf.most_open == 2


def test_a_model_that_dies_is_loaded_again_and_the_rest_stay_healthy(shelf):
    served = shelf.serve({"red": 4, "green": 4}, memory=10 * MB)
    shelf.ask("green", "red")
    shelf.loads[-1].engine.close()
    assert served.raw("/health")[0] == 200
    eventually(lambda: len(shelf.loads) == 3)  # The probe was enough.
    shelf.ask("red", "green")
    shelf.loads[-1].engine.close()
    shelf.ask("red", "green")  # So is a request.
    assert [model.name for model in shelf.loads] == ["green", "red", "red", "red"]
    assert shelf.open == ["green", "red"]


def test_health_is_red_only_while_no_model_can_be_loaded_again(shelf, monkeypatch):
    served = shelf.serve({"red": 1, "green": 1})
    shelf.ask("red", "green")
    with monkeypatch.context() as patch:
        patch.setattr(Sized, "__init__", lambda *_, **__: 1 / 0)
        for model, status in zip(shelf.loads, (200, 503), strict=True):
            model.engine.close()
            served.raw("/health")
            eventually(lambda name=model.name: "failed" in shelf.status(name))
            assert served.raw("/health")[0] == status
    shelf.ask("green")
    assert served.raw("/health")[0] == 200


def test_a_request_with_no_known_model_finds_the_one_that_can_do_its_job(serve):
    embedder = tokenmill.load("sentence-transformers/all-MiniLM-L6-v2", weights="f32", name="embed")
    served = serve(embedder, ScriptedModel("red", name="chat"))
    asked = {"model": "claude-sonnet-4-5", "messages": HI}  # as Claude Code does
    assert served.anthropic.messages.create(**asked, max_tokens=9).content[0].text == "red"
    assert served.anthropic.messages.count_tokens(**asked).input_tokens > 0
    assert served.ollama.chat(**asked).message.content == "red"
    assert served.raw("/v1/chat/completions", {"messages": HI})[0] == 200
    vector = served.client.embeddings.create(model="text-embedding-3-small", input="Hi").data[0]
    assert len(vector.embedding) == 384
    traffic = served.app.state.catalog.traffic  # The log and /metrics count its tokens too.
    eventually(lambda: traffic.totals()[1]["embed", "", "prompt"] == 3)
    assert served.raw("/v1/messages", asked | {"model": "embed"})[0] == 400


def base_model(text):
    checkpoint = copy.copy(smol())
    checkpoint.chat_template = None
    return ScriptedModel(text, checkpoint=checkpoint, name="base")


def test_a_chat_with_no_known_model_goes_to_the_one_with_a_template(serve):
    served = serve(base_model("red"), ScriptedModel("green", name="chat"))
    asked = {"model": "gpt-4o", "messages": HI}
    assert served.client.chat.completions.create(**asked).model == "chat"
    assert served.anthropic.messages.create(**asked, max_tokens=9).content[0].text == "green"
    assert served.ollama.chat(**asked).message.content == "green"
    assert served.client.responses.create(input="Hi").output_text == "green"
    # /apply-template makes a prompt for /completion, so the two must mean one model.
    assert json.loads(served.raw("/completion", {"prompt": "Hi"})[1])["content"] == "red"
    assert served.raw("/apply-template", {"messages": HI})[0] == 400


def test_where_no_model_has_a_template_a_chat_goes_to_one_that_generates(serve):
    embeds = replace(describe_checkpoint(smol()), capabilities=frozenset(["embedding"]))
    with base_model("red") as base:
        catalog = Catalog([ModelSpec("embed", pytest.fail, lambda: embeds), base])
        served = serve(catalog=catalog, allow_request_templates=True)
        for asked in {"messages": HI}, {"messages": HI, "model": "gpt-4o"}:
            assert b"no chat template" in served.raw("/api/chat", asked)[1]
            own = asked | {"chat_template": "{{ messages[0].content }}"}
            assert json.loads(served.raw("/v1/chat/completions", own)[1])["model"] == "base"
