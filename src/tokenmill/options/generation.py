"""The options of the calls that generate text, beside those of the samplers."""

from collections.abc import Callable, Mapping, Sequence
from typing import Annotated, Any, TypedDict

from tokenmill.errors import RequestError
from tokenmill.options.declaration import Option, is_number, parse_strings, refuse
from tokenmill.options.sampling import SamplingOptions

Message = Mapping[str, Any]
Prompt = str | Sequence[int] | Sequence[Message]

REASONING_EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")
MAX_CHOICES = 128
MAX_TOP_LOGPROBS = 128
"""No more than the best tokens that a device finds in each row of logits."""
MAX_STOPS = 1024
MAX_STOP_CHARACTERS = 1 << 16
_MAX_SCALE = 1000.0  # of an adapter, and of guidance


def _parse_stops(name: str, given: object) -> tuple[str, ...]:
    stops = parse_strings(name, given)
    if len(stops) > MAX_STOPS or sum(map(len, stops)) > MAX_STOP_CHARACTERS:
        raise RequestError(
            f"{name} takes up to {MAX_STOPS} strings, of {MAX_STOP_CHARACTERS} characters in all"
        )
    return stops


def parse_scales(name: str, given: object) -> dict[Any, float]:
    if not isinstance(given, Mapping) or not all(
        is_number(scale, -_MAX_SCALE, _MAX_SCALE) for scale in given.values()
    ):
        wanted = f"a map from adapters to scales between {-_MAX_SCALE:g} and {_MAX_SCALE:g}"
        refuse(name, wanted, given)
    return {adapter: float(scale) for adapter, scale in given.items()}


def _parse_list(name: str, given: object) -> Sequence[object]:
    if not isinstance(given, list | tuple):
        refuse(name, "a list", given)
    return given


def _parse_variables(name: str, given: object) -> dict[str, Any]:
    if not isinstance(given, Mapping) or not all(isinstance(key, str) for key in given):
        refuse(name, "an object", given)
    if reserved := given.keys() & {"messages", "tools", "add_generation_prompt"}:
        raise RequestError(f"{name} cannot set {min(reserved)}")
    return dict(given)


# Embedding and reranking take these two as well.
Lora = Annotated[
    Mapping[Any, float] | None,
    Option(
        "The scale of each adapter, by its index or name. Those that are left out are off. "
        "By default the model's own scales apply.",
        parse=parse_scales,
    ),
]
CacheSalt = Annotated[
    str | None, Option("Share cached work only with requests that have the same salt.", "")
]


class OutputOptions(TypedDict, total=False):
    """When an answer ends, how many there are, and what comes with them."""

    max_tokens: Annotated[
        int | None,
        Option(
            "The most tokens in each answer. By default it runs until the context is full, and 0 "
            "only reads the prompt into the cache.",
            least=0,
        ),
    ]
    stop: Annotated[
        str | Sequence[str] | None,
        Option(
            "End the answer before the first of these strings. They match only in its content, "
            "not in reasoning or tool calls.",
            (),
            parse=_parse_stops,
        ),
    ]
    ignore_eos: Annotated[
        bool | None,
        Option(
            "Go on past the model's end tokens. A grammar that is complete still ends the answer.",
            False,
        ),
    ]
    n_indent: Annotated[
        int | None,
        Option(
            "End at the first later line that is indented by fewer spaces and tabs than this (0: "
            "off).",
            0,
            least=0,
        ),
    ]
    t_max_predict_ms: Annotated[
        float | None,
        Option(
            "End at the first newline that comes this many milliseconds after the first token (0 "
            "or less: off).",
            0.0,
        ),
    ]
    n: Annotated[
        int | None,
        Option(
            "How many choices to answer with. They share one reading of the prompt.",
            1,
            least=1,
            most=MAX_CHOICES,
        ),
    ]
    best_of: Annotated[
        int | None,
        Option(
            "Write this many choices, and return the `n` with the highest mean logprob.",
            least=1,
            most=MAX_CHOICES,
        ),
    ]
    logprobs: Annotated[
        int | None,
        Option(
            "Return each token's logprob, with this many of the likeliest alternatives.",
            least=0,
            most=MAX_TOP_LOGPROBS,
        ),
    ]
    prompt_logprobs: Annotated[
        int | None,
        Option(
            "Return the logprob of each token of the prompt, with this many alternatives.",
            least=0,
            most=MAX_TOP_LOGPROBS,
        ),
    ]
    post_sampling_probs: Annotated[
        bool | None,
        Option(
            "Report logprobs as they are after the samplers, not as the model gave them.", False
        ),
    ]
    preserved_tokens: Annotated[
        Sequence[str | int] | None,
        Option(
            "Control tokens, by spelling or id, that are to show in the text.",
            (),
            parse=_parse_list,
        ),
    ]
    return_progress: Annotated[
        bool | None,
        Option("Stream a delta with `progress` for each chunk of the prompt that is read.", False),
    ]


