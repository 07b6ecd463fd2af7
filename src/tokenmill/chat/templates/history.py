"""Rewrites a conversation so that the template shows all of it, in place and in order.

How a message is rewritten never depends on later turns. So each turn's prompt starts like the one
before, and finds that start in the cache.
"""

from collections import OrderedDict, deque
from collections.abc import Iterator
from itertools import chain, groupby
from typing import Any

from tokenmill.chat.dialects import GENERIC, Call
from tokenmill.chat.templates.capabilities import TemplateCapabilities

Message = dict[str, Any]


def adapt(
    messages: list[Message], tools: list[Any], template: TemplateCapabilities
) -> dict[str, Any]:
    """The values of the template's variables `messages` and `tools`."""
    if any(message["role"] == "tool" or "tool_calls" in message for message in messages):
        messages = _with_calls(messages, template)
    if tools and (template.dialect is GENERIC or not template.shows_tools):
        messages, tools = _with_instructions(messages, template.dialect.instructions(tools)), []
    if tools and not template.takes_null_type:
        tools = _with_null_as_option(tools)
    field = template.native_dialect.reasoning_field
    messages = [
        {field: m["reasoning_content"], **m} if m.get("reasoning_content") else m for m in messages
    ]
    return {"messages": _with_system_placed(messages, template), "tools": tools or None}


def _with_calls(messages: list[Message], template: TemplateCapabilities) -> list[Message]:
    messages = list(_with_ids(messages, template))
    if template.drops_content_of_calls:
        messages = list(_with_content_repeated(messages))
    if not template.dialect.parallel:
        messages = list(_one_call_each(messages))
    adapted: list[Message] = []
    for are_results, run in groupby(messages, _is_result):
        if are_results and not template.shows_results:
            results = (f"<tool_response>\n{m['content']}\n</tool_response>" for m in run)
            adapted.append({"role": "user", "content": "\n".join(results)})
        else:
            adapted += (_adapt_call(m, template) if "tool_calls" in m else m for m in run)
    return adapted


def _is_result(message: Message) -> bool:
    return message["role"] == "tool" and "tool_calls" not in message


def _with_ids(messages: list[Message], template: TemplateCapabilities) -> Iterator[Message]:
    """Give every call an id that suits the template, and every result its call's id and name."""
    unanswered: OrderedDict[str, deque[str]] = OrderedDict()  # the calls' names, by id
    for index, message in enumerate(messages):
        if "tool_calls" in message:
            calls = [
                {**call, "id": template.dialect.call_id(call.get("id") or f"call_{index}_{number}")}
                for number, call in enumerate(message["tool_calls"])
            ]
            message, unanswered = {**message, "tool_calls": calls}, OrderedDict()
            for call in calls:
                unanswered.setdefault(call["id"], deque()).append(call["function"]["name"])
        elif message["role"] == "tool":
            given = message.get("tool_call_id")
            id = template.dialect.call_id(given or f"call_{index}")
            if not given:
                id = next(iter(unanswered), id)
            message = {**message, "tool_call_id": id}
            if id in unanswered:
                message["name"] = unanswered[id].popleft()
                if not unanswered[id]:
                    del unanswered[id]
        yield message


def _with_content_repeated(messages: list[Message]) -> Iterator[Message]:
    """Repeat what the assistant said beside its calls at the start of its next plain answer."""
    said: list[str] = []
    for message in messages:
        if "tool_calls" in message:
            said.append(message["content"])
        elif message["role"] == "assistant" and any(said):
            message, said = message | {"content": _joined(*said, message["content"])}, []
        yield message


def _one_call_each(messages: list[Message]) -> Iterator[Message]:
    """Turn a message with parallel calls into one message for each, followed by its result."""
    at = 0
    while at < len(messages):
        message, at = messages[at], at + 1
        if len(message.get("tool_calls", ())) < 2:
            yield message
            continue
        results: dict[str, list[Message]] = {}
        while at < len(messages) and _is_result(messages[at]):
            results.setdefault(messages[at]["tool_call_id"], []).append(messages[at])
            at += 1
        for call in message["tool_calls"]:
            yield {**message, "tool_calls": [call]}
            yield from results.pop(call["id"], ())
            message = {"role": "assistant", "content": ""}
        yield from chain.from_iterable(results.values())


def _adapt_call(message: Message, template: TemplateCapabilities) -> Message:
    """Move a message's calls and reasoning into its content if the template would drop them."""
    message = dict(message)
    content, reasoning = message["content"], message.get("reasoning_content", "")
    if not template.shows_calls:
        calls = [
            Call(call["id"], call["function"]["name"], call["function"]["arguments"])
            for call in message.pop("tool_calls")
        ]
        content = _joined(content, template.dialect.write(calls), between="\n")
    elif content and not template.dialect.allows_content_with_calls:
        content, message["reasoning_content"] = "", _joined(reasoning, content)
    # The model needs its reasoning to go on once it has the results.
    tags = (
        template.tags
        if reasoning and template.thinks and template.dialect.keeps_reasoning
        else None
    )
    if tags and not (template.shows_reasoning or template.native_dialect.content_start):
        content = f"{tags.open}\n{reasoning}\n{tags.close}\n{content}"
    return message | {"content": content}


def _with_instructions(messages: list[Message], text: str) -> list[Message]:
    first, *rest = messages
    if first["role"] != "system":
        return [{"role": "system", "content": text}, *messages]
    return [first | {"content": _joined(first["content"], text)}, *rest]


def _with_null_as_option(value: Any) -> Any:
    """Each `type` that allows null becomes the `anyOf` that says the same."""
    if isinstance(value, list):
        return [_with_null_as_option(item) for item in value]
    if not isinstance(value, dict):
        return value
    types = value["type"] if isinstance(value.get("type"), list) else [value.get("type")]
    inner = {key: _with_null_as_option(item) for key, item in value.items()}
    if "null" in types:
        del inner["type"]
        inner.setdefault("anyOf", [{"type": kind} for kind in types])
    return inner


def _with_system_placed(messages: list[Message], template: TemplateCapabilities) -> list[Message]:
    """Turn a system message that the template would refuse, drop or move into ordinary text.

    It becomes a user message, or joins the message before it. User messages in a row are joined
    too, if the template demands that roles alternate.
    """
    placed: list[Message] = []
    texts: list[list[str]] = []  # the parts of each placed message's content
    for message in messages:
        role, last = message["role"], placed[-1]["role"] if placed else None
        unsupported = role == "system" and not (
            template.takes_system_later if placed else template.takes_system_first
        )
        # It must join a tool result, since in many templates a user message ends the tool loop.
        joins = (unsupported and last in ("system", "tool")) or (
            last == "user" and (unsupported or role == "user") and template.alternates
        )
        if joins:
            texts[-1].append(message["content"])
        else:
            placed.append(message | {"role": "user"} if unsupported else message)
            texts.append([message["content"]])
    return [m | {"content": _joined(*own)} for m, own in zip(placed, texts, strict=True)]


def _joined(*texts: str, between: str = "\n\n") -> str:
    return between.join(filter(None, texts))
