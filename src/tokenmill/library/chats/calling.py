"""Answers a model's tool calls by running the Python functions among its tools."""

import inspect
import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from tokenmill.chat.functions import FunctionTool, as_json
from tokenmill.errors import RequestError


def run_calls(
    calls: Sequence[Mapping[str, Any]],
    tools: Sequence[object],
    awaiting: Callable[[Callable[[], Any]], Any] | None,
) -> list[Any]:
    """The result of each call, in order. `awaiting` runs a call that may return an awaitable.

    Invalid arguments are the model's mistake, so it gets them as a result and can try again. What a
    function raises is not shown to the model, since it may hold secrets.
    """
    known = {tool.name: tool for tool in map(FunctionTool, filter(callable, tools))}
    for name in (call["function"]["name"] for call in calls):  # before any function has run
        if name not in known:
            raise RequestError(
                f"the tool {name} is no Python function: give it in tools, or use send_results"
            )
        if inspect.iscoroutinefunction(known[name].function) and not awaiting:
            raise _needs_awaiting(name)
    results = []
    for call in calls:
        name, arguments = call["function"]["name"], call["function"].get("arguments") or "{}"
        try:
            run = known[name].bind(
                arguments if isinstance(arguments, str) else json.dumps(arguments)
            )
        except RequestError as error:
            results.append(f"Error: {error}")
            continue
        result = awaiting(run) if awaiting else run()
        if inspect.iscoroutine(result):  # A decorator or an object hid a coroutine function.
            result.close()
            raise _needs_awaiting(name)
        results.append(as_json(result))
    return results


def _needs_awaiting(name: str) -> RequestError:
    return RequestError(f"the tool {name} is a coroutine function: use arun_tools")
