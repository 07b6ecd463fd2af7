"""The real chat templates of every family that we claim, as llama.cpp's tree has them.

Each is rendered as transformers renders it. What it writes for an answer passes the grammar, and
parses back, whole and streamed.
"""

import json
import re
import subprocess
from datetime import datetime
from functools import cache
from typing import NamedTuple

import pytest
import transformers

from tests import tiny
from tests.chat.test_dialects import parse
from tests.grammar.matching import small
from tokenmill.chat import TEMPLATE_NAMES, ChatFormat
from tokenmill.checkpoints.gguf.header import read_header
from tokenmill.checkpoints.gguf.tokenizer import read_vocabulary
from tokenmill.engine.grammar import Compiler
from tokenmill.text import Tokenizer
from tokenmill.text.vocabulary import compile_vocabulary


class Family(NamedTuple):
    dialect: str
    end: str
    """The token that ends an answer."""
    thinks: bool = False


IM_END, EOT, DEEPSEEK_END = "<|im_end|>", "<|eot_id|>", "<\uff5cend\u2581of\u2581sentence\uff5c>"
FAMILIES = {
    "meta-llama-Llama-3.1-8B-Instruct": Family("llama3", EOT),
    "meta-llama-Llama-3.2-3B-Instruct": Family("llama3", EOT),
    "meta-llama-Llama-3.3-70B-Instruct": Family("llama3", EOT),
    "NousResearch-Hermes-2-Pro-Llama-3-8B-tool_use": Family("hermes", IM_END),
    "NousResearch-Hermes-3-Llama-3.1-8B-tool_use": Family("hermes", IM_END),
    "deepseek-ai-DeepSeek-R1-Distill-Llama-8B": Family("generic", DEEPSEEK_END, True),
    "deepseek-ai-DeepSeek-R1-Distill-Qwen-32B": Family("generic", DEEPSEEK_END, True),
    "deepseek-ai-DeepSeek-V3.1": Family("deepseek", DEEPSEEK_END, True),
    "GLM-4.7-Flash": Family("glm", "<|observation|>", True),
    "HuggingFaceTB-SmolLM3-3B": Family("generic", IM_END, True),
    "ibm-granite-granite-3.3-2B-Instruct": Family("granite", "<|end_of_text|>", True),
    "ibm-granite-granite-4.0": Family("hermes", "<|end_of_text|>"),
    "ibm-granite-granite-4.1": Family("hermes", "<|end_of_text|>"),
    "Qwen-Qwen2.5-7B-Instruct": Family("hermes", IM_END),
    "Qwen-QwQ-32B": Family("hermes", IM_END, True),
    "Qwen-Qwen3-0.6B": Family("hermes", IM_END, True),
    "Qwen3-Coder": Family("qwen-xml", IM_END),
    "Qwen3.5-4B": Family("qwen-xml", IM_END, True),
    "NVIDIA-Nemotron-3-Nano-30B-A3B-BF16": Family("qwen-xml", IM_END, True),
    "NVIDIA-Nemotron-Nano-v2": Family("nemotron", "<SPECIAL_12>", True),
    "LFM2-8B-A1B": Family("lfm", IM_END),
    "LFM2.5-Instruct": Family("lfm", IM_END, True),  # LFM2.5-Thinking has the same one.
    "LFM2.5-8B-A1B": Family("lfm", IM_END, True),
    "mistralai-Mistral-Nemo-Instruct-2407": Family("mistral-list", "</s>"),
    "Mistral-Small-3.2-24B-Instruct-2506": Family("mistral-ids", "</s>"),
    "unsloth-mistral-Devstral-Small-2507": Family("mistral", "</s>"),
    "mistralai-Ministral-3-14B-Reasoning-2512": Family("mistral", "</s>", True),
    "microsoft-Phi-3.5-mini-instruct": Family("generic", "<|end|>"),
    "google-gemma-2-2b-it": Family("generic", "<end_of_turn>"),
    "google-gemma-4-31B-it": Family("gemma4", "<|tool_response>", True),
    "muse-glimmer": Family("atem", "<|eot|>", True),
    "openai-gpt-oss-120b": Family("harmony", "<|call|>", True),
}
CONTROL = re.compile(r"<[|\uff5c][^<>\s]+>|<\w+\|>|\[/?[A-Z_]{4,}\]|<\w+_of_turn>|<SPECIAL_\d+>")
QWEN_TAGS = ["<think>", "</think>", "<tool_call>", "</tool_call>"]

