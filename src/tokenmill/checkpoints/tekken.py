"""Converts Mistral's tekken.json to a tokenizer.json, and gives the chat format that it names."""

from base64 import b64decode
from pathlib import Path
from typing import Any

from tokenmill.checkpoints.files import read_json
from tokenmill.text import specs
from tokenmill.text.backend import MAX_IDS
from tokenmill.text.vocabulary import byte_level_spelling

_FIRST_CONTROLS = (  # Files up to version 7 do not list them.
    *("<unk>", "<s>", "</s>", "[INST]", "[/INST]", "[AVAILABLE_TOOLS]", "[/AVAILABLE_TOOLS]"),
    *("[TOOL_RESULTS]", "[/TOOL_RESULTS]", "[TOOL_CALLS]", "[IMG]", "<pad>", "[IMG_BREAK]"),
    *("[IMG_END]", "[PREFIX]", "[MIDDLE]", "[SUFFIX]", "[SYSTEM_PROMPT]", "[/SYSTEM_PROMPT]"),
    "[TOOL_CONTENT]",
)
_SETTINGS = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>", "add_bos_token": True}

_TEMPLATE = """\
{%- set tools_before = namespace(index=none) %}
{%- for m in messages %}
  {%- if m.role == 'user' and ( TOOLS_MOVE or tools_before.index is none) %}
    {%- set tools_before.index = loop.index0 %}
  {%- endif %}
{%- endfor %}
{{- bos_token }}
{%- for m in messages %}
  {%- if m.role == 'system' %}
    {{- '[SYSTEM_PROMPT]' + m.content + '[/SYSTEM_PROMPT]' }}
  {%- elif m.role == 'user' %}
    {%- if tools and loop.index0 == tools_before.index %}
      {{- '[AVAILABLE_TOOLS]' + tools | tojson + '[/AVAILABLE_TOOLS]' }}
    {%- endif %}
    {{- '[INST]' + m.content + '[/INST]' }}
  {%- elif m.role == 'tool' %}
    {{- '[TOOL_RESULTS]' + RESULT + '[/TOOL_RESULTS]' }}
  {%- else %}
    {{- THOUGHT }}
    {{- m.content.rstrip(' ') }}
    {%- for call in m.tool_calls or [] %}
      {%- set name, arguments = call.function.name, call.function.arguments %}
      {{- CALL }}
    {%- endfor %}
    {{- eos_token }}
  {%- endif %}
{%- endfor %}"""
_V7 = {
    "TOOLS_MOVE": "true",  # to the last message of the user
    "CALL": "('[TOOL_CALLS][' if loop.first else ', ') "
    "+ {'name': name, 'arguments': arguments, 'id': call.id} | tojson + (']' if loop.last else '')",
    "RESULT": "m.tool_call_id + '[TOOL_CONTENT]' + m.content",
}
_V11 = _V7 | {
    "CALL": "'[TOOL_CALLS]' + name + '[CALL_ID]' + call.id + '[ARGS]' + arguments | tojson"
}
_V13 = _V7 | {
    "TOOLS_MOVE": "false",
    "CALL": "'[TOOL_CALLS]' + name + '[ARGS]' + arguments | tojson",
    "RESULT": "m.content",
}
_VERSIONS = {"v7": _V7, "v11": _V11, "v13": _V13}
"""The Jinja expressions in which Mistral's chat formats differ."""
_THOUGHT = "'[THINK]' + m.reasoning_content + '[/THINK]' if m.reasoning_content else ''"


def read_tekken(path: Path) -> tuple[dict[str, Any], dict[str, Any]]:
    """A tokenizer.json, and the defaults of tokenizer_config.json. Call it inside `reading`."""
    tekken = read_json(path)
    config = tekken["config"]
    first, size = config["default_num_special_tokens"], config["default_vocab_size"]
    listed = [token["token_str"] for token in tekken.get("special_tokens") or []]
    named = listed or _FIRST_CONTROLS
    if not len(named) <= first < size <= min(first + len(tekken["vocab"]), MAX_IDS):
        raise ValueError(f"it claims {size} tokens, of which {first} are control tokens")
    controls = [*named, *(f"<SPECIAL_{id}>" for id in range(len(named), first))]

    # The file lists more tokens than the model has. Their ids follow those of the control tokens.
    vocab = {
        byte_level_spelling(b64decode(token["token_bytes"], validate=True)): id
        for id, token in enumerate(tekken["vocab"][: size - first], first)
    }
    merges = specs.derived_merges(vocab, vocab.__getitem__)
    spec = specs.byte_level_bpe([config["pattern"]], merges, whole_words=True)
    spec["model"]["vocab"] = vocab
    spec["added_tokens"] = [
        {"id": id, "content": content, "special": True} for id, content in enumerate(controls)
    ]
    return spec, _SETTINGS | {"chat_template": _template(config["version"], "[THINK]" in named)}


def _template(version: str, thinks: bool) -> str | None:
    """Mistral's own library has the format of each version built in, so its models may come with
    no template."""
    if version not in _VERSIONS:
        return "mistral-v3-tekken" if version == "v3" else None
    source = _TEMPLATE
    for name, expression in (
        _VERSIONS[version] | {"THOUGHT": _THOUGHT if thinks else "''"}
    ).items():
        source = source.replace(f" {name} ", f" {expression} ")
    return source
