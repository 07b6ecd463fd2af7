"""Options of OpenAI's, Anthropic's, llama.cpp's and vLLM's that would change an answer elsewhere.

Clients often send them at a value that does nothing. Any other value is refused by name.
"""

import json
from collections.abc import Mapping

from tokenmill.errors import RequestError

_NEUTRAL_VALUES: dict[str, tuple[object, ...]] = {
    # Only the routes that declare these fields take them
    "n": (1,),
    "n_cmpl": (1,),
    "best_of": (1,),
    "echo": (False,),
    "logprobs": (False,),
    "top_logprobs": (0,),
    "n_probs": (0,),
    "prompt_logprobs": (),
    "response_format": ({"type": "text"}, {}),
    "continue_final_message": (False,),
    "suffix": ("",),
    "return_tokens": (False,),
    "return_progress": (False,),
    "timings_per_token": (False,),
    "post_sampling_probs": (False,),
    "response_fields": ([],),
    # The shape of the reply
    "modalities": (["text"],),
    "audio": (),
    # The prompt
    "truncation": ("disabled",),
    # State and tools on the server's side
    "previous_response_id": (),
    "conversation": (),
    "background": (False,),
    "web_search_options": (),
    "mcp_servers": ([],),
    # Other spellings of `tools`, of the constraints and of `repeat_penalty`
    "functions": ([],),
    "function_call": ("none", "auto"),
    "structured_outputs": (),
    "guided_json": (),
    "guided_regex": (),
    "guided_choice": (),
    "guided_grammar": (),
    "repetition_penalty": (1, 1.0),
    # Where an answer ends
    "min_tokens": (0,),
    "stop_token_ids": ([],),
    # A sampler that we lack
    "adaptive_target": (-1, -1.0),
}


def refuse_unsupported(fields: Mapping[str, object]) -> None:
    for name, value in fields.items():
        neutral = _NEUTRAL_VALUES.get(name)
        if neutral is None:
            continue
        # Types count, since 0 == False: `logprobs: 0` asks for the chosen tokens' logprobs.
        if not any(type(value) is type(allowed) and value == allowed for allowed in neutral):
            remedy = f", or set it to {json.dumps(neutral[0])}" if neutral else ""
            raise RequestError(f"{name} is not supported here: leave it out{remedy}")
