"""`tokenmill run`: one answer, or a chat in the terminal."""

import io
import sys
from argparse import Namespace
from typing import TYPE_CHECKING

from tokenmill.cli.flags import Parser, integer
from tokenmill.cli.loading import MODEL_HELP, add_model_flags, load_model
from tokenmill.cli.terminal import AnswerPrinter, print_note
from tokenmill.errors import RequestError

if TYPE_CHECKING:
    from tokenmill.library import Model, Options, Prompt

SUMMARY = "Answer one prompt, or chat in the terminal."


def add_arguments(parser: Parser) -> None:
    parser.add_argument("model", metavar="MODEL", help=MODEL_HELP)
    parser.add_argument(
        "prompt",
        metavar="PROMPT",
        nargs="?",
        help="default: standard input if it is a pipe or a file, else a chat opens",
    )
    parser.flag("--system", "the system prompt", metavar="TEXT")
    parser.switch("--raw", "continue the prompt as it is, with no chat template")
    parser.flag("--max-tokens", "the most tokens in an answer", type=integer(0), metavar="N")
    parser.flag(
        "--stop", "end before this; repeatable", action="append", default=[], metavar="TEXT"
    )
    parser.switch("--ignore-eos", "go on past the model's end token")
    parser.flag("--temperature", "0 always takes the best token", type=float, metavar="T")
    parser.flag("--top-k", "keep the K best tokens (0: all)", type=integer(0), metavar="K")
    parser.flag("--top-p", "keep the best tokens that add up to P", type=float, metavar="P")
    parser.flag("--min-p", "keep tokens at least P times the best", type=float, metavar="P")
    parser.flag("--seed", "makes an answer repeatable", type=int, metavar="N")
    parser.switch("--thinking", "let the model reason (default: as its template)", default=None)
    parser.flag("--reasoning-effort", "none, minimal, low, medium or high", metavar="LEVEL")
    parser.flag("--reasoning-budget", "the most tokens of reasoning", type=integer(0), metavar="N")
    add_model_flags(parser)


def execute(args: Namespace) -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8")
    options: Options = {
        "max_tokens": args.max_tokens,
        "stop": args.stop,
        "ignore_eos": args.ignore_eos,
        "temperature": args.temperature,
        "top_k": args.top_k,
        "top_p": args.top_p,
        "min_p": args.min_p,
        "seed": args.seed,
        "enable_thinking": args.thinking,
        "reasoning_effort": args.reasoning_effort,
        "reasoning_budget": args.reasoning_budget,
    }
    prompt = _prompt(args)
    with load_model(args.model, args) as model:
        if model.chat_template is None and not args.raw:
            raise RequestError(f"{model.name} has no chat template: use --raw to continue a text")
        if prompt is None:
            from tokenmill.cli.interactive import converse

            converse(model, args.system, options)
        else:
            _answer(model, prompt, options)


def _prompt(args: Namespace) -> "Prompt | None":
    """None asks for a chat."""
    if args.raw and args.system is not None:
        raise RequestError("--system needs the chat template, which --raw leaves out")
    if args.raw and (args.chat_template or args.chat_template_file):
        raise RequestError("--raw leaves the chat template out, so it takes none")
    text: str | None = args.prompt
    if text is None and not sys.stdin.isatty():
        text = io.TextIOWrapper(sys.stdin.buffer, "utf-8-sig", "replace").read()
    if text is None and args.raw:
        raise RequestError("--raw needs a prompt to continue")
    if text == "":
        raise RequestError("the prompt is empty")
    if text is None or args.raw:
        return text
    system = [] if args.system is None else [{"role": "system", "content": args.system}]
    return [*system, {"role": "user", "content": text}]


def _answer(model: "Model", prompt: "Prompt", options: "Options") -> None:
    printer = AnswerPrinter()
    with model.stream(prompt, **options) as stream:
        for delta in stream:
            printer.show(delta.reasoning, delta.text)
    printer.show("", "\n")
    assert delta.usage is not None
    if delta.finish_reason == "length" and delta.usage.total_tokens >= model.ctx_size:
        print_note(f"The answer was cut off: the context of {model.ctx_size} tokens is full.")
