"""The requests of the differential check, in the order in which both servers get them."""

from typing import Any, NamedTuple

STORY = "Once upon a time, there was a little"
COUNT = "1, 2, 3, 4,"
HI = [{"role": "user", "content": "Name a colour."}]
TURN = "<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\nHello! How can I help"
CODE = {"input_prefix": "def add(a, b):\n", "input_suffix": "\n\nprint(add(1, 2))\n"}
FILES = [{"filename": "util.py", "text": "def one():\n    return 1\n"}, {"text": "X = 2\n"}]
SCHEMA = {"type": "object", "properties": {"a": {"const": 1}}, "required": ["a"]}
VIM = {
    "prompt": "    return",
    "input_extra": [FILES[0] | {"time": [1, 2]}],
    "id_slot": 0,
    "samplers": ["top_k", "top_p", "infill"],
    "n_indent": 4,
    "top_k": 1,
    "top_p": 0.9,
    "stream": False,
    "cache_prompt": True,
    "t_max_prompt_ms": 500,
    "t_max_predict_ms": 60000,
    "model": "",
    "response_fields": ["content", "timings/prompt_n", "timings/predicted_n", "tokens_cached"],
}


class Case(NamedTuple):
    name: str
    path: str
    body: Any = None
    """None for a GET, and bytes for a body that is sent as it is."""


def _greedy(path: str, name: str, **body: Any) -> Case:
    return Case(name, path, {"temperature": 0, "n_predict": 8} | body)


def completion(name: str, prompt: Any = STORY, **body: Any) -> Case:
    return _greedy("/completion", name, **{"prompt": prompt, "return_tokens": True} | body)


def infill(name: str, **body: Any) -> Case:
    return _greedy("/infill", name, **CODE | {"return_tokens": True} | body)


def chat(name: str, **body: Any) -> Case:
    return _greedy("/v1/chat/completions", name, **{"messages": HI} | body)


def text(name: str, **body: Any) -> Case:
    return _greedy("/v1/completions", name, **{"prompt": STORY} | body)


def _slot(name: str, action: str, **body: Any) -> Case:
    return Case(name, f"/slots/1?action={action}", body)


