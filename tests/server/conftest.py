import http.client
import json
import threading
import warnings
from contextlib import ExitStack, closing
from functools import cached_property

import anthropic
import ollama
import openai
import pytest

import tokenmill
from tests import tiny
from tests.scripted import PATIENCE, ScriptedModel
from tokenmill.server.transport.listener import Server, bind


class Served:
    """The real server on a loopback port, and clients for it."""

    def __init__(self, models, api_keys, **settings):
        self.model = next(iter(models), None)  # With a catalog, its first entry.
        sock = bind("127.0.0.1", 0)
        sock.listen()
        self.port = sock.getsockname()[1]
        self._server = Server(models, api_keys, **settings)
        self.app = self._server.app
        self._thread = threading.Thread(target=self._server.run, args=([sock],))
        self._thread.start()
        self._url = f"http://127.0.0.1:{self.port}"
        self._settings = {"api_key": "none", "max_retries": 0, "timeout": PATIENCE}
        self._clients = ExitStack()

    # A client takes a while to make, so each waits until it is needed.
    @cached_property
    def client(self):
        client = openai.OpenAI(base_url=f"{self._url}/v1", **self._settings)
        return self._clients.enter_context(client)

    @cached_property
    def anthropic(self):
        client = anthropic.Anthropic(base_url=self._url, **self._settings)
        return self._clients.enter_context(client)

    @cached_property
    def ollama(self):
        return self._clients.enter_context(ollama.Client(self._url, timeout=PATIENCE))

    def chat(self, messages, model="any", **options):
        return self.client.chat.completions.create(model=model, messages=messages, **options)

    def complete(self, prompt, model="any", **options):
        # The client calls this route deprecated.
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
            return self.client.completions.create(model=model, prompt=prompt, **options)

    def send(self, path, body=None, headers=None):
        """Start a request, for what the openai client will not send or show."""
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=PATIENCE)
        body = json.dumps(body) if isinstance(body, dict) else body
        connection.request("GET" if body is None else "POST", path, body, headers or {})
        return connection

    def raw(self, path, body=None, headers=None):
        with closing(self.send(path, body, headers)) as connection:
            reply = connection.getresponse()
            return reply.status, reply.read()

    def events(self, path, body):
        """The data of a stream's events, whose names must be their types."""
        status, raw = self.raw(path, body | {"stream": True})
        assert status == 200, raw
        events = []
        for lines in raw.decode().split("\n\n")[:-1]:
            name, data = lines.split("\n")
            events.append(json.loads(data.removeprefix("data: ")))
            assert name == f"event: {events[-1]['type']}"
        return events

    @property
    def running(self):
        return self._thread.is_alive()

    @property
    def connections(self):
        return len(self._server.server_state.connections)

    def signal(self, number):
        self._server.handle_exit(number, None)

    def close(self):
        self._clients.close()
        if self.running:
            self._server.stop()
            self._thread.join()


@pytest.fixture
def serve():
    """Serves models. A string stands for a model that answers with it."""
    with ExitStack() as stack:

        def start(*models, catalog=None, api_keys=(), **settings):
            models = [ScriptedModel(m) if isinstance(m, str) else m for m in models]
            served = stack.enter_context(closing(Served(catalog or models, api_keys, **settings)))
            for model in models:
                stack.enter_context(model)
            return served

        yield start


@pytest.fixture
def agent(serve):
    """Serves a model that knows tools and reasoning, and gives these answers in turn."""
    return lambda *texts, **options: serve(ScriptedModel.agent(*texts, **options))


@pytest.fixture(params=[False, True], ids=["whole", "streamed"])
def stream(request):
    return request.param


@pytest.fixture(scope="session")
def folder(tmp_path_factory):
    return tiny.write_folder(tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="module")
def random(folder):
    """A tiny model with random weights, which knows nothing of tools."""
    model = tokenmill.load(folder, weights="f32", ctx_size=2048)
    with model, closing(Served([model], ())) as served:
        yield served


@pytest.fixture(scope="module")
def red():
    """One server for the tests that leave no trace in it."""
    with ScriptedModel("red green") as model, closing(Served([model], ())) as served:
        yield served
