"""The flags of every command that loads a model, and the loading itself."""

import gc
import os
from argparse import Namespace
from typing import TYPE_CHECKING

from tokenmill.cli.flags import Parser, integer
from tokenmill.cli.terminal import progress_bar
from tokenmill.errors import TokenmillError

if TYPE_CHECKING:
    from tokenmill.library import Model

MODEL_HELP = "a Hugging Face id, repo:QUANT, a folder or a .gguf file"


def add_model_flags(parser: Parser) -> None:
    parser.flag(
        "--weights",
        "the weights' format in memory (auto: as stored for GGUF, else q8)",
        choices=("auto", "q8", "q4", "f16", "f32"),
        default="auto",
    )
    parser.flag(
        "--ctx-size",
        "the most tokens in a prompt and its answer (default: as trained, if memory allows)",
        type=integer(2),
        metavar="N",
    )
    parser.flag("--threads", "default: the cores that we may use", type=integer(1), metavar="N")
    parser.flag("--device", "auto or cpu", default="auto")
    parser.flag(
        "--kv-type",
        "the cache's format (auto: f16, or f32 with --weights f32)",
        choices=("auto", "f16", "f32", "q8"),
        default="auto",
    )
    parser.flag("--draft", "a smaller model that proposes tokens", metavar="MODEL")
    parser.switch("--speculate", "guess tokens ahead; never changes an answer", default=True)
    parser.flag("--chat-template", "Jinja source to use in place of the model's", metavar="TEXT")
    parser.flag("--chat-template-file", "the same from a file", metavar="PATH")


def load_model(name: str, args: Namespace) -> "Model":
    # No step uses BLAS, whose threads would start and spin when NumPy is imported.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    # Imports leave no garbage, and the collector need never walk their objects again.
    gc.disable()
    from tokenmill.library import load

    gc.freeze()
    gc.enable()

    with progress_bar("Packing weights") as on_progress:
        return load(
            name,
            weights=args.weights,
            ctx_size=args.ctx_size,
            threads=args.threads,
            device=args.device,
            kv_type=args.kv_type,
            draft=args.draft,
            speculate=args.speculate,
            chat_template=_chat_template(args),
            on_progress=on_progress,
        )


def _chat_template(args: Namespace) -> str | None:
    source: str | None = args.chat_template
    if (path := args.chat_template_file) is None:
        return source
    if source is not None:
        raise TokenmillError("--chat-template and --chat-template-file cannot be used together")
    try:
        with open(path, encoding="utf-8-sig") as file:
            return file.read()
    except (OSError, UnicodeError) as error:
        raise TokenmillError(f"--chat-template-file: cannot read {path}: {error}") from None
