"""The OpenAPI description, and requests that Schemathesis makes of it, on tiny real models.

API_EXAMPLES asks for more requests, with a new seed unless API_SEED names one.
"""

import base64
import itertools
import json
import logging
import math
import os
import random
import socket
import subprocess
import sys
from contextlib import ExitStack, closing

import huggingface_hub.constants
import pytest
import schemathesis
from hypothesis import HealthCheck, Phase, given, seed, settings

import tokenmill
from tests.media.samples import noise, recorded, saved, tone
from tests.scripted import AGENT_TEMPLATE, HI, PATIENCE, TOOLS
from tests.server.conftest import Served
from tests.server.llama import get, refused
from tokenmill.options import Options, SamplingOptions, declared
from tokenmill.server import create_app, page
from tokenmill.server.apis.common.options import GenerationBody

LONG = "API_EXAMPLES" in os.environ
EXAMPLES = int(os.environ.get("API_EXAMPLES", 4))
SEED = int(os.environ.get("API_SEED", random.getrandbits(32) if LONG else 0))

ROUTES = {
    (route.path_format, method.lower())
    for route in create_app([]).routes
    for method in route.methods - {"HEAD"}
    if route.path not in page.PATHS
}
PICTURE = base64.b64encode(saved(noise(16, 16))).decode()
CHAT = {"messages": HI}
# For routes that run a model, a request that it answers. Generated fields are added to it.
VALID = {
    "/v1/chat/completions": CHAT,
    "/chat/completions": CHAT | {"tools": TOOLS},
    "/v1/chat/completions/input_tokens": CHAT,
    "/v1/completions": {"prompt": "Hi"},
    "/v1/responses": {"input": "Hi"},
    "/responses": {"input": "Hi", "stream": True},
    "/v1/responses/input_tokens": {"input": "Hi"},
    "/v1/messages": CHAT,
    "/v1/messages/count_tokens": CHAT,
    "/completion": {"prompt": "Hi", "stream": True},
    "/completions": {"prompt": "Hi", "model": "pair"},
    "/infill": {"input_prefix": "def", "input_suffix": ":"},
    "/tokenize": {"content": "Hi"},
    "/detokenize": {"tokens": [5]},
    "/apply-template": CHAT,
    "/v1/embeddings": {"model": "embed", "input": "Hi"},
    "/embedding": {"model": "embed", "input": ["Hi", "there"]},
    "/embeddings": {"input": "Hi"},
    "/rerank": {"model": "rank", "query": "sky", "documents": ["blue", "red"]},
    "/v2/rerank": {"model": "rank", "query": "sky", "documents": ["blue", "red"]},
    "/v1/audio/transcriptions": {"model": "hear", "file": recorded(tone(0.2))},
    "/api/chat": CHAT,
    "/api/generate": {"model": "see", "prompt": "Hi", "images": [PICTURE]},
    "/api/embed": {"model": "embed", "input": "Hi"},
    "/api/embeddings": {"model": "embed", "prompt": "Hi"},
}


def test_the_description_is_valid_and_has_every_route(red):
    described = get(red, "/openapi.json")
    schemathesis.openapi.from_dict(described).validate()
    assert {(path, m) for path, methods in described["paths"].items() for m in methods} == ROUTES
    ids = [each["operationId"] for path in described["paths"].values() for each in path.values()]
    assert len(set(ids)) == len(ids)


def test_every_field_has_a_type_and_a_limit_is_the_records_own(red):
    schemas = get(red, "/openapi.json")["components"]["schemas"]
    typed = {"type", "anyOf", "oneOf", "$ref"}
    assert not [
        (name, field)
        for name, schema in schemas.items()
        for field, shape in schema.get("properties", {}).items()
        if not typed & shape.keys()
    ]
    fields = schemas["MessagesBody"]["properties"]
    assert fields["messages"]["maxItems"] == 16384 and "type" in fields["min_p"]["anyOf"][0]
    assert {"type": "string"} in schemas["ResponsesBody"]["properties"]["input"]["anyOf"]


def test_an_option_has_its_declared_range_and_help(red):
    schemas = get(red, "/openapi.json")["components"]["schemas"]
    for name in "ChatBody", "OllamaOptions":
        top_p = schemas[name]["properties"]["top_p"]
        assert top_p["anyOf"][0] == {"type": "number", "minimum": 0, "maximum": 1}
        assert top_p["description"] == f"{declared(Options)['top_p'].help} Default: 0.95."
    assert schemas["RerankBody"]["properties"]["top_n"]["anyOf"][0]["minimum"] == 0
    assert schemas["TranscriptionForm"]["properties"]["temperature"]["anyOf"][0]["minimum"] == 0
    chat = schemas["ChatBody"]["properties"]
    assert chat["n"]["anyOf"][0]["maximum"] == declared(Options)["n"].most
    assert chat["n_predict"]["description"] == declared(Options)["max_tokens"].help


