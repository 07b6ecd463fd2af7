"""Every field, tool, item and block in the SDKs' request types is honoured, or refused by name.

Each is added to a valid request in turn, and must change what the engine is asked, or be listed
here with the reason why it need not. A new SDK's new field fails until someone decides about it.
"""

import base64
import json
import re
import types
import typing
from collections.abc import Mapping
from dataclasses import replace
from fnmatch import fnmatchcase
from functools import cache, partial

import anthropic.types.beta.message_create_params as beta_messages
import anthropic.types.message_create_params as messages
import openai.types.chat.completion_create_params as chat
import openai.types.completion_create_params as text
import openai.types.responses.response_create_params as responses
import pydantic
import pytest
import typing_extensions as hints
from ollama import _types as ollama

from tests.scripted import AGENT_TEMPLATE, HI

# By the end of a path, in which <x> is an object of the type or role x.
NO_EFFECT = {
    "about billing, routing, storage or logs": """
        model metadata user safety_identifier service_tier store storage_routing access_programs
        speed inference_geo billing_policy fallbacks fallback_credit_token server_timeout_minutes
        user_profile_id workspace_id betas diagnostics background_options keep_alive
    """,
    "hints for a cache, while every prompt is cached": """
        cache_control prompt_cache_key prompt_cache_retention prompt_cache_breakpoint prediction
        prompt_cache_options.mode ttl comparison_response_id context_compression image
    """,
    "it changes only a conversation that is too long": "truncation",
    "they shape the reply and not the engine's request": """
        stream stream_options eager_input_streaming display include generate_summary
        reasoning.summary
    """,
    "an earlier reply's bookkeeping": """
        input.*.id input.*.status input.*.execution <additional_tools>.role phase annotations
        <output_text>.logprobs caller toolset_name page_age block_binding
        <shell_call>.environment <shell_call_output>.max_output_length <function_call_output>.name
        <function_call_output>.namespace <image_result>.image_* <image_result>.thumbnail_*
    """,
    "only its maker can read it": "encrypted_content signature <redacted_thinking>*",
    "permissions that need not be used": "async allowed_callers defer_loading max_tool_calls",
    "the model is not shown an answer's schema or a result's, and a schema is always enforced": """
        json_schema.name json_schema.description json_schema.strict <json_schema>.name
        <json_schema>.description <json_schema>.strict output_schema
    """,
    "hints that no open model was trained on": "verbosity citations",
    "a file's bytes tell its format": "media_type",
    "left out, as the reply's tools show": """
        <web_search> <web_search_preview> <image_generation> <tool_search>
    """,
    "Ollama's, for loading a model": """
        numa num_ctx num_batch num_gpu main_gpu low_vram f16_kv logits_all vocab_only use_mmap
        use_mlock embedding_only num_thread
    """,
    "Ollama ignores them too, on a model that writes text": "penalize_newline width height steps",
}

SAMPLES = {
    "data": lambda n: base64.b64encode(b"sample %d" % n).decode(),
    "file_data": lambda n: base64.b64encode(b"sample %d" % n).decode(),
    "url": lambda n: "data:text/plain;base64," + SAMPLES["data"](n),
    "think": lambda n: ["low", "high"][n - 1],
    "arguments": lambda n: json.dumps({"a": n}),
}
SCHEMAS = ("schema", "parameters", "input_schema")


def alternatives(hint):
    """Without unions, None and wrappers. Each value of a literal is one."""
    origin, inner = hints.get_origin(hint), hints.get_args(hint)
    if origin in (hints.Required, hints.NotRequired, hints.Annotated):
        return alternatives(inner[0])
    if origin in (typing.Union, types.UnionType):
        found = [each for member in inner for each in alternatives(member)]
        # Anthropic's SDK also takes its own replies, which have the same form on the wire.
        return [
            each
            for each in found
            if not getattr(each, "__module__", "").startswith("anth") or hints.is_typeddict(each)
        ]
    if origin is hints.Literal:
        return [hints.Literal[value] for value in inner]
    return [] if hint is types.NoneType else [hint]


@cache
def fields_of(hint):
    """Each field's type and whether it is required, or None for a type that is no record."""
    if hints.is_typeddict(hint):
        found = hints.get_type_hints(hint, include_extras=True).items()
        return {name: (of, hints.get_origin(of) is hints.Required) for name, of in found}
    if isinstance(hint, type) and issubclass(hint, pydantic.BaseModel) and hint is not ollama.Image:
        found = hint.model_fields.items()
        return {of.alias or name: (of.annotation, of.is_required()) for name, of in found}
    return None


def item_of(hint):
    origin = hints.get_origin(hint)
    listed = (
        isinstance(origin, type) and not issubclass(origin, Mapping) and origin is not typing.IO
    )
    return hints.get_args(hint)[0] if listed else None


def sample(hint, name, n):
    """The least value of a type. Those for different `n` differ."""
    if (fields := fields_of(hint)) is not None:
        needed = (key for key, (_, required) in fields.items() if required or key == "type")
        return {key: sample(alternatives(fields[key][0])[0], key, n) for key in needed}
    if hints.get_origin(hint) is hints.Literal:
        return hints.get_args(hint)[0]
    if item := item_of(hint):
        return [sample(alternatives(item)[:n][-1], name, n)]
    if hint in (bool, int, float):
        return {bool: n == 2, int: n, float: n / 8}[hint]
    if hint in (str, ollama.Image):
        return SAMPLES.get(name, "sample{}".format)(n)
    if name in SCHEMAS:
        return {"type": "object", "properties": {f"p{n}": {"type": "string"}}}
    return {str(n): n}