CASES = [
    Case("health", "/health"),
    Case("models", "/v1/models"),
    Case("props", "/props"),
    Case("props by POST", "/props", {}),
    Case("unused slots", "/slots"),
    Case("no adapters", "/lora-adapters"),
    Case("no scales", "/lora-adapters", []),
    Case("scales that are no list", "/lora-adapters", {}),
    Case("unknown path", "/nowhere"),
    Case("tokenize", "/tokenize", {"content": "Hello,  wörld 42\r\n<|im_end|>"}),
    Case("tokenize as text", "/tokenize", {"content": "a<|im_end|>b", "parse_special": False}),
    Case("tokenize with BOS", "/tokenize", {"content": "Hi", "add_special": True}),
    Case("tokenize a mix", "/tokenize", {"content": [5, "a b", 6]}),
    Case("tokenize pieces", "/tokenize", {"content": "a🦩<|im_end|>", "with_pieces": True}),
    Case("tokenize nothing", "/tokenize", {}),
    Case("detokenize", "/detokenize", {"tokens": [1, 4093, 198, 19556, 2]}),
    Case("detokenize nothing", "/detokenize", {}),
    Case("template", "/apply-template", {"messages": HI}),
    Case("template, closed", "/apply-template", {"messages": HI, "add_generation_prompt": False}),
    Case("prefill", "/apply-template", {"messages": [*HI, {"role": "assistant", "content": "A"}]}),
    Case("template of nothing", "/apply-template", {}),
    completion("text"),
    completion("without tokens", return_tokens=False),
    completion("ids", [6403, 1980, 253, 655]),
    completion("mix", [6403, " upon a", 655]),
    completion("batch", [STORY, [6403, 1980], [6403, " upon a"]]),
    completion("batch of one", [COUNT]),
    completion("object", {"prompt_string": COUNT}),
    completion("end token", TURN, n_predict=40),
    completion("ignore_eos", TURN, n_predict=16, ignore_eos=True),
    completion("max_tokens", n_predict=None, max_tokens=3),
    completion("n_predict first", n_predict=2, max_tokens=5),
    completion("only the cache", n_predict=0),
    completion("stop", COUNT, stop=[" 7"], n_predict=20),
    completion("unmatched stop", COUNT, stop=[", 9"]),
    completion("n_probs", n_probs=3, n_predict=3),
    completion("n_probs to the end", TURN, n_probs=2, n_predict=40),
    completion("post-sampling", n_probs=3, post_sampling_probs=True, temperature=1, top_k=1),
    completion("two choices", n_cmpl=2),
    completion("fields", response_fields=["content", "timings/predicted_n", "no/such"]),
    completion("no fields", response_fields=[""], samplers=[], n_predict=0),
    completion("bias by id", logit_bias=[[8180, False], [7706, 3.0]]),
    completion("bias by text", logit_bias={" girl": -100, " boy": -100}),
    completion("penalties", COUNT, repeat_penalty=1.5, presence_penalty=0.5, repeat_last_n=16),
    completion("samplers as letters", samplers="kt", top_k=1, temperature=1),
    completion("grammar", grammar='root ::= " cat" | " dog"'),
    completion("schema", "JSON:", json_schema=SCHEMA, n_predict=30),
    completion("n_indent", "def f(x):\n    y = x + 1\n    return", n_indent=4, n_predict=30),
    completion("time limit", "a\nb\nc\nd\ne", t_max_predict_ms=1, n_predict=30),
    completion("no cache", cache_prompt=False, n_keep=-1),
    completion("full context", [*range(1000, 1508)], n_predict=20),
    completion("past the context", [*range(1000, 1600)]),
    completion("stream", stream=True),
    completion("stream to the end", TURN, stream=True, n_predict=40, n_probs=2),
    completion("stream to a stop", COUNT, stream=True, stop=[" 7"], n_predict=20),
    completion(
        "progress", "A new prompt", stream=True, return_progress=True, timings_per_token=True
    ),
    completion("empty list", []),
    completion("foreign id", [5, 999999]),
    completion("bad grammar", grammar="root ::= nothing"),
    completion("mistyped field", temperature="hot"),
    completion("unknown adapter", lora=[{"id": 3, "scale": 1}]),
    completion(
        "media without a projector", {"prompt_string": "<__media__>", "multimodal_data": ["AA=="]}
    ),
    Case("no prompt", "/completion", {}),
    Case("malformed JSON", "/completion", b'{"prompt":'),
    infill("infill"),
    infill("infill with files", input_extra=FILES, prompt="    return"),
    infill("infill of special text", input_prefix="a<|im_end|>", prompt="<|im_start|>"),
    infill("infill of a long suffix", input_suffix="x = 1\n" * 99),
    infill("infill stream", stream=True),
    infill("llama.vim", **VIM),
    infill("infill of a bad file", input_extra=[{"filename": "a"}]),
    Case("infill without a suffix", "/infill", {"input_prefix": "a"}),
    completion("in a slot", id_slot=5),
    _slot("save", "save", filename="one.bin"),
    _slot("erase", "erase"),
    _slot("restore", "restore", filename="one.bin"),
    _slot("restore nothing", "restore", filename="none.bin"),
    _slot("save elsewhere", "save", filename="../one.bin"),
    _slot("unknown action", "load", filename="one.bin"),
    chat("chat"),
    chat("chat stream", stream=True),
    chat("chat usage", stream=True, stream_options={"include_usage": True}),
    chat("chat progress", stream=True, return_progress=True, timings_per_token=True),
    chat("chat logprobs", logprobs=True, top_logprobs=2),
    chat("chat without messages", messages=None),
    text("text completion"),
    text("text completion stream", stream=True),
    *(completion(f"in slot {id}", id_slot=id, top_k=id, n_predict=id + 1) for id in range(4)),
    Case("used slots", "/slots"),
    Case("metrics", "/metrics"),
]


def adapted(name: str, prompt: Any = STORY, *scales: tuple[int, float], **body: Any) -> Case:
    lora = {"lora": [{"id": id, "scale": scale} for id, scale in scales]} if scales else {}
    return completion(name, prompt, **{"n_probs": 1, "n_predict": 4} | lora | body)


INVOCATION = [6403, 1980]  # "Once upon"
INVOKED = [*INVOCATION, 253, 655, 28, *INVOCATION, 253]
# Adapter 0 is on at the start, and 2 is an activated one.
WITH_ADAPTERS = [
    Case("adapters", "/lora-adapters"),
    adapted("the flag's scales"),
    adapted("another adapter", STORY, (1, 1)),
    adapted("two adapters", STORY, (0, 0.5), (1, -0.5)),
    adapted("adapters off", STORY, (0, 0)),
    # Unless a request lists adapters, llama.cpp reuses what it cached under any others.
    adapted("an empty list of adapters", lora=[], cache_prompt=False),
    adapted("before activation", INVOKED, (0, 0)),
    adapted("activated", INVOKED, (2, 1)),
    adapted("not activated", COUNT, (2, 1)),
    Case("new scales", "/lora-adapters", [{"id": 1, "scale": 0.5}]),
    Case("adapters after new scales", "/lora-adapters"),
    adapted("under new scales", cache_prompt=False),
    chat("chat with an adapter", lora=[{"id": 0, "scale": 1}]),
    infill("infill with an adapter", lora=[{"id": 0, "scale": 1}]),
    Case("scale of an unknown adapter", "/lora-adapters", [{"id": 3, "scale": 1}]),
]
