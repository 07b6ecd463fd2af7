"""Turns the request fields that all dialects share into the library's options.

Most options pass through under their own names, which are llama.cpp's too, and the library checks
them. Only other names, and values that mean "off", are translated here.
"""

import json
from collections.abc import Container, Mapping
from typing import Annotated, Any, ClassVar

from pydantic import AliasChoices, Field

from tokenmill.errors import RequestError
from tokenmill.options import Option, Options, declared
from tokenmill.server.apis.common.timings import ProgressReporter
from tokenmill.server.handling.bodies import (
    MAX_TOOLS,
    WHOLE,
    Integer,
    JsonObject,
    Limit,
    RequestBody,
    whole,
)

_NOT_PASSED = {
    # A request may not read the server's files, nor set the template's clock.
    *("media", "template_time"),
    # These are fields, since their JSON type or their meaning is the dialect's own.
    *("max_tokens", "logprobs", "return_progress", "continue_final_message", "lora"),
    # Only some routes take these.
    *("n", "best_of", "prompt_logprobs", "post_sampling_probs"),
}
# The values by which clients ask for the default, even on a route that lacks the option.
_UNSET = {
    "stop": "", "grammar": "", "reasoning_budget": -1, "reasoning_format": "auto",
    "tools": [], "tool_choice": "auto", "chat_template_kwargs": {}, "negative_prompt": "",
    "regex": "", "reasoning_effort": "", "choices": [], "chat_template": "", "cache_salt": "",
}  # fmt: skip
# Chat options, with the values at which they have no effect on a raw prompt.
_NEUTRAL_WITHOUT_MESSAGES = {
    "tool_choice": ("none",),
    "parallel_tool_calls": (True, False),
    "reasoning_format": ("none",),
    "add_generation_prompt": (True,),
    "truncate": (True, False),
}
RANDOM_SEED = 0xFFFFFFFF
"""llama.cpp's seed -1 as an unsigned number. Its /props shows this, and clients send it back."""


class AdapterScale(JsonObject):
    id: Annotated[int | str, WHOLE] = Field(validation_alias=AliasChoices("id", "name"))
    scale: float


def scales(adapters: list[AdapterScale]) -> dict[int | str, float]:
    return {adapter.id: adapter.scale for adapter in adapters}


def pick_options(group: type, *names: str) -> dict[str, Option]:
    """The declarations of some options of a group, for a body's `passed_options`."""
    return {name: declared(group)[name] for name in names}


class InferenceBody(RequestBody):
    """A request that runs a model: to generate, to embed or to rerank."""

    lora: list[AdapterScale] | None = None

    def model_options(self) -> dict[str, Any]:
        """The library's options for `lora` and the `passed_options`."""
        given = self.extra_fields()
        options = {name: value for name, value in given.items() if name in self.passed_options}
        if self.lora:  # As in llama.cpp, an empty list leaves the model's own scales.
            options["lora"] = scales(self.lora)
        return options

    def option(self, name: str) -> Any:
        """The checked value of one of the `passed_options`, or None if it is left out."""
        value = (self.model_extra or {}).get(name)
        return None if value is None else self.passed_options[name].check(whole(value))


class GenerationBody(InferenceBody):
    """A request for text. The fields here are llama.cpp's and vLLM's names for some options."""

    passed_options: ClassVar[Mapping[str, Option]] = {
        k: v for k, v in declared(Options).items() if k not in _NOT_PASSED
    }

    stream: bool | None = None
    n_predict: Limit | None = None
    thinking_budget_tokens: Limit | None = None
    reasoning_budget_tokens: Limit | None = None
    n_cache_reuse: Integer | None = None
    repetition_penalty: float | None = None

    def shared_options(self, *limits: int | None) -> dict[str, Any]:
        """The library's options for the fields that all dialects share.

        `limits` are the values of the dialect's own names for `max_tokens`. The first set one wins.
        """
        _refuse_unsupported(self.extra_fields(), self.passed_options)
        options = self.model_options()
        for field in "thinking_budget_tokens", "reasoning_budget_tokens":
            merge(options, field, reasoning_budget=getattr(self, field))
        merge(options, "n_cache_reuse", cache_reuse=self.n_cache_reuse)
        if self.repetition_penalty not in (None, 1) and "repeat_penalty" not in options:
            options.setdefault("repeat_last_n", -1)  # vLLM's penalty covers the whole context.
        # Some front ends send both names of the penalty, and leave the unused one at 1.
        if self.repetition_penalty != 1 or "repeat_penalty" not in options:
            merge(options, "repetition_penalty", repeat_penalty=self.repetition_penalty)
        if isinstance(options.get("tools"), list) and len(options["tools"]) > MAX_TOOLS:
            raise RequestError(f"tools: a request may have at most {MAX_TOOLS}")
        _drop_unset(options)
        if "logit_bias" in options:
            options["logit_bias"] = _logit_bias(options["logit_bias"])
        limit = next((limit for limit in (self.n_predict, *limits) if limit is not None), -1)
        return options | {"max_tokens": None if limit == -1 else limit}


class ProgressBody(GenerationBody):
    """A request whose stream can report its progress and timings, as llama.cpp's can."""

    return_progress: bool | None = None
    timings_per_token: bool | None = None

    def shared_options(self, *limits: int | None) -> dict[str, Any]:
        options = super().shared_options(*limits)
        # The timings of an unfinished stream are computed from its progress.
        merge(options, "return_progress", return_progress=True if self.reporter() else None)
        return options

    def reporter(self) -> ProgressReporter | None:
        """A new reporter for one prompt, or None if the request asks for no reports."""
        if self.stream and (self.return_progress or self.timings_per_token):
            return ProgressReporter(progress=self.return_progress, timings=self.timings_per_token)
        return None


