"""No value in any place of a valid body gets a 500, or a stream that breaks off."""

import copy

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from tests.scripted import HI, TOOLS

FUNCTION = TOOLS[0]["function"]
TEXT = [{"type": "text", "text": "Hi"}]
CALL = {"id": "1", "type": "function", "function": {"name": "weather", "arguments": "{}"}}
SCHEMA = {"type": "json_schema", "schema": FUNCTION["parameters"]}
SHARED = {"stream": True, "logit_bias": [[5, 1]], "stop": ["x"], "samplers": ["top_k"], "seed": 1}
BODIES = {
    "chat/completions": {
        "messages": [
            {"role": "user", "content": TEXT},
            {"role": "assistant", "reasoning_content": "Hm", "tool_calls": [CALL]},
            {"role": "tool", "tool_call_id": "1", "content": "42"},
        ],
        "tools": TOOLS[:1],
        "tool_choice": {"allowed_tools": {"mode": "auto", "tools": [CALL]}},
        "chat_template_kwargs": {"a": 1},
        "reasoning_effort": "low",
        "reasoning_budget": 2,
        "logprobs": True,
        "top_logprobs": 1,
        "n": 2,
    },
    "completions": {
        "prompt": ["a", [5]],
        "echo": True,
        "logprobs": 1,
        "best_of": 2,
        "grammar": 'root ::= "red"',
        "grammar_lazy": True,
        "grammar_triggers": [{"type": 1, "value": "red"}],
        "preserved_tokens": ["<|im_start|>"],
    },
    "responses": {
        "input": [
            *HI,
            {"type": "reasoning", "summary": TEXT, "encrypted_content": "tokenmill:"},
            {"type": "function_call", "call_id": "1", **CALL["function"]},
            {"type": "function_call_output", "call_id": "1", "output": TEXT},
        ],
        "tools": [{"type": "namespace", "name": "n", "tools": [{"type": "function", **FUNCTION}]}],
        "tool_choice": {"type": "function", "name": "weather"},
        "text": {"format": SCHEMA},
        "top_logprobs": 0,
    },
    "messages": {
        "system": TEXT,
        "messages": [
            *HI,
            {
                "role": "assistant",
                "content": [{"type": "tool_use", "id": "1", "name": "f", "input": {}}],
            },
            {
                "role": "user",
                "content": [{"type": "tool_result", "tool_use_id": "1", "content": TEXT}],
            },
        ],
        "tools": [{"name": "f", "input_schema": FUNCTION["parameters"]}],
        "tool_choice": {"type": "auto"},
        "thinking": {"type": "enabled", "budget_tokens": 2},
        "output_config": {"format": SCHEMA, "effort": "low"},
    },
}
NATIVE = {
    "prompt": [{"prompt_string": "a"}, [5, "b"]],
    "n_cmpl": 2,
    "n_probs": 2,
    "id_slot": 1,
    "lora": [],
    "response_fields": ["generation_settings", "prompt", "timings/prompt_n"],
    "dry_sequence_breakers": ["a"],
    "negative_prompt": "a",
    **dict.fromkeys(["post_sampling_probs", "return_progress", "timings_per_token"], True),
    **dict.fromkeys(["return_tokens", "cache_prompt", "ignore_eos"], True),
    **dict.fromkeys(["n_indent", "t_max_predict_ms", "n_keep", "n_discard", "cfg_scale"], 1),
}
BODIES = {f"/v1/{route}": body for route, body in BODIES.items()} | {"/completion": NATIVE}
VALUES = [None, True, -1, 0, 2**70, 0.5, float("nan"), "", "x", [], [None], [[]], {}, {"type": []}]


def places(value, path=()):
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield (*path, key)
            yield from places(value[key], (*path, key))


def with_value(body, place, value):
    inner = body = copy.deepcopy(body)
    for key in place[:-1]:
        inner = inner[key]
    inner[place[-1]] = value
    return body


@pytest.mark.parametrize("route", BODIES)
def test_a_body_with_any_one_value_replaced_is_answered_or_refused(agent, caplog, route):
    served, body = agent("<think>Hm</think>red"), BODIES[route] | SHARED
    assert served.raw(route, body | {"n_predict": 3})[0] == 200

    @settings(
        max_examples=30, derandomize=True, deadline=None, suppress_health_check=[*HealthCheck]
    )
    @given(st.sampled_from([*places(body)]), st.sampled_from(VALUES))
    def check(place, value):
        status, raw = served.raw(route, with_value(body, place, value) | {"n_predict": 3})
        assert status in (200, 400) and b"see its log" not in raw

    check()
    assert not caplog.records
