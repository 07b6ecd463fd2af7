"""`tokenmill perplexity`: how well a model predicts a text, and how far it is from a base model."""

import json
import os
from argparse import Namespace
from contextlib import ExitStack
from tempfile import TemporaryFile
from typing import TYPE_CHECKING, Any

from tokenmill.cli.flags import Parser, integer
from tokenmill.cli.loading import MODEL_HELP, add_model_flags, import_library, load_model
from tokenmill.cli.terminal import long_progress, print_text
from tokenmill.errors import TokenmillError
from tokenmill.options.loading import WEIGHT_FORMATS

if TYPE_CHECKING:
    from tokenmill.library import Model

SUMMARY = "Score a text, and compare a quantized model with its original."

# Nothing is generated, and no chunk comes twice.
_UNUSED = {"draft": None, "speculate": False, "disk_cache": False, "mmproj": False, "replicas": 1}
_CHUNK_TOKENS = 512


def add_arguments(parser: Parser) -> None:
    parser.add_argument("model", metavar="MODEL", help=MODEL_HELP)
    parser.add_argument("file", metavar="FILE", help="The text, in UTF-8.")
    parser.flag(
        "--base",
        "Also give the KL divergence from this model, such as the one that MODEL was made from.",
        metavar="MODEL",
    )
    parser.flag(
        "--base-weights",
        "The base model's --weights. Alone, it makes MODEL its own base. Default: as stored for "
        "GGUF, else f16.",
        choices=WEIGHT_FORMATS,
    )
    parser.flag("--chunks", "Score only the first so many chunks.", type=integer(1), metavar="N")
    parser.switch("--json", "Print the figures as JSON.")
    add_model_flags(parser)
    context = parser.flags["--ctx-size"]
    context.help = f"The tokens in each chunk of the text. Default: {_CHUNK_TOKENS}."
    context.type, context.default = integer(8), _CHUNK_TOKENS


def execute(args: Namespace) -> None:
    import_library()
    from tokenmill.library.perplexity import ChunkedText, score

    vars(args).update(_UNUSED)
    with ExitStack() as stack:
        try:
            file = stack.enter_context(open(os.path.expanduser(args.file), encoding="utf-8-sig"))
            model = stack.enter_context(load_model(args.model, args))
            text = ChunkedText(model, file, stack.enter_context(TemporaryFile()), args.chunks)
        except OSError as error:
            raise TokenmillError(f"cannot read {args.file}: {error.strerror}") from None
        except UnicodeError:
            raise TokenmillError(f"cannot read {args.file}: save it as UTF-8") from None
        base = None
        if args.base or args.base_weights:
            base = stack.enter_context(_load_base(args, model))
        with long_progress("Chunks") as on_progress:
            report = score(model, base, text, on_progress)
    print_text(f"{json.dumps(report, indent=1) if args.json else _as_text(report)}\n")


def _load_base(args: Namespace, model: "Model") -> "Model":
    """It gets no adapter and the default cache, so that `--lora` and `--kv-type` are measured."""
    from tokenmill.library import describe

    name = args.base or args.model
    weights = args.base_weights or ("auto" if describe(name).format == "gguf" else "f16")
    memory = args.memory and max(args.memory - model.memory_bytes, 1)
    own: dict[str, Any] = {"weights": weights, "kv_type": "auto", "lora": [], "memory": memory}
    return load_model(name, Namespace(**vars(args) | own))


def _as_text(report: dict[str, Any]) -> str:
    lines = [
        "{model}: {scored_tokens} tokens scored, of {chunks} x {chunk_tokens}",
        "perplexity       {perplexity:.4f} +/- {perplexity_error:.4f}",
    ]
    if "base" in report:
        lines += [
            "base perplexity  {base_perplexity:.4f} +/- {base_perplexity_error:.4f} ({base})",
            "ratio            {ratio:.4f} +/- {ratio_error:.4f}",
            "KL divergence    {kl_divergence:.6f} +/- {kl_divergence_error:.6f} nats",
            "  99% of tokens  {kl_divergence_p99:.3g} or less",
            "  worst token    {kl_divergence_max:.3g}",
            "same top token   {same_top_token:.2%}",
        ]
    return "\n".join(lines).format(**report)