def is_excused(path):
    spelled = "." + ".".join(path)
    return any(fnmatchcase(spelled, f"*.{end}") for end in " ".join(NO_EFFECT.values()).split())


class Walk:
    def __init__(self, served, route):
        self.served, self.route = served, route
        self.dropped, self.unnamed, self.outcomes, self.walked = [], [], {}, {}

    def outcome(self, body):
        """What the engine was asked, or the message of a refusal."""
        if (key := json.dumps(body)) not in self.outcomes:
            status, raw = self.served.raw(self.route, key.encode())
            assert status in (200, 400), (body, raw)
            if status == 400:
                error = json.loads(raw)["error"]
                self.outcomes[key] = error if isinstance(error, str) else error["message"]
            else:
                self.outcomes[key] = replace(self.served.model.requests[-1], confine_stops=None)
        return self.outcomes[key]

    def record(self, hint, value, put, path):
        """Whether a field of `value` has an effect, if any should. `put` makes a value's body."""
        if hint not in self.walked:
            self.walked[hint] = all(is_excused((*path, name)) for name in fields_of(hint))
            usual = self.outcome(put(value))
            for name, (of, _) in fields_of(hint).items():
                is_tag = name in ("type", "role") and value.get(name) and len(alternatives(of)) == 1
                if is_tag or is_excused(here := (*path, name)):
                    continue
                put_field = partial(lambda name, new: put(value | {name: new}), name)
                if self.field(of, put_field, here, usual, value.get(name) if not path else None):
                    self.walked[hint] = True
                else:
                    self.dropped.append(".".join(here))
        return self.walked[hint]

    def field(self, hint, put, path, usual, present=None, is_item=False):
        """Whether any value of the type has an effect. It joins the value that is `present`."""
        effect = False
        for each in alternatives(hint):
            if (item := item_of(each)) and any(map(fields_of, alternatives(item))):
                others = present if isinstance(present, list) else []
                put_item = partial(lambda others, new: put([new, *others]), others)
                effect |= self.field(item, put_item, path, self.outcome(put(others)), is_item=True)
                continue
            for n in (1,) if fields_of(each) else (1, 2):
                value = sample(each, path[-1], n)
                tag = (value.get("type") or value.get("role")) if fields_of(each) else None
                if is_excused(here := (*path, f"<{tag}>") if tag else path):
                    continue
                if isinstance(present, dict) and isinstance(value, dict) and not tag:
                    value |= present
                outcome = self.outcome(put(value))
                changes = outcome != usual
                if isinstance(outcome, str):
                    words = re.findall("[a-z_]{4,}|^n$", " ".join(here[-2:]))
                    if not any(word.removeprefix("input_") in outcome for word in words):
                        self.unnamed.append((".".join(here), outcome))
                elif fields_of(each):
                    changes |= self.record(each, value, put, here)
                    if is_item and not changes:
                        self.dropped.append(".".join(here))
                effect |= changes
        return effect


FUNCTION = {"name": "sample1", "parameters": {"type": "object"}}
OPENAI_TOOLS = [{"type": "function", "function": FUNCTION | {"name": "f"}}]
THOUGHT = {"role": "assistant", "content": [{"type": "thinking", "thinking": "Hm"}]}
REASONING = {"type": "reasoning", "summary": [{"type": "summary_text", "text": "Hm"}]}
ANTHROPIC = {
    "messages": [*HI, THOUGHT, *HI, THOUGHT, *HI],
    "max_tokens": 0,
    "thinking": {"type": "adaptive"},
}
ANTHROPIC["tools"] = [{"name": "f", "input_schema": {"type": "object"}}]
OLLAMA = {"stream": False, "logprobs": True, "options": {"num_predict": 1}}
REQUESTS = {
    "chat": (
        "/v1/chat/completions",
        chat.CompletionCreateParamsBase,
        {"messages": HI, "tools": OPENAI_TOOLS, "max_tokens": 0, "logprobs": True},
    ),
    "text": (
        "/v1/completions",
        text.CompletionCreateParamsBase,
        {"prompt": "Hi", "logprobs": 0, "max_tokens": 0},
    ),
    "responses": (
        "/v1/responses",
        responses.ResponseCreateParamsBase,
        {
            "input": [*HI, REASONING, *HI],
            "tools": [{"type": "function", "name": "f"}],
            "max_output_tokens": 1,
        },
    ),
    "messages": ("/v1/messages", messages.MessageCreateParamsBase, ANTHROPIC),
    "beta messages": ("/v1/messages", beta_messages.MessageCreateParamsBase, ANTHROPIC),
    "ollama chat": ("/api/chat", ollama.ChatRequest, OLLAMA | {"messages": HI}),
    "ollama generate": ("/api/generate", ollama.GenerateRequest, OLLAMA | {"prompt": "Hi"}),
}
# It shows all that a real template might.
TEMPLATE = "{{ reasoning_effort }}{% for m in messages %}{{ m.name }}{{ m.tool_call_id }}"
TEMPLATE += "{% for call in m.tool_calls %}{{ call.id }}{% endfor %}{% endfor %}" + AGENT_TEMPLATE


@pytest.mark.parametrize("name", REQUESTS)
def test_nothing_that_an_sdk_can_send_is_dropped_in_silence(agent, name):
    path, request, body = REQUESTS[name]
    walk = Walk(agent("", template=TEMPLATE), path)
    assert not isinstance(walk.outcome(body), str)
    assert walk.outcome(body | {"shoe_size": 44}) == walk.outcome(body)
    walk.record(request, body, lambda value: value, ())
    assert not walk.dropped
    assert not walk.unnamed
