"""`previous_response_id` through the ingress and replicas, with Serve's runtime stood in for."""

import asyncio
import pickle
import warnings
from unittest import mock

import httpx
import openai
import pytest

from tests.scripted import ScriptedModel
from tokenmill.cluster.affinity import ReplicaState, assign
from tokenmill.server import ApiKeys, Catalog

with warnings.catch_warnings(action="ignore"):  # pydantic's, at how Ray uses it
    from tokenmill.cluster import ingress, replica

SETTINGS = {"api_prefix": "/llm"}


def sent(value):
    return pickle.loads(pickle.dumps(value))


class Replica(replica.ServerReplica):
    def __del__(self):
        """Only Serve awaits the real one."""


class Handle:
    """Routes as `PrefixRouter` does, and copies whatever would cross between processes."""

    def __init__(self, replicas):
        self.replicas, self.states = replicas, [ReplicaState() for _ in replicas]
        self.answer = self

    def options(self, stream):
        return self

    def broadcast(self, method, argument):
        return mock.Mock(results_async=mock.AsyncMock(return_value=[{}]))

    async def remote(self, call, *, routed, **options):
        index = assign(self.states, routed)
        self.states[index].add(routed.hashes)
        async for messages in self.replicas[index].answer(sent(call), routed=routed, **options):
            yield sent(messages)


def test_a_conversation_stays_with_its_replica_and_survives_it(monkeypatch):
    for module in ingress, replica:
        monkeypatch.setattr(module, "confine_actor", lambda: None)
    monkeypatch.setattr(replica.serve, "get_replica_context", mock.Mock())

    async def talk(models):
        handle = Handle([Replica.__new__(Replica) for _ in models])
        for made, model in zip(handle.replicas, models, strict=True):
            await made.__init__(lambda model=model: Catalog([model]), SETTINGS)
        app = ingress.Ingress(handle, ApiKeys(["a", "b"]), SETTINGS).__serve_build_asgi_app__()
        http = httpx.AsyncClient(transport=httpx.ASGITransport(app))
        client = openai.AsyncOpenAI(
            base_url="http://localhost/llm/v1", api_key="a", http_client=http
        )

        async def ask(text, after=None, key="a", stream=False):
            reply = await client.with_options(api_key=key).responses.create(
                model="any", input=text, previous_response_id=after and after.id, stream=stream
            )
            return [event async for event in reply][-1].response if stream else reply

        last = None
        for n in range(4):
            last = await ask(f"Question {n}", last, stream=n % 2 == 0)
        assert [len(model.requests) for model in models] == [4, 0]
        del handle.replicas[0], handle.states[0]
        last = await ask("Question 4", last)
        assert models[1].prompt().count("Question") == 5
        with pytest.raises(openai.BadRequestError, match="not stored"):
            await ask("Hi", last, key="b")
        assert (await client.responses.retrieve(last.id)).output_text == "green"
        assert len((await client.responses.input_items.list(last.id)).data) == 9
        await client.responses.delete(last.id)
        with pytest.raises(openai.NotFoundError, match="not stored"):
            await client.responses.retrieve(last.id)

    with ScriptedModel("red") as one, ScriptedModel("green") as other:
        asyncio.run(talk([one, other]))
