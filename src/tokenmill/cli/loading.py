"""The flags of every command that loads a model, and the loading itself."""

import gc
import os
import re
from argparse import ArgumentTypeError, Namespace
from functools import cache
from typing import TYPE_CHECKING, Any

from tokenmill.cli.flags import Parser, file_text, flag_settings, gibibytes, naming
from tokenmill.cli.terminal import progress_bar
from tokenmill.errors import TokenmillError
from tokenmill.options import LoadOptions, Options, declared
from tokenmill.options.loading import WEIGHT_FORMATS

if TYPE_CHECKING:
    from tokenmill.library import Model

MODEL_HELP = "A hub id or URL, repo:QUANT, a downloaded model's short name, or a path."
OPTION = "option."
"""In the parsed arguments, this prefix marks the default of a request's option."""

_CONTEXT_FLAGS = {
    "--truncate": "truncate",
    "--context-shift": "context_shift",
    "--keep": "n_keep",
    "--discard": "n_discard",
    "--grp-attn-n": "grp_attn_n",
    "--grp-attn-w": "grp_attn_w",
    "--cache-reuse": "cache_reuse",
}


def add_model_flags(parser: Parser) -> None:
    """A flag for each option of `load` that a command line can set."""

    def add(name: str, **overrides: Any) -> None:
        option = declared(LoadOptions)[name]
        settings = flag_settings(option) | {"default": option.default} | overrides
        if settings.get("action") == "extend":
            settings["help"] += " Repeatable."
        if option.default:
            settings["help"] += f" Default: {'on' if option.default is True else option.default}."
        parser.flag(f"--{name.replace('_', '-')}", **settings)

    in_gib: dict[str, Any] = {"type": gibibytes, "metavar": "GIB"}
    add("weights", metavar=f"{{{','.join(WEIGHT_FORMATS)}}}")
    add("ctx_size")
    add("threads")
    add("device", metavar="DEVICE")
    add("gpu_layers")
    add("cpu_moe")
    add("n_cpu_moe")
    add("tensor_split", type=_shares, metavar="N,...")
    add("replicas", default=None)  # `cluster` has another default.
    add("memory", help="The most memory that models may take, in GiB.", **in_gib)
    add("numa")
    add("kv_type")
    add("disk_cache")
    parser.flag("--disk-cache-size", "The size of --disk-cache, in GiB. Default: 8.", **in_gib)
    add("draft", metavar="MODEL")
    add("speculate")
    add("lora", type=_adapters, action="extend", default=[], metavar="PATH[:SCALE]")
    add(
        "mmproj",
        metavar="PATH",
        help="A GGUF projector. By default it is the one beside the model.",
    )
    add("pooling")
    add("allow_private_urls")
    add("chat_template")
    parser.flag("--chat-template-file", "Read --chat-template from a file.", metavar="PATH")


def add_context_flags(parser: Parser) -> None:
    """Flags whose values become the model's `defaults` for every request."""
    for flag, name in _CONTEXT_FLAGS.items():
        parser.flag(flag, dest=OPTION + name, **flag_settings(declared(Options)[name]))


def is_remote(model: str) -> bool:
    return not os.path.exists(os.path.expanduser(model))


def load_model(name: str, args: Namespace) -> "Model":
    options = load_options(args)
    from tokenmill.library import load

    with progress_bar("Packing weights") as on_progress:
        return load(name, **options, on_progress=on_progress)


def load_options(args: Namespace) -> dict[str, Any]:
    """The keywords of `load`."""
    options = {name: value for name, value in vars(args).items() if name in declared(LoadOptions)}
    applied = getattr(args, "apply_lora", True)
    return options | {
        "disk_cache": args.disk_cache and (args.disk_cache_size or True),
        "lora": {path: scale if applied else 0.0 for path, scale in args.lora} or None,
        "chat_template": _chat_template(args),
        "defaults": request_defaults(args) or None,
    }


def request_defaults(args: Namespace) -> dict[str, Any]:
    """The options of a request to which flags have given a default."""
    return {
        name.removeprefix(OPTION): value
        for name, value in vars(args).items()
        if name.startswith(OPTION) and value is not None
    }


@cache
def import_library(*, with_hub: bool = False) -> None:
    """Import the library, with the settings that make that fastest. A command does this once."""
    # No step uses BLAS, whose threads would start and spin when NumPy is imported.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    # Imports leave no garbage, and the collector need never walk their objects again.
    gc.disable()
    import tokenmill.library  # noqa: F401

    if with_hub:
        from huggingface_hub import try_to_load_from_cache  # noqa: F401
    gc.freeze()
    gc.enable()


def _shares(text: str) -> tuple[float, ...]:
    shares = [share.strip() for share in re.split("[,/]", text)]
    if not all(share.replace(".", "", 1).isdecimal() for share in shares):
        raise ArgumentTypeError(f"{text!r} is not a list of proportions, such as 3,1")
    return tuple(map(float, shares))


def _adapters(text: str) -> list[tuple[str, float]]:
    adapters = []
    for each in [text] if os.path.exists(text) else text.split(","):
        scaled = re.fullmatch(r"(.+):([-+]?(?:\d+\.?\d*|\.\d+)(?:e[-+]?\d+)?)", each, re.I)
        adapters.append((scaled[1], float(scaled[2])) if scaled else (each, 1.0))
    return adapters


def _chat_template(args: Namespace) -> str | None:
    source: str | None = args.chat_template
    if (path := args.chat_template_file) is None:
        return source
    if source is not None:
        raise TokenmillError("--chat-template and --chat-template-file cannot be used together")
    with naming("--chat-template-file"):
        if not (source := file_text(path)).strip():
            raise ArgumentTypeError(f"{path} is empty")
    return source