EDIT = {
    "type": "object",
    "properties": {"old": {"type": "string"}, "new": {"type": "string"}},
    "required": ["old", "new"],
}
PARAMETERS = {
    "path": {"type": "string", "minLength": 1},
    "offset": {"type": "integer"},
    "limit": {"type": "integer"},
    "force": {"type": "boolean"},
    "edits": {"type": "array", "items": EDIT},
}
ARGUMENTS = {
    "limit": 5,
    "edits": [{"new": "b", "old": "a"}],
    "path": 'é "a"\n{b}',
    "force": True,
    "offset": 10,
}
QUESTION = [{"role": "user", "content": "Read it."}]


def tool(name, parameters):
    function = {"name": name, "description": "A tool.", "parameters": parameters}
    return {"type": "function", "function": function}


DESCRIBED = {name: schema | {"description": "It."} for name, schema in PARAMETERS.items()}
TOOLS = [tool("read", {"type": "object", "properties": DESCRIBED, "required": ["path"]})]
CALL = {
    "id": "a1b2c3d4e",
    "type": "function",
    "function": {"name": "read", "arguments": ARGUMENTS},
}
CALLING = {"role": "assistant", "content": "", "tool_calls": [CALL]}
RESULT = {"role": "tool", "tool_call_id": CALL["id"], "name": "read", "content": "Some text."}


class Subject:
    """A template, with a small vocabulary that has its control tokens and Qwen's tags."""

    def __init__(self, source, family, tokenizer=None):
        self.source, self.family = source, family
        if tokenizer is None:
            trained = tiny.byte_level_tokenizer()
            trained.add_special_tokens(["<s>", "</s>", "<|constrain|>", *CONTROL.findall(source)])
            trained.add_tokens([*QWEN_TAGS, *re.findall(r"</?arg_\w+>", source)])
            vocabulary = compile_vocabulary(json.loads(trained.to_str()))
            named = {"bos_token": "<s>", "eos_token": "</s>"}
            tokenizer = Tokenizer(vocabulary._replace(named=named))
            self.theirs = transformers.PreTrainedTokenizerFast(tokenizer_object=trained, **named)
        self.tokenizer, self.format = tokenizer, ChatFormat(source, tokenizer)
        self.end = tokenizer.token_id(family.end)
        self.compiler = Compiler(tokenizer, tokenizer.vocab_size, [self.end])

    def text(self, tokens):
        return b"".join(map(self.tokenizer.spelling, tokens)).decode()

    def prompt(self, messages, **options):
        return self.text(self.format.turn(messages, options).prompt)

    def written(self, message, **options):
        """What the template writes for an answer, from the end of the generation prompt."""
        before = self.prompt(QUESTION, **options)
        whole = self.prompt([*QUESTION, message, RESULT], **options)
        if not whole.startswith(before):  # It opens the reasoning, and drops it from the history.
            thought = message["reasoning_content"]
            before = before.removesuffix("<think>\n")
            assert whole.startswith(before) and thought not in whole
            whole = f"{before}{thought}\n</think>\n\n{whole.removeprefix(before)}"
        elif whole.startswith(f"{before}</think>"):  # It keeps the tags, with nothing between.
            whole = before + message["reasoning_content"] + whole.removeprefix(before)
        return whole.removeprefix(before).partition(self.family.end)[0]

    def answer(self, text, **options):
        """Pass the text through the grammar, and parse it as it would stream."""
        turn = self.format.turn(QUESTION, options)
        tokens = self.tokenizer.encode(text, add_special=False, parse_special=True)
        if turn.grammar:
            matcher = self.compiler.matcher(turn.grammar, turn.preserved_tokens)
            rest = text.encode()
            while rest:  # Where tokens are forced, they may split the text in another way.
                token = (matcher.forced() or self._tokens(rest))[0]
                piece = self.tokenizer.spelling(token)
                assert matcher.allows(token) and rest.startswith(piece), rest
                matcher.accept(token)
                rest = rest.removeprefix(piece)
            assert matcher.allows(self.end)
        hidden = {t for t in tokens if not self.tokenizer.token_bytes(t)}
        shown = self.text(t for t in tokens if t not in hidden or t in turn.preserved_tokens)
        whole = parse(turn.new_parser(), [shown])
        assert parse(turn.new_parser(), shown) == whole
        return whole[0], whole[1], [(name, json.loads(given)) for name, given in whole[2]]

    def _tokens(self, text):
        if text[0] & 0xC0 == 0x80:  # within a character, which only the small vocabulary splits
            return [t for t in range(512) if self.tokenizer.token_bytes(t) == text[:1]]
        return self.tokenizer.encode(text.decode(), add_special=False, parse_special=True)


