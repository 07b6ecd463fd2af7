"""The options of `load`, which are also the flags of every command that loads a model."""

from collections.abc import Callable, Mapping, Sequence
from os import PathLike
from typing import Annotated, Any, TypedDict

from tokenmill.errors import ModelError, RequestError
from tokenmill.options.declaration import Option, is_number, refuse, resolve, stated
from tokenmill.options.tasks import POOLINGS

WEIGHT_FORMATS = ("auto", "q8", "q4", "f16", "f32")
COMPUTE_TYPES = {
    "int8": "q8",
    "int8_float16": "q8",
    "int8_float32": "q8",
    "float16": "f16",
    "float32": "f32",
}
"""CTranslate2's names for the weight formats. Activations have the type that suits the device."""


def _shares(name: str, value: Any) -> tuple[float, ...] | None:
    """As for llama-server, nothing but zeros stands for the default."""
    if not isinstance(value, list | tuple) or not all(is_number(n, 0, 1e18) for n in value):
        refuse(name, "a list of numbers, none of them negative", value)
    return tuple(map(float, value)) if any(value) else None


class LoadOptions(TypedDict, total=False):
    """The keyword arguments of `load`. None stands for the default."""

    weights: Annotated[
        str | None,
        Option(
            "The weights' format in memory (auto: as stored for GGUF, else mostly q8). The names "
            "from int8 on are CTranslate2's for the same formats.",
            "auto",
            choices=(*WEIGHT_FORMATS, *COMPUTE_TYPES),
        ),
    ]
    ctx_size: Annotated[
        int | None,
        Option(
            "The most tokens in a prompt and its answer. By default it is as trained, if memory "
            "allows.",
            least=2,
            most=2**24,
        ),
    ]
    threads: Annotated[
        int | None,
        Option(
            "How many threads compute. By default there is one for each core that the process "
            "may use.",
            least=1,
            most=1024,
        ),
    ]
    device: Annotated[
        str | None,
        Option("Where the model runs: auto, cpu, vulkan, cuda, or GPUs as in vulkan:0,1.", "auto"),
    ]
    gpu_layers: Annotated[
        int | None,
        Option(
            "The most layers on GPUs, of which the head counts as one. By default it is as many "
            "as fit.",
            least=0,
        ),
    ]
    cpu_moe: Annotated[
        bool | None, Option("Beside a GPU, run all of a mixture's experts on the CPU.", False)
    ]
    n_cpu_moe: Annotated[
        int | None,
        Option(
            "Beside a GPU, run the experts of so many first layers on the CPU. By default it is "
            "as few as memory allows.",
            least=0,
        ),
    ]
    tensor_split: Annotated[
        Sequence[float] | None,
        Option(
            "Each GPU's share of the layers, as in 3,1. By default it follows from their free "
            "memory.",
            parse=_shares,
        ),
    ]
    replicas: Annotated[
        int | None,
        Option(
            "How many copies of the model run on each device. They share its weights.",
            1,
            least=1,
            most=256,
        ),
    ]
    numa: Annotated[
        str | None,
        Option(
            "Pin threads to NUMA nodes, and place the weights there. It applies only to the CPU, "
            "on Linux.",
            choices=("distribute", "isolate", "numactl"),
        ),
    ]
    memory: Annotated[
        int | None,
        Option(
            "The most bytes that the weights and the caches may take. With GPUs, it limits what "
            "those hold.",
            least=1,
            most=2**60,
        ),
    ]
    kv_type: Annotated[
        str | None,
        Option(
            "The KV cache's format (auto: q16 on x86, else f16; or f32 if the weights are f32).",
            "auto",
            choices=("auto", "f16", "f32", "q16", "q8"),
        ),
    ]
    disk_cache: Annotated[
        bool | int | None,
        Option(
            "Keep the cache of long prompts on disk. A number is its size in bytes, and true is "
            "8 GiB.",
            True,
            least=0,
        ),
    ]
    parallel: Annotated[
        int | None,
        Option(
            "The most sequences that run at once. By default only memory limits them.",
            least=1,
            most=2**30,
        ),
    ]
    draft: Annotated[
        str | PathLike[str] | None,
        Option("A smaller model with the same vocabulary, or a draft head, which proposes tokens."),
    ]
    speculate: Annotated[
        bool | None, Option("Guess tokens ahead and verify them. It never changes an answer.", True)
    ]
    lora: Annotated[
        str | PathLike[str] | Sequence[str | PathLike[str]] | Mapping[Any, float] | None,
        Option(
            "LoRA adapters, as PEFT folders or GGUF files. Give one, a list, or a map from each to "
            "its scale."
        ),
    ]
    mmproj: Annotated[
        str | PathLike[str] | bool | None,
        Option(
            "A GGUF projector for images or audio. By default it is the one beside the model, and "
            "false loads none."
        ),
    ]
    allow_private_urls: Annotated[
        bool | None,
        Option("Let the URL of an image, sound or file lead to a private address.", False),
    ]
    pooling: Annotated[
        str | None,
        Option(
            "How an embedding is pooled from the tokens' vectors. With rank, the model reranks.",
            choices=(*POOLINGS, "rank"),
        ),
    ]
    chat_template: Annotated[
        str | None,
        Option("Jinja source, or a name such as llama3, to use in place of the model's template."),
    ]
    name: Annotated[str | None, Option("The model's name, in place of the one from its files.")]
    defaults: Annotated[
        Mapping[str, Any] | None,
        Option("The options for every request that does not give them itself."),
    ]
    on_progress: Annotated[
        Callable[[int, int], None] | None,
        Option("Called with the bytes done and their total while weights are packed."),
    ]


def resolve_load_options(given: Mapping[str, Any]) -> dict[str, Any]:
    """Every option of `load`, checked or at its default. A mistake raises ModelError."""
    try:
        options = resolve(LoadOptions, stated(LoadOptions, given))
    except RequestError as error:
        raise ModelError(str(error)) from None
    return options | {"weights": COMPUTE_TYPES.get(options["weights"], options["weights"])}
