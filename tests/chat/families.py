"""A small template for each dialect, with that family's demands, and a model with its tokens."""

import copy
from functools import cache

from tests import tiny
from tests.scripted import ScriptedModel, smol
from tokenmill.chat.dialects.deepseek import (
    CALL_BEGIN,
    CALL_END,
    CALLS_BEGIN,
    CALLS_END,
    SEPARATOR,
    DeepseekDialect,
)
from tokenmill.text import Tokenizer


def template(turn, calls, result, *, start="", opens="<|im_start|>assistant\n"):
    """`turn`, `calls` and `result` are Jinja fragments, in which the message is `m`."""
    return (
        start
        + "{% if tools %}{{ '<|im_start|>tools ' + tools | tojson + '<|im_end|>' }}{% endif %}"
        "{% for m in messages %}"
        f"{{% if m.tool_calls %}}{calls}{{% elif m.role == 'tool' %}}{result}"
        f"{{% else %}}{turn}{{% endif %}}"
        "{% endfor %}"
        f"{{% if add_generation_prompt %}}{{{{ {opens!r} }}}}{{% endif %}}"
    )


def each(text, between=""):
    return (
        "{% for c in m.tool_calls %}{% set f = c.function %}"
        f"{text}{{{{ {between!r} if not loop.last }}}}{{% endfor %}}"
    )


def demand(condition, reason):
    return f"{{{{ '' if {condition} else raise_exception('{reason}') }}}}"


HEAD, END = "<|im_start|>{{ m.role }}\n", "<|im_end|>"
TURN = HEAD + "{{ m.content }}" + END
THOUGHT = "{{ '<think>' + m.reasoning_content + '</think>' if m.reasoning_content }}"
ARGUMENTS = "{{ f.arguments | tojson }}"
SHORT_ID = demand("c.id | length == 9 and c.id.isalnum()", "nine characters")
ONE_CALL = demand("m.tool_calls | length == 1", "one call")
MISTRAL_TURN = (
    demand("m.role != 'system' or loop.first", "system first")
    + demand("not (loop.previtem and m.role == loop.previtem.role)", "roles alternate")
    + TURN
)
MISTRAL_RESULT = demand("m.tool_call_id | length == 9", "nine") + "{{ m.tool_call_id }}" + TURN
GEMMA_VALUE = (
    "{% macro value(v) %}{% if v is string %}<|\"|>{{ v }}<|\"|>{% elif v is mapping %}{{ '{' }}"
    "{% for k, x in v | dictsort %}{{ k }}:{{ value(x) }}{{ ',' if not loop.last }}{% endfor %}}"
    "{% elif v is sequence %}[{% for x in v %}{{ value(x) }}{{ ',' if not loop.last }}{% endfor %}]"
    "{% else %}{{ v | tojson }}{% endif %}{% endmacro %}"
)