@cache
def load(tree, name, vocabulary=None):
    source = (tree / "models" / "templates" / f"{name}.jinja").read_text(encoding="utf-8")
    if vocabulary is None:
        return Subject(source, FAMILIES[name])
    metadata = read_header(tree / "models" / f"ggml-vocab-{vocabulary}.gguf")[0]
    return Subject(source, FAMILIES[name], Tokenizer(read_vocabulary(metadata)))


@pytest.fixture(params=FAMILIES)
def subject(request, llama_cpp):
    return load(llama_cpp, request.param)


def test_the_template_tells_its_dialect_and_whether_the_model_thinks(subject):
    capabilities = subject.format.capabilities
    assert (capabilities.dialect.name, capabilities.thinks) == (
        subject.family.dialect,
        subject.family.thinks,
    )


@pytest.mark.parametrize("thinking", [True, False])
def test_the_prompt_is_that_of_transformers(subject, thinking):
    capabilities = subject.format.capabilities
    system = [{"role": "system", "content": "Be brief."}] * capabilities.takes_system_first
    chat = [*system, *QUESTION, {"role": "assistant", "content": "Which?"}, *QUESTION]
    native = capabilities.dialect.name != "generic" and capabilities.shows_tools
    loop = [CALLING, RESULT] * capabilities.shows_calls
    tools = {"tools": TOOLS} if native else {}
    now = datetime.now()
    ours = subject.format.turn(
        chat + loop, {**tools, "enable_thinking": thinking, "template_time": now.timestamp()}
    ).prompt
    theirs = subject.theirs.apply_chat_template(
        chat + loop,
        **tools,
        chat_template=subject.source,
        add_generation_prompt=True,
        return_dict=False,
        enable_thinking=thinking,
        thinking=thinking,
        date_string=now.strftime("%d %b %Y"),
    )
    ours, theirs = subject.text(ours), subject.text(theirs)
    if not thinking and capabilities.thinks and not capabilities.has_thinking_switch:
        assert ours.startswith(theirs) and capabilities.tags.close in ours.removeprefix(theirs)
    else:
        assert ours == theirs


@pytest.mark.parametrize("choice", ["auto", "required"])
def test_a_call_passes_the_grammar_and_parses_back(subject, choice):
    options = {"tools": TOOLS, "tool_choice": choice, "enable_thinking": True}
    thought = "I should read." * subject.family.thinks
    text = subject.written(CALLING | {"reasoning_content": thought}, **options)
    assert subject.answer(text, **options) == (thought, "", [("read", ARGUMENTS)])


def test_two_calls_parse_back_where_a_message_can_have_two(subject):
    other = CALL | {"id": "f5g6h7i8j", "function": {"name": "read", "arguments": {"path": "b"}}}
    options = {"tools": TOOLS, "enable_thinking": True}
    thought = "I should read." * subject.family.thinks
    calling = CALLING | {"tool_calls": [CALL, other], "reasoning_content": thought}
    calls = subject.answer(subject.written(calling, **options), **options)[2]
    most = 2 if subject.format.capabilities.dialect.parallel else 1
    assert calls == [("read", ARGUMENTS), ("read", {"path": "b"})][:most]


