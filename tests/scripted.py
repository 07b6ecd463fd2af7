"""SmolLM2's tokenizer and template and the real engine, over a runner that says what it is told."""

import copy
import json
import threading
import time
from functools import cache
from itertools import pairwise

import numpy as np

from tokenmill import Model
from tokenmill.checkpoints import open_checkpoint
from tokenmill.runtime.batch import PAGE_TOKENS, Scores
from tokenmill.runtime.bounds import check

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
HI = [{"role": "user", "content": "Hi"}]
PATIENCE = 60  # seconds, before a test that hangs is failed


def tool(name, **types):
    """A tool in OpenAI's shape, whose parameters are all required."""
    properties = {key: {"type": kind} for key, kind in types.items()}
    parameters = {"type": "object", "properties": properties, "required": list(types)}
    function = {"name": name, "description": f"The {name}.", "parameters": parameters}
    return {"type": "function", "function": function}


TOOLS = [tool("weather", city="string"), tool("add", a="integer", b="integer")]

AGENT_TEMPLATE = """\
{%- if tools %}{{ '<|im_start|>system\\nCall in <tool_call> tags: ' }}
  {{- tools | tojson + '<|im_end|>\\n' }}
{%- endif %}
{%- for m in messages %}
  {{- '<|im_start|>' + m.role + '\\n' }}
  {%- if m.reasoning_content %}{{ '<think>' + m.reasoning_content + '</think>' }}{% endif %}
  {{- m.content }}
  {%- for call in m.tool_calls %}
    {{- '<tool_call>\\n{"name": "' + call.function.name + '", "arguments": ' }}
    {{- call.function.arguments | tojson + '}\\n</tool_call>' }}
  {%- endfor %}
  {{- '<|im_end|>\\n' }}
{%- endfor %}
{%- if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}
  {%- if enable_thinking is false %}{{ '<think></think>' }}{% endif %}
{%- endif %}"""


def call_text(name, /, **arguments):
    """A call as a model with AGENT_TEMPLATE writes it."""
    call = json.dumps({"name": name, "arguments": arguments}, ensure_ascii=False)
    return f"<tool_call>\n{call}\n</tool_call>"


@cache
def smol():
    return open_checkpoint(SMOL)


def encode(text):
    return smol().tokenizer.encode(text, add_special=False, parse_special=True)


def eventually(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.002)


class ScriptedRunner:
    """Follows each token of its script with the next, and any other token with the first."""

    max_rows = 32
    window = window_pages = states = adapters = cross_context = embedding_width = 0
    head = None
    memory_bytes = 10**6
    movable, min_chunk = False, 0
    layout = summary = "scripted"

    def __init__(self, script, vocab_size, context, pages):
        assert len(set(script)) == len(script), "a script cannot repeat a token"
        self.first, self.next = script[0], dict(pairwise(script))
        self.vocab_size, self.context, self.pages = vocab_size, context, pages
        self.seen = []  # every token that was computed
        self.steps = 0
        self.pause_at = self.fail_at = None  # numbers of steps, from 0
        self.paused, self.resume = threading.Event(), threading.Event()
        self.closed = False

    def run(self, batch):
        check(batch, self)
        step, self.steps = self.steps, self.steps + 1
        if step == self.pause_at:
            self.paused.set()
            assert self.resume.wait(PATIENCE)
        if step == self.fail_at:
            raise MemoryError("scripted")
        self.seen += [token for entry in batch.entries for token in entry.tokens]
        return self._answer(batch)

    def close(self):
        self.closed = True

    def _answer(self, batch):
        wanted = [entry.tokens[len(entry.tokens) - entry.want.rows :] for entry in batch.entries]
        return [[self._scores(token) for token in tokens] for tokens in wanted]

    def _scores(self, token):
        best = self.next.get(token, self.first)
        row = lambda: np.where(np.arange(self.vocab_size) == best, 0, -np.inf)  # noqa: E731
        return Scores([best], [0.0], 1.0, lambda: row().astype(np.float32))


