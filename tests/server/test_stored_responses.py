"""`previous_response_id` and the store behind it, through the real client."""

import openai
import pytest

from tests.scripted import HI
from tests.server.test_responses import PARIS, WEATHER, ask
from tokenmill.server.apis.responses.store import ResponseStore, StoredResponse


def go_on(served, response, input="More", **options):
    return ask(served, False, input, previous_response_id=response.id, **options)


def is_unknown(served, response, **options):
    with pytest.raises(openai.BadRequestError, match="send the whole history") as info:
        go_on(served, response, **options)
    return info.value.code == "previous_response_not_found"


def test_a_tool_loop_gives_the_prompt_that_the_whole_history_would(agent, stream):
    served = agent(f"<think>Ask.</think>One moment.{PARIS}", "Sunny.")
    first = ask(served, stream, tools=[WEATHER], instructions="Be brief.")
    result = {"type": "function_call_output", "call_id": first.output[-1].call_id, "output": "21"}
    options = {"tools": [WEATHER], "instructions": "Be kind."}
    second = ask(served, stream, [result], previous_response_id=first.id, **options)
    third = go_on(served, second, **options)
    assert (third.previous_response_id, third.store) == (second.id, True)
    assert third.usage.input_tokens_details.cached_tokens >= second.usage.input_tokens
    more = {"role": "user", "content": "More"}
    ask(served, False, [*HI, *first.output, result, *second.output, more], **options)
    assert served.model.prompt(2) == served.model.prompt(3)
    assert "Be brief." not in served.model.prompt(2)
    counted = served.client.responses.input_tokens.count(
        model="any", input="More", previous_response_id=second.id, **options
    )
    assert counted.input_tokens == third.usage.input_tokens


def test_every_kind_of_item_is_stored_whole(agent):
    served = agent("Fine.")
    note = {"type": "input_file", "filename": "a.txt", "file_data": "aGVsbG8="}
    outcome = {"stdout": "a", "stderr": "b", "outcome": {"type": "exit", "exit_code": 2}}
    given = [
        {"role": "user", "content": [note, {"type": "input_text", "text": "Grüße"}]},
        {"role": "assistant", "content": [{"type": "refusal", "refusal": "No."}]},
        {"type": "additional_tools", "role": "developer", "tools": [WEATHER]},
        {"type": "shell_call", "call_id": "a", "action": {"commands": ["ls"]}},
        {"type": "shell_call_output", "call_id": "a", "output": [outcome]},
        {"type": "apply_patch_call", "call_id": "b", "operation": {"path": "x"}},
        {"type": "local_shell_call_output", "id": "b", "output": "done"},
        {"type": "custom_tool_call", "call_id": "c", "name": "f", "input": "text"},
        {"type": "web_search_call", "results": [{"source_website_url": "u", "caption": "c"}]},
    ]
    go_on(served, ask(served, False, given))
    assert served.model.prompt().startswith(served.model.prompt(0) + "Fine.")


def test_a_conversation_may_branch_and_outgrow_the_context(red):
    last = first = ask(red, False, "Start")
    for n in range(12):
        last = go_on(red, last, f"<{n}> " + "word " * 60, truncation="auto")
    kept = [n for n in range(12) if f"<{n}>" in red.model.prompt()]
    assert last.left_out == [*range(2 + 2 * kept[0])] and 1 < len(kept) < 12
    go_on(red, first, "Other")
    assert "Start" in red.model.prompt() and "word" not in red.model.prompt()


def test_a_response_can_be_fetched_and_deleted(red, stream):
    first = ask(red, stream)
    second = go_on(red, first)
    assert red.client.responses.retrieve(second.id) == second
    assert red.client.responses.retrieve(first.id).output_text == "red green"
    with pytest.raises(openai.BadRequestError, match="stream"):
        red.client.responses.retrieve(first.id, stream=True)
    red.client.responses.delete(first.id)
    with pytest.raises(openai.NotFoundError):
        red.client.responses.retrieve(first.id)
    assert is_unknown(red, first) and is_unknown(red, second)


def test_the_input_of_a_response_is_listed_in_pages(red):
    patch = {"type": "apply_patch_call", "call_id": "a", "operation": {"path": "x"}}
    done = {"type": "apply_patch_call_output", "call_id": "a", "status": "completed"}
    first = ask(red, False, [*HI, patch, done])
    second, listed = go_on(red, first), red.client.responses.input_items.list
    asked, call, _, answer, more = found = [*listed(second.id, order="asc", limit=2)]
    assert (asked.content[0].text, call.operation.path, more.content[0].text) == ("Hi", "x", "More")
    assert answer == first.output[0] and len({item.id for item in found}) == 5
    assert listed(second.id).data == found[::-1] and listed(first.id).data == found[2::-1]
    for bad in {"limit": 0}, {"order": "up"}, {"after": "nothing"}:
        with pytest.raises(openai.BadRequestError, match=min(bad)):
            listed(second.id, **bad)


def test_nothing_is_kept_if_the_client_or_the_operator_says_so(red, serve):
    off = serve("red", response_store=0)
    for served, response in (red, ask(red, False, store=False)), (off, ask(off, True)):
        assert response.store is False and is_unknown(served, response)


def test_a_key_reaches_only_its_own_responses_and_evicts_only_those(serve):
    served = serve("red", api_keys=["none", "other"], response_store=1)
    other = {"extra_headers": {"Authorization": "Bearer other"}}
    ours, theirs = ask(served, False), ask(served, False, **other)
    assert is_unknown(served, theirs)
    responses = served.client.responses
    for reach in responses.retrieve, responses.delete, responses.input_items.list:
        with pytest.raises(openai.NotFoundError):
            reach(theirs.id)
    for _ in range(3):
        assert ask(served, False, metadata={"padding": "x" * 400_000}).store
    assert not ask(served, False, metadata={"padding": "x" * (1 << 20)}).store
    assert is_unknown(served, ours) and go_on(served, theirs, **other).output_text == "red"


def stored(id, previous_id=None):
    return StoredResponse(id, previous_id, b"[]", b"{}")


def test_a_conversation_in_use_outlasts_newer_responses():
    store = ResponseStore(4 * stored("").size)
    for response in stored("a"), stored("b", "a"), stored("c"), stored("d"):
        store.add("key", response)
    assert [response.id for response in store.conversation("key", "b")] == ["a", "b"]
    store.add("key", stored("e", "b"))
    assert [id for id in "abcde" if store.get("key", id)] == [*"abde"]


def test_many_keys_together_are_bounded_and_the_fullest_gives_way():
    store = ResponseStore(4 * stored("").size)
    store.add("modest", stored("a"))
    for key in "123456":
        for id in "abcd":
            assert store.add(key, stored(id))
    assert sum(bool(store.get(key, id)) for key in "123456" for id in "abcd") == 15
    assert store.get("modest", "a")