class StructureOptions(TypedDict, total=False):
    """Structured output. A request takes at most one of the first four."""

    json_schema: Annotated[
        Mapping[str, Any] | type | None,
        Option("Hold the answer to this JSON schema. In Python it may be a pydantic class."),
    ]
    regex: Annotated[str | None, Option("Hold the answer to this regular expression.")]
    choices: Annotated[Sequence[str] | None, Option("Answer with exactly one of these strings.")]
    grammar: Annotated[str | None, Option("Hold the answer to this GBNF grammar.")]
    grammar_lazy: Annotated[
        bool | None,
        Option("Apply the grammar only once one of `grammar_triggers` has been written.", False),
    ]
    grammar_triggers: Annotated[
        Sequence[str | Mapping[str, Any]] | None,
        Option("The words, tokens or patterns that start a lazy grammar.", ()),
    ]


class ContextOptions(TypedDict, total=False):
    """How a request uses the KV cache, and what happens when its context is full."""

    cache_prompt: Annotated[
        bool | None,
        Option(
            "Reuse the cached start of the prompt. If off, the whole prompt is computed and none "
            "of it is written to disk.",
            True,
        ),
    ]
    cache_salt: CacheSalt
    cache_reuse: Annotated[
        int | None,
        Option(
            "After an edit to the prompt, move cached chunks of at least this many tokens to "
            "their new positions (0: off). The result is approximate.",
            0,
            least=0,
        ),
    ]
    context_shift: Annotated[
        bool | None, Option("When the context is full, drop old tokens and go on.", False)
    ]
    n_keep: Annotated[
        int | None,
        Option(
            "How many of the first tokens a context shift keeps (-1: the whole prompt). With "
            "messages, the default is the system prompt and the tools.",
            0,
            least=-1,
        ),
    ]
    n_discard: Annotated[
        int | None,
        Option(
            "How many tokens a context shift drops (0: half of those that may be dropped).",
            0,
            least=0,
        ),
    ]
    grp_attn_n: Annotated[
        int | None,
        Option(
            "Self-extend's factor: this many old tokens share one position (1: off).", 1, least=1
        ),
    ]
    grp_attn_w: Annotated[
        int | None,
        Option(
            "Self-extend's width: how many tokens are grouped at a time. It must be a multiple of "
            "`grp_attn_n`.",
            512,
            least=1,
        ),
    ]


class GuidanceOptions(TypedDict, total=False):
    """Classifier-free guidance."""

    cfg_scale: Annotated[
        float | None,
        Option(
            "Above 1, steer the answer away from one to the negative prompt.",
            1.0,
            least=1,
            most=_MAX_SCALE,
        ),
    ]
    negative_prompt: Annotated[
        Prompt | None,
        Option(
            "What guidance steers away from. It stands in for the prompt, or with messages a text "
            "stands in for the system prompt."
        ),
    ]


class InputOptions(TypedDict, total=False):
    """What the model is given beside the prompt."""

    media: Annotated[
        Sequence[object] | None,
        Option("Images or sounds for a prompt that is text: one for each `<__media__>` in it."),
    ]
    lora: Lora


