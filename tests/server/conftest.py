import http.client
import json
import signal
import threading
import warnings
from contextlib import ExitStack, closing

import openai
import pytest

from tests.scripted import PATIENCE, ScriptedModel
from tokenmill.server.listener import Server, bind


class Served:
    """The real server on a loopback port, and clients for it."""

    def __init__(self, models, api_keys):
        self.model = models[0]
        sock = bind("127.0.0.1", 0)
        sock.listen()
        self.port = sock.getsockname()[1]
        self._server = Server(models, api_keys)
        self._thread = threading.Thread(target=self._server.run, args=([sock],))
        self._thread.start()
        url = f"http://127.0.0.1:{self.port}/v1"
        self.client = openai.OpenAI(base_url=url, api_key="none", max_retries=0, timeout=PATIENCE)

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

    def close(self):
        self.client.close()
        if self._thread.is_alive():
            self._server.handle_exit(signal.SIGTERM, None)
            self._thread.join()


@pytest.fixture
def serve():
    """Serves models. A string stands for a model that answers with it."""
    with ExitStack() as stack:

        def start(*models, api_keys=()):
            models = [ScriptedModel(m) if isinstance(m, str) else m for m in models]
            served = stack.enter_context(closing(Served(models, api_keys)))
            for model in models:
                stack.enter_context(model)
            return served

        yield start


@pytest.fixture(scope="module")
def red():
    """One server for the tests that leave no trace in it."""
    with ScriptedModel("red green") as model, closing(Served([model], ())) as served:
        yield served
