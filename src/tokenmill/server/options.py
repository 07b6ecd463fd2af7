"""The fields that every dialect takes beside its own: the library's options, by their names.

Those names are llama.cpp's too. Types and ranges are the library's to check.
"""

from typing import Annotated, Any

from pydantic import AliasChoices, Field

from tokenmill.errors import RequestError
from tokenmill.server.bodies import MAX_TOOLS, Body, Record
from tokenmill.server.timings import Meter
from tokenmill.server.unsupported import refuse_unsupported

# Listed, so that an option which the library gains is not open to the network unseen.
AS_THEY_ARE = frozenset({
    "stop", "ignore_eos", "seed", "samplers", "min_keep",
    "temperature", "dynatemp_range", "dynatemp_exponent",
    "top_k", "top_p", "min_p", "typical_p", "top_n_sigma", "xtc_probability", "xtc_threshold",
    "repeat_penalty", "repeat_last_n", "presence_penalty", "frequency_penalty",
    "dry_multiplier", "dry_base", "dry_allowed_length", "dry_penalty_last_n",
    "dry_sequence_breakers", "mirostat", "mirostat_tau", "mirostat_eta",
    "json_schema", "grammar", "grammar_lazy", "grammar_triggers", "preserved_tokens",
    "regex", "choices", "tools", "tool_choice", "parallel_tool_calls",
    "enable_thinking", "reasoning_effort", "reasoning_format", "reasoning_budget",
    "chat_template", "chat_template_kwargs", "add_generation_prompt",
    "n_indent", "t_max_predict_ms", "cache_prompt", "cache_reuse", "cfg_scale", "negative_prompt",
    "context_shift", "n_keep", "n_discard", "grp_attn_n", "grp_attn_w",
})  # fmt: skip
# How clients say that they want the default, also on a route where the option has no meaning.
_UNSET = {
    "stop": "", "grammar": "", "seed": -1, "reasoning_budget": -1, "reasoning_format": "auto",
    "tools": [], "tool_choice": "auto", "chat_template_kwargs": {}, "negative_prompt": "",
}  # fmt: skip
RANDOM_SEED = 0xFFFFFFFF
"""llama.cpp's -1, as its /props shows it and as clients send it back."""

Limit = Annotated[int, Field(ge=-1)]
"""A number of tokens, or -1 for no limit."""


class AdapterScale(Record):
    id: int | str = Field(validation_alias=AliasChoices("id", "name"))
    scale: float


def scales(adapters: list[AdapterScale]) -> dict[int | str, float]:
    return {adapter.id: adapter.scale for adapter in adapters}


class Generation(Body):
    stream: bool | None = None
    n_predict: Limit | None = None
    thinking_budget_tokens: Limit | None = None
    n_cache_reuse: int | None = None
    lora: list[AdapterScale] | None = None

    def shared_options(self, *limits: int | None) -> dict[str, Any]:
        """`limits` are the dialect's own names for `max_tokens`. The first given counts."""
        given = {name: v for name, v in (self.model_extra or {}).items() if v is not None}
        if given.get("repetition_penalty") == given.get("repeat_penalty"):
            given.pop("repetition_penalty", None)  # Some front ends send every server's name.
        refuse_unsupported(given)
        options = {name: value for name, value in given.items() if name in AS_THEY_ARE}
        merge(options, "thinking_budget_tokens", reasoning_budget=self.thinking_budget_tokens)
        merge(options, "n_cache_reuse", cache_reuse=self.n_cache_reuse)
        if self.lora:  # An empty list leaves the model's own scales, as in llama.cpp.
            options["lora"] = scales(self.lora)
        if isinstance(options.get("tools"), list) and len(options["tools"]) > MAX_TOOLS:
            raise RequestError(f"tools: a request may have at most {MAX_TOOLS}")
        if options.get("seed") == RANDOM_SEED:
            del options["seed"]
        for name, unset in _UNSET.items():
            if options.get(name) == unset:
                del options[name]
        if options.get("top_k") == -1:
            options["top_k"] = 0
        if "logit_bias" in given:
            options["logit_bias"] = _logit_bias(given["logit_bias"])
        limit = next((limit for limit in (self.n_predict, *limits) if limit is not None), -1)
        return options | {"max_tokens": None if limit == -1 else limit}

    def prefill(self) -> dict[str, Any]:
        """The server's rule for messages that end with the assistant's, as options."""
        return {} if self.settings.prefill_assistant else {"continue_final_message": False}


class LlamaFields(Generation):
    """What llama.cpp's own routes share with OpenAI's completions."""

    n: int | None = Field(None, validation_alias=AliasChoices("n", "n_cmpl"))
    n_probs: int | None = None
    post_sampling_probs: bool | None = None
    return_progress: bool | None = None
    timings_per_token: bool | None = None
    id_slot: int | None = None

    def shared_options(self, *limits: int | None) -> dict[str, Any]:
        options = super().shared_options(*limits)
        merge(options, "n_probs", logprobs=self.n_probs or None)
        merge(options, "n_probs", post_sampling_probs=self.post_sampling_probs or None)
        # The timings of a stream that has not ended are worked out from its progress.
        merge(options, "return_progress", return_progress=True if self.meter() else None)
        return options | {"n": self.n}

    def meter(self) -> Meter | None:
        """For each prompt of a stream that is to tell how it goes."""
        if self.stream and (self.return_progress or self.timings_per_token):
            return Meter(progress=self.return_progress, timings=self.timings_per_token)
        return None


def merge(options: dict[str, Any], field: str, **values: Any) -> None:
    """Add the options that a dialect's field stands for."""
    for name, value in values.items():
        if value is not None and options.setdefault(name, value) != value:
            raise RequestError(f"{field} and {name} disagree: send only one of them")


def _logit_bias(given: object) -> dict[int | str, Any]:
    """OpenAI's object, whose keys are ids in quotes, or llama.cpp's pairs."""
    if isinstance(given, dict):
        given = [[int(key) if _is_id(key) else key, bias] for key, bias in given.items()]
    if not isinstance(given, list) or not all(
        isinstance(pair, list) and len(pair) == 2 and type(pair[0]) in (int, str) for pair in given
    ):
        raise RequestError("logit_bias must be {id or text: bias}, or a list of [id or text, bias]")
    return dict(given)


def _is_id(key: str) -> bool:
    return len(key) < 20 and key.isascii() and key.removeprefix("-").isdigit()