class ChatOptions(TypedDict, total=False):
    """The options that apply only to a prompt that is a list of messages."""

    tools: Annotated[
        Sequence[Mapping[str, Any] | Callable[..., Any]] | None,
        Option(
            "The functions that the model may call, in OpenAI's shape. In Python they may be plain "
            "functions.",
            (),
            parse=_parse_list,
        ),
    ]
    tool_choice: Annotated[
        str | Mapping[str, Any] | None,
        Option(
            "Whether the model calls a tool: auto, none, required, or an object that names one "
            "function.",
            "auto",
        ),
    ]
    parallel_tool_calls: Annotated[
        bool | None, Option("Allow several tool calls in one answer.", True)
    ]
    enable_thinking: Annotated[
        bool | None,
        Option("Let the model reason before it answers. By default its chat template decides."),
    ]
    reasoning_effort: Annotated[
        str | None,
        Option(
            "How much the model should reason. For a template that has no such levels, it sets a "
            "reasoning budget.",
            choices=REASONING_EFFORTS,
        ),
    ]
    reasoning_format: Annotated[
        str | None,
        Option(
            "Where the reasoning goes. With auto and deepseek it is apart from the text, with "
            "none it stays in the text, and with deepseek-legacy it is in both.",
            "auto",
            choices=("auto", "deepseek", "deepseek-legacy", "none"),
        ),
    ]
    reasoning_budget: Annotated[
        int | None,
        Option("The most tokens of reasoning (-1: no limit, 0: no reasoning).", -1, least=-1),
    ]
    chat_template: Annotated[
        str | None,
        Option("Jinja source, or a name such as llama3, to use in place of the model's template."),
    ]
    chat_template_kwargs: Annotated[
        Mapping[str, Any] | None,
        Option("More variables for the chat template.", {}, parse=_parse_variables),
    ]
    add_generation_prompt: Annotated[
        bool | None, Option("End the prompt with the header of the assistant's turn.", True)
    ]
    continue_final_message: Annotated[
        bool | None,
        Option(
            "If the last message is the assistant's, continue it instead of answering after it.",
            True,
        ),
    ]
    truncate: Annotated[
        bool | None,
        Option(
            "Leave out the oldest turns of a conversation that is too long for the context. By "
            "default it is on only with `context_shift`."
        ),
    ]
    template_time: Annotated[
        float | None,
        Option(
            "The time that the chat template sees, in POSIX seconds. By default it is when the "
            "conversation began."
        ),
    ]


class Options(
    SamplingOptions,
    OutputOptions,
    StructureOptions,
    ContextOptions,
    GuidanceOptions,
    InputOptions,
    ChatOptions,
):
    """The keyword arguments of every call that generates. None stands for the default."""


class ConversationOptions(TypedDict, total=False):
    """How a `Chat` turns its messages into a prompt."""

    system: Annotated[str | None, Option("The system prompt.")]
    format: Annotated[
        str | None,
        Option(
            "How messages become a prompt. The default is the model's template, or raw if an "
            "input prefix, suffix or BOS is given.",
            choices=("template", "chatml", "instruct", "raw"),
        ),
    ]
    input_prefix: Annotated[
        str | None, Option("In the format raw, the text before each message.", "")
    ]
    input_suffix: Annotated[
        str | None, Option("In the format raw, the text after each message.", "")
    ]
    input_bos: Annotated[
        bool | None, Option("In the format raw, put a BOS token before each input prefix.", False)
    ]
    reverse_prompts: Annotated[
        str | Sequence[str] | None,
        Option("End the answer at one of these strings, and keep it in the context.", ()),
    ]
    parse_special: Annotated[
        bool | None,
        Option("Read the spelling of a control token in a message as that token.", False),
    ]
    escape: Annotated[
        bool | None,
        Option("Read backslash escapes in messages and in the chat's other texts.", False),
    ]


class ChatSettings(Options, ConversationOptions):
    """The keyword arguments of `Model.chat`. The options among them are its turns' defaults."""
