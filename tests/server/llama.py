"""A client for llama.cpp's routes."""

import json


def get(served, path):
    status, raw = served.raw(path)
    assert status == 200, raw
    return json.loads(raw)


def ask(served, path, **body):
    status, raw = served.raw(path, body)
    assert status == 200, raw
    return json.loads(raw)


def refused(served, path, body, status=400):
    """The error's message."""
    code, raw = served.raw(path, body)
    assert code == status, raw
    return json.loads(raw)["error"]["message"]


def events(served, path, **body):
    status, raw = served.raw(path, body | {"stream": True})
    assert status == 200, raw
    lines = raw.decode().split("\n\n")[:-1]
    if path.startswith("/v1"):
        assert lines.pop() == "data: [DONE]"
    return [json.loads(line.removeprefix("data: ")) for line in lines]


def complete(served, prompt, stream=False, path="/completion", **fields):
    """A stream's pieces are put back into its results."""
    if not stream:
        return ask(served, path, prompt=prompt, **fields)
    chunks = events(served, path, prompt=prompt, **fields)
    results = {chunk["index"]: chunk for chunk in chunks if chunk["stop"]}
    assert all(result["content"] == "" and result["tokens"] == [] for result in results.values())
    for piece in (chunk for chunk in chunks if not chunk["stop"]):
        result = results[piece["index"]]
        for key in piece.keys() & {"content", "tokens", "completion_probabilities"}:
            result[key] = result.get(key, []) + piece[key]
    return [results[index] for index in range(len(results))] if len(results) > 1 else results[0]