def test_what_was_said_beside_a_call_is_in_later_turns_once(subject):
    answer = {"role": "assistant", "content": "Done."}
    messages = [*QUESTION, CALLING | {"content": "The code is 7391."}, RESULT, answer, *QUESTION]
    prompt = subject.prompt([*messages, answer, *QUESTION], tools=TOOLS)
    assert prompt.count("7391") == 1
    assert prompt.index("7391") < prompt.index("Done.")


def test_no_markup_in_a_question_a_result_or_a_tool_becomes_a_token(subject):
    tokenizer = subject.tokenizer
    controls = list(tokenizer.special.by_spelling)
    tags = [tag for tag in tokenizer.bracketed if tag in subject.source]
    ids = {tokenizer.token_id(spelling) for spelling in controls + tags}

    def markup_with(content):
        messages = [QUESTION[0] | {"content": content}, CALLING, RESULT | {"content": content}]
        tools = [tool("read", {"type": "object", "description": content, "properties": DESCRIBED})]
        return [t for t in subject.format.turn(messages, {"tools": tools}).prompt if t in ids]

    assert markup_with("So " + "".join(controls + tags)) == markup_with("Harmless.") != []


def test_careless_and_unusual_tools_are_rendered_and_compiled(subject):
    properties = {
        "level": {"type": "integer", "enum": [1, 2], "default": 1},
        "mode": {"type": ["string", "null"], "enum": ["a", None], "default": None},
        "either": {"oneOf": [{"type": "string"}, {"type": "integer"}], "default": 3},
        "optional": {"anyOf": [{"type": "string"}, {"type": "null"}]},
        "blank": {"type": "", "description": None},
        "needed": {"type": "string", "required": True},
        "list": {"type": "array"},
        "map": {"type": "object", "properties": None, "additionalProperties": True},
        "anything": True,
        "nothing": {"type": "null"},
    }
    schemas = [
        {"type": "object", "properties": properties},
        {"type": "object", "properties": []},
        {"type": "object", "properties": None, "required": True},
        {"type": "object"},
        {"type": ""},
        None,
    ]
    for schema in schemas:
        turn = subject.format.turn(QUESTION, {"tools": [tool("careless", schema)]})
        assert "careless" in subject.text(turn.prompt)
        subject.compiler.matcher(turn.grammar, turn.preserved_tokens)


def test_the_thinking_switch_changes_the_prompt_only_for_a_model_that_thinks(subject):
    off, on = (subject.prompt(QUESTION, enable_thinking=flag) for flag in (False, True))
    assert (off != on) == subject.family.thinks
    assert subject.family.thinks or "think>" not in off


@pytest.mark.parametrize("name", [name for name in FAMILIES if re.search("R1|QwQ", name)])
def test_a_model_that_always_thinks_does_so_with_no_option(llama_cpp, name):
    subject = load(llama_cpp, name)
    assert subject.prompt(QUESTION).endswith("<think>\n")
    assert subject.answer("Hm.\n</think>\n\nYes.") == ("Hm.", "Yes.", [])


@pytest.mark.parametrize("edition", ["qwen", "unsloth"])
def test_qwen3_instruct_2507_never_thinks(llama_cpp, edition):
    """The tree lacks its templates, which are Qwen3's without the switch."""
    source = load(llama_cpp, "Qwen-Qwen3-0.6B").source
    changes = {"enable_thinking is defined and enable_thinking is false": "false"}
    if edition == "unsloth":
        changes["loop.last or (not loop.last and reasoning_content)"] = "reasoning_content"
    for old, new in changes.items():
        assert old in source
        source = source.replace(old, new)
    subject = Subject(source, Family("hermes", IM_END))
    assert subject.prompt(QUESTION, enable_thinking=False).endswith("<|im_start|>assistant\n")