class AgentRunner(ScriptedRunner):
    """Answers the k-th request with the k-th text, which may be any text.

    Where a grammar forbids the text, it closes what is open and ends as soon as it may.
    """

    def __init__(self, texts, checkpoint, context, pages):
        super().__init__([0], checkpoint.config["vocab_size"], context, pages)
        self._texts, self._tokenizer = texts, checkpoint.tokenizer
        self._end = max(checkpoint.end_tokens)
        self._fallbacks = [self._end, *(self._encode(text)[0] for text in '}]",1')]
        self._slots = np.zeros((pages, PAGE_TOKENS), int)
        self._turns = []

    def expect(self, request):
        text = self._texts[min(len(self._turns), len(self._texts) - 1)]
        self._turns.append((list(request.prompt), text))

    def _answer(self, batch):
        for source, target in batch.copies:
            self._slots[target] = self._slots[source]
        rows = []
        for entry in batch.entries:
            for at, token in enumerate(entry.tokens, entry.start):
                self._slots[entry.pages[at // PAGE_TOKENS], at % PAGE_TOKENS] = token
            tokens = self._slots[list(entry.pages)].ravel().tolist()
            end = entry.start + len(entry.tokens)
            lengths = range(end - entry.want.rows + 1, end + 1)
            rows.append([self._ranked(self._next(tokens[:n]), entry.want) for n in lengths])
        return rows

    def _next(self, tokens):
        turns = [turn for turn in reversed(self._turns) if tokens[: len(turn[0])] == turn[0]]
        prompt, text = max(turns, key=lambda turn: len(turn[0]), default=(tokens, ""))
        said, script = b"".join(map(self._spell, tokens[len(prompt) :])), text.encode()
        if b"</think>" in said:  # A budget may have cut the reasoning short.
            said, script = (data.split(b"</think>", 1)[-1] for data in (said, script))
        if not script.startswith(said) or said == script:
            return self._end
        # Forced tokens may end anywhere, so go on from the start of the present character.
        whole = said.decode(errors="ignore").encode()
        rest = self._encode(script[len(whole) :].decode())
        for token in rest:
            if len(whole) >= len(said):
                return token
            whole += self._spell(token)
        return self._end

    def _ranked(self, best, want):
        row = np.full(self.vocab_size, -60, np.float32)
        row[self._fallbacks] = -30 - 3 * np.arange(len(self._fallbacks))
        row[best] = 0
        ids = list(dict.fromkeys([best, *self._fallbacks, *range(want.top_k)]))[: want.top_k]
        return Scores(ids, row[ids].tolist(), 1.0, row.copy)

    def _encode(self, text):
        return self._tokenizer.encode(text, add_special=False, parse_special=True)

    def _spell(self, token):
        special = self._tokenizer.special.by_spelling.values()
        spelled = (entry["content"].encode() for entry in special if entry["id"] == token)
        return self._tokenizer.token_bytes(token) or next(spelled, b"")


class ScriptedModel(Model):
    """Answers with `text` and an end token, or repeats it for ever if `ends` is false."""

    def __init__(
        self, text, *, ends=True, context=512, pages=256, checkpoint=None, name=None, defaults=None
    ):
        checkpoint = checkpoint or smol()
        script = checkpoint.tokenizer.encode(text, add_special=False, parse_special=False)
        script += [min(checkpoint.end_tokens)] if ends else []
        runner = ScriptedRunner(script, checkpoint.config["vocab_size"], context, pages)
        self._start(checkpoint, runner, name, defaults)

    @classmethod
    def agent(cls, *texts, template=AGENT_TEMPLATE, context=4096, checkpoint=None, name=None):
        """A model that knows tools and reasoning. Its requests get `texts` in turn."""
        checkpoint = copy.copy(checkpoint or smol())
        checkpoint.chat_template = template
        model, runner = cls.__new__(cls), AgentRunner(texts, checkpoint, context, 1024)
        model._start(checkpoint, runner, name)
        submit = model.engine.submit

        def expecting_submit(request, callback, client=None):
            runner.expect(request)
            return submit(request, callback, client)

        model.engine.submit = expecting_submit
        return model

    def prompt(self, index=-1):
        """The text of a request's prompt, with its control tokens spelled out."""
        special = self._tokenizer.special.by_spelling
        spellings = {token["id"]: spelling.encode() for spelling, token in special.items()}
        pieces = (
            spellings.get(t) or self._tokenizer.token_bytes(t) for t in self.requests[index].prompt
        )
        return b"".join(pieces).decode()

    def _start(self, checkpoint, runner, name, defaults=None):
        super().__init__(checkpoint, runner, speculate=False, defaults=defaults)
        self.name = name or self.name
        self.requests, self.cancelled = [], []
        self.engine.submit = _spy(self.engine.submit, self.requests, self.cancelled)

    def wait_until_idle(self):
        def idle():
            stats = self.engine.stats()
            return stats.running == stats.waiting == stats.pages_in_use == 0

        eventually(idle)

    def close(self):
        self.runner.resume.set()
        super().close()


def _spy(submit, requests, cancelled):
    def spying_submit(request, callback, client=None):
        cancel = submit(request, callback, client)
        requests.append(request)
        return lambda: (cancel(), cancelled.append(request))

    return spying_submit