TEMPLATES = {
    "generic": tiny.CHATML,
    "hermes": template(
        TURN,
        HEAD
        + THOUGHT
        + "{{ m.content }}"
        + each("<tool_call>\n{{ f | tojson }}\n</tool_call>", "\n")
        + END,
        TURN,
    ),
    "qwen-xml": template(
        TURN,
        HEAD
        + THOUGHT
        + "{{ m.content }}"
        + each(
            "<tool_call>\n<function={{ f.name }}>\n{% for k, v in f.arguments.items() %}"
            "<parameter={{ k }}>\n{{ v | tojson if v is iterable and v is not string else v }}\n"
            "</parameter>\n{% endfor %}</function>\n</tool_call>",
            "\n",
        )
        + END,
        TURN,
    ),
    "glm": template(
        TURN,
        HEAD
        + THOUGHT
        + "{{ m.content }}"
        + each(
            "<tool_call>{{ f.name }}{% for k, v in f.arguments.items() %}<arg_key>{{ k }}</arg_key>"
            "<arg_value>{{ v if v is string else v | tojson }}</arg_value>{% endfor %}</tool_call>"
        )
        + END,
        TURN,
    ),
    # Like the real one, it shows no tools, and adds the arguments to a string.
    "deepseek": template(
        TURN,
        HEAD
        + CALLS_BEGIN
        + each(f"{CALL_BEGIN}{{{{ f.name + '{SEPARATOR}' + f.arguments }}}}{CALL_END}")
        + CALLS_END
        + END,
        TURN,
        start="{% set is_last_user = false %}{% set tools = none %}",
    ),
    "deepseek-fenced": template(
        TURN,
        HEAD
        + CALLS_BEGIN
        + each(
            f"{CALL_BEGIN}function{SEPARATOR}{{{{ f.name }}}}\n```json\n{ARGUMENTS}\n```{CALL_END}",
            "\n",
        )
        + CALLS_END
        + END,
        TURN,
    ),
    "llama3": template(
        TURN,
        HEAD + ONE_CALL + each('{"name": "{{ f.name }}", "parameters": ' + ARGUMENTS + "}") + END,
        "<|start_header_id|>ipython {{ m.content }}" + END,
    ),
    "mistral-list": template(
        MISTRAL_TURN,
        HEAD
        + "[TOOL_CALLS]["
        + each(SHORT_ID + "{{ dict(f, id=c.id) | tojson }}", ", ")
        + "]"
        + END,
        MISTRAL_RESULT,
    ),
    "mistral": template(
        MISTRAL_TURN, HEAD + each("[TOOL_CALLS]{{ f.name }}[ARGS]" + ARGUMENTS) + END, TURN
    ),
    "mistral-ids": template(
        MISTRAL_TURN,
        HEAD
        + each(SHORT_ID + "[TOOL_CALLS]{{ f.name }}[CALL_ID]{{ c.id }}[ARGS]" + ARGUMENTS)
        + END,
        MISTRAL_RESULT,
    ),
    # Like the real one, it shows tools and drops calls.
    "granite": template(TURN, TURN, TURN, start="<|start_of_role|>Call with <|tool_call|>."),
    "nemotron": template(
        TURN,
        HEAD + "{{ m.content }}<TOOLCALL>[" + each("{{ f | tojson }}", ", ") + "]</TOOLCALL>" + END,
        TURN,
    ),
    "lfm": template(TURN, TURN, TURN, start="List of tools: "),  # It drops calls too.
    "gemma4": template(
        TURN,
        HEAD
        + "{{ '<|channel>thought\n' + m.reasoning_content + '<channel|>' if m.reasoning_content }}"
        + each("<|tool_call>call:{{ f.name }}{{ value(f.arguments) }}<tool_call|>")
        + END,
        "response:{{ m.name }} {{ m.content }}" + END,
        start=GEMMA_VALUE,
    ),
    "atem": template(
        "<|start|>{{ m.role }}{{ ' to=user' if m.role == 'assistant' }}"
        "<|message|>{{ m.content }}<|eot|>",
        "<|start|>assistant{% if m.reasoning_content %} to=self<|message|>"
        "{{ m.reasoning_content }}<|eom|><|start|>assistant{% endif %}"
        + each(
            " to={{ f.name }}<|message|><atem:function_calls>\n"
            '<atem:invoke name="{{ f.name }}">\n{% for k, v in f.arguments.items() %}'
            '<atem:parameter name="{{ k }}">{{ v if v is string else v | tojson }}'
            "</atem:parameter>\n{% endfor %}</atem:invoke>\n</atem:function_calls>",
            "<|eom|><|start|>assistant",
        )
        + "<|eot|>",
        "<|start|>tool {{ m.name }}<|message|>{{ m.content }}<|eot|>",
        start="Reasoning: {{ reasoning_strength | default('high') }}",
        opens="<|start|>assistant",
    ),
    "inkling": template(  # Like the real one, it has no generation prompt.
        "{{ header(m) }}<|content_text|>{{ m.content }}<|end_message|>",
        "{% if m.reasoning_content %}{{ header(m) }}<|content_thinking|>{{ m.reasoning_content }}"
        "<|end_message|>{% endif %}{% if m.content %}{{ header(m) }}<|content_text|>{{ m.content }}"
        "<|end_message|>{% endif %}"
        + each(
            "{{ header(m) }}{{ f.name }}<|content_invoke_tool_json|>"
            "{{ {'name': f.name, 'args': f.arguments} | tojson }}<|end_message|>"
        )
        + END,
        "{{ header(m) }}{{ m.name }}<|content_text|>{{ m.content }}<|end_message|>",
        start="{% macro header(m) %}{{ '<|message_model|>' if m.role == 'assistant' else m.role }}"
        "{% endmacro %}Effort: {{ reasoning_effort | default('high') }}",
        opens="",
    ),
    "harmony": template(
        "<|start|>{{ m.role }}{{ '<|channel|>final' if m.role == 'assistant' }}"
        "<|message|>{{ m.content }}<|end|>",
        ONE_CALL
        + demand("not m.content", "no content")
        + "<|start|>assistant{% if m.thinking %}<|channel|>analysis<|message|>{{ m.thinking }}"
        "<|end|><|start|>assistant{% endif %}"
        + each(" to=functions.{{ f.name }}<|channel|>commentary json<|message|>" + ARGUMENTS)
        + "<|call|>",
        "<|start|>functions.{{ m.name }}<|message|>{{ m.content }}<|end|>",
        start="Reasoning: {{ reasoning_effort | default('medium') }}",
        opens="<|start|>assistant",
    ),
}

_MISTRAL = ["[TOOL_CALLS]", "[ARGS]", "[CALL_ID]", "[THINK]", "[/THINK]"]
CONTROLS = {
    "llama3": ["<|start_header_id|>", "<|python_tag|>"],
    "granite": ["<|start_of_role|>", "<|tool_call|>"],
    "lfm": ["<|tool_call_start|>", "<|tool_call_end|>"],
    "gemma4": ["<|tool_call>", "<tool_call|>", '<|"|>', "<|channel>", "<channel|>"],
    "atem": ["<|start|>", "<|message|>", "<|eom|>", "<|eot|>"],
    "inkling": [
        *("<|message_model|>", "<|end_message|>", "<|content_text|>", "<|content_thinking|>"),
        "<|content_invoke_tool_json|>",
    ],
    "harmony": ["<|start|>", "<|end|>", "<|channel|>", "<|message|>", "<|constrain|>", "<|call|>"],
    **dict.fromkeys(("deepseek", "deepseek-fenced"), (CALLS_BEGIN, *DeepseekDialect.markers)),
    **dict.fromkeys(("mistral", "mistral-ids", "mistral-list"), _MISTRAL),
}


@cache
def checkpoint_with(*controls):
    """SmolLM2, with these in place of control tokens that no chat uses."""
    checkpoint, names = copy.copy(smol()), dict(enumerate(controls, 3))
    vocabulary = checkpoint.tokenizer._vocabulary
    added = [{**t, "content": names.get(t["id"], t["content"])} for t in vocabulary.added]
    checkpoint.tokenizer = Tokenizer(vocabulary._replace(added=added))
    return checkpoint


def speaking(family, *texts, template=None):
    checkpoint = checkpoint_with(*CONTROLS.get(family, ()))
    return ScriptedModel.agent(
        *texts, template=template or TEMPLATES[family], checkpoint=checkpoint
    )