def test_deepseeks_later_editions_of_v3_and_r1_get_their_own_calls(llama_cpp):
    """The tree lacks their templates. Those write calls as this one does, with one more flag."""
    source = load(llama_cpp, "deepseek-ai-DeepSeek-R1-Distill-Qwen-32B").source
    source = source.replace("namespace(", "namespace(is_last_user=false, ")
    subject = Subject(source, Family("deepseek-fenced", DEEPSEEK_END, True))
    calling = CALLING | {"tool_calls": [CALL, CALL], "reasoning_content": "Hm."}
    text = subject.written(calling, tools=TOOLS)
    assert "```json" in text and "### read" in subject.prompt(QUESTION, tools=TOOLS)
    assert subject.answer(text, tools=TOOLS) == ("Hm.", "", [("read", ARGUMENTS)] * 2)


def test_llama_3_3_is_told_the_date(llama_cpp):
    subject, noon = load(llama_cpp, "meta-llama-Llama-3.3-70B-Instruct"), datetime(2031, 2, 3, 12)
    assert "Today Date: 03 Feb 2031" in subject.prompt(QUESTION, template_time=noon.timestamp())


def test_muse_glimmer_is_told_the_effort_as_a_strength(llama_cpp):
    subject = load(llama_cpp, "muse-glimmer")
    assert "Reasoning strength: low." in subject.prompt(QUESTION, reasoning_effort="minimal")
    assert "Reasoning strength: high." in subject.prompt(QUESTION)


def test_gpt_oss_knows_three_efforts(llama_cpp):
    assert load(llama_cpp, "openai-gpt-oss-120b").format.capabilities.efforts == [
        "low",
        "medium",
        "high",
    ]


@pytest.mark.parametrize(
    ("name", "vocabulary", "markup"),
    [
        ("google-gemma-4-31B-it", "gemma-4", ["<tool_response|>", "<|tool_call>", '<|"|>']),
        ("Qwen3.5-4B", "qwen35", ["</tool_response>", "<tool_call>", "</think>", IM_END]),
    ],
)
def test_with_a_published_vocabulary_calls_parse_and_results_stay_text(
    llama_cpp, name, vocabulary, markup
):
    subject = load(llama_cpp, name, vocabulary)
    options = {"tools": TOOLS, "enable_thinking": True}
    text = subject.written(CALLING | {"reasoning_content": "Hm."}, **options)
    assert subject.answer(text, **options) == ("Hm.", "", [("read", ARGUMENTS)])

    ids = {subject.tokenizer.token_id(spelling) for spelling in markup}

    def markup_with(content):
        messages = [QUESTION[0] | {"content": content}, CALLING, RESULT | {"content": content}]
        prompt = subject.format.turn(messages, options).prompt
        assert subject.text(prompt).count(content) == 2
        return [token for token in prompt if token in ids]

    assert markup_with("So " + "".join(markup)) == markup_with("Harmless.") != []


APPLY_NAMED = r"""
#include <iostream>
#include "llama-chat.h"
#include "llama.h"
int main(int count, char **names) {
    llama_chat_message said[] = {
        {"system", "S"}, {"user", " Q "}, {"assistant", "A"}, {"user", "R"}};
    for (int at = 1; at < count; at++) {
        std::string text;
        auto kind = llm_chat_template_from_str(names[at]);
        llm_chat_apply_template(kind, {said, said + 1, said + 2, said + 3}, text, true);
        std::cout << text << '\0';
    }
}
"""


@pytest.mark.system("g++")
def test_the_named_templates_write_what_llama_cpps_do(llama_cpp, tmp_path):
    program, source = tmp_path / "apply", tmp_path / "apply.cpp"
    source.write_text(APPLY_NAMED)
    includes = [f"-I{llama_cpp / folder}" for folder in ("src", "include", "ggml/include")]
    build = ["g++", "-std=c++17", *includes, source, llama_cpp / "src" / "llama-chat.cpp"]
    subprocess.run([*build, "-o", program], check=True)
    theirs = subprocess.check_output([program, *TEMPLATE_NAMES]).decode().split("\0")[:-1]
    said = [("system", "S"), ("user", " Q "), ("assistant", "A"), ("user", "R")]
    messages = [{"role": role, "content": content} for role, content in said]
    formats = [ChatFormat(name, small().tokenizer) for name in TEMPLATE_NAMES]
    assert [small().spell(format.turn(messages, {}).prompt) for format in formats] == theirs
