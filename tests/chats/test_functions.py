"""Python functions as tools."""

import asyncio
import datetime
import json
import math
import threading
from dataclasses import dataclass
from functools import cache, partial, update_wrapper, wraps
from typing import Annotated, Literal

import jsonschema
import pydantic
import pytest
from transformers.utils import get_json_schema

from tests.scripted import HI, TOOLS, ScriptedModel, call_text
from tokenmill import RequestError
from tokenmill.chat.tools import definition_of


def weather(city: str, days: int = 1, unit: Literal["C", "F"] = "C"):
    """The weather in a city.

    Args:
        city: Its name.
        days: How far ahead.
        unit: Of temperature.
    """
    return f"rain in {city} for {days} days"


@dataclass
class Stay:
    start: datetime.date
    nights: Annotated[int, pydantic.Field(gt=0, description="At least one.")]


def book(stay: "Stay", /, *more, json: bool = False, _id: int = 0, **others):
    return {"stay": stay, "end": stay.start + datetime.timedelta(stay.nights), "id": _id}


def results(chat):
    return [message["content"] for message in chat.messages if message["role"] == "tool"]


def test_the_schema_agrees_with_transformers():
    ours, theirs = definition_of(weather)["function"], get_json_schema(weather)["function"]
    assert ours["name"] == theirs["name"] and ours["description"].startswith(theirs["description"])
    assert ours["parameters"]["required"] == theirs["parameters"]["required"]
    for name, schema in theirs["parameters"]["properties"].items():
        assert schema.pop("description") in ours["description"]
        own = ours["parameters"]["properties"][name]
        assert {key: own[key] for key in own if key != "default"} == schema


def test_functions_and_definitions_give_the_same_prompt(model):
    plain, spelled = [weather, TOOLS[1]], [definition_of(weather), TOOLS[1]]
    assert model.prompt_tokens(HI, tools=plain) == model.prompt_tokens(HI, tools=spelled)


def test_calls_run_only_on_request_with_typed_arguments():
    arguments = {"stay": {"start": "2030-01-31", "nights": 2}, "_id": 7}
    jsonschema.validate(arguments, definition_of(book)["function"]["parameters"])
    calls = call_text("weather", city="Oslo") + "\n" + call_text("book", **arguments)
    with ScriptedModel.agent(calls, "Done") as model:
        chat = model.chat(tools=[weather, book])
        assert chat.send("Go").finish_reason == "tool_calls" and not results(chat)
        assert chat.run_tools().text == "Done"
        first, second = results(chat)
        assert first == "rain in Oslo for 1 days"
        assert json.loads(second) == {"stay": arguments["stay"], "end": "2030-02-02", "id": 7}


def calling(name, **arguments):
    call = {"id": "1", "function": {"name": name, "arguments": json.dumps(arguments)}}
    return [*HI, {"role": "assistant", "tool_calls": [call]}]


@pytest.mark.parametrize(
    "tool",
    [
        partial(weather, city="Secretville"),
        update_wrapper(partial(weather, "Secretville"), weather),
        cache(partial(weather, city="Secretville")),
    ],
    ids=["plain", "with update_wrapper", "under a decorator"],
)
def test_the_model_neither_sees_nor_overrides_what_partial_fixes(tool):
    assert definition_of(tool)["function"]["description"].startswith("The weather")
    with ScriptedModel.agent("Oh") as model:
        for arguments, result in [
            ({"days": 2}, "rain in Secretville for 2 days"),
            ({"city": "Oslo"}, "Error: invalid arguments: city: Extra inputs"),
            ({"days": "many"}, "Error: invalid arguments: days: Input should be a valid integer"),
        ]:
            chat = model.chat(messages=calling("weather", **arguments))
            chat.run_tools(tools=[tool])
            assert results(chat)[0].startswith(result)
        assert "Secretville" not in model.prompt()


def test_a_partial_may_have_a_name_and_a_docstring_of_its_own():
    tool = partial(weather, "Oslo")
    tool.__name__, tool.__doc__ = "oslo", "Its weather."
    described = definition_of(tool)["function"]
    assert (described["name"], described["description"]) == ("oslo", "Its weather.")


def test_only_the_types_of_the_models_parameters_must_exist():
    def find(stays: list["Stay"], database: "Absent") -> "Absent": ...  # noqa: F821

    schema = definition_of(partial(find, database=None))["function"]["parameters"]
    assert schema["required"] == ["stays"] and "nights" in schema["$defs"]["Stay"]["properties"]


@pytest.mark.filterwarnings("error")
def test_a_default_that_json_cannot_hold_is_not_shown_and_still_applies():
    unset = object()

    def shop(most: float = math.inf, after=unset):
        return f"{most} {after is unset}"

    with ScriptedModel.agent("Oh") as model:
        chat = model.chat(messages=calling("shop"), tools=[shop])
        chat.run_tools()
        assert results(chat) == ["inf True"] and '"default"' not in model.prompt()


def test_what_a_function_raises_reaches_the_caller_and_not_the_model(model):
    def fail():
        raise KeyError("secret")

    chat = model.chat(messages=calling("fail"), tools=[fail])
    with pytest.raises(KeyError):
        chat.run_tools()
    assert not results(chat) and not model.requests


async def where():
    """Names the thread."""
    return threading.current_thread().name


class Where:
    async def __call__(self):
        """Names the thread."""
        return await where()


@pytest.mark.parametrize("tool", [where, Where(), wraps(where)(lambda: where())])
def test_a_coroutine_function_runs_on_the_loop(tool):
    described = definition_of(tool)["function"]
    assert described["description"] == "Names the thread."
    with ScriptedModel.agent("Oh") as model:
        chat = model.chat(messages=calling(described["name"]), tools=[tool])
        with pytest.raises(RequestError, match="use arun_tools"):
            chat.run_tools()
        asyncio.run(chat.arun_tools())
        assert results(chat) == [threading.current_thread().name]


def test_a_saved_chat_keeps_the_definitions_and_takes_the_functions_back(tmp_path):
    with ScriptedModel.agent("Oh") as model:
        model.engine.layout = "scripted"
        model.chat(messages=calling("weather", city="Oslo"), tools=[weather]).save(tmp_path / "c")
        assert model.resume(tmp_path / "c").settings["tools"] == [definition_of(weather)]
        with pytest.raises(RequestError, match="no Python function"):
            model.resume(tmp_path / "c").run_tools()
        assert model.resume(tmp_path / "c", tools=[weather]).run_tools().text == "Oh"


def opaque(thread: threading.Thread): ...


def undefined(value: "Absent"): ...  # noqa: F821


def prose(city: "its name"): ...  # noqa: F722


@pytest.mark.parametrize(
    ("tool", "cause"),
    [(opaque, "opaque.*Thread"), (undefined, "Absent"), (prose, "its name"), (lambda: 0, "lambda")],
)
def test_a_function_that_cannot_be_described_is_refused(model, tool, cause):
    with pytest.raises(RequestError, match=cause):
        model.chat(tools=[tool])