def test_a_new_option_is_not_opened_to_the_network_unnoticed():
    """If this fails, decide whether any client may set the option. `media` reads local files."""
    assert GenerationBody.passed_options.keys() - declared(SamplingOptions).keys() == {
        *("stop", "ignore_eos", "n_indent", "t_max_predict_ms", "preserved_tokens"),
        *("json_schema", "regex", "choices", "grammar", "grammar_lazy", "grammar_triggers"),
        *("cache_prompt", "cache_reuse", "context_shift", "n_keep", "n_discard"),
        *("grp_attn_n", "grp_attn_w", "cfg_scale", "negative_prompt"),
        *("tools", "tool_choice", "parallel_tool_calls", "enable_thinking", "reasoning_effort"),
        *("reasoning_format", "reasoning_budget", "chat_template", "chat_template_kwargs"),
        *("add_generation_prompt", "cache_salt", "truncate"),
    }


def test_it_tells_the_prefix_and_where_a_key_is_needed(serve):
    served = serve("red", api_keys=["key"], api_prefix="/llm")
    described = json.loads(served.raw("/llm/openapi.json", None, {"X-Api-Key": "key"})[1])
    assert described["servers"] == [{"url": "/llm"}]
    paths = described["paths"].items()
    free = [path for path, methods in paths for each in methods.values() if not each["security"]]
    assert free == ["/health", "/v1/health"]


def test_a_server_starts_without_it():
    code = "import sys, tokenmill.server as s; s.create_app([]); print(*sys.modules)"
    modules = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout
    assert "tokenmill.server.app" in modules and "tokenmill.server.apis.openapi" not in modules


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    """A model of each kind, in a process that can reach nothing but their server."""
    from tests.fuzz import subjects  # imports torch

    with ExitStack() as stack:
        patch = stack.enter_context(pytest.MonkeyPatch.context())
        patch.chdir(root := tmp_path_factory.mktemp("api"))
        patch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
        patch.setenv("no_proxy", "*")

        small = {"threads": 1, "disk_cache": False}

        def load(name, write, *family, **options):
            (root / name).mkdir()
            write(*family, root / name)
            model = tokenmill.load(root / name / "model", name=name, **small, **options)
            return stack.enter_context(model)

        brief = {"defaults": {"max_tokens": 4}}
        talk = {"lora": [root / "talk/lora"], "chat_template": AGENT_TEMPLATE}
        models = [
            load("talk", subjects.adapter, "llama", **talk, **brief),
            load("see", subjects.tower, "smolvlm", **brief),
            load("pair", subjects.encoder, "t5", **brief),
            load("embed", subjects.encoder, "bert"),
            load("rank", subjects.reranker),
            load("hear", subjects.whisper),
        ]
        models[0].checkpoint.fim = {"pre": 0, "suf": 1, "mid": 2}
        (slots := root / "slots").mkdir()
        served = stack.enter_context(closing(Served(models, (), slot_save_path=slots, props=True)))
        get(served, "/health")  # On Windows, an event loop connects to itself as it starts.
        confine(patch, ("127.0.0.1", served.port))
        yield served


def confine(patch, ours):
    """No other name is resolved and no other address contacted, whatever a request holds."""
    resolve, connect = socket.getaddrinfo, socket.socket.connect

    def check(address):
        if address != ours:
            raise OSError(0, "this test reaches only its own server")

    patch.setattr(socket, "getaddrinfo", lambda *to, **how: check(to[:2]) or resolve(*to, **how))
    patch.setattr(socket.socket, "connect", lambda sock, to: check(to) or connect(sock, to))


def test_no_url_in_a_request_is_looked_up(served):
    with socket.create_server(("127.0.0.1", 0)) as other:
        url = f"http://127.0.0.1:{other.getsockname()[1]}/"
        message = {"role": "user", "content": [{"type": "image_url", "image_url": {"url": url}}]}
        said = refused(served, "/v1/chat/completions", {"model": "see", "messages": [message]})
    assert "reaches only its own server" in said


@pytest.fixture
def no_errors(caplog):
    """A stream has the status 200 whatever happens in it, but a failure is in the log."""
    yield
    assert not [each for each in caplog.get_records("call") if each.levelno >= logging.ERROR]


