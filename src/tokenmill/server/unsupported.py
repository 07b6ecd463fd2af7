"""Options of OpenAI's, llama.cpp's and vLLM's APIs that would change an answer, but not here.

Clients often send them at a value that does nothing. Any other value is refused by name.
Options that only tune one of these (`dry_base`, `mirostat_tau`) need no entry of their own.
"""

import json
from collections.abc import Mapping

from tokenmill.errors import RequestError

_NEUTRAL_VALUES: dict[str, tuple[object, ...]] = {
    # The shape of the reply
    "n": (1,),
    "n_cmpl": (1,),
    "best_of": (1,),
    "echo": (False,),
    "logprobs": (False,),
    "top_logprobs": (0,),
    "prompt_logprobs": (),
    "n_probs": (0,),
    "return_tokens": (False,),
    "return_progress": (False,),
    "timings_per_token": (False,),
    "response_fields": ([],),
    "modalities": (["text"],),
    "audio": (),
    # The prompt
    "suffix": ("",),
    "chat_template": (),
    "chat_template_kwargs": ({},),
    "add_generation_prompt": (True,),
    "continue_final_message": (False,),
    "cache_prompt": (True,),
    "n_keep": (0,),
    "n_discard": (0,),
    "lora": ([],),
    # Tools, reasoning and constraints
    "tools": ([],),
    "tool_choice": ("none", "auto"),
    "functions": ([],),
    "function_call": ("none", "auto"),
    "web_search_options": (),
    "reasoning_effort": ("none",),
    "reasoning_format": ("none", "auto"),
    "response_format": ({"type": "text"}, {}),
    "json_schema": (),
    "grammar": ("",),
    "structured_outputs": (),
    "guided_json": (),
    "guided_regex": (),
    "guided_choice": (),
    "guided_grammar": (),
    # Sampling
    "logit_bias": ({}, []),
    "presence_penalty": (0, 0.0),
    "frequency_penalty": (0, 0.0),
    "repeat_penalty": (1, 1.0),
    "repetition_penalty": (1, 1.0),
    "dry_multiplier": (0, 0.0),
    "typical_p": (1, 1.0),
    "top_n_sigma": (-1, -1.0, 0, 0.0),
    "xtc_probability": (0, 0.0),
    "dynatemp_range": (0, 0.0),
    "mirostat": (0,),
    "min_keep": (0, 1),
    "samplers": (),
    # Where an answer ends
    "min_tokens": (0,),
    "stop_token_ids": ([],),
    "n_indent": (0,),
    "t_max_predict_ms": (0, -1),
}


def refuse_unsupported(fields: Mapping[str, object]) -> None:
    for name, value in fields.items():
        neutral = _NEUTRAL_VALUES.get(name)
        if neutral is None or value is None:
            continue
        # Types count, since 0 == False: `logprobs: 0` asks for the chosen tokens' logprobs.
        if not any(type(value) is type(allowed) and value == allowed for allowed in neutral):
            remedy = f", or set it to {json.dumps(neutral[0])}" if neutral else ""
            raise RequestError(f"{name} is not supported: leave it out{remedy}")