class LlamaCompatibleBody(ProgressBody):
    """What llama.cpp's own routes share with OpenAI's completions."""

    passed_options: ClassVar[Mapping[str, Option]] = {
        **GenerationBody.passed_options,
        **pick_options(Options, "n", "post_sampling_probs"),
    }

    n_cmpl: Integer | None = None
    n_probs: Integer | None = None
    id_slot: Integer | None = None

    @property
    def choice_count(self) -> int:
        return self.option("n") or self.n_cmpl or 1

    def shared_options(self, *limits: int | None) -> dict[str, Any]:
        options = super().shared_options(*limits)
        merge(options, "n_probs", logprobs=self.n_probs or None)
        if self.n_cmpl != 1:  # A client may send both names, and leave the unused one at 1.
            merge(options, "n_cmpl", n=self.n_cmpl)
        return options


def _drop_unset(options: dict[str, Any]) -> None:
    """Remove the values by which llama.cpp's clients say that an option is not in use."""
    # An empty schema means any JSON when it comes alone, and no schema beside a grammar field.
    if options.get("json_schema") == {} and "grammar" in options:
        del options["json_schema"]
    for name, unset in _UNSET.items():
        if options.get(name) == unset:
            del options[name]
    if options.get("seed") == RANDOM_SEED:
        del options["seed"]
    if isinstance(base := options.get("dry_base"), int | float) and base < 1:
        del options["dry_base"]
    normalize_off_values(options)


def normalize_off_values(options: dict[str, Any]) -> None:
    """Translate the ways to turn an option off that Ollama shares with llama.cpp."""
    if options.get("seed") == -1:
        del options["seed"]
    if options.get("top_k") == -1:
        options["top_k"] = 0
    for name in "stop", "dry_sequence_breakers":
        if isinstance(options.get(name), list):
            options[name] = [text for text in options[name] if text != ""]


def for_raw_prompt(options: dict[str, Any]) -> dict[str, Any]:
    """Drop the chat options that have no effect. Front ends send them to every route."""
    neutral = _NEUTRAL_WITHOUT_MESSAGES
    return {name: value for name, value in options.items() if value not in neutral.get(name, ())}


def merge(options: dict[str, Any], field: str, **values: Any) -> None:
    """Add the options that a dialect's `field` stands for, and refuse any that conflict."""
    for name, value in values.items():
        if value is not None and options.setdefault(name, value) != value:
            raise RequestError(f"{field} and {name} disagree: send only one of them")


def _logit_bias(given: object) -> dict[int | str, Any]:
    """Read OpenAI's object, whose keys are ids in quotes, or llama.cpp's list of pairs."""
    if isinstance(given, dict):
        given = [[int(key) if _is_id(key) else key, bias] for key, bias in given.items()]
    if not isinstance(given, list) or not all(
        isinstance(pair, list) and len(pair) == 2 and type(pair[0]) in (int, str) for pair in given
    ):
        raise RequestError("logit_bias must be {id or text: bias}, or a list of [id or text, bias]")
    return dict(given)


def _is_id(key: str) -> bool:
    return len(key) < 20 and key.isascii() and key.removeprefix("-").isdigit()


# Fields of other servers that would change an answer there, each with the values at which it does
# nothing. Clients often send those values. Any other is refused rather than ignored.
_NEUTRAL_VALUES: dict[str, tuple[object, ...]] = {
    # Only some routes take these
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
    "previous_response_id": (),
    "response_fields": ([],),
    "truncation": ("disabled",),
    # The shape of the reply
    "modalities": (["text"], []),
    "audio": (),
    # The prompt
    "truncate_prompt_tokens": (),
    "context_management": ([],),
    "compaction": (),
    # State and tools on the server's side
    "conversation": (),
    "background": (False,),
    "web_search_options": (),
    "mcp_servers": ([],),
    "container": (),
    "resumption": ({"type": "disabled"},),
    "moderation": (),
    # Other spellings of `tools` and of the constraints
    "functions": ([],),
    "function_call": ("none", "auto"),
    "structured_outputs": ({},),
    "guided_json": ({}, ""),
    "guided_regex": ("",),
    "guided_choice": ([],),
    "guided_grammar": ("",),
    # Where an answer, or its reasoning, ends
    "min_tokens": (0,),
    "stop_token_ids": ([],),
    "include_stop_str_in_output": (False,),
    "reasoning_budget_message": ("",),
    # Ways to choose tokens that we lack
    "use_beam_search": (False,),
    "bad_words": ([],),
    "allowed_token_ids": ([],),
}


def _refuse_unsupported(fields: Mapping[str, object], passed: Container[str]) -> None:
    if _asks_for_adaptive_p(fields):
        raise RequestError("adaptive_target is not supported here: leave it out, or set it to -1")
    for name, value in fields.items():
        neutral = _NEUTRAL_VALUES.get(name)
        if neutral is None or name in passed:
            continue
        # Types count, since 0 == False: `logprobs: 0` asks for the chosen tokens' logprobs.
        if not any(type(value) is type(allowed) and value == allowed for allowed in neutral):
            remedy = f", or set it to {json.dumps(neutral[0])}" if neutral else ""
            raise RequestError(f"{name} is not supported here: leave it out{remedy}")


def _asks_for_adaptive_p(fields: Mapping[str, object]) -> bool:
    """llama.cpp's sampler is off at any negative target, and when `samplers` leaves it out."""
    target, samplers = fields.get("adaptive_target", -1), fields.get("samplers")
    if isinstance(target, int | float) and target < 0:
        return False
    return not isinstance(samplers, list) or "adaptive_p" in samplers or "adaptive-p" in samplers