@pytest.fixture(scope="module")
def schema(served):
    return schemathesis.openapi.from_url(f"http://127.0.0.1:{served.port}/openapi.json")


@pytest.mark.parametrize(("path", "method"), sorted(ROUTES))
def test_no_generated_request_gets_a_500(schema, no_errors, path, method):
    operation, answers = schema[path][method], 0
    for mode in schemathesis.GenerationMode:
        for case in examples(operation, mode):
            send(case)
            if path in VALID and isinstance(case.body, dict):
                answers += grow(operation, case.body)
    assert answers or path not in VALID


# Many options do nothing unless another is set.
ACTIVE = {"dry_multiplier": 1, "repeat_penalty": 1.1, "xtc_probability": 0.5, "dynatemp_range": 0.5}
EXTREMES = [-(2**63), -1, 0, 2**31, 10**400, 5e-324, 1e308, -1e308, math.inf, math.nan]


@pytest.mark.parametrize(
    ("path", "beside"),
    [
        ("/completion", ACTIVE | {"n_probs": 2, "post_sampling_probs": True}),
        ("/completion", {"mirostat": 1, "negative_prompt": "a", "cfg_scale": 2, "n_probs": 2}),
        ("/v1/chat/completions", {"mirostat": 2, "grp_attn_n": 2, "grp_attn_w": 4}),
        ("/v1/embeddings", {}),
        ("/rerank", {}),
        ("/api/embed", {}),
    ],
)
def test_nor_does_an_extreme_number(served, schema, no_errors, path, beside):
    described, body = schema.raw_schema, VALID[path] | beside
    content = described["paths"][path]["post"]["requestBody"]["content"]["application/json"]
    fields = described["components"]["schemas"][content["schema"]["$ref"].split("/")[-1]]
    numbers = [
        name
        for name, shape in fields["properties"].items()
        if {"integer", "number"} & {each.get("type") for each in shape.get("anyOf", [])}
    ]
    assert numbers and served.raw(path, body)[0] == 200
    for name, value in itertools.product(numbers, EXTREMES):
        limit = {"n_predict": 4} if name != "n_predict" else {}
        status, raw = served.raw(path, body | {name: value} | limit)
        assert status in (200, 400) and b'data: {"error"' not in raw, (name, value)


@pytest.mark.skipif(not LONG, reason="only with API_EXAMPLES")
def test_nor_does_a_value_at_the_edge_of_any_field(served, no_errors, tmp_path):
    """Schemathesis's own command, which also leaves fields out and tries other methods."""
    from schemathesis.cli import schemathesis as command

    config = tmp_path / "schemathesis.toml"
    config.write_text('checks.not_a_server_error.expected-statuses = ["2xx", "3xx", "4xx", "501"]')
    line = f"run http://127.0.0.1:{served.port}/openapi.json --checks not_a_server_error"
    line += f" --phases coverage --seed {SEED} --request-timeout {PATIENCE} --warnings off"
    with pytest.raises(SystemExit) as ended:
        command.main(["--config-file", str(config), *line.split()])
    assert ended.value.code == 0


def examples(operation, mode):
    cases = []
    quiet = {"deadline": None, "database": None, "suppress_health_check": [*HealthCheck]}

    @seed(f"{SEED} {operation.label}")
    @settings(max_examples=EXAMPLES, phases=[Phase.generate], **quiet)
    @given(operation.as_strategy(generation_mode=mode))
    def collect(case):
        cases.append(case)

    if mode.is_positive or operation.body:  # Any text is a valid name of a model or of a slot.
        collect()
    return cases


def grow(operation, generated):
    """Add each field that the server takes to a valid body. Returns the number of answers.

    With dozens of fields, a generated body is nearly always refused before a model sees it.
    """
    body, answers = VALID[operation.path], 0
    media_type = operation.body[0].media_type
    for name, value in generated.items():
        wider = body | {name: value}
        if send(operation.Case(body=wider, media_type=media_type)) == 200:
            body, answers = wider, answers + 1
    return answers


def send(case):
    body = case.body if isinstance(case.body, dict) else {}
    if body.get("context_shift") is True or body.get("shift") is True:  # or it may rightly not end
        body |= {"n_predict": 600, "options": {"num_predict": 600}}
    sent = f"API_SEED={SEED}: {case.method} {case.path} {case.query} {case.body!r:.4000}"
    try:
        reply = case.call(timeout=PATIENCE)
    except Exception as error:
        error.add_note(sent)
        raise
    # Routes that Ollama has and we lack are 501.
    assert reply.status_code < 500 or reply.status_code == 501, sent
    assert b"see its log" not in reply.content, sent
    return reply.status_code
